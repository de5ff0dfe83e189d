//! Flat f32 buffers at fixed addresses, which a backward fills with weighted gradients. A graph fixes
//! its scalars, so the kernels read what differs between batches from a `control` buffer.

use burn::tensor::{DType, Shape};
use burn_cubecl::tensor::CubeTensor;
use cubecl::prelude::*;

use crate::common::gpu::{
    cube::{grid, is_cuda, view},
    dense::contiguous,
    items::{UNITS, buffer_or_placeholder, item, unit_for_each},
};

/// The places in `control`.
const WEIGHT: usize = 0;
const MODE: usize = 1;
const ROUND: usize = 2;
pub const CONTROL_LENGTH: usize = 3;

const IDLE: f32 = 0.0;
const OVERWRITE: f32 = 1.0;
const ADD: f32 = 2.0;

/// The tensors of a launch on CUDA, and where a launch has seven buffers.
const CUDA_SLOTS: usize = 32;
const SLOTS: usize = 5;
/// The values that a cube packs.
const SPAN: usize = 8 * UNITS;

/// What [`pack`] does with a bucket.
#[derive(Clone, Copy, Debug)]
pub enum Mode {
    /// Nothing, and no ticket is written either.
    Idle,
    Overwrite,
    Add,
}

/// Sets what later launches do. `weight` is `[1]`, and `round` is what their tickets will say.
pub fn steer(control: &CubeTensor, weight: &CubeTensor, mode: Mode, round: f32) {
    assert!(control.meta.num_elements() == CONTROL_LENGTH && weight.dtype == DType::F32);
    let mode = match mode {
        Mode::Idle => IDLE,
        Mode::Overwrite => OVERWRITE,
        Mode::Add => ADD,
    };
    let launch = unit_for_each(control, 1);
    let (weight, control) = (launch.bind(weight), launch.bind(control));
    // SAFETY: every index is a constant within these lengths.
    unsafe {
        set_control::launch_unchecked(
            &launch.client,
            launch.grid(),
            launch.dim(),
            weight,
            control,
            mode,
            round,
        );
    }
}

/// Puts each term, times the weight, into the bucket from its start on.
pub fn pack(control: &CubeTensor, bucket: &CubeTensor, terms: Vec<(usize, CubeTensor)>) {
    let (client, slots) = (&bucket.client, if is_cuda(&bucket.device) { CUDA_SLOTS } else { SLOTS });
    let terms = Vec::from_iter(terms.into_iter().map(|(start, term)| (start, contiguous(term))));
    for group in terms.chunks(slots) {
        let (mut sources, mut starts, mut lengths) =
            (SequenceArg::new(), SequenceArg::new(), SequenceArg::new());
        let mut cubes = 0;
        for slot in (0..slots).map(|slot| group.get(slot)) {
            let (start, length) = slot.map_or((0, 0), |(start, term)| (*start, term.meta.num_elements()));
            assert!(start + length <= bucket.meta.num_elements());
            assert!(slot.is_none_or(|(_, term)| term.dtype == DType::F32));
            sources.push(buffer_or_placeholder(client, slot.map(|(_, term)| term)));
            starts.push(start);
            lengths.push(length);
            cubes += length.div_ceil(SPAN);
        }
        // SAFETY: the terms are contiguous and of these lengths, which were checked against the bucket's.
        unsafe {
            pack_terms::launch_unchecked(
                client,
                grid(client, cubes),
                CubeDim::new_1d(UNITS as u32),
                sources,
                starts,
                lengths,
                control.clone().into_buffer_arg(),
                bucket.clone().into_buffer_arg(),
            );
        }
    }
}

/// Writes the round to a bucket's ticket, once everything before it in the stream has ended.
pub fn write_ticket(control: &CubeTensor, tickets: &CubeTensor, bucket: usize) {
    assert!(bucket < tickets.meta.num_elements());
    let launch = unit_for_each(control, 1);
    let (control, tickets) = (launch.bind(control), launch.bind(tickets));
    // SAFETY: the index was checked above.
    unsafe {
        copy_round::launch_unchecked(&launch.client, launch.grid(), launch.dim(), control, tickets, bucket)
    };
}

/// Divides the bucket in place by `count`, a `[1]` tensor elsewhere, unless that is below one.
pub fn divide(bucket: &CubeTensor, count: &CubeTensor) {
    let length = bucket.meta.num_elements();
    let launch = unit_for_each(bucket, length);
    let (count, bucket) = (launch.bind(count), launch.bind(bucket));
    // SAFETY: the bucket is contiguous and of this length.
    unsafe {
        divide_all::launch_unchecked(&launch.client, launch.grid(), launch.dim(), count, bucket, length)
    };
}

/// A term's place in the bucket, as a contiguous tensor.
pub fn term(bucket: &CubeTensor, start: usize, shape: Shape) -> CubeTensor {
    let strides = Vec::from_iter((1..=shape.len()).map(|axis| shape[axis..].iter().product::<usize>()));
    view(bucket, start, shape, &strides).expect("terms start at aligned places")
}

/// CubeCL refuses to read what a failed launch or recording was to write, until something writes it
/// without reading it. This counts as that, and changes nothing.
pub fn clear_failure(buffer: &CubeTensor) {
    let launch = unit_for_each(buffer, 1);
    // SAFETY: no unit is below a length of zero.
    unsafe {
        zero_all::launch_unchecked(&launch.client, launch.grid(), launch.dim(), launch.bind(buffer), 0)
    };
}

#[cube(launch_unchecked)]
fn set_control(weight: &[f32], control: &mut [f32], mode: f32, round: f32) {
    if item() == 0 {
        control[WEIGHT] = weight[0];
        control[MODE] = mode;
        control[ROUND] = round;
    }
}

#[cube(launch_unchecked)]
fn pack_terms(
    sources: &Sequence<Box<[f32]>>,
    starts: &Sequence<usize>,
    lengths: &Sequence<usize>,
    control: &[f32],
    bucket: &mut [f32],
) {
    let weight = control[WEIGHT];
    let mode = control[MODE];
    if mode == IDLE {
        terminate!();
    }
    let mut first_cube = 0usize;
    #[unroll]
    for slot in 0..sources.len() {
        let length = lengths[slot];
        let start = starts[slot];
        let end_cube = first_cube + length.div_ceil(SPAN);
        if first_cube <= CUBE_POS && CUBE_POS < end_cube {
            let first = (CUBE_POS - first_cube) * SPAN;
            for index in range_stepped(first + UNIT_POS as usize, (first + SPAN).min(length), UNITS) {
                let mut earlier = 0.0f32;
                if mode == ADD {
                    earlier = bucket[start + index];
                }
                bucket[start + index] = fma(sources.index(slot)[index], weight, earlier);
            }
        }
        first_cube = end_cube;
    }
}

#[cube(launch_unchecked)]
fn copy_round(control: &[f32], tickets: &mut [f32], bucket: usize) {
    if item() == 0 && control[MODE] != IDLE {
        tickets[bucket] = control[ROUND];
    }
}

#[cube(launch_unchecked)]
fn divide_all(count: &[f32], bucket: &mut [f32], length: usize) {
    if item() < length {
        let sum = bucket[item()];
        bucket[item()] = sum / count[0].max(1.0f32);
    }
}

#[cube(launch_unchecked)]
fn zero_all(buffer: &mut [f32], length: usize) {
    if item() < length {
        buffer[item()] = 0.0f32;
    }
}
