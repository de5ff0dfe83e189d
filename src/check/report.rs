use std::fmt;

/// A tensor's name and its error, or `None` if the check could not judge it.
pub(super) type Line = (String, Option<f64>);

/// The error that a check found in each tensor. It prints as a table.
#[derive(Clone, Debug, PartialEq)]
#[must_use = "a check that fails is not an `Err`: ask whether it `passed`"]
pub struct Report {
    lines: Vec<Line>,
    tolerance: f64,
}

/// What a [`GradientCheck`](super::GradientCheck) returns.
///
/// Gradients are named `grad.x`, `grad.state.recurrent` or, after a weight's fields, `grad.output.weight`.
/// Outputs are named `fresh.y`, `carried.state.history` and so on.
pub type GradientReport = Report;

impl Report {
    pub(super) fn new(lines: Vec<Line>, tolerance: f64) -> Self {
        Self { lines, tolerance }
    }

    /// Whether every tensor was judged, and every error is within the tolerance. A NaN is not.
    pub fn passed(&self) -> bool {
        self.failures().chain(self.unjudged()).next().is_none()
    }

    /// The name and the error of each tensor that was judged.
    pub fn errors(&self) -> impl Iterator<Item = (&str, f64)> {
        self.lines.iter().filter_map(|(name, error)| Some((name.as_str(), (*error)?)))
    }

    /// The names of the tensors that are off by more than the tolerance.
    pub fn failures(&self) -> impl Iterator<Item = &str> {
        self.errors().filter(|&(_, error)| self.is_too_large(error)).map(|(name, _)| name)
    }

    /// The names of the gradients that finite differences could not measure well enough to call right or wrong.
    pub fn unjudged(&self) -> impl Iterator<Item = &str> {
        self.lines.iter().filter(|(_, error)| error.is_none()).map(|(name, _)| name.as_str())
    }

    fn is_too_large(&self, error: f64) -> bool {
        error > self.tolerance || error.is_nan()
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (failures, count) = (self.failures().count(), self.lines.len());
        write!(f, "{failures} of {count} tensors are off by more than {:e}", self.tolerance)?;
        if let unjudged @ 1.. = self.unjudged().count() {
            write!(
                f,
                "\n{unjudged} cannot be judged: the block's rounding, or a jump in its output, hides their slopes. \
                 Check it in f64 with no cast to a narrower dtype inside, or against a reference."
            )?;
        }
        self.lines.iter().try_for_each(|(name, error)| match *error {
            Some(error) => {
                write!(f, "\n{:4} {error:9.2e}  {name}", if self.is_too_large(error) { "FAIL" } else { "ok" })
            }
            None => write!(f, "\n{:4} {:>9}  {name}", "?", "unjudged"),
        })
    }
}
