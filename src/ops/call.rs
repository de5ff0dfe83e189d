use burn::{
    backend::{DispatchTensor, TensorMetadata},
    tensor::{DType, Tensor},
};

use super::{
    Path, Plan,
    arguments::Checked,
    backend,
    plan::{self, warn_of_fallback},
};
use crate::{Documents, Error};

/// A call of the op `O` that is being put together. Its output and its state have rank `D`.
#[derive(Clone, Debug)]
#[must_use = "a call does nothing until it is run"]
pub struct Call<O, const D: usize> {
    pub(super) op: O,
    pub(super) state: Option<Tensor<D>>,
    pub(super) documents: Option<Documents>,
    path: Option<Path>,
    check: fn(&Self) -> Result<Checked, Error>,
}

impl<O, const D: usize> Call<O, D> {
    pub(super) fn new(op: O, check: fn(&Self) -> Result<Checked, Error>) -> Self {
        Self { op, state: None, documents: None, path: None, check }
    }

    /// Starts from this state, with one row for each sequence, in place of zeros.
    pub fn with_state(mut self, state: impl Into<Option<Tensor<D>>>) -> Self {
        self.state = state.into();
        self
    }

    /// Makes each of these documents a sequence. Otherwise each row of the batch is one.
    pub fn with_documents<'a>(mut self, documents: impl Into<Option<&'a Documents>>) -> Self {
        self.documents = documents.into().cloned();
        self
    }

    /// Insists on one path: the call fails where that path cannot run it.
    pub fn with_path(mut self, path: impl Into<Option<Path>>) -> Self {
        self.path = path.into();
        self
    }

    /// Checks the arguments and says which path [`run`](Self::run) would take, launching nothing.
    pub fn plan(&self) -> Result<Plan, Error> {
        let Checked { op, problem, device, .. } = (self.check)(self)?;
        plan::plan_ahead(op, &*problem, &device, self.path)
    }

    /// Checks the arguments and returns the output and the final state.
    ///
    /// If a faster path was passed over, a warning says why through the `log` crate, once.
    pub fn run(self) -> Result<(Tensor<D>, Tensor<D>), Error> {
        let Checked { op, problem, device, tensors, are_wide } = (self.check)(&self)?;
        let (plan, kernel) = plan::choose(op, &*problem, &device, self.path)?;
        warn_of_fallback(op, &plan);
        // A kernel may then be the only holder of the state, and change it in place.
        drop(self);

        let (mut results, is_widened) =
            (problem.results(), kernel.is_none() || problem.is_widened_on(plan.path()));
        let wide_dtype = results[1].dtype;
        if is_widened {
            results[0].dtype = wide_dtype;
        }
        let inputs = tensors.into_iter().zip(are_wide).map(|(tensor, is_wide)| {
            tensor
                .map(|tensor| if is_wide || is_widened { cast_any_rank(tensor, wide_dtype) } else { tensor })
        });
        let inputs = inputs.collect();
        let [output, state] = match kernel {
            Some(kernel) => backend::apply(kernel, problem.lowered(plan.path(), inputs)?, results),
            None => problem.reference(inputs),
        };
        Ok((Tensor::from_dispatch(cast_any_rank(output, problem.dtype())), Tensor::from_dispatch(state)))
    }
}

/// A differentiable cast of a tensor of any rank.
fn cast_any_rank(tensor: DispatchTensor, dtype: DType) -> DispatchTensor {
    use burn::backend::{Dispatch, ops::FloatTensorOps};

    if tensor.dtype() == dtype { tensor } else { Dispatch::float_cast(tensor, dtype.into()) }
}

/// Adds no operation if the tensor has that dtype already.
pub(crate) fn cast<const D: usize>(x: Tensor<D>, dtype: DType) -> Tensor<D> {
    if x.dtype() == dtype { x } else { x.cast(dtype) }
}
