//! The sequences that a crew takes through one direction, and where their values lie.

use cubecl::prelude::*;

use crate::kernels::{portable::Chunks, tile::prefetch};

/// A step that no sequence has.
pub const NO_STEP: usize = i32::MAX as usize;

/// One launch of a walk. A step counts tokens from the start of its direction.
#[derive(CubeLaunch, CubeType)]
pub struct Leg {
    pub size: usize,
    pub directions: usize,
    pub first_step: usize,
    pub end_step: usize,
    /// Whether the buffer of states holds anything yet.
    pub has_state: u32,
}

#[derive(CubeType)]
pub struct Group<N: Size> {
    pub direction: usize,
    /// How many of the leg's steps the longest sequence has.
    pub steps: usize,
    first_sequence: usize,
    sequences: usize,
    starts: Vector<u32, N>,
    lengths: Vector<u32, N>,
    size: usize,
    directions: usize,
}

/// One column of a row for each lane, in tensors of `[rows, directions, vectors, size]`.
#[derive(CubeType)]
pub struct Site<N: Size> {
    /// Counts directions too. It is 0 in a lane that has no such row or column.
    rows: Vector<u32, N>,
    is_live: Vector<u32, N>,
    column: usize,
    size: usize,
}

#[cube]
impl<N: Size> Group<N> {
    /// Ends a crew that only pads the grid.
    pub fn open(chunks: &Chunks, leg: &Leg, #[comptime] crew_cubes: usize) -> Group<N> {
        let crew = CUBE_POS / crew_cubes;
        let first_sequence = crew / leg.directions * N::value();
        if first_sequence >= chunks.sequences {
            terminate!();
        }
        let mut starts = Vector::<u32, N>::new(0u32);
        let mut lengths = Vector::<u32, N>::new(0u32);
        let mut longest = leg.first_step;
        #[unroll]
        for lane in 0..N::value() {
            let span = chunks.span((first_sequence + lane).min(chunks.sequences - 1));
            let length = select(first_sequence + lane < chunks.sequences, span.end - span.start, 0usize);
            starts.insert(lane, span.start as u32);
            lengths.insert(lane, length as u32);
            longest = longest.max(length);
        }
        Group::<N> {
            direction: crew % leg.directions,
            steps: longest.min(leg.end_step) - leg.first_step,
            first_sequence,
            sequences: chunks.sequences,
            starts,
            lengths,
            size: leg.size,
            directions: leg.directions,
        }
    }

    /// In tensors with a row for each token.
    pub fn at_step(&self, step: usize, column: usize) -> Site<N> {
        let mut site = self.nowhere(column);
        #[unroll]
        for lane in 0..N::value() {
            let (start, length) = (self.starts.extract(lane) as usize, self.lengths.extract(lane) as usize);
            let token = start + select(self.direction == 0, step, length - 1 - step);
            self.place(&mut site, lane, token, step < length && column < self.size);
        }
        site
    }

    /// In tensors with a row for each sequence.
    pub fn at_ends(&self, column: usize) -> Site<N> {
        let mut site = self.nowhere(column);
        #[unroll]
        for lane in 0..N::value() {
            let sequence = self.first_sequence + lane;
            self.place(&mut site, lane, sequence, sequence < self.sequences && column < self.size);
        }
        site
    }

    fn nowhere(&self, column: usize) -> Site<N> {
        let zeros = Vector::<u32, N>::new(0u32);
        Site::<N> { rows: zeros, is_live: zeros, column: column.min(self.size - 1), size: self.size }
    }

    fn place(&self, site: &mut Site<N>, #[comptime] lane: usize, row: usize, is_live: bool) {
        site.rows.insert(lane, select(is_live, row * self.directions + self.direction, 0usize) as u32);
        site.is_live.insert(lane, select(is_live, 1u32, 0u32));
    }
}

#[cube]
impl<N: Size> Site<N> {
    /// Lanes that are not live get any value. Nothing waits for the load until the caller converts it.
    pub fn load<E: Float>(&self, data: &[E], #[comptime] vectors: usize, vector: usize) -> Vector<E, N> {
        let mut values = Vector::<E, N>::empty();
        #[unroll]
        for lane in 0..N::value() {
            values.insert(lane, data[self.index(lane, vectors, vector)]);
        }
        values
    }

    /// Asks a CUDA device to bring all the vectors into its second cache.
    pub fn prefetch<E: Float>(&self, data: &[E], #[comptime] vectors: usize) {
        #[unroll]
        for lane in 0..N::value() {
            #[unroll]
            for vector in 0..vectors {
                prefetch::<E>(data[self.index(lane, vectors, vector)..].as_ptr());
            }
        }
    }

    pub fn store<E: Float>(
        &self,
        data: &mut [E],
        #[comptime] vectors: usize,
        vector: usize,
        values: Vector<f32, N>,
    ) {
        #[unroll]
        for lane in 0..N::value() {
            if self.is_live.extract(lane) != 0 {
                data[self.index(lane, vectors, vector)] = E::cast_from(values.extract(lane));
            }
        }
    }

    /// `live` in the lanes that are, and `idle` in the others.
    pub fn choose(&self, live: Vector<f32, N>, idle: Vector<f32, N>) -> Vector<f32, N> {
        select_many(self.is_live.equal(&Vector::new(0u32)), idle, live)
    }

    /// What a buffer of states holds if `has_state` is set, and otherwise zeros.
    pub fn state(&self, states: &[f32], has_state: u32) -> Vector<f32, N> {
        let mut values = Vector::<f32, N>::new(0.0f32);
        if has_state != 0 {
            values = self.choose(self.load::<f32>(states, 1usize, 0usize), values);
        }
        values
    }

    fn index(&self, #[comptime] lane: usize, #[comptime] vectors: usize, vector: usize) -> usize {
        (self.rows.extract(lane) as usize * vectors + vector) * self.size + self.column
    }
}
