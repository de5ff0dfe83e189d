//! The compile-time config of the scan kernels. It depends on neither the batch nor the length, so a new
//! shape compiles nothing.

use crate::{
    common::{
        gpu::MAX_SHARED_BYTES,
        tile::{BROADCAST_BYTES, MAX_CLUSTER},
    },
    rnn::Cell,
};

/// The length of one tile of a product's reduction axis, K.
pub const K_TILE: usize = 16;
const WORD_BYTES: usize = 16;
const WARP: usize = 32;
const MAX_THREADS: usize = 256;
/// How many words of weights a thread keeps in registers: under WebGPU, on CUDA if only some of its weights
/// fit, and on CUDA if all do.
const BASELINE_RESIDENT_WORDS: usize = 12;
const SOME_RESIDENT_WORDS: usize = 36;
const ALL_RESIDENT_WORDS: usize = 48;
/// The largest hidden size for a cluster of several cubes, whose step buffer must fit in shared memory.
const MAX_CLUSTERED_SIZE: usize = 1536;
/// A bound on the shared memory that a kernel declares as placeholders for arrays that it does not use.
const PLACEHOLDER_BYTES: usize = 32;
/// Weights up to about this size stay in an SM's registers and L1 cache.
const ON_CHIP_BYTES: usize = 400 << 10;
/// Past this size, cubes that each read all the weights compete for memory bandwidth.
const BANDWIDTH_BOUND_BYTES: usize = 3 << 20;

/// The vectors saved for each token: the state before it, and then each gate's pre-activation. The gate
/// itself is not saved, since a value close to 1 would not survive rounding to 16 bits.
pub const SAVED_STATE: usize = 0;
pub const SAVED_SUMS: usize = 1;
/// The candidate's `q`, which only [`Cell::Gru`] saves.
pub const SAVED_Q: usize = 4;

/// What multiplies the state by the weights.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Multiplier {
    /// Ordinary f32 multiply-adds.
    Scalar,
    /// A warp's tensor core, in bf16.
    TensorCores,
    /// An emulation of the tensor core, with the same operands and sums, for tests.
    Emulated,
}

/// What a device has beyond WebGPU's baseline.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum DeviceClass {
    Baseline,
    /// 255 registers for a thread.
    Cuda,
    /// Clusters as well.
    Hopper,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Config {
    pub cell: Cell,
    pub multiplier: Multiplier,
    /// The cubes of a cluster, which share the state's columns. Only Hopper has more than one.
    pub cubes: usize,
    /// The columns that a cube computes at once.
    pub width: usize,
    /// How many times a step repeats that to cover all columns.
    pub rounds: usize,
    /// The split-K factor: how many threads share one column's reduction.
    pub splits: usize,
    /// How many sequences a cluster scans together, one in each lane of a vector.
    pub lanes: usize,
    /// The K-tiles of weights that stay in a thread's registers.
    pub resident: usize,
    /// Whether the sigmoid uses NVIDIA's approximate instructions.
    pub approximate: bool,
    /// Whether inputs are prefetched into the L2 cache.
    pub prefetches: bool,
}

impl Config {
    /// Chooses the smallest cluster whose registers hold all the weights. If none does, chooses the one with
    /// the fewest weights to reload at each step.
    pub fn new(cell: Cell, size: usize, multiplier: Multiplier, class: DeviceClass) -> Self {
        let most_cubes =
            if class == DeviceClass::Hopper && size <= MAX_CLUSTERED_SIZE { MAX_CLUSTER } else { 1 };
        let clusters = (1..=most_cubes).map(|cubes| Self::of_cubes(cubes, cell, size, multiplier, class));
        clusters
            .min_by_key(|cluster| cluster.rounds * (cluster.own_k_tiles() - cluster.resident))
            .expect("a cube alone is a cluster")
    }

    fn of_cubes(cubes: usize, cell: Cell, size: usize, multiplier: Multiplier, class: DeviceClass) -> Self {
        let rounds = size.div_ceil(cubes * MAX_THREADS);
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
            prefetches: class != DeviceClass::Baseline,
        };
        let load_groups = own.k_tiles() / own.in_flight();
        own.splits =
            (1..=MAX_THREADS / width).rfind(|&splits| load_groups.is_multiple_of(splits)).unwrap_or(1);
        if rounds == 1 {
            // Weights that are loaded at each step need some of the registers.
            let fits = own.own_k_tiles() * own.k_tile_words() <= ALL_RESIDENT_WORDS;
            let words = match class {
                DeviceClass::Baseline => BASELINE_RESIDENT_WORDS,
                _ if fits => ALL_RESIDENT_WORDS,
                _ => SOME_RESIDENT_WORDS,
            };
            own.resident =
                (words / (own.in_flight() * own.k_tile_words()) * own.in_flight()).min(own.own_k_tiles());
        }
        own.lanes = match own.k_tiles() * own.k_tile_words() * own.columns() * WORD_BYTES {
            ..=ON_CHIP_BYTES if cubes == 1 => 1,
            // A tensor core leaves each thread with two sequences' sums.
            bytes if bytes <= BANDWIDTH_BOUND_BYTES || own.is_narrow() => 2,
            _ => 4,
        };
        own
    }

    pub fn threads(self) -> usize {
        self.width * self.splits
    }

    /// Whether the products go through `Narrow`, on real or emulated tensor cores.
    pub fn is_narrow(self) -> bool {
        self.multiplier != Multiplier::Scalar
    }

    pub fn gates(self) -> usize {
        self.cell.gates()
    }

    /// The hidden size, padded with columns of zeros.
    pub fn columns(self) -> usize {
        self.cubes * self.rounds * self.width
    }

    pub fn k_tiles(self) -> usize {
        self.columns() / K_TILE
    }

    /// The K-tiles in one thread's split-K slice.
    pub fn own_k_tiles(self) -> usize {
        self.k_tiles() / self.splits
    }

    /// The words of one gate's K-tile that a thread holds.
    pub fn parts(self) -> usize {
        if self.is_narrow() { 2 } else { 4 }
    }

    pub fn k_tile_words(self) -> usize {
        self.gates() * self.parts()
    }

    /// The K-tiles whose loads are in flight together.
    pub fn in_flight(self) -> usize {
        if self.cell.is_gru() { 1 } else { 2 }
    }

    /// The size of one direction's packed weights. An extra K-tile at the end holds the biases.
    pub fn direction_words(self) -> usize {
        (self.k_tiles() + 1) * self.k_tile_words() * self.columns()
    }

    pub fn saved_vectors(self) -> usize {
        SAVED_SUMS + self.gates() + usize::from(self.cell == Cell::Gru)
    }

    /// The step buffer's slots in the forward: the state, double-buffered, and also `r h` and `z` if the cell
    /// needs a second product.
    pub fn forward_slots(self) -> usize {
        if self.cell == Cell::GruResetBefore { 4 } else { 2 }
    }

    /// Its slots in the backward: each gate's gradient, double-buffered, and the state's gradient.
    pub fn backward_slots(self) -> usize {
        2 * self.gates() + 1
    }

    /// The size of a vector with one f32 for each lane.
    pub fn vector_bytes(self) -> usize {
        self.lanes * size_of::<f32>()
    }

    /// How many split-K partial sums a cube's threads pass to their leaders.
    pub fn partial_sums(self) -> usize {
        (self.splits - 1) * self.gates() * self.width
    }

    /// The shared memory for a step buffer of this many slots, or `None` if it does not fit.
    pub fn buffer_bytes(self, slots: usize) -> Option<usize> {
        let bytes = slots * self.columns() * self.vector_bytes();
        match self.cubes {
            1 => (bytes + PLACEHOLDER_BYTES <= MAX_SHARED_BYTES).then_some(bytes),
            _ => Some(bytes + BROADCAST_BYTES),
        }
    }
}
