//! Each SM has one cube, which takes its tasks in turn: 128 rows by 256 columns, with a tile for each warp.
//! The copies run some steps ahead of the products, from the end of one task into the next.

use cubecl::prelude::*;

use crate::common::tile::{
    Corner, Factors, Format, Launch, Matrix, Operand, Pair, Region, SIDE, SharedMemory, TILE, WARPS, WarpSum,
    opaque, plain, transposed, warp,
};

/// The blocks of rows in a task. A warpgroup takes each.
pub const WARPGROUPS: u32 = 2;
/// The blocks of columns in a task.
pub const COLUMN_BLOCKS: u32 = WARPS;
pub const STAGE_BYTES: u32 = (WARPGROUPS + COLUMN_BLOCKS) * TILE;
/// The tasks that run together come from this many rows of tasks, so that they share what they read.
const BAND: u32 = 8;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Config {
    /// Whether the summed index runs along the rows of each operand, as it lies in memory.
    pub left_is_along: bool,
    pub right_is_along: bool,
    pub operands: Format,
    pub result: Format,
    pub stages: u32,
}

/// Of each product of a batch.
#[derive(CubeType, CubeLaunch)]
pub struct Sizes {
    rows: u32,
    depth: u32,
    /// Of the whole batch, whose last product may be shorter.
    whole_depth: u32,
    columns: u32,
    row_tasks: u32,
    column_tasks: u32,
    /// Of the whole batch.
    tasks: u32,
    cubes: u32,
}

#[cube]
impl Sizes {
    /// A task's product in the batch, its first block of rows and its first block of columns.
    fn task(&self, index: u32) -> (u32, u32, u32) {
        let (per_product, per_band) = (self.row_tasks * self.column_tasks, BAND * self.column_tasks);
        let place = index % per_product;
        let (band_start, within) = (place / per_band * BAND, place % per_band);
        let band_rows = (self.row_tasks - band_start).min(BAND);
        (
            index / per_product,
            (band_start + within % band_rows) * WARPGROUPS,
            within / band_rows * COLUMN_BLOCKS,
        )
    }
}

/// The step that is to be copied next.
#[derive(CubeType)]
struct Loader {
    task: RuntimeCell<u32>,
    step: RuntimeCell<u32>,
    product: RuntimeCell<u32>,
    row: RuntimeCell<u32>,
    column: RuntimeCell<u32>,
}

#[cube]
impl Loader {
    fn new(sizes: &Sizes) -> Loader {
        let (product, row, column) = sizes.task(CUBE_POS as u32);
        Loader {
            task: RuntimeCell::<u32>::new(CUBE_POS as u32),
            step: RuntimeCell::<u32>::new(0u32),
            product: RuntimeCell::<u32>::new(product),
            row: RuntimeCell::<u32>::new(row),
            column: RuntimeCell::<u32>::new(column),
        }
    }

    /// The step's tile of an operand that has `lines` rows, if it is the left one, or as many columns.
    fn region(&self, sizes: &Sizes, lines: u32, block: u32, #[comptime] is_along: bool) -> Region {
        let (step, head) = (self.step.read(), self.product.read());
        if is_along {
            Region { first_row: block * SIDE, rows: lines - block * SIDE, head, block: step }
        } else {
            let depth = sizes.depth.min(sizes.whole_depth - head * sizes.depth);
            Region { first_row: step * SIDE, rows: depth - step * SIDE, head, block }
        }
    }

    /// Starts to copy this warpgroup's share of the step to a stage, if a step is left, and moves on.
    #[allow(clippy::too_many_arguments)]
    fn fetch(
        &self,
        smem: &SharedMemory,
        sizes: &Sizes,
        left: &Matrix,
        right: &Matrix,
        warpgroup: u32,
        stage: u32,
        #[comptime] config: Config,
    ) {
        if self.task.read() < sizes.tasks {
            let rows = self.region(sizes, sizes.rows, self.row.read() + warpgroup, config.left_is_along);
            left.fetch(smem, rows, stage + warpgroup * TILE);
            #[unroll]
            for share in 0..COLUMN_BLOCKS / WARPGROUPS {
                let block = share * WARPGROUPS + warpgroup;
                let columns =
                    self.region(sizes, sizes.columns, self.column.read() + block, config.right_is_along);
                right.fetch(smem, columns, stage + (WARPGROUPS + block) * TILE);
            }
            self.step.store(self.step.read() + 1);
            // The compiler would turn an `if` into predicates, and issue its divisions at every step.
            while self.step.read() * SIDE >= sizes.depth {
                self.step.store(opaque(0u32));
                self.task.store(self.task.read() + sizes.cubes);
                let (product, row, column) = sizes.task(self.task.read());
                self.product.store(product);
                self.row.store(row);
                self.column.store(column);
            }
        }
        smem.commit_copies();
    }
}

/// This warp's two tiles of a stage.
#[cube]
fn operands(stage: u32, warpgroup: u32, #[comptime] config: Config) -> (Operand, Operand) {
    let (left_tile, right_tile) = (stage + warpgroup * TILE, stage + (WARPGROUPS + warp()) * TILE);
    let left = if comptime![config.left_is_along] { plain(left_tile) } else { transposed(left_tile) };
    let right = if comptime![config.right_is_along] { transposed(right_tile) } else { plain(right_tile) };
    (left, right)
}

#[cube(launch_unchecked)]
pub fn multiply(
    launch: Launch,
    sizes: Sizes,
    left: Matrix,
    right: Matrix,
    result: &mut [Pair],
    #[comptime] config: Config,
) {
    let (format, bytes) = comptime![(config.operands, config.stages * STAGE_BYTES)];
    let smem = SharedMemory::open(launch, bytes);
    let (loader, warpgroup) = (Loader::new(&sizes), smem.warpgroup());
    #[unroll]
    for stage in 0..config.stages {
        loader.fetch(
            &smem,
            &sizes,
            &left,
            &right,
            warpgroup,
            comptime![stage * STAGE_BYTES].runtime(),
            config,
        );
    }
    smem.await_copies(comptime![config.stages - 1]);
    smem.rendezvous();

    // Each sixteen values of the summed index are read while the sixteen before are multiplied.
    let mut even = Factors::new();
    let mut odd = Factors::new();
    let mut stage = 0u32;
    let (first_left, first_right) = operands(stage, warpgroup, config);
    even.load(&smem, first_left, first_right, 0u32);
    for task in range_stepped(CUBE_POS as u32, sizes.tasks, sizes.cubes) {
        let mut sum = WarpSum::zeros();
        for _ in 0..sizes.depth.div_ceil(SIDE) {
            let (own_left, own_right) = operands(stage, warpgroup, config);
            odd.load(&smem, own_left, own_right, 1u32);
            sum.add(&even, format);
            even.load(&smem, own_left, own_right, 2u32);
            sum.add(&odd, format);
            odd.load(&smem, own_left, own_right, 3u32);
            sum.add(&even, format);

            smem.await_copies(comptime![config.stages - 2]);
            smem.rendezvous();
            let next = select(stage + STAGE_BYTES == bytes, 0u32, stage + STAGE_BYTES);
            let (next_left, next_right) = operands(next, warpgroup, config);
            even.load(&smem, next_left, next_right, 0u32);
            // A scheduler has a warp of each warpgroup. One starts its copies while the other multiplies.
            if warpgroup == 0 {
                loader.fetch(&smem, &sizes, &left, &right, 0u32, stage, config);
            }
            sum.add(&odd, format);
            if warpgroup == 1 {
                loader.fetch(&smem, &sizes, &left, &right, 1u32, stage, config);
            }
            stage = next;
        }
        let (product, first_row, first_column) = sizes.task(task);
        let row = (first_row + warpgroup) * SIDE;
        let corner = Corner {
            row: product * sizes.rows + row,
            column: (first_column + warp()) * SIDE,
            rows_left: sizes.rows as i32 - row as i32,
            columns: sizes.columns,
        };
        sum.store(result, &corner, config.result);
    }
}
