//! Matrices of quads in global memory, and their products.

use cubecl::prelude::*;

use super::{
    factors::{decay_pairs, factor},
    scratch::*,
};
use crate::{common::gpu::register_tile::*, recurrence::portable::layout::Quad};

/// Half of a cube's units load each operand, a block of four rows by a quad at a time.
const LOADERS: usize = UNITS / 2;
const DEPTH_QUADS: usize = DEPTH / 4;

/// The direction of a product's reduction axis in an operand.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Terms {
    /// Along each row.
    Across,
    /// From row to row.
    Down,
}

/// What a left operand is multiplied by as it is loaded.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Weights {
    One,
    /// One, for a square that is zero above its diagonal.
    Causal,
    /// For a square: the strength of the column's token, and the decay from there to the row's.
    Pairs,
    /// The decay from the start of the chunk to each row's token.
    Entering,
    /// The strength of each row's token, and the decay from there to the end.
    Exiting,
}

/// A matrix in a buffer. It is zero past its ends.
#[derive(CubeType)]
pub struct View {
    pub start: usize,
    pub pitch: usize,
    pub rows: usize,
    pub quads: usize,
}

#[cube]
impl View {
    pub fn get<E: Float>(&self, buffer: &[Vector<E, Const<4>>], row: usize, quad: usize) -> Quad {
        let mut values = Quad::new(0.0f32);
        if row < self.rows && quad < self.quads {
            values = Quad::cast_from(buffer[self.start + row * self.pitch + quad]);
        }
        values
    }

    /// The quad at the same position as row `i` of this unit's part of a tile.
    pub fn own<E: Float>(&self, buffer: &[Vector<E, Const<4>>], #[comptime] i: usize) -> Quad {
        self.get::<E>(buffer, 4 * row_quad() + i, column_quad())
    }

    pub fn store<E: Float>(&self, buffer: &mut [Vector<E, Const<4>>], tile: &Tile) {
        #[unroll]
        for i in 0..ROWS {
            let row = 4 * row_quad() + i;
            if row < self.rows && column_quad() < self.quads {
                buffer[self.start + row * self.pitch + column_quad()] = Vector::cast_from(tile.rows[i]);
            }
        }
    }

    fn load<E: Float>(
        &self,
        buffer: &[Vector<E, Const<4>>],
        block: &mut Array<Quad>,
        round: usize,
        #[comptime] terms: Terms,
    ) {
        let (row_quad, quad) = block_of(round, terms);
        #[unroll]
        for i in 0..4usize {
            block[i] = self.get::<E>(buffer, 4 * row_quad + i, quad);
        }
    }
}

/// The quad of rows and the quad of columns that this unit loads in a round.
#[cube]
fn block_of(round: usize, #[comptime] terms: Terms) -> (usize, usize) {
    let loader = UNIT_POS as usize % LOADERS;
    if comptime!(terms == Terms::Down) {
        (round * DEPTH_QUADS + loader / SIDE_QUADS, loader % SIDE_QUADS)
    } else {
        (loader / DEPTH_QUADS, round * DEPTH_QUADS + loader % DEPTH_QUADS)
    }
}

/// Transposes a block if need be, so that its four quads follow the reduction axis. Returns the first one's
/// offset in the operand's shared memory.
#[cube]
fn orient(block: &mut Array<Quad>, #[comptime] terms: Terms) -> usize {
    let (row_quad, quad) = block_of(0usize, terms);
    if comptime!(terms == Terms::Down) {
        4 * row_quad * PITCH + quad
    } else {
        let mut columns = Array::<Quad>::new(4usize);
        #[unroll]
        for i in 0..4usize {
            let mut column = Quad::new(0.0f32);
            #[unroll]
            for row in 0..4usize {
                column.insert(row, block[row].extract(i));
            }
            columns[i] = column;
        }
        #[unroll]
        for i in 0..4usize {
            block[i] = columns[i];
        }
        4 * quad * PITCH + row_quad
    }
}

#[cube]
fn weigh(
    block: &mut Array<Quad>,
    scratch: &[Quad],
    planes: usize,
    round: usize,
    #[comptime] terms: Terms,
    #[comptime] weights: Weights,
) {
    let (row_quad, quad) = block_of(round, terms);
    if comptime!(weights == Weights::Pairs) {
        decay_pairs(block, 0usize, scratch, planes, row_quad, quad);
        let strengths = factor(scratch, planes, STRENGTHS, quad);
        #[unroll]
        for i in 0..4usize {
            block[i] *= strengths;
        }
    } else if comptime!(matches!(weights, Weights::Entering | Weights::Exiting)) {
        let factors = row_weights(scratch, planes, row_quad, weights);
        #[unroll]
        for i in 0..4usize {
            block[i] *= Quad::new(factors.extract(i));
        }
    }
}

/// [`Weights::Entering`] or [`Weights::Exiting`] for a quad of tokens.
#[cube]
pub fn row_weights(scratch: &[Quad], planes: usize, quad: usize, #[comptime] weights: Weights) -> Quad {
    if comptime!(weights == Weights::Entering) {
        factor(scratch, planes, ENTERING, quad)
    } else {
        factor(scratch, planes, EXITING, quad) * factor(scratch, planes, STRENGTHS, quad)
    }
}

/// How a product reads its operands: the left one's terms and weights, and the right one's terms.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Recipe(pub Terms, pub Weights, pub Terms);

/// Adds every row of `left` times every row of `right`, as [`add_product`] does.
#[cube]
pub fn add_rows_by_rows<L: Float, R: Float>(
    tile: &mut Tile,
    stage: &mut Shared<[Quad]>,
    left_buffer: &[Vector<L, Const<4>>],
    left: &View,
    right_buffer: &[Vector<R, Const<4>>],
    right: &View,
) {
    let recipe = comptime!(Recipe(Terms::Across, Weights::One, Terms::Across));
    let no_weights = Array::<Quad>::new(1usize);
    add_product::<L, R>(
        tile,
        stage,
        left_buffer,
        left,
        right_buffer,
        right,
        no_weights.as_slice(),
        0usize,
        recipe,
    );
}

/// Adds the product of the first [`SIDE`] lines of `left` and of `right` to `tile`. Any weights come from
/// `planes` of `scratch`. It has a barrier before it writes to `stage`, but none after its last read.
#[cube]
#[allow(clippy::too_many_arguments)]
pub fn add_product<L: Float, R: Float>(
    tile: &mut Tile,
    stage: &mut Shared<[Quad]>,
    left_buffer: &[Vector<L, Const<4>>],
    left: &View,
    right_buffer: &[Vector<R, Const<4>>],
    right: &View,
    scratch: &[Quad],
    planes: usize,
    #[comptime] recipe: Recipe,
) {
    let left_terms = comptime!(recipe.0);
    let weights = comptime!(recipe.1);
    let right_terms = comptime!(recipe.2);
    let is_down = comptime!(left_terms == Terms::Down);
    let depth = if is_down { left.rows } else { 4 * left.quads };
    let rounds = depth.div_ceil(DEPTH);
    let has_rows = if is_down { row_quad() < left.quads } else { 4 * row_quad() < left.rows };
    let loads_left = (UNIT_POS as usize) < LOADERS;
    let mut block = Array::<Quad>::new(4usize);

    // A load pipeline: each round loads the next operands while it multiplies the previous ones.
    for round in 0..rounds + 1 {
        if round > 0 {
            let place = if loads_left {
                weigh(&mut block, scratch, planes, round - 1, left_terms, weights);
                LEFT + orient(&mut block, left_terms)
            } else {
                RIGHT + orient(&mut block, right_terms)
            };
            sync_cube();
            #[unroll]
            for term in 0..4usize {
                stage[place + term * PITCH] = block[term];
            }
            sync_cube();
        }
        if round < rounds {
            if loads_left {
                left.load::<L>(left_buffer, &mut block, round, left_terms);
            } else {
                right.load::<R>(right_buffer, &mut block, round, right_terms);
            }
        }
        let mut has_terms = round > 0 && has_rows;
        if comptime!(matches!(weights, Weights::Causal | Weights::Pairs)) {
            let diagonal = row_quad() / DEPTH_QUADS + 1;
            has_terms = has_terms && if is_down { round >= diagonal } else { round <= diagonal };
        }
        if has_terms {
            tile.add_terms(&*stage, round - 1, depth);
        }
    }
}
