//! Makes a conversation of a record, in whichever of the usual layouts it is.

use minijinja::{Value, value::ValueKind};

use super::{
    ChatTemplate, Conversation,
    messages::{Form, Turn, entries, items},
    python_values, verdicts,
};
use crate::data::formats::{ANSWER, MESSAGES, PROMPT, Values};

/// The fields for which only a conversation has a place.
pub const CHAT_FIELDS: [&str; 8] =
    [SYSTEM[0], SYSTEM[1], SYSTEM[2], SYSTEM[3], SYSTEM[4], HISTORY, TOOLS, FUNCTIONS];
/// The fields that make up the user's message, with the prompt after the first.
pub const INPUTS: [&str; 3] = ["instruction", "input", "context"];
const SYSTEM: [&str; 5] = ["system", "system_prompt", "system_message", "system_instruction", INSTRUCTIONS];
/// The system message of OpenAI's Responses API. Elsewhere it may list the steps of a task, or repeat the prompt.
const INSTRUCTIONS: &str = "instructions";
/// Where the answer may be, if the messages end without one.
const LAST_ANSWERS: [&str; 5] = ["completion", "response", "output", "chosen", ANSWER];
const HISTORY: &str = "history";
const TOOLS: &str = "tools";
/// OpenAI's older form of tools.
const FUNCTIONS: &str = "functions";
const VARIABLES: &str = "chat_template_kwargs";
/// Defaults are written into the template's source, whose tags and length have limits.
const MAX_DEFAULTS: usize = 64;
const MAX_DEFAULT_BYTES: usize = 1000;

pub type Variables = serde_json::Map<String, serde_json::Value>;

/// Those of a record's `chat_template_kwargs` that could be a saved template's defaults.
pub fn default_variables(values: &Values) -> Variables {
    let json = values.filled(VARIABLES).unwrap_or_default();
    let inner = serde_json::from_str::<String>(json).ok();
    let all: Variables = serde_json::from_str(inner.as_deref().unwrap_or(json)).unwrap_or_default();
    let short =
        all.into_iter().filter(|(name, value)| name.len() + value.to_string().len() <= MAX_DEFAULT_BYTES);
    short.take(MAX_DEFAULTS).collect()
}

/// The fields that change an example, beside its messages or its prompt and its answer.
pub fn other_fields(has_prompt: bool) -> Vec<&'static str> {
    let own: &[&str] = if has_prompt { &INPUTS } else { &LAST_ANSWERS };
    [&CHAT_FIELDS[..], &[VARIABLES], &verdicts::OF_RECORDS, own].concat()
}

/// Whether the record's prompt or its answer is messages, and not a text.
pub fn has_lists(values: &Values) -> bool {
    [PROMPT, ANSWER].iter().any(|field| values.get(field).starts_with('[') || spells_messages(values, field))
}

/// The first of these fields that says something which the record's prompt lacks.
pub fn left_out<'a>(values: &Values, fields: &[&'a str]) -> Option<&'a str> {
    let string = |json: &str| serde_json::from_str::<String>(json).ok();
    let is_missing = |json: &str| match string(json) {
        Some(text) => {
            text.trim() != "[]" && !string(values.get(PROMPT)).unwrap_or_default().contains(text.trim())
        }
        None => json.starts_with(['[', '{']),
    };
    fields.iter().copied().find(|field| meant(values, field).is_some_and(is_missing))
}

pub(super) struct Record {
    pub turns: Vec<Turn>,
    variables: Vec<(Value, Value)>,
    bytes: usize,
}

impl Record {
    pub fn parse(template: &ChatTemplate, values: &Values) -> Result<Self, String> {
        let mut turns = Vec::new();
        if values.has(MESSAGES) {
            let messages = list(values, MESSAGES)?.filter(|messages| !messages.is_empty());
            let messages = messages.ok_or_else(|| verdicts::empty_answer("its messages"))?;
            add_turns(&mut turns, template, &messages, true)?;
            add_last_answer(&mut turns, template, values)?;
        } else {
            add_turns(&mut turns, template, &prompt(values)?, false)?;
            add_turns(&mut turns, template, &answer(values, ANSWER)?, true)?;
        }
        add_history(&mut turns, template, values)?;
        for field in SYSTEM {
            let Some(content) = value(values, field)? else { continue };
            let repeats = |turn: &Turn| {
                let texts = turn.content().and_then(Value::as_str).zip(content.as_str());
                texts.is_some_and(|(own, text)| own.contains(text.trim()))
            };
            if field == INSTRUCTIONS && turns.iter().any(repeats) {
                continue;
            }
            let system = Turn::new(template, &message("system", content));
            let system = system.map_err(|reason| format!("its `{field}`, as a message, {reason}"))?;
            match turns.first().filter(|first| first.role() == "system") {
                None => turns.insert(0, system),
                Some(first) if first.content() == system.content() => {}
                Some(_) => return Err(format!("has `{field}` and another system message: keep one")),
            }
        }
        Ok(Self { turns, variables: variables(values)?, bytes: values.bytes() })
    }

    /// The forms to try if the template fails on the default one.
    pub fn other_forms(&self) -> impl Iterator<Item = Form> {
        let forms = [(false, true), (true, false), (true, true)];
        let forms = forms.map(|(fills_content, keeps_strings)| Form { fills_content, keeps_strings });
        self.turns.iter().any(Turn::depends_on_form).then_some(forms).into_iter().flatten()
    }

    pub fn conversation(&self, form: Form) -> Conversation {
        let messages = self.turns.iter().map(|turn| turn.message(form)).collect();
        Conversation { messages, variables: self.variables.clone(), bytes: self.bytes }
    }

    /// The messages to learn. One that opens the conversation answers nothing.
    pub fn answers(&self) -> Result<Vec<usize>, String> {
        let answers = Vec::from_iter((1..self.turns.len()).filter(|&turn| self.turns[turn].is_learnt));
        match answers[..] {
            [] => Err(
                "has no answer to learn: no message with the role `assistant` follows another, and has a \
                       weight other than 0"
                    .into(),
            ),
            _ => Ok(answers),
        }
    }
}

fn add_turns(
    turns: &mut Vec<Turn>,
    template: &ChatTemplate,
    messages: &[Value],
    are_learnt: bool,
) -> Result<(), String> {
    for message in messages {
        let turn = Turn::new(template, message);
        let mut turn = turn.map_err(|reason| format!("message {} {reason}", turns.len() + 1))?;
        turn.is_learnt &= are_learnt;
        turns.push(turn);
    }
    Ok(())
}

/// Beside messages that end with an answer, these fields only repeat or grade it.
fn add_last_answer(turns: &mut Vec<Turn>, template: &ChatTemplate, values: &Values) -> Result<(), String> {
    let is_open = turns.last().is_some_and(|last| last.role() != "assistant");
    let Some(field) = LAST_ANSWERS.into_iter().find(|field| is_open && values.filled(field).is_some()) else {
        return Ok(());
    };
    let first = turns.len();
    add_turns(turns, template, &answer(values, field)?, true)
        .map_err(|reason| format!("in `{field}`, {reason}"))?;
    match turns.get(first).is_some_and(|turn| turn.role() == "assistant") {
        true => Ok(()),
        false => {
            Err(format!("has a conversation in `{field}` as well as its messages: name the messages field"))
        }
    }
}

/// Puts the history behind any system message, unless the messages begin with it already.
fn add_history(turns: &mut Vec<Turn>, template: &ChatTemplate, values: &Values) -> Result<(), String> {
    // Beside messages, a `history` that is no list is about something else.
    if values.has(MESSAGES) && !is_list(values.get(HISTORY)) {
        return Ok(());
    }
    let (mut messages, mut history) = (Vec::new(), Vec::new());
    for pair in list(values, HISTORY)?.unwrap_or_default() {
        match items(&pair).as_deref() {
            Some([asked, answered]) => {
                messages.extend([message("user", asked.clone()), message("assistant", answered.clone())]);
            }
            _ => messages.push(pair),
        }
    }
    add_turns(&mut history, template, &messages, false)
        .map_err(|reason| format!("in `{HISTORY}`, {reason}"))?;
    let is_system = |turns: &[Turn]| turns.first().is_some_and(|first| first.role() == "system");
    let start = usize::from(is_system(turns) && !is_system(&history));
    // A prompt's own answer is never part of its history.
    let is_repeated = history.len() + usize::from(!values.has(MESSAGES)) <= turns.len() - start
        && history.iter().zip(&turns[start..]).all(|(one, other)| one.content() == other.content());
    if !is_repeated {
        turns.splice(start..start, history);
    }
    Ok(())
}

/// TRL's list of messages, or Alpaca's instruction and input.
fn prompt(values: &Values) -> Result<Vec<Value>, String> {
    let prompt = text_or_messages(values, PROMPT)?;
    if let Some(messages) = items(&prompt) {
        return Ok(messages);
    }
    let mut parts = Vec::new();
    for field in [INPUTS[0], PROMPT, INPUTS[1], INPUTS[2]] {
        let part = if field == PROMPT { Some(prompt.clone()) } else { value(values, field)? };
        let Some(part) = part else { continue };
        let text = part.as_str().ok_or_else(|| format!("its `{field}` needs to be a string"))?;
        parts.extend((!text.is_empty()).then(|| text.to_owned()));
    }
    Ok(vec![message("user", parts.join("\n\n").into())])
}

fn answer(values: &Values, field: &str) -> Result<Vec<Value>, String> {
    let answer = text_or_messages(values, field)?;
    Ok(items(&answer).unwrap_or_else(|| vec![message("assistant", answer)]))
}

/// A field's value, in which a lone message becomes a list.
fn text_or_messages(values: &Values, field: &str) -> Result<Value, String> {
    let value = match spells_messages(values, field) {
        true => structure(values, field)?.unwrap_or_default(),
        false => python_values::parse(values.get(field)).map_err(|reason| format!("its {field} {reason}"))?,
    };
    Ok(if value.kind() == ValueKind::Map { vec![value].into() } else { value })
}

/// Whether a prompt or an answer is a string that writes messages out, in JSON or as Python prints them.
/// Any other JSON is a text to learn, and so is a whole dialogue in answer to a plain prompt.
fn spells_messages(values: &Values, field: &str) -> bool {
    let text = serde_json::from_str::<String>(values.get(field)).unwrap_or_default();
    let text = text.trim();
    let inner = text.strip_prefix('[').and_then(|rest| rest.strip_suffix(']')).unwrap_or(text).trim();
    let has = |words: &[&str]| {
        words
            .iter()
            .any(|word| ['"', '\''].iter().any(|quote| inner.contains(&format!("{quote}{word}{quote}"))))
    };
    if !inner.starts_with('{') || !inner.ends_with('}') {
        return false;
    }
    let has_keys = has(&["role"]) && has(&["content", "tool_calls"]) || has(&["from"]) && has(&["value"]);
    let asks = has(&["user", "human", "system"]);
    if field == PROMPT {
        return has_keys && asks;
    }
    let follows_messages =
        || values.has(MESSAGES) || values.get(PROMPT).starts_with('[') || spells_messages(values, PROMPT);
    has_keys && has(&["assistant", "gpt", "model"]) && (!asks || follows_messages())
}

/// Whether this JSON is a list, or a string that begins as one.
fn is_list(json: &str) -> bool {
    json.trim_start_matches(['"', ' ']).starts_with('[')
}

/// A field's JSON, unless it is empty or cannot mean what its name does here.
fn meant<'a>(values: &'a Values, field: &str) -> Option<&'a str> {
    values.filled(field).filter(|json| field != INSTRUCTIONS || json.starts_with('"') && !is_list(json))
}

fn variables(values: &Values) -> Result<Vec<(Value, Value)>, String> {
    let as_tool = |function| Value::from_pairs([("type", "function".into()), ("function", function)]);
    let functions = list(values, FUNCTIONS)?.map(|functions| functions.into_iter().map(as_tool).collect());
    let tools = list(values, TOOLS)?.filter(|tools| !tools.is_empty()).or(functions);
    let mut variables = Vec::from_iter(tools.map(|tools| (Value::from(TOOLS), Value::from(tools))));
    if let Some(given) = structure(values, VARIABLES)? {
        variables.extend(entries(&given).ok_or_else(|| format!("its `{VARIABLES}` need to be an object"))?);
    }
    Ok(variables)
}

fn message(role: &str, content: Value) -> Value {
    Value::from_pairs([("role", role.into()), ("content", content)])
}

fn value(values: &Values, field: &str) -> Result<Option<Value>, String> {
    let parsed = meant(values, field).map(python_values::parse).transpose();
    parsed.map_err(|reason| format!("its `{field}` {reason}"))
}

/// A list or an object. Tables, and some collections, keep one as a string of JSON.
fn structure(values: &Values, field: &str) -> Result<Option<Value>, String> {
    let Some(outer) = value(values, field)? else { return Ok(None) };
    let inner = outer.as_str().map(python_values::parse).transpose();
    let advice = "write a list with Python's `json.dumps`, or save the table as JSON Lines";
    let inner = inner.map_err(|reason| format!("its `{field}` is a string that {reason}: {advice}"))?;
    Ok(Some(inner.unwrap_or(outer)).filter(|value| value.kind() != ValueKind::None))
}

fn list(values: &Values, field: &str) -> Result<Option<Vec<Value>>, String> {
    let as_list = |value: Value| items(&value).ok_or_else(|| format!("its {field} are not a list"));
    structure(values, field)?.map(as_list).transpose()
}
