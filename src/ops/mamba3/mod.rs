#[cfg(feature = "gpu")]
mod fused;
mod gates;
mod lowering;
mod problem;

use burn::tensor::{DType, Device, Tensor};
use kernels::{
    common::wide_dtype,
    recurrence::{InputShape, Operation, Problem},
};

pub(crate) use self::problem::Mamba3Problem;
use super::{
    HeadMapping, Path, Plan,
    arguments::Arguments,
    cast,
    plan::{self, warn_of_fallback},
    reference,
};
use crate::{Documents, Error};

const OP: &str = "mamba3";

/// The tensors that [`mamba3`] needs.
#[derive(Clone, Debug)]
pub struct Mamba3Inputs {
    /// The input: `[batch, time, heads, head_size]`.
    pub x: Tensor<4>,
    /// The logarithm of the decay, at most 0: `[batch, time, heads]`. In the paper it is `dt A`.
    pub g: Tensor<3>,
    /// The step size, at least 0: `[batch, time, heads]`.
    pub dt: Tensor<3>,
    /// The logit of the trapezoidal rule's `λ`: `[batch, time, heads]`.
    pub trap: Tensor<3>,
    /// What sets each angle's speed, before `tanh`: `[batch, time, angles]`, with at most `state_size / 2` angles.
    pub theta: Tensor<3>,
    /// `B`, which writes the state: `[batch, time, groups, state_size]`. `groups` divides `heads`,
    /// and consecutive heads share a group.
    pub b: Tensor<4>,
    /// `C`, which reads the state: `[batch, time, groups, state_size]`.
    pub c: Tensor<4>,
    /// What each head adds to `B`: `[heads, state_size]`.
    pub b_bias: Tensor<2>,
    /// What each head adds to `C`: `[heads, state_size]`.
    pub c_bias: Tensor<2>,
}

/// What [`mamba3`] remembers of each sequence. An absent part stands for zeros, and a final state has all four.
#[derive(Clone, Debug, Default)]
pub struct Mamba3State {
    /// `M`: `[sequences, heads, head_size, state_size]`.
    pub recurrent: Option<Tensor<4>>,
    /// `φ`, from 0 to 2π after any token: `[sequences, heads, angles]`.
    pub angle: Option<Tensor<3>>,
    /// The last token's `k`: `[sequences, heads, state_size]`.
    pub key: Option<Tensor<3>>,
    /// The last token's `x`: `[sequences, heads, head_size]`.
    pub value: Option<Tensor<3>>,
}

impl Mamba3State {
    /// A final state from its angles, key and value. As with every op, all results are under autodiff if any input is.
    fn whole(recurrent: Tensor<4>, parts: [Tensor<3>; 3]) -> Self {
        let [angle, key, value] =
            parts.map(|part| Some(if recurrent.is_autodiff() { part.autodiff() } else { part }));
        Self { recurrent: Some(recurrent), angle, key, value }
    }
}

/// A call of [`mamba3`] that is being put together. It is a [`Call`](super::Call) with a state of four parts.
#[derive(Clone, Debug)]
#[must_use = "a call does nothing until it is run"]
pub struct Mamba3Call {
    inputs: Mamba3Inputs,
    skip: Option<Tensor<1>>,
    state: Mamba3State,
    documents: Option<Documents>,
    path: Option<Path>,
}

/// The recurrence of [Mamba-3](https://arxiv.org/abs/2603.15569) in its SISO form. For each head, where `rotate` turns
/// channels `2i` and `2i + 1` by angle `i`:
///
/// ```text
/// φ = φ + π tanh(theta) dt
/// k = rotate(B + b_bias, φ)
/// q = rotate(C + c_bias, φ)
/// λ = σ(trap)
/// M = exp(g) (M + (1 − λ) dt x_last ⊗ k_last) + λ dt x ⊗ k
/// output = M q + D x
/// ```
///
/// `x`, `B` and `C` have one dtype, which the output gets. The others may also be f32.
///
/// # Shapes
///
/// - output: `[batch, time, heads, head_size]`
/// - state: see [`Mamba3State`]
pub fn mamba3(inputs: Mamba3Inputs) -> Mamba3Call {
    Mamba3Call { inputs, skip: None, state: Mamba3State::default(), documents: None, path: None }
}

impl Mamba3Call {
    /// Sets `D`, the `[heads]` weights of the skip connection, which are zero otherwise.
    pub fn with_skip(self, skip: impl Into<Option<Tensor<1>>>) -> Self {
        Self { skip: skip.into(), ..self }
    }

    /// Starts from this state, with one row for each sequence, in place of zeros.
    pub fn with_state(self, state: impl Into<Option<Mamba3State>>) -> Self {
        Self { state: state.into().unwrap_or_default(), ..self }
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
        plan::plan_ahead(OP, &self.check()?, &self.device(), self.path)
    }

    /// Checks the arguments and returns the output and the final state.
    ///
    /// If a faster path was passed over, a warning says why through the `log` crate, once.
    pub fn run(self) -> Result<(Tensor<4>, Mamba3State), Error> {
        let checked = self.check()?;
        let (plan, kernel) = plan::choose(OP, &checked, &self.device(), self.path)?;
        warn_of_fallback(OP, &plan);
        let problem = checked.on(plan.path());
        let Self { inputs, skip, state, .. } = self.cast(problem.dtype, wide_dtype(problem.dtype));
        let (output, state) = match kernel {
            #[cfg(feature = "gpu")]
            Some(kernel) if checked.is_fused(plan.path()) => {
                fused::run(&problem, kernel, inputs, skip, state)?
            }
            Some(kernel) => lowering::run(&problem, kernel, inputs, skip, state)?,
            None => reference::mamba3(&problem, inputs, skip, state),
        };
        Ok((cast(output, checked.linear.dtype), state))
    }

    fn device(&self) -> Device {
        self.inputs.x.device().without_autodiff()
    }

    fn check(&self) -> Result<Mamba3Problem, Error> {
        let Mamba3Inputs { x, g, dt, trap, theta, b, c, b_bias, c_bias } = &self.inputs;
        let mut arguments = Arguments::new(OP, "x", x, self.documents.as_ref())?;
        let ([batch, time, heads, head_size], [_, _, groups, size], angles) =
            (x.dims(), b.dims(), theta.dims()[2]);
        arguments.heads(("b", [groups, size]), ("x", [heads, head_size]))?;
        if !(1..=size / 2).contains(&angles) {
            let needed = format!("1 to {}, half of the state's size", size / 2);
            return Err(Error::invalid(OP, "theta", format!("has {angles} angles"), needed));
        }
        let problem = Problem {
            operation: Operation::GatedLinear,
            sequences: arguments.sequences(),
            key_heads: groups,
            value_heads: heads,
            head_mapping: HeadMapping::Consecutive,
            key_size: size,
            value_size: head_size,
            dtype: arguments.dtype(),
        };
        for (name, gate) in [("g", g), ("dt", dt), ("trap", trap)] {
            arguments.wide(name, Some(gate), &problem.dims(InputShape::Gate))?;
        }
        arguments.wide("theta", Some(theta), &[batch, time, angles])?;
        for ([name, bias_name], vectors, bias) in [(["b", "b_bias"], b, b_bias), (["c", "c_bias"], c, c_bias)]
        {
            arguments.activation(name, vectors, [batch, time, groups, size])?;
            arguments.wide(bias_name, Some(bias), &[heads, size])?;
        }
        arguments.wide("skip", self.skip.as_ref(), &[heads])?;
        let Mamba3State { recurrent, angle, key, value } = &self.state;
        arguments.wide("state.recurrent", recurrent.as_ref(), &problem.state().shape)?;
        for (name, part, width) in
            [("state.angle", angle, angles), ("state.key", key, size), ("state.value", value, head_size)]
        {
            arguments.wide(name, part.as_ref(), &[problem.sequences.count(), heads, width])?;
        }
        Ok(Mamba3Problem { linear: problem, angles })
    }

    /// `x`, `B` and `C` become `narrow`, and all else `wide`.
    fn cast(self, narrow: DType, wide: DType) -> Self {
        let Mamba3Inputs { x, g, dt, trap, theta, b, c, b_bias, c_bias } = self.inputs;
        let ([x, b, c], [b_bias, c_bias]) =
            ([x, b, c].map(|x| cast(x, narrow)), [b_bias, c_bias].map(|x| cast(x, wide)));
        let [g, dt, trap, theta] = [g, dt, trap, theta].map(|x| cast(x, wide));
        let Mamba3State { recurrent, angle, key, value } = self.state;
        let [angle, key, value] = [angle, key, value].map(|part| part.map(|x| cast(x, wide)));
        Self {
            inputs: Mamba3Inputs { x, g, dt, trap, theta, b, c, b_bias, c_bias },
            skip: self.skip.map(|x| cast(x, wide)),
            state: Mamba3State { recurrent: recurrent.map(|x| cast(x, wide)), angle, key, value },
            ..self
        }
    }
}
