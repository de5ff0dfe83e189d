//! Products of a chunk's decays. Nothing is divided, so any decay may be zero.

use cubecl::prelude::*;

use super::{scratch::*, site::Site};
use crate::{common::gpu::chunks::Chunks, recurrence::portable::layout::*};

pub const UNITS: usize = 128;

/// Fills the planes of factors. A unit takes four tokens of one head.
#[cube(launch_unchecked)]
pub fn find_factors(chunks: &Chunks, gates: &[Quad], scratch: &mut [Quad], sizes: &Sizes, places: &Places) {
    let task = CUBE_POS * (UNITS / PLANE) + UNIT_POS as usize / PLANE;
    let (head, own) = (task % sizes.heads, UNIT_POS as usize % PLANE);
    if task / sizes.heads >= chunks.count {
        terminate!();
    }
    let site = Site::new(chunks, task / sizes.heads);
    let first = places.planes(sizes, site.index, head) + own;

    let mut before = 1.0f32;
    let mut after = 1.0f32;
    let mut own_gates = Array::<Quad>::new(GATE_SKIP + 1);
    let mut quad_decays = Quad::new(0.0f32);
    for quad in 0..PLANE {
        let mut product = 1.0f32;
        #[unroll]
        for i in 0..4usize {
            let mut gate = Quad::new(0.0f32);
            gate.insert(GATE_DECAY, 1.0f32);
            if 4 * quad + i < site.length {
                gate = gates[sizes.gate(site.start + 4 * quad + i, head)];
            }
            product *= gate.extract(GATE_DECAY);
            if quad == own {
                #[unroll]
                for component in 0..GATE_SKIP + 1 {
                    let mut values = own_gates[component];
                    values.insert(i, gate.extract(component));
                    own_gates[component] = values;
                }
            }
        }
        before *= select(quad < own, product, 1.0f32);
        after *= select(quad > own, product, 1.0f32);
        #[unroll]
        for i in 0..4usize {
            quad_decays.insert(i, select(quad == 4 * own + i, product, quad_decays.extract(i)));
        }
    }
    let decays = own_gates[GATE_DECAY];
    scratch[first + DECAYS * PLANE] = decays;
    scratch[first + STRENGTHS * PLANE] = own_gates[GATE_STRENGTH];
    scratch[first + SKIPS * PLANE] = own_gates[GATE_SKIP];
    scratch[first + ENTERING * PLANE] = running_products(decays) * Quad::new(before);
    scratch[first + EXITING * PLANE] = later_products(decays) * Quad::new(after);
    scratch[first + QUAD_DECAYS * PLANE] = quad_decays;
}

/// The inclusive prefix products.
#[cube]
fn running_products(x: Quad) -> Quad {
    let mut products = x;
    #[unroll]
    for i in 1..4usize {
        products.insert(i, products.extract(comptime!(i - 1)) * x.extract(i));
    }
    products
}

/// The exclusive suffix products.
#[cube]
fn later_products(x: Quad) -> Quad {
    let mut products = Quad::new(1.0f32);
    #[unroll]
    for back in 1..4usize {
        let next = comptime!(4 - back);
        products.insert(comptime!(next - 1), products.extract(next) * x.extract(next));
    }
    products
}

/// A quad of one of the planes that start at `planes`.
#[cube]
pub fn factor(scratch: &[Quad], planes: usize, #[comptime] plane: usize, quad: usize) -> Quad {
    scratch[planes + plane * PLANE + quad]
}

/// Multiplies each pair in the block `rows[first..first + 4]` by the decay from its column's token to its
/// row's, and applies the causal mask.
#[cube]
pub fn decay_pairs(
    rows: &mut Array<Quad>,
    #[comptime] first: usize,
    scratch: &[Quad],
    planes: usize,
    row_quad: usize,
    column_quad: usize,
) {
    let mut between = select(column_quad < row_quad, 1.0f32, 0.0f32);
    for group in 0..PLANE / 4 {
        let products = factor(scratch, planes, QUAD_DECAYS, group);
        #[unroll]
        for i in 0..4usize {
            let is_between = column_quad < 4 * group + i && 4 * group + i < row_quad;
            between *= select(is_between, products.extract(i), 1.0f32);
        }
    }
    let decays = factor(scratch, planes, DECAYS, row_quad);
    let mut kept = later_products(factor(scratch, planes, DECAYS, column_quad)) * Quad::new(between);
    #[unroll]
    for i in 0..4usize {
        kept *= Quad::new(decays.extract(i));
        kept.insert(i, select(column_quad == row_quad, 1.0f32, kept.extract(i)));
        rows[first + i] *= kept;
    }
}
