//! The buffer through which a cluster's threads share the state, or the gates' gradients, at each step.

use cubecl::prelude::*;

use super::config::Config;
use crate::common::tile::{Broadcast, shared_address};

/// Global memory for every cube's step buffer, used when it does not fit in shared memory.
#[derive(CubeLaunch, CubeType)]
pub struct Spill<N: Size> {
    data: Box<[Vector<f32, N>]>,
}

/// An array of `[slot, column]`, with one value for each lane. Only a column's leader writes to it. Each cube
/// of a cluster has its own copy.
#[derive(CubeType)]
pub struct StepBuffer<N: Size> {
    shared: Shared<[Vector<f32, N>]>,
    address: u32,
    broadcast: Broadcast,
    spilled: Box<[Vector<f32, N>]>,
    first: usize,
    #[cube(comptime)]
    is_shared: bool,
    #[cube(comptime)]
    config: Config,
}

#[cube]
impl<N: Size> StepBuffer<N> {
    pub fn open(spill: Spill<N>, #[comptime] slots: usize, #[comptime] config: Config) -> StepBuffer<N> {
        let (places, bytes) = comptime!((slots * config.columns(), config.buffer_bytes(slots)));
        let shared_len = comptime!(bytes.map_or(1, |bytes| bytes / config.vector_bytes()));
        let shared = Shared::<[Vector<f32, N>]>::new_aligned_slice(shared_len, 16usize);
        let mut address = 0u32;
        if comptime!(config.cubes > 1) {
            address = shared_address::<Vector<f32, N>>(shared.as_ptr());
        }
        let end = address + comptime!((places * config.vector_bytes()) as u32);
        StepBuffer::<N> {
            shared,
            address,
            broadcast: Broadcast::open(end, comptime!(config.cubes as u32)),
            spilled: spill.data,
            first: CUBE_POS * places,
            is_shared: comptime!(bytes.is_some()),
            config,
        }
    }

    pub fn get(&self, slot: usize, column: usize) -> Vector<f32, N> {
        let index = self.index(slot, column);
        if self.is_shared { self.shared[index] } else { self.spilled[self.first + index] }
    }

    /// Sets values that only this thread will read.
    pub fn set_local(&mut self, slot: usize, column: usize, values: Vector<f32, N>) {
        let index = self.index(slot, column);
        if self.is_shared {
            self.shared[index] = values;
        } else {
            self.spilled[self.first + index] = values;
        }
    }

    /// Sets values that every thread may read after the next barrier.
    pub fn publish(&mut self, slot: usize, column: usize, values: Vector<f32, N>) {
        if comptime!(self.config.cubes > 1) {
            let offset = self.index(slot, column) * comptime!(self.config.vector_bytes());
            self.broadcast.send::<N>(self.address + offset as u32, values);
        } else {
            self.set_local(slot, column, values);
        }
    }

    /// Waits until every column of this many slots has been published. Exactly that many must be published
    /// between barriers, since a cluster counts the bytes that arrive.
    pub fn barrier(&self, #[comptime] slots: usize) {
        let config = comptime!(self.config);
        if comptime!(config.cubes > 1) {
            self.broadcast.end_turn(comptime!((slots * config.columns() * config.vector_bytes()) as u32));
        } else if self.is_shared {
            sync_cube();
        } else {
            sync_storage();
        }
    }

    fn index(&self, slot: usize, column: usize) -> usize {
        slot * comptime!(self.config.columns()) + column
    }
}
