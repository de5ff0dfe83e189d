use std::fmt;

use serde::{Deserialize, Serialize};

/// What a [`Corpus`](super::Corpus) holds. Store it with a run, to check the data when that resumes.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Summary {
    /// The paths or the name that the corpus was given.
    pub name: String,
    /// The tokenizer's name.
    pub tokenizer: String,
    /// See [`Tokenizer::fingerprint`](super::Tokenizer::fingerprint).
    pub tokenizer_fingerprint: String,
    /// The number of tokens, end tokens included.
    pub tokens: u64,
    /// The number of documents, or parts of one.
    pub documents: u64,
    /// In a corpus of prompts and answers, the tokens of the answers. No others are predicted.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub answer_tokens: Option<u64>,
    /// A hash of the tokens. It stays the same when their files move or change format.
    pub fingerprint: String,
    /// For a part of a corpus, where each of its ranges of tokens starts and ends in that corpus.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub places: Option<Vec<[u64; 2]>>,
}

/// What a corpus has of one of its [sources](super::Corpus::sources). It prints as its tokens and documents.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Share {
    /// A file's path, or a phrase for several.
    pub name: String,
    /// The number of tokens, end tokens included.
    pub tokens: u64,
    /// The number of documents, or parts of one.
    pub documents: u64,
}

impl Summary {
    /// Says how this differs from the corpus `before`, unless the tokenizer and the tokens are the same.
    pub fn difference(&self, before: &Self) -> Option<String> {
        if self.tokenizer_fingerprint != before.tokenizer_fingerprint {
            let fingerprints = [&*self.tokenizer_fingerprint, &*before.tokenizer_fingerprint];
            Some(match self.tokenizer == before.tokenizer {
                _ if super::Tokenizer::agree_but_for_start(fingerprints) => {
                    "texts start with another token than they did: use the tokenizer saved in the run's folder".into()
                }
                true => format!("the tokenizer {} has changed", self.tokenizer),
                false => format!("the tokenizer is {}, but was {}", self.tokenizer, before.tokenizer),
            })
        } else if self.fingerprint == before.fingerprint {
            None
        } else if [self.tokens, self.documents] == [before.tokens, before.documents] {
            Some(format!(
                "the data is {self}, as many as {} had, but their contents or order differ",
                before.name
            ))
        } else {
            Some(format!("the data is {self}, but was {before}"))
        }
    }
}

impl fmt::Display for Summary {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}: {} in {}", self.name, count(self.tokens, "token"), count(self.documents, "document"))?;
        self.answer_tokens.map_or(Ok(()), |tokens| write!(f, ", with {}", count(tokens, "answer token")))
    }
}

impl fmt::Display for Share {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} in {}", count(self.tokens, "token"), count(self.documents, "document"))
    }
}

/// Such as "1 token" or "12,000 tokens".
pub(super) fn count(number: u64, noun: &str) -> String {
    let mut digits = number.to_string();
    for at in (1..digits.len()).rev().skip(2).step_by(3) {
        digits.insert(at, ',');
    }
    format!("{digits} {noun}{}", if number == 1 { "" } else { "s" })
}
