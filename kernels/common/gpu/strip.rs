//! How a cube shares a strip of a matrix's columns, for sums down its rows.

use cubecl::prelude::*;

/// A cube takes this many columns, and as many units share each one's rows.
pub const STRIP: usize = 16;
pub const UNITS: usize = STRIP * STRIP;
/// The floats of shared memory for one [`Strip::total`]. An extra one for each part spreads the banks.
pub const SHARES: usize = STRIP * (STRIP + 1);

/// A unit's place. It takes every [`STRIP`]th row from `part` on, in the strip's column `lane`.
#[derive(CubeType)]
pub struct Strip {
    pub lane: usize,
    pub part: usize,
}

#[cube]
impl Strip {
    /// Neighbouring units read neighbouring memory, whichever way the matrix lies.
    pub fn for_row_step(row_step: usize) -> Self {
        let (near, far) = (UNIT_POS as usize % STRIP, UNIT_POS as usize / STRIP);
        Strip { lane: select(row_step == 1, far, near), part: select(row_step == 1, near, far) }
    }

    /// The sum of every part's `share`, in order. All units must call this, each time with a new `index`.
    pub fn total(&self, shares: &mut Shared<[f32]>, #[comptime] index: usize, share: f32) -> f32 {
        let first = self.lane + comptime!(index * SHARES);
        shares[first + self.part * (STRIP + 1)] = share;
        sync_cube();
        let mut sum = 0.0f32;
        for part in 0..STRIP {
            sum += shares[first + part * (STRIP + 1)];
        }
        sum
    }
}
