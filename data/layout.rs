//! Which fields of a record are read, and what they mean.

use super::{
    chat::ChatTemplate,
    error::{DataError, Result},
    formats::{self, Field, Kind},
    sources::Source,
};

const TEXT: &str = "text";
const MESSAGES: &str = "messages";
const TOOLS: &str = "tools";
const PROMPT: &str = "prompt";
const ANSWERS: [&str; 3] = ["answer", "completion", "response"];
/// Goes up when the same records would give other tokens or marks.
const ANSWERS_VERSION: &str = "answers 1";

/// The fields that a user has named.
#[derive(Clone, Debug)]
pub enum Names {
    Text(String),
    Answers([String; 2]),
    Messages(String),
}

#[derive(Debug)]
pub enum Layout {
    Text(String),
    /// The prompt's field, and the answer's.
    Answers([String; 2]),
    Messages {
        field: String,
        template: ChatTemplate,
    },
}

impl Names {
    /// Goes by the first record. One that cannot be read is left for the reader to report.
    pub fn recognise(sources: &[Source]) -> Self {
        let known = Vec::from_iter([TEXT, MESSAGES, PROMPT].into_iter().chain(ANSWERS));
        let found = sources.iter().find_map(|source| formats::present(source, &known)).unwrap_or_default();
        let has = |name: &&str| found.contains(name);
        match ANSWERS.into_iter().find(has) {
            _ if has(&TEXT) => Self::Text(TEXT.into()),
            _ if has(&MESSAGES) => Self::Messages(MESSAGES.into()),
            Some(answer) if has(&PROMPT) => Self::Answers([PROMPT.into(), answer.into()]),
            _ => Self::Text(TEXT.into()),
        }
    }
}

impl Layout {
    /// Errors call the corpus `name`.
    pub fn new(name: &str, names: Names, template: Option<ChatTemplate>) -> Result<Self> {
        match (names, template) {
            (Names::Text(field), _) => Ok(Self::Text(field)),
            (Names::Answers([prompt, answer]), _) if prompt == answer => {
                Err(DataError::unusable(name, format!("`{prompt}` cannot be both the prompt and the answer")))
            }
            (Names::Answers(fields), _) => Ok(Self::Answers(fields)),
            (Names::Messages(field), Some(template)) => Ok(Self::Messages { field, template }),
            (Names::Messages(field), None) => Err(DataError::unusable(
                name,
                format!("has conversations in `{field}`: name a chat template"),
            )),
        }
    }

    pub fn has_answers(&self) -> bool {
        !matches!(self, Self::Text(_))
    }

    pub fn fields(&self) -> Vec<Field<'_>> {
        let field = |role, name, kind| Field { role, name, kind };
        match self {
            Self::Text(text) => vec![field(TEXT, text.as_str(), Kind::Text)],
            Self::Answers([prompt, answer]) => {
                vec![
                    field(PROMPT, prompt.as_str(), Kind::Text),
                    field(ANSWERS[0], answer.as_str(), Kind::Text),
                ]
            }
            Self::Messages { field: name, .. } => {
                vec![field(MESSAGES, name.as_str(), Kind::Json), field(TOOLS, TOOLS, Kind::Optional)]
            }
        }
    }

    /// All that the tokens depend on, for the name of their cache.
    pub fn key(&self) -> Vec<String> {
        match self {
            Self::Text(field) => vec![field.clone()],
            Self::Answers([prompt, answer]) => {
                [ANSWERS_VERSION, PROMPT, prompt, answer].map(Into::into).into()
            }
            Self::Messages { field, template } => {
                [ANSWERS_VERSION, MESSAGES, field, &template.fingerprint()].map(Into::into).into()
            }
        }
    }
}
