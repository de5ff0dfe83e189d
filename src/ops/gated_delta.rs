use burn::tensor::Tensor;
use kernels::recurrence::{Operation, Problem};

use super::{Call, HeadMapping, arguments::Checked, delta_rule::DeltaOptions};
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
    options: DeltaOptions,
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
        GatedDelta { inputs, options: DeltaOptions::default(), head_mapping: HeadMapping::default() },
        check,
    )
}

impl Call<GatedDelta, 4> {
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

    /// Sets which key head each value head reads.
    pub fn with_head_mapping(mut self, mapping: HeadMapping) -> Self {
        self.op.head_mapping = mapping;
        self
    }
}

fn check(call: &Call<GatedDelta, 4>) -> Result<Checked, Error> {
    let GatedDelta { inputs: GatedDeltaInputs { q, k, v, g, beta }, options, head_mapping } = &call.op;
    let operation = |scale, l2_norm_epsilon| Operation::GatedDelta { scale, l2_norm_epsilon };
    let (mut arguments, problem) = options.check(OP, operation, [q, k, v], call.documents.as_ref())?;
    let problem = Problem { head_mapping: *head_mapping, ..problem };
    arguments.described(&problem, Some(g))?;
    arguments.described(&problem, Some(beta))?;
    arguments.finish(problem, call.state.as_ref())
}
