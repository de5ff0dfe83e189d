//! The two kernels that walk a sequence's chunks: forwards with the state, and backwards with its
//! gradient.

use cubecl::prelude::*;

use super::{
    gates::{self, Gates, QUERY_NORM, READ, RECALL, STRENGTH, UNTIL_END},
    rotary::{self, BIASES, KEY_BIAS, OWN, QUERY_BIAS, Rotary},
    step::{self, Operands},
};
use crate::{
    common::tile::{
        Fragment, Launch, Matrix, Region, Rows, SharedMemory, TILE, VECTOR, Words, plain, transposed,
    },
    recurrence::tensor_core::common::{
        geometry::{Geometry, Walk},
        state::{self, Ends},
    },
};

/// How a scan lays out its shared memory: the stages, the scores, each stage's gates, then any biases.
/// With two stages, the next chunk loads while this one is computed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Layout {
    pub delta: bool,
    pub key_blocks: u32,
    /// Mamba-3's [`Rotary::turned_blocks`], and 0 for the others.
    pub turned_blocks: u32,
    pub stages: u32,
    /// The chunks from one saved state to the next.
    pub interval_chunks: u32,
    pub backwards: bool,
    /// Whether the scan only finds what each segment does to a state.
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
        (self.query_tiles() + self.key_tiles() + 1 + u32::from(self.delta) + self.turned_blocks) * TILE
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
        (gates::vectors(self.delta) + rotary::vectors(self.turned_blocks)) * VECTOR
    }

    fn is_rotary(self) -> bool {
        self.turned_blocks > 0
    }

    fn biases(self) -> u32 {
        self.gates() + self.stages * self.gate_bytes()
    }

    pub fn bytes(self) -> u32 {
        self.biases() + u32::from(self.is_rotary()) * self.key_blocks * BIASES * VECTOR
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

/// Where a stage has Mamba-3's rates, and its vectors.
#[cube]
fn rotary_stage(at: Operands) -> (u32, u32) {
    (at.values + TILE, at.gates.vector(comptime![gates::vectors(false)]))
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
    /// Mamba's `D`, if `has_skip` is 1.
    pub skip: Box<[f32]>,
    pub has_skip: u32,
    pub rotary: ComptimeOption<Rotary>,
}

#[cube]
impl Inputs {
    /// Starts to load a step's chunk, if the walk has that step.
    fn fetch(
        &self,
        smem: &SharedMemory,
        geometry: &Geometry,
        walk: Walk,
        step: u32,
        #[comptime] layout: Layout,
    ) {
        if step < walk.chunks {
            let (chunk, at) = (walk.chunk(step), stage(step, layout));
            let (keys, item) = (chunk.region(walk.key_head, 0u32), geometry.item(chunk.index, walk.head));
            self.q.fetch_blocks(smem, keys, at.queries, comptime![layout.query_tiles()]);
            self.k.fetch_blocks(smem, keys, at.keys, comptime![layout.key_tiles()]);
            self.values.fetch(smem, chunk.region(walk.head, walk.value_block), at.values);
            if comptime![layout.delta] {
                self.inverses.fetch(smem, Region::tile(item), at.inverse);
            }
            at.gates.fetch_all(smem, &self.gates, item);
            #[comptime]
            if let ComptimeOption::Some(rotary) = &self.rotary {
                let (rates, vectors) = rotary_stage(at);
                rotary.fetch_chunk(smem, chunk.index, item, rates, vectors);
            }
        }
        smem.commit_copies();
    }

    /// Returns the state at the walk's start, and makes the first chunk ready as operands.
    fn open(
        &self,
        smem: &SharedMemory,
        geometry: &Geometry,
        ends: &Ends,
        walk: Walk,
        #[comptime] layout: Layout,
    ) -> Sequence<Fragment> {
        let state = if comptime![layout.is_summary] {
            ends.first(smem, geometry, walk, layout.key_blocks)
        } else {
            ends.begin(smem, geometry, walk, layout.key_blocks)
        };
        #[comptime]
        if let ComptimeOption::Some(rotary) = &self.rotary {
            let address = comptime![layout.biases()].runtime();
            rotary.fetch_biases(smem, geometry, walk.head, 0u32, address, layout.key_blocks);
        }
        self.fetch(smem, geometry, walk, 0u32, layout);
        smem.await_copies(0u32);
        smem.barrier();
        state
    }

    /// With two stages, starts to load the next chunk. That is best done while a product runs.
    fn look_ahead(
        &self,
        smem: &SharedMemory,
        geometry: &Geometry,
        walk: Walk,
        step: u32,
        #[comptime] layout: Layout,
    ) {
        if comptime![layout.stages == 2] {
            self.fetch(smem, geometry, walk, step + 1, layout);
        }
    }

    /// With one stage, loads the next chunk and makes it ready.
    fn catch_up(
        &self,
        smem: &SharedMemory,
        geometry: &Geometry,
        walk: Walk,
        step: u32,
        #[comptime] layout: Layout,
    ) {
        if comptime![layout.stages == 1] {
            self.fetch(smem, geometry, walk, step + 1, layout);
            smem.await_copies(0u32);
            smem.barrier();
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

/// Makes Mamba-3's queries and keys where `C` and `B` lie. It replaces [`OWN`] with how much of its own value each
/// token reads, which takes the place of the scores' diagonal.
#[cube]
fn rotate_stage(smem: &SharedMemory, at: Operands, skip: Rows, #[comptime] layout: Layout) {
    let (rates, vectors) = rotary_stage(at);
    let (has_queries, has_keys) = (comptime![layout.query_tiles() > 0], comptime![layout.key_tiles() > 0]);
    let mut overlaps = Rows::new(0.0f32);
    #[unroll]
    for block in 0..layout.key_blocks {
        let is_turned = comptime![block < layout.turned_blocks];
        let biases = comptime![layout.biases() + block * BIASES * VECTOR].runtime();
        let mut rotation = smem.filled(0.0f32);
        let mut queries = smem.filled(0.0f32);
        if is_turned {
            rotation.assign(&rotary::rotation(smem, rates + block * TILE, vectors, block));
        }
        if has_queries {
            queries.assign(&rotary::biased(smem, at.queries + block * TILE, biases + QUERY_BIAS * VECTOR));
            if is_turned {
                queries.rotate(&rotation, 1.0f32);
            }
            smem.put(at.queries + block * TILE, &queries);
        }
        if has_keys {
            let mut keys = rotary::biased(smem, at.keys + block * TILE, biases + KEY_BIAS * VECTOR);
            if is_turned {
                keys.rotate(&rotation, 1.0f32);
            }
            smem.put(at.keys + block * TILE, &keys);
            overlaps += queries.row_dots(&keys);
        }
    }
    if comptime![layout.has_scores()] {
        let own = smem.rows(vectors + OWN * VECTOR);
        let direct = own * smem.sum_rows(overlaps) + skip;
        smem.warp_barrier();
        smem.set_rows(vectors + OWN * VECTOR, direct);
    }
    smem.barrier();
}

/// Adds what passes straight between each token's value and its output. Tokens are columns.
#[cube]
fn add_direct(
    smem: &SharedMemory,
    at: Operands,
    sums: &mut Fragment,
    terms: &Fragment,
    skip: Rows,
    #[comptime] layout: Layout,
) {
    if comptime![layout.is_rotary()] {
        let (_, vectors) = rotary_stage(at);
        sums.add_scaled_columns(terms, &smem.columns(vectors + OWN * VECTOR));
    } else {
        sums.add_scaled(terms, skip);
    }
}

/// Puts the scores, with each row scaled by its factor.
#[cube]
fn put_scores(smem: &SharedMemory, at: Operands, factors: Rows, #[comptime] layout: Layout) {
    let weights = at.gates.pair_weights(smem, factors, QUERY_NORM);
    let mut scores = smem.start_product(plain(at.keys), transposed(at.queries), layout.key_blocks);
    let weights = weights.expand(smem, comptime![!layout.is_rotary()].runtime());
    smem.settle(&mut scores);
    scores.multiply(&weights);
    smem.put(at.scores, &scores);
}

/// Ends a step. One barrier frees its stage, lets its result be stored, and readies the next stage.
#[cube]
fn end_step(smem: &SharedMemory, state: &mut Sequence<Fragment>) {
    state::settle(smem, state);
    smem.await_copies(0u32);
    smem.barrier();
}

/// Writes the output and the final state. If `save` is 1, it keeps each interval's start state and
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
    let interval_chunks = comptime![layout.interval_chunks];
    let smem = SharedMemory::open(launch, comptime![layout.bytes()]);
    let staging = comptime![layout.staging()].runtime();
    let walk = geometry.walk(0u32, false);
    let mut state = inputs.open(&smem, &geometry, &ends, walk, layout);
    let (skip, first_interval) = (inputs.skip(walk.head), walk.first_interval(&geometry));
    let mut walk_decay = 1.0f32;

    for step in 0..walk.chunks {
        let at = stage(step, layout);
        if comptime![layout.is_rotary()] {
            rotate_stage(&smem, at, skip, layout);
        }
        let (gates, whole_decay) = (at.gates, at.gates.whole_decay(&smem));
        let item = geometry.item(first_interval + step / interval_chunks, walk.head);

        let factors = gates.rows(&smem, STRENGTH) * Rows::new(inputs.scale);
        if comptime![layout.scores_first()] {
            put_scores(&smem, at, factors, layout);
        }

        let mut recalled = smem.filled(0.0f32);
        let mut read = smem.filled(0.0f32);
        #[unroll]
        for block in 0..layout.key_blocks {
            let (part, is_later) = (state.index_mut(comptime![block as usize]), comptime![block > 0]);
            let operand = part.operand();
            if delta {
                smem.start_registers(&mut recalled, &operand, transposed(at.keys + block * TILE), is_later);
            }
            if has_output {
                smem.start_registers(&mut read, &operand, transposed(at.queries + block * TILE), is_later);
                if save == 1 && step % interval_chunks == 0 {
                    smem.put_packed(staging, &operand);
                    saved_states.store(&smem, geometry.state_tile(item, block, walk.value_block), staging);
                }
            }
            if comptime![block == 0] {
                inputs.look_ahead(&smem, &geometry, walk, step, layout);
            }
            part.scale(whole_decay);
            if delta {
                smem.settle(&mut recalled);
            }
            if has_output {
                smem.settle(&mut read);
            }
        }

        // What each token writes, before its strength: the value, less what the key already recalls.
        let mut errors = smem.get_transposed(at.values);
        if delta {
            errors.add_scaled_columns(&recalled, &smem.columns(gates.vector(RECALL)));
            let against_start = errors.operand();
            errors.fill(0.0f32);
            smem.start_registers(&mut errors, &against_start, plain(at.inverse), false);
        }
        if has_output {
            gates.scale_columns(&smem, &mut read, READ);
            if comptime![!delta] {
                add_direct(&smem, at, &mut read, &errors, skip, layout);
            }
        }
        let mut kept = smem.columns(gates.vector(STRENGTH));
        kept.multiply(&smem.columns(gates.vector(UNTIL_END)));
        if delta {
            smem.settle(&mut errors);
        }
        let (written, kept) = (errors.operand(), errors.times_columns(&kept).operand());
        step::start_writing(&smem, &mut state, &kept, at.keys);

        if has_output {
            if comptime![!layout.scores_first()] {
                put_scores(&smem, at, factors, layout);
            }
            smem.barrier();
            smem.start_adding_registers(&mut read, &written, plain(at.scores));
            if delta && save == 1 {
                smem.put_packed(at.values, &written);
                saved_errors.store(&smem, geometry.value_tile(item, walk.value_block), at.values);
            }
            smem.settle(&mut read);
            output.put_transposed(&smem, at.queries, &read);
        }
        end_step(&smem, &mut state);
        if has_output {
            output.store(&smem, walk.chunk(step).region(walk.head, walk.value_block), at.queries);
        }
        inputs.catch_up(&smem, &geometry, walk, step, layout);
        walk_decay *= whole_decay;
    }
    ends.finish(&smem, &geometry, walk, &state, walk_decay);
}

/// Writes the gradients of the values, of the start state, and of the state at each interval's end.
#[cube(launch_unchecked)]
#[allow(clippy::collapsible_if)]
pub fn backward(
    launch: Launch,
    geometry: Geometry,
    mut ends: Ends,
    inputs: Inputs,
    mut value_grad: Matrix,
    mut state_grads: Matrix,
    #[comptime] layout: Layout,
) {
    let (has_output, interval_chunks) = (comptime![!layout.is_summary], comptime![layout.interval_chunks]);
    let smem = SharedMemory::open(launch, comptime![layout.bytes()]);
    let staging = comptime![layout.staging()].runtime();
    let walk = geometry.walk(0u32, true);
    let mut state = inputs.open(&smem, &geometry, &ends, walk, layout);
    let (skip, first_interval) = (inputs.skip(walk.head), walk.first_interval(&geometry));

    for step in 0..walk.chunks {
        let at = stage(step, layout);
        if comptime![layout.is_rotary()] {
            rotate_stage(&smem, at, skip, layout);
        }
        let (offset, whole_decay) = (walk.chunks - 1 - step, at.gates.whole_decay(&smem));
        let item = geometry.item(first_interval + offset / interval_chunks, walk.head);
        let ends_interval = step == 0 || (offset + 1) % interval_chunks == 0;

        let mut written_grad = smem.filled(0.0f32);
        #[unroll]
        for block in 0..layout.key_blocks {
            let part = state.index_mut(comptime![block as usize]);
            if comptime![layout.has_scores()] {
                let operand = part.operand();
                let keys = transposed(at.keys + block * TILE);
                smem.start_registers(&mut written_grad, &operand, keys, comptime![block > 0]);
                if has_output && ends_interval {
                    smem.put_packed(staging, &operand);
                    state_grads.store(&smem, geometry.state_tile(item, block, walk.value_block), staging);
                }
            }
            if comptime![block == 0] {
                inputs.look_ahead(&smem, &geometry, walk, step, layout);
            }
            part.scale(whole_decay);
            if comptime![layout.has_scores()] {
                smem.settle(&mut written_grad);
            }
        }

        // Mamba2 is done with its keys by the time that it has a result.
        let result = if comptime![layout.delta] { at.values } else { at.keys };
        if comptime![layout.has_scores()] {
            at.gates.scale_columns(&smem, &mut written_grad, UNTIL_END);
            put_scores(&smem, at, Rows::new(inputs.scale), layout);
            let from_queries = step::read_grad(&smem, at);
            smem.barrier();
            step::start_written_grad(&smem, at, &mut written_grad);
            let mut grad = step::carry_back(&smem, at, &mut state, &mut written_grad, &from_queries);
            if has_output {
                if comptime![layout.delta] {
                    smem.rendezvous();
                } else if inputs.has_skip == 1 || comptime![layout.is_rotary()].runtime() {
                    add_direct(&smem, at, &mut grad, &smem.get_transposed(at.values), skip, layout);
                }
                value_grad.put_transposed(&smem, result, &grad);
            }
        } else {
            step::start_writing(&smem, &mut state, &step::read_grad(&smem, at), at.queries);
        }
        end_step(&smem, &mut state);
        if has_output {
            value_grad.store(&smem, walk.chunk(step).region(walk.head, walk.value_block), result);
        }
        inputs.catch_up(&smem, &geometry, walk, step, layout);
    }
    // Mamba-3's start key and value take dot products with this gradient, in which its rounding errors would not cancel
    // where its terms do. So it also gets what the first chunk's operand lacked.
    if comptime![layout.is_rotary() && has_output] {
        if walk.is_last && walk.chunks > 0 && ends.end.keys > 0 {
            let at = stage(walk.chunks - 1, layout);
            let mut rest = step::unrounded_read_grad(&smem, at);
            rest.take_operand();
            step::start_writing(&smem, &mut state, &rest.operand(), at.queries);
            state::settle(&smem, &mut state);
        }
    }
    ends.finish(&smem, &geometry, walk, &state, 0.0f32);
}
