//! A cube takes one token's logits to its loss, and then replaces them by their gradient.

use burn::tensor::DType;
use burn_cubecl::tensor::CubeTensor;
use cubecl::prelude::*;

use crate::{
    common::{
        Spec,
        gpu::{
            baseline::element,
            cube::{empty, grid, is_cuda},
            items::{UNITS, buffer_or_placeholder},
            token_rows,
        },
        tile::exp2,
    },
    cross_entropy::Loss,
};

const VECTOR_BYTES: usize = 16;
/// The loads that each unit keeps in flight.
const BATCH: usize = 4;
const FEWEST_UNITS: usize = 32;
/// On CUDA two cubes share an SM and these units, so that one reads while the other writes.
const SM_UNITS: usize = 1024;
/// A longer row has an SM to itself. Half as many are then under way, and the cache holds what shared memory cannot.
const LONG_ROW_BYTES: usize = 256 << 10;
/// Of each cube's shared memory.
const DRIVER_BYTES: usize = 1024;
/// Stands for a logit that does not exist. WGSL has no infinity.
const LOWEST: f32 = -1e38;
/// The target of a token that is ignored, and whose gradient need not be written either. No integer gives it.
pub const UNREAD: f32 = -1e30;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
struct Config {
    units: usize,
    /// The vectors of a row that wait in shared memory between its two readings.
    kept: usize,
    /// Whether exponentials use NVIDIA's approximate instruction, good to about 1e-6.
    approximate: bool,
}

/// Returns the losses and, with `factors`, the gradient in the logits' own buffer if that is not shared.
pub fn run(
    loss: Loss,
    logits: CubeTensor,
    targets: CubeTensor,
    factors: Option<CubeTensor>,
) -> [CubeTensor; 2] {
    let ([batch, time, columns], dtype, client) =
        (logits.meta.shape().dims(), logits.dtype, logits.client.clone());
    let (tokens, hardware) = (batch * time, &client.properties().hardware);
    let widest = (VECTOR_BYTES / dtype.size()).min(hardware.max_vector_size);
    let vector_size = 1 << widest.ilog2().min(columns.trailing_zeros());
    let (mut logits, mut pitch) = token_rows(logits, vector_size);
    if factors.is_some() && !logits.can_mut() {
        (logits, pitch) = token_rows(logits.copy(), vector_size);
    }

    let (vectors, is_cuda) = (columns / vector_size, is_cuda(&logits.device));
    let sm_cubes = if columns * dtype.size() > LONG_ROW_BYTES { 1 } else { 2 };
    let most_units = if is_cuda { SM_UNITS / sm_cubes } else { UNITS };
    let reserved = DRIVER_BYTES + 3 * most_units * size_of::<f32>();
    let room =
        if is_cuda { (hardware.max_shared_memory_size / sm_cubes).saturating_sub(reserved) } else { 0 };
    let config = Config {
        units: (vectors / BATCH).next_power_of_two().clamp(FEWEST_UNITS, most_units),
        kept: (room / (vector_size * dtype.size())).clamp(1, vectors),
        approximate: is_cuda && dtype != DType::F32,
    };
    let losses = empty(&logits, &Spec::new([tokens], DType::F32));
    let factor_count = factors.as_ref().map_or(0, |factors| factors.meta.num_elements());
    assert!(targets.meta.num_elements() == tokens && (1..=columns).contains(&loss.vocabulary));
    // SAFETY: the logits are `tokens` rows of `vectors` at this pitch, the other tensors are
    // contiguous, and without factors nothing reads their placeholder or writes the logits.
    unsafe {
        cross_entropy::launch_unchecked(
            &client,
            grid(&client, tokens),
            CubeDim::new_1d(config.units as u32),
            vector_size,
            logits.clone().into_buffer_arg(),
            targets.into_buffer_arg(),
            buffer_or_placeholder(&client, factors.as_ref()),
            losses.clone().into_buffer_arg(),
            SizesLaunch::new(tokens, pitch / vector_size, vectors, loss.vocabulary, factor_count),
            loss.logit_penalty,
            f32::NAN,
            config,
            element(dtype),
        );
    }
    [losses, logits]
}

#[derive(CubeLaunch, CubeType)]
struct Sizes {
    tokens: usize,
    pitch: usize,
    vectors: usize,
    vocabulary: usize,
    factors: usize,
}

#[cube]
fn exp(x: f32, #[comptime] approximate: bool) -> f32 {
    if approximate { exp2(x * comptime!(std::f32::consts::LOG2_E)) } else { x.exp() }
}

/// Vector `index` of a row in f32, with [`LOWEST`] past the vocabulary.
#[cube]
fn widened<E: Float, N: Size>(stored: Vector<E, N>, index: usize, vocabulary: usize) -> Vector<f32, N> {
    let size = N::value().comptime();
    let mut values = Vector::<f32, N>::cast_from(stored);
    if (index + 1) * size > vocabulary {
        #[unroll]
        for lane in 0..size {
            values.insert(lane, select(index * size + lane < vocabulary, values.extract(lane), LOWEST));
        }
    }
    values
}

/// Of some logits: the largest, the first vector that holds it, and `Σ exp(logit − largest)`.
#[derive(CubeType, CubeTypeMut)]
struct Softmax {
    top: f32,
    top_vector: usize,
    sum: f32,
}

#[cube]
impl Softmax {
    fn of_nothing() -> Self {
        Softmax { top: LOWEST, top_vector: 0usize, sum: 0.0f32 }
    }

    /// Vectors must come in the order of their indices.
    fn add<N: Size>(&mut self, values: Vector<f32, N>, index: usize, #[comptime] approximate: bool) {
        let mut top = self.top;
        #[unroll]
        for lane in 0..N::value() {
            top = top.max(values.extract(lane));
        }
        let mut sum = self.sum * exp(self.top - top, approximate);
        #[unroll]
        for lane in 0..N::value() {
            sum += exp(values.extract(lane) - top, approximate);
        }
        self.top_vector = select(top > self.top, index, self.top_vector);
        self.top = top;
        self.sum = sum;
    }

    /// Makes this the whole cube's, by a tree. Every unit must call it.
    fn join(&mut self, #[comptime] config: Config) {
        let unit = UNIT_POS as usize;
        let mut tops = Shared::<[f32]>::new_slice(config.units);
        let mut top_vectors = Shared::<[usize]>::new_slice(config.units);
        let mut sums = Shared::<[f32]>::new_slice(config.units);
        tops[unit] = self.top;
        top_vectors[unit] = self.top_vector;
        sums[unit] = self.sum;
        sync_cube();
        #[unroll]
        for level in 1..comptime!(config.units.ilog2() as usize + 1) {
            let half = comptime!(config.units >> level);
            if unit < half {
                let (own, other, other_vector) = (tops[unit], tops[unit + half], top_vectors[unit + half]);
                let top = own.max(other);
                if other > own || (other == own && other_vector < top_vectors[unit]) {
                    top_vectors[unit] = other_vector;
                }
                tops[unit] = top;
                sums[unit] = sums[unit] * exp(own - top, config.approximate)
                    + sums[unit + half] * exp(other - top, config.approximate);
            }
            sync_cube();
        }
        self.top = tops[0];
        self.top_vector = top_vectors[0];
        self.sum = sums[0];
    }
}

/// What a row's gradient follows from, besides the logits.
#[derive(CubeType)]
struct Slope {
    /// Whether the target is in the vocabulary. If not, the gradient is `otherwise` throughout.
    counts: bool,
    otherwise: f32,
    column: usize,
    factor: f32,
    /// The factor over the softmax's sum.
    scale: f32,
    top: f32,
    top_vector: usize,
    penalty: f32,
    vocabulary: usize,
}

#[cube]
impl Slope {
    fn at<E: Float, N: Size>(
        &self,
        logits: Vector<E, N>,
        index: usize,
        #[comptime] approximate: bool,
    ) -> Vector<E, N> {
        let size = N::value().comptime();
        let mut grad = Vector::<f32, N>::new(self.otherwise);
        if self.counts {
            let values = widened::<E, N>(logits, index, self.vocabulary);
            #[unroll]
            for lane in 0..size {
                grad.insert(lane, self.scale * exp(values.extract(lane) - self.top, approximate));
            }
            if index == self.column / size || index == self.top_vector {
                let mut is_top_ahead = index == self.top_vector;
                #[unroll]
                for lane in 0..size {
                    let is_top = is_top_ahead && values.extract(lane) == self.top;
                    let extra = select(is_top, self.penalty * self.top, 0.0f32)
                        - select(index * size + lane == self.column, 1.0f32, 0.0f32);
                    grad.insert(lane, grad.extract(lane) + self.factor * extra);
                    is_top_ahead = is_top_ahead && !is_top;
                }
            }
        }
        Vector::cast_from(grad)
    }
}

#[cube(launch_unchecked)]
fn cross_entropy<E: Float, N: Size>(
    logits: &mut [Vector<E, N>],
    targets: &[f32],
    factors: &[f32],
    losses: &mut [f32],
    sizes: &Sizes,
    penalty: f32,
    nan: f32,
    #[comptime] config: Config,
    #[define(E)] _dtype: ElemType,
) {
    if CUBE_POS >= sizes.tokens {
        terminate!();
    }
    let size = N::value().comptime();
    let (unit, row) = (UNIT_POS as usize, CUBE_POS * sizes.pitch);
    let target = targets[CUBE_POS];
    // A unit reads back only what it wrote itself.
    let mut kept = Shared::<[Vector<E, N>]>::new_slice(config.kept);
    let mut stored = Array::<Vector<E, N>>::new(BATCH);

    let mut softmax = Softmax::of_nothing();
    let read = select(target < 0.0f32, 0usize, sizes.vectors);
    for first in range_stepped(unit, read, comptime!(BATCH * config.units)) {
        #[unroll]
        for i in 0..BATCH {
            stored[i] = logits[row + (first + i * config.units).min(sizes.vectors - 1)];
        }
        #[unroll]
        for i in 0..BATCH {
            let index = first + i * config.units;
            if index < config.kept {
                kept[index] = stored[i];
            }
            if index < sizes.vectors {
                softmax.add::<N>(
                    widened::<E, N>(stored[i], index, sizes.vocabulary),
                    index,
                    config.approximate,
                );
            }
        }
    }
    softmax.join(config);

    let counts = target >= 0.0f32 && target < f32::cast_from(sizes.vocabulary);
    let otherwise = select(target < 0.0f32, 0.0f32, nan);
    let column = usize::cast_from(select(counts, target, 0.0f32));
    // The unit that will replace the target's logit reads it first.
    if column / size % config.units == unit {
        let values = Vector::<f32, N>::cast_from(logits[row + column / size]);
        let mut picked = 0.0f32;
        #[unroll]
        for lane in 0..size {
            picked = select(column % size == lane, values.extract(lane), picked);
        }
        losses[CUBE_POS] = select(counts, softmax.sum.ln() + (softmax.top - picked), otherwise);
    }
    if sizes.factors == 0 || target == UNREAD {
        terminate!();
    }

    let factor = factors[CUBE_POS % sizes.factors];
    let slope = Slope {
        counts,
        otherwise,
        column,
        factor,
        scale: factor / softmax.sum,
        top: softmax.top,
        top_vector: softmax.top_vector,
        penalty,
        vocabulary: sizes.vocabulary,
    };
    // What must be read again goes first, and from its end, which the cache may still hold.
    let round = comptime!(BATCH * config.units);
    let rounds = select(sizes.vectors > config.kept, sizes.vectors.div_ceil(round), 0usize);
    for step in comptime!(config.kept / round)..rounds {
        let first = (rounds - 1 + comptime!(config.kept / round) - step) * round + unit;
        if counts {
            #[unroll]
            for i in 0..BATCH {
                stored[i] = logits[row + (first + i * config.units).max(config.kept).min(sizes.vectors - 1)];
            }
        }
        #[unroll]
        for i in 0..BATCH {
            let index = first + i * config.units;
            if index >= config.kept && index < sizes.vectors {
                logits[row + index] = slope.at::<E, N>(stored[i], index, config.approximate);
            }
        }
    }
    for index in range_stepped(unit, config.kept, config.units) {
        logits[row + index] = slope.at::<E, N>(kept[index], index, config.approximate);
    }
}
