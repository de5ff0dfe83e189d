//! Lower bounds on a fragment's elements.

use cubecl::prelude::*;

use super::{
    Fragment,
    fragment::{FragmentExpand, trips},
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

    /// Raises the elements below `floor` to it. A NaN stays.
    pub fn raise_to(&mut self, floor: f32) {
        for e in 0..trips(32usize, self.hardware) {
            self.values[e] = select(self.values[e] < floor, floor, self.values[e]);
        }
    }
}
