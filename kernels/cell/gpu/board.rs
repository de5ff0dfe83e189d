//! The vectors that a cube's units hand to one another at each step.

use cubecl::prelude::*;

use super::blueprint::Blueprint;

/// Room for every cube's board, where one does not fit in shared memory.
#[derive(CubeLaunch, CubeType)]
pub struct Spill<N: Size> {
    data: Box<[Vector<f32, N>]>,
}

/// Planes of one value for each column and lane. Only a column's own unit writes to it.
#[derive(CubeType)]
pub struct Board<N: Size> {
    shared: Shared<[Vector<f32, N>]>,
    spilled: Box<[Vector<f32, N>]>,
    first: usize,
    #[cube(comptime)]
    columns: usize,
    #[cube(comptime)]
    is_shared: bool,
}

#[cube]
impl<N: Size> Board<N> {
    pub fn open(spill: Spill<N>, #[comptime] planes: usize, #[comptime] blueprint: Blueprint) -> Board<N> {
        let columns = comptime!(blueprint.columns());
        let is_shared = comptime!(blueprint.shared_bytes(planes).is_some());
        let shared_len = comptime!(if is_shared { planes * columns } else { 1 });
        Board::<N> {
            shared: Shared::<[Vector<f32, N>]>::new_aligned_slice(shared_len, 16usize),
            spilled: spill.data,
            first: CUBE_POS * comptime!(planes * columns),
            columns,
            is_shared,
        }
    }

    pub fn get(&self, plane: usize, column: usize) -> Vector<f32, N> {
        let index = plane * self.columns + column;
        if self.is_shared { self.shared[index] } else { self.spilled[self.first + index] }
    }

    pub fn set(&mut self, plane: usize, column: usize, values: Vector<f32, N>) {
        let index = plane * self.columns + column;
        if self.is_shared {
            self.shared[index] = values;
        } else {
            self.spilled[self.first + index] = values;
        }
    }

    /// Shows every unit what the others have set.
    pub fn barrier(&self) {
        if self.is_shared {
            sync_cube();
        } else {
            sync_storage();
        }
    }
}
