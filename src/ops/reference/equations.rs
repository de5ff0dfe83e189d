//! The equations, token by token, over rows that are each one whole sequence.
//!
//! A state is `[batch, heads, key, value]`. A token's key-sized vectors are columns
//! `[batch, heads, key, 1]`, its values rows `[batch, heads, 1, value]`, and its gates scalars.

use std::f64::consts::{PI, TAU};

use burn::tensor::{
    Tensor,
    activation::{sigmoid, silu},
};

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

/// `g` has one log-decay for each head, or one for each key channel.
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

/// The state is `[batch, heads, 1, ...]`, with `M`, the angles, the last key and the last value end to end. Each head
/// has its own `b`, `c` and `theta`, with any bias added.
pub fn mamba3([x, g, dt, trap, theta, b, c]: [Tensor<4>; 7], state: Tensor<4>) -> (Tensor<4>, Tensor<4>) {
    let ([batch, time, heads, values], keys, turns) = (x.dims(), b.dims()[3], theta.dims()[3]);
    let [m, mut angle, mut last_key, mut last_value] = state
        .split_with_sizes(vec![values * keys, turns, keys, values], 3)
        .try_into()
        .expect("there are four sizes");
    let (mut m, mut outputs) = (m.reshape([batch, heads, values, keys]), Vec::new());
    let outer = |value: Tensor<4>, key: Tensor<4>| value.swap_dims(2, 3) * key;
    for t in 0..time {
        // Some drivers' tanh overflows. From 20 on, it is 1 even in f64.
        angle = angle + row(&theta, t).clamp(-20.0, 20.0).tanh() * row(&dt, t) * PI;
        angle = angle.clone() - (angle.without_autodiff() / TAU).floor() * TAU;
        let [k, q] = [&b, &c].map(|vectors| rotated(row(vectors, t), &angle));
        let [own, earlier] = [row(&trap, t), -row(&trap, t)].map(|logit| sigmoid(logit) * row(&dt, t));
        m = row(&g, t).exp() * (m + earlier * outer(last_value, last_key))
            + own * outer(row(&x, t), k.clone());
        outputs.push((m.clone() * q).sum_dim(3).permute([0, 3, 1, 2]));
        (last_key, last_value) = (k, row(&x, t));
    }
    let m = m.reshape([batch, heads, 1, values * keys]);
    (Tensor::cat(outputs, 1), Tensor::cat(vec![m, angle, last_key, last_value], 3))
}

/// Turns channels `2i` and `2i + 1` of a row by angle `i`.
fn rotated(x: Tensor<4>, angles: &Tensor<4>) -> Tensor<4> {
    let ([batch, heads, _, size], turns) = (x.dims(), angles.dims()[3]);
    let pairs = x.clone().narrow(3, 0, 2 * turns).reshape([batch, heads, turns, 2]);
    let [first, second] = [0, 1].map(|side| pairs.clone().narrow(3, side, 1));
    let (sine, cosine) = (angles.clone().swap_dims(2, 3).sin(), angles.clone().swap_dims(2, 3).cos());
    let turned =
        vec![first.clone() * cosine.clone() - second.clone() * sine.clone(), first * sine + second * cosine];
    let rest = (2 * turns < size).then(|| x.narrow(3, 2 * turns, size - 2 * turns));
    Tensor::cat(
        [Tensor::cat(turned, 3).reshape([batch, heads, 1, 2 * turns])].into_iter().chain(rest).collect(),
        3,
    )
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
