use std::{fmt::Debug, sync::Arc};

use burn::tensor::{DType, Shape};

/// A tensor's shape and dtype, known before it exists.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Spec {
    pub shape: Shape,
    pub dtype: DType,
}

impl Spec {
    pub fn new(shape: impl Into<Shape>, dtype: DType) -> Self {
        Self { shape: shape.into(), dtype }
    }

    /// The number of elements, saturating so that a limit check cannot be wrapped past.
    pub fn elements(&self) -> usize {
        self.shape.iter().fold(1, |count, &size| count.saturating_mul(size))
    }
}

/// The dtype of gates, states and sums beside activations of `dtype`.
pub fn wide_dtype(dtype: DType) -> DType {
    if dtype == DType::F64 { DType::F64 } else { DType::F32 }
}

/// A differentiable function, planned for one set of shapes, over one backend's tensors `T`.
///
/// Tensors may arrive with any strides. An absent input or gradient stands for zeros.
pub trait Kernel<T>: Debug + Send + Sync {
    /// What [`forward`](Self::forward) keeps for the backward. The dtypes must be floats.
    fn saved(&self) -> Vec<Spec>;

    /// Whether the backward reads the input of this index. If not, it is not kept, and arrives absent.
    fn keeps(&self, _input: usize) -> bool {
        true
    }

    /// Returns the outputs, followed by the [`saved`](Self::saved) tensors if `save` is set.
    fn forward(&self, inputs: Vec<Option<T>>, save: bool) -> Vec<T>;

    /// Returns a slot for each input, with a gradient of that input's shape and dtype wherever it
    /// is `wanted`. Other slots are ignored. At least one of `output_grads` is present.
    fn backward(
        &self,
        inputs: Vec<Option<T>>,
        saved: Vec<T>,
        output_grads: Vec<Option<T>>,
        wanted: &[bool],
    ) -> Vec<Option<T>>;
}

/// A kernel, or the capability or limit that rules it out.
pub type Planned<T> = Result<Arc<dyn Kernel<T>>, String>;

/// The inputs or the outputs' gradients of a kernel that has no optional ones.
pub fn present<T, const N: usize>(tensors: Vec<Option<T>>) -> [T; N] {
    let mut tensors = tensors.into_iter().flatten();
    std::array::from_fn(|_| tensors.next().expect("no tensor of this kernel is optional"))
}
