//! Which cooperative matrices an adapter has.

use burn::tensor::DType;
use cubecl::prelude::*;

use super::{element, plan_as::plan_as};

/// The shared memory that every adapter with cooperative matrices has.
pub const COOPERATIVE_SHARED_BYTES: usize = 32 << 10;

/// What the adapter multiplies at once.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct FragmentShape {
    pub rows: usize,
    pub columns: usize,
    pub depth: usize,
}

/// The shapes in which the adapter multiplies `dtype` into f32 sums, from the largest on. Each side is 8 or 16.
pub fn fragment_shapes(client: &Client, dtype: DType) -> Vec<FragmentShape> {
    let (properties, types) = (client.properties(), [dtype, dtype, DType::F32].map(element));
    // Only SPIR-V loads a fragment from memory of another type.
    let suits = client.name() == "wgpu<spirv>"
        && (dtype == DType::F16 || dtype == DType::BF16 && plan_as() != "vulkan-f16")
        && matches!(properties.hardware.plane_size_max, 8 | 16 | 32 | 64)
        && properties.hardware.max_shared_memory_size >= COOPERATIVE_SHARED_BYTES;
    let offered = properties.features.matmul.cmma.iter();
    let mut shapes: Vec<_> = offered
        .filter(|shape| suits && [shape.a_type, shape.b_type, shape.cd_type] == types)
        .map(|shape| [shape.m, shape.n, shape.k].map(|size| size as usize))
        .filter(|shape| matches!(shape, [8 | 16, 8 | 16, 8 | 16]))
        .map(|[rows, columns, depth]| FragmentShape { rows, columns, depth })
        .collect();
    shapes.sort_by_key(|shape| std::cmp::Reverse((shape.rows * shape.columns, shape.depth, shape.rows)));
    shapes
}
