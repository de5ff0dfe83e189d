//! What rounding takes from a fragment.

use cubecl::prelude::*;

use super::{Fragment, Packed, Rows, fragment::FragmentExpand};

#[cube]
impl Fragment {
    /// Returns the [`operand`](Self::operand), and keeps only what that lacks.
    pub fn take_operand(&mut self) -> Packed {
        let packed = self.operand();
        self.add_scaled(&packed.unpack(self.engine), Rows::new(-1.0f32));
        packed
    }
}
