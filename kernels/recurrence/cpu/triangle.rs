//! Solves the triangular systems of the delta rule by substitution, which stays accurate where powers
//! of the matrix would not.

use crate::common::cpu::{
    float::{Float, add_scaled},
    matrix::Matrix,
    product::{Product, Shape},
};

/// The rows in a block. One product adds all earlier blocks' contributions to them.
const BLOCK: usize = 8;

/// Forward substitution: in order of `t`, adds `weights[t][s]` times token `s` to token `t` for all `s < t`.
/// With `backward`, solves the transposed system. Token `t` is row `t + 1` of `tokens`.
#[inline(always)]
pub fn substitute<F: Float>(tokens: &mut Matrix<F>, weights: &Matrix<F>, length: usize, backward: bool) {
    let blocks = length.div_ceil(BLOCK);
    for step in 0..blocks {
        let first = BLOCK * if backward { blocks - 1 - step } else { step };
        let end = length.min(first + BLOCK);
        if step > 0 && backward {
            let (own, later) = tokens.grid_pair(first + 1, end + 1);
            let weights = weights.line(end).skip_columns(first);
            Product::of(weights, [length - end, end - first], Shape::Full).transposed().add(own, later);
        } else if step > 0 {
            let (own, earlier) = tokens.grid_pair(first + 1, 1);
            Product::of(weights.line(first), [end - first, first], Shape::Full).add(own, earlier);
        }
        for done in 0..end - first {
            let source = if backward { end - 1 - done } else { first + done };
            for target in if backward { first..source } else { source + 1..end } {
                let weight = weights.row(source.max(target))[source.min(target)];
                let (target, source) = tokens.row_pair(target + 1, source + 1);
                add_scaled(target, weight, source);
            }
        }
    }
}
