//! Prints a model's loss and bits per byte on some data.
//!
//! ```text
//! cargo run --example evaluate -- --model runs/rwkv7-1 --data examples/pretrain/corpus/persuasion.txt
//! ```

#[path = "../shared/console.rs"]
mod console;
#[path = "../shared/model.rs"]
mod model;

use std::{io::Write, path::PathBuf};

use anyhow::{Context, Result};
use burn::{module::Module, tensor::Device};
use burn_recurrent::{
    data::{Corpus, CorpusConfig},
    models::LanguageModel,
    run::with_memory_advice,
    train::{EvaluationConfig, Validation},
};
use clap::Parser;
use indicatif::{ProgressBar, ProgressStyle};
use serde_json::json;

use self::model::ModelFlags;

/// Prints a model's loss and bits per byte on some data.
#[derive(Parser)]
#[command(name = "evaluate")]
pub struct Command {
    #[command(flatten)]
    model: ModelFlags,
    /// Files and folders, in any format that `pretrain` reads
    #[arg(long, value_name = "PATH", num_args = 1.., required = true)]
    data: Vec<PathBuf>,
    /// Leaves out the files and folders whose paths end so, such as `notes.md`, `*.log` or `data/train-*`
    #[arg(long, value_name = "PATTERN", num_args = 1..)]
    exclude: Vec<String>,
    /// Skips and counts bad records, in place of stopping at the first
    #[arg(long)]
    skip_bad_records: bool,
    /// The field or column that holds the text [default: as the first record suggests]
    #[arg(long, value_name = "NAME", group = "fields")]
    text_field: Option<String>,
    /// The field that holds a prompt, which is read but does not count
    #[arg(long, value_name = "NAME", group = "fields", requires = "answer_field")]
    prompt_field: Option<String>,
    /// The field that holds its answer
    #[arg(long, value_name = "NAME", requires = "prompt_field", conflicts_with_all = ["text_field", "messages_field"])]
    answer_field: Option<String>,
    /// The field that holds a conversation. Only the assistant's messages count
    #[arg(long, value_name = "NAME", group = "fields")]
    messages_field: Option<String>,
    /// The folder that keeps the tokens [default: in the user's cache folder]
    #[arg(long, value_name = "DIR")]
    cache: Option<PathBuf>,
    /// Starts afresh after every N tokens of a document [default: reads each whole]
    #[arg(long, value_name = "N")]
    context: Option<usize>,
    /// The tokens in one pass, which set the memory and the speed but not the result
    #[arg(long, value_name = "N", default_value_t = 1024)]
    batch_tokens: usize,
    /// Prints the result as JSON
    #[arg(long)]
    json: bool,
}

#[cfg(not(test))]
fn main() -> std::process::ExitCode {
    console::main(|command| evaluate(&command, &mut console::Stdout::escaping(true)).map(|()| 0))
}

pub fn evaluate(command: &Command, out: &mut impl Write) -> Result<()> {
    let corpus = command.corpus()?;
    let config =
        EvaluationConfig::new().with_context(command.context).with_batch_tokens(command.batch_tokens);
    let result = with_memory_advice("lower --batch-tokens, or give a --context", || -> Result<_> {
        let model = command.model.load()?;
        command.ensure_fit(&model, &corpus)?;
        Ok(with_bar("evaluating", |progress| config.run_with_progress(&model, &corpus, progress))?)
    });
    let Validation { loss, bits_per_byte, tokens, bytes, .. } = result?;
    let perplexity = loss.exp();
    if command.json {
        let line = json!({"loss": loss, "perplexity": perplexity, "bits_per_byte": bits_per_byte, "tokens": tokens, "bytes": bytes});
        writeln!(out, "{line}")?;
    } else {
        writeln!(out, "data           {}", corpus.summary())?;
        writeln!(out, "loss           {loss:.4} nats on {tokens} tokens (perplexity {perplexity:.2})")?;
        writeln!(out, "bits per byte  {bits_per_byte:.4} on {bytes} bytes")?;
    }
    Ok(())
}

impl Command {
    /// A block holds at least four f32 vectors of the model's width for each token of a pass.
    fn ensure_fit(&self, model: &LanguageModel, corpus: &Corpus) -> Result<()> {
        let is_cpu = model.devices()[0] == Device::flex();
        let tokens = if is_cpu { corpus.tokens().min(self.batch_tokens as u64) } else { 0 };
        let bytes = 16.0 * tokens as f64 * model.config().width as f64;
        console::memory::ensure_room(bytes, "a pass", "lower --batch-tokens")
    }

    fn corpus(&self) -> Result<Corpus> {
        let tokenizer = self.model.tokenizer()?;
        let mut config = CorpusConfig::new(&self.data).with_chat_template(self.model.chat_template()?);
        config = config.with_excluded_patterns(&self.exclude).with_skip_bad_records(self.skip_bad_records);
        config = self.text_field.iter().fold(config, CorpusConfig::with_text_field);
        config = self.messages_field.iter().fold(config, CorpusConfig::with_messages_field);
        config = self.cache.iter().fold(config, CorpusConfig::with_cache);
        if let (Some(prompt), Some(answer)) = (&self.prompt_field, &self.answer_field) {
            config = config.with_answer_fields(prompt, answer);
        }
        with_bar("tokenising", |progress| config.open_with_progress(&tokenizer, progress))
            .context("cannot read --data")
    }
}

/// Shows a bar on a terminal while `work` reports how much of how much is done.
fn with_bar<T>(label: &'static str, work: impl FnOnce(&dyn Fn(u64, u64)) -> T) -> T {
    let style =
        ProgressStyle::with_template("{msg} {bar:20} {percent}%  {eta} left").expect("the template is valid");
    let bar = ProgressBar::no_length().with_style(style).with_message(label);
    let result = work(&|done, all| {
        bar.set_length(all);
        bar.set_position(done);
    });
    bar.finish_and_clear();
    result
}
