use std::ops::Range;

use rand::{RngExt, SeedableRng, rngs::StdRng};
use rand_distr::StandardNormal;

use super::Array;

/// A seeded source of arrays. Burn's own generator is shared by all the tests that run at once.
pub struct Random(StdRng);

impl Random {
    pub fn new(seed: u64) -> Self {
        Self(StdRng::seed_from_u64(seed))
    }

    pub fn normal(&mut self, shape: &[usize]) -> Array {
        Array::full(shape, 0.0).map(|_| self.0.sample::<f32, _>(StandardNormal).into())
    }

    pub fn uniform(&mut self, shape: &[usize], range: Range<f32>) -> Array {
        Array::full(shape, 0.0).map(|_| self.0.random_range(range.clone()).into())
    }
}
