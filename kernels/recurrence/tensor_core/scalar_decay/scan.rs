//! The two kernels that walk a sequence's chunks: forwards with the state, and backwards with its
//! gradient.

use cubecl::prelude::*;

use super::{
    gates::{self, Gates, QUERY_NORM, READ, RECALL, STRENGTH, UNTIL_END},
    step::{self, Operands},
};
use crate::kernels::{
    chunked::{
        geometry::{Geometry, Walk},
        state::{self, Ends},
    },
    tile::{Fragment, Launch, Matrix, Region, Rows, Space, TILE, VECTOR, Words, plain, transposed},
};

/// How a scan lays out its space: the stages, the scores, then each stage's gates. With two
/// stages, the next chunk loads while this one is computed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Layout {
    pub delta: bool,
    pub key_blocks: u32,
    pub stages: u32,
    /// The chunks from one saved state to the next.
    pub stretch_chunks: u32,
    pub backwards: bool,
    /// Whether the scan only finds what each piece does to a state.
    pub is_summary: bool,
}

impl Layout {
    /// Whether the scan needs the overlaps of keys and queries.
    fn has_scores(self) -> bool {
        !self.is_summary || (self.backwards && self.delta)
    }

    fn query_tiles(self) -> u32 {
        if self.has_scores() || self.backwards { self.key_blocks } else { 0 }
    }

    fn key_tiles(self) -> u32 {
        if self.has_scores() || !self.backwards { self.key_blocks } else { 0 }
    }

    fn stage_bytes(self) -> u32 {
        (self.query_tiles() + self.key_tiles() + 1 + u32::from(self.delta)) * TILE
    }

    fn scores(self) -> u32 {
        self.stages * self.stage_bytes()
    }

    /// A large state leaves the forward no registers to make the scores beside other results, so they come first.
    fn scores_first(self) -> bool {
        self.has_scores() && !self.backwards && self.key_blocks > 2
    }

    /// The tile through which states are saved. It is the scores', unless those are there already.
    fn staging(self) -> u32 {
        self.scores() + u32::from(self.scores_first()) * TILE
    }

    fn gates(self) -> u32 {
        self.staging() + u32::from(self.has_scores()) * TILE
    }

    fn gate_bytes(self) -> u32 {
        gates::vectors(self.delta) * VECTOR
    }

    pub fn bytes(self) -> u32 {
        self.gates() + self.stages * self.gate_bytes()
    }
}

#[cube]
fn stage(step: u32, #[comptime] layout: Layout) -> Operands {
    let slot = step % comptime![layout.stages];
    let queries = slot * comptime![layout.stage_bytes()];
    let keys = queries + comptime![layout.query_tiles() * TILE];
    let values = keys + comptime![layout.key_tiles() * TILE];
    let address = comptime![layout.gates()] + slot * comptime![layout.gate_bytes()];
    Operands {
        queries,
        keys,
        values,
        inverse: values + TILE,
        scores: comptime![layout.scores()].runtime(),
        gates: Gates { address, delta: comptime![layout.delta] },
    }
}

/// What every scan reads. A backward's `values` are the output's gradient.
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
}

#[cube]
impl Inputs {
    /// Starts to load a step's chunk, if the walk has that step.
    fn fetch(&self, space: &Space, geometry: &Geometry, walk: Walk, step: u32, #[comptime] layout: Layout) {
        if step < walk.chunks {
            let (chunk, at) = (walk.chunk(step), stage(step, layout));
            let (keys, item) = (chunk.region(walk.key_head, 0u32), geometry.item(chunk.index, walk.head));
            self.q.fetch_blocks(space, keys, at.queries, comptime![layout.query_tiles()]);
            self.k.fetch_blocks(space, keys, at.keys, comptime![layout.key_tiles()]);
            self.values.fetch(space, chunk.region(walk.head, walk.value_block), at.values);
            if comptime![layout.delta] {
                self.inverses.fetch(space, Region::tile(item), at.inverse);
            }
            at.gates.fetch_all(space, &self.gates, item);
        }
        space.commit_copies();
    }

    /// Returns the state at the walk's start, and makes the first chunk ready as operands.
    fn open(
        &self,
        space: &Space,
        geometry: &Geometry,
        ends: &Ends,
        walk: Walk,
        #[comptime] layout: Layout,
    ) -> Sequence<Fragment> {
        let state = if comptime![layout.is_summary] {
            ends.first(space, geometry, walk, layout.key_blocks)
        } else {
            ends.begin(space, geometry, walk, layout.key_blocks)
        };
        self.fetch(space, geometry, walk, 0u32, layout);
        space.await_copies(0u32);
        space.barrier();
        state
    }

    /// With two stages, starts to load the next chunk. That is best done while a product runs.
    fn look_ahead(
        &self,
        space: &Space,
        geometry: &Geometry,
        walk: Walk,
        step: u32,
        #[comptime] layout: Layout,
    ) {
        if comptime![layout.stages == 2] {
            self.fetch(space, geometry, walk, step + 1, layout);
        }
    }

    /// With one stage, loads the next chunk and makes it ready.
    fn catch_up(
        &self,
        space: &Space,
        geometry: &Geometry,
        walk: Walk,
        step: u32,
        #[comptime] layout: Layout,
    ) {
        if comptime![layout.stages == 1] {
            self.fetch(space, geometry, walk, step + 1, layout);
            space.await_copies(0u32);
            space.barrier();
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

/// Puts the scores, with each row scaled by its factor.
#[cube]
fn put_scores(space: &Space, at: Operands, factors: Rows, #[comptime] key_blocks: u32) {
    let weights = at.gates.pair_weights(space, factors, QUERY_NORM);
    let mut scores = space.start_product(plain(at.keys), transposed(at.queries), key_blocks);
    let weights = weights.expand(space, true);
    space.settle(&mut scores);
    scores.multiply(&weights);
    space.put(at.scores, &scores);
}

/// Ends a step. One barrier frees its stage, lets its result be stored, and readies the next stage.
#[cube]
fn end_step(space: &Space, state: &mut Sequence<Fragment>) {
    state::settle(space, state);
    space.await_copies(0u32);
    space.barrier();
}

/// Writes the output and the final state. If `save` is 1, it keeps each stretch's start state and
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
    #[comptime] layout: Layout,
) {
    let (delta, has_output) = (comptime![layout.delta], comptime![!layout.is_summary]);
    let stretch_chunks = comptime![layout.stretch_chunks];
    let space = Space::open(launch, comptime![layout.bytes()]);
    let staging = comptime![layout.staging()].runtime();
    let walk = geometry.walk(0u32, false);
    let mut state = inputs.open(&space, &geometry, &ends, walk, layout);
    let (skip, first_stretch) = (inputs.skip(walk.head), walk.first_stretch(&geometry));
    let mut walk_decay = 1.0f32;

    for step in 0..walk.chunks {
        let at = stage(step, layout);
        let (gates, whole_decay) = (at.gates, at.gates.whole_decay(&space));
        let item = geometry.item(first_stretch + step / stretch_chunks, walk.head);

        let factors = gates.rows(&space, STRENGTH) * Rows::new(inputs.scale);
        if comptime![layout.scores_first()] {
            put_scores(&space, at, factors, layout.key_blocks);
        }

        let mut recalled = space.filled(0.0f32);
        let mut read = space.filled(0.0f32);
        #[unroll]
        for block in 0..layout.key_blocks {
            let (part, is_later) = (state.index_mut(comptime![block as usize]), comptime![block > 0]);
            let operand = part.operand();
            if delta {
                space.start_registers(&mut recalled, &operand, transposed(at.keys + block * TILE), is_later);
            }
            if has_output {
                space.start_registers(&mut read, &operand, transposed(at.queries + block * TILE), is_later);
                if save == 1 && step % stretch_chunks == 0 {
                    space.put_packed(staging, &operand);
                    saved_states.store(&space, geometry.state_tile(item, block, walk.value_block), staging);
                }
            }
            if comptime![block == 0] {
                inputs.look_ahead(&space, &geometry, walk, step, layout);
            }
            part.scale(whole_decay);
            if delta {
                space.settle(&mut recalled);
            }
            if has_output {
                space.settle(&mut read);
            }
        }

        // What each token writes, before its strength: the value, less what the key already recalls.
        let mut errors = space.get_transposed(at.values);
        if delta {
            errors.add_scaled_columns(&recalled, &space.columns(gates.vector(RECALL)));
            let against_start = errors.operand();
            errors.fill(0.0f32);
            space.start_registers(&mut errors, &against_start, plain(at.inverse), false);
        }
        if has_output {
            gates.scale_columns(&space, &mut read, READ);
            if comptime![!delta] {
                read.add_scaled(&errors, skip);
            }
        }
        let mut kept = space.columns(gates.vector(STRENGTH));
        kept.multiply(&space.columns(gates.vector(UNTIL_END)));
        if delta {
            space.settle(&mut errors);
        }
        let (written, kept) = (errors.operand(), errors.times_columns(&kept).operand());
        step::start_writing(&space, &mut state, &kept, at.keys);

        if has_output {
            if comptime![!layout.scores_first()] {
                put_scores(&space, at, factors, layout.key_blocks);
            }
            space.barrier();
            space.start_adding_registers(&mut read, &written, plain(at.scores));
            if delta && save == 1 {
                space.put_packed(at.values, &written);
                saved_errors.store(&space, geometry.value_tile(item, walk.value_block), at.values);
            }
            space.settle(&mut read);
            output.put_transposed(&space, at.queries, &read);
        }
        end_step(&space, &mut state);
        if has_output {
            output.store(&space, walk.chunk(step).region(walk.head, walk.value_block), at.queries);
        }
        inputs.catch_up(&space, &geometry, walk, step, layout);
        walk_decay *= whole_decay;
    }
    ends.finish(&space, &geometry, walk, &state, walk_decay);
}

/// Writes the gradients of the values, of the start state, and of the state at each stretch's end.
#[cube(launch_unchecked)]
pub fn backward(
    launch: Launch,
    geometry: Geometry,
    mut ends: Ends,
    inputs: Inputs,
    mut value_grad: Matrix,
    mut state_grads: Matrix,
    #[comptime] layout: Layout,
) {
    let (has_output, stretch_chunks) = (comptime![!layout.is_summary], comptime![layout.stretch_chunks]);
    let space = Space::open(launch, comptime![layout.bytes()]);
    let staging = comptime![layout.staging()].runtime();
    let walk = geometry.walk(0u32, true);
    let mut state = inputs.open(&space, &geometry, &ends, walk, layout);
    let (skip, first_stretch) = (inputs.skip(walk.head), walk.first_stretch(&geometry));

    for step in 0..walk.chunks {
        let at = stage(step, layout);
        let (offset, whole_decay) = (walk.chunks - 1 - step, at.gates.whole_decay(&space));
        let item = geometry.item(first_stretch + offset / stretch_chunks, walk.head);
        let ends_stretch = step == 0 || (offset + 1) % stretch_chunks == 0;

        let mut written_grad = space.filled(0.0f32);
        #[unroll]
        for block in 0..layout.key_blocks {
            let part = state.index_mut(comptime![block as usize]);
            if comptime![layout.has_scores()] {
                let operand = part.operand();
                let keys = transposed(at.keys + block * TILE);
                space.start_registers(&mut written_grad, &operand, keys, comptime![block > 0]);
                if has_output && ends_stretch {
                    space.put_packed(staging, &operand);
                    state_grads.store(&space, geometry.state_tile(item, block, walk.value_block), staging);
                }
            }
            if comptime![block == 0] {
                inputs.look_ahead(&space, &geometry, walk, step, layout);
            }
            part.scale(whole_decay);
            if comptime![layout.has_scores()] {
                space.settle(&mut written_grad);
            }
        }

        // Mamba2 is done with its keys by the time that it has a result.
        let result = if comptime![layout.delta] { at.values } else { at.keys };
        if comptime![layout.has_scores()] {
            at.gates.scale_columns(&space, &mut written_grad, UNTIL_END);
            put_scores(&space, at, Rows::new(inputs.scale), layout.key_blocks);
            let from_queries = step::read_grad(&space, at);
            space.barrier();
            step::start_written_grad(&space, at, &mut written_grad);
            let mut grad = step::carry_back(&space, at, &mut state, &mut written_grad, &from_queries);
            if has_output {
                if comptime![layout.delta] {
                    space.rendezvous();
                } else if inputs.has_skip == 1 {
                    grad.add_scaled(&space.get_transposed(at.values), skip);
                }
                value_grad.put_transposed(&space, result, &grad);
            }
        } else {
            step::start_writing(&space, &mut state, &step::read_grad(&space, at), at.queries);
        }
        end_step(&space, &mut state);
        if has_output {
            value_grad.store(&space, walk.chunk(step).region(walk.head, walk.value_block), result);
        }
        inputs.catch_up(&space, &geometry, walk, step, layout);
    }
    ends.finish(&space, &geometry, walk, &state, 0.0f32);
}
