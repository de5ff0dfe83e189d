//! Elementwise arithmetic between matrix products, fused into one differentiable operation.

mod checks;
mod value;

use std::{cell::RefCell, fmt, ptr};

use burn::{
    backend::{DispatchDevice, DispatchTensor, TensorMetadata},
    nn::Linear,
    tensor::{DType, Device, Tensor},
};
use kernels::{
    common::{Sequences, warn_once},
    elementwise::{Layout, Place, Program, Recorder, cpu},
};

pub use self::value::{Stored, Value};
use super::{
    Path,
    backend::{AnyKernel, apply_all},
    empty_flags, reference,
};
use crate::Error;

/// Arithmetic on each channel of each token, with sums over groups of channels. It runs as one kernel, and
/// derives its own backward. [`Pass::formula`](crate::blocks::parts::Pass::formula) starts one.
///
/// [`tokens`](Self::tokens) and [`weights`](Self::weights) turn up to eight tensors into [`Value`]s, whose
/// operators only record. [`run`](Self::run) checks the tensors and computes the results, in the pass's wide
/// dtype. Only loads and stores round. Padding is computed like any other token.
///
/// ```
/// use burn::tensor::{DType, Device, Tensor};
/// use burn_recurrent::blocks::parts::Setup;
///
/// let device = Device::flex();
/// let x = Tensor::from_data([[[3.0, 4.0, 0.0, 2.0]]], &device);
/// let pass = Setup::new("UnitHeads", 4, device).begin(&x, None)?;
///
/// let formula = pass.formula().in_groups(2);
/// let x = formula.tokens(x);
/// let [unit] = formula.run([(x * x.square().sum().inverse_root()).stored(DType::F32)])?;
/// assert!((unit.sum().into_scalar::<f32>() - (0.6 + 0.8 + 1.0)).abs() < 1e-5);
/// # Ok::<(), burn_recurrent::Error>(())
/// ```
///
/// # Shapes
///
/// - tokens and results: all `[batch, time, channels]`, with the pass's batch and time
/// - groups and stored sums: `[batch, time, channels / group]`
/// - weights: all `[channels]`, or all `[group]` to be shared by the groups
pub struct Formula {
    /// Of the module, for errors and warnings.
    name: &'static str,
    sequences: Sequences,
    device: Device,
    group: usize,
    /// What the arithmetic is done in.
    wide_dtype: DType,
    is_reference: bool,
    recorder: Recorder,
    inputs: RefCell<Vec<DispatchTensor>>,
    /// The first mistake in recording. An operator cannot return it, so `run` does.
    fault: RefCell<Option<Error>>,
}

impl Formula {
    /// Any path but the reference stands for the device's own kernels.
    pub(crate) fn new(
        name: &'static str,
        sequences: Sequences,
        device: Device,
        wide_dtype: DType,
        path: Option<Path>,
    ) -> Self {
        let (recorder, inputs, fault) = Default::default();
        let (device, is_reference) = (device.without_autodiff(), path == Some(Path::Reference));
        Self { name, sequences, device, group: 1, wide_dtype, is_reference, recorder, inputs, fault }
    }

    /// Sets how many neighbouring channels each [`Value::sum`] covers, such as those of a head. The default is 1.
    pub fn in_groups(self, group: usize) -> Self {
        Self { group, ..self }
    }

    /// Reads a tensor with a row for each token.
    pub fn tokens(&self, x: Tensor<3>) -> Value<'_> {
        self.load(self.add(x), Place::Token)
    }

    /// Reads a tensor with a number for each [group](Self::in_groups) of each token, such as a gate for each head.
    /// Every channel of a group gets its number.
    pub fn groups(&self, x: Tensor<3>) -> Value<'_> {
        let x = if x.dtype() == self.wide_dtype { x } else { x.cast(self.wide_dtype) };
        self.load(self.add(x), Place::Group)
    }

    /// Reads a vector that is the same for every token.
    pub fn weights(&self, weights: Tensor<1>) -> Value<'_> {
        let weights =
            if weights.dtype() == self.wide_dtype { weights } else { weights.cast(self.wide_dtype) };
        self.load(self.add(weights), Place::Channel)
    }

    /// Reads the result of [`Pass::project_without_bias`](crate::blocks::parts::Pass::project_without_bias),
    /// and adds the layer's bias if it has one.
    pub fn with_bias(&self, product: Tensor<3>, layer: &Linear) -> Value<'_> {
        layer.bias.iter().fold(self.tokens(product), |sum, bias| sum + self.weights(bias.val()))
    }

    /// Returns a tensor of tokens for each result. A formula runs once.
    ///
    /// A result that is listed twice, or is an input, shares that memory. Handing a value to two readers in
    /// this way adds their gradients inside the formula's backward.
    pub fn run<const N: usize>(&self, results: [Stored; N]) -> Result<[Tensor<3>; N], Error> {
        Ok(self.run_all(&results)?.try_into().expect("each result gives a tensor"))
    }

    /// Returns `x`, and `x` one token earlier. Before a sequence, that is its row of `state`, which is
    /// `[sequences, 1, channels]`, or 0. Padding reads as 0. The results must be linear in the earlier token.
    pub(crate) fn tokens_and_previous(&self, x: Tensor<3>, state: Option<Tensor<3>>) -> [Value<'_>; 2] {
        let input = self.add(x);
        let [x, previous] = [Place::Token, Place::Previous].map(|place| self.load(input, place));
        [x, state.map_or(previous, |state| previous + self.load(self.add(state), Place::First))]
    }

    /// Also returns `last` at each sequence's last token, or its row of `state` if it is empty.
    pub(crate) fn run_with_state<'f, const N: usize>(
        &self,
        results: [Stored<'f>; N],
        last: Value<'f>,
        state: Option<Tensor<3>>,
    ) -> Result<([Tensor<3>; N], Tensor<3>), Error> {
        let stores = results.into_iter().chain([last.stored_at(Place::Last, self.wide_dtype)]);
        let mut results = self.run_all(&Vec::from_iter(stores))?;
        let mut last = results.pop().expect("each result gives a tensor");
        if let Some(state) = state.filter(|_| self.sequences.has_empty()) {
            let is_empty =
                empty_flags(&self.sequences, &self.device).reshape([-1, 1, 1]).expand(state.dims());
            last = last.mask_where(is_empty, state);
        }
        Ok((results.try_into().expect("each result gives a tensor"), last))
    }

    /// The program of a function of `N` tensors of tokens, for another kernel to run, unless this formula
    /// must take the reference path.
    #[cfg(feature = "cuda")]
    pub(crate) fn program_of<'f, const N: usize>(
        &'f self,
        function: impl FnOnce([Value<'f>; N]) -> Stored<'f>,
    ) -> Option<Program> {
        let result = function(std::array::from_fn(|input| self.load(input, Place::Token)));
        (!self.is_reference).then(|| self.recorder.program(vec![result.store]))
    }

    /// Whether a function of `N` tensors of tokens sums over channels. This formula is used up by asking.
    pub(crate) fn has_sums_in<'f, const N: usize>(
        &'f self,
        function: impl FnOnce([Value<'f>; N]) -> Value<'f>,
    ) -> bool {
        function(std::array::from_fn(|input| self.load(input, Place::Token)));
        self.recorder.program(Vec::new()).has_sums()
    }

    pub(crate) fn group(&self) -> usize {
        self.group
    }

    /// Has `run` return an error, unless an earlier one is waiting.
    pub(crate) fn refuse(&self, argument: &'static str, found: impl Into<String>, needed: impl Into<String>) {
        self.fault.borrow_mut().get_or_insert_with(|| Error::invalid(self.name, argument, found, needed));
    }

    fn refuse_foreign_value(&self) {
        self.refuse("formula", "uses a value of another formula", "to read all of its tensors itself");
    }

    fn load(&self, input: usize, place: Place) -> Value<'_> {
        Value { formula: self, node: self.recorder.load(input, place) }
    }

    fn add<const D: usize>(&self, tensor: Tensor<D>) -> usize {
        let mut inputs = self.inputs.borrow_mut();
        inputs.push(tensor.into_dispatch());
        inputs.len() - 1
    }

    /// [`run`](Self::run), for any number of results.
    pub(crate) fn run_all(&self, results: &[Stored]) -> Result<Vec<Tensor<3>>, Error> {
        if results.iter().any(|result| !ptr::eq(result.formula, self)) {
            self.refuse_foreign_value();
        }
        self.fault.borrow().clone().map_or(Ok(()), Err)?;
        // The formula lets go of its inputs here, so that they need not outlive the call.
        self.refuse("formula", "has run already", "all of its results in one call");
        let program = self.recorder.program(results.iter().map(|result| result.store).collect());
        let inputs = self.inputs.take();
        let layout = self.checked_layout(&program, &inputs)?;

        if !self.is_reference {
            match self.kernel(&layout, &program, &inputs) {
                Ok(kernel) => {
                    let specs =
                        program.stores.iter().map(|store| layout.spec(store.place, store.dtype)).collect();
                    let results = apply_all(kernel, inputs.into_iter().map(Some).collect(), specs);
                    return Ok(results.into_iter().map(Tensor::from_dispatch).collect());
                }
                Err(reason) => {
                    warn_once(format!("a formula of {} takes the reference path ({reason})", self.name))
                }
            }
        }
        Ok(reference::formula::run(&layout, &program, &inputs, self.wide_dtype))
    }

    fn kernel(
        &self,
        layout: &Layout,
        program: &Program,
        inputs: &[DispatchTensor],
    ) -> Result<AnyKernel, String> {
        let dtypes: Vec<_> = inputs.iter().map(TensorMetadata::dtype).collect();
        Ok(match self.device.as_dispatch() {
            DispatchDevice::Flex(_) => AnyKernel::Flex(cpu::kernel(layout, program, dtypes, self.wide_dtype)),
            #[cfg(feature = "gpu")]
            DispatchDevice::Cube(device) => {
                let compiler = kernels::elementwise::gpu::Compiler::plan(layout, program, &dtypes, device)?;
                let kernel = kernels::elementwise::FusedKernel::new(layout, program, dtypes, compiler);
                AnyKernel::Cube(std::sync::Arc::new(kernel))
            }
            _ => return Err("this build has no kernels for this backend".into()),
        })
    }
}

impl fmt::Debug for Formula {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Formula")
            .field("name", &self.name)
            .field("group", &self.group)
            .finish_non_exhaustive()
    }
}
