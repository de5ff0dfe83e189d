//! Sizes at which grids and indices run out.

use burn::{
    backend::{Dispatch, DispatchTensor, TensorMetadata, ops::FloatTensorOps},
    tensor::Slice,
};
use burn_recurrent::{Error, ops::Path};

use super::harness::{Case, Op, Sizes, Tensors};
use crate::support::{
    Array, Arrays, GPUS, Report, Target, Tolerance, backward, gradient, in_fresh_process, track,
};

test_each_op!(more_sequences_than_a_grid_axis_holds);

fn is_shared(op: Op, name: &str) -> bool {
    op.role(name).is_weight()
}

fn repeated(row: DispatchTensor, batch: usize) -> DispatchTensor {
    let mut shape = row.shape();
    shape[0] = batch;
    Dispatch::float_expand(row, shape)
}

/// The inputs of a one-row case, broadcast to `batch` rows.
fn repeated_inputs(row: &Case, batch: usize, target: &Target) -> Tensors {
    let mut tensors = row.upload(target);
    for (_, tensor) in tensors.0.iter_mut().filter(|(name, _)| !is_shared(row.op, name)) {
        *tensor = repeated(tensor.clone(), batch);
    }
    tensors
}

/// The first and the last row of each result both match the oracle of a single row.
fn check_ends(row: &Case, target: &Target, results: Vec<(String, DispatchTensor)>, report: &mut Report) {
    let [first, last] = [false, true].map(|at_end| -> Arrays {
        let cut = |(name, tensor): &(String, DispatchTensor)| {
            let mut slices: Vec<_> = tensor.shape().iter().map(|&size| Slice::from(0..size)).collect();
            let start = if at_end { tensor.shape()[0] - 1 } else { 0 };
            slices[0] = Slice::from(start..start + 1);
            (name.clone(), Array::download(Dispatch::float_slice(tensor.clone(), &slices)))
        };
        results.iter().map(cut).collect()
    });
    let mut want = row.oracle(target);
    want.retain(|name, _| !is_shared(row.op, name));
    row.judge(target, &first, &want, report);
    report
        .compare(format_args!("{row}, last against first"), target, &last, &first, |_| Tolerance::Identical);
}

fn more_sequences_than_a_grid_axis_holds(op: Op) {
    let mut report = Report::default();
    for (batch, time, heads, size) in [(10_923, 2, 6, 16), (70_000, 1, 1, 8)] {
        let sizes = op.sizes(1, time).with_heads(heads, heads);
        let sizes = sizes.with_head_sizes(sizes.key_size.min(size), size);
        let mut row = Case::random(op, sizes).labelled(format_args!("{batch} times"));
        // One token's gate has one gradient. As a sum of squares, it cannot cancel to rounding error.
        row.cotangents.insert("state".into(), row.inputs["state"].clone());
        // The emulation would take hours, since it multiplies whole tiles for every sequence.
        for target in op.kernels().iter().filter(|target| target.path != Path::EmulatedTensorCore) {
            let Some(mut results) = report.attempt(&row, target, || run_repeated(&row, batch, target)) else {
                continue;
            };
            let once = row.run(target).unwrap();
            for (name, sum) in results.extract_if(.., |(name, _)| is_shared(op, name)) {
                let got = Arrays::from([(name.clone(), Array::download(sum))]);
                let want = Arrays::from([(name.clone(), once[&name].map(|x| x * batch as f64))]);
                // Equal terms round the same way each time. The rows past 65,535 are 6% of 70,000.
                report.compare(&row, target, &got, &want, |_| Tolerance::OfLargest(0.03));
            }
            check_ends(&row, target, results, &mut report);
        }
    }
}

fn run_repeated(row: &Case, batch: usize, target: &Target) -> Result<Vec<(String, DispatchTensor)>, String> {
    let mut leaves = repeated_inputs(row, batch, target);
    let with_gradients = !row.cotangents.is_empty();
    leaves.0.values_mut().filter(|_| with_gradients).for_each(|tensor| *tensor = track(tensor.clone()));
    let outputs = row.call(&leaves, Some(target.path)).run().map_err(|error| error.to_string())?;
    let outputs = row.op.outputs().into_iter().zip(outputs);
    let results = outputs.clone().map(|(name, output)| (format!("out.{name}"), output));
    if !with_gradients {
        return Ok(results.collect());
    }
    let pairs = outputs.map(|(name, output)| {
        let cotangent = row.cotangents[name].upload(&target.device, output.dtype());
        (output, repeated(cotangent, batch))
    });
    let gradients = backward(pairs.collect());
    let grads =
        leaves.0.iter().map(|(name, leaf)| (format!("grad.{name}"), gradient(leaf, &gradients).unwrap()));
    Ok(results.chain(grads).collect())
}

/// A forward and a backward over 2³¹ elements hold about 46 GiB, and the pools need some slack.
const GRADIENT_BYTES: u64 = 70 << 30;

/// The device's memory in bytes, or 0 if it does not say.
fn capacity(target: &Target) -> u64 {
    match target.device.as_dispatch() {
        #[cfg(feature = "gpu")]
        burn::backend::DispatchDevice::Cube(device) => {
            device.client().properties().memory.max_memory().unwrap_or(0)
        }
        _ => 0,
    }
}

/// Sizes, the tensor that is to have just over so many elements, and whether there is a backward.
fn huge_cases(op: Op) -> Vec<(Sizes, &'static str, usize, bool)> {
    let long = op.sizes(1, 256).with_heads(1, 1);
    let long = long.with_head_sizes(long.key_size, 512);
    // With its gradients, a larger case would not fit in 80 GB.
    let mut cases = vec![
        (long, "y", 1 << 31, true),
        (long, "y", 1 << 32, false),
        (Sizes { time: 1, ..long }, "state", 1 << 31, false),
    ];
    // KDA's gates and Mamba-3's rotations grow with the keys, not with the values.
    match op {
        Op::Kda => cases.push((long.with_head_sizes(128, 64), "g", 1 << 31, false)),
        Op::Mamba3 => cases.push((long.with_head_sizes(128, 64), "B", 1 << 31, false)),
        _ => {}
    }
    cases
}

/// In a process of its own, because a device that accepts these calls fills tens of gigabytes.
#[test]
fn past_32_bit_indices_is_right_or_refused() {
    in_fresh_process(concat!(module_path!(), "::past_32_bit_indices_is_right_or_refused"), || {
        let mut report = Report::needing(GPUS);
        for op in Op::ALL {
            for (sizes, largest, elements, with_gradients) in huge_cases(op) {
                let row = Case::random(op, sizes).without(&["state"]);
                let batch = elements / row.shape(largest).iter().product::<usize>() + 2;
                let row = row.labelled(format_args!("{batch} times"));
                // The CPU's indices have 64 bits.
                for target in op.kernels().iter().filter(|target| target.is_gpu()) {
                    let has_room = with_gradients && capacity(target) >= GRADIENT_BYTES;
                    let row = if has_room { row.clone() } else { row.clone().reading(&[]) };
                    match row.call(&repeated_inputs(&row, batch, target), Some(target.path)).plan() {
                        Ok(_) => {
                            let mut results = run_repeated(&row, batch, target).unwrap();
                            results.retain(|(name, _)| !is_shared(op, name));
                            check_ends(&row, target, results, &mut report);
                            target.device.memory_cleanup();
                        }
                        Err(error) => report.verify(&row, target, || match &error {
                            Error::Unsupported { reason, .. } if reason.contains("at most") => Ok(()),
                            _ => Err(format!("names no limit: {error}")),
                        }),
                    }
                }
            }
        }
        String::new()
    });
}
