//! A cube's shared memory and barriers.

use cubecl::prelude::*;

use super::{
    Engine, Format, Fragment, MOST_WARPGROUPS, Packed, TILE,
    cooperative::{self, TILE_WORDS},
    fragment::{Columns, Rows, column, pair, row, thread, trips},
    ptx::{self, Pair, Quad, Words},
};

/// What every kernel is launched with, to open its [`SharedMemory`].
#[derive(CubeType, CubeLaunch)]
pub struct Launch {
    /// See [`Engine::scratch`].
    pub scratch: Box<[u32]>,
    pub cubes: u32,
    #[cube(comptime)]
    pub engine: Engine,
}

/// Memory that the threads of a cube share, addressed in bytes.
///
/// A tile's rows are 128 bytes long, and their 16-byte vectors are swizzled so that neither rows
/// nor columns meet a bank conflict. Warp `w` owns rows `16w..16w + 16`: it alone puts, gets, loads
/// and stores them, so only a product or a transpose needs a [`barrier`](Self::barrier) before it.
///
/// [`Engine::Loops`] keeps an f32 in the scratch buffer for every two bytes. [`Engine::Cooperative`] shares only the
/// vectors, and so needs every thread to take part in each product, transpose and store.
#[derive(CubeType)]
pub struct SharedMemory {
    /// The scratch buffer, or what [`Engine::Cooperative`] really shares.
    pub(super) memory: Box<[u32]>,
    /// This thread's part of each tile under that engine.
    pub(super) own_words: Box<[u32]>,
    /// The shared address of address 0, or its index in the scratch buffer.
    base: u32,
    #[cube(comptime)]
    pub(super) bytes: u32,
    #[cube(comptime)]
    pub(super) engine: Engine,
}

#[cube]
pub fn lane() -> u32 {
    UNIT_POS_X % 32
}

#[cube]
pub fn warp() -> u32 {
    UNIT_POS_X / 32
}

/// The address of eight values of a row.
#[cube]
pub(super) fn vector16_address(tile: u32, row: u32, vector16: u32) -> u32 {
    tile + row * 128 + (vector16 ^ (row % 8)) * 16
}

#[cube]
pub(super) fn element_address(tile: u32, row: u32, column: u32) -> u32 {
    vector16_address(tile, row, column / 8) + column % 8 * 2
}

/// This lane's row address for `ldmatrix`, to reach a 16×16 block in a fragment's order.
#[cube]
pub(super) fn block_address(tile: u32, block_row: u32, block_column: u32) -> u32 {
    tile + block_row * 2048 + vector16_address(0, lane() % 16, block_column * 2 + lane() / 16)
}

/// Does as [`block_address`] for the tile's transpose, with `ldmatrix.trans`.
#[cube]
pub(super) fn transposed_block_address(tile: u32, block_row: u32, block_column: u32) -> u32 {
    tile + block_column * 2048
        + vector16_address(0, lane() % 8 + lane() / 16 * 8, block_row * 2 + lane() / 8 % 2)
}

/// This lane's address for the `block`th sixteen columns of a fragment.
#[cube]
fn own_block_address(tile: u32, block: u32, #[comptime] transpose: bool) -> u32 {
    if transpose { transposed_block_address(tile, warp(), block) } else { block_address(tile, warp(), block) }
}

#[cube]
fn own_element_address(tile: u32, e: usize, #[comptime] transpose: bool) -> u32 {
    if transpose {
        element_address(tile, column(e), row(e))
    } else {
        element_address(tile, row(e), column(e))
    }
}

impl SharedMemory {
    /// The f32s that a cube needs under [`Engine::Loops`]. A last tile for each warpgroup stands in for registers.
    pub(super) fn scratch_len(bytes: u32) -> u32 {
        (bytes.next_multiple_of(TILE) + MOST_WARPGROUPS * TILE) / 2
    }
}

#[cube]
impl SharedMemory {
    /// Opens `bytes` of shared memory, or ends a cube that only pads the grid.
    pub fn open(launch: Launch, #[comptime] bytes: u32) -> SharedMemory {
        if CUBE_POS as u32 >= launch.cubes {
            terminate!();
        }
        let engine = comptime![launch.engine];
        let base = if comptime![engine.has_ptx()] {
            let shared = Shared::<[u32]>::new_aligned_slice(comptime![bytes.max(4) as usize / 4], 1024usize);
            ptx::shared_address::<u32>(shared.as_ptr())
        } else {
            CUBE_POS as u32 * comptime![SharedMemory::scratch_len(bytes)]
        };
        // SAFETY: each of these allocations lasts as long as the kernel.
        unsafe {
            if comptime![engine.is_cooperative()] {
                let (start, end) = comptime![cooperative::shared_range(bytes)];
                let shared =
                    Shared::<[u32]>::new_aligned_slice(comptime![(end - start) as usize / 4], 16usize);
                let own = Array::<u32>::new(comptime![(bytes / TILE).max(1) as usize * TILE_WORDS]);
                let (memory, own_words) = (shared.as_boxed_unchecked(), own.as_boxed_unchecked());
                SharedMemory { memory, own_words, base, bytes, engine }
            } else {
                let own_words = launch.scratch.as_boxed_unchecked();
                SharedMemory { memory: launch.scratch, own_words, base, bytes, engine }
            }
        }
    }

    pub(super) fn has_ptx(&self) -> comptime_type!(bool) {
        comptime![self.engine.has_ptx()]
    }

    pub(super) fn shared(&self, address: u32) -> u32 {
        self.base + address
    }

    pub(super) fn thread(&self) -> u32 {
        thread(self.engine)
    }

    /// The address through which the engines without PTX pass registers between threads.
    pub(super) fn exchange(&self) -> u32 {
        if comptime![self.engine.is_cooperative()] {
            comptime![cooperative::exchange(self.bytes)].runtime()
        } else {
            comptime![self.bytes.next_multiple_of(TILE)] + UNIT_POS_Y * TILE
        }
    }

    /// Makes every thread's writes, and the copies that it has awaited, visible to all.
    pub fn barrier(&self) {
        if comptime![self.engine == Engine::Wgmma] {
            ptx::fence_for_wgmma();
        }
        self.rendezvous();
    }

    /// Waits for every thread to be done reading. Cheaper than a [`barrier`](Self::barrier).
    pub fn rendezvous(&self) {
        if comptime![self.engine == Engine::Loops] {
            sync_storage();
        } else {
            sync_cube();
        }
    }

    /// Has the next barrier order this cube's writes to buffers too, which in SPIR-V it would not. Every thread must reach it.
    pub fn fence_buffers(&self) {
        if comptime![self.engine.is_cooperative()] {
            sync_storage();
        }
    }

    /// Orders the accesses of one warp to its own rows. Every warp must reach it.
    pub fn warp_barrier(&self) {
        if comptime![self.engine.has_warps()] {
            sync_plane();
        } else {
            self.rendezvous();
        }
    }

    /// Closes the group of copies started since the last call.
    pub fn commit_copies(&self) {
        if self.has_ptx() {
            ptx::commit_copies();
        }
    }

    /// Waits for this thread's copies, but for the newest `groups_left` groups.
    pub fn await_copies(&self, #[comptime] groups_left: u32) {
        if self.has_ptx() {
            ptx::await_copies(groups_left);
        }
    }

    /// `values` as lane `source` of this warp has them. Every thread must take part.
    pub fn shuffle(&self, values: Pair, source: u32) -> Pair {
        if comptime![self.engine.has_warps()] {
            let source = self.plane_lane(source);
            pair(plane_shuffle(values.extract(0usize), source), plane_shuffle(values.extract(1usize), source))
        } else {
            self.set_pair(self.exchange() + UNIT_POS_X * 8, values.extract(0usize), values.extract(1usize));
            self.rendezvous();
            let result = self.pair(self.exchange() + (warp() * 32 + source) * 8);
            self.rendezvous();
            result
        }
    }

    /// [`shuffle`](Self::shuffle) for one value.
    pub(super) fn shuffle_one(&self, value: f32, source: u32) -> f32 {
        if comptime![self.engine.has_warps()] {
            plane_shuffle(value, self.plane_lane(source))
        } else {
            self.shuffle(Pair::new(value), source).extract(0usize)
        }
    }

    /// Where a lane of this warp lies in its plane, which may hold two warps.
    fn plane_lane(&self, lane: u32) -> u32 {
        if self.has_ptx() { lane } else { UNIT_POS_PLANE / 32 * 32 + lane }
    }

    /// Which of the cube's warpgroups this thread is in. The shuffle tells the compiler that a warp agrees
    /// on it, which keeps the addresses made from it out of the threads' registers.
    pub fn warpgroup(&self) -> u32 {
        if self.has_ptx() { plane_shuffle(UNIT_POS_Y, 0u32) } else { UNIT_POS_Y }
    }

    /// The sums of `values` over each run of `lanes` lanes, a power of two.
    pub fn sum_lanes(&self, values: Pair, #[comptime] lanes: u32) -> Pair {
        let mut sum = values;
        for step in 0..trips(comptime![lanes.ilog2() as usize], self.engine) as u32 {
            sum += self.shuffle(sum, lane() ^ (1u32 << step));
        }
        sum
    }

    /// Completes the sums that [`Fragment::row_dots`] began.
    pub fn sum_rows(&self, partial: Rows) -> Rows {
        self.sum_lanes(partial, 4u32)
    }

    /// `2^x`.
    pub fn exp2(&self, x: f32) -> f32 {
        if self.has_ptx() { ptx::exp2(x) } else { (x * std::f32::consts::LN_2).exp() }
    }

    pub fn exp2_rows(&self, x: Rows) -> Rows {
        pair(self.exp2(x.extract(0usize)), self.exp2(x.extract(1usize)))
    }

    /// The reciprocals of values that are far from zero and from infinity.
    pub fn recip_rows(&self, x: Rows) -> Rows {
        if self.has_ptx() {
            pair(ptx::recip(x.extract(0usize)), ptx::recip(x.extract(1usize)))
        } else {
            x.recip()
        }
    }

    pub fn float(&self, address: u32) -> f32 {
        if self.has_ptx() {
            ptx::load::<f32>(self.shared(address), 0u32, ".f32")
        } else {
            f32::reinterpret(self.word(address))
        }
    }

    pub fn set_float(&self, address: u32, value: f32) {
        if self.has_ptx() {
            ptx::store::<f32>(self.shared(address), value, ".f32");
        } else {
            self.set_word(address, u32::reinterpret(value));
        }
    }

    /// Where the engines without PTX keep an address in `memory`.
    pub(super) fn word_index(&self, address: u32) -> usize {
        if comptime![self.engine.is_cooperative()] {
            (address - comptime![cooperative::shared_range(self.bytes).0]) as usize / 4
        } else {
            (self.base + address / 2) as usize
        }
    }

    pub(super) fn word(&self, address: u32) -> u32 {
        self.memory[self.word_index(address)]
    }

    pub(super) fn set_word(&self, address: u32, word: u32) {
        // SAFETY: the threads of a cube all write to its shared memory, and the kernels' barriers order those writes.
        let words = unsafe { self.memory.as_mut_unchecked() };
        words[self.word_index(address)] = word;
    }

    pub(super) fn pair(&self, address: u32) -> Pair {
        if self.has_ptx() {
            ptx::load::<Pair>(self.shared(address), 0u32, ".v2.f32")
        } else {
            pair(self.float(address), self.float(address + 4))
        }
    }

    pub(super) fn set_pair(&self, address: u32, first: f32, second: f32) {
        if self.has_ptx() {
            ptx::store::<Pair>(self.shared(address), pair(first, second), ".v2.f32");
        } else {
            self.set_float(address, first);
            self.set_float(address + 4, second);
        }
    }

    pub(super) fn quad(&self, address: u32) -> Quad {
        if self.has_ptx() {
            ptx::load::<Quad>(self.shared(address), 0u32, ".v4.f32")
        } else {
            let mut quad = Quad::empty();
            #[unroll]
            for i in 0..4usize {
                quad.insert(i, self.float(address + comptime![4 * i as u32]));
            }
            quad
        }
    }

    pub(super) fn set_quad(&self, address: u32, quad: Quad) {
        if self.has_ptx() {
            ptx::store::<Quad>(self.shared(address), quad, ".v4.f32");
        } else {
            #[unroll]
            for i in 0..4usize {
                self.set_float(address + comptime![4 * i as u32], quad.extract(i));
            }
        }
    }

    /// The entries of a vector for this thread's rows.
    pub fn rows(&self, vector: u32) -> Rows {
        let address = vector + row(0usize) * 4;
        if self.has_ptx() {
            pair(self.float(address), ptx::load::<f32>(self.shared(address), 32u32, ".f32"))
        } else {
            pair(self.float(address), self.float(address + 32))
        }
    }

    /// Writes a vector from values that the four threads of each row agree on.
    pub fn set_rows(&self, vector: u32, values: Rows) {
        if lane().is_multiple_of(4) {
            self.set_float(vector + row(0usize) * 4, values.extract(0usize));
            self.set_float(vector + row(2usize) * 4, values.extract(1usize));
        }
    }

    /// The entries of a vector for this thread's columns.
    pub fn columns(&self, vector: u32) -> Columns {
        let (address, mut values) = (vector + column(0usize) * 4, Array::<f32>::new(16usize));
        if self.has_ptx() {
            #[unroll]
            for block in 0..8usize {
                let two = ptx::load::<Pair>(self.shared(address), comptime![block as u32 * 32], ".v2.f32");
                values[block * 2] = two.extract(0usize);
                values[block * 2 + 1] = two.extract(1usize);
            }
        } else {
            for i in 0..trips(16usize, self.engine) {
                values[i] = self.float(address + (i / 2 * 32 + i % 2 * 4) as u32);
            }
        }
        Columns { values }
    }

    pub fn filled(&self, value: f32) -> Fragment {
        Fragment::filled(value, self.engine)
    }

    /// Reads this warp's rows of a tile.
    pub fn get(&self, tile: u32) -> Fragment {
        self.read(tile, false)
    }

    /// Reads this warp's rows of a tile's transpose.
    pub fn get_transposed(&self, tile: u32) -> Fragment {
        self.read(tile, true)
    }

    fn read(&self, tile: u32, #[comptime] transpose: bool) -> Fragment {
        if comptime![!self.engine.is_cooperative()] {
            self.read_shared(tile, transpose)
        } else if transpose {
            self.transposed_part(&self.own_part(tile)).unpack(self.engine)
        } else {
            self.own_part(tile).unpack(self.engine)
        }
    }

    fn read_shared(&self, tile: u32, #[comptime] transpose: bool) -> Fragment {
        let engine = comptime![self.engine];
        let mut packed = Packed::uninitialised(engine);
        if comptime![engine.has_ptx()] {
            #[unroll]
            for block in 0..4usize {
                let address = own_block_address(tile, comptime![block as u32], transpose);
                let words = ptx::load_matrices(self.shared(address), transpose);
                #[unroll]
                for i in 0..4usize {
                    packed.words[comptime![block * 4 + i]] = words.extract(i);
                }
            }
        } else {
            for e in 0..trips(32usize, self.engine) {
                packed.words[e] = u32::reinterpret(self.float(own_element_address(tile, e, transpose)));
            }
        }
        packed.unpack(engine)
    }

    /// Rounds a fragment to an operand, in this warp's rows of a tile.
    pub fn put(&self, tile: u32, fragment: &Fragment) {
        self.put_packed(tile, &fragment.pack(Format::Bf16));
    }

    /// Does as [`put`](Self::put), and returns the values that the tile now holds.
    pub fn put_rounded(&self, tile: u32, fragment: &Fragment) -> Fragment {
        let packed = fragment.pack(Format::Bf16);
        self.put_packed(tile, &packed);
        packed.unpack(self.engine)
    }

    pub fn put_packed(&self, tile: u32, packed: &Packed) {
        self.write(tile, packed, false);
    }

    /// Writes this warp's rows of a tile's transpose, which cross every warp's rows of the tile.
    pub fn put_transposed(&self, tile: u32, packed: &Packed) {
        self.write(tile, packed, true);
    }

    fn write(&self, tile: u32, packed: &Packed, #[comptime] transpose: bool) {
        if comptime![self.engine == Engine::Wgmma] {
            #[unroll]
            for block in 0..4usize {
                let address = own_block_address(tile, comptime![block as u32], transpose);
                ptx::store_matrices(self.shared(address), packed.block(block), transpose);
            }
        } else if comptime![self.engine == Engine::Mma] {
            #[unroll]
            for i in 0..16usize {
                let (mut word, e) = (packed.words[i], comptime![2 * i]);
                let mut address = element_address(tile, row(e), column(e));
                if transpose {
                    word = ptx::transpose_matrix(word);
                    let (row, column) = (column(e) / 8 * 8 + row(e) % 8, row(e) / 8 * 8 + column(e) % 8);
                    address = element_address(tile, row, column);
                }
                ptx::store::<u32>(self.shared(address), word, ".b32");
            }
        } else if comptime![self.engine.is_cooperative() && transpose] {
            self.set_own_part(tile, &self.transposed_part(packed));
        } else if comptime![self.engine.is_cooperative()] {
            self.set_own_part(tile, packed);
        } else {
            for e in 0..trips(32usize, self.engine) {
                self.set_float(own_element_address(tile, e, transpose), f32::reinterpret(packed.words[e]));
            }
        }
    }

    pub(super) fn words(&self, address: u32) -> Words {
        ptx::load::<Words>(self.shared(address), 0u32, ".v4.b32")
    }

    pub(super) fn set_words(&self, address: u32, words: Words) {
        ptx::store::<Words>(self.shared(address), words, ".v4.b32");
    }
}
