//! Tokenises records that have a prompt and an answer.

use std::{iter::zip, path::Path};

use rayon::prelude::*;

use super::{
    Tokenizer,
    error::{DataError, Result},
    layout::Layout,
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
    /// One for each of the layout's fields.
    pub values: Vec<String>,
    pub path: &'a Path,
    /// Counted from 1 in its file.
    pub number: u64,
}

impl Example<'_> {
    fn encode(&self, layout: &Layout, tokenizer: &Tokenizer) -> Result<Vec<u32>, String> {
        let (first, second) = (&self.values[0], &self.values[1]);
        if let Layout::Messages { template, .. } = layout {
            return template.marked_tokens(tokenizer, first, second);
        }
        // As any document, it follows an end token and ends with one.
        let Exchange { mut prompt, mut answer } =
            Exchange::new(tokenizer, |text| tokenizer.try_encode(text), first, second)?;
        let (end, mut marked) = (tokenizer.end_token(), Vec::new());
        prompt.insert(0, end);
        answer.extend((answer.last() != Some(&end)).then_some(end));
        marks::push(&mut marked, true, &prompt, &answer);
        Ok(marked)
    }
}

/// Tokenises the examples on all cores. Of several errors it returns the earliest.
pub fn encode(layout: &Layout, tokenizer: &Tokenizer, examples: &[Example]) -> Result<Vec<Packed>> {
    let encode = |example: &Example| match example.encode(layout, tokenizer) {
        Ok(marked) => Ok(marks::pack(&marked)),
        Err(reason) => Err(DataError::invalid_at(example.path, format!("record {}", example.number), reason)),
    };
    examples.par_iter().map(encode).collect::<Vec<_>>().into_iter().collect()
}
