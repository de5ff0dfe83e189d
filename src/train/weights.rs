//! A module's trainable weights, as a list.

use burn::{
    backend::{Dispatch, ops::FloatTensorOps},
    module::{Module, Param, ParamId},
    tensor::{Device, Shape, Tensor},
};

use crate::models::names::{NamedMapper, map_named, stage};

/// The [`stage`] of the final norm and the head.
pub(super) const HEAD_STAGE: usize = usize::MAX;

/// A tensor whose type says nothing of its rank, for operations that do not ask.
pub(super) type AnyRank = Tensor<1>;

pub(super) fn with_rank<const FROM: usize, const TO: usize>(tensor: Tensor<FROM>) -> Tensor<TO> {
    Tensor::from_dispatch(tensor.into_dispatch())
}

pub(super) fn add(sum: AnyRank, more: AnyRank) -> AnyRank {
    Tensor::from_dispatch(Dispatch::float_add(sum.into_dispatch(), more.into_dispatch()))
}

pub(super) fn reshaped(tensor: AnyRank, shape: Shape) -> AnyRank {
    Tensor::from_dispatch(Dispatch::float_reshape(tensor.into_dispatch(), shape))
}

/// The same f32 values, in a contiguous buffer that nothing else holds.
#[cfg(feature = "gpu")]
pub(super) fn duplicate<const D: usize>(tensor: Tensor<D>) -> Tensor<D> {
    Tensor::from_dispatch(crate::ops::backend::graph::duplicate(tensor.into_dispatch()))
}

#[derive(Clone)]
pub(super) struct Trainable {
    pub name: String,
    pub id: ParamId,
    pub leaf: AnyRank,
}

impl Trainable {
    pub fn zeros(&self) -> AnyRank {
        self.leaf.clone().inner().zeros_like()
    }
}

/// A weight that the loss does not depend on has a gradient of zeros.
pub(super) fn or_zeros(gradients: Vec<Option<AnyRank>>, trainable: &[Trainable]) -> Vec<AnyRank> {
    let pairs = gradients.into_iter().zip(trainable);
    pairs.map(|(gradient, weight)| gradient.unwrap_or_else(|| weight.zeros())).collect()
}

pub(super) fn trainable<M: Module>(module: &M) -> Vec<Trainable> {
    let mut list = Vec::new();
    map_trainable(module.clone(), |name, id, leaf| {
        list.push(Trainable { name: name.into(), id, leaf: leaf.clone() });
        leaf
    });
    list
}

/// The first [`stage`] of a language model that learns. No gradient needs to flow further back.
pub(super) fn first_stage(trainable: &[Trainable]) -> usize {
    trainable.iter().map(|weight| stage(&weight.name)).min().unwrap_or(HEAD_STAGE)
}

/// Replaces the module's `trainable` weights by what `change` makes of them. Meanwhile the module
/// lets go of them, so that they can change in place.
pub(super) fn update<M: Module, R>(
    module: &mut M,
    trainable: Vec<Trainable>,
    change: impl FnOnce(Vec<AnyRank>) -> (Vec<AnyRank>, R),
) -> R {
    let devices: Vec<_> = trainable.iter().map(|weight| weight.leaf.device()).collect();
    let stand_in = AnyRank::empty([1], &Device::flex().autodiff()).require_grad();
    *module = map_trainable(module.clone(), |_, _, _| stand_in.clone());
    let (weights, result) = change(trainable.into_iter().map(|weight| weight.leaf.inner()).collect());
    let mut leaves = weights.into_iter().zip(&devices).map(|(weight, device)| leaf(weight, device));
    *module = map_trainable(module.clone(), |_, _, _| leaves.next().expect("each weight has a replacement"));
    result
}

/// A tensor that takes a gradient.
pub(super) fn leaf<const D: usize>(tensor: Tensor<D>, device: &Device) -> Tensor<D> {
    with_autodiff(tensor, device).require_grad()
}

/// The tensor has the checkpointing of the autodiff `device`.
pub(super) fn with_autodiff<const D: usize>(tensor: Tensor<D>, device: &Device) -> Tensor<D> {
    let checkpointing = device.gradient_checkpointing_strategy().into_iter();
    checkpointing.fold(tensor.autodiff(), Tensor::with_gradient_checkpointing_strategy)
}

/// An empty parameter counts as frozen.
pub(super) fn map_trainable<M: Module>(
    module: M,
    change: impl FnMut(&str, ParamId, AnyRank) -> AnyRank,
) -> M {
    map_named(module, &mut Change(change))
}

struct Change<F>(F);

impl<F: FnMut(&str, ParamId, AnyRank) -> AnyRank> NamedMapper for Change<F> {
    fn map<const D: usize>(&mut self, name: &str, param: Param<Tensor<D>>) -> Param<Tensor<D>> {
        if !param.is_require_grad() || param.shape().num_elements() == 0 {
            return param;
        }
        let id = param.id;
        param.map(|weight| with_rank(self.0(name, id, with_rank(weight))))
    }
}
