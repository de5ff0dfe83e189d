//! The sequences that one cluster scans in one direction, and how to index their values.

use cubecl::prelude::*;

use crate::common::{gpu::Chunks, tile::prefetch};

/// A step past the end of every sequence, which masks all lanes.
pub const NO_STEP: usize = i32::MAX as usize;

/// The steps that one launch runs. Step 0 is the first token in the scan's direction.
#[derive(CubeLaunch, CubeType)]
pub struct Window {
    pub size: usize,
    pub directions: usize,
    pub first_step: usize,
    pub end_step: usize,
    /// If 0, the states' tensor is uninitialised and the scan starts from zeros.
    pub has_state: u32,
}

/// A cluster's sequences, one in each lane.
#[derive(CubeType)]
pub struct BatchTile<N: Size> {
    pub direction: usize,
    /// How many of the window's steps the longest sequence has.
    pub steps: usize,
    first_sequence: usize,
    sequences: usize,
    starts: Vector<u32, N>,
    lengths: Vector<u32, N>,
    size: usize,
    directions: usize,
}

/// Points at one element for each lane, in tensors of `[rows, directions, vectors, size]`. The lanes share a
/// column, and each has its own row.
#[derive(CubeType)]
pub struct Cursor<N: Size> {
    /// `row * directions + direction`, or 0 in a lane whose row or column is out of bounds.
    rows: Vector<u32, N>,
    is_live: Vector<u32, N>,
    column: usize,
    size: usize,
}

#[cube]
impl<N: Size> BatchTile<N> {
    /// Finds this cluster's sequences. A cluster that only pads the grid exits here.
    pub fn open(chunks: &Chunks, window: &Window, #[comptime] cluster_cubes: usize) -> BatchTile<N> {
        let cluster = CUBE_POS / cluster_cubes;
        let first_sequence = cluster / window.directions * N::value();
        if first_sequence >= chunks.sequences {
            terminate!();
        }
        let mut starts = Vector::<u32, N>::new(0u32);
        let mut lengths = Vector::<u32, N>::new(0u32);
        let mut longest = window.first_step;
        #[unroll]
        for lane in 0..N::value() {
            let span = chunks.span((first_sequence + lane).min(chunks.sequences - 1));
            let length = select(first_sequence + lane < chunks.sequences, span.end - span.start, 0usize);
            starts.insert(lane, span.start as u32);
            lengths.insert(lane, length as u32);
            longest = longest.max(length);
        }
        BatchTile::<N> {
            direction: cluster % window.directions,
            steps: longest.min(window.end_step) - window.first_step,
            first_sequence,
            sequences: chunks.sequences,
            starts,
            lengths,
            size: window.size,
            directions: window.directions,
        }
    }

    /// A cursor into tensors with a row for each token.
    pub fn at_step(&self, step: usize, column: usize) -> Cursor<N> {
        let mut cursor = self.masked(column);
        #[unroll]
        for lane in 0..N::value() {
            let (start, length) = (self.starts.extract(lane) as usize, self.lengths.extract(lane) as usize);
            let token = start + select(self.direction == 0, step, length - 1 - step);
            self.place(&mut cursor, lane, token, step < length && column < self.size);
        }
        cursor
    }

    /// A cursor into tensors with a row for each sequence.
    pub fn at_state(&self, column: usize) -> Cursor<N> {
        let mut cursor = self.masked(column);
        #[unroll]
        for lane in 0..N::value() {
            let sequence = self.first_sequence + lane;
            self.place(&mut cursor, lane, sequence, sequence < self.sequences && column < self.size);
        }
        cursor
    }

    fn masked(&self, column: usize) -> Cursor<N> {
        let zeros = Vector::<u32, N>::new(0u32);
        Cursor::<N> { rows: zeros, is_live: zeros, column: column.min(self.size - 1), size: self.size }
    }

    fn place(&self, cursor: &mut Cursor<N>, #[comptime] lane: usize, row: usize, is_live: bool) {
        cursor.rows.insert(lane, select(is_live, row * self.directions + self.direction, 0usize) as u32);
        cursor.is_live.insert(lane, select(is_live, 1u32, 0u32));
    }
}

#[cube]
impl<N: Size> Cursor<N> {
    /// Lanes that are not live get an arbitrary value. The result stays in `E`, so that the thread does not
    /// stall on the load until the caller converts it.
    pub fn load<E: Float>(&self, data: &[E], #[comptime] vectors: usize, vector: usize) -> Vector<E, N> {
        let mut values = Vector::<E, N>::empty();
        #[unroll]
        for lane in 0..N::value() {
            values.insert(lane, data[self.index(lane, vectors, vector)]);
        }
        values
    }

    /// Prefetches all the vectors into the L2 cache. CUDA only.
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

    /// Selects `live` in the live lanes, and `idle` in the others.
    pub fn choose(&self, live: Vector<f32, N>, idle: Vector<f32, N>) -> Vector<f32, N> {
        select_many(self.is_live.equal(&Vector::new(0u32)), idle, live)
    }

    /// Loads the state if `has_state` is set, and otherwise returns zeros.
    pub fn state(&self, states: &[f32], has_state: u32) -> Vector<f32, N> {
        let mut values = Vector::<f32, N>::new(0.0f32);
        if has_state != 0 {
            values = self.choose(self.load::<f32>(states, 1usize, 0usize), values);
        }
        values
    }

    pub fn index(&self, #[comptime] lane: usize, #[comptime] vectors: usize, vector: usize) -> usize {
        (self.rows.extract(lane) as usize * vectors + vector) * self.size + self.column
    }
}
