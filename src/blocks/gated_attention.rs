use burn::{config::Config, module::Module, nn::Linear, tensor::Tensor};
use kernels::attention::{Rotation, Spans};

use super::{
    Precision, State,
    attention_heads::{Heads, normalised, validate_rope_theta},
    methods::{block_methods, init_methods},
    parts::{Fill, Init, Limits, Norm, Setup, join_heads, split_heads},
    stackable::{Stackable, path_items, stackable_items},
};
use crate::{
    Documents, Error,
    ops::{AttentionInputs, Path, Plan, attention, rotate},
};

const NAME: &str = "GatedAttention";

/// Configures a [`GatedAttention`].
#[derive(Config, Debug, PartialEq)]
#[non_exhaustive]
pub struct GatedAttentionConfig {
    /// The width of the input and the output.
    pub width: usize,
    /// The number of query heads. If unset, enough to cover `width`.
    pub query_heads: Option<usize>,
    /// The number of key and value heads, which divides that of the query heads. If unset, the same.
    pub key_heads: Option<usize>,
    /// The size of each head, up to 256.
    #[config(default = 128)]
    pub head_size: usize,
    /// How many of a head's first channels turn with the position: an even number, which may be 0.
    /// If unset, a quarter of them.
    pub rotary_size: Option<usize>,
    /// The base of the rotary wavelengths, at least 1.
    #[config(default = 1e7)]
    pub rope_theta: f64,
    /// What the RMS norms of the queries and the keys add under their roots.
    #[config(default = 1e-6)]
    pub norm_epsilon: f64,
    /// The dtype of the products, and of the cache.
    #[config(default = "Precision::Input")]
    pub precision: Precision,
}

impl GatedAttentionConfig {
    init_methods!(GatedAttention);

    /// Checks every setting.
    pub fn validate(&self) -> Result<(), Error> {
        let limits = Limits("GatedAttentionConfig");
        limits.size("width", self.width)?;
        self.heads().validate(limits)?;
        let rotary = self.rotary();
        limits.require(
            "rotary_size",
            rotary,
            rotary.is_multiple_of(2) && rotary <= self.head_size,
            || format!("to be even, and at most `head_size`, which is {}", self.head_size),
        )?;
        validate_rope_theta(limits, self.rope_theta)?;
        limits.positive("norm_epsilon", self.norm_epsilon)
    }

    fn heads(&self) -> Heads {
        Heads::new(self.width, self.query_heads, self.key_heads, self.head_size)
    }

    fn rotary(&self) -> usize {
        self.rotary_size.unwrap_or(self.head_size / 8 * 2)
    }
}

impl Stackable for GatedAttentionConfig {
    stackable_items!(causal GatedAttention);
    path_items!();

    fn build(&self, init: &mut Init) -> GatedAttention {
        let (width, size, fill) = (self.width, self.head_size, Fill::Normal(0.02));
        let [keys, queries] = self.heads().channels();
        GatedAttention {
            query: init.linear(width, queries, fill),
            gate: init.linear(width, queries, fill),
            key: init.linear(width, keys, fill),
            value: init.linear(width, keys, fill),
            query_norm: Norm::rms(init, size, size, self.norm_epsilon),
            key_norm: Norm::rms(init, size, size, self.norm_epsilon),
            output: init.linear(queries, width, fill),
            config: self.clone(),
            path: None,
        }
    }

    fn resolved(&self) -> Self {
        let (Heads { queries, keys, .. }, rotary_size) = (self.heads(), Some(self.rotary()));
        Self { query_heads: Some(queries), key_heads: Some(keys), rotary_size, ..self.clone() }
    }

    fn set_head_size(&mut self, size: usize) {
        self.head_size = size;
    }

    fn attention_channels(&self) -> usize {
        self.heads().queries * self.head_size
    }
}

/// [Gated attention](https://arxiv.org/abs/2505.06708), as Qwen3.5 has it. The norms take each head alone:
///
/// ```text
/// q = rotate(query_norm(query(x)))
/// k = rotate(key_norm(key(x)))
/// y = output(attention(q, k, value(x)) σ(gate(x)))
/// ```
///
/// `rotate` turns channels `i` and `i + rotary_size / 2` by `position × rope_theta^(−2i / rotary_size)`.
/// Positions count from the start of each sequence, its cached tokens included.
///
/// ```
/// use burn::tensor::{Device, Tensor};
/// use burn_recurrent::blocks::GatedAttentionConfig;
///
/// let device = Device::flex();
/// let block = GatedAttentionConfig::new(128).init(&device);
/// let (y, state) = block.forward(Tensor::ones([2, 5, 128], &device), None);
/// assert_eq!(y.dims(), [2, 5, 128]);
/// assert_eq!(state.cache().unwrap().lengths(), [5, 5]);
/// ```
///
/// # Shapes
///
/// - `x`, `y`: `[batch, time, width]`
/// - [`State::cache`]: `[key_heads, head_size]` keys and values for each token so far
#[derive(Module, Debug)]
pub struct GatedAttention {
    query: Linear,
    gate: Linear,
    key: Linear,
    value: Linear,
    query_norm: Norm,
    key_norm: Norm,
    output: Linear,
    #[module(skip)]
    config: GatedAttentionConfig,
    #[module(skip)]
    path: Option<Path>,
}

impl GatedAttention {
    block_methods!();

    /// The forward pass, with or without documents. Returns an error for arguments that do not fit.
    pub fn try_forward(
        &self,
        x: Tensor<3>,
        documents: Option<&Documents>,
        state: Option<State>,
    ) -> Result<(Tensor<3>, State), Error> {
        let GatedAttentionConfig { head_size, rope_theta: theta, .. } = self.config;
        let pass = self.setup().begin(&x, documents)?;
        let (cache, spans) = pass.cache(state, [self.config.heads().keys, head_size])?;
        let path = self.config.heads().plan(&pass, self.config.width, spans.clone())?.path();

        let layers = [&self.query, &self.gate, &self.key, &self.value];
        let [q, gate, k, v] = pass.project_each(pass.zero_padding(x), layers)?;
        let rotation = Rotation { spans, pairs: self.config.rotary() / 2, theta };
        let normal_and_rotated = |x, norm: &Norm| {
            let normal = normalised(&pass, norm, x)?;
            Ok::<_, Error>(rotate(split_heads(normal, head_size), &rotation, path))
        };
        let (q, k) = (normal_and_rotated(q, &self.query_norm)?, normal_and_rotated(k, &self.key_norm)?);
        let call = attention(AttentionInputs { q, k, v: split_heads(v, head_size) });
        let (o, cache) = call.with_state(cache).with_documents(documents).with_path(self.path).run()?;

        let formula = pass.formula();
        let gated = formula.tokens(join_heads(o)) * formula.tokens(gate).sigmoid();
        let [gated] = formula.run([gated.stored(pass.product_dtype())])?;
        Ok((
            pass.output(pass.project(gated, &self.output)?),
            State::default().with_cache(cache).with_kind(NAME),
        ))
    }

    /// Says which path the attention would take for this input, and why no faster one.
    pub fn plan(&self, x: &Tensor<3>, documents: Option<&Documents>) -> Result<Plan, Error> {
        let pass = self.setup().begin(x, documents)?;
        self.config.heads().plan(&pass, self.config.width, Spans::fresh(&pass.sequences()))
    }

    fn setup(&self) -> Setup {
        let GatedAttentionConfig { width, precision, .. } = self.config;
        Setup::new(NAME, width, self.query.weight.device()).with_precision(precision).with_path(self.path)
    }
}
