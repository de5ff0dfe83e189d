//! Random orthogonal rows as a product of random reflections (Stewart, 1980).
//!
//! Row `j` is `H₀ H₁ … Hⱼ eⱼ`, where `Hᵢ` turns `eᵢ` to a random direction among the axes from `i` on.
//! That favours no orthogonal matrix over another, and no row waits for another's result.

use std::iter::zip;

use rayon::prelude::*;

use crate::common::cpu::{
    float::{add_scaled, dot, vectorised},
    matrix::Matrix,
    product::{Product, Shape},
    tensor::Line,
};

/// The rows of a task, and the reflections that are applied together.
const BLOCK: usize = 32;
/// The columns that are transposed together, to stay in the cache.
const STRIP: usize = 128;

/// Turns rows of `length` standard normal values, at most `length` of them, into orthogonal rows of norm `gain`.
pub fn orthogonal_rows(mut normals: Vec<f32>, length: usize, gain: f32) -> Vec<f32> {
    let mut rows = vec![0.0; normals.len()];
    let blocks = normals.par_chunks_mut(BLOCK * length).enumerate();
    let blocks: Vec<_> =
        blocks.map(|(block, normals)| Reflections::new(normals, block * BLOCK, length)).collect();
    // Later rows take longer, so they start first.
    rows.par_chunks_mut(BLOCK * length).enumerate().rev().with_max_len(1).for_each(|(block, rows)| {
        let mut columns = Matrix::new(length, BLOCK);
        for (index, sign) in blocks[block].signs.iter().enumerate() {
            columns.row_mut(block * BLOCK + index)[index] = sign * gain;
        }
        blocks[..=block].iter().rev().for_each(|block| block.apply(&mut columns));
        for first in (0..length).step_by(STRIP) {
            for (index, row) in rows.chunks_mut(length).enumerate() {
                zip(first..first + STRIP, &mut row[first..])
                    .for_each(|(axis, x)| *x = columns.row(axis)[index]);
            }
        }
    });
    rows
}

/// Up to [`BLOCK`] consecutive reflections, which leave the axes before `first` alone.
struct Reflections<'a> {
    /// Unit normals of the mirrors, from axis `first` on.
    mirrors: Line<'a, f32>,
    first: usize,
    axes: usize,
    /// Each mirror's dot products with the later ones.
    overlaps: Vec<Vec<f32>>,
    /// What makes each reflection turn its axis to the drawn direction, and not to the opposite.
    signs: Vec<f32>,
}

impl<'a> Reflections<'a> {
    fn new(normals: &'a mut [f32], first: usize, length: usize) -> Self {
        let to_mirror = |(axis, row): (usize, &mut [f32])| {
            row[..axis].fill(0.0);
            let sign = row[axis].signum();
            row[axis] += sign * dot(row, row).sqrt();
            let scale = dot(row, row).sqrt().recip();
            row.iter_mut().for_each(|x| *x *= scale);
            -sign
        };
        let signs: Vec<_> = zip(first.., normals.chunks_mut(length)).map(to_mirror).collect();
        let (mirrors, count) = (Line::strided(normals, length, length).skip_columns(first), signs.len());
        let overlap = |one, other| {
            let mut overlap = 0.0;
            vectorised(
                #[inline(always)]
                || overlap = dot(mirrors.row(one), mirrors.row(other)),
            );
            overlap
        };
        let overlaps = (0..count).map(|one| (one + 1..count).map(|other| overlap(one, other)).collect());
        Self { mirrors, first, axes: length - first, overlaps: overlaps.collect(), signs }
    }

    /// Reflects each column, in the last mirror first.
    fn apply(&self, columns: &mut Matrix<f32>) {
        let count = self.signs.len();
        let (mirrors, mut steps) =
            (Product::of(self.mirrors, [count, self.axes], Shape::Full), Matrix::new(count, BLOCK));
        mirrors.set(steps.grid_mut(0), columns.grid(self.first));
        for (mirror, overlaps) in self.overlaps.iter().enumerate().rev() {
            for (later, &overlap) in zip(mirror + 1.., overlaps) {
                let (step, later_step) = steps.row_pair(mirror, later);
                add_scaled(step, overlap, later_step);
            }
            steps.row_mut(mirror).iter_mut().for_each(|step| *step *= -2.0);
        }
        mirrors.transposed().add(columns.grid_mut(self.first), steps.grid(0));
    }
}
