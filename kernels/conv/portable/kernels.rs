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
    fn window<E: Float>(
        &self,
        x: &Stream<E, N>,
        xs: &[Vector<E, N>],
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
                window[place] = Vector::cast_from(xs[(token + place - width) * x.pitch + x.vector]);
            } else if self.has_state != 0 {
                let row = chunk.sequence * (width - 1) + elapsed + place - 1;
                window[place] = states[self.first_state + row * self.vectors + x.vector];
            }
        }
        window
    }
}

/// One unit's view of a `[tokens, channels]` tensor, loaded [`AHEAD`] tokens early.
#[derive(CubeType)]
struct Stream<E: Float, N: Size> {
    current: Array<Vector<E, N>>,
    ahead: Array<Vector<E, N>>,
    pitch: usize,
    vector: usize,
    last: usize,
}

#[cube]
impl<E: Float, N: Size> Stream<E, N> {
    /// Tokens from `end` on read as the one before, which saves a branch on each load.
    fn new(pitch: usize, vector: usize, end: usize) -> Self {
        Stream::<E, N> {
            current: Array::new(AHEAD),
            ahead: Array::new(AHEAD),
            pitch,
            vector,
            last: end.max(1) - 1,
        }
    }

    /// Makes the tokens that were requested before current, and requests those from `token` on.
    fn advance(&mut self, data: &[Vector<E, N>], token: usize) {
        #[unroll]
        for i in 0..AHEAD {
            self.current[i] = self.ahead[i];
            self.ahead[i] = data[self.last.min(token + i) * self.pitch + self.vector];
        }
    }

    fn get(&self, #[comptime] i: usize) -> Vector<f32, N> {
        Vector::cast_from(self.current[i])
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
pub fn conv_forward<E: Float, N: Size>(
    chunks: &Chunks,
    filter: &Filter<N>,
    xs: &[Vector<E, N>],
    biases: &[Vector<f32, N>],
    states: &[Vector<f32, N>],
    ys: &mut [Vector<E, N>],
    final_states: &mut [Vector<f32, N>],
    pitch: usize,
    #[comptime] config: Config,
    #[define(E)] _dtype: ElemType,
) {
    let width = config.width;
    let index = CUBE_POS * UNITS + UNIT_POS as usize;
    if index >= chunks.count * filter.vectors {
        terminate!();
    }
    let vector = index % filter.vectors;
    let chunk = chunks.chunk(index / filter.vectors);
    let mut x = Stream::<E, N>::new(pitch, vector, chunk.end);
    x.advance(xs, chunk.start);
    let taps = filter.taps(biases, vector, width);
    let mut window = filter.window::<E>(&x, xs, states, &chunk, chunk.start, width);

    for first in range_stepped(chunk.start, chunk.end, AHEAD) {
        x.advance(xs, first + AHEAD);
        #[unroll]
        for i in 0..AHEAD {
            push(&mut window, x.get(i), width);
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
        let last = filter.window::<E>(&x, xs, states, &chunk, chunk.end, width);
        #[unroll]
        for place in 1..width {
            final_states[(chunk.sequence * (width - 1) + place - 1) * filter.vectors + vector] = last[place];
        }
    }
}

/// An input's gradient is complete `width - 1` tokens later, so a unit walks that far past its chunk.
/// `edges` is a row of biases, the start states and the final states' gradients. A launch takes the
/// `part_vectors` from `first_vector` on, and `y_grads` has only those.
#[cube(launch_unchecked)]
pub fn conv_backward<E: Float, N: Size>(
    chunks: &Chunks,
    filter: &Filter<N>,
    xs: &[Vector<E, N>],
    y_grads: &[Vector<E, N>],
    x_grads: &mut [Vector<E, N>],
    sums: &mut [Vector<f32, N>],
    edges: &mut [Vector<f32, N>],
    pitch: usize,
    grad_pitch: usize,
    first_vector: usize,
    part_vectors: usize,
    has_final_grad: u32,
    #[comptime] config: Config,
    #[define(E)] _dtype: ElemType,
) {
    let width = config.width;
    let lag = width - 1;
    let vectors = filter.vectors;
    let index = CUBE_POS * UNITS + UNIT_POS as usize;
    if index >= chunks.count * part_vectors {
        terminate!();
    }
    let (chunk_index, vector) = (index / part_vectors, first_vector + index % part_vectors);
    let chunk = chunks.chunk(chunk_index);
    let own_state = filter.first_state + chunk.sequence * lag * vectors + vector;
    let own_final_grad = own_state + chunks.sequences * lag * vectors;

    let mut x = Stream::<E, N>::new(pitch, vector, chunk.span.end.min(chunk.end + lag));
    let mut y_grad =
        Stream::<E, N>::new(grad_pitch, vector - first_vector, chunk.span.end.min(chunk.end + lag));
    x.advance(xs, chunk.start);
    y_grad.advance(y_grads, chunk.start);
    let taps = filter.taps(&*edges, vector, width);
    let mut window = filter.window::<E>(&x, xs, &*edges, &chunk, chunk.start, width);
    let mut window_grads = Array::<Vector<f32, N>>::new(width);
    let mut tap_grads = Array::<Vector<f32, N>>::new(width + 1);

    for first in range_stepped(chunk.start, chunk.end + lag, AHEAD) {
        x.advance(xs, first + AHEAD);
        y_grad.advance(y_grads, first + AHEAD);
        #[unroll]
        for i in 0..AHEAD {
            let token = first + i;
            push(&mut window, x.get(i), width);
            push(&mut window_grads, Vector::new(0.0f32), width);
            if token < chunk.span.end {
                let mut grad = y_grad.get(i);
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
