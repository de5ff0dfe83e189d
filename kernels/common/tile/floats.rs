//! Moves f32 vectors, tiles and states between global memory and a cube.

use cubecl::prelude::*;

use super::{
    Fragment, Region, Rows, SIDE, SharedMemory, THREADS, TILE,
    fragment::{FragmentExpand, column, pair, row, trips},
    lane,
    matrix::first_vector16,
    ptx::{self, Pair, Quad, Words},
    shared_memory::{SharedMemoryExpand, vector16_address},
};

#[cube]
impl SharedMemory {
    /// Starts to copy `count` consecutive vectors of f32 bits, from vector `first` of `source`.
    pub fn fetch_vectors(&self, source: &[Words], first: u32, address: u32, #[comptime] count: u32) {
        if UNIT_POS_X < comptime![count * 16] {
            self.fetch_quad(source, first * 16 + UNIT_POS_X, address + UNIT_POS_X * 16);
        }
    }

    /// Has this thread start to copy the bits of four f32s.
    pub fn fetch_quad(&self, source: &[Words], index: u32, address: u32) {
        if self.has_ptx() {
            ptx::copy_async(self.shared(address), source[index as usize..].as_ptr(), 0u32);
        } else {
            #[unroll]
            for i in 0..4usize {
                let value = f32::reinterpret(source[index as usize].extract(i));
                self.set_float(address + comptime![4 * i as u32], value);
            }
        }
    }

    /// Writes a fragment's last row as a vector.
    pub fn set_last_row(&self, vector: u32, fragment: &Fragment) {
        if row(2usize) == SIDE - 1 {
            for block in 0..trips(8usize, self.engine) {
                let e = block * 4 + 2;
                self.set_pair(vector + column(e) * 4, fragment.values[e], fragment.values[e + 1]);
            }
        }
    }

    /// Completes each row's sum, and writes the sums as a vector here.
    pub fn put_row_sums(&self, vector: u32, partial: Rows) {
        let (is_lower, upper, lower) = (lane() % 2 == 1, partial.extract(0usize), partial.extract(1usize));
        let mut sum =
            select(is_lower, lower, upper) + self.shuffle_one(select(is_lower, upper, lower), lane() ^ 1);
        sum += self.shuffle_one(sum, lane() ^ 2);
        if lane() % 4 < 2 {
            self.set_float(vector + (row(0usize) + lane() % 2 * 8) * 4, sum);
        }
    }

    /// The converse of [`fetch_vectors`](Self::fetch_vectors).
    pub fn emit_vectors(&self, target: &mut [Quad], first: u32, address: u32, #[comptime] count: u32) {
        if UNIT_POS_X < comptime![count * 16] {
            target[(first * 16 + UNIT_POS_X) as usize] = self.quad(address + UNIT_POS_X * 16);
        }
    }

    /// Completes each row's sum, and writes the sums as vector `index` of `target`.
    pub fn emit_row_sums(&self, partial: Rows, target: &mut [f32], index: u32) {
        emit_rows(self.sum_rows(partial), target, index);
    }
}

/// Writes vector `index` of `target` from values that the four threads of each row agree on.
#[cube]
pub fn emit_rows(values: Rows, target: &mut [f32], index: u32) {
    if lane().is_multiple_of(4) {
        target[(index * SIDE + row(0usize)) as usize] = values.extract(0usize);
        target[(index * SIDE + row(2usize)) as usize] = values.extract(1usize);
    }
}

#[cube]
impl Fragment {
    /// Writes this as fragment `index` of a buffer, as it lies in the registers.
    pub fn spill(&self, buffer: &mut [Quad], index: u32) {
        for block in 0..trips(8usize, self.engine) {
            let mut quad = Quad::empty();
            #[unroll]
            for i in 0..4usize {
                quad.insert(i, self.values[block * 4 + i]);
            }
            buffer[((index * 8 + block as u32) * THREADS + UNIT_POS_X) as usize] = quad;
        }
    }

    /// Reads what [`spill`](Self::spill) wrote.
    pub fn reload(&mut self, buffer: &[Quad], index: u32) {
        for block in 0..trips(8usize, self.engine) {
            let quad = buffer[((index * 8 + block as u32) * THREADS + UNIT_POS_X) as usize];
            #[unroll]
            for i in 0..4usize {
                self.values[block * 4 + i] = quad.extract(i);
            }
        }
    }

    /// Writes this to the 16 KiB at `address`, for the same thread of another warpgroup.
    pub fn stash(&self, smem: &SharedMemory, address: u32) {
        for block in 0..trips(8usize, self.engine) {
            let mut quad = Quad::empty();
            #[unroll]
            for i in 0..4usize {
                quad.insert(i, self.values[block * 4 + i]);
            }
            smem.set_quad(address + (block as u32 * THREADS + UNIT_POS_X) * 16, quad);
        }
    }

    /// Multiplies each element by the one that [`stash`](Self::stash) wrote.
    pub fn multiply_stashed(&mut self, smem: &SharedMemory, address: u32) {
        for block in 0..trips(8usize, self.engine) {
            let quad = smem.quad(address + (block as u32 * THREADS + UNIT_POS_X) * 16);
            #[unroll]
            for i in 0..4usize {
                self.values[block * 4 + i] *= quad.extract(i);
            }
        }
    }

    /// Multiplies by `factor`, and adds what [`emit_pairs`](Self::emit_pairs) would replace.
    #[allow(dead_code, reason = "only CUDA has the products that use it")]
    pub fn scale_and_add_pairs(
        &mut self,
        factor: f32,
        source: &[Pair],
        first: u32,
        pitch: u32,
        rows: u32,
        pairs: u32,
    ) {
        for half in 0..trips(2usize, self.engine) {
            let (row, place) = (row(2 * half), column(0usize) / 2);
            let (start, left) =
                (first + row * pitch + place, select(row < rows, pairs as i32 - place as i32, 0i32));
            for block in 0..trips(8usize, self.engine) {
                // What lies outside reads the buffer's first pair, so that no load waits for a branch.
                let terms = source[select(left > block as i32 * 4, start as usize + block * 4, 0usize)];
                let e = block * 4 + half * 2;
                self.values[e] = fma(self.values[e], factor, terms.extract(0usize));
                self.values[e + 1] = fma(self.values[e + 1], factor, terms.extract(1usize));
            }
        }
    }

    /// Writes the first `rows` rows and `pairs` pairs of columns, with `pitch` pairs from one row to the next.
    #[allow(dead_code, reason = "only CUDA has the products that use it")]
    pub fn emit_pairs(&self, target: &mut [Pair], first: u32, pitch: u32, rows: u32, pairs: u32) {
        for half in 0..trips(2usize, self.engine) {
            let (row, place) = (row(2 * half), column(0usize) / 2);
            let (start, left) =
                (first + row * pitch + place, select(row < rows, pairs as i32 - place as i32, 0i32));
            for block in 0..trips(8usize, self.engine) {
                let e = block * 4 + half * 2;
                if left > block as i32 * 4 {
                    target[start as usize + block * 4] = pair(self.values[e], self.values[e + 1]);
                }
            }
        }
    }

    /// Writes the last row as vector `index` of `target`.
    pub fn emit_last_row(&self, target: &mut [f32], index: u32) {
        if row(2usize) == SIDE - 1 {
            for i in 0..trips(16usize, self.engine) {
                let e = i / 2 * 4 + 2 + i % 2;
                target[(index * SIDE + column(e)) as usize] = self.values[e];
            }
        }
    }
}

/// A dense f32 `[rows, heads, size]` tensor, whose `size` is a multiple of four.
#[derive(CubeType, CubeLaunch)]
pub struct Floats {
    pub data: Box<[Pair]>,
    pub heads: u32,
    pub size: u32,
}

#[cube]
impl Floats {
    fn index(&self, region: Region, e: usize) -> usize {
        let row = (region.first_row + row(e)) * self.heads + region.head;
        (row * (self.size / 2) + (region.block * SIDE + column(0usize)) / 2) as usize + e / 4 * 4
    }

    fn holds(&self, region: Region, e: usize) -> bool {
        select(region.block * SIDE + column(e) < self.size, region.rows, 0u32) > row(e)
    }

    /// Starts to copy a region's left and right halves to two tiles. Loaded straight to registers,
    /// it would come in several batches, each waiting for the one before.
    pub fn fetch(&self, smem: &SharedMemory, region: Region, tiles: u32) {
        if smem.has_ptx() {
            let (first_row, vector16) = first_vector16(smem);
            #[unroll]
            for copy in 0..8u32 {
                let (half, skipped) = (comptime![copy / 4], comptime![copy % 4 * 4]);
                let (row, column) = (first_row + skipped, region.block * SIDE + half * 32 + vector16 * 4);
                let index =
                    ((region.first_row + row) * self.heads + region.head) * (self.size / 2) + column / 2;
                let rows = select(column < self.size, region.rows as i32 - first_row as i32, 0i32);
                let address = smem.shared(vector16_address(tiles + half * TILE, row, vector16));
                ptx::copy_async_or_zero::<Pair>(address, self.data[index as usize..].as_ptr(), rows, skipped);
            }
        }
    }

    /// The region that was fetched to `tiles` and awaited. This warp's rows of them are then free.
    pub fn take(&self, smem: &SharedMemory, region: Region, tiles: u32) -> Fragment {
        let mut fragment = smem.filled(0.0f32);
        smem.warp_barrier();
        for i in 0..trips(16usize, smem.engine) {
            let e = 2 * i;
            let mut values = Pair::new(0.0f32);
            if smem.has_ptx() {
                let vector16 = vector16_address(tiles + (e / 16) as u32 * TILE, row(e), column(e) % 32 / 4);
                values = smem.pair(vector16 + column(e) % 4 * 4);
            } else if self.holds(region, e) {
                values = self.data[self.index(region, e)];
            }
            fragment.values[e] = values.extract(0usize);
            fragment.values[e + 1] = values.extract(1usize);
        }
        smem.warp_barrier();
        fragment
    }

    pub fn write(&mut self, region: Region, fragment: &Fragment) {
        for i in 0..trips(16usize, fragment.engine) {
            if self.holds(region, 2 * i) {
                let index = self.index(region, 2 * i);
                self.data[index] = pair(fragment.values[2 * i], fragment.values[2 * i + 1]);
            }
        }
    }
}

/// Dense f32 `keys × values` matrices, stored either way round. An absent buffer has no keys.
#[derive(CubeType, CubeLaunch)]
pub struct StateBuffer {
    pub data: Box<[f32]>,
    pub keys: u32,
    pub values: u32,
    pub key_stride: u32,
    pub value_stride: u32,
    /// Whether a fragment's rows are values, and its columns keys.
    #[cube(comptime)]
    pub values_by_keys: bool,
}

#[cube]
impl StateBuffer {
    fn index(&self, matrix: u32, key: u32, value: u32) -> usize {
        (matrix * self.keys * self.values + key * self.key_stride + value * self.value_stride) as usize
    }

    /// The key and the value of this thread's element `e`.
    fn place(&self, key_block: u32, value_block: u32, e: usize) -> (u32, u32) {
        let key = if self.values_by_keys { column(e) } else { row(e) };
        let value = if self.values_by_keys { row(e) } else { column(e) };
        (key_block * SIDE + key, value_block * SIDE + value)
    }

    /// A fragment for each of `key_blocks` blocks of keys, with one block of values, or zeros.
    pub fn read(
        &self,
        smem: &SharedMemory,
        is_wanted: bool,
        matrix: u32,
        value_block: u32,
        #[comptime] key_blocks: u32,
    ) -> Sequence<Fragment> {
        let engine = comptime![smem.engine];
        let mut blocks = Sequence::<Fragment>::new();
        #[unroll]
        for block in 0..key_blocks {
            let mut fragment = smem.filled(0.0f32);
            if is_wanted && self.keys > 0 {
                for e in 0..trips(32usize, engine) {
                    let (key, value) = self.place(block, value_block, e);
                    let holds = select(value < self.values, self.keys, 0u32) > key;
                    let element = self.data[select(holds, self.index(matrix, key, value), 0usize)];
                    fragment.values[e] = select(holds, element, 0.0f32);
                }
            }
            blocks.push(fragment);
        }
        blocks
    }

    pub fn write(&mut self, matrix: u32, value_block: u32, blocks: &Sequence<Fragment>) {
        #[unroll]
        for block in 0..blocks.len() {
            let fragment = blocks.index(block);
            for e in 0..trips(32usize, fragment.engine) {
                let (key, value) = self.place(comptime![block as u32], value_block, e);
                if select(value < self.values, self.keys, 0u32) > key {
                    let index = self.index(matrix, key, value);
                    self.data[index] = fragment.values[e];
                }
            }
        }
    }
}
