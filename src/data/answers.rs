//! Tokenises records that have a prompt and an answer.

use std::{
    iter::zip,
    path::Path,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
};

use rayon::prelude::*;

use super::{
    Tokenizer,
    chat::{self, ChatTemplate},
    error::{DataError, Result},
    formats::{ANSWER, Origin, PROMPT, Values},
    layout::{Layout, Names, Shape},
    marks,
    stream::Packed,
};

/// Texts behind which an answer may be tokenised, so that it is not taken for a text's start.
const LEADS: [&str; 4] = ["", "\n", ".", "0"];

/// The tokens of a prompt, and those that follow it.
pub struct Exchange {
    pub prompt: Vec<u32>,
    pub answer: Vec<u32>,
}

impl Exchange {
    /// The prompt keeps the tokens that it has alone, which are what a model will be given. So a token
    /// that would span its end is split there.
    pub fn new(
        tokenizer: &Tokenizer,
        encode: impl Fn(&str) -> Result<Vec<u32>, String>,
        prompt: &str,
        answer: &str,
    ) -> Result<Self, String> {
        let (whole, prompt) = (encode(&[prompt, answer].concat())?, encode(prompt)?);
        if !whole.starts_with(&prompt) {
            let text = tokenizer.decode(&whole);
            let behind = |lead: &str| {
                let tokens = encode(&[lead, answer].concat()).ok()?;
                let answer = tokens.strip_prefix(&*encode(lead).ok()?)?;
                (tokenizer.decode(&[&prompt[..], answer].concat()) == text).then(|| answer.to_vec())
            };
            if let Some(answer) = LEADS.into_iter().find_map(behind) {
                return Ok(Self { prompt, answer });
            }
        }
        Ok(Self::where_they_part(&prompt, &whole))
    }

    /// The answer is all of `whole` from the first token that `prompt` lacks.
    pub fn where_they_part(prompt: &[u32], whole: &[u32]) -> Self {
        let (prompt, answer) = whole.split_at(common_length(prompt, whole));
        Self { prompt: prompt.into(), answer: answer.into() }
    }
}

pub fn common_length<T: PartialEq>(one: &[T], other: &[T]) -> usize {
    zip(one, other).take_while(|(one, other)| one == other).count()
}

/// A record as its file has it.
pub struct Example<'a> {
    pub values: Values,
    pub shape: Arc<Shape>,
    pub path: &'a Path,
    pub origin: Origin,
}

/// The marked tokens of a record.
pub struct Encoded {
    pub packed: Packed,
    /// The places in a row that its longest document takes.
    pub length: u64,
    /// What it sets in the chat template, if it is a conversation.
    pub variables: Option<chat::Variables>,
}

impl Example<'_> {
    /// The fields of its prompt and its answer, unless it is a conversation.
    fn plain_names(&self) -> Option<&[String; 2]> {
        match &self.shape.names {
            Names::Answers(names) if !self.shape.is_chat && !chat::has_lists(&self.values) => Some(names),
            _ => None,
        }
    }

    fn encode(&self, layout: &Layout, tokenizer: &Tokenizer) -> Result<Vec<u32>, String> {
        chat::check_wanted(&self.values, self.shape.has_classes)?;
        let Some(names) = self.plain_names() else {
            let template = layout.template.as_ref().ok_or("has a conversation: name a chat template")?;
            return template.marked_tokens(tokenizer, &self.values);
        };
        if let Some(field) = chat::left_out(&self.values, &[&chat::CHAT_FIELDS[..], &chat::INPUTS].concat()) {
            let advice =
                if layout.template.is_none() { "name a chat template" } else { "write it as `messages`" };
            return Err(format!(
                "has `{field}`, for which a plain prompt has no place: {advice}, or move it into `{}`",
                names[0]
            ));
        }
        let (first, second) = (&self.string(PROMPT, &names[0])?, &self.string(ANSWER, &names[1])?);
        // As any document, it follows the start token and ends with the end token.
        let Exchange { mut prompt, mut answer } =
            Exchange::new(tokenizer, |text| tokenizer.try_encode(text), first, second)?;
        let (end, mut marked) = (tokenizer.end_token(), Vec::new());
        prompt.insert(0, tokenizer.start_token());
        answer.extend((answer.last() != Some(&end)).then_some(end));
        marks::push(&mut marked, true, &prompt, &answer);
        Ok(marked)
    }

    fn string(&self, role: &str, name: &str) -> Result<String, String> {
        let json = self.values.get(role);
        serde_json::from_str(json)
            .map_err(|_| format!("has {json:.40} in `{name}`, which needs a valid string"))
    }
}

/// Tokenises the examples on all cores. Unless bad ones are skipped, those after an error may be missing.
pub fn encode(layout: &Layout, tokenizer: &Tokenizer, examples: &[Example]) -> Result<Vec<Result<Encoded>>> {
    let last = AtomicUsize::new(usize::MAX);
    let encode = |(index, example): (usize, &Example)| {
        let marked = (index < last.load(Relaxed)).then(|| example.encode(layout, tokenizer))?;
        if marked.is_err() && !layout.skips_bad_records {
            last.fetch_min(index, Relaxed);
        }
        let encoded = marked.map(|marked| Encoded {
            packed: marks::pack(&marked),
            length: marks::longest(&marked),
            variables: example.plain_names().is_none().then(|| chat::default_variables(&example.values)),
        });
        Some(encoded.map_err(|reason| DataError::invalid_at(example.path, example.origin, reason)))
    };
    let results = examples.par_iter().enumerate().filter_map(encode).collect();
    // That is the template's fault, and no reason to skip records.
    layout.template.as_ref().map_or(Ok(()), ChatTemplate::check_not_stalled)?;
    Ok(results)
}
