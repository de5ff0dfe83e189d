//! What the gated delta net and Kimi Delta Attention share.

use super::parts::Limits;
use crate::{Error, ops::Value};

pub(super) const L2_NORM_EPSILON: f64 = 1e-6;

#[derive(Clone, Copy)]
pub(super) struct Heads {
    pub keys: usize,
    pub values: usize,
    pub key_size: usize,
    pub value_size: usize,
}

impl Heads {
    /// The value heads cover `width` unless set, and there are as many key heads unless set.
    pub fn new(width: usize, [keys, values]: [Option<usize>; 2], [key_size, value_size]: [usize; 2]) -> Self {
        let values = values.unwrap_or(width.div_ceil(value_size.max(1)));
        Self { keys: keys.unwrap_or(values), values, key_size, value_size }
    }

    pub fn validate(self, limits: Limits) -> Result<(), Error> {
        limits.key_size("key_size", self.key_size)?;
        limits.value_size("value_size", self.value_size)?;
        limits.size("value_heads", self.values)?;
        limits.divides("key_heads", self.keys, self.values, "`value_heads`")?;
        limits.size("key_heads × key_size", self.keys * self.key_size)?;
        limits.size("value_heads × value_size", self.values * self.value_size)
    }

    /// The heads and the head size of `q`, `k` and `v`.
    pub fn qkv_parts(self) -> [(usize, usize); 3] {
        [(self.keys, self.key_size), (self.keys, self.key_size), (self.values, self.value_size)]
    }

    /// Of one sequence's state.
    pub fn recurrent_dims(self) -> [usize; 3] {
        [self.values, self.key_size, self.value_size]
    }
}

/// The strength of the write, which runs to 2 if a step may reflect the state.
pub(super) fn strength(logit: Value<'_>, negative_eigenvalues: bool) -> Value<'_> {
    logit.sigmoid() * if negative_eigenvalues { 2.0 } else { 1.0 }
}
