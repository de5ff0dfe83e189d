//! Angles in radians.

use std::f32::consts::{PI, TAU};

use cubecl::prelude::*;

/// The same direction, from 0 up to 2π.
#[cube]
pub fn wrapped(angle: f32) -> f32 {
    let rest = angle - (angle / TAU).floor() * TAU;
    let rest = select(rest < 0.0f32, 0.0f32, rest);
    select(rest >= TAU, 0.0f32, rest)
}

/// The same direction, from about −π to π. A running sum stays so, or a step back past 0 would round it as 2π is.
#[cube]
pub fn centred(angle: f32) -> f32 {
    angle - (angle / TAU + 0.5f32).floor() * TAU
}

/// Of a [`wrapped`] angle.
#[cube]
pub fn cosine_and_sine(angle: f32) -> (f32, f32) {
    // WGSL promises their accuracy only from −π to π. A shift by π would round small angles.
    let near_zero = select(angle > PI, angle - TAU, angle);
    (near_zero.cos(), near_zero.sin())
}
