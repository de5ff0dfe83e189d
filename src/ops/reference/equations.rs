//! The equations, token by token, over rows that are each one whole sequence.
//!
//! A state is `[batch, heads, key, value]`. A token's key-sized vectors are columns
//! `[batch, heads, key, 1]`, its values rows `[batch, heads, 1, value]`, and its gates scalars.

use burn::tensor::{Tensor, activation::silu};

fn column(x: &Tensor<4>, token: usize) -> Tensor<4> {
    x.clone().narrow(1, token, 1).permute([0, 2, 3, 1])
}

fn row(x: &Tensor<4>, token: usize) -> Tensor<4> {
    x.clone().narrow(1, token, 1).swap_dims(1, 2)
}

/// `Mᵀ key`
fn read(state: &Tensor<4>, key: Tensor<4>) -> Tensor<4> {
    (state.clone() * key).sum_dim(2)
}

/// Applies `step` at each token, and reads the new state with `query`.
fn scan(
    query: &Tensor<4>,
    mut state: Tensor<4>,
    step: impl Fn(Tensor<4>, usize) -> Tensor<4>,
) -> (Tensor<4>, Tensor<4>) {
    let mut outputs = Vec::new();
    for t in 0..query.dims()[1] {
        state = step(state, t);
        outputs.push(read(&state, column(query, t)));
    }
    (Tensor::cat(outputs, 2).swap_dims(1, 2), state)
}

pub fn wkv7([r, w, k, v, a, b]: [Tensor<4>; 6], state: Tensor<4>) -> (Tensor<4>, Tensor<4>) {
    scan(&r, state, |m, t| {
        let correction = column(&b, t) * read(&m, column(&a, t));
        column(&w, t).exp() * m + correction + column(&k, t) * row(&v, t)
    })
}

pub fn gated_delta([q, k, v, g, beta]: [Tensor<4>; 5], state: Tensor<4>) -> (Tensor<4>, Tensor<4>) {
    scan(&q, state, |m, t| {
        let m = column(&g, t).exp() * m;
        let error = row(&v, t) - read(&m, column(&k, t));
        m + column(&beta, t) * column(&k, t) * error
    })
}

pub fn ssd([x, dt, log_decay, b, c]: [Tensor<4>; 5], state: Tensor<4>) -> (Tensor<4>, Tensor<4>) {
    scan(&c, state, |m, t| column(&log_decay, t).exp() * m + column(&dt, t) * column(&b, t) * row(&x, t))
}

pub fn l2_norm(x: Tensor<4>, epsilon: f64) -> Tensor<4> {
    x.clone() / (x.square().sum_dim(3) + epsilon).sqrt()
}

pub fn causal_conv(
    x: Tensor<3>,
    history: Tensor<3>,
    weight: &Tensor<2>,
    bias: Option<&Tensor<1>>,
    activate: bool,
) -> (Tensor<3>, Tensor<3>) {
    let (time, width) = (x.dims()[1], weight.dims()[1]);
    let u = Tensor::cat(vec![history, x], 1);
    let tap = |j| u.clone().narrow(1, j, time) * weight.clone().narrow(1, j, 1).transpose().unsqueeze();
    let mut y = (1..width).fold(tap(0), |sum, j| sum + tap(j));
    if let Some(bias) = bias {
        y = y + bias.clone().unsqueeze();
    }
    (if activate { silu(y) } else { y }, u.narrow(1, time, width - 1))
}
