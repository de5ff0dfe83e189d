//! The two kernels that walk a sequence's chunks: forwards with the state, and backwards with its
//! gradient.

use cubecl::prelude::*;

use super::gates::{self, Gates, KEY_NORM, QUERY_NORM};
use crate::kernels::chunked::{
    geometry::{Geometry, Walk},
    state::{self, Ends},
    tile::{
        Format, Fragment, Launch, Matrix, Region, Rows, Space, TILE, Triangle, VECTOR, Words, plain,
        transposed,
    },
};

/// How a scan lays out its space: the stages, the state, the delta rule's inverse, then each
/// stage's gates. With two stages, the next chunk loads while this one is computed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Layout {
    pub delta: bool,
    pub key_blocks: u32,
    pub stages: u32,
}

impl Layout {
    fn stage_bytes(self) -> u32 {
        (2 * self.key_blocks + 1) * TILE
    }

    fn state(self) -> u32 {
        self.stages * self.stage_bytes()
    }

    fn inverse(self) -> u32 {
        self.state() + self.key_blocks * TILE
    }

    fn gates(self) -> u32 {
        self.inverse() + u32::from(self.delta) * TILE
    }

    fn gate_bytes(self) -> u32 {
        gates::vectors(self.delta) * VECTOR
    }

    pub fn bytes(self) -> u32 {
        self.gates() + self.stages * self.gate_bytes()
    }
}

/// Where one chunk's inputs lie.
#[derive(CubeType, Clone, Copy)]
#[expand(derive(Clone, Copy))]
struct Stage {
    queries: u32,
    keys: u32,
    values: u32,
    gates: Gates,
}

#[cube]
fn stage(step: u32, #[comptime] layout: Layout) -> Stage {
    let slot = step % comptime![layout.stages];
    let queries = slot * comptime![layout.stage_bytes()];
    let keys = queries + comptime![layout.key_blocks * TILE];
    let address = comptime![layout.gates()] + slot * comptime![layout.gate_bytes()];
    Stage {
        queries,
        keys,
        values: keys + comptime![layout.key_blocks * TILE],
        gates: Gates { address, delta: comptime![layout.delta] },
    }
}

/// What both scans read. The backward's `values` are the output's gradient.
#[derive(CubeType, CubeLaunch)]
pub struct Inputs {
    pub q: Matrix,
    pub k: Matrix,
    pub values: Matrix,
    pub gates: Box<[Words]>,
    pub inverses: Matrix,
    pub scale: f32,
    /// Mamba2's `D`, if `has_skip` is 1.
    pub skip: Box<[f32]>,
    pub has_skip: u32,
    #[cube(comptime)]
    pub layout: Layout,
}

#[cube]
impl Inputs {
    /// Starts to load a step's chunk, if the walk has that step.
    fn fetch(&self, space: &Space, geometry: &Geometry, walk: Walk, step: u32) {
        let layout = comptime![self.layout];
        if step < walk.chunks {
            let (chunk, stage) = (walk.chunk(step), stage(step, layout));
            let keys = chunk.region(walk.key_head, 0u32);
            if walk.backwards || geometry.summarising == 0 {
                self.q.fetch_blocks(space, keys, stage.queries, layout.key_blocks);
            }
            self.k.fetch_blocks(space, keys, stage.keys, layout.key_blocks);
            self.values.fetch(space, chunk.region(walk.head, walk.value_block), stage.values);
            let vectors = comptime![gates::vectors(layout.delta)];
            space.fetch_vectors(
                &self.gates,
                geometry.item(chunk.index, walk.head) * vectors,
                stage.gates.address,
                vectors,
            );
        }
        space.commit_copies();
    }

    /// The inverse has one tile, so that two cubes fit an SM. It is refilled as soon as it is read.
    fn fetch_inverse(&self, space: &Space, geometry: &Geometry, walk: Walk, step: u32) {
        if comptime![self.layout.delta] && step < walk.chunks {
            let tile = Region::tile(geometry.item(walk.chunk(step).index, walk.head));
            self.inverses.fetch(space, tile, comptime![self.layout.inverse()].runtime());
        }
        space.commit_copies();
    }

    /// Makes this step's chunk and the state ready as operands.
    fn begin(&self, space: &Space, geometry: &Geometry, walk: Walk, step: u32, state: &Sequence<Fragment>) {
        let layout = comptime![self.layout];
        state::put(space, comptime![layout.state()].runtime(), state);
        space.await_copies(comptime![layout.stages - 1]);
        space.barrier();
        if comptime![layout.stages == 2] {
            self.fetch(space, geometry, walk, step + 1);
        }
    }

    /// Makes the inverse, and what was put since [`begin`](Self::begin), ready as operands.
    fn await_inverse(&self, space: &Space) {
        space.await_copies(comptime![self.layout.stages - 1]);
        space.barrier();
    }

    fn end(&self, space: &Space, geometry: &Geometry, walk: Walk, step: u32) {
        space.rendezvous();
        if comptime![self.layout.stages == 1] {
            self.fetch(space, geometry, walk, step + 1);
        }
    }

    fn skip(&self, head: u32) -> Rows {
        let mut skip = 0.0f32;
        if self.has_skip == 1 {
            skip = self.skip[head as usize];
        }
        Rows::new(skip)
    }
}

#[cube]
fn decay(state: &mut Sequence<Fragment>, factor: f32) {
    #[unroll]
    for block in 0..state.len() {
        state.index_mut(block).scale(factor);
    }
}

/// Puts `diag(strength) x` for the inverse to multiply, and rounds `x` to match. The inverse takes
/// differences of neighbours where keys repeat, and a rounding cancels there only if both share it.
#[cube]
fn put_for_inverse(space: &Space, tile: u32, x: &mut Fragment, strength: Rows) {
    let rounded = space.put_rounded(tile, &x.times_rows(strength));
    let is_tiny = strength.abs().less_than(&Rows::new(1e-6f32));
    x.scale_rows(select_many(is_tiny, Rows::new(1.0f32), Rows::new(0.0f32)));
    x.add_scaled(&rounded, select_many(is_tiny, Rows::new(0.0f32), strength.recip()));
}

/// Writes the output and the final state. If `save` is 1, it keeps each chunk's start state and
/// the delta rule's errors.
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
    mut saved_errors: Matrix,
) {
    let layout = comptime![inputs.layout];
    let blocks = comptime![layout.key_blocks];
    let space = Space::open(launch, comptime![layout.bytes()]);
    let (state_tiles, inverse) = (comptime![layout.state()].runtime(), comptime![layout.inverse()].runtime());
    let walk = geometry.walk(false);
    let mut state = ends.begin(&space, &geometry, walk, blocks);
    inputs.fetch(&space, &geometry, walk, 0u32);
    inputs.fetch_inverse(&space, &geometry, walk, 0u32);
    let (skip, has_output) = (inputs.skip(walk.head), geometry.summarising == 0);
    let mut walk_decay = 1.0f32;

    for step in 0..walk.chunks {
        inputs.begin(&space, &geometry, walk, step, &state);
        let (chunk, stage) = (walk.chunk(step), stage(step, layout));
        let (item, gates) = (geometry.item(chunk.index, walk.head), stage.gates);
        let since_start = gates.decay_since_start(&space);

        let mut read = space.filled(0.0f32);
        let mut scores = read.operand();
        if has_output {
            let mut overlaps = space.start_product(plain(stage.queries), transposed(stage.keys), blocks);
            let mut from_state = space.start_product(plain(stage.queries), plain(state_tiles), blocks);
            if save == 1 {
                state::save(&space, &geometry, walk, item, state_tiles, &mut saved_states, blocks);
            }
            let mut weights = gates.decays(&space, Triangle::Lower);
            gates.scale_columns_by_strength(&space, &mut weights);
            gates.normalise_columns(&space, &mut weights, KEY_NORM);
            space.settle(&mut overlaps);
            space.settle(&mut from_state);
            weights.multiply(&overlaps);
            scores.set(&weights, Format::Bf16);
            read.assign(&from_state.times_rows(since_start));
        }

        // What each token writes, before its strength: the value, less what the key already recalls.
        let (strength, key_norm) = (gates.strength(&space), gates.key_norm(&space));
        let (kept, whole_decay) =
            (strength * key_norm * gates.decay_until_end(&space), gates.whole_decay(&space));
        let mut errors = space.get(stage.values);
        if comptime![layout.delta] {
            let mut recalled = space.start_product(plain(stage.keys), plain(state_tiles), blocks);
            decay(&mut state, whole_decay);
            space.settle(&mut recalled);
            errors.add_scaled(&recalled, -since_start * key_norm);
            put_for_inverse(&space, stage.values, &mut errors, strength);
            inputs.await_inverse(&space);
            space.add_product(&mut errors, transposed(inverse), plain(stage.values));
            space.put(stage.queries, &errors);
        } else {
            decay(&mut state, whole_decay);
            read.add_scaled(&errors, skip);
            space.rendezvous();
        }
        space.put(state_tiles, &errors.times_rows(kept));
        space.barrier();

        let (written, spare) = if comptime![layout.delta] {
            (stage.queries, stage.values)
        } else {
            (stage.values, stage.queries)
        };
        space.start_adding_registers(&mut read, &scores, plain(written));
        state::start_outer(&space, &mut state, stage.keys, state_tiles);
        inputs.fetch_inverse(&space, &geometry, walk, step + 1);
        if comptime![layout.delta] && save == 1 {
            saved_errors.store(&space, geometry.value_tile(item, walk.value_block), written);
        }
        space.settle(&mut read);
        state::settle(&space, &mut state);
        if has_output {
            if comptime![layout.delta] {
                read.scale_rows(gates.query_norm(&space) * Rows::new(inputs.scale));
            }
            output.emit(&space, chunk.region(walk.head, walk.value_block), &read, spare);
        }
        walk_decay *= whole_decay;
        inputs.end(&space, &geometry, walk, step);
    }
    ends.finish(&space, &geometry, walk, &state, walk_decay);
}

/// Writes the gradients of the values, of the start state, and of the state at each chunk's end.
#[cube(launch_unchecked)]
pub fn backward(
    launch: Launch,
    geometry: Geometry,
    mut ends: Ends,
    inputs: Inputs,
    mut value_grad: Matrix,
    mut state_grads: Matrix,
) {
    let layout = comptime![inputs.layout];
    let blocks = comptime![layout.key_blocks];
    let space = Space::open(launch, comptime![layout.bytes()]);
    let (state_tiles, inverse) = (comptime![layout.state()].runtime(), comptime![layout.inverse()].runtime());
    let walk = geometry.walk(true);
    let mut state = ends.begin(&space, &geometry, walk, blocks);
    inputs.fetch(&space, &geometry, walk, 0u32);
    inputs.fetch_inverse(&space, &geometry, walk, 0u32);
    let (skip, scale, has_output) =
        (inputs.skip(walk.head), Rows::new(inputs.scale), geometry.summarising == 0);

    for step in 0..walk.chunks {
        inputs.begin(&space, &geometry, walk, step, &state);
        let (chunk, stage) = (walk.chunk(step), stage(step, layout));
        let (item, gates) = (geometry.item(chunk.index, walk.head), stage.gates);

        // The gradient of what each token writes. Only the delta rule's state depends on it.
        let mut written = space.filled(0.0f32);
        if comptime![layout.delta] || has_output {
            let mut overlaps = space.start_product(plain(stage.keys), transposed(stage.queries), blocks);
            let mut from_state = space.start_product(plain(stage.keys), plain(state_tiles), blocks);
            if has_output {
                state::save(&space, &geometry, walk, item, state_tiles, &mut state_grads, blocks);
            }
            let mut weights = gates.decays(&space, Triangle::Upper);
            if comptime![layout.delta] {
                weights.scale_rows(scale);
                gates.normalise_columns(&space, &mut weights, QUERY_NORM);
            }
            space.settle(&mut overlaps);
            space.settle(&mut from_state);
            weights.multiply(&overlaps);
            written.assign(&from_state.times_rows(gates.decay_until_end(&space)));
            space.add_register_product(&mut written, &weights.operand(), plain(stage.values));
            space.rendezvous();
        }

        let output_grad = space.get(stage.values);
        let (strength, since_start) = (gates.strength(&space), gates.decay_since_start(&space));
        space.put(stage.values, &output_grad.times_rows(since_start * gates.query_norm(&space) * scale));
        decay(&mut state, gates.whole_decay(&space));
        if comptime![layout.delta] {
            let key_norm = gates.key_norm(&space);
            written.scale_rows(key_norm);
            put_for_inverse(&space, state_tiles, &mut written, strength);
            inputs.await_inverse(&space);
            space.add_product(&mut written, plain(inverse), plain(state_tiles));
            state::start_outer(&space, &mut state, stage.queries, stage.values);
            written.scale_rows(strength);
            space.rendezvous();
            space.put(state_tiles, &written.times_rows(-since_start * key_norm));
            space.barrier();
            state::settle(&space, &mut state);
            state::start_outer(&space, &mut state, stage.keys, state_tiles);
        } else {
            space.barrier();
            state::start_outer(&space, &mut state, stage.queries, stage.values);
            written.scale_rows(strength);
            written.add_scaled(&output_grad, skip);
        }
        inputs.fetch_inverse(&space, &geometry, walk, step + 1);
        state::settle(&space, &mut state);
        if has_output {
            space.rendezvous();
            value_grad.emit(&space, chunk.region(walk.head, walk.value_block), &written, stage.values);
        }
        inputs.end(&space, &geometry, walk, step);
    }
    ends.finish(&space, &geometry, walk, &state, 0.0f32);
}
