use std::{
    fmt, mem,
    path::{Path, PathBuf},
    time::Instant,
};

use serde::Serialize;
use serde_json::Value;
use twox_hash::XxHash3_128;

use super::{
    RunConfig, RunError, TaskConfig,
    config::Described,
    folder::Claim,
    journal::Journal,
    metrics::{Line, METRICS_FILE, renamed_apart},
    progress::Progress,
    saves::{self, Position},
    saving::{Request, Saving},
    signals::Listener,
};
use crate::{
    Error,
    checkpoints::WEIGHTS_FILE,
    train::{Figures, Reading, Step, Task, Trainer},
};

/// Why a run has no next step. It has been saved in every case.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Ending {
    /// It has taken all its schedule's steps.
    Finished,
    /// It has reached [`with_stop_after`](RunConfig::with_stop_after).
    Stopped,
    /// The signal with this number arrived, on some rank.
    Signal(u8),
}

/// A run in its folder. Ask for the [`next_step`](Self::next_step), train, and [`record`](Self::record) it.
///
/// A step's figures are read once the next has been queued, so the device does not wait for the host.
/// Only an evaluation and a checkpoint wait for their own step.
///
/// A checkpoint is copied to the host's memory, and written while the steps go on. Dropping the run waits for it.
pub struct Run {
    config: Described,
    folder: PathBuf,
    /// Before the claim on the folder, which must outlast it.
    saving: Option<Saving>,
    /// Only the first rank has these.
    files: Option<(Journal, Claim)>,
    progress: Progress,
    listener: Option<Listener>,
    position: Position,
    last_saved: usize,
    /// The last step, until its line is written, and when the host began it and had queued it.
    unread: Option<(Reading, [Instant; 2])>,
    /// How many steps the trainer had taken when the one that is now due was first given out.
    steps_when_due: Option<usize>,
    has_evaluated_start: bool,
    began: Instant,
    last_finished: Instant,
    ending: Option<Ending>,
}

impl Run {
    pub(super) fn open<C: TaskConfig>(
        config: &RunConfig<C>,
        folder: &Path,
        claim: Option<Claim>,
        position: Position,
        trainer: &Trainer<C::Task>,
    ) -> Result<Self, RunError> {
        let listener = config.signals.then(Listener::new).transpose()?;
        let described = config.described()?;
        claim.iter().try_for_each(|claim| claim.prepare(folder, &described))?;
        let journal = claim.as_ref().map(|_| Journal::open(folder, position.step)).transpose()?;
        let run = Self {
            config: described,
            folder: folder.into(),
            saving: None,
            files: journal.zip(claim),
            progress: Progress::new(config, position.step, trainer),
            listener,
            position,
            last_saved: position.step,
            unread: None,
            steps_when_due: None,
            has_evaluated_start: false,
            began: Instant::now(),
            last_finished: Instant::now(),
            ending: None,
        };
        if let Some((journal, claim)) = &run.files {
            if !claim.is_locked {
                run.warn("this file system has no locks, so nothing keeps a second run out of the folder");
            }
            if journal.lines() != position.step {
                run.warn(&format!(
                    "{METRICS_FILE} has {} lines for {} steps",
                    journal.lines(),
                    position.step
                ));
            }
        }
        Ok(run)
    }

    /// Starts to save a checkpoint if one is due, and reports the failure of an earlier one. Returns the step to take,
    /// counted from 1, or `None` once the run has an [`ending`](Self::ending): its last checkpoint is then on the disk,
    /// and its folder holds the model too.
    ///
    /// Unless the task [draws no random numbers](Task::check_replayable), this seeds the device from the run's
    /// seed, the step and the rank, so that dropout resumes exactly.
    pub fn next_step(&mut self, trainer: &Trainer<impl Task>) -> Result<Option<usize>, RunError> {
        if self.ending.is_some() {
            return Ok(None);
        }
        if *self.steps_when_due.get_or_insert(trainer.steps()) != trainer.steps() {
            let found = "has taken a step that the run does not know of";
            return Err(Error::invalid("Run::next_step", "trainer", found, "a `record` of each step").into());
        }
        let (step, config) = (self.position.step, &self.config);
        let ending = match config.ranks.max(self.listener.as_ref().map_or(0, Listener::received)) {
            signal @ 1.. => Some(Ending::Signal(signal as u8)),
            _ if step >= config.schedule.steps => Some(Ending::Finished),
            _ => config.stop_after.filter(|&last| step >= last).map(|_| Ending::Stopped),
        };
        let newest = self.saving.as_ref().map_or(self.last_saved, |saving| saving.step);
        if step > newest && (ending.is_some() || step.is_multiple_of(config.save_every)) {
            self.settle()?;
            // Weights that give no finite gradient are saved only for an exact resume.
            if ending.is_some() || self.position.skips_in_a_row == 0 {
                self.save(trainer, ending.is_none())?;
            }
        }
        self.poll_save(ending.is_some())?;
        if let Some(ending) = ending {
            self.end(ending)?;
        }
        let model = trainer.borrow_model();
        if ending.is_none() && model.check_replayable().is_err() {
            let place =
                [self.config.seed, step as u64, self.config.ranks.index() as u64].map(u64::to_le_bytes);
            model.devices()[0].seed(XxHash3_128::oneshot(place.as_flattened()) as u64);
        }
        self.began = Instant::now();
        Ok(ending.is_none().then_some(step + 1))
    }

    /// The schedule's rate for the step to take.
    pub fn learning_rate(&self) -> f64 {
        self.position.learning_rate(&self.config.schedule, self.position.step + 1)
    }

    /// Counts the step that the trainer has just taken, and reports the one before it.
    pub fn record(&mut self, step: Step) -> Result<(), RunError> {
        if self.ending.is_some() || self.position.step == self.config.schedule.steps {
            return Err(Error::invalid(
                "Run",
                "step",
                "comes after the run's end",
                "one that `next_step` gave",
            )
            .into());
        }
        let (reading, queued) = (Reading::start(step), Instant::now());
        self.settle()?;
        self.position.step += 1;
        self.steps_when_due = None;
        self.unread = Some((reading, [self.began, queued]));
        Ok(())
    }

    /// Adds the fields of an evaluation, such as a [`Validation`](crate::train::Validation), to the
    /// line of the step that has just been recorded. Before the first step, they get a line of their own,
    /// as step 0. Only the first rank does the `work`. A field with the name of one of the line's own, such as `loss`, becomes `eval_loss`.
    pub fn evaluate<T: Serialize + fmt::Display, E: Into<RunError>>(
        &mut self,
        work: impl FnOnce() -> Result<T, E>,
    ) -> Result<(), RunError> {
        let misuse = |argument, found, needed| {
            RunError::from(Error::invalid("Run::evaluate", argument, found, needed))
        };
        let line = self.read()?;
        if line.is_none() && (self.position.step > 0 || mem::replace(&mut self.has_evaluated_start, true)) {
            return Err(misuse("self", "has no new step", "a `record` first"));
        }
        let result = (self.files.is_some() && !self.has_diverged()).then(work).transpose().map_err(E::into);
        let result = result.and_then(|result| {
            let Some(result) = result else { return Ok(None) };
            let Ok(Value::Object(fields)) = serde_json::to_value(&result) else {
                return Err(misuse("work", "gives no named fields", "a struct or a map"));
            };
            Ok(Some((renamed_apart(fields), result.to_string())))
        });
        let (fields, remark) = result.as_ref().ok().cloned().flatten().unzip();
        match (line, fields.unwrap_or_default(), remark) {
            (Some(line), more, remark) => self.report(&Line { more, ..line }, remark)?,
            (None, more, Some(remark)) => {
                self.say(&format!("step 0/{}  {remark}", self.config.schedule.steps));
                self.files.iter_mut().try_for_each(|(journal, _)| journal.write_start(more.clone()))?;
            }
            (None, _, None) => {}
        }
        result.map(drop)
    }

    /// Returns once the checkpoint that is being written, if any, is on the disk. Every rank must call it.
    pub fn wait_for_checkpoint(&mut self) -> Result<(), RunError> {
        self.poll_save(true)
    }

    /// The run's folder, as it was named.
    pub fn folder(&self) -> &Path {
        &self.folder
    }

    /// The steps taken so far, including those before a resume.
    pub fn steps_taken(&self) -> usize {
        self.position.step
    }

    /// Why [`next_step`](Self::next_step) gave `None`, once it has.
    pub fn ending(&self) -> Option<Ending> {
        self.ending
    }

    /// Prints a line above the bar, on the first rank. Control characters are [spelt out](crate::terminal).
    pub fn say(&self, line: &str) {
        self.progress.say(line);
    }

    pub(super) fn warn(&self, warning: &str) {
        log::warn!("{warning}");
        self.say(&format!("warning  {warning}"));
    }

    /// Waits for the last step, and reports it.
    fn settle(&mut self) -> Result<(), RunError> {
        self.read()?.map_or(Ok(()), |line| self.report(&line, None))
    }

    fn read(&mut self) -> Result<Option<Line>, RunError> {
        let Some((reading, [began, queued])) = self.unread.take() else { return Ok(None) };
        let Figures { loss, gradient_norm, finished } = reading.wait()?;
        // The step before is seen to end only once this one is queued. If queueing waits for the device,
        // hardly any time is left after that.
        let seconds = (finished - began.max(self.last_finished)).max(queued - began).as_secs_f64().max(1e-9);
        self.last_finished = finished;
        let learning_rate = self.position.learning_rate(&self.config.schedule, self.position.step);
        let (Position { step, skips_in_a_row, .. }, [rows, context]) = (&mut self.position, self.config.dims);
        *skips_in_a_row = if loss.is_finite() && gradient_norm.is_finite() { 0 } else { *skips_in_a_row + 1 };
        Ok(Some(Line {
            step: *step,
            loss,
            gradient_norm,
            learning_rate,
            tokens_per_s: (rows * context) as f64 / seconds,
            skipped: !gradient_norm.is_finite(),
            more: Default::default(),
        }))
    }

    fn report(&mut self, line: &Line, remark: Option<String>) -> Result<(), RunError> {
        let (&Line { step, loss, gradient_norm, .. }, count) = (line, self.position.skips_in_a_row);
        if let Some((journal, _)) = &mut self.files {
            journal.write(line)?;
        }
        self.progress.step(line, remark);
        if count > 0 {
            let fate = if line.skipped { "was skipped" } else { "was taken" };
            self.warn(&format!(
                "step {step} {fate}: its loss is {loss} and its gradient's norm {gradient_norm}"
            ));
        }
        if self.has_diverged() {
            self.wait_for_checkpoint()?;
            self.files.iter().try_for_each(|(journal, _)| journal.mark()?.draw())?;
            return Err(RunError::Diverged { step, count, last_saved: self.last_saved });
        }
        Ok(())
    }

    fn has_diverged(&self) -> bool {
        self.position.skips_in_a_row >= self.config.max_skips
    }

    fn save(&mut self, trainer: &Trainer<impl Task>, goes_on: bool) -> Result<(), RunError> {
        // One snapshot at a time bounds the host's memory.
        self.wait_for_checkpoint()?;
        let Self { folder: run, config, position, last_saved, files, .. } = &*self;
        let request = Request { run, config, position: *position, last_saved: *last_saved, goes_on };
        self.saving = Some(Saving::start(request, files.as_ref().map(|(journal, _)| journal), trainer)?);
        Ok(())
    }

    fn poll_save(&mut self, waits: bool) -> Result<(), RunError> {
        let Some(saving) = &mut self.saving else { return Ok(()) };
        let (step, Some(outcome)) = (saving.step, saving.poll(waits)) else { return Ok(()) };
        self.saving = None;
        outcome.map(|()| self.last_saved = step)
    }

    fn end(&mut self, ending: Ending) -> Result<(), RunError> {
        let step = self.position.step;
        self.progress.finish();
        if self.files.is_some() && step > 0 {
            saves::export(&self.folder, step)?;
            self.say(&format!("saved    {}", self.folder.join(WEIGHTS_FILE).display()));
        }
        // Until the first rank has written everything, a signal that killed another would end it too.
        self.config.ranks.wait_for_all();
        (self.ending, self.listener) = (Some(ending), None);
        Ok(())
    }
}

impl fmt::Debug for Run {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Run")
            .field("folder", &self.folder)
            .field("step", &self.position.step)
            .finish_non_exhaustive()
    }
}
