//! Bounds on a fragment's elements.

use cubecl::prelude::*;

use super::{
    Fragment, Rows, SharedMemory,
    fragment::{FragmentExpand, pair, trips},
    lane,
};

#[cube]
impl Fragment {
    /// The least of this thread's elements.
    pub fn least(&self) -> f32 {
        let mut least = self.values[0usize];
        for e in 1..trips(32usize, self.hardware) {
            least = least.min(self.values[e]);
        }
        least
    }

    /// The largest element of each of this thread's rows. Every thread must take part.
    pub fn row_maxima(&self, smem: &SharedMemory) -> Rows {
        let mut maxima = pair(self.values[0usize], self.values[2usize]);
        for i in 1..trips(16usize, self.hardware) {
            let e = i / 2 * 4 + i % 2;
            maxima = maxima.max(pair(self.values[e], self.values[e + 2]));
        }
        for step in 0..trips(2usize, self.hardware) as u32 {
            maxima = maxima.max(smem.shuffle(maxima, lane() ^ (1u32 << step)));
        }
        maxima
    }

    /// Raises the elements below `floor` to it. A NaN stays.
    pub fn raise_to(&mut self, floor: f32) {
        for e in 0..trips(32usize, self.hardware) {
            self.values[e] = select(self.values[e] < floor, floor, self.values[e]);
        }
    }
}
