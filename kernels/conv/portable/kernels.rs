//! The convolution's device code. Indices count vectors of channels.
//!
//! Both passes start with the last chunk, since the cache still holds the end of what the kernel before wrote.

use cubecl::prelude::*;

use crate::common::gpu::{
    chunks::{Chunk, Chunks},
    pairs::widened,
    sigmoid,
};

pub const UNITS: usize = 128;
/// The chunks that a cube of the backward takes side by side. It leaves one row of sums for them.
pub const CUBE_CHUNKS: usize = 4;
/// The vectors of channels that it takes in each.
pub const LANES: usize = UNITS / CUBE_CHUNKS;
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
            // In a branch, each load would wait for the one before.
            let input = widened::<S, W, N>(xs[((token + place).max(width) - width) * x.pitch + x.vector]);
            window[place] = select(elapsed + place >= width, input, Vector::new(0.0f32));
        }
        #[unroll]
        for place in 1..width {
            if self.has_state != 0 && elapsed + place < width {
                let row = chunk.sequence * (width - 1) + elapsed + place - 1;
                window[place] = states[self.first_state + row * self.vectors + x.vector];
            }
        }
        window
    }
}

/// The gradient of the output's vectors from `first_vector` up to `end_vector`.
#[derive(CubeLaunch, CubeType)]
pub struct Part<S: Numeric, W: Size> {
    y_grads: Box<[Vector<S, W>]>,
    pitch: usize,
    first_vector: usize,
    end_vector: usize,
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
    let chunk = chunks.chunk(chunks.count - 1 - index / filter.vectors);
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

/// One unit's part of the backward. An input's gradient is complete `width - 1` tokens later, so it walks that far
/// past its chunk.
#[cube]
#[allow(clippy::too_many_arguments)]
fn walk_back<E: Float, N: Size, S: Numeric, W: Size>(
    chunk: &Chunk,
    vector: usize,
    filter: &Filter<N>,
    xs: &[Vector<S, W>],
    part: &Part<S, W>,
    x_grads: &mut [Vector<E, N>],
    tap_grads: &mut Array<Vector<f32, N>>,
    edges: &mut [Vector<f32, N>],
    pitch: usize,
    sequences: usize,
    has_final_grad: u32,
    #[comptime] config: Config,
    #[comptime] learns: bool,
) {
    let width = config.width;
    let lag = width - 1;
    let vectors = filter.vectors;
    let own_state = filter.first_state + chunk.sequence * lag * vectors + vector;
    let own_final_grad = own_state + sequences * lag * vectors;

    let mut x = Stream::<S, W>::new(pitch, vector, chunk.span.end.min(chunk.end + lag));
    let mut y_grad =
        Stream::<S, W>::new(part.pitch, vector - part.first_vector, chunk.span.end.min(chunk.end + lag));
    x.advance(xs, chunk.start);
    y_grad.advance(&part.y_grads, chunk.start);
    let taps = filter.taps(&*edges, vector, width);
    let mut window = filter.window::<S, W>(&x, xs, &*edges, chunk, chunk.start, width);
    let mut window_grads = Array::<Vector<f32, N>>::new(width);

    for first in range_stepped(chunk.start, chunk.end + lag, AHEAD) {
        x.advance(xs, first + AHEAD);
        y_grad.advance(&part.y_grads, first + AHEAD);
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
                if learns && token < chunk.end {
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
}

/// `edges` is a row of biases, the start states and the final states' gradients. A launch takes
/// consecutive `parts`, which have `part_vectors` in all. Unless the filter `learns`, `sums` is not touched.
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
    #[comptime] learns: bool,
    #[define(E, S)] _dtypes: [ElemType; 2],
) {
    let width = config.width;
    let (lane, place_in_cube) = (UNIT_POS as usize % LANES, UNIT_POS as usize / LANES);
    let index = CUBE_POS * LANES + lane;
    let rows = chunks.count.div_ceil(CUBE_CHUNKS);
    let is_live = index < rows * part_vectors;
    let row = select(is_live, rows - 1 - index / part_vectors, rows);
    let vector = parts.index(0usize).first_vector + index % part_vectors;
    let chunk_index = row * CUBE_CHUNKS + place_in_cube;
    let mut tap_grads = Array::<Vector<f32, N>>::new(width + 1);
    if chunk_index < chunks.count {
        let chunk = chunks.chunk(chunk_index);
        // Each part has its own loop. With a choice of buffers inside one, NVIDIA's compiler waits for each load at once.
        #[unroll]
        for index in 0..parts.len() {
            let part = parts.index(index);
            if part.first_vector <= vector && vector < part.end_vector {
                walk_back::<E, N, S, W>(
                    &chunk,
                    vector,
                    filter,
                    xs,
                    part,
                    x_grads,
                    &mut tap_grads,
                    edges,
                    pitch,
                    chunks.sequences,
                    has_final_grad,
                    config,
                    learns,
                );
            }
        }
    }

    if learns {
        let mut shares = Shared::<[Vector<f32, N>]>::new_slice(comptime!((width + 1) * UNITS));
        #[unroll]
        for place in 0..width + 1 {
            shares[place * UNITS + UNIT_POS as usize] = tap_grads[place];
        }
        sync_cube();
        if is_live {
            for place in range_stepped(place_in_cube, width + 1, CUBE_CHUNKS) {
                let mut sum = shares[place * UNITS + lane];
                #[unroll]
                for other in 1..CUBE_CHUNKS {
                    sum += shares[place * UNITS + other * LANES + lane];
                }
                sums[(row * (width + 1) + place) * filter.vectors + vector] = sum;
            }
        }
    }
}
