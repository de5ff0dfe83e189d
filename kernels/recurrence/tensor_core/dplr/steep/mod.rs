//! Chunks whose decay is too strong to divide by. Here only sums of log-decays are exponentiated,
//! never their negatives or differences.

pub mod gradients;
pub mod prepare;
mod sides;

use cubecl::prelude::*;

use crate::common::tile::{Fragment, SIDE, SharedMemory, Words};

/// In other chunks, writers grow by the inverse of the decay. Growth by e^64 leaves f32 and bf16 ten
/// orders of magnitude on either side.
pub const LEAST_SUM: f32 = -64.0;
/// In other chunks, a log-decay's gradient is a difference of terms that its decay has not shrunk.
/// Past this, too few of their 16 bits would be left.
const LEAST_STEP: f32 = -4.0;

/// The order of a chunk's scores, by their reader and their writer.
pub const RB: u32 = 0;
pub const RK: u32 = 1;
pub const AK: u32 = 2;
pub const SCORES: u32 = 3;

#[derive(CubeType, CubeLaunch)]
pub struct Steep {
    /// 0 if a declared bound rules steep chunks out. The buffers are then never touched.
    pub is_possible: u32,
    /// 1 for each steep item, and 0 for the others.
    pub flags: Box<[u32]>,
    /// What each reader sees of each writer, mirrored in the diagonal to serve both scans.
    pub scores: Box<[Words]>,
}

#[cube]
impl Steep {
    pub fn flag(&self, item: u32) -> u32 {
        // Through SPIR-V, lavapipe does a load that all threads agree on even in a branch that none takes.
        let properties = comptime::device_properties();
        let is_software = comptime![properties.identity.physical.is_none()];
        let index = if is_software { (item as usize).min(self.flags.len() - 1) } else { item as usize };
        let mut flag = 0u32;
        if self.is_possible == 1 {
            flag = self.flags[index];
        }
        flag
    }

    /// A barrier must lie between this and [`mark`](Self::mark).
    pub fn clear(&mut self, smem: &SharedMemory, item: u32) {
        if self.is_possible == 1 && UNIT_POS_X == 0 {
            self.flags[item as usize] = 0u32;
        }
        smem.fence_buffers();
    }

    /// Flags the item if any thread's log-decays or their running sums are too low.
    pub fn mark(&mut self, item: u32, least_step: f32, sums: &Fragment) {
        if self.is_possible == 1 && (least_step < LEAST_STEP || sums.least() < LEAST_SUM) {
            self.flags[item as usize] = 1u32;
        }
    }
}

/// The decay through each token, from the running `sums` of the log-decays. If a bound rules steep chunks
/// out and this thread's `least_step` could make one, it is NaN, so that no result is finite and wrong.
#[cube]
pub fn checked_decays(smem: &SharedMemory, sums: &Fragment, is_bounded: bool, least_step: f32) -> Fragment {
    sums.exp_or_nan(smem, is_bounded && least_step < comptime![LEAST_SUM / SIDE as f32])
}
