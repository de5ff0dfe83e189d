//! What a run needs to know of the module that it trains.

use std::path::Path;

use burn::{
    module::{Module, ModuleVisitor, Param},
    tensor::{Device, Tensor},
};
use serde::Serialize;

use crate::{
    Error,
    checkpoints::{self, CheckpointError},
    models::{BlockConfig, LanguageModel, LanguageModelConfig},
    train::{Task, Tuning, share_of_products},
};

/// The configuration of a [`Task`], from which a [run](super::RunConfig) builds it. The run stores it as JSON, and
/// refuses to resume with another.
pub trait TaskConfig: Serialize + Clone {
    /// The module that it builds.
    type Task: Task;

    /// Builds the module from a configuration that has been validated.
    fn init(&self, device: &Device) -> Self::Task;

    /// The same start weights for the same seed, on every rank. The default seeds the device's generator.
    fn init_with_seed(&self, seed: u64, device: &Device) -> Self::Task {
        device.seed(seed);
        with_values_drawn(self.init(device))
    }

    /// Checks every setting.
    fn validate(&self) -> Result<(), Error> {
        Ok(())
    }

    /// The configuration to store, with any size that was unset written out.
    fn resolved(&self) -> Self {
        self.clone()
    }

    /// Reads what [`Task::save`] wrote in `folder`, in a run with this seed.
    fn load(&self, folder: &Path, seed: u64, device: &Device) -> Result<Self::Task, CheckpointError> {
        checkpoints::load_module(self.init_with_seed(seed, device), folder)
    }

    /// Applies [`RunConfig::with_tuning`](super::RunConfig::with_tuning). The default refuses any tuning, and
    /// keeps frozen what `init` froze.
    fn tune(module: Self::Task, tuning: &Tuning, _seed: u64) -> Result<Self::Task, Error> {
        if *tuning != Tuning::default() {
            return Err(Error::unsupported(
                "RunConfig",
                "the module takes no tuning: freeze weights in its `init`",
            ));
        }
        Ok(module)
    }

    /// The floating-point operations of a step for each token, if known, for the utilisation that a run shows.
    fn flop_per_token(&self, _module: &Self::Task, _context: usize) -> Option<f64> {
        None
    }
}

impl TaskConfig for LanguageModelConfig {
    type Task = LanguageModel;

    fn init(&self, device: &Device) -> LanguageModel {
        self.init(device)
    }

    fn init_with_seed(&self, seed: u64, device: &Device) -> LanguageModel {
        // A user's block may draw from the device's generator, as Burn's own layers do.
        if self.blocks.iter().any(|block| matches!(block, BlockConfig::Custom(_))) {
            device.seed(seed);
        }
        with_values_drawn(self.init_with_seed(seed, device))
    }

    fn validate(&self) -> Result<(), Error> {
        self.validate()
    }

    fn resolved(&self) -> Self {
        self.resolved()
    }

    fn load(&self, folder: &Path, _: u64, device: &Device) -> Result<LanguageModel, CheckpointError> {
        checkpoints::load_weights(folder, self, device)
    }

    fn tune(model: LanguageModel, tuning: &Tuning, seed: u64) -> Result<LanguageModel, Error> {
        tuning.apply(model, seed)
    }

    /// Of the products: up to six for each weight that a token is multiplied by, and attention's.
    fn flop_per_token(&self, model: &LanguageModel, context: usize) -> Option<f64> {
        let looked_up = if self.tied_head { 0 } else { self.vocabulary * self.width };
        let multiplied = (self.parameters().ok()? - looked_up) as f64;
        Some(6.0 * share_of_products(model) * multiplied + self.attention_flops(context))
    }
}

/// Burn's layers draw their weights when those are first read, by when the generator may have been seeded again.
fn with_values_drawn<M: Module>(module: M) -> M {
    struct Reader;

    impl ModuleVisitor for Reader {
        fn visit_float<const D: usize>(&mut self, param: &Param<Tensor<D>>) {
            param.base();
        }
    }

    module.visit(&mut Reader);
    module
}
