//! Each chunk's gates as vectors that the other kernels copy whole.

use cubecl::prelude::*;

use super::warp_item::{WarpItem, running_sum};
use crate::{
    common::gpu::activation::max,
    common::tile::{Columns, Fragment, Launch, Rows, SharedMemory, VECTOR, Words},
    recurrence::tensor_core::common::geometry::Geometry,
};

/// What a query's reading of the chunk's start state is scaled by: its decay, norm and scale.
pub const READ: u32 = 0;
/// What is left of a key at the chunk's end: its decay and norm.
pub const UNTIL_END: u32 = 1;
/// `beta`, or Mamba2's `dt`.
pub const STRENGTH: u32 = 2;
/// The decay since the chunk's start is `2^COARSE FINE`. The exponent is a multiple of 1/256, so its
/// differences are exact, and one huge step costs the later ones no precision. `FINE` is near 1.
pub const COARSE: u32 = 3;
pub const FINE: u32 = 4;
/// The factors that normalise each query and key. Only the delta rule has the vectors from here on.
pub const QUERY_NORM: u32 = 5;
pub const KEY_NORM: u32 = 6;
/// What a key's recall of the start state is scaled by, negated: its decay and norm.
pub const RECALL: u32 = 7;

/// A step's decay is 0 in f32 from here down, so stopping here changes no result.
const LOWEST_LOG2_DECAY: f32 = -200.0;

/// The number of vectors for each chunk and head.
pub const fn vectors(delta: bool) -> u32 {
    if delta { RECALL + 1 } else { FINE + 1 }
}

/// A chunk's gate vectors in a [`SharedMemory`].
#[derive(CubeType, Clone, Copy)]
#[expand(derive(Clone, Copy))]
pub struct Gates {
    /// Where the first vector is or would be: a kernel fetches only those that it needs.
    pub address: u32,
    #[cube(comptime)]
    pub delta: bool,
}

#[cube]
impl Gates {
    /// Starts to load an item's vectors from `first` through `last`.
    pub fn fetch(
        &self,
        smem: &SharedMemory,
        source: &[Words],
        item: u32,
        #[comptime] first: u32,
        #[comptime] last: u32,
    ) {
        let index = item * comptime![vectors(self.delta)] + first;
        smem.fetch_vectors(source, index, self.vector(first), comptime![last + 1 - first]);
    }

    pub fn fetch_all(&self, smem: &SharedMemory, source: &[Words], item: u32) {
        self.fetch(smem, source, item, READ, comptime![vectors(self.delta) - 1]);
    }

    pub fn vector(&self, index: u32) -> u32 {
        self.address + index * VECTOR
    }

    pub fn rows(&self, smem: &SharedMemory, index: u32) -> Rows {
        smem.rows(self.vector(index))
    }

    /// Scales each column by its token's entry of a vector.
    pub fn scale_columns(&self, smem: &SharedMemory, fragment: &mut Fragment, index: u32) {
        fragment.scale_columns(&smem.columns(self.vector(index)));
    }

    /// The decay from the chunk's start through each token.
    pub fn decay_since_start(&self, smem: &SharedMemory) -> Rows {
        smem.exp2_rows(self.rows(smem, COARSE)) * self.rows(smem, FINE)
    }

    /// The decay from just after each token to the chunk's end.
    pub fn decay_until_end(&self, smem: &SharedMemory) -> Rows {
        let coarse = Rows::new(self.last(smem, COARSE)) - self.rows(smem, COARSE);
        smem.exp2_rows(coarse) * Rows::new(self.last(smem, FINE)) * smem.recip_rows(self.rows(smem, FINE))
    }

    pub fn whole_decay(&self, smem: &SharedMemory) -> f32 {
        smem.exp2(self.last(smem, COARSE)) * self.last(smem, FINE)
    }

    /// The decay from each row's token to each column's, times the row's factor.
    pub fn pair_decays(&self, smem: &SharedMemory, factors: Rows) -> PairWeights {
        PairWeights {
            rows: factors * smem.recip_rows(self.rows(smem, FINE)),
            columns: smem.columns(self.vector(FINE)),
            row_exponents: self.rows(smem, COARSE),
            column_exponents: smem.columns(self.vector(COARSE)),
        }
    }

    /// What scales the overlap of each row's key with each column's reader: the decay between them,
    /// the row's factor, and their norms. `reader_norm` names the vector of the readers'.
    pub fn pair_weights(&self, smem: &SharedMemory, factors: Rows, reader_norm: u32) -> PairWeights {
        if comptime![self.delta] {
            let mut weights = self.pair_decays(smem, factors * self.rows(smem, KEY_NORM));
            weights.columns.multiply(&smem.columns(self.vector(reader_norm)));
            weights
        } else {
            self.pair_decays(smem, factors)
        }
    }

    fn last(&self, smem: &SharedMemory, index: u32) -> f32 {
        smem.float(self.vector(index) + comptime![VECTOR - 4])
    }
}

/// The vectors behind a matrix of weights. A product takes all of shared memory's bandwidth, so
/// these are loaded before one starts, and expanded while it runs.
#[derive(CubeType)]
pub struct PairWeights {
    rows: Rows,
    columns: Columns,
    row_exponents: Rows,
    column_exponents: Columns,
}

#[cube]
impl PairWeights {
    /// The weights of the readers after each writer, and of the writer itself if it `sees_itself`.
    pub fn expand(&self, smem: &SharedMemory, sees_itself: bool) -> Fragment {
        let mut weights = Fragment::decays(smem, self.row_exponents, &self.column_exponents, sees_itself);
        weights.scale_rows(self.rows);
        weights.scale_columns(&self.columns);
        weights
    }
}

/// [`write_vectors`] for each chunk and head. `decay` has each token's log-decay, or Mamba2's rate for each head.
#[cube(launch_unchecked)]
pub fn gather(
    launch: Launch,
    geometry: Geometry,
    decay: &[f32],
    strength: &[f32],
    gates: &mut [f32],
    #[comptime] delta: bool,
) {
    let smem = SharedMemory::open(launch, 0u32);
    let item = WarpItem::new(&geometry);
    let strength = item.read(strength);
    let log_decay = if delta { item.read(decay) } else { strength * Rows::new(decay[item.head as usize]) };
    write_vectors(&smem, &item, gates, log_decay, strength, delta);
}

/// Writes an item's vectors, but for those that need the delta rule's norms.
#[cube]
pub fn write_vectors(
    smem: &SharedMemory,
    item: &WarpItem,
    gates: &mut [f32],
    log_decay: Rows,
    strength: Rows,
    #[comptime] delta: bool,
) {
    let log2_decay = max(log_decay * Rows::new(std::f32::consts::LOG2_E), Rows::new(LOWEST_LOG2_DECAY));
    let rounded = (log2_decay * Rows::new(256.0f32)).round() * Rows::new(1.0f32 / 256.0f32);
    let (coarse, fine) = (running_sum(smem, rounded, false), running_sum(smem, log2_decay - rounded, false));

    let first = item.index * comptime![vectors(delta)];
    item.write_vector(gates, first + STRENGTH, strength);
    item.write_vector(gates, first + COARSE, coarse);
    item.write_vector(gates, first + FINE, smem.exp2_rows(fine));
    if comptime![!delta] {
        let coarse_left = Rows::new(smem.shuffle(coarse, 31u32).extract(1usize)) - coarse;
        let fine_left = Rows::new(smem.shuffle(fine, 31u32).extract(1usize)) - fine;
        item.write_vector(gates, first + READ, smem.exp2_rows(coarse + fine));
        item.write_vector(gates, first + UNTIL_END, smem.exp2_rows(coarse_left + fine_left));
    }
}
