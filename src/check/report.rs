use std::fmt;

/// The error that a check found in each tensor. It prints as a table.
///
/// Gradients are named `grad.x`, `grad.state.recurrent` or, after a weight's fields, `grad.output.weight`.
/// Outputs are named `fresh.y`, `carried.state.history` and so on.
#[derive(Clone, Debug, PartialEq)]
#[must_use = "a check that fails is not an `Err`: ask whether it `passed`"]
pub struct GradientReport {
    errors: Vec<(String, f64)>,
    tolerance: f64,
}

impl GradientReport {
    pub(super) fn new(errors: Vec<(String, f64)>, tolerance: f64) -> Self {
        Self { errors, tolerance }
    }

    /// Whether every error is within the tolerance. A NaN is not.
    pub fn passed(&self) -> bool {
        self.failures().next().is_none()
    }

    /// Each tensor's name and error.
    pub fn errors(&self) -> impl Iterator<Item = (&str, f64)> {
        self.errors.iter().map(|(name, error)| (name.as_str(), *error))
    }

    /// The names of the tensors that are off by more than the tolerance.
    pub fn failures(&self) -> impl Iterator<Item = &str> {
        self.errors().filter(|&(_, error)| self.is_too_large(error)).map(|(name, _)| name)
    }

    fn is_too_large(&self, error: f64) -> bool {
        error > self.tolerance || error.is_nan()
    }
}

impl fmt::Display for GradientReport {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (failures, count) = (self.failures().count(), self.errors.len());
        write!(f, "{failures} of {count} tensors are off by more than {:e}", self.tolerance)?;
        self.errors().try_for_each(|(name, error)| {
            write!(f, "\n{:4} {error:9.2e}  {name}", if self.is_too_large(error) { "FAIL" } else { "ok" })
        })
    }
}
