//! Asks the L2 cache for f32 tiles that will be fetched later.

use cubecl::prelude::*;

use super::{
    Floats, Region, SIDE, SharedMemory,
    floats::FloatsExpand,
    ptx::{self, Pair},
};

#[cube]
impl Floats {
    /// Each thread asks for half a row, which is one line of the cache.
    pub fn anticipate(&self, smem: &SharedMemory, region: Region) {
        if smem.has_ptx() {
            let (row, column) = (UNIT_POS_X / 2, region.block * SIDE + UNIT_POS_X % 2 * 32);
            if row < region.rows && column < self.size {
                let index =
                    ((region.first_row + row) * self.heads + region.head) * (self.size / 2) + column / 2;
                ptx::prefetch::<Pair>(self.data[index as usize..].as_ptr());
            }
        }
    }
}
