use burn::{config::Config, module::Module, nn::Linear, tensor::Tensor};

use super::{Design, cell_methods};
use crate::{
    blocks::{Precision, Stackable},
    ops::{Cell, Path},
};

/// Configures a [`Gru`].
#[derive(Config, Debug, PartialEq)]
#[non_exhaustive]
pub struct GruConfig {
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
    /// Whether the reset gate scales the state's product, as in PyTorch, or else the state before it.
    #[config(default = true)]
    pub reset_after: bool,
    /// The dtype of the products.
    #[config(default = "Precision::Input")]
    pub precision: Precision,
}

impl GruConfig {
    fn design(&self) -> Design {
        let &Self { input_size, hidden_size, bidirectional, bias, reset_after, .. } = self;
        let cell = if reset_after { Cell::Gru } else { Cell::GruResetBefore };
        Design { cell, input_size, hidden_size, directions: 1 + usize::from(bidirectional), bias }
    }
}

/// The [gated recurrent unit](https://arxiv.org/abs/1406.1078). Each token's output is the new `h`:
///
/// ```text
/// r = σ(input_r(x) + hidden_r(h))
/// z = σ(input_z(x) + hidden_z(h))
/// n = tanh(input_n(x) + r hidden_n(h))      or hidden_n(r h), without `reset_after`
/// h = (1 − z) n + z h
/// ```
///
/// `TryFrom` converts to and from Burn's [`Gru`](burn::nn::Gru) and [`BiGru`](burn::nn::BiGru).
///
/// # Shapes
///
/// - `x`: `[batch, time, input_size]`
/// - `y`: `[batch, time, directions × hidden_size]`
/// - [`State::hidden`](crate::blocks::State::hidden): `[sequences, directions, hidden_size]`
///
/// ```
/// use burn::tensor::{Device, Distribution, Tensor};
/// use burn_recurrent::{Documents, blocks::GruConfig};
///
/// let device = Device::flex();
/// let gru = GruConfig::new(6, 8).with_bidirectional(true).init(&device);
/// let x = Tensor::random([2, 5, 6], Distribution::Default, &device);
///
/// // The second row has three tokens, and its second direction starts at the third.
/// let (y, state) = gru.forward_packed(x, &Documents::from_padded_lengths(&[5, 3], 5)?, None);
/// assert_eq!(y.dims(), [2, 5, 16]);
/// assert_eq!(state.hidden().unwrap().dims(), [2, 2, 8]);
/// # Ok::<(), burn_recurrent::Error>(())
/// ```
#[derive(Module, Debug)]
pub struct Gru {
    input: Linear,
    hidden: Linear,
    #[module(skip)]
    config: GruConfig,
    #[module(skip)]
    path: Option<Path>,
}

cell_methods!(Gru, GruConfig);
