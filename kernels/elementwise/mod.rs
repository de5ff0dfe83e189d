//! The elementwise work between matrix products, fused into one pass over its tensors in each direction.
//!
//! A block writes a formula as arithmetic on [`Value`]s. That records a [`Program`], from which
//! [`derivative`] derives the backward. The CPU interprets both, and a GPU compiles each to a kernel.
//! The backward recomputes all that is neither an input nor a kept result. See `docs/formulas.md`.

pub mod cpu;
mod derivative;
#[cfg(feature = "gpu")]
pub mod gpu;
mod layout;
mod program;
mod value;

use std::{
    fmt::Debug,
    iter::{repeat, zip},
    sync::OnceLock,
};

use burn::{backend::TensorMetadata, tensor::DType};

pub use self::{
    layout::{Layout, Mark},
    program::{Binary, Node, Place, Program, Store, Unary},
    value::{Recorder, Value},
};
use crate::common::{Kernel, Spec};

/// What runs programs on one backend's tensors.
pub trait Runner<T>: Debug + Send + Sync {
    /// Returns a tensor for each store. The program loads every input, and there may be none.
    /// `beside` is some tensor on the device.
    fn run(&self, layout: &Layout, program: &Program, inputs: Vec<T>, beside: &T) -> Vec<T>;
}

/// A program as a differentiable function.
#[derive(Debug)]
pub struct FusedKernel<R> {
    layout: Layout,
    program: Program,
    /// Of the inputs.
    dtypes: Vec<DType>,
    runner: R,
    /// The inputs that any backward reads.
    read: OnceLock<Vec<usize>>,
}

impl<T: TensorMetadata, R: Runner<T>> Kernel<T> for FusedKernel<R> {
    fn saved(&self) -> Vec<Spec> {
        self.program.kept().map(|store| self.layout.spec(store.place, store.dtype)).collect()
    }

    fn keeps(&self, input: usize) -> bool {
        let read = self.read.get_or_init(|| {
            let program = derivative::backward(
                &self.program,
                self.layout.group,
                &self.dtypes,
                repeat(true),
                repeat(true),
            );
            program.only(&program.stores).1
        });
        read.contains(&input)
    }

    fn forward(&self, inputs: Vec<Option<T>>, save: bool) -> Vec<T> {
        let mut stores = self.program.stores.clone();
        stores.extend(self.program.kept().filter(|_| save));
        self.results(&self.program, &stores, &inputs)
    }

    fn backward(
        &self,
        mut inputs: Vec<Option<T>>,
        saved: Vec<T>,
        output_grads: Vec<Option<T>>,
        wanted: &[bool],
    ) -> Vec<Option<T>> {
        let given = output_grads.iter().map(Option::is_some);
        let program = derivative::backward(
            &self.program,
            self.layout.group,
            &self.dtypes,
            wanted.iter().copied(),
            given,
        );
        inputs.extend(output_grads.into_iter().chain(saved.into_iter().map(Some)));
        let mut grads = self.results(&program, &program.stores, &inputs).into_iter();
        wanted.iter().map(|&wanted| if wanted { grads.next() } else { None }).collect()
    }
}

impl<R> FusedKernel<R> {
    pub fn new(layout: &Layout, program: &Program, dtypes: Vec<DType>, runner: R) -> Self {
        Self { layout: layout.clone(), program: program.clone(), dtypes, runner, read: OnceLock::new() }
    }

    /// A result that repeats an input or another result shares its memory. So a value can be handed
    /// to two readers for nothing, and their gradients are then added inside the backward.
    fn results<T: TensorMetadata>(&self, program: &Program, stores: &[Store], inputs: &[Option<T>]) -> Vec<T>
    where
        R: Runner<T>,
    {
        let input = |index: usize| inputs[index].clone().expect("a program loads only what is present");
        let unchanged = |store: &Store| match (program.nodes[store.node], store.place) {
            (Node::Load(index, Place::Token), Place::Token) if !program.follows_sequences() => {
                Some(input(index)).filter(|input| input.dtype() == store.dtype)
            }
            _ => None,
        };
        let mut distinct = Vec::new();
        for store in stores {
            if unchanged(store).is_none() && !distinct.contains(store) {
                distinct.push(*store);
            }
        }
        let (needed, loaded) = program.only(&distinct);
        let beside =
            inputs.iter().flatten().next().expect("a forward has an input, and a backward a gradient");
        let computed = match distinct.is_empty() {
            true => Vec::new(),
            false => self.runner.run(&self.layout, &needed, loaded.into_iter().map(input).collect(), beside),
        };
        let find =
            |store| zip(&distinct, &computed).find(|(other, _)| *other == store).map(|(_, x)| x.clone());
        stores.iter().filter_map(|store| unchanged(store).or_else(|| find(store))).collect()
    }
}
