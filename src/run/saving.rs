//! A checkpoint that a thread of each rank writes while the steps go on.
//!
//! Those threads never call MPI. Between two steps the ranks tell each other how far theirs have come, and the first
//! rank's commits the checkpoint once it hears that every shard is on the disk.

use std::{
    fs, panic,
    path::Path,
    sync::mpsc::{self, Receiver, Sender},
    thread::{self, JoinHandle},
    time::{Duration, Instant},
};

use super::{
    RunError,
    config::Described,
    journal::Journal,
    saves::{self, Position},
    snapshot::{self, Snapshot},
};
use crate::{
    Error,
    checkpoints::{io_error, steps::STEPS_FOLDER},
    durable::StagedFolder,
    train::{Ranks, Task, Trainer},
};

/// How long a run that is dropped waits for the other ranks' shards, after it has written its own.
const PATIENCE: Duration = Duration::from_secs(60);

type Outcome = Result<(), RunError>;

pub(super) struct Saving {
    pub step: usize,
    ranks: Ranks,
    writer: Option<JoinHandle<Outcome>>,
    /// The writer's, once it has ended.
    failure: Option<RunError>,
    /// Tells the first rank's writer whether all shards are whole. Every rank has one until then.
    verdict: Option<Sender<bool>>,
}

/// Which checkpoint to save.
pub(super) struct Request<'a> {
    pub run: &'a Path,
    pub config: &'a Described,
    pub position: Position,
    pub last_saved: usize,
    /// Whether the run goes on after it.
    pub goes_on: bool,
}

impl Saving {
    /// Takes a snapshot, and starts to write it. Every rank must call it, and only the first has a `journal`.
    pub fn start(
        request: Request,
        journal: Option<&Journal>,
        trainer: &Trainer<impl Task>,
    ) -> Result<Self, RunError> {
        let Request { run, config, position, last_saved, goes_on } = request;
        let (ranks, step, saves) = (config.ranks, position.step, run.join(STEPS_FOLDER));
        let not_saved = move |cause: RunError| RunError::NotSaved { step, last_saved, cause: cause.into() };
        let (carried, (verdict, heard)) = (trainer.store_carried()?, mpsc::channel());
        let writer = if let Some(journal) = journal {
            let staged = fs::create_dir_all(&saves).and_then(|()| StagedFolder::new(&saves));
            let staged = staged.map_err(|error| not_saved(io_error(&saves)(error).into()))?;
            let folder = staged.path();
            ranks.broadcast_text(0, &folder.strip_prefix(&saves).unwrap_or(&folder).to_string_lossy());
            let snapshot =
                Snapshot::take(run, config, trainer, carried).map_err(|error| not_saved(error.into()))?;
            let lines = journal.mark().map_err(|error| not_saved(error.into()))?;
            let (run, config) = (run.to_owned(), config.clone());
            thread::spawn(move || {
                let written = lines.sync().map_err(RunError::from);
                let written = written.and_then(|()| snapshot.write(&run, &folder, &config, position));
                // Even after an error, so that no rank writes into the folder while it is removed.
                let has_shards = await_shards(&heard, &folder, ranks);
                written.map_err(not_saved)?;
                if !has_shards {
                    return Ok(());
                }
                snapshot::commit(&run, &folder, ranks.count(), step)
                    .map_err(|error| not_saved(error.into()))?;
                snapshot::prune(&run, &folder, &config, position)?;
                // As after an error, this gives the disk its space back.
                drop(staged);
                lines.draw()?;
                Ok(if goes_on { saves::retire_export(&run, step) } else { Ok(()) }?)
            })
        } else {
            let folder = saves.join(ranks.broadcast_text(0, ""));
            let shard = trainer.store_optimizer().map_err(|error| not_saved(error.into()))?;
            thread::spawn(move || {
                snapshot::write_shard(&folder, ranks.index(), shard).map_err(|error| not_saved(error.into()))
            })
        };
        let mut saving = Self { step, ranks, writer: Some(writer), failure: None, verdict: Some(verdict) };
        if ranks.count() == 1 {
            saving.pass_verdict(true);
        }
        Ok(saving)
    }

    /// The outcome, once there is one, which is at once if it `waits`. Every rank must call it, and all get the
    /// same answer.
    pub fn poll(&mut self, waits: bool) -> Option<Outcome> {
        let ranks = self.ranks;
        if self.verdict.is_some() {
            if ranks.any(ranks.index() > 0 && !self.has_ended(waits)) {
                return None;
            }
            self.pass_verdict(!ranks.any(self.failure.is_some()));
        }
        if ranks.any(!self.has_ended(waits)) {
            return None;
        }
        let Some(first) = ranks.first(self.failure.is_some()) else { return Some(Ok(())) };
        // The launcher ends the job when one rank exits, so each must be able to say why.
        let own = self.failure.take();
        let reason = ranks.broadcast_text(first, &own.as_ref().map(RunError::to_string).unwrap_or_default());
        Some(Err(
            own.unwrap_or_else(|| Error::unsupported("Run", format!("on rank {first}, {reason}")).into())
        ))
    }

    fn pass_verdict(&mut self, has_shards: bool) {
        // Only the first rank's writer listens.
        self.verdict.take().and_then(|verdict| verdict.send(has_shards).ok());
    }

    fn has_ended(&mut self, waits: bool) -> bool {
        if let Some(writer) = self.writer.take_if(|writer| waits || writer.is_finished()) {
            self.failure = writer.join().unwrap_or_else(|panic| panic::resume_unwind(panic)).err();
        }
        self.writer.is_none()
    }
}

/// A loop that ends early, or with an error, still gets the checkpoint that it has begun.
impl Drop for Saving {
    fn drop(&mut self) {
        self.verdict = None;
        let ended = self.writer.take().and_then(|writer| writer.join().ok()?.err());
        if let Some(error) = ended.or(self.failure.take()) {
            log::error!("{error}");
        }
    }
}

/// Returns `false` if a rank has failed to write its shard, which that rank reports.
fn await_shards(verdict: &Receiver<bool>, staged: &Path, ranks: Ranks) -> bool {
    verdict.recv().unwrap_or_else(|_| {
        // The run was dropped, perhaps on this rank alone, so only the disk can tell. Otherwise it is not asked,
        // since a shared one remembers for a while that a file was missing.
        let (start, is_there) = (Instant::now(), |rank| snapshot::staged_shard(staged, rank).exists());
        while !(1..ranks.count()).all(is_there) && start.elapsed() < PATIENCE {
            thread::sleep(Duration::from_millis(20));
        }
        true
    })
}
