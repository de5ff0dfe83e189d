//! A head on Hopper that skips the tokens without targets. The others go first, and each product stops after them.
//!
//! A weight in half precision is read where it lies.

use std::ops::Range;

use burn::{backend::ops::FloatTensorOps, tensor::DType};
use burn_cubecl::{CubeBackend, tensor::CubeTensor};

use super::target_order::TargetOrder;
use crate::{
    common::{
        Spec,
        tile::{SIDE, VECTOR16_LEN},
    },
    cross_entropy::Head,
    matmul::hopper::{Cutoff, Factors, Linears, Strided},
};

/// With no gradient to add to, a frozen head's chunks can be small. Their logits take this much at least.
const LOGIT_BYTES: usize = 256 << 20;
/// Each chunk reads the whole weight twice, so a large batch has larger chunks in place of more than these.
const MOST_CHUNKS: usize = 8;
/// The rows of a product's task.
const TOKEN_MULTIPLE: usize = 256;

pub struct SparseHead {
    /// For the last chunk so far.
    product: Linears,
    weight: Strided,
    /// Whether `weight` has a row for each token of the vocabulary, as a tied embedding does.
    is_transposed: bool,
    vocabulary: usize,
    learns: bool,
    order: Option<TargetOrder>,
    /// Of the last chunk so far.
    tokens: Range<usize>,
    weight_grad: Option<CubeTensor>,
}

impl SparseHead {
    /// For chunks no larger than `chunk`. `None` if Hopper's product cannot take them.
    pub fn new(chunk: &Spec, weight: &CubeTensor, learns: bool) -> Option<Self> {
        let dims @ [width, vocabulary] = weight.meta.shape().dims();
        // A frozen weight may be in the other half precision, which is rounded as f32 is.
        let spec = Spec::new(dims, if learns { weight.dtype } else { DType::F32 });
        let product = Linears::new(&weight.device, chunk, &[spec])
            .filter(|_| width.is_multiple_of(VECTOR16_LEN))?
            .lying_as(weight);
        let is_transposed = weight.meta.strides()[0] == 1;
        let weight = match (weight.dtype == chunk.dtype, is_transposed) {
            (true, true) => Strided::matrix(CubeBackend::float_transpose(weight.clone())),
            (true, false) => Strided::matrix(weight.clone()),
            (false, _) => Strided::dense(&product.join(std::slice::from_ref(weight))),
        };
        Some(Self {
            product,
            weight,
            is_transposed,
            vocabulary,
            learns,
            order: None,
            tokens: 0..0,
            weight_grad: None,
        })
    }

    fn factors(&self, left: CubeTensor, is_backward: bool) -> Factors {
        Factors {
            steps: left.meta.shape()[2].div_ceil(SIDE as usize),
            left: Strided::tokens(left).into(),
            right: self.weight.clone().into(),
            right_transposed: self.is_transposed != is_backward,
        }
    }

    fn cutoff(&self) -> Cutoff<'_> {
        self.order.as_ref().map(|order| (&order.count, self.tokens.start))
    }
}

impl Head<CubeTensor> for SparseHead {
    fn chunk_tokens(&self, tokens: usize, most: usize) -> usize {
        let frozen = (LOGIT_BYTES / 2 / self.vocabulary).max(tokens / MOST_CHUNKS);
        if self.learns { most } else { ((frozen / TOKEN_MULTIPLE).max(1) * TOKEN_MULTIPLE).min(most) }
    }

    fn arrange(&mut self, x: CubeTensor, targets: CubeTensor) -> [CubeTensor; 2] {
        let (order, targets) = TargetOrder::of(targets);
        [self.order.insert(order).moved(x, false), targets]
    }

    fn restore(&self, rows: CubeTensor) -> CubeTensor {
        self.order.iter().fold(rows, |rows, order| order.moved(rows, true))
    }

    fn forward(&mut self, x: CubeTensor, _: bool) -> CubeTensor {
        self.tokens = self.tokens.end..self.tokens.end + x.meta.shape()[1];
        self.product.set_time(self.tokens.len());
        self.product.project(&self.factors(x.clone(), false), &x, self.cutoff()).remove(0)
    }

    fn backward(&mut self, x: CubeTensor, logit_grad: CubeTensor, wanted: [bool; 2]) -> Option<CubeTensor> {
        if wanted[1] {
            let earlier = self.weight_grad.take();
            self.weight_grad =
                Some(self.product.add_weight_grad(x.clone(), logit_grad.clone(), earlier, self.cutoff()));
        }
        let width = x.meta.shape()[2];
        wanted[0].then(|| {
            self.product.project_in_slices(&self.factors(logit_grad, true), width, &x, self.cutoff())
        })
    }

    fn take_weight_grad(&mut self) -> Option<CubeTensor> {
        Some(self.product.weight_grad(&self.weight_grad.take()?, 0))
    }
}
