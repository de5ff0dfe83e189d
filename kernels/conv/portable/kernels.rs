//! The convolution's device code. Indices count vectors of channels.

use cubecl::prelude::*;

use crate::common::gpu::{
    chunks::{Chunk, Chunks},
    sigmoid,
};

pub const UNITS: usize = 128;
/// The tokens that a unit loads while it works on as many earlier ones.
const AHEAD: usize = 4;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Config {
    pub width: usize,
    pub silu: bool,
    /// Whether the sigmoid uses NVIDIA's approximate instructions, good to about 1e-6.
    pub approximate: bool,
}

#[derive(CubeLaunch, CubeType)]
pub struct Filter<N: Size> {
    weight: Box<[Vector<f32, N>]>,
    has_bias: u32,
    has_state: u32,
    /// Where the start states lie in their buffer.
    first_state: usize,
    vectors: usize,
}

#[cube]
impl<N: Size> Filter<N> {
    /// The taps of one vector of channels, oldest first, and then its bias.
    fn taps(
        &self,
        biases: &[Vector<f32, N>],
        vector: usize,
        #[comptime] width: usize,
    ) -> Array<Vector<f32, N>> {
        let size = N::value().comptime();
        let mut taps = Array::<Vector<f32, N>>::new(width + 1);
        // In memory the taps of a channel are neighbours, so this transposes.
        #[unroll]
        for part in 0..width {
            let weights = self.weight[vector * width + part];
            #[unroll]
            for lane in 0..size {
                let flat = comptime!(part * size + lane);
                let mut tap = taps[flat % width];
                tap.insert(flat / width, weights.extract(lane));
                taps[flat % width] = tap;
            }
        }
        if self.has_bias != 0 {
            taps[width] = biases[vector];
        }
        taps
    }

    /// A window whose places `1..width` hold the inputs before `token`. Before the start of the
    /// sequence these are the start state.
    fn window<S: Numeric, W: Size>(
        &self,
        x: &Stream<S, W>,
        xs: &[Vector<S, W>],
        states: &[Vector<f32, N>],
        chunk: &Chunk,
        token: usize,
        #[comptime] width: usize,
    ) -> Array<Vector<f32, N>> {
        let mut window = Array::<Vector<f32, N>>::new(width);
        let elapsed = token - chunk.span.start;
        #[unroll]
        for place in 1..width {
            if elapsed + place >= width {
                window[place] = widened::<S, W, N>(xs[(token + place - width) * x.pitch + x.vector]);
            } else if self.has_state != 0 {
                let row = chunk.sequence * (width - 1) + elapsed + place - 1;
                window[place] = states[self.first_state + row * self.vectors + x.vector];
            }
        }
        window
    }
}

/// The values of a stored vector. One that is half as long holds pairs of bf16 in `u32`s: NVIDIA's compiler
/// unpacks a vector of bf16 right after the load, which would stall a prefetch.
#[cube]
fn widened<S: Numeric, W: Size, N: Size>(stored: Vector<S, W>) -> Vector<f32, N> {
    let (length, size) = (W::value().comptime(), N::value().comptime());
    let mut values = Vector::<f32, N>::empty();
    #[unroll]
    for lane in 0..length {
        if comptime!(length == size) {
            values.insert(lane, f32::cast_from(stored.extract(lane)));
        } else {
            let word = u32::cast_from(stored.extract(lane));
            values.insert(2 * lane, f32::reinterpret(word << 16));
            values.insert(2 * lane + 1, f32::reinterpret(word & 0xffff_0000u32));
        }
    }
    values
}

/// The gradient of the output's vectors from `first_vector` on.
#[derive(CubeLaunch, CubeType)]
pub struct Part<S: Numeric, W: Size> {
    y_grads: Box<[Vector<S, W>]>,
    pitch: usize,
    first_vector: usize,
}

/// One unit's view of a `[tokens, channels]` tensor, loaded [`AHEAD`] tokens early.
#[derive(CubeType)]
struct Stream<S: Numeric, W: Size> {
    current: Array<Vector<S, W>>,
    ahead: Array<Vector<S, W>>,
    pitch: usize,
    vector: usize,
    last: usize,
}

#[cube]
impl<S: Numeric, W: Size> Stream<S, W> {
    /// Tokens from `end` on read as the one before, which saves a branch on each load.
    fn new(pitch: usize, vector: usize, end: usize) -> Self {
        Stream::<S, W> {
            current: Array::new(AHEAD),
            ahead: Array::new(AHEAD),
            pitch,
            vector,
            last: end.max(1) - 1,
        }
    }

    /// Makes the tokens that were requested before current, and requests those from `token` on.
    fn advance(&mut self, data: &[Vector<S, W>], token: usize) {
        #[unroll]
        for i in 0..AHEAD {
            self.current[i] = self.ahead[i];
            self.ahead[i] = data[self.last.min(token + i) * self.pitch + self.vector];
        }
    }

    /// Likewise, from the part that has this index.
    fn advance_in(&mut self, parts: &Sequence<Part<S, W>>, own: usize, token: usize) {
        #[unroll]
        for index in 0..parts.len() {
            if comptime!(parts.len() == 1) || own == index {
                self.advance(&parts.index(index).y_grads, token);
            }
        }
    }

    fn get<N: Size>(&self, #[comptime] i: usize) -> Vector<f32, N> {
        widened::<S, W, N>(self.current[i])
    }
}

#[cube]
fn push<N: Size>(window: &mut Array<Vector<f32, N>>, newest: Vector<f32, N>, #[comptime] width: usize) {
    #[unroll]
    for place in 1..width {
        window[place - 1] = window[place];
    }
    window[width - 1] = newest;
}

#[cube]
fn convolve<N: Size>(
    taps: &Array<Vector<f32, N>>,
    window: &Array<Vector<f32, N>>,
    #[comptime] width: usize,
) -> Vector<f32, N> {
    let mut sum = taps[width];
    #[unroll]
    for place in 0..width {
        sum = fma(taps[place], window[place], sum);
    }
    sum
}

#[cube(launch_unchecked)]
pub fn conv_forward<E: Float, N: Size, S: Numeric, W: Size>(
    chunks: &Chunks,
    filter: &Filter<N>,
    xs: &[Vector<S, W>],
    biases: &[Vector<f32, N>],
    states: &[Vector<f32, N>],
    ys: &mut [Vector<E, N>],
    final_states: &mut [Vector<f32, N>],
    pitch: usize,
    #[comptime] config: Config,
    #[define(E, S)] _dtypes: [ElemType; 2],
) {
    let width = config.width;
    let index = CUBE_POS * UNITS + UNIT_POS as usize;
    if index >= chunks.count * filter.vectors {
        terminate!();
    }
    let vector = index % filter.vectors;
    let chunk = chunks.chunk(index / filter.vectors);
    let mut x = Stream::<S, W>::new(pitch, vector, chunk.end);
    x.advance(xs, chunk.start);
    let taps = filter.taps(biases, vector, width);
    let mut window = filter.window::<S, W>(&x, xs, states, &chunk, chunk.start, width);

    for first in range_stepped(chunk.start, chunk.end, AHEAD) {
        x.advance(xs, first + AHEAD);
        #[unroll]
        for i in 0..AHEAD {
            push(&mut window, x.get::<N>(i), width);
            let mut y = convolve(&taps, &window, width);
            if config.silu {
                y *= sigmoid(y, config.approximate);
            }
            if first + i < chunk.end {
                ys[(first + i) * filter.vectors + vector] = Vector::cast_from(y);
            }
        }
    }

    if chunk.end == chunk.span.end {
        let last = filter.window::<S, W>(&x, xs, states, &chunk, chunk.end, width);
        #[unroll]
        for place in 1..width {
            final_states[(chunk.sequence * (width - 1) + place - 1) * filter.vectors + vector] = last[place];
        }
    }
}

/// An input's gradient is complete `width - 1` tokens later, so a unit walks that far past its chunk.
/// `edges` is a row of biases, the start states and the final states' gradients. A launch takes
/// consecutive `parts`, which have `part_vectors` in all.
#[cube(launch_unchecked)]
pub fn conv_backward<E: Float, N: Size, S: Numeric, W: Size>(
    chunks: &Chunks,
    filter: &Filter<N>,
    xs: &[Vector<S, W>],
    parts: &Sequence<Part<S, W>>,
    x_grads: &mut [Vector<E, N>],
    sums: &mut [Vector<f32, N>],
    edges: &mut [Vector<f32, N>],
    pitch: usize,
    part_vectors: usize,
    has_final_grad: u32,
    #[comptime] config: Config,
    #[define(E, S)] _dtypes: [ElemType; 2],
) {
    let width = config.width;
    let lag = width - 1;
    let vectors = filter.vectors;
    let index = CUBE_POS * UNITS + UNIT_POS as usize;
    if index >= chunks.count * part_vectors {
        terminate!();
    }
    let (chunk_index, vector) =
        (index / part_vectors, parts.index(0usize).first_vector + index % part_vectors);
    let mut own_part = 0usize;
    let mut grad_pitch = 0usize;
    let mut first_vector = 0usize;
    #[unroll]
    for index in 0..parts.len() {
        if vector >= parts.index(index).first_vector {
            own_part = index.runtime();
            grad_pitch = parts.index(index).pitch;
            first_vector = parts.index(index).first_vector;
        }
    }
    let chunk = chunks.chunk(chunk_index);
    let own_state = filter.first_state + chunk.sequence * lag * vectors + vector;
    let own_final_grad = own_state + chunks.sequences * lag * vectors;

    let mut x = Stream::<S, W>::new(pitch, vector, chunk.span.end.min(chunk.end + lag));
    let mut y_grad =
        Stream::<S, W>::new(grad_pitch, vector - first_vector, chunk.span.end.min(chunk.end + lag));
    x.advance(xs, chunk.start);
    y_grad.advance_in(parts, own_part, chunk.start);
    let taps = filter.taps(&*edges, vector, width);
    let mut window = filter.window::<S, W>(&x, xs, &*edges, &chunk, chunk.start, width);
    let mut window_grads = Array::<Vector<f32, N>>::new(width);
    let mut tap_grads = Array::<Vector<f32, N>>::new(width + 1);

    for first in range_stepped(chunk.start, chunk.end + lag, AHEAD) {
        x.advance(xs, first + AHEAD);
        y_grad.advance_in(parts, own_part, first + AHEAD);
        #[unroll]
        for i in 0..AHEAD {
            let token = first + i;
            push(&mut window, x.get::<N>(i), width);
            push(&mut window_grads, Vector::new(0.0f32), width);
            if token < chunk.span.end {
                let mut grad = y_grad.get::<N>(i);
                if config.silu {
                    let sum = convolve(&taps, &window, width);
                    let gate = sigmoid(sum, config.approximate);
                    grad *= fma(sum * gate, Vector::new(1.0f32) - gate, gate);
                }
                #[unroll]
                for place in 0..width {
                    window_grads[place] = fma(taps[place], grad, window_grads[place]);
                }
                if token < chunk.end {
                    tap_grads[width] += grad;
                    #[unroll]
                    for place in 0..width {
                        tap_grads[place] = fma(window[place], grad, tap_grads[place]);
                    }
                }
            } else if has_final_grad != 0 && token < chunk.span.end + lag {
                window_grads[0] += edges[own_final_grad + (token - chunk.span.end) * vectors];
            }

            if token < chunk.start + lag {
                if filter.has_state != 0 && chunk.start == chunk.span.start {
                    edges[own_state + (token - chunk.start) * vectors] = window_grads[0];
                }
            } else if token < chunk.end + lag {
                x_grads[(token - lag) * vectors + vector] = Vector::cast_from(window_grads[0]);
            }
        }
    }

    #[unroll]
    for place in 0..width + 1 {
        sums[(chunk_index * (width + 1) + place) * vectors + vector] = tap_grads[place];
    }
}
