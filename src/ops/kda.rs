use burn::{
    backend::{DispatchTensor, flex::FlexTensor},
    tensor::{DType, Tensor},
};
#[cfg(feature = "gpu")]
use burn_cubecl::{CubeDevice, tensor::CubeTensor};
use kernels::{
    common::{Planned, Spec, wide_dtype},
    recurrence::{InputShape, Operation, Options, Problem},
};

use super::{
    Call, Formula, Path, Plannable, arguments::Checked, delta_rule::DeltaOptions, reference, repeat_heads,
    stateful::Stateful, zero_padding,
};
use crate::Error;

const OP: &str = "kda";

/// The tensors that [`kda`] reads at each token.
#[derive(Clone, Debug)]
pub struct KdaInputs {
    /// The query: `[batch, time, key_heads, key_size]`.
    pub q: Tensor<4>,
    /// The key: `[batch, time, key_heads, key_size]`.
    pub k: Tensor<4>,
    /// The value: `[batch, time, value_heads, value_size]`. `key_heads` divides `value_heads`, and consecutive value
    /// heads share a key head.
    pub v: Tensor<4>,
    /// The logarithm of each key channel's decay, at most 0: `[batch, time, value_heads, key_size]`.
    pub g: Tensor<4>,
    /// The strength of the write, from 0 to 2: `[batch, time, value_heads]`.
    pub beta: Tensor<3>,
}

/// Marks a [`Call`] of [`kda`].
#[derive(Clone, Debug)]
pub struct Kda {
    inputs: KdaInputs,
    options: DeltaOptions,
}

/// [Kimi Delta Attention](https://arxiv.org/abs/2510.26692): the gated delta rule with a decay for each key channel.
/// For each value head:
///
/// ```text
/// M = diag(exp(g)) M
/// M = M + beta k ⊗ (v − Mᵀk)
/// output = scale Mᵀq
/// ```
///
/// Tensor cores have kernels for it. The other paths run it in those of [`wkv7`](super::wkv7), in f32 or f64.
///
/// # Shapes
///
/// - output: `[batch, time, value_heads, value_size]`
/// - state: `[sequences, value_heads, key_size, value_size]`
pub fn kda(inputs: KdaInputs) -> Call<Kda, 4> {
    Call::new(Kda { inputs, options: DeltaOptions::default() }, check)
}

impl Call<Kda, 4> {
    /// Sets the output's scale, which is `1 / sqrt(key_size)` otherwise.
    pub fn with_scale(mut self, scale: impl Into<Option<f64>>) -> Self {
        self.op.options.scale = scale.into();
        self
    }

    /// First divides each query and key `x` by `sqrt(Σx² + epsilon)`.
    pub fn with_l2_norm(mut self, epsilon: impl Into<Option<f64>>) -> Self {
        self.op.options.l2_norm_epsilon = epsilon.into();
        self
    }
}

fn check(call: &Call<Kda, 4>) -> Result<Checked, Error> {
    let Kda { inputs: KdaInputs { q, k, v, g, beta }, options } = &call.op;
    let operation = |scale, l2_norm_epsilon| Operation::Kda { scale, l2_norm_epsilon };
    let (mut arguments, problem) = options.check(OP, operation, [q, k, v], call.documents.as_ref())?;
    let problem = Problem { key_heads: problem.value_heads, ..problem };
    arguments.wide("g", Some(g), &problem.dims(InputShape::Key))?;
    arguments.wide("beta", Some(beta), &problem.dims(InputShape::Gate))?;
    arguments.finish(KdaProblem(problem), call.state.as_ref())
}

/// A call once each value head has its own copy of the queries and keys, which decay differently in each.
pub(crate) struct KdaProblem(pub Problem);

impl KdaProblem {
    /// What this path's kernel computes. The inputs of `wkv7` are computed, and to round them would add errors that the
    /// call's own inputs do not have.
    fn kernel_on(&self, path: Path) -> Problem {
        let (own, wide) = (self.0.clone(), wide_dtype(self.0.dtype));
        match path {
            Path::TensorCore => own,
            Path::EmulatedTensorCore => Problem { dtype: wide, ..own },
            Path::Reference | Path::Cpu | Path::Portable => {
                Problem { operation: Operation::Wkv7 { min_log_decay: None }, dtype: wide, ..own }
            }
        }
    }
}

impl Plannable for KdaProblem {
    fn dtype(&self) -> DType {
        self.0.dtype
    }

    fn suits_tensor_cores(&self) -> bool {
        true
    }

    fn cpu(&self) -> Planned<FlexTensor> {
        self.kernel_on(Path::Cpu).cpu()
    }

    #[cfg(feature = "gpu")]
    fn portable(&self, device: &CubeDevice) -> Planned<CubeTensor> {
        self.kernel_on(Path::Portable).portable(device)
    }

    #[cfg(feature = "gpu")]
    fn chunked(&self, device: &CubeDevice, emulate: bool) -> Planned<CubeTensor> {
        self.kernel_on(if emulate { Path::EmulatedTensorCore } else { Path::TensorCore })
            .chunked(device, emulate)
    }
}

impl Stateful for KdaProblem {
    fn results(&self) -> [Spec; 2] {
        self.0.results()
    }

    fn is_widened_on(&self, path: Path) -> bool {
        self.kernel_on(path).dtype != self.dtype()
    }

    fn reference(&self, inputs: Vec<Option<DispatchTensor>>) -> [DispatchTensor; 2] {
        reference::recurrence(&self.0, inputs)
    }

    fn lowered(
        &self,
        path: Path,
        mut inputs: Vec<Option<DispatchTensor>>,
    ) -> Result<Vec<Option<DispatchTensor>>, Error> {
        if self.kernel_on(path).operation != self.0.operation {
            return self.as_wkv7(inputs);
        }
        for input in &mut inputs[..2] {
            let keys = Tensor::from_dispatch(input.take().expect("it is required"));
            *input = Some(repeat_heads(OP, keys, self.0.value_heads)?.into_dispatch());
        }
        Ok(inputs)
    }
}

impl KdaProblem {
    /// The inputs of `wkv7`, with `a = −exp(g) k`, and `beta k` as both `b` and the key.
    fn as_wkv7(&self, inputs: Vec<Option<DispatchTensor>>) -> Result<Vec<Option<DispatchTensor>>, Error> {
        let (Problem { sequences, value_heads, key_size, .. }, keys) =
            (&self.0, self.0.dims(InputShape::Key));
        let Options { scale, l2_norm_epsilon, .. } = self.0.operation.options();
        let [q, k, v, g, beta, state] = <[_; 6]>::try_from(inputs).expect("the check listed six");
        let [q, k, g] = [q, k, g]
            .map(|x| zero_padding(Tensor::<4>::from_dispatch(x.expect("it is required")), sequences));
        let beta = zero_padding(Tensor::<3>::from_dispatch(beta.expect("it is required")), sequences);
        let (q, k) = (repeat_heads(OP, q, *value_heads)?, repeat_heads(OP, k, *value_heads)?);

        let formula = Formula::new(OP, sequences.clone(), g.device(), g.dtype(), None).in_groups(*key_size);
        let (dtype, wide) = (q.dtype(), g.dtype());
        let [q, k, g] = [q, k, g].map(|x| formula.tokens(x.flatten(2, 3)));
        let [q, k] = [q, k]
            .map(|x| l2_norm_epsilon.map_or(x, |epsilon| x * (x.square().sum() + epsilon).inverse_root()));
        let [r, written, a] = [q * scale, k * formula.groups(beta), -(k * g.exp())].map(|x| x.stored(dtype));
        // The formula hands on `g`, and `written` twice, so that its backward adds up their gradients.
        let vectors = formula.run([r, g.stored(wide), written, a, written])?;
        let [r, w, k, a, b] =
            vectors.map(|x| Some(x.reshape([keys[0], keys[1], keys[2], keys[3]]).into_dispatch()));
        Ok(vec![r, w, k, v, a, b, state])
    }
}
