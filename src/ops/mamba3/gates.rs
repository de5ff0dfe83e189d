//! The gates that every kernel takes.

use std::f64::consts::PI;

use burn::tensor::Tensor;

use super::OP;
use crate::{
    Error,
    ops::{Formula, Sequences, zero_padding},
};

pub(super) struct Gates {
    pub dt: Tensor<3>,
    /// `λ dt`
    pub own: Tensor<3>,
    /// `(1 − λ) dt`
    pub earlier: Tensor<3>,
    /// `π tanh(theta)`
    pub rates: Tensor<3>,
}

impl Gates {
    pub fn new(sequences: &Sequences, inputs: [Tensor<3>; 3]) -> Result<Self, Error> {
        let [dt, trap, theta] = inputs.map(|x| zero_padding(x, sequences));
        let wide = dt.dtype();
        let new_formula = || Formula::new(OP, sequences.clone(), dt.device(), wide, None).in_groups(1);

        let formula = new_formula();
        let [rates] = formula.run([(formula.tokens(theta).tanh() * PI).stored(wide)])?;
        let formula = new_formula();
        let (step, trap) = (formula.tokens(dt.clone()), formula.tokens(trap));
        let [own, earlier] = formula.run([trap, -trap].map(|logit| (logit.sigmoid() * step).stored(wide)))?;
        Ok(Self { dt, own, earlier, rates })
    }
}
