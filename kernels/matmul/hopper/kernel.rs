//! Each SM has one cube, which takes its tasks in turn. One team has the copy engine fill a ring of
//! stages, so the next task's operands arrive while two others store this one's result.
//!
//! A crew is the cubes that share each task: one, or a cluster that loads the right operand once for both.

use cubecl::prelude::*;

use super::tasks::{Dealt, TEAMS, Task, Tasks};
use crate::kernels::tile::{
    CLUSTER, Format, Launch, MOST_BLOCKS, Outbox, Pair, Quad, RING_STAGE_BYTES, Ring, SIDE, Source, Space,
    TILE, WARPS, WideShape, WideSum, address_of, lane, opaque, warp,
};

const STAGES: u32 = 4;
const STAGE_BYTES: u32 = (TEAMS + MOST_BLOCKS) * TILE;
const OUTBOX_SLOTS: u32 = 2;
const OUTBOXES: u32 = STAGES * STAGE_BYTES;
const BARRIERS: u32 = OUTBOXES + TEAMS * OUTBOX_SLOTS * TILE;
const BYTES: u32 = BARRIERS + STAGES * RING_STAGE_BYTES;

/// Some of a matrix's columns, from the start of a block on. An operand is a sequence of these, in order.
#[derive(CubeType, CubeLaunch)]
pub struct Part {
    pub source: Source,
    pub first_block: u32,
    /// Half its columns, rounded up.
    pub pairs: u32,
}

/// The source, first block and pairs of the part that holds a block of columns.
#[cube]
fn find(parts: &Sequence<Part>, block: u32) -> (u64, u32, u32) {
    let mut source = address_of(&parts.index(0usize).source);
    let mut first_block = 0u32;
    let mut pairs = parts.index(0usize).pairs;
    #[unroll]
    for index in 1..parts.len() {
        let part = parts.index(index);
        let is_reached = block >= part.first_block;
        source = select(is_reached, address_of(&part.source), source);
        first_block = select(is_reached, part.first_block, first_block);
        pairs = select(is_reached, part.pairs, pairs);
    }
    (source, first_block, pairs)
}

/// The source, row and column of a block of a matrix, whose `parts` may hold its transpose.
#[cube]
fn locate(parts: &Sequence<Part>, row: u32, column: u32, #[comptime] transposed: bool) -> (u64, u32, u32) {
    let (row, column) = if transposed { (column, row) } else { (row, column) };
    let (source, first_block, _) = find(parts, column);
    (source, row * SIDE, (column - first_block) * SIDE)
}

/// The weights' gradients, each dense, from the place that its first block would have if all were
/// as wide as their blocks. Each piece has such a buffer.
#[derive(CubeType, CubeLaunch)]
pub struct WeightGrads {
    pub data: Box<[Pair]>,
    pub rows: u32,
    pub piece_pairs: u32,
}

/// A thread's place in its crew. The team after those that multiply is the one that loads.
#[derive(CubeType)]
struct Worker {
    space: Space,
    ring: Ring,
    sum: WideSum,
    outbox: Outbox,
    crew: u32,
    crews: u32,
    crew_cubes: u32,
    /// Which cube of its crew this is.
    rank: u32,
    team: u32,
    step: RuntimeCell<u32>,
}

#[cube]
impl Worker {
    fn open(launch: Launch, crew_cubes: u32, #[comptime] format: Format) -> Worker {
        let (sum, crews) = (WideSum::new(), launch.cubes / crew_cubes);
        let space = Space::open(launch, BYTES);
        let (ring, team) = (Ring::open(&space, BARRIERS, TEAMS * WARPS, crew_cubes, STAGES), space.team());
        let outbox =
            Outbox { tiles: OUTBOXES + team * OUTBOX_SLOTS * TILE, slots: comptime![OUTBOX_SLOTS], format };
        let (crew, rank) = (CUBE_POS as u32 / crew_cubes, CUBE_POS as u32 % crew_cubes);
        Worker {
            space,
            ring,
            sum,
            outbox,
            crew,
            crews,
            crew_cubes,
            rank,
            team,
            step: RuntimeCell::<u32>::new(0u32),
        }
    }

    fn close(&self) {
        self.outbox.close(&self.space);
        self.ring.meet();
    }

    /// The block of rows that a team of this cube takes.
    fn row(&self, task: &Task, team: u32) -> u32 {
        (task.row * self.crew_cubes + self.rank) * TEAMS + team
    }

    /// A task of `left right`, in half precision.
    fn project(
        &self,
        task: &Task,
        left: &Sequence<Part>,
        right: &Sequence<Part>,
        target: &Source,
        #[comptime] right_transposed: bool,
    ) {
        let shape =
            comptime![WideShape { left_transposed: false, right_transposed, format: self.outbox.format }];
        let first = self.begin(task, left, right, shape);
        let (row, column) = (self.row(task, self.team) * SIDE, task.first_column * SIDE);
        // Each width has its own stores. Were the widths to meet first, every `wgmma` would wait.
        #[unroll]
        for blocks in 1..MOST_BLOCKS + 1 {
            if self.team < TEAMS && task.columns == blocks {
                self.multiply(first, first + task.steps, blocks, shape);
                #[unroll]
                for block in 0..blocks {
                    self.outbox.send(&self.space, &self.sum.block(block), target, row, column, block);
                }
            }
        }
    }

    /// A task of `xᵀ y_grads`, in f32.
    fn weight_grad(
        &self,
        task: &Task,
        x: &Sequence<Part>,
        y_grads: &Sequence<Part>,
        grads: &mut WeightGrads,
    ) {
        let shape = comptime![WideShape {
            left_transposed: true,
            right_transposed: false,
            format: self.outbox.format
        }];
        let first = self.begin(task, x, y_grads, shape);
        let row = (self.row(task, self.team) * SIDE).min(grads.rows);
        #[unroll]
        for blocks in 1..MOST_BLOCKS + 1 {
            if self.team < TEAMS && task.columns == blocks {
                self.multiply(first, first + task.steps, blocks, shape);
                #[unroll]
                for block in 0..blocks {
                    let (_, first_block, pairs) = find(y_grads, task.first_column + block);
                    let skipped = (task.first_column + block - first_block) * (SIDE / 2);
                    let part = task.piece * grads.piece_pairs + first_block * (SIDE / 2) * grads.rows;
                    let (start, rows) = (part + row * pairs + skipped, grads.rows - row);
                    self.sum.block(block).emit_pairs(&mut grads.data, start, pairs, rows, pairs - skipped);
                }
            }
        }
    }

    /// Returns the ring's step at which a task starts. The team that loads does all its work here.
    fn begin(
        &self,
        task: &Task,
        left: &Sequence<Part>,
        right: &Sequence<Part>,
        #[comptime] shape: WideShape,
    ) -> u32 {
        let first = self.step.read();
        self.step.store(first + task.steps);
        if self.team == TEAMS && lane() == 0 {
            // Starting a copy takes a thread long, so each warp has at most one block of each operand.
            let (block, team) = (warp(), WARPS - 1 - warp());
            let bytes = (u32::cast_from(block < task.columns) + u32::cast_from(team < TEAMS)) * TILE;
            let (row, column) = (self.row(task, team), task.first_column + block);
            let mut done = 0u32;
            while done < task.steps {
                let (step, depth) = (first + done, task.first_step + done);
                let stage = self.ring.stage(step) * STAGE_BYTES;
                let (left, left_row, left_column) = locate(left, row, depth, shape.left_transposed);
                let (right, right_row, right_column) = locate(right, depth, column, shape.right_transposed);
                self.ring.claim(step, bytes);
                let (left_tile, right_tile) = (stage + team * TILE, stage + (TEAMS + block) * TILE);
                if block < task.columns {
                    if self.crew_cubes == 1 {
                        self.ring.fetch(&self.space, step, right, right_row, right_column, right_tile, false);
                    } else if block % CLUSTER == self.rank {
                        self.ring.fetch(&self.space, step, right, right_row, right_column, right_tile, true);
                    }
                }
                if team < TEAMS {
                    self.ring.fetch(&self.space, step, left, left_row, left_column, left_tile, false);
                }
                done = opaque(done + 1);
            }
        }
        first
    }

    /// Leaves the product of the steps from `first` up to `end` in the sum.
    fn multiply(&self, first: u32, end: u32, #[comptime] blocks: u32, #[comptime] shape: WideShape) {
        self.sum.clear(blocks);
        let mut step = first;
        while step < end {
            let stage = self.ring.stage(step) * STAGE_BYTES;
            self.ring.await_full(step);
            self.sum.start(&self.space, stage + self.team * TILE, stage + TEAMS * TILE, blocks, shape);
            self.sum.settle(1u32);
            if opaque(step) > first {
                self.ring.release(step - 1);
            }
            // The opaque values stop the compiler from making copies of this loop's body.
            step = opaque(step + 1);
        }
        self.sum.settle(0u32);
        self.ring.release(end - 1);
    }
}

#[cube(launch_unchecked, cluster_dim = CubeDim::new_1d(CLUSTER))]
pub fn project(
    launch: Launch,
    crew_cubes: u32,
    tasks: Tasks,
    x: Sequence<Part>,
    weights: Sequence<Part>,
    y: &mut Source,
    #[comptime] format: Format,
) {
    let worker = Worker::open(launch, crew_cubes, format);
    for index in range_stepped(worker.crew, tasks.count, worker.crews) {
        worker.project(&tasks.task(index), &x, &weights, &*y, false);
    }
    worker.close();
}

#[cube(launch_unchecked, cluster_dim = CubeDim::new_1d(CLUSTER))]
#[allow(clippy::too_many_arguments)]
pub fn project_back(
    launch: Launch,
    crew_cubes: u32,
    dealt: Dealt,
    x: Sequence<Part>,
    weights: Sequence<Part>,
    y_grads: Sequence<Part>,
    x_grad: &mut Source,
    mut weight_grads: WeightGrads,
    #[comptime] format: Format,
) {
    let worker = Worker::open(launch, crew_cubes, format);
    for index in range_stepped(worker.crews - 1 - worker.crew, dealt.weights.count, worker.crews) {
        worker.weight_grad(&dealt.weights.task(index), &x, &y_grads, &mut weight_grads);
    }
    let mut index = dealt.first_of_input(worker.crew);
    while index < dealt.input.count {
        worker.project(&dealt.input.task(index), &y_grads, &weights, &*x_grad, true);
        index = dealt.next_of_input(index, worker.crews);
    }
    worker.close();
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
