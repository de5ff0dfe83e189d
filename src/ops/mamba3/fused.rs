//! Mamba-3 on tensor cores. Its kernels know nothing of the tokens beyond a call, so the last key and value of a
//! state are handled here, with a row for each sequence.

use std::sync::Arc;

use burn::tensor::{DType, Tensor};
use kernels::{
    common::Spec,
    recurrence::{
        Problem,
        tensor_core::mamba3::{Edge, EdgeTokens},
    },
};

use super::{Mamba3Inputs, Mamba3State, OP, gates::Gates};
use crate::{
    Error,
    ops::{
        Sequences,
        backend::{AnyKernel, apply},
        empty_flags,
        rotary::turned_heads,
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
    let &Problem { ref sequences, value_heads: heads, .. } = problem;
    let Gates { dt, own, earlier, rates } = Gates::new(sequences, [dt, trap, theta])?;
    let angles = Spec::new([sequences.count(), heads, rates.dims()[2]], DType::F32);
    let [last_x, last_b] = [&x, &b].map(|tokens| edge_tokens(sequences, Edge::Last, tokens.clone()));

    let written = start.key.clone().zip(start.value.clone()).map(|(key, value)| {
        let strength = edge_tokens(sequences, Edge::First, earlier.clone().unsqueeze_dim(3));
        (strength * value).unsqueeze_dim::<4>(3) * key.unsqueeze_dim(2)
    });
    let recurrent = start.recurrent.into_iter().chain(written).reduce(|state, written| state + written);

    let inputs = [x, b, c].map(Tensor::into_dispatch).into_iter();
    let inputs = inputs.chain([g, dt, own, earlier, rates].map(Tensor::into_dispatch));
    let inputs = inputs.chain([b_bias.clone(), c_bias].map(Tensor::into_dispatch)).map(Some);
    let optional = [
        skip.map(Tensor::into_dispatch),
        recurrent.map(Tensor::into_dispatch),
        start.angle.clone().map(Tensor::into_dispatch),
    ];
    let [output, recurrent, angle] =
        apply(kernel, inputs.chain(optional).collect(), [problem.output(), problem.state(), angles]);
    let (output, angle) = (Tensor::from_dispatch(output), Tensor::<3>::from_dispatch(angle));
    let key =
        turned_heads(OP, last_b.unsqueeze_dim(1), heads, Some(b_bias), Some(angle.clone().unsqueeze_dim(1)))?;

    let [angle, key, value] = [(angle, start.angle), (key.squeeze_dim(1), start.key), (last_x, start.value)]
        .map(|(end, start)| unless_empty(sequences, end, start));
    let recurrent = Tensor::from_dispatch(recurrent);
    Ok((output, Mamba3State::whole(recurrent, [angle, key, value])))
}

fn edge_tokens(sequences: &Sequences, edge: Edge, tokens: Tensor<4>) -> Tensor<3> {
    let kernel =
        EdgeTokens { sequences: sequences.clone(), edge, tokens: Spec::new(tokens.dims(), tokens.dtype()) };
    let result = kernel.result();
    let [edges] = apply(AnyKernel::Cube(Arc::new(kernel)), vec![Some(tokens.into_dispatch())], [result]);
    Tensor::from_dispatch(edges)
}

/// A sequence without tokens keeps its start.
fn unless_empty(sequences: &Sequences, end: Tensor<3>, start: Option<Tensor<3>>) -> Tensor<3> {
    if !sequences.has_empty() {
        return end;
    }
    let dims = end.dims();
    let empty =
        empty_flags(sequences, &end.device().without_autodiff()).reshape([dims[0], 1, 1]).expand(dims);
    match start {
        Some(start) => end.mask_where(empty, start),
        None => end.mask_fill(empty, 0.0),
    }
}
