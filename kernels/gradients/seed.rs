use crate::common::{Kernel, Spec};

/// Starts a backward from given gradients, launching nothing. The inputs are a stand-in for the
/// loss, which is also the result, and then pairs of a tensor and its gradient.
#[derive(Debug)]
pub struct Seed;

impl<T> Kernel<T> for Seed {
    fn saved(&self) -> Vec<Spec> {
        Vec::new()
    }

    fn forward(&self, inputs: Vec<Option<T>>, _: bool) -> Vec<T> {
        inputs.into_iter().flatten().take(1).collect()
    }

    fn backward(
        &self,
        mut inputs: Vec<Option<T>>,
        _: Vec<T>,
        _: Vec<Option<T>>,
        _: &[bool],
    ) -> Vec<Option<T>> {
        // Each gradient moves to the place before it.
        inputs.rotate_left(1);
        inputs
    }
}
