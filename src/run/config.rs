use std::{collections::BTreeMap, path::PathBuf};

use serde_json::Value;

use super::{Lineage, Parent, RunError, TaskConfig, folder};
use crate::{
    Error,
    blocks::limits::Limits,
    data::Corpus,
    models::LanguageModelConfig,
    train::{Ranks, Schedule, TrainerConfig, Tuning},
};

/// Configures a [`Run`](super::Run).
///
/// A resumed run must have the same model, start weights, tuning, optimizer, schedule, `dims`, seed, corpora
/// and facts. All else may change, the precision included.
#[derive(Clone, Debug)]
pub struct RunConfig<C = LanguageModelConfig> {
    pub(super) model: C,
    /// The fingerprint of the model that the run starts from, unless that is the seed's.
    pub(super) base: Option<String>,
    /// With the checkpoint that the first step goes on from.
    pub(super) parent: Option<(Lineage, PathBuf)>,
    pub(super) tuning: Tuning,
    pub(super) trainer: TrainerConfig,
    pub(super) schedule: Schedule,
    pub(super) dims: [usize; 2],
    pub(super) seed: u64,
    pub(super) corpora: Vec<(String, Corpus)>,
    pub(super) facts: BTreeMap<String, Value>,
    pub(super) files: BTreeMap<String, Vec<u8>>,
    pub(super) model_files: BTreeMap<String, Vec<u8>>,
    pub(super) save_every: usize,
    pub(super) keep: usize,
    pub(super) stop_after: Option<usize>,
    pub(super) max_skips: usize,
    pub(super) new_schedule: bool,
    pub(super) peak_tflops: Option<f64>,
    pub(super) ranks: Ranks,
    pub(super) signals: bool,
    pub(super) quiet: bool,
}

/// A configuration whose model is JSON, so that what follows a start needs no type of the task.
pub(super) type Described = RunConfig<Value>;

impl<C: TaskConfig> RunConfig<C> {
    /// `dims` are the `[rows, context]` of a whole step, over all its batches and ranks. Without sequences,
    /// `context` is 1.
    pub fn new(model: C, trainer: TrainerConfig, schedule: Schedule, dims: [usize; 2]) -> Self {
        Self {
            model,
            base: None,
            parent: None,
            tuning: Tuning::default(),
            trainer,
            schedule,
            dims,
            seed: 0,
            corpora: Vec::new(),
            facts: BTreeMap::new(),
            files: BTreeMap::new(),
            model_files: BTreeMap::new(),
            save_every: 1000,
            keep: 2,
            stop_after: None,
            max_skips: 10,
            new_schedule: false,
            peak_tflops: None,
            ranks: Ranks::default(),
            signals: false,
            quiet: false,
        }
    }

    /// The seed of the start weights, of LoRA's, and of any dropout. The default is 0.
    pub fn with_seed(self, seed: u64) -> Self {
        Self { seed, ..self }
    }

    /// What of the model learns. The default is all its weights.
    pub fn with_tuning(self, tuning: Tuning) -> Self {
        Self { tuning, ..self }
    }

    /// Makes a run that is started a branch: it takes the checkpoint's weights and its optimizer's state, and counts
    /// its own steps from 1. The model, the tuning, the tokenizer and the kind of optimizer must be the parent's. The
    /// data, `dims` and the schedule are free.
    ///
    /// The folder records the parent, and a resume needs neither it nor this call.
    pub fn with_parent(self, parent: &Parent) -> Self {
        Self { parent: Some((parent.lineage(), parent.checkpoint().into())), ..self }
    }

    /// Names a corpus that the run reads. The first one's tokenizer is saved with the weights.
    pub fn with_corpus(mut self, role: &str, corpus: &Corpus) -> Self {
        self.corpora.push((role.into(), corpus.clone()));
        self
    }

    /// Names something else that your loop's results depend on.
    pub fn with_fact(mut self, name: &str, value: impl Into<Value>) -> Self {
        self.facts.insert(name.into(), value.into());
        self
    }

    /// Keeps a file of your own in the run's folder. Each start and resume writes it.
    pub fn with_file(mut self, name: &str, contents: impl Into<Vec<u8>>) -> Self {
        self.files.insert(name.into(), contents.into());
        self
    }

    /// Keeps a file of your own beside the weights, in the run's folder and in each checkpoint.
    pub fn with_model_file(mut self, name: &str, contents: impl Into<Vec<u8>>) -> Self {
        self.model_files.insert(name.into(), contents.into());
        self
    }

    /// Keeps a chat template beside the weights.
    pub fn with_chat_template(self, template: &crate::data::ChatTemplate) -> Self {
        template.files().into_iter().fold(self, |config, (name, text)| config.with_model_file(name, text))
    }

    /// The steps between checkpoints. The default is 1,000, and a run also saves when it ends.
    pub fn with_save_every(self, save_every: usize) -> Self {
        Self { save_every, ..self }
    }

    /// How many of the newest checkpoints stay. The default is 2, so that one can be damaged.
    pub fn with_keep(self, keep: usize) -> Self {
        Self { keep, ..self }
    }

    /// Saves and ends after this step, counted from the run's first. The schedule stays as it is.
    pub fn with_stop_after(self, step: impl Into<Option<usize>>) -> Self {
        Self { stop_after: step.into(), ..self }
    }

    /// How many steps in a row with a loss or gradient that is not finite end the run. The default is 10.
    pub fn with_max_skips(self, max_skips: usize) -> Self {
        Self { max_skips, ..self }
    }

    /// Lets a resumed run take another schedule: to go on for longer, or more gently. The rate moves
    /// to it by degrees, from where the old schedule left it.
    pub fn with_new_schedule(self, new_schedule: bool) -> Self {
        Self { new_schedule, ..self }
    }

    /// One device's peak speed, for the utilisation. That of an A100, H100 or H200 in bf16 is known.
    pub fn with_peak_tflops(self, tflops: impl Into<Option<f64>>) -> Self {
        Self { peak_tflops: tflops.into(), ..self }
    }

    /// Shares the run among processes, which must all see its folder and make the same calls.
    pub fn with_ranks(self, ranks: Ranks) -> Self {
        Self { ranks, ..self }
    }

    /// Makes SIGINT, SIGTERM and SIGHUP save and end the run after its current step. A second SIGINT ends the
    /// process at once, and so does any of them when no such run is going. A SIGHUP that the process was
    /// ignoring, as under `nohup`, stays ignored.
    pub fn with_signals(self, signals: bool) -> Self {
        Self { signals, ..self }
    }

    /// Prints nothing. Warnings go to the `log` crate either way.
    pub fn with_quiet(self, quiet: bool) -> Self {
        Self { quiet, ..self }
    }

    /// The settings must be valid.
    pub(super) fn described(&self) -> Result<Described, Error> {
        let model = serde_json::to_value(self.model.resolved()).map_err(|error| {
            Error::invalid(
                "RunConfig",
                "model",
                format!("cannot be stored ({error})"),
                "to serialise as JSON",
            )
        })?;
        let Self {
            model: _,
            base,
            parent,
            tuning,
            trainer,
            schedule,
            dims,
            seed,
            corpora,
            facts,
            files,
            model_files,
            save_every,
            keep,
            stop_after,
            max_skips,
            new_schedule,
            peak_tflops,
            ranks,
            signals,
            quiet,
        } = self.clone();
        Ok(RunConfig {
            model,
            base,
            parent,
            tuning,
            trainer,
            schedule,
            dims,
            seed,
            corpora,
            facts,
            files,
            model_files,
            save_every,
            keep,
            stop_after,
            max_skips,
            new_schedule,
            peak_tflops,
            ranks,
            signals,
            quiet,
        })
    }

    /// Checks every setting but the trainer's.
    pub fn validate(&self) -> Result<(), RunError> {
        let (limits, [rows, context], ranks) = (Limits("RunConfig"), self.dims, self.ranks.count());
        self.model.validate()?;
        self.schedule.validate()?;
        limits.size("rows", rows)?;
        limits.size("context", context)?;
        limits.require("rows", rows, rows.is_multiple_of(ranks), || {
            format!("a multiple of the {ranks} ranks")
        })?;
        for (name, count) in
            [("save_every", self.save_every), ("keep", self.keep), ("max_skips", self.max_skips)]
        {
            limits.require(name, count, count > 0, || "to be at least 1".into())?;
        }
        for name in self.files.keys().chain(self.model_files.keys()) {
            let is_free = folder::is_plain(name) && !folder::is_reserved(name);
            limits.require("file", name, is_free, || "a plain name that the run does not use".into())?;
        }
        Ok(self.peak_tflops.map_or(Ok(()), |tflops| limits.positive("peak_tflops", tflops))?)
    }
}
