//! Operands that pass from one kernel's registers to another's, without taking any of its shared memory.

use cubecl::prelude::*;

use super::{
    Engine, Fragment, Packed, THREADS,
    fragment::{FragmentExpand, trips},
    ptx::Words,
};

/// The accesses that move one thread's part of an operand.
fn accesses(engine: Engine) -> usize {
    if engine.rounds() { 4 } else { 8 }
}

#[cube]
impl Fragment {
    /// Rounds this into tile `index` of a buffer, as it lies in the registers.
    pub fn spill_rounded(&self, buffer: &mut [Words], index: u32) {
        let (packed, count) = (self.operand(), comptime![accesses(self.engine)]);
        for access in 0..trips(count, self.engine) {
            let mut words = Words::empty();
            #[unroll]
            for i in 0..4usize {
                words.insert(i, packed.words[access * 4 + i]);
            }
            buffer[(index as usize * count + access) * THREADS as usize + UNIT_POS_X as usize] = words;
        }
    }

    /// Reads what [`spill_rounded`](Self::spill_rounded) wrote.
    pub fn reload_rounded(&mut self, buffer: &[Words], index: u32) {
        let mut packed = Packed::uninitialised(self.engine);
        let count = comptime![accesses(self.engine)];
        for access in 0..trips(count, self.engine) {
            let words = buffer[(index as usize * count + access) * THREADS as usize + UNIT_POS_X as usize];
            #[unroll]
            for i in 0..4usize {
                packed.words[access * 4 + i] = words.extract(i);
            }
        }
        self.assign(&packed.unpack(self.engine));
    }
}
