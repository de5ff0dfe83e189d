//! Loads bf16 as pairs in `u32`s. NVIDIA's compiler unpacks a vector of bf16 right after the load, which would stall
//! a prefetch.

use burn::tensor::DType;
use cubecl::prelude::*;

/// The dtype and the length with which to load a vector of `size` numbers.
pub fn stored(dtype: DType, size: usize) -> (DType, usize) {
    if dtype == DType::BF16 && size > 1 { (DType::U32, size / 2) } else { (dtype, size) }
}

/// The values of a [`stored`] vector. One that is half as long holds pairs.
#[cube]
pub fn widened<S: Numeric, W: Size, N: Size>(stored: Vector<S, W>) -> Vector<f32, N> {
    let (length, size) = (W::value().comptime(), N::value().comptime());
    let mut values = Vector::<f32, N>::empty();
    #[unroll]
    for lane in 0..length {
        if comptime!(length == size) {
            values.insert(lane, f32::cast_from(stored.extract(lane)));
        } else {
            let word = u32::cast_from(stored.extract(lane));
            values.insert(2 * lane, f32::reinterpret(word << 16));
            values.insert(2 * lane + 1, f32::reinterpret(word & 0xffff_0000u32));
        }
    }
    values
}
