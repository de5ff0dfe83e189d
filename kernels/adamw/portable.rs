//! Each launch binds several tensors, and each cube finds the one that it works on. The gradients'
//! norm takes a launch for every few tensors, one cube finishes it, and each bucket takes one more.

use std::iter::zip;

use burn::tensor::DType;
use burn_cubecl::{CubeDevice, tensor::CubeTensor};
use cubecl::prelude::*;

use super::{AdamW, Tensors};
use crate::common::{
    Spec,
    gpu::{
        copy::duplicate,
        cube::{empty, grid, is_cuda},
        dense::contiguous,
        items::{UNITS, buffer_or_placeholder, cube_sum},
    },
};

/// The tensors of a launch on CUDA, whose arguments have room for 4 KiB.
const CUDA_SLOTS: usize = 32;
/// Elsewhere a launch has seven buffers.
const NORM_SLOTS: usize = 6;
const UPDATE_SLOTS: usize = 2;
/// The values that a cube squares.
const NORM_SPAN: usize = 32 * UNITS;
/// The loads that a unit keeps in flight while it adds.
const BATCH: usize = 8;
/// The values that a unit updates.
const ITEMS: usize = 4;
const EXPONENT_BITS: u32 = 0x7f80_0000;

/// The most members, and the most values, of a bucket with several members.
pub fn bucket_limits(device: &CubeDevice) -> [usize; 2] {
    // WebGPU guarantees a buffer of 128 MiB.
    if is_cuda(device) { [CUDA_SLOTS, 1 << 26] } else { [UPDATE_SLOTS, 1 << 25] }
}

/// Updates in place, and returns the gradients' norm too. What is shared is copied first, except for
/// weights that the caller `owns`, which stay at their addresses.
pub fn update(
    adam: &AdamW,
    tensors: Tensors<CubeTensor>,
    grads: Vec<CubeTensor>,
    owns_weights: bool,
) -> (Tensors<CubeTensor>, CubeTensor) {
    let writable = |tensor: CubeTensor, is_owned: bool| {
        if tensor.is_contiguous() && (is_owned || tensor.can_mut()) { tensor } else { duplicate(tensor) }
    };
    let corrections = writable(tensors.corrections, false);
    let weights: Vec<_> = tensors.weights.into_iter().map(|weight| writable(weight, owns_weights)).collect();
    let moments: Vec<_> =
        tensors.moments.into_iter().map(|pair| pair.map(|moment| writable(moment, false))).collect();
    let grads: Vec<_> = grads.into_iter().map(contiguous).collect();
    for (member, (weight, grad)) in zip(&*adam.members, zip(&weights, &grads)) {
        assert!(
            [weight, grad]
                .iter()
                .all(|tensor| tensor.meta.num_elements() == member.length && tensor.dtype == DType::F32)
        );
    }

    let [norm, factors] = begin_step(adam, &squares(&grads), &corrections);
    let (client, [slots, _]) = (&norm.client, bucket_limits(&norm.device));
    for (bucket, [means, squares]) in zip(&*adam.buckets, &moments) {
        let (mut weight_args, mut grad_args, mut slot_args) =
            (SequenceArg::new(), SequenceArg::new(), SequenceArg::new());
        let (mut cubes, mut values) = (0, 0);
        for member in
            (bucket.start..bucket.start + slots).map(|member| bucket.contains(&member).then_some(member))
        {
            let length = member.map_or(0, |member| adam.members[member].length);
            let [rate, kept] = member.map_or([0.0; 2], |member| adam.rate_and_kept(member));
            weight_args.push(buffer_or_placeholder(client, member.map(|member| &weights[member])));
            grad_args.push(buffer_or_placeholder(client, member.map(|member| &grads[member])));
            slot_args.push(SlotLaunch::new(cubes, length, values, rate, kept));
            (cubes, values) = (cubes + length.div_ceil(ITEMS * UNITS), values + length);
        }
        assert!(
            bucket.len() <= slots
                && [means, squares].iter().all(|moment| moment.meta.num_elements() == values)
        );
        // SAFETY: the lengths were checked above, and a cube writes only within its slot's.
        unsafe {
            update_bucket::launch_unchecked(
                client,
                grid(client, cubes),
                CubeDim::new_1d(UNITS as u32),
                weight_args,
                grad_args,
                slot_args,
                means.clone().into_buffer_arg(),
                squares.clone().into_buffer_arg(),
                factors.clone().into_buffer_arg(),
                adam.betas[0],
                adam.betas[1],
                adam.epsilon,
                cubes,
            );
        }
    }
    (Tensors { corrections, weights, moments }, norm)
}

/// The sums of the squares of each span of each gradient.
fn squares(grads: &[CubeTensor]) -> CubeTensor {
    let spans = |length: usize| length.div_ceil(NORM_SPAN);
    let count = grads.iter().map(|grad| spans(grad.meta.num_elements())).sum::<usize>();
    // A graph holds every page of the other pools, so there this would take a new one.
    let sums = grads[0]
        .client
        .memory_persistent_allocation((), |()| empty(&grads[0], &Spec::new([count], DType::F32)));
    let (client, slots) = (&sums.client, if is_cuda(&sums.device) { CUDA_SLOTS } else { NORM_SLOTS });
    let mut first_sum = 0;
    for group in grads.chunks(slots) {
        let (mut grad_args, mut lengths, mut cubes) = (SequenceArg::new(), SequenceArg::new(), 0);
        for grad in (0..slots).map(|slot| group.get(slot)) {
            let length = grad.map_or(0, |grad| grad.meta.num_elements());
            grad_args.push(buffer_or_placeholder(client, grad));
            lengths.push(length);
            cubes += spans(length);
        }
        // SAFETY: the gradients are contiguous and of these lengths, and `sums` has a place for each cube.
        unsafe {
            sum_squares::launch_unchecked(
                client,
                grid(client, cubes),
                CubeDim::new_1d(UNITS as u32),
                grad_args,
                lengths,
                sums.clone().into_buffer_arg(),
                first_sum,
                cubes,
            );
        }
        first_sum += cubes;
    }
    sums
}

/// Advances the corrections. Returns the norm, and the factors of the gradient and of both moments.
/// The gradient's is negative where the norm is not finite, and then nothing is to change.
fn begin_step(adam: &AdamW, squares: &CubeTensor, corrections: &CubeTensor) -> [CubeTensor; 2] {
    let [norm, factors] = [1, 3].map(|length| empty(squares, &Spec::new([length], DType::F32)));
    assert_eq!(corrections.meta.num_elements(), 2);
    // SAFETY: every index is a constant within these lengths, or below the count of squares.
    unsafe {
        find_factors::launch_unchecked(
            &squares.client,
            CubeCount::new_single(),
            CubeDim::new_1d(UNITS as u32),
            squares.clone().into_buffer_arg(),
            corrections.clone().into_buffer_arg(),
            norm.clone().into_buffer_arg(),
            factors.clone().into_buffer_arg(),
            squares.meta.num_elements(),
            adam.betas[0],
            adam.betas[1],
            adam.max_norm.unwrap_or(0.0),
        );
    }
    [norm, factors]
}

/// A unit's share of the sum of these values, or of their squares.
#[cube]
fn own_sum(values: &[f32], start: usize, end: usize, #[comptime] is_squared: bool) -> f32 {
    let mut sum = 0.0f32;
    for first in range_stepped(start + UNIT_POS as usize, end, BATCH * UNITS) {
        let mut terms = Array::<f32>::new(BATCH);
        #[unroll]
        for i in 0..BATCH {
            terms[i] = values[(first + i * UNITS).min(end - 1)];
        }
        #[unroll]
        for i in 0..BATCH {
            let term = select(first + i * UNITS < end, terms[i], 0.0f32);
            if is_squared {
                sum = fma(term, term, sum);
            } else {
                sum += term;
            }
        }
    }
    sum
}

#[cube(launch_unchecked)]
fn sum_squares(
    grads: &Sequence<Box<[f32]>>,
    lengths: &Sequence<usize>,
    sums: &mut [f32],
    first_sum: usize,
    cubes: usize,
) {
    if CUBE_POS >= cubes {
        terminate!();
    }
    let mut sum = 0.0f32;
    let mut first_cube = 0usize;
    #[unroll]
    for slot in 0..grads.len() {
        let length = lengths[slot];
        let end_cube = first_cube + length.div_ceil(NORM_SPAN);
        if first_cube <= CUBE_POS && CUBE_POS < end_cube {
            let start = (CUBE_POS - first_cube) * NORM_SPAN;
            sum = own_sum(grads.index(slot), start, (start + NORM_SPAN).min(length), true);
        }
        first_cube = end_cube;
    }
    let total = cube_sum(sum);
    if UNIT_POS == 0 {
        sums[first_sum + CUBE_POS] = total;
    }
}

/// A `max_norm` of zero stands for no clipping.
#[cube(launch_unchecked)]
fn find_factors(
    squares: &[f32],
    corrections: &mut [f32],
    norm: &mut [f32],
    factors: &mut [f32],
    count: usize,
    beta_1: f32,
    beta_2: f32,
    max_norm: f32,
) {
    let square = cube_sum(own_sum(squares, 0usize, count, false));
    let length = square.sqrt();
    if UNIT_POS == 0 {
        norm[0] = length;
        factors[0] = -1.0f32;
        // By its bits, since WGSL may assume that every number is finite.
        if u32::reinterpret(square) & EXPONENT_BITS != EXPONENT_BITS {
            factors[0] = select(max_norm > 0.0f32 && length > max_norm, max_norm / length, 1.0f32);
            corrections[0] = beta_1 * corrections[0] + (1.0f32 - beta_1);
            corrections[1] = beta_2 * corrections[1] + (1.0f32 - beta_2);
            factors[1] = 1.0f32 / corrections[0];
            factors[2] = 1.0f32 / corrections[1];
        }
    }
}

#[derive(CubeLaunch, CubeType)]
struct Slot {
    first_cube: usize,
    length: usize,
    first_moment: usize,
    rate: f32,
    kept: f32,
}

#[cube(launch_unchecked)]
fn update_bucket(
    weights: &mut Sequence<Box<[f32]>>,
    grads: &Sequence<Box<[f32]>>,
    slots: &Sequence<Slot>,
    means: &mut [f32],
    squares: &mut [f32],
    factors: &[f32],
    beta_1: f32,
    beta_2: f32,
    epsilon: f32,
    cubes: usize,
) {
    if CUBE_POS >= cubes || factors[0] < 0.0f32 {
        terminate!();
    }
    // A buffer cannot be chosen at run time, so only its loads and stores are written for each slot.
    let mut own = 0usize;
    #[unroll]
    for slot in 1..slots.len() {
        own += select(slots.index(slot).first_cube <= CUBE_POS, 1usize, 0usize);
    }
    let mut first = 0usize;
    let mut length = 0usize;
    let mut first_moment = 0usize;
    let mut rate = 0.0f32;
    let mut kept = 0.0f32;
    let mut own_weights = Array::<f32>::new(ITEMS);
    let mut own_grads = Array::<f32>::new(ITEMS);
    #[unroll]
    for slot in 0..slots.len() {
        if own == slot {
            first = (CUBE_POS - slots.index(slot).first_cube) * (ITEMS * UNITS) + UNIT_POS as usize;
            length = slots.index(slot).length;
            first_moment = slots.index(slot).first_moment;
            rate = slots.index(slot).rate;
            kept = slots.index(slot).kept;
            #[unroll]
            for i in 0..ITEMS {
                let index = (first + i * UNITS).min(length - 1);
                own_weights[i] = weights.index(slot)[index];
                own_grads[i] = grads.index(slot)[index];
            }
        }
    }

    let mut own_means = Array::<f32>::new(ITEMS);
    let mut own_squares = Array::<f32>::new(ITEMS);
    #[unroll]
    for i in 0..ITEMS {
        let index = first_moment + (first + i * UNITS).min(length - 1);
        own_means[i] = means[index];
        own_squares[i] = squares[index];
    }
    #[unroll]
    for i in 0..ITEMS {
        let grad = own_grads[i] * factors[0];
        let mean = beta_1 * own_means[i] + (1.0f32 - beta_1) * grad;
        let square = beta_2 * own_squares[i] + (1.0f32 - beta_2) * grad * grad;
        own_weights[i] =
            kept * own_weights[i] - rate * (mean * factors[1] / ((square * factors[2]).sqrt() + epsilon));
        if first + i * UNITS < length {
            means[first_moment + first + i * UNITS] = mean;
            squares[first_moment + first + i * UNITS] = square;
        }
    }

    #[unroll]
    for slot in 0..slots.len() {
        if own == slot {
            #[unroll]
            for i in 0..ITEMS {
                if first + i * UNITS < length {
                    weights.index_mut(slot)[first + i * UNITS] = own_weights[i];
                }
            }
        }
    }
}
