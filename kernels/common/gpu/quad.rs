//! Four f32 values, the widest vector that WGSL has.

use cubecl::prelude::*;

pub type Quad = Vector<f32, Const<4>>;
pub const QUAD_BYTES: usize = 16;

/// `sum + factor * quad`
#[cube]
pub fn add_scaled(sum: Quad, factor: f32, quad: Quad) -> Quad {
    fma(Quad::new(factor), quad, sum)
}
