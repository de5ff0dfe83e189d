//! 64×64 tiles, worked on by a warpgroup of 128 threads. Nothing here knows any recurrence.
//!
//! A tile lies in one of three places: in a [`Matrix`] in global memory, at an address in the
//! cube's [`SharedMemory`] as a bf16 operand, or spread over the threads' registers as an f32 [`Fragment`].
//! Only this module differs between [`Engine`]s, so the algorithms above it run unchanged on a
//! device without tensor cores. The exceptions are `hopper` and `warp_sum`.

mod anticipate;
pub mod arguments;
mod band;
mod bounds;
mod column_sums;
mod cooperative;
mod diagonal;
mod exact;
mod floats;
mod fragment;
mod hardware;
mod hopper;
mod matrix;
mod narrow;
mod product;
mod ptx;
mod remainder;
mod rotation;
mod rounded;
mod shared_memory;
mod triangle;
#[cfg(feature = "cuda")]
mod warp_sum;

pub use band::{Band, Run, own_rows};
use burn::tensor::DType;
pub use floats::{Floats, FloatsLaunch, StateBuffer, StateBufferLaunch, emit_rows};
pub use fragment::{Columns, Fragment, Packed, Rows, Triangle, pair, rolled};
pub use hardware::{engine, hardware};
pub use hopper::broadcast::{BROADCAST_BYTES, Broadcast, MAX_CLUSTER};
#[cfg(feature = "cuda")]
pub use hopper::load_pipeline::{CLUSTER_CUBES, LoadPipeline, PIPELINE_STAGE_BYTES, Source, address_of};
#[cfg(feature = "cuda")]
pub use hopper::octet::{Octet, widened};
#[cfg(feature = "cuda")]
pub use hopper::store_staging::{STAGING_ROWS, StoreStaging};
#[cfg(feature = "cuda")]
pub use hopper::warpgroups::{await_signal, signal};
#[cfg(feature = "cuda")]
pub use hopper::wide::{MOST_BLOCKS, WideShape, WideSum};
pub use matrix::{Format, Matrix, MatrixLaunch, Region, VECTOR16_LEN, is_vector16_aligned};
pub use narrow::{Narrow, narrow_place, rounded_pair};
pub use product::{Operand, plain, transposed};
pub use ptx::Pair;
pub use ptx::{Quad, Words, exp2, prefetch, recip, root, shared_address};
#[cfg(feature = "cuda")]
pub use ptx::{opaque, pack};
pub use rotation::{PAIRS, PairFloats, PairFloatsLaunch};
pub use shared_memory::{Launch, LaunchLaunch, SharedMemory, lane, warp};
pub use triangle::SYSTEM_BYTES;
#[cfg(feature = "cuda")]
pub use warp_sum::{Corner, Factors, WarpSum};

use super::Spec;

/// The rows and the columns of a tile, and so the tokens of a chunk.
pub const SIDE: u32 = 64;
/// The addresses that a tile takes in a [`SharedMemory`].
pub const TILE: u32 = SIDE * SIDE * 2;
/// The addresses that a vector of one f32 for each row takes.
pub const VECTOR: u32 = SIDE * 4;
/// The threads of a warpgroup, which works on one tile at a time.
pub const THREADS: u32 = 128;
/// The warpgroups that can share a cube and its shared memory under [`Engine::Loops`].
pub const MOST_WARPGROUPS: u32 = 2;
pub const WARPS: u32 = THREADS / 32;

/// What multiplies tiles.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Engine {
    /// Plain f32 loops over a scratch buffer that stands in for shared memory.
    Loops,
    /// Vulkan's cooperative matrices, on f32 activations.
    Cooperative(cooperative::Adapter),
    /// `mma.sync`, from Ampere on.
    Mma,
    /// Hopper's `wgmma`.
    Wgmma,
}

impl Engine {
    /// Whether the kernels are NVIDIA's own instructions, with their tiles in shared memory.
    pub fn has_ptx(self) -> bool {
        matches!(self, Self::Mma | Self::Wgmma)
    }

    /// Whether operands are rounded to bf16.
    pub fn rounds(self) -> bool {
        self != Self::Loops
    }

    /// Whether several warpgroups of a cube can work on the same tiles.
    pub fn shares_tiles(self) -> bool {
        !self.is_cooperative()
    }

    fn is_cooperative(self) -> bool {
        matches!(self, Self::Cooperative(_))
    }

    /// Whether a warp can shuffle, and wait for itself alone.
    fn has_warps(self) -> bool {
        self.has_ptx() || matches!(self, Self::Cooperative(adapter) if adapter.has_wide_planes)
    }

    /// Whether loops over a thread's elements have constant ends. See [`fragment::trips`].
    fn unrolls(self) -> bool {
        self.has_ptx() || matches!(self, Self::Cooperative(adapter) if !adapter.is_software)
    }

    /// The dtype of a buffer of whole tiles.
    pub fn tile_dtype(self) -> DType {
        if self.rounds() { DType::BF16 } else { DType::F32 }
    }

    /// The [`Launch::scratch`] of `cubes` cubes that each open `bytes` of shared memory.
    pub fn scratch(self, cubes: usize, bytes: u32) -> Spec {
        let per_cube = SharedMemory::scratch_len(bytes) as usize;
        Spec::new(if self == Self::Loops { [cubes.max(1), per_cube] } else { [1, 1] }, DType::U32)
    }
}
