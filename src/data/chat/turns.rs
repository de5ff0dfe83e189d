//! Finds the answers in a conversation's text.
//!
//! Each answer is learnt behind exactly the tokens that would prompt it. Turns share a sequence for as
//! long as each prompt begins with the sequence so far. Where a template rewrites an earlier turn, as by
//! dropping its reasoning, a new one begins.

use std::{cell::LazyCell, sync::Once};

use super::{ChatTemplate, NAME, encode, messages::Form, records::Record, replies::continuation};
use crate::data::{
    Tokenizer,
    answers::{Exchange, common_length},
    formats::Values,
    marks,
};

/// Each answer renders all the turns before it. This bounds their text together.
const MAX_RENDERED_BYTES: usize = 256 << 20;
const TOO_LONG: &str = "the conversation is too long: split it";

impl ChatTemplate {
    /// The [marked](marks) tokens of a record.
    pub(in crate::data) fn marked_tokens(
        &self,
        tokenizer: &Tokenizer,
        values: &Values,
    ) -> Result<Vec<u32>, String> {
        let record = Record::parse(self, values)?;
        let mark = |form| self.mark(tokenizer, &record, form);
        mark(Form::default())
            .or_else(|reason| record.other_forms().find_map(|form| mark(form).ok()).ok_or(reason))
    }

    fn mark(&self, tokenizer: &Tokenizer, record: &Record, form: Form) -> Result<Vec<u32>, String> {
        let (conversation, answers) = (record.conversation(form), record.answers()?);
        let text_for = |turn: usize, end: usize, add_generation_prompt| {
            let text = self.text(&conversation, ..end, add_generation_prompt);
            text.map_err(|reason| format!("at message {}, {NAME} {reason}", turn + 1))
        };
        let mut rendered = 0;
        let mut count = |text: String| {
            rendered += text.len();
            (rendered <= MAX_RENDERED_BYTES).then_some(text).ok_or_else(|| TOO_LONG.to_owned())
        };
        // Rendering is far quicker than tokenising, so a conversation that may be too long is measured first.
        if answers.len().saturating_mul(conversation.bytes) > MAX_RENDERED_BYTES / 2 {
            let mut bytes = 0;
            for &turn in answers.iter().rev() {
                bytes += 2 * text_for(turn, turn, true)?.len();
                if bytes > MAX_RENDERED_BYTES {
                    return Err(TOO_LONG.into());
                }
            }
        }
        let probe = LazyCell::new(|| self.probe(&conversation.variables).ok());
        let (mut tokens, mut begun) = (Vec::new(), 0);
        for turn in answers {
            let mut text = |end, add_generation_prompt| count(text_for(turn, end, add_generation_prompt)?);
            let (prompt, whole) = (text(turn, true)?, text(turn + 1, false)?);
            let shared = |other: &str| common_length(prompt.as_bytes(), other.as_bytes());
            if let Some(name) = record.turns[turn].bare_call()
                && memchr::memmem::find(&whole.as_bytes()[shared(&whole)..], name.as_bytes()).is_none()
            {
                static WARNED: Once = Once::new();
                WARNED.call_once(|| log::warn!("{NAME} writes no tool calls, so they are not learnt"));
                continue;
            }
            let encode = |text: &str| encode(tokenizer, text);
            let before = if whole.starts_with(&prompt) { String::new() } else { text(turn, false)? };
            let mut exchange = match whole.strip_prefix(&prompt) {
                Some(answer) => Exchange::new(tokenizer, encode, &prompt, answer)?,
                // Only the generation prompt differs, as when it opens a reasoning that the answer lacks.
                None if shared(&whole) >= shared(&before) => match continuation(&before, &prompt, &whole) {
                    Some(answer) => Exchange::new(tokenizer, encode, &prompt, &answer)?,
                    None => Exchange::where_they_part(&encode(&prompt)?, &encode(&whole)?),
                },
                None => {
                    return Err(format!(
                        "{NAME} changes the prompt of message {} when that message is added, so its answer \
                         cannot be told apart",
                        turn + 1
                    ));
                }
            };
            if exchange.answer.is_empty() {
                return Err(format!("{NAME} writes nothing for message {}", turn + 1));
            }
            if !exchange.answer.contains(&tokenizer.end_token())
                && let Some(probe) = &*probe
            {
                probe.end_turn(&mut exchange.answer, tokenizer);
            }
            let Exchange { prompt, answer } = tidied(exchange, tokenizer);
            let open = tokens[begun..].iter().map(|&marked| marks::token(marked));
            if !open.eq(prompt.iter().copied().take(tokens.len() - begun)) {
                begun = tokens.len();
            }
            let known = tokens.len() - begun;
            marks::push(&mut tokens, known == 0, &prompt[known..], &answer);
        }
        if tokens.is_empty() {
            return Err(format!("has no answer to learn but `tool_calls`, which {NAME} does not write"));
        }
        Ok(tokens)
    }
}

/// Drops the line end after the end token, which a model never gets to write, and gives an empty prompt
/// the token that begins any document.
fn tidied(Exchange { mut prompt, mut answer }: Exchange, tokenizer: &Tokenizer) -> Exchange {
    let end = tokenizer.end_token();
    if let Some(last) = answer.iter().rposition(|&token| token == end)
        && tokenizer.decode(&answer[last..]).trim().is_empty()
    {
        answer.truncate(last + 1);
    }
    prompt.extend(prompt.is_empty().then_some(tokenizer.start_token()));
    Exchange { prompt, answer }
}
