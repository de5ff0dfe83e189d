use burn::tensor::Tensor;
use kernels::recurrence::{Operation, Problem};

use super::{
    Call, HeadMapping,
    arguments::{Arguments, Checked},
};
use crate::Error;

const OP: &str = "gated_delta";

/// The tensors that [`gated_delta`] reads at each token.
#[derive(Clone, Debug)]
pub struct GatedDeltaInputs {
    /// The query: `[batch, time, key_heads, key_size]`.
    pub q: Tensor<4>,
    /// The key: `[batch, time, key_heads, key_size]`.
    pub k: Tensor<4>,
    /// The value: `[batch, time, value_heads, value_size]`. `key_heads` divides `value_heads`.
    pub v: Tensor<4>,
    /// The logarithm of the decay, at most 0: `[batch, time, value_heads]`.
    pub g: Tensor<3>,
    /// The strength of the write, from 0 to 2: `[batch, time, value_heads]`.
    pub beta: Tensor<3>,
}

/// Marks a [`Call`] of [`gated_delta`].
#[derive(Clone, Debug)]
pub struct GatedDelta {
    inputs: GatedDeltaInputs,
    scale: Option<f64>,
    l2_norm_epsilon: Option<f64>,
    head_mapping: HeadMapping,
}

/// The [gated delta rule](https://arxiv.org/abs/2412.06464). For each value head:
///
/// ```text
/// M = exp(g) M
/// M = M + beta k ⊗ (v − Mᵀk)
/// output = scale Mᵀq
/// ```
///
/// # Shapes
///
/// - output: `[batch, time, value_heads, value_size]`
/// - state: `[sequences, value_heads, key_size, value_size]`
pub fn gated_delta(inputs: GatedDeltaInputs) -> Call<GatedDelta, 4> {
    Call::new(
        GatedDelta { inputs, scale: None, l2_norm_epsilon: None, head_mapping: HeadMapping::default() },
        check,
    )
}

impl Call<GatedDelta, 4> {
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

    /// Sets which key head each value head reads.
    pub fn with_head_mapping(mut self, mapping: HeadMapping) -> Self {
        self.op.head_mapping = mapping;
        self
    }
}

fn check(call: &Call<GatedDelta, 4>) -> Result<Checked, Error> {
    let GatedDelta { inputs: GatedDeltaInputs { q, k, v, g, beta }, scale, l2_norm_epsilon, head_mapping } =
        &call.op;
    check_options(OP, *scale, *l2_norm_epsilon)?;
    let mut arguments = Arguments::new(OP, "q", q, call.documents.as_ref())?;
    let [_, _, key_heads, key_size] = q.dims();
    let [_, _, value_heads, value_size] = v.dims();
    arguments.heads(("q", [key_heads, key_size]), ("v", [value_heads, value_size]))?;
    let scale = scale.unwrap_or((key_size as f64).powf(-0.5));
    let problem = Problem {
        operation: Operation::GatedDelta { scale, l2_norm_epsilon: *l2_norm_epsilon },
        sequences: arguments.sequences(),
        key_heads,
        value_heads,
        head_mapping: *head_mapping,
        key_size,
        value_size,
        dtype: arguments.dtype(),
    };
    arguments.described(&problem, Some(q))?;
    arguments.described(&problem, Some(k))?;
    arguments.described(&problem, Some(v))?;
    arguments.described(&problem, Some(g))?;
    arguments.described(&problem, Some(beta))?;
    arguments.finish(problem, call.state.as_ref())
}

/// Checks the options that the delta rules share.
pub(super) fn check_options(
    op: &'static str,
    scale: Option<f64>,
    l2_norm_epsilon: Option<f64>,
) -> Result<(), Error> {
    if let Some(scale) = scale.filter(|&scale| !(scale as f32).is_finite()) {
        return Err(Error::invalid(op, "scale", format!("is {scale}"), "to be finite in f32"));
    }
    if let Some(epsilon) = l2_norm_epsilon.filter(|&epsilon| epsilon <= 0.0 || !(epsilon as f32).is_normal())
    {
        return Err(Error::invalid(
            op,
            "l2_norm",
            format!("has epsilon {epsilon:?}"),
            "one that is positive and finite in f32",
        ));
    }
    Ok(())
}
