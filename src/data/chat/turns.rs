//! Finds the answers in a conversation's text.
//!
//! Each answer is learnt behind exactly the tokens that would prompt it. Turns share a sequence for as
//! long as each prompt begins with the sequence so far. Where a template rewrites an earlier turn, as by
//! dropping its reasoning, a new one begins.

use minijinja::Value;

use super::{ChatTemplate, Conversation, NAME, encode};
use crate::data::{
    Tokenizer,
    answers::{Exchange, common_length},
    marks,
};

/// Each answer renders all the turns before it. This bounds their text together.
const MAX_RENDERED_BYTES: usize = 256 << 20;
const REASONING: [&str; 3] = ["reasoning_content", "thinking", "reasoning"];

impl ChatTemplate {
    /// The [marked](marks) tokens of a record, whose `messages` and `tools` are JSON.
    pub(in crate::data) fn marked_tokens(
        &self,
        tokenizer: &Tokenizer,
        messages: &str,
        tools: &str,
    ) -> Result<Vec<u32>, String> {
        let conversation = parse(messages, tools)?;
        let (mut tokens, mut begun, mut rendered) = (Vec::new(), 0, 0);
        for turn in answers(&conversation.messages)? {
            let mut text = |end: usize, add_generation_prompt| {
                let text = self.text(&conversation, ..end, add_generation_prompt);
                let text = text.map_err(|reason| format!("at message {}, {NAME} {reason}", turn + 1))?;
                rendered += text.len();
                match rendered {
                    ..=MAX_RENDERED_BYTES => Ok(text),
                    _ => Err("the conversation is too long: split it".to_owned()),
                }
            };
            let (prompt, whole) = (text(turn, true)?, text(turn + 1, false)?);
            let shared = |other: &str| common_length(prompt.as_bytes(), other.as_bytes());
            let encode = |text: &str| encode(tokenizer, text);
            let exchange = match whole.strip_prefix(&prompt) {
                Some(answer) => Exchange::new(tokenizer, encode, &prompt, answer)?,
                // Only the generation prompt differs, as when it opens a reasoning that the answer lacks.
                None if shared(&whole) >= shared(&text(turn, false)?) => {
                    Exchange::where_they_part(&encode(&prompt)?, &encode(&whole)?)
                }
                None => {
                    return Err(format!(
                        "{NAME} changes the prompt of message {} when that message is added, so its answer \
                         cannot be told apart",
                        turn + 1
                    ));
                }
            };
            let Exchange { prompt, answer } = tidied(exchange, tokenizer);
            if answer.is_empty() {
                return Err(format!("{NAME} writes nothing for message {}", turn + 1));
            }
            let open = tokens[begun..].iter().map(|&marked| marks::token(marked));
            if !open.eq(prompt.iter().copied().take(tokens.len() - begun)) {
                begun = tokens.len();
            }
            let known = tokens.len() - begun;
            marks::push(&mut tokens, known == 0, &prompt[known..], &answer);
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
    prompt.extend(prompt.is_empty().then_some(end));
    Exchange { prompt, answer }
}

fn parse(messages: &str, tools: &str) -> Result<Conversation, String> {
    let bytes = messages.len() + tools.len();
    let parse = |what: &str, json: &str| {
        // Some collections keep a list as a string of JSON.
        let inner = serde_json::from_str::<String>(json).ok();
        let json = inner.as_deref().map_or(json, |inner| if inner.is_empty() { "null" } else { inner });
        serde_json::from_str::<Option<Vec<Value>>>(json).map_err(|error| {
            let error = error.to_string();
            format!("its {what} are not a list: {:.200}", error.split(" at line ").next().unwrap_or_default())
        })
    };
    let (messages, tools) = (parse("messages", messages)?.unwrap_or_default(), parse("tools", tools)?);
    let messages = messages.into_iter().map(with_reasoning).collect();
    Ok(Conversation { messages, tools: tools.map_or(().into(), Value::from), bytes })
}

/// Templates read a message's reasoning under the first two of its names, whichever the record has.
fn with_reasoning(message: Value) -> Value {
    let given = |name| message.get_attr(name).ok().filter(|value| !value.is_undefined() && !value.is_none());
    let Some(reasoning) = REASONING.into_iter().find_map(given) else { return message };
    let keys = message.try_iter().into_iter().flatten();
    let own = keys.map(|key| (key.clone(), message.get_item(&key).unwrap_or_default()));
    let [standard, older] = [REASONING[0], REASONING[1]].map(|name| (Value::from(name), reasoning.clone()));
    Value::from_pairs([older].into_iter().chain(own).chain([standard]))
}

/// The assistant's messages. One that opens the conversation answers nothing.
fn answers(messages: &[Value]) -> Result<Vec<usize>, String> {
    let mut turns = Vec::new();
    for (index, message) in messages.iter().enumerate() {
        let role = message.get_attr("role").unwrap_or_default();
        let role =
            role.as_str().ok_or(format!("message {} needs to be an object with a `role`", index + 1))?;
        turns.extend((role == "assistant" && index > 0).then_some(index));
    }
    if turns.is_empty() {
        return Err("has no answer to learn: no message with the role `assistant` follows another".into());
    }
    Ok(turns)
}
