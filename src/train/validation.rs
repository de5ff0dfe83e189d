use std::{f64::consts::LN_2, fmt, slice};

use burn::{
    module::{Module, ModuleVisitor, Param},
    tensor::{DType, Tensor},
};

use super::{
    Batch, CrossEntropy, Task,
    carried::{Carried, kept},
    gradients::forward,
    stored::Array,
    total::squares,
};
use crate::{
    Error,
    data::Rows,
    models::{LanguageModel, ModelState},
};

const NAME: &str = "validate";

/// How well a model predicts held-out text. It serialises with `val_` before each name.
#[derive(Clone, Copy, Debug, PartialEq, serde::Serialize)]
#[non_exhaustive]
pub struct Validation {
    /// The mean cross-entropy of a token, in nats.
    #[serde(rename = "val_loss")]
    pub loss: f64,
    /// The cross-entropy of all tokens over their bytes, which compares across tokenizers.
    #[serde(rename = "val_bits_per_byte")]
    pub bits_per_byte: f64,
    /// The bytes of text that were predicted.
    #[serde(rename = "val_bytes")]
    pub bytes: u64,
    /// The tokens that were predicted, end tokens included. This is not serialised.
    #[serde(skip)]
    pub tokens: u64,
}

impl fmt::Display for Validation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:.3} bits per byte on {} held-out bytes", self.bits_per_byte, self.bytes)
    }
}

/// Evaluates the model on one step's rows after another, with a carried state where they continue.
///
/// A model with attention starts each window of a text afresh, or its cache would grow with the text. It still
/// reads a prompt and its answer whole. [`EvaluationConfig`](super::EvaluationConfig) reads whole texts too.
///
/// A model that has diverged gives an error.
pub fn validate(model: &LanguageModel, steps: impl IntoIterator<Item = Rows>) -> Result<Validation, Error> {
    let model = model.valid();
    let (device, mut evaluator) = (&model.devices()[0], Evaluator::new(NAME, &model));
    let has_attention = model.config().blocks.iter().any(|block| block.get().attention_channels() > 0);
    let (mut steps, goes_on) = (steps.into_iter().peekable(), |rows: &Rows| rows.continues().contains(&true));
    while let Some(rows) = steps.next() {
        // A state that nothing reads would only take memory.
        let stands_alone = !goes_on(&rows) && !steps.peek().is_some_and(goes_on);
        let restarts = stands_alone || has_attention && !rows.holds_records();
        let batch = Batch::from_rows(&rows, device);
        evaluator.add(&rows, &if restarts { batch.stateless() } else { batch })?;
    }
    let validation = evaluator.finish("steps")?;
    let diverged = |found: String| Err(Error::invalid(NAME, "model", found, "a lower learning rate"));
    if !validation.loss.is_finite() {
        return diverged(format!("has diverged: its validation loss is {}", validation.loss));
    }
    // A norm whose squares overflow gives zeros, and so a finite loss.
    let mut squares = Squares(Tensor::zeros([1], (device, DType::F32)));
    model.visit(&mut squares);
    if !Array::download(squares.0)?.values[0].is_finite() {
        return diverged("has diverged: the squares of its weights overflow".into());
    }
    Ok(validation)
}

/// Adds up the losses of a model without autodiff, and carries its state from batch to batch.
pub(super) struct Evaluator<'a> {
    context: &'static str,
    model: &'a LanguageModel,
    carried: Carried,
    nats: f64,
    tokens: u64,
    bytes: u64,
}

impl<'a> Evaluator<'a> {
    pub fn new(context: &'static str, model: &'a LanguageModel) -> Self {
        Self { context, model, carried: Carried::default(), nats: 0.0, tokens: 0, bytes: 0 }
    }

    /// `batch` has the tokens of `rows`.
    pub fn add(&mut self, rows: &Rows, batch: &Batch) -> Result<(), Error> {
        let inputs = batch.to_inputs();
        let start = self.carried.start(self.context, slice::from_ref(&inputs), 0)?;
        // The states of all documents in all layers would take more memory than the rest of the forward.
        let of_rows = |state| {
            let end = kept(&inputs, &ModelState::new(vec![state]), false);
            end.expect("only inputs that keep a state return one").blocks()[0].clone()
        };
        let (activations, end) = forward(self.model, &inputs, start.as_ref(), of_rows)?;
        let loss = Array::download(self.model.loss(&inputs, activations, CrossEntropy::new())?)?.values[0];
        self.carried.ends = Vec::from_iter(inputs.keeps_state().then_some(end));
        self.nats += f64::from(loss) * rows.counted_targets() as f64;
        self.tokens += rows.counted_targets() as u64;
        self.bytes += rows.bytes();
        Ok(())
    }

    /// An error calls the batches' source `argument`.
    pub fn finish(self, argument: &'static str) -> Result<Validation, Error> {
        let Self { nats, tokens, bytes, .. } = self;
        if tokens == 0 {
            return Err(Error::invalid(self.context, argument, "gave no target", "at least one"));
        }
        Ok(Validation {
            loss: nats / tokens as f64,
            bits_per_byte: nats / LN_2 / bytes as f64,
            bytes,
            tokens,
        })
    }
}

/// The sum of the squares of a module's weights. Burn would join hundreds of sums in one kernel, which takes half a
/// minute to compile, and for whose stack CUDA reserves half a gigabyte.
struct Squares(Tensor<1>);

impl ModuleVisitor for Squares {
    fn visit_float<const D: usize>(&mut self, param: &Param<Tensor<D>>) {
        // Half precision is for weights that are frozen as they were published.
        if param.dtype().size() >= size_of::<f32>() {
            self.0 = self.0.clone() + squares(&param.val()).cast(DType::F32);
        }
    }
}
