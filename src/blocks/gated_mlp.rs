use burn::{config::Config, module::Module, nn::Linear, tensor::Tensor};

use super::{
    Precision,
    methods::init_methods,
    multipliers::{effective, times},
    parts::{Fill, Init, Limits},
    stackable::{Stackable, stackable_items},
    stateless::{stateless_items, stateless_methods},
};
use crate::Error;

/// Configures a [`GatedMlp`].
#[derive(Config, Debug, PartialEq)]
#[non_exhaustive]
pub struct GatedMlpConfig {
    /// The width of the input and the output.
    pub width: usize,
    /// The width between the products. If unset, 8/3 of `width`, rounded up to a multiple of 64.
    pub hidden_width: Option<usize>,
    /// Constant factors for the gate before its SiLU, and for the output.
    pub multipliers: Option<[f64; 2]>,
    /// The dtype of the products.
    #[config(default = "Precision::Input")]
    pub precision: Precision,
}

impl GatedMlpConfig {
    init_methods!(GatedMlp);

    /// Checks every setting.
    pub fn validate(&self) -> Result<(), Error> {
        let limits = Limits("GatedMlpConfig");
        limits.size("width", self.width)?;
        limits.multipliers("multipliers", self.multipliers)?;
        limits.size("hidden_width", self.hidden())
    }

    fn hidden(&self) -> usize {
        self.hidden_width.unwrap_or((self.width * 8 / 3).next_multiple_of(64))
    }
}

impl Stackable for GatedMlpConfig {
    stackable_items!(causal GatedMlp);
    stateless_items!();

    fn build(&self, init: &mut Init) -> GatedMlp {
        let fill = Fill::Normal(0.02);
        GatedMlp {
            gate: init.linear(self.width, self.hidden(), fill),
            up: init.linear(self.width, self.hidden(), fill),
            down: init.linear(self.hidden(), self.width, fill),
            config: self.clone(),
        }
    }

    fn resolved(&self) -> Self {
        Self { hidden_width: Some(self.hidden()), multipliers: effective(self.multipliers), ..self.clone() }
    }
}

/// The [SwiGLU](https://arxiv.org/abs/2002.05202) feed-forward layer, `down(silu(gate(x)) up(x))`.
/// It treats each token alone, so it has no state.
///
/// ```
/// use burn::tensor::{Device, Tensor};
/// use burn_recurrent::blocks::GatedMlpConfig;
///
/// let device = Device::flex();
/// let block = GatedMlpConfig::new(128).init(&device);
/// assert_eq!(block.forward(Tensor::ones([2, 5, 128], &device)).dims(), [2, 5, 128]);
/// ```
///
/// # Shapes
///
/// - `x`, `y`: `[batch, time, width]`
#[derive(Module, Debug)]
pub struct GatedMlp {
    gate: Linear,
    up: Linear,
    down: Linear,
    #[module(skip)]
    config: GatedMlpConfig,
}

impl GatedMlp {
    stateless_methods!("GatedMlp");

    /// As [`forward`](Self::forward), but returns an error for an input that does not fit.
    pub fn try_forward(&self, x: Tensor<3>) -> Result<Tensor<3>, Error> {
        let pass = self.begin(&x, None)?;
        let [inner, outer] = self.config.multipliers.unwrap_or([1.0; 2]);
        let layers = [&self.gate, &self.up];
        let y = pass.feed_forward(
            x,
            layers,
            move |[gate, up]| times(times(gate, inner).silu() * up, outer),
            &self.down,
        )?;
        Ok(pass.output(y))
    }
}
