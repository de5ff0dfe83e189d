//! Lets a model go on from a prompt, and prints its text as it comes.
//!
//! ```text
//! cargo run --example generate -- --model runs/rwkv7-1 --prompt "It was "
//! cargo run --example generate -- --model Qwen/Qwen3.5-0.8B --chat --prompt "Why is the sky blue?"
//! ```

#[path = "../shared/model.rs"]
mod model;
mod printer;
mod timing;

use std::{fs, io::Write, num::NonZeroUsize, path::PathBuf, time::Instant};

use anyhow::{Context, Result};
use burn_recurrent::{
    data::{ChatTemplate, Message, Tokenizer},
    generation::{Finish, GenerationConfig, Prompt, SpecialTokens},
    run::with_memory_advice,
};
use clap::{ArgGroup, Parser};

use self::{model::ModelFlags, printer::Printer};

/// Each token allocates the same tensors again, which glibc would hand back to the system in between.
#[cfg(not(test))]
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

/// Lets a model go on from a prompt, and prints its text as it comes.
#[derive(Parser)]
#[command(name = "generate", group = ArgGroup::new("input").required(true))]
pub struct Command {
    #[command(flatten)]
    model: ModelFlags,
    /// The text to go on from. Give it several times for a batch
    #[arg(long, value_name = "TEXT", group = "input", allow_hyphen_values = true)]
    prompt: Vec<String>,
    /// As --prompt, from a file
    #[arg(long, value_name = "FILE", group = "input")]
    prompt_file: Vec<PathBuf>,
    /// Makes the prompt a user's message in the model's chat template, and prints only the answer
    #[arg(long)]
    chat: bool,
    /// A system message before the user's
    #[arg(long, value_name = "TEXT", requires = "chat")]
    system: Option<String>,
    /// The most new tokens for each text
    #[arg(long, value_name = "N", default_value_t = 256)]
    max_tokens: usize,
    /// Divides the logits. 0 takes the likeliest token
    #[arg(long, value_name = "X", default_value_t = 0.8, allow_negative_numbers = true)]
    temperature: f64,
    /// Draws only from this many of the likeliest tokens [default: all]
    #[arg(long, value_name = "N")]
    top_k: Option<usize>,
    /// Draws only from the likeliest tokens that have this share of the probability
    #[arg(long, value_name = "X", default_value_t = 1.0, allow_negative_numbers = true)]
    top_p: f64,
    /// Sets the draws of each prompt's first text. Further --samples take the seeds after it
    #[arg(long, value_name = "N", default_value_t = 0)]
    seed: u64,
    /// The texts for each prompt
    #[arg(long, value_name = "N", default_value = "1")]
    samples: NonZeroUsize,
    /// In place of a prompt: times greedy generation after made-up prompts of these lengths, and prints JSON
    #[arg(long, value_name = "TOKENS", group = "input", num_args = 1.., conflicts_with = "chat")]
    time: Vec<NonZeroUsize>,
}

#[cfg(not(test))]
fn main() -> Result<()> {
    use std::io::{Error, ErrorKind, IsTerminal, stdout};

    match generate(&Command::parse(), &mut stdout(), stdout().is_terminal()) {
        // The reader has had enough, as `head` does.
        Err(error)
            if error.downcast_ref().is_some_and(|error: &Error| error.kind() == ErrorKind::BrokenPipe) =>
        {
            Ok(())
        }
        result => result,
    }
}

pub fn generate(command: &Command, out: &mut impl Write, is_terminal: bool) -> Result<()> {
    with_memory_advice("give fewer prompts or --samples", || match command.time[..] {
        [] => write_texts(command, Printer::new(out, is_terminal)),
        _ => timing::report(command, out),
    })
}

fn write_texts(command: &Command, mut printer: Printer<impl Write>) -> Result<()> {
    let config = GenerationConfig::new(command.max_tokens).with_temperature(command.temperature);
    let config = config.with_top_k(command.top_k).with_top_p(command.top_p).with_replay(true);
    config.validate()?;
    let (texts, template, tokenizer) = (command.texts()?, command.template()?, command.model.tokenizer()?);
    let model = command.model.load()?;
    let mut special = SpecialTokens::open(command.model.folder()?, &model, &tokenizer)?;
    if let Some(template) = &template {
        special = special.for_chat(template, &tokenizer)?;
    }

    let (mut prompts, mut decoders, mut read) = (Vec::new(), Vec::new(), 0);
    for text in &texts {
        let own = command.encode(text, template.as_ref(), &tokenizer)?;
        let mut tokens = [special.start(), &own].concat();
        tokens.extend(tokens.is_empty().then_some(tokenizer.end_token()));
        read += tokens.len();
        for sample in 0..command.samples.get() as u64 {
            prompts.push(Prompt::new(tokens.clone()).with_seed(command.seed.wrapping_add(sample)));
            decoders.push(Some(tokenizer.decoder().after(&own)));
            printer.add_sequence(if command.chat { "" } else { text });
        }
    }

    let began = Instant::now();
    let generator =
        config.with_tokenizer(&tokenizer).with_end_tokens(special.ends()).start(&model, prompts)?;
    let (reading, mut written, mut cut) = (began.elapsed(), 0, 0);
    for token in generator {
        let token = token?;
        let decoder = &mut decoders[token.sequence];
        if let Some(decoder) = decoder.as_mut().filter(|_| token.finish != Some(Finish::EndToken)) {
            printer.write(token.sequence, &decoder.push(token.id))?;
        }
        if let Some(decoder) = decoder.take_if(|_| token.finish.is_some()) {
            printer.finish(token.sequence, &decoder.finish())?;
        }
        written += 1;
        cut += usize::from(token.finish == Some(Finish::MaxTokens));
    }
    let [reading, writing] = [reading, began.elapsed() - reading].map(|time| time.as_secs_f64());
    let ending = if cut > 0 { ", until --max-tokens" } else { "" };
    eprintln!("read {read} tokens in {reading:.2} s, and wrote {written} in {writing:.2} s{ending}");
    Ok(())
}

impl Command {
    fn texts(&self) -> Result<Vec<String>> {
        let read = |path: &PathBuf| {
            fs::read_to_string(path).with_context(|| format!("cannot read --prompt-file {}", path.display()))
        };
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
        let system = self.system.iter().map(|system| Message::new("system", system));
        Ok(template.encode(tokenizer, &Vec::from_iter(system.chain([Message::new("user", text)])), true)?)
    }
}
