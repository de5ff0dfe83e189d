//! What a module tells the trainer.

use std::path::Path;

use burn::{module::Module, tensor::Tensor};

use super::{Activations, CrossEntropy, Inputs};
use crate::{
    Error,
    blocks::{Precision, State},
    checkpoints::{self, CheckpointError},
};

/// A module with a loss, which a [`Trainer`](super::Trainer) can train. The language model is one.
///
/// Three methods are required, and the whole forward may be in [`loss`](Self::loss). To recompute layers or to
/// carry their state from step to step, split it into stages: [`embed`](Self::embed), each
/// [`layer`](Self::layer), and `loss`.
///
/// ```
/// use burn::{module::Module, nn::{Linear, LinearConfig}, tensor::{Device, Tensor}};
/// use burn_recurrent::{Error, train::*};
///
/// #[derive(Module, Debug)]
/// struct Regression {
///     line: Linear,
/// }
///
/// impl Task for Regression {
///     type Batch = [Tensor<2>; 2];
///
///     fn inputs(&self, [x, y]: Self::Batch) -> Result<Inputs, Error> {
///         Ok(Inputs::new("x", x).with("y", y))
///     }
///
///     fn count(&self, inputs: &Inputs) -> Result<Tensor<1>, Error> {
///         Ok(inputs.count_rows())
///     }
///
///     fn loss(&self, inputs: &Inputs, _: Activations, _: CrossEntropy) -> Result<Tensor<1>, Error> {
///         Ok((self.line.forward(inputs.float::<2>("x")?) - inputs.float("y")?).square().mean())
///     }
/// }
///
/// let device = Device::flex().autodiff();
/// let model = Regression { line: LinearConfig::new(4, 1).init(&device) };
/// let mut trainer = TrainerConfig::new(ClippedAdamWConfig::new()).init(model)?;
/// trainer.step(1e-2, [Tensor::ones([8, 4], &device), Tensor::ones([8, 1], &device)])?;
/// # Ok::<(), Error>(())
/// ```
pub trait Task: Module + Send + Sync + 'static {
    /// What [`Trainer::step`](super::Trainer::step) takes.
    type Batch;

    /// Checks a batch, and gives all of it that the other methods may read.
    fn inputs(&self, batch: Self::Batch) -> Result<Inputs, Error>;

    /// How many terms the loss is the mean of, as `[1]`: often [`Inputs::count_rows`]. Each batch of a step, on each
    /// rank, is weighted by it.
    fn count(&self, inputs: &Inputs) -> Result<Tensor<1>, Error>;

    /// The last stage: the mean loss, as `[1]`. It must be finite even if the count is 0. `cross_entropy` has the trainer's logit penalty, for a loss
    /// that needs it.
    fn loss(
        &self,
        inputs: &Inputs,
        activations: Activations,
        cross_entropy: CrossEntropy,
    ) -> Result<Tensor<1>, Error>;

    /// Stage 0, which makes what enters the first layer.
    fn embed(&self, _inputs: &Inputs) -> Result<Activations, Error> {
        Ok(Activations::default())
    }

    /// How many layers lie between `embed` and `loss`. The default is none.
    fn layers(&self) -> usize {
        0
    }

    /// Stage `index + 1`. It goes on from `state`, which is empty unless the inputs are
    /// [continuing](Inputs::continuing), and returns its final state.
    fn layer(
        &self,
        _index: usize,
        _inputs: &Inputs,
        _activations: &mut Activations,
        _state: State,
    ) -> Result<State, Error> {
        Err(Error::unsupported("Task", "`layers` is above 0, but `layer` is not implemented"))
    }

    /// No stage before this one reads the weight, whose name is its path of fields. A number past the last layer's
    /// means `loss`.
    ///
    /// The default, 0, is always right. A later stage lets ranks all-reduce the gradient during the backward,
    /// and lets the backward skip frozen layers.
    fn first_stage(&self, _weight: &str) -> usize {
        0
    }

    /// Returns `Ok` to allow graph replay and recomputation, or else the reason against them. The default is against.
    ///
    /// `Ok` promises that the stages depend on nothing but the weights, the [`Inputs`] and the state. They draw no
    /// random numbers, so there is no dropout. They read nothing back from the device, run no backward, update no
    /// running statistics, compute the same after [`valid`](Module::valid), and take an empty state as zeros.
    fn check_replayable(&self) -> Result<(), String> {
        Err("the module does not implement `Task::check_replayable`".into())
    }

    /// Whether empty documents behind a batch's own leave the loss as it is. One graph then replays batches with
    /// any documents, unless a stage reads their spans on the host. The default is `false`.
    fn allows_empty_documents(&self) -> bool {
        false
    }

    /// The precision of the module's products, which Muon's follow.
    fn precision(&self) -> Precision {
        Precision::Input
    }

    /// Writes the weights of a run's checkpoint, as [`WEIGHTS_FILE`](checkpoints::WEIGHTS_FILE) in `folder`.
    ///
    /// A run calls it on another thread while training goes on, and on a copy of the module on the CPU.
    fn save(&self, folder: &Path) -> Result<(), CheckpointError> {
        checkpoints::save_module(self, folder)
    }
}
