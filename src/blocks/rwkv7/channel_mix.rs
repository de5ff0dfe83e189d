use burn::{
    config::Config,
    module::{Module, Param},
    nn::Linear,
    tensor::Tensor,
};

use super::shift::{shift_and_mix, start_mix};
use crate::{
    Documents, Error,
    blocks::{
        Precision, State,
        methods::{block_methods, init_methods},
        parts::{Fill, Init, Limits, Pass, Setup},
        stackable::{Stackable, stackable_items},
    },
    ops::{Path, Plan},
};

const NAME: &str = "Rwkv7ChannelMix";

/// Configures an [`Rwkv7ChannelMix`].
#[derive(Config, Debug, PartialEq)]
#[non_exhaustive]
pub struct Rwkv7ChannelMixConfig {
    /// The width of the input and the output.
    pub width: usize,
    /// The width between the products. If unset, 4 times `width`.
    pub hidden_width: Option<usize>,
    /// This block's index among the model's channel-mix blocks, which shapes its start values.
    #[config(default = 0)]
    pub layer: usize,
    /// How many channel-mix blocks the model has.
    #[config(default = 1)]
    pub layers: usize,
    /// The dtype of the products.
    #[config(default = "Precision::Input")]
    pub precision: Precision,
}

impl Rwkv7ChannelMixConfig {
    init_methods!(Rwkv7ChannelMix);

    /// Checks every setting.
    pub fn validate(&self) -> Result<(), Error> {
        let limits = Limits("Rwkv7ChannelMixConfig");
        limits.size("width", self.width)?;
        limits.size("hidden_width", self.hidden())?;
        limits.layer(self.layer, self.layers)
    }

    fn hidden(&self) -> usize {
        self.hidden_width.unwrap_or(4 * self.width)
    }
}

impl Stackable for Rwkv7ChannelMixConfig {
    stackable_items!(causal Rwkv7ChannelMix);

    fn build(&self, init: &mut Init) -> Rwkv7ChannelMix {
        let rest = 1.0 - self.layer as f64 / self.layers as f64;
        Rwkv7ChannelMix {
            key_mix: start_mix(init, self.width, rest.powi(4)),
            key: init.linear(self.width, self.hidden(), Fill::Orthogonal(1.0)),
            value: init.linear(self.hidden(), self.width, Fill::Constant(0.0)),
            config: self.clone(),
            path: None,
        }
    }

    fn resolved(&self) -> Self {
        Self { hidden_width: Some(self.hidden()), ..self.clone() }
    }

    fn configure(&self, block: Rwkv7ChannelMix, path: Option<Path>) -> Rwkv7ChannelMix {
        block.with_precision(self.precision).with_path(path)
    }

    fn plan(
        block: &Rwkv7ChannelMix,
        x: &Tensor<3>,
        documents: Option<&Documents>,
    ) -> Result<Option<Plan>, Error> {
        block.begin(x, documents).map(|_| None)
    }
}

/// The feed-forward block of [RWKV-7](https://arxiv.org/abs/2503.14456):
///
/// ```text
/// y = value(relu(key(x + (previous x − x) key_mix))²)
/// ```
///
/// ```
/// use burn::tensor::{Device, Tensor};
/// use burn_recurrent::blocks::Rwkv7ChannelMixConfig;
///
/// let device = Device::flex();
/// let block = Rwkv7ChannelMixConfig::new(128).init(&device);
/// let (y, state) = block.forward(Tensor::ones([2, 5, 128], &device), None);
/// assert_eq!(y.dims(), [2, 5, 128]);
/// assert_eq!(state.history().unwrap().dims(), [2, 1, 128]);
/// ```
///
/// # Shapes
///
/// - `x`, `y`: `[batch, time, width]`
/// - [`State::history`]: `[sequences, 1, width]`. There is no recurrent part.
#[derive(Module, Debug)]
pub struct Rwkv7ChannelMix {
    key_mix: Param<Tensor<1>>,
    key: Linear,
    value: Linear,
    #[module(skip)]
    config: Rwkv7ChannelMixConfig,
    #[module(skip)]
    path: Option<Path>,
}

impl Rwkv7ChannelMix {
    block_methods!();

    /// The forward pass, with or without documents. Returns an error for arguments that do not fit.
    pub fn try_forward(
        &self,
        x: Tensor<3>,
        documents: Option<&Documents>,
        state: Option<State>,
    ) -> Result<(Tensor<3>, State), Error> {
        let pass = self.begin(&x, documents)?;
        let mut state = pass.state(state, None, Some([1, self.config.width]))?;

        let ([x], history) = shift_and_mix(&pass, x, state.take_part("history"), [&self.key_mix])?;
        let y = pass.feed_forward(x, [&self.key], |[key]| key.squared_relu(), &self.value)?;
        Ok((pass.output(y), State::default().with_history(history).with_kind(NAME)))
    }

    /// Checks the input, and that the device and the path can run all of the pass.
    pub(crate) fn begin<'a>(
        &self,
        x: &Tensor<3>,
        documents: Option<&'a Documents>,
    ) -> Result<Pass<'a>, Error> {
        let Rwkv7ChannelMixConfig { width, precision, .. } = self.config;
        let device = self.key_mix.device();
        let setup = Setup::new(NAME, width, device).with_precision(precision).with_path(self.path);
        let pass = setup.begin(x, documents)?;
        pass.check_shift(width)?;
        pass.check_products([self.key.weight.dims()])?;
        Ok(pass)
    }
}
