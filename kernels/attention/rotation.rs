//! Rotary positions.

use super::Spans;
use crate::common::{Kernel, Spec};

/// Turns channels `i` and `i + pairs` of each head of a `[batch, time, heads, size]` tensor by the
/// token's position times `theta^(−i / pairs)`. Padding becomes zero.
#[derive(Clone, Debug)]
pub struct Rotation {
    pub spans: Spans,
    pub pairs: usize,
    pub theta: f64,
}

impl Rotation {
    /// The radians from one position to the next, for each pair.
    pub fn frequencies(&self) -> impl Iterator<Item = f64> {
        (0..self.pairs).map(|pair| self.theta.powf(-(pair as f64) / self.pairs as f64))
    }
}

/// A backend's tensor.
pub trait Rotatable {
    /// A `sign` of −1 turns the other way.
    fn rotated(self, rotation: &Rotation, sign: f32) -> Self;
}

impl<T: Rotatable> Kernel<T> for Rotation {
    fn saved(&self) -> Vec<Spec> {
        Vec::new()
    }

    fn keeps(&self, _: usize) -> bool {
        false
    }

    fn forward(&self, inputs: Vec<Option<T>>, _: bool) -> Vec<T> {
        inputs.into_iter().flatten().map(|x| x.rotated(self, 1.0)).collect()
    }

    fn backward(&self, _: Vec<Option<T>>, _: Vec<T>, grads: Vec<Option<T>>, _: &[bool]) -> Vec<Option<T>> {
        grads.into_iter().map(|grad| Some(grad?.rotated(self, -1.0))).collect()
    }
}
