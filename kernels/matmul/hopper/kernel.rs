//! Each SM has one cube, which takes its tasks in turn. One warpgroup has TMA fill a pipeline of
//! stages, so the next task's operands arrive while two others store this one's result.
//!
//! A cluster is the cubes that share each task: one, or two that load the right operand once for both.

use cubecl::prelude::*;

use super::tasks::{Dealt, Task, Tasks, WARPGROUPS};
use crate::common::tile::{
    CLUSTER_CUBES, Format, Launch, LoadPipeline, MOST_BLOCKS, PIPELINE_STAGE_BYTES, Packed, Pair, Quad, SIDE,
    SharedMemory, Source, StoreStaging, TILE, WARPS, WideShape, WideSum, Words, address_of, lane, opaque,
    warp,
};

const STAGES: u32 = 4;
const STAGE_BYTES: u32 = (WARPGROUPS + MOST_BLOCKS) * TILE;
const STAGING_SLOTS: u32 = 2;
const STAGING: u32 = STAGES * STAGE_BYTES;
const BARRIERS: u32 = STAGING + WARPGROUPS * STAGING_SLOTS * TILE;
const BYTES: u32 = BARRIERS + STAGES * PIPELINE_STAGE_BYTES;

/// A piece of a matrix, from the start of a block on. An operand is a sequence of these.
#[derive(CubeType, CubeLaunch)]
pub struct Part {
    pub source: Source,
    pub first_row: u32,
    pub first_block: u32,
    /// Half its columns, rounded up.
    pub pairs: u32,
}

/// The source, first row, first block and pairs of the last part that starts at or before a block.
#[cube]
fn find(parts: &Sequence<Part>, row: u32, block: u32) -> (u64, u32, u32, u32) {
    let mut source = address_of(&parts.index(0usize).source);
    let mut first_row = 0u32;
    let mut first_block = 0u32;
    let mut pairs = parts.index(0usize).pairs;
    #[unroll]
    for index in 1..parts.len() {
        let part = parts.index(index);
        let is_reached = block >= part.first_block && row >= part.first_row;
        source = select(is_reached, address_of(&part.source), source);
        first_row = select(is_reached, part.first_row, first_row);
        first_block = select(is_reached, part.first_block, first_block);
        pairs = select(is_reached, part.pairs, pairs);
    }
    (source, first_row, first_block, pairs)
}

/// The source, row and column of a block of a matrix, whose `parts` may hold its transpose.
#[cube]
fn locate(parts: &Sequence<Part>, row: u32, column: u32, #[comptime] transposed: bool) -> (u64, u32, u32) {
    let (row, column) = if transposed { (column, row) } else { (row, column) };
    let (source, first_row, first_block, _) = find(parts, row, column);
    (source, (row - first_row) * SIDE, (column - first_block) * SIDE)
}

/// Lets a product over a chunk of tokens stop after those that matter, by a count on the device.
#[derive(CubeType, CubeLaunch)]
pub struct Cutoff {
    count: ComptimeOption<Box<[u32]>>,
    first_token: u32,
}

#[cube]
impl Cutoff {
    #[allow(clippy::collapsible_if)]
    fn end_if_passed(&self) {
        #[comptime]
        if let ComptimeOption::Some(count) = &self.count {
            if count[0] <= self.first_token {
                terminate!();
            }
        }
    }

    /// The tasks for the blocks of tokens that matter, which are the rows unless the product `sums_tokens`.
    fn shortened(&self, tasks: Tasks, cluster_cubes: u32, #[comptime] sums_tokens: bool) -> Tasks {
        #[comptime]
        match &self.count {
            ComptimeOption::Some(count) => {
                let blocks = (count[0] - self.first_token).div_ceil(SIDE);
                if sums_tokens {
                    tasks.with_first_steps(blocks)
                } else {
                    tasks.with_first_rows(blocks.div_ceil(cluster_cubes * WARPGROUPS))
                }
            }
            ComptimeOption::None => tasks,
        }
    }
}

/// The weights' gradients, each dense, from the place that its first block would have if all were
/// as wide as their blocks. Each slice has such a buffer.
#[derive(CubeType, CubeLaunch)]
pub struct WeightGrads {
    pub data: Box<[Pair]>,
    pub rows: u32,
    pub slice_pairs: u32,
    /// Unless this is 0, the parts are columns of one weight, which has this many pairs in a row.
    pub whole_pairs: u32,
    /// 1 if the buffer holds an earlier result, to be added to.
    pub adds: u32,
    /// Multiplies what is added. If it is 0, the buffer stays as it is.
    pub factor: ComptimeOption<Box<[f32]>>,
}

#[cube]
fn value_or_one(factor: &ComptimeOption<Box<[f32]>>) -> f32 {
    #[comptime]
    match factor {
        ComptimeOption::Some(factor) => factor[0],
        ComptimeOption::None => 1.0f32.runtime(),
    }
}

/// A thread's place in its cluster. The warpgroup after those that multiply is the one that loads.
#[derive(CubeType)]
pub struct Worker {
    smem: SharedMemory,
    pub pipeline: LoadPipeline,
    pub sum: WideSum,
    staging: StoreStaging,
    pub cluster: u32,
    pub clusters: u32,
    cluster_cubes: u32,
    /// Which cube of its cluster this is.
    rank: u32,
    warpgroup: u32,
    step: RuntimeCell<u32>,
}

#[cube]
impl Worker {
    pub fn open(launch: Launch, cluster_cubes: u32, #[comptime] format: Format) -> Worker {
        let (sum, clusters) = (WideSum::new(0u32), launch.cubes / cluster_cubes);
        let smem = SharedMemory::open(launch, BYTES);
        let (pipeline, warpgroup) = (
            LoadPipeline::open(&smem, BARRIERS, WARPGROUPS * WARPS, cluster_cubes, STAGES),
            smem.warpgroup(),
        );
        let staging = StoreStaging {
            tiles: STAGING + warpgroup * STAGING_SLOTS * TILE,
            slots: comptime![STAGING_SLOTS],
            format,
        };
        let (cluster, rank) = (CUBE_POS as u32 / cluster_cubes, CUBE_POS as u32 % cluster_cubes);
        Worker {
            smem,
            pipeline,
            sum,
            staging,
            cluster,
            clusters,
            cluster_cubes,
            rank,
            warpgroup,
            step: RuntimeCell::<u32>::new(0u32),
        }
    }

    pub fn close(&self) {
        self.staging.close(&self.smem);
        self.pipeline.meet();
    }

    /// The block of rows that a warpgroup of this cube takes.
    fn row(&self, task: &Task, warpgroup: u32) -> u32 {
        (task.row * self.cluster_cubes + self.rank) * WARPGROUPS + warpgroup
    }

    pub fn multiplies(&self) -> bool {
        self.warpgroup < WARPGROUPS
    }

    /// Starts to write a tile of this warpgroup's rows. `order` counts the task's tiles from 0.
    pub fn send(&self, task: &Task, packed: &Packed, target: &Source, column: u32, #[comptime] order: u32) {
        self.staging.send(&self.smem, packed, target, self.row(task, self.warpgroup) * SIDE, column, order);
    }

    /// Adds a step for each block of columns of a task that has [begun](Self::begin). Its stage gets those
    /// columns of one or two tensors that have the result's shape.
    #[allow(clippy::manual_is_multiple_of)]
    pub fn fetch_operands(&self, task: &Task, operands: &Sequence<Part>) {
        let (first, count) = (self.step.read(), comptime![operands.len() as u32]);
        self.step.store(first + task.columns);
        if self.warpgroup == WARPGROUPS && lane() == 0 {
            let (warpgroup, is_last) = (warp() / count, warp() % count > 0);
            let last = address_of(&operands.index(comptime![count as usize - 1]).source);
            let source = select(is_last, last, address_of(&operands.index(0usize).source));
            let mut block = 0u32;
            while block < task.columns {
                let step = first + block;
                self.pipeline.claim(step, u32::cast_from(warpgroup < WARPGROUPS) * TILE);
                if warpgroup < WARPGROUPS {
                    let (row, column) =
                        (self.row(task, warpgroup) * SIDE, (task.first_column + block) * SIDE);
                    let tile = self.pipeline.stage(step) * STAGE_BYTES + warp() * TILE;
                    self.pipeline.fetch(&self.smem, step, source, row, column, tile, false);
                }
                block = opaque(block + 1);
            }
        }
    }

    /// The `block`th sixteen columns of an operand in a step of [`fetch_operands`](Self::fetch_operands).
    pub fn operand(
        &self,
        step: u32,
        operands: &Sequence<Part>,
        #[comptime] operand: usize,
        #[comptime] block: usize,
    ) -> Words {
        let tile = self.warpgroup * comptime![operands.len() as u32] + comptime![operand as u32];
        self.smem.get_block(self.pipeline.stage(step) * STAGE_BYTES + tile * TILE, block)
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
            comptime![WideShape { left_transposed: false, right_transposed, format: self.staging.format }];
        let first = self.begin(task, task.first_column + warp(), left, right, shape);
        // Each width has its own stores. Were the widths to meet first, every `wgmma` would wait.
        #[unroll]
        for blocks in 1..MOST_BLOCKS + 1 {
            if self.multiplies() && task.columns == blocks {
                self.multiply(first, first + task.steps, blocks, shape);
                #[unroll]
                for block in 0..blocks {
                    let packed = self.sum.block(block).pack(self.staging.format);
                    self.send(task, &packed, target, (task.first_column + block) * SIDE, block);
                }
            }
        }
    }

    /// A task of `left right`, in f32. The result is cut as the columns of `results` are.
    fn sum_slice(
        &self,
        task: &Task,
        left: &Sequence<Part>,
        right: &Sequence<Part>,
        results: &Sequence<Part>,
        grads: &mut WeightGrads,
        #[comptime] shape: WideShape,
    ) {
        let first = self.begin(task, task.first_column + warp(), left, right, shape);
        let row = (self.row(task, self.warpgroup) * SIDE).min(grads.rows);
        #[unroll]
        for blocks in 1..MOST_BLOCKS + 1 {
            if self.multiplies() && task.columns == blocks {
                self.multiply(first, first + task.steps, blocks, shape);
                let (factor, is_whole) = (value_or_one(&grads.factor), grads.whole_pairs > 0);
                #[unroll]
                for block in 0..blocks {
                    let (_, _, own_block, own_pairs) = find(results, 0u32, task.first_column + block);
                    let first_block = select(is_whole, 0u32, own_block);
                    let pairs = select(is_whole, grads.whole_pairs, own_pairs);
                    let skipped = (task.first_column + block - first_block) * (SIDE / 2);
                    let part = task.slice * grads.slice_pairs + first_block * (SIDE / 2) * grads.rows;
                    let (start, rows) = (part + row * pairs + skipped, grads.rows - row);
                    let mut sum = self.sum.block(block);
                    if grads.adds == 1 {
                        sum.scale_and_add_pairs(factor, &grads.data, start, pairs, rows, pairs - skipped);
                    }
                    let written = select(factor == 0.0f32, 0u32, rows);
                    sum.emit_pairs(&mut grads.data, start, pairs, written, pairs - skipped);
                }
            }
        }
    }

    /// Returns the pipeline's step at which a task starts. The warpgroup that loads does all its work here.
    /// The task's `n`th block of columns is the right operand's block `column`, as warp `n` has that.
    pub fn begin(
        &self,
        task: &Task,
        column: u32,
        left: &Sequence<Part>,
        right: &Sequence<Part>,
        #[comptime] shape: WideShape,
    ) -> u32 {
        let first = self.step.read();
        self.step.store(first + task.steps);
        if self.warpgroup == WARPGROUPS && lane() == 0 {
            // Starting a copy takes a thread long, so each warp has at most one block of each operand.
            let (block, warpgroup) = (warp(), WARPS - 1 - warp());
            let bytes =
                (u32::cast_from(block < task.columns) + u32::cast_from(warpgroup < WARPGROUPS)) * TILE;
            let row = self.row(task, warpgroup);
            let mut done = 0u32;
            while done < task.steps {
                let (step, depth) = (first + done, task.first_step + done);
                let stage = self.pipeline.stage(step) * STAGE_BYTES;
                let (left, left_row, left_column) = locate(left, row, depth, shape.left_transposed);
                let (right, right_row, right_column) = locate(right, depth, column, shape.right_transposed);
                self.pipeline.claim(step, bytes);
                let (left_tile, right_tile) = (stage + warpgroup * TILE, stage + (WARPGROUPS + block) * TILE);
                if block < task.columns {
                    if self.cluster_cubes == 1 {
                        self.pipeline.fetch(
                            &self.smem,
                            step,
                            right,
                            right_row,
                            right_column,
                            right_tile,
                            false,
                        );
                    } else if block % CLUSTER_CUBES == self.rank {
                        self.pipeline.fetch(
                            &self.smem,
                            step,
                            right,
                            right_row,
                            right_column,
                            right_tile,
                            true,
                        );
                    }
                }
                if warpgroup < WARPGROUPS {
                    self.pipeline.fetch(&self.smem, step, left, left_row, left_column, left_tile, false);
                }
                done = opaque(done + 1);
            }
        }
        first
    }

    /// Leaves the product of the steps from `first` up to `end` in the sum.
    pub fn multiply(&self, first: u32, end: u32, #[comptime] blocks: u32, #[comptime] shape: WideShape) {
        self.sum.clear(blocks);
        let mut step = first;
        while step < end {
            let stage = self.pipeline.stage(step) * STAGE_BYTES;
            self.pipeline.await_full(step);
            self.sum.start(
                &self.smem,
                stage + self.warpgroup * TILE,
                stage + WARPGROUPS * TILE,
                blocks,
                shape,
            );
            self.sum.settle(1u32);
            if opaque(step) > first {
                self.pipeline.release(step - 1);
            }
            // The opaque values stop the compiler from making copies of this loop's body.
            step = opaque(step + 1);
        }
        self.sum.settle(0u32);
        self.pipeline.release(end - 1);
    }
}

#[cube(launch_unchecked, cluster_dim = CubeDim::new_1d(CLUSTER_CUBES))]
#[allow(clippy::too_many_arguments)]
pub fn project(
    launch: Launch,
    cluster_cubes: u32,
    tasks: Tasks,
    cutoff: Cutoff,
    x: Sequence<Part>,
    weights: Sequence<Part>,
    y: &mut Source,
    #[comptime] shape: WideShape,
) {
    cutoff.end_if_passed();
    let tasks = cutoff.shortened(tasks, cluster_cubes, false);
    let worker = Worker::open(launch, cluster_cubes, comptime![shape.format]);
    for index in range_stepped(worker.cluster, tasks.count, worker.clusters) {
        worker.project(&tasks.task(index), &x, &weights, &*y, comptime![shape.right_transposed]);
    }
    worker.close();
}

/// [`project`] in f32, with split-K for a result that is too small to fill the card. `result` only gives its width.
#[cube(launch_unchecked, cluster_dim = CubeDim::new_1d(CLUSTER_CUBES))]
#[allow(clippy::too_many_arguments)]
pub fn project_in_slices(
    launch: Launch,
    cluster_cubes: u32,
    tasks: Tasks,
    cutoff: Cutoff,
    x: Sequence<Part>,
    weights: Sequence<Part>,
    result: Sequence<Part>,
    mut slices: WeightGrads,
    #[comptime] shape: WideShape,
) {
    cutoff.end_if_passed();
    let tasks = cutoff.shortened(tasks, cluster_cubes, comptime![shape.left_transposed]);
    let worker = Worker::open(launch, cluster_cubes, comptime![shape.format]);
    for index in range_stepped(worker.cluster, tasks.count, worker.clusters) {
        worker.sum_slice(&tasks.task(index), &x, &weights, &result, &mut slices, shape);
    }
    worker.close();
}

#[cube(launch_unchecked, cluster_dim = CubeDim::new_1d(CLUSTER_CUBES))]
#[allow(clippy::too_many_arguments)]
pub fn project_back(
    launch: Launch,
    cluster_cubes: u32,
    dealt: Dealt,
    x: Sequence<Part>,
    weights: Sequence<Part>,
    y_grads: Sequence<Part>,
    x_grad: &mut Source,
    mut weight_grads: WeightGrads,
    #[comptime] format: Format,
    #[comptime] is_flipped: bool,
) {
    let worker = Worker::open(launch, cluster_cubes, format);
    let shape = comptime![WideShape { left_transposed: true, right_transposed: false, format }];
    for index in range_stepped(worker.clusters - 1 - worker.cluster, dealt.weights.count, worker.clusters) {
        let task = dealt.weights.task(index);
        if is_flipped {
            worker.sum_slice(&task, &y_grads, &x, &x, &mut weight_grads, shape);
        } else {
            worker.sum_slice(&task, &x, &y_grads, &y_grads, &mut weight_grads, shape);
        }
    }
    let mut index = dealt.first_of_input(worker.cluster);
    while index < dealt.input.count {
        worker.project(&dealt.input.task(index), &y_grads, &weights, &*x_grad, comptime![!is_flipped]);
        index = dealt.next_of_input(index, worker.clusters);
    }
    worker.close();
}

/// Adds the slices' results in order.
#[cube(launch_unchecked)]
pub fn sum_slices<E: Float>(
    partials: &[Quad],
    sums: &mut [Vector<E, Const<4>>],
    slices: usize,
    quads: usize,
    #[define(E)] _dtype: ElemType,
) {
    if ABSOLUTE_POS < quads {
        let mut sum = Quad::new(0.0f32);
        for slice in 0..slices {
            sum += partials[slice * quads + ABSOLUTE_POS];
        }
        sums[ABSOLUTE_POS] = Vector::cast_from(sum);
    }
}
