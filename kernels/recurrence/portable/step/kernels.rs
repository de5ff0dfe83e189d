//! The single step's device code. A task is one value head of one sequence.

use cubecl::prelude::*;

use crate::{
    common::gpu::{
        rows::{Source, decay},
        strip::{SHARES, STRIP, Strip},
    },
    recurrence::portable::layout::*,
};

pub const GATHER_UNITS: usize = 64;
/// A gated task has a cube for each of its query, key, value and gates, so that their loads do not wait for each other.
pub const GATED_CUBES: usize = 4;
/// The rows that each unit loads at once. A barrier follows them, which keeps more of those loads in flight.
const BATCH: usize = 8;
pub const GATES: usize = GATE_SKIP + 1;

#[derive(CubeLaunch, CubeType)]
pub struct Heads {
    tasks: usize,
    /// The distance between two tasks' operands.
    pitch: usize,
    value_heads: usize,
    key_heads: usize,
    key_head_step: usize,
    key_size: usize,
    value_size: usize,
}

#[cube]
impl Heads {
    /// The task's row of a key-sized input.
    fn key_row(&self, task: usize) -> usize {
        task / self.value_heads * self.key_heads
            + task % self.value_heads / self.key_head_step % self.key_heads
    }

    fn key(&self, task: usize, #[comptime] slot: usize) -> usize {
        task * self.pitch + slot * self.key_size
    }

    fn value(&self, task: usize) -> usize {
        (task + 1) * self.pitch - GATES - self.value_size
    }

    fn gate(&self, task: usize, #[comptime] gate: usize) -> usize {
        (task + 1) * self.pitch - GATES + gate
    }
}

#[cube]
fn copy_row<E: Float>(source: &Source<E>, row: usize, factor: f32, operands: &mut [f32], first: usize) {
    let start = source.start(row);
    for column in range_stepped(UNIT_POS as usize, source.width, GATHER_UNITS) {
        operands[first + column] = factor * source.read(start, column);
    }
}

/// All units must call this, and only once.
#[cube]
fn norm<E: Float>(source: &Source<E>, row: usize, epsilon: f32, shares: &mut Shared<[f32]>) -> f32 {
    let start = source.start(row);
    let mut share = 0.0f32;
    for column in range_stepped(UNIT_POS as usize, source.width, GATHER_UNITS) {
        let value = source.read(start, column);
        share += value * value;
    }
    shares[UNIT_POS as usize] = share;
    sync_cube();
    let mut square = 0.0f32;
    for unit in 0..GATHER_UNITS {
        square += shares[unit];
    }
    (square + epsilon).sqrt()
}

#[cube]
fn copy_decays(log_decays: &Source<f32>, row: usize, operands: &mut [f32], first: usize) {
    let start = log_decays.start(row);
    for column in range_stepped(UNIT_POS as usize, log_decays.width, GATHER_UNITS) {
        operands[first + column] = decay(log_decays.read(start, column));
    }
}

#[cube(launch_unchecked)]
pub fn gather_low_rank<E: Float>(
    query: &Source<E>,
    key: &Source<E>,
    log_decay: &Source<f32>,
    probe: &Source<E>,
    correction: &Source<E>,
    value: &Source<E>,
    operands: &mut [f32],
    heads: &Heads,
    #[define(E)] _dtype: ElemType,
) {
    let task = CUBE_POS;
    if task >= heads.tasks {
        terminate!();
    }
    let row = heads.key_row(task);
    copy_row::<E>(query, row, 1.0f32, operands, heads.key(task, QUERY));
    copy_row::<E>(key, row, 1.0f32, operands, heads.key(task, KEY));
    copy_row::<E>(probe, row, 1.0f32, operands, heads.key(task, PROBE));
    copy_row::<E>(correction, row, 1.0f32, operands, heads.key(task, CORRECTION));
    copy_row::<E>(value, task, 1.0f32, operands, heads.value(task));
    copy_decays(log_decay, row, operands, heads.key(task, DECAY));
}

#[cube(launch_unchecked)]
pub fn gather_gated<E: Float>(
    query: &Source<E>,
    key: &Source<E>,
    value: &Source<E>,
    strengths: &Source<f32>,
    log_decays_or_rates: &Source<f32>,
    skips: &Source<f32>,
    operands: &mut [f32],
    heads: &Heads,
    scale: f32,
    epsilon: f32,
    has_skip: u32,
    #[comptime] normalizes: bool,
    #[comptime] has_rate: bool,
    #[comptime] form: Form,
    #[define(E)] _dtype: ElemType,
) {
    let (task, role) = (CUBE_POS / GATED_CUBES, CUBE_POS % GATED_CUBES);
    if task >= heads.tasks {
        terminate!();
    }
    let row = heads.key_row(task);
    let mut shares = Shared::<[f32]>::new_slice(GATHER_UNITS);
    if role == 0 {
        let factor = if normalizes { scale / norm::<E>(query, row, epsilon, &mut shares) } else { scale };
        copy_row::<E>(query, row, factor, operands, heads.key(task, QUERY));
    } else if role == 1 {
        let mut factor = 1.0f32;
        if normalizes {
            factor /= norm::<E>(key, row, epsilon, &mut shares);
        }
        copy_row::<E>(key, row, factor, operands, heads.key(task, KEY));
    } else if role == 2 {
        copy_row::<E>(value, task, 1.0f32, operands, heads.value(task));
        if comptime!(form == Form::ChannelDelta) {
            copy_decays(log_decays_or_rates, task, operands, heads.key(task, DECAY));
        }
    } else if UNIT_POS == 0 {
        let (sequence, head) = (task / heads.value_heads, task % heads.value_heads);
        let strength = strengths.read(strengths.start(sequence), head);
        if comptime!(form.has_gates()) {
            let log_decay = if has_rate {
                strength * log_decays_or_rates.read(log_decays_or_rates.start(0usize), head)
            } else {
                log_decays_or_rates.read(log_decays_or_rates.start(sequence), head)
            };
            operands[heads.gate(task, GATE_DECAY)] = decay(log_decay);
        }
        let mut skip = 0.0f32;
        if has_skip != 0 {
            skip = skips.read(skips.start(0usize), head);
        }
        operands[heads.gate(task, GATE_STRENGTH)] = strength;
        operands[heads.gate(task, GATE_SKIP)] = skip;
    }
}

/// Loads a unit's [`BATCH`] of rows, from `top` on. Those past the last of the `rows` repeat it.
#[cube]
fn load_rows(values: &[f32], first: usize, step: usize, top: usize, rows: usize, batch: &mut Array<f32>) {
    #[unroll]
    for i in 0..BATCH {
        batch[i] = values[first + (top + comptime!(i * STRIP)).min(rows - 1) * step];
    }
}

/// A cube takes a strip of one task's state, whose rows are the keys. A probe reads it a second time,
/// from the cache.
#[cube(launch_unchecked)]
pub fn advance_state<E: Float>(
    operands: &[f32],
    start: &[f32],
    end: &mut [f32],
    outputs: &mut [E],
    heads: &Heads,
    row_step: usize,
    column_step: usize,
    has_start: u32,
    #[comptime] form: Form,
    #[define(E)] _dtype: ElemType,
) {
    let strips = heads.value_size.div_ceil(STRIP);
    let task = CUBE_POS / strips;
    if task >= heads.tasks {
        terminate!();
    }
    let strip = Strip::for_row_step(row_step);
    let own_column = CUBE_POS % strips * STRIP + strip.lane;
    // Every unit must reach the barriers, so spare ones repeat the last column.
    let is_live = own_column < heads.value_size;
    let column = own_column.min(heads.value_size - 1);
    let first = task * heads.key_size * heads.value_size + column * column_step;
    let value = operands[heads.value(task) + column];
    let mut kept = 1.0f32;
    let mut strength = 1.0f32;
    let mut skip = 0.0f32;
    if comptime!(form.has_gates()) {
        kept = operands[heads.gate(task, GATE_DECAY)];
        skip = operands[heads.gate(task, GATE_SKIP)];
    }
    if comptime!(form != Form::LowRank) {
        strength = operands[heads.gate(task, GATE_STRENGTH)];
    }
    let mut shares = Shared::<[f32]>::new_slice(2 * SHARES);
    let mut elements = Array::<f32>::new(BATCH);
    let mut keys = Array::<f32>::new(BATCH);
    let mut decays = Array::<f32>::new(BATCH);
    let rows = heads.key_size;

    let mut probed = 0.0f32;
    if comptime!(form.has_probe()) {
        let probe = heads.key(task, comptime!(if form == Form::LowRank { PROBE } else { KEY }));
        let mut share = 0.0f32;
        for round in range_stepped(0usize, select(has_start != 0, rows, 0usize), BATCH * STRIP) {
            let top = round + strip.part;
            load_rows(start, first, row_step, top, rows, &mut elements);
            load_rows(operands, probe, 1usize, top, rows, &mut keys);
            if comptime!(form == Form::ChannelDelta) {
                load_rows(operands, heads.key(task, DECAY), 1usize, top, rows, &mut decays);
            }
            sync_cube();
            #[unroll]
            for i in 0..BATCH {
                let mut factor = keys[i];
                if comptime!(form == Form::ChannelDelta) {
                    factor *= decays[i];
                }
                share = select(top + comptime!(i * STRIP) < rows, fma(factor, elements[i], share), share);
            }
        }
        probed = strip.total(&mut shares, 0usize, share);
    }

    let mut written = value;
    if comptime!(form != Form::LowRank) {
        written = strength * (value - kept * probed);
    }
    let mut queries = Array::<f32>::new(BATCH);
    let mut corrections = Array::<f32>::new(BATCH);
    let mut share = 0.0f32;
    for round in range_stepped(0usize, rows, BATCH * STRIP) {
        let top = round + strip.part;
        if has_start != 0 {
            load_rows(start, first, row_step, top, rows, &mut elements);
        }
        load_rows(operands, heads.key(task, KEY), 1usize, top, rows, &mut keys);
        load_rows(operands, heads.key(task, QUERY), 1usize, top, rows, &mut queries);
        if comptime!(!form.has_gates()) {
            load_rows(operands, heads.key(task, DECAY), 1usize, top, rows, &mut decays);
        }
        if comptime!(form == Form::LowRank) {
            load_rows(operands, heads.key(task, CORRECTION), 1usize, top, rows, &mut corrections);
        }
        sync_cube();
        #[unroll]
        for i in 0..BATCH {
            let row = top + comptime!(i * STRIP);
            let mut element = keys[i] * written;
            if comptime!(!form.has_gates()) {
                kept = decays[i];
            }
            if comptime!(form == Form::LowRank) {
                element = fma(corrections[i], probed, element);
            }
            if has_start != 0 {
                element = fma(kept, elements[i], element);
            }
            if is_live && row < rows {
                end[first + row * row_step] = element;
            }
            share = select(row < rows, fma(queries[i], element, share), share);
        }
    }
    let mut output = strip.total(&mut shares, 1usize, share);
    if comptime!(form.has_gates()) {
        output = fma(skip, value, output);
    }
    if is_live && strip.part == 0 {
        outputs[task * heads.value_size + column] = E::cast_from(output);
    }
}
