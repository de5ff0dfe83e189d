//! Prints models' loss and bits per byte on some data, and their scores on tasks.
//!
//! ```text
//! cargo run --example evaluate -- --model runs/rwkv7-1 --data examples/pretrain/corpus/persuasion.txt
//! cargo run --example evaluate -- --model runs/rwkv7-1 runs/mamba2-1 --task piqa.jsonl
//! ```

#[path = "../shared/console.rs"]
mod console;
#[path = "../shared/model.rs"]
mod model;
mod report;
#[path = "../shared/tasks.rs"]
mod tasks;

use std::{
    fs::File,
    io::{BufWriter, Write},
    num::NonZeroUsize,
    path::PathBuf,
};

use anyhow::{Context, Result};
use burn::{module::Module, tensor::Device};
use burn_recurrent::{
    data::{Corpus, CorpusConfig, Tokenizer},
    models::LanguageModel,
    run::with_memory_advice,
    train::EvaluationConfig,
};
use clap::{ArgAction, ArgGroup, Parser};
use indicatif::{ProgressBar, ProgressStyle};

use self::{model::ModelFlags, report::Report};

/// Prints models' loss and bits per byte on some data, and their scores on tasks.
#[derive(Parser)]
#[command(name = "evaluate", mut_arg("model", |model| model.num_args(1..).action(ArgAction::Append)))]
#[command(group = ArgGroup::new("material").required(true).multiple(true))]
pub struct Command {
    #[command(flatten)]
    model: ModelFlags,
    /// Files and folders, in any format that `pretrain` reads
    #[arg(long, value_name = "PATH", num_args = 1.., group = "material")]
    data: Vec<PathBuf>,
    /// Files of questions in the layout of HellaSwag, PIQA, ARC, WinoGrande or LAMBADA. NAME=FILE names one
    #[arg(long, value_name = "FILE", num_args = 1.., group = "material")]
    task: Vec<PathBuf>,
    /// Scores only the first N questions of each task
    #[arg(long, value_name = "N", requires = "task")]
    task_limit: Option<NonZeroUsize>,
    /// A new file for each question's log-likelihoods, as JSON lines
    #[arg(long, value_name = "FILE", requires = "task")]
    log_likelihoods: Option<PathBuf>,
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
    /// Prints the result as JSON, a line for each model
    #[arg(long)]
    json: bool,
}

#[cfg(not(test))]
fn main() -> std::process::ExitCode {
    console::main(|command| evaluate(&command, &mut console::Stdout::escaping(true)).map(|()| 0))
}

pub fn evaluate(command: &Command, out: &mut impl Write) -> Result<()> {
    let alone = |source: &PathBuf| {
        let mut flags = command.model.clone();
        flags.model = vec![source.clone()];
        flags
    };
    let models = Vec::from_iter(command.model.model.iter().map(alone));
    // A mistake in the last argument should not wait for the first model's results.
    let tokenizers = models.iter().map(ModelFlags::tokenizer).collect::<Result<Vec<_>>>()?;
    if let Some(path) = command.log_likelihoods.as_ref().filter(|path| path.exists()) {
        anyhow::bail!("--log-likelihoods {} exists: name a new file", path.display());
    }
    let mut answers = None;
    for (index, (flags, tokenizer)) in models.iter().zip(&tokenizers).enumerate() {
        if index > 0 && !command.json {
            writeln!(out)?;
        }
        let report = command.report(flags, tokenizer)?;
        if command.json {
            writeln!(out, "{}", report.json(models.len() > 1))?;
        } else {
            write!(out, "{}", report.text(models.len() > 1))?;
        }
        if let Some(path) = &command.log_likelihoods {
            let mut write = || {
                let file = match &mut answers {
                    Some(file) => file,
                    None => answers.insert(BufWriter::new(File::create_new(path)?)),
                };
                report.answers().try_for_each(|line| writeln!(file, "{line}")).and_then(|()| file.flush())
            };
            write().with_context(|| format!("cannot write --log-likelihoods {}", path.display()))?;
        }
    }
    Ok(())
}

impl Command {
    fn report(&self, flags: &ModelFlags, tokenizer: &Tokenizer) -> Result<Report> {
        let tasks = tasks::open(&self.task, self.task_limit, tokenizer)?;
        let corpus = (!self.data.is_empty()).then(|| self.corpus(flags, tokenizer)).transpose()?;
        let config = EvaluationConfig::new().with_context(self.context).with_batch_tokens(self.batch_tokens);
        with_memory_advice("lower --batch-tokens, or give a --context", || {
            let (model, mut report) = (flags.load()?, Report::new(&flags.model[0], corpus.as_ref()));
            for source in corpus.iter().flat_map(Corpus::by_source) {
                self.ensure_fit(&model, &source)?;
                let result =
                    with_bar("evaluating", |progress| config.run_with_progress(&model, &source, progress))?;
                report.sources.push((source.summary().name.clone(), result));
            }
            for (name, questions) in tasks {
                let questions = questions.with_batch_tokens(self.batch_tokens);
                let scores = with_bar("scoring", |progress| questions.score_with_progress(&model, progress))?;
                report.tasks.push((name, questions.layout(), scores));
            }
            Ok(report)
        })
    }

    /// A block holds at least four f32 vectors of the model's width for each token of a pass.
    fn ensure_fit(&self, model: &LanguageModel, corpus: &Corpus) -> Result<()> {
        let is_cpu = model.devices()[0] == Device::flex();
        let tokens = if is_cpu { corpus.tokens().min(self.batch_tokens as u64) } else { 0 };
        let bytes = 16.0 * tokens as f64 * model.config().width as f64;
        console::memory::ensure_room(bytes, "a pass", "lower --batch-tokens")
    }

    fn corpus(&self, flags: &ModelFlags, tokenizer: &Tokenizer) -> Result<Corpus> {
        let mut config = CorpusConfig::new(&self.data).with_chat_template(flags.chat_template()?);
        config = config.with_excluded_patterns(&self.exclude).with_skip_bad_records(self.skip_bad_records);
        config = self.text_field.iter().fold(config, CorpusConfig::with_text_field);
        config = self.messages_field.iter().fold(config, CorpusConfig::with_messages_field);
        config = self.cache.iter().fold(config, CorpusConfig::with_cache);
        if let (Some(prompt), Some(answer)) = (&self.prompt_field, &self.answer_field) {
            config = config.with_answer_fields(prompt, answer);
        }
        with_bar("tokenising", |progress| config.open_with_progress(tokenizer, progress))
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
