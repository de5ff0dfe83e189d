//! The token that a model reads before each text.

use std::sync::{Arc, OnceLock};

use serde_json::Value;

use super::{Model, Shared, Tokenizer, saved::Kind};
use crate::data::stream::{hash, hex};

/// What RWKV's published models were trained behind.
const RWKV_START: u32 = 0;
/// Follows the hash in the fingerprint of a tokenizer whose start token is not its end token.
const START_MARK: char = '+';

impl Tokenizer {
    /// The token that a model is shown before each text: the one that the tokenizer's file puts there, such
    /// as `<s>`, or else the end token. A saved tokenizer keeps the one that it had.
    pub fn start_token(&self) -> u32 {
        self.0.start
    }

    /// Whether both give every text the same tokens and the same end token. Their start tokens may differ, and
    /// one may lack what the files beside the other's `tokenizer.json` add.
    pub fn has_tokens_of(&self, other: &Self) -> bool {
        // All that a `tokenizer.json` says, but for the tokens that it puts around a text.
        let unframed = |text: &str| {
            let mut json: Value = serde_json::from_str(text).ok()?;
            json.as_object_mut()?.remove("post_processor");
            Some(json)
        };
        let (one, another) = (&self.0.model, &other.0.model);
        let mut pairs = vec![
            [one.unamended_text(), another.text()],
            [one.text(), another.text()],
            [one.text(), another.unamended_text()],
        ];
        pairs.dedup();
        let agree = |[one, another]: [&str; 2]| {
            one == another || unframed(one).is_some_and(|own| Some(own) == unframed(another))
        };
        self.end_token() == other.end_token() && pairs.into_iter().any(agree)
    }

    /// With the start token of a published RWKV-7, unless the tokenizer has its own or 0 stands for text.
    pub(crate) fn for_published_rwkv(&self) -> Self {
        match self.start_tokens().is_empty() && self.is_special(RWKV_START) {
            true => self.with_start_token(RWKV_START),
            false => self.clone(),
        }
    }

    pub(crate) fn is_hugging_face(&self) -> bool {
        matches!(self.0.model.kind(), Kind::HuggingFace)
    }

    /// Whether these [fingerprints](Self::fingerprint) differ in nothing but the start token.
    pub(crate) fn agree_but_for_start([one, other]: [&str; 2]) -> bool {
        one.split(START_MARK).next() == other.split(START_MARK).next()
    }

    pub(super) fn with_start_token(&self, start: u32) -> Self {
        Self::starting(self.0.name.clone(), self.0.model.clone(), Some(start))
    }

    pub(super) fn starting(name: String, model: Arc<dyn Model>, start: Option<u32>) -> Self {
        let end = model.end_token();
        let start = start.unwrap_or_else(|| if let [only] = model.start_tokens()[..] { only } else { end });
        let splitting = model.splits_special_tokens().then_some(&b"split"[..]);
        let mut fingerprint =
            hex(hash([model.text().as_bytes(), &end.to_le_bytes()].into_iter().chain(splitting)));
        if start != end {
            fingerprint += &format!("{START_MARK}{start}");
        }
        let inner_end = model.vocabulary() as u32;
        Self(Arc::new(Shared { name, model, start, fingerprint, inner_end, lengths: OnceLock::new() }))
    }
}
