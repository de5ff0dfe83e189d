//! Where each sequence lies, for kernels that take whole sequences.

use burn_cubecl::tensor::CubeTensor;
use cubecl::prelude::*;

use super::baseline::Launch;
use crate::common::Sequences;

#[derive(CubeLaunch, CubeType)]
pub struct Bounds {
    /// Each sequence's first token and its end, unless each row is a sequence.
    table: Box<[u32]>,
    /// The length of such rows, or 0.
    row_tokens: usize,
}

impl Sequences {
    pub(crate) fn bind_bounds(&self, launch: &Launch, beside: &CubeTensor) -> BoundsLaunch {
        let fill = |own: &Self| own.spans().flat_map(|span| [span.start as u32, span.end as u32]).collect();
        let table = self.table(beside, ("bounds", Vec::new()), fill);
        BoundsLaunch::new(launch.bind_optional(table.as_ref()), if table.is_some() { 0 } else { self.time })
    }
}

#[cube]
impl Bounds {
    pub fn start(&self, sequence: usize) -> usize {
        self.bound(sequence, 0usize)
    }

    pub fn end(&self, sequence: usize) -> usize {
        self.bound(sequence, 1usize)
    }

    fn bound(&self, sequence: usize, side: usize) -> usize {
        let mut token = (sequence + side) * self.row_tokens;
        if self.row_tokens == 0 {
            token = self.table[2 * sequence + side] as usize;
        }
        token
    }
}
