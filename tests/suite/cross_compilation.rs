//! Every kernel compiles for the GPU that `scripts/compile-for` pretends to have, and no call is left to the reference.
//!
//! Nothing runs there, so no result is read. A kernel that does not compile or fit fails whatever downloads its output.

use std::{env, panic, process};

use burn::tensor::{DType, Device, Tensor};
use burn_recurrent::{
    Documents,
    blocks::Precision,
    device::{has_bf16, has_tensor_cores},
    generation::{GenerationConfig, Prompt},
    models::{Architecture, LanguageModel, LanguageModelConfig},
    ops::Path,
    train::{Batch, MuonConfig, TrainerConfig, Tuning},
};
use strum::VariantNames;

use crate::{
    attention::harness as attention,
    blocks::harness::weights,
    cells::case as cells,
    models::tokens,
    ops::harness::{Case, Op},
    support::{Logs, Report, Target, in_fresh_process},
};

/// Makes a test for each check.
macro_rules! test_each {
    ($($name:ident: $check:expr,)+) => {
        $(#[test]
        #[ignore = "needs scripts/compile-for"]
        fn $name() {
            on_stand_in(concat!(module_path!(), "::", stringify!($name)), $check);
        })+
    };
}

test_each! {
    wkv7: |target| compile_op(Op::Wkv7, target),
    gated_delta: |target| compile_op(Op::GatedDelta, target),
    ssd: |target| compile_op(Op::Ssd, target),
    kda: |target| compile_op(Op::Kda, target),
    mamba3: |target| compile_op(Op::Mamba3, target),
    causal_conv: |target| compile_op(Op::CausalConv, &Target { path: Path::Portable, ..target.clone() }),
    attention: compile_attention,
    cells: compile_cells,
    pretraining: compile_pretraining,
    fine_tuning: compile_fine_tuning,
    generation: compile_generation,
}

/// Checks f32, and bf16 where the GPU has it, on the paths that they take by default.
fn on_stand_in(test: &str, check: fn(&Target) -> Result<(), String>) {
    in_fresh_process(test, || {
        // CubeCL survives a panic on its device thread, and then serves the outputs as if the kernel had run.
        panic::set_hook(Box::new(|panic| {
            eprintln!("{panic}");
            process::exit(1)
        }));
        let (logs, mut report) = (Logs::capture(), Report::default());
        let (device_name, device) = stand_in();
        let half_path = if has_tensor_cores(&device) { Path::TensorCore } else { Path::Portable };
        let half = has_bf16(&device).then_some((half_path, DType::BF16));
        for (path, dtype) in [(Path::Portable, DType::F32)].into_iter().chain(half) {
            let target = Target { device_name, device: device.clone(), path, dtype };
            report.verify(test, &target, || {
                check(&target)?;
                device.sync().map_err(|error| error.to_string())?;
                logs.take_containing("reference path").pop().map_or(Ok(()), Err)
            });
        }
        String::new()
    });
}

/// `device::open` would refuse it, since its test kernel computes nothing.
fn stand_in() -> (&'static str, Device) {
    match env::var("STAND_IN_GPU").expect("scripts/compile-for names the GPU") {
        #[cfg(feature = "cuda")]
        gpu if gpu.starts_with("sm_") => ("cuda", Device::cuda(0)),
        #[cfg(feature = "rocm")]
        gpu if gpu.starts_with("gfx") => ("rocm", Device::rocm(0)),
        gpu => panic!("this build has no runtime for {gpu}"),
    }
}

/// Training on a batch that fills the device and on a sequence that is split, and a single step.
fn compile_op(op: Op, target: &Target) -> Result<(), String> {
    let sizes = |batch, time| match op {
        Op::CausalConv | Op::Wkv7 => op.sizes(batch, time),
        _ => op.sizes(batch, time).with_head_sizes(128, 128),
    };
    let long = Documents::from_lengths(&[70, 4026]).ok();
    let step = Case::random(op, sizes(1, 1)).reading(&[]);
    let cases = [Case::random(op, sizes(128, 65)), Case::seeded(op, sizes(1, 4096), long, 0), step];
    cases.iter().try_for_each(|case| case.run(target).map(drop))
}

fn compile_attention(target: &Target) -> Result<(), String> {
    [64, 128, 256].into_iter().try_for_each(|size| {
        let case = |lengths| attention::Case::seeded(attention::packed(lengths), [2, 1, size], &[9, 2]);
        case(&[130, 3]).run(target).and(case(&[1, 1]).forward_only().run(target)).map(drop)
    })
}

fn compile_cells(target: &Target) -> Result<(), String> {
    let case = |cell| cells::Case::random(cell, [2, 256], cells::rows(16, 3));
    cells::CELLS.into_iter().try_for_each(|cell| case(cell).run(target).map(drop))
}

const VOCABULARY: usize = 1024;

fn architectures() -> impl Iterator<Item = Architecture> {
    Architecture::VARIANTS.iter().map(|name| name.parse().expect("each name is an architecture's"))
}

fn hybrid(architecture: Architecture, target: &Target, device: &Device) -> LanguageModel {
    let precision = if target.is_half() { Precision::Bf16 } else { Precision::Input };
    let config = LanguageModelConfig::preset(architecture, VOCABULARY, 256, 3).with_attention_every(3);
    config.with_precision(precision).init_with_seed(0, device)
}

fn train(config: TrainerConfig, model: LanguageModel, device: &Device) -> Result<(), String> {
    let ids: Tensor<2, _> = tokens(1, 0..VOCABULARY as i32, device);
    let documents = Documents::from_lengths(&[70, VOCABULARY - 70]).unwrap();
    let mut trainer = config.with_replay(false).init(model).map_err(|error| error.to_string())?;
    let batch = Batch::new(ids.clone(), ids).with_documents(&documents);
    trainer.step_over(1e-3, [batch.clone(), batch]).map_err(|error| error.to_string())?;
    weights(&trainer.into_model());
    Ok(())
}

fn compile_pretraining(target: &Target) -> Result<(), String> {
    let device = target.device.clone().autodiff();
    architectures().try_for_each(|architecture| {
        train(TrainerConfig::recipe(architecture), hybrid(architecture, target, &device), &device)
    })
}

fn compile_fine_tuning(target: &Target) -> Result<(), String> {
    let device = target.device.clone().autodiff();
    let model = hybrid(Architecture::GatedDelta, target, &device);
    let config = TrainerConfig::recipe(Architecture::GatedDelta);
    train(config.clone().with_muon(Some(MuonConfig::new())), model.clone(), &device)?;
    train(config.with_recompute(true), Tuning::lora(16, 32.0).apply(model, 0).unwrap(), &device)
}

fn compile_generation(target: &Target) -> Result<(), String> {
    let config = GenerationConfig::new(3).with_top_p(0.9).with_replay(false);
    architectures().try_for_each(|architecture| {
        let model = hybrid(architecture, target, &target.device);
        let sequences = config.start(&model, [Prompt::new([1, 2, 3])]).and_then(|run| run.into_sequences());
        sequences.map(drop).map_err(|error| error.to_string())
    })
}
