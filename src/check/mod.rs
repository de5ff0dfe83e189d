//! Checks a [`Block`]'s gradients, yours included: against finite differences, and against its reference.
//!
//! ```
//! use burn::tensor::{DType, Device, Distribution, Tensor};
//! use burn_recurrent::{Documents, blocks::Mamba2Config, check::GradientCheck};
//!
//! let device = Device::flex();
//! let block = Mamba2Config::new(8).with_head_size(4).with_state_size(4).init(&device);
//! let x = Tensor::random([1, 6, 8], Distribution::Normal(0.0, 1.0), (&device, DType::F64));
//! let check = GradientCheck::new().with_documents(Documents::from_lengths(&[2, 4])?);
//!
//! let report = check.finite_differences(&block, x.clone())?;
//! assert!(report.passed(), "{report}");
//! let report = check.against_reference(&block, x)?;
//! assert!(report.passed(), "{report}");
//! # Ok::<(), burn_recurrent::Error>(())
//! ```

mod report;
mod trial;
mod values;

use std::iter::zip;

use burn::tensor::{DType, Device, Tensor};
use rand::{SeedableRng, rngs::StdRng};

pub use self::report::GradientReport;
use self::{trial::Trial, values::Values};
use crate::{Documents, Error, blocks::Block};

const NAME: &str = "GradientCheck";
/// How many roundings of each output a difference of two losses is forgiven.
const ROUNDINGS: f64 = 4.0;
/// A tensor whose values are all below this is judged by its absolute error.
const LEAST_SCALE: f64 = 1e-3;

/// The settings of a check.
///
/// A check calls the block twice on `x`: afresh, and from the state that such a call ends in. Its loss is a
/// random weighting of both outputs and both final states. So it covers the gradient of `x`, of every weight
/// and of each part of a start state. The block must be deterministic, and is left as it was.
///
/// It runs on the device of `x`, where the block must be too. If `x` is f64, so are the weights.
#[derive(Clone, Debug)]
pub struct GradientCheck {
    documents: Option<Documents>,
    seed: u64,
    weight_noise: f64,
    tolerance: Option<f64>,
}

impl Default for GradientCheck {
    fn default() -> Self {
        Self { documents: None, seed: 0, weight_noise: 0.1, tolerance: None }
    }
}

impl GradientCheck {
    /// The default settings.
    pub fn new() -> Self {
        Self::default()
    }

    /// Cuts `x` into these documents. Outputs at padding are left out.
    pub fn with_documents(self, documents: Documents) -> Self {
        Self { documents: Some(documents), ..self }
    }

    /// Chooses the random numbers. The default is 0.
    pub fn with_seed(self, seed: u64) -> Self {
        Self { seed, ..self }
    }

    /// Sets the deviation of the noise that is added to each weight, since a weight that starts at zero
    /// would hide the gradients before it. The default is 0.1.
    pub fn with_weight_noise(self, weight_noise: f64) -> Self {
        Self { weight_noise, ..self }
    }

    /// Sets the largest error that passes, in place of the default for the dtype of `x`. A block that
    /// computes in bf16 from an f32 input needs this.
    pub fn with_tolerance(self, tolerance: f64) -> Self {
        Self { tolerance: Some(tolerance), ..self }
    }

    /// Checks that the backward is the derivative of the forward, by moving each tensor alone along a random
    /// direction. An error is the difference of the two slopes, relative to a typical direction's slope.
    ///
    /// The default tolerance is 1e-6 in f64 and 1e-2 in f32. Half precision is too coarse, and is refused.
    pub fn finite_differences<B: Block>(&self, block: &B, x: Tensor<3>) -> Result<GradientReport, Error> {
        let (step, epsilon, tolerance) = match x.dtype() {
            DType::F64 => (1e-6, f64::EPSILON, 1e-6),
            DType::F32 => (5e-3, f32::EPSILON.into(), 1e-2),
            other => return Err(Error::invalid(NAME, "x", format!("is {}", other.name()), "f64 or f32")),
        };
        let (trial, mut rng) = self.prepare(block, x)?;
        let (outputs, gradients) = trial.differentiate()?;
        let size = outputs.iter().map(|output| output.dot(output)).sum::<f64>().sqrt();
        let rounding = ROUNDINGS * epsilon * size / step;

        let mut errors = Vec::new();
        for (index, gradient) in gradients.iter().enumerate() {
            let deviation = trial.inputs[index].root_mean_square().max(LEAST_SCALE);
            let direction = gradient.noise(deviation, &mut rng);
            let loss = |distance| trial.moved(index, distance, &direction).loss();
            let measured = (loss(step)? - loss(-step)?) / (2.0 * step);
            let gap = (measured - gradient.dot(&direction)).abs();
            let typical = (gradient.dot(gradient).sqrt() * deviation).max(measured.abs());
            errors.push((gradient.name.clone(), if gap <= rounding { 0.0 } else { gap / typical }));
        }
        Ok(GradientReport::new(errors, self.tolerance.unwrap_or(tolerance)))
    }

    /// Compares every output and gradient with those of [`Block::into_reference`], on the CPU in f64. An error
    /// is that of a tensor's worst element, relative to its largest.
    ///
    /// The default tolerance is 1e-9 in f64, 1e-4 in f32 and 0.05 in half precision.
    pub fn against_reference<B: Block>(&self, block: &B, x: Tensor<3>) -> Result<GradientReport, Error> {
        let tolerance = match x.dtype() {
            DType::F64 => 1e-9,
            DType::F32 => 1e-4,
            _ => 0.05,
        };
        let Some(reference) = block.clone().into_reference() else {
            return Err(Error::invalid(
                NAME,
                "block",
                "has no reference",
                "one from `Block::into_reference`",
            ));
        };
        let (trial, _) = self.prepare(block, x)?;
        let reference = trial.for_block(reference, &Device::flex(), DType::F64);
        let [got, want] = [trial.differentiate()?, reference.differentiate()?]
            .map(|(outputs, gradients)| outputs.into_iter().chain(gradients));
        let error = |(got, want): (Values, Values)| {
            (got.name.clone(), got.plus(-1.0, &want).largest() / want.largest().max(LEAST_SCALE))
        };
        Ok(GradientReport::new(zip(got, want).map(error).collect(), self.tolerance.unwrap_or(tolerance)))
    }

    fn prepare<B: Block>(&self, block: &B, x: Tensor<3>) -> Result<(Trial<'_, B>, StdRng), Error> {
        for (name, value) in
            [("weight_noise", self.weight_noise), ("tolerance", self.tolerance.unwrap_or(0.0))]
        {
            if !(value.is_finite() && value >= 0.0) {
                return Err(Error::invalid(NAME, name, format!("is {value}"), "to be finite and at least 0"));
            }
        }
        let mut rng = StdRng::seed_from_u64(self.seed);
        Ok((Trial::new(block.clone(), x, self.documents.as_ref(), self.weight_noise, &mut rng)?, rng))
    }
}
