//! The flags that a run keeps, and the config file whose keys they are.

use std::{
    ffi::OsString,
    fs,
    num::NonZeroUsize,
    path::{self, Path, PathBuf},
};

use anyhow::Result;
use burn_recurrent::{device::DeviceChoice, models::Architecture, run::Preset, train::Decay};
use clap::{Args, ValueEnum};
use serde::{Deserialize, Deserializer, Serialize};

use super::{precision::Products, sources::Source, tasks::name_and_file};

/// The flags that a run was given, as a config file in its folder.
pub const FLAGS_FILE: &str = "flags.toml";
const DATA: &str = "Data";
const TUNING: &str = "Fine-tuning";
const PRESET: &str = "Overrides of the preset";

#[derive(Clone, Copy, PartialEq, ValueEnum, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Optimizer {
    Adamw,
    Muon,
}

#[derive(Clone, Copy, PartialEq, ValueEnum, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Targets {
    Peft,
    All,
}

// Each is optional, so that one source of them can lie over another.
#[derive(Args, Clone, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case", deny_unknown_fields)]
pub struct Flags {
    /// rwkv7, gated-delta, kda, mamba2 or mamba3 [default: rwkv7]
    #[arg(long)]
    pub arch: Option<Architecture>,
    /// Makes every Nth mixer attention
    #[arg(long, value_name = "N")]
    pub attention_every: Option<NonZeroUsize>,
    /// Starts from random weights for the model of a config.json, in place of --arch
    #[arg(long, value_name = "FILE")]
    pub model_config: Option<PathBuf>,
    /// auto, cpu, wgpu, cuda or rocm. A GPU may have an index, as in cuda:1 [default: auto]
    #[arg(long)]
    pub device: Option<DeviceChoice>,
    /// That of the matrix products. Weights that learn are always f32 [default: bf16 on a GPU's matrix units, f32 elsewhere]
    #[arg(long)]
    pub precision: Option<Products>,
    /// tiny, small, 125m, 350m, 760m, 1.5b, 3b or 7b [default: small on CUDA, tiny elsewhere]
    #[arg(long)]
    pub preset: Option<Preset>,
    /// Sets the start weights, the order of the data and the sample [default: 0]
    #[arg(long, value_name = "N")]
    pub seed: Option<u64>,
    /// The start of the sample, or the user's message after a run on conversations [default: "It was ", or "Hello!"]
    #[arg(long, value_name = "TEXT")]
    pub prompt: Option<String>,
    /// The length of the sample [default: 400]
    #[arg(long, value_name = "N")]
    pub sample_bytes: Option<usize>,
    /// Runs each block again for its backward, to save memory
    #[arg(long, num_args = 0..=1, default_missing_value = "true")]
    pub recompute: Option<bool>,
    /// Each of several GPUs keeps only its share of the gradients, which is slower [default: if memory requires it]
    #[arg(long, num_args = 0..=1, default_missing_value = "true")]
    pub shard_gradients: Option<bool>,
    /// What a step may take. --batch-size and --recompute follow, unless given [default: a CUDA card's or the host's]
    #[arg(long, value_name = "GIB")]
    pub memory: Option<f64>,
    /// Whether a GPU replays steps as a graph. `false` is slower, and saves some memory [default: true]
    #[arg(long, value_name = "BOOL")]
    pub replay: Option<bool>,
    /// Steps between checkpoints [default: as between validations]
    #[arg(long, value_name = "N")]
    pub save_every: Option<NonZeroUsize>,
    /// How many checkpoints stay [default: 2]
    #[arg(long, value_name = "N")]
    pub keep: Option<NonZeroUsize>,
    /// One device's peak, for the utilisation [default: known for the A100, H100 and H200]
    #[arg(long, value_name = "TFLOPS")]
    pub peak_tflops: Option<f64>,

    /// A model to start from: a folder, a file of weights or a hub name
    #[arg(long, value_name = "SOURCE", help_heading = TUNING)]
    pub init_from: Option<PathBuf>,
    /// Trains adapters of this rank beside the blocks' projections, and merges them into what is saved
    #[arg(long, value_name = "RANK", help_heading = TUNING)]
    pub lora: Option<NonZeroUsize>,
    /// An adapter's product is scaled by this over its rank [default: twice the rank]
    #[arg(long, value_name = "ALPHA", help_heading = TUNING)]
    pub lora_alpha: Option<f64>,
    /// The projections that LoRA may adapt: those that PEFT accepts, or all [default: peft, or all with --train-only]
    #[arg(long, help_heading = TUNING)]
    pub lora_targets: Option<Targets>,
    /// Beside LoRA, trains the weights whose names match in full, such as `embedding`, `head` or `*norm`
    #[arg(long, value_name = "PATTERN", num_args = 1.., help_heading = TUNING)]
    #[serde(default, deserialize_with = "patterns")]
    pub train_in_full: Option<Vec<String>>,
    /// A PEFT adapter, which is merged into --init-from first
    #[arg(long, value_name = "SOURCE", help_heading = TUNING)]
    pub adapter: Option<PathBuf>,
    /// Trains only RWKV-7's start states, and saves them as state.pth
    #[arg(long, num_args = 0..=1, default_missing_value = "true", help_heading = TUNING)]
    pub tune_state: Option<bool>,
    /// Trains only the weights whose names match, such as `blocks.20-23`, `*norm` or `head`
    #[arg(long, value_name = "PATTERN", num_args = 1.., help_heading = TUNING)]
    #[serde(default, deserialize_with = "patterns")]
    pub train_only: Option<Vec<String>>,
    /// Leaves the weights whose names match as they are
    #[arg(long, value_name = "PATTERN", num_args = 1.., help_heading = TUNING)]
    #[serde(default, deserialize_with = "patterns")]
    pub freeze: Option<Vec<String>>,

    /// Files and folders to train on. A twentieth of each is held out, unless --val-data is given without --mix
    #[arg(long, value_name = "PATH", num_args = 1.., help_heading = DATA)]
    #[serde(default, deserialize_with = "paths")]
    pub data: Option<Vec<PathBuf>>,
    /// A weight for each --data, which sets its share of the tokens
    #[arg(long, value_name = "WEIGHT", num_args = 1.., allow_negative_numbers = true, help_heading = DATA)]
    pub mix: Option<Vec<f64>>,
    /// Files and folders to validate on
    #[arg(long, value_name = "PATH", num_args = 1.., help_heading = DATA)]
    #[serde(default, deserialize_with = "paths")]
    pub val_data: Option<Vec<PathBuf>>,
    /// Files of questions to score at each validation, as `evaluate` takes them
    #[arg(long, value_name = "FILE", num_args = 1.., help_heading = DATA)]
    #[serde(default, deserialize_with = "paths")]
    pub task: Option<Vec<PathBuf>>,
    /// Scores only the first N questions of each task
    #[arg(long, value_name = "N", help_heading = DATA)]
    pub task_limit: Option<NonZeroUsize>,
    /// Leaves out the files and folders whose paths end so, such as `notes.md`, `*.log` or `data/test-*`
    #[arg(long, value_name = "PATTERN", num_args = 1.., help_heading = DATA)]
    #[serde(default, deserialize_with = "patterns")]
    pub exclude: Option<Vec<String>>,
    /// Skips and counts the records that are bad or too long, in place of stopping at the first
    #[arg(long, num_args = 0..=1, default_missing_value = "true", help_heading = DATA)]
    pub skip_bad_records: Option<bool>,
    /// The field or column of a record that holds its text [default: text]
    #[arg(long, value_name = "NAME", help_heading = DATA)]
    pub text_field: Option<String>,
    /// The field of a prompt, which the loss leaves out [default: prompt]
    #[arg(long, value_name = "NAME", help_heading = DATA)]
    pub prompt_field: Option<String>,
    /// The field of its answer [default: answer, completion or response]
    #[arg(long, value_name = "NAME", help_heading = DATA)]
    pub answer_field: Option<String>,
    /// The field of a conversation, whose assistant turns are trained on [default: messages or conversations]
    #[arg(long, value_name = "NAME", help_heading = DATA)]
    pub messages_field: Option<String>,
    /// A Jinja file, or a model's folder, that turns conversations into text [default: the model's own]
    #[arg(long, value_name = "PATH", help_heading = DATA)]
    pub chat_template: Option<PathBuf>,
    /// Variables for the chat template, such as '{"enable_thinking": false}'
    #[arg(long, value_name = "JSON", help_heading = DATA)]
    pub chat_template_kwargs: Option<String>,
    /// bytes, a tokenizer.json, a hub name or an RWKV World vocabulary [default: the model's own, or bytes]
    #[arg(long, value_name = "NAME", help_heading = DATA)]
    pub tokenizer: Option<PathBuf>,
    /// Where tokenised text is kept [default: in the user's cache folder]
    #[arg(long, value_name = "DIR", help_heading = DATA)]
    pub cache: Option<PathBuf>,

    /// Optimizer steps in all
    #[arg(long, value_name = "N", help_heading = PRESET)]
    pub steps: Option<NonZeroUsize>,
    /// Passes over the data, in place of --steps [default: 3 with --init-from]
    #[arg(long, value_name = "N", help_heading = PRESET)]
    pub epochs: Option<f64>,
    /// Rows of text that a device takes at once
    #[arg(long, value_name = "N", help_heading = PRESET)]
    pub batch_size: Option<NonZeroUsize>,
    /// Batches that each rank adds up for a step
    #[arg(long, value_name = "N", help_heading = PRESET)]
    pub accumulate: Option<NonZeroUsize>,
    /// Tokens in each row
    #[arg(long, value_name = "N", help_heading = PRESET)]
    pub context: Option<NonZeroUsize>,
    /// The longest record of answers. One past --context makes its batch longer [default: --context, or 8192 with --init-from alone]
    #[arg(long, value_name = "N", help_heading = PRESET)]
    pub max_context: Option<NonZeroUsize>,
    /// Windows that a row reads in turn, carrying its state. 1 carries nothing
    #[arg(long, value_name = "N", help_heading = PRESET)]
    pub carry: Option<NonZeroUsize>,
    /// The width of the model
    #[arg(long, value_name = "N", help_heading = PRESET)]
    pub width: Option<NonZeroUsize>,
    /// The depth of the model
    #[arg(long, value_name = "N", help_heading = PRESET)]
    pub layers: Option<NonZeroUsize>,
    /// The size of each head, and of Mamba2's state
    #[arg(long, value_name = "N", help_heading = PRESET)]
    pub head_size: Option<NonZeroUsize>,
    /// Steps between validations
    #[arg(long, value_name = "N", help_heading = PRESET)]
    pub val_every: Option<NonZeroUsize>,
    /// What trains the blocks' projections
    #[arg(long, help_heading = PRESET)]
    pub optimizer: Option<Optimizer>,
    /// The weight decay of matrices
    #[arg(long, value_name = "DECAY", help_heading = PRESET)]
    pub weight_decay: Option<f64>,
    /// The peak of the schedule
    #[arg(long, value_name = "RATE", help_heading = PRESET)]
    pub learning_rate: Option<f64>,
    /// cosine, or wsd: warm-up, stable, decay
    #[arg(long, help_heading = PRESET)]
    pub schedule: Option<Decay>,
    /// Steps until the peak
    #[arg(long, value_name = "N", help_heading = PRESET)]
    pub warm_up: Option<usize>,
    /// Steps of the fall that ends a wsd schedule [default: a fifth of all]
    #[arg(long, value_name = "N", help_heading = PRESET)]
    pub decay_steps: Option<usize>,
    /// The last step's rate, as a share of the peak
    #[arg(long, value_name = "SHARE", help_heading = PRESET)]
    pub final_share: Option<f64>,

    /// A config file's `[[source]]` tables, in place of `data`.
    #[arg(skip)]
    pub source: Option<Vec<Source>>,
}

impl Flags {
    pub fn read(path: &Path) -> Result<Self> {
        let flags: Self = toml::from_str(&fs::read_to_string(path)?)?;
        flags.anchored(&path::absolute(path)?.with_file_name(""))
    }

    /// Makes each path, which is relative to `base`, mean the same from any working directory.
    pub fn anchored(mut self, base: &Path) -> Result<Self> {
        // Any other may be a name on the hub.
        let is_local =
            |name: &&mut PathBuf| *name != "bytes" && (name.starts_with(".") || base.join(name).exists());
        let sources =
            self.tokenizer.iter_mut().chain(&mut self.init_from).chain(&mut self.adapter).filter(is_local);
        let data = self.data.iter_mut().chain(&mut self.val_data).flatten();
        let data = data.chain(self.source.iter_mut().flatten().flat_map(Source::paths));
        for path in data
            .chain(&mut self.cache)
            .chain(&mut self.chat_template)
            .chain(&mut self.model_config)
            .chain(sources)
        {
            *path = path::absolute(base.join(&path))?;
        }
        for task in self.task.iter_mut().flatten() {
            let (name, file) = if base.join(&task).exists() { (None, &**task) } else { name_and_file(task) };
            let mut anchored = OsString::from(name.map(|name| format!("{name}=")).unwrap_or_default());
            anchored.push(path::absolute(base.join(file))?);
            *task = anchored.into();
        }
        Ok(self)
    }

    pub fn or(self, mut other: Self) -> Self {
        if self.steps.is_some() || self.epochs.is_some() {
            (other.steps, other.epochs) = (None, None);
        }
        // Weights go with their sources, unless those are only being moved.
        let count = |flags: &Self| flags.data.as_ref().map(Vec::len).or(flags.source.as_ref().map(Vec::len));
        if count(&self).is_some() {
            other.mix.take_if(|weights| self.source.is_some() || Some(weights.len()) != count(&self));
            (other.data, other.source) = (None, None);
        }
        // A record is text, a chat or a prompt with its answer, so naming one kind's field replaces the others'.
        if self.text_field.is_some() || self.messages_field.is_some() {
            (other.text_field, other.messages_field) = (None, None);
            (other.prompt_field, other.answer_field) = (None, None);
        } else if self.prompt_field.is_some() || self.answer_field.is_some() {
            (other.text_field, other.messages_field) = (None, None);
        }
        macro_rules! merged {
            ($($name:ident)*) => { Self { $($name: self.$name.or(other.$name)),* } };
        }
        merged! {
            arch attention_every model_config memory mix task task_limit source device precision preset seed prompt sample_bytes recompute shard_gradients replay save_every keep peak_tflops
            init_from lora lora_alpha lora_targets train_in_full adapter tune_state train_only freeze
            data val_data text_field prompt_field answer_field messages_field chat_template tokenizer cache
            exclude skip_bad_records chat_template_kwargs
            steps epochs batch_size accumulate context max_context carry width layers head_size val_every
            optimizer weight_decay learning_rate schedule warm_up decay_steps final_share
        }
    }
}

pub fn paths<'a, D: Deserializer<'a>>(value: D) -> Result<Option<Vec<PathBuf>>, D::Error> {
    one_or_many(value, "expected a path or a list of paths")
}

pub fn patterns<'a, D: Deserializer<'a>>(value: D) -> Result<Option<Vec<String>>, D::Error> {
    one_or_many(value, "expected a pattern or a list of patterns")
}

fn one_or_many<'a, D: Deserializer<'a>, T: Deserialize<'a>>(
    value: D,
    expected: &str,
) -> Result<Option<Vec<T>>, D::Error> {
    #[derive(Deserialize)]
    #[serde(untagged)]
    enum Items<T> {
        One(T),
        Many(Vec<T>),
    }
    Ok(Some(match Items::deserialize(value).map_err(|_| serde::de::Error::custom(expected))? {
        Items::One(item) => vec![item],
        Items::Many(items) => items,
    }))
}
