//! Jinja, set up as transformers sets it up.

use minijinja::{Environment, Error, ErrorKind, Value, syntax::SyntaxConfig};

use super::python_json::tojson;

const NAME: &str = "template";
/// A unit of fuel buys one instruction or 64 bytes. This is enough for thousands of messages.
const BASE_FUEL: u64 = 2_000_000;
/// A template may copy its input 32 times.
const BYTES_PER_FUEL: u64 = 2;

pub struct Jinja(Environment<'static>);

impl Jinja {
    pub fn new(source: &str) -> Result<Self, String> {
        let mut environment = Environment::new();
        let syntax = SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build();
        environment.set_syntax(syntax.expect("the delimiters are the default ones"));
        environment.set_debug(false);
        environment.set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
        environment.add_filter("tojson", tojson);
        // Here `none` would count as an empty list.
        environment.add_test("iterable", |value: &Value| !value.is_none() && value.try_iter().is_ok());
        environment.add_function("raise_exception", |message: String| -> Result<Value, Error> {
            Err(Error::new(ErrorKind::InvalidOperation, message))
        });
        let added = environment.add_template_owned(NAME, without_generation_tags(source));
        added.map_err(|error| format!("is not valid Jinja: {error}"))?;
        Ok(Self(environment))
    }

    /// The `context` holds this many `bytes` of text.
    pub fn render(&self, context: Value, bytes: usize) -> Result<String, String> {
        // Clones share the compiled template.
        let mut environment = self.0.clone();
        environment.set_fuel(Some(BASE_FUEL + bytes as u64 / BYTES_PER_FUEL));
        environment.get_template(NAME).and_then(|template| template.render(context)).map_err(|error| {
            match error.kind() {
                ErrorKind::OutOfFuel => "takes too much time or memory".into(),
                _ => format!("fails: {:.500}", error.to_string()),
            }
        })
    }
}

/// transformers' own `generation` block marks an answer, and renders as its contents.
fn without_generation_tags(source: &str) -> String {
    let retagged = source.split_inclusive("%}").map(|part| {
        let tag = part.rsplit_once("{%").and_then(|(text, tag)| Some((text, tag.strip_suffix("%}")?)));
        let Some((text, tag)) = tag else { return part.into() };
        match tag.trim_matches(['-', '+']).trim() {
            word @ "generation" => format!("{text}{{%{}%}}", tag.replace(word, "if true")),
            word @ "endgeneration" => format!("{text}{{%{}%}}", tag.replace(word, "endif")),
            _ => part.to_owned(),
        }
    });
    retagged.collect()
}
