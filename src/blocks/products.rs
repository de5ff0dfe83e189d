//! A pass's matrix products.

use burn::{
    nn::Linear,
    tensor::{DType, Tensor},
};

use super::{lora, pass::Pass};
use crate::{Error, ops};

/// Each takes `[batch, time, inputs]` and gives `[batch, time, outputs]`, in the
/// [products' dtype](Self::product_dtype) unless it says otherwise. A layer's LoRA adapter is applied beside
/// its weight.
impl Pass<'_> {
    /// Applies a linear layer.
    pub fn project(&self, x: Tensor<3>, layer: &Linear) -> Result<Tensor<3>, Error> {
        self.project_to(x, layer, self.product_dtype)
    }

    /// Applies a linear layer, with a result of this dtype.
    pub fn project_to(&self, x: Tensor<3>, layer: &Linear, dtype: DType) -> Result<Tensor<3>, Error> {
        self.add_bias(self.project_without_bias(x, layer)?, layer, dtype)
    }

    /// Applies only a linear layer's weight, so that the next formula can add the bias with
    /// [`Formula::with_bias`](ops::Formula::with_bias). That saves a kernel.
    pub fn project_without_bias(&self, x: Tensor<3>, layer: &Linear) -> Result<Tensor<3>, Error> {
        lora::project(self, x, layer)
    }

    /// Applies linear layers that share their input. On Hopper, up to four are one product.
    pub fn project_each<const N: usize>(
        &self,
        x: Tensor<3>,
        layers: [&Linear; N],
    ) -> Result<[Tensor<3>; N], Error> {
        let products = self.products(self.for_products(x), layers)?;
        let add_bias = |(product, layer)| self.add_bias(product, layer, self.product_dtype);
        let results: Result<Vec<_>, _> = products.into_iter().zip(layers).map(add_bias).collect();
        Ok(results?.try_into().expect("each layer gives a tensor"))
    }

    fn linears<const N: usize>(
        &self,
        x: Tensor<3>,
        weights: [Tensor<2>; N],
    ) -> Result<[Tensor<3>; N], Error> {
        let linears = if self.rounds_operands { ops::rounded_linears_for } else { ops::linears_for };
        linears(self.name(), x, weights)
    }

    fn products<const N: usize>(&self, x: Tensor<3>, layers: [&Linear; N]) -> Result<Vec<Tensor<3>>, Error> {
        #[cfg(feature = "cuda")]
        if let Some(products) =
            ops::project_layers(self.name(), &x, layers.map(|layer| lora::matrices(self, layer)))?
        {
            return Ok(products.into());
        }
        if layers.into_iter().any(lora::is_adapted) {
            return layers.into_iter().map(|layer| self.project_without_bias(x.clone(), layer)).collect();
        }
        self.linears(x, layers.map(|layer| self.operand(layer.weight.val()))).map(Vec::from)
    }

    /// Applies a linear layer, and cuts the result into consecutive parts of these widths.
    pub fn project_in_parts<const N: usize>(
        &self,
        x: Tensor<3>,
        layer: &Linear,
        widths: [usize; N],
    ) -> Result<[Tensor<3>; N], Error> {
        ops::check_widths(self.name(), "widths", &widths, layer.weight.dims()[1])?;
        if layer.bias.is_some() || self.rounds_operands || lora::is_adapted(layer) {
            return Ok(ops::split_channels(self.project(x, layer)?, widths));
        }
        ops::linear_in_parts(self.name(), self.for_products(x), self.operand(layer.weight.val()), widths)
    }

    /// `x weight`, for a weight of `[inputs, outputs]`.
    pub fn product(&self, x: Tensor<3>, weight: Tensor<2>) -> Result<Tensor<3>, Error> {
        let [y] = self.linears(self.for_products(x), [self.operand(weight)])?;
        Ok(y)
    }

    /// A weight as the products take it: wide, unless it is frozen in half precision.
    pub(crate) fn operand(&self, weight: Tensor<2>) -> Tensor<2> {
        if ops::is_frozen_half(&weight) && self.wide_dtype == DType::F32 { weight } else { self.wide(weight) }
    }

    fn add_bias(&self, product: Tensor<3>, layer: &Linear, dtype: DType) -> Result<Tensor<3>, Error> {
        let formula = self.formula();
        if layer.bias.is_none() {
            return formula.check_dtype("dtype", dtype).map(|()| ops::cast(product, dtype));
        }
        let [y] = formula.run([formula.with_bias(product, layer).stored(dtype)])?;
        Ok(y)
    }
}
