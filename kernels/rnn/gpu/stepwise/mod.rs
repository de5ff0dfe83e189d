//! For a state whose weights no cluster can hold: each step is a product over the whole device, and a launch for its gates.

mod gates;
mod product;

use burn::tensor::DType;
use burn_cubecl::{CubeDevice, kernel::cast, tensor::CubeTensor};
use cubecl::prelude::*;

use self::{
    gates::{MOST_SLICES, PartialsLaunch},
    product::{BLOCKS_AT_ONCE, BYTES, SizesLaunch},
};
use super::{
    Multiplier,
    batch_tile::{NO_STEP, WindowLaunch},
    config::Config,
};
use crate::{
    common::{
        Spec,
        gpu::{
            Launch, Map, Rows,
            chunks::Uploaded,
            cube::{check_fits, empty, grid},
            dense::{contiguous, zeros},
            element,
        },
        tile::{
            Engine, LaunchLaunch, MatrixLaunch, SIDE, THREADS, VECTOR16_LEN,
            arguments::{buffer, format},
            engine,
        },
    },
    rnn::{Cell, Problem},
};

/// With fewer weights than this, a persistent kernel's step takes less time than the host needs for two launches.
const LEAST_WEIGHTS: usize = 2 << 20;

#[derive(Debug)]
pub struct Stepwise {
    problem: Problem,
    config: Config,
    engine: Engine,
}

/// What passes between the launches of one scan.
struct Buffers {
    weight: CubeTensor,
    /// Each sequence's state, or its gates' gradients.
    operand: CubeTensor,
    partials: CubeTensor,
    scratch: CubeTensor,
    states: CubeTensor,
}

impl Stepwise {
    /// `None` where the persistent kernels are the better choice, or the only one.
    pub fn new(problem: &Problem, config: Config, device: &CubeDevice) -> Option<Self> {
        let size = problem.hidden_size;
        let is_taken =
            config.is_narrow() && config.cell != Cell::GruResetBefore && size.is_multiple_of(VECTOR16_LEN);
        if !is_taken || config.gates() * size * size < LEAST_WEIGHTS {
            return None;
        }
        let (engine, _) = engine(problem.dtype, device, config.multiplier == Multiplier::Emulated).ok()?;
        let plan = Self { problem: problem.clone(), config, engine };
        check_fits(device, "the slices", &plan.partials(), 1).ok()?;
        check_fits(device, "the scratch", &plan.scratch(), 1).ok().map(|()| plan)
    }

    pub fn forward(
        &self,
        chunks: &Uploaded,
        [x, y]: [&CubeTensor; 2],
        saved: Option<&CubeTensor>,
        weight: CubeTensor,
        [bias, start]: [Option<CubeTensor>; 2],
    ) -> CubeTensor {
        let no_bias = || zeros(x, &Spec::new([weight.meta.shape()[1]], DType::F32));
        let bias = bias.map_or_else(no_bias, contiguous);
        let steps = [NO_STEP].into_iter().chain(0..self.problem.sequences.longest());
        self.scan(weight, start, steps, false, |launch, window, partials, buffers| {
            // SAFETY: the sequences lie within the tokens, and the buffers have the problem's shapes.
            unsafe {
                gates::advance::launch_unchecked(
                    &launch.client,
                    launch.grid(),
                    launch.dim(),
                    chunks.bind(launch),
                    window,
                    partials,
                    buffer(&buffers.operand),
                    buffer(&bias),
                    launch.bind(&buffers.states),
                    launch.bind(x),
                    launch.bind(y),
                    launch.bind_optional(saved),
                    saved.is_some().into(),
                    self.config,
                    [element(x.dtype), element(buffers.operand.dtype)],
                );
            }
        })
    }

    pub fn backward(
        &self,
        chunks: &Uploaded,
        [saved, x_grad]: [&CubeTensor; 2],
        y_grad: Option<&CubeTensor>,
        weight: CubeTensor,
        end_grad: Option<CubeTensor>,
    ) -> CubeTensor {
        let steps = (0..self.problem.sequences.longest()).rev().chain([NO_STEP]);
        self.scan(weight, end_grad, steps, true, |launch, window, partials, buffers| {
            // SAFETY: as in `forward`.
            unsafe {
                gates::retreat::launch_unchecked(
                    &launch.client,
                    launch.grid(),
                    launch.dim(),
                    chunks.bind(launch),
                    window,
                    partials,
                    buffer(&buffers.operand),
                    launch.bind(&buffers.states),
                    launch.bind(saved),
                    launch.bind_optional(y_grad),
                    launch.bind(x_grad),
                    y_grad.is_some().into(),
                    self.config,
                    [element(saved.dtype), element(buffers.operand.dtype)],
                );
            }
        })
    }

    /// Launches the gates for each of `steps`, with a product between one and the next. Returns the final states.
    fn scan(
        &self,
        weight: CubeTensor,
        start: Option<CubeTensor>,
        steps: impl Iterator<Item = usize>,
        is_backward: bool,
        launch_gates: impl Fn(&Launch, WindowLaunch, PartialsLaunch, &Buffers),
    ) -> CubeTensor {
        let Problem { ref sequences, directions, hidden_size: size, .. } = self.problem;
        let (dtype, has_start) = (self.engine.tile_dtype(), start.is_some());
        let vectors = directions * if is_backward { self.config.gates() } else { 1 };
        let (weight, spec) = (contiguous(cast(weight, dtype)), self.problem.state());
        let buffers = Buffers {
            operand: empty(&weight, &Spec::new([sequences.count(), vectors * size], dtype)),
            partials: empty(&weight, &self.partials()),
            scratch: empty(&weight, &self.scratch()),
            states: start
                .map_or_else(|| empty(&weight, &spec), |start| Rows::of(start).collect(Map::Copy, &spec)),
            weight,
        };
        let cubes = sequences.count() * directions * self.config.columns().div_ceil(gates::THREADS);
        for (done, step) in steps.enumerate() {
            if done > 0 {
                self.multiply(&buffers, is_backward);
            }
            launch_gates(
                &Launch::new(&buffers.states, cubes, gates::THREADS, 0),
                WindowLaunch::new(size, directions, step, step + 1, (has_start || done > 0).into()),
                PartialsLaunch::new(buffer(&buffers.partials), if done > 0 { self.slices() } else { 0 }),
                &buffers,
            );
        }
        buffers.states
    }

    fn multiply(&self, Buffers { weight, operand, partials, scratch, .. }: &Buffers, is_backward: bool) {
        let (size, sharing) = (self.problem.hidden_size, if is_backward { 1 } else { self.config.gates() });
        let matrix = |tensor: &CubeTensor| {
            let [row, head] = [tensor.meta.shape()[1], size].map(|elements| (elements / VECTOR16_LEN) as u32);
            MatrixLaunch::new(buffer(tensor), row, head, head, format(tensor), false)
        };
        let [sequences, size, squares, sharing, slices] =
            [self.problem.sequences.count(), size, self.squares(), sharing, self.slices()]
                .map(|count| count as u32);
        // SAFETY: copies and stores are masked by the sizes, and the plan has checked that the indices fit.
        unsafe {
            product::multiply::launch_unchecked(
                &weight.client,
                grid(&weight.client, self.cubes()),
                CubeDim::new_1d(THREADS),
                LaunchLaunch::new(buffer(scratch), self.cubes() as u32, self.engine),
                SizesLaunch::new(sequences, size, squares, sharing, slices),
                matrix(operand),
                matrix(weight),
                buffer(partials),
                is_backward,
            );
        }
    }

    fn squares(&self) -> usize {
        self.problem.directions * self.config.gates()
    }

    fn slices(&self) -> usize {
        self.problem.hidden_size.div_ceil((BLOCKS_AT_ONCE * SIDE) as usize).min(MOST_SLICES)
    }

    /// Of a product.
    fn cubes(&self) -> usize {
        let [rows, columns] = [self.problem.sequences.count(), self.problem.hidden_size]
            .map(|size| size.div_ceil(SIDE as usize));
        self.slices() * self.squares() * rows * columns
    }

    fn partials(&self) -> Spec {
        Spec::new(
            [self.slices(), self.problem.sequences.count(), self.squares(), self.problem.hidden_size],
            DType::F32,
        )
    }

    fn scratch(&self) -> Spec {
        self.engine.scratch(self.cubes(), BYTES)
    }
}
