//! Jinja, set up as transformers sets it up.

use minijinja::{Environment, Error, ErrorKind, State, Value, filters, syntax::SyntaxConfig, tests};

use super::{
    bounds::{self, TOO_COSTLY, Watchdog},
    formatting,
    python_json::tojson,
    python_values::{Number, float_text},
    rewrite::rewrite,
};

const NAME: &str = "template";
/// A unit of fuel buys one instruction or 64 bytes. This is enough for thousands of messages.
const BASE_FUEL: u64 = 2_000_000;
/// A template may copy its input 32 times.
const BYTES_PER_FUEL: u64 = 2;

pub struct Jinja {
    environment: Environment<'static>,
    watchdog: Watchdog,
}

impl Jinja {
    pub fn new(source: &str) -> Result<Self, String> {
        let (source, watchdog) = (rewrite(source)?, Watchdog::default());
        let environment = watchdog.run(0, move || {
            let mut environment = environment();
            environment
                .add_template_owned(NAME, source)
                .map_err(|error| format!("is not valid Jinja: {error}"))?;
            Ok(environment)
        })?;
        Ok(Self { environment, watchdog })
    }

    /// The `context` holds this many `bytes` of text.
    pub fn render(&self, context: Value, bytes: usize) -> Result<String, String> {
        // Clones share the compiled template.
        let mut environment = self.environment.clone();
        environment.set_fuel(Some(BASE_FUEL + bytes as u64 / BYTES_PER_FUEL));
        self.watchdog.run(bytes, move || {
            let text = environment.get_template(NAME).and_then(|template| template.render(context));
            text.map_err(|error| match error.kind() {
                ErrorKind::OutOfFuel => TOO_COSTLY.into(),
                _ => format!("fails: {:.500}", error.to_string()),
            })
        })
    }

    pub fn check_not_stalled(&self) -> Result<(), String> {
        self.watchdog.check()
    }
}

fn environment() -> Environment<'static> {
    let mut environment = Environment::new();
    let syntax = SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build();
    environment.set_syntax(syntax.expect("the delimiters are the default ones"));
    environment.set_debug(false);
    environment.set_unknown_method_callback(formatting::call_method);
    environment.add_filter("format", formatting::format);
    environment.add_filter(bounds::CYCLED, bounds::cycled);
    environment.add_filter(bounds::BOUNDED, bounds::bounded);
    environment.add_filter(bounds::STORED, bounds::stored);
    environment.add_filter("tojson", tojson);
    // Here `none` would count as an empty list.
    environment.add_test("iterable", |value: &Value| !value.is_none() && value.try_iter().is_ok());
    environment.add_function("raise_exception", |message: String| -> Result<Value, Error> {
        Err(Error::new(ErrorKind::InvalidOperation, message))
    });

    environment.add_test("number", |value: &Value| tests::is_number(value) || Number::is(value));
    environment.add_test("float", |value: &Value| tests::is_float(value) || Number::is_float(value));
    environment.add_filter("string", |state: &State, value: &Value| {
        filters::string(state, &printable(state, value)?)
    });
    environment.set_formatter(|output, state, value| {
        let value = printable(state, value)?;
        minijinja::escape_formatter(output, state, &value)
    });
    environment
}

/// A value whose text is Python's, and of a bounded length.
fn printable(state: &State, value: &Value) -> Result<Value, Error> {
    float_text(value).map_or_else(|| bounds::bounded(state, value.clone()), |text| Ok(text.into()))
}
