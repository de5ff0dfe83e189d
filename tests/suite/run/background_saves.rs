//! Checkpoints are written while the steps go on. A task's own `save` stands in for a slow or a failing disk.

use std::{
    fs,
    path::{Path, PathBuf},
    thread,
    time::{Duration, Instant},
};

use burn::{
    module::Module,
    nn::Linear,
    tensor::{Device, Tensor},
};
use burn_recurrent::{
    Error,
    blocks::parts::{Fill, Init},
    checkpoints::{self, CheckpointError},
    run::{Run, RunConfig, RunError, TaskConfig},
    train::{Activations, CrossEntropy, Inputs, Ranks, Schedule, Task, Trainer},
};

use super::names;
use crate::{
    blocks::harness::{refused, weights},
    models::task::config,
    support::{Arrays, devices},
};

/// While a file of this name is in the run's folder, a save does not end, or fails.
const HOLD: &str = "hold";
const FAIL: &str = "fail";

#[derive(Module, Debug)]
struct Line {
    first: Linear,
    second: Linear,
}

impl Task for Line {
    type Batch = Tensor<2>;

    fn inputs(&self, x: Tensor<2>) -> Result<Inputs, Error> {
        Ok(Inputs::new("x", x))
    }

    fn count(&self, inputs: &Inputs) -> Result<Tensor<1>, Error> {
        Ok(inputs.count_rows())
    }

    fn loss(&self, inputs: &Inputs, _: Activations, _: CrossEntropy) -> Result<Tensor<1>, Error> {
        let y = self.second.forward(self.first.forward(inputs.float::<2>("x")?));
        Ok(y.square().flatten::<1>(0, 1).mean_dim(0))
    }

    fn check_replayable(&self) -> Result<(), String> {
        Ok(())
    }

    fn save(&self, folder: &Path) -> Result<(), CheckpointError> {
        assert!(self.first.weight.is_require_grad(), "a task may save only what learns");
        let run = folder.ancestors().find(|folder| folder.join("run.lock").exists()).unwrap();
        wait_until(|| !run.join(HOLD).exists());
        // Nothing can be made inside a file.
        checkpoints::save_module(self, if run.join(FAIL).exists() { run.join(FAIL) } else { folder.into() })
    }
}

#[derive(Clone, serde::Serialize)]
struct LineConfig {}

impl TaskConfig for LineConfig {
    type Task = Line;

    fn init(&self, device: &Device) -> Line {
        let mut init = Init::seeded(1, device);
        Line { first: init.linear(4, 4, Fill::fan_in(4)), second: init.linear(4, 4, Fill::fan_in(4)) }
    }
}

#[track_caller]
pub fn wait_until(holds: impl Fn() -> bool) {
    let start = Instant::now();
    while !holds() {
        assert!(start.elapsed() < Duration::from_secs(60), "waited in vain");
        thread::sleep(Duration::from_millis(1));
    }
}

/// Saves at every fourth step.
struct Job {
    run: Run,
    trainer: Trainer<Line>,
    device: Device,
}

impl Job {
    fn config(ranks: Ranks) -> RunConfig<LineConfig> {
        let job = RunConfig::new(LineConfig {}, config(), Schedule::new(0.05, 20), [2, 1]);
        job.with_save_every(4).with_keep(1).with_ranks(ranks).with_quiet(true)
    }

    fn start(folder: &Path, ranks: Ranks, device: &Device) -> Self {
        let device = device.clone().autodiff();
        let (run, trainer) = Self::config(ranks).start(folder, &device).unwrap();
        Self { run, trainer, device }
    }

    fn train_to(&mut self, last: usize) -> Result<(), RunError> {
        while self.run.steps_taken() < last && self.run.next_step(&self.trainer)?.is_some() {
            self.run.record(self.trainer.step(0.05, Tensor::ones([1, 4], &self.device))?)?;
        }
        Ok(())
    }

    fn weights(&self) -> Arrays {
        weights(&self.trainer.model().valid())
    }
}

fn checkpoint(run: &Path, step: usize) -> PathBuf {
    run.join(format!("checkpoints/step-{step:08}"))
}

fn saved(run: &Path, step: usize) -> Arrays {
    weights(&checkpoints::load_module(LineConfig {}.init(&Device::flex()), checkpoint(run, step)).unwrap())
}

/// A GPU replays these steps, and so overwrites the weights where they lie.
#[test]
fn steps_go_on_while_a_write_is_held_up_and_change_nothing_in_it() {
    for (name, device) in devices() {
        let folder = tempfile::tempdir().unwrap();
        let (out, mut job) = (folder.path(), Job::start(folder.path(), Ranks::default(), &device));
        job.train_to(4).unwrap();
        let want = job.weights();
        fs::write(out.join(HOLD), "").unwrap();
        job.train_to(8).unwrap();
        assert!(job.weights() != want && !checkpoint(out, 4).exists(), "{name}");

        fs::remove_file(out.join(HOLD)).unwrap();
        job.run.wait_for_checkpoint().unwrap();
        assert_eq!(saved(out, 4), want, "{name}");
    }
}

#[test]
fn a_second_save_waits_for_the_first_and_a_dropped_run_for_its_last() {
    let folder = tempfile::tempdir().unwrap();
    let (out, mut job) = (folder.path(), Job::start(folder.path(), Ranks::default(), &Device::flex()));
    let release_soon = || {
        thread::sleep(Duration::from_millis(300));
        fs::remove_file(out.join(HOLD)).unwrap();
    };
    fs::write(out.join(HOLD), "").unwrap();
    job.train_to(8).unwrap();
    thread::scope(|scope| {
        scope.spawn(release_soon);
        job.train_to(9).unwrap();
        assert!(!out.join(HOLD).exists());
    });
    job.run.wait_for_checkpoint().unwrap();

    job.train_to(12).unwrap();
    let want = job.weights();
    fs::write(out.join(HOLD), "").unwrap();
    job.train_to(13).unwrap();
    assert!(checkpoint(out, 8).exists(), "the only one that is kept stays until the next is whole");
    thread::scope(|scope| {
        scope.spawn(release_soon);
        drop(job);
        assert_eq!(names(&out.join("checkpoints")), ["step-00000012"]);
    });
    assert_eq!(saved(out, 12), want);
}

#[test]
fn a_write_that_fails_ends_the_run_at_its_next_step() {
    let folder = tempfile::tempdir().unwrap();
    let (out, mut job) = (folder.path(), Job::start(folder.path(), Ranks::default(), &Device::flex()));
    job.train_to(8).unwrap();
    job.run.wait_for_checkpoint().unwrap();
    [HOLD, FAIL].into_iter().for_each(|name| fs::write(out.join(name), "").unwrap());
    job.train_to(9).unwrap();
    fs::remove_file(out.join(HOLD)).unwrap();

    let start = Instant::now();
    while start.elapsed() < Duration::from_secs(60) {
        if let failure @ Err(_) = job.run.next_step(&job.trainer) {
            refused(failure, &["step 8 was not saved", "can resume from step 4", FAIL]);
            return assert_eq!(names(&out.join("checkpoints")), ["step-00000004"]);
        }
    }
    panic!("the failure is not reported");
}

/// Each rank is this test again.
#[cfg(feature = "mpi")]
#[test]
fn ranks_go_on_while_one_writes_and_all_hear_of_its_failure() {
    const TEST: &str = "run::background_saves::ranks_go_on_while_one_writes_and_all_hear_of_its_failure";
    super::sharded_gradients::on_ranks(TEST, 2, |ranks, folder| {
        let (out, is_first) = (&folder.join("run"), ranks.index() == 0);
        let mut job = Job::start(out, ranks, &Device::flex());
        let create = |name| is_first.then(|| fs::write(out.join(name), "").unwrap());
        let remove = |name| is_first.then(|| fs::remove_file(out.join(name)).unwrap());
        create(HOLD);
        job.train_to(8).unwrap();
        assert!(!is_first || !checkpoint(out, 4).exists());
        remove(HOLD);
        job.run.wait_for_checkpoint().unwrap();
        assert!(checkpoint(out, 4).join("optimizer-1.safetensors").exists());

        create(FAIL);
        refused(job.train_to(13), &["step 8 was not saved", "can resume from step 4", FAIL]);
        assert_eq!(names(&out.join("checkpoints")), ["step-00000004"]);
        drop(job);

        // Neither rank asks about this one again.
        let out = &folder.join("dropped");
        let mut job = Job::start(out, ranks, &Device::flex());
        job.train_to(4).unwrap();
        job.run.next_step(&job.trainer).unwrap();
        let device = job.device.clone();
        drop(job);
        assert_eq!(Job::config(ranks).resume(out, &device).unwrap().0.steps_taken(), 4);
    });
}

/// Only the second rank's files are limited in size, as if its disk were full.
#[cfg(feature = "mpi")]
#[test]
fn a_shard_that_cannot_be_written_leaves_no_checkpoint() {
    const TEST: &str = "run::background_saves::a_shard_that_cannot_be_written_leaves_no_checkpoint";
    super::sharded_gradients::on_ranks(TEST, 2, |ranks, out| {
        let mut job = Job::start(out, ranks, &Device::flex());
        job.train_to(8).unwrap();
        job.run.wait_for_checkpoint().unwrap();
        if ranks.index() == 1 {
            // SAFETY: ignoring a signal runs no code, and the limit is a valid struct.
            unsafe {
                libc::signal(libc::SIGXFSZ, libc::SIG_IGN);
                libc::setrlimit(libc::RLIMIT_FSIZE, &libc::rlimit { rlim_cur: 16, rlim_max: 16 });
            }
        }
        refused(job.train_to(13), &["step 8 was not saved", "optimizer-1.safetensors", "File too large"]);
        assert_eq!(names(&out.join("checkpoints")), ["step-00000004"]);
    });
}
