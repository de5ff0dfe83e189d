//! Copies and turns the heads of tokens, with a cube for each block of each head.

use std::f64::consts::TAU;

use burn::backend::TensorMetadata;
use burn_cubecl::tensor::CubeTensor;
use cubecl::prelude::*;

use super::heads::{Heads, Readable};
use crate::{
    attention::{Appendable, BLOCK, Blocks, Direction, Rotatable, Rotation, Side, Spans, Tiling},
    common::{
        Spec,
        gpu::{
            baseline::{Launch, element},
            dense::zeros,
        },
    },
};

const UNITS: u32 = 256;
/// The units that share a token.
const LANES: u32 = 64;
const TOKENS_AT_ONCE: u32 = UNITS / LANES;
/// The tokens whose channel a unit turns. It loads them all at once.
const TURNED: u32 = 8;

impl Appendable for CubeTensor {
    fn zeros_beside(&self, spec: &Spec) -> Self {
        zeros(self, spec)
    }

    fn is_writable(&self) -> bool {
        self.can_mut() && self.is_contiguous() && !self.meta.is_tiled()
    }

    fn copy_tokens(self, target: &mut Self, spans: &Spans, direction: Direction) {
        let (heads, tiling) = (self.shape()[2], Tiling::new(spans, Side::Queries, target));
        let launch = Launch::new(target, tiling.count * heads, UNITS as usize, 0);
        // SAFETY: the spans lie within both tensors, which have the same heads.
        unsafe {
            copy_tokens::launch_unchecked(
                &launch.client,
                launch.grid(),
                launch.dim(),
                tiling.bind(launch.bind_optional(tiling.table.as_ref())),
                Readable::new(self).bind(&launch),
                launch.bind(target),
                heads as u32,
                (direction == Direction::ToKeys).into(),
                element(target.dtype),
            );
        }
    }
}

#[cube(launch_unchecked)]
fn copy_tokens<E: Float>(
    blocks: &Blocks,
    source: &Heads<E>,
    target: &mut [E],
    heads: u32,
    to_keys: u32,
    #[define(E)] _dtype: ElemType,
) {
    let (index, head) = (CUBE_POS as u32 / heads, CUBE_POS as u32 % heads);
    if index >= blocks.count {
        terminate!();
    }
    let block = blocks.block(index);
    let queries = block.own(head, comptime![Side::Queries]);
    let first_key = block.first_key + queries.position;
    let from = select(to_keys == 1, queries.first, first_key);
    let to = select(to_keys == 1, first_key, queries.first);
    for token in range_stepped(UNIT_POS / LANES, queries.count, TOKENS_AT_ONCE) {
        for channel in range_stepped(UNIT_POS % LANES, source.size, LANES) {
            let place = ((to + token) * heads + head) * source.size + channel;
            target[place as usize] = source.element(from + token, head, channel);
        }
    }
}

/// Each pair's share of a whole turn for each position, in units of 2⁻⁶⁴. Multiples of it wrap round
/// exactly, where an f32 angle would be off by a hundredth of a radian at position 100,000.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
struct Turns(Vec<u64>);

impl Rotatable for CubeTensor {
    fn rotated(self, rotation: &Rotation, sign: f32) -> Self {
        let turns = rotation.frequencies().map(|radians| (radians / TAU * 2f64.powi(64)) as u64);
        let result = rotation.spans.result(Side::Queries, &self, &Spec::new(self.shape(), self.dtype));
        let (heads, tiling) = (self.shape()[2], Tiling::new(&rotation.spans, Side::Queries, &result));
        let lanes = (self.shape()[3] as u32).next_power_of_two().max(UNITS * TURNED / BLOCK);
        let slices = BLOCK * lanes / (UNITS * TURNED);
        let launch = Launch::new(&result, tiling.count * heads * slices as usize, UNITS as usize, 0);
        // SAFETY: the queries' spans lie within both tensors, whose heads hold every pair.
        unsafe {
            rotate::launch_unchecked(
                &launch.client,
                launch.grid(),
                launch.dim(),
                tiling.bind(launch.bind_optional(tiling.table.as_ref())),
                Readable::new(self).bind(&launch),
                launch.bind(&result),
                heads as u32,
                lanes,
                sign,
                Turns(turns.collect()),
                element(result.dtype),
            );
        }
        result
    }
}

/// The sine and the cosine of `phase / 2³²` turns. A driver's own may be good to only 11 bits.
#[cube]
fn sine_and_cosine(phase: u32) -> (f32, f32) {
    let shifted = phase + comptime![1u32 << 29];
    let (quarter, rest) =
        (shifted >> 30, (shifted & comptime![(1u32 << 30) - 1]) as i32 - comptime![1i32 << 29]);
    let angle = f32::cast_from(rest) * comptime![(TAU / 2f64.powi(32)) as f32];
    let mut sine = 1.0f32;
    let mut cosine = 1.0f32;
    #[unroll]
    for back in 0..4u32 {
        let power = comptime![(8 - 2 * back) as f32];
        sine = 1.0f32 - sine * angle * angle * comptime![1.0 / (power * (power + 1.0))];
        cosine = 1.0f32 - cosine * angle * angle * comptime![1.0 / (power * (power - 1.0))];
    }
    sine *= angle;
    let (is_odd, sign) = (quarter % 2 == 1, select(quarter >= 2, -1.0f32, 1.0f32));
    (sign * select(is_odd, cosine, sine), sign * select(is_odd, -sine, cosine))
}

/// A cube takes a slice of a block's tokens, with `lanes` units for each.
#[cube(launch_unchecked)]
#[allow(clippy::too_many_arguments)]
fn rotate<E: Float>(
    blocks: &Blocks,
    x: &Heads<E>,
    result: &mut [E],
    heads: u32,
    lanes: u32,
    sign: f32,
    #[comptime] turns: Turns,
    #[define(E)] _dtype: ElemType,
) {
    let (slices, position) = (lanes * BLOCK / comptime![UNITS * TURNED], CUBE_POS as u32);
    let (index, head) = (position / slices / heads, position / slices % heads);
    if index >= blocks.count {
        terminate!();
    }
    let tokens = blocks.block(index).own(head, comptime![Side::Queries]);
    let (first, channel) = ((position % slices * UNITS + UNIT_POS) / lanes * TURNED, UNIT_POS % lanes);
    if first >= tokens.count || channel >= x.size {
        terminate!();
    }
    let mut values = Array::<f32>::new(comptime![TURNED as usize]);
    #[unroll]
    for i in 0..TURNED {
        values[i as usize] = x.at(tokens.first + (first + i).min(tokens.count - 1), head, channel);
    }
    let pairs = comptime![turns.0.len() as u32];
    if channel < 2 * pairs {
        let mut high = 0u32;
        let mut low = 0u32;
        #[unroll]
        for pair in 0..pairs {
            let turn = comptime![turns.0[pair as usize]];
            high = select(channel % pairs == pair, comptime![(turn >> 32) as u32], high);
            low = select(channel % pairs == pair, comptime![turn as u32], low);
        }
        #[unroll]
        for i in 0..TURNED {
            let token = (first + i).min(tokens.count - 1);
            let (place, partner) =
                (tokens.position + token, x.at(tokens.first + token, head, (channel + pairs) % (2 * pairs)));
            let (sine, cosine) = sine_and_cosine(place * high + place.mul_hi(low));
            values[i as usize] =
                values[i as usize] * cosine + partner * sine * select(channel < pairs, -sign, sign);
        }
    }
    #[unroll]
    for i in 0..TURNED {
        if first + i < tokens.count {
            result[(((tokens.first + first + i) * heads + head) * x.size + channel) as usize] =
                E::cast_from(values[i as usize]);
        }
    }
}
