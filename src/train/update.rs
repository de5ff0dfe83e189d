//! Runs AdamW in the device's own kernels, or in Burn's tensor operations where it has none.

use std::{iter::zip, ops::Range};

use burn::{
    backend::DispatchDevice,
    tensor::{DType, Device, Tensor},
};
use kernels::adamw::{AdamW, Member, Tensors};

use super::{
    total::squares,
    weights::{AnyRank, Trainable},
};
use crate::{Error, ops::backend::untracked};

#[derive(Clone, Debug, PartialEq)]
pub(super) struct Updater {
    device: Device,
    /// Of the moments and of all arithmetic.
    dtype: DType,
    /// The kernels take no other weights.
    all_f32: bool,
}

impl Updater {
    /// There must be at least one weight.
    pub fn for_weights(context: &'static str, weights: &[Trainable]) -> Result<Self, Error> {
        let device = weights[0].leaf.device().without_autodiff();
        for Trainable { name, leaf, .. } in weights {
            if leaf.device().without_autodiff() != device {
                let found = format!("has {name} on {:?}", leaf.device());
                return Err(Error::invalid(context, "module", found, format!("all weights on {device:?}")));
            }
            if leaf.shape().num_elements() > i32::MAX as usize && device != Device::flex() {
                return Err(Error::unsupported(context, format!("{name} has more than {} values", i32::MAX)));
            }
        }
        let dtypes = || weights.iter().map(|weight| weight.leaf.dtype());
        let dtype = if dtypes().any(|dtype| dtype == DType::F64) { DType::F64 } else { DType::F32 };
        Ok(Self { device, dtype, all_f32: dtypes().all(|dtype| dtype == DType::F32) })
    }

    /// Whether weights are updated by a GPU's kernels, which can leave them at their addresses.
    #[cfg(feature = "gpu")]
    pub fn is_gpu(&self) -> bool {
        self.all_f32 && matches!(self.device.as_dispatch(), DispatchDevice::Cube(_))
    }

    /// Kept out of the pools that the activations come from, whose pages it would break up.
    pub fn zeros(&self, length: usize) -> Tensor<1> {
        self.device
            .memory_persistent_allocations((), |()| Tensor::zeros([length], (&self.device, self.dtype)))
    }

    /// Groups neighbours. A member that is larger than a bucket stays alone.
    pub fn buckets(&self, members: &[Member]) -> Vec<Range<usize>> {
        let [most_members, most_values] = match self.device.as_dispatch() {
            #[cfg(feature = "gpu")]
            DispatchDevice::Cube(device) if self.all_f32 => kernels::adamw::portable::bucket_limits(device),
            _ => [1, 0],
        };
        let (mut buckets, mut values) = (Vec::<Range<usize>>::new(), 0);
        for (index, member) in members.iter().enumerate() {
            values += member.length;
            match buckets.last_mut() {
                Some(bucket) if bucket.len() < most_members && values <= most_values => bucket.end += 1,
                _ => {
                    buckets.push(index..index + 1);
                    values = member.length;
                }
            }
        }
        buckets
    }

    /// Returns the gradients' norm too.
    #[cfg_attr(not(feature = "gpu"), expect(unused_variables, reason = "only a GPU's addresses matter"))]
    pub fn run(
        &self,
        adam: &AdamW,
        tensors: Tensors<AnyRank>,
        gradients: Vec<AnyRank>,
        owns_weights: bool,
    ) -> (Tensors<AnyRank>, Tensor<1>) {
        let listed = |tensors: Tensors<AnyRank>, gradients: Vec<AnyRank>| -> Vec<_> {
            tensors.into_list().into_iter().chain(gradients).map(Tensor::into_dispatch).collect()
        };
        let results = match self.device.as_dispatch() {
            DispatchDevice::Flex(_) if self.all_f32 => {
                untracked::on_cpu(listed(tensors, gradients), |list| {
                    on_list(adam, list, |tensors, gradients| {
                        kernels::adamw::cpu::update(adam, tensors, gradients)
                    })
                })
            }
            #[cfg(feature = "gpu")]
            DispatchDevice::Cube(_) if self.all_f32 => {
                let shapes = tensors.clone().into_list().into_iter().map(|tensor| tensor.shape());
                let specs = shapes
                    .chain([[1].into()])
                    .map(|shape| kernels::common::Spec::new(shape, DType::F32))
                    .collect();
                let adam = adam.clone();
                untracked::on_gpu("adamw", listed(tensors, gradients), specs, move |list| {
                    on_list(&adam, list, |tensors, gradients| {
                        kernels::adamw::portable::update(&adam, tensors, gradients, owns_weights)
                    })
                })
            }
            _ => return self.reference(adam, tensors, gradients),
        };
        let mut results = results.into_iter().map(Tensor::from_dispatch);
        (Tensors::from_list(adam, &mut results), results.next().expect("the norm comes last"))
    }

    /// Each bucket has one member.
    fn reference(
        &self,
        adam: &AdamW,
        tensors: Tensors<AnyRank>,
        gradients: Vec<AnyRank>,
    ) -> (Tensors<AnyRank>, Tensor<1>) {
        use burn::backend::{Dispatch, ops::FloatTensorOps};

        let flat = |tensor: AnyRank| -> Tensor<1> { tensor.cast(self.dtype).reshape([-1]) };
        let gradients: Vec<_> = gradients.into_iter().map(flat).collect();
        let norm =
            gradients.iter().map(squares).reduce(Tensor::add).expect("some weight is trainable").sqrt();
        let excess = adam.max_norm.map_or(norm.ones_like(), |most| (norm.clone() / most).clamp_min(1.0));
        let [beta_1, beta_2] = adam.betas.map(f64::from);
        let betas = Tensor::<1>::from_data([beta_1, beta_2], (&self.device, self.dtype));
        let or_old = |new: Tensor<1>, old: Tensor<1>| {
            old.mask_where(norm.clone().is_finite().expand(new.shape()), new)
        };
        let corrections = or_old((tensors.corrections.clone() - 1.0) * betas + 1.0, tensors.corrections);
        let unbiased = |moment: &Tensor<1>, index| moment.clone() / corrections.clone().narrow(0, index, 1);

        let members = zip(zip(tensors.weights, gradients), tensors.moments).enumerate();
        let updated = members.map(|(member, ((weight, gradient), [mean, square]))| {
            let (gradient, [rate, kept]) = (gradient / excess.clone(), adam.rate_and_kept(member));
            let mean = or_old(mean.clone() * beta_1 + gradient.clone() * (1.0 - beta_1), mean);
            let square = or_old(square.clone() * beta_2 + gradient.square() * (1.0 - beta_2), square);
            let change = unbiased(&mean, 0) / (unbiased(&square, 1).sqrt() + adam.epsilon);
            let (shape, dtype) = (weight.shape(), weight.dtype());
            let weight = or_old(flat(weight.clone()) * kept - change * rate, flat(weight)).cast(dtype);
            (Tensor::from_dispatch(Dispatch::float_reshape(weight.into_dispatch(), shape)), [mean, square])
        });
        let (weights, moments) = updated.unzip();
        (Tensors { corrections, weights, moments }, norm)
    }
}

/// An update from the tensors and then the gradients, to the tensors and then the norm.
fn on_list<T>(
    adam: &AdamW,
    list: Vec<T>,
    update: impl FnOnce(Tensors<T>, Vec<T>) -> (Tensors<T>, T),
) -> Vec<T> {
    let mut list = list.into_iter();
    let (tensors, norm) = update(Tensors::from_list(adam, &mut list), list.collect());
    tensors.into_list().into_iter().chain([norm]).collect()
}
