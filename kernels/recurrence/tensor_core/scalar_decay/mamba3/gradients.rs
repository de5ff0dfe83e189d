//! The gradients of one block of a chunk's `B` and `C`, summed over a group's heads, and with them those of the
//! biases, the rates and the gates. Rows are writers, and columns readers.
//!
//! Everything is linear in the blocks of values, so each step takes one of one head.

use cubecl::prelude::*;

use super::partials;
use crate::{
    common::tile::{
        Fragment, Launch, Matrix, PairFloats, Quad, Region, Rows, SIDE, SharedMemory, TILE, Triangle, VECTOR,
        WARPS, Words, plain, transposed,
    },
    recurrence::tensor_core::{
        common::geometry::{Chunk, Geometry},
        scalar_decay::{
            gates::{self, Gates, READ, STRENGTH, UNTIL_END},
            rotary::{self, BIASES, KEY_BIAS, OWN, QUERY_BIAS, Rotary, STEP},
            step::crossing,
        },
    },
};

/// The group's tiles, which stay.
const C: u32 = 0;
const B: u32 = TILE;
const RATES: u32 = 2 * TILE;
/// A step's tiles. One stage of them lets two cubes share an SM, and they load while the step turns its keys.
const VALUES: u32 = 3 * TILE;
const OUTPUT_GRAD: u32 = 4 * TILE;
const STATE: u32 = 5 * TILE;
const STATE_GRAD: u32 = 6 * TILE;
const QUERIES: u32 = 7 * TILE;
const KEYS: u32 = 8 * TILE;
/// What each pair of tokens adds to the loss, and the gradient of its overlap.
const PAIRS: u32 = 9 * TILE;
const OVERLAP_GRADS: u32 = 10 * TILE;
/// Each warp's share of both biases' gradients.
const BIAS_GRADS: u32 = 11 * TILE;
/// A step's [`partials`] wait here, since a barrier would wait for every store to global memory before it.
const PARTIALS: u32 = BIAS_GRADS + BIASES * WARPS * VECTOR;
/// Two stages of vectors follow.
const VECTORS: u32 = PARTIALS + partials::VECTORS * VECTOR;

/// The angles' gradients reuse left operands: first what belongs to all tokens, then what belongs to each and to
/// those before it.
const TO_ALL: u32 = VALUES;
const UP_TO: u32 = OUTPUT_GRAD;

const fn stage_bytes(turned_blocks: u32) -> u32 {
    (gates::vectors(false) + BIASES + rotary::vectors(turned_blocks)) * VECTOR
}

pub const fn bytes(turned_blocks: u32) -> u32 {
    VECTORS + 2 * stage_bytes(turned_blocks)
}

#[derive(CubeType, CubeLaunch)]
pub struct Inputs {
    pub c: Matrix,
    pub b: Matrix,
    pub values: Matrix,
    pub output_grad: Matrix,
    pub states: Matrix,
    pub state_grads: Matrix,
    pub gates: Box<[Words]>,
    pub rotary: Rotary,
    /// See [`end_angle_grads`].
    pub end_angle_grads: PairFloats,
}

#[derive(CubeType, CubeLaunch)]
pub struct Grads {
    pub c: Matrix,
    pub b: Matrix,
    /// Each group's share, with this many rows for each.
    pub rates: PairFloats,
    pub tokens: u32,
    pub start_angles: PairFloats,
    /// `[chunks, value blocks, 2, heads, key size]` shares.
    pub biases: Box<[f32]>,
    pub key_size: u32,
    pub partials: Box<[Quad]>,
}

#[derive(CubeType, Clone, Copy)]
#[expand(derive(Clone, Copy))]
struct Task {
    chunk: Chunk,
    group: u32,
    key_block: u32,
    is_turned: bool,
    #[cube(comptime)]
    turned_blocks: u32,
}

#[derive(CubeType, Clone, Copy)]
#[expand(derive(Clone, Copy))]
struct Step {
    exists: bool,
    head: u32,
    value_block: u32,
    item: u32,
    tokens: Region,
    state: Region,
    gates: Gates,
    biases: u32,
    vectors: u32,
    partials: u32,
}

#[cube]
fn put_sums(smem: &SharedMemory, vector: u32, partial: Rows) {
    smem.put_row_sums(PARTIALS + vector * VECTOR, partial);
}

#[cube]
impl Task {
    fn step(&self, geometry: &Geometry, index: u32) -> Step {
        let (member, value_block) = (index / geometry.value_blocks, index % geometry.value_blocks);
        let head = geometry.value_head(self.group, member);
        let item = geometry.item(self.chunk.index, head);
        let address = VECTORS + index % 2 * comptime![stage_bytes(self.turned_blocks)];
        let biases = address + comptime![gates::vectors(false) * VECTOR];
        Step {
            exists: member < geometry.group,
            head,
            value_block,
            item,
            tokens: self.chunk.region(head, value_block),
            state: geometry.state_tile(item, self.key_block, value_block),
            gates: Gates { address, delta: comptime![false] },
            biases,
            vectors: biases + BIASES * VECTOR,
            partials: partials::first(geometry, item, self.key_block, value_block),
        }
    }

    /// Starts to load a step's vectors, and asks the L2 cache for its tiles.
    fn look_ahead(&self, smem: &SharedMemory, geometry: &Geometry, inputs: &Inputs, step: Step) {
        if step.exists {
            step.gates.fetch_all(smem, &inputs.gates, step.item);
            inputs.rotary.fetch_biases(smem, geometry, step.head, self.key_block, step.biases, 1u32);
            inputs.rotary.fetch_vectors(smem, step.item, step.vectors);
            inputs.values.anticipate(smem, step.tokens);
            inputs.output_grad.anticipate(smem, step.tokens);
            inputs.states.anticipate(smem, step.state);
            inputs.state_grads.anticipate(smem, step.state);
        }
    }

    /// Puts a head's queries or keys, from the group's `source`.
    fn put_head(&self, smem: &SharedMemory, source: u32, bias: u32, rotation: &Fragment, target: u32) {
        let mut vectors = rotary::biased(smem, source, bias);
        if self.is_turned {
            vectors.rotate(rotation, 1.0f32);
        }
        smem.put(target, &vectors);
    }

    /// Takes the gradient of a head's queries or keys to those of its group and of its bias.
    fn add_head(
        &self,
        smem: &SharedMemory,
        grad: &mut Fragment,
        rotation: &Fragment,
        sum: &mut Fragment,
        bias: u32,
    ) {
        if self.is_turned {
            grad.rotate(rotation, -1.0f32);
        }
        sum.add(&*grad);
        grad.put_column_sums(smem, BIAS_GRADS + bias * WARPS * VECTOR);
    }

    /// Adds up the warps' shares, with a thread for each channel of each bias.
    fn emit_bias_grads(&self, smem: &SharedMemory, geometry: &Geometry, step: Step, grads: &mut Grads) {
        let (bias, column) = (UNIT_POS_X / SIDE, UNIT_POS_X % SIDE);
        let mut sum = 0.0f32;
        #[unroll]
        for warp in 0..WARPS {
            sum += smem.float(BIAS_GRADS + (bias * WARPS + warp) * VECTOR + column * 4);
        }
        let share = self.chunk.index * geometry.value_blocks + step.value_block;
        let (row, channel) =
            ((share * BIASES + bias) * geometry.heads + step.head, self.key_block * SIDE + column);
        if channel < grads.key_size {
            let index = row * grads.key_size + channel;
            grads.biases[index as usize] = sum;
        }
    }

    /// Puts [`PAIRS`] and [`OVERLAP_GRADS`]. The second has the diagonal, where a token reads its own write.
    fn put_pairs(&self, smem: &SharedMemory, step: Step) {
        let decays = step.gates.pair_decays(smem, Rows::new(1.0f32));
        let mut grads = smem.start_product(plain(VALUES), transposed(OUTPUT_GRAD), 1u32);
        let decays = decays.expand(smem, false);
        smem.settle(&mut grads);
        let mut overlaps = smem.start_product(plain(KEYS), transposed(QUERIES), 1u32);
        let direct = grads.diagonal();
        grads.multiply(&decays);
        put_sums(smem, partials::SKIP, direct);
        smem.settle(&mut overlaps);
        put_sums(smem, partials::OWN, direct * overlaps.diagonal());
        put_sums(smem, partials::WRITTEN_WITHIN, grads.row_dots(&overlaps));
        grads.scale_rows(step.gates.rows(smem, STRENGTH));
        overlaps.multiply(&grads);
        smem.put(PAIRS, &overlaps);
        grads.set_diagonal(direct * smem.rows(step.vectors + OWN * VECTOR));
        smem.put(OVERLAP_GRADS, &grads);
    }

    /// The keys' gradient through the end state. It puts [`TO_ALL`]: a change of angle here turns all later tokens,
    /// which is to turn the end state back, and the sequence's results on.
    fn through_end_state(
        &self,
        smem: &SharedMemory,
        geometry: &Geometry,
        inputs: &Inputs,
        step: Step,
    ) -> Fragment {
        let (whole_decay, until_end) = (step.gates.whole_decay(smem), step.gates.rows(smem, UNTIL_END));
        let (state, state_grad) = (smem.get(STATE), smem.get(STATE_GRAD));
        let carried = state.row_dots(&state_grad) * Rows::new(whole_decay);
        put_sums(smem, partials::CARRIED, carried);
        let mut to_all = smem.filled(0.0f32);
        if self.is_turned {
            if inputs.end_angle_grads.size > 0 && step.value_block == 0 {
                let region = self.of_sequence(geometry, step);
                to_all.add_scaled_pairs(&inputs.end_angle_grads.read(smem, region), Rows::new(1.0f32));
            }
            to_all.add_angle_grads(&state_grad, &state, -whole_decay);
        }

        let mut grad = smem.product(plain(VALUES), plain(STATE_GRAD), 1u32);
        let keys = smem.get(KEYS);
        put_sums(smem, partials::WRITTEN_BEYOND, grad.row_dots(&keys) * until_end);
        grad.scale_rows(until_end * step.gates.rows(smem, STRENGTH));
        if self.is_turned {
            to_all.add_angle_grads(&grad, &keys, -1.0f32);
            to_all.put_pairs(smem, TO_ALL);
        }
        grad
    }

    /// This block of a head's row in a tensor with a row for each sequence.
    fn of_sequence(&self, geometry: &Geometry, step: Step) -> Region {
        let first_row = geometry.position(self.chunk.index).sequence;
        Region { first_row, rows: 1u32, head: step.head, block: self.key_block }
    }

    /// The gradient of each token's change of angle.
    fn change_grads(&self, smem: &SharedMemory) -> Fragment {
        let mut grads = smem.filled(0.0f32);
        smem.add_register_product(&mut grads, &smem.filled(1.0f32).operand(), plain(TO_ALL));
        smem.add_running_sum(&mut grads, UP_TO, 1u32, Triangle::Upper);
        grads
    }
}

#[cube(launch_unchecked)]
pub fn gradients(launch: Launch, geometry: Geometry, inputs: Inputs, mut grads: Grads) {
    let turned_blocks = comptime![inputs.rotary.turned_blocks];
    let smem = SharedMemory::open(launch, comptime![bytes(turned_blocks)]);
    // The turned blocks take longest, so they start first.
    let groups = geometry.chunks * geometry.key_heads;
    let (key_block, group_of_chunk) = (CUBE_POS as u32 / groups, CUBE_POS as u32 % groups);
    let (chunk, group) =
        (geometry.own_chunk(group_of_chunk / geometry.key_heads), group_of_chunk % geometry.key_heads);
    let task = Task { chunk, group, key_block, is_turned: key_block < turned_blocks, turned_blocks };
    let region = chunk.region(group, key_block);
    inputs.c.fetch(&smem, region, C);
    inputs.b.fetch(&smem, region, B);
    if task.is_turned {
        inputs.rotary.fetch_rates(&smem, chunk.index, key_block, RATES);
    }
    task.look_ahead(&smem, &geometry, &inputs, task.step(&geometry, 0u32));
    smem.commit_copies();
    smem.await_copies(0u32);
    smem.barrier();

    let mut c_grad = smem.filled(0.0f32);
    let mut b_grad = smem.filled(0.0f32);
    let mut rate_grads = smem.filled(0.0f32);
    for index in 0..geometry.group * geometry.value_blocks {
        let step = task.step(&geometry, index);
        inputs.values.fetch(&smem, step.tokens, VALUES);
        inputs.output_grad.fetch(&smem, step.tokens, OUTPUT_GRAD);
        smem.commit_copies();
        inputs.states.fetch(&smem, step.state, STATE);
        inputs.state_grads.fetch(&smem, step.state, STATE_GRAD);
        task.look_ahead(&smem, &geometry, &inputs, task.step(&geometry, index + 1));
        smem.commit_copies();

        let mut rotation = smem.filled(0.0f32);
        if task.is_turned {
            rotation.assign(&rotary::rotation(&smem, RATES, step.vectors, key_block));
        }
        task.put_head(&smem, C, step.biases + QUERY_BIAS * VECTOR, &rotation, QUERIES);
        task.put_head(&smem, B, step.biases + KEY_BIAS * VECTOR, &rotation, KEYS);
        smem.await_copies(1u32);
        smem.barrier();
        task.put_pairs(&smem, step);
        smem.await_copies(0u32);
        smem.barrier();
        put_sums(&smem, partials::CROSSING, crossing(&smem, PAIRS));

        let mut up_to = smem.filled(0.0f32);
        let mut key_grad = task.through_end_state(&smem, &geometry, &inputs, step);
        smem.add_product(&mut key_grad, plain(OVERLAP_GRADS), plain(QUERIES));
        if task.is_turned {
            up_to.add_angle_grads(&key_grad, &smem.get(KEYS), 1.0f32);
        }
        task.add_head(&smem, &mut key_grad, &rotation, &mut b_grad, KEY_BIAS);

        let mut query_grad = smem.product(plain(OUTPUT_GRAD), plain(STATE), 1u32);
        query_grad.scale_rows(step.gates.rows(&smem, READ));
        let read = query_grad.row_dots(&smem.get(QUERIES));
        put_sums(&smem, partials::READ, read);
        smem.add_product(&mut query_grad, transposed(OVERLAP_GRADS), plain(KEYS));
        if task.is_turned {
            up_to.add_angle_grads(&query_grad, &smem.get(QUERIES), 1.0f32);
            up_to.put_pairs(&smem, UP_TO);
        }
        task.add_head(&smem, &mut query_grad, &rotation, &mut c_grad, QUERY_BIAS);

        if task.is_turned {
            smem.barrier();
            let change_grads = task.change_grads(&smem);
            let step_grads = change_grads.pair_dots(&smem.get(RATES));
            put_sums(&smem, partials::STEP, step_grads);
            rate_grads.add_scaled_pairs(&change_grads, smem.rows(step.vectors + STEP * VECTOR));
            if grads.start_angles.size > 0 && geometry.position(chunk.index).before == 0 {
                grads.start_angles.add(task.of_sequence(&geometry, step), &change_grads);
            }
        }
        smem.rendezvous();
        task.emit_bias_grads(&smem, &geometry, step, &mut grads);
        smem.emit_vectors(&mut grads.partials, step.partials, PARTIALS, partials::VECTORS);
    }
    let first_row = group * grads.tokens + chunk.first_token;
    grads.rates.write(Region { first_row, rows: chunk.tokens, head: 0u32, block: key_block }, &rate_grads);
    grads.c.emit(&smem, region, &c_grad, QUERIES);
    grads.b.emit(&smem, region, &b_grad, KEYS);
}

/// The gradient of turning each sequence's final angles and state together, with a thread for each angle.
/// `angle_grads` has that of the angles alone, and a state is `[values, keys]`.
#[cube(launch_unchecked)]
#[allow(clippy::too_many_arguments)]
pub fn end_angle_grads(
    launch: Launch,
    angle_grads: PairFloats,
    states: &[f32],
    state_grads: &[f32],
    mut sums: PairFloats,
    values: u32,
    keys: u32,
) {
    SharedMemory::open(launch, 0u32);
    let (matrix, angle) = (CUBE_POS as u32, UNIT_POS_X);
    if angle < sums.size {
        let index = (matrix * sums.size + angle) as usize;
        let mut sum = 0.0f32;
        if angle_grads.size > 0 {
            sum = angle_grads.data[index];
        }
        for value in 0..values {
            let first = ((matrix * values + value) * keys + 2 * angle) as usize;
            sum += state_grads[first + 1] * states[first] - state_grads[first] * states[first + 1];
        }
        sums.data[index] = sum;
    }
}
