//! Products that add their weights' gradients to a running sum, for a step of several batches.

use std::sync::Arc;

use burn_cubecl::tensor::CubeTensor;
use cubecl::zspace::metadata::Metadata;

use crate::common::{
    Kernel, Spec,
    gpu::{
        add_slices,
        cube::{required, unpack},
        dense::contiguous,
    },
};

/// The inputs are `x`, the [rounded](Self::rounded) weights, the f32 sum and a `[1]` factor. Only `x` takes a
/// gradient. The backward adds the weights' gradients times the factor to the sum, in place, unless the factor is 0.
pub trait Accumulating: Kernel<CubeTensor> {
    fn sum_len(&self) -> usize;

    /// Each weight's part of the sum.
    fn weight_sums(&self, sum: &CubeTensor) -> Vec<CubeTensor>;

    /// The matrix that it reads for its weights. Without one, it reads its only weight as it is.
    fn rounded(&self) -> Option<Spec> {
        None
    }

    /// Fills that matrix.
    fn round(&self, _weights: &[CubeTensor], _rounded: &CubeTensor) {}
}

/// Any product with one f32 weight, and then a kernel that adds its gradient.
#[derive(Debug)]
pub(super) struct ThenAdd {
    pub product: Arc<dyn Kernel<CubeTensor>>,
    pub weight: Spec,
}

impl Accumulating for ThenAdd {
    fn sum_len(&self) -> usize {
        self.weight.elements()
    }

    fn weight_sums(&self, sum: &CubeTensor) -> Vec<CubeTensor> {
        let [inputs, outputs] = self.weight.shape.dims();
        vec![CubeTensor { meta: Box::new(Metadata::new([inputs, outputs], [outputs, 1])), ..sum.clone() }]
    }
}

impl Kernel<CubeTensor> for ThenAdd {
    fn saved(&self) -> Vec<Spec> {
        self.product.saved()
    }

    fn forward(&self, inputs: Vec<Option<CubeTensor>>, save: bool) -> Vec<CubeTensor> {
        let [x, weight, _, _] = unpack(inputs);
        self.product.forward(vec![x, weight], save)
    }

    fn backward(
        &self,
        inputs: Vec<Option<CubeTensor>>,
        saved: Vec<CubeTensor>,
        output_grads: Vec<Option<CubeTensor>>,
        wanted: &[bool],
    ) -> Vec<Option<CubeTensor>> {
        let [x, weight, sum, factor] = unpack(inputs);
        let [x_grad, weight_grad] =
            unpack(self.product.backward(vec![x, weight], saved, output_grads, &[wanted[0], true]));
        add_slices(&required(sum), &contiguous(required(weight_grad)), 1, &required(factor));
        vec![x_grad, None, None, None]
    }
}
