//! The gradients of the weight and of the bias, as sums over all tokens outside the time loop.

use burn::tensor::DType;
use burn_cubecl::tensor::CubeTensor;
use cubecl::prelude::*;

use super::config::{Config, SAVED_STATE, SAVED_SUMS};
use crate::{
    common::{
        Spec,
        gpu::{
            Launch, Map, Rows, Slots, column_sums,
            cube::{empty, required},
            element, sigmoid,
        },
    },
    matmul::gpu as matmul,
    rnn::{CANDIDATE, Cell, Problem, RESET},
};

const THREADS: usize = 128;
/// The tokens that one thread takes.
const SLICE: usize = 32;

/// Returns the gradients of the weight and the bias, each if wanted. `saved` and `x_grad` must be zero at
/// padding.
pub fn weight_grads(
    problem: &Problem,
    config: Config,
    [saved, x_grad]: [&CubeTensor; 2],
    [wants_weight, wants_bias]: [bool; 2],
) -> [Option<CubeTensor>; 2] {
    if !wants_weight && !wants_bias {
        return [None, None];
    }
    let Problem { ref sequences, directions, hidden_size: size, dtype, .. } = *problem;
    let (channels, slices) = (directions * config.gates() * size, sequences.tokens().div_ceil(SLICE));
    let weight_grad = wants_weight.then(|| empty(saved, &Spec::new([size, channels], DType::F32)));
    let partials = empty(saved, &Spec::new([slices, channels], DType::F32));
    let per_token = |width| empty(saved, &Spec::new([sequences.batch, sequences.time, width], dtype));

    for direction in 0..directions {
        for gates in config.cell.stages() {
            let (offset, width) = ((direction * config.gates() + gates.start) * size, gates.len() * size);
            let (read, q_grad) = (per_token(size), per_token(width));
            let launch = Launch::new(saved, (slices * size).div_ceil(THREADS), THREADS, 0);
            // SAFETY: every buffer has the problem's shape, and threads past the last token do nothing.
            unsafe {
                gather_operands::launch_unchecked(
                    &launch.client,
                    launch.grid(),
                    launch.dim(),
                    launch.bind(saved),
                    launch.bind(x_grad),
                    launch.bind(&read),
                    launch.bind(&q_grad),
                    launch.bind(&partials),
                    ExtentLaunch::new(sequences.tokens(), size, directions, direction),
                    Operands {
                        cell: config.cell,
                        saved_vectors: config.saved_vectors(),
                        first_gate: gates.start,
                        gates: gates.len(),
                        approximate: config.approximate,
                    },
                    element(dtype),
                );
            }
            if let Some(weight_grad) = &weight_grad {
                let slots = Slots { offset, pitch: channels, width };
                Rows::of(outer_sum(read, q_grad)).write(Map::Copy, weight_grad, slots);
            }
        }
    }
    [weight_grad, wants_bias.then(|| column_sums(&partials, [slices, 1, channels], 0..1, &[channels]))]
}

/// `xᵀ y_grad` in f32, computed as a linear layer's weight gradient. That never reads the weight, so an
/// uninitialised one will do.
fn outer_sum(x: CubeTensor, y_grad: CubeTensor) -> CubeTensor {
    let weight = Spec::new([x.meta.shape()[2], y_grad.meta.shape()[2]], DType::F32);
    let layer = matmul::single(&x.device, &Spec::new(x.meta.shape().clone(), x.dtype), weight.clone());
    let (weight, saved) = (empty(&x, &weight), layer.saved().iter().map(|spec| empty(&x, spec)).collect());
    required(layer.backward(vec![Some(x), Some(weight)], saved, vec![Some(y_grad)], &[false, true]).remove(1))
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
struct Operands {
    cell: Cell,
    saved_vectors: usize,
    first_gate: usize,
    gates: usize,
    approximate: bool,
}

#[derive(CubeLaunch, CubeType)]
struct Extent {
    tokens: usize,
    size: usize,
    directions: usize,
    direction: usize,
}

/// For one stage of one direction, writes the two operands of the weight's gradient: the product's input (`h`
/// or `r h`) and the gradient of `q`. Also sums the latter over each slice of tokens, for the bias.
#[cube(launch_unchecked)]
fn gather_operands<E: Float>(
    saved: &[E],
    x_grads: &[E],
    reads: &mut [E],
    q_grads: &mut [E],
    partials: &mut [f32],
    extent: &Extent,
    #[comptime] operands: Operands,
    #[define(E)] _dtype: ElemType,
) {
    let (cell, all_gates) = comptime!((operands.cell, operands.cell.gates()));
    let (size, index) = (extent.size, CUBE_POS * THREADS + UNIT_POS as usize);
    let (slice, column) = (index / size, index % size);
    if slice >= extent.tokens.div_ceil(SLICE) {
        terminate!();
    }
    let mut sums = Array::<f32>::new(operands.gates);
    #[unroll]
    for i in 0..operands.gates {
        sums[i] = 0.0f32;
    }
    for token in slice * SLICE..extent.tokens.min((slice + 1) * SLICE) {
        let row = token * extent.directions + extent.direction;
        let first_saved = row * operands.saved_vectors * size + column;
        let mut r = 1.0f32;
        if comptime!(cell.is_gru()) {
            let sum = Vector::<f32, Const<1>>::cast_from(saved[first_saved + (SAVED_SUMS + RESET) * size]);
            r = sigmoid(sum, operands.approximate).extract(0usize);
        }
        let h = f32::cast_from(saved[first_saved + SAVED_STATE * size]);
        let read = if comptime!(operands.first_gate == CANDIDATE) { r * h } else { h };
        reads[token * size + column] = E::cast_from(read);
        #[unroll]
        for i in 0..operands.gates {
            let gate = comptime!(operands.first_gate + i);
            let mut grad = f32::cast_from(x_grads[(row * all_gates + gate) * size + column]);
            if comptime!(cell == Cell::Gru && gate == CANDIDATE) {
                grad *= r;
            }
            q_grads[(token * operands.gates + i) * size + column] = E::cast_from(grad);
            sums[i] += grad;
        }
    }
    let first = (slice * extent.directions + extent.direction) * all_gates + operands.first_gate;
    #[unroll]
    for i in 0..operands.gates {
        partials[(first + i) * size + column] = sums[i];
    }
}
