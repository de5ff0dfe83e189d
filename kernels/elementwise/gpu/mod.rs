//! Launches a program as one kernel. If it has weights' gradients, a second kernel adds their partial sums.
//!
//! A cube's units are divided into partitions. Each computes one group of channels over a run of tokens, so
//! that it loads its weights once and accumulates their gradients in registers.

mod buffers;
#[cfg(feature = "cuda")]
mod epilogue;
#[cfg(feature = "cuda")]
pub mod feed_forward;
mod functions;
mod kernel;
mod partition;
mod token;

use std::sync::Arc;

use burn::tensor::DType;
use burn_cubecl::{CubeDevice, tensor::CubeTensor};
use cubecl::prelude::*;

use self::{
    buffers::bind,
    kernel::{Config, ExtentLaunch},
    partition::{Partition, UNITS},
};
use super::{Layout, Mark, Place, Program, Runner};
use crate::common::{
    Sequences, Spec,
    gpu::{
        column_sums,
        cube::{empty, grid, is_cuda, processors, view, view_alignment},
        dense::{contiguous, zeros},
        probe, token_rows,
    },
};

/// A unit's vectors are all in registers at once, and the kernel's length grows with them.
const MAX_VECTORS_PER_UNIT: usize = 32;
/// 16 bytes of half precision.
const WIDEST_VECTOR: usize = 8;
/// A cube has as many partitions as fit in this many units, and at least one.
const CUBE_UNITS: usize = 128;
/// The tokens in a run without weights' gradients, and the minimum in a run with them.
const SHORT_RUN: usize = 4;

/// How the work is divided among cubes and units.
struct Schedule {
    vector: usize,
    partition: Partition,
    /// The partitions in a cube.
    partitions: usize,
    /// The groups in a token. If the program has no sums, each vector is a group.
    groups: usize,
    /// The tokens in a run.
    run: usize,
    runs: usize,
}

#[derive(Debug)]
pub struct Compiler {
    is_cuda: bool,
}

impl Compiler {
    /// Refuses a program whose forward or backward the device cannot run, given its inputs' dtypes.
    pub fn plan(
        layout: &Layout,
        program: &Program,
        dtypes: &[DType],
        device: &CubeDevice,
    ) -> Result<Self, String> {
        probe::check_if_software(device)?;
        let mut all_dtypes = dtypes.iter().chain(program.stores.iter().map(|store| &store.dtype));
        if all_dtypes.any(|&dtype| dtype == DType::F64) {
            return Err("the GPU kernels do not compute in f64".into());
        }
        // The backward binds the inputs, the results' gradients, the inputs' gradients and the marks. The
        // weights' gradients share one buffer.
        let gradients = (0..dtypes.len()).filter(|&input| program.place_of(input) != Place::Channel).count();
        let buffers = dtypes.len() + program.stores.len() + gradients + 2;
        let most = device.client().properties().hardware.max_bindings as usize;
        if buffers > most {
            return Err(format!("its backward binds {buffers} buffers, and this device allows {most}"));
        }
        let most = (UNITS * MAX_VECTORS_PER_UNIT) << layout.group.trailing_zeros().min(2);
        if program.has_sums() && layout.group > most {
            return Err(format!(
                "it sums over {} channels, and the kernels over at most {most}",
                layout.group
            ));
        }
        Ok(Self { is_cuda: is_cuda(device) })
    }

    fn schedule(&self, layout: &Layout, program: &Program, weights: usize, client: &Client) -> Schedule {
        let hardware = &client.properties().hardware;
        let granularity = if program.has_sums() { layout.group } else { layout.period };
        let vector = WIDEST_VECTOR.min(hardware.max_vector_size).min(1 << granularity.trailing_zeros());
        let partition =
            Partition::new(if program.has_sums() { layout.group / vector } else { 1 }, self.is_cuda);
        let (groups, tokens) = (layout.channels / vector / partition.vectors, layout.sequences.tokens());
        // Each run writes a row of partial sums, so use only as many runs as the device can keep resident. On
        // Hopper, an SM's registers hold about this many channels.
        let channels = if weights > 2 { 2048 } else { 3072 };
        let most_runs = if weights > 0 {
            processors(client) * channels / (groups * partition.lanes * vector)
        } else {
            tokens
        };
        let run = tokens.div_ceil(most_runs.max(1)).max(SHORT_RUN).min(tokens);
        Schedule {
            vector,
            partition,
            partitions: (CUBE_UNITS / partition.lanes).max(1),
            groups,
            run,
            runs: tokens.div_ceil(run),
        }
    }
}

impl Runner<CubeTensor> for Compiler {
    fn run(
        &self,
        layout: &Layout,
        program: &Program,
        inputs: Vec<CubeTensor>,
        beside: &CubeTensor,
    ) -> Vec<CubeTensor> {
        let (client, tokens) = (&beside.client, layout.sequences.tokens());
        let weights = program.stores.iter().filter(|store| store.place == Place::Channel).count();

        let Schedule { vector, partition, partitions, groups, run, runs } =
            self.schedule(layout, program, weights, client);

        // Each weight's gradient is aligned so that it can be bound as a buffer of its own.
        let stride = layout.period.next_multiple_of(view_alignment(beside) / size_of::<f32>());
        let partial_dims = [runs * (layout.channels / layout.period), 1, weights * stride];
        let partials = (weights > 0).then(|| empty(beside, &Spec::new(partial_dims, DType::F32)));

        let rows = |(index, input): (usize, CubeTensor)| match program.place_of(index) {
            Place::Channel => (contiguous(input), 0),
            Place::Group => token_rows(input, 1),
            _ => {
                let (input, pitch) = token_rows(input, vector);
                (input, pitch / vector)
            }
        };
        let (inputs, pitches): (Vec<_>, Vec<_>) = inputs.into_iter().enumerate().map(rows).unzip();
        // No token writes the row of an empty sequence, so it must start as zeros.
        let has_empty = program.follows_sequences() && layout.sequences.has_empty();
        let mut results = Vec::new();
        for store in program.stores.iter().filter(|store| store.place != Place::Channel) {
            let allocate = if has_empty && !store.place.fills_tokens() { zeros } else { empty };
            results.push((
                allocate(beside, &layout.spec(store.place, store.dtype)),
                store.place == Place::Group,
            ));
        }
        let words = |own: &Sequences| Mark::of_each_token(own).into_iter().map(|mark| mark.0).collect();
        let marks =
            program.follows_sequences().then(|| layout.sequences.table(beside, ("marks", Vec::new()), words));

        let approximate = self.is_cuda && inputs.iter().any(|input| input.dtype != DType::F32);
        let read =
            inputs.iter().enumerate().map(|(index, input)| (input, program.place_of(index) == Place::Group));
        let written = results.iter().map(|(result, has_scalars)| (result, *has_scalars));
        let ((read, inputs), (written, outputs)) = (
            bind(read, vector > 1),
            bind(written.chain(partials.iter().map(|partials| (partials, false))), false),
        );
        let config = Config { program: program.clone(), partition, partitions, approximate, inputs, outputs };
        let time = layout.sequences.time;
        // SAFETY: the buffers have the layout's shapes at the pitches given. Loads are clamped to them,
        // and stores are masked.
        unsafe {
            kernel::formula::launch_unchecked(
                client,
                grid(client, (runs * groups).div_ceil(partitions)),
                CubeDim::new_1d((partitions * partition.lanes) as u32),
                vector,
                vector.div_ceil(2),
                read,
                pitches.into_iter().collect(),
                written,
                marks.flatten().map(CubeTensor::into_buffer_arg).into(),
                ExtentLaunch::new(tokens, time, run, groups, layout.period / vector, stride / vector),
                Arc::new(config),
            );
        }

        let sums = partials.map(|partials| column_sums(&partials, partial_dims, 0..1, &[weights * stride]));
        let mut sums =
            (0..weights).filter_map(|index| view(sums.as_ref()?, index * stride, [layout.period], &[1]));
        let mut results = results.into_iter().map(|(result, _)| result);
        let next = |place| if place == Place::Channel { sums.next() } else { results.next() };
        program.stores.iter().map(|store| store.place).filter_map(next).collect()
    }
}
