//! Token shift: each input is a blend of this token and the one before.

use burn::{module::Param, tensor::Tensor};

use crate::{
    Error,
    blocks::parts::{Init, Pass},
};

/// How much of the previous token each channel starts with: all in the first, little in the last.
pub(super) fn start_mix(init: &mut Init, width: usize, power: f64) -> Param<Tensor<1>> {
    init.vector(width, |channel| 1.0 - (channel as f64 / width as f64).powf(power))
}

/// RWKV's token shift, as one kernel. Returns `x + (previous x − x) mix` for each of up to six mixes, in the
/// products' dtype, and the new history. Padding reads as zeros.
///
/// # Shapes
///
/// - `x`: `[batch, time, channels]`
/// - `history`, the token before each sequence: `[sequences, 1, channels]`
/// - each mix: `[channels]`
pub fn shift_and_mix<const N: usize>(
    pass: &Pass,
    x: Tensor<3>,
    history: Option<Tensor<3>>,
    mixes: [&Param<Tensor<1>>; N],
) -> Result<([Tensor<3>; N], Tensor<3>), Error> {
    let run = |pass: &Pass, x, history: Option<Tensor<3>>, mixes: [Tensor<1>; N]| {
        let formula = pass.formula();
        let [x, previous] = formula.tokens_and_previous(x, history.clone());
        let blends =
            mixes.map(|mix| (x + (previous - x) * formula.weights(mix)).stored(pass.product_dtype()));
        formula.run_with_state(blends, x, history)
    };
    let (mixes, history) = (mixes.map(Param::val), history.map(|history| pass.wide(history)));
    // A single blend saves too little memory for its time.
    if N == 1 {
        return run(pass, x, history, mixes);
    }
    let (plain_x, plain_mixes) = (x.clone().without_autodiff(), mixes.clone().map(Tensor::without_autodiff));
    let plain_history = history.clone().map(Tensor::without_autodiff);
    let (blends, history) = run(pass, x, history, mixes)?;
    Ok((pass.recomputed(blends, move |pass| Ok(run(pass, plain_x, plain_history, plain_mixes)?.0)), history))
}
