//! What follows one step's product. A thread takes one column of one sequence in one direction.

use cubecl::prelude::*;

use crate::{
    common::gpu::Chunks,
    rnn::gpu::{
        batch_tile::{BatchTile, Cursor, Window},
        cell::{next_state, save, step_back},
        config::Config,
    },
};

pub const THREADS: usize = 256;
pub const MOST_SLICES: usize = 4;

type One = Const<1>;

/// What the last product left. It has no slices before the first.
#[derive(CubeType, CubeLaunch)]
pub struct Partials {
    values: Box<[f32]>,
    slices: usize,
}

#[cube]
impl Partials {
    /// The product with one gate's square.
    fn product(
        &self,
        state: &Cursor<One>,
        slice_rows: usize,
        gate: usize,
        #[comptime] gates: usize,
    ) -> Vector<f32, One> {
        let mut sum = 0.0f32;
        #[unroll]
        for slice in 0..MOST_SLICES {
            if slice < self.slices {
                sum += self.values[state.index(0usize, gates, slice * slice_rows * gates + gate)];
            }
        }
        Vector::new(sum)
    }
}

/// The cursors of this thread's token and of its state, and the place of its first gate's bias.
#[cube]
fn open(chunks: &Chunks, window: &Window, #[comptime] config: Config) -> (Cursor<One>, Cursor<One>, usize) {
    let cubes = comptime!(config.columns().div_ceil(THREADS));
    let (batch, column) =
        (BatchTile::<One>::open(chunks, window, cubes), CUBE_POS % cubes * THREADS + UNIT_POS as usize);
    (
        batch.at_step(window.first_step, column),
        batch.at_state(column),
        column.min(window.size - 1) + batch.direction * comptime!(config.gates()) * window.size,
    )
}

/// Takes `states` through the window's first step, if a sequence has that, and writes them to `operand`.
#[cube(launch_unchecked)]
#[allow(clippy::too_many_arguments)]
pub fn advance<E: Float, O: Float>(
    chunks: &Chunks,
    window: &Window,
    partials: &Partials,
    operand: &mut [O],
    biases: &[f32],
    states: &mut [f32],
    xs: &[E],
    ys: &mut [E],
    saved: &mut [E],
    saves: u32,
    #[comptime] config: Config,
    #[define(E, O)] _dtypes: [ElemType; 2],
) {
    let gates = comptime!(config.gates());
    let (token, state, first_bias) = open(chunks, window, config);
    let h = state.state(&*states, window.has_state);
    let mut x = Array::<Vector<E, One>>::new(gates);
    let mut q = Array::<Vector<f32, One>>::new(gates);
    let mut sums = Array::<Vector<f32, One>>::new(gates);
    #[unroll]
    for gate in 0..gates {
        x[gate] = token.load::<E>(xs, gates, gate);
        q[gate] = partials.product(&state, chunks.sequences * window.directions, gate, gates)
            + Vector::new(biases[first_bias + gate * window.size]);
        sums[gate] = Vector::cast_from(x[gate]) + q[gate];
    }
    let next = token.choose(next_state::<E, One>(h, &x, &q, &mut sums, config), h);
    state.store::<f32>(states, 1usize, 0usize, next);
    state.store::<O>(operand, 1usize, 0usize, next);
    token.store::<E>(ys, 1usize, 0usize, next);
    if saves != 0 {
        save::<E, One>(&token, saved, h, &q, &sums, config);
    }
}

/// Completes `state_grads` with the later step's product, and takes them back through the window's first step if a
/// sequence has that. They then lack this step's product, whose operand it writes.
#[cube(launch_unchecked)]
#[allow(clippy::too_many_arguments)]
pub fn retreat<E: Float, O: Float>(
    chunks: &Chunks,
    window: &Window,
    partials: &Partials,
    operand: &mut [O],
    state_grads: &mut [f32],
    saved: &[E],
    y_grads: &[E],
    x_grads: &mut [E],
    has_y_grad: u32,
    #[comptime] config: Config,
    #[define(E, O)] _dtypes: [ElemType; 2],
) {
    let (gates, vectors) = comptime!((config.gates(), config.saved_vectors()));
    let (token, state, _) = open(chunks, window, config);
    let mut stored = Array::<Vector<E, One>>::new(vectors);
    #[unroll]
    for vector in 0..vectors {
        stored[vector] = token.load::<E>(saved, vectors, vector);
    }
    let mut y_grad = Vector::<f32, One>::new(0.0f32);
    if has_y_grad != 0 {
        y_grad = Vector::cast_from(token.load::<E>(y_grads, 1usize, 0usize));
    }
    let mut state_grad = state.state(&*state_grads, window.has_state);
    #[unroll]
    for gate in 0..gates {
        state_grad += partials.product(&state, chunks.sequences * window.directions, gate, gates);
    }
    let (bypass, q_grads) = step_back::<E, One>(&token, &stored, state_grad + y_grad, x_grads, config);
    state.store::<f32>(state_grads, 1usize, 0usize, token.choose(bypass, state_grad));
    #[unroll]
    for gate in 0..gates {
        state.store::<O>(operand, gates, gate, token.choose(q_grads[gate], Vector::new(0.0f32)));
    }
}
