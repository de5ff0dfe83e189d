use burn::{
    module::{Module, Param},
    nn::Linear,
    tensor::Tensor,
};

use super::{Rwkv7TimeMixConfig, shift::shift_and_mix};
use crate::{
    Documents, Error,
    blocks::{
        State, WithRole,
        methods::block_methods,
        parts::{Norm, Pass, Setup, join_heads, split_heads},
    },
    ops::{Formula, Operation, Path, Plan, Value, Wkv7Inputs, wkv7},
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
/// ```
/// use burn::tensor::{Device, Tensor};
/// use burn_recurrent::blocks::Rwkv7TimeMixConfig;
///
/// let device = Device::flex();
/// let block = Rwkv7TimeMixConfig::new(128).init(&device);
/// let (y, state) = block.forward(Tensor::ones([2, 5, 128], &device), None);
/// assert_eq!(y.dims(), [2, 5, 128]);
/// assert_eq!(state.recurrent().unwrap().dims(), [2, 2, 64, 64]);
/// ```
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
    pub(super) decay_low_rank: WithRole<LowRank>,
    pub(super) rate_low_rank: WithRole<LowRank>,
    pub(super) residual_low_rank: Option<WithRole<LowRank>>,
    pub(super) gate_low_rank: WithRole<LowRank>,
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
    /// Both products, without the second one's bias.
    fn product(
        &self,
        pass: &Pass,
        x: Tensor<3>,
        activation: Option<fn(Value) -> Value>,
    ) -> Result<Tensor<3>, Error> {
        let mut hidden = pass.project(x, &self.down)?;
        if let Some(activation) = activation {
            let formula = pass.formula();
            [hidden] = formula.run([activation(formula.tokens(hidden)).stored(pass.product_dtype())])?;
        }
        pass.project_without_bias(hidden, &self.up)
    }

    /// The sigmoid of the whole layer.
    fn share<'f>(
        &self,
        pass: &Pass,
        formula: &'f Formula,
        x: Tensor<3>,
        activation: Option<fn(Value) -> Value>,
    ) -> Result<Value<'f>, Error> {
        Ok(formula.with_bias(self.product(pass, x, activation)?, &self.up).sigmoid())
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
        let mut state =
            pass.state(state, Some([width / head_size, head_size, head_size]), Some([1, width]))?;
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
        let ([xr, xw, xk, xv, xa, xg], history) = shift_and_mix(&pass, x, state.take_part("history"), mixes)?;
        let [r, k, a, b, bonus] = self.receptance_and_keys(&pass, xr, xk, xa)?;
        let [w, v, bonus_v, v_first] =
            self.decay_and_values(&pass, xw, xv, v_first.map(|v_first| pass.zero_padding(v_first)))?;

        let [r, w, k, v, a, b] = [r, w, k, v, a, b].map(|x| split_heads(x, head_size));
        let call = pass.recurrence(wkv7(Wkv7Inputs { r, w, k, v, a, b }).with_min_log_decay(MIN_LOG_DECAY));
        let (o, recurrent) = call.with_state(state.take_part("recurrent")).run()?;
        let y = pass.project(self.norm_bonus_and_gate(&pass, o, bonus, bonus_v, xg)?, &self.output)?;
        Ok((
            pass.output(y),
            pass.output(v_first),
            State::default().with_recurrent(recurrent).with_history(history).with_kind(NAME),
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
        pass.check_shift(width)?;
        let low_ranks = [&self.decay_low_rank, &self.rate_low_rank, &self.gate_low_rank];
        // These cover the square projections too.
        pass.check_products(
            low_ranks.into_iter().chain(&self.residual_low_rank).map(|layer| layer.down.weight.dims()),
        )?;
        Ok(plan)
    }

    fn setup(&self) -> Setup {
        let Rwkv7TimeMixConfig { width, precision, .. } = self.config;
        Setup::new(NAME, width, self.bonus.device()).with_precision(precision).with_path(self.path)
    }

    /// Returns `r`, `k`, `a` and `b` for the recurrence, and each head's `Σ(r k bonus)`. With that sum, no later
    /// formula reads `r` or `k`.
    fn receptance_and_keys(
        &self,
        pass: &Pass,
        xr: Tensor<3>,
        xk: Tensor<3>,
        xa: Tensor<3>,
    ) -> Result<[Tensor<3>; 5], Error> {
        let formula = pass.formula().in_groups(self.config.head_size);
        let rate = self.rate_low_rank.share(pass, &formula, xa, None)?;
        let r = formula.tokens(pass.project(xr, &self.receptance)?);
        let k = formula.tokens(pass.project(xk, &self.key)?);
        let removal = k * formula.weights(self.removal_scale.val());
        // Clamping before the root keeps a zero key's gradient finite.
        let removal = removal * removal.square().sum().at_least(MIN_KEY_NORM * MIN_KEY_NORM).inverse_root();
        let k = k * ((rate - 1.0) * formula.weights(self.rate_blend.val()) + 1.0);
        let bonus = (r * k * formula.weights(self.bonus.val())).stored_sum();
        let [r, k, a, b] = [r, k, -removal, removal * rate].map(|x| x.stored(pass.product_dtype()));
        formula.run([r, k, a, b, bonus])
    }

    /// Returns `w` and `v` for the recurrence, `v` again for the bonus, and `v_first`.
    fn decay_and_values(
        &self,
        pass: &Pass,
        xw: Tensor<3>,
        xv: Tensor<3>,
        v_first: Option<Tensor<3>>,
    ) -> Result<[Tensor<3>; 4], Error> {
        let formula = pass.formula();
        let w = self.decay_low_rank.share(pass, &formula, xw, Some(|x| x.tanh()))? * MIN_LOG_DECAY;
        let w = w.stored(pass.wide_dtype());
        let Some((residual, v_first)) = self.residual_low_rank.as_ref().zip(v_first) else {
            let v = formula.tokens(pass.project(xv, &self.value)?).stored(pass.product_dtype());
            return formula.run([w, v, v, v]);
        };
        let [v, hidden] = pass.project_each(xv, [&self.value, &residual.down])?;
        let share =
            formula.with_bias(pass.project_without_bias(hidden, &residual.up)?, &residual.up).sigmoid();
        let (first_dtype, v, v_first) = (v_first.dtype(), formula.tokens(v), formula.tokens(v_first));
        let v = (v + (v_first - v) * share).stored(pass.product_dtype());
        formula.run([w, v, v, v_first.stored(first_dtype)])
    }

    fn norm_bonus_and_gate(
        &self,
        pass: &Pass,
        o: Tensor<4>,
        bonus: Tensor<3>,
        v: Tensor<3>,
        xg: Tensor<3>,
    ) -> Result<Tensor<3>, Error> {
        let formula = self.norm.formula(pass);
        let gate = formula.tokens(self.gate_low_rank.product(pass, xg, Some(|x| x.sigmoid()))?);
        let bonus = formula.groups(bonus) * formula.tokens(v);
        let gated = (self.norm.of(&formula, formula.tokens(join_heads(o))) + bonus) * gate;
        let [gated] = formula.run([gated.stored(pass.product_dtype())])?;
        Ok(gated)
    }
}
