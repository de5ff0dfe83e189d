//! The constant factors that models trained with μP have between their layers.

use super::limits::Limits;
use crate::{Error, ops::Value};

/// A factor of 1 adds no instruction.
pub(crate) fn times(value: Value<'_>, multiplier: f64) -> Value<'_> {
    if multiplier == 1.0 { value } else { value * multiplier }
}

/// The same multipliers, or none if all are 1.
pub(crate) fn effective<const N: usize>(multipliers: Option<[f64; N]>) -> Option<[f64; N]> {
    multipliers.filter(|multipliers| *multipliers != [1.0; N])
}

impl Limits {
    pub(crate) fn multipliers<const N: usize>(
        &self,
        name: &'static str,
        multipliers: Option<[f64; N]>,
    ) -> Result<(), Error> {
        multipliers.into_iter().flatten().try_for_each(|multiplier| self.positive(name, multiplier))
    }
}
