//! A user's module in a run.

use std::path::Path;

use burn::{
    module::Module,
    nn::{Linear, LinearConfig},
    tensor::{Device, Distribution, Tensor},
};
use burn_recurrent::{
    Error, checkpoints,
    run::{RunConfig, TaskConfig},
    train::{Activations, CrossEntropy, Inputs, MuonConfig, Ranks, Schedule, Task, Tuning},
};
use serde_json::json;

use crate::{
    blocks::harness::{refused, weights},
    models::task::{ForecasterConfig, TIME, config, rows},
    support::{Array, Arrays, Report, Tolerance, in_fresh_process},
};

fn job(model: ForecasterConfig) -> RunConfig<ForecasterConfig> {
    let trainer = config().with_muon(Some(MuonConfig::new()));
    RunConfig::new(model, trainer, Schedule::new(0.05, 5), [4, TIME]).with_quiet(true)
}

fn train(job: RunConfig<ForecasterConfig>, folder: &Path, ranks: Ranks) -> Arrays {
    let (job, device) = (job.with_ranks(ranks), Device::flex().autodiff());
    let resumes = folder.join("checkpoints").exists();
    let opened = if resumes { job.resume(folder, &device) } else { job.start(folder, &device) };
    let (mut run, mut trainer) = opened.unwrap();
    while let Some(step) = run.next_step(&trainer).unwrap() {
        run.record(trainer.step(run.learning_rate(), rows(step, ranks.share(4), &device)).unwrap()).unwrap();
    }
    weights(&trainer.into_model().valid())
}

fn saved(model: &ForecasterConfig, folder: &Path) -> Arrays {
    weights(&checkpoints::load_module(model.init(&Device::flex()), folder).unwrap())
}

/// In its own process, since other tests draw from the device's generator.
#[test]
fn resumes_exactly_with_its_state_dropout_and_batch_norm() {
    in_fresh_process(
        concat!(module_path!(), "::resumes_exactly_with_its_state_dropout_and_batch_norm"),
        || {
            let [plain, dropped] = [0.0, 0.3].map(|dropout| {
                let model = ForecasterConfig::new().with_dropout(dropout);
                let (job, alone) = (job(model.clone()), Ranks::default());
                let [whole, broken] = [(); 2].map(|()| tempfile::tempdir().unwrap());
                let early = train(job.clone().with_stop_after(2), broken.path(), alone);
                let want = train(job.clone(), whole.path(), alone);
                assert_ne!(early, want);
                assert_eq!(train(job, broken.path(), alone), want);
                assert_eq!(saved(&model, broken.path()), want);
                want
            });
            assert_ne!(plain, dropped);
            String::new()
        },
    );
}

#[test]
fn another_configuration_a_tuning_and_another_module_are_refused() {
    let (folder, device) = (tempfile::tempdir().unwrap(), Device::flex().autodiff());
    let tuned = job(ForecasterConfig::new()).with_tuning(Tuning::lora(2, 2.0));
    let error = tuned.start(&folder, &device).unwrap_err().to_string();
    assert!(error.contains("takes no tuning"), "{error}");

    train(job(ForecasterConfig::new()).with_stop_after(1), folder.path(), Ranks::default());
    let error =
        job(ForecasterConfig::new().with_dropout(0.5)).resume(&folder, &device).unwrap_err().to_string();
    assert!(error.contains("differs from this one") && error.contains("dropout"), "{error}");
    let other = LinearConfig::new(2, 2).init(&device);
    let error = checkpoints::load_module(other, &folder).unwrap_err().to_string();
    assert!(error.contains("lacks the tensor `weight`"), "{error}");
}

#[test]
fn a_stored_run_resumes() {
    let (stored, fresh) =
        (super::copy(Path::new("tests/suite/run/format_2_task")), tempfile::tempdir().unwrap());
    let [got, want] =
        [&stored, &fresh].map(|folder| train(job(ForecasterConfig::new()), folder.path(), Ranks::default()));
    Report::default().compare("stored", "cpu", &got, &want, |_| Tolerance::F32);
}

/// Each rank is this test again.
#[cfg(feature = "mpi")]
#[test]
fn two_ranks_match_one_and_resume_exactly() {
    use std::{env, process::Command};

    const FOLDER: &str = "TEST_TASK_FOLDER";
    let job = || job(ForecasterConfig::new());
    if let Some(folder) = env::var_os(FOLDER) {
        let (folder, ranks) = (Path::new(&folder), Ranks::join().unwrap());
        assert_eq!(ranks.count(), 2);
        train(job(), &folder.join("whole"), ranks);
        train(job().with_stop_after(2), &folder.join("broken"), ranks);
        train(job(), &folder.join("broken"), ranks);
        return ranks.leave();
    }
    let (folder, mut command) = (tempfile::tempdir().unwrap(), Command::new("mpirun"));
    command.args(super::ranks::MPIRUN.split_whitespace().skip(1)).arg("2").arg(env::current_exe().unwrap());
    command.args(["run::task::two_ranks_match_one_and_resume_exactly", "--exact"]).env(FOLDER, folder.path());
    super::process::succeeded(command.output().expect("mpirun is installed"));

    let [whole, broken] =
        ["whole", "broken"].map(|name| saved(&ForecasterConfig::new(), &folder.path().join(name)));
    assert_eq!(broken, whole);
    let one = train(job(), &folder.path().join("one"), Ranks::default());
    Report::default().compare("ranks", "cpu", &whole, &one, |_| Tolerance::F32);
}

#[test]
fn a_step_that_is_not_recorded_is_an_error() {
    let (folder, device) = (tempfile::tempdir().unwrap(), Device::flex().autodiff());
    let (mut run, mut trainer) = job(ForecasterConfig::new()).start(&folder, &device).unwrap();
    assert_eq!([(); 2].map(|()| run.next_step(&trainer).unwrap()), [Some(1); 2]);
    trainer.step(0.05, rows(1, 0..4, &device)).unwrap();
    refused(run.next_step(&trainer), &["a `record` of each step"]);
}

#[test]
fn an_evaluation_does_not_overwrite_the_training_loss() {
    let (folder, device) = (tempfile::tempdir().unwrap(), Device::flex().autodiff());
    let (mut run, mut trainer) = job(ForecasterConfig::new()).start(&folder, &device).unwrap();
    let step = trainer.step(0.05, rows(1, 0..4, &device)).unwrap();
    let loss = step.loss.clone().into_scalar::<f32>();
    run.record(step).unwrap();
    run.evaluate(|| Ok::<_, Error>(json!({"loss": 777, "eval_loss": 5}))).unwrap();
    let line = &super::metrics(folder.path())[0];
    assert_eq!(line["loss"].as_f64().unwrap() as f32, loss);
    assert_eq!([&line["eval_loss"], &line["eval_eval_loss"]], [5, 777]);
}

/// In its own process, since other tests draw from the device's generator.
#[test]
fn what_init_draws_and_no_checkpoint_holds_comes_back() {
    #[derive(Module, Debug)]
    struct Features {
        directions: Tensor<2>,
        head: Linear,
    }

    impl Task for Features {
        type Batch = Tensor<2>;

        fn inputs(&self, x: Tensor<2>) -> Result<Inputs, Error> {
            Ok(Inputs::new("x", x))
        }

        fn count(&self, inputs: &Inputs) -> Result<Tensor<1>, Error> {
            Ok(inputs.count_rows())
        }

        fn loss(&self, inputs: &Inputs, _: Activations, _: CrossEntropy) -> Result<Tensor<1>, Error> {
            Ok(self.head.forward(inputs.float::<2>("x")?.matmul(self.directions.clone())).square().mean())
        }
    }

    #[derive(Clone, serde::Serialize)]
    struct FeaturesConfig {}

    impl TaskConfig for FeaturesConfig {
        type Task = Features;

        fn init(&self, device: &Device) -> Features {
            let directions = Tensor::random([2, 3], Distribution::Default, device);
            Features { directions, head: LinearConfig::new(3, 1).init(device) }
        }
    }

    in_fresh_process(concat!(module_path!(), "::what_init_draws_and_no_checkpoint_holds_comes_back"), || {
        let (folder, device) = (tempfile::tempdir().unwrap(), Device::flex().autodiff());
        let job = RunConfig::new(FeaturesConfig {}, config(), Schedule::new(0.05, 2), [1, 1])
            .with_seed(7)
            .with_quiet(true);
        let (mut run, mut trainer) = job.start(&folder, &device).unwrap();
        while run.next_step(&trainer).unwrap().is_some() {
            run.record(trainer.step(0.05, Tensor::ones([1, 2], &device)).unwrap()).unwrap();
        }
        let all = |model: Features| (weights(&model), Array::from_tensor(model.directions));
        assert!(all(job.load(&folder, &device).unwrap()) == all(trainer.into_model()));
        String::new()
    });
}
