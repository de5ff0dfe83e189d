use burn::{
    config::Config,
    module::{Module, Param},
    nn::Linear,
    tensor::Tensor,
};

use super::{
    Precision, Role, State, WithRole,
    delta_heads::{Heads, L2_NORM_EPSILON, strength},
    methods::{block_methods, init_methods},
    parts::{Fill, Init, Limits, Norm, Pass, Setup, ShortConv, join_heads, split_heads},
    stackable::{Stackable, path_items, stackable_items},
};
use crate::{
    Documents, Error,
    ops::{KdaInputs, KdaProblem, Operation, Path, Plan, kda, repeat_heads},
};

const NAME: &str = "KimiDeltaAttention";

/// Configures a [`KimiDeltaAttention`].
#[derive(Config, Debug, PartialEq)]
#[non_exhaustive]
pub struct KimiDeltaAttentionConfig {
    /// The width of the input and the output.
    pub width: usize,
    /// The number of value heads. If unset, enough to cover `width`.
    pub value_heads: Option<usize>,
    /// The number of query and key heads, which divides that of the value heads. If unset, the same.
    pub key_heads: Option<usize>,
    /// If set, the gate is bounded, as in Ling: the log-decay lies between this negative number, usually −5, and 0.
    pub min_log_decay: Option<f64>,
    /// The size of each query and key head, up to 256.
    #[config(default = 128)]
    pub key_size: usize,
    /// The size of each value head, up to 512. It is also the rank of the two low-rank projections.
    #[config(default = 128)]
    pub value_size: usize,
    /// How many tokens the convolution covers, from 2 to 16.
    #[config(default = 4)]
    pub conv_width: usize,
    /// Whether `beta` runs to 2 in place of 1, so that a step can reflect the state.
    #[config(default = false)]
    pub negative_eigenvalues: bool,
    /// Whether the output's gate has a bias. flash-linear-attention's has, and Kimi Linear's has not.
    #[config(default = true)]
    pub gate_bias: bool,
    /// What the output's RMS norm adds under its root.
    #[config(default = 1e-6)]
    pub norm_epsilon: f64,
    /// The dtype of the products.
    #[config(default = "Precision::Input")]
    pub precision: Precision,
}

impl KimiDeltaAttentionConfig {
    init_methods!(KimiDeltaAttention);

    /// Checks every setting.
    pub fn validate(&self) -> Result<(), Error> {
        let limits = Limits("KimiDeltaAttentionConfig");
        limits.size("width", self.width)?;
        self.heads().validate(limits)?;
        limits.size("value_heads × key_size", self.heads().values * self.key_size)?;
        limits.conv_width(self.conv_width)?;
        if let Some(bound) = self.min_log_decay {
            let holds = bound < 0.0 && (bound as f32).is_finite();
            limits.require("min_log_decay", bound, holds, || "to be negative and finite".into())?;
        }
        limits.positive("norm_epsilon", self.norm_epsilon)
    }

    fn heads(&self) -> Heads {
        Heads::new(self.width, [self.key_heads, self.value_heads], [self.key_size, self.value_size])
    }
}

impl Stackable for KimiDeltaAttentionConfig {
    stackable_items!(causal KimiDeltaAttention);
    path_items!();

    fn build(&self, init: &mut Init) -> KimiDeltaAttention {
        let (width, heads, rank, fill) =
            (self.width, self.heads().values, self.value_size, Fill::Normal(0.02));
        let [queries, keys, values] = self.heads().qkv_parts().map(|(heads, size)| heads * size);
        let narrow = |layer| WithRole::new(layer, Role::NO_PROJECTION);
        KimiDeltaAttention {
            qkv: init.linear(width, queries + keys + values, fill),
            conv: ShortConv::new(init, queries + keys + values, self.conv_width, false, fill),
            step_down: narrow(init.linear(width, rank, fill)),
            step_up: narrow(init.linear(rank, heads * self.key_size, fill)),
            step_bias: init.step_biases(heads * self.key_size),
            log_decay_rate: match self.min_log_decay {
                Some(_) => init.tensor([heads], Fill::Constant(0.0)),
                None => init.log_decay_rates(heads, 1.0),
            },
            beta: narrow(init.linear(width, heads, fill)),
            gate_down: narrow(init.linear(width, rank, fill)),
            gate_up: narrow(Linear {
                weight: init.tensor([rank, values], fill),
                bias: self.gate_bias.then(|| init.tensor([values], Fill::Constant(0.0))),
            }),
            norm: Norm::rms(init, self.value_size, self.value_size, self.norm_epsilon),
            output: init.linear(values, width, fill),
            config: self.clone(),
            path: None,
        }
    }

    fn resolved(&self) -> Self {
        let Heads { keys, values, .. } = self.heads();
        Self { key_heads: Some(keys), value_heads: Some(values), ..self.clone() }
    }

    fn set_head_size(&mut self, size: usize) {
        (self.key_size, self.value_size) = (size, size);
    }
}

/// [Kimi Delta Attention](https://arxiv.org/abs/2510.26692), whose decay has a gate for each key channel:
///
/// ```text
/// q | k | v = silu(conv(qkv(x)))
/// s = step_up(step_down(x)) + step_bias
/// g = −exp(log_decay_rate) softplus(s)              or, if bounded:  g = min_log_decay σ(exp(log_decay_rate) s)
/// o = kda(q / ‖q‖, k / ‖k‖, v, g, σ(beta(x)))
/// y = output(norm(o) σ(gate_up(gate_down(x))))
/// ```
///
/// ```
/// use burn::tensor::{Device, Tensor};
/// use burn_recurrent::blocks::KimiDeltaAttentionConfig;
///
/// let device = Device::flex();
/// let block = KimiDeltaAttentionConfig::new(128).with_key_size(32).with_value_size(64).init(&device);
/// let (y, state) = block.forward(Tensor::ones([2, 5, 128], &device), None);
/// assert_eq!(y.dims(), [2, 5, 128]);
/// assert_eq!(state.recurrent().unwrap().dims(), [2, 2, 32, 64]);
/// ```
///
/// # Shapes
///
/// - `x`, `y`: `[batch, time, width]`
/// - [`State::recurrent`]: `[sequences, value_heads, key_size, value_size]`
/// - [`State::history`]: `[sequences, conv_width − 1, 2 key_heads key_size + value_heads value_size]`
#[derive(Module, Debug)]
pub struct KimiDeltaAttention {
    qkv: Linear,
    conv: ShortConv,
    step_down: WithRole<Linear>,
    step_up: WithRole<Linear>,
    step_bias: Param<Tensor<1>>,
    log_decay_rate: Param<Tensor<1>>,
    beta: WithRole<Linear>,
    gate_down: WithRole<Linear>,
    gate_up: WithRole<Linear>,
    norm: Norm,
    output: Linear,
    #[module(skip)]
    config: KimiDeltaAttentionConfig,
    #[module(skip)]
    path: Option<Path>,
}

impl KimiDeltaAttention {
    block_methods!();

    /// The forward pass, with or without documents. Returns an error for arguments that do not fit.
    pub fn try_forward(
        &self,
        x: Tensor<3>,
        documents: Option<&Documents>,
        state: Option<State>,
    ) -> Result<(Tensor<3>, State), Error> {
        let (pass, heads) = (self.setup().begin(&x, documents)?, self.config.heads());
        let mut state = pass.state(state, Some(heads.recurrent_dims()), Some(self.conv.history_dims()))?;
        self.plan_pass(&pass)?;

        let layers = [&self.qkv, &self.step_down, &self.gate_down, &self.beta];
        let [qkv, step, gate, beta] = pass.project_each(pass.zero_padding(x), layers)?;
        let ([q, k, v], history) =
            self.conv.forward(&pass, qkv, state.take_part("history"), heads.qkv_parts())?;
        let (g, beta) =
            (split_heads(self.log_decay(&pass, step)?, heads.key_size), self.strength(&pass, beta)?);
        let call = pass.recurrence(kda(KdaInputs { q, k, v, g, beta }).with_l2_norm(L2_NORM_EPSILON));
        let (o, recurrent) = call.with_state(state.take_part("recurrent")).run()?;
        let y = pass.project(self.norm_then_gate(&pass, o, gate)?, &self.output)?;
        Ok((pass.output(y), State::default().with_recurrent(recurrent).with_history(history).with_kind(NAME)))
    }

    /// Says which path the recurrence would take for this input, and why no faster one.
    pub fn plan(&self, x: &Tensor<3>, documents: Option<&Documents>) -> Result<Plan, Error> {
        self.plan_pass(&self.setup().begin(x, documents)?)
    }

    /// Refuses whatever part of the pass the device or the path cannot run.
    fn plan_pass(&self, pass: &Pass) -> Result<Plan, Error> {
        let Heads { values, key_size, value_size, .. } = self.config.heads();
        let operation = Operation::Kda { scale: 1.0, l2_norm_epsilon: Some(L2_NORM_EPSILON) };
        let plan = pass.plan(&KdaProblem(pass.problem(operation, [values; 2], [key_size, value_size])))?;
        self.conv.check(pass)?;
        pass.check_products([self.qkv.weight.dims(), self.step_up.weight.dims()])?;
        Ok(plan)
    }

    fn setup(&self) -> Setup {
        let KimiDeltaAttentionConfig { width, precision, .. } = self.config;
        Setup::new(NAME, width, self.qkv.weight.device()).with_precision(precision).with_path(self.path)
    }

    fn log_decay(&self, pass: &Pass, narrow: Tensor<3>) -> Result<Tensor<3>, Error> {
        let ([heads], [channels]) = (self.log_decay_rate.dims(), self.step_bias.dims());
        let rates =
            repeat_heads(NAME, pass.wide(self.log_decay_rate.val()).reshape([1, 1, heads, 1]), channels)?;
        let formula = pass.formula();
        let step =
            formula.tokens(pass.project(narrow, &self.step_up)?) + formula.weights(self.step_bias.val());
        let rate = formula.weights(rates.reshape([channels])).exp();
        let g = match self.config.min_log_decay {
            Some(bound) => (rate * step).sigmoid() * bound,
            None => step.softplus() * -rate,
        };
        let [g] = formula.run([g.stored(pass.wide_dtype())])?;
        Ok(g)
    }

    fn strength(&self, pass: &Pass, beta: Tensor<3>) -> Result<Tensor<3>, Error> {
        let formula = pass.formula();
        let beta = strength(formula.tokens(beta), self.config.negative_eigenvalues);
        let [beta] = formula.run([beta.stored(pass.wide_dtype())])?;
        Ok(beta)
    }

    fn norm_then_gate(&self, pass: &Pass, o: Tensor<4>, narrow: Tensor<3>) -> Result<Tensor<3>, Error> {
        let (gate, formula) = (pass.project(narrow, &self.gate_up)?, self.norm.formula(pass));
        let gated = self.norm.of(&formula, formula.tokens(join_heads(o))) * formula.tokens(gate).sigmoid();
        let [gated] = formula.run([gated.stored(pass.product_dtype())])?;
        Ok(gated)
    }
}
