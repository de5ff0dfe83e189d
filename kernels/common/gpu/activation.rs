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
        // WGSL leaves overflow undefined, and `min` would hide a NaN.
        let (one, most) = (Vector::new(1.0f32), Vector::new(80.0f32));
        result = one / (one + select_many(most.less_than(&(-x)), most, -x).exp());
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

/// The hardware's own would hide a NaN.
#[cube]
pub fn max<N: Size>(x: Vector<f32, N>, least: Vector<f32, N>) -> Vector<f32, N> {
    select_many(x.less_than(&least), least, x)
}
