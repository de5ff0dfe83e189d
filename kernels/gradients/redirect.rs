use crate::common::{Kernel, Spec};

/// Gives its second input as the result, and that result's gradient to its first input. It launches and keeps nothing.
#[derive(Debug)]
pub struct Redirect;

impl<T> Kernel<T> for Redirect {
    fn saved(&self) -> Vec<Spec> {
        Vec::new()
    }

    fn keeps(&self, _: usize) -> bool {
        false
    }

    fn forward(&self, inputs: Vec<Option<T>>, _: bool) -> Vec<T> {
        inputs.into_iter().flatten().skip(1).collect()
    }

    fn backward(&self, _: Vec<Option<T>>, _: Vec<T>, grads: Vec<Option<T>>, _: &[bool]) -> Vec<Option<T>> {
        grads.into_iter().chain([None]).collect()
    }
}
