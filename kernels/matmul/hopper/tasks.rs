//! Cuts products into tasks and deals them to crews of cubes, from the shapes and the number of SMs alone.

use cubecl::prelude::*;

use crate::kernels::tile::{CLUSTER, MOST_BLOCKS, SIDE};

/// The teams that multiply, each for a block of a task's rows.
pub const TEAMS: u32 = 2;
/// In a wide product, the tasks that run together come from this many rows of tasks, so that they
/// share what they read.
const BAND: usize = 8;

/// What a step costs in cycles, by the blocks of columns in its task. Narrow ones wait for their operands.
const STEP_CYCLES: [usize; MOST_BLOCKS as usize] = [550, 680, 800, 1024];
/// What it costs a task to store each of its blocks.
const BLOCK_CYCLES: usize = 400;
/// The f32s of the pieces' results that all SMs together write, and then add, in a cycle.
const SUMMED_PER_CYCLE: usize = 250;
const LAUNCH_CYCLES: usize = 4000;

/// A product's rows, summed index and columns, in blocks.
pub type Blocks = [usize; 3];

/// The groups of cubes that each take a task at a time.
#[derive(Clone, Copy, Debug)]
pub struct Crews {
    pub count: usize,
    pub cubes: usize,
}

impl Crews {
    /// A cluster reads a third less than two cubes, but in a product with a short side some of it would idle.
    pub fn new(blocks: Blocks, sms: usize) -> Self {
        let is_large = blocks.iter().all(|&side| side >= (CLUSTER * TEAMS) as usize);
        let cubes = if is_large { CLUSTER as usize } else { 1 };
        Self { count: sms / cubes, cubes }
    }
}

/// How a product is cut: by rows, by columns, and into pieces of the summed index.
#[derive(Clone, Copy, Debug)]
pub struct Cut {
    blocks: Blocks,
    row_tasks: usize,
    column_tasks: usize,
    piece_steps: usize,
    pub pieces: usize,
    count: usize,
    task_cycles: usize,
}

impl Cut {
    /// Tasks of up to `widest` blocks of columns, in up to `pieces` pieces.
    fn new(blocks @ [rows, steps, columns]: Blocks, widest: usize, pieces: usize, crews: Crews) -> Self {
        let row_tasks = rows.div_ceil(TEAMS as usize * crews.cubes);
        let (column_tasks, piece_steps) = (columns.div_ceil(widest), steps.div_ceil(pieces));
        let (widest, pieces) = (columns.div_ceil(column_tasks), steps.div_ceil(piece_steps));
        Self {
            blocks,
            row_tasks,
            column_tasks,
            piece_steps,
            pieces,
            count: row_tasks * column_tasks * pieces,
            task_cycles: piece_steps * STEP_CYCLES[widest - 1] + widest * BLOCK_CYCLES,
        }
    }

    /// One for each width of task, widest first.
    fn all_whole(blocks: Blocks, crews: Crews) -> [Self; MOST_BLOCKS as usize] {
        std::array::from_fn(|narrower| Self::new(blocks, MOST_BLOCKS as usize - narrower, 1, crews))
    }

    /// The quickest way to run a product alone.
    pub fn alone(blocks: Blocks, crews: Crews) -> Self {
        let cycles = |cut: &Self| cut.count.div_ceil(crews.count) * cut.task_cycles;
        Self::all_whole(blocks, crews).into_iter().min_by_key(cycles).expect("there is a cut for each width")
    }

    pub fn crews(&self, crews: Crews) -> usize {
        self.count.min(crews.count)
    }

    pub fn launch_arg(&self) -> TasksLaunch {
        let [_, steps, columns] = self.blocks;
        let band = if self.column_tasks > 2 * BAND { BAND } else { 1 };
        TasksLaunch::new(
            self.count as u32,
            self.row_tasks.max(1) as u32,
            self.column_tasks as u32,
            band as u32,
            columns as u32,
            steps as u32,
            self.piece_steps as u32,
        )
    }
}

/// The two gradients in one launch. The weights' tasks are long and few, so they are dealt first.
/// Crews that got one fewer then take the input's tasks until they have caught up, and all share the rest.
#[derive(Clone, Copy, Debug)]
pub struct Deal {
    pub weights: Cut,
    pub input: Cut,
    pub crews: usize,
    /// The crews that got one fewer, and the tasks that each takes to catch up.
    light_crews: usize,
    head_start: usize,
}

impl Deal {
    /// The deal that the model above gives the fewest cycles. A gradient that is not wanted has no rows.
    pub fn best(weights: Blocks, input: Blocks, crews: Crews) -> Self {
        let cuts = Cut::all_whole(weights, crews).into_iter().zip((1..=MOST_BLOCKS as usize).rev());
        // Pieces fill at most two rounds, which also bounds their results' size.
        let cuts = cuts.flat_map(|(whole, widest)| {
            let most = (2 * crews.count).checked_div(whole.count).unwrap_or(0).clamp(1, weights[1]);
            let counts = std::iter::successors(Some(1), |pieces| Some(pieces + 1 + pieces / 8));
            counts
                .take_while(move |&pieces| pieces <= most)
                .map(move |pieces| Cut::new(weights, widest, pieces, crews))
        });
        let inputs = Cut::all_whole(input, crews);
        let deals = cuts.flat_map(|weights| inputs.map(|input| Self::new(weights, input, crews)));
        deals.min_by_key(Self::cycles).expect("one piece is always a cut")
    }

    fn new(weights: Cut, input: Cut, all: Crews) -> Self {
        let crews = (weights.count + input.count).min(all.count);
        let light_crews = crews - weights.count % crews;
        let head_start = if light_crews < crews { weights.task_cycles / input.task_cycles } else { 0 };
        Self { weights, input, crews, light_crews, head_start }
    }

    fn cycles(&self) -> usize {
        let Self { weights, input, crews, light_crews, head_start } = *self;
        let light = weights.count / crews * weights.task_cycles + head_start * input.task_cycles;
        let heavy = weights.count.div_ceil(crews) * weights.task_cycles;
        let shared = input.count.saturating_sub(head_start * light_crews);
        let [light, heavy] = [(light, shared), (heavy, shared.saturating_sub(light_crews))]
            .map(|(start, tasks)| start + tasks.div_ceil(crews) * input.task_cycles);
        let summed = weights.pieces * weights.blocks[0] * weights.blocks[2] * (SIDE * SIDE) as usize;
        light.max(heavy) + if weights.pieces > 1 { LAUNCH_CYCLES + summed / SUMMED_PER_CYCLE } else { 0 }
    }

    pub fn launch_arg(&self) -> DealtLaunch {
        let Self { weights, input, light_crews, head_start, .. } = *self;
        let caught_up = (head_start * light_crews).min(input.count.next_multiple_of(light_crews));
        DealtLaunch::new(weights.launch_arg(), input.launch_arg(), light_crews as u32, caught_up as u32)
    }
}

/// A [`Cut`] on the device.
#[derive(CubeType, CubeLaunch)]
pub struct Tasks {
    pub count: u32,
    row_tasks: u32,
    column_tasks: u32,
    band: u32,
    columns: u32,
    steps: u32,
    piece_steps: u32,
}

/// Columns and steps count blocks.
#[derive(CubeType)]
pub struct Task {
    pub row: u32,
    pub first_column: u32,
    pub columns: u32,
    pub piece: u32,
    pub first_step: u32,
    pub steps: u32,
}

#[cube]
impl Tasks {
    pub fn task(&self, index: u32) -> Task {
        let (per_piece, per_band) = (self.row_tasks * self.column_tasks, self.band * self.column_tasks);
        let (piece, place) = (index / per_piece, index % per_piece);
        let (band_start, within) = (place / per_band * self.band, place % per_band);
        let band_rows = (self.row_tasks - band_start).min(self.band);
        // The first tasks of a row are one block wider than the others.
        let (narrow, wide_tasks) = (self.columns / self.column_tasks, self.columns % self.column_tasks);
        let (column_task, first_step) = (within / band_rows, piece * self.piece_steps);
        Task {
            row: band_start + within % band_rows,
            first_column: column_task * narrow + column_task.min(wide_tasks),
            columns: narrow + u32::cast_from(column_task < wide_tasks),
            piece,
            first_step,
            steps: (self.steps - first_step).min(self.piece_steps),
        }
    }
}

/// A [`Deal`] on the device. The weights' tasks are dealt from the last crew, so the light ones come first.
#[derive(CubeType, CubeLaunch)]
pub struct Dealt {
    pub weights: Tasks,
    pub input: Tasks,
    light_crews: u32,
    /// The input's tasks that only the light crews take.
    caught_up: u32,
}

#[cube]
impl Dealt {
    pub fn first_of_input(&self, crew: u32) -> u32 {
        select(crew < self.light_crews, crew, self.caught_up + crew)
    }

    pub fn next_of_input(&self, index: u32, crews: u32) -> u32 {
        index + select(index < self.caught_up, self.light_crews, crews)
    }
}
