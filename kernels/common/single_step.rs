//! Gives a call of one token for each sequence a forward of its own, where no backward follows.

use std::{fmt::Debug, sync::Arc};

use super::{Kernel, Sequences, Spec};

/// The forward of a [`Kernel`], for one token in each sequence.
pub trait SingleStep<T>: Debug + Send + Sync + 'static {
    /// What the log calls it.
    const NAME: &str;

    fn step(&self, inputs: Vec<Option<T>>) -> Vec<T>;
}

pub fn is_single_step(sequences: &Sequences) -> bool {
    sequences.time == 1 && !sequences.is_packed()
}

/// `whole`, but for a forward that saves nothing, which is left to `step` if there is one.
pub fn with_single_step<T: 'static>(
    whole: Arc<dyn Kernel<T>>,
    step: Option<impl SingleStep<T>>,
) -> Arc<dyn Kernel<T>> {
    match step {
        Some(step) => Arc::new(Either { whole, step: ForwardOnly(step) }),
        None => whole,
    }
}

/// A kernel that has a single step of its own.
pub fn stepping<T: 'static, K>(sequences: &Sequences, new: impl Fn() -> K) -> Arc<dyn Kernel<T>>
where
    K: Kernel<T> + SingleStep<T>,
{
    with_single_step(Arc::new(new()), is_single_step(sequences).then(new))
}

/// A single step as a kernel for inputs that take no gradient.
pub fn forward_only<T: 'static>(step: impl SingleStep<T>) -> Arc<dyn Kernel<T>> {
    Arc::new(ForwardOnly(step))
}

#[derive(Debug)]
struct ForwardOnly<S>(S);

impl<T, S: SingleStep<T>> Kernel<T> for ForwardOnly<S> {
    fn saved(&self) -> Vec<Spec> {
        Vec::new()
    }

    fn forward(&self, inputs: Vec<Option<T>>, _: bool) -> Vec<T> {
        log::trace!("single-step kernel: {}", S::NAME);
        self.0.step(inputs)
    }

    fn backward(&self, _: Vec<Option<T>>, _: Vec<T>, _: Vec<Option<T>>, _: &[bool]) -> Vec<Option<T>> {
        unreachable!("no input takes a gradient")
    }
}

struct Either<T, S> {
    whole: Arc<dyn Kernel<T>>,
    step: ForwardOnly<S>,
}

impl<T, S: Debug> Debug for Either<T, S> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_tuple("Either").field(&self.whole).field(&self.step).finish()
    }
}

impl<T, S: SingleStep<T>> Kernel<T> for Either<T, S> {
    fn saved(&self) -> Vec<Spec> {
        self.whole.saved()
    }

    fn keeps(&self, input: usize) -> bool {
        self.whole.keeps(input)
    }

    fn forward(&self, inputs: Vec<Option<T>>, save: bool) -> Vec<T> {
        if save {
            return self.whole.forward(inputs, true);
        }
        self.step.forward(inputs, false)
    }

    fn backward(
        &self,
        inputs: Vec<Option<T>>,
        saved: Vec<T>,
        output_grads: Vec<Option<T>>,
        wanted: &[bool],
    ) -> Vec<Option<T>> {
        self.whole.backward(inputs, saved, output_grads, wanted)
    }
}
