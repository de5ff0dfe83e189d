//! The GRU and the Elman cell on a GPU. A crew takes a few sequences through one direction, with the
//! time loop inside it. It is one cube, or on Hopper a cluster whose registers hold more of the weights.

mod backward;
mod blueprint;
mod board;
mod forward;
mod group;
mod packing;
mod seat;
mod weight_grads;
mod weights;

use std::{ops::Range, sync::Arc};

use burn::tensor::DType;
use burn_cubecl::{CubeDevice, tensor::CubeTensor};

pub use self::blueprint::Multiplier;
use self::{
    blueprint::{Blueprint, Card},
    board::SpillLaunch,
    group::LegLaunch,
};
use crate::kernels::{
    Cell, Kernel, Planned, Problem, Spec,
    cube::{check_fits, empty, is_cuda, required, unpack},
    dense::contiguous,
    portable::{Chunking, Launch, Map, Rows, element},
    probe,
    tile::{Engine, hardware},
};

/// A display's driver resets the device after a launch of a few seconds. So one launch takes no more
/// steps than this, and has a cube read no more weights than that.
const MAX_LEG_STEPS: usize = 4096;
const MAX_LEG_WEIGHTS: usize = 1 << 30;

pub fn plan(
    problem: &Problem,
    cell: Cell,
    multiplier: Multiplier,
    device: &CubeDevice,
) -> Planned<CubeTensor> {
    let dtype = problem.dtype;
    match (multiplier, dtype) {
        (_, DType::F64) => return Err("it computes in f32, but the inputs are f64".into()),
        (Multiplier::TensorCores, DType::F32) => {
            return Err("it needs bf16 or f16 activations, not f32".into());
        }
        (Multiplier::TensorCores, _) => hardware(device).map(drop)?,
        _ => probe::check_if_software(device)?,
    }
    if !device.client().properties().supports_type(element(dtype)) {
        return Err(format!("this device cannot compute with {}", dtype.name()));
    }
    let card = match hardware(device) {
        Ok((Engine::Wgmma, _)) => Card::Hopper,
        _ if is_cuda(device) => Card::Cuda,
        _ => Card::Baseline,
    };
    let blueprint = Blueprint {
        approximate: is_cuda(device) && dtype != DType::F32,
        ..Blueprint::new(cell, problem.value_size, multiplier, card)
    };
    let chunking = Chunking::new(&problem.sequences, problem.sequences.time, device)?;
    let rnn = Rnn { problem: problem.clone(), blueprint, chunking };
    check_fits(device, "the packed weights", &packing::spec(blueprint, problem.value_heads), 1)?;
    check_fits(device, "what the backward reads", &rnn.per_token(blueprint.saved_vectors()), 1)?;
    check_fits(device, "the state", &problem.state(), 1)?;
    if let Some(spill) = rnn.spill(blueprint.backward_planes()) {
        check_fits(device, "the backward's scratch space", &spill, 1)?;
    }
    Ok(Arc::new(rnn))
}

#[derive(Debug)]
struct Rnn {
    problem: Problem,
    blueprint: Blueprint,
    chunking: Chunking,
}

impl Rnn {
    fn crews(&self) -> usize {
        self.problem.sequences.count().div_ceil(self.blueprint.lanes) * self.problem.value_heads
    }

    /// A tensor with this many vectors for each token and direction.
    fn per_token(&self, vectors: usize) -> Spec {
        let Problem { sequences, value_heads, value_size, dtype, .. } = &self.problem;
        Spec::new([sequences.batch, sequences.time, value_heads * vectors * value_size], *dtype)
    }

    /// All cubes' boards of this many planes, unless they are in shared memory.
    fn spill(&self, planes: usize) -> Option<Spec> {
        let shape = [self.crews(), planes, self.blueprint.columns(), self.blueprint.lanes];
        self.blueprint.board_bytes(planes).is_none().then(|| Spec::new(shape, DType::F32))
    }

    /// The steps of each launch, in order. There is at least one launch.
    fn legs(&self) -> Vec<Range<usize>> {
        let longest = self.problem.sequences.spans().map(|span| span.len()).fold(1, usize::max);
        let weights = self.blueprint.gates() * self.blueprint.columns().pow(2);
        let steps = (MAX_LEG_WEIGHTS / weights).clamp(1, MAX_LEG_STEPS);
        (0..longest).step_by(steps).map(|first| first..first + steps).collect()
    }

    fn launch(&self, beside: &CubeTensor, planes: usize) -> Launch {
        let blueprint = self.blueprint;
        if blueprint.cubes > 1 {
            return Launch::in_clusters(beside, self.crews(), blueprint.cubes, blueprint.units());
        }
        let sums_bytes = blueprint.partial_sums() * blueprint.vector_bytes();
        Launch::new(
            beside,
            self.crews(),
            blueprint.units(),
            blueprint.board_bytes(planes).unwrap_or(0) + sums_bytes,
        )
    }

    /// Takes a copy of `start`, or zeros, through the legs, and returns what it has become.
    fn walk(
        &self,
        beside: &CubeTensor,
        start: Option<CubeTensor>,
        planes: usize,
        legs: impl IntoIterator<Item = Range<usize>>,
        launch_leg: impl Fn(&Launch, LegLaunch, Option<&CubeTensor>, &CubeTensor),
    ) -> CubeTensor {
        let (spec, mut has_state) = (self.problem.state(), start.is_some());
        let states =
            start.map_or_else(|| empty(beside, &spec), |start| Rows::of(start).collect(Map::Copy, &spec));
        let spill = self.spill(planes).map(|spec| empty(beside, &spec));
        let Problem { value_size: size, value_heads: directions, .. } = self.problem;
        for steps in legs {
            let launch = self.launch(beside, planes);
            let leg = LegLaunch::new(size, directions, steps.start, steps.end, has_state.into());
            launch_leg(&launch, leg, spill.as_ref(), &states);
            has_state = true;
        }
        states
    }
}

impl Kernel<CubeTensor> for Rnn {
    fn saved(&self) -> Vec<Spec> {
        vec![self.per_token(self.blueprint.saved_vectors())]
    }

    fn keeps(&self, input: usize) -> bool {
        input == 1
    }

    fn forward(&self, inputs: Vec<Option<CubeTensor>>, save: bool) -> Vec<CubeTensor> {
        let ([x, weight, bias, start], blueprint) = (unpack(inputs), self.blueprint);
        let (x, packed) = (contiguous(required(x)), packing::pack(blueprint, required(weight), bias, false));
        let (y, chunks) = (empty(&x, &self.problem.output()), self.chunking.upload(&x));
        let saved = save.then(|| empty(&x, &self.per_token(blueprint.saved_vectors())));
        let state =
            self.walk(&x, start, blueprint.forward_planes(), self.legs(), |launch, leg, spill, states| {
                // SAFETY: the sequences lie within the tokens, and the buffers have the problem's shapes.
                unsafe {
                    forward::walk_forward::launch_unchecked(
                        &launch.client,
                        launch.grid(),
                        launch.dim(),
                        blueprint.lanes,
                        chunks.bind(launch),
                        leg,
                        SpillLaunch::new(launch.bind_optional(spill)),
                        launch.bind(&packed),
                        launch.bind(states),
                        launch.bind(&x),
                        launch.bind(&y),
                        launch.bind_optional(saved.as_ref()),
                        save.into(),
                        blueprint,
                        element(x.dtype),
                    );
                }
            });
        let results = [chunks.clear_padding(y), state];
        results.into_iter().chain(saved.map(|saved| chunks.clear_padding(saved))).collect()
    }

    fn backward(
        &self,
        inputs: Vec<Option<CubeTensor>>,
        saved: Vec<CubeTensor>,
        output_grads: Vec<Option<CubeTensor>>,
        wanted: &[bool],
    ) -> Vec<Option<CubeTensor>> {
        let ([_, weight, _, _], [saved], [y_grad, end_grad]) =
            (unpack(inputs), unpack(saved), unpack(output_grads));
        let blueprint = self.blueprint;
        let (y_grad, packed) =
            (y_grad.map(contiguous), packing::pack(blueprint, required(weight), None, true));
        let (x_grad, chunks) =
            (empty(&saved, &self.per_token(blueprint.gates())), self.chunking.upload(&saved));
        let (planes, legs) = (blueprint.backward_planes(), self.legs().into_iter().rev());
        let start_grad = self.walk(&saved, end_grad, planes, legs, |launch, leg, spill, state_grads| {
            // SAFETY: the sequences lie within the tokens, and the buffers have the problem's shapes.
            unsafe {
                backward::walk_backward::launch_unchecked(
                    &launch.client,
                    launch.grid(),
                    launch.dim(),
                    blueprint.lanes,
                    chunks.bind(launch),
                    leg,
                    SpillLaunch::new(launch.bind_optional(spill)),
                    launch.bind(&packed),
                    launch.bind(state_grads),
                    launch.bind(&saved),
                    launch.bind_optional(y_grad.as_ref()),
                    launch.bind(&x_grad),
                    y_grad.is_some().into(),
                    blueprint,
                    element(saved.dtype),
                );
            }
        });
        let x_grad = chunks.clear_padding(x_grad);
        let [weight_grad, bias_grad] =
            weight_grads::weight_grads(&self.problem, blueprint, [&saved, &x_grad], [wanted[1], wanted[2]]);
        vec![Some(x_grad), weight_grad, bias_grad, Some(start_grad)]
    }
}
