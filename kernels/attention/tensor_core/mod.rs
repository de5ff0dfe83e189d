//! Attention as products of tiles, with a cube for each block of each head.

#[cfg(feature = "cuda")]
mod hopper;
mod keys_and_values;
mod passes;
mod task;

use std::{iter::zip, sync::Arc};

use burn::{backend::ops::FloatTensorOps, tensor::DType};
use burn_cubecl::{CubeBackend, CubeDevice, tensor::CubeTensor};
use cubecl::prelude::CubeDim;

use self::passes::{Gradient, OperandsLaunch, bytes};
use super::{BLOCK, BlocksLaunch, Input, Problem, Side, Tiling, portable::summarise};
use crate::common::{
    Kernel, Planned, Spec,
    gpu::cube::{self, required, unpack},
    tile::{
        Engine, LaunchLaunch, SIDE, THREADS, VECTOR16_LEN,
        arguments::{Grid, buffer, matrix, readable},
        engine,
    },
};

const _: () = assert!(BLOCK == SIDE);

/// With `emulate`, the products are plain f32 loops, which any device can run.
pub fn plan(problem: &Problem, device: &CubeDevice, emulate: bool) -> Planned<CubeTensor> {
    let ((engine, shared_bytes), size) = (engine(problem.dtype, device, emulate)?, problem.size);
    if !size.is_multiple_of(VECTOR16_LEN) {
        return Err(format!("it needs a head size that is a multiple of {VECTOR16_LEN}, not {size}"));
    }
    #[cfg(feature = "cuda")]
    if let Some(attention) = hopper::Attention::new(problem, engine) {
        return problem.check_fits(device).map(|()| Arc::new(attention) as _);
    }
    let parts = (size as u32).div_ceil(SIDE);
    // The emulation takes the largest heads as Ada does, so that it covers both ways.
    let is_cramped = if emulate { parts > 3 } else { bytes(2, parts) > shared_bytes };
    let mut attention = Attention {
        problem: problem.clone(),
        engine,
        parts,
        is_cramped,
        query_members: 1,
        joins_keys: false,
    };
    let needed = attention.gradient(Input::Keys).bytes(parts);
    if needed > shared_bytes {
        return Err(format!(
            "heads of size {size} need {needed} bytes of shared memory, but the device has {shared_bytes}"
        ));
    }
    problem.check_fits(device)?;
    for side in [Side::Queries, Side::Keys] {
        cube::check_fits(device, "the emulation's scratch space", &attention.scratch(side, needed), 1)?;
    }
    // Two warpgroups of a cube can share its copies.
    let fits = |side, bytes| {
        let scratch = attention.scratch(side, bytes);
        engine.shares_tiles()
            && !is_cramped
            && bytes <= shared_bytes
            && cube::check_fits(device, "the scratch", &scratch, 1).is_ok()
    };
    let pairs_heads = problem.group().is_multiple_of(2) && fits(Side::Queries, bytes(4, parts));
    // With small heads, separate walks are faster, since more cubes then fit on a multiprocessor.
    let joins_keys = parts > 2
        && fits(Side::Keys, keys_and_values::bytes(parts))
        && cube::check_fits(device, "the gradients", &attention.joined_grads(), 1).is_ok();
    (attention.query_members, attention.joins_keys) = (if pairs_heads { 2 } else { 1 }, joins_keys);
    Ok(Arc::new(attention))
}

#[derive(Debug)]
struct Attention {
    problem: Problem,
    engine: Engine,
    /// The tiles that a head's channels take.
    parts: u32,
    is_cramped: bool,
    /// See [`Gradient::members`].
    query_members: u32,
    /// Whether one walk finds the gradients of both the keys and the values.
    joins_keys: bool,
}

impl Attention {
    fn gradient(&self, input: Input) -> Gradient {
        let members = if input == Input::Queries { self.query_members } else { 1 };
        Gradient { input, is_cramped: self.is_cramped, members }
    }

    /// The values' gradient and then the keys'.
    fn joined_grads(&self) -> Spec {
        let mut spec = self.problem.keys();
        spec.shape[0] *= 2;
        spec
    }

    /// Returns the gradients of the keys and of the values.
    fn differentiate_both(
        &self,
        [q, k, v, y_grad]: [&CubeTensor; 4],
        summaries: &CubeTensor,
    ) -> [CubeTensor; 2] {
        let (problem, keys) = (&self.problem, &self.problem.spans.keys);
        let grads = problem.spans.result(Side::Keys, q, &self.joined_grads());
        let (Grid { count, launch, .. }, blocks) =
            self.grid(q, Side::Keys, keys_and_values::bytes(self.parts), 1);
        // SAFETY: as in `forward`, and `grads` has two rows for each key.
        unsafe {
            keys_and_values::differentiate_both::launch_unchecked(
                &q.client,
                count,
                CubeDim::new_2d(THREADS, keys_and_values::WARPGROUPS),
                launch,
                blocks,
                problem.sizes(),
                keys_and_values::OperandsLaunch::new(matrix(q), matrix(k), matrix(v), matrix(y_grad)),
                buffer(summaries),
                matrix(&grads),
                keys.tokens() as u32,
                self.parts,
            );
        }
        [keys.batch, 0]
            .map(|first| CubeBackend::float_slice(grads.clone(), &[(first..first + keys.batch).into()]))
    }

    fn scratch(&self, side: Side, bytes: u32) -> Spec {
        self.engine.scratch(self.problem.cubes(side), bytes)
    }

    fn grid(&self, beside: &CubeTensor, side: Side, bytes: u32, members: u32) -> (Grid, BlocksLaunch) {
        let (cubes, tiling) =
            (self.problem.cubes(side) / members as usize, Tiling::new(&self.problem.spans, side, beside));
        let table = tiling.table.clone().unwrap_or_else(|| cube::empty(beside, &Spec::new([1], DType::U32)));
        let scratch = cube::empty(beside, &self.scratch(side, bytes));
        let grid = Grid {
            count: cube::grid(&beside.client, cubes),
            dim: CubeDim::new_2d(THREADS, members),
            launch: LaunchLaunch::new(buffer(&scratch), cubes as u32, self.engine),
        };
        (grid, tiling.bind(buffer(&table)))
    }
}

impl Kernel<CubeTensor> for Attention {
    fn saved(&self) -> Vec<Spec> {
        vec![self.problem.queries(), self.problem.logsumexps()]
    }

    fn forward(&self, inputs: Vec<Option<CubeTensor>>, save: bool) -> Vec<CubeTensor> {
        let (problem, [q, k, v]) = (&self.problem, unpack(inputs).map(required).map(readable));
        let y = problem.spans.result(Side::Queries, &q, &problem.queries());
        let logsumexps = cube::empty(&q, &problem.logsumexps());
        let (Grid { count, dim, launch }, blocks) = self.grid(&q, Side::Queries, bytes(1, self.parts), 1);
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
                buffer(&logsumexps),
                self.parts,
            );
        }
        if save { vec![y.clone(), y, logsumexps] } else { vec![y] }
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
            let (gradient, side) = (self.gradient(input), input.side());
            let grad = problem.spans.result(side, &q, &problem.spec(side));
            let (Grid { count, dim, launch }, blocks) =
                self.grid(&q, side, gradient.bytes(self.parts), gradient.members);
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
        if self.joins_keys && wanted[1] && wanted[2] {
            let both = self.differentiate_both([&q, &k, &v, &y_grad], &summaries);
            return [wanted[0].then(|| grad(Input::Queries))].into_iter().chain(both.map(Some)).collect();
        }
        zip(Input::ALL, wanted).map(|(input, wanted)| wanted.then(|| grad(input))).collect()
    }
}
