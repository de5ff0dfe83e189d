//! What the attention blocks share.

use burn::tensor::Tensor;
use kernels::attention::{Problem, Spans};

use super::parts::{Limits, Norm, Pass};
use crate::{Error, ops::Plan};

#[derive(Clone, Copy)]
pub(super) struct Heads {
    pub queries: usize,
    pub keys: usize,
    pub size: usize,
}

impl Heads {
    /// The query heads cover `width` unless set, and there are as many key heads unless set.
    pub fn new(width: usize, queries: Option<usize>, keys: Option<usize>, size: usize) -> Self {
        let queries = queries.unwrap_or(width.div_ceil(size.max(1)));
        Self { queries, keys: keys.unwrap_or(queries), size }
    }

    pub fn validate(self, limits: Limits) -> Result<(), Error> {
        limits.key_size("head_size", self.size)?;
        limits.size("query_heads", self.queries)?;
        limits.divides("key_heads", self.keys, self.queries, "`query_heads`")?;
        limits.size("query_heads × head_size", self.queries * self.size)
    }

    /// The channels of the keys, and of the queries.
    pub fn channels(self) -> [usize; 2] {
        [self.keys, self.queries].map(|heads| heads * self.size)
    }

    /// Refuses whatever part of a block's pass the device or the path cannot run.
    pub fn plan(self, pass: &Pass, width: usize, spans: Spans) -> Result<Plan, Error> {
        let Self { queries: query_heads, keys: key_heads, size } = self;
        let plan = pass.plan(&Problem {
            spans,
            query_heads,
            key_heads,
            size,
            scale: 1.0,
            dtype: pass.product_dtype(),
        })?;
        // No projection is wider than that of the queries.
        pass.check_products([[width, query_heads * size]])?;
        Ok(plan)
    }
}

/// The norm of the queries or the keys, in the products' dtype.
pub(super) fn normalised(pass: &Pass, norm: &Norm, x: Tensor<3>) -> Result<Tensor<3>, Error> {
    let formula = norm.formula(pass);
    let [normal] = formula.run([norm.of(&formula, formula.tokens(x)).stored(pass.product_dtype())])?;
    Ok(normal)
}

pub(super) fn validate_rope_theta(limits: Limits, theta: f64) -> Result<(), Error> {
    limits.require("rope_theta", theta, theta >= 1.0 && theta.is_finite(), || {
        "to be finite and at least 1".into()
    })
}
