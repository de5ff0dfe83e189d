//! A fragment's diagonal. Warp `w` has its part in the elements from `8w`, and one of each row's four threads has all of that.

use cubecl::prelude::*;

use super::{
    Fragment, Rows, WARPS,
    fragment::{FragmentExpand, pair, thread, trips},
};

/// Whether this thread has the diagonal in a warp's even column, and in its odd one.
#[cube]
fn holds(thread: u32, warp: usize) -> (bool, bool) {
    // No `&&`, which would branch.
    let own = select(thread % 32 / 8 == thread % 4, thread / 32 * 2 + thread / 4 % 2, 2 * WARPS);
    (own == 2 * warp as u32, own == 2 * warp as u32 + 1)
}

#[cube]
impl Fragment {
    /// This thread's part of it, as from [`row_sums`](Self::row_sums).
    pub fn diagonal(&self) -> Rows {
        let thread = thread(self.engine);
        let mut diagonal = Rows::new(0.0f32);
        for warp in 0..trips(comptime![WARPS as usize], self.engine) {
            let ((is_even, is_odd), e) = (holds(thread, warp), 8 * warp);
            diagonal = select(is_even, pair(self.values[e], self.values[e + 6]), diagonal);
            diagonal = select(is_odd, pair(self.values[e + 1], self.values[e + 7]), diagonal);
        }
        diagonal
    }

    /// Only the threads that hold it need its values.
    pub fn set_diagonal(&mut self, values: Rows) {
        let (thread, upper, lower) = (thread(self.engine), values.extract(0usize), values.extract(1usize));
        for warp in 0..trips(comptime![WARPS as usize], self.engine) {
            let ((is_even, is_odd), e) = (holds(thread, warp), 8 * warp);
            self.values[e] = select(is_even, upper, self.values[e]);
            self.values[e + 1] = select(is_odd, upper, self.values[e + 1]);
            self.values[e + 6] = select(is_even, lower, self.values[e + 6]);
            self.values[e + 7] = select(is_odd, lower, self.values[e + 7]);
        }
    }
}
