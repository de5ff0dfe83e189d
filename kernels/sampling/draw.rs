//! Turns costs into weights, and finds the candidate at which their running sum passes a mark.
//!
//! The search descends a tree of sums, so a rare token's weight is never rounded by adding it to a common one's.

use cubecl::prelude::*;

use super::{Rows, SEGMENT, Table, costs::BANNED};
use crate::common::gpu::items::{UNITS, cube_sum};

/// Enough for three [`SumTree`]s, and for any other kernel here.
pub const SHARED_BYTES: usize = 3 * 2 * UNITS * size_of::<f32>();

/// A cube takes a segment of a row's candidates. Each cost becomes its probability over that of the likeliest.
#[cube(launch_unchecked)]
pub fn weigh(costs: &mut [f32], least: &[f32], sums: &mut [f32], rows: &Rows, inverse_temperature: f32) {
    let (row, first) = (CUBE_POS / rows.segments, CUBE_POS % rows.segments * SEGMENT + UNIT_POS as usize);
    if row >= rows.count {
        terminate!();
    }
    let mut share = 0.0f32;
    #[unroll]
    for i in 0..comptime!(SEGMENT / UNITS) {
        let candidate = first + comptime!(i * UNITS);
        if candidate < rows.candidates {
            let at = row * rows.vocabulary + candidate;
            let cost = costs[at];
            let weight = select(cost < BANNED, ((least[row] - cost) * inverse_temperature).exp(), 0.0f32);
            costs[at] = weight;
            share += weight;
        }
    }
    let sum = cube_sum(share);
    if UNIT_POS == 0 {
        sums[CUBE_POS] = sum;
    }
}

/// The weight that a search has yet to pass, as the sum of two floats.
#[derive(CubeType, CubeTypeMut)]
struct Mark {
    high: f32,
    low: f32,
}

#[cube]
impl Mark {
    /// The share `high + low` of a `total`.
    fn new(high: f32, low: f32, total: f32) -> Self {
        let rounded = high * total;
        Mark { high: rounded, low: fma(low, total, fma(high, total, -rounded)) }
    }

    /// Passes `weight` if the mark lies beyond it, and says whether it did. Whatever the rounding, it never
    /// stays on a weight of zero, nor moves on to a `next` one of zero.
    fn pass(&mut self, weight: f32, next: f32) -> bool {
        let passes = next > 0.0f32 && (weight == 0.0f32 || self.high - weight + self.low > 0.0f32);
        self.high -= select(passes, weight, 0.0f32);
        passes
    }
}

/// The sums of `count` values from `first` on. Each unit's run of them is a leaf, and node `n` adds `2n` and `2n + 1`.
#[derive(CubeType)]
struct SumTree {
    nodes: Shared<[f32]>,
    first: usize,
    count: usize,
    run: usize,
}

#[cube]
impl SumTree {
    /// Every unit must call it.
    fn new(values: &[f32], first: usize, count: usize) -> Self {
        let (unit, run) = (UNIT_POS as usize, count.div_ceil(UNITS));
        let mut leaf = 0.0f32;
        for index in unit * run..((unit + 1) * run).min(count) {
            leaf += values[first + index];
        }
        // The compiler may give this the memory of an earlier tree.
        sync_cube();
        let mut nodes = Shared::<[f32]>::new_slice(2 * UNITS);
        nodes[UNITS + unit] = leaf;
        sync_cube();
        #[unroll]
        for level in 1..comptime!(UNITS.ilog2() as usize + 1) {
            let width = comptime!(UNITS >> level);
            if unit < width {
                let node = unit + width;
                let sum = nodes[2 * node] + nodes[2 * node + 1];
                nodes[node] = sum;
            }
            sync_cube();
        }
        SumTree { nodes, first, count, run }
    }

    fn total(&self) -> f32 {
        self.nodes[1]
    }

    /// The index of the value in which the mark lies. The mark passes those before it.
    fn find(&self, values: &[f32], mark: &mut Mark) -> usize {
        let mut node = 1usize;
        for _ in 0..comptime!(UNITS.ilog2()) {
            let passes = mark.pass(self.nodes[2 * node], self.nodes[2 * node + 1]);
            node = 2 * node + select(passes, 1usize, 0usize);
        }
        let start = (node - UNITS) * self.run;
        let mut found = start;
        for next in start + 1..(start + self.run).min(self.count) {
            if mark.pass(values[self.first + found], values[self.first + next]) {
                found = next;
            }
        }
        found
    }
}

/// The candidate of a row in which the mark lies. Every unit must call it.
#[cube]
fn find_candidate(weights: &[f32], sums: &[f32], segments: &SumTree, rows: &Rows, mark: &mut Mark) -> usize {
    let start = segments.find(sums, mark) * SEGMENT;
    let within =
        SumTree::new(weights, CUBE_POS * rows.vocabulary + start, (rows.candidates - start).min(SEGMENT));
    start + within.find(weights, mark)
}

/// A cube takes a row, and all of its units make the same search. The token of a faulty row stays.
#[cube(launch_unchecked)]
#[allow(clippy::too_many_arguments)]
pub fn draw_token(
    weights: &[f32],
    sums: &[f32],
    order: &[u32],
    table: &Table,
    tokens: &mut [f32],
    rows: &Rows,
    share_high: f32,
    share_low: f32,
    #[comptime] is_sorted: bool,
    #[comptime] has_share: bool,
) {
    let row = CUBE_POS;
    if row >= rows.count {
        terminate!();
    }
    let (sequence, row_start) = (rows.first + row, row * rows.vocabulary);
    let segments = SumTree::new(sums, row * rows.segments, rows.segments);
    let mut total = segments.total();
    let mut last = rows.candidates - 1;
    if has_share {
        let mut cut = Mark::new(share_high, share_low, total);
        let whole_cut = cut.high;
        last = find_candidate(weights, sums, &segments, rows, &mut cut);
        total = whole_cut - cut.high + weights[row_start + last];
    }
    let at = table.first_row + sequence * table.pitch;
    let mut mark = Mark::new(f32::reinterpret(table.words[at]), f32::reinterpret(table.words[at + 1]), total);
    let candidate = find_candidate(weights, sums, &segments, rows, &mut mark).min(last);
    if UNIT_POS == 0 && tokens[sequence] >= 0.0f32 {
        tokens[sequence] =
            if is_sorted { f32::cast_from(order[row_start + candidate]) } else { f32::cast_from(candidate) };
    }
}
