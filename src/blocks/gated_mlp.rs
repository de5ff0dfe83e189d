use burn::{config::Config, module::Module, nn::Linear, tensor::Tensor};

use super::{
    Precision,
    init::{Fill, Init},
    limits::Limits,
    methods::{init_methods, or_panic},
    pass::{Pass, Setup},
};
use crate::{Documents, Error};

/// Configures a [`GatedMlp`].
#[derive(Config, Debug, PartialEq)]
#[non_exhaustive]
pub struct GatedMlpConfig {
    /// The width of the input and the output.
    pub width: usize,
    /// The width between the products. If unset, 8/3 of `width`, rounded up to a multiple of 64.
    pub hidden_width: Option<usize>,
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
        limits.size("hidden_width", self.hidden())
    }

    /// The same block, with every size that was unset written out.
    pub(crate) fn resolved(&self) -> Self {
        Self { hidden_width: Some(self.hidden()), ..self.clone() }
    }

    pub(crate) fn build(&self, init: &mut Init) -> GatedMlp {
        let fill = Fill::Normal(0.02);
        GatedMlp {
            gate: init.linear(self.width, self.hidden(), fill),
            up: init.linear(self.width, self.hidden(), fill),
            down: init.linear(self.hidden(), self.width, fill),
            config: self.clone(),
        }
    }

    fn hidden(&self) -> usize {
        self.hidden_width.unwrap_or((self.width * 8 / 3).next_multiple_of(64))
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
    /// Maps `[batch, time, width]` to the same shape.
    ///
    /// # Panics
    ///
    /// If [`try_forward`](Self::try_forward) fails.
    #[track_caller]
    pub fn forward(&self, x: Tensor<3>) -> Tensor<3> {
        or_panic(self.try_forward(x))
    }

    /// As [`forward`](Self::forward), but returns an error for an input that does not fit.
    pub fn try_forward(&self, x: Tensor<3>) -> Result<Tensor<3>, Error> {
        let pass = self.begin(&x, None)?;
        let swiglu = |pass: &Pass, projections: [Tensor<3>; 2]| {
            let formula = pass.formula();
            let [gate, up] = projections.map(|x| formula.tokens(x));
            formula.run([(gate.silu() * up).stored(pass.product_dtype)])
        };
        let projections = pass.project_each(x, [&self.gate, &self.up]);
        let plain = projections.clone().map(Tensor::without_autodiff);
        let [hidden] = pass.recomputed(swiglu(&pass, projections), move |pass| swiglu(pass, plain));
        Ok(pass.output(pass.project(hidden, &self.down)))
    }

    /// Checks the input, and that the device can run all of the pass.
    pub(crate) fn begin<'a>(
        &self,
        x: &Tensor<3>,
        documents: Option<&'a Documents>,
    ) -> Result<Pass<'a>, Error> {
        let GatedMlpConfig { width, precision, .. } = self.config;
        let setup = Setup { name: "GatedMlp", width, device: self.up.weight.device(), precision, path: None };
        let pass = setup.begin(x, documents)?;
        pass.check_products([self.up.weight.dims()])?;
        Ok(pass)
    }

    pub(crate) fn precision(&self) -> Precision {
        self.config.precision
    }

    /// Changes the precision that the configuration set.
    pub fn with_precision(mut self, precision: Precision) -> Self {
        self.config.precision = precision;
        self
    }
}
