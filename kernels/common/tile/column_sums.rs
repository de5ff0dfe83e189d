//! Sums down a warp's rows of a fragment.

use cubecl::prelude::*;

use super::{
    Fragment, SharedMemory,
    fragment::{FragmentExpand, pair, trips},
    lane,
};

#[cube]
impl Fragment {
    /// The least sum over this warp's sixteen rows, of this thread's columns, or 0. Every thread must take part.
    pub fn least_column_sum(&self, smem: &SharedMemory) -> f32 {
        let mut least = 0.0f32;
        for block in 0..trips(8usize, self.hardware) {
            let e = block * 4;
            let mut sums = pair(self.values[e] + self.values[e + 2], self.values[e + 1] + self.values[e + 3]);
            for step in 0..trips(3usize, self.hardware) as u32 {
                sums += smem.shuffle(sums, lane() ^ (4u32 << step));
            }
            least = least.min(sums.extract(0usize)).min(sums.extract(1usize));
        }
        least
    }
}
