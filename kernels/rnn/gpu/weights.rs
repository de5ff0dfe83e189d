//! A step's products with the weights. Each thread computes one column of every gate.

use cubecl::prelude::*;

use super::{
    config::{Config, K_TILE, Multiplier},
    step_buffer::StepBuffer,
    thread_map::ThreadMap,
};
use crate::common::tile::{Narrow, Quad, Words, rolled};

/// The gates that one product covers, and where their input vectors are.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Stage {
    pub first_gate: usize,
    pub end_gate: usize,
    /// 0 if all gates read the same slot of the step buffer, and 1 if each reads its own.
    pub slot_step: usize,
}

/// A thread's view of one direction's [packed](super::packing) weights.
#[derive(CubeType)]
pub struct Weights<N: Size> {
    first: usize,
    thread: ThreadMap,
    resident: Array<Words>,
    narrow: Narrow,
    partial_sums: Shared<[Vector<f32, N>]>,
    #[cube(comptime)]
    config: Config,
}

/// The accumulators. Scalar products add to `by_gate`. Tensor cores add to `by_part`, which `take_own` then
/// copies to `by_gate`.
#[derive(CubeType)]
struct Sums<N: Size> {
    by_gate: Array<Vector<f32, N>>,
    by_part: Array<Quad>,
}

#[cube]
impl<N: Size> Weights<N> {
    pub fn open(
        packed: &[Words],
        direction: usize,
        thread: ThreadMap,
        #[comptime] config: Config,
    ) -> Weights<N> {
        let first = direction * comptime!(config.direction_words());
        let words = comptime!(config.resident * config.k_tile_words());
        let own = first
            + thread.column(0usize)
            + thread.split * comptime!(config.own_k_tiles() * config.k_tile_words() * config.columns());
        let mut resident = Array::<Words>::new(comptime!(words.max(1)));
        #[unroll]
        for word in 0..words {
            resident[word] = packed[own + comptime!(word * config.columns())];
        }
        let narrow =
            Narrow::new(comptime!(config.threads()), comptime!(config.multiplier != Multiplier::Emulated));
        let partial_sums = Shared::<[Vector<f32, N>]>::new_slice(comptime!(config.partial_sums().max(1)));
        Weights::<N> { first, thread, resident, narrow, partial_sums, config }
    }

    pub fn bias(&self, packed: &[Words], #[comptime] gate: usize, column: usize) -> f32 {
        let config = comptime!(self.config);
        let word = comptime!(config.k_tiles() * config.k_tile_words() + gate * config.parts());
        f32::reinterpret(packed[self.first + column + comptime!(word * config.columns())].extract(0usize))
    }

    /// Multiplies the vectors from `slot` on by each gate's weights, and returns this column of each result,
    /// or zero for a gate outside the stage. Every thread of the cube must call this, and only leaders get
    /// complete sums.
    pub fn products(
        &mut self,
        packed: &[Words],
        buffer: &StepBuffer<N>,
        slot: usize,
        column: usize,
        step: usize,
        #[comptime] stage: Stage,
    ) -> Array<Vector<f32, N>> {
        let config = comptime!(self.config);
        let (resident, in_flight) = comptime!((config.resident, config.in_flight()));
        let (k_tile_words, parts) = comptime!((config.k_tile_words(), config.parts()));
        let first_k_tile = self.thread.split * comptime!(config.own_k_tiles());
        let mut sums = Sums::<N>::zeros(comptime!(config.gates()));
        #[unroll]
        for k_tile in 0..resident {
            let first = comptime!(k_tile * k_tile_words);
            sums.add_k_tile(
                &mut self.narrow,
                &self.resident,
                buffer,
                slot,
                first_k_tile + k_tile,
                first,
                stage,
                config,
            );
        }

        let load_groups = comptime!((config.own_k_tiles() - resident) / in_flight);
        if comptime!(load_groups > 0) {
            let mut words = Array::<Words>::new(comptime!(in_flight * k_tile_words));
            for count in 0..rolled(comptime!(load_groups as u32)) as usize {
                // Odd steps read the weights in reverse, and so start with those still in the cache.
                let index = select(step.is_multiple_of(2), count, comptime!(load_groups - 1) - count);
                let k_tile = first_k_tile + resident + index * in_flight;
                let start = self.first + column + k_tile * comptime!(k_tile_words * config.columns());
                #[unroll]
                for word in 0..comptime!(in_flight * k_tile_words) {
                    if comptime!((stage.first_gate..stage.end_gate).contains(&(word % k_tile_words / parts)))
                    {
                        words[word] = packed[start + comptime!(word * config.columns())];
                    }
                }
                #[unroll]
                for i in 0..in_flight {
                    let first = comptime!(i * k_tile_words);
                    sums.add_k_tile(&mut self.narrow, &words, buffer, slot, k_tile + i, first, stage, config);
                }
            }
        }
        if comptime!(config.is_narrow()) {
            sums.take_own(stage);
        }
        if comptime!(config.splits > 1) {
            self.reduce_splits(&mut sums.by_gate, stage);
        }
        sums.by_gate
    }

    /// The split-K reduction: each leader adds the other threads' sums to its own, in a fixed order. The step
    /// buffer's barrier stops the next call from overwriting `partial_sums` too soon. In a cluster it does so
    /// by waiting for what the leaders publish, an order that compute-sanitizer's racecheck cannot see.
    fn reduce_splits(&mut self, sums: &mut Array<Vector<f32, N>>, #[comptime] stage: Stage) {
        let (width, gates) = comptime!((self.config.width, self.config.gates()));
        let place = UNIT_POS as usize % width;
        if !self.thread.is_leader() {
            #[unroll]
            for gate in comptime!(stage.first_gate)..comptime!(stage.end_gate) {
                self.partial_sums[((self.thread.split - 1) * gates + gate) * width + place] = sums[gate];
            }
        }
        sync_cube();
        if self.thread.is_leader() {
            #[unroll]
            for other in 0..comptime!(self.config.splits - 1) {
                #[unroll]
                for gate in comptime!(stage.first_gate)..comptime!(stage.end_gate) {
                    sums[gate] += self.partial_sums[comptime!((other * gates + gate) * width) + place];
                }
            }
        }
    }
}

#[cube]
impl<N: Size> Sums<N> {
    fn zeros(#[comptime] gates: usize) -> Sums<N> {
        let mut sums = Sums::<N> { by_gate: Array::new(gates), by_part: Array::new(comptime!(2 * gates)) };
        #[unroll]
        for gate in 0..gates {
            sums.by_gate[gate] = Vector::new(0.0f32);
            sums.by_part[comptime!(2 * gate)] = Quad::new(0.0f32);
            sums.by_part[comptime!(2 * gate + 1)] = Quad::new(0.0f32);
        }
        sums
    }

    /// Accumulates one K-tile, whose weights start at `words[first]`.
    #[allow(clippy::too_many_arguments)]
    fn add_k_tile(
        &mut self,
        narrow: &mut Narrow,
        words: &Array<Words>,
        buffer: &StepBuffer<N>,
        slot: usize,
        k_tile: usize,
        #[comptime] first: usize,
        #[comptime] stage: Stage,
        #[comptime] config: Config,
    ) {
        #[unroll]
        for gate in comptime!(stage.first_gate)..comptime!(stage.end_gate) {
            let own_slot = slot + comptime!(gate * stage.slot_step);
            if comptime!(config.is_narrow()) {
                let (lane, term) = Narrow::share(config.lanes);
                let mut terms = Quad::empty();
                #[unroll]
                for i in 0..4usize {
                    let values = buffer.get(own_slot, k_tile * K_TILE + term + i);
                    let last = values.extract(comptime!(config.lanes - 1));
                    terms.insert(i, select(lane == 0, values.extract(0usize), last));
                }
                #[unroll]
                for part in comptime!(2 * gate)..comptime!(2 * gate + 2) {
                    self.by_part[part] =
                        narrow.add(self.by_part[part], words[comptime!(first + part)], terms);
                }
            } else {
                #[unroll]
                for term in 0..K_TILE {
                    let word = words[comptime!(first + 4 * gate + term / 4)].extract(comptime!(term % 4));
                    let values = buffer.get(own_slot, k_tile * K_TILE + term);
                    self.by_gate[gate] = fma(Vector::new(f32::reinterpret(word)), values, self.by_gate[gate]);
                }
            }
        }
    }

    /// Extracts this thread's column from the tensor core's accumulators.
    fn take_own(&mut self, #[comptime] stage: Stage) {
        #[unroll]
        for gate in comptime!(stage.first_gate)..comptime!(stage.end_gate) {
            let (first, second) = (self.by_part[comptime!(2 * gate)], self.by_part[comptime!(2 * gate + 1)]);
            let mut values = Vector::<f32, N>::empty();
            #[unroll]
            for lane in 0..N::value() {
                values.insert(lane, Narrow::own_sum(first, second, lane));
            }
            self.by_gate[gate] = values;
        }
    }
}
