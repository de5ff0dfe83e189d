//! Each SM has one cube, which takes its share of the result's tasks in turn. One thread has the copy
//! engine fill a ring of stages, so the next task's operands arrive while two teams store this one's.

use cubecl::prelude::*;

use crate::kernels::tile::{
    Floats, Fragment, Launch, Matrix, Quad, RING_STAGE_BYTES, Region, Ring, SIDE, Source, Space, TILE, WARPS,
    WideShape, WideSum,
};

/// The teams that multiply, each for a tile's rows. One more team holds the thread that loads.
pub const TEAMS: u32 = 2;
pub const TASK_ROWS: u32 = TEAMS * SIDE;
/// The tasks that run together come from this many rows of tasks, so that they share what they read.
const BAND: u32 = 16;

const RING_TILES: u32 = 24;
const RESULTS: u32 = RING_TILES * TILE;
const BARRIERS: u32 = RESULTS + TEAMS * TILE;
const BYTES: u32 = BARRIERS + RING_TILES * RING_STAGE_BYTES;

/// How a product is cut into tasks: by rows, by columns, and into pieces of the summed index.
#[derive(CubeType, CubeLaunch)]
pub struct Tasks {
    pub rows: u32,
    /// The tiles along the summed index.
    pub steps: u32,
    pub row_tasks: u32,
    pub column_tasks: u32,
    pub pieces: u32,
    pub piece_steps: u32,
}

#[derive(CubeType)]
struct Task {
    row: u32,
    column_block: u32,
    piece: u32,
    first_step: u32,
    end_step: u32,
}

#[cube]
impl Tasks {
    fn count(&self) -> u32 {
        self.row_tasks * self.column_tasks * self.pieces
    }

    fn task(&self, index: u32, #[comptime] blocks: u32) -> Task {
        let (per_piece, per_band) = (self.row_tasks * self.column_tasks, BAND * self.column_tasks);
        let (piece, place) = (index / per_piece, index % per_piece);
        let (band_start, within) = (place / per_band * BAND, place % per_band);
        let band_rows = (self.row_tasks - band_start).min(BAND);
        let first_step = piece * self.piece_steps;
        Task {
            row: (band_start + within % band_rows) * TASK_ROWS,
            column_block: within / band_rows * blocks,
            piece,
            first_step,
            end_step: (first_step + self.piece_steps).min(self.steps),
        }
    }
}

/// Takes the result, as the pieces' rows one after another.
#[cube]
pub trait Sink: CubeType + LaunchArg + Send + Sync {
    fn take(sink: &mut Self, space: &Space, region: Region, fragment: &Fragment, spare: u32);
}

#[cube]
impl Sink for Matrix {
    fn take(sink: &mut Self, space: &Space, region: Region, fragment: &Fragment, spare: u32) {
        sink.emit(space, region, fragment, spare);
    }
}

#[cube]
impl Sink for Floats {
    fn take(sink: &mut Self, _space: &Space, region: Region, fragment: &Fragment, _spare: u32) {
        sink.write(region, fragment);
    }
}

/// Starts to copy the tile at `row` and `column` of a matrix, whose `source` may hold its transpose.
#[cube]
#[allow(clippy::too_many_arguments)]
fn fetch(
    space: &Space,
    ring: Ring,
    step: u32,
    source: &Source,
    row: u32,
    column: u32,
    tile: u32,
    #[comptime] transposed: bool,
) {
    if transposed {
        ring.fetch(space, step, source, column, row, tile);
    } else {
        ring.fetch(space, step, source, row, column, tile);
    }
}

#[cube(launch_unchecked)]
pub fn multiply<S: Sink>(
    launch: Launch,
    tasks: Tasks,
    left: &Source,
    right: &Source,
    mut result: S,
    #[comptime] shape: WideShape,
) {
    let (cubes, blocks) = (launch.cubes, comptime![shape.blocks]);
    let stage_bytes = comptime![(TEAMS + blocks) * TILE];
    let sum = WideSum::new(shape);
    let space = Space::open(launch, BYTES);
    let ring = Ring::open(&space, BARRIERS, TEAMS * WARPS, comptime![RING_TILES / (TEAMS + blocks)]);
    let team = space.team();
    let mut step = 0u32;

    if team < TEAMS {
        for index in range_stepped(CUBE_POS as u32, tasks.count(), cubes) {
            let task = tasks.task(index, blocks);
            for depth in task.first_step..task.end_step {
                let (stage, is_later) = (ring.stage(step) * stage_bytes, depth > task.first_step);
                ring.await_full(step);
                sum.start(&space, stage + team * TILE, stage + TEAMS * TILE, is_later);
                sum.settle(1u32);
                if is_later {
                    ring.release(step - 1);
                }
                step += 1;
            }
            sum.settle(0u32);
            ring.release(step - 1);

            let row = (task.row + team * SIDE).min(tasks.rows);
            let (first_row, rows) = (task.piece * tasks.rows + row, (tasks.rows - row).min(SIDE));
            #[unroll]
            for block in 0..blocks {
                let region = Region { first_row, rows, head: 0u32, block: task.column_block + block };
                S::take(&mut result, &space, region, &sum.block(block), RESULTS + team * TILE);
            }
        }
    } else if UNIT_POS_X == 0 {
        for index in range_stepped(CUBE_POS as u32, tasks.count(), cubes) {
            let task = tasks.task(index, blocks);
            for depth in task.first_step..task.end_step {
                let stage = ring.stage(step) * stage_bytes;
                ring.claim(step, stage_bytes);
                #[unroll]
                for part in 0..TEAMS {
                    let (row, tile) = (task.row + part * SIDE, stage + part * TILE);
                    fetch(&space, ring, step, left, row, depth * SIDE, tile, shape.left_transposed);
                }
                #[unroll]
                for block in 0..blocks {
                    let (column, tile) = ((task.column_block + block) * SIDE, stage + (TEAMS + block) * TILE);
                    fetch(&space, ring, step, right, depth * SIDE, column, tile, shape.right_transposed);
                }
                step += 1;
            }
        }
    }
}

/// Adds the pieces' results in order.
#[cube(launch_unchecked)]
pub fn sum_pieces(partials: &[Quad], sums: &mut [Quad], pieces: usize, quads: usize) {
    if ABSOLUTE_POS < quads {
        let mut sum = Quad::new(0.0f32);
        for piece in 0..pieces {
            sum += partials[piece * quads + ABSOLUTE_POS];
        }
        sums[ABSOLUTE_POS] = sum;
    }
}
