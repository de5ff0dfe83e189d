//! One plane's part of a product, in the adapter's opaque fragments.

use cubecl::{
    cmma::{self, Matrix, MatrixIdent, MatrixLayout},
    prelude::*,
};

use super::{MatrixUnits, OPERAND_PITCH, SUM_PITCH, tiles::operand_address};
use crate::common::tile::{SIDE, SharedMemory, fragment::trips, product::Operand};

impl MatrixUnits {
    /// The planes form a grid that is as square as can be, with this many rows.
    fn plane_rows(self) -> usize {
        if self.planes > 4 { 4 } else { 2 }
    }

    /// The rows and the columns of a plane's sums.
    fn part(self) -> (usize, usize) {
        (SIDE as usize / self.plane_rows(), SIDE as usize * self.plane_rows() / self.planes)
    }

    /// The same in fragments.
    fn fragments(self) -> (usize, usize) {
        (self.part().0 / self.shape.rows, self.part().1 / self.shape.columns)
    }
}

#[derive(CubeType)]
pub(super) struct PlaneSums {
    /// Row by row.
    sums: Sequence<Matrix<f32>>,
    #[cube(comptime)]
    units: MatrixUnits,
}

#[cube]
impl PlaneSums {
    pub(super) fn zeros(#[comptime] units: MatrixUnits) -> PlaneSums {
        let (rows, columns, depth) = comptime![(units.shape.rows, units.shape.columns, units.shape.depth)];
        let mut sums = Sequence::<Matrix<f32>>::new();
        #[unroll]
        for _ in 0..comptime![units.fragments().0 * units.fragments().1] {
            let layout = MatrixLayout::Undefined;
            sums.push(Matrix::<f32>::from_value(
                MatrixIdent::Accumulator,
                rows,
                columns,
                depth,
                layout,
                0.0f32,
            ));
        }
        PlaneSums { sums, units }
    }

    /// The first row and the first column of this plane's part.
    fn corner(&self) -> (u32, u32) {
        let (rows, columns) = comptime![self.units.part()];
        let down = comptime![self.units.plane_rows() as u32];
        (PLANE_POS % down * comptime![rows as u32], PLANE_POS / down * comptime![columns as u32])
    }

    /// Adds the product of two operands in the exchange.
    pub(super) fn add(&self, smem: &SharedMemory, left: Operand, right: Operand) {
        if PLANE_POS < comptime![self.units.planes as u32] {
            if comptime![self.units.is_f16] {
                add_terms::<half::f16>(self, smem, left, right);
            } else {
                add_terms::<half::bf16>(self, smem, left, right);
            }
        }
    }

    /// Writes this plane's part of an f32 tile in the exchange.
    pub(super) fn share(&self, smem: &SharedMemory) {
        let (shape, (down, across)) = comptime![(self.units.shape, self.units.fragments())];
        let (first_row, first_column) = self.corner();
        if PLANE_POS < comptime![self.units.planes as u32] {
            // SAFETY: the planes' parts do not overlap, and barriers order these writes with all other accesses.
            let words = unsafe { smem.memory.as_mut_unchecked() };
            #[unroll]
            for index in 0..comptime![down * across] {
                let row = first_row + comptime![(index / across * shape.rows) as u32];
                let column = first_column + comptime![(index % across * shape.columns) as u32];
                let start = smem.word_index(smem.sum_address(row, column));
                let pitch = comptime![SUM_PITCH / 4];
                cmma::store(&mut words[start..], self.sums.index(index), pitch, MatrixLayout::RowMajor);
            }
        }
    }
}

#[cube]
fn add_terms<E: Float>(sums: &PlaneSums, smem: &SharedMemory, left: Operand, right: Operand) {
    let units = comptime![sums.units];
    let (shape, (down, across)) = comptime![(units.shape, units.fragments())];
    let (first_row, first_column) = sums.corner();
    for step in 0..trips(comptime![SIDE as usize / shape.depth], smem.engine) {
        let term = step as u32 * comptime![shape.depth as u32];
        let mut rights = Sequence::<Matrix<E>>::new();
        #[unroll]
        for j in 0..across {
            let column = first_column + comptime![(j * shape.columns) as u32];
            rights.push(load::<E>(smem, right, term, column, MatrixIdent::B, units));
        }
        #[unroll]
        for i in 0..down {
            let row = first_row + comptime![(i * shape.rows) as u32];
            let factor = load::<E>(smem, left, row, term, MatrixIdent::A, units);
            #[unroll]
            for j in 0..across {
                let sum = sums.sums.index(comptime![i * across + j]);
                cmma::execute(&factor, rights.index(j), sum, sum);
            }
        }
    }
}

/// The fragment of an operand that starts at this row and column.
#[cube]
fn load<E: Float>(
    smem: &SharedMemory,
    operand: Operand,
    row: u32,
    column: u32,
    #[comptime] ident: MatrixIdent,
    #[comptime] units: MatrixUnits,
) -> Matrix<E> {
    let (rows, columns, depth) = comptime![(units.shape.rows, units.shape.columns, units.shape.depth)];
    let layout = comptime![if operand.transposed { MatrixLayout::ColMajor } else { MatrixLayout::RowMajor }];
    let address = if operand.transposed {
        operand_address(operand.tile, column, row)
    } else {
        operand_address(operand.tile, row, column)
    };
    // SAFETY: the next line fills it.
    let mut matrix = unsafe { Matrix::<E>::uninitialized(ident, rows, columns, depth, layout) };
    cmma::load(&mut matrix, &smem.memory[smem.word_index(address)..], comptime![OPERAND_PITCH / 4]);
    matrix
}
