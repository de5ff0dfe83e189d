//! The two kernels that walk a sequence's chunks: forwards with the state, and backwards with its
//! gradient.

use cubecl::prelude::*;

use super::{
    steep::{AK, RB, RK, SCORES, Steep},
    vectors::{A, B, K, KEY_VECTORS, R, Scaled},
};
use crate::{
    common::tile::{
        Format, Fragment, Launch, Matrix, Operand, Region, SharedMemory, TILE, Triangle, VECTOR, Words,
        plain, transposed,
    },
    recurrence::tensor_core::common::{
        geometry::{Geometry, Walk},
        state::{self, Ends},
    },
};

/// How a scan lays out its shared memory: the stages, the state, then each stage's decays.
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

    pub fn decays(self) -> u32 {
        self.state() + self.key_blocks * TILE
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
    pub scaled: Scaled,
    pub inverses: Matrix,
    pub decays: Box<[Words]>,
    pub steep: Steep,
    pub values: Matrix,
    #[cube(comptime)]
    pub layout: Layout,
}

#[cube]
impl Inputs {
    /// Starts to load a step's chunk, if the walk has that step.
    fn fetch(&self, smem: &SharedMemory, geometry: &Geometry, walk: Walk, step: u32) {
        let blocks = comptime![self.layout.key_blocks];
        if step < walk.chunks {
            let (chunk, stage) = (walk.chunk(step), stage(step, self.layout));
            let item = geometry.item(chunk.index, walk.head);
            // A summary needs neither what makes the output nor what only the values' gradient reads.
            let unread = comptime![if walk.backwards { K } else { R }];
            #[unroll]
            for tile in 0..comptime![KEY_VECTORS * blocks] {
                if comptime![tile / blocks != unread] || geometry.summarising == 0 {
                    let vector = comptime![tile / blocks];
                    self.scaled.fetch(smem, geometry, item, vector, tile % blocks, stage.r + tile * TILE);
                }
            }
            self.values.fetch(smem, chunk.region(walk.head, walk.value_block), stage.values);
            self.inverses.fetch(smem, Region::tile(item), stage.inverse);
            smem.fetch_vectors(&self.decays, item * blocks, stage.decays, blocks);
        }
        smem.commit_copies();
    }

    /// Makes this step's chunk, and whatever has been put, ready as operands.
    fn begin(&self, smem: &SharedMemory, geometry: &Geometry, walk: Walk, step: u32) {
        smem.await_copies(0u32);
        smem.barrier();
        if comptime![self.layout.stages == 2] {
            self.fetch(smem, geometry, walk, step + 1);
        }
    }

    fn end(&self, smem: &SharedMemory, geometry: &Geometry, walk: Walk, step: u32) {
        if comptime![self.layout.stages == 1] {
            smem.rendezvous();
            self.fetch(smem, geometry, walk, step + 1);
        }
    }

    /// The flag of a step's chunk. It is asked for a step early, so that nothing waits for it.
    fn steep_flag(&self, geometry: &Geometry, walk: Walk, step: u32) -> u32 {
        let mut flag = 0u32;
        if step < walk.chunks {
            flag = self.steep.flag(geometry.item(walk.chunk(step).index, walk.head));
        }
        flag
    }

    /// The scores, before they are masked.
    fn scores(&self, smem: &SharedMemory, pairs: Pairs) -> Fragment {
        let blocks = comptime![self.layout.key_blocks];
        let mut scores = smem.product(plain(pairs.rows), transposed(pairs.columns), blocks);
        if pairs.is_steep {
            scores.reload_rounded(&self.steep.scores, pairs.prepared);
        }
        scores
    }

    /// Does a [`read`] for the rows of `pairs`.
    fn read(
        &self,
        smem: &SharedMemory,
        pairs: Pairs,
        state: u32,
        values: u32,
        #[comptime] triangle: Triangle,
    ) -> Fragment {
        let mut scores = self.scores(smem, pairs);
        read(smem, &mut scores, pairs.rows, state, values, comptime![self.layout.key_blocks], triangle)
    }
}

/// What the tokens at `readers` get from the state, and from `values` through their `scores` inside `triangle`.
#[cube]
pub fn read(
    smem: &SharedMemory,
    scores: &mut Fragment,
    readers: u32,
    state: u32,
    values: u32,
    #[comptime] blocks: u32,
    #[comptime] triangle: Triangle,
) -> Fragment {
    let mut result = smem.start_product(plain(readers), plain(state), blocks);
    scores.keep(triangle);
    let scores = scores.operand();
    smem.settle(&mut result);
    smem.add_register_product(&mut result, &scores, plain(values));
    result
}

/// Where a chunk's scores come from: the product of two vectors, or a prepared tile if it is steep.
#[derive(CubeType, Clone, Copy)]
#[expand(derive(Clone, Copy))]
struct Pairs {
    rows: u32,
    columns: u32,
    is_steep: bool,
    prepared: u32,
}

/// Lets each correction see the others through the inverse, and leaves them as an operand in `tile`.
///
/// Where keys overlap, the inverse takes small differences of large rows, so those rows pass through
/// the two tiles at `spare` in two parts.
#[cube]
pub fn chain(smem: &SharedMemory, unchained: &Fragment, inverse: Operand, spare: u32, tile: u32) {
    smem.rendezvous();
    smem.put_split(spare, unchained);
    smem.barrier();
    let mut corrections = smem.product(inverse, plain(spare), 1u32);
    smem.add_product(&mut corrections, inverse, plain(spare + TILE));
    smem.put(tile, &corrections);
    smem.barrier();
}

#[cube]
pub fn decay(smem: &SharedMemory, state: &mut Sequence<Fragment>, decays: u32) {
    #[unroll]
    for block in 0..state.len() {
        state.index_mut(block).scale_rows(smem.rows(decays + comptime![block as u32 * VECTOR]));
    }
}

/// Writes the output and the final state. If `save` is 1, it keeps each chunk's start state and
/// its corrections, which are what `a` reads.
#[cube(launch_unchecked)]
#[allow(clippy::too_many_arguments)]
pub fn forward(
    launch: Launch,
    geometry: Geometry,
    mut ends: Ends,
    inputs: Inputs,
    save: u32,
    mut output: Matrix,
    mut saved_states: Matrix,
    mut saved_corrections: Matrix,
) {
    let layout = comptime![inputs.layout];
    let blocks = comptime![layout.key_blocks];
    let smem = SharedMemory::open(launch, comptime![layout.bytes()]);
    let state_tiles = comptime![layout.state()].runtime();
    let walk = geometry.walk(0u32, false);
    let mut state = ends.begin(&smem, &geometry, walk, blocks);
    inputs.fetch(&smem, &geometry, walk, 0u32);
    let has_output = geometry.summarising == 0;
    let mut next_flag = inputs.steep_flag(&geometry, walk, 0u32);

    for step in 0..walk.chunks {
        state::put(&smem, state_tiles, &state);
        inputs.begin(&smem, &geometry, walk, step);
        let (chunk, stage) = (walk.chunk(step), stage(step, layout));
        let item = geometry.item(chunk.index, walk.head);
        let is_steep = next_flag != 0;
        next_flag = inputs.steep_flag(&geometry, walk, step + 1);
        if save == 1 {
            state::save(&smem, &geometry, walk, item, state_tiles, &mut saved_states, blocks);
        }

        let ak = Pairs { rows: stage.a, columns: stage.k, is_steep, prepared: item * SCORES + AK };
        let rk = Pairs { rows: stage.r, columns: stage.k, is_steep, prepared: item * SCORES + RK };
        let rb = Pairs { rows: stage.r, columns: stage.b, is_steep, prepared: item * SCORES + RB };
        let corrections = inputs.read(&smem, ak, state_tiles, stage.values, Triangle::StrictLower);
        let mut result = smem.filled(0.0f32);
        let mut scores = result.operand();
        if has_output {
            result.assign(&inputs.read(&smem, rk, state_tiles, stage.values, Triangle::Lower));
            let mut overlaps = inputs.scores(&smem, rb);
            overlaps.keep(Triangle::Lower);
            scores.set(&overlaps, Format::Bf16);
        }
        // A steep chunk's writers have already decayed to its end.
        if is_steep {
            decay(&smem, &mut state, stage.decays);
        }
        state::start_outer(&smem, &mut state, stage.k, stage.values);
        state::settle(&smem, &mut state);

        // Only `b` is still needed of the key-sized vectors.
        let (spare, corrections_tile) = (stage.r, stage.k);
        chain(&smem, &corrections, transposed(stage.inverse), spare, corrections_tile);
        smem.start_adding_registers(&mut result, &scores, plain(corrections_tile));
        state::start_outer(&smem, &mut state, stage.b, corrections_tile);
        if save == 1 {
            saved_corrections.store(&smem, geometry.value_tile(item, walk.value_block), corrections_tile);
        }
        smem.settle(&mut result);
        state::settle(&smem, &mut state);
        if has_output {
            output.emit(&smem, chunk.region(walk.head, walk.value_block), &result, spare);
        }
        if !is_steep {
            decay(&smem, &mut state, stage.decays);
        }
        inputs.end(&smem, &geometry, walk, step);
    }
    ends.finish(&smem, &geometry, walk, &state, 0.0f32);
}

/// Writes the gradients of the values, of the start state, of each chunk's corrections, and of its
/// end state: before the chunk's decay, unless it is steep.
#[cube(launch_unchecked)]
pub fn backward(
    launch: Launch,
    geometry: Geometry,
    mut ends: Ends,
    inputs: Inputs,
    mut value_grad: Matrix,
    mut state_grads: Matrix,
    mut correction_grads: Matrix,
) {
    let layout = comptime![inputs.layout];
    let blocks = comptime![layout.key_blocks];
    let smem = SharedMemory::open(launch, comptime![layout.bytes()]);
    let state_tiles = comptime![layout.state()].runtime();
    let walk = geometry.walk(0u32, true);
    let mut state = ends.begin(&smem, &geometry, walk, blocks);
    inputs.fetch(&smem, &geometry, walk, 0u32);
    let has_output = geometry.summarising == 0;
    let mut next_flag = inputs.steep_flag(&geometry, walk, 0u32);

    for step in 0..walk.chunks {
        inputs.begin(&smem, &geometry, walk, step);
        let (chunk, stage) = (walk.chunk(step), stage(step, layout));
        let item = geometry.item(chunk.index, walk.head);
        let is_steep = next_flag != 0;
        next_flag = inputs.steep_flag(&geometry, walk, step + 1);
        if !is_steep {
            decay(&smem, &mut state, stage.decays);
        }
        state::put(&smem, state_tiles, &state);
        if is_steep {
            decay(&smem, &mut state, stage.decays);
        }
        smem.barrier();

        let rb = Pairs { rows: stage.b, columns: stage.r, is_steep, prepared: item * SCORES + RB };
        let rk = Pairs { rows: stage.k, columns: stage.r, is_steep, prepared: item * SCORES + RK };
        let ak = Pairs { rows: stage.k, columns: stage.a, is_steep, prepared: item * SCORES + AK };
        let corrections = inputs.read(&smem, rb, state_tiles, stage.values, Triangle::Upper);
        let mut result = smem.filled(0.0f32);
        let mut scores = result.operand();
        if has_output {
            state::save(&smem, &geometry, walk, item, state_tiles, &mut state_grads, blocks);
            result.assign(&inputs.read(&smem, rk, state_tiles, stage.values, Triangle::Upper));
            let mut overlaps = inputs.scores(&smem, ak);
            overlaps.keep(Triangle::StrictUpper);
            scores.set(&overlaps, Format::Bf16);
        }
        state::start_outer(&smem, &mut state, stage.r, stage.values);
        state::settle(&smem, &mut state);

        // Only `a` is still needed of the key-sized vectors.
        let (spare, corrections_tile) = (stage.b, stage.r);
        chain(&smem, &corrections, plain(stage.inverse), spare, corrections_tile);
        smem.start_adding_registers(&mut result, &scores, plain(corrections_tile));
        state::start_outer(&smem, &mut state, stage.a, corrections_tile);
        if has_output {
            correction_grads.store(&smem, chunk.region(walk.head, walk.value_block), corrections_tile);
        }
        smem.settle(&mut result);
        state::settle(&smem, &mut state);
        if has_output {
            value_grad.emit(&smem, chunk.region(walk.head, walk.value_block), &result, spare);
        }
        inputs.end(&smem, &geometry, walk, step);
    }
    ends.finish(&smem, &geometry, walk, &state, 0.0f32);
}
