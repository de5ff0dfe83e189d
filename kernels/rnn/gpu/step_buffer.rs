//! The vectors that a crew's units hand to one another at each step.

use cubecl::prelude::*;

use super::blueprint::Blueprint;
use crate::kernels::tile::{Broadcast, shared_address};

/// Room for every cube's board, where one does not fit in shared memory.
#[derive(CubeLaunch, CubeType)]
pub struct Spill<N: Size> {
    data: Box<[Vector<f32, N>]>,
}

/// Planes of one value for each column and lane. Only the unit that leads a column writes to it. Each
/// cube of a crew has a copy.
#[derive(CubeType)]
pub struct Board<N: Size> {
    shared: Shared<[Vector<f32, N>]>,
    address: u32,
    broadcast: Broadcast,
    spilled: Box<[Vector<f32, N>]>,
    first: usize,
    #[cube(comptime)]
    is_shared: bool,
    #[cube(comptime)]
    blueprint: Blueprint,
}

#[cube]
impl<N: Size> Board<N> {
    pub fn open(spill: Spill<N>, #[comptime] planes: usize, #[comptime] blueprint: Blueprint) -> Board<N> {
        let (places, bytes) = comptime!((planes * blueprint.columns(), blueprint.board_bytes(planes)));
        let shared_len = comptime!(bytes.map_or(1, |bytes| bytes / blueprint.vector_bytes()));
        let shared = Shared::<[Vector<f32, N>]>::new_aligned_slice(shared_len, 16usize);
        let mut address = 0u32;
        if comptime!(blueprint.cubes > 1) {
            address = shared_address::<Vector<f32, N>>(shared.as_ptr());
        }
        let end = address + comptime!((places * blueprint.vector_bytes()) as u32);
        Board::<N> {
            shared,
            address,
            broadcast: Broadcast::open(end, comptime!(blueprint.cubes as u32)),
            spilled: spill.data,
            first: CUBE_POS * places,
            is_shared: comptime!(bytes.is_some()),
            blueprint,
        }
    }

    pub fn get(&self, plane: usize, column: usize) -> Vector<f32, N> {
        let index = self.index(plane, column);
        if self.is_shared { self.shared[index] } else { self.spilled[self.first + index] }
    }

    /// Sets values that only this unit will read.
    pub fn keep(&mut self, plane: usize, column: usize, values: Vector<f32, N>) {
        let index = self.index(plane, column);
        if self.is_shared {
            self.shared[index] = values;
        } else {
            self.spilled[self.first + index] = values;
        }
    }

    /// Sets values that every unit may read after the next barrier.
    pub fn post(&mut self, plane: usize, column: usize, values: Vector<f32, N>) {
        if comptime!(self.blueprint.cubes > 1) {
            let offset = self.index(plane, column) * comptime!(self.blueprint.vector_bytes());
            self.broadcast.send::<N>(self.address + offset as u32, values);
        } else {
            self.keep(plane, column, values);
        }
    }

    /// Waits until every column of this many planes has been posted, which must be all that is.
    pub fn barrier(&self, #[comptime] planes: usize) {
        let blueprint = comptime!(self.blueprint);
        if comptime!(blueprint.cubes > 1) {
            self.broadcast
                .end_turn(comptime!((planes * blueprint.columns() * blueprint.vector_bytes()) as u32));
        } else if self.is_shared {
            sync_cube();
        } else {
            sync_storage();
        }
    }

    fn index(&self, plane: usize, column: usize) -> usize {
        plane * comptime!(self.blueprint.columns()) + column
    }
}
