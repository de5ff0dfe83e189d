//! Turns text into tokens and back.

#[cfg(feature = "tokenizers")]
mod amendments;
mod cuts;
mod decoder;
#[cfg(feature = "tokenizers")]
mod hugging_face;
mod open;
mod saved;
pub(super) mod settings;
mod start;
mod world;

use std::{
    fmt,
    sync::{Arc, OnceLock},
};

pub(super) use self::cuts::{CONTEXT_BYTES, PIECE_BYTES};
pub use self::decoder::Decoder;
use super::{
    error::{DataError, Result},
    stream::{Packed, Width},
};

/// Several times the largest in use, which have about 260,000 tokens in 35 MB.
const MAX_VOCABULARY: usize = 1 << 24;
const MAX_FILE_BYTES: usize = 256 << 20;
/// No UTF-8 text holds this byte.
const END_BYTE: u32 = 0xff;

/// Bytes, a Hugging Face tokenizer, or RWKV's World tokenizer. Clones share it.
///
/// ```
/// use burn_recurrent::data::Tokenizer;
///
/// let tokenizer = Tokenizer::open("bytes")?;
/// assert_eq!(tokenizer.encode("né")?, [110, 195, 169]);
/// assert_eq!(tokenizer.decode(&[110, 195, 169, tokenizer.end_token()]), "né");
/// # Ok::<(), burn_recurrent::data::DataError>(())
/// ```
#[derive(Clone)]
pub struct Tokenizer(Arc<Shared>);

struct Shared {
    name: String,
    model: Arc<dyn Model>,
    start: u32,
    fingerprint: String,
    inner_end: u32,
    lengths: OnceLock<Vec<u32>>,
}

/// What differs between the kinds of tokenizer.
trait Model: Send + Sync {
    fn kind(&self) -> saved::Kind;
    /// The file that it is read from, in a form that does not depend on how that was saved.
    fn text(&self) -> &str;
    fn vocabulary(&self) -> usize;
    fn end_token(&self) -> u32;
    fn encode(&self, text: &str) -> Result<Vec<u32>, String>;
    /// Takes only tokens in the vocabulary.
    fn decode(&self, tokens: &[u32]) -> String;
    /// The bytes of text that a token stands for.
    fn length(&self, token: u32) -> usize;

    /// That text, without what the files beside it have added.
    fn unamended_text(&self) -> &str {
        self.text()
    }

    /// Whether a special token that a text spells out is tokenised as any other text.
    fn splits_special_tokens(&self) -> bool {
        false
    }

    /// Whether the token spells one byte of a character that has no token of its own.
    fn is_fallback_byte(&self, _token: u32) -> bool {
        false
    }

    /// Whether the token was added to the vocabulary as a marker.
    fn is_added(&self, _token: u32) -> bool {
        false
    }

    /// What its makers put before each text.
    fn start_tokens(&self) -> Vec<u32> {
        Vec::new()
    }
}

impl Tokenizer {
    /// A token for each byte of UTF-8. The end token is 255, which UTF-8 never uses.
    pub fn bytes() -> Self {
        Self::new("bytes", Bytes)
    }

    /// The tokens of a text, without an end token or any other that the text does not spell out.
    pub fn encode(&self, text: &str) -> Result<Vec<u32>> {
        self.0.model.encode(text).map_err(|reason| DataError::unusable(self, reason))
    }

    /// The text of some tokens. It leaves out end tokens and numbers past the vocabulary, and has
    /// U+FFFD for bytes that are not UTF-8.
    pub fn decode(&self, tokens: &[u32]) -> String {
        let is_text = |&token: &u32| token != self.end_token() && (token as usize) < self.vocabulary();
        self.0.model.decode(&tokens.iter().copied().filter(is_text).collect::<Vec<_>>())
    }

    /// One more than the highest token.
    pub fn vocabulary(&self) -> usize {
        self.0.model.vocabulary()
    }

    /// The token that follows each document.
    pub fn end_token(&self) -> u32 {
        self.0.model.end_token()
    }

    /// A hash of the tokenizer's contents and its start and end tokens, whatever its name.
    pub fn fingerprint(&self) -> &str {
        &self.0.fingerprint
    }

    fn new(name: impl fmt::Display, model: impl Model + 'static) -> Self {
        Self::starting(name.to_string(), Arc::new(model), None)
    }

    pub(crate) fn is_special(&self, token: u32) -> bool {
        token == self.end_token() || self.0.model.is_added(token)
    }

    pub(crate) fn start_tokens(&self) -> Vec<u32> {
        self.0.model.start_tokens()
    }

    pub(super) fn width(&self) -> Width {
        Width::for_vocabulary(self.vocabulary())
    }

    pub(super) fn pack(&self, tokens: &[u32]) -> Packed {
        // A vocabulary that fills its width leaves no room for the number after it.
        let needed = self.vocabulary() + usize::from(tokens.contains(&self.inner_end()));
        Packed::new(tokens, Width::for_vocabulary(needed), self.end_token())
    }

    /// What a corpus stores for an end token that ends no document. No token has this number.
    pub(super) fn inner_end(&self) -> u32 {
        self.0.inner_end
    }

    /// The token that a corpus has stored as this.
    pub(super) fn restored(&self, stored: u32) -> u32 {
        if stored == self.inner_end() { self.end_token() } else { stored }
    }

    /// The bytes of text that each token stands for.
    pub(super) fn lengths(&self) -> &[u32] {
        let length = |token| if token == self.end_token() { 0 } else { self.0.model.length(token) as u32 };
        self.0.lengths.get_or_init(|| (0..self.vocabulary() as u32).map(length).collect())
    }
}

/// The name that it was opened by.
impl fmt::Display for Tokenizer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0.name)
    }
}

impl fmt::Debug for Tokenizer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Tokenizer").field(&self.0.name).finish()
    }
}

struct Bytes;

impl Model for Bytes {
    fn kind(&self) -> saved::Kind {
        saved::Kind::Bytes
    }

    fn text(&self) -> &str {
        ""
    }

    fn vocabulary(&self) -> usize {
        256
    }

    fn end_token(&self) -> u32 {
        END_BYTE
    }

    fn encode(&self, text: &str) -> Result<Vec<u32>, String> {
        Ok(text.bytes().map(u32::from).collect())
    }

    fn decode(&self, tokens: &[u32]) -> String {
        String::from_utf8_lossy(&tokens.iter().map(|&token| token as u8).collect::<Vec<_>>()).into()
    }

    fn length(&self, _: u32) -> usize {
        1
    }
}
