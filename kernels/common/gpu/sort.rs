//! A stable merge sort of f32 keys.

use burn::tensor::DType;
use burn_cubecl::tensor::CubeTensor;
use cubecl::prelude::*;

use super::{
    cube::empty,
    items::{item, unit_for_each},
};
use crate::common::Spec;

/// The sorted runs that one pass merges.
const WAYS: usize = 4;

/// Sorts each row of `width` contiguous keys. Returns them in ascending order, and the place in its row that each
/// came from. Only the first `kept` of each row are written, and the fewer those are, the less work it takes.
pub fn sort(mut keys: CubeTensor, width: usize, kept: usize) -> [CubeTensor; 2] {
    let (count, mut places, mut run) = (keys.meta.num_elements(), None, 1);
    loop {
        let merged = [DType::F32, DType::U32].map(|dtype| empty(&keys, &Spec::new([count], dtype)));
        let launch = unit_for_each(&keys, count);
        // SAFETY: each holds `count` values, a rank lies within its group of runs, and the first pass reads no places.
        unsafe {
            merge_runs::launch_unchecked(
                &launch.client,
                launch.grid(),
                launch.dim(),
                launch.bind(&keys),
                launch.bind_optional(places.as_ref()),
                launch.bind(&merged[0]),
                launch.bind(&merged[1]),
                RunsLaunch::new(count, width, run, kept),
            );
        }
        run *= WAYS;
        if run >= width {
            return merged;
        }
        let [merged_keys, merged_places] = merged;
        (keys, places) = (merged_keys, Some(merged_places));
    }
}

#[derive(CubeLaunch, CubeType)]
struct Runs {
    /// The keys of all rows, and of one.
    count: usize,
    width: usize,
    /// The distance between two runs, and the most keys that one holds.
    pitch: usize,
    kept: usize,
}

/// The first index in the sorted `start..end` whose key is above `key`, or equal unless `passes_equals`.
#[cube]
pub fn search(sorted: &[f32], start: usize, end: usize, key: f32, passes_equals: bool) -> usize {
    let mut low = start;
    let mut high = end;
    while low < high {
        let middle = (low + high) / 2;
        let found = sorted[middle];
        if found < key || (passes_equals && found == key) {
            low = middle + 1;
        } else {
            high = middle;
        }
    }
    low
}

/// Each key finds its rank among [`WAYS`] runs. Equal keys of earlier runs stay before it.
#[cube(launch_unchecked)]
fn merge_runs(keys: &[f32], places: &[u32], merged_keys: &mut [f32], merged_places: &mut [u32], runs: &Runs) {
    let column = item() % runs.width;
    let (row_start, own_run) = (item() - column, column / runs.pitch);
    let mut rank = column % runs.pitch;
    if item() < runs.count && rank < runs.kept {
        let (key, first_run) = (keys[item()], own_run / WAYS * WAYS);
        for other in first_run..(first_run + WAYS).min(runs.width.div_ceil(runs.pitch)) {
            if other != own_run {
                let length = runs.pitch.min(runs.kept).min(runs.width - other * runs.pitch);
                let start = row_start + other * runs.pitch;
                rank += search(keys, start, start + length, key, other < own_run) - start;
            }
        }
        let mut place = column as u32;
        if runs.pitch > 1 {
            place = places[item()];
        }
        if rank < runs.kept {
            let at = row_start + first_run * runs.pitch + rank;
            merged_keys[at] = key;
            merged_places[at] = place;
        }
    }
}
