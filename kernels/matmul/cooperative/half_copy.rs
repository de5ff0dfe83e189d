//! Copies of f32 matrices in the half precision that the adapter multiplies.

use std::cell::OnceCell;

use burn::tensor::DType;
use burn_cubecl::{kernel::cast, tensor::CubeTensor};
use cubecl::prelude::*;
use half::f16;

use super::{
    kernel::{HALVES, Vector16},
    scaling::{Vectors, exponents_spec, largest_exponents, scaled},
};
use crate::{
    common::{
        Spec,
        gpu::{
            cube::empty,
            dense::contiguous,
            items::{item, unit_for_each},
            token_rows,
        },
        tile::rounded_pair,
    },
    matmul::portable::Matrices,
};

/// An operand of one product.
#[derive(Clone)]
pub struct HalfCopy {
    pub matrix: Matrices,
    /// In f16, those by which its lines are [scaled](super::scaling).
    pub exponents: Option<CubeTensor>,
}

impl HalfCopy {
    /// Zeros fill each row to whole vectors, so the products take any width.
    pub fn spec(rows: usize, width: usize, dtype: DType) -> Spec {
        Spec::new([rows, width.next_multiple_of(HALVES)], dtype)
    }

    /// What [`into_tensors`](Self::into_tensors) gives for a copy that is summed over its rows.
    pub fn specs(rows: usize, width: usize, dtype: DType) -> Vec<Spec> {
        let exponents = (dtype == DType::F16).then(|| exponents_spec(width));
        [Self::spec(rows, width, dtype)].into_iter().chain(exponents).collect()
    }

    pub fn into_tensors(self) -> impl Iterator<Item = CubeTensor> {
        [self.matrix.tensor].into_iter().chain(self.exponents)
    }

    pub fn from_tensors(tensors: &[CubeTensor], width: usize) -> Self {
        let [rows, pitch] = tensors[0].meta.shape().dims();
        let matrix = Matrices { tensor: tensors[0].clone(), dims: [1, rows, width], strides: [0, pitch, 1] };
        Self { matrix, exponents: tensors.get(1).cloned() }
    }

    pub fn transposed(self) -> Self {
        Self { matrix: self.matrix.transposed(), ..self }
    }
}

/// An f32 matrix, of which bf16 needs one copy, and f16 one for each axis that products sum over.
pub struct Source {
    tensor: CubeTensor,
    layout: Vectors,
    /// Whether it lies column by column, as a tied head does. Its copies then do too.
    is_transposed: bool,
    dtype: DType,
    in_bf16: OnceCell<HalfCopy>,
}

impl Source {
    /// `[batch, time, width]` as a row for each token.
    pub fn tokens(tensor: CubeTensor, dtype: DType) -> Self {
        let [batch, time, width] = tensor.meta.shape().dims();
        let (tensor, pitch) = token_rows(tensor, 1);
        Self::new(tensor, [batch * time, width], pitch, dtype)
    }

    pub fn weight(weight: CubeTensor, dtype: DType) -> Self {
        let weight = cast(weight, DType::F32);
        let [inputs, outputs] = weight.meta.shape().dims();
        match weight.meta.strides()[..] {
            [1, pitch] if pitch == inputs => {
                Self { is_transposed: true, ..Self::new(weight, [outputs, inputs], pitch, dtype) }
            }
            _ => Self::new(contiguous(weight), [inputs, outputs], outputs, dtype),
        }
    }

    fn new(tensor: CubeTensor, [rows, width]: [usize; 2], pitch: usize, dtype: DType) -> Self {
        let vector_size = if width.is_multiple_of(4) && pitch.is_multiple_of(4) { 4 } else { 1 };
        let layout = Vectors { rows, width: width / vector_size, pitch: pitch / vector_size, vector_size };
        Self { tensor, layout, is_transposed: false, dtype, in_bf16: OnceCell::new() }
    }

    /// For a product whose sums run along each row.
    pub fn summed_over_columns(&self) -> HalfCopy {
        self.copy(!self.is_transposed)
    }

    /// For a product whose sums run down each column.
    pub fn summed_over_rows(&self) -> HalfCopy {
        self.copy(self.is_transposed)
    }

    /// `lines_are_rows` speaks of the rows in memory.
    fn copy(&self, lines_are_rows: bool) -> HalfCopy {
        let copy = match self.dtype {
            DType::BF16 => self.in_bf16.get_or_init(|| self.rounded(None, false)).clone(),
            _ => {
                let exponents = largest_exponents(&self.tensor, self.layout, lines_are_rows);
                self.rounded(Some(exponents), lines_are_rows)
            }
        };
        if self.is_transposed { copy.transposed() } else { copy }
    }

    fn rounded(&self, exponents: Option<CubeTensor>, lines_are_rows: bool) -> HalfCopy {
        let Vectors { rows, width, pitch, vector_size } = self.layout;
        let width = width * vector_size;
        let copy = empty(&self.tensor, &HalfCopy::spec(rows, width, self.dtype));
        let vectors = copy.meta.num_elements() / HALVES;
        let launch = unit_for_each(&self.tensor, vectors);
        // SAFETY: the source has these rows, in whole vectors of that size, the copy holds `vectors`, and each
        // line has an exponent.
        unsafe {
            round_rows::launch_unchecked(
                &launch.client,
                launch.grid(),
                launch.dim(),
                vector_size,
                launch.bind(&self.tensor),
                launch.bind(&copy),
                exponents.as_ref().map(|exponents| launch.bind(exponents)).into(),
                pitch,
                width,
                vectors,
                lines_are_rows,
            );
        }
        HalfCopy { exponents, ..HalfCopy::from_tensors(&[copy], width) }
    }
}

/// To f16 with `exponents`, and otherwise to bf16. `pitch` counts the source's vectors.
#[cube(launch_unchecked)]
fn round_rows<N: Size>(
    source: &[Vector<f32, N>],
    copy: &mut [Vector16],
    exponents: &ComptimeOption<Box<[u32]>>,
    pitch: usize,
    width: usize,
    vectors: usize,
    #[comptime] lines_are_rows: bool,
) {
    if item() >= vectors {
        terminate!();
    }
    let (size, row_vectors) = (N::value().comptime(), width.div_ceil(HALVES));
    let (row, first) = (item() / row_vectors, item() % row_vectors * HALVES);
    let mut values = Array::<f32>::new(HALVES);
    #[unroll]
    for part in 0..comptime![HALVES / size] {
        let mut loaded = Vector::<f32, N>::new(0.0f32);
        if first + comptime![part * size] < width {
            loaded = source[row * pitch + first / size + part];
        }
        #[unroll]
        for lane in 0..size {
            values[comptime![part * size + lane]] = loaded.extract(lane);
        }
    }
    let mut pairs = Vector16::empty();
    #[unroll]
    for pair in 0..HALVES / 2 {
        #[comptime]
        match exponents {
            ComptimeOption::Some(exponents) => {
                let mut both = Vector::<f32, Const<2>>::empty();
                #[unroll]
                for half in 0..2usize {
                    let place = comptime![2 * pair + half];
                    let line = if lines_are_rows { row } else { (first + place).min(width - 1) };
                    both.insert(half, scaled(values[place], exponents[line]));
                }
                pairs.insert(pair, u32::reinterpret(Vector::<f16, Const<2>>::cast_from(both)));
            }
            ComptimeOption::None => pairs.insert(pair, rounded_pair(values[2 * pair], values[2 * pair + 1])),
        }
    }
    copy[item()] = pairs;
}
