//! Reads Flex tensors in place, and deals the parts of a result out to tasks.

use std::{iter::zip, marker::PhantomData, ops::Range};

use burn::backend::{Flex, TensorMetadata, flex::FlexTensor, ops::FloatTensorOps};

use super::float::Float;
use crate::common::{Sequences, Spec};

pub const CACHE_LINE: usize = 64;

/// A tensor as rows of `size` neighbouring elements, found by its first three indices.
pub struct Rows<F> {
    tensor: FlexTensor,
    strides: [isize; 3],
    size: usize,
    float: PhantomData<F>,
}

impl<F: Float> Rows<F> {
    /// `size` is the tensor's last dimension, or 1. An absent tensor reads as zeros.
    pub fn new(tensor: Option<&FlexTensor>, size: usize) -> Self {
        let Some(tensor) = tensor else {
            let tensor = finish(vec![F::zero(); size], &Spec::new([size], F::DTYPE));
            return Self { tensor, strides: [0; 3], size, float: PhantomData };
        };
        let mut tensor = Flex::float_cast(tensor.clone(), F::DTYPE.into());
        if size > 1 && tensor.layout().strides().last() != Some(&1) {
            tensor = tensor.to_contiguous();
        }
        let strides = std::array::from_fn(|axis| tensor.layout().strides().get(axis).copied().unwrap_or(0));
        Self { tensor, strides, size, float: PhantomData }
    }

    /// All rows, if they lie end to end.
    pub fn dense(&self) -> Option<&[F]> {
        let (start, end) = self.tensor.layout().contiguous_offsets()?;
        Some(&bytemuck::cast_slice(self.tensor.bytes())[start..end])
    }

    /// The rows along `axis`, from the one at `index` on. Indices that a row does not need are 0.
    pub fn along(&self, axis: usize, index: [usize; 3]) -> Line<'_, F> {
        let offset: isize = zip(index, self.strides).map(|(index, stride)| index as isize * stride).sum();
        Line {
            storage: bytemuck::cast_slice(self.tensor.bytes()),
            start: self.tensor.layout().start_offset() as isize + offset,
            stride: self.strides[axis],
            size: self.size,
        }
    }

    /// One head's rows of a `[batch, time, ...]` tensor, from the first token of `sequence` on.
    pub fn tokens(&self, sequences: &Sequences, sequence: usize, head: usize) -> Line<'_, F> {
        let first = sequences.span(sequence).start;
        self.along(1, [first / sequences.time, first % sequences.time, head])
    }
}

/// Evenly spaced rows.
#[derive(Clone, Copy)]
pub struct Line<'a, F> {
    storage: &'a [F],
    start: isize,
    stride: isize,
    size: usize,
}

impl<'a, F> Line<'a, F> {
    pub fn strided(storage: &'a [F], stride: usize, size: usize) -> Self {
        Self { storage, start: 0, stride: stride as isize, size }
    }

    /// The rows from `first` on.
    pub fn skip(self, first: usize) -> Self {
        Self { start: self.start + first as isize * self.stride, ..self }
    }

    /// The columns from `first` on.
    pub fn skip_columns(self, first: usize) -> Self {
        Self { start: self.start + first as isize, size: self.size - first, ..self }
    }

    /// The first `count` columns.
    pub fn take_columns(self, count: usize) -> Self {
        Self { size: count, ..self }
    }

    /// The first row, at every index.
    pub fn repeated(self) -> Self {
        Self { stride: 0, ..self }
    }

    #[inline(always)]
    pub fn row(&self, index: usize) -> &'a [F] {
        &self.storage[(self.start + index as isize * self.stride) as usize..][..self.size]
    }

    /// Whether [`at`](Self::at) can read these rows, as far as these columns.
    #[inline(always)]
    pub fn holds(&self, rows: Range<usize>, columns: usize) -> bool {
        // Every other row lies between these two.
        rows.is_empty() || self.row(rows.start).len().min(self.row(rows.end - 1).len()) >= columns
    }

    /// # Safety
    ///
    /// The line must [hold](Self::holds) the element.
    #[inline(always)]
    pub unsafe fn at(&self, row: usize, column: usize) -> F
    where
        F: Copy,
    {
        let first = self.start.wrapping_add((row as isize).wrapping_mul(self.stride));
        // SAFETY: the caller vouches for it. Unlike `*` or `get_unchecked`, `read` has no check in a debug build.
        unsafe { self.storage.as_ptr().wrapping_offset(first).wrapping_add(column).read() }
    }
}

/// Brings rows into the cache. One head's rows lie too far apart for the processor to foresee them,
/// and a loop that does nothing else waits for many at once.
pub fn fetch<'a, F: Float>(rows: impl Iterator<Item = &'a [F]>) {
    for row in rows {
        for &x in row.iter().step_by(CACHE_LINE / size_of::<F>()) {
            std::hint::black_box(x);
        }
    }
}

pub fn finish<F: Float>(values: Vec<F>, spec: &Spec) -> FlexTensor {
    Flex::float_cast(FlexTensor::from_data(F::data(values, spec.shape.clone())), spec.dtype.into())
}

/// The gradient of `input`, from its values in row-major order.
pub fn finish_like<F: Float>(values: Vec<F>, input: &FlexTensor) -> FlexTensor {
    finish(values, &Spec::new(input.shape(), input.dtype()))
}

/// The given ascending ranges of a buffer's rows.
pub fn carve<F>(
    mut buffer: &mut [F],
    row_size: usize,
    ranges: impl Iterator<Item = Range<usize>>,
) -> impl Iterator<Item = &mut [F]> {
    let mut taken = 0;
    ranges.map(move |range| {
        let part = buffer.split_off_mut(..(range.end - taken) * row_size).expect("ranges lie in the buffer");
        let gap = (range.start - taken) * row_size;
        taken = range.end;
        &mut part[gap..]
    })
}

/// The rows of a `[tokens, heads, size]` buffer, for each sequence and then each head.
pub fn rows_by_head<'a, F>(
    buffer: &'a mut [F],
    sequences: &Sequences,
    [heads, size]: [usize; 2],
) -> impl Iterator<Item = Vec<&'a mut [F]>> {
    carve(buffer, heads * size, sequences.spans()).flat_map(move |part| {
        let mut lists: Vec<_> = (0..heads).map(|_| Vec::with_capacity(part.len() / (heads * size))).collect();
        for (row, head) in part.chunks_exact_mut(size).zip((0..heads).cycle()) {
            lists[head].push(row);
        }
        lists
    })
}

/// The sum of a buffer's rows, taken in f64 since there may be millions.
pub fn sum_rows<F: Float>(buffer: &[F], size: usize) -> Vec<F> {
    let mut sums = vec![0.0f64; size];
    for row in buffer.chunks_exact(size) {
        zip(&mut sums, row).for_each(|(sum, &x)| *sum += x.into());
    }
    sums.into_iter().map(F::of).collect()
}
