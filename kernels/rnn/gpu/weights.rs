//! The products of a step: one column of each gate's, for each unit.

use cubecl::prelude::*;

use super::{
    blueprint::{Blueprint, Multiplier, SLAB},
    board::Board,
    seat::Seat,
};
use crate::kernels::tile::{Narrow, Quad, Words, rolled};

/// Which gates are multiplied, and by what.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Stage {
    pub first_gate: usize,
    pub end_gate: usize,
    /// 0 if the gates read one plane of the board, and 1 if each reads its own.
    pub plane_step: usize,
}

/// A unit's view of one direction's [packed](super::packing) weights.
#[derive(CubeType)]
pub struct Weights<N: Size> {
    first: usize,
    seat: Seat,
    resident: Array<Words>,
    narrow: Narrow,
    partial_sums: Shared<[Vector<f32, N>]>,
    #[cube(comptime)]
    blueprint: Blueprint,
}

/// Of the two kinds, a kernel uses one.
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
        seat: Seat,
        #[comptime] blueprint: Blueprint,
    ) -> Weights<N> {
        let first = direction * comptime!(blueprint.direction_words());
        let words = comptime!(blueprint.resident * blueprint.slab_words());
        let own = first
            + seat.column(0usize)
            + seat.split * comptime!(blueprint.own_slabs() * blueprint.slab_words() * blueprint.columns());
        let mut resident = Array::<Words>::new(comptime!(words.max(1)));
        #[unroll]
        for word in 0..words {
            resident[word] = packed[own + comptime!(word * blueprint.columns())];
        }
        let narrow = Narrow::new(
            comptime!(blueprint.units()),
            comptime!(blueprint.multiplier != Multiplier::Emulated),
        );
        let partial_sums = Shared::<[Vector<f32, N>]>::new_slice(comptime!(blueprint.partial_sums().max(1)));
        Weights::<N> { first, seat, resident, narrow, partial_sums, blueprint }
    }

    pub fn bias(&self, packed: &[Words], #[comptime] gate: usize, column: usize) -> f32 {
        let blueprint = comptime!(self.blueprint);
        let word = comptime!(blueprint.slabs() * blueprint.slab_words() + gate * blueprint.parts());
        f32::reinterpret(packed[self.first + column + comptime!(word * blueprint.columns())].extract(0usize))
    }

    /// This column of each gate's product with the board's planes from `plane` on, or zero for a gate
    /// outside the stage. Every unit of the cube must take part, and only those that lead get whole sums.
    pub fn products(
        &mut self,
        packed: &[Words],
        board: &Board<N>,
        plane: usize,
        column: usize,
        step: usize,
        #[comptime] stage: Stage,
    ) -> Array<Vector<f32, N>> {
        let blueprint = comptime!(self.blueprint);
        let (resident, batch) = comptime!((blueprint.resident, blueprint.batch()));
        let (slab_words, parts) = comptime!((blueprint.slab_words(), blueprint.parts()));
        let first_slab = self.seat.split * comptime!(blueprint.own_slabs());
        let mut sums = Sums::<N>::zeros(comptime!(blueprint.gates()));
        #[unroll]
        for slab in 0..resident {
            let first = comptime!(slab * slab_words);
            sums.add_slab(
                &mut self.narrow,
                &self.resident,
                board,
                plane,
                first_slab + slab,
                first,
                stage,
                blueprint,
            );
        }

        let batches = comptime!((blueprint.own_slabs() - resident) / batch);
        if comptime!(batches > 0) {
            let mut words = Array::<Words>::new(comptime!(batch * slab_words));
            for count in 0..rolled(comptime!(batches as u32)) as usize {
                // Every other step goes the other way, and so begins with what the cache still holds.
                let index = select(step.is_multiple_of(2), count, comptime!(batches - 1) - count);
                let slab = first_slab + resident + index * batch;
                let start = self.first + column + slab * comptime!(slab_words * blueprint.columns());
                #[unroll]
                for word in 0..comptime!(batch * slab_words) {
                    if comptime!((stage.first_gate..stage.end_gate).contains(&(word % slab_words / parts))) {
                        words[word] = packed[start + comptime!(word * blueprint.columns())];
                    }
                }
                #[unroll]
                for i in 0..batch {
                    let first = comptime!(i * slab_words);
                    sums.add_slab(&mut self.narrow, &words, board, plane, slab + i, first, stage, blueprint);
                }
            }
        }
        if comptime!(blueprint.is_narrow()) {
            sums.take_own(stage);
        }
        if comptime!(blueprint.splits > 1) {
            self.join(&mut sums.by_gate, stage);
        }
        sums.by_gate
    }

    /// Adds the other units' sums to those of the unit that leads, in a fixed order. The board's barrier keeps the
    /// next call's from overwriting them too soon. A cluster's does so by waiting for what the leaders then
    /// post, an order that compute-sanitizer's racecheck does not follow.
    fn join(&mut self, sums: &mut Array<Vector<f32, N>>, #[comptime] stage: Stage) {
        let (width, gates) = comptime!((self.blueprint.width, self.blueprint.gates()));
        let place = UNIT_POS as usize % width;
        if !self.seat.leads() {
            #[unroll]
            for gate in comptime!(stage.first_gate)..comptime!(stage.end_gate) {
                self.partial_sums[((self.seat.split - 1) * gates + gate) * width + place] = sums[gate];
            }
        }
        sync_cube();
        if self.seat.leads() {
            #[unroll]
            for other in 0..comptime!(self.blueprint.splits - 1) {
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

    /// Adds the terms of a slab, whose weights are the `words` from `first` on.
    #[allow(clippy::too_many_arguments)]
    fn add_slab(
        &mut self,
        narrow: &mut Narrow,
        words: &Array<Words>,
        board: &Board<N>,
        plane: usize,
        slab: usize,
        #[comptime] first: usize,
        #[comptime] stage: Stage,
        #[comptime] blueprint: Blueprint,
    ) {
        #[unroll]
        for gate in comptime!(stage.first_gate)..comptime!(stage.end_gate) {
            let own_plane = plane + comptime!(gate * stage.plane_step);
            if comptime!(blueprint.is_narrow()) {
                let (lane, term) = Narrow::share(blueprint.lanes);
                let mut terms = Quad::empty();
                #[unroll]
                for i in 0..4usize {
                    let values = board.get(own_plane, slab * SLAB + term + i);
                    let last = values.extract(comptime!(blueprint.lanes - 1));
                    terms.insert(i, select(lane == 0, values.extract(0usize), last));
                }
                #[unroll]
                for part in comptime!(2 * gate)..comptime!(2 * gate + 2) {
                    self.by_part[part] =
                        narrow.add(self.by_part[part], words[comptime!(first + part)], terms);
                }
            } else {
                #[unroll]
                for term in 0..SLAB {
                    let word = words[comptime!(first + 4 * gate + term / 4)].extract(comptime!(term % 4));
                    let values = board.get(own_plane, slab * SLAB + term);
                    self.by_gate[gate] = fma(Vector::new(f32::reinterpret(word)), values, self.by_gate[gate]);
                }
            }
        }
    }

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
