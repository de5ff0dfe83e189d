//! A chat model's template, which turns messages into the text that the model was trained on.

mod bounds;
mod files;
mod formatting;
mod jinja;
mod messages;
mod python_json;
mod python_values;
mod records;
mod replies;
mod rewrite;
mod turns;
mod verdicts;

use std::{
    fmt,
    sync::{Arc, OnceLock},
};

use minijinja::{Value, value::Serde};
use serde::{Deserialize, Serialize};
use serde_json::Map;

use self::jinja::Jinja;
pub(crate) use self::replies::Framing;
pub(super) use self::{
    records::{CHAT_FIELDS, INPUTS, Variables, default_variables, has_lists, left_out, other_fields},
    verdicts::{LABEL, check_wanted, has_class},
};
use super::{
    Tokenizer,
    error::{DataError, Result},
    stream::{hash, hex},
};

const NAME: &str = "the chat template";
/// These stand for the end token of a tokenizer that has no name for it. The first is the default
/// `eos_token`, and RWKV's templates write the second.
const END_NAMES: [&str; 2] = ["<|end_token|>", "<|rwkv_tokenizer_end_of_text|>"];

/// One turn of a conversation.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Message {
    role: String,
    content: String,
}

impl Message {
    /// What `role` said.
    pub fn new(role: impl Into<String>, content: impl Into<String>) -> Self {
        Self { role: role.into(), content: content.into() }
    }

    /// Usually `system`, `user` or `assistant`.
    pub fn role(&self) -> &str {
        &self.role
    }

    /// What was said.
    pub fn content(&self) -> &str {
        &self.content
    }
}

/// A Jinja chat template, rendered as transformers' `apply_chat_template` does. It can reach no file,
/// and its time and memory are bounded.
///
/// ```
/// use burn_recurrent::data::{ChatTemplate, Message};
///
/// let template = ChatTemplate::new(
///     "{% for m in messages %}{{ m.role.title() }}: {{ m.content }}\n{% endfor %}\
///      {% if add_generation_prompt %}Assistant:{% endif %}",
/// )?;
/// assert_eq!(template.render(&[Message::new("user", "Hi")], true)?, "User: Hi\nAssistant:");
/// # Ok::<(), burn_recurrent::data::DataError>(())
/// ```
#[derive(Clone)]
pub struct ChatTemplate {
    source: Arc<str>,
    jinja: Arc<Jinja>,
    /// The `tokenizer_config.json`, without its template.
    config: Arc<Map<String, serde_json::Value>>,
    variables: Map<String, serde_json::Value>,
    /// Whether it takes a message's content as a list of parts.
    reads_parts: OnceLock<bool>,
}

impl ChatTemplate {
    /// Compiles a template. It knows no special token but `eos_token`, which [`encode`](Self::encode)
    /// turns into the tokenizer's end token.
    pub fn new(source: &str) -> Result<Self> {
        Self::compile(source).map_err(|reason| DataError::unusable(NAME, reason))
    }

    /// Sets a variable that the template reads, such as `enable_thinking`. A saved template has it as a
    /// default, and a record's `chat_template_kwargs` override it.
    pub fn with_variable(mut self, name: &str, value: impl Into<serde_json::Value>) -> Self {
        self.variables.insert(name.into(), value.into());
        self
    }

    /// The text of a conversation. With a generation prompt, it ends where the assistant's answer begins.
    pub fn render(&self, messages: &[Message], add_generation_prompt: bool) -> Result<String> {
        self.text(&Conversation::of(messages), .., add_generation_prompt)
            .map_err(|reason| DataError::unusable(NAME, reason))
    }

    /// The tokens of what [`render`](Self::render) gives. A model should be shown nothing before them.
    pub fn encode(
        &self,
        tokenizer: &Tokenizer,
        messages: &[Message],
        add_generation_prompt: bool,
    ) -> Result<Vec<u32>> {
        encode(tokenizer, &self.render(messages, add_generation_prompt)?)
            .map_err(|reason| DataError::unusable(NAME, reason))
    }

    /// A hash of all that the text depends on, besides the messages.
    pub(super) fn fingerprint(&self) -> String {
        hex(hash([&*self.source, &serde_json::json!(self.variables).to_string()]))
    }

    /// Fails once the template has run past its time limit.
    pub(super) fn check_not_stalled(&self) -> Result<()> {
        self.jinja.check_not_stalled().map_err(|reason| DataError::unusable(NAME, reason))
    }

    fn compile(source: &str) -> Result<Self, String> {
        let source = source.replace("\r\n", "\n");
        let template = Self {
            jinja: Arc::new(Jinja::new(&source)?),
            source: source.into(),
            config: Arc::default(),
            variables: Map::new(),
            reads_parts: OnceLock::new(),
        };
        Ok(template.with_variable("eos_token", END_NAMES[0]))
    }

    fn text(
        &self,
        Conversation { messages, variables, bytes }: &Conversation,
        turns: impl std::slice::SliceIndex<[Value], Output = [Value]>,
        add_generation_prompt: bool,
    ) -> Result<String, String> {
        // Of two with one name, the later counts.
        let mut context = vec![("tools".into(), Value::from(())), ("documents".into(), Value::from(()))];
        for (name, value) in &self.variables {
            context.push((Value::from(name.as_str()), python_values::parse(&value.to_string())?));
        }
        context.extend(variables.iter().cloned());
        context.push(("messages".into(), messages[turns].to_vec().into()));
        context.push(("add_generation_prompt".into(), add_generation_prompt.into()));
        self.jinja.render(Value::from_pairs(context), *bytes)
    }
}

impl fmt::Debug for ChatTemplate {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("ChatTemplate").field(&self.fingerprint()).finish()
    }
}

struct Conversation {
    messages: Vec<Value>,
    /// Such as `tools`, each after its name.
    variables: Vec<(Value, Value)>,
    /// Of both, which a template may spend work on.
    bytes: usize,
}

impl Conversation {
    fn of(messages: &[Message]) -> Self {
        Self {
            messages: messages.iter().map(|message| Value::from(Serde(message))).collect(),
            variables: Vec::new(),
            bytes: messages.iter().map(|message| message.content.len()).sum(),
        }
    }
}

fn encode(tokenizer: &Tokenizer, text: &str) -> Result<Vec<u32>, String> {
    let is_foreign = |name: &&str| {
        text.contains(*name) && !tokenizer.try_encode(name).is_ok_and(|tokens| tokens.len() == 1)
    };
    let parts = END_NAMES
        .into_iter()
        .filter(is_foreign)
        .fold(vec![text], |parts, name| parts.into_iter().flat_map(|part| part.split(name)).collect());
    let parts: Vec<_> = parts.into_iter().map(|part| tokenizer.try_encode(part)).collect::<Result<_, _>>()?;
    Ok(parts.join(&tokenizer.end_token()))
}
