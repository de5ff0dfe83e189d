//! Packs the weights in the order that the scan reads them: `[direction, K-tile, gate, part, column]`, in
//! words of 16 bytes, so that loads are coalesced.

use burn::tensor::DType;
use burn_cubecl::tensor::CubeTensor;
use cubecl::prelude::*;

use super::config::{Config, K_TILE};
use crate::common::{
    Spec,
    gpu::{Launch, cube::empty, dense::contiguous},
    tile::{Words, narrow_place, rounded_pair},
};

const THREADS: usize = 256;

pub fn spec(config: Config, directions: usize) -> Spec {
    Spec::new([directions, config.direction_words(), 4], DType::U32)
}

/// Packs an f32 weight of `[size, directions × gates × size]`. With `transposed`, each gate's square matrix
/// is transposed, for the backward.
pub fn pack(config: Config, weight: CubeTensor, bias: Option<CubeTensor>, transposed: bool) -> CubeTensor {
    let (weight, bias) = (contiguous(weight), bias.map(contiguous));
    let [size, channels] = weight.meta.shape().dims();
    let directions = channels / (config.gates() * size);
    let (packed, words) = (empty(&weight, &spec(config, directions)), directions * config.direction_words());
    let [term_step, column_step] = if transposed { [1, channels] } else { [channels, 1] };
    let launch = Launch::new(&weight, words.div_ceil(THREADS), THREADS, 0);
    // SAFETY: reads are masked by `size`, and threads past the last word do nothing.
    unsafe {
        pack_weights::launch_unchecked(
            &launch.client,
            launch.grid(),
            launch.dim(),
            SquaresLaunch::new(launch.bind(&weight), size, term_step, column_step),
            launch.bind_optional(bias.as_ref()),
            launch.bind(&packed),
            bias.is_some().into(),
            words,
            config.columns(),
            config.gates(),
            config.parts(),
            config.is_narrow(),
        );
    }
    packed
}

/// The square matrices of all directions and gates, side by side.
#[derive(CubeLaunch, CubeType)]
struct Squares {
    data: Box<[f32]>,
    size: usize,
    term_step: usize,
    column_step: usize,
}

#[cube]
impl Squares {
    fn at(&self, square: usize, term: usize, column: usize) -> f32 {
        let mut value = 0.0f32;
        if term < self.size && column < self.size {
            value = self.data[square * self.size + term * self.term_step + column * self.column_step];
        }
        value
    }
}

#[cube(launch_unchecked)]
fn pack_weights(
    squares: &Squares,
    biases: &[f32],
    packed: &mut [Words],
    has_bias: u32,
    count: usize,
    columns: usize,
    gates: usize,
    parts: usize,
    #[comptime] is_narrow: bool,
) {
    let index = CUBE_POS * THREADS + UNIT_POS as usize;
    if index >= count {
        terminate!();
    }
    let (column, part, gate) = (index % columns, index / columns % parts, index / columns / parts % gates);
    let (k_tiles, all_k_tiles) = (columns / K_TILE, index / columns / parts / gates);
    let (k_tile, square) = (all_k_tiles % (k_tiles + 1), all_k_tiles / (k_tiles + 1) * gates + gate);

    let mut words = Words::new(0u32);
    if k_tile < k_tiles {
        #[unroll]
        for word in 0..4usize {
            if is_narrow {
                let (owner, term) = narrow_place(column, part, word);
                let low = squares.at(square, k_tile * K_TILE + term, owner);
                words.insert(word, rounded_pair(low, squares.at(square, k_tile * K_TILE + term + 1, owner)));
            } else {
                words.insert(
                    word,
                    u32::reinterpret(squares.at(square, k_tile * K_TILE + 4 * part + word, column)),
                );
            }
        }
    } else if has_bias != 0 && column < squares.size {
        words.insert(0usize, u32::reinterpret(biases[square * squares.size + column]));
    }
    packed[index] = words;
}
