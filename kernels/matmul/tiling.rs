//! Gives each cube a tile of a product's result, and a split-K slice of its terms.

use burn::tensor::DType;
use burn_cubecl::tensor::CubeTensor;
use cubecl::prelude::*;

use super::portable::Matrices;
use crate::common::{
    Spec,
    gpu::cube::{empty, processors},
};

/// Several rounds of cubes even out the last one, where the device does not say how many fit at once.
const CUBES_PER_PROCESSOR: usize = 8;
/// A shorter slice would spend more on writing its result than on computing it.
const MIN_SLICE_DEPTH: usize = 512;
/// An input's gradient with this many terms, as a head's has over the vocabulary, is worth split-K slices too.
pub const LONG_SUM: usize = 8192;
/// Every kernel's steps divide this, so that only the last slice can end within a step.
pub const SLICE_MULTIPLE: usize = 64;
/// The cubes that run together come from this many rows of tiles, so that they share what they read.
const BAND: usize = 8;

/// One matrix as `[lines, depth]`. The lines are the rows of the left operand or the columns of the right.
pub struct Lines<'a> {
    pub tensor: &'a CubeTensor,
    /// Whether the summed index runs along the rows, as they lie in memory.
    pub is_along: bool,
    /// Of those rows, in elements.
    pub width: usize,
    pub pitch: usize,
}

impl<'a> Lines<'a> {
    /// Both operands of one product, if each has contiguous rows or columns that a 32-bit index reaches.
    pub fn of(left: &'a Matrices, right: &'a Matrices) -> Option<[Self; 2]> {
        let lines = |Matrices { tensor, dims, strides }: &'a Matrices, depth_axis: usize| {
            let along = [2, 1].into_iter().find(|&axis| strides[axis] == 1)?;
            let (width, pitch) = (dims[along], strides[3 - along]);
            let is_indexable = dims[3 - along].saturating_mul(pitch.max(width)) <= i32::MAX as usize;
            (dims[0] == 1 && is_indexable).then_some(Self {
                tensor,
                is_along: along == depth_axis,
                width,
                pitch,
            })
        };
        Some([lines(left, 2)?, lines(right, 1)?])
    }
}

#[derive(Clone, Copy)]
pub struct Tiling {
    rows: usize,
    depth: usize,
    pub columns: usize,
    tiles: usize,
    slice_depth: usize,
}

impl Tiling {
    /// One slice of tiles with these rows and columns, if a 32-bit index reaches the result.
    pub fn new(left: &Matrices, right: &Matrices, [tile_rows, tile_columns]: [usize; 2]) -> Option<Self> {
        let ([_, rows, depth], columns) = (left.dims, right.dims[2]);
        assert_eq!(right.dims[1], depth);
        let tiles = rows.div_ceil(tile_rows) * columns.div_ceil(tile_columns);
        let tiling = Self { rows, depth, columns, tiles, slice_depth: depth };
        (rows * columns <= i32::MAX as usize).then_some(tiling)
    }

    /// With as many slices as fill the device. The last may be shorter.
    pub fn split(self, client: &Client) -> Self {
        let slices =
            (CUBES_PER_PROCESSOR * processors(client) / self.tiles).min(self.depth / MIN_SLICE_DEPTH);
        Self { slice_depth: self.depth.div_ceil(slices.max(1)).next_multiple_of(SLICE_MULTIPLE), ..self }
    }

    fn slices(&self) -> usize {
        self.depth.div_ceil(self.slice_depth)
    }

    pub fn cubes(&self) -> usize {
        self.slices() * self.tiles
    }

    /// Room for each slice's result.
    pub fn partials(&self, beside: &CubeTensor) -> CubeTensor {
        empty(beside, &Spec::new([self.slices(), self.rows, self.columns], DType::F32))
    }

    /// The kernel's argument, for a contiguous `result` that holds each slice's.
    pub fn sizes(&self, result: &CubeTensor) -> SizesLaunch {
        assert_eq!(result.meta.num_elements(), self.slices() * self.rows * self.columns);
        SizesLaunch::new(self.rows, self.depth, self.columns, self.slice_depth, self.cubes())
    }
}

#[derive(CubeType, CubeLaunch)]
pub struct Sizes {
    pub rows: usize,
    depth: usize,
    pub columns: usize,
    slice_depth: usize,
    pub cubes: usize,
}

/// A cube's share of the product.
#[derive(CubeType)]
pub struct Task {
    pub slice: usize,
    pub first_row: usize,
    pub first_column: usize,
    pub first_term: usize,
    pub end_term: usize,
}

#[cube]
impl Sizes {
    pub fn task(&self, #[comptime] tile_rows: usize, #[comptime] tile_columns: usize) -> Task {
        let (down, across) = (self.rows.div_ceil(tile_rows), self.columns.div_ceil(tile_columns));
        let (slice, place) = (CUBE_POS / (down * across), CUBE_POS % (down * across));
        let (band_start, within) = (place / (BAND * across) * BAND, place % (BAND * across));
        let band_rows = (down - band_start).min(BAND);
        Task {
            slice,
            first_row: (band_start + within % band_rows) * tile_rows,
            first_column: within / band_rows * tile_columns,
            first_term: slice * self.slice_depth,
            end_term: ((slice + 1) * self.slice_depth).min(self.depth),
        }
    }
}
