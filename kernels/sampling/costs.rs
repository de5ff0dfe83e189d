//! Turns logits into costs, and finds the least of each row.

use cubecl::prelude::*;

use super::{MARK_WORDS, Rows, SEGMENT, Table};
use crate::common::gpu::items::UNITS;

/// Costs are clamped to this, so that no difference of two overflows.
const LIMIT: f32 = 1e38;
/// The cost of a token that may not be drawn. WGSL has no infinity.
pub const BANNED: f32 = 1.5e38;
/// The cost of a logit that is not finite, which so becomes its row's least.
const FAULTY: f32 = -1.5e38;

/// The likeliest of some tokens. Ties go to the lower token.
#[derive(CubeType, CubeTypeMut)]
struct Best {
    cost: f32,
    token: f32,
}

#[cube]
impl Best {
    fn of_nothing() -> Self {
        Best { cost: BANNED, token: 0.0f32 }
    }

    fn add(&mut self, cost: f32, token: f32) {
        if cost < self.cost || (cost == self.cost && token < self.token) {
            self.cost = cost;
            self.token = token;
        }
    }

    /// Gives the first unit the best of the cube. Every unit must call it.
    fn join(&mut self) {
        let unit = UNIT_POS as usize;
        let mut cells = Shared::<[f32]>::new_slice(2 * UNITS);
        #[unroll]
        for level in 1..comptime!(UNITS.ilog2() as usize + 1) {
            let half = comptime!(UNITS >> level);
            if unit >= half && unit < 2 * half {
                cells[unit] = self.cost;
                cells[UNITS + unit] = self.token;
            }
            sync_cube();
            if unit < half {
                self.add(cells[unit + half], cells[UNITS + unit + half]);
            }
        }
    }
}

#[cube]
fn has_token(table: &Table, set_start: usize, token: usize) -> bool {
    (table.words[set_start + token / 32] >> (token as u32 % 32)) & 1 == 1
}

/// A cube takes a segment of a row, and leaves its [`Best`] in `bests`.
#[cube(launch_unchecked)]
#[allow(clippy::too_many_arguments)]
pub fn find_costs<E: Float>(
    logits: &[E],
    last_tokens: &[f32],
    table: &Table,
    costs: &mut [f32],
    bests: &mut [f32],
    rows: &Rows,
    pitch: usize,
    penalty: f32,
    #[define(E)] _dtype: ElemType,
) {
    let (row, first) = (CUBE_POS / rows.segments, CUBE_POS % rows.segments * SEGMENT + UNIT_POS as usize);
    if row >= rows.count {
        terminate!();
    }
    let sequence = rows.first + row;
    let seen = table.first_row + sequence * table.pitch + MARK_WORDS;
    let mut best = Best::of_nothing();
    #[unroll]
    for i in 0..comptime!(SEGMENT / UNITS) {
        let token = (first + comptime!(i * UNITS)).min(rows.vocabulary - 1);
        let mut logit = f32::cast_from(logits[sequence * pitch + token]);
        let mut result = f32::cast_from(token);
        if table.pitch > MARK_WORDS {
            let is_seen = has_token(table, seen, token) || last_tokens[sequence] == result;
            logit = select(is_seen, select(logit < 0.0f32, logit * penalty, logit / penalty), logit);
        }
        let mut cost = (-logit).clamp(-LIMIT, LIMIT);
        // A shader's comparisons need not see values that are not finite.
        let bits = u32::reinterpret(logit);
        if bits & 0x7f80_0000u32 == 0x7f80_0000u32 {
            cost = FAULTY;
            result =
                select(bits == 0x7f80_0000u32, -2.0f32, select(bits == 0xff80_0000u32, -3.0f32, -1.0f32));
        }
        cost = select(has_token(table, 0usize, token), cost, BANNED);
        best.add(cost, result);
        if first + comptime!(i * UNITS) < rows.vocabulary {
            costs[row * rows.vocabulary + token] = cost;
        }
    }
    best.join();
    if UNIT_POS == 0 {
        bests[2 * CUBE_POS] = best.cost;
        bests[2 * CUBE_POS + 1] = best.token;
    }
}

/// A cube takes the `bests` of a row.
#[cube(launch_unchecked)]
pub fn choose_likeliest(bests: &[f32], least: &mut [f32], tokens: &mut [f32], rows: &Rows) {
    let row = CUBE_POS;
    if row >= rows.count {
        terminate!();
    }
    let mut best = Best::of_nothing();
    for segment in range_stepped(UNIT_POS as usize, rows.segments, UNITS) {
        let at = 2 * (row * rows.segments + segment);
        best.add(bests[at], bests[at + 1]);
    }
    best.join();
    if UNIT_POS == 0 {
        least[row] = best.cost;
        tokens[rows.first + row] = best.token;
    }
}
