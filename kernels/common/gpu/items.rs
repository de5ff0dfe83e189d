//! Launches with one unit for each item, and sums over a cube.

use burn_cubecl::tensor::CubeTensor;
use cubecl::prelude::*;

use super::baseline::Launch;

pub const UNITS: usize = 256;

/// A launch with at least one unit for each item.
pub fn unit_for_each(beside: &CubeTensor, items: usize) -> Launch {
    Launch::new(beside, items.div_ceil(UNITS), UNITS, 0)
}

/// For a launch that may pass the baseline. The kernel must not touch a placeholder.
pub fn buffer_or_placeholder(client: &Client, tensor: Option<&CubeTensor>) -> BufferArg {
    match tensor {
        Some(tensor) => tensor.clone().into_buffer_arg(),
        // SAFETY: a length of zero lies within any allocation.
        None => unsafe { BufferArg::from_raw_parts(client.empty(size_of::<f32>()), 0) },
    }
}

#[cube]
pub fn item() -> usize {
    CUBE_POS * UNITS + UNIT_POS as usize
}

/// The sum over a cube of [`UNITS`], added as a tree. Every unit must call it.
#[cube]
pub fn cube_sum(value: f32) -> f32 {
    let unit = UNIT_POS as usize;
    let mut sums = Shared::<[f32]>::new_slice(UNITS);
    sums[unit] = value;
    sync_cube();
    #[unroll]
    for level in 1..comptime!(UNITS.ilog2() as usize + 1) {
        let half = comptime!(UNITS >> level);
        if unit < half {
            let other = sums[unit + half];
            sums[unit] += other;
        }
        sync_cube();
    }
    let sum = sums[0];
    // The compiler may give this memory to the next call.
    sync_cube();
    sum
}
