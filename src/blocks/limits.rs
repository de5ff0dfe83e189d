use crate::Error;

/// Far past any real model, and small enough that the product of two sizes cannot overflow.
const MAX_SIZE: usize = 1 << 24;

/// Checks of the settings of the configuration with this name.
pub(crate) struct Limits(pub &'static str);

impl Limits {
    pub fn size(&self, name: &'static str, size: usize) -> Result<(), Error> {
        self.within(name, size, 1, MAX_SIZE)
    }

    pub fn key_size(&self, name: &'static str, size: usize) -> Result<(), Error> {
        self.within(name, size, 1, crate::ops::MAX_KEY_SIZE)
    }

    pub fn value_size(&self, name: &'static str, size: usize) -> Result<(), Error> {
        self.within(name, size, 1, crate::ops::MAX_VALUE_SIZE)
    }

    pub fn conv_width(&self, width: usize) -> Result<(), Error> {
        self.within("conv_width", width, 2, crate::ops::MAX_CONV_WIDTH)
    }

    pub fn layer(&self, layer: usize, layers: usize) -> Result<(), Error> {
        self.size("layers", layers)?;
        self.within("layer", layer, 0, layers - 1)
    }

    pub fn divides(&self, name: &'static str, part: usize, whole: usize, what: &str) -> Result<(), Error> {
        self.require(name, part, whole.is_multiple_of(part), || format!("to divide {what}, which is {whole}"))
    }

    pub fn positive(&self, name: &'static str, value: f64) -> Result<(), Error> {
        let holds = value > 0.0 && (value as f32).is_normal();
        self.require(name, value, holds, || "to be positive and finite in f32".into())
    }

    pub fn not_negative(&self, name: &'static str, value: f64) -> Result<(), Error> {
        self.require(name, value, value >= 0.0 && value.is_finite(), || {
            "to be finite and not negative".into()
        })
    }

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
