//! Tiles that wait in a cube's shared memory without being rounded.

use cubecl::prelude::*;

use super::{
    Fragment, SIDE, SharedMemory,
    fragment::{FragmentExpand, row, trips},
    lane,
    ptx::{self, Quad},
    shared_memory::SharedMemoryExpand,
};

/// A thread's sixteen elements of a row move in four parts. This is element `i` of one of its eight.
#[cube]
fn element(part: usize, i: usize) -> usize {
    part / 2 * 8 + part % 2 * 2 + i / 2 * 4 + i % 2
}

#[cube]
fn part_address(tiles: u32, part: usize, row: u32) -> u32 {
    tiles + ((part / 2) as u32 * SIDE + row) * 64 + lane() % 4 * 16
}

#[cube]
impl SharedMemory {
    /// Keeps a fragment in two consecutive tiles. It crosses every warp's rows of them.
    pub fn put_exact(&self, tiles: u32, fragment: &Fragment) {
        if comptime![self.engine.is_cooperative()] {
            self.set_own_floats(tiles, fragment);
        } else {
            self.share_exact(tiles, fragment);
        }
    }

    /// What [`put_exact`](Self::put_exact) kept, moved down by `shift` rows, with ones above it.
    pub fn exact(&self, tiles: u32, #[comptime] shift: u32) -> Fragment {
        if comptime![self.engine.is_cooperative()] {
            self.own_floats(tiles, shift)
        } else {
            self.shared_exact(tiles, shift)
        }
    }

    fn share_exact(&self, tiles: u32, fragment: &Fragment) {
        for part in 0..trips(8usize, self.engine) {
            let address = part_address(tiles, part, row(2 * part));
            let mut quad = Quad::empty();
            #[unroll]
            for i in 0..4usize {
                quad.insert(i, fragment.values[element(part, i)]);
            }
            if self.has_ptx() {
                ptx::store::<Quad>(self.shared(address), quad, ".v4.f32");
            } else {
                for i in 0..trips(4usize, self.engine) {
                    self.set_float(address + 4 * i as u32, quad.extract_dynamic(i));
                }
            }
        }
    }

    fn shared_exact(&self, tiles: u32, #[comptime] shift: u32) -> Fragment {
        let mut fragment = Fragment::uninitialised(self.engine);
        for part in 0..trips(8usize, self.engine) {
            let own = row(2 * part);
            let quad = self.quad(part_address(tiles, part, own.max(shift) - shift));
            #[unroll]
            for i in 0..4usize {
                fragment.values[element(part, i)] = select(own < shift, 1.0f32, quad.extract(i));
            }
        }
        fragment
    }
}

#[cube]
impl Fragment {
    pub fn reciprocal(&self) -> Fragment {
        let mut result = Fragment::uninitialised(self.engine);
        for e in 0..trips(32usize, self.engine) {
            let x = self.values[e];
            result.values[e] = if comptime![self.engine.has_ptx()] { ptx::recip(x) } else { 1.0f32 / x };
        }
        result
    }
}
