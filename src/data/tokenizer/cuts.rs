//! Tokenises a long text in pieces, since Hugging Face's tokenizers take over 100 bytes of memory for each of text.
//!
//! A cut goes where the text after it leaves the tokens before it unchanged. The next piece is then
//! tokenised behind a lead of that earlier text, so that it is not taken for a document's start.

use super::Tokenizer;

pub const PIECE_BYTES: usize = 64 << 10;
/// The text that is looked at on each side of a cut. It is longer than any usual token.
pub const CONTEXT_BYTES: usize = 256;
/// How far back from a full piece a cut is sought, and how many places of each kind are tried.
const SEARCH_BYTES: usize = 4 << 10;
const TRIES: usize = 32;
/// A text of up to this length is tokenised whole.
const MAX_WHOLE_BYTES: usize = 512 << 10;

impl Tokenizer {
    /// For a caller that knows the text's place.
    pub(in crate::data) fn try_encode(&self, mut text: &str) -> Result<Vec<u32>, String> {
        if text.len() <= MAX_WHOLE_BYTES {
            return self.encode_whole(text);
        }
        let (mut tokens, mut lead) = (Vec::new(), 0);
        while text.len() >= PIECE_BYTES + CONTEXT_BYTES {
            let (start, at) = self.find_cut(text);
            tokens.extend(self.encode_piece(&text[..at], lead)?);
            (text, lead) = (&text[start..], at - start);
        }
        tokens.extend(self.encode_piece(text, lead)?);
        Ok(tokens)
    }

    /// Where the second piece's lead starts, and where the first piece ends. The text must have a piece and
    /// its context.
    pub(in crate::data) fn find_cut(&self, text: &str) -> (usize, usize) {
        let limit = text.floor_char_boundary(PIECE_BYTES);
        let places = (limit - SEARCH_BYTES..=limit).rev().filter(|&at| text.is_char_boundary(at));
        let ends_word =
            |&at: &usize| text[at..].starts_with([' ', '\n']) && !text[..at].ends_with(char::is_whitespace);
        let mut candidates = places.clone().filter(ends_word).take(TRIES).chain(places.take(TRIES));
        let clean = candidates.find_map(|at| {
            let [start, end] =
                [at - CONTEXT_BYTES, at + CONTEXT_BYTES].map(|at| text.floor_char_boundary(at));
            let [before, across] = [at, end].map(|end| self.encode_whole(&text[start..end]).ok());
            across?.starts_with(&before?).then_some((start, at))
        });
        clean.unwrap_or((limit, limit))
    }

    /// The tokens of a piece, without those of its first `lead` bytes.
    pub(in crate::data) fn encode_piece(&self, text: &str, lead: usize) -> Result<Vec<u32>, String> {
        let tokens = self.encode_whole(text)?;
        if lead == 0 {
            return Ok(tokens);
        }
        let (lead, own) = text.split_at(lead);
        match tokens.strip_prefix(&*self.encode_whole(lead)?) {
            Some(tokens) => Ok(tokens.into()),
            None => self.encode_whole(own),
        }
    }

    fn encode_whole(&self, text: &str) -> Result<Vec<u32>, String> {
        self.0.model.encode(text).map_err(|reason| format!("the tokenizer {self} cannot encode it: {reason}"))
    }
}
