//! Running sums down a tile, and triangular systems.

use cubecl::prelude::*;

use super::{
    Fragment, SIDE, SharedMemory, TILE, Triangle, WARPS,
    fragment::{Rows, column, row, trips},
    lane, plain,
    ptx::{self, Quad, Words},
    shared_memory::{SharedMemoryExpand, vector16_address},
    warp,
};

/// An f32 matrix's rows are padded by one access, so that a column spreads over the banks.
const PITCH: u32 = SIDE * 4 + 16;
/// The shared memory that [`SharedMemory::invert`] needs for its matrix.
pub const SYSTEM_BYTES: u32 = SIDE * PITCH;

const HALF: u32 = SIDE / 2;
/// From a quarter of that matrix to the one below it, and to the one beside it.
const LOWER: u32 = HALF * PITCH;
const RIGHT: u32 = HALF * 4;

#[cube]
fn quad_of(values: &Array<f32>, index: usize) -> Quad {
    let mut quad = Quad::empty();
    #[unroll]
    for i in 0..4usize {
        quad.insert(i, values[index * 4 + i]);
    }
    quad
}

#[cube]
impl SharedMemory {
    /// Puts a fragment in two consecutive tiles whose sum keeps 16 of its bits.
    pub fn put_split(&self, tiles: u32, fragment: &Fragment) {
        let mut rest = fragment.copy();
        rest.add_scaled(&self.put_rounded(tiles, fragment), Rows::new(-1.0f32));
        self.put(tiles + TILE, &rest);
    }

    /// Adds to row `i` of `sum` each row `j` of `parts` consecutive tiles for which `(i, j)` is in
    /// `triangle`: [`Triangle::Lower`] makes a running sum down the rows.
    pub fn add_running_sum(
        &self,
        sum: &mut Fragment,
        tiles: u32,
        #[comptime] parts: u32,
        #[comptime] triangle: Triangle,
    ) {
        let mut ones = self.filled(1.0f32);
        ones.keep(triangle);
        let ones = ones.operand();
        #[unroll]
        for part in 0..parts {
            self.add_register_product(sum, &ones, plain(tiles + comptime![part * TILE]));
        }
    }

    /// Writes `T = (I − A)⁻¹`, transposed, to the tile `result`. `a_transposed` is strictly upper triangular.
    ///
    /// All of it is f32. Two warps find the diagonal quarters by forward substitution, which unlike
    /// sums of powers of `A` does not cancel. All four then find `T₁₀ = T₁₁ A₁₀ T₀₀`.
    ///
    /// No thread may still be using the [`SYSTEM_BYTES`] at `system`, nor the result's tile. It ends in a rendezvous.
    pub fn invert(&self, a_transposed: &Fragment, system: u32, result: u32) {
        let engine = comptime![self.engine];
        // There a tile has no address that another thread could write to.
        let is_cooperative = comptime![engine.is_cooperative()];
        let system = if is_cooperative { self.exchange() } else { system };
        for i in 0..trips(16usize, engine) {
            let address = system + row(2 * i) * PITCH + column(2 * i) * 4;
            self.set_pair(address, a_transposed.values[2 * i], a_transposed.values[2 * i + 1]);
        }
        self.rendezvous();

        // A warp's number fixes its scheduler, so cubes take turns to spread the work over all four.
        let part = (warp() + CUBE_POS as u32) % WARPS;
        let (half, mut x) = (part % 2, Array::<f32>::new(HALF as usize));
        let (diagonal, own_row) = (system + half * (LOWER + RIGHT), half * HALF + lane());
        if part < 2 {
            self.substitute_half(&mut x, diagonal);
        }
        self.warp_barrier();
        if part < 2 {
            for vector16 in 0..trips(4usize, engine) {
                let (first, second) = (quad_of(&x, 2 * vector16), quad_of(&x, 2 * vector16 + 1));
                self.set_quads(diagonal + lane() * PITCH + vector16 as u32 * 32, first, second);
                if comptime![!is_cooperative] {
                    let address = vector16_address(result, own_row, half * 4 + vector16 as u32);
                    self.set_vector16(address, first, second);
                }
            }
        } else if comptime![!is_cooperative] {
            for vector16 in 0..2u32 {
                let zeros = Quad::new(0.0f32);
                self.set_vector16(vector16_address(result, HALF + lane(), half * 2 + vector16), zeros, zeros);
            }
        }
        self.rendezvous();

        // The lower left quarter is free for `A₁₀ T₀₀`. Each thread takes eight rows of one column.
        let (own, rows) = (system + lane() * PITCH, RIGHT + part * 32);
        let (first, second) = self.combine_rows(system + rows, own, comptime![HALF / 4].runtime());
        self.set_quads(own + LOWER + part * 32, first, second);
        self.rendezvous();
        let (first, second) = self.combine_rows(system + LOWER + rows, own + LOWER, 2 * part + 2);
        if is_cooperative {
            self.set_quads(own + rows, first, second);
            self.rendezvous();
            self.put(result, &self.upper_quarters(system));
        } else {
            self.set_vector16(vector16_address(result, lane(), 4 + part), first, second);
        }
        self.rendezvous();
    }

    /// The matrix at `system`, with zeros for its lower left quarter.
    fn upper_quarters(&self, system: u32) -> Fragment {
        let mut fragment = Fragment::uninitialised(self.engine);
        for e in 0..trips(32usize, self.engine) {
            let value = self.float(system + row(e) * PITCH + column(e) * 4);
            fragment.values[e] = select(row(e) / HALF > column(e) / HALF, 0.0f32, value);
        }
        fragment
    }

    /// Finds this lane's column of the inverse of the quarter at `matrix`.
    fn substitute_half(&self, x: &mut Array<f32>, matrix: u32) {
        let engine = comptime![self.engine];
        for i in 0..trips(HALF as usize, engine) {
            x[i] = select(i as u32 == lane(), 1.0f32, 0.0f32);
        }
        if comptime![engine.unrolls()] {
            // Too long for the compiler to unroll unasked, and rolled, `x` would leave the registers.
            #[unroll]
            for m in 0..comptime![HALF as usize - 1] {
                let factor = x[m];
                #[unroll]
                for block in comptime![(m + 1) / 4]..8usize {
                    self.add_four(x, block, matrix + m as u32 * PITCH, factor);
                }
            }
        } else {
            for m in 0..trips(comptime![HALF as usize - 1], self.engine) {
                let factor = x[m];
                for block in (m + 1) / 4..8usize {
                    self.add_four(x, block, matrix + m as u32 * PITCH, factor);
                }
            }
        }
    }

    /// The sum of the rows of eight values from `rows` on, weighted by `quads` quads at `weights`.
    fn combine_rows(&self, rows: u32, weights: u32, quads: u32) -> (Quad, Quad) {
        let mut first = Quad::new(0.0f32);
        let mut second = Quad::new(0.0f32);
        for quad in 0..quads {
            let weights = self.quad(weights + quad * 16);
            for i in 0..trips(4usize, self.engine) {
                let (row, weight) =
                    (rows + (quad * 4 + i as u32) * PITCH, Quad::new(weights.extract_dynamic(i)));
                first += self.quad(row) * weight;
                second += self.quad(row + 16) * weight;
            }
        }
        (first, second)
    }

    fn set_quads(&self, address: u32, first: Quad, second: Quad) {
        if self.has_ptx() {
            ptx::store::<Quad>(self.shared(address), first, ".v4.f32");
            ptx::store::<Quad>(self.shared(address + 16), second, ".v4.f32");
        } else {
            self.set_eight(address, 4u32, first, second);
        }
    }

    /// Rounds eight values to a 16-byte vector of a tile.
    fn set_vector16(&self, address: u32, first: Quad, second: Quad) {
        if self.has_ptx() {
            let mut words = Words::empty();
            #[unroll]
            for i in 0..4usize {
                let (quad, low) = (if comptime![i < 2] { first } else { second }, comptime![i % 2 * 2]);
                words.insert(i, ptx::pack(quad.extract(low), quad.extract(comptime![low + 1]), "bf16"));
            }
            self.set_words(address, words);
        } else {
            self.set_eight(address, 2u32, first, second);
        }
    }

    fn set_eight(&self, address: u32, step: u32, first: Quad, second: Quad) {
        for i in 0..trips(8usize, self.engine) {
            self.set_float(address + i as u32 * step, select(i < 4, first, second).extract_dynamic(i % 4));
        }
    }

    fn add_four(&self, x: &mut Array<f32>, block: usize, row: u32, factor: f32) {
        let quad = self.quad(row + block as u32 * 16);
        #[unroll]
        for i in 0..4usize {
            x[block * 4 + i] += quad.extract(i) * factor;
        }
    }
}
