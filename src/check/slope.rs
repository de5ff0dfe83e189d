//! Judges a gradient by finite differences.
//!
//! No one step suits every block. A small one drowns in rounding, the more so if the block narrows its dtype
//! inside, and a large one meets curvature and kinks. So several are tried, and each gives a margin with its slope.

use std::iter::zip;

use burn::tensor::DType;
use rand::rngs::StdRng;

use super::{trial::Trial, values::Values};
use crate::{Error, blocks::Block};

/// Beside the gradient's own direction, which shows a wrong scale best. These show an error at right angles to it.
const RANDOM_DIRECTIONS: usize = 3;
/// A measurement whose margin is a larger share of the slope judges nothing, unless the tolerance is as large.
const WIDEST_MARGIN: f64 = 0.05;
/// Steps are relative to a tensor's root mean square, which counts as at least this.
const LEAST_DEVIATION: f64 = 1e-3;

/// The finite differences of one trial.
pub(super) struct Differences<'a, B> {
    trial: &'a Trial<'a, B>,
    /// The loss's terms where nothing has moved.
    centre: Vec<f64>,
    /// The likeliest to suit comes first.
    steps: [f64; 6],
    epsilon: f64,
    tolerance: f64,
}

/// The slope of the loss along a direction, as one step measures it.
struct Slope {
    step: f64,
    /// The slope of each term of the loss.
    terms: Vec<f64>,
    /// How far the true slope may lie from the sum of those.
    margin: f64,
}

impl<'a, B: Block> Differences<'a, B> {
    pub fn new(trial: &'a Trial<'a, B>, tolerance: f64) -> Result<Self, Error> {
        let (steps, epsilon) = match trial.subject.dtype {
            DType::F64 => ([1e-5, 1e-4, 1e-6, 1e-3, 1e-2, 1e-1], f64::EPSILON),
            _ => ([4e-3, 1.6e-2, 6e-2, 1e-3, 2.5e-4, 0.2], f32::EPSILON.into()),
        };
        Ok(Self { trial, centre: trial.loss_terms()?, steps, epsilon, tolerance })
    }

    /// The error of an input's gradient, or `None` if no step measures it well enough.
    pub fn judge(&self, input: usize, gradient: &Values, rng: &mut StdRng) -> Result<Option<f64>, Error> {
        let deviation = self.deviation(input);
        let typical_slope = gradient.norm() * deviation;
        if !(typical_slope + norm(&self.centre)).is_finite() {
            return Ok(Some(f64::NAN));
        }
        let own = gradient.clone().times(deviation / gradient.root_mean_square());
        let count = if gradient.iter().len() == 1 { 0 } else { RANDOM_DIRECTIONS };
        let mut worst = 0f64;
        for direction in [own].into_iter().chain((0..count).map(|_| gradient.direction(deviation, rng))) {
            match self.judge_along(input, &direction, gradient.dot(&direction), typical_slope)? {
                Some(error) if error <= self.tolerance => worst = worst.max(error),
                verdict => return Ok(verdict),
            }
        }
        Ok(Some(worst))
    }

    /// The error of a gradient that is zero: 1 if some step finds a slope, and otherwise 0.
    pub fn judge_zero(&self, input: usize, rng: &mut StdRng) -> Result<f64, Error> {
        if !norm(&self.centre).is_finite() {
            return Ok(f64::NAN);
        }
        for step in self.steps {
            let direction = self.trial.subject.inputs[input].direction(self.deviation(input), rng);
            let slope = self.measure(input, &direction, step)?;
            if slope.excess(0.0) > 0.0 {
                return Ok(1.0);
            }
        }
        Ok(0.0)
    }

    fn judge_along(
        &self,
        input: usize,
        direction: &Values,
        claimed: f64,
        typical_slope: f64,
    ) -> Result<Option<f64>, Error> {
        let scale = |slope: &Slope| typical_slope.max(claimed.abs()).max(slope.sum().abs());
        let error = |slope: &Slope| slope.excess(claimed) / scale(slope);
        let mut slopes = Vec::new();
        for step in self.steps {
            let slope = self.measure(input, direction, step)?;
            if slope.margin <= self.tolerance.min(WIDEST_MARGIN) * scale(&slope)
                && error(&slope) <= self.tolerance
            {
                return Ok(Some(error(&slope)));
            }
            // A long step may leave the block's domain.
            slopes.extend(slope.margin.is_finite().then_some(slope));
        }
        // A step too short to change a rounded value inside the block sees a smooth function with another slope.
        let is_too_short = |slope: &Slope| {
            slopes.iter().any(|longer| {
                longer.step > slope.step && error(longer) <= self.tolerance && longer.contradicts(slope)
            })
        };
        let best =
            slopes.iter().filter(|slope| !is_too_short(slope)).min_by(|a, b| a.margin.total_cmp(&b.margin));
        let is_decided = |slope: &&Slope| {
            error(slope) > self.tolerance || slope.margin <= self.tolerance.max(WIDEST_MARGIN) * scale(slope)
        };
        Ok(best.filter(is_decided).map(error))
    }

    /// The five-point stencil. Its points also give the third and the fourth difference, which are nearly zero for
    /// a smooth function. Rounding, curvature and a kink each add more to those than to the slope's error.
    fn measure(&self, input: usize, direction: &Values, step: f64) -> Result<Slope, Error> {
        let [mut terms, mut third, mut fourth] = [(); 3].map(|()| vec![0.0; self.centre.len()]);
        for (offset, in_slope, in_third, in_fourth) in
            [(-2.0, 1.0, -1.0, 1.0), (-1.0, -8.0, 2.0, -4.0), (1.0, 8.0, -2.0, -4.0), (2.0, -1.0, 1.0, 1.0)]
        {
            let moved = self.trial.moved(input, offset * step, direction).loss_terms()?;
            for (term, (moved, centre)) in zip(moved, &self.centre).enumerate() {
                let change = (moved - centre) / step;
                terms[term] += change * in_slope / 12.0;
                third[term] += change * in_third / 4.0;
                fourth[term] += change * in_fourth / 4.0;
            }
        }
        // The sum may cancel by chance, and the norm cannot.
        let size = |terms: &[f64]| norm(terms) + terms.iter().sum::<f64>().abs();
        let margin = 1.5 * (size(&third) + size(&fourth)) + self.epsilon * norm(&self.centre) / step;
        Ok(Slope { step, terms, margin })
    }

    fn deviation(&self, input: usize) -> f64 {
        self.trial.subject.inputs[input].root_mean_square().max(LEAST_DEVIATION)
    }
}

impl Slope {
    fn sum(&self) -> f64 {
        self.terms.iter().sum()
    }

    /// How far this slope lies outside the margin.
    fn excess(&self, claimed: f64) -> f64 {
        ((self.sum() - claimed).abs() - self.margin).max(0.0)
    }

    fn contradicts(&self, other: &Self) -> bool {
        norm(&Vec::from_iter(zip(&self.terms, &other.terms).map(|(a, b)| a - b))) > self.margin + other.margin
    }
}

fn norm(terms: &[f64]) -> f64 {
    terms.iter().map(|term| term * term).sum::<f64>().sqrt()
}
