use std::iter::zip;

use burn::tensor::{DType, Device, Tensor};
use rand::{SeedableRng, rngs::StdRng};

use super::{
    GradientReport,
    report::Line,
    slope::Differences,
    subject::{Settings, Subject},
    trial::Trial,
    values::{Values, least_scale},
};
use crate::{Documents, Error, blocks::Block};

const NAME: &str = "GradientCheck";
/// How many sets of weights finite differences try on a gradient that they cannot judge. One set may lie on a
/// kink, or give a gradient that all but cancels.
const DRAWS: usize = 4;
/// A tensor whose values are all below this is judged by its absolute error, unless the others are as small.
const LEAST_SCALE: f64 = 1e-3;

/// The settings of a check of a block's gradients.
///
/// A check calls the block twice on `x`: afresh, and from the state that such a call ends in. Its loss is a
/// random weighting of both outputs and both final states. So it covers the gradient of `x`, of every weight
/// and of each part of a start state. [The module](super) says what it does with the block.
#[derive(Clone, Debug, Default)]
pub struct GradientCheck {
    documents: Option<Documents>,
    settings: Settings,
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
    pub fn with_seed(mut self, seed: u64) -> Self {
        self.settings.seed = seed;
        self
    }

    /// Sets the deviation of the noise that is added to each weight, since a weight that starts at zero
    /// would hide the gradients before it. The default is 0.1.
    pub fn with_weight_noise(mut self, weight_noise: f64) -> Self {
        self.settings.weight_noise = weight_noise;
        self
    }

    /// Sets the largest error that passes, in place of the default for the dtype of `x`. A block that
    /// computes in bf16 from an f32 input needs this.
    pub fn with_tolerance(mut self, tolerance: f64) -> Self {
        self.settings.tolerance = Some(tolerance);
        self
    }

    /// Checks that the backward is the derivative of the forward, by moving each tensor alone: along its
    /// gradient, and along three random directions.
    ///
    /// Each measured slope has a margin for rounding and curvature, and the step is chosen to make that small.
    /// An error is how far the backward's slope lies outside the margin, relative to a typical direction's slope.
    /// Where no step brings the margin under 5%, the gradient is [`unjudged`](GradientReport::unjudged), and
    /// the check does not pass.
    ///
    /// The default tolerance is 1e-6 in f64 and 1e-2 in f32. Half precision is too coarse, and is refused.
    pub fn finite_differences<B: Block>(&self, block: &B, x: Tensor<3>) -> Result<GradientReport, Error> {
        let tolerance = self.settings.tolerance.unwrap_or(match x.dtype() {
            DType::F64 => 1e-6,
            DType::F32 => 1e-2,
            other => return Err(Error::invalid(NAME, "x", format!("is {}", other.name()), "f64 or f32")),
        });
        let mut rng = StdRng::seed_from_u64(self.settings.seed);
        let first = self.trial(block, x.clone(), tolerance, &mut rng)?;
        let unjudged = |input: &Values| (format!("grad.{}", input.name), None);
        let mut lines = Vec::from_iter(first.subject.inputs.iter().map(unjudged));
        judge_the_rest(&mut lines, first.clone(), tolerance, &mut rng)?;
        for _ in 1..DRAWS {
            if lines.iter().any(|(_, error)| error.is_none()) {
                let trial = self.trial(block, x.clone(), tolerance, &mut rng)?;
                judge_the_rest(&mut lines, trial, tolerance, &mut rng)?;
            }
        }
        Ok(GradientReport::new(first.subject.with_tied_names(lines), tolerance))
    }

    /// Compares every output and gradient with those of [`Block::into_reference`], on the CPU in f64. An error
    /// is that of a tensor's worst element, relative to its largest.
    ///
    /// The default tolerance is 1e-9 in f64, 1e-4 in f32 and 0.05 in half precision.
    pub fn against_reference<B: Block>(&self, block: &B, x: Tensor<3>) -> Result<GradientReport, Error> {
        let tolerance = self.settings.tolerance.unwrap_or(match x.dtype() {
            DType::F64 => 1e-9,
            DType::F32 => 1e-4,
            _ => 0.05,
        });
        let Some(reference) = block.clone().into_reference() else {
            return Err(Error::invalid(
                NAME,
                "block",
                "has no reference",
                "one from `Block::into_reference`",
            ));
        };
        let mut trial = self.trial(block, x, tolerance, &mut StdRng::seed_from_u64(self.settings.seed))?;
        let got = trial.differentiate()?;
        trial.subject = trial.subject.for_block(reference, &Device::flex(), DType::F64);
        let mut lines = Vec::new();
        for (got, want) in zip(got, trial.differentiate()?) {
            let floor = least_scale(&want).min(LEAST_SCALE);
            lines.extend(
                zip(got, want).map(|(got, want)| (got.name.clone(), Some(got.error_from(&want, floor)))),
            );
        }
        Ok(GradientReport::new(trial.subject.with_tied_names(lines), tolerance))
    }

    fn trial<B: Block>(
        &self,
        block: &B,
        x: Tensor<3>,
        tolerance: f64,
        rng: &mut StdRng,
    ) -> Result<Trial<'_, B>, Error> {
        self.settings.validate(NAME)?;
        let subject = Subject::new(block.clone(), x, self.settings.weight_noise, rng);
        subject.check_repeats(NAME, self.documents.as_ref(), tolerance)?;
        Trial::new(subject, self.documents.as_ref(), rng)
    }
}

/// Judges each input whose line has no error yet.
fn judge_the_rest<B: Block>(
    lines: &mut [Line],
    trial: Trial<B>,
    tolerance: f64,
    rng: &mut StdRng,
) -> Result<(), Error> {
    let trial = trial.balanced()?;
    let differences = Differences::new(&trial, tolerance)?;
    let ([_, gradients], [_, tripled]) = (trial.differentiate()?, trial.times(3.0).differentiate()?);
    for (input, (_, error)) in lines.iter_mut().enumerate().filter(|(_, line)| line.1.is_none()) {
        let gradient = &gradients[input];
        // A true gradient grows with the loss. What does not is the rounding error of terms that cancel.
        let is_zero = tripled[input].clone().plus(-3.0, gradient).norm() >= 0.3 * gradient.norm();
        *error = match is_zero {
            true => Some(differences.judge_zero(input, rng)?),
            false => differences.judge(input, gradient, rng)?,
        };
    }
    Ok(())
}
