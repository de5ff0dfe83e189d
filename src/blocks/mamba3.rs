use burn::{
    config::Config,
    module::{Module, Param},
    nn::Linear,
    tensor::Tensor,
};

use super::{
    Precision, Role, State, WithRole,
    methods::{block_methods, init_methods},
    parts::{Fill, Init, Limits, Norm, Pass, Setup, join_heads, split_heads},
    stackable::{Stackable, path_items, stackable_items},
};
use crate::{
    Documents, Error,
    ops::{Mamba3Inputs, Mamba3Problem, Mamba3State, Operation, Path, Plan, mamba3, split_channels},
};

const NAME: &str = "Mamba3";

/// How a [`Mamba3`] makes a token's rate of decay, `−A`, from a projection `a`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum RateLaw {
    /// `1 + a` from 0 up, and `1 / (1 − a)` below, as in mamba-ssm's language model.
    #[default]
    HeavyTail,
    /// `softplus(a)`, as in flash-linear-attention.
    Softplus,
}

/// Configures a [`Mamba3`].
#[derive(Config, Debug, PartialEq)]
#[non_exhaustive]
pub struct Mamba3Config {
    /// The width of the input and the output.
    pub width: usize,
    /// How many pairs of the state's channels turn, from 1 to `state_size / 2`. If unset, `state_size / 4`.
    pub angles: Option<usize>,
    /// How many times wider than `width` the heads are together.
    #[config(default = 2)]
    pub expand: usize,
    /// The size of each head, up to 512. It divides `expand × width`.
    #[config(default = 64)]
    pub head_size: usize,
    /// The size of `B` and `C`, up to 256.
    #[config(default = 128)]
    pub state_size: usize,
    /// The number of groups of heads that share `B` and `C`. It divides that of the heads.
    #[config(default = 1)]
    pub groups: usize,
    /// How the rate of decay follows from the input.
    #[config(default = "RateLaw::HeavyTail")]
    pub rate_law: RateLaw,
    /// The least rate of decay.
    #[config(default = 1e-4)]
    pub min_rate: f64,
    /// Whether each head's output passes through an RMS norm before its gate.
    #[config(default = false)]
    pub output_norm: bool,
    /// Whether the two projections have biases.
    #[config(default = false)]
    pub bias: bool,
    /// What the RMS norms add under their roots.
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

impl Mamba3Config {
    init_methods!(Mamba3);

    /// Checks every setting.
    pub fn validate(&self) -> Result<(), Error> {
        let limits = Limits("Mamba3Config");
        limits.size("width", self.width)?;
        limits.size("expand", self.expand)?;
        limits.value_size("head_size", self.head_size)?;
        limits.size("expand × width", self.expand * self.width)?;
        limits.divides("head_size", self.head_size, self.expand * self.width, "`expand × width`")?;
        limits.key_size("state_size", self.state_size)?;
        limits.divides("groups", self.groups, self.heads(), "the number of heads")?;
        limits.size("heads × state_size", self.heads() * self.state_size)?;
        let least = if self.angles.is_some() { 2 } else { 4 };
        limits.require("state_size", self.state_size, self.state_size >= least, || {
            format!("to be at least {least}, to have a pair of channels that turns")
        })?;
        let (angles, most) = (self.angle_count(), self.state_size / 2);
        limits.require("angles", angles, (1..=most).contains(&angles), || {
            format!("to be from 1 to {most}, half of `state_size`")
        })?;
        limits.not_negative("min_rate", self.min_rate)?;
        limits.size("residual_blocks", self.residual_blocks)?;
        limits.positive("norm_epsilon", self.norm_epsilon)
    }

    fn heads(&self) -> usize {
        self.expand * self.width / self.head_size
    }

    fn angle_count(&self) -> usize {
        self.angles.unwrap_or(self.state_size / 4)
    }

    /// The widths of `z`, `v`, `B | C`, and the gates with `theta`.
    fn input_parts(&self) -> [usize; 4] {
        let inner = self.expand * self.width;
        [inner, inner, 2 * self.groups * self.state_size, 3 * self.heads() + self.angle_count()]
    }
}

impl Stackable for Mamba3Config {
    stackable_items!(causal Mamba3);
    path_items!();

    fn build(&self, init: &mut Init) -> Mamba3 {
        let (width, inner, heads, size) =
            (self.width, self.expand * self.width, self.heads(), self.state_size);
        let mut linear = |inputs, outputs, shrink| Linear {
            weight: init.tensor([inputs, outputs], Fill::fan_in(inputs * shrink)),
            bias: self.bias.then(|| init.tensor([outputs], Fill::Constant(0.0))),
        };
        Mamba3 {
            input: linear(width, self.input_parts().iter().sum(), 1),
            output: linear(inner, width, self.residual_blocks),
            step_bias: init.step_biases(heads),
            b_norm: Norm::rms(init, size, size, self.norm_epsilon),
            c_norm: Norm::rms(init, size, size, self.norm_epsilon),
            b_bias: WithRole::new(init.tensor([heads, size], Fill::Constant(1.0)), Role::NO_DECAY),
            c_bias: WithRole::new(init.tensor([heads, size], Fill::Constant(1.0)), Role::NO_DECAY),
            skip: init.tensor([heads], Fill::Constant(1.0)),
            norm: self.output_norm.then(|| Norm::rms(init, inner, self.head_size, self.norm_epsilon)),
            config: self.clone(),
            path: None,
        }
    }

    fn resolved(&self) -> Self {
        Self { angles: Some(self.angle_count()), ..self.clone() }
    }

    fn set_head_size(&mut self, size: usize) {
        self.angles.take_if(|_| size != self.state_size);
        (self.head_size, self.state_size) = (size, size);
    }
}

/// The [Mamba-3](https://arxiv.org/abs/2603.15569) mixer in its SISO form. It has no convolution:
///
/// ```text
/// z | v | B | C | step | a | trap | theta = input(x)
/// dt = softplus(step + step_bias)
/// g = −max(rate_law(a), min_rate) dt
/// o = mamba3(v, g, dt, trap, theta, b_norm(B), c_norm(C), b_bias, c_bias, skip)
/// y = output(o silu(z))
/// ```
///
/// ```
/// use burn::tensor::{Device, Tensor};
/// use burn_recurrent::blocks::Mamba3Config;
///
/// let device = Device::flex();
/// let (y, state) = Mamba3Config::new(128).init(&device).forward(Tensor::ones([2, 5, 128], &device), None);
/// assert_eq!(y.dims(), [2, 5, 128]);
/// assert!(state.part_names().eq(["angle", "key", "recurrent", "value"]));
/// ```
///
/// # Shapes
///
/// - `x`, `y`: `[batch, time, width]`
/// - state: the parts of a [`Mamba3State`], under the names of its fields
#[derive(Module, Debug)]
pub struct Mamba3 {
    input: Linear,
    step_bias: Param<Tensor<1>>,
    b_norm: Norm,
    c_norm: Norm,
    b_bias: WithRole<Param<Tensor<2>>>,
    c_bias: WithRole<Param<Tensor<2>>>,
    skip: Param<Tensor<1>>,
    norm: Option<Norm>,
    output: Linear,
    #[module(skip)]
    config: Mamba3Config,
    #[module(skip)]
    path: Option<Path>,
}

impl Mamba3 {
    block_methods!();

    /// The forward pass, with or without documents. Returns an error for arguments that do not fit.
    pub fn try_forward(
        &self,
        x: Tensor<3>,
        documents: Option<&Documents>,
        state: Option<State>,
    ) -> Result<(Tensor<3>, State), Error> {
        let config @ &Mamba3Config { head_size, state_size, groups, .. } = &self.config;
        let (pass, heads) = (self.setup().begin(&x, documents)?, config.heads());
        let start = self.start(&pass, state.unwrap_or_default())?;
        self.plan_pass(&pass)?;

        let [z, x, vectors, gates] =
            pass.project_in_parts(pass.zero_padding(x), &self.input, config.input_parts())?;
        let [b, c] = split_channels(vectors, [groups * state_size; 2]);
        let [step, a, trap, theta] = split_channels(gates, [heads, heads, heads, config.angle_count()]);
        let ([g, dt, trap], theta) = (self.gates(&pass, [step, a, trap])?, pass.wide(theta));
        let (b, c) = (self.normed(&pass, &self.b_norm, b)?, self.normed(&pass, &self.c_norm, c)?);
        let [b_bias, c_bias] = [&self.b_bias, &self.c_bias].map(|bias| pass.wide(bias.val()));
        let call =
            mamba3(Mamba3Inputs { x: split_heads(x, head_size), g, dt, trap, theta, b, c, b_bias, c_bias });
        let call = call.with_skip(pass.wide(self.skip.val())).with_documents(documents).with_path(self.path);
        let (o, Mamba3State { recurrent, angle, key, value }) = call.with_state(start).run()?;
        let y = pass.project_to(self.gated(&pass, o, z)?, &self.output, pass.input_dtype())?;

        let parts = [("angle", angle), ("key", key), ("value", value)].into_iter();
        let end = parts
            .filter_map(|(name, part)| Some((name, part?)))
            .fold(State::default(), |end, (name, part)| end.with_part(name, part));
        Ok((pass.output(y), end.with_recurrent(recurrent).with_kind(NAME)))
    }

    /// Says which path the recurrence would take for this input, and why no faster one.
    pub fn plan(&self, x: &Tensor<3>, documents: Option<&Documents>) -> Result<Plan, Error> {
        self.plan_pass(&self.setup().begin(x, documents)?)
    }

    /// Refuses whatever part of the pass the device or the path cannot run.
    fn plan_pass(&self, pass: &Pass) -> Result<Plan, Error> {
        let config @ &Mamba3Config { state_size, head_size, groups, .. } = &self.config;
        let linear = pass.problem(Operation::GatedLinear, [groups, config.heads()], [state_size, head_size]);
        let plan = pass.plan(&Mamba3Problem { linear, angles: config.angle_count() })?;
        pass.check_products([self.input.weight.dims()])?;
        Ok(plan)
    }

    fn setup(&self) -> Setup {
        let Mamba3Config { width, precision, .. } = self.config;
        Setup::new(NAME, width, self.skip.device()).with_precision(precision).with_path(self.path)
    }

    fn start(&self, pass: &Pass, mut state: State) -> Result<Mamba3State, Error> {
        let (Mamba3Config { head_size, state_size, .. }, heads) = (&self.config, self.config.heads());
        let mut part = |name, argument, size| {
            let part = pass.argument(
                argument,
                state.take_part(name),
                Some([pass.sequences().count(), heads, size]),
            )?;
            Ok::<_, Error>(part.map(|part| pass.wide(part)))
        };
        let angle = part("angle", "state.angle", self.config.angle_count())?;
        let (key, value) =
            (part("key", "state.key", *state_size)?, part("value", "state.value", *head_size)?);
        let recurrent =
            pass.state(Some(state), Some([heads, *head_size, *state_size]), None)?.take_part("recurrent");
        Ok(Mamba3State { recurrent, angle, key, value })
    }

    /// Returns the log-decay, the step size and `trap`.
    fn gates(&self, pass: &Pass, inputs: [Tensor<3>; 3]) -> Result<[Tensor<3>; 3], Error> {
        let formula = pass.formula();
        let [step, a, trap] = inputs.map(|x| formula.tokens(x));
        let dt = (step + formula.weights(self.step_bias.val())).softplus();
        let rate = match self.config.rate_law {
            RateLaw::HeavyTail => a.at_least(0.0) + (a.at_least(0.0) - a + 1.0).inverse_root().square(),
            RateLaw::Softplus => a.softplus(),
        };
        formula.run(
            [-rate.at_least(self.config.min_rate) * dt, dt, trap].map(|gate| gate.stored(pass.wide_dtype())),
        )
    }

    fn normed(&self, pass: &Pass, norm: &Norm, vectors: Tensor<3>) -> Result<Tensor<4>, Error> {
        let formula = norm.formula(pass);
        let [normal] =
            formula.run([norm.of(&formula, formula.tokens(vectors)).stored(pass.product_dtype())])?;
        Ok(split_heads(normal, self.config.state_size))
    }

    fn gated(&self, pass: &Pass, o: Tensor<4>, gate: Tensor<3>) -> Result<Tensor<3>, Error> {
        let formula = self.norm.as_ref().map_or_else(|| pass.formula(), |norm| norm.formula(pass));
        let o = self.norm.iter().fold(formula.tokens(join_heads(o)), |o, norm| norm.of(&formula, o));
        let [gated] = formula.run([(o * formula.tokens(gate).silu()).stored(pass.product_dtype())])?;
        Ok(gated)
    }
}
