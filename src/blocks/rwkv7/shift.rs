//! Token shift: each input is a blend of this token and the one before.

use burn::{module::Param, tensor::Tensor};

use crate::{
    Error,
    blocks::parts::{Init, Pass},
    ops::{Stored, Value},
};

/// How much of the previous token each channel starts with: all in the first, little in the last.
pub(super) fn start_mix(init: &mut Init, width: usize, power: f64) -> Param<Tensor<1>> {
    init.vector(width, |channel| 1.0 - (channel as f64 / width as f64).powf(power))
}

/// RWKV's token shift, as one kernel. Returns `x + (previous x − x) mix` for each of up to six mixes, in the
/// products' dtype, and the new history. Padding reads as zeros.
///
/// A GPU's backward computes the blends again, if there are several. In half precision it keeps the first third of them.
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
    let (mixes, history) = (mixes.map(Param::val), history.map(|history| pass.wide(history)));
    // A single blend saves too little memory for its time.
    let kept = if N == 1 || pass.is_mixed() { N.div_ceil(3) } else { 0 };
    let (plain_x, plain_history) =
        (x.clone().without_autodiff(), history.clone().map(Tensor::without_autodiff));
    let plain_mixes = Vec::from_iter(mixes[kept..].iter().cloned().map(Tensor::without_autodiff));
    let again = move |pass: &Pass| {
        let formula = pass.formula();
        let pair = formula.tokens_and_previous(plain_x, plain_history);
        formula.run_all(&Vec::from_iter(
            plain_mixes.into_iter().map(|mix| blend(pass, pair, formula.weights(mix))),
        ))
    };

    let formula = pass.formula();
    let pair @ [x, _] = formula.tokens_and_previous(x, history.clone());
    let (mut blends, history) =
        formula.run_with_state(mixes.map(|mix| blend(pass, pair, formula.weights(mix))), x, history)?;
    let recomputed = pass.all_recomputed(blends[kept..].into(), again);
    blends[kept..].clone_from_slice(&recomputed);
    Ok((blends, history))
}

fn blend<'f>(pass: &Pass, [x, previous]: [Value<'f>; 2], mix: Value<'f>) -> Stored<'f> {
    (x + (previous - x) * mix).stored(pass.product_dtype())
}
