//! Ranks that keep only their own gradients, and sum them during the backward.

use std::{
    env, fs,
    path::{Path, PathBuf},
    process::Command,
    sync::atomic::{AtomicUsize, Ordering::SeqCst},
};

use burn::{
    module::Module,
    nn::Linear,
    tensor::{DType, Device, Tensor},
};
use burn_recurrent::{
    Error,
    blocks::{
        GatedMlpConfig, State,
        parts::{Fill, Init},
    },
    models::{Architecture, LanguageModelConfig},
    train::{Activations, Batch, CrossEntropy, Inputs, Ranks, Task},
};

use super::{
    assert_close, assert_same,
    background_saves::wait_until,
    process::{Desk, succeeded},
    ranks::MPIRUN,
};
use crate::{
    blocks::harness::weights,
    models::{task::config, tokens, with_random_weights},
    support::{Logs, Report, Tolerance, devices},
};

const FOLDER: &str = "TEST_RANKS_FOLDER";

/// Runs this `test` again as each of the ranks, which do the `work` in a folder that they share.
pub fn on_ranks(test: &str, count: usize, work: impl FnOnce(Ranks, &Path)) {
    if let Some(folder) = env::var_os(FOLDER) {
        let ranks = Ranks::join().unwrap();
        work(ranks, Path::new(&folder));
        return ranks.leave();
    }
    let (folder, mut job) = (tempfile::tempdir().unwrap(), Command::new("mpirun"));
    job.args(MPIRUN.split_whitespace().skip(1)).arg(count.to_string()).arg(env::current_exe().unwrap());
    job.args([test, "--exact", "--nocapture"]).env(FOLDER, folder.path());
    let text = succeeded(job.output().expect("mpirun is installed"));
    assert_eq!(text.matches("1 passed").count(), count, "{text}");
}

fn gpus() -> impl Iterator<Item = (&'static str, Device)> {
    devices().into_iter().filter(|(name, _)| *name != "cpu")
}

/// The ranks have different numbers of batches, and only one asks for the sharding.
#[test]
fn three_gpu_ranks_match_one_process_in_half_the_memory() {
    on_ranks(
        "run::sharded_gradients::three_gpu_ranks_match_one_process_in_half_the_memory",
        3,
        |ranks, _| {
            let logs = Logs::capture();
            for (name, device) in gpus() {
                let blocks = vec![GatedMlpConfig::new(12).with_hidden_width(Some(200)).into(); 12];
                let shape = LanguageModelConfig::new(Architecture::GatedDelta, 11, 12, blocks);
                let model = with_random_weights(&shape, &device.clone().autodiff(), DType::F32);
                let batch = |index: i32| {
                    let [inputs, targets] =
                        [index, index + 1].map(|first| tokens(1, first..first + 6, &device));
                    Batch::new(inputs, targets).stateless()
                };
                let mut alone = config().with_replay(false).init(model.clone()).unwrap();
                let sharded = config().with_shard_gradients(ranks.index() == 1);
                let mut sharded = sharded.init(model).unwrap().with_ranks(ranks);
                for _ in 0..3 {
                    alone.step_over(0.02, (0..4).map(batch)).unwrap();
                    let step = sharded.step_over(0.02, [0..1, 1..3, 3..4][ranks.index()].clone().map(batch));
                    assert!(!step.unwrap().replayed);
                }
                let report = logs.take_containing("values of gradients").pop().unwrap();
                let held: usize = report.split(' ').find_map(|word| word.parse().ok()).unwrap();
                assert!(held < alone.trainable_parameters() / 2, "{report}");
                let [want, got] = [alone, sharded].map(|trainer| weights(&trainer.into_model()));
                Report::default().compare("sharded gradients", name, &got, &want, |_| Tolerance::F32);
            }
        },
    );
}

#[test]
fn a_run_shards_when_memory_is_short_or_when_told_and_resumes_exactly() {
    let desk = Desk::new();
    let on_two = |flags: &str| {
        let launcher = Vec::from_iter(MPIRUN.split_whitespace().chain(["2"]));
        succeeded(desk.command(&launcher, flags).output().unwrap())
    };
    for (name, _) in gpus() {
        // Beside a smaller model's embedding, the ring would save nothing.
        let job = format!(
            "--config job.toml --steps 4 --warm-up 2 --batch-size 2 --sample-bytes 0 --device {name} --precision f32 \
             --width 32 --layers 6 --learning-rate 0.003 --recompute false"
        );
        let [one, short, told] = ["one", "short", "told"].map(|run| format!("{run}-{name}"));
        desk.run(&format!("{job} --accumulate 4 --out {one}"));
        let text = on_two(&format!("{job} --accumulate 2 --memory 0.00001 --out {short}"));
        assert!(text.contains("memory   sharded gradients, to fit"), "{text}");
        assert_close(&desk.path(&short), &desk.path(&one), 1e-4);

        on_two(&format!("{job} --accumulate 2 --shard-gradients --stop-after 2 --out {told}"));
        on_two(&format!("--resume --out {told}"));
        assert_same(&desk.path(&told), &desk.path(&short));
    }
}

/// The second rank's backward begins only once the first's is past its loss, whose sum needs both.
#[test]
fn a_cpu_s_backward_does_not_wait_for_a_sum() {
    static LAYER_RUNS: AtomicUsize = AtomicUsize::new(0);

    #[derive(Module, Debug)]
    struct Staggered {
        line: Linear,
        is_first: bool,
    }

    fn marker() -> PathBuf {
        Path::new(&env::var_os(FOLDER).unwrap()).join("recomputed")
    }

    impl Task for Staggered {
        type Batch = Tensor<2>;

        fn inputs(&self, x: Tensor<2>) -> Result<Inputs, Error> {
            Ok(Inputs::new("x", x))
        }

        fn count(&self, inputs: &Inputs) -> Result<Tensor<1>, Error> {
            Ok(inputs.count_rows())
        }

        fn embed(&self, inputs: &Inputs) -> Result<Activations, Error> {
            Ok(Activations::default().with("x", self.line.forward(inputs.float::<2>("x")?)))
        }

        fn layers(&self) -> usize {
            1
        }

        fn layer(
            &self,
            _: usize,
            _: &Inputs,
            activations: &mut Activations,
            state: State,
        ) -> Result<State, Error> {
            if self.is_first && LAYER_RUNS.fetch_add(1, SeqCst) == 1 {
                fs::write(marker(), "").unwrap();
            }
            let x = activations.take::<2>("x")?;
            activations.set("x", x.tanh());
            Ok(state)
        }

        fn loss(&self, _: &Inputs, activations: Activations, _: CrossEntropy) -> Result<Tensor<1>, Error> {
            wait_until(|| self.is_first || marker().exists());
            Ok(activations.get::<2>("x")?.square().mean())
        }

        fn check_replayable(&self) -> Result<(), String> {
            Ok(())
        }
    }

    on_ranks("run::sharded_gradients::a_cpu_s_backward_does_not_wait_for_a_sum", 2, |ranks, _| {
        let device = Device::flex().autodiff();
        let line = Init::seeded(1, &device).linear(2, 2, Fill::fan_in(2));
        let model = Staggered { line, is_first: ranks.index() == 0 };
        let mut trainer = config().with_recompute(true).init(model).unwrap().with_ranks(ranks);
        trainer.step(0.1, Tensor::ones([1, 2], &device)).unwrap();
        assert!(marker().exists());
    });
}
