//! What the scans need of the gates, the angles and the biases.

use cubecl::prelude::*;

use crate::{
    common::{
        gpu::angle::wrapped,
        tile::{Launch, Matrix, PAIRS, Pair, PairFloats, Region, SIDE, SharedMemory, TILE, lane, pair},
    },
    recurrence::tensor_core::{
        common::geometry::Geometry,
        scalar_decay::{
            gates::write_vectors,
            rotary::{self, ANGLES, BIASES, OWN, QUERY_BIAS, STEP},
            warp_item::WarpItem,
        },
    },
};

/// The chunks whose totals a warp keeps in flight.
const BATCH: u32 = 8;

/// A number for each token and head.
#[derive(CubeType, CubeLaunch)]
pub struct Gates {
    pub log_decays: Box<[f32]>,
    pub steps: Box<[f32]>,
    pub own: Box<[f32]>,
    pub earlier: Box<[f32]>,
}

/// Writes each item's vectors but for its angles, and the `totals` by which its chunk turns each pair.
#[cube(launch_unchecked)]
#[allow(clippy::too_many_arguments)]
pub fn gather(
    launch: Launch,
    geometry: Geometry,
    inputs: Gates,
    rates: PairFloats,
    gates: &mut [f32],
    vectors: &mut [f32],
    totals: &mut [f32],
    #[comptime] turned_blocks: u32,
) {
    let smem = SharedMemory::open(launch, 0u32);
    let item = WarpItem::new(&geometry);
    let own = item.read(&inputs.own);
    let strength = own + item.read_next(&inputs.earlier, geometry.position(item.chunk).after > 0);
    write_vectors(&smem, &item, gates, item.read(&inputs.log_decays), strength, false);
    let first = item.index * comptime![rotary::vectors(turned_blocks)];
    item.write_vector(vectors, first + STEP, item.read(&inputs.steps));
    item.write_vector(vectors, first + OWN, own);

    for block in 0..turned_blocks {
        let angle = block * PAIRS + lane();
        let mut total = 0.0f32;
        if angle < rates.size {
            for token in 0..item.tokens {
                let rate = rates.data[((item.first_token + token) * rates.size + angle) as usize];
                total += rate * inputs.steps[item.token_index(token)];
            }
        }
        if item.is_own {
            totals[(item.index * turned_blocks * PAIRS + angle) as usize] = total;
        }
    }
}

/// The warp of a sequence's first chunk walks all its chunks, and writes the angles before each and after the last.
#[cube(launch_unchecked)]
pub fn advance(
    launch: Launch,
    geometry: Geometry,
    totals: &[f32],
    start: PairFloats,
    mut end: PairFloats,
    vectors: &mut [Pair],
    #[comptime] turned_blocks: u32,
) {
    SharedMemory::open(launch, 0u32);
    let item = WarpItem::new(&geometry);
    let position = geometry.position(item.chunk);
    if !item.is_own || position.before > 0 {
        terminate!();
    }
    let mut changes = Array::<f32>::new(BATCH as usize);
    for block in 0..turned_blocks {
        let column = block * PAIRS + lane();
        let in_state = ((position.sequence * geometry.heads + item.head) * end.size + column) as usize;
        let mut angle = 0.0f32;
        if column < start.size {
            angle = start.data[in_state];
        }
        for first in range_stepped(0u32, position.after + 1, BATCH) {
            #[unroll]
            for i in 0..BATCH {
                let index = item.index + (first + i).min(position.after) * geometry.heads;
                changes[i as usize] = totals[(index * turned_blocks * PAIRS + column) as usize];
            }
            #[unroll]
            for i in 0..BATCH {
                if first + i <= position.after {
                    let index = item.index + (first + i) * geometry.heads;
                    let vector = index * comptime![rotary::vectors(turned_blocks)] + ANGLES + block;
                    vectors[(vector * PAIRS + lane()) as usize] = pair(wrapped(angle), 0.0f32);
                    angle = wrapped(angle + changes[i as usize]);
                }
            }
        }
        if column < end.size {
            end.data[in_state] = angle;
        }
    }
}

/// A cube makes the tile of one chunk and turned block.
#[cube(launch_unchecked)]
pub fn split_rates(
    launch: Launch,
    geometry: Geometry,
    rates: PairFloats,
    mut tiles: Matrix,
    turned_blocks: u32,
) {
    let smem = SharedMemory::open(launch, TILE);
    let chunk = geometry.own_chunk(CUBE_POS as u32 / turned_blocks);
    let own = rates.read(&smem, chunk.region(0u32, CUBE_POS as u32 % turned_blocks));
    tiles.emit(&smem, Region::tile(CUBE_POS as u32), &own.split_pairs(), 0u32);
}

/// A cube makes both vectors of one head and block of keys, with zeros past the keys' `size`.
#[cube(launch_unchecked)]
pub fn pad_biases(
    launch: Launch,
    geometry: Geometry,
    query_biases: &[f32],
    key_biases: &[f32],
    biases: &mut [f32],
    size: u32,
) {
    SharedMemory::open(launch, 0u32);
    let (head, block) = (CUBE_POS as u32 / geometry.key_blocks, CUBE_POS as u32 % geometry.key_blocks);
    let column = block * SIDE + UNIT_POS_X % SIDE;
    let mut bias = 0.0f32;
    if column < size {
        let index = (head * size + column) as usize;
        bias = select(UNIT_POS_X / SIDE == QUERY_BIAS, query_biases[index], key_biases[index]);
    }
    biases[(CUBE_POS as u32 * BIASES * SIDE + UNIT_POS_X) as usize] = bias;
}
