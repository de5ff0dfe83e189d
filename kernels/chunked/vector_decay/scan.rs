//! The two kernels that walk a sequence's chunks: forwards with the state, and backwards with its
//! gradient.

use cubecl::prelude::*;

use super::prepare::{A, B, K, KEY_VECTORS, R, scaled_tile};
use crate::kernels::chunked::{
    geometry::{Geometry, Walk},
    state,
    tile::{
        Fragment, Launch, Matrix, Packed, Region, Space, StateBuffer, TILE, Triangle, VECTOR, Words, plain,
        transposed,
    },
};

/// How a scan lays out its space: the stages, the state, a spare tile, then each stage's decays.
/// With two stages, the next chunk loads while this one is computed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Layout {
    pub key_blocks: u32,
    pub stages: u32,
}

impl Layout {
    fn stage_bytes(self) -> u32 {
        (KEY_VECTORS * self.key_blocks + 2) * TILE
    }

    fn state(self) -> u32 {
        self.stages * self.stage_bytes()
    }

    fn spare(self) -> u32 {
        self.state() + self.key_blocks * TILE
    }

    fn decays(self) -> u32 {
        self.spare() + TILE
    }

    pub fn bytes(self) -> u32 {
        self.decays() + self.stages * self.key_blocks * VECTOR
    }
}

/// Where one chunk's inputs lie.
#[derive(CubeType, Clone, Copy)]
#[expand(derive(Clone, Copy))]
struct Stage {
    r: u32,
    a: u32,
    b: u32,
    k: u32,
    values: u32,
    inverse: u32,
    decays: u32,
}

#[cube]
fn stage(step: u32, #[comptime] layout: Layout) -> Stage {
    let slot = step % comptime![layout.stages];
    let first = slot * comptime![layout.stage_bytes()];
    let vector = comptime![layout.key_blocks * TILE];
    Stage {
        r: first + R * vector,
        a: first + A * vector,
        b: first + B * vector,
        k: first + K * vector,
        values: first + KEY_VECTORS * vector,
        inverse: first + KEY_VECTORS * vector + TILE,
        decays: comptime![layout.decays()] + slot * comptime![layout.key_blocks * VECTOR],
    }
}

/// What both scans read. The backward's `values` are the output's gradient.
#[derive(CubeType, CubeLaunch)]
pub struct Inputs {
    pub scaled: Matrix,
    pub inverses: Matrix,
    pub decays: Box<[Words]>,
    pub values: Matrix,
    #[cube(comptime)]
    pub layout: Layout,
}

#[cube]
impl Inputs {
    /// Starts to load a step's chunk, if the walk has that step.
    fn fetch(&self, space: &Space, geometry: &Geometry, walk: Walk, step: u32) {
        let blocks = comptime![self.layout.key_blocks];
        if step < walk.chunks {
            let (chunk, stage) = (geometry.chunk(walk.chunk(step)), stage(step, self.layout));
            let item = geometry.item(chunk.index, walk.head);
            #[unroll]
            for tile in 0..comptime![KEY_VECTORS * blocks] {
                self.scaled.fetch(
                    space,
                    scaled_tile(geometry, item, tile / blocks, tile % blocks),
                    stage.r + tile * TILE,
                );
            }
            self.values.fetch(space, chunk.region(walk.head, walk.value_block), stage.values);
            self.inverses.fetch(space, Region::tile(item), stage.inverse);
            space.fetch_vectors(&self.decays, item * blocks, stage.decays, blocks);
        }
        space.commit_copies();
    }

    /// Makes this step's chunk, and whatever has been put, ready as operands.
    fn begin(&self, space: &Space, geometry: &Geometry, walk: Walk, step: u32) {
        space.await_copies(0u32);
        space.barrier();
        if comptime![self.layout.stages == 2] {
            self.fetch(space, geometry, walk, step + 1);
        }
    }

    fn end(&self, space: &Space, geometry: &Geometry, walk: Walk, step: u32) {
        if comptime![self.layout.stages == 1] {
            space.rendezvous();
            self.fetch(space, geometry, walk, step + 1);
        }
    }
}

/// The overlaps in `triangle` of one vector's tokens with another's.
#[cube]
fn scores(
    space: &Space,
    rows: u32,
    columns: u32,
    #[comptime] blocks: u32,
    #[comptime] triangle: Triangle,
) -> Packed {
    let mut scores = space.product(plain(rows), transposed(columns), blocks);
    scores.keep(triangle);
    scores.operand()
}

#[cube]
fn decay(space: &Space, state: &mut Sequence<Fragment>, decays: u32) {
    #[unroll]
    for block in 0..state.len() {
        state.index_mut(block).scale_rows(space.rows(decays + comptime![block as u32 * VECTOR]));
    }
}

/// Writes the output and the final state. If `save` is 1, it keeps each chunk's start state and
/// its corrections, which are what `a` reads.
#[cube(launch_unchecked)]
#[allow(clippy::too_many_arguments)]
pub fn forward(
    launch: Launch,
    geometry: Geometry,
    inputs: Inputs,
    start: StateBuffer,
    save: u32,
    mut output: Matrix,
    mut end: StateBuffer,
    mut saved_states: Matrix,
    mut saved_corrections: Matrix,
) {
    let layout = comptime![inputs.layout];
    let blocks = comptime![layout.key_blocks];
    let space = Space::open(launch, comptime![layout.bytes()]);
    let (state_tiles, spare) = (comptime![layout.state()].runtime(), comptime![layout.spare()].runtime());
    let walk = geometry.walk(false);
    inputs.fetch(&space, &geometry, walk, 0u32);
    let mut state = start.read(&space, walk.state, walk.value_block, blocks);

    for step in 0..walk.chunks {
        state::put(&space, state_tiles, &state);
        inputs.begin(&space, &geometry, walk, step);
        let (chunk, stage) = (geometry.chunk(walk.chunk(step)), stage(step, layout));
        let item = geometry.item(chunk.index, walk.head);
        if save == 1 {
            state::save(&space, &geometry, walk, item, state_tiles, &mut saved_states, blocks);
        }

        let a_by_k = scores(&space, stage.a, stage.k, blocks, Triangle::StrictLower);
        let mut corrections = space.product(plain(stage.a), plain(state_tiles), blocks);
        space.add_register_product(&mut corrections, &a_by_k, plain(stage.values));
        space.put(spare, &corrections);
        let r_by_k = scores(&space, stage.r, stage.k, blocks, Triangle::Lower);
        let mut read = space.product(plain(stage.r), plain(state_tiles), blocks);
        space.add_register_product(&mut read, &r_by_k, plain(stage.values));
        let r_by_b = scores(&space, stage.r, stage.b, blocks, Triangle::Lower);
        space.barrier();

        space.add_product(&mut corrections, transposed(stage.inverse), plain(spare));
        space.put(stage.a, &corrections);
        space.barrier();
        if save == 1 {
            saved_corrections.store(&space, geometry.value_tile(item, walk.value_block), stage.a);
        }
        space.add_register_product(&mut read, &r_by_b, plain(stage.a));
        output.emit(&space, chunk.region(walk.head, walk.value_block), &read, stage.r);
        state::add_outer(&space, &mut state, stage.b, stage.a);
        state::add_outer(&space, &mut state, stage.k, stage.values);
        decay(&space, &mut state, stage.decays);
        inputs.end(&space, &geometry, walk, step);
    }
    end.write(walk.state, walk.value_block, &state);
}

/// Writes the gradients of the values, of the start state, of each chunk's corrections, and of its
/// end state before the chunk's decay.
#[cube(launch_unchecked)]
#[allow(clippy::too_many_arguments)]
pub fn backward(
    launch: Launch,
    geometry: Geometry,
    inputs: Inputs,
    end_grad: StateBuffer,
    mut value_grad: Matrix,
    mut start_grad: StateBuffer,
    mut state_grads: Matrix,
    mut correction_grads: Matrix,
) {
    let layout = comptime![inputs.layout];
    let blocks = comptime![layout.key_blocks];
    let space = Space::open(launch, comptime![layout.bytes()]);
    let (state_tiles, spare) = (comptime![layout.state()].runtime(), comptime![layout.spare()].runtime());
    let walk = geometry.walk(true);
    inputs.fetch(&space, &geometry, walk, 0u32);
    let mut state = end_grad.read(&space, walk.state, walk.value_block, blocks);

    for step in 0..walk.chunks {
        inputs.begin(&space, &geometry, walk, step);
        let (chunk, stage) = (geometry.chunk(walk.chunk(step)), stage(step, layout));
        let item = geometry.item(chunk.index, walk.head);
        decay(&space, &mut state, stage.decays);
        state::put(&space, state_tiles, &state);
        space.barrier();
        state::save(&space, &geometry, walk, item, state_tiles, &mut state_grads, blocks);

        let b_by_r = scores(&space, stage.b, stage.r, blocks, Triangle::Upper);
        let mut corrections = space.product(plain(stage.b), plain(state_tiles), blocks);
        space.add_register_product(&mut corrections, &b_by_r, plain(stage.values));
        space.put(spare, &corrections);
        let k_by_r = scores(&space, stage.k, stage.r, blocks, Triangle::Upper);
        let mut values = space.product(plain(stage.k), plain(state_tiles), blocks);
        space.add_register_product(&mut values, &k_by_r, plain(stage.values));
        let k_by_a = scores(&space, stage.k, stage.a, blocks, Triangle::StrictUpper);
        space.barrier();

        space.add_product(&mut corrections, plain(stage.inverse), plain(spare));
        space.put(stage.b, &corrections);
        space.barrier();
        correction_grads.store(&space, geometry.value_tile(item, walk.value_block), stage.b);
        space.add_register_product(&mut values, &k_by_a, plain(stage.b));
        value_grad.emit(&space, chunk.region(walk.head, walk.value_block), &values, stage.k);
        state::add_outer(&space, &mut state, stage.r, stage.values);
        state::add_outer(&space, &mut state, stage.a, stage.b);
        inputs.end(&space, &geometry, walk, step);
    }
    start_grad.write(walk.state, walk.value_block, &state);
}
