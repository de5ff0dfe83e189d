use burn::{
    module::{Module, Param},
    nn::Linear,
    tensor::{Tensor, activation::sigmoid},
};

use super::{
    Rwkv7TimeMixConfig,
    shift::{check_shift, shift_and_mix},
};
use crate::{
    Documents, Error,
    blocks::{
        State,
        activation::tanh,
        methods::block_methods,
        norm::Norm,
        pass::{Pass, Setup, join_heads, split_heads},
    },
    ops::{Operation, Path, Plan, Wkv7Inputs, wkv7},
};

const NAME: &str = "Rwkv7TimeMix";
/// `−exp(−0.5)`
const MIN_LOG_DECAY: f64 = -0.606_530_659_712_633_4;
/// A removal key that is shorter than this is divided by this.
const MIN_KEY_NORM: f64 = 1e-12;

/// The recurrent block of [RWKV-7](https://arxiv.org/abs/2503.14456). Each projection reads its
/// own blend `x + (previous x − x) mix`:
///
/// ```text
/// r, k, v = receptance(x), key(x), value(x)
/// w = −exp(−0.5) σ(decay_low_rank(x));   α = σ(rate_low_rank(x))
/// in layer 0, v_first = v;   later, v = v + (v_first − v) σ(residual_low_rank(x))
/// κ = k removal_scale / ‖k removal_scale‖;   k = k (1 + (α − 1) rate_blend)
/// o = wkv7(r, w, k, v, −κ, κ α)
/// y = output((norm(o) + Σ(r k bonus) v) gate_low_rank(x))
/// ```
///
/// The output projection starts at zero. A block past layer 0 needs
/// [`try_forward_with_v_first`](Self::try_forward_with_v_first).
///
/// # Shapes
///
/// - `x`, `y`, `v_first`: `[batch, time, width]`
/// - [`State::recurrent`]: `[sequences, heads, head_size, head_size]`, keys before values
/// - [`State::history`]: `[sequences, 1, width]`
#[derive(Module, Debug)]
pub struct Rwkv7TimeMix {
    pub(super) receptance_mix: Param<Tensor<1>>,
    pub(super) decay_mix: Param<Tensor<1>>,
    pub(super) key_mix: Param<Tensor<1>>,
    pub(super) value_mix: Param<Tensor<1>>,
    pub(super) rate_mix: Param<Tensor<1>>,
    pub(super) gate_mix: Param<Tensor<1>>,
    pub(super) receptance: Linear,
    pub(super) key: Linear,
    pub(super) value: Linear,
    pub(super) decay_low_rank: LowRank,
    pub(super) rate_low_rank: LowRank,
    pub(super) residual_low_rank: Option<LowRank>,
    pub(super) gate_low_rank: LowRank,
    pub(super) removal_scale: Param<Tensor<1>>,
    pub(super) rate_blend: Param<Tensor<1>>,
    pub(super) bonus: Param<Tensor<1>>,
    pub(super) norm: Norm,
    pub(super) output: Linear,
    #[module(skip)]
    pub(super) config: Rwkv7TimeMixConfig,
    #[module(skip)]
    pub(super) path: Option<Path>,
}

#[derive(Module, Debug)]
pub(super) struct LowRank {
    pub down: Linear,
    pub up: Linear,
}

impl LowRank {
    /// The result has the wide dtype.
    fn forward(
        &self,
        pass: &Pass,
        x: Tensor<3>,
        activation: Option<fn(Tensor<3>) -> Tensor<3>>,
    ) -> Tensor<3> {
        let hidden = pass.project(x, &self.down);
        let hidden = activation.into_iter().fold(hidden, |hidden, activation| activation(pass.wide(hidden)));
        pass.project_wide(hidden, &self.up)
    }
}

impl Rwkv7TimeMix {
    block_methods!();

    /// The forward pass of layer 0, with or without documents. Returns an error for arguments that
    /// do not fit.
    pub fn try_forward(
        &self,
        x: Tensor<3>,
        documents: Option<&Documents>,
        state: Option<State>,
    ) -> Result<(Tensor<3>, State), Error> {
        self.try_forward_with_v_first(x, None, documents, state).map(|(y, _, state)| (y, state))
    }

    /// The forward pass of any layer. Returns the output, `v_first` and the final state.
    ///
    /// Layer 0 takes no `v_first` and makes one. Each later layer takes it and hands it on.
    pub fn try_forward_with_v_first(
        &self,
        x: Tensor<3>,
        v_first: Option<Tensor<3>>,
        documents: Option<&Documents>,
        state: Option<State>,
    ) -> Result<(Tensor<3>, Tensor<3>, State), Error> {
        let Rwkv7TimeMixConfig { width, head_size, layer, .. } = self.config;
        let pass = self.setup().begin(&x, documents)?;
        let state = pass.state(state, Some([width / head_size, head_size, head_size]), Some([1, width]))?;
        if layer > 0 && v_first.is_none() {
            let needed = format!("to be given to `try_forward_with_v_first`, as this is layer {layer}");
            return Err(Error::invalid(NAME, "v_first", "is absent", needed));
        }
        let v_first = pass.argument("v_first", v_first, (layer > 0).then_some(x.dims()))?;
        self.plan_pass(&pass)?;

        let mixes = [
            &self.receptance_mix,
            &self.decay_mix,
            &self.key_mix,
            &self.value_mix,
            &self.rate_mix,
            &self.gate_mix,
        ];
        let ([xr, xw, xk, xv, xa, xg], history) = shift_and_mix(&pass, x, state.history, mixes)?;
        let r = pass.project(xr, &self.receptance);
        let w = sigmoid(self.decay_low_rank.forward(&pass, xw, Some(tanh))) * MIN_LOG_DECAY;
        let rate = sigmoid(self.rate_low_rank.forward(&pass, xa, None));
        let [k, a, b] = self.prepare_keys(&pass, pass.project(xk, &self.key), rate);
        let (v, v_first) = self.values(&pass, xv, v_first.map(|v_first| pass.zero_padding(v_first)));
        let [r, w, v] = [r, w, v].map(|x| split_heads(x, head_size));

        let inputs = Wkv7Inputs { r: r.clone(), w, k: k.clone(), v: v.clone(), a, b };
        let call = pass.recurrence(wkv7(inputs).with_min_log_decay(MIN_LOG_DECAY));
        let (o, recurrent) = call.with_state(state.recurrent).run()?;
        let gate = self.gate_low_rank.forward(&pass, xg, Some(sigmoid));
        let y = pass.project(self.norm_with_bonus(&pass, o, [r, k, v]) * gate, &self.output);
        Ok((
            pass.output(y),
            pass.output(v_first),
            State { recurrent: Some(recurrent), history: Some(history) },
        ))
    }

    /// Says which path the recurrence would take for this input, and why no faster one.
    pub fn plan(&self, x: &Tensor<3>, documents: Option<&Documents>) -> Result<Plan, Error> {
        self.plan_pass(&self.setup().begin(x, documents)?)
    }

    /// Refuses whatever part of the pass the device or the path cannot run.
    fn plan_pass(&self, pass: &Pass) -> Result<Plan, Error> {
        let Rwkv7TimeMixConfig { width, head_size, .. } = self.config;
        let operation = Operation::Wkv7 { min_log_decay: Some(MIN_LOG_DECAY) };
        let plan = pass.plan(&pass.problem(operation, [width / head_size; 2], [head_size; 2]))?;
        check_shift(pass, width)?;
        let low_ranks = [&self.decay_low_rank, &self.rate_low_rank, &self.gate_low_rank];
        // These cover the square projections too.
        pass.check_products(
            low_ranks.into_iter().chain(&self.residual_low_rank).map(|layer| layer.down.weight.dims()),
        )?;
        Ok(plan)
    }

    fn setup(&self) -> Setup {
        let Rwkv7TimeMixConfig { width, precision, .. } = self.config;
        Setup { name: NAME, width, device: self.bonus.device(), precision, path: self.path }
    }

    /// Returns `k`, `a` and `b` for the recurrence.
    fn prepare_keys(&self, pass: &Pass, k: Tensor<3>, rate: Tensor<3>) -> [Tensor<4>; 3] {
        let [scale, blend] =
            [&self.removal_scale, &self.rate_blend].map(|weight| pass.per_token(weight.val()));
        let k = pass.wide(k);
        let removal = k.clone() * scale;
        let k = pass.for_products(k * ((rate.clone() - 1.0) * blend + 1.0));
        let [k, removal, rate] = [k, removal, rate].map(|x| split_heads(x, self.config.head_size));
        // Clamping before the root keeps a zero key's gradient finite.
        let square_norm = removal.clone().square().sum_dim(3).clamp_min(MIN_KEY_NORM * MIN_KEY_NORM);
        let removal = removal * square_norm.powf_scalar(-0.5);
        [k, pass.for_products(-removal.clone()), pass.for_products(removal * rate)]
    }

    /// Returns `v` for the recurrence, and `v_first`.
    fn values(&self, pass: &Pass, x: Tensor<3>, v_first: Option<Tensor<3>>) -> (Tensor<3>, Tensor<3>) {
        let v = pass.project(x.clone(), &self.value);
        let Some((residual, v_first)) = self.residual_low_rank.as_ref().zip(v_first) else {
            return (v.clone(), v);
        };
        let (share, v) = (sigmoid(residual.forward(pass, x, None)), pass.wide(v));
        (pass.for_products((v_first.clone() - v.clone()) * share + v), v_first)
    }

    fn norm_with_bonus(&self, pass: &Pass, o: Tensor<4>, rkv: [Tensor<4>; 3]) -> Tensor<3> {
        let bonus = split_heads(pass.per_token(self.bonus.val()), self.config.head_size);
        let [r, k, v] = rkv.map(|x| pass.wide(x));
        join_heads((r * k * bonus).sum_dim(3) * v) + self.norm.forward(pass, join_heads(o))
    }
}
