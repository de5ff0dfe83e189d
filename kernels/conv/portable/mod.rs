//! The causal convolution. Each unit walks one chunk of tokens for one vector of channels.

mod kernels;

use std::{iter::zip, ops::Range, sync::Arc};

use burn::tensor::DType;
use burn_cubecl::{CubeDevice, tensor::CubeTensor};

use self::kernels::{CUBE_CHUNKS, Config, FilterLaunch, LANES, PartLaunch, UNITS};
use super::Problem;
use crate::common::{
    Kernel, Planned, Spec,
    gpu::{
        baseline::{Launch, element},
        check_dtype,
        chunks::Chunking,
        cube::{check_fits, empty, is_cuda},
        dense::{contiguous, zeros},
        pairs,
        rows::{Map, Rows, Slots},
        token_rows,
    },
    split::{Splittable, with_channels},
};

/// The bytes that a unit loads at once, where the channels allow.
const VECTOR_BYTES: usize = 16;
/// The taps that a unit may hold, over all its channels.
const MAX_TAPS: usize = 16;
/// A unit's walk, in windows. Short ones keep the card evenly busy to the end, but each reads a window more than its own
/// tokens. A chunk is at least one, so that only a sequence's first chunk touches its start state.
const WALK_WINDOWS: usize = 8;
/// Longer, where each chunk also has sums for the weights' gradients.
const SUMMING_WALK_WINDOWS: usize = 16;
/// The parts that one launch of the backward takes on CUDA. A narrow one would not fill the card alone.
const CUDA_PARTS: usize = 3;

pub fn plan(problem: &Problem, device: &CubeDevice) -> Planned<CubeTensor> {
    plan_in_parts(problem, device, std::slice::from_ref(&(0..problem.channels)))
}

/// A convolution whose outputs are these consecutive ranges of channels, and then the final state. Its
/// backward reads their gradients where they lie, which saves joining them.
pub fn plan_in_parts(problem: &Problem, device: &CubeDevice, parts: &[Range<usize>]) -> Planned<CubeTensor> {
    check_dtype(problem.dtype, device)?;
    check_fits(device, "the output", &problem.output(), 1)?;
    check_fits(device, "the state", &problem.state(), 1)?;
    let conv = Conv::plan(problem, device, parts)?;
    if !parts.iter().all(|part| part.start.is_multiple_of(conv.vector_size)) {
        return Err(format!("its parts do not start at multiples of {} channels", conv.vector_size));
    }
    Ok(Arc::new(conv))
}

#[derive(Debug)]
struct Conv {
    problem: Problem,
    config: Config,
    vector_size: usize,
    forward_chunks: Chunking,
    /// Of a backward without and with those sums.
    frozen_chunks: Chunking,
    summing_chunks: Chunking,
    parts: Vec<Range<usize>>,
}

impl Conv {
    fn plan(problem: &Problem, device: &CubeDevice, parts: &[Range<usize>]) -> Result<Self, String> {
        let Problem { width, silu, .. } = *problem;
        let (channels, client) = (problem.channels, device.client());
        let widest = (VECTOR_BYTES / problem.dtype.size()).min(client.properties().hardware.max_vector_size);
        let vector_size = 1 << widest.min(MAX_TAPS / width).ilog2().min(channels.trailing_zeros());
        let chunks = |length| Chunking::new(&problem.sequences, length, device);
        let has_ptx = is_cuda(device);
        let conv = Self {
            problem: problem.clone(),
            config: Config { width, silu, approximate: has_ptx && problem.dtype != DType::F32 },
            vector_size,
            forward_chunks: chunks(WALK_WINDOWS * width)?,
            frozen_chunks: chunks(WALK_WINDOWS * width - (width - 1))?,
            summing_chunks: chunks(SUMMING_WALK_WINDOWS * width - (width - 1))?,
            parts: parts.into(),
        };
        check_fits(device, "the backward's partial sums", &Spec::new(conv.sums(), DType::F32), 1)?;
        check_fits(device, "the backward's states", &conv.edges(), 1)?;
        Ok(conv)
    }

    /// Each cube's share of the gradients of the taps and the bias.
    fn sums(&self) -> [usize; 3] {
        [self.summing_chunks.count().div_ceil(CUBE_CHUNKS), self.config.width + 1, self.problem.channels]
    }

    /// Three things share one of the backward's buffers: the bias, the start state, which its
    /// gradient replaces, and the gradient of the final state.
    fn edges(&self) -> Spec {
        Spec::new([self.edge(2).offset], DType::F32)
    }

    /// Where the first or the second of those states lies.
    fn edge(&self, index: usize) -> Slots {
        let channels = self.problem.channels;
        Slots { offset: channels + index * self.problem.state().elements(), ..Slots::dense(channels) }
    }

    /// Without either state, the bias is all that there is to bind.
    fn pack_edges(&self, inputs: &Inputs, final_grad: &Option<CubeTensor>) -> Option<CubeTensor> {
        if inputs.state.is_none() && final_grad.is_none() {
            return inputs.bias.clone();
        }
        let edges = empty(&inputs.x, &self.edges());
        let parts = [&inputs.bias, &inputs.state, final_grad];
        for (part, slots) in
            parts.into_iter().zip([Slots::dense(self.problem.channels), self.edge(0), self.edge(1)])
        {
            if let Some(part) = part {
                Rows::of(part.clone()).write(Map::Copy, &edges, slots);
            }
        }
        Some(edges)
    }

    /// The dtype and the length of a vector of activations, as the kernels load it.
    fn stored(&self) -> (DType, usize) {
        pairs::stored(self.problem.dtype, self.vector_size)
    }

    fn vectors(&self) -> usize {
        self.problem.channels / self.vector_size
    }
}

/// The inputs in the layouts that both kernels read.
struct Inputs {
    x: CubeTensor,
    pitch: usize,
    weight: CubeTensor,
    bias: Option<CubeTensor>,
    state: Option<CubeTensor>,
}

impl Inputs {
    fn new(inputs: Vec<Option<CubeTensor>>, vector_size: usize) -> Self {
        let Ok([Some(x), Some(weight), bias, state]) = <[_; 4]>::try_from(inputs) else {
            panic!("the convolution takes x, weight, bias and state");
        };
        let (x, pitch) = token_rows(x, vector_size);
        let (weight, bias) = (contiguous(weight), bias.map(contiguous));
        Self { x, pitch: pitch / vector_size, weight, bias, state }
    }

    fn filter<N: cubecl::prelude::Size>(
        &self,
        launch: &Launch,
        first_state: usize,
        vectors: usize,
    ) -> FilterLaunch<N> {
        FilterLaunch::new(
            launch.bind(&self.weight),
            self.bias.is_some().into(),
            self.state.is_some().into(),
            first_state,
            vectors,
        )
    }
}

impl Kernel<CubeTensor> for Conv {
    fn saved(&self) -> Vec<Spec> {
        Vec::new()
    }

    fn forward(&self, inputs: Vec<Option<CubeTensor>>, _save: bool) -> Vec<CubeTensor> {
        let inputs = Inputs::new(inputs, self.vector_size);
        let (x, state) = (&inputs.x, inputs.state.clone().map(contiguous));
        let (y, final_state) = (empty(x, &self.problem.output()), empty(x, &self.problem.state()));
        let cubes = (self.forward_chunks.count() * self.vectors()).div_ceil(UNITS);
        let (launch, chunks) = (Launch::new(x, cubes, UNITS, 0), self.forward_chunks.upload(x));
        // SAFETY: chunks lie within the tokens, and the buffers have the problem's shapes.
        unsafe {
            kernels::conv_forward::launch_unchecked(
                &launch.client,
                launch.grid(),
                launch.dim(),
                self.vector_size,
                self.stored().1,
                chunks.bind(&launch),
                inputs.filter(&launch, 0, self.vectors()),
                launch.bind(x),
                launch.bind_optional(inputs.bias.as_ref()),
                launch.bind_optional(state.as_ref()),
                launch.bind(&y),
                launch.bind(&final_state),
                inputs.pitch,
                self.config,
                [x.dtype, self.stored().0].map(element),
            );
        }
        let y = chunks.clear_padding(y);
        self.parts.iter().map(|part| y.clone().channels(part.clone())).chain([final_state]).collect()
    }

    fn backward(
        &self,
        inputs: Vec<Option<CubeTensor>>,
        _saved: Vec<CubeTensor>,
        mut output_grads: Vec<Option<CubeTensor>>,
        wanted: &[bool],
    ) -> Vec<Option<CubeTensor>> {
        let inputs = Inputs::new(inputs, self.vector_size);
        let final_grad = output_grads.pop().flatten();
        let (x, output) = (&inputs.x, self.problem.output());
        let (x_grad, sums_dims @ [_, planes, channels]) = (empty(x, &output), self.sums());
        let sums = (wanted[1] || wanted[2]).then(|| empty(x, &Spec::new(sums_dims, DType::F32)));
        let chunking = if sums.is_some() { &self.summing_chunks } else { &self.frozen_chunks };
        let rows = chunking.count().div_ceil(CUBE_CHUNKS);
        let (edges, chunks) = (self.pack_edges(&inputs, &final_grad), chunking.upload(x));
        let y_grad = |(part, y_grad): (&Range<usize>, Option<CubeTensor>)| {
            let spec = Spec::new(with_channels(output.shape.clone(), part.len()), output.dtype);
            (part.clone(), token_rows(y_grad.unwrap_or_else(|| zeros(x, &spec)), self.vector_size))
        };
        let y_grads = Vec::from_iter(zip(&self.parts, output_grads).map(y_grad));
        for parts in y_grads.chunks(if is_cuda(&x.device) { CUDA_PARTS } else { 1 }) {
            let vectors = parts.iter().map(|(part, _)| part.len()).sum::<usize>() / self.vector_size;
            let shared_bytes = planes * UNITS * self.vector_size * size_of::<f32>();
            let launch = Launch::new(x, (rows * vectors).div_ceil(LANES), UNITS, shared_bytes);
            // Only CUDA has more than one, and it has no limit on buffers.
            let bind = |(index, (part, (y_grad, pitch))): (usize, &(Range<usize>, (CubeTensor, usize)))| {
                let y_grads = if index == 0 { launch.bind(y_grad) } else { y_grad.clone().into_buffer_arg() };
                let [pitch, first, end] = [*pitch, part.start, part.end].map(|size| size / self.vector_size);
                PartLaunch::new(y_grads, pitch, first, end)
            };
            // SAFETY: chunks lie within the tokens, and the buffers have the problem's shapes, or the part's.
            unsafe {
                kernels::conv_backward::launch_unchecked(
                    &launch.client,
                    launch.grid(),
                    launch.dim(),
                    self.vector_size,
                    self.stored().1,
                    chunks.bind(&launch),
                    inputs.filter(&launch, self.edge(0).offset / self.vector_size, self.vectors()),
                    launch.bind(x),
                    parts.iter().enumerate().map(bind).collect(),
                    launch.bind(&x_grad),
                    launch.bind_optional(sums.as_ref()),
                    launch.bind_optional(edges.as_ref()),
                    inputs.pitch,
                    vectors,
                    final_grad.is_some().into(),
                    self.config,
                    sums.is_some(),
                    [x.dtype, self.stored().0].map(element),
                );
            }
        }

        let (width, state) = (self.config.width, self.problem.state());
        let state_dims = [1, self.problem.sequences.count(), width - 1, channels];
        let summed = |input: usize, own: Range<usize>, shape: &[usize]| {
            let sums = sums.as_ref().filter(|_| wanted[input])?;
            Some(chunking.column_sums(sums, CUBE_CHUNKS, [planes, channels], own, shape))
        };
        vec![
            wanted[0].then(|| chunks.clear_padding(x_grad)),
            summed(1, 0..width, &[channels, width]),
            summed(2, width..width + 1, &[channels]),
            edges
                .filter(|_| wanted[3])
                .map(|edges| Rows::within(&edges, self.edge(0), state_dims).collect(Map::Copy, &state)),
        ]
    }
}
