//! Runs a stretch of arithmetic between matrix products as one differentiable operation.

use std::{cell::RefCell, sync::Arc};

use burn::{
    backend::{DispatchDevice, DispatchTensor, TensorMetadata},
    tensor::{Bool, DType, Device, Tensor, TensorData},
};

use super::{
    Path,
    backend::{AnyKernel, apply_all},
    reference,
};
use crate::kernels::{
    Sequences,
    cpu::Interpreter,
    formula::{Layout, Place, Program, Recorder, Store, Stretch, Value},
    warn_once,
};

/// Gathers up to eight tensors, and what is to be computed from them. The first is one of tokens.
///
/// Tensors of tokens are all `[batch, time, channels]`. Weights are all `[channels]`, or all as long as a group.
pub(crate) struct Formula {
    /// Of the module, for warnings.
    name: &'static str,
    sequences: Sequences,
    group: usize,
    /// What the arithmetic is done in.
    wide_dtype: DType,
    is_reference: bool,
    recorder: Recorder,
    inputs: RefCell<Vec<DispatchTensor>>,
}

impl Formula {
    /// Any path but the reference stands for the device's own kernels.
    pub fn new(name: &'static str, sequences: Sequences, wide_dtype: DType, path: Option<Path>) -> Self {
        let (recorder, inputs) = Default::default();
        Self {
            name,
            sequences,
            group: 1,
            wide_dtype,
            is_reference: path == Some(Path::Reference),
            recorder,
            inputs,
        }
    }

    /// Sets how many neighbouring channels each [`Value::sum`] covers.
    pub fn in_groups(self, group: usize) -> Self {
        Self { group, ..self }
    }

    pub fn tokens(&self, x: Tensor<3>) -> Value<'_> {
        self.recorder.load(self.add(x), Place::Token)
    }

    /// Returns `x`, and `x` one token earlier. Before a sequence, that is its row of `state`, which is
    /// `[sequences, 1, channels]`, or 0. Padding reads as 0. The results must be linear in the earlier token.
    pub fn tokens_and_previous(&self, x: Tensor<3>, state: Option<Tensor<3>>) -> [Value<'_>; 2] {
        let input = self.add(x);
        let [x, previous] = [Place::Token, Place::Previous].map(|place| self.recorder.load(input, place));
        [x, state.map_or(previous, |state| previous + self.recorder.load(self.add(state), Place::First))]
    }

    pub fn weights(&self, weights: Tensor<1>) -> Value<'_> {
        let weights =
            if weights.dtype() == self.wide_dtype { weights } else { weights.cast(self.wide_dtype) };
        self.recorder.load(self.add(weights), Place::Channel)
    }

    /// Returns a tensor of tokens for each result. One that is listed twice, or is an input, costs nothing,
    /// and saves Burn from adding up the gradients of its readers.
    pub fn run<const N: usize>(&self, results: [Store; N]) -> [Tensor<3>; N] {
        let mut results = self.run_all(results.into()).into_iter();
        std::array::from_fn(|_| results.next().expect("each store gives a tensor"))
    }

    /// Also returns `last` at each sequence's last token, or its row of `state` if it is empty.
    pub fn run_with_state<const N: usize>(
        &self,
        results: [Store; N],
        last: Value,
        state: Option<Tensor<3>>,
    ) -> ([Tensor<3>; N], Tensor<3>) {
        let stores = results.into_iter().chain([last.stored_at(Place::Last, self.wide_dtype)]);
        let mut results = self.run_all(stores.collect());
        let mut last = results.pop().expect("each store gives a tensor");
        if let Some(state) = state.filter(|_| self.sequences.has_empty()) {
            let is_empty = Vec::from_iter(self.sequences.spans().map(|span| span.is_empty()));
            let is_empty = TensorData::new(is_empty, [self.sequences.count(), 1, 1]);
            let is_empty = Tensor::<3, Bool>::from_data(is_empty, &state.device()).expand(state.dims());
            last = last.mask_where(is_empty, state);
        }
        (results.try_into().expect("each store gives a tensor"), last)
    }

    fn add<const D: usize>(&self, tensor: Tensor<D>) -> usize {
        let mut inputs = self.inputs.borrow_mut();
        inputs.push(tensor.into_dispatch());
        inputs.len() - 1
    }

    fn run_all(&self, stores: Vec<Store>) -> Vec<Tensor<3>> {
        let (program, inputs) = (self.recorder.program(stores), self.inputs.take());
        let first = Tensor::<3>::from_dispatch(inputs[0].clone());
        let [_, _, channels] = first.dims();
        let period =
            inputs.iter().find(|input| input.rank() == 1).map_or(channels, |weights| weights.shape()[0]);
        let layout = Layout { sequences: self.sequences.clone(), channels, group: self.group, period };
        // The kernels do not check their indices.
        assert!(channels.is_multiple_of(self.group) && [channels, self.group].contains(&period));
        for (index, input) in inputs.iter().enumerate() {
            assert_eq!(input.shape(), layout.spec(program.place_of(index), input.dtype()).shape);
        }

        if !self.is_reference {
            match self.kernel(&layout, &program, &inputs, &first.device()) {
                Ok(kernel) => {
                    let specs =
                        program.stores.iter().map(|store| layout.spec(store.place, store.dtype)).collect();
                    let results = apply_all(kernel, inputs.into_iter().map(Some).collect(), specs);
                    return results.into_iter().map(Tensor::from_dispatch).collect();
                }
                Err(reason) => {
                    warn_once(format!("a stretch of {} takes the reference path ({reason})", self.name))
                }
            }
        }
        reference::formula::run(&layout, &program, &inputs, self.wide_dtype)
    }

    fn kernel(
        &self,
        layout: &Layout,
        program: &Program,
        inputs: &[DispatchTensor],
        device: &Device,
    ) -> Result<AnyKernel, String> {
        let dtypes: Vec<_> = inputs.iter().map(TensorMetadata::dtype).collect();
        Ok(match device.clone().without_autodiff().as_dispatch() {
            DispatchDevice::Flex(_) => AnyKernel::Flex(match self.wide_dtype {
                DType::F64 => Arc::new(Stretch::new(layout, program, dtypes, Interpreter::<f64>::default())),
                _ => Arc::new(Stretch::new(layout, program, dtypes, Interpreter::<f32>::default())),
            }),
            #[cfg(feature = "gpu")]
            DispatchDevice::Cube(device) => {
                let compiler =
                    crate::kernels::formula::gpu::Compiler::plan(layout, program, &dtypes, device)?;
                AnyKernel::Cube(Arc::new(Stretch::new(layout, program, dtypes, compiler)))
            }
            _ => return Err("this build has no kernels for this backend".into()),
        })
    }
}
