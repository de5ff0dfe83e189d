//! Cuts each sequence's queries or keys into blocks, and tells a GPU's kernels where those lie.

use std::cmp::Reverse;

use burn::tensor::DType;
use burn_cubecl::{CubeDevice, tensor::CubeTensor};
use cubecl::prelude::BufferArg;

use super::{
    Problem, Spans,
    blocks::{BLOCK, BlocksLaunch, ENTRY, Side, SizesLaunch},
};
use crate::common::{
    Sequences, Spec,
    gpu::{cube, dense, tables::words},
};

/// The input whose gradient a launch finds. One launch for both of the last two would run out of registers.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Input {
    Queries,
    Keys,
    Values,
}

impl Input {
    pub const ALL: [Self; 3] = [Self::Queries, Self::Keys, Self::Values];

    pub fn side(self) -> Side {
        if self == Self::Queries { Side::Queries } else { Side::Keys }
    }
}

impl Spans {
    pub fn tokens(&self, side: Side) -> &Sequences {
        if side == Side::Queries { &self.queries } else { &self.keys }
    }

    pub fn blocks(&self, side: Side) -> usize {
        self.tokens(side).chunks(BLOCK as usize)
    }

    /// A contiguous tensor for a kernel to fill. None visits padding, so that is zeroed.
    pub fn result(&self, side: Side, beside: &CubeTensor, spec: &Spec) -> CubeTensor {
        if self.tokens(side).has_padding() { dense::zeros(beside, spec) } else { cube::empty(beside, spec) }
    }

    /// From one sequence's keys to the next's, if all sequences are alike and evenly spaced.
    fn key_pitch(&self) -> Option<usize> {
        if self.queries.is_packed() || self.keys.is_growing() {
            return None;
        }
        let first = self.keys.span(0);
        let pitch = self.keys.spans().nth(1).map_or(0, |second| second.start - first.start);
        let evenly =
            (0..self.keys.count()).map(|index| first.start + index * pitch..first.end + index * pitch);
        self.keys.spans().eq(evenly).then_some(pitch)
    }

    /// The table of `count` blocks, on the device of `beside`.
    fn upload(&self, side: Side, [count, length]: [usize; 2], beside: &CubeTensor) -> CubeTensor {
        let queries = (!self.queries.is_same(&self.keys)).then(|| self.queries.clone());
        let is_shared = queries.is_none() || self.keys.is_growing();
        let fill = move |keys: &Sequences| {
            Self { queries: queries.as_ref().unwrap_or(keys).clone(), keys: keys.clone() }
                .table(side, count, length)
        };
        let shared =
            is_shared.then(|| self.keys.table(beside, ("blocks", vec![side as usize, length]), fill));
        shared.flatten().unwrap_or_else(|| cube::upload(beside, &self.table(side, count, length)))
    }

    /// The blocks that meet the most tokens come first, so that none of them is left to run alone. Those that
    /// only fill a capacity have no keys.
    fn table(&self, side: Side, count: usize, length: usize) -> Vec<u32> {
        let mut blocks = Vec::<[usize; ENTRY as usize]>::new();
        for (sequence, own) in self.tokens(side).spans().enumerate() {
            let (queries, keys) = (self.queries.span(sequence), self.keys.span(sequence));
            let offsets = (0..own.len()).step_by(length);
            blocks
                .extend(offsets.map(|offset| [queries.start, queries.len(), keys.start, keys.len(), offset]));
        }
        blocks.sort_by_key(|&[_, queries, _, keys, offset]| match side {
            Side::Queries => Reverse(keys - queries + offset),
            Side::Keys => Reverse(queries.min(keys - offset)),
        });
        words(blocks, count, [0; _]).collect()
    }
}

impl Problem {
    /// The cubes of a launch that has one for each block of each head.
    pub fn cubes(&self, side: Side) -> usize {
        self.spans.blocks(side) * if side == Side::Queries { self.query_heads } else { self.key_heads }
    }

    pub fn spec(&self, side: Side) -> Spec {
        if side == Side::Queries { self.queries() } else { self.keys() }
    }

    /// For each query, its logsumexp and then `y · y_grad`: the weighted mean of its weights' gradients.
    pub fn summaries(&self) -> Spec {
        Spec::new([self.logsumexps().elements(), 2], DType::F32)
    }

    pub fn sizes(&self) -> SizesLaunch {
        SizesLaunch::new(self.query_heads as u32, self.group() as u32, self.size as u32, self.scale as f32)
    }

    /// Refuses the buffers that every GPU path has, if they are past the device's limits.
    pub fn check_fits(&self, device: &CubeDevice) -> Result<(), String> {
        let blocks = self.spans.blocks(Side::Keys).max(self.spans.blocks(Side::Queries));
        cube::check_fits(
            device,
            "the table of documents",
            &Spec::new([blocks, ENTRY as usize], DType::U32),
            1,
        )?;
        cube::check_fits(device, "the queries", &self.queries(), 1)?;
        cube::check_fits(device, "the cached keys", &self.keys(), 1)?;
        cube::check_fits(device, "the softmax's totals", &self.summaries(), 1)
    }
}

/// One side's blocks on a device. Evenly spaced sequences need no table.
pub struct Tiling<'a> {
    spans: &'a Spans,
    side: Side,
    key_pitch: Option<usize>,
    pub count: usize,
    length: usize,
    pub table: Option<CubeTensor>,
}

impl<'a> Tiling<'a> {
    pub fn new(spans: &'a Spans, side: Side, beside: &CubeTensor) -> Self {
        Self::of_length(spans, side, BLOCK as usize, beside)
    }

    /// With blocks of this many tokens.
    pub fn of_length(spans: &'a Spans, side: Side, length: usize, beside: &CubeTensor) -> Self {
        let (key_pitch, count) = (spans.key_pitch(), spans.tokens(side).chunks(length));
        let table = (key_pitch.is_none() && count > 0).then(|| spans.upload(side, [count, length], beside));
        Self { spans, side, key_pitch, count, length, table }
    }

    /// `table` is this tiling's, or any buffer if it has none.
    pub fn bind(&self, table: BufferArg) -> BlocksLaunch {
        let keys = if self.key_pitch.is_some() { self.spans.keys.span(0) } else { 0..0 };
        BlocksLaunch::new(
            table,
            self.table.is_some().into(),
            (self.side == Side::Queries).into(),
            self.count as u32,
            self.length as u32,
            self.spans.queries.count() as u32,
            self.spans.queries.time as u32,
            keys.start as u32,
            keys.len() as u32,
            self.key_pitch.unwrap_or(0) as u32,
        )
    }
}
