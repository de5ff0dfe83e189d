//! How each kernel divides its tokens and its shared memory.

use crate::{
    attention::Side,
    common::tile::{PIPELINE_STAGE_BYTES, SIDE, TILE, VECTOR},
};

pub const WARPGROUPS: u32 = 2;
/// The tiles that Hopper's shared memory holds beside the vectors and the barriers.
const TILES: u32 = 28;
/// Enough for two meetings, so that one arrives while the other is in use.
const USUAL_SLOTS: u32 = 4;
/// The tiles of a head up to which a warpgroup has the registers for two sums over it, or for two blocks of scores.
const SMALL_PARTS: u32 = 2;

/// The shared memory holds the cube's own tokens, the slots of the met ones, spare tiles, summaries and barriers.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Layout {
    pub side: Side,
    /// The tiles that a head's channels take.
    pub parts: u32,
    /// The cube's blocks of own tokens: one for each warpgroup, or one for both.
    pub own_blocks: u32,
    own_tensors: u32,
    /// The blocks of the other side's tokens in a meeting.
    pub met_blocks: u32,
    /// Each holds one tensor of a meeting.
    pub slots: u32,
    pub spare_tiles: u32,
}

impl Layout {
    pub fn forward(parts: u32) -> Self {
        Self::of_queries(parts, 1)
    }

    pub fn query_grad(parts: u32) -> Self {
        Self::of_queries(parts, 2)
    }

    /// With large heads the warpgroups share a block, and one hands its weights to the other in two f32 tiles.
    pub fn key_grads(parts: u32) -> Self {
        let (own_blocks, slots, spare_tiles) =
            if parts <= SMALL_PARTS { (WARPGROUPS, 2 * USUAL_SLOTS, 0) } else { (1, USUAL_SLOTS, 4) };
        Self { side: Side::Keys, parts, own_blocks, own_tensors: 2, met_blocks: 1, slots, spare_tiles }
    }

    /// Results leave through a spare tile for each warpgroup, if there is room.
    fn of_queries(parts: u32, own_tensors: u32) -> Self {
        let met_blocks = if parts <= SMALL_PARTS { 2 } else { 1 };
        let (room, slot_tiles) = (TILES - WARPGROUPS * own_tensors * parts, met_blocks * parts);
        let slots = (room / slot_tiles).min(USUAL_SLOTS);
        let spare_tiles = if room - slots * slot_tiles >= WARPGROUPS { WARPGROUPS } else { 0 };
        Self {
            side: Side::Queries,
            parts,
            own_blocks: WARPGROUPS,
            own_tensors,
            met_blocks,
            slots,
            spare_tiles,
        }
    }

    pub fn met_tokens(self) -> u32 {
        self.met_blocks * SIDE
    }

    pub fn own_bytes(self) -> u32 {
        self.own_tensors * self.parts * TILE
    }

    pub fn slot_tiles(self) -> u32 {
        self.met_blocks * self.parts
    }

    pub fn first_slot(self) -> u32 {
        self.own_blocks * self.own_bytes()
    }

    pub fn spare(self) -> u32 {
        self.first_slot() + self.slots * self.slot_tiles() * TILE
    }

    /// The meetings whose summaries are held: those in the slots, and the one that is copied next.
    pub fn summary_stages(self) -> u32 {
        self.slots / 2 + 1
    }

    pub fn summaries(self) -> u32 {
        self.spare() + self.spare_tiles * TILE
    }

    pub fn barriers(self) -> u32 {
        self.summaries() + 2 * self.summary_stages() * VECTOR
    }

    pub fn bytes(self) -> u32 {
        self.barriers() + self.slots * PIPELINE_STAGE_BYTES
    }
}
