use cubecl::prelude::*;

use crate::common::tile::{self, exp2, recip};

/// If `approximate`, this uses NVIDIA's approximate instructions, which are good to about 1e-6.
#[cube]
pub fn sigmoid<N: Size>(x: Vector<f32, N>, #[comptime] approximate: bool) -> Vector<f32, N> {
    let mut result = x;
    if approximate {
        #[unroll]
        for lane in 0..N::value() {
            result.insert(lane, recip(exp2(x.extract(lane) * comptime!(-std::f32::consts::LOG2_E)) + 1.0f32));
        }
    } else {
        // WGSL leaves overflow undefined.
        let one = Vector::new(1.0f32);
        result = one / (one + (-max(x, Vector::new(-80.0f32))).exp());
    }
    result
}

/// `approximate` is as for [`sigmoid`]. NVIDIA's exact root calls a slow routine at each zero.
#[cube]
pub fn root<N: Size>(x: Vector<f32, N>, #[comptime] approximate: bool) -> Vector<f32, N> {
    let mut result = x;
    if approximate {
        #[unroll]
        for lane in 0..N::value() {
            result.insert(lane, tile::root(x.extract(lane)));
        }
    } else {
        result = x.sqrt();
    }
    result
}

#[cube]
pub fn tanh<N: Size>(x: Vector<f32, N>) -> Vector<f32, N> {
    // Some drivers divide two exponentials, which overflow. From 20 on, the result is 1.
    (-max(-max(x, Vector::new(-20.0f32)), Vector::new(-20.0f32))).tanh()
}

/// NaN where `x` is. The hardware's own would hide that.
#[cube]
pub fn max<N: Size>(x: Vector<f32, N>, least: Vector<f32, N>) -> Vector<f32, N> {
    let mut result = select_many(x.less_than(&least), least, x);
    // A shader's compiler may assume that there are no NaNs, and turn that line into its own `max`.
    let properties = comptime::device_properties();
    if comptime![!properties.identity.fingerprint.starts_with("ptx")] {
        #[unroll]
        for lane in 0..N::value() {
            let (bits, greater) = (u32::reinterpret(x.extract(lane)), u32::reinterpret(result.extract(lane)));
            let is_nan = (bits & 0x7fff_ffffu32) > comptime![f32::INFINITY.to_bits()];
            result.insert(lane, f32::reinterpret(select(is_nan, bits, greater)));
        }
    }
    result
}
