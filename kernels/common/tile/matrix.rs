//! Moves tiles of activations between global memory and a cube. What lies outside a tensor reads as zero.

use burn_cubecl::tensor::CubeTensor;
use cubecl::prelude::*;

use super::{
    Fragment, SIDE, SharedMemory, TILE,
    fragment::trips,
    ptx::{self, Words},
    shared_memory::vector16_address,
};

/// The elements that move in one access.
pub const VECTOR16_LEN: usize = 8;

/// Whether a tensor starts at a 16-byte vector, and these `strides` through it are whole 16-byte vectors.
pub fn is_vector16_aligned(tensor: &CubeTensor, strides: &[usize]) -> bool {
    tensor.handle.offset_start.unwrap_or(0).is_multiple_of(16)
        && strides.iter().all(|stride| stride.is_multiple_of(VECTOR16_LEN))
}

/// How a [`Matrix`] stores its elements.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Format {
    Bf16,
    /// Converted on its way in: the products' intermediates need bf16's range.
    F16,
    /// For the engines without PTX.
    F32,
}

impl Format {
    /// The type that instructions round to.
    pub fn ptx_name(self) -> &'static str {
        if self == Self::F16 { "f16" } else { "bf16" }
    }
}

/// Up to 64 rows and 64 columns of one head.
#[derive(CubeType, Clone, Copy)]
#[expand(derive(Clone, Copy))]
pub struct Region {
    pub first_row: u32,
    pub rows: u32,
    pub head: u32,
    /// Which 64 columns of the head.
    pub block: u32,
}

#[cube]
impl Region {
    /// One of the whole tiles that lie end to end in a buffer of the kernels' own.
    pub fn tile(index: u32) -> Region {
        Region { first_row: index * SIDE, rows: SIDE, head: 0u32, block: 0u32 }
    }
}

/// A `[rows, heads, size]` tensor of activations. Its size and strides count 16-byte vectors of eight
/// elements, which move in one access.
#[derive(CubeType, CubeLaunch)]
pub struct Matrix {
    pub data: Box<[Words]>,
    pub row_stride: u32,
    pub head_stride: u32,
    pub size: u32,
    #[cube(comptime)]
    pub format: Format,
    /// Whether this holds whole tiles end to end, which need no masks and no strides.
    #[cube(comptime)]
    pub is_tiles: bool,
}

/// A thread moves one 16-byte vector in each of four rows, which lie four apart among its warp's rows.
#[derive(CubeType)]
struct Share {
    /// The first 16-byte vector's index in the matrix.
    index: u32,
    /// From one row's 16-byte vector to the next's.
    step: u32,
    /// The rows that the region has from the first on.
    rows: i32,
    /// The first 16-byte vector's address within a tile.
    offset: u32,
}

/// The row and the 16-byte vector that this thread moves first.
#[cube]
pub(super) fn first_vector16(smem: &SharedMemory) -> (u32, u32) {
    let thread = smem.thread();
    (thread / 32 * 16 + thread % 32 / 8, thread % 8)
}

#[cube]
impl Share {
    fn holds(&self, pass: u32) -> bool {
        self.rows > (pass * 4) as i32
    }

    fn index(&self, pass: u32) -> usize {
        (self.index + pass * self.step) as usize
    }

    /// Four rows on, the swizzle differs in one bit.
    fn address(&self, tile: u32, pass: u32) -> u32 {
        tile + (self.offset ^ (pass % 2 * 64)) + pass * 512
    }
}

#[cube]
impl Matrix {
    fn share(&self, smem: &SharedMemory, region: Region) -> Share {
        let (row, vector16) = first_vector16(smem);
        let offset = vector16_address(0u32, row, vector16);
        if comptime![self.is_tiles] {
            Share { index: (region.first_row + row) * 8 + vector16, step: 32u32, rows: 16i32, offset }
        } else {
            let column = region.block * 8 + vector16;
            Share {
                index: (region.first_row + row) * self.row_stride + region.head * self.head_stride + column,
                step: 4 * self.row_stride,
                rows: select(column < self.size, region.rows as i32 - row as i32, 0i32),
                offset,
            }
        }
    }

    /// Starts to copy a region to a tile. See [`SharedMemory::commit_copies`].
    pub fn fetch(&self, smem: &SharedMemory, region: Region, tile: u32) {
        if comptime![smem.engine.is_cooperative()] {
            self.fetch_own_part(smem, region, tile);
        } else {
            self.fetch_shared(smem, region, tile);
        }
    }

    fn fetch_shared(&self, smem: &SharedMemory, region: Region, tile: u32) {
        let share = self.share(smem, region);
        if comptime![self.format == Format::Bf16] {
            #[unroll]
            for pass in 0..4u32 {
                let address = smem.shared(share.address(tile, pass));
                if self.is_tiles {
                    ptx::copy_async(address, self.data[share.index(0u32)..].as_ptr(), comptime![pass * 512]);
                } else {
                    ptx::copy_async_or_zero::<Words>(
                        address,
                        self.data[share.index(pass)..].as_ptr(),
                        share.rows,
                        comptime![pass * 4],
                    );
                }
            }
        } else {
            for pass in 0..trips(4usize, smem.engine) as u32 {
                self.convert(smem, &share, tile, pass);
            }
        }
    }

    /// Copies a 16-byte vector that does not have the tile's format.
    fn convert(&self, smem: &SharedMemory, share: &Share, tile: u32, pass: u32) {
        let (address, holds) = (share.address(tile, pass), share.holds(pass));
        let index = select(holds, share.index(pass), 0usize);
        if comptime![self.format == Format::F16] {
            let mut words = self.data[index];
            #[unroll]
            for i in 0..4usize {
                words.insert(i, select(holds, ptx::f16_pair_to_bf16(words.extract(i)), 0u32));
            }
            smem.set_words(address, words);
        } else {
            for i in 0..trips(8usize, smem.engine) {
                let bits = self.data[index * 2 + i / 4].extract_dynamic(i % 4);
                smem.set_float(address + i as u32 * 2, select(holds, f32::reinterpret(bits), 0.0f32));
            }
        }
    }

    /// Asks the L2 cache for a region that will be fetched later.
    pub fn anticipate(&self, smem: &SharedMemory, region: Region) {
        if smem.has_ptx() && UNIT_POS_X < region.rows {
            let index = (region.first_row + UNIT_POS_X) * self.row_stride
                + region.head * self.head_stride
                + region.block * 8;
            ptx::prefetch::<Words>(self.data[index as usize..].as_ptr());
        }
    }

    /// Fetches a region and the blocks of columns after it to consecutive tiles.
    pub fn fetch_blocks(&self, smem: &SharedMemory, region: Region, tiles: u32, #[comptime] blocks: u32) {
        #[unroll]
        for block in 0..blocks {
            let region = Region {
                first_row: region.first_row,
                rows: region.rows,
                head: region.head,
                block: region.block + block,
            };
            self.fetch(smem, region, tiles + block * TILE);
        }
    }

    /// Copies this warp's rows of a tile, which has this matrix's format, to a region.
    pub fn store(&mut self, smem: &SharedMemory, region: Region, tile: u32) {
        if comptime![smem.engine.is_cooperative()] {
            self.store_own_part(smem, region, tile);
        } else {
            self.store_shared(smem, region, tile);
        }
    }

    fn store_shared(&mut self, smem: &SharedMemory, region: Region, tile: u32) {
        let share = self.share(smem, region);
        smem.warp_barrier();
        if smem.has_ptx() {
            // All four loads go first, so that their latencies overlap.
            let mut vector16s = Array::<Words>::new(4usize);
            for pass in 0..4u32 {
                vector16s[pass as usize] = smem.words(share.address(tile, pass));
            }
            for pass in 0..4u32 {
                if share.holds(pass) {
                    self.data[share.index(pass)] = vector16s[pass as usize];
                }
            }
        } else {
            for quad in 0..trips(8usize, smem.engine) as u32 {
                let (pass, half) = (quad / 2, quad % 2);
                let mut words = Words::empty();
                #[unroll]
                for i in 0..4usize {
                    let address = share.address(tile, pass) + half * 8 + comptime![2 * i as u32];
                    words.insert(i, u32::reinterpret(smem.float(address)));
                }
                if share.holds(pass) {
                    self.data[share.index(pass) * 2 + half as usize] = words;
                }
            }
        }
        smem.warp_barrier();
    }

    /// Rounds a fragment into a region, by way of a tile that no other warp is reading.
    pub fn emit(&mut self, smem: &SharedMemory, region: Region, fragment: &Fragment, tile: u32) {
        smem.warp_barrier();
        smem.put_packed(tile, &fragment.pack(self.format));
        self.store(smem, region, tile);
    }

    /// Rounds a fragment's transpose to this matrix's format, to be stored after a barrier.
    pub fn put_transposed(&self, smem: &SharedMemory, tile: u32, fragment: &Fragment) {
        smem.put_transposed(tile, &fragment.pack(self.format));
    }

    /// Copies an operand to a region. If its format has to change, that happens in the tile `spare`.
    pub fn store_operand(&mut self, smem: &SharedMemory, region: Region, tile: u32, spare: u32) {
        if comptime![self.format == Format::F16] {
            self.emit(smem, region, &smem.get(tile), spare);
        } else {
            self.store(smem, region, tile);
        }
    }
}
