//! Which fields of a record are read, and what they mean.

use std::cell::Cell;

use super::{
    chat::{self, ChatTemplate},
    error::{DataError, Result},
    formats::{self, ANSWER, Field, Kind, MESSAGES, PROMPT, TEXT, Values},
    sources::{Format, Source},
};

const INSTRUCTION: &str = "instruction";
/// OpenAI's and TRL's name, ShareGPT's, and LMSYS's.
const CONVERSATIONS: [&str; 3] = [MESSAGES, "conversations", "conversation"];
const PAIRS: [[&str; 2]; 5] = [
    [PROMPT, ANSWER],
    [PROMPT, "completion"],
    [PROMPT, "response"],
    [INSTRUCTION, "output"],
    [INSTRUCTION, "response"],
];
/// How many files are searched for known fields.
const SEARCHED_FILES: usize = 8;
/// How much of a JSON file's texts is searched for a record with answers.
const SEARCHED_TEXT_BYTES: usize = 1 << 20;
/// Goes up when the same records would give other tokens or marks.
const RECORDS_VERSION: &str = "records 3";

/// The fields that hold a record's contents.
#[derive(Clone, Debug)]
pub enum Names {
    Text(String),
    /// The prompt's field, and the answer's.
    Answers([String; 2]),
    Messages(String),
}

/// How a corpus's records are read.
pub struct Layout {
    /// Without these, each file's own records decide.
    names: Option<Names>,
    pub template: Option<ChatTemplate>,
    pub skips_bad_records: bool,
    has_answers: bool,
}

/// How one file's records are read.
pub struct Shape {
    pub names: Names,
    /// Whether a prompt and its answer are two messages, and not one plain text.
    pub is_chat: bool,
    /// Whether `label` numbers classes, so that 0 is one of them and no verdict.
    pub has_classes: bool,
}

impl Layout {
    /// Errors call the corpus `name`.
    pub fn new(
        name: &str,
        sources: &[Source],
        names: Option<Names>,
        template: Option<ChatTemplate>,
        skips_bad_records: bool,
    ) -> Result<Self> {
        if let Some(Names::Answers([prompt, answer])) = &names
            && prompt == answer
        {
            return Err(DataError::unusable(
                name,
                format!("`{prompt}` cannot be both the prompt and the answer"),
            ));
        }
        let layout = Self { names, template, skips_bad_records, has_answers: false };
        let mut files = sources.iter().filter(|source| source.format.has_records()).take(SEARCHED_FILES);
        let first = files.find_map(|source| layout.names_in(source).transpose()).transpose()?;
        let has_answers = !matches!(first.or(layout.names.clone()), None | Some(Names::Text(_)));
        Ok(Self { has_answers, ..layout })
    }

    pub fn has_answers(&self) -> bool {
        self.has_answers
    }

    /// All that the tokens depend on, for the name of their cache.
    pub fn key(&self) -> Vec<String> {
        let mut key = match &self.names {
            None => vec![TEXT.to_owned()],
            Some(names) => vec![format!("{names:?}")],
        };
        key.push(RECORDS_VERSION.into());
        if self.has_answers {
            key.push("answers".into());
            key.extend(self.template.as_ref().map(ChatTemplate::fingerprint));
        }
        key.extend(self.skips_bad_records.then(|| "skipping".into()));
        key
    }

    pub fn shape(&self, source: &Source) -> Result<Shape> {
        let refuse = |reason: String| Err(DataError::invalid(&source.path, reason));
        let usual =
            if self.has_answers { Names::Messages(MESSAGES.into()) } else { Names::Text(TEXT.into()) };
        let found = self.names_in(source)?;
        match &found {
            Some(Names::Text(_)) if self.has_answers => {
                return refuse("has texts, so it cannot be read with prompts and answers".into());
            }
            Some(Names::Messages(field) | Names::Answers([field, _])) if !self.has_answers => {
                return refuse(format!(
                    "has `{field}`, so it cannot be read with texts, unless the text field is named"
                ));
            }
            Some(Names::Messages(field)) if self.template.is_none() => {
                return refuse(format!(
                    "has conversations in `{field}`: name a chat template, or a text field to learn instead"
                ));
            }
            _ => {}
        }
        let mut shape = Shape { names: found.unwrap_or(usual), is_chat: false, has_classes: false };
        shape.is_chat = self.template.is_some() && self.needs_chat(source, &shape);
        if self.has_answers {
            let is_class = |values: &Values| chat::has_class(values).then_some(());
            let label = [Field::optional(chat::LABEL)];
            shape.has_classes = formats::find(source, &label, self.skips_bad_records, is_class).is_some();
        }
        Ok(shape)
    }

    fn names_in(&self, source: &Source) -> Result<Option<Names>> {
        if self.names.is_some() {
            return Ok(self.names.clone());
        }
        let mut known = [&[TEXT], &CONVERSATIONS[..], PAIRS.as_flattened()].concat();
        known.sort();
        known.dedup();
        let fields = Vec::from_iter(known.into_iter().map(Field::optional));
        // A text decides only if no later record has answers. All rows of a table have the same fields.
        let (has_text, bytes) = (Cell::new(false), Cell::new(0));
        let found = formats::find(source, &fields, self.skips_bad_records, |values| {
            let found = self.recognise(values)?;
            has_text.set(has_text.get() || matches!(found, Ok(Names::Text(_))));
            bytes.set(bytes.get() + values.bytes());
            let may_change = CONVERSATIONS.iter().any(|field| values.has(field))
                || PAIRS.iter().any(|pair| pair.iter().all(|field| values.has(field)))
                || source.format == Format::Json && bytes.get() < SEARCHED_TEXT_BYTES;
            Some(found).filter(|found| !(may_change && matches!(found, Ok(Names::Text(_)))))
        });
        let found = found.or_else(|| has_text.get().then(|| Ok(Names::Text(TEXT.into()))));
        found.transpose().map_err(|reason| DataError::invalid(&source.path, reason))
    }

    /// A `text` beside other fields is usually what `datasets.map` has rendered from them, so they win.
    fn recognise(&self, values: &Values) -> Option<Result<Names, String>> {
        let text = values.filled(TEXT).map(|json| serde_json::from_str::<String>(json).unwrap_or_default());
        let has_turns =
            |field: &&str| values.filled(field).is_some_and(|json| text.is_none() || lists_objects(json));
        if let Some(field) = CONVERSATIONS.into_iter().find(has_turns) {
            return Some(Ok(Names::Messages(field.into())));
        }
        let pair = PAIRS.into_iter().find(|pair| pair.iter().all(|field| values.filled(field).is_some()));
        let is_there = |field: &&str| values.has(field) && values.get(field) != "null";
        let pair = pair.or(PAIRS.into_iter().find(|pair| text.is_none() && pair.iter().all(is_there)));
        let is_rendered = |text: &str, answer| {
            serde_json::from_str::<String>(values.get(answer)).ok().is_none_or(|it| text.contains(it.trim()))
        };
        Some(match (pair, text) {
            (None, text) => Ok(text.map(|_| Names::Text(TEXT.into()))?),
            // Alpaca's `text` has the only wording that joins its fields.
            (Some([INSTRUCTION, _]), Some(_)) if self.template.is_none() => Ok(Names::Text(TEXT.into())),
            (Some([prompt, answer]), Some(text)) if !is_rendered(&text, answer) => Err(format!(
                "has `{TEXT}` as well as `{prompt}` and `{answer}`: name the text field, or those two"
            )),
            (Some(pair), _) => Ok(Names::Answers(pair.map(Into::into))),
        })
    }

    /// Whether the file's prompts are instructions, or come with fields that only a conversation has room for.
    fn needs_chat(&self, source: &Source, shape: &Shape) -> bool {
        let Names::Answers([prompt, _]) = &shape.names else { return false };
        let is_instruction = prompt == INSTRUCTION;
        let asks = |values: &Values| {
            let has_input = is_instruction && chat::INPUTS.iter().any(|field| values.has(field));
            (has_input || chat::left_out(values, &chat::CHAT_FIELDS).is_some()).then_some(())
        };
        is_instruction && self.names.is_none()
            || formats::find(source, &shape.fields(), self.skips_bad_records, asks).is_some()
    }
}

impl Shape {
    pub fn fields(&self) -> Vec<Field<'_>> {
        let field = |role, name, kind| Field { role, name, kind };
        let (mut fields, others) = match &self.names {
            Names::Text(text) => return vec![field(TEXT, &**text, Kind::Text)],
            Names::Messages(name) => (vec![field(MESSAGES, &**name, Kind::Json)], chat::other_fields(false)),
            Names::Answers([prompt, answer]) => (
                vec![field(PROMPT, &**prompt, Kind::Json), field(ANSWER, &**answer, Kind::Json)],
                chat::other_fields(true),
            ),
        };
        for other in others {
            if fields.iter().all(|field| !formats::is_same_name(field.name, other)) {
                fields.push(Field::optional(other));
            }
        }
        fields
    }
}

/// Whether this is a list of objects, or a string that holds one.
fn lists_objects(json: &str) -> bool {
    let inner = serde_json::from_str::<String>(json).ok();
    let items = inner.as_deref().unwrap_or(json).trim_start().strip_prefix('[');
    items.is_some_and(|items| items.trim_start().starts_with('{'))
}
