//! Bounds on a fragment's elements.

use cubecl::prelude::*;

use super::{
    Fragment, Rows, SharedMemory,
    fragment::{FragmentExpand, pair, trips},
    lane,
    shared_memory::SharedMemoryExpand,
};
use crate::common::gpu::activation::max;

#[cube]
impl Fragment {
    /// The least of this thread's elements.
    pub fn least(&self) -> f32 {
        let mut least = self.values[0usize];
        for e in 1..trips(32usize, self.engine) {
            least = least.min(self.values[e]);
        }
        least
    }

    /// The largest of this thread's elements in each of its rows. [`SharedMemory::max_rows`] completes that.
    pub fn own_row_maxima(&self) -> Rows {
        let mut maxima = pair(self.values[0usize], self.values[2usize]);
        for i in 1..trips(16usize, self.engine) {
            let e = i / 2 * 4 + i % 2;
            maxima = maxima.max(pair(self.values[e], self.values[e + 2]));
        }
        maxima
    }

    /// Raises the elements below `floor` to it. A NaN stays.
    pub fn raise_to(&mut self, floor: f32) {
        for e in 0..trips(32usize, self.engine) {
            self.values[e] = max::<Const<1>>(Vector::new(self.values[e]), Vector::new(floor)).extract(0usize);
        }
    }
}

#[cube]
impl SharedMemory {
    /// The largest of the values that the four threads of each row have. Every thread must take part.
    pub fn max_rows(&self, own: Rows) -> Rows {
        let mut maxima = own;
        for step in 0..trips(2usize, self.engine) as u32 {
            maxima = maxima.max(self.shuffle(maxima, lane() ^ (1u32 << step)));
        }
        maxima
    }
}
