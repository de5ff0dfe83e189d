//! Times the ops, forward and backward, and whole training steps. It prints one line of JSON for each case.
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
//! | `fwd_ms`, `fwd_bwd_ms` | device timestamps around each call, so all of its host time counts |
//! | `wall_fwd_bwd_ms` | the wall clock, over rounds of calls queued back to back |
//! | `wall_graph_fwd_bwd_ms` | the same, over replays of a captured graph |
//! | `gpu_*_ms` | GPU time alone, with the L2 cache evicted before each run |
//! | `gpu_by` | `graph` for replays of a captured graph; `timestamps` where capture failed, which counts any wait for the host |
//! | `peak_mib` | memory in use on a GPU, with inputs, outputs and gradients: see [`measure::peak_bytes`] |
//! | `floor_*_ms` | the bytes that must move, over 3.0 TB/s |
//! | `not_bit_identical` | the results that differ over three runs |
//! | `rel_rms_error` | against the CPU path in f64 on the same inputs, for one row of 512 tokens |
//!
//! The `step-*` cases train a model on the path that the library chooses, and have other fields:
//!
//! | Field | What it is |
//! |---|---|
//! | `first_step_s` | seconds to the end of the first step, compiling included: from the start of the process for its first case |
//! | `step_ms`, `tokens_per_s` | the mean by the wall clock, over steps queued back to back |
//! | `replayed` | whether those steps replayed a graph |
//! | `tflops`, `utilisation` | 6 operations a token for each parameter but the embedding's, and their share of an H100's or H200's 989 |
//! | `peak_mib`, `growth_mib` | all that the GPU's pools hold at their largest, and how much they grew over the timed steps |
//! | `losses` | of the first step and the last, on the same batch |
//!
//! `--peer-run` repeats a run of `scripts/train_fla.py`. Each pair of losses is ours and the peer's.
//!
//! | Field | What it is |
//! |---|---|
//! | `first_loss` | before any update |
//! | `final_loss`, `final_gap` | the mean of the last 20 steps, and ours less the peer's |
//! | `largest_gap` | at any one step |

mod baseline;
mod blocks;
mod cases;
mod checks;
mod convergence;
mod from_parts;
mod gru;
mod measure;
mod steps;
mod sweep;
mod workload;

use std::{num::NonZeroUsize, panic::AssertUnwindSafe, path::PathBuf, process::ExitCode, time::Instant};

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
    steps::{Model, StepFigures},
    sweep::{Sweep, pairs},
    workload::Workload,
};

/// As in `pretrain`. Burn frees much on another thread than allocated it, at which glibc is slow.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

const BYTES_PER_MS: f64 = 3.0e9;

/// Times the ops, forward and backward, and whole training steps. It prints one line of JSON for each case.
#[derive(Parser)]
struct Options {
    /// The cases to run; globs are allowed.
    #[arg(default_value = "*")]
    cases: Vec<glob::Pattern>,
    /// In place of any case, trains from the weights and batches that `scripts/train_fla.py` left in a folder.
    #[arg(long, value_name = "FOLDER", num_args = 1.., conflicts_with_all = ["cases", "list"])]
    peer_run: Vec<PathBuf>,
    /// Prints the selected cases and stops.
    #[arg(long)]
    list: bool,
    /// auto, cpu, wgpu, cuda or rocm.
    #[arg(long, default_value_t)]
    device: DeviceChoice,
    /// Insists on a path, or on each of a comma list in turn.
    #[arg(long, value_delimiter = ',')]
    path: Vec<PathName>,
    /// Times `ssd` as a chunked form in Burn's tensor operations, with each of these chunk lengths.
    #[arg(long, value_delimiter = ',', value_name = "CHUNK")]
    baseline: Vec<NonZeroUsize>,
    /// Times `gru` as Burn's own module, which loops over time on the host.
    #[arg(long)]
    burn: bool,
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
    /// Leaves out the `gpu_*` and `wall_*` times, which take most of a slow path's runs.
    #[arg(long)]
    eager_only: bool,
    /// Makes a step run each block again for its backward.
    #[arg(long)]
    recompute: bool,
    /// Makes a step launch every kernel itself, in place of replaying a graph.
    #[arg(long)]
    no_replay: bool,
    /// Cargo passes this to every benchmark.
    #[arg(long = "bench", hide = true)]
    _bench: bool,
}

impl Options {
    /// The number of warm-ups, and of timed runs.
    fn counts(&self) -> [usize; 2] {
        match self.runs.map(usize::from) {
            Some(runs) => [runs.div_ceil(3), runs],
            None if self.quick => [1, 3],
            None => [5, 30],
        }
    }

    fn dtype(&self, device: &Device) -> Result<DType> {
        let dtype = match self.dtype {
            Some(Precision::Bf16) => DType::BF16,
            Some(Precision::F16) => DType::F16,
            None if is_cuda(device) => DType::BF16,
            Some(Precision::F32) | None => DType::F32,
        };
        ensure!(device.supports_dtype(dtype), "this device does not compute in {}", dtype.name());
        Ok(dtype)
    }

    fn methods(&self) -> Vec<Method> {
        let paths = self.path.iter().map(|path| match path {
            PathName::Reference => Path::Reference,
            PathName::Cpu => Path::Cpu,
            PathName::Portable => Path::Portable,
            PathName::TensorCore => Path::TensorCore,
            PathName::EmulatedTensorCore => Path::EmulatedTensorCore,
        });
        let baselines = self.baseline.iter().map(|chunk| Method::Baseline(chunk.get()));
        let baselines = baselines.chain(self.burn.then_some(Method::Burn));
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
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    burn: bool,
    #[serde(flatten)]
    outcome: Outcome,
}

#[derive(Serialize)]
#[serde(untagged)]
enum Outcome {
    Op(Box<Figures>),
    Step(StepFigures),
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

#[derive(Clone)]
enum Subject {
    Op(Case),
    Step(&'static Model),
}

impl Subject {
    fn name(&self) -> &str {
        match self {
            Self::Op(case) => &case.name,
            Self::Step(model) => model.name,
        }
    }

    fn sizes(&self) -> Sizes {
        match self {
            Self::Op(case) => case.sizes,
            Self::Step(model) => model.sizes,
        }
    }

    fn time(
        &self,
        sizes: Sizes,
        method: Method,
        device: &Device,
        options: &Options,
        start: Instant,
    ) -> Result<Outcome> {
        Ok(match self {
            Self::Op(case) => {
                Outcome::Op(Box::new(time_op(&Case { sizes, ..case.clone() }, method, device, options)?))
            }
            Self::Step(model) => {
                ensure!(
                    matches!(method, Method::Library(None)),
                    "`--path`, `--baseline` and `--burn` are for ops, not steps"
                );
                Outcome::Step(model.time(sizes, device, options, start)?)
            }
        })
    }
}

fn main() -> Result<ExitCode> {
    let mut start = Instant::now();
    let options = Options::parse();
    let subjects = select(&options)?;
    if options.list {
        subjects.iter().for_each(|subject| println!("{}", subject.name()));
        return Ok(ExitCode::SUCCESS);
    }
    let device = device::open(options.device)?;
    if !options.peer_run.is_empty() {
        for folder in &options.peer_run {
            let comparison = convergence::compare(folder, &device, options.dtype(&device)?)?;
            println!("{}", serde_json::to_string(&comparison)?);
        }
        return Ok(ExitCode::SUCCESS);
    }
    let mut code = ExitCode::SUCCESS;
    for subject in subjects {
        for (sizes, method) in pairs(options.sweep.variants(subject.sizes()), options.methods()) {
            // CubeCL reports some failures by panicking, and the other cases are still worth having.
            let outcome = std::panic::catch_unwind(AssertUnwindSafe(|| {
                subject.time(sizes, method, &device, &options, start)
            }))
            .unwrap_or_else(|_| Err(anyhow!("panicked: see the message above")))
            .unwrap_or_else(|error| {
                code = ExitCode::FAILURE;
                Outcome::Failed { error: format!("{error:#}") }
            });
            let baseline_chunk = if let Method::Baseline(chunk) = method { Some(chunk) } else { None };
            let row = Row {
                case: subject.name().into(),
                device: device::name(&device),
                sizes,
                baseline_chunk,
                burn: matches!(method, Method::Burn),
                outcome,
            };
            println!("{}", serde_json::to_string(&row)?);
            device.memory_cleanup();
            start = Instant::now();
        }
    }
    Ok(code)
}

fn select(options: &Options) -> Result<Vec<Subject>> {
    let ops = cases::all().into_iter().map(Subject::Op);
    let (all, mut selected) =
        (ops.chain(steps::MODELS.iter().map(Subject::Step)).collect::<Vec<_>>(), Vec::<Subject>::new());
    for pattern in &options.cases {
        let matches: Vec<_> = all.iter().filter(|subject| pattern.matches(subject.name())).collect();
        ensure!(!matches.is_empty(), "no case matches `{pattern}`: `--list` prints them all");
        for subject in matches {
            if selected.iter().all(|other| other.name() != subject.name()) {
                selected.push(subject.clone());
            }
        }
    }
    Ok(selected)
}

fn time_op(case: &Case, method: Method, device: &Device, options: &Options) -> Result<Figures> {
    let (dtype, [warm_ups, runs]) = (options.dtype(device)?, options.counts());
    let workload = Workload::new(case, device, dtype, method)?;
    let (forward, both) = (|| workload.forward(), || workload.forward_backward());
    let timer = Timer::new(device, warm_ups, runs);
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
