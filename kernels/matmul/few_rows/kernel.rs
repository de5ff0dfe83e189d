//! The device code. A cube takes a strip of one weight's columns, for a group of rows.

use cubecl::prelude::*;

use crate::common::gpu::pairs::widened;

pub const UNITS: usize = 256;

/// How a cube's units share its strip.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Tiling {
    /// The rows that share each load of a weight.
    pub group: usize,
    /// The units side by side in a strip. The others split the sums.
    pub lanes: usize,
    /// The loads of a weight that each unit keeps in flight. It has no effect on the order of a sum.
    pub batch: usize,
    /// Whether a vector runs along the summed index.
    pub is_along: bool,
}

#[derive(CubeLaunch, CubeType)]
pub struct Sizes {
    rows: usize,
    /// In vectors of `x`, as is the `pitch` between its rows.
    depth: usize,
    pitch: usize,
    /// Of all weights.
    strips: usize,
}

/// Where a weight's strips, result and vectors lie.
#[derive(CubeLaunch, CubeType)]
pub struct Place {
    first_strip: usize,
    /// Of its result.
    start: usize,
    columns: usize,
    /// The vectors from one term to the next, and from one lane to the next.
    term_step: usize,
    lane_step: usize,
}

#[derive(CubeLaunch, CubeType)]
pub struct Weight<S: Numeric, V: Size> {
    data: Box<[Vector<S, V>]>,
    place: Place,
}

/// A unit's loads in flight. They are started at the end of a round and used in the next, so that the compiler
/// cannot save registers by waiting for each in turn.
#[derive(CubeType)]
struct Loads<E: Float, F: Size, S: Numeric, V: Size> {
    weights: Array<Vector<S, V>>,
    factors: Array<Vector<E, F>>,
}

/// What a unit works on.
#[derive(CubeType)]
struct Task {
    /// The index of its weight.
    weight: usize,
    first_row: usize,
    /// Its lane's first vector in the weight.
    origin: usize,
    term_step: usize,
}

#[cube]
impl<E: Float, F: Size, S: Numeric, V: Size> Loads<E, F, S, V> {
    /// Starts loading the unit's terms from `first` on. Those past the last repeat it.
    fn request(
        &mut self,
        x: &[Vector<E, F>],
        weights: &Sequence<Weight<S, V>>,
        sizes: &Sizes,
        task: &Task,
        first: usize,
        #[comptime] tiling: Tiling,
    ) {
        let parts = comptime![UNITS / tiling.lanes];
        #[unroll]
        for index in 0..weights.len() {
            if comptime![weights.len() == 1] || task.weight == index {
                #[unroll]
                for i in 0..tiling.batch {
                    let term = (first + comptime![i * parts]).min(sizes.depth - 1);
                    self.weights[i] = weights.index(index).data[task.origin + term * task.term_step];
                }
            }
        }
        #[unroll]
        for row in 0..tiling.group {
            let start = (task.first_row + row).min(sizes.rows - 1) * sizes.pitch;
            #[unroll]
            for i in 0..tiling.batch {
                let term = (first + comptime![i * parts]).min(sizes.depth - 1);
                self.factors[comptime![row * tiling.batch + i]] = x[start + term];
            }
        }
    }

    /// Adds those terms to a vector of sums for each row.
    fn add_to<N: Size>(
        &self,
        sums: &mut Array<Vector<f32, N>>,
        first: usize,
        depth: usize,
        #[comptime] tiling: Tiling,
        #[comptime] rounds: bool,
    ) {
        #[unroll]
        for i in 0..tiling.batch {
            let is_term = first + comptime![i * (UNITS / tiling.lanes)] < depth;
            let mut weight = widened::<S, V, N>(self.weights[i]);
            if rounds {
                weight = Vector::<f32, N>::cast_from(Vector::<E, N>::cast_from(weight));
            }
            #[unroll]
            for row in 0..tiling.group {
                let loaded = self.factors[comptime![row * tiling.batch + i]];
                let factors = if tiling.is_along {
                    widened::<E, F, N>(loaded)
                } else {
                    Vector::<f32, N>::new(f32::cast_from(loaded.extract(0usize)))
                };
                sums[row] = select(is_term, fma(factors, weight, sums[row]), sums[row]);
            }
        }
    }
}

/// The floats of shared memory for weights that are loaded as vectors of this size.
pub fn shared_floats(vector: usize) -> usize {
    UNITS * (vector + 1)
}

/// Adds up the units' `sums` in a fixed order. The unit for each of the strip's columns gets that column's total.
#[cube]
fn column_total<N: Size>(sums: Vector<f32, N>, cells: &mut Shared<[f32]>, #[comptime] tiling: Tiling) -> f32 {
    let (size, unit) = (N::value().comptime(), UNIT_POS as usize);
    let (lanes, shares) = comptime![(tiling.lanes, UNITS * size)];
    let mut total = 0.0f32;
    if tiling.is_along {
        let parts = comptime![UNITS / lanes];
        sync_cube();
        cells[unit] = sums.vector_sum();
        sync_cube();
        if unit < lanes {
            #[unroll]
            for part in 0..parts {
                total += cells[unit * parts + part];
            }
        }
    } else {
        // Each unit trades its columns of one part for one column of as many parts.
        let run = comptime![UNITS / size];
        #[unroll]
        for i in 0..size {
            cells[unit + comptime![i * UNITS]] = sums.extract(i);
        }
        sync_cube();
        let mut share = 0.0f32;
        #[unroll]
        for i in 0..size {
            share += cells[unit / run * UNITS + unit % run + comptime![i * run]];
        }
        cells[unit + shares] = share;
        sync_cube();
        if unit < comptime![lanes * size] {
            #[unroll]
            for part in 0..comptime![run / lanes] {
                total += cells[unit % size * run + unit / size + comptime![shares + part * lanes]];
            }
        }
    }
    total
}

/// The work of a cube whose strip is of one of these weights. A vector of those holds `N` numbers.
#[cube]
fn multiply_strip<E: Float, F: Size, S: Numeric, V: Size, N: Size>(
    x: &[Vector<E, F>],
    weights: &Sequence<Weight<S, V>>,
    y: &mut [E],
    sizes: &Sizes,
    #[comptime] tiling: Tiling,
    #[comptime] rounds: bool,
) {
    let (size, unit) = (N::value().comptime(), UNIT_POS as usize);
    let (lanes, parts) = comptime![(tiling.lanes, UNITS / tiling.lanes)];
    // The columns of one vector.
    let width = comptime![if tiling.is_along { 1 } else { size }];
    let groups = sizes.rows.div_ceil(tiling.group);
    let (first_row, strip) = (CUBE_POS % groups * tiling.group, CUBE_POS / groups);
    // Neighbouring units read neighbouring memory.
    let (lane, part) =
        if tiling.is_along { (unit / parts, unit % parts) } else { (unit % lanes, unit / lanes) };

    let mut own = 0usize;
    let mut first_lane = 0usize;
    let mut start = 0usize;
    let mut columns = 0usize;
    let mut term_step = 0usize;
    let mut lane_step = 0usize;
    #[unroll]
    for index in 0..weights.len() {
        let place = &weights.index(index).place;
        if strip >= place.first_strip {
            own = index;
            first_lane = (strip - place.first_strip) * lanes;
            start = place.start;
            columns = place.columns;
            term_step = place.term_step;
            lane_step = place.lane_step;
        }
    }
    // Spare units shadow the last lane, since all must reach the barriers.
    let origin = (first_lane + lane).min(columns / width - 1) * lane_step;
    let task = Task { weight: own, first_row, origin, term_step };

    let mut sums = Array::<Vector<f32, N>>::new(tiling.group);
    #[unroll]
    for row in 0..tiling.group {
        sums[row] = Vector::new(0.0f32);
    }
    let mut loads = Loads::<E, F, S, V> {
        weights: Array::new(tiling.batch),
        factors: Array::new(comptime![tiling.group * tiling.batch]),
    };
    let round = comptime![parts * tiling.batch];
    loads.request(x, weights, sizes, &task, part, tiling);
    for first in range_stepped(part, sizes.depth, round) {
        loads.add_to::<N>(&mut sums, first, sizes.depth, tiling, rounds);
        if first + round < sizes.depth {
            loads.request(x, weights, sizes, &task, first + round, tiling);
        }
    }

    let mut cells = Shared::<[f32]>::new_slice(comptime![shared_floats(width)]);
    let column = first_lane * width + unit;
    #[unroll]
    for row in 0..tiling.group {
        let total = column_total::<N>(sums[row], &mut cells, tiling);
        if unit < comptime![lanes * width] && column < columns && first_row + row < sizes.rows {
            y[start + (first_row + row) * columns + column] = E::cast_from(total);
        }
    }
}

/// The strips of the f32 `riders` follow those of the `weights`, which are rounded to `E` if `rounds` is set.
#[cube(launch_unchecked, address_type = "dynamic")]
pub fn multiply_rows<E: Float, F: Size, S: Numeric, V: Size, N: Size, R: Size>(
    x: &[Vector<E, F>],
    weights: &Sequence<Weight<S, V>>,
    riders: &Sequence<Weight<f32, R>>,
    y: &mut [E],
    sizes: &Sizes,
    #[comptime] tiling: Tiling,
    #[comptime] rounds: bool,
    #[define(E, S)] _dtypes: [ElemType; 2],
) {
    let strip = CUBE_POS / sizes.rows.div_ceil(tiling.group);
    if strip >= sizes.strips {
        terminate!();
    }
    let mut is_rider = false;
    let rider_count = riders.len();
    if comptime![rider_count > 0] {
        is_rider = strip >= riders.index(0usize).place.first_strip;
        if is_rider {
            multiply_strip::<E, F, f32, R, R>(x, riders, y, sizes, tiling, true);
        }
    }
    if !is_rider {
        multiply_strip::<E, F, S, V, N>(x, weights, y, sizes, tiling, rounds);
    }
}
