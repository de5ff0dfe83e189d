//! The delta rule with a decay for each key channel: Kimi Delta Attention.

mod gradients;
mod pairs;
mod prepare;
mod prepared;
mod scan;

use burn::tensor::DType;
use burn_cubecl::tensor::CubeTensor;

use self::prepared::{DECAYED, DECAYS, PAIR_TILES, TilesLaunch};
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
            SIDE, THREADS,
            arguments::{Grid, buffer, floats, matrix, readable, tiles},
        },
    },
    recurrence::{InputShape, Problem, Role},
};

/// Those of `q`, `k`, `v`, `g`, `beta` and the start state.
const ROLES: [Role; 6] = [Role::Query, Role::Key, Role::Value, Role::LogDecay, Role::Strength, Role::State];
/// The gates are fetched at once, with sixteen threads for each vector.
const MOST_KEY_BLOCKS: u32 = THREADS / 16 - DECAYS;

#[derive(Debug)]
pub struct ChannelDelta {
    plan: Plan,
    layout: scan::Layout,
    scale: f32,
    /// 0 when queries and keys are not normalised.
    epsilon: f32,
}

/// What [`prepare`] writes.
struct Prepared {
    gates: CubeTensor,
    decayed: CubeTensor,
    pairs: CubeTensor,
}

impl Prepared {
    fn tiles(&self) -> TilesLaunch {
        TilesLaunch::new(tiles(&self.decayed), tiles(&self.pairs))
    }

    fn scan_inputs(&self, values: &CubeTensor, layout: scan::Layout) -> scan::InputsLaunch {
        scan::InputsLaunch::new(matrix(values), buffer(&self.gates), self.tiles(), layout)
    }
}

fn keys([q, k, g]: &[CubeTensor; 3]) -> pairs::KeysLaunch {
    pairs::KeysLaunch::new(matrix(q), matrix(k), floats(g))
}

fn readable_keys(inputs: [Option<CubeTensor>; 3]) -> [CubeTensor; 3] {
    let [q, k, g] = inputs.map(required);
    [readable(q), readable(k), contiguous(g)]
}

impl ChannelDelta {
    pub fn new(plan: Plan) -> Result<Self, String> {
        let (problem @ Problem { key_heads, value_heads, key_size, .. }, key_blocks) =
            (&plan.problem, plan.key_blocks as u32);
        if key_heads != value_heads {
            return Err(format!(
                "it needs as many key heads as value heads, not {key_heads} and {value_heads}"
            ));
        }
        if key_blocks > MOST_KEY_BLOCKS {
            return Err(format!("it needs keys of size at most {}, not {key_size}", MOST_KEY_BLOCKS * SIDE));
        }
        let layout = scan::Layout { key_blocks, is_summary: false };
        plan.check_scan_smem(layout.bytes())?;
        plan.check_smem(plan.items(), gradients::bytes(key_blocks).max(prepare::BYTES))?;
        plan.check_floats("`g`", &Spec::new(problem.dims(InputShape::Key), DType::F32), 2)?;
        let options = problem.operation.options();
        let (scale, epsilon) = (options.scale as f32, options.l2_norm_epsilon.unwrap_or(0.0) as f32);
        let kernel = Self { plan, layout, scale, epsilon };
        let [gates, decayed, ..] = unpack::<_, 6>(kernel.saved());
        kernel.plan.check_floats("the gates' vectors", &gates, 1)?;
        kernel.plan.check_tiles("the decayed vectors", &decayed)?;
        Ok(kernel)
    }
}

impl Kernel<CubeTensor> for ChannelDelta {
    /// The fields of [`Prepared`], the segments' transitions, and each chunk's start state and errors.
    fn saved(&self) -> Vec<Spec> {
        let plan = &self.plan;
        vec![
            plan.vectors(DECAYS as usize + plan.key_blocks),
            plan.tiles(DECAYED as usize * plan.key_blocks),
            plan.tiles(PAIR_TILES as usize),
            plan.transitions(),
            plan.states(),
            plan.tiles(plan.value_blocks),
        ]
    }

    /// The errors stand for the values.
    fn keeps(&self, input: usize) -> bool {
        input != self.plan.problem.description().index(Role::Value)
    }

    fn forward(&self, inputs: Vec<Option<CubeTensor>>, save: bool) -> Vec<CubeTensor> {
        let plan = &self.plan;
        let [q, k, v, g, beta, start] = plan.problem.description().by_role(inputs, ROLES);
        let (inputs, v) = (readable_keys([q, k, g]), readable(required(v)));
        let (beta, start) = (contiguous(required(beta)), start.map(contiguous));
        let on = Launcher::new(plan, &v);
        let [gates, decayed, pairs, transitions, states, errors] = unpack(self.saved());
        let [gates, decayed, pairs, transitions] =
            [gates, decayed, pairs, transitions].map(|spec| on.empty(&spec));
        let [states, errors] = [states, errors].map(|spec| if save { on.empty(&spec) } else { on.unused() });
        let prepared = Prepared { gates, decayed, pairs };

        let Grid { count, dim, launch } = on.grid(plan.items(), prepare::BYTES);
        // SAFETY: every buffer has the size that the geometry implies, the plan has checked that
        // the indices fit, and accesses past a chunk's tokens or a head's size are masked.
        unsafe {
            prepare::prepare::launch_unchecked(
                on.client(),
                count,
                dim,
                launch,
                on.geometry(),
                keys(&inputs),
                buffer(&beta),
                self.scale,
                self.epsilon,
                buffer(&prepared.gates),
                prepared.tiles(),
            );
        }
        let (output, end) = (on.per_token(&plan.problem.output()), on.empty(&plan.problem.state()));
        on.scan(
            Direction::Forward,
            self.layout.bytes(),
            1,
            [start.as_ref(), Some(&end)],
            &transitions,
            |scan| {
                let Scan { grid: Grid { count, dim, launch }, geometry, ends, is_summary } = scan;
                // SAFETY: as above, and the saved buffers are only written when they are real.
                unsafe {
                    scan::forward::launch_unchecked(
                        on.client(),
                        count,
                        dim,
                        launch,
                        geometry,
                        ends,
                        prepared.scan_inputs(&v, scan::Layout { is_summary, ..self.layout }),
                        save.into(),
                        matrix(&output),
                        tiles(&states),
                        tiles(&errors),
                    );
                }
            },
        );
        let mut results = vec![output, end];
        if save {
            results.extend([prepared.gates, prepared.decayed, prepared.pairs, transitions, states, errors]);
        }
        results
    }

    fn backward(
        &self,
        inputs: Vec<Option<CubeTensor>>,
        saved: Vec<CubeTensor>,
        output_grads: Vec<Option<CubeTensor>>,
        _wanted: &[bool],
    ) -> Vec<Option<CubeTensor>> {
        let plan @ Plan { problem, .. } = &self.plan;
        let [q, k, _, g, beta, start] = problem.description().by_role(inputs, ROLES);
        let inputs = readable_keys([q, k, g]);
        let on = Launcher::new(plan, &inputs[0]);
        let [gates, decayed, pairs, transitions, states, errors] = unpack(saved);
        let prepared = Prepared { gates, decayed, pairs };
        let [output_grad, end_grad] = unpack(output_grads);
        let output_grad = output_grad.map_or_else(|| on.zeros(&problem.output()), readable);
        let (end_grad, start_grad) = (end_grad.map(contiguous), start.map(|_| on.empty(&problem.state())));
        let (value_grad, state_grads) = (on.per_token(&problem.output()), on.empty(&plan.states()));

        let ends = [end_grad.as_ref(), start_grad.as_ref()];
        on.scan(Direction::Backward, self.layout.bytes(), 1, ends, &transitions, |scan| {
            let Scan { grid: Grid { count, dim, launch }, geometry, ends, is_summary } = scan;
            // SAFETY: as in the forward.
            unsafe {
                scan::backward::launch_unchecked(
                    on.client(),
                    count,
                    dim,
                    launch,
                    geometry,
                    ends,
                    prepared.scan_inputs(&output_grad, scan::Layout { is_summary, ..self.layout }),
                    matrix(&value_grad),
                    tiles(&state_grads),
                );
            }
        });
        // The gradients take the room of what only the scans read.
        drop((prepared.decayed, prepared.pairs));

        let (grads, beta_grad) =
            (inputs.each_ref().map(|input| on.grad_of(input)), on.grad_of(&required(beta)));
        let scanned = gradients::ScannedLaunch::new(
            matrix(&output_grad),
            matrix(&value_grad),
            tiles(&errors),
            tiles(&states),
            tiles(&state_grads),
        );
        let Grid { count, dim, launch } = on.grid(plan.items(), gradients::bytes(self.layout.key_blocks));
        // SAFETY: as in the forward. A cube reads back only gradients that it has written itself.
        unsafe {
            gradients::gradients::launch_unchecked(
                on.client(),
                count,
                dim,
                launch,
                on.geometry(),
                keys(&inputs),
                scanned,
                buffer(&prepared.gates),
                (self.epsilon > 0.0).into(),
                keys(&grads),
                buffer(&beta_grad),
                self.layout.key_blocks,
            );
        }
        let [q, k, g] = grads.map(Some);
        problem.description().in_input_order(ROLES, [q, k, Some(value_grad), g, Some(beta_grad), start_grad])
    }
}
