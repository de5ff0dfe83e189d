//! Cuts products into tasks and deals them to clusters of cubes, from the shapes and the number of SMs alone.

use cubecl::prelude::*;

use crate::common::tile::{CLUSTER_CUBES, MOST_BLOCKS, SIDE};

/// The warpgroups that multiply, each for a block of a task's rows.
pub const WARPGROUPS: u32 = 2;
/// In a wide product, the tasks that run together come from this many rows of tasks, so that they
/// share what they read.
const BAND: usize = 8;

/// What a step costs in cycles, by the blocks of columns in its task. Narrow ones wait for their operands.
const STEP_CYCLES: [usize; MOST_BLOCKS as usize] = [550, 680, 800, 1024];
/// What it costs a task to store each of its blocks.
const BLOCK_CYCLES: usize = 400;
/// The f32s of the slices' results that all SMs together write, and then add, in a cycle.
const SUMMED_PER_CYCLE: usize = 250;
const LAUNCH_CYCLES: usize = 4000;

/// A product's rows, summed index and columns, in blocks.
pub type Blocks = [usize; 3];

/// The groups of cubes that each take a task at a time.
#[derive(Clone, Copy, Debug)]
pub struct Clusters {
    pub count: usize,
    pub cubes: usize,
}

impl Clusters {
    /// A cluster reads a third less than two cubes, but in a product with a short side some of it would idle.
    pub fn new(blocks: Blocks, sms: usize) -> Self {
        let is_large = blocks.iter().all(|&side| side >= (CLUSTER_CUBES * WARPGROUPS) as usize);
        let cubes = if is_large { CLUSTER_CUBES as usize } else { 1 };
        Self { count: sms / cubes, cubes }
    }
}

/// How a product is cut: by rows, by columns, and into slices of the summed index.
#[derive(Clone, Copy, Debug)]
pub struct Cut {
    blocks: Blocks,
    row_tasks: usize,
    column_tasks: usize,
    slice_steps: usize,
    pub slices: usize,
    count: usize,
    task_cycles: usize,
}

impl Cut {
    /// Tasks of up to `widest` blocks of columns, in up to `slices` slices.
    fn new(
        blocks @ [rows, steps, columns]: Blocks,
        widest: usize,
        slices: usize,
        clusters: Clusters,
    ) -> Self {
        let row_tasks = rows.div_ceil(WARPGROUPS as usize * clusters.cubes);
        let (column_tasks, slice_steps) = (columns.div_ceil(widest), steps.div_ceil(slices));
        let (widest, slices) = (columns.div_ceil(column_tasks), steps.div_ceil(slice_steps));
        Self {
            blocks,
            row_tasks,
            column_tasks,
            slice_steps,
            slices,
            count: row_tasks * column_tasks * slices,
            task_cycles: slice_steps * STEP_CYCLES[widest - 1] + widest * BLOCK_CYCLES,
        }
    }

    /// One for each width of task, widest first.
    fn all_whole(blocks: Blocks, clusters: Clusters) -> [Self; MOST_BLOCKS as usize] {
        std::array::from_fn(|narrower| Self::new(blocks, MOST_BLOCKS as usize - narrower, 1, clusters))
    }

    /// Tasks that are as wide as they can be, without slices.
    pub fn widest(blocks: Blocks, clusters: Clusters) -> Self {
        Self::new(blocks, MOST_BLOCKS as usize, 1, clusters)
    }

    /// The quickest way to run a product alone.
    pub fn alone(blocks: Blocks, clusters: Clusters) -> Self {
        let cycles = |cut: &Self| cut.count.div_ceil(clusters.count) * cut.task_cycles;
        Self::all_whole(blocks, clusters)
            .into_iter()
            .min_by_key(cycles)
            .expect("there is a cut for each width")
    }

    /// Tasks of the same width and length, for a product with more rows.
    pub fn with_rows(&self, rows: usize, clusters: Clusters) -> Self {
        let [_, steps, columns] = self.blocks;
        Self::new([rows, steps, columns], columns.div_ceil(self.column_tasks), self.slices, clusters)
    }

    pub fn clusters(&self, clusters: Clusters) -> usize {
        self.count.min(clusters.count)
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
            self.slice_steps as u32,
        )
    }
}

/// The two gradients in one launch. The weights' tasks are long and few, so they are dealt first.
/// Clusters that got one fewer then take the input's tasks until they have caught up, and all share the rest.
#[derive(Clone, Copy, Debug)]
pub struct Deal {
    pub weights: Cut,
    pub input: Cut,
    pub clusters: usize,
    /// The clusters that got one fewer, and the tasks that each takes to catch up.
    light_clusters: usize,
    head_start: usize,
}

impl Deal {
    /// The deal that the model above gives the fewest cycles. A gradient that is not wanted has no rows.
    pub fn best(weights: Blocks, input: Blocks, clusters: Clusters) -> Self {
        let cuts = Cut::all_whole(weights, clusters).into_iter().zip((1..=MOST_BLOCKS as usize).rev());
        // Slices fill at most two rounds, which also bounds their results' size.
        let cuts = cuts.flat_map(|(whole, widest)| {
            let most = (2 * clusters.count).checked_div(whole.count).unwrap_or(0).clamp(1, weights[1]);
            let counts = std::iter::successors(Some(1), |slices| Some(slices + 1 + slices / 8));
            counts
                .take_while(move |&slices| slices <= most)
                .map(move |slices| Cut::new(weights, widest, slices, clusters))
        });
        let inputs = Cut::all_whole(input, clusters);
        let deals = cuts.flat_map(|weights| inputs.map(|input| Self::new(weights, input, clusters)));
        deals.min_by_key(Self::cycles).expect("one slice is always a cut")
    }

    fn new(weights: Cut, input: Cut, all: Clusters) -> Self {
        let clusters = (weights.count + input.count).min(all.count);
        let light_clusters = clusters - weights.count % clusters;
        let head_start = if light_clusters < clusters { weights.task_cycles / input.task_cycles } else { 0 };
        Self { weights, input, clusters, light_clusters, head_start }
    }

    fn cycles(&self) -> usize {
        let Self { weights, input, clusters, light_clusters, head_start } = *self;
        let light = weights.count / clusters * weights.task_cycles + head_start * input.task_cycles;
        let heavy = weights.count.div_ceil(clusters) * weights.task_cycles;
        let shared = input.count.saturating_sub(head_start * light_clusters);
        let [light, heavy] = [(light, shared), (heavy, shared.saturating_sub(light_clusters))]
            .map(|(start, tasks)| start + tasks.div_ceil(clusters) * input.task_cycles);
        let summed = weights.slices * weights.blocks[0] * weights.blocks[2] * (SIDE * SIDE) as usize;
        light.max(heavy) + if weights.slices > 1 { LAUNCH_CYCLES + summed / SUMMED_PER_CYCLE } else { 0 }
    }

    pub fn launch_arg(&self) -> DealtLaunch {
        let Self { weights, input, light_clusters, head_start, .. } = *self;
        let caught_up = (head_start * light_clusters).min(input.count.next_multiple_of(light_clusters));
        DealtLaunch::new(weights.launch_arg(), input.launch_arg(), light_clusters as u32, caught_up as u32)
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
    slice_steps: u32,
}

/// Columns and steps count blocks.
#[derive(CubeType)]
pub struct Task {
    pub row: u32,
    pub first_column: u32,
    pub columns: u32,
    pub slice: u32,
    pub first_step: u32,
    pub steps: u32,
}

#[cube]
impl Tasks {
    /// Those in this many rows of tasks, of which there must be at least one.
    pub fn with_first_rows(&self, most: u32) -> Tasks {
        let row_tasks = self.row_tasks.min(most);
        self.resized(self.count / self.row_tasks * row_tasks, row_tasks, self.steps)
    }

    /// Each ends after this many steps, of which there must be at least one. There must be one slice.
    pub fn with_first_steps(&self, most: u32) -> Tasks {
        self.resized(self.count, self.row_tasks, self.steps.min(most))
    }

    fn resized(&self, count: u32, row_tasks: u32, steps: u32) -> Tasks {
        Tasks {
            count,
            row_tasks,
            column_tasks: self.column_tasks,
            band: self.band,
            columns: self.columns,
            steps,
            slice_steps: self.slice_steps,
        }
    }

    pub fn task(&self, index: u32) -> Task {
        let (per_slice, per_band) = (self.row_tasks * self.column_tasks, self.band * self.column_tasks);
        let (slice, place) = (index / per_slice, index % per_slice);
        let (band_start, within) = (place / per_band * self.band, place % per_band);
        let band_rows = (self.row_tasks - band_start).min(self.band);
        // The first tasks of a row are one block wider than the others.
        let (narrow, wide_tasks) = (self.columns / self.column_tasks, self.columns % self.column_tasks);
        let (column_task, first_step) = (within / band_rows, slice * self.slice_steps);
        Task {
            row: band_start + within % band_rows,
            first_column: column_task * narrow + column_task.min(wide_tasks),
            columns: narrow + u32::cast_from(column_task < wide_tasks),
            slice,
            first_step,
            steps: (self.steps - first_step).min(self.slice_steps),
        }
    }
}

/// A [`Deal`] on the device. The weights' tasks are dealt from the last cluster, so the light ones come first.
#[derive(CubeType, CubeLaunch)]
pub struct Dealt {
    pub weights: Tasks,
    pub input: Tasks,
    light_clusters: u32,
    /// The input's tasks that only the light clusters take.
    caught_up: u32,
}

#[cube]
impl Dealt {
    pub fn first_of_input(&self, cluster: u32) -> u32 {
        select(cluster < self.light_clusters, cluster, self.caught_up + cluster)
    }

    pub fn next_of_input(&self, index: u32, clusters: u32) -> u32 {
        index + select(index < self.caught_up, self.light_clusters, clusters)
    }
}
