//! 64×64 tiles, worked on by a team of 128 threads. Nothing here knows any recurrence.
//!
//! A tile lies in one of three places: in a [`Matrix`] in global memory, at an address in the
//! cube's [`Space`] as a bf16 operand, or spread over the threads' registers as an f32 [`Fragment`].
//! Only this module differs between [`Engine`]s, so the algorithms above it run unchanged on a
//! device without tensor cores. The exceptions are `barrier`, `broadcast`, `outbox`, `ring` and `wide`,
//! which are Hopper's alone.

mod band;
mod barrier;
mod bounds;
mod broadcast;
mod exact;
mod floats;
mod fragment;
mod hardware;
mod matrix;
mod narrow;
#[cfg(feature = "cuda")]
mod outbox;
mod product;
mod ptx;
#[cfg(feature = "cuda")]
mod ring;
mod rounded;
mod space;
mod triangle;
#[cfg(feature = "cuda")]
mod wide;

pub use band::{Band, Run, own_rows};
pub use broadcast::{BROADCAST_BYTES, Broadcast, MAX_CLUSTER};
pub use floats::{Floats, FloatsLaunch, StateBuffer, StateBufferLaunch, emit_rows};
pub use fragment::{Columns, Fragment, Packed, Rows, Triangle, pair, rolled};
pub use hardware::hardware;
pub use matrix::{Format, GRANULE, Matrix, MatrixLaunch, Region, is_in_granules};
pub use narrow::{Narrow, narrow_place, rounded_pair};
#[cfg(feature = "cuda")]
pub use outbox::{OUTBOX_ROWS, Outbox};
pub use product::{Operand, plain, transposed};
#[cfg(feature = "cuda")]
pub use ptx::{Pair, opaque, pack};
pub use ptx::{Quad, Words, exp2, prefetch, recip, shared_address};
#[cfg(feature = "cuda")]
pub use ring::{CLUSTER, RING_STAGE_BYTES, Ring, Source, address_of};
pub use space::{Launch, LaunchLaunch, Space, lane, warp};
pub use triangle::SYSTEM_BYTES;
#[cfg(feature = "cuda")]
pub use wide::{MOST_BLOCKS, WideShape, WideSum};

/// The rows and the columns of a tile, and so the tokens of a chunk.
pub const SIDE: u32 = 64;
/// The addresses that a tile takes in a [`Space`].
pub const TILE: u32 = SIDE * SIDE * 2;
/// The addresses that a vector of one f32 for each row takes.
pub const VECTOR: u32 = SIDE * 4;
/// The threads of a team, which works on one tile at a time.
pub const THREADS: u32 = 128;
/// The teams that can share a cube and its space under [`Engine::Loops`].
pub const MOST_TEAMS: u32 = 2;
pub const WARPS: u32 = THREADS / 32;

/// What multiplies tiles.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Engine {
    /// Plain f32 loops over a scratch buffer that stands in for shared memory.
    Loops,
    /// `mma.sync`, from Ampere on.
    Mma,
    /// Hopper's `wgmma`.
    Wgmma,
}

impl Engine {
    pub fn is_hardware(self) -> bool {
        self != Self::Loops
    }
}
