//! Two products with an activation between them.

use burn::{nn::Linear, tensor::Tensor};

use super::pass::Pass;
use crate::{
    Error,
    ops::{Stored, Value},
};

impl Pass<'_> {
    /// `output(activation(layers(x)))`, in the [products' dtype](Self::product_dtype). The activation takes each
    /// channel of the products with the `N` layers. A [sum](Value::sum) in it covers all of those channels.
    ///
    /// On Hopper in bf16, the activation of one or two layers runs inside the products, and so does its
    /// gradient, unless a layer has a bias. Elsewhere it is a [`Formula`](crate::ops::Formula).
    ///
    /// ```
    /// use burn::tensor::{Device, Tensor};
    /// use burn_recurrent::blocks::parts::{Fill, Init, Setup};
    ///
    /// let device = Device::flex();
    /// let mut init = Init::seeded(0, &device);
    /// let [gate, up, down] = [[8, 32], [8, 32], [32, 8]].map(|[a, b]| init.linear(a, b, Fill::Normal(0.02)));
    ///
    /// let x = Tensor::ones([2, 5, 8], &device);
    /// let pass = Setup::new("SwiGlu", 8, device).begin(&x, None)?;
    /// let y = pass.feed_forward(x, [&gate, &up], |[gate, up]| gate.silu() * up, &down)?;
    /// assert_eq!(y.dims(), [2, 5, 8]);
    /// # Ok::<(), burn_recurrent::Error>(())
    /// ```
    pub fn feed_forward<const N: usize>(
        &self,
        x: Tensor<3>,
        layers: [&Linear; N],
        activation: impl for<'f> Fn([Value<'f>; N]) -> Value<'f> + Copy + Send + 'static,
        output: &Linear,
    ) -> Result<Tensor<3>, Error> {
        let ([hidden, _], x) = (output.weight.dims(), self.for_products(x));
        if let Some(other) =
            layers.iter().map(|layer| layer.weight.dims()[1]).find(|&outputs| outputs != hidden)
        {
            let found = format!("has one with {other} outputs");
            return Err(Error::invalid(
                self.name(),
                "layers",
                found,
                format!("{hidden}, which `output` takes"),
            ));
        }
        let group = if self.formula().has_sums_in(activation) { hidden } else { 1 };
        #[cfg(feature = "cuda")]
        if let Some(y) = self.with_epilogues(&x, layers, activation, output)? {
            return Ok(y);
        }
        let run = move |pass: &Pass, projections: [Tensor<3>; N]| {
            let formula = pass.formula().in_groups(group);
            let result = pass.activated(activation(projections.map(|x| formula.tokens(x))));
            Ok::<_, Error>((formula.run([result])?, result.is_kept()))
        };
        let projections = self.project_each(x, layers)?;
        let plain = projections.clone().map(Tensor::without_autodiff);
        let [hidden] = match run(self, projections)? {
            (hidden, true) => hidden,
            (hidden, false) => self.recomputed(hidden, move |pass| Ok(run(pass, plain)?.0)),
        };
        self.project(hidden, output)
    }

    /// The backward keeps an activation or its arguments, but never both.
    fn activated<'f>(&self, activation: Value<'f>) -> Stored<'f> {
        let result = activation.stored(self.product_dtype());
        if activation.needs_only_itself() { result.kept() } else { result }
    }

    #[cfg(feature = "cuda")]
    fn with_epilogues<const N: usize>(
        &self,
        x: &Tensor<3>,
        layers: [&Linear; N],
        activation: impl for<'f> Fn([Value<'f>; N]) -> Value<'f> + Copy + Send + 'static,
        output: &Linear,
    ) -> Result<Option<Tensor<3>>, Error> {
        let is_bare = |layer: &Linear| layer.bias.is_none();
        let formula = self.formula();
        let Some(program) = formula.program_of(|arguments| self.activated(activation(arguments))) else {
            return Ok(None);
        };
        if !layers.into_iter().chain([output]).all(is_bare) || x.dims()[..2] != self.dims() {
            return Ok(None);
        }
        let matrices = |layer| super::lora::matrices(self, layer);
        crate::ops::feed_forward(self.name(), x, layers.map(matrices), matrices(output), &program)
    }
}
