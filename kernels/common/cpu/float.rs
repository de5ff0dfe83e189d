//! The two types that the kernels compute in, and arithmetic on slices of them.

use std::{fmt::Debug, iter::zip, marker::PhantomData};

use burn::tensor::{DType, Shape, TensorData};
use bytemuck::Pod;
use num_traits::NumAssignOps;
use pulp::{Arch, Simd, WithSimd};

pub trait Float: num_traits::Float + NumAssignOps + Into<f64> + Pod + Debug + Send + Sync {
    const DTYPE: DType;
    /// One register of the instruction set `S`.
    type Vector<S: Simd>: Pod;

    fn of(value: f64) -> Self;
    fn data(values: Vec<Self>, shape: Shape) -> TensorData;
    /// `exp`, with no subnormal result.
    fn exp_flushed(self) -> Self;
    fn transposed(block: [[Self; 4]; 4]) -> [[Self; 4]; 4];

    fn splat<S: Simd>(self, simd: S) -> Self::Vector<S>;
    fn product<S: Simd>(simd: S, a: Self::Vector<S>, b: Self::Vector<S>) -> Self::Vector<S>;
    fn fma<S: Simd>(simd: S, a: Self::Vector<S>, b: Self::Vector<S>, c: Self::Vector<S>) -> Self::Vector<S>;

    /// Rounds away a subnormal, on which many processors take a hundred times as long.
    #[inline(always)]
    fn flushed(self) -> Self {
        // The numbers around this one are whole multiples of the least normal number.
        let offset = (Self::min_positive_value() + Self::min_positive_value()) / Self::epsilon();
        self + offset - offset
    }
}

macro_rules! float {
    ($float:ty, $dtype:ident, $vector:ident, $splat:ident, $product:ident, $fma:ident, $exp:expr, $transposed:expr) => {
        impl Float for $float {
            const DTYPE: DType = DType::$dtype;
            type Vector<S: Simd> = S::$vector;

            fn of(value: f64) -> Self {
                value as Self
            }

            fn data(values: Vec<Self>, shape: Shape) -> TensorData {
                TensorData::new(values, shape)
            }

            #[inline(always)]
            fn exp_flushed(self) -> Self {
                $exp(self).flushed()
            }

            #[inline(always)]
            fn transposed(block: [[Self; 4]; 4]) -> [[Self; 4]; 4] {
                $transposed(block)
            }

            #[inline(always)]
            fn splat<S: Simd>(self, simd: S) -> S::$vector {
                simd.$splat(self)
            }

            #[inline(always)]
            fn product<S: Simd>(simd: S, a: S::$vector, b: S::$vector) -> S::$vector {
                simd.$product(a, b)
            }

            #[inline(always)]
            fn fma<S: Simd>(simd: S, a: S::$vector, b: S::$vector, c: S::$vector) -> S::$vector {
                simd.$fma(a, b, c)
            }
        }
    };
}

float!(f32, F32, f32s, splat_f32s, mul_f32s, mul_add_e_f32s, exp_f32, transposed_f32);
float!(f64, F64, f64s, splat_f64s, mul_f64s, mul_add_e_f64s, f64::exp, transposed);

#[inline(always)]
fn transposed<F: Copy>([a, b, c, d]: [[F; 4]; 4]) -> [[F; 4]; 4] {
    [0, 1, 2, 3].map(|column| [a[column], b[column], c[column], d[column]])
}

#[cfg(not(target_arch = "x86_64"))]
use transposed as transposed_f32;

/// Left to itself, the compiler moves one element at a time.
#[cfg(target_arch = "x86_64")]
#[inline(always)]
fn transposed_f32(block: [[f32; 4]; 4]) -> [[f32; 4]; 4] {
    let mut rows: [std::arch::x86_64::__m128; 4] = bytemuck::cast(block);
    let [a, b, c, d] = &mut rows;
    // SAFETY: every x86-64 processor has SSE.
    unsafe { std::arch::x86_64::_MM_TRANSPOSE4_PS(a, b, c, d) };
    bytemuck::cast(rows)
}

/// `exp(x) = 2ⁿ exp(x − n ln 2)`, with no branch or call, so that a loop over it is vectorised.
#[inline(always)]
fn exp_f32(x: f32) -> f32 {
    // Adding this leaves the nearest integer, with an exponent's bias, in the last bits.
    const ROUNDER: f32 = (3 << 22) as f32 + 127.0;
    // The first part is short enough for its product with n to be exact.
    const LN_2: [f32; 2] = [355.0 / 512.0, (std::f64::consts::LN_2 - 355.0 / 512.0) as f32];

    // At these ends 2ⁿ has the bits of zero and of infinity.
    let x = x.clamp(-88.0, 89.0);
    let rounded = x * std::f32::consts::LOG2_E + ROUNDER;
    let n = rounded - ROUNDER;
    let r = x - n * LN_2[0] - n * LN_2[1];
    let tail = 1.0 / 24.0 + r * (1.0 / 120.0 + r * (1.0 / 720.0 + r * (1.0 / 5040.0)));
    let series = 1.0 + (r + r * r * (0.5 + r * (1.0 / 6.0 + r * tail)));
    series * f32::from_bits(rounded.to_bits() << 23)
}

/// A panel's row. Two registers keep the multipliers busy, and leave room for every sum in sixteen.
pub type Lanes<F, S> = [<F as Float>::Vector<S>; 2];

/// The width of a panel on this processor.
pub fn lanes<F: Float>() -> usize {
    struct Width<F>(PhantomData<F>);
    impl<F: Float> WithSimd for Width<F> {
        type Output = usize;

        fn with_simd<S: Simd>(self, _: S) -> usize {
            size_of::<Lanes<F, S>>() / size_of::<F>()
        }
    }
    Arch::new().dispatch(Width::<F>(PhantomData))
}

#[inline(always)]
pub fn product<F: Float, S: Simd>(simd: S, a: Lanes<F, S>, b: Lanes<F, S>) -> Lanes<F, S> {
    [F::product(simd, a[0], b[0]), F::product(simd, a[1], b[1])]
}

#[inline(always)]
pub fn fma<F: Float, S: Simd>(simd: S, a: Lanes<F, S>, b: Lanes<F, S>, c: Lanes<F, S>) -> Lanes<F, S> {
    [F::fma(simd, a[0], b[0], c[0]), F::fma(simd, a[1], b[1], c[1])]
}

#[inline(always)]
pub fn zero<T: bytemuck::Zeroable>() -> T {
    T::zeroed()
}

/// Calls `body` with the processor's vector instructions, which reach only what is inlined into it.
/// The closure must be marked `#[inline(always)]`.
#[inline(always)]
pub fn vectorised(body: impl FnOnce()) {
    Arch::new().dispatch(body);
}

#[inline(always)]
pub fn sigmoid<F: Float>(x: F) -> F {
    (F::one() + (-x).exp_flushed()).recip()
}

/// `out = scale x`
#[inline(always)]
pub fn set_scaled<F: Float>(out: &mut [F], scale: F, x: &[F]) {
    for (out, &x) in zip(out, x) {
        *out = scale * x;
    }
}

/// `out += scale x`
#[inline(always)]
pub fn add_scaled<F: Float>(out: &mut [F], scale: F, x: &[F]) {
    for (out, &x) in zip(out, x) {
        *out += scale * x;
    }
}

/// `out += a ⊙ b`
#[inline(always)]
pub fn add_product<F: Float>(out: &mut [F], a: &[F], b: &[F]) {
    for (out, (&a, &b)) in zip(out, zip(a, b)) {
        *out += a * b;
    }
}

/// `a · b`, as sixteen interleaved sums so that it is vectorised.
#[inline(always)]
pub fn dot<F: Float>(a: &[F], b: &[F]) -> F {
    let ((a, a_rest), (b, b_rest)) = (a.as_chunks::<16>(), b.as_chunks::<16>());
    let mut sums = [F::zero(); 16];
    for (a, b) in zip(a, b) {
        add_product(&mut sums, a, b);
    }
    for half in [8, 4, 2, 1] {
        let (low, high) = sums.split_at_mut(half);
        add_scaled(low, F::one(), high);
    }
    zip(a_rest, b_rest).fold(sums[0], |sum, (&a, &b)| sum + a * b)
}
