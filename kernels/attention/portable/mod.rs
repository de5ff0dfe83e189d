//! Attention. One compiled kernel serves every length, number of heads and head size up to a multiple of 64.

mod heads;
mod passes;
mod step;
mod tokens;

use std::{iter::zip, sync::Arc};

use burn::tensor::DType;
use burn_cubecl::{CubeDevice, tensor::CubeTensor};

use self::{heads::Readable, passes::PairLaunch};
use super::{BLOCK, Input, Problem, Side, Tiling};
use crate::common::{
    Kernel, Planned, Spec,
    gpu::{
        baseline::{Launch, element},
        check_dtype,
        cube::{check_fits, empty, required, unpack},
        register_tile::{SIDE, UNITS},
    },
};

const _: () = assert!(BLOCK as usize == SIDE);

pub fn plan(problem: &Problem, device: &CubeDevice) -> Planned<CubeTensor> {
    check_dtype(problem.dtype, device)?;
    problem.check_fits(device)?;
    let attention = Attention(problem.clone());
    if problem.is_step() {
        check_fits(device, "the segments' sums", &attention.partials(), 1)?;
    }
    Ok(Arc::new(attention))
}

#[derive(Debug)]
struct Attention(Problem);

impl Attention {
    fn parts(&self) -> usize {
        self.0.size.div_ceil(SIDE)
    }

    /// A step's `[queries, segments, results of a segment]`.
    fn partials(&self) -> Spec {
        let longest = self.0.spans.keys.longest().max(1);
        let segments = longest.div_ceil(BLOCK as usize).min(step::MOST_SEGMENTS as usize);
        Spec::new(
            [self.0.cubes(Side::Queries).max(1), segments, self.0.size + step::TAIL as usize],
            DType::F32,
        )
    }

    fn attend(&self, tiling: &Tiling, [q, k, v]: &[Readable; 3], [y, logsumexps]: [&CubeTensor; 2]) {
        let launch = Launch::new(y, self.0.cubes(Side::Queries), UNITS, passes::SHARED_BYTES);
        // SAFETY: the blocks lie within the tensors, which have the problem's shapes, and every access
        // past a block's tokens or a head's size is clamped or skipped.
        unsafe {
            passes::attend::launch_unchecked(
                &launch.client,
                launch.grid(),
                launch.dim(),
                tiling.bind(launch.bind_optional(tiling.table.as_ref())),
                self.0.sizes(),
                q.bind(&launch),
                k.bind(&launch),
                v.bind(&launch),
                launch.bind(y),
                launch.bind(logsumexps),
                self.parts(),
                element(y.dtype),
            );
        }
    }

    fn step(&self, tiling: &Tiling, [q, k, v]: &[Readable; 3], [y, logsumexps]: [&CubeTensor; 2]) {
        let (problem, partials) = (&self.0, empty(y, &self.partials()));
        let segments = partials.meta.shape()[1];
        let cubes = tiling.count * segments * problem.key_heads * problem.group().div_ceil(4);
        let launch = Launch::new(y, cubes, step::UNITS, step::SHARED_BYTES);
        // SAFETY: as in `attend`, and `partials` has a slot for each segment of each query.
        unsafe {
            step::attend_to_segment::launch_unchecked(
                &launch.client,
                launch.grid(),
                launch.dim(),
                tiling.bind(launch.bind_optional(tiling.table.as_ref())),
                problem.sizes(),
                q.bind(&launch),
                k.bind(&launch),
                v.bind(&launch),
                launch.bind(&partials),
                segments as u32,
                element(y.dtype),
            );
        }
        let launch = Launch::new(y, problem.cubes(Side::Queries), step::UNITS, 0);
        // SAFETY: as above.
        unsafe {
            step::join_segments::launch_unchecked(
                &launch.client,
                launch.grid(),
                launch.dim(),
                tiling.bind(launch.bind_optional(tiling.table.as_ref())),
                problem.sizes(),
                launch.bind(&partials),
                launch.bind(y),
                launch.bind(logsumexps),
                segments as u32,
                element(y.dtype),
            );
        }
    }
}

/// See [`Problem::summaries`].
pub fn summarise(problem: &Problem, saved: Vec<CubeTensor>, y_grad: &CubeTensor) -> CubeTensor {
    let ([y, logsumexps], summaries) = (unpack(saved), empty(y_grad, &problem.summaries()));
    let rows = problem.logsumexps().elements();
    let cubes = rows.div_ceil(UNITS / passes::LANES as usize);
    let launch = Launch::new(y_grad, cubes, UNITS, UNITS * size_of::<f32>());
    // SAFETY: each tensor has a row for each token and query head.
    unsafe {
        passes::summarise::launch_unchecked(
            &launch.client,
            launch.grid(),
            launch.dim(),
            Readable::new(y).bind(&launch),
            Readable::new(y_grad.clone()).bind(&launch),
            launch.bind(&logsumexps),
            launch.bind(&summaries),
            rows as u32,
            problem.query_heads as u32,
            element(problem.dtype),
        );
    }
    summaries
}

impl Kernel<CubeTensor> for Attention {
    fn saved(&self) -> Vec<Spec> {
        vec![self.0.queries(), self.0.logsumexps()]
    }

    fn forward(&self, inputs: Vec<Option<CubeTensor>>, save: bool) -> Vec<CubeTensor> {
        let (problem, inputs) = (&self.0, unpack(inputs).map(required).map(Readable::new));
        let y = problem.spans.result(Side::Queries, &inputs[0].tensor, &problem.queries());
        let (tiling, logsumexps) =
            (Tiling::new(&problem.spans, Side::Queries, &y), empty(&y, &problem.logsumexps()));
        let launch = if problem.is_step() { Self::step } else { Self::attend };
        launch(self, &tiling, &inputs, [&y, &logsumexps]);
        if save { vec![y.clone(), y, logsumexps] } else { vec![y] }
    }

    fn backward(
        &self,
        inputs: Vec<Option<CubeTensor>>,
        saved: Vec<CubeTensor>,
        output_grads: Vec<Option<CubeTensor>>,
        wanted: &[bool],
    ) -> Vec<Option<CubeTensor>> {
        let (problem, [q, k, v]) = (&self.0, unpack(inputs).map(required).map(Readable::new));
        let [y_grad] = unpack(output_grads).map(required).map(Readable::new);
        let summaries = summarise(problem, saved, &y_grad.tensor);
        let grad = |input: Input| {
            let (side, tiling) = (input.side(), Tiling::new(&problem.spans, input.side(), &summaries));
            let grad = problem.spans.result(side, &summaries, &problem.spec(side));
            let launch = Launch::new(&grad, problem.cubes(side), UNITS, passes::SHARED_BYTES);
            let mut pairs = [[&q, &y_grad], [&k, &v]];
            pairs.rotate_left((side == Side::Keys).into());
            let [owners, others] =
                pairs.map(|[scored, weighted]| PairLaunch::new(scored.bind(&launch), weighted.bind(&launch)));
            // SAFETY: as in `attend`.
            unsafe {
                passes::differentiate::launch_unchecked(
                    &launch.client,
                    launch.grid(),
                    launch.dim(),
                    tiling.bind(launch.bind_optional(tiling.table.as_ref())),
                    problem.sizes(),
                    owners,
                    others,
                    launch.bind(&summaries),
                    launch.bind(&grad),
                    input,
                    self.parts(),
                    element(grad.dtype),
                );
            }
            grad
        };
        zip(Input::ALL, wanted).map(|(input, wanted)| wanted.then(|| grad(input))).collect()
    }
}
