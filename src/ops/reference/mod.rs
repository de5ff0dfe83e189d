//! The ops in Burn's tensor operations, differentiated by Burn. The kernels are tested against
//! this, so it shares no arithmetic with them.

pub(super) mod attention;
mod cell;
mod equations;
pub(super) mod formula;

use std::iter::zip;

use burn::{backend::DispatchTensor, tensor::Tensor};
use kernels::{
    common::{Sequences, Spec},
    recurrence::{HeadMapping, Operation, Problem},
};

use super::{Mamba3Inputs, Mamba3State};

/// Returns the output and the final state. All of `inputs` have the problem's wide dtype.
pub(super) fn recurrence(problem: &Problem, inputs: Vec<Option<DispatchTensor>>) -> [DispatchTensor; 2] {
    let mut inputs = Inputs(inputs.into_iter());
    let layout = Layout { sequences: &problem.sequences, output: problem.output(), state: problem.state() };
    let for_value_heads = |keys| for_value_heads(problem, keys);

    let (output, state) = match problem.operation {
        Operation::Wkv7 { .. } => {
            let tokens = std::array::from_fn(|_| inputs.next());
            each_sequence(layout, tokens, inputs.optional(), equations::wkv7)
        }
        Operation::GatedDelta { scale, l2_norm_epsilon } => {
            let [q, k] = [inputs.next(), inputs.next()].map(|x| match l2_norm_epsilon {
                Some(epsilon) => for_value_heads(equations::l2_norm(x, epsilon)),
                None => for_value_heads(x),
            });
            let tokens = [q * scale, k, inputs.next(), inputs.gate(), inputs.gate()];
            each_sequence(layout, tokens, inputs.optional(), equations::gated_delta)
        }
        Operation::Kda { scale, l2_norm_epsilon } => {
            let [q, k] = [inputs.next(), inputs.next()].map(for_value_heads);
            let tokens = [q, k, inputs.next(), inputs.next(), inputs.gate()];
            each_sequence(layout, tokens, inputs.optional(), |[q, k, v, g, beta], state| {
                let [q, k] = [q, k].map(|x| l2_norm_epsilon.into_iter().fold(x, equations::l2_norm));
                equations::gated_delta([q * scale, k, v, g, beta], state)
            })
        }
        Operation::Ssd => {
            let per_head = |x: Tensor<1>| x.reshape([1, 1, problem.value_heads, 1]);
            let (x, dt, a) = (inputs.next(), inputs.gate(), per_head(inputs.next()));
            let [b, c] = [inputs.next(), inputs.next()].map(for_value_heads);
            let skip = inputs.optional().map(per_head);
            each_sequence(layout, [x, dt, b, c], inputs.optional(), |[x, dt, b, c], state| {
                let (y, state) =
                    equations::ssd([x.clone(), dt.clone(), dt * a.clone(), b, c], state.swap_dims(2, 3));
                (skip.iter().fold(y, |y, skip| y + skip.clone() * x.clone()), state.swap_dims(2, 3))
            })
        }
        Operation::GatedLinear => {
            unreachable!("only Mamba-3's kernels take it, and that has equations of its own")
        }
    };
    [output.into_dispatch(), state.into_dispatch()]
}

/// `problem` has the call's sizes. All tensors have its wide dtype.
pub(super) fn mamba3(
    problem: &Problem,
    inputs: Mamba3Inputs,
    skip: Option<Tensor<1>>,
    start: Mamba3State,
) -> (Tensor<4>, Mamba3State) {
    let Mamba3Inputs { x, g, dt, trap, theta, b, c, b_bias, c_bias } = inputs;
    let (&Problem { value_heads: heads, key_size, value_size, .. }, count) =
        (problem, problem.sequences.count());
    let widths = [value_size * key_size, theta.dims()[2], key_size, value_size];
    let parts = [start.recurrent.map(|m| m.flatten(2, 3)), start.angle, start.key, start.value];
    let or_zeros = |(part, width): (Option<Tensor<3>>, usize)| {
        part.unwrap_or_else(|| Tensor::zeros([count, heads, width], (&x.device(), x.dtype())))
    };
    let state = Tensor::cat(zip(parts, widths).map(or_zeros).collect(), 2).unsqueeze_dim::<4>(2);

    let layout = Layout {
        sequences: &problem.sequences,
        output: problem.output(),
        state: Spec::new(state.dims(), x.dtype()),
    };
    let [g, dt, trap] = [g, dt, trap].map(|gate| gate.unsqueeze_dim(3));
    let [theta, b, c] = [theta.unsqueeze_dim(2), b, c].map(|x| for_value_heads(problem, x));
    let (output, end) = each_sequence(
        layout,
        [x, g, dt, trap, theta, b, c],
        Some(state),
        |[x, g, dt, trap, theta, b, c], state| {
            let [b, c] = [b + b_bias.clone().unsqueeze(), c + c_bias.clone().unsqueeze()];
            let (y, state) = equations::mamba3([x.clone(), g, dt, trap, theta, b, c], state);
            (skip.iter().fold(y, |y, skip| y + skip.clone().reshape([1, 1, heads, 1]) * x.clone()), state)
        },
    );
    let mut parts = end.squeeze_dim::<3>(2).split_with_sizes(widths.into(), 2).into_iter();
    let recurrent = parts.next().map(|m| m.reshape([count, heads, value_size, key_size]));
    (output, Mamba3State { recurrent, angle: parts.next(), key: parts.next(), value: parts.next() })
}

/// Each value head's copy of its key head's vector.
fn for_value_heads(problem: &Problem, keys: Tensor<4>) -> Tensor<4> {
    let [batch, time, key_heads, size] = keys.dims();
    let group = problem.value_heads / key_heads;
    let copies: Tensor<5> = match problem.head_mapping {
        HeadMapping::Consecutive => keys.unsqueeze_dim::<5>(3).expand([batch, time, key_heads, group, size]),
        HeadMapping::Cyclic => keys.unsqueeze_dim::<5>(2).expand([batch, time, group, key_heads, size]),
        other => unreachable!("{other:?} has no reference"),
    };
    copies.reshape([batch, time, problem.value_heads, size])
}

/// As [`recurrence`], for the causal convolution.
pub(super) fn conv(
    problem: &kernels::conv::Problem,
    inputs: Vec<Option<DispatchTensor>>,
) -> [DispatchTensor; 2] {
    let mut inputs = Inputs(inputs.into_iter());
    let layout = Layout { sequences: &problem.sequences, output: problem.output(), state: problem.state() };
    let (x, weight, bias) = (inputs.next(), inputs.next(), inputs.optional());
    let (output, state) = each_sequence(layout, [x], inputs.optional(), |[x], history| {
        equations::causal_conv(x, history, &weight, bias.as_ref(), problem.silu)
    });
    [output.into_dispatch(), state.into_dispatch()]
}

/// As [`recurrence`], for the GRU and the Elman network.
pub(super) fn rnn(
    problem: &kernels::rnn::Problem,
    inputs: Vec<Option<DispatchTensor>>,
) -> [DispatchTensor; 2] {
    let mut inputs = Inputs(inputs.into_iter());
    let layout = Layout { sequences: &problem.sequences, output: problem.output(), state: problem.state() };
    let (x, weight, bias) = (inputs.next(), inputs.next(), inputs.optional());
    let (output, state) = each_sequence(layout, [x], inputs.optional(), |[x], state| {
        cell::rnn(problem.cell, x, state, &weight, bias.as_ref())
    });
    [output.into_dispatch(), state.into_dispatch()]
}

/// Where a call's sequences lie, and the shapes of its results.
struct Layout<'a> {
    sequences: &'a Sequences,
    output: Spec,
    state: Spec,
}

/// Gives the op's inputs their ranks back, in order.
struct Inputs(std::vec::IntoIter<Option<DispatchTensor>>);

impl Inputs {
    fn optional<const D: usize>(&mut self) -> Option<Tensor<D>> {
        self.0.next().flatten().map(Tensor::from_dispatch)
    }

    fn next<const D: usize>(&mut self) -> Tensor<D> {
        self.optional().expect("the op's check supplies every required input")
    }

    fn gate(&mut self) -> Tensor<4> {
        self.next::<3>().unsqueeze_dim(3)
    }
}

/// Runs `rows` on each sequence alone, and puts the results together with zeros for padding.
fn each_sequence<const D: usize, const N: usize>(
    layout: Layout,
    tokens: [Tensor<D>; N],
    state: Option<Tensor<D>>,
    rows: impl Fn([Tensor<D>; N], Tensor<D>) -> (Tensor<D>, Tensor<D>),
) -> (Tensor<D>, Tensor<D>) {
    let device = tokens[0].device();
    let zeros = |shape| Tensor::<D>::zeros(shape, (&device, layout.state.dtype));
    let state = state.unwrap_or_else(|| zeros(layout.state.shape.clone()));
    let sequences @ Sequences { time, .. } = layout.sequences;
    if !sequences.is_packed() {
        return rows(tokens, state);
    }

    let padding = |length: usize| {
        let mut shape = layout.output.shape.clone();
        (shape[0], shape[1]) = (1, length);
        (length > 0).then(|| zeros(shape))
    };
    let (mut outputs, mut states, mut end) = (Vec::new(), Vec::new(), 0);
    for (index, span) in sequences.spans().enumerate() {
        let start_state = state.clone().narrow(0, index, 1);
        if span.is_empty() {
            states.push(start_state);
            continue;
        }
        let own = tokens
            .clone()
            .map(|x| x.narrow(0, span.start / time, 1).narrow(1, span.start % time, span.len()));
        let (output, final_state) = rows(own, start_state);
        outputs.extend(padding(span.start - end).into_iter().chain([output]));
        states.push(final_state);
        end = span.end;
    }
    outputs.extend(padding(sequences.tokens() - end));
    (Tensor::cat(outputs, 1).reshape(layout.output.shape.clone()), Tensor::cat(states, 0))
}
