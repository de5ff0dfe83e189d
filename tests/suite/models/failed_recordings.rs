//! A recording fails if it needs more memory than its warm-up did, and on wgpu if it uploads a tensor.

use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use burn::{
    module::Module,
    tensor::{DType, Tensor},
};
use burn_recurrent::{
    Error,
    blocks::{GatedDeltaNetConfig, GatedMlpConfig, Precision, State},
    models::{Architecture, LanguageModel, LanguageModelConfig},
    train::{Activations, Batch, ClippedAdamWConfig, CrossEntropy, Inputs, Task, TrainerConfig, Tuning},
};

use super::{
    adapted_products::{Stored, WIDTH},
    tokens,
    training::window,
    with_random_weights,
};
use crate::{
    blocks::harness::weights,
    support::{Logs, devices, in_fresh_process},
};

static LOSSES: AtomicUsize = AtomicUsize::new(0);
/// Two steps run before the first attempt, and each attempt has a warm-up.
const FIRST_RECORDED_LOSS: usize = 3;

/// Needs more memory in some recordings than in any pass before.
#[derive(Module, Debug)]
struct Greedy {
    model: LanguageModel,
    failures: usize,
}

impl Task for Greedy {
    type Batch = Batch;

    fn inputs(&self, batch: Batch) -> Result<Inputs, Error> {
        self.model.inputs(batch)
    }

    fn count(&self, inputs: &Inputs) -> Result<Tensor<1>, Error> {
        self.model.count(inputs)
    }

    fn embed(&self, inputs: &Inputs) -> Result<Activations, Error> {
        Task::embed(&self.model, inputs)
    }

    fn layers(&self) -> usize {
        self.model.layers()
    }

    fn layer(
        &self,
        index: usize,
        inputs: &Inputs,
        activations: &mut Activations,
        state: State,
    ) -> Result<State, Error> {
        self.model.layer(index, inputs, activations, state)
    }

    fn loss(
        &self,
        inputs: &Inputs,
        activations: Activations,
        loss: CrossEntropy,
    ) -> Result<Tensor<1>, Error> {
        let call = LOSSES.fetch_add(1, SeqCst);
        let fails = (0..self.failures).any(|attempt| call == FIRST_RECORDED_LOSS + 2 * attempt);
        let device = inputs.float::<2>("tokens")?.device();
        let zeros = Tensor::<2>::zeros([2, if fails { 1 << 23 } else { 1 }], &device).cumsum(0);
        Ok(Task::loss(&self.model, inputs, activations, loss)? + zeros.slice([0..1, 0..1]).reshape([1]))
    }

    fn check_replayable(&self) -> Result<(), String> {
        Ok(())
    }
}

/// A row this long is split into segments, whose table is made anew in each pass.
#[test]
fn wgpu_tries_only_once_to_record_an_upload() {
    in_fresh_process(concat!(module_path!(), "::wgpu_tries_only_once_to_record_an_upload"), || {
        let logs = Logs::capture();
        for (_, device) in devices().into_iter().filter(|(name, _)| *name == "wgpu") {
            let block = GatedDeltaNetConfig::new(8).with_key_size(8).with_value_size(8);
            let config = LanguageModelConfig::new(Architecture::GatedDelta, 32, 8, vec![block.into()]);
            let model = config.init_with_seed(0, &device.clone().autodiff());
            let mut trainer =
                TrainerConfig::new(ClippedAdamWConfig::new()).init(Greedy { model, failures: 0 }).unwrap();
            for _ in 0..5 {
                let row = tokens(1, (0..1024).map(|place| place % 32), &device);
                assert!(!trainer.step(1e-2, Batch::new(row.clone(), row).stateless()).unwrap().replayed);
            }
            assert_eq!(LOSSES.load(SeqCst), 5 + 2, "one attempt has two passes");
            assert_eq!(logs.take_containing("only CUDA can record an upload").len(), 1);
        }
        String::new()
    });
}

#[test]
fn training_goes_on_with_its_frozen_weights() {
    in_fresh_process(concat!(module_path!(), "::training_goes_on_with_its_frozen_weights"), || {
        for (name, device) in devices().into_iter().filter(|(name, _)| *name != "cpu") {
            let config = LanguageModelConfig::new(
                Architecture::GatedDelta,
                32,
                WIDTH,
                vec![GatedMlpConfig::new(WIDTH).into()],
            );
            let base = with_random_weights(&config, &device.clone().autodiff(), DType::F32);
            let base = match name {
                "cuda" => base.with_precision(Precision::Bf16).no_grad().map(&mut Stored(DType::BF16)),
                _ => base,
            };
            let train = |failures| {
                LOSSES.store(0, SeqCst);
                let model = Tuning::lora(2, 4.0).apply(base.clone(), 0).unwrap();
                let mut trainer =
                    TrainerConfig::new(ClippedAdamWConfig::new()).init(Greedy { model, failures }).unwrap();
                let mut step =
                    |index| trainer.step(1e-2, window(index, &device).stateless()).unwrap().replayed;
                let replayed = [0, 1, 2, 3, 4].map(&mut step);
                (replayed, weights(&trainer.into_model()))
            };
            let (_, want) = train(0);
            // One failure is made up for at once. After three, the next recording waits twice as long.
            for (failures, first_replayed) in [(1, 2), (3, 4)] {
                let (replayed, got) = train(failures);
                assert_eq!(replayed, [0, 1, 2, 3, 4].map(|index| index >= first_replayed), "on {name}");
                assert!(got == want, "after {failures} failures on {name}");
            }
        }
        String::new()
    });
}
