//! AdamW with a global clip of the gradients' norm.

pub mod cpu;
#[cfg(feature = "gpu")]
pub mod portable;

use std::{ops::Range, sync::Arc};

/// One update by AdamW, of gradients that are first clipped together. If their norm is not finite, it
/// changes nothing.
#[derive(Clone, Debug)]
pub struct AdamW {
    pub learning_rate: f32,
    pub betas: [f32; 2],
    pub epsilon: f32,
    pub max_norm: Option<f32>,
    pub members: Arc<[Member]>,
    /// The members whose moments lie end to end in one buffer.
    pub buckets: Arc<[Range<usize>]>,
}

/// A tensor in training.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Member {
    pub length: usize,
    /// Multiplies the learning rate.
    pub rate_factor: f32,
    pub weight_decay: f32,
}

impl AdamW {
    /// The member's learning rate, and the share of its weights that decay leaves.
    pub fn rate_and_kept(&self, member: usize) -> [f32; 2] {
        let Member { rate_factor, weight_decay, .. } = self.members[member];
        let rate = self.learning_rate * rate_factor;
        [rate, 1.0 - rate * weight_decay]
    }
}

/// What an update changes.
#[derive(Clone, Debug)]
pub struct Tensors<T> {
    /// `1 − βⁿ` after `n` steps, for both betas: the moments' bias corrections.
    pub corrections: T,
    /// For each member.
    pub weights: Vec<T>,
    /// The running means of the gradients and of their squares, for each bucket.
    pub moments: Vec<[T; 2]>,
}

impl<T> Tensors<T> {
    pub fn into_list(self) -> Vec<T> {
        [self.corrections].into_iter().chain(self.weights).chain(self.moments.into_iter().flatten()).collect()
    }

    /// Undoes [`into_list`](Self::into_list), taking only as many as the update has.
    pub fn from_list(update: &AdamW, list: &mut impl Iterator<Item = T>) -> Self {
        let mut next = || list.next().expect("the list holds every tensor of the update");
        Self {
            corrections: next(),
            weights: update.members.iter().map(|_| next()).collect(),
            moments: update.buckets.iter().map(|_| [next(), next()]).collect(),
        }
    }
}
