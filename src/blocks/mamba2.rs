use burn::{
    config::Config,
    module::{Module, Param},
    nn::Linear,
    tensor::{Device, Tensor},
};

use super::{
    Precision, State,
    conv::Weights,
    methods::{block_methods, init_methods},
    multipliers::{effective, times},
    parts::{Fill, Init, Limits, Norm, Pass, Setup, ShortConv, join_heads},
    stackable::{Stackable, path_items, stackable_items},
};
use crate::{
    Documents, Error,
    ops::{Operation, Path, Plan, SsdInputs, ssd},
};

const NAME: &str = "Mamba2";

/// What a [`Mamba2`] does between its recurrence and its output projection.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum GatedNorm {
    /// `norm(o silu(z))`, as in the paper.
    #[default]
    GateThenNorm,
    /// `norm(o) silu(z)`.
    NormThenGate,
    /// `o silu(z)`.
    GateOnly,
}

/// Configures a [`Mamba2`].
#[derive(Config, Debug, PartialEq)]
#[non_exhaustive]
pub struct Mamba2Config {
    /// The width of the input and the output.
    pub width: usize,
    /// The least and the greatest step size, both finite. If unset, there is no limit.
    pub step_limits: Option<[f64; 2]>,
    /// The number of heads, in place of `expand`. If unset, `expand × width / head_size`.
    pub heads: Option<usize>,
    /// The order of the gate and the norm. If unset, [`GatedNorm::GateThenNorm`].
    pub gated_norm: Option<GatedNorm>,
    /// Constant factors for the parts of the input projection: `z`, `v`, `B`, `C` and the step.
    pub multipliers: Option<[f64; 5]>,
    /// How many times wider than `width` the heads are together.
    #[config(default = 2)]
    pub expand: usize,
    /// The size of each head, up to 512. It divides `expand × width`.
    #[config(default = 64)]
    pub head_size: usize,
    /// The size of `B` and `C`, up to 256.
    #[config(default = 128)]
    pub state_size: usize,
    /// The number of groups of heads that share `B`, `C` and a norm. It divides that of the heads.
    #[config(default = 1)]
    pub groups: usize,
    /// How many tokens the convolution covers, from 2 to 16.
    #[config(default = 4)]
    pub conv_width: usize,
    /// Whether the convolution has a bias.
    #[config(default = true)]
    pub conv_bias: bool,
    /// Whether the two projections have biases.
    #[config(default = false)]
    pub bias: bool,
    /// What the output's RMS norm adds under its root.
    #[config(default = 1e-5)]
    pub norm_epsilon: f64,
    /// How many blocks add to the model's residual stream. The output projection starts smaller by
    /// the root of this.
    #[config(default = 1)]
    pub residual_blocks: usize,
    /// The dtype of the products.
    #[config(default = "Precision::Input")]
    pub precision: Precision,
}

impl Mamba2Config {
    init_methods!(Mamba2);

    /// Checks every setting.
    pub fn validate(&self) -> Result<(), Error> {
        let limits = Limits("Mamba2Config");
        limits.size("width", self.width)?;
        limits.size("expand", self.expand)?;
        limits.value_size("head_size", self.head_size)?;
        limits.size("heads", self.heads.unwrap_or(1))?;
        limits.size(
            if self.heads.is_some() { "heads × head_size" } else { "expand × width" },
            self.inner_width(),
        )?;
        limits.multipliers("multipliers", self.multipliers)?;
        limits.divides("head_size", self.head_size, self.inner_width(), "`expand × width`")?;
        limits.key_size("state_size", self.state_size)?;
        limits.divides("groups", self.groups, self.heads(), "the number of heads")?;
        limits.conv_width(self.conv_width)?;
        limits.size("residual_blocks", self.residual_blocks)?;
        if let Some(pair @ [least, most]) = self.step_limits {
            let holds = 0.0 <= least && least <= most && most.is_finite();
            limits.require("step_limits", pair, holds, || "0 ≤ least ≤ greatest < ∞".into())?;
        }
        limits.positive("norm_epsilon", self.norm_epsilon)
    }

    pub(crate) fn inner_width(&self) -> usize {
        self.heads.map_or(self.expand * self.width, |heads| heads * self.head_size)
    }

    pub(crate) fn heads(&self) -> usize {
        self.inner_width() / self.head_size
    }

    /// The heads and the head size of `x`, `b` and `c`.
    fn conv_parts(&self) -> [(usize, usize); 3] {
        [(self.heads(), self.head_size), (self.groups, self.state_size), (self.groups, self.state_size)]
    }
}

impl Stackable for Mamba2Config {
    stackable_items!(causal Mamba2);
    path_items!();

    fn build(&self, init: &mut Init) -> Mamba2 {
        let (width, inner, heads) = (self.width, self.inner_width(), self.heads());
        let channels = self.conv_parts().iter().map(|(heads, size)| heads * size).sum();
        let mut linear = |inputs, outputs, shrink| Linear {
            weight: init.tensor([inputs, outputs], Fill::fan_in(inputs * shrink)),
            bias: self.bias.then(|| init.tensor([outputs], Fill::fan_in(inputs))),
        };
        Mamba2 {
            input: linear(width, inner + channels + heads, 1),
            output: linear(inner, width, self.residual_blocks),
            conv: ShortConv::new(
                init,
                channels,
                self.conv_width,
                self.conv_bias,
                Fill::fan_in(self.conv_width),
            ),
            step_bias: init.step_biases(heads),
            log_decay_rate: init.log_decay_rates(heads, 1.0),
            skip: init.tensor([heads], Fill::Constant(1.0)),
            norm: (self.gated_norm != Some(GatedNorm::GateOnly))
                .then(|| Norm::rms(init, inner, inner / self.groups, self.norm_epsilon)),
            config: self.clone(),
            path: None,
        }
    }

    /// Settings that say nothing new are unset, so that equal blocks have equal configurations.
    fn resolved(&self) -> Self {
        let (inner, usual) = (self.inner_width(), Self::new(self.width));
        let is_multiple = inner.is_multiple_of(self.width);
        Self {
            heads: self.heads.filter(|_| !is_multiple),
            expand: if is_multiple { inner / self.width } else { usual.expand },
            gated_norm: self.gated_norm.filter(|&order| order != GatedNorm::default()),
            multipliers: effective(self.multipliers),
            ..self.clone()
        }
    }

    fn set_head_size(&mut self, size: usize) {
        (self.head_size, self.state_size) = (size, size);
    }

    /// Mamba2's stacks have twice the mixers for their size, and so the most to keep. In bf16 the input and a rounded
    /// stream take no more memory than the stream itself.
    fn recomputes_input(&self) -> bool {
        self.precision != Precision::Bf16
    }
}

/// The [Mamba2](https://arxiv.org/abs/2405.21060) mixer:
///
/// ```text
/// z | u | step = input(x)
/// v | B | C = silu(conv(u))
/// o = ssd(v, softplus(step + step_bias), −exp(log_decay_rate), B, C, skip)
/// y = output(norm(o silu(z)))
/// ```
///
/// ```
/// use burn::tensor::{Device, Tensor};
/// use burn_recurrent::blocks::Mamba2Config;
///
/// let device = Device::flex();
/// let block = Mamba2Config::new(128).init(&device);
/// let (y, state) = block.forward(Tensor::ones([2, 5, 128], &device), None);
/// assert_eq!(y.dims(), [2, 5, 128]);
/// assert_eq!(state.recurrent().unwrap().dims(), [2, 4, 64, 128]);
/// ```
///
/// # Shapes
///
/// - `x`, `y`: `[batch, time, width]`
/// - [`State::recurrent`]: `[sequences, heads, head_size, state_size]`
/// - [`State::history`]: `[sequences, conv_width − 1, heads head_size + 2 groups state_size]`
#[derive(Module, Debug)]
pub struct Mamba2 {
    input: Linear,
    conv: ShortConv,
    step_bias: Param<Tensor<1>>,
    log_decay_rate: Param<Tensor<1>>,
    skip: Param<Tensor<1>>,
    norm: Option<Norm>,
    output: Linear,
    #[module(skip)]
    config: Mamba2Config,
    #[module(skip)]
    path: Option<Path>,
}

impl Mamba2 {
    block_methods!();

    /// The forward pass, with or without documents. Returns an error for arguments that do not fit.
    pub fn try_forward(
        &self,
        x: Tensor<3>,
        documents: Option<&Documents>,
        state: Option<State>,
    ) -> Result<(Tensor<3>, State), Error> {
        let config @ &Mamba2Config { head_size, state_size, .. } = &self.config;
        let pass = self.setup().begin(&x, documents)?;
        let history_dims @ [_, channels] = self.conv.history_dims();
        let mut state =
            pass.state(state, Some([config.heads(), head_size, state_size]), Some(history_dims))?;
        self.plan_pass(&pass)?;

        let widths = [config.inner_width(), channels, config.heads()];
        let [z, u, step] = pass.project_in_parts(pass.zero_padding(x), &self.input, widths)?;
        let ([x, b, c], history) =
            self.conv_weights().forward(&pass, u, state.take_part("history"), config.conv_parts())?;
        let (dt, a) = (self.step_size(&pass, step)?, -pass.wide(self.log_decay_rate.val()).exp());
        let call = pass.recurrence(ssd(SsdInputs { x, dt, a, b, c }).with_skip(pass.wide(self.skip.val())));
        let (o, recurrent) = call.with_state(state.take_part("recurrent")).run()?;
        let y = pass.project_to(self.gated_norm(&pass, o, z)?, &self.output, pass.input_dtype())?;
        Ok((pass.output(y), State::default().with_recurrent(recurrent).with_history(history).with_kind(NAME)))
    }

    /// Says which path the recurrence would take for this input, and why no faster one.
    pub fn plan(&self, x: &Tensor<3>, documents: Option<&Documents>) -> Result<Plan, Error> {
        self.plan_pass(&self.setup().begin(x, documents)?)
    }

    /// Refuses whatever part of the pass the device or the path cannot run.
    fn plan_pass(&self, pass: &Pass) -> Result<Plan, Error> {
        let Mamba2Config { groups, state_size, head_size, .. } = self.config;
        let plan =
            pass.plan(&pass.problem(Operation::Ssd, [groups, self.config.heads()], [state_size, head_size]))?;
        self.conv.check(pass)?;
        // The other projection is narrower.
        pass.check_products([self.input.weight.dims()])?;
        Ok(plan)
    }

    pub(super) fn device(&self) -> Device {
        self.skip.device()
    }

    fn setup(&self) -> Setup {
        let Mamba2Config { width, precision, .. } = self.config;
        Setup::new(NAME, width, self.device()).with_precision(precision).with_path(self.path)
    }

    /// The multipliers of the convolution's input go into its weights, which saves a pass over the tokens.
    fn conv_weights(&self) -> Weights {
        let Some([_, multipliers @ .., _]) = self.config.multipliers else { return self.conv.weights() };
        self.conv.after_scaling(
            self.config.conv_parts().map(|(heads, size)| heads * size).into_iter().zip(multipliers),
        )
    }

    fn step_size(&self, pass: &Pass, step: Tensor<3>) -> Result<Tensor<3>, Error> {
        let formula = pass.formula();
        let [.., multiplier] = self.config.multipliers.unwrap_or([1.0; 5]);
        let size =
            (times(formula.tokens(step), multiplier) + formula.weights(self.step_bias.val())).softplus();
        let size = self.config.step_limits.map_or(size, |[least, most]| size.at_least(least).at_most(most));
        let [size] = formula.run([size.stored(pass.wide_dtype())])?;
        Ok(size)
    }

    fn gated_norm(&self, pass: &Pass, o: Tensor<4>, gate: Tensor<3>) -> Result<Tensor<3>, Error> {
        let (order, [multiplier, ..]) = (self.config.gated_norm, self.config.multipliers.unwrap_or([1.0; 5]));
        let run = move |norm: &Option<Norm>, pass: &Pass, inputs: [Tensor<3>; 2]| {
            let formula = norm.as_ref().map_or_else(|| pass.formula(), |norm| norm.formula(pass));
            let [o, gate] = inputs.map(|x| formula.tokens(x));
            let gate = times(gate, multiplier).silu();
            let result = match (norm, order) {
                (None, _) => o * gate,
                (Some(norm), Some(GatedNorm::NormThenGate)) => norm.of(&formula, o) * gate,
                (Some(norm), _) => norm.of(&formula, o * gate),
            };
            formula.run([result.stored(pass.product_dtype())])
        };
        let inputs = [join_heads(o), gate];
        let (norm, plain) = (self.norm.valid(), inputs.clone().map(Tensor::without_autodiff));
        let normal = run(&self.norm, pass, inputs)?;
        let [normal] = match pass.is_mixed() {
            true => normal,
            false => pass.recomputed(normal, move |pass| run(&norm, pass, plain)),
        };
        Ok(normal)
    }
}
