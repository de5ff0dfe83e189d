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

const NAME: &str = "SelfAttention";

/// Configures a [`SelfAttention`].
#[derive(Config, Debug, PartialEq)]
#[non_exhaustive]
pub struct SelfAttentionConfig {
    /// The width of the input and the output.
    pub width: usize,
    /// The number of query heads. If unset, enough to cover `width`.
    pub query_heads: Option<usize>,
    /// The number of key and value heads, which divides that of the query heads. If unset, the same.
    pub key_heads: Option<usize>,
    /// The size of each head, up to 256. With `rope_theta` it is even.
    #[config(default = 128)]
    pub head_size: usize,
    /// The factor of the scores. If unset, `1 / √head_size`.
    pub scale: Option<f64>,
    /// The base of the rotary wavelengths, at least 1. If unset, there is no position embedding.
    pub rope_theta: Option<f64>,
    /// If set, the queries and the keys each pass through an RMS norm over all their heads, with this epsilon.
    pub norm_epsilon: Option<f64>,
    /// The dtype of the products, and of the cache.
    #[config(default = "Precision::Input")]
    pub precision: Precision,
}

impl SelfAttentionConfig {
    init_methods!(SelfAttention);

    /// Checks every setting.
    pub fn validate(&self) -> Result<(), Error> {
        let limits = Limits("SelfAttentionConfig");
        limits.size("width", self.width)?;
        self.heads().validate(limits)?;
        if let Some(theta) = self.rope_theta {
            validate_rope_theta(limits, theta)?;
            let is_even = self.head_size.is_multiple_of(2);
            limits.require("head_size", self.head_size, is_even, || {
                "to be even, since `rope_theta` is set".into()
            })?;
        }
        limits.positive("scale", self.scale.unwrap_or(1.0))?;
        limits.positive("norm_epsilon", self.norm_epsilon.unwrap_or(1.0))
    }

    fn heads(&self) -> Heads {
        Heads::new(self.width, self.query_heads, self.key_heads, self.head_size)
    }
}

impl Stackable for SelfAttentionConfig {
    stackable_items!(causal SelfAttention);
    path_items!();

    fn build(&self, init: &mut Init) -> SelfAttention {
        let (width, [keys, queries], fill) = (self.width, self.heads().channels(), Fill::Normal(0.02));
        let [query_norm, key_norm] = [queries, keys]
            .map(|channels| self.norm_epsilon.map(|epsilon| Norm::rms(init, channels, channels, epsilon)));
        SelfAttention {
            query: init.linear(width, queries, fill),
            key: init.linear(width, keys, fill),
            value: init.linear(width, keys, fill),
            query_norm,
            key_norm,
            output: init.linear(queries, width, fill),
            config: self.clone(),
            path: None,
        }
    }

    fn resolved(&self) -> Self {
        let Heads { queries, keys, size } = self.heads();
        let scale = self.scale.or(Some((size as f64).sqrt().recip()));
        Self { query_heads: Some(queries), key_heads: Some(keys), scale, ..self.clone() }
    }

    fn set_head_size(&mut self, size: usize) {
        self.head_size = size;
    }

    fn attention_channels(&self) -> usize {
        self.heads().queries * self.head_size
    }
}

/// Causal grouped-query attention, as Granite, Nemotron-H, Falcon-H1 and OLMo Hybrid have it. The norms and the
/// rotation are optional:
///
/// ```text
/// q = rotate(query_norm(query(x)))
/// k = rotate(key_norm(key(x)))
/// y = output(attention(q, k, value(x)))
/// ```
///
/// `rotate` turns channels `i` and `i + head_size / 2` by `position × rope_theta^(−2i / head_size)`.
///
/// ```
/// use burn::tensor::{Device, Tensor};
/// use burn_recurrent::blocks::SelfAttentionConfig;
///
/// let device = Device::flex();
/// let block = SelfAttentionConfig::new(128).with_rope_theta(Some(1e4)).init(&device);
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
pub struct SelfAttention {
    query: Linear,
    key: Linear,
    value: Linear,
    query_norm: Option<Norm>,
    key_norm: Option<Norm>,
    output: Linear,
    #[module(skip)]
    config: SelfAttentionConfig,
    #[module(skip)]
    path: Option<Path>,
}

impl SelfAttention {
    block_methods!();

    /// The forward pass, with or without documents. Returns an error for arguments that do not fit.
    pub fn try_forward(
        &self,
        x: Tensor<3>,
        documents: Option<&Documents>,
        state: Option<State>,
    ) -> Result<(Tensor<3>, State), Error> {
        let (SelfAttentionConfig { width, scale, rope_theta, .. }, heads) =
            (&self.config, self.config.heads());
        let pass = self.setup().begin(&x, documents)?;
        let (cache, spans) = pass.cache(state, [heads.keys, heads.size])?;
        let path = heads.plan(&pass, *width, spans.clone())?.path();

        let [q, k, v] = pass.project_each(pass.zero_padding(x), [&self.query, &self.key, &self.value])?;
        let rotation = rope_theta.map(|theta| Rotation { spans, pairs: heads.size / 2, theta });
        let normal_and_rotated = |x, norm: &Option<Norm>| {
            let x = norm.iter().try_fold(x, |x, norm| normalised(&pass, norm, x))?;
            Ok::<_, Error>(
                rotation.iter().fold(split_heads(x, heads.size), |x, rotation| rotate(x, rotation, path)),
            )
        };
        let (q, k) = (normal_and_rotated(q, &self.query_norm)?, normal_and_rotated(k, &self.key_norm)?);
        let call = attention(AttentionInputs { q, k, v: split_heads(v, heads.size) }).with_scale(*scale);
        let (o, cache) = call.with_state(cache).with_documents(documents).with_path(self.path).run()?;
        let y = pass.project(join_heads(o), &self.output)?;
        Ok((pass.output(y), State::default().with_cache(cache).with_kind(NAME)))
    }

    /// Says which path the attention would take for this input, and why no faster one.
    pub fn plan(&self, x: &Tensor<3>, documents: Option<&Documents>) -> Result<Plan, Error> {
        let pass = self.setup().begin(x, documents)?;
        self.config.heads().plan(&pass, self.config.width, Spans::fresh(&pass.sequences()))
    }

    fn setup(&self) -> Setup {
        let SelfAttentionConfig { width, precision, .. } = self.config;
        Setup::new(NAME, width, self.query.weight.device()).with_precision(precision).with_path(self.path)
    }
}
