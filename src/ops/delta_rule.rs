//! What the gated delta rule and KDA share: all but the shape of their decay.

use burn::tensor::Tensor;
use kernels::recurrence::{Operation, Problem};

use super::{HeadMapping, arguments::Arguments};
use crate::{Documents, Error};

#[derive(Clone, Copy, Debug, Default)]
pub(super) struct DeltaOptions {
    pub scale: Option<f64>,
    pub l2_norm_epsilon: Option<f64>,
}

impl DeltaOptions {
    /// Checks the options and the first three arguments. `operation` is given the scale and the epsilon.
    pub fn check(
        self,
        op: &'static str,
        operation: fn(f64, Option<f64>) -> Operation,
        [q, k, v]: [&Tensor<4>; 3],
        documents: Option<&Documents>,
    ) -> Result<(Arguments, Problem), Error> {
        let Self { scale, l2_norm_epsilon } = self;
        if let Some(scale) = scale.filter(|&scale| !(scale as f32).is_finite()) {
            return Err(Error::invalid(op, "scale", format!("is {scale}"), "to be finite in f32"));
        }
        if let Some(epsilon) =
            l2_norm_epsilon.filter(|&epsilon| epsilon <= 0.0 || !(epsilon as f32).is_normal())
        {
            return Err(Error::invalid(
                op,
                "l2_norm",
                format!("has epsilon {epsilon:?}"),
                "one that is positive and finite in f32",
            ));
        }
        let mut arguments = Arguments::new(op, "q", q, documents)?;
        let ([_, _, key_heads, key_size], [_, _, value_heads, value_size]) = (q.dims(), v.dims());
        arguments.heads(("q", [key_heads, key_size]), ("v", [value_heads, value_size]))?;
        let problem = Problem {
            operation: operation(scale.unwrap_or((key_size as f64).powf(-0.5)), l2_norm_epsilon),
            sequences: arguments.sequences(),
            key_heads,
            value_heads,
            head_mapping: HeadMapping::Consecutive,
            key_size,
            value_size,
            dtype: arguments.dtype(),
        };
        [q, k, v].into_iter().try_for_each(|tensor| arguments.described(&problem, Some(tensor)))?;
        Ok((arguments, problem))
    }
}
