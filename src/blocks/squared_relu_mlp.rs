use burn::{config::Config, module::Module, nn::Linear, tensor::Tensor};

use super::{
    Precision,
    methods::init_methods,
    parts::{Fill, Init, Limits},
    stackable::{Stackable, stackable_items},
    stateless::{stateless_items, stateless_methods},
};
use crate::Error;

/// Configures a [`SquaredReluMlp`].
#[derive(Config, Debug, PartialEq)]
#[non_exhaustive]
pub struct SquaredReluMlpConfig {
    /// The width of the input and the output.
    pub width: usize,
    /// The width between the products. If unset, four times `width`.
    pub hidden_width: Option<usize>,
    /// The dtype of the products.
    #[config(default = "Precision::Input")]
    pub precision: Precision,
}

impl SquaredReluMlpConfig {
    init_methods!(SquaredReluMlp);

    /// Checks every setting.
    pub fn validate(&self) -> Result<(), Error> {
        let limits = Limits("SquaredReluMlpConfig");
        limits.size("width", self.width)?;
        limits.size("hidden_width", self.hidden())
    }

    fn hidden(&self) -> usize {
        self.hidden_width.unwrap_or(4 * self.width)
    }
}

impl Stackable for SquaredReluMlpConfig {
    stackable_items!(causal SquaredReluMlp);
    stateless_items!();

    fn build(&self, init: &mut Init) -> SquaredReluMlp {
        let fill = Fill::Normal(0.02);
        SquaredReluMlp {
            up: init.linear(self.width, self.hidden(), fill),
            down: init.linear(self.hidden(), self.width, fill),
            config: self.clone(),
        }
    }

    fn resolved(&self) -> Self {
        Self { hidden_width: Some(self.hidden()), ..self.clone() }
    }
}

/// The feed-forward layer of Nemotron-H, `down(relu(up(x))²)`. It treats each token alone, so it has no state.
///
/// # Shapes
///
/// - `x`, `y`: `[batch, time, width]`
#[derive(Module, Debug)]
pub struct SquaredReluMlp {
    up: Linear,
    down: Linear,
    #[module(skip)]
    config: SquaredReluMlpConfig,
}

impl SquaredReluMlp {
    stateless_methods!("SquaredReluMlp");

    /// As [`forward`](Self::forward), but returns an error for an input that does not fit.
    pub fn try_forward(&self, x: Tensor<3>) -> Result<Tensor<3>, Error> {
        let pass = self.begin(&x, None)?;
        Ok(pass.output(pass.feed_forward(x, [&self.up], |[up]| up.squared_relu(), &self.down)?))
    }
}
