use burn::{config::Config, module::Module, nn::Linear, tensor::Tensor};

use super::{Design, cell_methods};
use crate::{
    blocks::{Precision, Stackable},
    ops::{Cell, Path},
};

/// The function that gives an [`Rnn`] its new state.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Nonlinearity {
    /// `tanh(x)`
    #[default]
    Tanh,
    /// `max(x, 0)`
    Relu,
}

/// Configures an [`Rnn`].
#[derive(Config, Debug, PartialEq)]
#[non_exhaustive]
pub struct RnnConfig {
    /// The width of the input.
    pub input_size: usize,
    /// The size of each direction's state and output.
    pub hidden_size: usize,
    /// Whether a second direction runs from each sequence's last token to its first.
    #[config(default = false)]
    pub bidirectional: bool,
    /// Whether both layers have biases.
    #[config(default = true)]
    pub bias: bool,
    /// What is applied to the sum of both layers.
    #[config(default = "Nonlinearity::Tanh")]
    pub nonlinearity: Nonlinearity,
    /// The dtype of the products.
    #[config(default = "Precision::Input")]
    pub precision: Precision,
}

impl RnnConfig {
    fn design(&self) -> Design {
        let &Self { input_size, hidden_size, bidirectional, bias, nonlinearity, .. } = self;
        let cell = match nonlinearity {
            Nonlinearity::Tanh => Cell::Tanh,
            Nonlinearity::Relu => Cell::Relu,
        };
        Design { cell, input_size, hidden_size, directions: 1 + usize::from(bidirectional), bias }
    }
}

/// The simple recurrent network of Elman's "Finding Structure in Time" (1990). Each token's output is
/// the new `h`:
///
/// ```text
/// h = nonlinearity(input(x) + hidden(h))
/// ```
///
/// `TryFrom` converts to and from Burn's [`Rnn`](burn::nn::Rnn) and [`BiRnn`](burn::nn::BiRnn).
///
/// # Shapes
///
/// - `x`: `[batch, time, input_size]`
/// - `y`: `[batch, time, directions × hidden_size]`
/// - [`State::hidden`](crate::blocks::State::hidden): `[sequences, directions, hidden_size]`
///
/// ```
/// use burn::{nn, tensor::{Device, Distribution, Tensor}};
/// use burn_recurrent::blocks::Rnn;
///
/// let device = Device::flex();
/// let theirs = nn::RnnConfig::new(6, 8, true).init(&device);
/// let ours = Rnn::try_from(&theirs)?;
///
/// let x = Tensor::random([2, 5, 6], Distribution::Default, &device);
/// let difference = ours.forward(x.clone(), None).0 - theirs.forward(x, None).0;
/// assert!(difference.into_data().iter::<f32>().all(|value| value.abs() < 1e-4));
/// # Ok::<(), burn_recurrent::Error>(())
/// ```
#[derive(Module, Debug)]
pub struct Rnn {
    input: Linear,
    hidden: Linear,
    #[module(skip)]
    config: RnnConfig,
    #[module(skip)]
    path: Option<Path>,
}

cell_methods!(Rnn, RnnConfig);
