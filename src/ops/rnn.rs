use burn::tensor::Tensor;
use kernels::rnn::Problem;

use super::{
    Call, Cell,
    arguments::{Arguments, Checked},
};
use crate::Error;

const OP: &str = "rnn";

/// What [`rnn`] needs.
///
/// The last axis of both tensors has `directions × gates × hidden_size` channels, nested in that
/// order, for 1 or 2 directions and the cell's [`gates`](Cell::gates).
#[derive(Clone, Debug)]
pub struct RnnInputs {
    /// The step.
    pub cell: Cell,
    /// The input, already projected and with its own bias: `[batch, time, channels]`.
    pub x: Tensor<3>,
    /// What multiplies the state: `[hidden_size, channels]`.
    pub weight: Tensor<2>,
}

/// Marks a [`Call`] of [`rnn`].
#[derive(Clone, Debug)]
pub struct Rnn {
    inputs: RnnInputs,
    bias: Option<Tensor<1>>,
}

/// The time loop of a GRU or an Elman network. Each token takes the state through one step of a
/// [`Cell`], and its output is the new state.
///
/// A second direction has weights and a state of its own, and runs from each sequence's last token
/// to its first.
///
/// # Shapes
///
/// - output: `[batch, time, directions × hidden_size]`
/// - state: `[sequences, directions, hidden_size]`
///
/// ```
/// use burn::tensor::{Device, Tensor};
/// use burn_recurrent::ops::{Cell, RnnInputs, rnn};
///
/// let device = Device::flex();
/// let (x, weight) = (Tensor::ones([1, 3, 1], &device), Tensor::full([1, 1], 2.0, &device));
/// let (output, _) = rnn(RnnInputs { cell: Cell::Relu, x, weight }).run()?;
/// assert!(output.into_data().iter::<f32>().eq([1.0, 3.0, 7.0]));
/// # Ok::<(), burn_recurrent::Error>(())
/// ```
pub fn rnn(inputs: RnnInputs) -> Call<Rnn, 3> {
    Call::new(Rnn { inputs, bias: None }, check)
}

impl Call<Rnn, 3> {
    /// Adds a `[channels]` bias to the state's product with the weight.
    pub fn with_bias(mut self, bias: impl Into<Option<Tensor<1>>>) -> Self {
        self.op.bias = bias.into();
        self
    }
}

fn check(call: &Call<Rnn, 3>) -> Result<Checked, Error> {
    let Rnn { inputs: RnnInputs { cell, x, weight }, bias } = &call.op;
    let mut arguments = Arguments::new(OP, "x", x, call.documents.as_ref())?;
    let (dims @ [hidden, channels], gates) = (weight.dims(), cell.gates());
    let Some(directions) = (1..=2).find(|count| hidden > 0 && count * gates * hidden == channels) else {
        let needed = format!("[hidden_size, directions × {gates} × hidden_size], for 1 or 2 directions");
        return Err(Error::invalid(OP, "weight", format!("has shape {dims:?}"), needed));
    };
    let [batch, time, _] = x.dims();
    arguments.activation("x", x, [batch, time, channels])?;
    arguments.wide("weight", Some(weight), &dims)?;
    arguments.wide("bias", bias.as_ref(), &[channels])?;
    let problem = Problem {
        cell: *cell,
        sequences: arguments.sequences(),
        directions,
        hidden_size: hidden,
        dtype: arguments.dtype(),
    };
    arguments.finish(problem, call.state.as_ref())
}
