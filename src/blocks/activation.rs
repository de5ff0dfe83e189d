//! Activations whose versions in Burn go wrong on some GPUs.

use burn::tensor::{Tensor, activation};

/// `ln(1 + exp(x))`. WGSL has no `log1p`, so Burn's rounds the small step sizes that matter here.
pub(super) fn softplus(x: Tensor<3>) -> Tensor<3> {
    // softplus(x) = 2 atanh(s). Below -2, three terms of its series are right to one part in 1e8.
    let s = activation::sigmoid(x.clone() - std::f64::consts::LN_2);
    let square = s.clone().square();
    let series = s * ((square.clone() * 0.4 + 2.0 / 3.0) * square + 2.0);
    activation::softplus(x.clone(), 1.0).mask_where(x.lower_scalar(-2.0), series)
}

/// Some drivers divide two exponentials, which overflow. From 20 on, the result is 1 even in f64.
pub(super) fn tanh(x: Tensor<3>) -> Tensor<3> {
    x.clamp(-20.0, 20.0).tanh()
}
