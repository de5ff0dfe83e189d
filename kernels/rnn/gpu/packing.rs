//! Lays the weights out in the order that a walk reads them: `[direction, slab, gate, part, column]`,
//! in words of 16 bytes, so that neighbouring units read neighbouring words.

use burn::tensor::DType;
use burn_cubecl::tensor::CubeTensor;
use cubecl::prelude::*;

use super::blueprint::{Blueprint, SLAB};
use crate::kernels::{
    Spec,
    cube::empty,
    dense::contiguous,
    portable::Launch,
    tile::{Words, narrow_place, rounded_pair},
};

const UNITS: usize = 256;

pub fn spec(blueprint: Blueprint, directions: usize) -> Spec {
    Spec::new([directions, blueprint.direction_words(), 4], DType::U32)
}

/// Packs an f32 weight of `[size, directions × gates × size]`, with each square `transposed` or not.
pub fn pack(
    blueprint: Blueprint,
    weight: CubeTensor,
    bias: Option<CubeTensor>,
    transposed: bool,
) -> CubeTensor {
    let (weight, bias) = (contiguous(weight), bias.map(contiguous));
    let [size, channels] = weight.meta.shape().dims();
    let directions = channels / (blueprint.gates() * size);
    let (packed, words) =
        (empty(&weight, &spec(blueprint, directions)), directions * blueprint.direction_words());
    let [term_step, column_step] = if transposed { [1, channels] } else { [channels, 1] };
    let launch = Launch::new(&weight, words.div_ceil(UNITS), UNITS, 0);
    // SAFETY: reads are masked by `size`, and units past the last word do nothing.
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
            blueprint.columns(),
            blueprint.gates(),
            blueprint.parts(),
            blueprint.is_narrow(),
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
    let index = CUBE_POS * UNITS + UNIT_POS as usize;
    if index >= count {
        terminate!();
    }
    let (column, part, gate) = (index % columns, index / columns % parts, index / columns / parts % gates);
    let (slabs, all_slabs) = (columns / SLAB, index / columns / parts / gates);
    let (slab, square) = (all_slabs % (slabs + 1), all_slabs / (slabs + 1) * gates + gate);

    let mut words = Words::new(0u32);
    if slab < slabs {
        #[unroll]
        for word in 0..4usize {
            if is_narrow {
                let (owner, term) = narrow_place(column, part, word);
                let low = squares.at(square, slab * SLAB + term, owner);
                words.insert(word, rounded_pair(low, squares.at(square, slab * SLAB + term + 1, owner)));
            } else {
                words.insert(
                    word,
                    u32::reinterpret(squares.at(square, slab * SLAB + 4 * part + word, column)),
                );
            }
        }
    } else if has_bias != 0 && column < squares.size {
        words.insert(0usize, u32::reinterpret(biases[square * squares.size + column]));
    }
    packed[index] = words;
}
