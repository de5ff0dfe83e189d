//! A warp's product of a 32×16 matrix with one or two vectors. Each lane ends up with the sums of its
//! own row, so that nothing has to be handed round afterwards.
//!
//! It is two `mma.sync`, one for each *part*, whose eight columns repeat the vectors. Lane `4g + c`
//! supplies the terms `4c..4c + 4`, and receives the rows `4g..4g + 4`: two of them from each part.

use cubecl::prelude::*;

use super::{
    lane,
    ptx::{self, Quad, Words},
    rolled,
};

/// What a lane supplies to one `mma.sync`: four words of the matrix, and two of a vector.
const SUPPLIED: usize = 6;

/// The row, and the first of the two terms, that a word of a part holds. `row` is the lane's own.
#[cube]
pub fn narrow_place(row: usize, part: usize, #[comptime] word: usize) -> (usize, usize) {
    (row / 4 * 4 + 2 * part + comptime![word % 2], row % 4 * 4 + comptime![word / 2 * 2])
}

/// Two values rounded to bf16, with `low` in the low half. Any device can do this.
#[cube]
pub fn rounded_pair(low: f32, high: f32) -> u32 {
    rounded(low) | (rounded(high) << 16)
}

#[cube]
fn rounded(value: f32) -> u32 {
    let bits = u32::reinterpret(value);
    let nearest = (bits + 0x7fffu32 + ((bits >> 16) & 1)) >> 16;
    select((bits & 0x7fff_ffffu32) > 0x7f80_0000u32, 0x7fffu32, nearest)
}

#[cube]
fn pair_dot(a: u32, b: u32) -> f32 {
    f32::reinterpret(a << 16) * f32::reinterpret(b << 16)
        + f32::reinterpret(a & 0xffff_0000u32) * f32::reinterpret(b & 0xffff_0000u32)
}

#[derive(CubeType)]
pub struct Narrow {
    /// Through which the emulation passes registers between lanes.
    exchange: Shared<[u32]>,
    #[cube(comptime)]
    hardware: bool,
}

#[cube]
impl Narrow {
    /// For a cube of this many threads. Without the hardware, all of them must take part in each product.
    pub fn new(#[comptime] threads: usize, #[comptime] hardware: bool) -> Narrow {
        let words = comptime![if hardware { 1 } else { threads * SUPPLIED }];
        Narrow { exchange: Shared::<[u32]>::new_slice(words), hardware }
    }

    /// Which of this many vectors this lane supplies, and the first of its four terms.
    pub fn share(#[comptime] vectors: usize) -> (usize, usize) {
        (lane() as usize / 4 % vectors, lane() as usize % 4 * 4)
    }

    /// Adds one part's product to its `sums`. `terms` are this lane's [`share`](Self::share).
    pub fn add(&mut self, sums: Quad, part: Words, terms: Quad) -> Quad {
        let low = self.pack(terms.extract(0usize), terms.extract(1usize));
        let high = self.pack(terms.extract(2usize), terms.extract(3usize));
        if self.hardware { ptx::mma(part, low, high, sums) } else { self.emulate(part, low, high, sums) }
    }

    /// This lane's row times one of the vectors, from both parts' sums.
    pub fn own_sum(first: Quad, second: Quad, #[comptime] vector: usize) -> f32 {
        let is_first = lane() % 4 < 2;
        let even = select(is_first, first.extract(vector), second.extract(vector));
        let odd =
            select(is_first, first.extract(comptime![2 + vector]), second.extract(comptime![2 + vector]));
        select(lane().is_multiple_of(2), even, odd)
    }

    fn pack(&self, low: f32, high: f32) -> u32 {
        if self.hardware { ptx::pack(low, high, "bf16") } else { rounded_pair(low, high) }
    }

    /// `mma.sync` with the shape m16n8k16, register for register. Lane `4g + c` has a quarter of the terms
    /// of the rows `g` and `g + 8` of `a` and of the column `g` of `b`. It gets those rows' columns `2c` and `2c + 1`.
    fn emulate(&mut self, a: Words, b0: u32, b1: u32, addend: Quad) -> Quad {
        let (own, lane) = (UNIT_POS_X as usize, lane() as usize);
        #[unroll]
        for word in 0..4usize {
            self.exchange[own * SUPPLIED + word] = a.extract(word);
        }
        self.exchange[own * SUPPLIED + 4] = b0;
        self.exchange[own * SUPPLIED + 5] = b1;
        sync_cube();
        let mut sums = addend;
        for quarter in 0..rolled(4u32) as usize {
            let rows = (own / 4 * 4 + quarter) * SUPPLIED;
            #[unroll]
            for e in 0..4usize {
                let column = (own - lane + (lane % 4 * 2 + comptime![e % 2]) * 4 + quarter) * SUPPLIED + 4;
                let row = rows + comptime![e / 2];
                let terms = pair_dot(self.exchange[row], self.exchange[column])
                    + pair_dot(self.exchange[row + 2], self.exchange[column + 1]);
                sums.insert(e, sums.extract(e) + terms);
            }
        }
        sync_cube();
        sums
    }
}
