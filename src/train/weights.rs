//! A module's trainable weights, as a list.

use std::collections::HashMap;

use burn::{
    backend::{Dispatch, ops::FloatTensorOps},
    module::{Module, Param, ParamId},
    tensor::{Device, Gradients, Shape, Tensor},
};
#[cfg(feature = "gpu")]
use kernels::common::gpu::copy;

use crate::blocks::{
    names::{NamedMapper, map_named},
    role::Treatment,
};
#[cfg(feature = "gpu")]
use crate::ops::backend::untracked::{is_f32_on_gpu, like_first_on_gpu};

/// The stage of a [task](super::Task)'s loss, whatever its number of layers.
pub(super) const LOSS_STAGE: usize = usize::MAX;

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

pub(super) fn flat(tensor: AnyRank) -> Tensor<1> {
    let length = tensor.shape().num_elements();
    reshaped(tensor, [length].into())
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
    pub treatment: Treatment,
    /// The later places of a tied parameter. Loading a record or forking gives each its own leaf.
    pub ties: Vec<Trainable>,
}

impl Trainable {
    pub fn zeros(&self) -> AnyRank {
        self.leaf.clone().inner().zeros_like()
    }

    /// The sum over all of the parameter's places.
    pub fn take_gradient(&self, gradients: &mut Gradients) -> Option<AnyRank> {
        self.places().filter_map(|place| place.leaf.grad_remove(gradients)).reduce(add)
    }

    pub fn places(&self) -> impl Iterator<Item = &Self> {
        [self].into_iter().chain(&self.ties)
    }
}

/// A weight that the loss does not depend on has a gradient of zeros.
pub(super) fn or_zeros(gradients: Vec<Option<AnyRank>>, trainable: &[Trainable]) -> Vec<AnyRank> {
    let pairs = gradients.into_iter().zip(trainable);
    pairs.map(|(gradient, weight)| gradient.unwrap_or_else(|| weight.zeros())).collect()
}

/// In the order of the fields. Parameters with one id are one weight, in the place of the first.
pub(super) fn trainable<M: Module>(module: &M) -> Vec<Trainable> {
    let mut list = List { weights: Vec::new(), indices: HashMap::new(), treatment: Treatment::PLAIN };
    map_named(module.clone(), &mut list);
    list.weights
}

struct List {
    weights: Vec<Trainable>,
    indices: HashMap<ParamId, usize>,
    treatment: Treatment,
}

impl NamedMapper for List {
    fn note_treatment(&mut self, treatment: Treatment) {
        self.treatment = treatment;
    }

    fn map<const D: usize>(&mut self, name: &str, param: Param<Tensor<D>>) -> Param<Tensor<D>> {
        if !learns(&param) {
            return param;
        }
        let (id, leaf, treatment) = (param.id, with_rank(param.base()), self.treatment);
        let weight = Trainable { name: name.into(), id, leaf, treatment, ties: Vec::new() };
        let index = *self.indices.entry(id).or_insert(self.weights.len());
        match self.weights.get_mut(index) {
            Some(first) => {
                first.treatment.takes_muon &= treatment.takes_muon;
                first.ties.push(weight);
            }
            None => self.weights.push(weight),
        }
        param
    }
}

/// An empty parameter counts as frozen.
fn learns<const D: usize>(param: &Param<Tensor<D>>) -> bool {
    param.is_require_grad() && param.shape().num_elements() > 0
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

/// Changes each of the [`trainable`] weights once, and puts the result in all of its places.
pub(super) fn map_trainable<M: Module>(
    module: M,
    change: impl FnMut(&str, ParamId, AnyRank) -> AnyRank,
) -> M {
    map_named(module, &mut Change { change, changed: HashMap::new() })
}

struct Change<F> {
    change: F,
    changed: HashMap<ParamId, AnyRank>,
}

impl<F: FnMut(&str, ParamId, AnyRank) -> AnyRank> NamedMapper for Change<F> {
    fn map<const D: usize>(&mut self, name: &str, param: Param<Tensor<D>>) -> Param<Tensor<D>> {
        if !learns(&param) {
            return param;
        }
        let (id, Self { change, changed }) = (param.id, self);
        param.map(|weight| {
            with_rank(changed.entry(id).or_insert_with(|| change(name, id, with_rank(weight))).clone())
        })
    }
}

/// The `new` values. On a GPU they are contiguous, and at the weight's address if the caller `owns` it.
#[cfg_attr(not(feature = "gpu"), expect(unused_variables, reason = "only a GPU's addresses matter"))]
pub(super) fn assign(weight: AnyRank, new: AnyRank, owns: bool) -> AnyRank {
    #[cfg(feature = "gpu")]
    if is_f32_on_gpu(&new) {
        let tensors = vec![new.into_dispatch(), weight.into_dispatch()];
        return Tensor::from_dispatch(like_first_on_gpu("assign", tensors, move |tensors| {
            let (new, weight) = (tensors[0].clone(), tensors[1].clone());
            if !owns {
                return copy::duplicate(new);
            }
            copy::overwrite(&weight, Some(new));
            weight
        }));
    }
    new
}
