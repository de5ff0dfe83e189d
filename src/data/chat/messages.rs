//! Brings a message, as OpenAI's API or ShareGPT writes it, into the form that templates expect.

use minijinja::{Value, value::ValueKind};

use super::{ChatTemplate, Conversation, NAME, python_values, verdicts};

const ROLE: &str = "role";
const CONTENT: &str = "content";
const CALLS: &str = "tool_calls";
const ASSISTANT: &str = "assistant";
/// ShareGPT's role for a message that is a call, and OpenAI's older field for one.
const OLDER_CALL: &str = "function_call";
const REASONING: [&str; 3] = ["reasoning_content", "thinking", "reasoning"];
/// The types of the parts that are text, each with the field that holds it.
const TEXT_PARTS: [[&str; 2]; 4] =
    [["text", "text"], ["input_text", "text"], ["output_text", "text"], ["refusal", "refusal"]];

/// Where templates differ in what they take. The default is what transformers gives them.
#[derive(Clone, Copy, Default)]
pub struct Form {
    /// Whether a message without content gets an empty one.
    pub fills_content: bool,
    /// Whether a call's arguments stay a string of JSON, as OpenAI's API has them.
    pub keeps_strings: bool,
}

/// A message's fields, in order.
pub struct Turn {
    fields: Vec<(Value, Value)>,
    pub is_learnt: bool,
    /// Its calls as they were given, if that was with a string for some arguments.
    written_calls: Option<Value>,
}

impl Turn {
    /// The error goes behind the words "message 3".
    pub fn new(template: &ChatTemplate, message: &Value) -> Result<Self, String> {
        let mut fields = entries(message).unwrap_or_default();
        // As in transformers, since a template would print `None`.
        fields.retain(|(_, value)| !value.is_none());
        let mut turn = Self { fields, is_learnt: false, written_calls: None };
        if turn.get(ROLE).is_none() {
            turn.rename("from", ROLE);
            turn.rename("value", CONTENT);
        }
        turn.settle_role(template)?;
        turn.settle_calls()?;
        turn.settle_reasoning();
        turn.settle_content(template)?;
        turn.is_learnt = turn.role() == ASSISTANT && turn.has_weight()?;
        Ok(turn)
    }

    pub fn message(&self, form: Form) -> Value {
        let content = (form.fills_content && self.content().is_none()).then(|| (CONTENT.into(), "".into()));
        let calls =
            self.written_calls.clone().filter(|_| form.keeps_strings).map(|calls| (CALLS.into(), calls));
        Value::from_pairs(self.fields.iter().cloned().chain(content).chain(calls))
    }

    /// Whether the form changes this message.
    pub fn depends_on_form(&self) -> bool {
        self.content().is_none() || self.written_calls.is_some()
    }

    pub fn role(&self) -> &str {
        self.get(ROLE).and_then(Value::as_str).unwrap_or_default()
    }

    pub fn content(&self) -> Option<&Value> {
        self.get(CONTENT)
    }

    /// The name of the first function that it calls, if it says nothing besides.
    pub fn bare_call(&self) -> Option<String> {
        let first = self.get(CALLS)?.get_item_by_index(0).ok()?;
        let name = field(&field(&first, "function").unwrap_or(first), "name")?;
        let is_blank =
            |content: &Value| content.as_str().map_or(!content.is_true(), |it| it.trim().is_empty());
        self.content().is_none_or(is_blank).then(|| name.to_string())
    }

    fn has_calls_or_reasoning(&self) -> bool {
        [CALLS, REASONING[0]].iter().any(|name| self.get(name).is_some_and(Value::is_true))
    }

    fn settle_role(&mut self, template: &ChatTemplate) -> Result<(), String> {
        let given = self.get(ROLE).and_then(Value::to_str).ok_or("needs to be an object with a `role`")?;
        let role = match &*given.trim().to_lowercase() {
            "system" => "system",
            "user" | "human" => "user",
            ASSISTANT | "gpt" | "chatgpt" | "bing" | "bard" | "bot" | "model" | "ai" => ASSISTANT,
            "tool" => "tool",
            OLDER_CALL => {
                self.rename(CONTENT, OLDER_CALL);
                ASSISTANT
            }
            _ if template.mentions(&given) => &given,
            "developer" => "system",
            "function" | "function_response" | "observation" | "ipython" => "tool",
            _ => {
                return Err(format!(
                    "has the role `{given:.60}`, which {NAME} does not know: use `system`, `user`, `assistant` \
                     or `tool`"
                ));
            }
        };
        self.set(ROLE, role.into());
        Ok(())
    }

    fn settle_calls(&mut self) -> Result<(), String> {
        if let Some(older) = self.take(OLDER_CALL) {
            let older = unquoted(older, OLDER_CALL)?;
            let as_call = |function| Value::from_pairs([("type", "function".into()), ("function", function)]);
            self.set(CALLS, items(&older).unwrap_or(vec![older]).into_iter().map(as_call).collect());
        }
        let Some(written) = self.get(CALLS).cloned() else { return Ok(()) };
        let written = unquoted(written, CALLS)?;
        let calls = items(&written).ok_or_else(|| format!("has `{CALLS}` that are not a list"))?;
        let mut has_strings = false;
        let calls = calls.iter().map(|call| with_parsed_arguments(call, &mut has_strings));
        let calls = calls.collect::<Result<Vec<_>, _>>()?;
        self.set(CALLS, calls.into());
        self.written_calls = has_strings.then_some(written);
        Ok(())
    }

    /// Templates read a message's reasoning under the first two of its names, whichever the record has.
    fn settle_reasoning(&mut self) {
        let Some(reasoning) = REASONING.into_iter().find_map(|name| self.get(name)).cloned() else { return };
        if self.get(REASONING[1]).is_none() {
            self.fields.insert(0, (REASONING[1].into(), reasoning.clone()));
        }
        self.set(REASONING[0], reasoning);
    }

    fn settle_content(&mut self, template: &ChatTemplate) -> Result<(), String> {
        let Some(content) = self.get(CONTENT).or(self.get("refusal")).cloned() else {
            if self.has_calls_or_reasoning() {
                return Ok(());
            }
            let names = Vec::from_iter(self.fields.iter().take(8).map(|(name, _)| format!("`{name:.60}`")));
            return Err(format!("has no `{CONTENT}`, only {}", names.join(", ")));
        };
        let texts = items(&content).map(|parts| parts.iter().map(text_of).collect::<Result<Vec<_>, _>>());
        let content = match texts {
            None if content.kind() == ValueKind::String => content,
            // Such a template has its own way to join them.
            Some(Ok(texts)) if ["user", ASSISTANT].contains(&self.role()) && template.reads_parts() => {
                texts.into_iter().map(text_part).collect()
            }
            Some(Ok(texts)) => texts.concat().into(),
            // A tool may answer with any value.
            _ if !["system", "user", ASSISTANT].contains(&self.role()) => content,
            Some(Err(reason)) => return Err(reason),
            None => return Err(format!("needs a string or a list of parts as its `{CONTENT}`")),
        };
        self.set(CONTENT, content);
        Ok(())
    }

    fn has_weight(&self) -> Result<bool, String> {
        let mut is_learnt = true;
        for (name, learnt) in verdicts::OF_MESSAGES {
            let Some(given) = self.get(name).map(Value::to_string) else { continue };
            let flag = verdicts::flag(&given).ok_or_else(|| {
                format!("has `{name}` {given:.60}, but an answer is learnt or not: give 1 or 0")
            })?;
            is_learnt &= flag == learnt;
        }
        Ok(is_learnt)
    }

    fn position(&self, name: &str) -> Option<usize> {
        self.fields.iter().position(|(own, _)| own.as_str() == Some(name))
    }

    fn get(&self, name: &str) -> Option<&Value> {
        Some(&self.fields[self.position(name)?].1)
    }

    fn take(&mut self, name: &str) -> Option<Value> {
        Some(self.fields.remove(self.position(name)?).1)
    }

    fn set(&mut self, name: &str, value: Value) {
        match self.position(name) {
            Some(at) => self.fields[at].1 = value,
            None => self.fields.push((name.into(), value)),
        }
    }

    fn rename(&mut self, old: &str, new: &str) {
        if let (Some(at), None) = (self.position(old), self.position(new)) {
            self.fields[at].0 = new.into();
        }
    }
}

impl ChatTemplate {
    /// Whether the source has this word as a string.
    fn mentions(&self, word: &str) -> bool {
        !word.is_empty()
            && ['"', '\''].iter().any(|quote| self.source.contains(&format!("{quote}{word}{quote}")))
    }

    fn reads_parts(&self) -> bool {
        *self.reads_parts.get_or_init(|| {
            let turns = [("user", "<a question>"), (ASSISTANT, "<an answer>")];
            let messages = turns.iter().map(|&(role, text)| {
                Value::from_pairs([(ROLE, Value::from(role)), (CONTENT, vec![text_part(text.into())].into())])
            });
            let conversation = Conversation { messages: messages.collect(), variables: Vec::new(), bytes: 0 };
            // A template that prints the list puts each text in quotes.
            let is_bare = |text: &str, own: &str| {
                text.contains(own)
                    && !['"', '\''].iter().any(|quote| text.contains(&format!("{own}{quote}}}")))
            };
            self.text(&conversation, .., false)
                .is_ok_and(|text| turns.iter().all(|(_, own)| is_bare(&text, own)))
        })
    }
}

/// A list's items.
pub fn items(value: &Value) -> Option<Vec<Value>> {
    (value.kind() == ValueKind::Seq).then(|| value.try_iter().into_iter().flatten().collect())
}

/// An object's fields.
pub fn entries(value: &Value) -> Option<Vec<(Value, Value)>> {
    Some(value.as_object()?.try_iter_pairs()?.collect()).filter(|_| value.kind() == ValueKind::Map)
}

fn field(object: &Value, name: &str) -> Option<Value> {
    object.get_attr(name).ok().filter(|value| !value.is_undefined() && !value.is_none())
}

fn text_part(text: String) -> Value {
    Value::from_pairs([("type", "text".into()), ("text", text)])
}

fn text_of(part: &Value) -> Result<String, String> {
    let kind = field(part, "type").map_or("text".into(), |kind| kind.to_string());
    let text = TEXT_PARTS.iter().find(|[own, _]| *own == kind).and_then(|[_, name]| field(part, name));
    let text = text.as_ref().unwrap_or(part).as_str().map(Into::into);
    text.ok_or_else(|| {
        format!("has a part of the type `{kind:.60}` without text, and only text can be learnt")
    })
}

/// The value that a string of JSON holds, or any other value itself.
fn unquoted(value: Value, name: &str) -> Result<Value, String> {
    let parsed = value.as_str().map(python_values::parse).transpose();
    Ok(parsed.map_err(|reason| format!("has a string in `{name}` that {reason}"))?.unwrap_or(value))
}

/// A call, or its `function`, with an object for its `arguments`.
fn with_parsed_arguments(call: &Value, has_strings: &mut bool) -> Result<Value, String> {
    let mut fields = entries(call).ok_or("has a tool call that is not an object")?;
    for (name, value) in &mut fields {
        match (name.as_str(), value.as_str()) {
            (Some("function"), None) if value.kind() == ValueKind::Map => {
                *value = with_parsed_arguments(value, has_strings)?;
            }
            (Some("arguments"), Some(json)) => {
                *has_strings = true;
                *value = unquoted(if json.trim().is_empty() { "{}" } else { json }.into(), "arguments")?;
            }
            _ => {}
        }
    }
    Ok(Value::from_pairs(fields))
}
