//! A product's way through the exchange: its operands go in, and its sums come back.

use cubecl::prelude::*;

use super::{Adapter, OPERAND_BYTES, TILE_WORDS, fragments::PlaneSums, operand_pair};
use crate::common::tile::{
    Fragment, Packed, SharedMemory, TILE,
    fragment::{column, row, trips},
    product::Operand,
    shared_memory::SharedMemoryExpand,
};

#[cube]
impl SharedMemory {
    /// Adds the products of each of `lefts`, or of its transpose, with consecutive tiles of `right`.
    pub(in crate::common::tile) fn add_cooperative(
        &self,
        sum: &mut Fragment,
        lefts: &Sequence<Packed>,
        #[comptime] transposes_left: bool,
        right: Operand,
        #[comptime] adapter: Adapter,
    ) {
        let shared_left = Operand { tile: self.exchange(), transposed: transposes_left };
        let shared_right = Operand { tile: self.exchange() + OPERAND_BYTES, transposed: right.transposed };
        if comptime![adapter.units.is_some()] {
            let units = comptime![adapter.units.expect("it has just been checked")];
            let sums = PlaneSums::zeros(units);
            #[unroll]
            for block in 0..lefts.len() {
                self.share_factors(lefts.index(block), right, block, comptime![units.is_f16]);
                sums.add(self, shared_left, shared_right);
                self.rendezvous();
            }
            sums.share(self);
            self.rendezvous();
            for e in 0..trips(32usize, self.engine) {
                sum.values[e] += self.float(self.sum_address(row(e), column(e)));
            }
            self.rendezvous();
        } else {
            #[unroll]
            for block in 0..lefts.len() {
                self.share_factors(lefts.index(block), right, block, false);
                self.add_by_loops(sum, shared_left, shared_right, 1u32);
                self.rendezvous();
            }
        }
    }

    /// One element of an operand in the exchange.
    pub(in crate::common::tile) fn shared_element(&self, operand: u32, row: u32, column: u32) -> f32 {
        f32::reinterpret(self.shared_half(operand, row, column) << 16)
    }

    fn share_factors(
        &self,
        left: &Packed,
        right: Operand,
        #[comptime] block: usize,
        #[comptime] is_f16: bool,
    ) {
        let right = self.own_part(right.tile + comptime![block as u32 * TILE]);
        if is_f16 {
            self.share_operand(self.exchange(), &self.in_f16(left));
            self.share_operand(self.exchange() + OPERAND_BYTES, &self.in_f16(&right));
        } else {
            self.share_operand(self.exchange(), left);
            self.share_operand(self.exchange() + OPERAND_BYTES, &right);
        }
        self.rendezvous();
    }

    fn in_f16(&self, packed: &Packed) -> Packed {
        let mut narrowed = Packed::uninitialised(self.engine);
        for word in 0..trips(TILE_WORDS, self.engine) {
            let halves = Vector::<half::f16, Const<2>>::cast_from(operand_pair(packed.words[word]));
            narrowed.words[word] = u32::reinterpret(halves);
        }
        narrowed
    }
}
