//! Reads `[batch, time, heads, size]` tensors where they lie, and multiplies their tokens.
//!
//! A cube's own tokens are the columns of every tile. So a unit has a quad of them in each of its rows,
//! and a tile of weights is the right operand of the next product as it lies.

use burn_cubecl::tensor::CubeTensor;
use cubecl::prelude::*;

use crate::{
    attention::Tokens,
    common::gpu::{baseline::Launch, dense::contiguous, quad::Quad, register_tile::*},
};

/// A tensor whose tokens and heads are evenly spaced, and whose channels are neighbours.
pub struct Readable {
    pub tensor: CubeTensor,
    token_step: usize,
    head_step: usize,
}

impl Readable {
    pub fn new(tensor: CubeTensor) -> Self {
        let ([batch, time, heads, size], strides) = (tensor.meta.shape().dims(), tensor.meta.strides());
        let (token_step, head_step) = (if time > 1 { strides[1] } else { strides[0] }, strides[2]);
        let is_even = (size == 1 || strides[3] == 1) && (batch == 1 || strides[0] == time * token_step);
        let reach = (batch * time).saturating_mul(token_step).saturating_add(heads * head_step);
        if is_even && !tensor.meta.is_tiled() && reach <= i32::MAX as usize {
            return Self { tensor, token_step, head_step };
        }
        Self { tensor: contiguous(tensor), token_step: heads * size, head_step: size }
    }

    pub fn bind<E: Float>(&self, launch: &Launch) -> HeadsLaunch<E> {
        let size = self.tensor.meta.shape()[3];
        HeadsLaunch::new(
            launch.bind(&self.tensor),
            self.token_step as u32,
            self.head_step as u32,
            size as u32,
        )
    }
}

#[derive(CubeLaunch, CubeType)]
pub struct Heads<E: Float> {
    data: Box<[E]>,
    token_step: u32,
    head_step: u32,
    pub size: u32,
}

#[cube]
impl<E: Float> Heads<E> {
    pub fn element(&self, token: u32, head: u32, channel: u32) -> E {
        self.data[(token * self.token_step + head * self.head_step + channel) as usize]
    }

    pub fn at(&self, token: u32, head: u32, channel: u32) -> f32 {
        f32::cast_from(self.element(token, head, channel))
    }

    /// Zero past the tokens or the channels.
    pub fn within(&self, tokens: Tokens, token: u32, channel: u32) -> f32 {
        let value =
            self.at(tokens.first + token.min(tokens.count - 1), tokens.head, channel.min(self.size - 1));
        select(token < tokens.count && channel < self.size, value, 0.0f32)
    }

    /// This unit's quads of tokens, each at one of a round's channels.
    fn load_tokens(&self, tokens: Tokens, round: usize, quads: &mut Array<Quad>) {
        #[unroll]
        for share in 0..BLOCKS {
            let (near, far) = place(share);
            let mut quad = Quad::new(0.0f32);
            #[unroll]
            for i in 0..4usize {
                quad.insert(i, self.within(tokens, (4 * far + i) as u32, (round * DEPTH + near) as u32));
            }
            quads[share] = quad;
        }
    }

    /// This unit's quads of a part's channels, each of one of a round's tokens.
    fn load_channels(&self, tokens: Tokens, round: usize, #[comptime] part: usize, quads: &mut Array<Quad>) {
        #[unroll]
        for share in 0..BLOCKS {
            let (near, far) = place(share);
            let mut quad = Quad::new(0.0f32);
            #[unroll]
            for i in 0..4usize {
                quad.insert(
                    i,
                    self.within(tokens, (round * DEPTH + far) as u32, (4 * near + part * SIDE + i) as u32),
                );
            }
            quads[share] = quad;
        }
    }
}

/// Neighbouring units differ in the first index, which runs along the channels.
#[cube]
fn place(#[comptime] share: usize) -> (usize, usize) {
    let index = UNIT_POS as usize + share * UNITS;
    (index % DEPTH, index / DEPTH)
}

/// The dot product of each of the `met` tokens, in the rows, with each of the cube's own.
#[cube]
pub fn overlaps<E: Float>(
    stage: &mut Shared<[Quad]>,
    others: &Heads<E>,
    met: Tokens,
    owners: &Heads<E>,
    own: Tokens,
) -> Tile {
    let size = others.size as usize;
    let mut rows = Array::<Quad>::new(BLOCKS);
    let mut columns = Array::<Quad>::new(BLOCKS);
    let mut tile = Tile::zeros();
    clear(&mut tile);
    // Each round requests channels, and works on those that the round before requested.
    for round in 0..size.div_ceil(DEPTH) + 1 {
        sync_cube();
        #[unroll]
        for share in 0..BLOCKS {
            let (term, quad) = place(share);
            stage[LEFT + term * PITCH + quad] = rows[share];
            stage[RIGHT + term * PITCH + quad] = columns[share];
        }
        if round * DEPTH < size {
            others.load_tokens(met, round, &mut rows);
            owners.load_tokens(own, round, &mut columns);
        }
        sync_cube();
        if round > 0 {
            tile.add_terms(&*stage, round - 1, size);
        }
    }
    tile
}

/// A variable that is declared in a loop need not start afresh in each round.
#[cube]
fn clear(tile: &mut Tile) {
    #[unroll]
    for i in 0..ROWS {
        tile.rows[i] = Quad::new(0.0f32);
    }
}

/// A head's channels for each of the cube's own tokens, as a tile for each part of 64.
#[derive(CubeType)]
pub struct Sums {
    parts: Sequence<Tile>,
}

#[cube]
impl Sums {
    pub fn zeros(#[comptime] count: usize) -> Sums {
        let mut parts = Sequence::<Tile>::new();
        #[unroll]
        for _ in 0..count {
            let mut tile = Tile::zeros();
            clear(&mut tile);
            parts.push(tile);
        }
        Sums { parts }
    }

    pub fn scale(&mut self, factors: Quad) {
        #[unroll]
        for part in 0..self.parts.len() {
            let tile = self.parts.index_mut(part);
            #[unroll]
            for i in 0..ROWS {
                tile.rows[i] *= factors;
            }
        }
    }

    /// Adds the `met` tokens, each times its row of `weights`. The rows past them must be zero.
    pub fn add<E: Float>(
        &mut self,
        stage: &mut Shared<[Quad]>,
        weights: &Tile,
        others: &Heads<E>,
        met: Tokens,
    ) {
        let (count, first_row) = (met.count as usize, 4 * row_quad());
        let mut channels = Array::<Quad>::new(BLOCKS);
        for round in 0..count.div_ceil(DEPTH) {
            #[unroll]
            for part in 0..self.parts.len() {
                others.load_channels(met, round, part, &mut channels);
                sync_cube();
                #[unroll]
                for share in 0..BLOCKS {
                    let (quad, term) = place(share);
                    stage[LEFT + term * PITCH + quad] = channels[share];
                }
                if comptime![part == 0] {
                    stage_weights(stage, weights, first_row, round);
                }
                sync_cube();
                self.parts.index_mut(part).add_terms(&*stage, round, count);
            }
        }
    }

    /// Writes the own tokens' rows of a contiguous result with this many heads.
    pub fn store<E: Float>(&self, result: &mut [E], own: Tokens, heads: u32, size: u32) {
        #[unroll]
        for j in 0..4usize {
            let token = (4 * column_quad() + j) as u32;
            let start = ((own.first + token) * heads + own.head) * size;
            #[unroll]
            for part in 0..self.parts.len() {
                #[unroll]
                for i in 0..ROWS {
                    let channel = (4 * row_quad() + part * SIDE + i) as u32;
                    if token < own.count && channel < size {
                        result[(start + channel) as usize] =
                            E::cast_from(self.parts.index(part).rows[i].extract(j));
                    }
                }
            }
        }
    }
}

/// Makes a round's rows of `weights` the right operand.
#[cube]
fn stage_weights(stage: &mut Shared<[Quad]>, weights: &Tile, first_row: usize, round: usize) {
    if first_row / DEPTH == round {
        #[unroll]
        for i in 0..ROWS {
            stage[RIGHT + (first_row % DEPTH + i) * PITCH + column_quad()] = weights.rows[i];
        }
    }
}
