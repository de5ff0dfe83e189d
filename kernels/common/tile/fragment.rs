//! A tile in registers, and its elementwise arithmetic.

use cubecl::prelude::*;

use super::{
    Engine, Format, SharedMemory, lane,
    ptx::{self, Pair, Quad, Words},
    rounded_pair, warp,
};

/// The length of an emulated tile's array, of which 32 elements are used. Mesa unrolls a loop over an
/// array of up to 32 whatever its end is, and optimises the whole kernel again after each such loop.
const EMULATED_LEN: usize = 33;

/// A value for each of this thread's two rows.
pub type Rows = Pair;

/// A value for each of this thread's sixteen columns.
#[derive(CubeType)]
pub struct Columns {
    pub(super) values: Array<f32>,
}

/// This thread's 32 elements of a tile, laid out as the tensor cores' accumulators are.
#[derive(CubeType)]
pub struct Fragment {
    pub(super) values: Array<f32>,
    /// See [`trips`].
    #[cube(comptime)]
    pub(super) engine: Engine,
}

/// A fragment rounded to an operand: pairs of 16-bit values, or f32 bits under [`Engine::Loops`].
#[derive(CubeType)]
pub struct Packed {
    pub(super) words: Array<u32>,
}

/// Which elements of a square matrix to keep.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Triangle {
    Lower,
    StrictLower,
    Upper,
    StrictUpper,
    Diagonal,
}

/// A loop's end. NVRTC unrolls a constant loop, which keeps arrays in registers. A software driver
/// would too, and compile for minutes, so it gets the end times a grid size that is always 1.
#[cube]
pub(super) fn trips(#[comptime] count: usize, #[comptime] engine: Engine) -> usize {
    if comptime![engine.unrolls()] { count.runtime() } else { rolled(comptime![count as u32]) as usize }
}

/// A loop's end that no compiler knows, so that a long body is compiled once.
#[cube]
pub fn rolled(#[comptime] count: u32) -> u32 {
    count * CUBE_COUNT_Z
}

/// This thread's number, as a value that looks new at each call. Addresses and masks made from it are
/// not hoisted out of loops, where dozens of them would take the registers that the tiles need.
#[cube]
pub(super) fn thread(#[comptime] engine: Engine) -> u32 {
    if comptime![engine.has_ptx()] { ptx::opaque(UNIT_POS_X) } else { UNIT_POS_X }
}

/// The row of this thread's element `e`.
#[cube]
pub fn row(e: usize) -> u32 {
    warp() * 16 + lane() / 4 + (e / 2 % 2 * 8) as u32
}

/// The column of this thread's element `e`.
#[cube]
pub(super) fn column(e: usize) -> u32 {
    lane() % 4 * 2 + (e / 4 * 8 + e % 2) as u32
}

#[cube]
pub fn pair(first: f32, second: f32) -> Pair {
    let mut pair = Pair::new(first);
    pair.insert(1usize, second);
    pair
}

#[cube]
pub(super) fn of_row(rows: Rows, e: usize) -> f32 {
    select(e % 4 < 2, rows.extract(0usize), rows.extract(1usize))
}

#[cube]
fn of_column(columns: &Columns, e: usize) -> f32 {
    columns.values[e / 4 * 2 + e % 2]
}

/// An element is on the diagonal where its [`element_offset`] equals its thread's offset.
#[cube]
fn own_offset(thread: u32) -> i32 {
    (thread / 32 * 16 + thread % 32 / 4) as i32 - (thread % 4 * 2) as i32
}

#[cube]
fn element_offset(e: usize) -> i32 {
    (e / 4 * 8 + e % 2) as i32 - (e / 2 % 2 * 8) as i32
}

#[cube]
fn is_in(thread: i32, element: i32, #[comptime] triangle: Triangle) -> bool {
    match triangle {
        Triangle::Lower => thread >= element,
        Triangle::StrictLower => thread > element,
        Triangle::Upper => thread <= element,
        Triangle::StrictUpper => thread < element,
        Triangle::Diagonal => thread == element,
    }
}

#[cube]
impl Fragment {
    pub(super) fn uninitialised(#[comptime] engine: Engine) -> Fragment {
        Fragment {
            values: Array::<f32>::new(comptime![if engine.unrolls() { 32 } else { EMULATED_LEN }]),
            engine,
        }
    }

    pub(super) fn filled(value: f32, #[comptime] engine: Engine) -> Fragment {
        let mut fragment = Fragment::uninitialised(engine);
        fragment.fill(value);
        fragment
    }

    pub fn fill(&mut self, value: f32) {
        for e in 0..trips(32usize, self.engine) {
            self.values[e] = value;
        }
    }

    pub fn copy(&self) -> Fragment {
        let mut copy = Fragment::uninitialised(self.engine);
        copy.assign(self);
        copy
    }

    pub fn assign(&mut self, other: &Fragment) {
        for e in 0..trips(32usize, self.engine) {
            self.values[e] = other.values[e];
        }
    }

    pub fn add(&mut self, other: &Fragment) {
        self.add_scaled(other, Rows::new(1.0f32));
    }

    pub fn scale(&mut self, factor: f32) {
        self.scale_rows(Rows::new(factor));
    }

    pub fn scale_rows(&mut self, factors: Rows) {
        for e in 0..trips(32usize, self.engine) {
            self.values[e] *= of_row(factors, e);
        }
    }

    pub fn times_rows(&self, factors: Rows) -> Fragment {
        let mut product = self.copy();
        product.scale_rows(factors);
        product
    }

    pub fn scale_columns(&mut self, factors: &Columns) {
        for e in 0..trips(32usize, self.engine) {
            self.values[e] *= of_column(factors, e);
        }
    }

    pub fn times_columns(&self, factors: &Columns) -> Fragment {
        let mut product = self.copy();
        product.scale_columns(factors);
        product
    }

    /// Adds `other`, with each column scaled by its factor.
    pub fn add_scaled_columns(&mut self, other: &Fragment, factors: &Columns) {
        for e in 0..trips(32usize, self.engine) {
            self.values[e] += other.values[e] * of_column(factors, e);
        }
    }

    pub fn add_rows(&mut self, terms: Rows) {
        for e in 0..trips(32usize, self.engine) {
            self.values[e] += of_row(terms, e);
        }
    }

    /// Gives every row these values.
    pub fn set_columns(&mut self, values: &Columns) {
        for e in 0..trips(32usize, self.engine) {
            self.values[e] = of_column(values, e);
        }
    }

    pub fn add_columns(&mut self, terms: &Columns) {
        for e in 0..trips(32usize, self.engine) {
            self.values[e] += of_column(terms, e);
        }
    }

    pub fn multiply(&mut self, other: &Fragment) {
        for e in 0..trips(32usize, self.engine) {
            self.values[e] *= other.values[e];
        }
    }

    /// Adds `other`, with each row scaled by its factor.
    pub fn add_scaled(&mut self, other: &Fragment, factors: Rows) {
        for e in 0..trips(32usize, self.engine) {
            self.values[e] += other.values[e] * of_row(factors, e);
        }
    }

    /// Adds `sign` times the elementwise product of `a` and `b`.
    pub fn add_elementwise(&mut self, a: &Fragment, b: &Fragment, sign: f32) {
        for e in 0..trips(32usize, self.engine) {
            self.values[e] += sign * a.values[e] * b.values[e];
        }
    }

    /// Zeroes what lies outside `triangle`, whatever was there.
    pub fn keep(&mut self, #[comptime] triangle: Triangle) {
        let own = own_offset(thread(self.engine));
        for e in 0..trips(32usize, self.engine) {
            self.values[e] = select(is_in(own, element_offset(e), triangle), self.values[e], 0.0f32);
        }
    }

    /// This thread's part of each row's sum. [`SharedMemory::sum_rows`] completes it.
    pub fn row_sums(&self) -> Rows {
        self.row_dots(&Fragment::filled(1.0f32, self.engine))
    }

    /// This thread's part of each row's dot product with `other`'s.
    pub fn row_dots(&self, other: &Fragment) -> Rows {
        // Four chains of additions, so that none waits on the one before.
        let mut sums = Quad::new(0.0f32);
        for block in 0..trips(8usize, self.engine) {
            #[unroll]
            for i in 0..4usize {
                sums.insert(i, sums.extract(i) + self.values[block * 4 + i] * other.values[block * 4 + i]);
            }
        }
        pair(sums.extract(0usize) + sums.extract(1usize), sums.extract(2usize) + sums.extract(3usize))
    }

    /// `exp(sign x)` of each element.
    pub fn exp(&self, smem: &SharedMemory, #[comptime] sign: i32) -> Fragment {
        let mut result = Fragment::uninitialised(self.engine);
        for e in 0..trips(32usize, self.engine) {
            result.values[e] = smem.exp2(self.values[e] * comptime![sign as f32 * std::f32::consts::LOG2_E]);
        }
        result
    }

    /// `exp(x)`, or NaN in all of this thread's elements if `is_void`. It costs no more than [`exp`](Self::exp).
    pub fn exp_or_nan(&self, smem: &SharedMemory, is_void: bool) -> Fragment {
        // From bits, since WGSL refuses a constant NaN.
        let bits =
            select(is_void, comptime![f32::NAN.to_bits()], comptime![std::f32::consts::LOG2_E.to_bits()]);
        let factor = f32::reinterpret(bits);
        let mut result = Fragment::uninitialised(self.engine);
        for e in 0..trips(32usize, self.engine) {
            result.values[e] = smem.exp2(self.values[e] * factor);
        }
        result
    }

    /// `2^(x[column] − x[row])` above the diagonal, and on it if `has_diagonal`. Zero elsewhere.
    pub fn decays(smem: &SharedMemory, rows: Rows, columns: &Columns, has_diagonal: bool) -> Fragment {
        let engine = comptime![smem.engine];
        let first = own_offset(smem.thread()) + select(has_diagonal, 0i32, 1i32);
        let mut result = Fragment::uninitialised(engine);
        for e in 0..trips(32usize, engine) {
            let decay = smem.exp2(of_column(columns, e) - of_row(rows, e));
            result.values[e] = select(first <= element_offset(e), decay, 0.0f32);
        }
        result
    }

    /// Rounds this fragment, to be a product's left operand without passing through memory.
    pub fn operand(&self) -> Packed {
        self.pack(Format::Bf16)
    }

    pub fn pack(&self, #[comptime] format: Format) -> Packed {
        let mut packed = Packed::uninitialised(self.engine);
        packed.set(self, format);
        packed
    }
}

#[cfg(feature = "cuda")]
#[cube]
impl Fragment {
    /// Replaces each element `x` with `2^(factor x + term)`, for its row's term.
    pub fn exp2_by_rows(&mut self, smem: &SharedMemory, factor: f32, terms: Rows) {
        for e in 0..trips(32usize, self.engine) {
            self.values[e] = smem.exp2(fma(self.values[e], factor, of_row(terms, e)));
        }
    }

    /// Likewise, for its column's term.
    pub fn exp2_by_columns(&mut self, smem: &SharedMemory, factor: f32, terms: &Columns) {
        for e in 0..trips(32usize, self.engine) {
            self.values[e] = smem.exp2(fma(self.values[e], factor, of_column(terms, e)));
        }
    }
}

#[cube]
impl Columns {
    pub fn multiply(&mut self, other: &Columns) {
        #[unroll]
        for i in 0..16usize {
            self.values[i] *= other.values[i];
        }
    }
}

#[cube]
impl Packed {
    pub fn uninitialised(#[comptime] engine: Engine) -> Packed {
        Packed { words: Array::<u32>::new(comptime![if engine.unrolls() { 16 } else { EMULATED_LEN }]) }
    }

    pub fn set(&mut self, fragment: &Fragment, #[comptime] format: Format) {
        if comptime![fragment.engine.has_ptx()] {
            let kind = comptime![format.ptx_name()];
            for i in 0..16usize {
                self.words[i] = ptx::pack(fragment.values[2 * i], fragment.values[2 * i + 1], kind);
            }
        } else if comptime![fragment.engine.rounds()] {
            for i in 0..trips(16usize, fragment.engine) {
                self.words[i] = rounded_pair(fragment.values[2 * i], fragment.values[2 * i + 1]);
            }
        } else {
            for e in 0..trips(32usize, fragment.engine) {
                self.words[e] = u32::reinterpret(fragment.values[e]);
            }
        }
    }

    /// The values of bf16 words.
    pub(super) fn unpack(&self, #[comptime] engine: Engine) -> Fragment {
        let mut fragment = Fragment::uninitialised(engine);
        if comptime![engine.rounds()] {
            for i in 0..trips(16usize, engine) {
                fragment.values[2 * i] = f32::reinterpret(self.words[i] << 16);
                fragment.values[2 * i + 1] = f32::reinterpret(self.words[i] & 0xffff_0000u32);
            }
        } else {
            for e in 0..trips(32usize, engine) {
                fragment.values[e] = f32::reinterpret(self.words[e]);
            }
        }
        fragment
    }

    pub(super) fn copy(&self, #[comptime] engine: Engine) -> Packed {
        let mut copy = Packed::uninitialised(engine);
        for i in 0..trips(16usize, engine) {
            copy.words[i] = self.words[i];
        }
        copy
    }

    /// The words of sixteen columns.
    pub fn block(&self, #[comptime] block: usize) -> Words {
        ptx::gather::<u32, Const<4>>(&self.words, comptime![block * 4])
    }
}
