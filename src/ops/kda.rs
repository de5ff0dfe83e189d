use burn::{
    backend::{DispatchTensor, flex::FlexTensor},
    tensor::{DType, Tensor},
};
#[cfg(feature = "gpu")]
use burn_cubecl::{CubeDevice, tensor::CubeTensor};
use kernels::{
    common::{Planned, Spec},
    recurrence::{InputShape, Operation, Problem},
};

use super::{
    Call, Formula, HeadMapping, Path, Plannable,
    arguments::{Arguments, Checked},
    gated_delta::check_options,
    lowered::Lowered,
    reference, repeat_heads,
    stateful::Stateful,
    zero_padding,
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
    scale: Option<f64>,
    l2_norm_epsilon: Option<f64>,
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
/// It runs in the kernels of [`wkv7`](super::wkv7), and has their limits.
///
/// # Shapes
///
/// - output: `[batch, time, value_heads, value_size]`
/// - state: `[sequences, value_heads, key_size, value_size]`
pub fn kda(inputs: KdaInputs) -> Call<Kda, 4> {
    Call::new(Kda { inputs, scale: None, l2_norm_epsilon: None }, check)
}

impl Call<Kda, 4> {
    /// Sets the output's scale, which is `1 / sqrt(key_size)` otherwise.
    pub fn with_scale(mut self, scale: impl Into<Option<f64>>) -> Self {
        self.op.scale = scale.into();
        self
    }

    /// First divides each query and key `x` by `sqrt(Σx² + epsilon)`.
    pub fn with_l2_norm(mut self, epsilon: impl Into<Option<f64>>) -> Self {
        self.op.l2_norm_epsilon = epsilon.into();
        self
    }
}

fn check(call: &Call<Kda, 4>) -> Result<Checked, Error> {
    let &Kda { inputs: KdaInputs { ref q, ref k, ref v, ref g, ref beta }, scale, l2_norm_epsilon } =
        &call.op;
    check_options(OP, scale, l2_norm_epsilon)?;
    let mut arguments = Arguments::new(OP, "q", q, call.documents.as_ref())?;
    let ([_, _, key_heads, key_size], [_, _, heads, value_size]) = (q.dims(), v.dims());
    arguments.heads(("q", [key_heads, key_size]), ("v", [heads, value_size]))?;
    let low_rank = Problem {
        operation: Operation::Wkv7 { min_log_decay: None },
        sequences: arguments.sequences(),
        key_heads: heads,
        value_heads: heads,
        head_mapping: HeadMapping::Consecutive,
        key_size,
        value_size,
        dtype: arguments.dtype(),
    };
    arguments.activation("q", q, q.dims())?;
    arguments.activation("k", k, q.dims())?;
    arguments.activation("v", v, low_rank.dims(InputShape::Value))?;
    arguments.wide("g", Some(g), &low_rank.dims(InputShape::Key))?;
    arguments.wide("beta", Some(beta), &low_rank.dims(InputShape::Gate))?;
    let scale = scale.unwrap_or((key_size as f64).powf(-0.5));
    arguments.finish(AsWkv7 { low_rank: Lowered(low_rank), scale, l2_norm_epsilon }, call.state.as_ref())
}

/// The call as one of `wkv7`, with `a = −exp(g) k`, and `beta k` as both `b` and the key.
struct AsWkv7 {
    low_rank: Lowered,
    scale: f64,
    l2_norm_epsilon: Option<f64>,
}

impl Plannable for AsWkv7 {
    fn dtype(&self) -> DType {
        self.low_rank.dtype()
    }

    fn suits_tensor_cores(&self) -> bool {
        self.low_rank.suits_tensor_cores()
    }

    fn cpu(&self) -> Planned<FlexTensor> {
        self.low_rank.cpu()
    }

    #[cfg(feature = "gpu")]
    fn portable(&self, device: &CubeDevice) -> Planned<CubeTensor> {
        self.low_rank.portable(device)
    }

    #[cfg(feature = "gpu")]
    fn chunked(&self, device: &CubeDevice, emulate: bool) -> Planned<CubeTensor> {
        self.low_rank.chunked(device, emulate)
    }
}

impl Stateful for AsWkv7 {
    fn results(&self) -> [Spec; 2] {
        self.low_rank.0.results()
    }

    fn is_widened_on(&self, path: Path) -> bool {
        self.low_rank.on(path).dtype != self.dtype()
    }

    fn reference(&self, inputs: Vec<Option<DispatchTensor>>) -> [DispatchTensor; 2] {
        reference::kda(&self.low_rank.0, self.scale, self.l2_norm_epsilon, inputs)
    }

    fn lowered(&self, inputs: Vec<Option<DispatchTensor>>) -> Result<Vec<Option<DispatchTensor>>, Error> {
        let (Problem { sequences, value_heads, key_size, .. }, keys) =
            (&self.low_rank.0, self.low_rank.0.dims(InputShape::Key));
        let [q, k, v, g, beta, state] = <[_; 6]>::try_from(inputs).expect("the check listed six");
        let [q, k, g] = [q, k, g]
            .map(|x| zero_padding(Tensor::<4>::from_dispatch(x.expect("it is required")), sequences));
        let beta = zero_padding(Tensor::<3>::from_dispatch(beta.expect("it is required")), sequences);
        let (q, k) = (repeat_heads(OP, q, *value_heads)?, repeat_heads(OP, k, *value_heads)?);

        let formula = Formula::new(OP, sequences.clone(), g.device(), g.dtype(), None).in_groups(*key_size);
        let (dtype, wide) = (q.dtype(), g.dtype());
        let [q, k, g] = [q, k, g].map(|x| formula.tokens(x.flatten(2, 3)));
        let [q, k] = [q, k].map(|x| {
            self.l2_norm_epsilon.map_or(x, |epsilon| x * (x.square().sum() + epsilon).inverse_root())
        });
        let [r, written, a] =
            [q * self.scale, k * formula.groups(beta), -(k * g.exp())].map(|x| x.stored(dtype));
        // The formula hands on `g`, and `written` twice, so that its backward adds up their gradients.
        let vectors = formula.run([r, g.stored(wide), written, a, written])?;
        let [r, w, k, a, b] =
            vectors.map(|x| Some(x.reshape([keys[0], keys[1], keys[2], keys[3]]).into_dispatch()));
        Ok(vec![r, w, k, v, a, b, state])
    }
}
