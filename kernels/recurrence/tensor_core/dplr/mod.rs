//! A decay for each key channel, with a rank-one correction: RWKV-7's recurrence.

mod backward;
mod fused;
mod gradients;
mod prepare;
mod scan;
mod steep;
mod vectors;

use burn::tensor::DType;
use burn_cubecl::tensor::CubeTensor;
use cubecl::prelude::*;

use self::{
    backward::Backward,
    steep::SteepLaunch,
    vectors::{ScaledLaunch, VectorsLaunch},
};
use super::common::{
    launcher::{Direction, Launcher, Scan},
    plan::Plan,
};
use crate::{
    common::{
        Kernel, Spec,
        gpu::{
            cube::{required, unpack},
            dense::contiguous,
        },
        tile::{
            SIDE, VECTOR16_LEN,
            arguments::{Grid, buffer, floats, matrix, readable, tiles},
        },
    },
    recurrence::Role,
};

/// Those of what these kernels call `r`, `w`, `k`, `v`, `a`, `b` and the start state.
const ROLES: [Role; 7] =
    [Role::Query, Role::LogDecay, Role::Key, Role::Value, Role::Probe, Role::Correction, Role::State];

#[derive(Debug)]
pub struct VectorDecay {
    plan: Plan,
    layout: scan::Layout,
    /// Whether no declared bound rules out [`steep`] chunks.
    may_be_steep: bool,
    /// Whether both passes are [`fused`], and so need no scaled vectors in memory.
    is_fused: bool,
}

/// What the scans read of [`prepare::Outputs`].
struct Prepared {
    /// The fields of [`vectors::Scaled`].
    scaled: [CubeTensor; SCALED_TENSORS],
    inverses: CubeTensor,
    decays: CubeTensor,
    steep_flags: CubeTensor,
    steep_scores: CubeTensor,
}

const SCALED_TENSORS: usize = 3;
const PREPARED_TENSORS: usize = SCALED_TENSORS + 4;

impl Prepared {
    fn new(tensors: Vec<CubeTensor>) -> Self {
        let [readers, b, k, inverses, decays, steep_flags, steep_scores] = unpack(tensors);
        Self { scaled: [readers, b, k], inverses, decays, steep_flags, steep_scores }
    }

    fn into_tensors(self) -> impl Iterator<Item = CubeTensor> {
        self.scaled.into_iter().chain([self.inverses, self.decays, self.steep_flags, self.steep_scores])
    }

    fn scaled(&self) -> ScaledLaunch {
        let [readers, b, k] = self.scaled.each_ref().map(tiles);
        ScaledLaunch::new(readers, b, k)
    }
}

/// Stands in for a tensor that is not needed.
fn placeholder(spec: &Spec) -> Spec {
    Spec::new([VECTOR16_LEN], spec.dtype)
}

/// A head's `count` of blocks. If it `is_narrow`, the compiler sees that to be 1 and drops the loop,
/// which saves registers at RWKV-7's usual head size.
#[cube]
fn blocks(count: u32, #[comptime] is_narrow: bool) -> u32 {
    if is_narrow { 1u32.runtime() } else { count }
}

fn vectors([r, w, k, a, b]: &[CubeTensor; 5]) -> VectorsLaunch {
    VectorsLaunch::new(matrix(r), floats(w), matrix(k), matrix(a), matrix(b))
}

/// Whether a fused cube for each row and head keeps four fifths of the device busy. With less, stages
/// that run in parallel over time beat it. Lengths play no part, so a new one compiles nothing.
fn fills_device(plan: &Plan) -> bool {
    let cubes = plan.problem.sequences.batch * plan.problem.value_heads;
    let fit_in_pairs = plan.has_smem(2 * fused::BYTES);
    fit_in_pairs && 5 * cubes >= 4 * cubes.next_multiple_of(plan.parallel_cubes)
}

impl VectorDecay {
    pub fn new(plan: Plan) -> Result<Self, String> {
        let min_log_decay = plan.problem.operation.options().min_log_decay;
        let may_be_steep =
            min_log_decay.is_none_or(|bound| bound * f64::from(SIDE) < f64::from(steep::LEAST_SUM));
        let layout = |stages| scan::Layout { key_blocks: plan.key_blocks as u32, stages };
        let layout = layout(plan.stages(|stages| layout(stages).bytes()));
        plan.check_scan_smem(layout.bytes())?;
        plan.check_smem(plan.items() * plan.key_blocks, steep::gradients::BYTES)?;
        let problem = &plan.problem;
        plan.check_floats(
            "`w`",
            &Spec::new([problem.sequences.tokens(), problem.key_heads, problem.key_size], DType::F32),
            2,
        )?;
        let is_fused = !may_be_steep
            && [plan.key_blocks, plan.value_blocks] == [1, 1]
            && fills_device(&plan)
            && plan.check_scan_smem(fused::BYTES).is_ok();
        let kernel = Self { plan, layout, may_be_steep, is_fused };
        let [readers, .., steep_scores] = kernel.prepared();
        kernel.plan.check_tiles("the scaled vectors", &readers)?;
        kernel.plan.check_tiles("the scores", &steep_scores)?;
        Ok(kernel)
    }

    /// The fields of [`Prepared`].
    fn prepared(&self) -> [Spec; PREPARED_TENSORS] {
        let plan = &self.plan;
        let if_steep = |spec: Spec| if self.may_be_steep { spec } else { placeholder(&spec) };
        let if_staged = |spec: Spec| if self.is_fused { placeholder(&spec) } else { spec };
        [
            if_staged(plan.tiles(2 * plan.key_blocks)),
            if_staged(plan.tiles(plan.key_blocks)),
            if_staged(plan.tiles(plan.key_blocks)),
            plan.tiles(1),
            plan.vectors(plan.key_blocks),
            if_steep(Spec::new([plan.items().max(1)], DType::F32)),
            if_steep(plan.tiles(steep::SCORES as usize)),
        ]
    }

    /// See [`blocks`]. The emulation would gain nothing but another kernel to compile.
    fn is_narrow(&self, blocks: usize) -> bool {
        blocks == 1 && self.plan.engine.rounds()
    }

    fn steep(&self, flags: &CubeTensor, scores: &CubeTensor) -> SteepLaunch {
        SteepLaunch::new(self.may_be_steep.into(), buffer(flags), buffer(scores))
    }

    fn prepare(&self, on: &Launcher, inputs: &[CubeTensor; 5], prepared: &Prepared) {
        let outputs = || {
            let steep = self.steep(&prepared.steep_flags, &prepared.steep_scores);
            prepare::OutputsLaunch::new(
                prepared.scaled(),
                tiles(&prepared.inverses),
                buffer(&prepared.decays),
                steep,
            )
        };
        let Grid { count, dim, launch } = on.grid(self.plan.items(), prepare::BYTES);
        // SAFETY: every buffer has the size that the geometry implies, the plan has checked that
        // the indices fit, and accesses past a chunk's tokens or a head's size are masked.
        unsafe {
            prepare::prepare::launch_unchecked(
                on.client(),
                count,
                dim,
                launch,
                on.geometry(),
                vectors(inputs),
                outputs(),
                self.is_narrow(self.plan.key_blocks),
            );
        }
        if self.may_be_steep {
            let Grid { count, dim, launch } = on.grid(self.plan.items(), steep::prepare::BYTES);
            // SAFETY: as above.
            unsafe {
                steep::prepare::prepare_steep::launch_unchecked(
                    on.client(),
                    count,
                    dim,
                    launch,
                    on.geometry(),
                    vectors(inputs),
                    outputs(),
                );
            }
        }
    }

    fn scan_inputs(&self, prepared: &Prepared, values: &CubeTensor) -> scan::InputsLaunch {
        scan::InputsLaunch::new(
            prepared.scaled(),
            tiles(&prepared.inverses),
            buffer(&prepared.decays),
            self.steep(&prepared.steep_flags, &prepared.steep_scores),
            matrix(values),
            self.layout,
        )
    }
}

impl Kernel<CubeTensor> for VectorDecay {
    /// The fields of [`Prepared`], each chunk's start state and corrections, and the segments' transitions.
    fn saved(&self) -> Vec<Spec> {
        let plan = &self.plan;
        let scanned = [plan.states(), plan.tiles(plan.value_blocks), plan.transitions()];
        self.prepared().into_iter().chain(scanned).collect()
    }

    fn forward(&self, inputs: Vec<Option<CubeTensor>>, save: bool) -> Vec<CubeTensor> {
        let [r, w, k, v, a, b, start] = self.plan.problem.description().by_role(inputs, ROLES);
        let [r, k, v, a, b] = [r, k, v, a, b].map(required).map(readable);
        let (w, start) = (contiguous(required(w)), start.map(contiguous));
        let (plan, on) = (&self.plan, Launcher::new(&self.plan, &r));
        let inputs = [r, w, k, a, b];
        let prepared = Prepared::new(self.prepared().iter().map(|spec| on.empty(spec)).collect());
        if !self.is_fused {
            self.prepare(&on, &inputs, &prepared);
        }

        let [states, corrections, transitions] = unpack(self.saved().split_off(PREPARED_TENSORS));
        let [states, corrections] =
            [states, corrections].map(|spec| if save { on.empty(&spec) } else { on.unused() });
        let (output, end) = (on.per_token(&plan.problem.output()), on.empty(&plan.problem.state()));
        let transitions = on.empty(&transitions);
        let ends = [start.as_ref(), Some(&end)];
        let bytes = if self.is_fused { fused::forward::BYTES } else { self.layout.bytes() };
        on.scan(Direction::Forward, bytes, 1, ends, &transitions, |scan| {
            let Scan { grid: Grid { count, dim, launch }, geometry, ends, is_summary } = scan;
            let save = u32::from(save && !is_summary);
            // SAFETY: as in `prepare`, and the saved buffers are only written when they are real.
            unsafe {
                if self.is_fused {
                    fused::forward::fused_forward::launch_unchecked(
                        on.client(),
                        count,
                        dim,
                        launch,
                        geometry,
                        ends,
                        fused::forward::InputsLaunch::new(vectors(&inputs), matrix(&v)),
                        save,
                        matrix(&output),
                        fused::SavedLaunch::new(
                            tiles(&prepared.inverses),
                            tiles(&states),
                            tiles(&corrections),
                        ),
                        buffer(&prepared.decays),
                    );
                } else {
                    scan::forward::launch_unchecked(
                        on.client(),
                        count,
                        dim,
                        launch,
                        geometry,
                        ends,
                        self.scan_inputs(&prepared, &v),
                        save,
                        matrix(&output),
                        tiles(&states),
                        tiles(&corrections),
                    );
                }
            }
        });
        let mut results = vec![output, end];
        if save {
            results.extend(prepared.into_tensors().chain([states, corrections, transitions]));
        }
        results
    }

    fn backward(
        &self,
        inputs: Vec<Option<CubeTensor>>,
        mut saved: Vec<CubeTensor>,
        output_grads: Vec<Option<CubeTensor>>,
        _wanted: &[bool],
    ) -> Vec<Option<CubeTensor>> {
        let [r, w, k, v, a, b, start] = self.plan.problem.description().by_role(inputs, ROLES);
        let [r, k, v, a, b] = [r, k, v, a, b].map(required).map(readable);
        let w = contiguous(required(w));
        let (problem, on) = (&self.plan.problem, Launcher::new(&self.plan, &r));
        let [states, corrections, transitions] = unpack(saved.split_off(PREPARED_TENSORS));
        let [output_grad, end_grad] = unpack(output_grads);
        let backward = Backward {
            kernel: self,
            vectors: [r, w, k, a, b],
            values: v,
            states,
            corrections,
            transitions,
            output_grad: output_grad.map_or_else(|| on.zeros(&problem.output()), readable),
            end_grad: end_grad.map(contiguous),
            start_grad: start.map(|_| on.empty(&problem.state())),
            on,
        };
        let ([r, w, k, a, b], v) = backward.run(Prepared::new(saved));
        let [r, w, k, v, a, b] = [r, w, k, v, a, b].map(Some);
        problem.description().in_input_order(ROLES, [r, w, k, v, a, b, backward.start_grad])
    }
}
