//! The GRU and the Elman cell on a GPU, as persistent kernels: the time loop is inside the kernel. Each
//! cluster scans a few sequences in one direction. A cluster is one cube, except on Hopper, where several
//! cubes hold more of the weights in registers. The largest states go [`stepwise`] instead.

mod backward;
mod batch_tile;
mod cell;
mod config;
mod forward;
mod packing;
mod step_buffer;
mod stepwise;
mod thread_map;
mod weight_grads;
mod weights;

use std::{ops::Range, sync::Arc};

use burn::tensor::DType;
use burn_cubecl::{CubeDevice, tensor::CubeTensor};

pub use self::config::Multiplier;
use self::{
    batch_tile::WindowLaunch,
    config::{Config, DeviceClass},
    step_buffer::SpillLaunch,
    stepwise::Stepwise,
};
use super::Problem;
use crate::common::{
    Kernel, Planned, Spec,
    gpu::{
        Chunking, Launch, Map, Rows,
        cube::{check_fits, empty, is_cuda, required, unpack},
        dense::contiguous,
        element, probe,
    },
    tile::{Engine, hardware},
};

/// Limits on one launch: its steps, and the weights that a cube reads over all of them. A display's driver
/// resets the device if a launch runs for a few seconds.
const MAX_WINDOW_STEPS: usize = 4096;
const MAX_WINDOW_WEIGHTS: usize = 1 << 30;

pub fn plan(problem: &Problem, multiplier: Multiplier, device: &CubeDevice) -> Planned<CubeTensor> {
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
    let class = match hardware(device) {
        Ok((Engine::Wgmma, _)) => DeviceClass::Hopper,
        _ if is_cuda(device) => DeviceClass::Cuda,
        _ => DeviceClass::Baseline,
    };
    let config = Config {
        approximate: is_cuda(device) && dtype != DType::F32,
        ..Config::new(problem.cell, problem.hidden_size, multiplier, class)
    };
    let chunking = Chunking::new(&problem.sequences, problem.sequences.time, device)?;
    let rnn =
        Rnn { problem: problem.clone(), config, chunking, stepwise: Stepwise::new(problem, config, device) };
    check_fits(device, "the packed weights", &packing::spec(config, problem.directions), 1)?;
    check_fits(device, "what the backward reads", &rnn.per_token(config.saved_vectors()), 1)?;
    check_fits(device, "the state", &problem.state(), 1)?;
    if let Some(spill) = rnn.spill(config.backward_slots()) {
        check_fits(device, "the backward's scratch space", &spill, 1)?;
    }
    Ok(Arc::new(rnn))
}

#[derive(Debug)]
struct Rnn {
    problem: Problem,
    config: Config,
    chunking: Chunking,
    stepwise: Option<Stepwise>,
}

impl Rnn {
    fn clusters(&self) -> usize {
        self.problem.sequences.count().div_ceil(self.config.lanes) * self.problem.directions
    }

    /// A tensor with this many vectors for each token and direction.
    fn per_token(&self, vectors: usize) -> Spec {
        let Problem { sequences, directions, hidden_size, dtype, .. } = &self.problem;
        Spec::new([sequences.batch, sequences.time, directions * vectors * hidden_size], *dtype)
    }

    /// The global memory for every cube's step buffer of this many slots, or `None` if it fits in shared
    /// memory.
    fn spill(&self, slots: usize) -> Option<Spec> {
        let shape = [self.clusters(), slots, self.config.columns(), self.config.lanes];
        self.config.buffer_bytes(slots).is_none().then(|| Spec::new(shape, DType::F32))
    }

    /// The steps of each launch, in order. There is at least one launch.
    fn windows(&self) -> Vec<Range<usize>> {
        let longest = self.problem.sequences.spans().map(|span| span.len()).fold(1, usize::max);
        let weights = self.config.gates() * self.config.columns().pow(2);
        let steps = (MAX_WINDOW_WEIGHTS / weights).clamp(1, MAX_WINDOW_STEPS);
        (0..longest).step_by(steps).map(|first| first..first + steps).collect()
    }

    fn launch(&self, beside: &CubeTensor, slots: usize) -> Launch {
        let config = self.config;
        if config.cubes > 1 {
            return Launch::in_clusters(beside, self.clusters(), config.cubes, config.threads());
        }
        let sums_bytes = config.partial_sums() * config.vector_bytes();
        Launch::new(
            beside,
            self.clusters(),
            config.threads(),
            config.buffer_bytes(slots).unwrap_or(0) + sums_bytes,
        )
    }

    /// Launches each window in turn, starting from a copy of `start` or from zeros. Returns the final states.
    fn scan(
        &self,
        beside: &CubeTensor,
        start: Option<CubeTensor>,
        slots: usize,
        windows: impl IntoIterator<Item = Range<usize>>,
        launch_window: impl Fn(&Launch, WindowLaunch, Option<&CubeTensor>, &CubeTensor),
    ) -> CubeTensor {
        let (spec, mut has_state) = (self.problem.state(), start.is_some());
        let states =
            start.map_or_else(|| empty(beside, &spec), |start| Rows::of(start).collect(Map::Copy, &spec));
        let spill = self.spill(slots).map(|spec| empty(beside, &spec));
        let Problem { hidden_size: size, directions, .. } = self.problem;
        for steps in windows {
            let launch = self.launch(beside, slots);
            let window = WindowLaunch::new(size, directions, steps.start, steps.end, has_state.into());
            launch_window(&launch, window, spill.as_ref(), &states);
            has_state = true;
        }
        states
    }
}

impl Kernel<CubeTensor> for Rnn {
    fn saved(&self) -> Vec<Spec> {
        vec![self.per_token(self.config.saved_vectors())]
    }

    fn keeps(&self, input: usize) -> bool {
        input == 1
    }

    fn forward(&self, inputs: Vec<Option<CubeTensor>>, save: bool) -> Vec<CubeTensor> {
        let ([x, weight, bias, start], config) = (unpack(inputs), self.config);
        let (x, weight) = (contiguous(required(x)), required(weight));
        let (y, chunks) = (empty(&x, &self.problem.output()), self.chunking.upload(&x));
        let saved = save.then(|| empty(&x, &self.per_token(config.saved_vectors())));
        let state = if let Some(stepwise) = &self.stepwise {
            stepwise.forward(&chunks, [&x, &y], saved.as_ref(), weight, [bias, start])
        } else {
            let packed = packing::pack(config, weight, bias, false);
            self.scan(&x, start, config.forward_slots(), self.windows(), |launch, window, spill, states| {
                // SAFETY: the sequences lie within the tokens, and the buffers have the problem's shapes.
                unsafe {
                    forward::scan_forward::launch_unchecked(
                        &launch.client,
                        launch.grid(),
                        launch.dim(),
                        config.lanes,
                        chunks.bind(launch),
                        window,
                        SpillLaunch::new(launch.bind_optional(spill)),
                        launch.bind(&packed),
                        launch.bind(states),
                        launch.bind(&x),
                        launch.bind(&y),
                        launch.bind_optional(saved.as_ref()),
                        save.into(),
                        config,
                        element(x.dtype),
                    );
                }
            })
        };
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
        let config = self.config;
        let (y_grad, weight) = (y_grad.map(contiguous), required(weight));
        let (x_grad, chunks) = (empty(&saved, &self.per_token(config.gates())), self.chunking.upload(&saved));
        let start_grad = if let Some(stepwise) = &self.stepwise {
            stepwise.backward(&chunks, [&saved, &x_grad], y_grad.as_ref(), weight, end_grad)
        } else {
            let (slots, windows) = (config.backward_slots(), self.windows().into_iter().rev());
            let packed = packing::pack(config, weight, None, true);
            self.scan(&saved, end_grad, slots, windows, |launch, window, spill, state_grads| {
                // SAFETY: the sequences lie within the tokens, and the buffers have the problem's shapes.
                unsafe {
                    backward::scan_backward::launch_unchecked(
                        &launch.client,
                        launch.grid(),
                        launch.dim(),
                        config.lanes,
                        chunks.bind(launch),
                        window,
                        SpillLaunch::new(launch.bind_optional(spill)),
                        launch.bind(&packed),
                        launch.bind(state_grads),
                        launch.bind(&saved),
                        launch.bind_optional(y_grad.as_ref()),
                        launch.bind(&x_grad),
                        y_grad.is_some().into(),
                        config,
                        element(saved.dtype),
                    );
                }
            })
        };
        let x_grad = chunks.clear_padding(x_grad);
        let [weight_grad, bias_grad] =
            weight_grads::weight_grads(&self.problem, config, [&saved, &x_grad], [wanted[1], wanted[2]]);
        vec![Some(x_grad), weight_grad, bias_grad, Some(start_grad)]
    }
}
