//! The inner loop: one token's step over one panel of a state, with every vector in a register.

use std::cell::Cell;

use pulp::Simd;

use crate::common::cpu::float::{Float, Lanes, fma, product, zero};

/// A decay for each row, or else for each lane. It is not an enum, whose overlapping fields would keep it out
/// of registers.
pub struct Decay<'a, F: Float, S: Simd> {
    rows: Option<&'a [F]>,
    lanes: Lanes<F, S>,
}

impl<'a, F: Float, S: Simd> Decay<'a, F, S> {
    #[inline(always)]
    pub fn of_rows(rows: &'a [F]) -> Self {
        Self { rows: Some(rows), lanes: zero() }
    }

    #[inline(always)]
    pub fn of_lanes(lanes: Lanes<F, S>) -> Self {
        Self { rows: None, lanes }
    }
}

/// One step of a panel: `after = decay before + Σ column ⊗ lanes`, summed over each of `writes`.
pub struct Sweep<'a, F: Float, S: Simd> {
    pub before: &'a [Cell<Lanes<F, S>>],
    pub after: &'a [Cell<Lanes<F, S>>],
    pub decay: Decay<'a, F, S>,
    pub writes: [(&'a [F], Lanes<F, S>); 2],
    /// Two vectors that read the new panel: each gives a weighted sum of its rows.
    pub reads: [&'a [F]; 2],
    /// If present, the third sum is over the rows of its elementwise product with the new panel.
    pub overlap: Option<&'a [Lanes<F, S>]>,
}

impl<F: Float, S: Simd> Sweep<'_, F, S> {
    /// Returns the three sums. The two reads accumulate onto `starts`.
    #[inline(always)]
    pub fn run(self, simd: S, starts: [Lanes<F, S>; 2]) -> [Lanes<F, S>; 3] {
        // Slicing everything to one length removes the loop's bounds checks.
        let rows = self.after.len();
        let before = &self.before[..rows];
        let columns = [&self.writes[0].0[..rows], &self.writes[1].0[..rows]];
        let reads = [&self.reads[0][..rows], &self.reads[1][..rows]];
        let overlap = self.overlap.map(|overlap| &overlap[..rows]);
        let row_decays = self.decay.rows.map(|decays| &decays[..rows]);

        let mut sums = [starts[0], starts[1], zero()];
        for row in 0..rows {
            let mut new = product::<F, S>(simd, [columns[0][row].splat(simd); 2], self.writes[0].1);
            new = fma::<F, S>(simd, [columns[1][row].splat(simd); 2], self.writes[1].1, new);
            // Fused last, so that a strongly decayed state is never rounded to a subnormal by itself.
            let decay = match row_decays {
                Some(decays) => [decays[row].splat(simd); 2],
                None => self.decay.lanes,
            };
            new = fma::<F, S>(simd, decay, before[row].get(), new);
            self.after[row].set(new);

            sums[0] = fma::<F, S>(simd, [reads[0][row].splat(simd); 2], new, sums[0]);
            sums[1] = fma::<F, S>(simd, [reads[1][row].splat(simd); 2], new, sums[1]);
            if let Some(overlap) = overlap {
                sums[2] = fma::<F, S>(simd, overlap[row], new, sums[2]);
            }
        }
        sums
    }
}

/// `Cell`s let `before` and `after` be the same panel.
#[inline(always)]
pub fn cells<F: Float, S: Simd>(panel: &mut [F]) -> &[Cell<Lanes<F, S>>] {
    Cell::from_mut(bytemuck::cast_slice_mut(panel)).as_slice_of_cells()
}
