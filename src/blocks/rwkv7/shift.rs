//! Token shift: each input is a blend of this token and the one before.

use burn::{module::Param, tensor::Tensor};

use crate::blocks::{init::Init, pass::Pass};

/// How much of the previous token each channel starts with: all in the first, little in the last.
pub(super) fn start_mix(init: &mut Init, width: usize, power: f64) -> Param<Tensor<1>> {
    init.vector(width, |channel| 1.0 - (channel as f64 / width as f64).powf(power))
}

/// Returns `x + (previous x − x) mix` for each mix, in the products' dtype, and the new history.
pub(super) fn shift_and_mix<const N: usize>(
    pass: &Pass,
    x: Tensor<3>,
    history: Option<Tensor<3>>,
    mixes: [&Param<Tensor<1>>; N],
) -> ([Tensor<3>; N], Tensor<3>) {
    let run = |pass: &Pass, x, history: Option<Tensor<3>>, mixes: [Tensor<1>; N]| {
        let formula = pass.formula();
        let [x, previous] = formula.tokens_and_previous(x, history.clone());
        let blends = mixes.map(|mix| (x + (previous - x) * formula.weights(mix)).stored(pass.product_dtype));
        formula.run_with_state(blends, x, history)
    };
    let mixes = mixes.map(Param::val);
    // A single blend saves too little memory for its time.
    if N == 1 {
        return run(pass, x, history, mixes);
    }
    let (plain_x, plain_mixes) = (x.clone().without_autodiff(), mixes.clone().map(Tensor::without_autodiff));
    let plain_history = history.clone().map(Tensor::without_autodiff);
    let (blends, history) = run(pass, x, history, mixes);
    (pass.recomputed(blends, move |pass| run(pass, plain_x, plain_history, plain_mixes).0), history)
}
