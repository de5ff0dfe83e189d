//! Linear layers that share an input, whether they learn or are frozen.

use burn::tensor::DType;
use burn_cubecl::{CubeDevice, tensor::CubeTensor};

use super::{Factors, Linears, frozen::Frozen};
use crate::common::{Kernel, Spec};

/// LoRA's `scale down up`, with both matrices in f32.
#[derive(Clone, Copy, Debug)]
pub struct Adapter {
    pub rank: usize,
    pub scale: f32,
}

#[derive(Clone, Debug)]
pub struct Layer {
    pub weight: Spec,
    pub is_frozen: bool,
    pub adapter: Option<Adapter>,
}

/// Takes `x` if the layers keep it, and returns a slot for each of their matrices.
pub type MatrixGrads<'a> = Box<dyn FnOnce(Option<CubeTensor>) -> Vec<Option<CubeTensor>> + 'a>;

/// The inputs are `x` and then the matrices: each weight, and then each adapter's two.
/// The products with `x` and for its gradient can also be left to a kernel with an epilogue.
pub trait Layers: Kernel<CubeTensor> {
    fn linears(&self) -> &Linears;

    fn matrices(&self) -> usize;

    /// The operands of the forward, and what it saves.
    fn factors(&self, x: CubeTensor, matrices: &[CubeTensor]) -> (Factors, Vec<CubeTensor>);

    /// The operands of the gradient of `x`, and what gives the other gradients. `wanted` covers the matrices.
    fn grad_factors<'a>(
        &'a self,
        matrices: Vec<Option<CubeTensor>>,
        saved: Vec<CubeTensor>,
        y_grads: Vec<CubeTensor>,
        wanted: &'a [bool],
    ) -> (Factors, MatrixGrads<'a>);
}

/// `None` if the card, the dtypes or the sizes rule these kernels out.
pub fn layers(device: &CubeDevice, x: &Spec, layers: &[Layer]) -> Option<Box<dyn Layers>> {
    let is_plain = layers.iter().all(|layer| layer.adapter.is_none());
    let has_half = layers.iter().any(|layer| layer.weight.dtype != DType::F32);
    if layers.iter().all(|layer| layer.is_frozen) && (has_half || !is_plain) {
        return Some(Box::new(Frozen::new(device, x, layers)?));
    }
    let weights = Vec::from_iter(layers.iter().map(|layer| layer.weight.clone()));
    Some(Box::new(Linears::new(device, x, &weights).filter(|_| is_plain)?))
}

impl Layers for Linears {
    fn linears(&self) -> &Linears {
        self
    }

    fn matrices(&self) -> usize {
        self.weight_spans.len()
    }

    fn factors(&self, x: CubeTensor, matrices: &[CubeTensor]) -> (Factors, Vec<CubeTensor>) {
        let joined = self.join(matrices);
        (self.factors_with(x, &joined), vec![joined])
    }

    fn grad_factors<'a>(
        &'a self,
        _: Vec<Option<CubeTensor>>,
        saved: Vec<CubeTensor>,
        y_grads: Vec<CubeTensor>,
        wanted: &'a [bool],
    ) -> (Factors, MatrixGrads<'a>) {
        let factors = self.factors_back(&y_grads, &saved[0]);
        let grads = move |x| match wanted.contains(&true) {
            true => {
                let y_grads = y_grads.into_iter().map(Some).collect();
                self.backward(vec![x], saved, y_grads, &[&[false], wanted].concat()).split_off(1)
            }
            false => vec![None; wanted.len()],
        };
        (factors, Box::new(grads))
    }
}
