//! Mamba-3 as a linear recurrence over the tokens before each one.
//!
//! Let `P` be the state without its own token's write, and `own = λ dt`. Then
//!
//! ```text
//! P = exp(g) P + exp(g) (own_last + (1 − λ) dt) x_last ⊗ k_last
//! output = P q + (own q·k + D) x
//! ```
//!
//! No term is subtracted again, and none looks ahead.

use burn::tensor::Tensor;
use kernels::recurrence::Problem;

use super::{Mamba3Inputs, Mamba3State, OP, gates::Gates};
use crate::{
    Error,
    ops::{
        Formula,
        backend::{AnyKernel, apply},
        rotary::{running_angles, turned_heads},
        zero_padding,
    },
};

/// `kernel` is that of `problem`.
pub(super) fn run(
    problem: &Problem,
    kernel: AnyKernel,
    Mamba3Inputs { x, g, dt, trap, theta, b, c, b_bias, c_bias }: Mamba3Inputs,
    skip: Option<Tensor<1>>,
    start: Mamba3State,
) -> Result<(Tensor<4>, Mamba3State), Error> {
    let &Problem { ref sequences, value_heads: heads, key_size, value_size, dtype, .. } = problem;
    let (wide, device, count) = (g.dtype(), g.device(), sequences.count());
    let new_formula =
        |group| Formula::new(OP, sequences.clone(), device.clone(), wide, None).in_groups(group);
    let [x, b, c] = [x, b, c].map(|x| zero_padding(x, sequences));
    let g = zero_padding(g, sequences);
    let Gates { dt, own, earlier, rates } = Gates::new(sequences, [dt, trap, theta])?;
    let by_head = |x: Tensor<3>, size: usize| x.reshape([sequences.batch, sequences.time, heads, size]);
    let as_history = |part: Option<Tensor<3>>| part.map(|part| part.reshape([count as i64, 1, -1]));

    let (angles, angle) = running_angles(OP, sequences, [rates, dt], start.angle)?;
    let k = turned_heads(OP, b, heads, Some(b_bias), Some(angles.clone()))?;
    let q = turned_heads(OP, c, heads, Some(c_bias), Some(angles))?;

    let (formula, history) = (new_formula(key_size), as_history(start.key));
    let ([k, last_k], q) =
        (formula.tokens_and_previous(k.flatten(2, 3), history.clone()), formula.tokens(q.flatten(2, 3)));
    let results = [last_k.stored(dtype), q.stored(dtype), (q * k).stored_sum()];
    let ([last_k, q, overlap], key) = formula.run_with_state(results, k, history)?;

    let (formula, history, x) = (new_formula(1), as_history(start.value), x.flatten::<3>(2, 3));
    let [own_x, last_x] = formula.tokens_and_previous(x.clone(), history.clone());
    let ([last_x], value) = formula.run_with_state([last_x.stored(dtype)], own_x, history)?;

    let formula = new_formula(1);
    let [own, last_own] = formula.tokens_and_previous(own, None);
    let strength = (last_own + formula.tokens(earlier)) * formula.tokens(g.clone()).exp();
    let direct =
        skip.into_iter().fold(own * formula.tokens(overlap), |direct, skip| direct + formula.weights(skip));
    let ([strength, direct], final_own) =
        formula.run_with_state([strength, direct].map(|x| x.stored(wide)), own, None)?;

    let vectors = [by_head(q, key_size), by_head(last_k, key_size), by_head(last_x, value_size)]
        .map(Tensor::into_dispatch);
    let inputs = vectors.into_iter().chain([g, strength].map(Tensor::into_dispatch)).map(Some);
    let inputs = inputs.chain([start.recurrent.map(Tensor::into_dispatch)]).collect();
    let [read, before] =
        apply(kernel, inputs, [problem.output(), problem.state()]).map(Tensor::<4>::from_dispatch);

    let formula = new_formula(value_size);
    let output = formula.tokens(read.flatten(2, 3)) + formula.groups(direct) * formula.tokens(x);
    let [output] = formula.run([output.stored(dtype)])?;

    let (key, value) = (key.reshape([count, heads, key_size]), value.reshape([count, heads, value_size]));
    let written = (final_own.reshape([count, heads, 1]) * value.clone()).unsqueeze_dim::<4>(3)
        * key.clone().unsqueeze_dim(2);
    Ok((by_head(output, value_size), Mamba3State::whole(before + written, [angle, key, value])))
}
