use burn::{config::Config, module::Module, tensor::Tensor};

use super::{
    Mamba2, Mamba2Config, Precision, SelfAttention, SelfAttentionConfig, State,
    methods::{forward_methods, init_methods},
    multipliers::{effective, times},
    parts::{Init, Limits, Pass, Setup},
    stackable::Stackable,
};
use crate::{
    Documents, Error,
    ops::{Path, Plan},
};

/// Configures a [`ParallelHybrid`]. Both mixers have the same width and precision.
#[derive(Config, Debug, PartialEq)]
#[non_exhaustive]
pub struct ParallelHybridConfig {
    /// The recurrent mixer.
    pub mamba: Mamba2Config,
    /// The attention beside it.
    pub attention: SelfAttentionConfig,
    /// Constant factors for the input of Mamba2 and of attention.
    pub input_multipliers: Option<[f64; 2]>,
    /// Constant factors for the output of Mamba2 and of attention.
    pub output_multipliers: Option<[f64; 2]>,
}

impl ParallelHybridConfig {
    init_methods!(ParallelHybrid);

    /// Checks every setting.
    pub fn validate(&self) -> Result<(), Error> {
        let (limits, Self { mamba, attention, .. }) = (Limits("ParallelHybridConfig"), self);
        mamba.validate()?;
        attention.validate()?;
        let (width, precision) = (attention.width, attention.precision);
        limits.require("attention.width", width, width == mamba.width, || {
            format!("{}, as `mamba` has", mamba.width)
        })?;
        limits.require("attention.precision", precision, precision == mamba.precision, || {
            format!("{:?}, as `mamba` has", mamba.precision)
        })?;
        limits.multipliers("input_multipliers", self.input_multipliers)?;
        limits.multipliers("output_multipliers", self.output_multipliers)
    }
}

impl Stackable for ParallelHybridConfig {
    type Block = ParallelHybrid;

    const NAME: &'static str = "ParallelHybrid";

    fn validate(&self) -> Result<(), Error> {
        Self::validate(self)
    }

    fn build(&self, init: &mut Init) -> ParallelHybrid {
        let (mamba, attention) = (self.mamba.build(init), self.attention.build(init));
        ParallelHybrid { mamba, attention, config: self.clone(), path: None }
    }

    fn width(&self) -> usize {
        self.mamba.width
    }

    fn is_causal(&self) -> bool {
        true
    }

    fn precision(&self) -> Precision {
        self.mamba.precision
    }

    fn set_precision(&mut self, precision: Precision) {
        (self.mamba.precision, self.attention.precision) = (precision, precision);
    }

    fn configure(&self, block: ParallelHybrid, path: Option<Path>) -> ParallelHybrid {
        block.with_precision(self.precision()).with_path(path)
    }

    fn is_replayable(&self) -> bool {
        true
    }

    fn resolved(&self) -> Self {
        Self {
            mamba: self.mamba.resolved(),
            attention: self.attention.resolved(),
            input_multipliers: effective(self.input_multipliers),
            output_multipliers: effective(self.output_multipliers),
        }
    }

    fn set_head_size(&mut self, size: usize) {
        self.mamba.set_head_size(size);
        self.attention.set_head_size(size);
    }

    fn attention_channels(&self) -> usize {
        self.attention.attention_channels()
    }

    fn plan(
        block: &ParallelHybrid,
        x: &Tensor<3>,
        documents: Option<&Documents>,
    ) -> Result<Option<Plan>, Error> {
        block.plan(x, documents).map(Some)
    }
}

/// Mamba2 and attention side by side, as [Falcon-H1](https://arxiv.org/abs/2507.22448) has them. With the input
/// multipliers `a` and `b`, and the output multipliers `c` and `d`:
///
/// ```text
/// y = c mamba(a x) + d attention(b x)
/// ```
///
/// # Shapes
///
/// - `x`, `y`: `[batch, time, width]`
/// - state: the parts of [`Mamba2`] and the cache of [`SelfAttention`]
#[derive(Module, Debug)]
pub struct ParallelHybrid {
    mamba: Mamba2,
    attention: SelfAttention,
    #[module(skip)]
    config: ParallelHybridConfig,
    #[module(skip)]
    path: Option<Path>,
}

impl ParallelHybrid {
    forward_methods!(x: Tensor<3>, State);

    /// The forward pass, with or without documents. Returns an error for arguments that do not fit.
    pub fn try_forward(
        &self,
        x: Tensor<3>,
        documents: Option<&Documents>,
        state: Option<State>,
    ) -> Result<(Tensor<3>, State), Error> {
        let pass = self.begin(&x, documents)?;
        let state = state.unwrap_or_default();
        state.check_kind(ParallelHybridConfig::NAME)?;
        let mut recurrent = state.without_kinds();
        let cache = State { named: recurrent.named.remove_entry("cache").into_iter().collect() };
        let [for_mamba, for_attention] = match self.config.input_multipliers {
            None => [x.clone(), x],
            Some(multipliers) => {
                let formula = pass.formula();
                let x = formula.tokens(x);
                formula.run(multipliers.map(|multiplier| times(x, multiplier).stored(pass.input_dtype())))?
            }
        };
        let (mixed, mut state) = self.mamba.try_forward(for_mamba, documents, Some(recurrent))?;
        let (attended, cache) = self.attention.try_forward(for_attention, documents, Some(cache))?;
        state.named.extend(cache.named);

        let (formula, [c, d]) = (pass.formula(), self.config.output_multipliers.unwrap_or([1.0; 2]));
        let sum = times(formula.tokens(mixed), c) + times(formula.tokens(attended), d);
        let [y] = formula.run([sum.stored(pass.input_dtype())])?;
        Ok((y, state.without_kinds().with_kind(ParallelHybridConfig::NAME)))
    }

    /// Says which path the recurrence would take for this input, and why no faster one.
    pub fn plan(&self, x: &Tensor<3>, documents: Option<&Documents>) -> Result<Plan, Error> {
        self.attention.plan(x, documents)?;
        self.mamba.plan(x, documents)
    }

    /// Changes the precision that the configuration set.
    pub fn with_precision(mut self, precision: Precision) -> Self {
        self.config.set_precision(precision);
        Self {
            mamba: self.mamba.with_precision(precision),
            attention: self.attention.with_precision(precision),
            ..self
        }
    }

    /// Insists on one path in both mixers, as their own `with_path` does.
    pub fn with_path(self, path: impl Into<Option<Path>>) -> Self {
        let path = path.into();
        Self { mamba: self.mamba.with_path(path), attention: self.attention.with_path(path), path, ..self }
    }

    fn begin<'a>(&self, x: &Tensor<3>, documents: Option<&'a Documents>) -> Result<Pass<'a>, Error> {
        let setup = Setup::new(ParallelHybridConfig::NAME, self.config.width(), self.mamba.device());
        setup.with_precision(self.config.precision()).with_path(self.path).begin(x, documents)
    }
}
