//! Adds up parts of split-K results, several in one launch, each to a dense matrix of its own.

use burn::tensor::DType;
use burn_cubecl::tensor::CubeTensor;
use cubecl::prelude::*;

use crate::common::{
    Spec,
    gpu::{
        cube::{empty, grid},
        items::{UNITS, item},
    },
    tile::arguments::buffer,
};

/// The loads that each unit keeps in flight.
const BATCH: usize = 8;

/// `count` f32 results of `length` values, end to end.
pub struct Slices {
    pub partials: CubeTensor,
    pub count: usize,
    pub length: usize,
}

/// A matrix within each of the slices.
pub struct Window<'a> {
    pub slices: &'a Slices,
    pub first: usize,
    pub dims: [usize; 2],
    pub pitch: usize,
    pub scale: f32,
}

/// Each window's sum over its slices, in order, times its scale.
pub fn sum_windows(windows: &[Window]) -> Vec<CubeTensor> {
    let beside = &windows[0].slices.partials;
    let sums =
        Vec::from_iter(windows.iter().map(|window| empty(beside, &Spec::new(window.dims, DType::F32))));
    let (mut terms, mut items) = (SequenceArg::new(), 0);
    for &Window { slices, first, dims: [rows, width], pitch, scale } in windows {
        let &Slices { ref partials, count, length } = slices;
        assert!(
            first + (rows - 1) * pitch + width <= length && count * length <= partials.meta.num_elements()
        );
        let end = items + rows * width;
        terms.push(TermsLaunch::new(buffer(partials), count, length, first, width, pitch, items, end, scale));
        items = end;
    }
    // SAFETY: each window lies within its slices, as checked above, and its sum has a value for each of its items.
    unsafe {
        add_up_windows::launch_unchecked(
            &beside.client,
            grid(&beside.client, items.div_ceil(UNITS)),
            CubeDim::new_1d(UNITS as u32),
            terms,
            sums.iter().map(buffer).collect(),
        );
    }
    sums
}

/// A [`Window`] on the device. Each unit from `first_item` up to `end_item` takes one of its values.
#[derive(CubeType, CubeLaunch)]
struct Terms {
    partials: Box<[f32]>,
    slices: usize,
    slice_len: usize,
    first: usize,
    width: usize,
    pitch: usize,
    first_item: usize,
    end_item: usize,
    scale: f32,
}

#[cube]
impl Terms {
    fn sum(&self, place: usize) -> f32 {
        let source = self.first + place / self.width * self.pitch + place % self.width;
        let mut sum = 0.0f32;
        for first in range_stepped(0, self.slices, BATCH) {
            let mut terms = Array::<f32>::new(BATCH);
            #[unroll]
            for i in 0..BATCH {
                terms[i] = self.partials[(first + i).min(self.slices - 1) * self.slice_len + source];
            }
            #[unroll]
            for i in 0..BATCH {
                sum += select(first + i < self.slices, terms[i], 0.0f32);
            }
        }
        sum * self.scale
    }
}

#[cube(launch_unchecked)]
fn add_up_windows(windows: &Sequence<Terms>, sums: &mut Sequence<Box<[f32]>>) {
    #[unroll]
    for index in 0..windows.len() {
        let window = windows.index(index);
        if window.first_item <= item() && item() < window.end_item {
            let place = item() - window.first_item;
            sums.index_mut(index)[place] = window.sum(place);
        }
    }
}
