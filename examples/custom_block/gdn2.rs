//! GDN-2: a gated delta rule whose decay, erasing and writing each have a gate for every channel.

use burn::{
    config::Config,
    module::{Module, Param},
    nn::Linear,
    tensor::Tensor,
};
use burn_recurrent::{
    Documents, Error,
    blocks::{Block, Precision, Stackable, State, parts::*},
    ops::{Path, Wkv7Inputs, wkv7},
};

#[derive(Config, Debug, PartialEq)]
pub struct Gdn2Config {
    pub width: usize,
    pub head_size: usize,
    #[config(default = "Precision::Input")]
    pub precision: Precision,
}

#[derive(Module, Debug)]
pub struct Gdn2 {
    qkv: Linear,
    conv: ShortConv,
    /// The step size, the erase gate, the write gate and the output gate.
    gates: Linear,
    step_bias: Param<Tensor<1>>,
    log_decay_rate: Param<Tensor<1>>,
    norm: Norm,
    output: Linear,
    #[module(skip)]
    config: Gdn2Config,
    #[module(skip)]
    path: Option<Path>,
}

/// `M = diag(exp(g)) M; M = M + k ⊗ (write v − Mᵀ(erase k)); o = Mᵀq / √key_size`, with `q` and `k` normalised.
/// That is `wkv7` with `a = −exp(g) erase k` and `b = k`. Each input has its heads side by side.
pub fn gdn2(
    pass: &Pass,
    [q, k, g, erase, v, write]: [Tensor<3>; 6],
    [key_size, value_size]: [usize; 2],
    state: Option<Tensor<4>>,
) -> Result<(Tensor<4>, Tensor<4>), Error> {
    let (keys, values, dtype) = (pass.formula().in_groups(key_size), pass.formula(), pass.product_dtype());
    let [q, k, g, erase] = [q, k, g, erase].map(|x| keys.tokens(x));
    let [q, k] = [q, k].map(|x| x * (x.square().sum() + 1e-6).inverse_root());
    let [r, k, a] = [q * (key_size as f64).powf(-0.5), k, -(g.exp() * erase * k)].map(|x| x.stored(dtype));
    let [r, w, k, a, b] =
        keys.run([r, g.stored(pass.wide_dtype()), k, a, k])?.map(|x| split_heads(x, key_size));
    let [v] = values.run([(values.tokens(v) * values.tokens(write)).stored(dtype)])?;
    let call = wkv7(Wkv7Inputs { r, w, k, v: split_heads(v, value_size), a, b });
    pass.recurrence(call).with_state(state).run()
}

impl Block for Gdn2 {
    fn try_forward(
        &self,
        x: Tensor<3>,
        documents: Option<&Documents>,
        state: Option<State>,
    ) -> Result<(Tensor<3>, State), Error> {
        let Gdn2Config { width, head_size: size, precision } = self.config;
        let setup = Setup::new(Gdn2Config::NAME, width, self.step_bias.device());
        let pass = setup.with_precision(precision).with_path(self.path).begin(&x, documents)?;
        let mut state =
            pass.state(state, Some([width / size, size, size]), Some(self.conv.history_dims()))?;

        let x = pass.zero_padding(x);
        let (qkv, history) = (pass.project(x.clone(), &self.qkv)?, state.take_part("history"));
        let (qkv, history) = self.conv.forward(&pass, qkv, history, [(width / size, size); 3])?;
        let [step, erase, write, gate] = pass.project_in_parts(x, &self.gates, [width; 4])?;

        let formula = pass.formula();
        let step = (formula.tokens(step) + formula.weights(self.step_bias.val())).softplus();
        let g = (step * -formula.weights(self.log_decay_rate.val()).exp()).stored(pass.wide_dtype());
        let [erase, write] = [erase, write].map(|x| formula.tokens(x).sigmoid().stored(pass.product_dtype()));
        let ([g, erase, write], [q, k, v]) = (formula.run([g, erase, write])?, qkv.map(join_heads));
        let (o, recurrent) =
            gdn2(&pass, [q, k, g, erase, v, write], [size; 2], state.take_part("recurrent"))?;

        let formula = self.norm.formula(&pass);
        let gated = self.norm.of(&formula, formula.tokens(join_heads(o))) * formula.tokens(gate).silu();
        let [gated] = formula.run([gated.stored(pass.product_dtype())])?;
        let state = State::default().with_recurrent(recurrent).with_history(history);
        Ok((pass.output(pass.project(gated, &self.output)?), state.with_kind(Gdn2Config::NAME)))
    }

    fn into_reference(self) -> Option<Self> {
        Some(self.config.clone().with_precision(Precision::Input).configure(self, Some(Path::Reference)))
    }
}

impl Stackable for Gdn2Config {
    type Block = Gdn2;

    const NAME: &'static str = "Gdn2";

    fn validate(&self) -> Result<(), Error> {
        let limits = Limits("Gdn2Config");
        limits.size("width", self.width)?;
        limits.key_size("head_size", self.head_size)?;
        limits.divides("head_size", self.head_size, self.width, "`width`")
    }

    fn build(&self, init: &mut Init) -> Gdn2 {
        let (width, fill) = (self.width, Fill::Normal(0.02));
        Gdn2 {
            qkv: init.linear(width, 3 * width, fill),
            conv: ShortConv::new(init, 3 * width, 4, false, Fill::fan_in(4)),
            gates: init.linear(width, 4 * width, fill),
            step_bias: init.step_biases(width),
            log_decay_rate: init.log_decay_rates(width, 1.0),
            norm: Norm::rms(init, self.head_size, self.head_size, 1e-6),
            output: init.linear(width, width, fill),
            config: self.clone(),
            path: None,
        }
    }

    fn width(&self) -> usize {
        self.width
    }

    fn is_causal(&self) -> bool {
        true
    }

    fn is_replayable(&self) -> bool {
        true
    }

    fn precision(&self) -> Precision {
        self.precision
    }

    fn set_precision(&mut self, precision: Precision) {
        self.precision = precision;
    }

    fn configure(&self, block: Gdn2, path: Option<Path>) -> Gdn2 {
        Gdn2 { config: self.clone(), path, ..block }
    }
}
