//! Token shift: each input is a blend of this token and the one before.

use burn::{
    module::Param,
    tensor::{Tensor, TensorData},
};

use crate::{
    Error,
    blocks::{init::Init, pass::Pass},
    ops::{Call, CausalConv},
};

/// How much of the previous token each channel starts with: all in the first, little in the last.
pub(super) fn start_mix(init: &mut Init, width: usize, power: f64) -> Param<Tensor<1>> {
    init.vector(width, |channel| 1.0 - (channel as f64 / width as f64).powf(power))
}

/// The previous token less this one. As a convolution, it knows where documents begin.
fn difference(pass: &Pass, x: Tensor<3>) -> Call<CausalConv, 3> {
    let [_, _, width] = x.dims();
    let taps = TensorData::new([1.0f32, -1.0].repeat(width), [width, 2]);
    let taps = Tensor::from_data(taps, (&x.device(), pass.wide_dtype));
    pass.conv(x, taps)
}

/// Checks that the device and the path can run [`shift_and_mix`].
pub(super) fn check_shift(pass: &Pass, width: usize) -> Result<(), Error> {
    pass.check_conv([width, 2], false, pass.wide_dtype)
}

/// Returns `x + (previous x − x) mix` for each mix, in the products' dtype, and the new history.
pub(super) fn shift_and_mix<const N: usize>(
    pass: &Pass,
    x: Tensor<3>,
    history: Option<Tensor<3>>,
    mixes: [&Param<Tensor<1>>; N],
) -> Result<([Tensor<3>; N], Tensor<3>), Error> {
    let x = pass.zero_padding(pass.wide(x));
    let (difference, history) = difference(pass, x.clone()).with_state(history).run()?;
    let mixes = mixes.map(|mix| pass.per_token(mix.val()));
    Ok((mixes.map(|mix| pass.for_products(difference.clone() * mix + x.clone())), history))
}
