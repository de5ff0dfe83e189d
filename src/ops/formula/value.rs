//! The numbers of a formula. Each knows its formula, so that mixing two is an error.

use std::{fmt, ops, ptr};

use burn::tensor::DType;
use kernels::elementwise::{self, Place};

use super::Formula;

/// A number for each channel of each token, in a [`Formula`]. Values add, subtract and multiply with each
/// other and with an `f64`, and divide by an `f64`.
#[derive(Clone, Copy)]
pub struct Value<'f> {
    pub(super) formula: &'f Formula,
    pub(super) node: elementwise::Value<'f>,
}

/// A [`Value`] that [`Formula::run`] is to return as a tensor.
#[derive(Clone, Copy)]
pub struct Stored<'f> {
    pub(super) formula: &'f Formula,
    pub(super) store: elementwise::Store,
}

macro_rules! functions {
    ($($(#[$doc:meta])* $name:ident($($argument:ident),*);)*) => {$(
        $(#[$doc])*
        pub fn $name(self, $($argument: f64),*) -> Self {
            Self { node: self.node.$name($($argument),*), ..self }
        }
    )*};
}

impl<'f> Value<'f> {
    functions! {
        /// `exp(x)`
        exp();
        /// `σ(x) = 1 / (1 + exp(−x))`
        sigmoid();
        /// `x σ(x)`
        silu();
        /// `tanh(x)`
        tanh();
        /// The sine of an angle in radians.
        sin();
        /// The cosine of an angle in radians.
        cos();
        /// `ln(1 + exp(x))`
        softplus();
        /// `max(x, 0)²`, whose gradient needs only the result.
        squared_relu();
        /// `x²`
        square();
        /// `1 / √x`
        inverse_root();
        /// `max(x, least)`
        at_least(least);
        /// `min(x, most)`
        at_most(most);
        /// The sum over each [group](Formula::in_groups) of channels, in every channel of that group.
        sum();
    }

    /// Makes it a result of `[batch, time, channels]`, rounded to this dtype.
    pub fn stored(self, dtype: DType) -> Stored<'f> {
        self.stored_at(Place::Token, dtype)
    }

    /// Makes its [`sum`](Self::sum) a result with one number for each group, in the wide dtype.
    pub fn stored_sum(self) -> Stored<'f> {
        self.sum().stored_at(Place::Group, self.formula.wide_dtype)
    }

    pub(crate) fn needs_only_itself(self) -> bool {
        self.node.needs_only_itself()
    }

    pub(super) fn stored_at(self, place: Place, dtype: DType) -> Stored<'f> {
        Stored { formula: self.formula, store: self.node.stored_at(place, dtype) }
    }
}

impl Stored<'_> {
    /// Has the backward read this result in place of the inputs that led to it, which need then not be kept.
    /// Its rounding reaches the gradients.
    pub fn kept(self) -> Self {
        Self { store: self.store.kept(), ..self }
    }

    pub(crate) fn is_kept(self) -> bool {
        self.store.is_kept
    }
}

macro_rules! operator {
    ($trait:ident, $method:ident) => {
        impl ops::$trait for Value<'_> {
            type Output = Self;

            fn $method(self, other: Self) -> Self {
                if !ptr::eq(self.formula, other.formula) {
                    self.formula.refuse_foreign_value();
                    return self;
                }
                Self { node: self.node.$method(other.node), ..self }
            }
        }

        impl ops::$trait<f64> for Value<'_> {
            type Output = Self;

            fn $method(self, other: f64) -> Self {
                Self { node: self.node.$method(other), ..self }
            }
        }
    };
}

operator!(Add, add);
operator!(Sub, sub);
operator!(Mul, mul);

impl ops::Div<f64> for Value<'_> {
    type Output = Self;

    fn div(self, divisor: f64) -> Self {
        ops::Mul::mul(self, divisor.recip())
    }
}

impl<'f> ops::Add<Value<'f>> for f64 {
    type Output = Value<'f>;

    fn add(self, value: Value<'f>) -> Value<'f> {
        value + self
    }
}

impl<'f> ops::Sub<Value<'f>> for f64 {
    type Output = Value<'f>;

    fn sub(self, value: Value<'f>) -> Value<'f> {
        -value + self
    }
}

impl<'f> ops::Mul<Value<'f>> for f64 {
    type Output = Value<'f>;

    fn mul(self, value: Value<'f>) -> Value<'f> {
        value * self
    }
}

impl ops::Neg for Value<'_> {
    type Output = Self;

    fn neg(self) -> Self {
        Self { node: -self.node, ..self }
    }
}

impl fmt::Debug for Value<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Value").finish_non_exhaustive()
    }
}

impl fmt::Debug for Stored<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Stored").field("dtype", &self.store.dtype).finish_non_exhaustive()
    }
}
