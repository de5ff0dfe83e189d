//! Matrices as TMA reads and writes them.

use burn::backend::cubecl::dtype_to_storage_type;
use burn_cubecl::tensor::CubeTensor;
use cubecl::{prelude::*, zspace::metadata::Metadata};

use super::{
    BLOCK, MOST_WEIGHTS,
    kernel::{Part, PartLaunch},
};
use crate::common::{
    gpu::{Rows, dense::contiguous, token_rows},
    tile::{SIDE, VECTOR16_LEN, is_vector16_aligned},
};

/// One for each weight, and one for their adapters.
const MOST_PIECES: usize = MOST_WEIGHTS + 1;

/// A matrix whose rows start at whole 16-byte vectors, as TMA needs.
#[derive(Clone)]
pub struct Strided {
    pub(super) tensor: CubeTensor,
    pub(super) dims: [usize; 2],
    pub(super) pitch: usize,
}

impl Strided {
    pub fn dense(tensor: &CubeTensor) -> Self {
        let dims = tensor.meta.shape().dims();
        Self { tensor: tensor.clone(), dims, pitch: dims[1] }
    }

    /// The rows of a `[batch, time, width]` tensor, copied only if they have to be.
    pub fn tokens(tensor: CubeTensor) -> Self {
        let [batch, time, width] = tensor.meta.shape().dims();
        let (dims, (tensor, pitch)) = ([batch * time, width], token_rows(tensor, 1));
        if is_vector16_aligned(&tensor, &[pitch]) {
            return Self { tensor, dims, pitch };
        }
        let pitch = width.next_multiple_of(VECTOR16_LEN);
        Self { tensor: Rows::of(tensor).padded(pitch), dims, pitch }
    }

    /// A weight, likewise.
    pub fn matrix(weight: CubeTensor) -> Self {
        let ([rows, columns], strides) = (weight.meta.shape().dims(), weight.meta.strides());
        Self::tokens(view(
            &weight,
            0,
            Metadata::new([1, rows, columns], [rows * strides[0], strides[0], strides[1]]),
        ))
    }

    /// The rows of a `[batch, time, heads, size]` tensor, likewise.
    pub fn heads(tensor: CubeTensor) -> Self {
        let ([batch, time, heads, size], strides) = (tensor.meta.shape().dims(), tensor.meta.strides());
        let is_flat = strides[3] == 1 && (heads == 1 || strides[2] == size);
        let [row_step, token_step] =
            if is_flat { [strides[0], strides[1]] } else { [time * heads * size, heads * size] };
        let meta = Metadata::new([batch, time, heads * size], [row_step, token_step, 1]);
        Self::tokens(view(&if is_flat { tensor } else { contiguous(tensor) }, 0, meta))
    }

    pub fn map(&self, box_rows: u32) -> TensorMapArg<Tiled> {
        let view = view(&self.tensor, 0, Metadata::new(self.dims, [self.pitch, 1]));
        let boxes = TiledArgs { tile_size: [box_rows as usize, BLOCK].into() };
        TensorMapArg::new(boxes, view.into_tensor_arg(), dtype_to_storage_type(self.tensor.dtype))
            .with_swizzle(TensorMapSwizzle::B128)
    }

    /// A whole operand or target, in boxes of this many rows.
    pub fn part(&self, box_rows: u32) -> PartLaunch {
        self.part_at([0; 2], box_rows)
    }

    fn part_at(&self, [row, column]: [u32; 2], box_rows: u32) -> PartLaunch {
        PartLaunch::new(self.map(box_rows), row, column, self.dims[1].div_ceil(2) as u32)
    }
}

/// A matrix in pieces that lie anywhere. Where pieces meet, the later one counts.
#[derive(Clone)]
pub struct Pieces(Vec<(Strided, [usize; 2])>);

impl Pieces {
    /// Pieces that start at these columns, which are multiples of a block.
    pub(super) fn side_by_side(pieces: impl IntoIterator<Item = (Strided, usize)>) -> Self {
        Self(pieces.into_iter().map(|(piece, column)| (piece, [0, column])).collect())
    }

    /// Adds the piece that starts at this row and column.
    pub(super) fn with(mut self, piece: Strided, start: [usize; 2]) -> Self {
        self.0.push((piece, start));
        self
    }

    /// Each number of pieces would be another compiled kernel, so this binds one or [`MOST_PIECES`].
    pub fn bind(&self) -> SequenceArg<Part> {
        let part = |index: usize| match self.0.get(index) {
            Some((piece, start)) => piece.part_at(start.map(|place| (place / BLOCK) as u32), SIDE),
            None => self.0[0].0.part_at([u32::MAX; 2], SIDE),
        };
        (0..if self.0.len() == 1 { 1 } else { MOST_PIECES }).map(part).collect()
    }
}

impl From<Strided> for Pieces {
    fn from(whole: Strided) -> Self {
        Self(vec![(whole, [0; 2])])
    }
}

/// The operands of a product.
pub struct Factors {
    pub left: Pieces,
    /// As it lies in memory.
    pub right: Pieces,
    pub right_transposed: bool,
    /// The blocks of the summed index.
    pub steps: usize,
}

/// The memory of `tensor` from element `first` on.
pub(super) fn view(tensor: &CubeTensor, first: usize, meta: Metadata) -> CubeTensor {
    let handle = tensor.handle.clone().offset_start((first * tensor.dtype.size()) as u64);
    CubeTensor::new(tensor.client.clone(), handle, meta, tensor.device.clone(), tensor.dtype)
}
