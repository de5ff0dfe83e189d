//! Each chunk's gates as vectors that the other kernels copy whole, and the way back from them.

use cubecl::prelude::*;

use crate::kernels::chunked::{
    geometry::Geometry,
    tile::{Fragment, Launch, Rows, SIDE, Space, THREADS, Triangle, VECTOR, WARPS, lane, pair, warp},
};

/// The running sum of the base-2 log-decays is kept in two parts. The coarse part is a multiple of
/// 1/256, so its differences are exact, and one huge step costs the later ones no precision.
const COARSE: u32 = 0;
const FINE: u32 = 1;
/// `beta`, or Mamba2's `dt`.
const STRENGTH: u32 = 2;
/// The factors that normalise each query and key. Only the delta rule has them.
pub const QUERY_NORM: u32 = 3;
pub const KEY_NORM: u32 = 4;
/// The number of vectors that [`gather`] writes.
pub const GATHERED: u32 = 3;

/// A step's decay is 0 in f32 from here down, so stopping here changes no result.
const LOWEST_LOG2_DECAY: f32 = -200.0;

/// The number of vectors for each chunk and head.
pub fn vectors(delta: bool) -> u32 {
    if delta { KEY_NORM + 1 } else { GATHERED }
}

/// A chunk's gate vectors in a [`Space`].
#[derive(CubeType, Clone, Copy)]
#[expand(derive(Clone, Copy))]
pub struct Gates {
    pub address: u32,
    #[cube(comptime)]
    pub delta: bool,
}

#[cube]
impl Gates {
    pub fn vector(&self, #[comptime] index: u32) -> u32 {
        self.address + comptime![index * VECTOR]
    }

    pub fn strength(&self, space: &Space) -> Rows {
        space.rows(self.vector(STRENGTH))
    }

    pub fn query_norm(&self, space: &Space) -> Rows {
        if self.delta { space.rows(self.vector(QUERY_NORM)) } else { Rows::new(1.0f32) }
    }

    pub fn key_norm(&self, space: &Space) -> Rows {
        if self.delta { space.rows(self.vector(KEY_NORM)) } else { Rows::new(1.0f32) }
    }

    pub fn scale_columns_by_strength(&self, space: &Space, fragment: &mut Fragment) {
        fragment.scale_columns(&space.columns(self.vector(STRENGTH)));
    }

    /// Scales each column by its token's entry of [`QUERY_NORM`] or [`KEY_NORM`].
    pub fn normalise_columns(&self, space: &Space, fragment: &mut Fragment, #[comptime] norm: u32) {
        if self.delta {
            fragment.scale_columns(&space.columns(self.vector(norm)));
        }
    }

    /// The decay from the chunk's start through each token.
    pub fn decay_since_start(&self, space: &Space) -> Rows {
        space.exp2_rows(space.rows(self.vector(COARSE)) + space.rows(self.vector(FINE)))
    }

    /// The decay from just after each token to the chunk's end.
    pub fn decay_until_end(&self, space: &Space) -> Rows {
        let coarse = Rows::new(self.last(space, COARSE)) - space.rows(self.vector(COARSE));
        let fine = Rows::new(self.last(space, FINE)) - space.rows(self.vector(FINE));
        space.exp2_rows(coarse + fine)
    }

    pub fn whole_decay(&self, space: &Space) -> f32 {
        space.exp2(self.last(space, COARSE) + self.last(space, FINE))
    }

    /// The decay between each pair of tokens in `triangle`.
    pub fn decays(&self, space: &Space, #[comptime] triangle: Triangle) -> Fragment {
        Fragment::decays(space, self.vector(COARSE), self.vector(FINE), triangle)
    }

    pub fn strength_vector(&self) -> u32 {
        self.vector(STRENGTH)
    }

    fn last(&self, space: &Space, #[comptime] index: u32) -> f32 {
        space.float(self.vector(index) + comptime![VECTOR - 4])
    }
}

/// The vectors that the gradient kernel leaves for [`scatter`], for each chunk, head and key block.
pub mod partial {
    /// Belongs to the log-decay of its token and of all before it in the chunk.
    pub const UP_TO: u32 = 0;
    /// Belongs to the log-decays of all tokens after it in the chunk.
    pub const AFTER: u32 = 1;
    /// Belongs to its own token's log-decay.
    pub const OWN: u32 = 2;
    /// Its sum belongs to every log-decay of the chunk.
    pub const ALL: u32 = 3;
    pub const STRENGTH: u32 = 4;
    /// Its sum belongs to Mamba2's `D`.
    pub const SKIP: u32 = 5;
    pub const VECTORS: u32 = 6;
}

/// One chunk of one head, held by one warp, with a token of each half in each lane.
#[derive(CubeType)]
struct WarpItem {
    index: u32,
    /// False for a warp that only pads its cube. It repeats the last item, and writes nothing.
    is_own: bool,
    head: u32,
    first_token: u32,
    tokens: u32,
    heads: u32,
}

#[cube]
impl WarpItem {
    fn new(geometry: &Geometry) -> WarpItem {
        let position = CUBE_POS as u32 * WARPS + warp();
        let index = position.min(geometry.chunks * geometry.heads - 1);
        let chunk = geometry.chunk(index / geometry.heads);
        WarpItem {
            index,
            is_own: position == index,
            head: index % geometry.heads,
            first_token: chunk.first_token,
            tokens: chunk.tokens,
            heads: geometry.heads,
        }
    }

    fn token_index(&self, half: u32) -> usize {
        ((self.first_token + half * 32 + lane()) * self.heads + self.head) as usize
    }

    /// Reads a `[tokens, heads]` gate, as zeros past the chunk's end.
    fn read(&self, gate: &[f32]) -> Rows {
        let mut values = Rows::new(0.0f32);
        #[unroll]
        for half in 0..2u32 {
            if half * 32 + lane() < self.tokens {
                values.insert(comptime![half as usize], gate[self.token_index(half)]);
            }
        }
        values
    }

    fn write(&self, gate: &mut [f32], values: Rows) {
        #[unroll]
        for half in 0..2u32 {
            if self.is_own && half * 32 + lane() < self.tokens {
                gate[self.token_index(half)] = values.extract(comptime![half as usize]);
            }
        }
    }

    fn write_vector(&self, vectors: &mut [f32], index: u32, values: Rows) {
        if self.is_own {
            vectors[(index * SIDE + lane()) as usize] = values.extract(0usize);
            vectors[(index * SIDE + 32 + lane()) as usize] = values.extract(1usize);
        }
    }

    /// One of the [`partial`] vectors, summed over the key blocks and read from `shift` tokens back.
    fn partial(
        &self,
        partials: &[f32],
        key_blocks: u32,
        #[comptime] vector: u32,
        #[comptime] shift: u32,
    ) -> Rows {
        let mut first = 0.0f32;
        let mut second = 0.0f32;
        for block in 0..key_blocks {
            let start = ((self.index * key_blocks + block) * partial::VECTORS + vector) * SIDE + lane();
            if lane() + 1 > shift {
                first += partials[(start - shift) as usize];
            }
            second += partials[(start + 32 - shift) as usize];
        }
        pair(first, second)
    }
}

/// The inclusive running sum of a warp's 64 values, from the first or from the last.
#[cube]
fn running_sum(space: &Space, values: Rows, #[comptime] from_last: bool) -> Rows {
    let mut first = values.extract(0usize);
    let mut second = values.extract(1usize);
    #[unroll]
    for step in 0..5u32 {
        let distance = comptime![1u32 << step];
        let source = if from_last { lane() + distance } else { lane() - distance };
        first += select(source < 32, space.shuffle(first, source % 32), 0.0f32);
        second += select(source < 32, space.shuffle(second, source % 32), 0.0f32);
    }
    if from_last {
        first += space.shuffle(second, 0u32);
    } else {
        second += space.shuffle(first, 31u32);
    }
    pair(first, second)
}

#[cube]
fn total(space: &Space, values: Rows) -> f32 {
    space.sum_lanes(values.extract(0usize) + values.extract(1usize), 32u32)
}

/// Writes each chunk's [`GATHERED`] vectors. `decay` is the log-decay of each token and head for
/// the delta rule, and Mamba2's rate for each head otherwise.
#[cube(launch_unchecked)]
pub fn gather(
    launch: Launch,
    geometry: Geometry,
    decay: &[f32],
    strength: &[f32],
    gates: &mut [f32],
    #[comptime] delta: bool,
) {
    let space = Space::open(launch, 0u32);
    let item = WarpItem::new(&geometry);
    let strength = item.read(strength);
    let log_decay = if delta { item.read(decay) } else { strength * Rows::new(decay[item.head as usize]) };
    let log2_decay = log_decay * Rows::new(std::f32::consts::LOG2_E);
    // Not `max`, which would hide a NaN.
    let lowest = Rows::new(LOWEST_LOG2_DECAY);
    let log2_decay = select_many(log2_decay.less_than(&lowest), lowest, log2_decay);
    let coarse = (log2_decay * Rows::new(256.0f32)).round() * Rows::new(1.0f32 / 256.0f32);

    let first = item.index * comptime![vectors(delta)];
    item.write_vector(gates, first + COARSE, running_sum(&space, coarse, false));
    item.write_vector(gates, first + FINE, running_sum(&space, log2_decay - coarse, false));
    item.write_vector(gates, first + STRENGTH, strength);
}

/// Turns the [`partial`] vectors into the gates' gradients. Every term is added only to the tokens
/// that it belongs to, so nothing cancels, and a strong decay's tiny gradient stays tiny.
///
/// For Mamba2, `decay_grad` takes each chunk's share of the gradients of `A` and `D`, in pairs.
#[cube(launch_unchecked)]
#[allow(clippy::too_many_arguments)]
pub fn scatter(
    launch: Launch,
    geometry: Geometry,
    partials: &[f32],
    decay: &[f32],
    strength: &[f32],
    decay_grad: &mut [f32],
    strength_grad: &mut [f32],
    #[comptime] delta: bool,
) {
    let space = Space::open(launch, 0u32);
    let item = WarpItem::new(&geometry);
    let blocks = geometry.key_blocks;
    let log_decay_grad = running_sum(&space, item.partial(partials, blocks, partial::UP_TO, 0u32), true)
        + running_sum(&space, item.partial(partials, blocks, partial::AFTER, 1u32), false)
        + item.partial(partials, blocks, partial::OWN, 0u32)
        + Rows::new(total(&space, item.partial(partials, blocks, partial::ALL, 0u32)));
    let write_grad = item.partial(partials, blocks, partial::STRENGTH, 0u32);
    if delta {
        item.write(decay_grad, log_decay_grad);
        item.write(strength_grad, write_grad);
    } else {
        item.write(strength_grad, write_grad + log_decay_grad * Rows::new(decay[item.head as usize]));
        let rate_grad = total(&space, log_decay_grad * item.read(strength));
        let skip_grad = total(&space, item.partial(partials, blocks, partial::SKIP, 0u32));
        if item.is_own && lane() == 0 {
            decay_grad[(item.index * 2) as usize] = rate_grad;
            decay_grad[(item.index * 2 + 1) as usize] = skip_grad;
        }
    }
}

pub const SUM_BYTES: u32 = WARPS * 8;

/// Adds up the shares that [`scatter`] left for Mamba2, with a cube for each head.
#[cube(launch_unchecked)]
pub fn sum_shares(
    launch: Launch,
    geometry: Geometry,
    shares: &[f32],
    rate_grad: &mut [f32],
    skip_grad: &mut [f32],
) {
    let space = Space::open(launch, SUM_BYTES);
    #[unroll]
    for which in 0..2u32 {
        let mut sum = 0.0f32;
        for chunk in range_stepped(UNIT_POS_X, geometry.chunks, THREADS) {
            sum += shares[(geometry.item(chunk, CUBE_POS as u32) * 2 + which) as usize];
        }
        let sum = space.sum_lanes(sum, 32u32);
        if lane() == 0 {
            space.set_float(warp() * 8 + which * 4, sum);
        }
    }
    space.rendezvous();
    if UNIT_POS_X == 0 {
        let mut rate = 0.0f32;
        let mut skip = 0.0f32;
        for source in 0..WARPS {
            rate += space.float(source * 8);
            skip += space.float(source * 8 + 4);
        }
        rate_grad[CUBE_POS] = rate;
        skip_grad[CUBE_POS] = skip;
    }
}
