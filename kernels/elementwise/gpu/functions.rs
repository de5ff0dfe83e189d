//! A program's scalar functions, in forms that every driver gets right.

use cubecl::prelude::*;

use crate::{
    common::gpu::activation::{max, root, sigmoid, tanh},
    elementwise::{Binary, Unary},
};

#[cube]
pub fn unary<N: Size>(
    #[comptime] function: Unary,
    x: Vector<f32, N>,
    #[comptime] approximate: bool,
) -> Vector<f32, N> {
    let zero = Vector::new(0.0f32);
    match function {
        Unary::Exp => x.exp(),
        Unary::Sigmoid => sigmoid(x, approximate),
        Unary::Tanh => tanh(x),
        Unary::Sin => x.sin(),
        Unary::Cos => x.cos(),
        Unary::Softplus => max(x, zero) + log_1_plus((-x.abs()).exp()),
        Unary::SquaredRelu => max(x, zero) * max(x, zero),
        Unary::Root => root(x, approximate),
        Unary::InverseRoot => x.inverse_sqrt(),
    }
}

#[cube]
pub fn binary<N: Size>(
    #[comptime] function: Binary,
    left: Vector<f32, N>,
    right: Vector<f32, N>,
) -> Vector<f32, N> {
    match function {
        Binary::Add => left + right,
        Binary::Subtract => left - right,
        Binary::Multiply => left * right,
        Binary::Max => max(left, right),
        Binary::Less => select_many(left.less_than(&right), Vector::new(1.0f32), Vector::new(0.0f32)),
    }
}

/// WGSL has no `log1p`. For `x` below 1/8, three terms of the series of `2 atanh(x / (2 + x))` give it to one
/// part in 1e8.
#[cube]
fn log_1_plus<N: Size>(x: Vector<f32, N>) -> Vector<f32, N> {
    let two = Vector::new(2.0f32);
    let s = x / (two + x);
    let series = s * fma(fma(s * s, Vector::new(0.4f32), Vector::new(comptime!(2.0f32 / 3.0))), s * s, two);
    select_many(x.less_than(&Vector::new(0.125f32)), series, (x + Vector::new(1.0f32)).ln())
}
