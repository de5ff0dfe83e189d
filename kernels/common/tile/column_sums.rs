//! Sums down a warp's rows of a fragment.

use cubecl::prelude::*;

use super::{
    Fragment, Pair, SharedMemory, VECTOR,
    fragment::{FragmentExpand, pair, trips},
    lane, warp,
};

#[cube]
impl Fragment {
    /// Writes this warp's sums to its own of four vectors. Every thread must take part.
    pub fn put_column_sums(&self, smem: &SharedMemory, vectors: u32) {
        let mut sums = Array::<Pair>::new(8usize);
        for block in 0..trips(8usize, self.engine) {
            let e = block * 4;
            sums[block] = pair(self.values[e] + self.values[e + 2], self.values[e + 1] + self.values[e + 3]);
        }
        // At each level a lane hands half of its sums to a partner, until it has only the pair of its own number.
        #[unroll]
        for level in 0..3usize {
            let (half, partner) = (comptime![4usize >> level], comptime![16u32 >> level]);
            let is_upper = lane() & partner != 0;
            for i in 0..trips(half, self.engine) {
                let (lower, upper) = (sums[i], sums[i + half]);
                let received = smem.shuffle(select(is_upper, lower, upper), lane() ^ partner);
                sums[i] = select(is_upper, upper, lower) + received;
            }
        }
        smem.set_pair(
            vectors + warp() * VECTOR + lane() * 8,
            sums[0].extract(0usize),
            sums[0].extract(1usize),
        );
    }

    /// The least sum over this warp's sixteen rows, of this thread's columns, or 0. Every thread must take part.
    pub fn least_column_sum(&self, smem: &SharedMemory) -> f32 {
        let mut least = 0.0f32;
        for block in 0..trips(8usize, self.engine) {
            let e = block * 4;
            let mut sums = pair(self.values[e] + self.values[e + 2], self.values[e + 1] + self.values[e + 3]);
            for step in 0..trips(3usize, self.engine) as u32 {
                sums += smem.shuffle(sums, lane() ^ (4u32 << step));
            }
            least = least.min(sums.extract(0usize)).min(sums.extract(1usize));
        }
        least
    }
}
