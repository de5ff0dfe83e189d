//! Turns a plan and its tensors into the arguments of launches.

use burn_cubecl::tensor::CubeTensor;
use cubecl::prelude::*;

use super::{geometry::GeometryLaunch, plan::Plan, state::EndsLaunch};
use crate::{
    common::{
        Spec,
        gpu::{cube, dense},
        tile::{
            Engine, LaunchLaunch, StateBufferLaunch, THREADS, VECTOR16_LEN, WARPS,
            arguments::{Grid, buffer},
        },
    },
    recurrence::{Form, HeadMapping},
};

/// Builds the arguments of one forward's or one backward's launches.
pub struct Launcher<'a> {
    plan: &'a Plan,
    /// The table of a packed batch.
    table: CubeTensor,
    unused: CubeTensor,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Direction {
    Forward,
    Backward,
}

/// The first arguments of one launch of a scan.
pub struct Scan {
    pub grid: Grid,
    pub geometry: GeometryLaunch,
    pub ends: EndsLaunch,
    pub is_summary: bool,
}

impl<'a> Launcher<'a> {
    pub fn new(plan: &'a Plan, beside: &CubeTensor) -> Self {
        let unused = cube::empty(beside, &Spec::new([1, 1, 1, VECTOR16_LEN], plan.tiles(1).dtype));
        let table = plan.table(beside).unwrap_or_else(|| unused.clone());
        Self { plan, table, unused }
    }

    pub fn client(&self) -> &Client {
        &self.table.client
    }

    pub fn empty(&self, spec: &Spec) -> CubeTensor {
        cube::empty(&self.table, spec)
    }

    /// Stands in for a buffer that a launch never touches.
    pub fn unused(&self) -> CubeTensor {
        self.unused.clone()
    }

    /// A result with a row for each token. The kernels do not visit padding, so that is zeroed.
    pub fn per_token(&self, spec: &Spec) -> CubeTensor {
        if self.plan.problem.sequences.has_padding() { self.zeros(spec) } else { self.empty(spec) }
    }

    pub fn grad_of(&self, input: &CubeTensor) -> CubeTensor {
        self.per_token(&Spec::new(input.meta.shape().clone(), input.dtype))
    }

    pub fn zeros(&self, spec: &Spec) -> CubeTensor {
        dense::zeros(&self.table, spec)
    }

    pub fn grid(&self, cubes: usize, bytes: u32) -> Grid {
        let engine = self.plan.engine;
        let scratch =
            if engine == Engine::Loops { self.empty(&engine.scratch(cubes, bytes)) } else { self.unused() };
        Grid {
            count: cube::grid(self.client(), cubes),
            dim: CubeDim::new_1d(THREADS),
            launch: LaunchLaunch::new(buffer(&scratch), cubes as u32, engine),
        }
    }

    /// The grid of a kernel that gives each item a warp.
    pub fn warp_grid(&self, bytes: u32) -> Grid {
        self.grid(self.plan.items().div_ceil(WARPS as usize), bytes)
    }

    /// Launches a scan from the state `start` to the state `end`, after a first launch to summarise
    /// the segments if the sequences are split. A forward scan writes `transitions`, and a backward reads it.
    /// Its cubes, summaries apart, have a warpgroup for each of `warpgroups` value blocks.
    pub fn scan(
        &self,
        direction: Direction,
        bytes: u32,
        warpgroups: usize,
        [start, end]: [Option<&CubeTensor>; 2],
        transitions: &CubeTensor,
        mut launch: impl FnMut(Scan),
    ) {
        let plan = self.plan;
        let locals = if plan.schedule.is_split() { self.empty(&plan.locals()) } else { self.unused() };
        let mut pass = |is_summary: bool, blocks: usize, warpgroups: usize| {
            launch(Scan {
                grid: Grid {
                    dim: CubeDim::new_2d(THREADS, warpgroups as u32),
                    ..self.grid(plan.walks(blocks), bytes)
                },
                geometry: self.scan_geometry(is_summary, blocks),
                ends: EndsLaunch::new(
                    self.state(start),
                    self.state(end),
                    buffer(&locals),
                    buffer(transitions),
                    plan.is_dense(),
                ),
                is_summary,
            });
        };
        if plan.schedule.is_split() {
            let transition_blocks =
                if direction == Direction::Forward { plan.transition_blocks() } else { 0 };
            pass(true, plan.value_blocks + transition_blocks, 1);
        }
        pass(false, plan.value_blocks / warpgroups, warpgroups);
    }

    pub fn geometry(&self) -> GeometryLaunch {
        self.scan_geometry(false, self.plan.value_blocks)
    }

    fn scan_geometry(&self, is_summary: bool, walked_blocks: usize) -> GeometryLaunch {
        let Plan { problem, schedule, key_blocks, value_blocks, .. } = self.plan;
        let time = if problem.sequences.is_packed() { 0 } else { problem.sequences.time };
        let group = problem.value_heads / problem.key_heads;
        let (run, member_step) = match problem.head_mapping {
            HeadMapping::Consecutive => (group, 1),
            HeadMapping::Cyclic => (1, problem.key_heads),
        };
        GeometryLaunch::new(
            buffer(&self.table),
            time as u32,
            schedule.chunks as u32,
            schedule.segments as u32,
            schedule.segment_chunks as u32,
            schedule.rules.interval_chunks as u32,
            problem.value_heads as u32,
            problem.key_heads as u32,
            group as u32,
            run as u32,
            member_step as u32,
            *key_blocks as u32,
            *value_blocks as u32,
            is_summary.into(),
            walked_blocks as u32,
        )
    }

    /// A dense start or final state. An absent one reads as zeros, and ignores writes.
    fn state(&self, state: Option<&CubeTensor>) -> StateBufferLaunch {
        let (keys, values) = (self.plan.problem.key_size as u32, self.plan.problem.value_size as u32);
        let description = self.plan.problem.description();
        let (key_stride, value_stride) =
            if description.is_state_transposed() { (1, keys) } else { (values, 1) };
        // How the scans hold it in registers.
        let values_by_keys = description.form != Form::LowRank;
        match state {
            Some(state) => {
                StateBufferLaunch::new(buffer(state), keys, values, key_stride, value_stride, values_by_keys)
            }
            None => StateBufferLaunch::new(buffer(&self.unused()), 0, 0, 0, 0, values_by_keys),
        }
    }
}
