//! Tiles on Vulkan's cooperative matrices, within 32 KiB of shared memory.
//!
//! A kernel's tiles would not fit there, nor can a buffer stand in: CubeCL's only barrier for buffers covers the
//! whole device. So each thread keeps its own elements of every tile in a private array, as a [`Packed`](super::Packed)
//! has them. Whatever crosses threads, such as a product or a transpose, passes through one *exchange* in shared
//! memory, between barriers that every thread must reach.
//!
//! Only a kernel's last [`VECTOR_BYTES`] are really shared, so its vectors must lie there, after its tiles.

mod fragments;
mod product;
mod tiles;
mod transfers;

use burn::tensor::DType;
use burn_cubecl::CubeDevice;
use cubecl::ir::features::Plane;

pub(super) use self::tiles::TILE_WORDS;
use self::tiles::operand_pair;
use super::{SIDE, THREADS, TILE};
use crate::common::gpu::{
    fragment_shapes::{COOPERATIVE_SHARED_BYTES, FragmentShape, fragment_shapes},
    probe,
};

/// The room for a kernel's vectors. Mamba-3's gradients need the most: 11 KiB.
const VECTOR_BYTES: u32 = 12 << 10;

/// The bytes from one row of an operand to the next, in the exchange. The padding spreads a column over the banks.
const OPERAND_PITCH: u32 = SIDE * 2 + 16;
const OPERAND_BYTES: u32 = SIDE * OPERAND_PITCH;
/// Likewise for a tile of f32 sums, which takes the place of both operands.
const SUM_PITCH: u32 = 2 * OPERAND_PITCH;
const EXCHANGE_BYTES: u32 = SIDE * SUM_PITCH;
/// A kernel without tiles exchanges only a pair of f32s for each thread.
const SHUFFLE_BYTES: u32 = THREADS * 8;

const _: () = assert!((VECTOR_BYTES + EXCHANGE_BYTES) as usize <= COOPERATIVE_SHARED_BYTES);
const _: () = assert!(super::SYSTEM_BYTES <= EXCHANGE_BYTES);

/// Of a kernel that opens this many `bytes`, the first address that is really shared, and the end of its exchange.
pub(super) fn shared_range(bytes: u32) -> (u32, u32) {
    let start = exchange(bytes);
    (start.saturating_sub(VECTOR_BYTES), start + if bytes < TILE { SHUFFLE_BYTES } else { EXCHANGE_BYTES })
}

/// The exchange's address, at which a fragment may be loaded.
pub(super) fn exchange(bytes: u32) -> u32 {
    bytes.next_multiple_of(16)
}

/// What the engine needs to know of an adapter.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Adapter {
    /// `None` multiplies with plain loops, which tests the rest of the engine on any adapter.
    units: Option<MatrixUnits>,
    /// Whether each warp lies within one plane, and can shuffle through it.
    pub(super) has_wide_planes: bool,
    pub(super) is_software: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
struct MatrixUnits {
    shape: FragmentShape,
    /// The operands then lose bf16's range on their way in, so this serves only to test software adapters.
    is_f16: bool,
    /// The planes that share a product, from 2 to 16. If a driver makes them narrower than it could, the others idle.
    planes: usize,
}

impl Adapter {
    /// One that multiplies in fragments of `dtype`, or with plain loops.
    pub fn new(device: &CubeDevice, dtype: Option<DType>) -> Option<Self> {
        let client = device.client();
        let properties = client.properties();
        let units = match dtype {
            Some(dtype) => Some(MatrixUnits {
                shape: *fragment_shapes(&client, dtype).first()?,
                is_f16: dtype == DType::F16,
                planes: (THREADS / properties.hardware.plane_size_max) as usize,
            }),
            None => None,
        };
        let has_wide_planes =
            properties.hardware.plane_size_min >= 32 && properties.features.plane.contains(Plane::Ops);
        let adapter = Self { units, has_wide_planes, is_software: probe::is_software(device) };
        (properties.hardware.max_shared_memory_size >= COOPERATIVE_SHARED_BYTES).then_some(adapter)
    }
}
