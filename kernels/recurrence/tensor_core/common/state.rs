//! A state, or its gradient, that a cube carries from chunk to chunk in registers.
//!
//! A segment of a sequence maps its start state `S` to `transition S + local`. Where a sequence is
//! split, a first launch of the scan only summarises: it finds `local` from a zero state, and the
//! columns of `transition` as further blocks of values, from the identity and with nothing written.
//! The first segment starts from the real state, so its `local` is its end state. In the second
//! launch, each segment applies to that the summaries that lie between.
//! A gradient goes the other way, through the same transitions transposed.

use cubecl::prelude::*;

use super::geometry::{Geometry, Walk};
use crate::common::tile::{
    Fragment, Matrix, Packed, Quad, SharedMemory, StateBuffer, TILE, Triangle, plain, transposed,
};

/// Where a walk's state comes from and goes to.
#[derive(CubeType, CubeLaunch)]
pub struct Ends {
    pub start: StateBuffer,
    pub end: StateBuffer,
    /// Fragments by segment, head, value block and key block.
    pub locals: Box<[Quad]>,
    /// Fragments by segment, head, block of columns and block of rows, or one that holds the decay.
    pub transitions: Box<[Quad]>,
    /// Whether a transition is a matrix, and not just a decay.
    #[cube(comptime)]
    pub dense: bool,
}

#[cube]
impl Ends {
    /// The state at the start of a walk that has no segments to join.
    pub fn first(
        &self,
        smem: &SharedMemory,
        geometry: &Geometry,
        walk: Walk,
        #[comptime] key_blocks: u32,
    ) -> Sequence<Fragment> {
        let mut state = self.start.read(smem, walk.is_first, walk.state, walk.value_block, key_blocks);
        if self.dense {
            #[unroll]
            for block in 0..state.len() {
                if walk.value_block == geometry.value_blocks + block as u32 {
                    state.index_mut(block).fill(1.0f32);
                    state.index_mut(block).keep(Triangle::Diagonal);
                }
            }
        }
        state
    }

    /// The state at a walk's start. Each warpgroup may use `2 key_blocks + 2` of the shared memory's first tiles.
    pub fn begin(
        &self,
        smem: &SharedMemory,
        geometry: &Geometry,
        walk: Walk,
        #[comptime] key_blocks: u32,
    ) -> Sequence<Fragment> {
        let mut state = self.first(smem, geometry, walk, key_blocks);
        if walk.segments_to_join > 0 {
            let first = (walk.summary_to_join(geometry, 0u32) * geometry.value_blocks + walk.value_block)
                * key_blocks;
            #[unroll]
            for block in 0..state.len() {
                state.index_mut(block).reload(&self.locals, first + block as u32);
            }
        }
        for step in 1..walk.segments_to_join {
            self.join(smem, geometry, walk, walk.summary_to_join(geometry, step), &mut state);
        }
        state
    }

    /// Leaves the state as a summary, or as the sequence's result. `decay` is the whole walk's.
    pub fn finish(
        &mut self,
        smem: &SharedMemory,
        geometry: &Geometry,
        walk: Walk,
        state: &Sequence<Fragment>,
        decay: f32,
    ) {
        let blocks = comptime![state.len() as u32];
        if geometry.summarising == 1 {
            #[unroll]
            for block in 0..state.len() {
                if walk.value_block < geometry.value_blocks {
                    let first = (walk.summary * geometry.value_blocks + walk.value_block) * blocks;
                    state.index(block).spill(&mut self.locals, first + block as u32);
                } else if self.dense {
                    let first = (walk.summary * blocks + walk.value_block - geometry.value_blocks) * blocks;
                    state.index(block).spill(&mut self.transitions, first + block as u32);
                }
            }
            if comptime![!self.dense && !walk.backwards] && walk.value_block == 0 {
                smem.filled(decay).spill(&mut self.transitions, walk.summary);
            }
        } else if walk.is_last {
            self.end.write(walk.state, walk.value_block, state);
        }
    }

    /// Applies one segment's summary to the state.
    fn join(
        &self,
        smem: &SharedMemory,
        geometry: &Geometry,
        walk: Walk,
        summary: u32,
        state: &mut Sequence<Fragment>,
    ) {
        let blocks = comptime![state.len() as u32];
        let first_local = (summary * geometry.value_blocks + walk.value_block) * blocks;
        if self.dense {
            // Both factors are split in two, or a slow decay would be rounded once for every segment.
            let tiles = smem.warpgroup() * comptime![(2 * blocks + 2) * TILE];
            let matrix = tiles + comptime![2 * blocks * TILE];
            #[unroll]
            for block in 0..state.len() {
                smem.put_split(tiles + comptime![2 * block as u32 * TILE], state.index(block));
            }
            #[unroll]
            for block in 0..state.len() {
                let (row, sum) = (block as u32, state.index_mut(block));
                sum.reload(&self.locals, first_local + row);
                for column in 0..geometry.key_blocks {
                    let index = if walk.backwards { row * blocks + column } else { column * blocks + row };
                    let mut transition = smem.filled(0.0f32);
                    transition.reload(&self.transitions, summary * blocks * blocks + index);
                    smem.put_split(matrix, &transition);
                    smem.barrier();
                    let map = if comptime![walk.backwards] { transposed(matrix) } else { plain(matrix) };
                    let old = plain(tiles + 2 * column * TILE);
                    if comptime![self.start.values_by_keys] {
                        smem.add_split_product(sum, old, map);
                    } else {
                        smem.add_split_product(sum, map, old);
                    }
                    smem.rendezvous();
                }
            }
        } else {
            let mut operand = smem.filled(0.0f32);
            #[unroll]
            for block in 0..state.len() {
                operand.reload(&self.transitions, summary);
                state.index_mut(block).multiply(&operand);
                operand.reload(&self.locals, first_local + block as u32);
                state.index_mut(block).add(&operand);
            }
        }
    }
}

/// Rounds each block of the state to an operand.
#[cube]
pub fn put(smem: &SharedMemory, tiles: u32, state: &Sequence<Fragment>) {
    #[unroll]
    for block in 0..state.len() {
        smem.put(tiles + comptime![block as u32 * TILE], state.index(block));
    }
}

/// Keeps what [`put`] wrote, for the kernel that computes a chunk's gradients.
#[cube]
pub fn save(
    smem: &SharedMemory,
    geometry: &Geometry,
    walk: Walk,
    item: u32,
    tiles: u32,
    saved: &mut Matrix,
    #[comptime] key_blocks: u32,
) {
    #[unroll]
    for block in 0..key_blocks {
        saved.store(smem, geometry.state_tile(item, block, walk.value_block), tiles + block * TILE);
    }
}

/// Starts to add `keysᵀ values`. See [`settle`].
#[cube]
pub fn start_outer(smem: &SharedMemory, state: &mut Sequence<Fragment>, keys: u32, values: u32) {
    #[unroll]
    for block in 0..state.len() {
        smem.start_adding(
            state.index_mut(block),
            transposed(keys + comptime![block as u32 * TILE]),
            plain(values),
        );
    }
}

/// Starts to add `values keys` to each block of a state whose rows are values.
#[cube]
pub fn start_writing(smem: &SharedMemory, state: &mut Sequence<Fragment>, values: &Packed, keys: u32) {
    #[unroll]
    for block in 0..state.len() {
        smem.start_adding_registers(
            state.index_mut(block),
            values,
            plain(keys + comptime![block as u32 * TILE]),
        );
    }
}

#[cube]
pub fn settle(smem: &SharedMemory, state: &mut Sequence<Fragment>) {
    #[unroll]
    for block in 0..state.len() {
        smem.settle(state.index_mut(block));
    }
}
