//! Times the ops, forward and backward, and prints one line of JSON for each case.
//!
//! ```sh
//! cargo bench --features cuda --bench speed -- 'gdn-*' conv
//! cargo bench --features cuda --bench speed -- gdn-train --key-size 64,128 --value-size 128,256
//! ```
//!
//! The options for sizes take comma lists, and each case runs at every combination of them.
//!
//! Every input needs a gradient, and the forward is the training forward. Times are medians of 30
//! runs after 5 warm-ups, in milliseconds.
//!
//! | Field | What it is |
//! |---|---|
//! | `fwd_ms`, `fwd_bwd_ms` | device timestamps around calls queued back to back, so host time counts |
//! | `gpu_*_ms` | GPU time alone, with the L2 cache evicted before each run |
//! | `gpu_by` | `graph` for replays of a captured graph; `timestamps` where capture failed, which counts any wait for the host |
//! | `peak_mib` | memory in use on a GPU, with inputs, outputs and gradients: see [`measure::peak_bytes`] |
//! | `floor_*_ms` | the bytes that must move, over 3.0 TB/s |
//! | `not_bit_identical` | the results that differ over three runs |
//! | `rel_rms_error` | against the CPU path in f64 on the same inputs, for one row of 512 tokens |

mod baseline;
mod cases;
mod checks;
mod measure;
mod sweep;
mod workload;

use std::{num::NonZeroUsize, panic::AssertUnwindSafe, process::ExitCode};

use anyhow::{Result, anyhow, ensure};
use burn::tensor::{DType, Device};
use burn_recurrent::{
    device::{self, DeviceChoice},
    ops::{Path, Plan},
};
use clap::{Parser, ValueEnum};
use serde::Serialize;

use self::{
    cases::{Case, Method, Sizes},
    checks::Checks,
    measure::Timer,
    sweep::{Sweep, pairs},
    workload::Workload,
};

const BYTES_PER_MS: f64 = 3.0e9;

/// Times the ops, forward and backward, and prints one line of JSON for each case.
#[derive(Parser)]
struct Options {
    /// The cases to run; globs are allowed.
    #[arg(default_value = "*")]
    cases: Vec<glob::Pattern>,
    /// Prints the selected cases and stops.
    #[arg(long)]
    list: bool,
    /// auto, cpu, wgpu or cuda.
    #[arg(long, default_value_t)]
    device: DeviceChoice,
    /// Insists on a path, or on each of a comma list in turn.
    #[arg(long, value_delimiter = ',')]
    path: Vec<PathName>,
    /// Times `ssd` as a chunked form in Burn's tensor operations, with each of these chunk lengths.
    #[arg(long, value_delimiter = ',', value_name = "CHUNK")]
    baseline: Vec<NonZeroUsize>,
    /// The dtype of the activations [default: bf16 on CUDA, f32 elsewhere].
    #[arg(long)]
    dtype: Option<Precision>,
    #[command(flatten)]
    sweep: Sweep,
    /// Leaves out the checks, and times 3 runs after 1 warm-up.
    #[arg(long)]
    quick: bool,
    /// Replaces the number of timed runs, and warms up with a third as many.
    #[arg(long)]
    runs: Option<NonZeroUsize>,
    /// Leaves out the `gpu_*` times, which take most of a slow path's runs.
    #[arg(long)]
    eager_only: bool,
    /// Cargo passes this to every benchmark.
    #[arg(long = "bench", hide = true)]
    _bench: bool,
}

impl Options {
    fn methods(&self) -> Vec<Method> {
        let paths = self.path.iter().map(|path| match path {
            PathName::Reference => Path::Reference,
            PathName::Cpu => Path::Cpu,
            PathName::Portable => Path::Portable,
            PathName::TensorCore => Path::TensorCore,
            PathName::EmulatedTensorCore => Path::EmulatedTensorCore,
        });
        let baselines = self.baseline.iter().map(|chunk| Method::Baseline(chunk.get()));
        let methods: Vec<_> = paths.map(|path| Method::Library(Some(path))).chain(baselines).collect();
        if methods.is_empty() { vec![Method::Library(None)] } else { methods }
    }
}

#[derive(Clone, Copy, ValueEnum)]
enum PathName {
    Reference,
    Cpu,
    Portable,
    TensorCore,
    EmulatedTensorCore,
}

#[derive(Clone, Copy, ValueEnum)]
enum Precision {
    Bf16,
    F16,
    F32,
}

#[derive(Serialize)]
struct Row {
    case: String,
    device: String,
    #[serde(flatten)]
    sizes: Sizes,
    #[serde(skip_serializing_if = "Option::is_none")]
    baseline_chunk: Option<usize>,
    #[serde(flatten)]
    outcome: Outcome,
}

#[derive(Serialize)]
#[serde(untagged)]
enum Outcome {
    Measured(Box<Figures>),
    Failed { error: String },
}

#[derive(Serialize)]
struct Figures {
    /// The activations' dtype.
    variant: &'static str,
    #[serde(skip_serializing_if = "Option::is_none")]
    path: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    fallback_reason: Option<String>,
    fwd_ms: f64,
    fwd_bwd_ms: f64,
    #[serde(skip_serializing_if = "Option::is_none")]
    peak_mib: Option<u64>,
    floor_fwd_ms: f64,
    floor_fwd_bwd_ms: f64,
    #[serde(flatten)]
    checks: Option<Checks>,
    #[serde(flatten)]
    gpu: Option<measure::GpuTimes>,
}

fn main() -> Result<ExitCode> {
    let options = Options::parse();
    let cases = select(&options)?;
    if options.list {
        cases.iter().for_each(|case| println!("{}", case.name));
        return Ok(ExitCode::SUCCESS);
    }
    let device = device::open(options.device)?;
    let mut code = ExitCode::SUCCESS;
    let variants = cases.iter().flat_map(|case| options.sweep.variants(case));
    for (case, method) in pairs(variants.collect(), options.methods()) {
        // CubeCL reports some failures by panicking, and the other cases are still worth having.
        let figures = std::panic::catch_unwind(AssertUnwindSafe(|| run(&case, method, &device, &options)))
            .unwrap_or_else(|_| Err(anyhow!("panicked: see the message above")));
        let outcome = figures.map(Box::new).map(Outcome::Measured).unwrap_or_else(|error| {
            code = ExitCode::FAILURE;
            Outcome::Failed { error: format!("{error:#}") }
        });
        let baseline_chunk = if let Method::Baseline(chunk) = method { Some(chunk) } else { None };
        let row = Row {
            case: case.name,
            device: device::name(&device),
            sizes: case.sizes,
            baseline_chunk,
            outcome,
        };
        println!("{}", serde_json::to_string(&row)?);
        device.memory_cleanup();
    }
    Ok(code)
}

fn select(options: &Options) -> Result<Vec<Case>> {
    let (all, mut selected) = (cases::all(), Vec::<Case>::new());
    for pattern in &options.cases {
        let matches: Vec<_> = all.iter().filter(|case| pattern.matches(&case.name)).collect();
        ensure!(!matches.is_empty(), "no case matches `{pattern}`: `--list` prints them all");
        for case in matches {
            if selected.iter().all(|other| other.name != case.name) {
                selected.push(case.clone());
            }
        }
    }
    Ok(selected)
}

fn run(case: &Case, method: Method, device: &Device, options: &Options) -> Result<Figures> {
    let dtype = match options.dtype {
        Some(Precision::Bf16) => DType::BF16,
        Some(Precision::F16) => DType::F16,
        None if is_cuda(device) => DType::BF16,
        Some(Precision::F32) | None => DType::F32,
    };
    ensure!(device.supports_dtype(dtype), "this device does not compute in {}", dtype.name());
    let workload = Workload::new(case, device, dtype, method)?;
    let (forward, both) = (|| workload.forward(), || workload.forward_backward());
    let timer = match options.runs.map(usize::from) {
        Some(runs) => Timer::new(device, runs.div_ceil(3), runs),
        None if options.quick => Timer::new(device, 1, 3),
        None => Timer::new(device, 5, 30),
    };
    let (input_bytes, output_bytes) = workload.bytes();
    let floor = |bytes| measure::rounded(bytes as f64 / BYTES_PER_MS);

    let (fwd_ms, fwd_bwd_ms) = (timer.eager_ms(forward)?, timer.eager_ms(both)?);
    // The inputs and the outputs' gradients are there before the run.
    let peak_mib = measure::peak_bytes(device, both)?.map(|bytes| (input_bytes + output_bytes + bytes) >> 20);
    let mut checks = None;
    if !options.quick {
        checks =
            Some(Checks::new(&workload, &Workload::new(&case.for_error_check(), device, dtype, method)?)?);
    }
    Ok(Figures {
        variant: dtype.name(),
        path: workload.plan().map(|plan| plan.path().to_string()),
        fallback_reason: workload.plan().and_then(Plan::fallback_reason).map(String::from),
        fwd_ms,
        fwd_bwd_ms,
        peak_mib,
        floor_fwd_ms: floor(input_bytes + output_bytes),
        floor_fwd_bwd_ms: floor(3 * input_bytes + 2 * output_bytes),
        checks,
        gpu: if options.eager_only { None } else { timer.gpu_times(forward, both)? },
    })
}

fn is_cuda(device: &Device) -> bool {
    match device.as_dispatch() {
        #[cfg(feature = "cuda")]
        burn::backend::DispatchDevice::Cube(burn_cubecl::CubeDevice::Cuda(_)) => true,
        _ => false,
    }
}
