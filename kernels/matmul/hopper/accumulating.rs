//! Projections whose weights' gradients are added to a running sum in the product's store.

use burn_cubecl::tensor::CubeTensor;

use super::{Factors, Layers, Linears, layers::MatrixGrads, slices::Slices, weights::join_into};
use crate::{
    common::{
        Kernel, Spec,
        gpu::{
            add_slices,
            cube::{required, unpack},
        },
    },
    matmul::accumulating::Accumulating,
};

/// The joined weights, the sum and the factor.
const OPERANDS: usize = 3;

/// The weights must be f32.
#[derive(Debug)]
pub struct AccumulatingLinears(pub Linears);

impl AccumulatingLinears {
    /// Returns the gradient of `x`, if it is wanted.
    fn add_grads(
        &self,
        x: CubeTensor,
        [joined, sum, factor]: [CubeTensor; OPERANDS],
        y_grads: Vec<Option<CubeTensor>>,
        wants_x: bool,
    ) -> Option<CubeTensor> {
        assert_eq!(sum.meta.num_elements(), self.sum_len());
        let (x_grad, partials) =
            self.0.multiply_back(x, &joined, y_grads, [wants_x, true], Some((&sum, Some(&factor))));
        if let Some(Slices { partials, count, .. }) = partials {
            add_slices(&sum, &partials, count, &factor);
        }
        x_grad
    }
}

impl Accumulating for AccumulatingLinears {
    fn sum_len(&self) -> usize {
        self.0.grad_len()
    }

    fn weight_sums(&self, sum: &CubeTensor) -> Vec<CubeTensor> {
        (0..self.0.weight_spans.len()).map(|index| self.0.weight_grad(sum, index)).collect()
    }

    fn rounded(&self) -> Option<Spec> {
        Some(self.0.joined())
    }

    fn round(&self, weights: &[CubeTensor], rounded: &CubeTensor) {
        join_into(&[(&self.0.placed(weights), rounded)]);
    }
}

impl Kernel<CubeTensor> for AccumulatingLinears {
    fn saved(&self) -> Vec<Spec> {
        Vec::new()
    }

    fn forward(&self, inputs: Vec<Option<CubeTensor>>, _: bool) -> Vec<CubeTensor> {
        let [x, joined, _, _] = unpack(inputs).map(required);
        self.0.project(&self.0.factors_with(x, &joined), &joined, None)
    }

    fn backward(
        &self,
        inputs: Vec<Option<CubeTensor>>,
        _: Vec<CubeTensor>,
        output_grads: Vec<Option<CubeTensor>>,
        wanted: &[bool],
    ) -> Vec<Option<CubeTensor>> {
        let [x, joined, sum, factor] = unpack(inputs).map(required);
        vec![self.add_grads(x, [joined, sum, factor], output_grads, wanted[0]), None, None, None]
    }
}

impl Layers for AccumulatingLinears {
    fn linears(&self) -> &Linears {
        &self.0
    }

    fn matrices(&self) -> usize {
        OPERANDS
    }

    fn factors(&self, x: CubeTensor, operands: &[CubeTensor]) -> (Factors, Vec<CubeTensor>) {
        (self.0.factors_with(x, &operands[0]), Vec::new())
    }

    fn grad_factors<'a>(
        &'a self,
        operands: Vec<Option<CubeTensor>>,
        _: Vec<CubeTensor>,
        y_grads: Vec<CubeTensor>,
        _: &'a [bool],
    ) -> (Factors, MatrixGrads<'a>) {
        let operands: [_; OPERANDS] = unpack(operands).map(required);
        let factors = self.0.factors_back(&y_grads, &operands[0]);
        let grads = move |x| {
            self.add_grads(required(x), operands, y_grads.into_iter().map(Some).collect(), false);
            vec![None; OPERANDS]
        };
        (factors, Box::new(grads))
    }
}
