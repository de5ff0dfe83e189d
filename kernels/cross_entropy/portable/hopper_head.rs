//! The head on Hopper. Its weight is rounded once, and each chunk adds to its gradient in the product's store.

use burn_cubecl::tensor::CubeTensor;

use crate::{common::Spec, cross_entropy::Head, matmul::hopper::Linears};

pub struct HopperHead {
    /// For the last chunk so far.
    product: Linears,
    rounded: CubeTensor,
    weight_grad: Option<CubeTensor>,
}

impl HopperHead {
    /// For chunks no larger than `chunk`. `None` if Hopper's product cannot take them.
    pub fn new(chunk: &Spec, weight: &CubeTensor) -> Option<Self> {
        let product =
            Linears::new(&weight.device, chunk, &[Spec::new(weight.meta.shape().clone(), weight.dtype)])?
                .lying_as(weight);
        Some(Self { rounded: product.join(std::slice::from_ref(weight)), product, weight_grad: None })
    }
}

impl Head<CubeTensor> for HopperHead {
    fn forward(&mut self, x: CubeTensor, _: bool) -> CubeTensor {
        self.product.set_time(x.meta.shape()[1]);
        self.product.project(&self.product.factors_with(x, &self.rounded), &self.rounded, None).remove(0)
    }

    fn backward(&mut self, x: CubeTensor, logit_grad: CubeTensor, wanted: [bool; 2]) -> Option<CubeTensor> {
        let x_grad;
        (x_grad, self.weight_grad) = self.product.differentiate(
            x,
            &self.rounded,
            vec![Some(logit_grad)],
            wanted,
            self.weight_grad.take(),
        );
        x_grad
    }

    fn take_weight_grad(&mut self) -> Option<CubeTensor> {
        Some(self.product.weight_grad(&self.weight_grad.take()?, 0))
    }
}
