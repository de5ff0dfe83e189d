//! Lets a model go on from a prompt, and prints its text as it comes.
//!
//! ```text
//! cargo run --example generate -- --model runs/rwkv7-1 --prompt "It was "
//! cargo run --example generate -- --model Qwen/Qwen3.5-0.8B --chat --prompt "Why is the sky blue?"
//! cargo run --example generate -- --model Qwen/Qwen3.5-0.8B --chat
//! ```

#[path = "../shared/console.rs"]
mod console;
#[path = "../shared/model.rs"]
mod model;
mod printer;
mod sizes;
mod timing;
mod writer;

use std::{
    io::{self, BufRead, IsTerminal, Write},
    iter::zip,
    num::NonZeroUsize,
    path::PathBuf,
    time::Instant,
};

use anyhow::{Context, Result, ensure};
use burn_recurrent::{
    data::{ChatTemplate, Message, Tokenizer, read_text},
    generation::{GenerationConfig, PrefixCache, Prompt},
    run::with_memory_advice,
};
use clap::{ArgGroup, Parser, builder::NonEmptyStringValueParser};

use self::{
    model::ModelFlags,
    writer::{Sequence, Writer},
};

/// For a model whose `generation_config.json` has none.
const TEMPERATURE: f64 = 0.8;
const BYTE_ORDER_MARK: char = '\u{feff}';
const MEMORY_ADVICE: &str = "give fewer prompts or --samples";

/// Lets a model go on from a prompt, and prints its text as it comes.
#[derive(Parser)]
#[command(name = "generate", group = ArgGroup::new("input"), group = ArgGroup::new("task").required(true).multiple(true))]
pub struct Command {
    #[command(flatten)]
    model: ModelFlags,
    /// The text to go on from. Give it several times for a batch
    #[arg(long, value_name = "TEXT", groups = ["input", "task"], allow_hyphen_values = true)]
    prompt: Vec<String>,
    /// As --prompt, from a file
    #[arg(long, value_name = "FILE", groups = ["input", "task"])]
    prompt_file: Vec<PathBuf>,
    /// Makes the prompt a user's message in the model's chat template, and prints only the answer. Without a prompt,
    /// holds a conversation in which each line of the standard input is a message
    #[arg(long, group = "task")]
    chat: bool,
    /// A system message before the user's
    #[arg(long, value_name = "TEXT", requires = "chat")]
    system: Option<String>,
    /// The most new tokens for each text
    #[arg(long, value_name = "N", default_value_t = 256)]
    max_tokens: usize,
    /// Divides the logits. 0 takes the likeliest token [default: the model's, or 0.8]
    #[arg(long, value_name = "X", allow_negative_numbers = true)]
    temperature: Option<f64>,
    /// Draws only from this many of the likeliest tokens [default: the model's, or all]
    #[arg(long, value_name = "N")]
    top_k: Option<usize>,
    /// Draws only from the likeliest tokens that have this share of the probability [default: the model's, or 1]
    #[arg(long, value_name = "X", allow_negative_numbers = true)]
    top_p: Option<f64>,
    /// Above 1, makes the tokens that the text has already less likely [default: the model's, or 1]
    #[arg(long, value_name = "X", allow_negative_numbers = true)]
    repetition_penalty: Option<f64>,
    /// Ends a text before this. Give it several times for several
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true, value_parser = NonEmptyStringValueParser::new())]
    stop: Vec<String>,
    /// Sets the draws of each prompt's first text. Further --samples take the seeds after it
    #[arg(long, value_name = "N", default_value_t = 0)]
    seed: u64,
    /// The texts for each prompt
    #[arg(long, value_name = "N", default_value = "1")]
    samples: NonZeroUsize,
    /// In place of a prompt: times greedy generation after made-up prompts of these lengths, and prints JSON
    #[arg(long, value_name = "TOKENS", groups = ["input", "task"], num_args = 1.., conflicts_with = "chat")]
    time: Vec<NonZeroUsize>,
}

#[cfg(not(test))]
fn main() -> std::process::ExitCode {
    use std::io::{Error, ErrorKind, stdin, stdout};

    console::main(|command| {
        match generate(&command, stdin().lock(), &mut console::Stdout::escaping(stdout().is_terminal())) {
            // The reader has had enough, as `head` does.
            Err(error)
                if error
                    .downcast_ref()
                    .is_some_and(|error: &Error| error.kind() == ErrorKind::BrokenPipe) =>
            {
                Ok(0)
            }
            result => result.map(|()| 0),
        }
    })
}

/// Only a conversation reads `input`.
pub fn generate(command: &Command, input: impl BufRead, out: &mut impl Write) -> Result<()> {
    sizes::check(command)?;
    if !command.time.is_empty() {
        return with_memory_advice(MEMORY_ADVICE, || timing::report(command, out));
    }
    let config = command.sampling()?;
    let (texts, template, tokenizer) = (command.texts()?, command.template()?, command.model.tokenizer()?);
    if let Some(template) = template.as_ref().filter(|_| texts.is_empty()) {
        ensure!(
            command.samples.get() == 1,
            "--samples needs a prompt, since a conversation goes on from one answer"
        );
        let writer =
            with_memory_advice(MEMORY_ADVICE, || Writer::open(command, config, Some(template), tokenizer))?;
        return converse(command, &writer, template, input, out);
    }
    // These errors quote the user's own words, which must not be taken for the GPU's.
    let encoded = |text: String| Ok((command.encode(&text, template.as_ref(), &tokenizer)?, text));
    let texts: Vec<_> = texts.into_iter().map(encoded).collect::<Result<_>>()?;
    with_memory_advice(MEMORY_ADVICE, || {
        write_texts(command, &Writer::open(command, config, template.as_ref(), tokenizer)?, &texts, out)
    })
}

/// Each of the `texts` follows its tokens.
fn write_texts(
    command: &Command,
    writer: &Writer,
    texts: &[(Vec<u32>, String)],
    out: &mut impl Write,
) -> Result<()> {
    let (mut sequences, mut read) = (Vec::new(), 0);
    for (own, text) in texts {
        let tokens = writer.with_start(own);
        read += tokens.len();
        sequences.extend((0..command.samples.get() as u64).map(|sample| Sequence {
            prompt: Prompt::new(tokens.clone()).with_seed(command.seed.wrapping_add(sample)),
            tokens: own,
            shown: if command.chat { "" } else { text },
        }));
    }
    writer.write(sequences, read, Instant::now(), out).map(drop)
}

/// Answers each line of `input` that is not blank.
fn converse(
    command: &Command,
    writer: &Writer,
    template: &ChatTemplate,
    input: impl BufRead,
    out: &mut impl Write,
) -> Result<()> {
    let invite = || {
        if io::stdin().is_terminal() {
            io::stderr().write_all(b"> ").ok();
        }
    };
    let (mut cache, mut messages, mut seed) =
        (PrefixCache::new(&writer.model), command.system_messages(), command.seed);
    invite();
    for line in input.lines() {
        let line = line.context("cannot read the standard input")?;
        let line = line.trim_start_matches(BYTE_ORDER_MARK);
        if !line.trim().is_empty() {
            messages.push(Message::new("user", line));
            let [tokens, settled] =
                [true, false].map(|asks| template.encode(&writer.tokenizer, &messages, asks));
            let (tokens, began) = (tokens?, Instant::now());
            let kept = zip(&tokens, &settled?).take_while(|(one, other)| one == other).count();
            let read = tokens.len() - cache.known(&tokens);
            let mut answers = with_memory_advice(MEMORY_ADVICE, || {
                let prompt = cache.prompt(&tokens, kept)?.with_seed(seed);
                writer.write(vec![Sequence { prompt, tokens: &tokens, shown: "" }], read, began, out)
            })?;
            messages.push(Message::new("assistant", answers.remove(0)));
            seed = seed.wrapping_add(1);
        }
        invite();
    }
    Ok(())
}

impl Command {
    /// Each flag wins over the model's own setting.
    fn sampling(&self) -> Result<GenerationConfig> {
        let with_flags = |mut config: GenerationConfig| {
            config = self.temperature.into_iter().fold(config, GenerationConfig::with_temperature);
            config = self.top_k.into_iter().fold(config, GenerationConfig::with_top_k);
            config = self.top_p.into_iter().fold(config, GenerationConfig::with_top_p);
            self.repetition_penalty.into_iter().fold(config, GenerationConfig::with_repetition_penalty)
        };
        let usual = GenerationConfig::new(self.max_tokens).with_temperature(TEMPERATURE).with_replay(true);
        with_flags(usual.clone()).validate()?;
        Ok(with_flags(usual.with_settings_of(self.model.folder()?)?))
    }

    fn system_messages(&self) -> Vec<Message> {
        self.system.iter().map(|system| Message::new("system", system)).collect()
    }

    fn texts(&self) -> Result<Vec<String>> {
        let read = |path: &PathBuf| read_text(path).context("cannot read --prompt-file");
        self.prompt.iter().cloned().map(Ok).chain(self.prompt_file.iter().map(read)).collect()
    }

    fn template(&self) -> Result<Option<ChatTemplate>> {
        let open = || {
            self.model
                .chat_template()?
                .context("--chat needs a chat template, and --model has none: give --chat-template")
        };
        self.chat.then(open).transpose()
    }

    fn encode(&self, text: &str, template: Option<&ChatTemplate>, tokenizer: &Tokenizer) -> Result<Vec<u32>> {
        let Some(template) = template else { return Ok(tokenizer.encode(text)?) };
        let messages = [self.system_messages(), vec![Message::new("user", text)]].concat();
        Ok(template.encode(tokenizer, &messages, true)?)
    }
}
