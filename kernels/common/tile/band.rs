//! Masks that are chosen at run time: a run of columns in each row.

use cubecl::prelude::*;

use super::{
    Fragment, Packed,
    fragment::{FragmentExpand, column, row, trips},
};

/// This thread's two rows.
#[cube]
pub fn own_rows() -> (u32, u32) {
    (row(0usize), row(2usize))
}

/// Consecutive columns, as a bit for each of this thread's sixteen.
#[derive(CubeType, Clone, Copy)]
#[expand(derive(Clone, Copy))]
pub struct Run {
    bits: u32,
}

#[cube]
fn bits_before(end: u32) -> u32 {
    let own = column(0usize);
    (1u32 << (end / 8 * 2 + (end % 8).max(own).min(own + 2) - own)) - 1
}

#[cube]
impl Run {
    pub fn new(first: u32, end: u32) -> Run {
        Run { bits: bits_before(end) ^ bits_before(first) }
    }
}

/// A [`Run`] for each of [`own_rows`].
#[derive(CubeType, Clone, Copy)]
#[expand(derive(Clone, Copy))]
pub struct Band {
    bits: u32,
}

#[cube]
impl Band {
    pub fn new(upper: Run, lower: Run) -> Band {
        Band { bits: upper.bits | (lower.bits << 16) }
    }

    fn holds(&self, e: usize) -> bool {
        self.bits & (1u32 << (e / 2 % 2 * 16 + e / 4 * 2 + e % 2) as u32) != 0
    }
}

#[cube]
impl Fragment {
    /// Adds the elements of `other` that lie in `band`.
    pub fn add_band(&mut self, other: &Fragment, band: Band) {
        for e in 0..trips(32usize, self.engine) {
            self.values[e] = select(band.holds(e), self.values[e] + other.values[e], self.values[e]);
        }
    }

    /// Sets the elements outside `band` to `value`.
    pub fn fill_outside(&mut self, band: Band, value: f32) {
        for e in 0..trips(32usize, self.engine) {
            self.values[e] = select(band.holds(e), self.values[e], value);
        }
    }

    /// An [`operand`](Self::operand) that is zero outside `band`.
    pub fn band_operand(&self, band: Band) -> Packed {
        let mut kept = Fragment::uninitialised(self.engine);
        for e in 0..trips(32usize, self.engine) {
            kept.values[e] = select(band.holds(e), self.values[e], 0.0f32);
        }
        kept.operand()
    }
}
