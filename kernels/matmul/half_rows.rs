//! A matrix in half precision on the CPU, which is read as f32 a part at a time.

use std::iter::zip;

use burn::{
    backend::{TensorMetadata, flex::FlexTensor},
    tensor::DType,
};
use half::slice::{HalfBitsSliceExt, HalfFloatSliceExt};

use crate::common::cpu::{
    float::{Float, vectorised},
    tensor::Line,
};

pub struct HalfRows(FlexTensor);

impl HalfRows {
    pub fn holds(dtype: DType) -> bool {
        matches!(dtype, DType::BF16 | DType::F16)
    }

    pub fn new(matrix: FlexTensor) -> Self {
        let is_in_order = matches!(matrix.layout().strides(), [step, 1] if *step >= 0);
        Self(if is_in_order { matrix } else { matrix.to_contiguous() })
    }

    pub fn lines(&self) -> HalfLines<'_> {
        let (layout, bits) = (self.0.layout(), bytemuck::cast_slice::<_, u16>(self.0.bytes()));
        let rows =
            Line::strided(&bits[layout.start_offset()..], layout.strides()[0] as usize, self.0.shape()[1]);
        HalfLines { rows, is_bf16: self.0.dtype() == DType::BF16 }
    }
}

#[derive(Clone, Copy)]
pub struct HalfLines<'a> {
    rows: Line<'a, u16>,
    is_bf16: bool,
}

impl HalfLines<'_> {
    /// The part with this first element and these sides. `F` must be f32.
    pub fn widen<F: Float>(
        self,
        [row, column]: [usize; 2],
        [rows, columns]: [usize; 2],
        buffer: &mut Vec<F>,
    ) -> Line<'_, F> {
        assert_eq!(F::DTYPE, DType::F32);
        buffer.resize(buffer.len().max(rows * columns), F::zero());
        let part = self.rows.skip(row).skip_columns(column).take_columns(columns);
        let wide = bytemuck::cast_slice_mut::<F, f32>(&mut buffer[..rows * columns]);
        vectorised(
            #[inline(always)]
            || {
                for (row, wide) in wide.chunks_exact_mut(columns).enumerate() {
                    if self.is_bf16 {
                        for (wide, &bits) in zip(wide, part.row(row)) {
                            *wide = f32::from_bits(u32::from(bits) << 16);
                        }
                    } else {
                        part.row(row).reinterpret_cast::<half::f16>().convert_to_f32_slice(wide);
                    }
                }
            },
        );
        Line::strided(buffer, columns, columns)
    }
}
