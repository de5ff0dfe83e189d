//! What Mamba2's gradient kernels share: the decays of an interval's chunks, and the steps through a group.

use cubecl::prelude::*;

use crate::{
    common::tile::{SIDE, SharedMemory, Words},
    recurrence::tensor_core::{
        common::{
            geometry::{Geometry, Place},
            plan::LINEAR_INTERVAL,
        },
        scalar_decay::gates::{self, READ},
    },
};

/// The shared memory that [`Decays`] take: the last four entries of each chunk's [`READ`].
pub const DECAY_BYTES: u32 = LINEAR_INTERVAL * 16;

/// The whole decay of each chunk of an interval, for one head.
#[derive(CubeType, Clone, Copy)]
#[expand(derive(Clone, Copy))]
pub struct Decays {
    pub address: u32,
}

#[cube]
impl Decays {
    /// Starts to load those of the interval that `chunk` lies in.
    pub fn fetch(
        &self,
        smem: &SharedMemory,
        geometry: &Geometry,
        source: &[Words],
        chunk: u32,
        place: Place,
        head: u32,
    ) {
        if UNIT_POS_X <= place.before + place.after {
            let item = geometry.item(chunk - place.before + UNIT_POS_X, head);
            let end = (item * comptime![gates::vectors(false)] + READ + 1) * comptime![SIDE / 4];
            smem.fetch_quad(source, end - 1, self.address + UNIT_POS_X * 16);
        }
    }

    /// The decay across the interval's chunks from `first` up to `end`.
    pub fn across(&self, smem: &SharedMemory, first: u32, end: u32) -> f32 {
        let mut decay = 1.0f32;
        #[unroll]
        for chunk in 0..LINEAR_INTERVAL {
            let whole = smem.float(self.address + comptime![chunk * 16 + 12]);
            decay *= select(chunk >= first && chunk < end, whole, 1.0f32);
        }
        decay
    }
}

/// Goes through the blocks of values of a group's heads, in a fixed order. Each step has its own
/// slot in a ring of stages.
#[derive(CubeType)]
pub struct Cursor {
    member: RuntimeCell<u32>,
    block: RuntimeCell<u32>,
    slot: RuntimeCell<u32>,
    key_head: u32,
    #[cube(comptime)]
    stages: u32,
}

#[derive(CubeType, Clone, Copy)]
#[expand(derive(Clone, Copy))]
pub struct Step {
    /// False past the group's end.
    pub exists: bool,
    pub member: u32,
    pub head: u32,
    pub block: u32,
    pub ends_head: bool,
    pub slot: u32,
}

#[cube]
impl Cursor {
    pub fn new(key_head: u32, #[comptime] stages: u32) -> Cursor {
        let (member, block, slot) =
            (RuntimeCell::<u32>::new(0u32), RuntimeCell::<u32>::new(0u32), RuntimeCell::<u32>::new(0u32));
        Cursor { member, block, slot, key_head, stages }
    }

    pub fn steps(geometry: &Geometry) -> u32 {
        geometry.group * geometry.value_blocks
    }

    pub fn next(&self, geometry: &Geometry) -> Step {
        let (member, block, slot) = (self.member.read(), self.block.read(), self.slot.read());
        let (head, ends_head) =
            (geometry.value_head(self.key_head, member), block + 1 == geometry.value_blocks);
        self.member.store(select(ends_head, member + 1, member));
        self.block.store(select(ends_head, 0u32, block + 1));
        self.slot.store(select(slot + 1 == self.stages, 0u32, slot + 1));
        Step { exists: member < geometry.group, member, head, block, ends_head, slot }
    }
}
