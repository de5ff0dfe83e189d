//! Turns tensors into the arguments of the tile kernels' launches.

use burn::tensor::DType;
use burn_cubecl::tensor::CubeTensor;
use cubecl::prelude::*;

use super::{FloatsLaunch, Format, LaunchLaunch, MatrixLaunch, SIDE, VECTOR16_LEN, is_vector16_aligned};
use crate::common::gpu::dense::contiguous;

/// The first arguments of any launch.
pub struct Grid {
    pub count: CubeCount,
    pub dim: CubeDim,
    pub launch: LaunchLaunch,
}

pub fn buffer(tensor: &CubeTensor) -> BufferArg {
    tensor.clone().into_buffer_arg()
}

pub fn format(tensor: &CubeTensor) -> Format {
    match tensor.dtype {
        DType::BF16 => Format::Bf16,
        DType::F16 => Format::F16,
        _ => Format::F32,
    }
}

/// The row and head strides of `[batch, time, heads, size]` activations that can be read in place.
fn vector16_strides(tensor: &CubeTensor) -> Option<[u32; 2]> {
    let (shape, strides) = (tensor.meta.shape(), tensor.meta.strides());
    let stride = |dim: usize| if shape[dim] == 1 { 0 } else { strides[dim] };
    let row = if shape[1] == 1 { stride(0) } else { stride(1) };
    let rows_are_even = shape[0] == 1 || strides[0] == row * shape[1];
    let is_aligned = is_vector16_aligned(tensor, &[row, stride(2)]);
    let can_index = tensor.handle.size() / 16 <= i32::MAX as u64;
    (!tensor.meta.is_tiled() && strides[3] == 1 && rows_are_even && is_aligned && can_index)
        .then_some([(row / VECTOR16_LEN) as u32, (stride(2) / VECTOR16_LEN) as u32])
}

/// The activations themselves if a [`matrix`] can be made of them, and otherwise a dense copy.
pub fn readable(tensor: CubeTensor) -> CubeTensor {
    if vector16_strides(&tensor).is_some() { tensor } else { contiguous(tensor) }
}

/// [`readable`] activations.
pub fn matrix(tensor: &CubeTensor) -> MatrixLaunch {
    let [row, head] = vector16_strides(tensor).expect("a dense tensor's rows are whole vector16s");
    MatrixLaunch::new(
        buffer(tensor),
        row,
        head,
        (tensor.meta.shape()[3] / VECTOR16_LEN) as u32,
        format(tensor),
        false,
    )
}

/// A buffer of whole tiles, end to end.
pub fn tiles(tensor: &CubeTensor) -> MatrixLaunch {
    let vector16s = SIDE / VECTOR16_LEN as u32;
    MatrixLaunch::new(buffer(tensor), vector16s, 0, vector16s, format(tensor), true)
}

/// A dense f32 `[batch, time, heads, size]` tensor.
pub fn floats(tensor: &CubeTensor) -> FloatsLaunch {
    let shape = tensor.meta.shape();
    FloatsLaunch::new(buffer(tensor), shape[2] as u32, shape[3] as u32)
}
