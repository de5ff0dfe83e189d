//! How each task's records become prompts. Errors are the reason alone.

use serde_json::Value;

/// Every field that some layout reads.
pub(super) const FIELDS: [&str; 16] = [
    "activity_label",
    "ctx_a",
    "ctx_b",
    "endings",
    "label",
    "goal",
    "sol1",
    "sol2",
    "question",
    "choices",
    "answerKey",
    "sentence",
    "option1",
    "option2",
    "answer",
    "text",
];

/// The fields of a task's records. It prints as the name of the task that it comes from.
#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::Display)]
#[non_exhaustive]
pub enum Layout {
    /// `activity_label`, `ctx_a`, `ctx_b`, `endings` and `label`.
    HellaSwag,
    /// `goal`, `sol1`, `sol2` and `label`.
    #[strum(serialize = "PIQA")]
    Piqa,
    /// `question`, `choices` and `answerKey`.
    #[strum(serialize = "ARC")]
    Arc,
    /// `sentence` with a `_`, `option1`, `option2` and `answer`.
    WinoGrande,
    /// `text`, whose last word is to be predicted.
    #[strum(serialize = "LAMBADA")]
    Lambada,
}

/// A question as text.
pub(super) struct Prompts {
    /// For each choice, a context and its continuation.
    pub pairs: Vec<[String; 2]>,
    /// The characters of each choice, by which its log-likelihood is normalised.
    pub lengths: Vec<usize>,
    pub gold: usize,
}

impl Layout {
    pub(super) fn of(record: &Value) -> Result<Self, String> {
        let signs = [
            ("endings", Self::HellaSwag),
            ("sol1", Self::Piqa),
            ("answerKey", Self::Arc),
            ("option1", Self::WinoGrande),
            ("text", Self::Lambada),
        ];
        let found = signs.iter().find(|(field, _)| record.get(field).is_some()).map(|&(_, layout)| layout);
        // Another multiple-choice task may have a `text` too.
        let is_plain = record.get("choices").is_none()
            && record.get("label").is_none()
            && record.get("answer").is_none();
        found.filter(|&layout| layout != Self::Lambada || is_plain).ok_or_else(|| {
            let known = Vec::from_iter(signs.map(|(field, layout)| format!("`{field}` ({layout})")));
            format!("is in no known layout: it needs one of {}, and a `text` may have no `choices`, `label` or `answer` beside it", known.join(", "))
        })
    }

    /// Whether the choices differ in length, so that normalising can change the pick.
    pub(super) fn normalises(self) -> bool {
        matches!(self, Self::HellaSwag | Self::Piqa | Self::Arc)
    }

    pub(super) fn prompts(self, record: &Value) -> Result<Prompts, String> {
        let field = |name: &str| text(&record[name], name);
        let asked = |question: &str| format!("Question: {question}\nAnswer:");
        match self {
            Self::HellaSwag => {
                let context = format!(
                    "{}: {} {}",
                    field("activity_label")?,
                    field("ctx_a")?,
                    capitalised(field("ctx_b")?)
                );
                let endings =
                    Vec::from_iter(texts(&record["endings"], "endings")?.into_iter().map(without_markup));
                let gold = index(record, "label", 0, endings.len())?;
                choice_of(&without_markup(&context), &endings, gold)
            }
            Self::Piqa => choice_of(
                &asked(field("goal")?),
                &[field("sol1")?, field("sol2")?],
                index(record, "label", 0, 2)?,
            ),
            Self::Arc => {
                // AI2's own files keep the choices inside the question, each as an object.
                let (question, choices) = match &record["question"] {
                    Value::Object(_) => (&record["question"]["stem"], &record["question"]["choices"]),
                    question => (question, &record["choices"]),
                };
                let column = |name: &str| match choices {
                    Value::Array(choices) => choices.iter().map(|choice| choice[name].clone()).collect(),
                    columns => columns[name].clone(),
                };
                let (labels, answers, key) = (column("label"), column("text"), plain(&record["answerKey"]));
                let answers = texts(&answers, "choices.text")?;
                let gold = labels
                    .as_array()
                    .into_iter()
                    .flatten()
                    .take(answers.len())
                    .position(|label| plain(label) == key);
                let gold = gold.ok_or_else(|| {
                    format!("`answerKey` is {key:?}, but needs to be one of the labels {labels}")
                })?;
                choice_of(&asked(text(question, "question")?), &answers, gold)
            }
            Self::WinoGrande => {
                let (before, after) =
                    field("sentence")?.split_once('_').ok_or("`sentence` has no `_` for the options")?;
                let pair = |option| Ok([format!("{before}{}", field(option)?), format!(" {}", after.trim())]);
                let pairs = ["option1", "option2"].into_iter().map(pair).collect::<Result<_, String>>()?;
                Ok(Prompts { pairs, lengths: vec![1; 2], gold: index(record, "answer", 1, 2)? })
            }
            Self::Lambada => {
                let words = field("text")?.trim_end().rsplit_once(' ');
                let (context, word) = words.ok_or("`text` needs to end with a space and a word")?;
                choice_of(context, &[word], 0)
            }
        }
    }
}

fn choice_of(context: &str, choices: &[impl AsRef<str>], gold: usize) -> Result<Prompts, String> {
    let choices = || choices.iter().map(AsRef::as_ref);
    Ok(Prompts {
        pairs: choices().map(|choice| [context.into(), format!(" {choice}")]).collect(),
        lengths: choices().map(|choice| choice.chars().count()).collect(),
        gold,
    })
}

fn text<'a>(value: &'a Value, name: &str) -> Result<&'a str, String> {
    match value {
        Value::String(text) => Ok(text),
        Value::Null => Err(format!("has no `{name}`")),
        _ => Err(format!("`{name}` needs to be a string")),
    }
}

fn texts<'a>(value: &'a Value, name: &str) -> Result<Vec<&'a str>, String> {
    let items = value.as_array().filter(|items| items.len() > 1);
    let texts = items.and_then(|items| items.iter().map(Value::as_str).collect());
    texts.ok_or_else(|| format!("`{name}` needs to be a list of at least two strings"))
}

/// A label, which files hold as a string or as a number.
fn plain(value: &Value) -> String {
    value.as_str().map_or_else(|| value.to_string(), |text| text.trim().into())
}

/// The place of the right choice among `count`, whose numbers start at `first`.
fn index(record: &Value, name: &str, first: usize, count: usize) -> Result<usize, String> {
    // pandas writes a column of whole numbers as `1.0` if it has ever had a gap.
    let number = plain(&record[name]).trim_end_matches(".0").parse::<usize>();
    let place = number.ok().and_then(|number| number.checked_sub(first));
    place.filter(|&place| place < count).ok_or_else(|| {
        let (found, last) = (&record[name], first + count - 1);
        let beside = if found.is_null() { ", here or in a NAME-labels.lst beside this file" } else { "" };
format!("`{name}` is {found}, but needs to be from {first} to {last}{beside}. A test split may have no answers: take the validation split")
    })
}

/// As Python's `str.capitalize`.
fn capitalised(text: &str) -> String {
    let mut characters = text.chars();
    String::from_iter(characters.next().into_iter().flat_map(char::to_uppercase))
        + &characters.as_str().to_lowercase()
}

/// HellaSwag's texts from wikiHow have tags in brackets, such as `[step]`.
fn without_markup(text: &str) -> String {
    let (text, mut kept) = (text.trim().replace(" [title]", ". "), String::new());
    let mut rest = &*text;
    while let Some((before, after)) = rest.split_once('[') {
        kept += before;
        rest = match after.split_once(']').filter(|(tag, _)| !tag.contains('\n')) {
            Some((_, behind)) => behind,
            None => {
                kept.push('[');
                after
            }
        };
    }
    (kept + rest).replace("  ", " ")
}
