//! How an answer begins and ends under a template. Training, generation and exports all ask here.

use std::sync::Once;

use minijinja::Value;

use super::{ChatTemplate, Conversation, Message, NAME, encode};
use crate::data::{
    Tokenizer,
    answers::common_length,
    error::{DataError, Result},
};

/// Made-up messages, whose places in the text show what the template writes around any other.
const QUESTION: &str = "Ready?";
const ANSWER: &str = "Yes, quite";
const NEXT_QUESTION: &str = "Since when";

/// What a model that was tuned on a template writes around an answer.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct Framing {
    /// What comes first, to close a reasoning that the generation prompt opens.
    pub lead: String,
    /// The token that ends the turn, if one does.
    pub end_token: Option<u32>,
    /// The text that ends the turn, unless a special token does. Other tokens may spell it too.
    pub stop_string: Option<String>,
    /// Whether training adds the end token, because nothing that the template writes can end the turn.
    pub is_end_added: bool,
}

/// The text around a plain answer.
pub(super) struct Probe {
    /// What training puts between the generation prompt and the answer, unless it follows the template.
    lead: Option<String>,
    /// What follows the answer if it is the last message.
    closing: String,
    /// Whether the text ends with the answer itself, so that only the next turn shows where that ends.
    is_unclosed: bool,
}

impl ChatTemplate {
    pub(crate) fn framing(&self, tokenizer: &Tokenizer) -> Result<Framing> {
        let probe = self.probe(&[]).map_err(|reason| DataError::unusable(NAME, reason))?;
        let tokens = |text: &str| encode(tokenizer, text).map_err(|reason| DataError::unusable(NAME, reason));
        // Behind a word, since a tokenizer may put a space before a text of its own.
        let (word, closed) = (tokens(ANSWER)?, tokens(&format!("{ANSWER}{}", probe.closing))?);
        let closing_tokens = &closed[common_length(&word, &closed)..];
        let framing = Framing { lead: probe.lead.clone().unwrap_or_default(), ..Framing::default() };
        if let Some(&special) = closing_tokens.iter().find(|&&token| tokenizer.is_special(token)) {
            return Ok(Framing { end_token: Some(special), ..framing });
        }
        if probe.needs_end_token() || probe.closing.is_empty() {
            let is_end_added = probe.needs_end_token();
            return Ok(Framing { stop_string: self.next_turn(), is_end_added, ..framing });
        }
        let end_token = match closing_tokens {
            &[only] if closed.starts_with(&word) => Some(only),
            _ => None,
        };
        let visible = probe.closing.trim_end();
        let stop_string = if visible.is_empty() { &probe.closing[..] } else { visible };
        Ok(Framing { end_token, stop_string: Some(stop_string.into()), ..framing })
    }

    /// The `variables` are a record's own.
    pub(super) fn probe(&self, variables: &[(Value, Value)]) -> Result<Probe, String> {
        let messages = [Message::new("user", QUESTION), Message::new("assistant", ANSWER)];
        let conversation = Conversation { variables: variables.into(), ..Conversation::of(&messages) };
        let text = |end: usize, add_generation_prompt| self.text(&conversation, ..end, add_generation_prompt);
        let (before, prompt, whole) = (text(1, false)?, text(1, true)?, text(2, false)?);
        let answer = (!whole.starts_with(&prompt)).then(|| continuation(&before, &prompt, &whole)).flatten();
        Ok(Probe {
            lead: answer.and_then(|answer| Some(answer.rsplit_once(ANSWER)?.0.into())),
            closing: whole.rsplit_once(ANSWER).map_or("", |(_, closing)| closing).into(),
            is_unclosed: whole.ends_with(ANSWER),
        })
    }

    /// What lies between an answer and the next question, such as a blank line and `User:`.
    fn next_turn(&self) -> Option<String> {
        let turns = [("user", QUESTION), ("assistant", ANSWER), ("user", NEXT_QUESTION)];
        let text = self.render(&turns.map(|(role, content)| Message::new(role, content)), false).ok()?;
        let between = text.rsplit_once(ANSWER)?.1.rsplit_once(NEXT_QUESTION)?.0.trim_end();
        (!between.is_empty()).then(|| between.into())
    }
}

impl Probe {
    /// Adds the end token to an answer that [needs it](Self::needs_end_token).
    pub(super) fn end_turn(&self, answer: &mut Vec<u32>, tokenizer: &Tokenizer) {
        static WARNED: Once = Once::new();
        let closing = &self.closing;
        if self.needs_end_token() {
            answer.push(tokenizer.end_token());
        } else if self.is_blank() && tokenizer.decode(answer).trim().contains(closing) {
            WARNED.call_once(|| {
                log::warn!(
                    "{NAME} ends a turn with {closing:?}, so answers that hold it will stop there: add \
                     {{{{ eos_token }}}} to the template, behind each answer"
                );
            });
        }
    }

    /// An unclosed answer has no end to learn. Nor can a blank line end the turn of a model that reasons, since
    /// its reasoning is full of them.
    fn needs_end_token(&self) -> bool {
        self.is_unclosed || self.lead.is_some() && self.is_blank()
    }

    fn is_blank(&self) -> bool {
        !self.closing.is_empty() && self.closing.trim().is_empty()
    }
}

/// What a model should write after a generation `prompt` from which the finished turn, `whole`, departs.
/// `before` is the conversation without either.
///
/// That is the rest of the turn, behind the end of any reasoning that the prompt opens. There is none if the
/// prompt closes a reasoning that the turn fills, since that turn answers another prompt.
pub(super) fn continuation(before: &str, prompt: &str, whole: &str) -> Option<String> {
    let shared = |other: &str| prompt.floor_char_boundary(common_length(prompt.as_bytes(), other.as_bytes()));
    // An answer may happen to begin as the prompt's last word does, so they part at the start of a word.
    let common = prompt[..shared(whole)].trim_end_matches(|c: char| !c.is_whitespace() && !">]:".contains(c));
    let split = common.len().max(shared(before).min(shared(whole)));
    let (surplus, rest) = (&prompt[split..], &whole[split..]);
    match closing_of(surplus) {
        // GLM's templates write the closing tag alone before an answer without a reasoning.
        Some(closing) if !closing.is_empty() && rest.starts_with(closing.trim()) => Some(rest.into()),
        Some(closing) => Some(closing + rest.trim_start_matches(' ')),
        None if !surplus.trim().is_empty() && rest.contains(surplus.trim()) => None,
        None => Some(rest.into()),
    }
}

/// What closes the tag that `text` opens, such as `<think`, `<think>` or `[THINK]`, if it opens one.
fn closing_of(text: &str) -> Option<String> {
    let compact = String::from_iter(text.split_whitespace());
    let (open, close) = [('<', '>'), ('[', ']')].into_iter().find(|&(open, _)| compact.starts_with(open))?;
    let name = compact[1..].split(close).next()?;
    if name.is_empty() || !name.chars().all(|c| c.is_alphanumeric() || "_-:".contains(c)) {
        return None;
    }
    let end_tag = format!("{open}/{name}{close}");
    let empty = format!("{open}{name}{close}{end_tag}");
    Some(match empty.strip_prefix(&compact).unwrap_or(&end_tag) {
        _ if compact.contains(&end_tag) => String::new(),
        missing if text.ends_with('\n') => format!("\n{missing}\n\n"),
        missing => format!("{missing}\n"),
    })
}
