//! What a walk's kernels are compiled for. It depends on neither the batch nor the length.

use crate::kernels::{Cell, portable::MAX_SHARED_BYTES};

/// The terms of a product that are taken together.
pub const SLAB: usize = 16;
const WORD_BYTES: usize = 16;
const WARP: usize = 32;
const MAX_UNITS: usize = 256;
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

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Blueprint {
    pub cell: Cell,
    pub multiplier: Multiplier,
    /// Each unit takes one column of the state in each round.
    pub units: usize,
    pub rounds: usize,
    /// The sequences that a cube takes in step, as the lanes of a vector.
    pub lanes: usize,
    /// The slabs of weights that stay in registers.
    pub resident: usize,
    /// Whether the sigmoid uses NVIDIA's approximate instructions.
    pub approximate: bool,
}

impl Blueprint {
    /// `has_many_registers` is for a unit that may have 255.
    pub fn new(cell: Cell, size: usize, multiplier: Multiplier, has_many_registers: bool) -> Self {
        let rounds = size.div_ceil(MAX_UNITS);
        let units = size.div_ceil(rounds).next_multiple_of(WARP);
        let mut blueprint =
            Self { cell, multiplier, units, rounds, lanes: 1, resident: 0, approximate: false };
        blueprint.lanes = match blueprint.slabs() * blueprint.slab_words() * blueprint.columns() * WORD_BYTES
        {
            ..=NEAR_BYTES => 1,
            // A tensor core leaves each unit with two sequences' sums.
            bytes if bytes <= FAR_BYTES || blueprint.is_narrow() => 2,
            _ => 4,
        };
        if rounds == 1 {
            let words = if has_many_registers { 36 } else { 12 };
            let batches = words / (blueprint.batch() * blueprint.slab_words());
            blueprint.resident = (batches * blueprint.batch()).min(blueprint.slabs());
        }
        blueprint
    }

    pub fn is_narrow(self) -> bool {
        self.multiplier != Multiplier::Units
    }

    pub fn gates(self) -> usize {
        self.cell.gates()
    }

    /// The hidden size, padded with columns of zeros.
    pub fn columns(self) -> usize {
        self.units * self.rounds
    }

    pub fn slabs(self) -> usize {
        self.columns() / SLAB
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

    /// The shared memory that a board of this many planes takes, if it fits there.
    pub fn shared_bytes(self, planes: usize) -> Option<usize> {
        Some(planes * self.columns() * self.lanes * size_of::<f32>())
            .filter(|&bytes| bytes <= MAX_SHARED_BYTES)
    }
}
