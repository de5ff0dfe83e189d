//! The forward and the gradients. A cube has its own tokens in the rows of every tile.
//!
//! At each meeting it reads two tensors of the other side: an early one for a product with its own tokens,
//! and a late one that it adds up. Each is copied while the other is in use.

use cubecl::prelude::*;

use crate::kernels::{
    attention::{Block, Blocks, Input, LEAST_SCORE, Side, Sizes, Tokens},
    tile::{
        Band, Fragment, Launch, Matrix, Packed, Region, Rows, Run, SIDE, Space, TILE, VECTOR, lane, own_rows,
        pair, plain, transposed,
    },
};

/// The space of a cube that holds this many tensors of its own, each in `parts` tiles.
pub fn bytes(own_tensors: u32, parts: u32) -> u32 {
    (2 + own_tensors) * parts * TILE + 2 * VECTOR
}

/// What a gradient's cube finds, and how it uses its space.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Gradient {
    pub input: Input,
    /// Whether the cube has room for only three tensors.
    pub is_cramped: bool,
}

impl Gradient {
    /// The values' gradient needs no values.
    pub fn own_tensors(self) -> u32 {
        if self.input == Input::Values || self.is_cramped { 1 } else { 2 }
    }

    /// Whether the cube's weighted tensor takes turns with the late one, and so is copied for each meeting.
    fn alternates(self) -> bool {
        self.input != Input::Values && self.is_cramped
    }

    /// Where the tensor lies that meets the early one.
    fn partner(self) -> u32 {
        if self.alternates() { LATE } else { OWN + self.own_tensors() - 1 }
    }
}

const EARLY: u32 = 0;
const LATE: u32 = 1;
const OWN: u32 = 2;

#[derive(CubeType)]
struct Task {
    block: Block,
    own: Tokens,
    group: u32,
    meetings: u32,
    #[cube(comptime)]
    side: Side,
    #[cube(comptime)]
    parts: u32,
}

#[cube]
fn region(tokens: Tokens, block: u32) -> Region {
    Region { first_row: tokens.first, rows: tokens.count, head: tokens.head, block }
}

#[cube]
impl Task {
    fn new(blocks: &Blocks, sizes: &Sizes, #[comptime] side: Side, #[comptime] parts: u32) -> Task {
        let (heads, group) = (sizes.heads(side), sizes.group);
        let block = blocks.block(CUBE_POS as u32 / heads);
        let (own, meetings) = (block.own(CUBE_POS as u32 % heads, side), block.meetings(group, side));
        Task { block, own, group, meetings, side, parts }
    }

    /// The first tile of a tensor.
    fn tiles(&self, #[comptime] slot: u32) -> u32 {
        comptime![slot * self.parts * TILE].runtime()
    }

    fn met(&self, meeting: u32) -> Tokens {
        self.block.met(meeting, self.own.head, self.group, self.side)
    }

    fn fetch_own(&self, space: &Space, matrix: &Matrix, #[comptime] slot: u32) {
        matrix.fetch_blocks(space, region(self.own, 0u32), self.tiles(slot), self.parts);
    }

    /// Starts to copy a meeting's tokens, if there is such a meeting.
    fn fetch(&self, space: &Space, matrix: &Matrix, meeting: u32, #[comptime] slot: u32) {
        if meeting < self.meetings {
            matrix.fetch_blocks(space, region(self.met(meeting), 0u32), self.tiles(slot), self.parts);
        }
        space.commit_copies();
    }

    /// The dot products of the cube's own tokens with the met ones.
    fn overlaps(&self, space: &Space, #[comptime] own: u32, #[comptime] met: u32) -> Fragment {
        space.product(plain(self.tiles(own)), transposed(self.tiles(met)), self.parts)
    }

    /// The met tokens that one of the cube's own sees, or is seen by.
    fn run(&self, row: u32, met: Tokens) -> Run {
        let position = self.own.position + row;
        if comptime![self.side == Side::Queries] {
            Run::new(0u32, ((position + 1).max(met.position) - met.position).min(met.count))
        } else {
            Run::new((position.max(met.position) - met.position).min(met.count), met.count)
        }
    }

    fn band(&self, met: Tokens) -> Band {
        let (upper, lower) = own_rows();
        Band::new(self.run(upper, met), self.run(lower, met))
    }

    fn zeros(&self, space: &Space) -> Sequence<Fragment> {
        let mut sums = Sequence::<Fragment>::new();
        #[unroll]
        for _ in 0..self.parts {
            sums.push(space.filled(0.0f32));
        }
        sums
    }

    /// Adds the late tensor's tokens, each times its column of `weights`.
    fn add_late(&self, space: &Space, sums: &mut Sequence<Fragment>, weights: &Packed) {
        #[unroll]
        for part in 0..sums.len() {
            let tile = self.tiles(LATE) + comptime![part as u32 * TILE];
            space.start_adding_registers(sums.index_mut(part), weights, plain(tile));
        }
        #[unroll]
        for part in 0..sums.len() {
            space.settle(sums.index_mut(part));
        }
    }

    fn emit(&self, space: &Space, result: &mut Matrix, sums: &Sequence<Fragment>, factors: Rows) {
        arrive(space);
        #[unroll]
        for part in 0..sums.len() {
            let block = comptime![part as u32].runtime();
            result.emit(space, region(self.own, block), &sums.index(part).times_rows(factors), block * TILE);
        }
    }
}

/// Waits for every copy, and for every thread to be done with the tiles that the next one replaces.
#[cube]
fn arrive(space: &Space) {
    space.await_copies(0u32);
    space.barrier();
}

#[cube]
fn subtract_rows(space: &Space, fragment: &mut Fragment, terms: Rows) {
    fragment.add_scaled(&space.filled(-1.0f32), terms);
}

#[cube(launch_unchecked)]
pub fn attend(
    launch: Launch,
    blocks: Blocks,
    sizes: Sizes,
    q: Matrix,
    k: Matrix,
    v: Matrix,
    mut y: Matrix,
    log_totals: &mut [f32],
    #[comptime] parts: u32,
) {
    let space = Space::open(launch, comptime![bytes(1, parts)]);
    let task = Task::new(&blocks, &sizes, comptime![Side::Queries], parts);
    task.fetch_own(&space, &q, OWN);
    task.fetch(&space, &k, 0u32, EARLY);
    let mut sums = task.zeros(&space);
    let mut largest = Rows::new(LEAST_SCORE);
    // Over this thread's columns alone, until the end.
    let mut totals = Rows::new(0.0f32);
    for meeting in 0..task.meetings {
        arrive(&space);
        task.fetch(&space, &v, meeting, LATE);
        let (met, mut scores) = (task.met(meeting), task.overlaps(&space, OWN, EARLY));
        scores.scale(sizes.scale);
        if met.position + SIDE > task.own.position + 1 {
            scores.fill_outside(task.band(met), LEAST_SCORE);
        }
        let next = largest.max(scores.row_maxima(&space));
        let kept = space.exp2_rows((largest - next) * Rows::new(std::f32::consts::LOG2_E));
        largest = next;
        subtract_rows(&space, &mut scores, largest);
        let weights = scores.exp(&space, 1i32);
        totals = totals * kept + weights.row_sums();
        #[unroll]
        for part in 0..sums.len() {
            sums.index_mut(part).scale_rows(kept);
        }
        arrive(&space);
        task.fetch(&space, &k, meeting + 1, EARLY);
        task.add_late(&space, &mut sums, &weights.operand());
    }

    totals = space.sum_rows(totals);
    task.emit(&space, &mut y, &sums, space.recip_rows(totals));
    let (upper, lower) = own_rows();
    if lane().is_multiple_of(4) && upper < task.own.count {
        log_totals[sizes.query_row(task.own, upper)] = largest.extract(0usize) + totals.extract(0usize).ln();
    }
    if lane().is_multiple_of(4) && lower < task.own.count {
        log_totals[sizes.query_row(task.own, lower)] = largest.extract(1usize) + totals.extract(1usize).ln();
    }
}

/// The tensors that a gradient's cube reads. A side's scored one is `q` or `k`, and its weighted one is the
/// gradient of `y` or `v`.
#[derive(CubeType, CubeLaunch)]
pub struct Operands {
    own_scored: Matrix,
    own_weighted: Matrix,
    /// The other side's scored tensor for the values' gradient, and otherwise its weighted one.
    early: Matrix,
    /// The other side's other tensor.
    late: Matrix,
}

/// Subtracts one field of each query's summary. A cube of keys has them at `vectors`, negated.
#[cube]
fn subtract_summary(
    space: &Space,
    task: &Task,
    sizes: &Sizes,
    summaries: &[f32],
    vectors: u32,
    #[comptime] field: u32,
    fragment: &mut Fragment,
) {
    if comptime![task.side == Side::Queries] {
        let (upper, lower) = own_rows();
        let first = summaries[2 * sizes.query_row(task.own, upper) + field as usize];
        let second = summaries[2 * sizes.query_row(task.own, lower) + field as usize];
        subtract_rows(space, fragment, pair(first, second));
    } else {
        fragment.add_columns(&space.columns(vectors + field * VECTOR));
    }
}

#[cube(launch_unchecked)]
pub fn differentiate(
    launch: Launch,
    blocks: Blocks,
    sizes: Sizes,
    operands: Operands,
    summaries: &[f32],
    mut grad: Matrix,
    #[comptime] gradient: Gradient,
    #[comptime] parts: u32,
) {
    let (input, alternates, partner) = comptime![(gradient.input, gradient.alternates(), gradient.partner())];
    let space = Space::open(launch, comptime![bytes(gradient.own_tensors(), parts)]);
    let task = Task::new(&blocks, &sizes, comptime![input.side()], parts);
    let (is_values, vectors) =
        (comptime![input == Input::Values], task.tiles(comptime![OWN + gradient.own_tensors()]));
    task.fetch_own(&space, &operands.own_scored, OWN);
    if comptime![!is_values] {
        task.fetch_own(&space, &operands.own_weighted, partner);
    }
    task.fetch(&space, &operands.early, 0u32, EARLY);
    let mut sums = task.zeros(&space);
    for meeting in 0..task.meetings {
        let met = task.met(meeting);
        arrive(&space);
        if comptime![!alternates] {
            task.fetch(&space, &operands.late, meeting, LATE);
        }
        if comptime![input != Input::Queries] {
            // The team has a thread for each field of each query.
            let summary = summaries[2 * sizes.query_row(met, UNIT_POS_X / 2) + (UNIT_POS_X % 2) as usize];
            space.set_float(vectors + UNIT_POS_X % 2 * VECTOR + UNIT_POS_X / 2 * 4, -summary);
        }
        // The scores, or else the weights' gradients.
        let mut early = task.overlaps(&space, partner, EARLY);
        arrive(&space);
        if alternates {
            task.fetch(&space, &operands.late, meeting, LATE);
        }
        task.fetch(&space, &operands.early, meeting + 1, EARLY);
        if alternates {
            space.await_copies(1u32);
            space.barrier();
        }
        let mut scores = early.copy();
        if comptime![!is_values] {
            scores.assign(&task.overlaps(&space, OWN, LATE));
        }
        scores.scale(sizes.scale);
        subtract_summary(&space, &task, &sizes, summaries, vectors, 0u32, &mut scores);
        let mut weights = scores.exp(&space, 1i32);
        if comptime![!is_values] {
            subtract_summary(&space, &task, &sizes, summaries, vectors, 1u32, &mut early);
            weights.multiply(&early);
        }
        task.add_late(&space, &mut sums, &weights.band_operand(task.band(met)));
        if alternates {
            space.rendezvous();
            task.fetch_own(&space, &operands.own_weighted, partner);
            space.commit_copies();
        }
    }
    task.emit(&space, &mut grad, &sums, Rows::new(select(is_values.runtime(), 1.0f32, sizes.scale)));
}
