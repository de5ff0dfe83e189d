use super::Array;

/// The least that a tensor's magnitude counts as, so that tiny tensors are judged by absolute error.
const FLOOR: f64 = 1e-3;

/// How many times its fixed bound a yardstick may be, so that a case which rounds badly cannot pass a wrong result.
const YARDSTICK_CEILING: f64 = 15.0;

/// How close a tensor must be to the expected one. A NaN or an infinity on either side fails.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Tolerance {
    /// Each element, as a fraction of the largest expected value.
    OfLargest(f64),
    /// The root mean square of the error, as a fraction of that of the expected values.
    Rms(f64),
    /// Each element, within `absolute + relative * |expected|`.
    Mixed { absolute: f64, relative: f64 },
    /// Each element, in units in the last place of an f32.
    Ulps(u32),
    /// Each element, bit for bit.
    Identical,
}

impl Tolerance {
    pub const F32: Self = Self::OfLargest(1e-4);
    pub const F64: Self = Self::OfLargest(1e-9);
    /// The fixed bounds in half precision.
    pub const HALF_OUTPUT: Self = Self::Rms(0.005);
    pub const HALF_GRADIENT: Self = Self::Rms(0.008);
    pub const HALF_GATE_GRADIENT: Self = Self::Rms(0.02);

    /// In place of this fixed bound: twice the relative RMS error that rounding costs a plain implementation,
    /// but no less than `least` and no more than the ceiling.
    pub fn yardstick(self, plain_error: f64, least: Self) -> Self {
        Self::Rms((2.0 * plain_error).clamp(least.limit(), YARDSTICK_CEILING * self.limit()))
    }

    pub fn limit(self) -> f64 {
        match self {
            Self::OfLargest(limit) | Self::Rms(limit) => limit,
            Self::Mixed { .. } => 1.0,
            Self::Ulps(limit) => limit.into(),
            Self::Identical => 0.0,
        }
    }

    /// The error in the units of [`limit`](Self::limit), or what is wrong and where it first shows.
    pub fn check(self, got: &Array, want: &Array) -> Result<f64, String> {
        if got.shape != want.shape {
            return Err(format!("has shape {:?}, not {:?}", got.shape, want.shape));
        }
        let pairs = || got.values.iter().copied().zip(want.values.iter().copied());
        let element =
            |at| format!("{:?} is {:e}, not {:e}", got.index_of(at), got.values[at], want.values[at]);
        if let Some(at) = pairs().position(|(got, want)| !got.is_finite() || !want.is_finite()) {
            return Err(format!("is not finite: {}", element(at)));
        }
        let errors = self.errors(got, want);
        let error = if matches!(self, Self::Rms(_)) { rms(&errors) } else { largest(&errors) };
        let mut wrong = (0..errors.len()).filter(|&at| errors[at] > self.limit());
        match wrong.next() {
            Some(first) if error > self.limit() => Err(format!(
                "is off by {error:.2e} against {self:?} in {} of {:?}; first {}",
                wrong.count() + 1,
                got.shape,
                element(first),
            )),
            _ => Ok(error),
        }
    }

    fn errors(self, got: &Array, want: &Array) -> Vec<f64> {
        let scaled = |scale: f64| got.zip(want, |got, want| (got - want).abs() / scale.max(FLOOR));
        let errors = match self {
            Self::OfLargest(_) => scaled(largest(&want.values)),
            Self::Rms(_) => scaled(rms(&want.values)),
            Self::Mixed { absolute, relative } => {
                got.zip(want, |got, want| (got - want).abs() / (absolute + relative * want.abs()))
            }
            Self::Ulps(_) => got.zip(want, |got, want| ordinal(got).abs_diff(ordinal(want)).into()),
            Self::Identical => got.zip(want, |got, want| (got.to_bits() != want.to_bits()).into()),
        };
        errors.values
    }
}

fn largest(values: &[f64]) -> f64 {
    values.iter().fold(0.0, |largest, value| value.abs().max(largest))
}

fn rms(values: &[f64]) -> f64 {
    (values.iter().map(|value| value * value).sum::<f64>() / values.len() as f64).sqrt()
}

/// A value's place among all f32s, counted from zero.
fn ordinal(value: f64) -> i32 {
    let magnitude = (value as f32).abs().to_bits() as i32;
    if value < 0.0 { -magnitude } else { magnitude }
}

#[test]
fn every_tolerance_refuses_what_it_should() {
    let array = |value| Array::new(&[2], vec![2.0, value]);
    let ulp = f64::from(f32::EPSILON);
    for (tolerance, near, far) in [
        (Tolerance::F32, 1.00019, 1.00021),
        (Tolerance::Rms(0.01), 1.022, 1.023),
        (Tolerance::Mixed { absolute: 0.1, relative: 0.1 }, 1.19, 1.21),
        (Tolerance::Ulps(2), 1.0 + 2.0 * ulp, 1.0 + 3.0 * ulp),
        (Tolerance::Identical, 1.0, 1.0 + f64::EPSILON),
    ] {
        assert!(tolerance.check(&array(near), &array(1.0)).is_ok(), "{tolerance:?}");
        assert!(tolerance.check(&array(far), &array(1.0)).unwrap_err().contains("first [1]"));
        assert!(tolerance.check(&Array::new(&[1, 2], vec![2.0, 1.0]), &array(1.0)).is_err());
        for bad in [f64::NAN, f64::INFINITY] {
            for (got, want) in [(bad, 1.0), (1.0, bad), (bad, bad)] {
                assert!(tolerance.check(&array(got), &array(want)).is_err(), "{tolerance:?}");
            }
        }
    }
}
