//! A chat model's template, which turns messages into the text that the model was trained on.

mod files;
mod jinja;
mod python_json;
mod turns;

use std::{fmt, sync::Arc};

use minijinja::{Value, value::Serde};
use serde::{Deserialize, Serialize};
use serde_json::Map;

use self::jinja::Jinja;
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
/// and its time and memory are bounded. The depth of its values is not, so one that nests lists hundreds of
/// thousands deep can overflow the stack.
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
}

impl ChatTemplate {
    /// Compiles a template. It knows no special token but `eos_token`, which [`encode`](Self::encode)
    /// turns into the tokenizer's end token.
    pub fn new(source: &str) -> Result<Self> {
        Self::compile(source).map_err(|reason| DataError::unusable(NAME, reason))
    }

    /// Sets a variable that the template reads, such as `enable_thinking`. It is not saved.
    pub fn with_variable(mut self, name: &str, value: impl Into<serde_json::Value>) -> Self {
        self.variables.insert(name.into(), value.into());
        self
    }

    /// The text of a conversation. With a generation prompt, it ends where the assistant's answer begins.
    pub fn render(&self, messages: &[Message], add_generation_prompt: bool) -> Result<String> {
        let bytes = messages.iter().map(|message| message.content.len()).sum();
        let messages = Vec::from_iter(messages.iter().map(|message| Value::from(Serde(message))));
        self.text(&Conversation { messages, tools: ().into(), bytes }, .., add_generation_prompt)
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

    fn compile(source: &str) -> Result<Self, String> {
        let source = source.replace("\r\n", "\n");
        let template = Self {
            jinja: Arc::new(Jinja::new(&source)?),
            source: source.into(),
            config: Arc::default(),
            variables: Map::new(),
        };
        Ok(template.with_variable("eos_token", END_NAMES[0]))
    }

    fn text(
        &self,
        Conversation { messages, tools, bytes }: &Conversation,
        turns: impl std::slice::SliceIndex<[Value], Output = [Value]>,
        add_generation_prompt: bool,
    ) -> Result<String, String> {
        let arguments = [
            ("messages", Value::from(messages[turns].to_vec())),
            ("tools", tools.clone()),
            ("documents", ().into()),
            ("add_generation_prompt", add_generation_prompt.into()),
        ];
        let variables = self.variables.iter().map(|(name, value)| (&**name, Value::from(Serde(value))));
        self.jinja.render(Value::from_pairs(arguments.into_iter().chain(variables)), *bytes)
    }
}

impl fmt::Debug for ChatTemplate {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("ChatTemplate").field(&self.fingerprint()).finish()
    }
}

struct Conversation {
    messages: Vec<Value>,
    tools: Value,
    /// Of both, which a template may spend work on.
    bytes: usize,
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
