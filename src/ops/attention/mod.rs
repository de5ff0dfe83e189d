mod cache;
mod rotation;

use std::sync::Arc;

use burn::{
    backend::flex::FlexTensor,
    tensor::{DType, Tensor},
};
#[cfg(feature = "gpu")]
use burn_cubecl::{CubeDevice, tensor::CubeTensor};
use kernels::{
    attention::{Append, Problem, Spans},
    common::{Kernel, Planned},
};

pub use self::cache::KeyValueCache;
pub(crate) use self::rotation::rotate;
use super::{
    Path, Plan,
    arguments::Arguments,
    backend::{AnyKernel, apply},
    plan::{self, Plannable},
    reference,
};
use crate::{Documents, Error};

const OP: &str = "attention";

/// The tensors that [`attention`] reads at each token.
#[derive(Clone, Debug)]
pub struct AttentionInputs {
    /// The query: `[batch, time, query_heads, size]`, with a size up to 256.
    pub q: Tensor<4>,
    /// The key: `[batch, time, key_heads, size]`. `key_heads` divides `query_heads`, and neighbouring
    /// query heads share one.
    pub k: Tensor<4>,
    /// The value: `[batch, time, key_heads, size]`.
    pub v: Tensor<4>,
}

/// A call of [`attention`] that is being put together. It is a [`Call`](super::Call) whose state is a cache.
#[derive(Clone, Debug)]
#[must_use = "a call does nothing until it is run"]
pub struct Attention {
    inputs: AttentionInputs,
    scale: Option<f64>,
    cache: Option<KeyValueCache>,
    documents: Option<Documents>,
    path: Option<Path>,
}

/// Causal [grouped-query attention](https://arxiv.org/abs/2305.13245). For each query head, over the
/// sequence's tokens `s` up to and including `t`, the cached ones first:
///
/// ```text
/// output[t] = Σ_s softmax_s(scale q[t] · k[s]) v[s]
/// ```
///
/// Memory grows linearly with the length, except on the reference path.
///
/// # Shapes
///
/// - output: `[batch, time, query_heads, size]`
/// - state: a [`KeyValueCache`] with each sequence's tokens so far
pub fn attention(inputs: AttentionInputs) -> Attention {
    Attention { inputs, scale: None, cache: None, documents: None, path: None }
}

impl Attention {
    /// Sets the scores' scale, which is `1 / sqrt(size)` otherwise.
    pub fn with_scale(self, scale: impl Into<Option<f64>>) -> Self {
        Self { scale: scale.into(), ..self }
    }

    /// Goes on from these tokens, with one sequence for each of the call's. They may be f32.
    pub fn with_state(self, cache: impl Into<Option<KeyValueCache>>) -> Self {
        Self { cache: cache.into(), ..self }
    }

    /// Makes each of these documents a sequence. Otherwise each row of the batch is one.
    pub fn with_documents<'a>(self, documents: impl Into<Option<&'a Documents>>) -> Self {
        Self { documents: documents.into().cloned(), ..self }
    }

    /// Insists on one path: the call fails where that path cannot run it.
    pub fn with_path(self, path: impl Into<Option<Path>>) -> Self {
        Self { path: path.into(), ..self }
    }

    /// Checks the arguments and says which path [`run`](Self::run) would take, launching nothing.
    pub fn plan(&self) -> Result<Plan, Error> {
        plan::plan_ahead(OP, &self.check()?, &self.inputs.q.device(), self.path)
    }

    /// Checks the arguments and returns the output and the cache with the new tokens in it.
    ///
    /// If a faster path was passed over, a warning says why through the `log` crate, once.
    pub fn run(self) -> Result<(Tensor<4>, KeyValueCache), Error> {
        let (problem, AttentionInputs { q, k, v }) = (self.check()?, self.inputs);
        let (plan, kernel) = plan::choose(OP, &problem, &q.device().without_autodiff(), self.path)?;
        plan::warn_of_fallback(OP, &plan);

        let [keys, values] = match self.cache {
            None => [k, v],
            Some(KeyValueCache { keys, values, sequences }) => [(k, keys), (v, values)].map(|(new, old)| {
                let old = if old.dtype() == problem.dtype { old } else { old.cast(problem.dtype) };
                match beside(plan.path(), Append::new(&sequences, &problem.spans)) {
                    Some(append) => {
                        let inputs = [new, old].map(|x| Some(x.into_dispatch()));
                        let [longer] = apply(append, inputs.into(), [problem.keys()]);
                        Tensor::from_dispatch(longer)
                    }
                    None => reference::attention::append(new, old, &sequences, &problem.spans),
                }
            }),
        };
        let inputs = [q, keys.clone(), values.clone()];
        let output = match kernel {
            Some(kernel) => {
                let inputs = inputs.map(|x| Some(x.into_dispatch()));
                let [output] = apply(kernel, inputs.into(), [problem.queries()]);
                Tensor::from_dispatch(output)
            }
            None => reference::attention::attend(&problem, inputs),
        };
        Ok((output, KeyValueCache { keys, values, sequences: problem.spans.keys }))
    }

    fn check(&self) -> Result<Problem, Error> {
        let AttentionInputs { q, k, v } = &self.inputs;
        if let Some(scale) = self.scale.filter(|&scale| !(scale as f32).is_finite()) {
            return Err(Error::invalid(OP, "scale", format!("is {scale}"), "to be finite in f32"));
        }
        let mut arguments = Arguments::new(OP, "q", q, self.documents.as_ref())?;
        let ([batch, time, query_heads, size], key_heads) = (q.dims(), k.dims()[2]);
        arguments.activation("k", k, [batch, time, key_heads, size])?;
        arguments.activation("v", v, [batch, time, key_heads, size])?;
        arguments.heads(("k", [key_heads, size]), ("q", [query_heads, size]))?;
        let (tokens, dtype) = (arguments.sequences(), arguments.dtype());
        let spans = match &self.cache {
            Some(cache) => cache.admit(OP, &tokens, ([key_heads, size], dtype), &q.device())?,
            None => Spans::fresh(&tokens),
        };
        let scale = self.scale.unwrap_or((size as f64).powf(-0.5));
        Ok(Problem { spans, query_heads, key_heads, size, scale, dtype })
    }
}

impl Plannable for Problem {
    fn dtype(&self) -> DType {
        self.dtype
    }

    /// A single token is bound by reading the cache, which the portable kernels spread over the device.
    fn suits_tensor_cores(&self) -> bool {
        !self.is_step()
    }

    fn cpu(&self) -> Planned<FlexTensor> {
        Ok(kernels::attention::cpu::plan(self))
    }

    #[cfg(feature = "gpu")]
    fn portable(&self, device: &CubeDevice) -> Planned<CubeTensor> {
        kernels::attention::portable::plan(self, device)
    }

    #[cfg(feature = "gpu")]
    fn chunked(&self, device: &CubeDevice, emulate: bool) -> Planned<CubeTensor> {
        kernels::attention::tensor_core::plan(self, device, emulate)
    }
}

/// A kernel that only moves or turns tokens, for the device of an attention on this path. The reference has none.
#[cfg(feature = "gpu")]
fn beside(path: Path, kernel: impl Kernel<FlexTensor> + Kernel<CubeTensor> + 'static) -> Option<AnyKernel> {
    match path {
        Path::Reference => None,
        Path::Cpu => Some(AnyKernel::Flex(Arc::new(kernel))),
        _ => Some(AnyKernel::Cube(Arc::new(kernel))),
    }
}

#[cfg(not(feature = "gpu"))]
fn beside(path: Path, kernel: impl Kernel<FlexTensor> + 'static) -> Option<AnyKernel> {
    (path == Path::Cpu).then(|| AnyKernel::Flex(Arc::new(kernel)))
}
