use crate::Error;

/// Far past any real model, and small enough that the product of two sizes cannot overflow.
const MAX_SIZE: usize = 1 << 24;

/// Checks for the `validate` of the configuration with this name. Each takes the name of a setting first.
#[derive(Clone, Copy, Debug)]
pub struct Limits(pub &'static str);

impl Limits {
    /// From 1 to 2²⁴, so that the product of two sizes cannot overflow.
    pub fn size(&self, name: &'static str, size: usize) -> Result<(), Error> {
        self.within(name, size, 1, MAX_SIZE)
    }

    /// What the recurrences take as the size of a key head.
    pub fn key_size(&self, name: &'static str, size: usize) -> Result<(), Error> {
        self.within(name, size, 1, crate::ops::MAX_KEY_SIZE)
    }

    /// What the recurrences take as the size of a value head.
    pub fn value_size(&self, name: &'static str, size: usize) -> Result<(), Error> {
        self.within(name, size, 1, crate::ops::MAX_VALUE_SIZE)
    }

    /// What the convolution takes, for a setting named `conv_width`.
    pub fn conv_width(&self, width: usize) -> Result<(), Error> {
        self.within("conv_width", width, 2, crate::ops::MAX_CONV_WIDTH)
    }

    pub(crate) fn layer(&self, layer: usize, layers: usize) -> Result<(), Error> {
        self.size("layers", layers)?;
        self.within("layer", layer, 0, layers - 1)
    }

    /// `part` divides `whole`, which the error calls `what`.
    pub fn divides(&self, name: &'static str, part: usize, whole: usize, what: &str) -> Result<(), Error> {
        self.require(name, part, whole.is_multiple_of(part), || format!("to divide {what}, which is {whole}"))
    }

    /// Positive and finite, in f32 too.
    pub fn positive(&self, name: &'static str, value: f64) -> Result<(), Error> {
        let holds = value > 0.0 && (value as f32).is_normal();
        self.require(name, value, holds, || "to be positive and finite in f32".into())
    }

    /// Finite, and at least 0.
    pub fn not_negative(&self, name: &'static str, value: f64) -> Result<(), Error> {
        self.require(name, value, value >= 0.0 && value.is_finite(), || {
            "to be finite and not negative".into()
        })
    }

    /// Any other condition. Unless it `holds`, the error shows the value and what is `needed`.
    pub fn require(
        &self,
        name: &'static str,
        value: impl std::fmt::Debug,
        holds: bool,
        needed: impl FnOnce() -> String,
    ) -> Result<(), Error> {
        if holds { Ok(()) } else { Err(Error::invalid(self.0, name, format!("is {value:?}"), needed())) }
    }

    fn within(&self, name: &'static str, value: usize, least: usize, most: usize) -> Result<(), Error> {
        self.require(name, value, (least..=most).contains(&value), || format!("to be from {least} to {most}"))
    }
}
