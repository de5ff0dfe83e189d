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
    parts::{Fill, Init, Limits, Norm, Pass, Setup, ShortConv, join_heads},
    stackable::{Stackable, path_items, stackable_items},
};
use crate::{
    Documents, Error,
    ops::{GatedDeltaInputs, HeadMapping, Operation, Path, Plan, Problem, gated_delta},
};

const NAME: &str = "GatedDeltaNet";

/// Configures a [`GatedDeltaNet`].
#[derive(Config, Debug, PartialEq)]
#[non_exhaustive]
pub struct GatedDeltaNetConfig {
    /// The width of the input and the output.
    pub width: usize,
    /// The number of value heads. If unset, enough to cover `width`.
    pub value_heads: Option<usize>,
    /// The number of query and key heads, which divides that of the value heads. If unset, the same.
    pub key_heads: Option<usize>,
    /// The size of each query and key head, up to 256.
    #[config(default = 128)]
    pub key_size: usize,
    /// The size of each value head, up to 512.
    #[config(default = 128)]
    pub value_size: usize,
    /// Which key head each value head reads.
    #[config(default = "HeadMapping::Consecutive")]
    pub head_mapping: HeadMapping,
    /// How many tokens the convolution covers, from 2 to 16.
    #[config(default = 4)]
    pub conv_width: usize,
    /// Whether `beta` runs to 2 in place of 1, so that a step can reflect the state.
    #[config(default = false)]
    pub negative_eigenvalues: bool,
    /// What the output's RMS norm adds under its root.
    #[config(default = 1e-6)]
    pub norm_epsilon: f64,
    /// The dtype of the products.
    #[config(default = "Precision::Input")]
    pub precision: Precision,
}

impl GatedDeltaNetConfig {
    init_methods!(GatedDeltaNet);

    /// Checks every setting.
    pub fn validate(&self) -> Result<(), Error> {
        let limits = Limits("GatedDeltaNetConfig");
        limits.size("width", self.width)?;
        self.heads().validate(limits)?;
        limits.conv_width(self.conv_width)?;
        limits.positive("norm_epsilon", self.norm_epsilon)
    }

    fn heads(&self) -> Heads {
        Heads::new(self.width, [self.key_heads, self.value_heads], [self.key_size, self.value_size])
    }
}

impl Stackable for GatedDeltaNetConfig {
    stackable_items!(causal GatedDeltaNet);
    path_items!();

    fn build(&self, init: &mut Init) -> GatedDeltaNet {
        let (width, heads, fill) = (self.width, self.heads().values, Fill::Normal(0.02));
        let [queries, keys, values] = self.heads().qkv_parts().map(|(heads, size)| heads * size);
        GatedDeltaNet {
            qkv: init.linear(width, queries + keys + values, fill),
            conv: ShortConv::new(init, queries + keys + values, self.conv_width, false, fill),
            step: WithRole::new(init.linear(width, heads, fill), Role::NO_PROJECTION),
            step_bias: init.step_biases(heads),
            log_decay_rate: init.log_decay_rates(heads, 0.0),
            beta: WithRole::new(init.linear(width, heads, fill), Role::NO_PROJECTION),
            gate: init.linear(width, values, fill),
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

/// The [gated delta net](https://arxiv.org/abs/2412.06464), as Qwen3.5 has it:
///
/// ```text
/// q | k | v = silu(conv(qkv(x)))
/// g = −exp(log_decay_rate) softplus(step(x) + step_bias)
/// o = gated_delta(q / ‖q‖, k / ‖k‖, v, g, σ(beta(x)))
/// y = output(norm(o) silu(gate(x)))
/// ```
///
/// ```
/// use burn::tensor::{Device, Tensor};
/// use burn_recurrent::blocks::GatedDeltaNetConfig;
///
/// let device = Device::flex();
/// let block = GatedDeltaNetConfig::new(128).with_key_size(32).with_value_size(64).init(&device);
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
pub struct GatedDeltaNet {
    qkv: Linear,
    conv: ShortConv,
    step: WithRole<Linear>,
    step_bias: Param<Tensor<1>>,
    log_decay_rate: Param<Tensor<1>>,
    beta: WithRole<Linear>,
    gate: Linear,
    norm: Norm,
    output: Linear,
    #[module(skip)]
    config: GatedDeltaNetConfig,
    #[module(skip)]
    path: Option<Path>,
}

impl GatedDeltaNet {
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

        let layers = [&self.qkv, &self.gate, &self.step, &self.beta];
        let [qkv, gate, step, beta] = pass.project_each(pass.zero_padding(x), layers)?;
        let convolve = if pass.is_mixed() { ShortConv::forward_and_keep } else { ShortConv::forward };
        let ([q, k, v], history) =
            convolve(&self.conv, &pass, qkv, state.take_part("history"), heads.qkv_parts())?;
        let [g, beta] = self.gates(&pass, step, beta)?;
        let call = gated_delta(GatedDeltaInputs { q, k, v, g, beta }).with_l2_norm(L2_NORM_EPSILON);
        let call = pass.recurrence(call.with_head_mapping(self.config.head_mapping));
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
        let (Heads { keys, values, key_size, value_size }, head_mapping) =
            (self.config.heads(), self.config.head_mapping);
        let operation = Operation::GatedDelta { scale: 1.0, l2_norm_epsilon: Some(L2_NORM_EPSILON) };
        let problem = pass.problem(operation, [keys, values], [key_size, value_size]);
        let plan = pass.plan(&Problem { head_mapping, ..problem })?;
        self.conv.check(pass)?;
        // No other projection is wider.
        pass.check_products([self.qkv.weight.dims()])?;
        Ok(plan)
    }

    fn setup(&self) -> Setup {
        let GatedDeltaNetConfig { width, precision, .. } = self.config;
        Setup::new(NAME, width, self.qkv.weight.device()).with_precision(precision).with_path(self.path)
    }

    /// Returns the log-decay and the strength of the write.
    fn gates(&self, pass: &Pass, step: Tensor<3>, beta: Tensor<3>) -> Result<[Tensor<3>; 2], Error> {
        let formula = pass.formula();
        let step_size = (formula.tokens(step) + formula.weights(self.step_bias.val())).softplus();
        let g = step_size * -formula.weights(self.log_decay_rate.val()).exp();
        let beta = strength(formula.tokens(beta), self.config.negative_eigenvalues);
        formula.run([g, beta].map(|gate| gate.stored(pass.wide_dtype())))
    }

    fn norm_then_gate(&self, pass: &Pass, o: Tensor<4>, gate: Tensor<3>) -> Result<Tensor<3>, Error> {
        let run = |norm: &Norm, pass: &Pass, [o, gate]: [Tensor<3>; 2]| {
            let formula = norm.formula(pass);
            let gated = norm.of(&formula, formula.tokens(o)) * formula.tokens(gate).silu();
            formula.run([gated.stored(pass.product_dtype())])
        };
        let inputs = [join_heads(o), gate];
        let (norm, plain) = (self.norm.valid(), inputs.clone().map(Tensor::without_autodiff));
        let gated = run(&self.norm, pass, inputs)?;
        // This and the stack's rounded stream pay for keeping the convolution. A frozen model has memory to spare.
        let [gated] = match pass.is_mixed() && self.step_bias.is_require_grad() {
            true => pass.recomputed(gated, move |pass| run(&norm, pass, plain)),
            false => gated,
        };
        Ok(gated)
    }
}
