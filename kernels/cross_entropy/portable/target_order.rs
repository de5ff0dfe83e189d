//! Moves the tokens that have targets to the front. Their count stays on the device, so a graph can replay that.

use burn::tensor::DType;
use burn_cubecl::tensor::CubeTensor;
use cubecl::prelude::*;

use super::softmax::UNREAD;
use crate::common::{
    Spec,
    gpu::{
        cube::{empty, grid},
        dense::contiguous,
    },
    tile::{SIDE, arguments::buffer, is_vector16_aligned},
};

const SCANNING_UNITS: usize = 1024;
const MOVING_UNITS: usize = 128;

pub struct TargetOrder {
    /// The tokens that have targets, or 1 if none has, so that a product still writes the weight's gradient.
    pub count: CubeTensor,
    /// Where each token went.
    places: CubeTensor,
}

impl TargetOrder {
    /// Returns the targets in that order too. Those after the last block of tokens that counts are [`UNREAD`].
    pub fn of(targets: CubeTensor) -> (Self, CubeTensor) {
        let targets = contiguous(targets);
        let tokens = targets.meta.num_elements();
        let [count, places] = [1, tokens].map(|length| empty(&targets, &Spec::new([length], DType::U32)));
        let arranged = empty(&targets, &Spec::new([tokens], DType::F32));
        // SAFETY: all but the count hold `tokens` values, and the places are a permutation of those.
        unsafe {
            put_targets_first::launch_unchecked(
                &targets.client,
                CubeCount::new_single(),
                CubeDim::new_1d(SCANNING_UNITS as u32),
                buffer(&targets),
                buffer(&arranged),
                buffer(&places),
                buffer(&count),
                tokens,
            );
        }
        (Self { count, places }, arranged)
    }

    /// Moves each token's row to its place, or back. Those past the count become zeros.
    pub fn moved(&self, rows: CubeTensor, is_back: bool) -> CubeTensor {
        let (rows, tokens) = (contiguous(rows), self.places.meta.num_elements());
        let moved = empty(&rows, &Spec::new(rows.meta.shape().clone(), rows.dtype));
        // A row is one f32, or whole 16-byte vectors.
        let words = rows.meta.num_elements() / tokens * rows.dtype.size() / 4;
        let vector = if words > 1 && is_vector16_aligned(&rows, &[]) { 4 } else { 1 };
        // SAFETY: both hold `tokens` rows of these words, and the places are a permutation of those.
        unsafe {
            move_rows::launch_unchecked(
                &rows.client,
                grid(&rows.client, (tokens * words / vector).div_ceil(MOVING_UNITS)),
                CubeDim::new_1d(MOVING_UNITS as u32),
                vector,
                buffer(&rows),
                buffer(&moved),
                buffer(&self.places),
                buffer(&self.count),
                tokens,
                words / vector,
                is_back.into(),
            );
        }
        moved
    }
}

/// A stable partition, in which each unit takes a run of tokens. A NaN is a target, so that it spoils the loss.
#[cube(launch_unchecked)]
#[allow(clippy::needless_range_loop)]
fn put_targets_first(
    targets: &[f32],
    arranged: &mut [f32],
    places: &mut [u32],
    count: &mut [u32],
    tokens: usize,
) {
    let (unit, length) = (UNIT_POS as usize, tokens.div_ceil(SCANNING_UNITS));
    let (start, end) = (tokens.min(unit * length), tokens.min((unit + 1) * length));
    let mut ignored = Shared::<[usize]>::new_slice(SCANNING_UNITS);
    let mut own = 0usize;
    for token in start..end {
        own += usize::cast_from(targets[token] < 0.0f32);
    }
    ignored[unit] = own;
    sync_cube();
    let mut before = 0usize;
    let mut counted = tokens;
    for other in 0..SCANNING_UNITS {
        before += select(other < unit, ignored[other], 0usize);
        counted -= ignored[other];
    }
    let read = counted.max(1).div_ceil(SIDE as usize) * SIDE as usize;
    for token in start..end {
        let is_ignored = targets[token] < 0.0f32;
        let place = select(is_ignored, counted + before, token - before);
        before += usize::cast_from(is_ignored);
        places[token] = place as u32;
        arranged[place] = select(place < read, targets[token], UNREAD);
    }
    if unit == 0 {
        count[0] = counted.max(1) as u32;
    }
}

#[cube(launch_unchecked)]
fn move_rows<N: Size>(
    rows: &[Vector<u32, N>],
    moved: &mut [Vector<u32, N>],
    places: &[u32],
    count: &[u32],
    tokens: usize,
    width: usize,
    is_back: u32,
) {
    let (token, column) = (ABSOLUTE_POS / width, ABSOLUTE_POS % width);
    if token >= tokens {
        terminate!();
    }
    let place = places[token] as usize;
    let (from, to) = (select(is_back == 1, place, token), select(is_back == 1, token, place));
    let mut words = Vector::<u32, N>::new(0u32);
    if place < count[0] as usize {
        words = rows[from * width + column];
    }
    moved[to * width + column] = words;
}
