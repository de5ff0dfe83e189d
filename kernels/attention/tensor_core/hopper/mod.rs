//! Attention on Hopper, for heads of whole tiles in bf16. TMA brings the other side's tokens, and
//! a cube's two warpgroups share them. These kernels have no emulation.

mod forward;
mod key_grads;
mod layout;
mod query_grad;
mod walk;

use burn::tensor::DType;
use burn_cubecl::tensor::CubeTensor;
use cubecl::prelude::*;

use self::{
    layout::{Layout, WARPGROUPS},
    walk::MetLaunch,
};
use crate::{
    attention::{BlocksLaunch, Problem, Side, Tiling, portable::summarise},
    common::{
        Kernel, Spec,
        gpu::cube::{self, processors, required, unpack},
        tile::{
            Engine, LaunchLaunch, SIDE, THREADS,
            arguments::{Grid, buffer, matrix, readable},
        },
    },
    matmul::hopper::Strided,
};

/// A cube of queries takes up to this many heads, so that one's copies arrive while the last is written.
const MOST_ROUNDS: usize = 4;
/// With fewer cubes for each SM, the last ones would leave much of the card idle.
const CUBES_PER_SM: usize = 6;
/// A smaller scale would bring a masked score back into range.
const LEAST_SCALE: f64 = 1e-20;

#[derive(Debug)]
pub struct Attention {
    problem: Problem,
    parts: u32,
}

impl Attention {
    /// `None` if the card, the dtype, the heads or the scale rule these kernels out.
    pub fn new(problem: &Problem, engine: Engine) -> Option<Self> {
        let Problem { size, dtype, scale, .. } = *problem;
        let is_taken = engine == Engine::Wgmma && dtype == DType::BF16 && scale >= LEAST_SCALE;
        (is_taken && size.is_multiple_of(SIDE as usize))
            .then(|| Self { problem: problem.clone(), parts: size as u32 / SIDE })
    }

    /// Also returns the query heads that a cube takes in turn.
    fn grid(&self, beside: &CubeTensor, layout: Layout) -> (Grid, BlocksLaunch, u32) {
        let Problem { spans, query_heads, .. } = &self.problem;
        let tiling = Tiling::of_length(spans, layout.side, (layout.own_blocks * SIDE) as usize, beside);
        let cubes = |rounds: usize| tiling.count * query_heads / rounds;
        let sharing = if self.problem.group() > 1 { self.problem.group() } else { *query_heads };
        let fills = |&rounds: &usize| {
            sharing.is_multiple_of(rounds) && cubes(rounds) >= CUBES_PER_SM * processors(&beside.client)
        };
        let rounds = match layout.side {
            Side::Queries => (1..=MOST_ROUNDS).rfind(fills).unwrap_or(1),
            Side::Keys => self.problem.group(),
        };
        // Neither the scratch buffer nor an absent table is touched.
        let grid = Grid {
            count: cube::grid(&beside.client, cubes(rounds)),
            dim: CubeDim::new_2d(THREADS, WARPGROUPS),
            launch: LaunchLaunch::new(buffer(beside), cubes(rounds) as u32, Engine::Wgmma),
        };
        (grid, tiling.bind(buffer(tiling.table.as_ref().unwrap_or(beside))), rounds as u32)
    }
}

fn met(early: &CubeTensor, late: &CubeTensor) -> MetLaunch {
    let [early, late] = [early, late].map(|tensor| Strided::heads(tensor.clone()).map(SIDE));
    MetLaunch::new(early, late)
}

impl Kernel<CubeTensor> for Attention {
    fn saved(&self) -> Vec<Spec> {
        vec![self.problem.queries(), self.problem.logsumexps()]
    }

    fn forward(&self, inputs: Vec<Option<CubeTensor>>, save: bool) -> Vec<CubeTensor> {
        let (problem, [q, k, v]) = (&self.problem, unpack(inputs).map(required).map(readable));
        let y = problem.spans.result(Side::Queries, &q, &problem.queries());
        let (logsumexps, layout) = (cube::empty(&q, &problem.logsumexps()), Layout::forward(self.parts));
        let (Grid { count, dim, launch }, blocks, rounds) = self.grid(&q, layout);
        // SAFETY: the blocks lie within the tensors, which have the problem's shapes, the plan has checked
        // that the indices fit, TMA keeps within its tensors, and other accesses past a block's tokens are masked.
        unsafe {
            forward::attend::launch_unchecked(
                &q.client,
                count,
                dim,
                launch,
                blocks,
                problem.sizes(),
                met(&k, &v),
                rounds,
                matrix(&q),
                matrix(&y),
                buffer(&logsumexps),
                layout,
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
        let grad = |side| problem.spans.result(side, &q, &problem.spec(side));
        let q_grad = wanted[0].then(|| grad(Side::Queries));
        let summaries = match &q_grad {
            None => summarise(problem, saved, &y_grad),
            Some(q_grad) => {
                let ([y, logsumexps], layout) = (unpack(saved), Layout::query_grad(self.parts));
                let (summaries, y) = (cube::empty(&q, &problem.summaries()), readable(y));
                let (Grid { count, dim, launch }, blocks, rounds) = self.grid(&q, layout);
                // SAFETY: as in `forward`.
                unsafe {
                    query_grad::differentiate_queries::launch_unchecked(
                        &q.client,
                        count,
                        dim,
                        launch,
                        blocks,
                        problem.sizes(),
                        met(&v, &k),
                        rounds,
                        query_grad::OwnLaunch::new(
                            matrix(&q),
                            matrix(&y),
                            matrix(&y_grad),
                            buffer(&logsumexps),
                        ),
                        buffer(&summaries),
                        matrix(q_grad),
                        layout,
                    );
                }
                summaries
            }
        };
        if !wanted[1..].contains(&true) {
            return vec![q_grad, None, None];
        }
        let ([k_grad, v_grad], layout) = ([Side::Keys; 2].map(grad), Layout::key_grads(self.parts));
        let (Grid { count, dim, launch }, blocks, _) = self.grid(&q, layout);
        // SAFETY: as in `forward`.
        unsafe {
            key_grads::differentiate_keys::launch_unchecked(
                &q.client,
                count,
                dim,
                launch,
                blocks,
                problem.sizes(),
                met(&q, &y_grad),
                key_grads::SummariesLaunch::new(buffer(&summaries)),
                key_grads::OwnLaunch::new(matrix(&k), matrix(&v), matrix(&k_grad), matrix(&v_grad)),
                layout,
            );
        }
        vec![q_grad, Some(k_grad), Some(v_grad)]
    }
}
