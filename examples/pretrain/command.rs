//! The command line, completed from a config file and from the run that it resumes or branches from.

use std::{
    num::NonZeroUsize,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, ensure};
use burn_recurrent::run::{Parent, SavedRun};
use clap::Parser;

use super::{
    branch,
    flags::{FLAGS_FILE, Flags, Targets},
};

/// Trains or fine-tunes a language model, by default on Jane Austen's novels.
#[derive(Parser)]
#[command(name = "pretrain")]
pub struct Command {
    /// The run's folder. It must hold no earlier run, unless that is resumed [default: runs/ARCH-N]
    #[arg(long, value_name = "DIR")]
    pub out: Option<PathBuf>,
    /// Continues the run in --out from its last checkpoint, with the flags that it was given
    #[arg(long, requires = "out")]
    pub resume: bool,
    /// Lets a resumed run take another --steps, --epochs, --learning-rate or --schedule
    #[arg(long, requires = "resume")]
    pub new_schedule: bool,
    /// Starts from a checkpoint, or a run's newest, with its optimizer's state and its flags. By default it anneals
    #[arg(long, value_name = "PATH", conflicts_with = "resume")]
    branch_from: Option<PathBuf>,
    /// Saves, validates and stops after this step, without changing the schedule
    #[arg(long, value_name = "N")]
    pub stop_after: Option<NonZeroUsize>,
    /// A TOML file of the flags after this one, such as `batch-size = 8`. The command line overrides it
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    #[command(flatten)]
    pub flags: Flags,
    /// The run that is resumed.
    #[arg(skip)]
    pub saved: Option<SavedRun>,
    /// That of a new branch.
    #[arg(skip)]
    pub parent: Option<Parent>,
    /// The rows of a step in that run or that parent, unless the flags ask for others.
    #[arg(skip)]
    pub kept_rows: Option<usize>,
}

impl Command {
    /// Fills in what the command line leaves open from the config file, and then from a resumed run.
    pub fn completed(mut self) -> Result<Self> {
        self.flags = self.flags.anchored(Path::new("."))?;
        if let Some(path) = &self.config {
            self.flags =
                self.flags.or(Flags::read(path).with_context(|| format!("--config {}", path.display()))?);
        }
        let keeps_rows = self.flags.accumulate.is_none() && (self.resume || self.flags.batch_size.is_none());
        if let Some(out) = self.out.as_ref().filter(|_| self.resume) {
            let path = out.join(FLAGS_FILE);
            ensure!(path.exists(), "--out {} holds no run to resume: it has no {FLAGS_FILE}", out.display());
            self.flags = self.flags.or(Flags::read(&path).with_context(|| path.display().to_string())?);
            self.saved = Some(SavedRun::open(out)?);
        }
        if let Some(source) = &self.branch_from {
            let parent = Parent::open(source).context("cannot open --branch-from")?;
            self.flags = branch::flags(self.flags, &parent)
                .with_context(|| format!("--branch-from {}", source.display()))?;
            self.parent = Some(parent);
        }
        let earlier = self.saved.as_ref().or(self.parent.as_ref().map(Parent::saved));
        self.kept_rows = earlier.filter(|_| keeps_rows).map(|saved| saved.dims()[0]);
        let is_new = !self.resume && self.parent.is_none();
        ensure!(self.flags.task.is_some() || self.flags.task_limit.is_none(), "--task-limit needs --task");
        ensure!(
            self.flags.init_from.is_some() || self.flags.adapter.is_none(),
            "--adapter needs --init-from"
        );
        // A new run stores its choice, and one that stores none has adapted all.
        if self.flags.lora.is_some() && self.flags.train_only.is_none() && is_new {
            self.flags.lora_targets.get_or_insert(Targets::Peft);
        }
        // A run of format 1 may have begun without it, on the novels.
        ensure!(
            self.flags.init_from.is_none()
                || self.flags.data.is_some()
                || self.flags.source.is_some()
                || !is_new,
            "--init-from needs --data: name what the model is to learn"
        );
        Ok(self)
    }
}
