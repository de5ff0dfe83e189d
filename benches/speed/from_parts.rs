//! A gated delta net as a user would write it. A benchmark is outside the crate, so it has only the public parts.

use burn::{
    module::{Module, Param},
    nn::Linear,
    tensor::{Device, Tensor},
};
use burn_recurrent::{
    Error,
    blocks::parts::{Fill, Init, Norm, Setup, ShortConv, join_heads},
    ops::{GatedDeltaInputs, gated_delta},
};

const HEAD_SIZE: usize = 128;

#[derive(Module, Debug)]
pub struct UsersGatedDeltaNet {
    qkv: Linear,
    conv: ShortConv,
    step: Linear,
    step_bias: Param<Tensor<1>>,
    log_decay_rate: Param<Tensor<1>>,
    beta: Linear,
    gate: Linear,
    norm: Norm,
    output: Linear,
}

impl UsersGatedDeltaNet {
    pub fn new(width: usize, device: &Device) -> Self {
        let (init, heads, fill) = (&mut Init::seeded(0, device), width / HEAD_SIZE, Fill::Normal(0.02));
        Self {
            qkv: init.linear(width, 3 * width, fill),
            conv: ShortConv::new(init, 3 * width, 4, false, fill),
            step: init.linear(width, heads, fill),
            step_bias: init.step_biases(heads),
            log_decay_rate: init.log_decay_rates(heads, 0.0),
            beta: init.linear(width, heads, fill),
            gate: init.linear(width, width, fill),
            norm: Norm::rms(init, HEAD_SIZE, HEAD_SIZE, 1e-6),
            output: init.linear(width, width, fill),
        }
    }

    pub fn forward(&self, x: Tensor<3>) -> Result<Tensor<3>, Error> {
        let width = x.dims()[2];
        let pass = Setup::new("UsersGatedDeltaNet", width, self.step_bias.device()).begin(&x, None)?;
        let [qkv, gate, step, beta] =
            pass.project_each(x, [&self.qkv, &self.gate, &self.step, &self.beta])?;
        let ([q, k, v], _) =
            self.conv.forward_and_keep(&pass, qkv, None, [(width / HEAD_SIZE, HEAD_SIZE); 3])?;

        let formula = pass.formula();
        let step = (formula.tokens(step) + formula.weights(self.step_bias.val())).softplus();
        let g = step * -formula.weights(self.log_decay_rate.val()).exp();
        let [g, beta] =
            formula.run([g, formula.tokens(beta).sigmoid()].map(|x| x.stored(pass.wide_dtype())))?;
        let (o, _) =
            pass.recurrence(gated_delta(GatedDeltaInputs { q, k, v, g, beta }).with_l2_norm(1e-6)).run()?;

        let formula = self.norm.formula(&pass);
        let gated = self.norm.of(&formula, formula.tokens(join_heads(o))) * formula.tokens(gate).silu();
        let [gated] = formula.run([gated.stored(pass.product_dtype())])?;
        Ok(pass.output(pass.project(gated, &self.output)?))
    }
}
