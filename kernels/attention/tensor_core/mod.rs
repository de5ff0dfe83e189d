//! Attention as products of tiles, with a cube for each block of each head.

mod passes;

use std::{iter::zip, sync::Arc};

use burn::tensor::DType;
use burn_cubecl::{CubeDevice, tensor::CubeTensor};
use cubecl::prelude::CubeDim;

use self::passes::{Gradient, OperandsLaunch, bytes};
use super::{
    launcher::{Grid, buffer, matrix, readable},
    plan::engine,
};
use crate::kernels::{
    Kernel, Planned, Spec,
    attention::{BLOCK, BlocksLaunch, Input, Problem, Side, Tiling},
    cube::{self, required, unpack},
    portable::attention::summarise,
    tile::{Engine, GRANULE, LaunchLaunch, SIDE, Space, THREADS},
};

const _: () = assert!(BLOCK == SIDE);

/// With `emulate`, the products are plain f32 loops, which any device can run.
pub fn plan(problem: &Problem, device: &CubeDevice, emulate: bool) -> Planned<CubeTensor> {
    let ((engine, shared_bytes), size) = (engine(problem.dtype, device, emulate)?, problem.size);
    if !size.is_multiple_of(GRANULE) {
        return Err(format!("it needs a head size that is a multiple of {GRANULE}, not {size}"));
    }
    let parts = (size as u32).div_ceil(SIDE);
    // The emulation takes the largest heads as Ada does, so that it covers both ways.
    let is_cramped = if emulate { parts > 3 } else { bytes(2, parts) > shared_bytes };
    let attention = Attention { problem: problem.clone(), engine, parts, is_cramped };
    let needed = bytes(Gradient { input: Input::Keys, is_cramped }.own_tensors(), parts);
    if needed > shared_bytes {
        return Err(format!(
            "heads of size {size} need {needed} bytes of shared memory, but the device has {shared_bytes}"
        ));
    }
    problem.check_fits(device)?;
    for side in [Side::Queries, Side::Keys] {
        cube::check_fits(device, "the emulation's scratch space", &attention.scratch(side, needed), 1)?;
    }
    Ok(Arc::new(attention))
}

#[derive(Debug)]
struct Attention {
    problem: Problem,
    engine: Engine,
    /// The tiles that a head's channels take.
    parts: u32,
    is_cramped: bool,
}

impl Attention {
    fn scratch(&self, side: Side, bytes: u32) -> Spec {
        let dims = [self.problem.cubes(side).max(1), Space::scratch_len(bytes) as usize];
        Spec::new(if self.engine.is_hardware() { [1, 1] } else { dims }, DType::F32)
    }

    fn grid(&self, beside: &CubeTensor, side: Side, bytes: u32) -> (Grid, BlocksLaunch) {
        let (cubes, tiling) = (self.problem.cubes(side), Tiling::new(&self.problem.spans, side, beside));
        let table = tiling.table.clone().unwrap_or_else(|| cube::empty(beside, &Spec::new([1], DType::U32)));
        let scratch = cube::empty(beside, &self.scratch(side, bytes));
        let grid = Grid {
            count: cube::grid(&beside.client, cubes),
            dim: CubeDim::new_1d(THREADS),
            launch: LaunchLaunch::new(buffer(&scratch), cubes as u32, self.engine),
        };
        (grid, tiling.bind(buffer(&table)))
    }
}

impl Kernel<CubeTensor> for Attention {
    fn saved(&self) -> Vec<Spec> {
        vec![self.problem.queries(), self.problem.log_totals()]
    }

    fn forward(&self, inputs: Vec<Option<CubeTensor>>, save: bool) -> Vec<CubeTensor> {
        let (problem, [q, k, v]) = (&self.problem, unpack(inputs).map(required).map(readable));
        let y = problem.spans.result(Side::Queries, &q, &problem.queries());
        let log_totals = cube::empty(&q, &problem.log_totals());
        let (Grid { count, dim, launch }, blocks) = self.grid(&q, Side::Queries, bytes(1, self.parts));
        // SAFETY: the blocks lie within the tensors, which have the problem's shapes, the plan has checked
        // that the indices fit, and accesses past a block's tokens or a head's size are masked.
        unsafe {
            passes::attend::launch_unchecked(
                &q.client,
                count,
                dim,
                launch,
                blocks,
                problem.sizes(),
                matrix(&q),
                matrix(&k),
                matrix(&v),
                matrix(&y),
                buffer(&log_totals),
                self.parts,
            );
        }
        if save { vec![y.clone(), y, log_totals] } else { vec![y] }
    }

    fn backward(
        &self,
        inputs: Vec<Option<CubeTensor>>,
        saved: Vec<CubeTensor>,
        output_grads: Vec<Option<CubeTensor>>,
        wanted: &[bool],
    ) -> Vec<Option<CubeTensor>> {
        let (problem, [q, k, v]) = (&self.problem, unpack(inputs).map(required).map(readable));
        let [y_grad] = unpack(output_grads).map(required).map(readable);
        let summaries = summarise(problem, saved, &y_grad);
        let grad = |input: Input| {
            let gradient = Gradient { input, is_cramped: self.is_cramped };
            let (side, bytes) = (input.side(), bytes(gradient.own_tensors(), self.parts));
            let grad = problem.spans.result(side, &q, &problem.spec(side));
            let (Grid { count, dim, launch }, blocks) = self.grid(&q, side, bytes);
            let mut pairs = [[&q, &y_grad], [&k, &v]];
            pairs.rotate_left((side == Side::Keys).into());
            pairs[1].rotate_left((input != Input::Values).into());
            let [[own_scored, own_weighted], [early, late]] = pairs.map(|pair| pair.map(matrix));
            // SAFETY: as in `forward`.
            unsafe {
                passes::differentiate::launch_unchecked(
                    &q.client,
                    count,
                    dim,
                    launch,
                    blocks,
                    problem.sizes(),
                    OperandsLaunch::new(own_scored, own_weighted, early, late),
                    buffer(&summaries),
                    matrix(&grad),
                    gradient,
                    self.parts,
                );
            }
            grad
        };
        zip(Input::ALL, wanted).map(|(input, wanted)| wanted.then(|| grad(input))).collect()
    }
}
