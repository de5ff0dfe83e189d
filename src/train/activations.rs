use std::{iter::zip, sync::Arc};

use burn::{
    backend::{Dispatch, DispatchDevice, ops::FloatTensorOps},
    tensor::{Device, Tensor},
};
use kernels::{common::Spec, gradients::Redirect};

use super::weights::{AnyRank, with_autodiff, with_rank};
use crate::{
    Error,
    ops::backend::{AnyKernel, apply},
};

/// The named tensors that pass from one stage of a [`Task`](super::Task) to the next. One that a stage does not
/// set passes through it.
#[derive(Clone, Debug, Default)]
pub struct Activations(Vec<Activation>);

#[derive(Clone, Debug)]
struct Activation {
    name: &'static str,
    tensor: AnyRank,
    /// Whether its gradient is needed. A forward without autodiff cannot tell, and assumes so of all that it sets.
    needs_gradient: bool,
}

impl Activations {
    /// Adds or replaces a tensor.
    pub fn with<const D: usize>(mut self, name: &'static str, tensor: Tensor<D>) -> Self {
        self.set(name, tensor);
        self
    }

    /// Adds or replaces a tensor.
    pub fn set<const D: usize>(&mut self, name: &'static str, tensor: Tensor<D>) {
        let new = Activation { name, tensor: with_rank(tensor), needs_gradient: true };
        match self.0.iter_mut().find(|old| old.name == name) {
            Some(old) => *old = new,
            None => self.0.push(new),
        }
    }

    /// Whether some stage has set this tensor.
    pub fn contains(&self, name: &str) -> bool {
        self.find(name).is_some()
    }

    /// A tensor that was set with `D` axes.
    pub fn get<const D: usize>(&self, name: &str) -> Result<Tensor<D>, Error> {
        let tensor = self.find(name).filter(|tensor| tensor.shape().num_dims() == D);
        tensor.cloned().map(with_rank).ok_or_else(|| {
            let found = Vec::from_iter(self.tensors().map(|(name, tensor)| (name, tensor.shape().to_vec())));
            Error::invalid("Task", "activations", format!("has {found:?}"), format!("`{name}` with {D} axes"))
        })
    }

    /// Removes a tensor that no later stage needs, so that it can be freed as soon as it is used.
    pub fn take<const D: usize>(&mut self, name: &str) -> Result<Tensor<D>, Error> {
        self.get(name).inspect(|_| self.0.retain(|activation| activation.name != name))
    }

    pub(super) fn find(&self, name: &str) -> Option<&AnyRank> {
        self.tensors().find(|(own, _)| *own == name).map(|(_, tensor)| tensor)
    }

    pub(super) fn tensors(&self) -> impl Iterator<Item = (&'static str, &AnyRank)> {
        self.0.iter().map(|activation| (activation.name, &activation.tensor))
    }

    pub(super) fn needs_gradient(&self) -> bool {
        self.0.iter().any(|activation| activation.needs_gradient)
    }

    /// After a forward with autodiff, whose graph tells which gradients are needed.
    pub(super) fn tracked_by_graph(mut self) -> Self {
        self.0.iter_mut().for_each(|activation| activation.needs_gradient = activation.tensor.is_tracked());
        self
    }

    pub(super) fn without_autodiff(self) -> Self {
        self.map(|tensor, _| tensor.without_autodiff())
    }

    /// Cuts the tensors from their graph, as the start of a new one.
    pub(super) fn leaves(self, device: &Device) -> Self {
        self.map(|tensor, is_tracked| {
            with_autodiff(tensor.without_autodiff(), device).set_require_grad(is_tracked)
        })
    }

    /// As [`leaves`](Self::leaves), in two parts: leaves that take the gradients but hold no values, and the tensors to
    /// compute with. A value then lives only if the backward reads it.
    pub(super) fn hollow_leaves(self, device: &Device) -> [Self; 2] {
        let hollow = self.clone().map(|tensor, _| stand_in(&tensor).unwrap_or(tensor)).leaves(device);
        let mut full = hollow.clone();
        for (full, own) in zip(&mut full.0, self.0) {
            full.tensor = redirected(full.tensor.clone(), own.tensor.without_autodiff());
        }
        [hollow, full]
    }

    /// The same places in the graph, for a backward to start from, without their values.
    pub(super) fn hollow(self) -> Self {
        self.map(|tensor, _| stand_in(&tensor).into_iter().fold(tensor, redirected))
    }

    fn map(self, change: impl Fn(AnyRank, bool) -> AnyRank) -> Self {
        let change = |old: Activation| Activation { tensor: change(old.tensor, old.needs_gradient), ..old };
        Self(self.0.into_iter().map(change).collect())
    }
}

fn redirect_kernel(tensor: &AnyRank) -> Option<AnyKernel> {
    match tensor.device().without_autodiff().as_dispatch() {
        DispatchDevice::Flex(_) => Some(AnyKernel::Flex(Arc::new(Redirect))),
        #[cfg(feature = "gpu")]
        DispatchDevice::Cube(_) => Some(AnyKernel::Cube(Arc::new(Redirect))),
        _ => None,
    }
}

/// A tensor like this one in the memory of one element, if its backend can be [`redirected`].
fn stand_in(tensor: &AnyRank) -> Option<AnyRank> {
    redirect_kernel(tensor)?;
    let (shape, device) = (tensor.shape(), tensor.device().without_autodiff());
    let one =
        Dispatch::float_empty(vec![1; shape.num_dims()].into(), device.as_dispatch(), tensor.dtype().into());
    Some(Tensor::from_dispatch(Dispatch::float_expand(one, shape)))
}

/// The `values`, whose gradient goes to `target`. Where there are no stand-ins, that holds them already.
fn redirected(target: AnyRank, values: AnyRank) -> AnyRank {
    let Some(kernel) = redirect_kernel(&target) else { return target };
    let result = Spec::new(target.shape(), target.dtype());
    let [result] =
        apply(kernel, [target, values].map(|tensor| Some(tensor.into_dispatch())).into(), [result]);
    Tensor::from_dispatch(result)
}
