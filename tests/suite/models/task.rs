//! A user's module under the trainer.

use std::ops::Range;

use burn::{
    config::Config,
    module::{Module, Param, ParamGroup},
    nn::{BatchNorm, BatchNormConfig, Dropout, DropoutConfig, Linear},
    tensor::{Device, Int, Tensor, TensorData},
};
use burn_recurrent::{
    Error,
    blocks::{
        Block, GatedMlpConfig, Mamba2Config, State,
        parts::{Fill, Init},
    },
    models::{Stack, StackConfig},
    run::TaskConfig,
    train::{Activations, ClippedAdamWConfig, CrossEntropy, Inputs, Task, Trainer, TrainerConfig},
};

use crate::{
    blocks::harness::weights,
    support::{Arrays, Report, Tolerance, devices},
};

pub const TIME: usize = 5;
const WIDTH: usize = 8;

#[derive(Config, Debug)]
pub struct ForecasterConfig {
    #[config(default = 0.0)]
    pub dropout: f64,
    /// What it declares as the first stage of `input`, which is 0.
    #[config(default = 0)]
    pub input_stage: usize,
}

/// A regression with a skip connection past its layers, and a gain that is read first and last.
#[derive(Module, Debug)]
pub struct Forecaster {
    input: Linear,
    gain: Param<Tensor<1>>,
    layers: Vec<Stack>,
    dropout: Dropout,
    /// Only beside dropout, since it cannot be replayed either.
    norm: Option<BatchNorm>,
    head: Linear,
    input_stage: usize,
}

impl TaskConfig for ForecasterConfig {
    type Task = Forecaster;

    fn init(&self, device: &Device) -> Forecaster {
        let mut init = Init::seeded(1, device);
        let mamba = Mamba2Config::new(WIDTH).with_expand(1).with_head_size(WIDTH).with_state_size(WIDTH);
        let mlp = GatedMlpConfig::new(WIDTH).with_hidden_width(Some(WIDTH));
        let blocks = [mamba.into(), mlp.into()];
        let layer = |block| StackConfig::new(WIDTH, vec![block]).init_with_seed(2, device);
        Forecaster {
            input: init.linear(2, WIDTH, Fill::fan_in(2)),
            gain: init.vector(WIDTH, |_| 1.0),
            layers: blocks.map(layer).into(),
            dropout: DropoutConfig::new(self.dropout).init(),
            norm: (self.dropout > 0.0).then(|| BatchNormConfig::new(TIME).init(device)),
            head: init.linear(WIDTH, 1, Fill::fan_in(WIDTH)),
            input_stage: self.input_stage,
        }
    }
}

impl Task for Forecaster {
    type Batch = Inputs;

    fn inputs(&self, batch: Inputs) -> Result<Inputs, Error> {
        Ok(batch)
    }

    fn count(&self, inputs: &Inputs) -> Result<Tensor<1>, Error> {
        Ok(inputs.count_rows())
    }

    fn embed(&self, inputs: &Inputs) -> Result<Activations, Error> {
        let x = self.input.forward(inputs.float::<3>("x")?) * self.gain.val().unsqueeze();
        let x = self.norm.iter().fold(x, |x, norm| norm.forward(x));
        Ok(Activations::default().with("x", x).with("skip", self.input.weight.val().narrow(0, 0, 1)))
    }

    fn layers(&self) -> usize {
        self.layers.len()
    }

    fn layer(
        &self,
        index: usize,
        _: &Inputs,
        activations: &mut Activations,
        state: State,
    ) -> Result<State, Error> {
        let (y, state) = Block::try_forward(&self.layers[index], activations.take("x")?, None, Some(state))?;
        activations.set("x", self.dropout.forward(y));
        Ok(state)
    }

    fn loss(&self, inputs: &Inputs, activations: Activations, _: CrossEntropy) -> Result<Tensor<1>, Error> {
        let x = activations.get::<3>("x")? + activations.get::<2>("skip")?.unsqueeze();
        let y = self.head.forward(x * self.gain.val().unsqueeze()) * inputs.key()[0] as f32;
        let errors = y - inputs.int::<3>("y")?.remainder_scalar(3).float();
        Ok(errors.square().flatten::<1>(0, 2).mean_dim(0))
    }

    fn first_stage(&self, weight: &str) -> usize {
        match Vec::from_iter(weight.split('.'))[..] {
            ["input", ..] => self.input_stage,
            ["layers", index, ..] => index.parse::<usize>().unwrap() + 1,
            ["head", ..] => 3,
            _ => 0,
        }
    }

    fn check_replayable(&self) -> Result<(), String> {
        if self.dropout.prob == 0.0 { Ok(()) } else { Err("it has dropout".into()) }
    }
}

/// These rows of a step. The integers are of both signs, and too large for f32.
pub fn rows(step: usize, rows: Range<usize>, device: &Device) -> Inputs {
    let places = || (rows.start * TIME..rows.end * TIME).map(|place| 31 * step + place);
    let x = places().flat_map(|place| [(place as f32).sin(), (place as f32 * 0.3).cos()]);
    let y = places().map(|place| ((1 << 30) + (place * place / 3) as i32) * [1, -1][place % 2]);
    let x = Tensor::<3>::from_data(TensorData::new(x.collect(), [rows.len(), TIME, 2]), device);
    let y = Tensor::<3, Int>::from_data(TensorData::new(y.collect(), [rows.len(), TIME, 1]), device);
    Inputs::new("x", x).with("y", y).with_key([1]).continuing(true)
}

/// A large epsilon keeps each update in proportion to its gradient.
pub fn config() -> TrainerConfig {
    TrainerConfig::new(ClippedAdamWConfig::new().with_epsilon(1e-2))
}

fn trained(model: Forecaster, config: TrainerConfig, cuts: &[usize]) -> Arrays {
    let (device, mut trainer) = (model.devices().remove(0), config.init(model).unwrap());
    for step in 0..3 {
        trainer.step_over(0.05, cuts.windows(2).map(|cut| rows(step, cut[0]..cut[1], &device))).unwrap();
    }
    weights(&trainer.into_model())
}

#[test]
fn a_step_is_the_modules_loss_and_the_update() {
    let (device, mut report) = (Device::flex().autodiff(), Report::default());
    let start = ForecasterConfig::new().init(&device);
    let (mut model, mut optimizer) = (start.clone(), config().optimizer.init().unwrap());
    let mut states = vec![State::default(); 2];
    for step in 0..3 {
        let inputs = rows(step, 0..4, &device);
        let mut activations = model.embed(&inputs).unwrap();
        for (index, state) in states.iter_mut().enumerate() {
            *state = model.layer(index, &inputs, &mut activations, state.clone()).unwrap().detach();
        }
        let loss = model.loss(&inputs, activations, CrossEntropy::new()).unwrap();
        optimizer.step(0.05, &mut model, loss.backward()).unwrap();
    }
    assert_ne!(weights(&model), weights(&start));
    report.compare("task", "cpu", &trained(start, config(), &[0, 4]), &weights(&model), |_| Tolerance::F32);
}

#[test]
fn uneven_batches_accumulate_to_one_large_one() {
    let (model, mut report) = (ForecasterConfig::new().init(&Device::flex().autodiff()), Report::default());
    let [whole, parts] = [&[0, 4][..], &[0, 1, 4]].map(|cuts| trained(model.clone(), config(), cuts));
    report.compare("accumulation", "cpu", &parts, &whole, |_| Tolerance::F32);
}

#[test]
fn recomputation_changes_no_bit() {
    for (name, device) in devices() {
        let model = ForecasterConfig::new().init(&device.autodiff());
        let frozen = ["input", "gain"].map(ParamGroup::from_predicate).into_iter();
        for model in [model.clone(), frozen.fold(model, Module::freeze_group)] {
            let config = |recompute| config().with_replay(false).with_recompute(recompute);
            let [kept, recomputed] =
                [false, true].map(|again| trained(model.clone(), config(again), &[0, 4]));
            assert_eq!(recomputed, kept, "{name}");
        }
    }
}

#[test]
fn replay_changes_no_bit_and_ends_with_the_key() {
    for (name, device) in devices() {
        let device = device.autodiff();
        let run = |replay| {
            let mut trainer =
                config().with_replay(replay).init(ForecasterConfig::new().init(&device)).unwrap();
            let steps = (0..).zip([1, 1, 1, 1, 1, 2]).map(|(step, key)| {
                let step = trainer.step(0.05, rows(step, 0..4, &device).with_key([key])).unwrap();
                (step.loss.into_scalar::<f32>(), step.replayed)
            });
            let (losses, replayed): (Vec<_>, Vec<_>) = steps.unzip();
            ((losses, weights(&trainer.into_model())), replayed)
        };
        let ((eager, _), (results, replayed)) = (run(false), run(true));
        assert_eq!(results, eager, "{name}");
        assert_eq!(replayed, [false, false, true, true, true, false].map(|is| is && name != "cpu"), "{name}");
    }
}

#[test]
fn a_task_that_does_not_allow_it_is_neither_replayed_nor_recomputed() {
    for (_, device) in devices() {
        let device = device.autodiff();
        let model = ForecasterConfig::new().with_dropout(0.5).init(&device);
        let error = config().with_recompute(true).init(model.clone()).unwrap_err().to_string();
        assert!(
            error.contains("`recompute` is set for a task that is not replayable (it has dropout)"),
            "{error}"
        );
        let mut trainer = config().init(model).unwrap();
        assert!((0..4).all(|step| !trainer.step(0.05, rows(step, 0..4, &device)).unwrap().replayed));
    }
}

#[test]
fn mistakes_are_named_and_change_no_weight() {
    let device = Device::flex().autodiff();
    let refused = |mut trainer: Trainer<Forecaster>, inputs, phrase: &str| {
        let before = weights(&trainer.model());
        let error = trainer.step(0.05, inputs).unwrap_err().to_string();
        assert!(error.contains(phrase), "{error}");
        assert_eq!(weights(&trainer.model()), before);
    };
    let (model, inputs) = (ForecasterConfig::new().init(&device), rows(0, 0..2, &device));
    let flat = inputs.clone().with("x", Tensor::<1>::ones([2], &device));
    refused(config().init(model.clone()).unwrap(), flat, "the float tensor `x` with 3 axes");
    refused(config().init(model).unwrap(), inputs.clone().continuing_rows(&[true]), "has 1 flags");

    let (late, config) =
        (ForecasterConfig::new().with_input_stage(2).init(&device), config().with_recompute(true));
    refused(config.init(late.clone()).unwrap(), inputs.clone(), "too late for `input.weight`, which stage 0");
    let late = late.freeze_group(ParamGroup::from_predicate("gain"));
    refused(config.init(late).unwrap(), inputs, "too late for a weight that learns, which stage 0");
}

#[test]
fn any_number_of_activations_is_recomputed() {
    const NAMES: [&str; 7] = ["a", "b", "c", "d", "e", "f", "g"];

    #[derive(Module, Debug)]
    struct Branches {
        inputs: Vec<Linear>,
        layer: Linear,
    }

    impl Task for Branches {
        type Batch = Tensor<2>;

        fn inputs(&self, x: Tensor<2>) -> Result<Inputs, Error> {
            Ok(Inputs::new("x", x))
        }

        fn count(&self, inputs: &Inputs) -> Result<Tensor<1>, Error> {
            Ok(inputs.count_rows())
        }

        fn embed(&self, inputs: &Inputs) -> Result<Activations, Error> {
            let (x, branches) = (inputs.float::<2>("x")?, NAMES.into_iter().zip(&self.inputs));
            Ok(branches
                .fold(Activations::default(), |all, (name, input)| all.with(name, input.forward(x.clone()))))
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
            for name in NAMES {
                let y = self.layer.forward(activations.take::<2>(name)?);
                activations.set(name, y);
            }
            Ok(state)
        }

        fn loss(&self, _: &Inputs, activations: Activations, _: CrossEntropy) -> Result<Tensor<1>, Error> {
            let terms = NAMES.map(|name| activations.get::<2>(name).unwrap().square().mean());
            Ok(terms.into_iter().reduce(Tensor::add).unwrap())
        }

        fn check_replayable(&self) -> Result<(), String> {
            Ok(())
        }
    }

    let mut report = Report::default();
    for (name, device) in devices() {
        let [kept, recomputed] = [false, true].map(|recompute| {
            let mut init = Init::seeded(0, &device.clone().autodiff());
            let mut linear = || init.linear(3, 3, Fill::Normal(0.5));
            let model = Branches { inputs: NAMES.map(|_| linear()).into(), layer: linear() };
            let mut trainer = config().with_recompute(recompute).init(model).unwrap();
            trainer.step(0.05, Tensor::ones([2, 3], init.device())).unwrap();
            weights(&trainer.into_model())
        });
        report.compare("branches", name, &recomputed, &kept, |_| Tolerance::F32);
    }
}
