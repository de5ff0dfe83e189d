//! What a walk's kernels are compiled for. It depends on neither the batch nor the length.

use crate::kernels::{
    Cell,
    portable::MAX_SHARED_BYTES,
    tile::{BROADCAST_BYTES, MAX_CLUSTER},
};

/// The terms of a product that are taken together.
pub const SLAB: usize = 16;
const WORD_BYTES: usize = 16;
const WARP: usize = 32;
const MAX_UNITS: usize = 256;
/// The words of weights that a unit keeps in registers: under WebGPU, and on CUDA if they are some or all of its own.
const BASELINE_RESIDENT_WORDS: usize = 12;
const SOME_RESIDENT_WORDS: usize = 36;
const ALL_RESIDENT_WORDS: usize = 48;
/// A cluster's board must fit in shared memory.
const MAX_CLUSTERED_SIZE: usize = 1536;
/// The shared memory that a kernel declares for the exchanges that it does without.
const PLACEHOLDER_BYTES: usize = 32;
/// Weights up to this size stay in a multiprocessor's registers and first cache, more or less.
const NEAR_BYTES: usize = 400 << 10;
/// Past this size, many cubes that each read all the weights would wait for one another.
const FAR_BYTES: usize = 3 << 20;

/// What is saved of a token: the state before it, and then each gate's sum before its activation. A
/// gate close to 1 would not survive rounding to 16 bits.
pub const SAVED_STATE: usize = 0;
pub const SAVED_SUMS: usize = 1;
/// Only for [`Cell::Gru`].
pub const SAVED_Q: usize = 4;

/// What multiplies the state by the weights.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Multiplier {
    /// Each unit alone, in f32.
    Units,
    /// A warp's tensor core, in bf16.
    TensorCores,
    /// The same operands and sums, without the hardware.
    Emulated,
}

/// What a device has beyond WebGPU's baseline.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Card {
    Baseline,
    /// 255 registers for a unit.
    Cuda,
    /// Clusters as well.
    Hopper,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Blueprint {
    pub cell: Cell,
    pub multiplier: Multiplier,
    /// The cubes of a crew, which share the state's columns. More than one make a cluster.
    pub cubes: usize,
    /// Each cube takes this many columns in each round.
    pub width: usize,
    pub rounds: usize,
    /// The units that share a column's terms.
    pub splits: usize,
    /// The sequences that a crew takes in step, as the lanes of a vector.
    pub lanes: usize,
    /// The slabs of weights that stay in a unit's registers.
    pub resident: usize,
    /// Whether the sigmoid uses NVIDIA's approximate instructions.
    pub approximate: bool,
    pub prefetches: bool,
}

impl Blueprint {
    /// The smallest crew whose registers hold the weights, or else the one that leaves the fewest outside.
    pub fn new(cell: Cell, size: usize, multiplier: Multiplier, card: Card) -> Self {
        let most_cubes = if card == Card::Hopper && size <= MAX_CLUSTERED_SIZE { MAX_CLUSTER } else { 1 };
        let crews = (1..=most_cubes).map(|cubes| Self::of_cubes(cubes, cell, size, multiplier, card));
        crews
            .min_by_key(|crew| crew.rounds * (crew.own_slabs() - crew.resident))
            .expect("a cube alone is a crew")
    }

    fn of_cubes(cubes: usize, cell: Cell, size: usize, multiplier: Multiplier, card: Card) -> Self {
        let rounds = size.div_ceil(cubes * MAX_UNITS);
        let width = size.div_ceil(cubes * rounds).next_multiple_of(WARP);
        let mut own = Self {
            cell,
            multiplier,
            cubes,
            width,
            rounds,
            splits: 1,
            lanes: 1,
            resident: 0,
            approximate: false,
            prefetches: card != Card::Baseline,
        };
        let batches = own.slabs() / own.batch();
        own.splits = (1..=MAX_UNITS / width).rfind(|&splits| batches.is_multiple_of(splits)).unwrap_or(1);
        if rounds == 1 {
            // Weights that are loaded at each step need some of the registers.
            let fits = own.own_slabs() * own.slab_words() <= ALL_RESIDENT_WORDS;
            let words = match card {
                Card::Baseline => BASELINE_RESIDENT_WORDS,
                _ if fits => ALL_RESIDENT_WORDS,
                _ => SOME_RESIDENT_WORDS,
            };
            own.resident = (words / (own.batch() * own.slab_words()) * own.batch()).min(own.own_slabs());
        }
        own.lanes = match own.slabs() * own.slab_words() * own.columns() * WORD_BYTES {
            ..=NEAR_BYTES if cubes == 1 => 1,
            // A tensor core leaves each unit with two sequences' sums.
            bytes if bytes <= FAR_BYTES || own.is_narrow() => 2,
            _ => 4,
        };
        own
    }

    pub fn units(self) -> usize {
        self.width * self.splits
    }

    pub fn is_narrow(self) -> bool {
        self.multiplier != Multiplier::Units
    }

    pub fn gates(self) -> usize {
        self.cell.gates()
    }

    /// The hidden size, padded with columns of zeros.
    pub fn columns(self) -> usize {
        self.cubes * self.rounds * self.width
    }

    pub fn slabs(self) -> usize {
        self.columns() / SLAB
    }

    /// The slabs whose terms are one unit's.
    pub fn own_slabs(self) -> usize {
        self.slabs() / self.splits
    }

    /// The words of one gate's slab that a unit holds.
    pub fn parts(self) -> usize {
        if self.is_narrow() { 2 } else { 4 }
    }

    pub fn slab_words(self) -> usize {
        self.gates() * self.parts()
    }

    /// The slabs whose loads are in flight together.
    pub fn batch(self) -> usize {
        if self.cell.is_gru() { 1 } else { 2 }
    }

    /// One direction's packed weights. A last slab holds the biases.
    pub fn direction_words(self) -> usize {
        (self.slabs() + 1) * self.slab_words() * self.columns()
    }

    pub fn saved_vectors(self) -> usize {
        SAVED_SUMS + self.gates() + usize::from(self.cell == Cell::Gru)
    }

    /// The state twice, and `r h` and `z` where they wait for a second product.
    pub fn forward_planes(self) -> usize {
        if self.cell == Cell::GruResetBefore { 4 } else { 2 }
    }

    /// Each gate's gradient twice, and the state's.
    pub fn backward_planes(self) -> usize {
        2 * self.gates() + 1
    }

    /// One value for each lane.
    pub fn vector_bytes(self) -> usize {
        self.lanes * size_of::<f32>()
    }

    /// The sums that a cube's other units hand to those that lead.
    pub fn partial_sums(self) -> usize {
        (self.splits - 1) * self.gates() * self.width
    }

    /// The shared memory that a board of this many planes takes, if it fits there.
    pub fn board_bytes(self, planes: usize) -> Option<usize> {
        let bytes = planes * self.columns() * self.vector_bytes();
        match self.cubes {
            1 => (bytes + PLACEHOLDER_BYTES <= MAX_SHARED_BYTES).then_some(bytes),
            _ => Some(bytes + BROADCAST_BYTES),
        }
    }
}
