//! The marks by which a record, or one of its messages, says that an answer is not one to learn.

use crate::data::formats::Values;

/// TRL's mark of an answer to avoid. Many collections number their classes under this name, too.
pub const LABEL: &str = "label";
/// The fields of a record that rule its answer out, if they are false or 0.
pub const OF_RECORDS: [&str; 6] = [LABEL, "kto_tag", "weight", "sample_weight", "loss_weight", "loss_mask"];
/// The fields of a message, each with the value that has it learnt.
pub const OF_MESSAGES: [(&str, bool); 8] = [
    ("weight", true),
    ("train", true),
    ("training", true),
    ("trainable", true),
    ("loss", true),
    ("loss_mask", true),
    ("loss_weight", true),
    ("masked", false),
];
const SKIP: &str = "skip such records with --skip-bad-records";

/// A boolean, as JSON, Python or a spreadsheet writes it.
pub fn flag(text: &str) -> Option<bool> {
    let text = bare(text).to_lowercase();
    let number = || text.parse::<f64>().ok().filter(|number| [0.0, 1.0].contains(number));
    text.parse().ok().or_else(|| Some(number()? == 1.0))
}

/// Whether the record's label is a number past 1.
pub fn has_class(values: &Values) -> bool {
    bare(values.get(LABEL)).parse::<f64>().is_ok_and(|number| number > 1.0)
}

/// Refuses a record that rules its own answer out, or weights it.
pub fn check_wanted(values: &Values, has_classes: bool) -> Result<(), String> {
    for field in OF_RECORDS {
        let value = bare(values.get(field));
        let is_class = field == LABEL && has_classes && value.parse::<f64>().is_ok();
        if flag(value) == Some(false) && !is_class {
            return Err(format!(
                "has `{field}` {value:.20}, so its answer is not one to learn: {SKIP}, or rename the field if \
                 it means something else"
            ));
        }
        let is_weight = field != LABEL && (value.parse::<f64>().is_ok() || value.starts_with('['));
        if is_weight && flag(value).is_none() {
            return Err(format!(
                "has `{field}` {value:.20}, but an answer is trained on in full or not at all: make it 0 or 1, or \
                 rename the field to train on every answer"
            ));
        }
    }
    Ok(())
}

/// The fault of a record whose answer, in this `place`, would teach the model to say nothing.
pub fn empty_answer(place: &str) -> String {
    format!("has nothing in {place}, so there is no answer to learn: fill it in, or {SKIP}")
}

/// A table has every value as a string.
fn bare(json: &str) -> &str {
    json.trim_matches('"').trim()
}
