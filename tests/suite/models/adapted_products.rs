//! Hopper takes frozen weights, their adapters and the head's loss in products of its own.

use burn::{
    module::{Module, ModuleMapper, Param},
    tensor::{DType, Device, Tensor},
};
use burn_recurrent::{
    blocks::{GatedAttentionConfig, GatedDeltaNetConfig, GatedMlpConfig, Precision, Rwkv7ChannelMixConfig},
    models::{Architecture, LanguageModelConfig},
    train::{Batch, ClippedAdamWConfig, TrainerConfig, Tuning},
};

use super::{tokens, with_random_weights};
use crate::{
    blocks::harness::{walk, weights},
    support::{Array, Arrays, Random, Report, Tolerance, devices, track},
};

pub const WIDTH: usize = 72;
const DIMS: [usize; 2] = [3, 1500];

/// Stores the frozen matrices in a dtype.
pub struct Stored(pub DType);

impl ModuleMapper for Stored {
    fn map_float<const D: usize>(&mut self, param: Param<Tensor<D>>) -> Param<Tensor<D>> {
        let is_matrix = D == 2 && param.dims().contains(&WIDTH);
        param
            .map(|weight| weight.cast(DType::BF16).cast(if is_matrix { self.0 } else { DType::F32 }).detach())
    }
}

/// The loss, and what one step does to each adapter. With this epsilon that is in proportion to its gradient.
fn step(
    config: &LanguageModelConfig,
    tuning: &Tuning,
    device: &Device,
    dtype: DType,
    precision: Precision,
) -> Arrays {
    let device = device.clone().autodiff();
    let base = with_random_weights(config, &device, DType::F32)
        .with_precision(precision)
        .no_grad()
        .map(&mut Stored(dtype));
    let (model, mut random) = (tuning.apply(base, 0).unwrap(), Random::new(1));
    let mut start = weights(&model);
    start.retain(|name, _| name.contains("lora"));
    start.values_mut().for_each(|matrix| {
        *matrix = random.normal(&matrix.shape).map(|value| value / 16.0).rounded(DType::F32)
    });
    let optimizer =
        ClippedAdamWConfig::new().with_epsilon(1.0).with_weight_decay(0.0).with_max_gradient_norm(None);
    let model = walk(model, |name, old| match start.get(&name) {
        Some(matrix) => track(matrix.upload(&device, DType::F32)),
        None => old,
    });
    let mut trainer = TrainerConfig::new(optimizer).init(model).unwrap();

    // Under a third of the tokens have targets, so a whole chunk of the head has none.
    let places = || 0..(DIMS[0] * DIMS[1]) as i32;
    let targets = places().map(|place| if place % 100 < 30 { place % 7 } else { -1 });
    let batch = Batch::new(
        tokens(DIMS[0], places().map(|place| place * place % 7), &device),
        tokens(DIMS[0], targets, &device),
    );
    let loss = Array::from_tensor(trainer.step(1.0, batch).unwrap().loss);
    let end = weights(&trainer.into_model());
    let change =
        |(name, start): (String, Array)| (name.clone(), end[&name].zip(&start, |end, start| end - start));
    start.into_iter().map(change).chain([("loss".into(), loss)]).collect()
}

/// Ranks that fill part of a block of columns and more than one, and layers with and without adapters side by side.
#[test]
#[cfg_attr(not(feature = "cuda"), ignore = "needs the cuda feature")]
fn a_step_of_adapters_follows_the_cpu() {
    let blocks = vec![
        GatedDeltaNetConfig::new(WIDTH).with_key_size(24).with_value_size(24).into(),
        GatedMlpConfig::new(WIDTH).with_hidden_width(Some(333)).into(),
        GatedAttentionConfig::new(WIDTH).with_head_size(24).into(),
        Rwkv7ChannelMixConfig::new(WIDTH).with_hidden_width(Some(520)).into(),
    ];
    let config = LanguageModelConfig::new(Architecture::GatedDelta, 1000, WIDTH, blocks);
    let some = Tuning::lora(3, 6.0).with_only(["gate", "up", "value"]);
    let mut report = Report::needing(&["cuda"]);
    for (name, device) in devices().into_iter().filter(|(name, _)| *name == "cuda") {
        for (tuning, is_tied) in [(Tuning::lora(20, 10.0), true), (some.clone(), false)] {
            let config = config.clone().with_tied_head(is_tied);
            let want = step(&config, &tuning, &Device::flex(), DType::F32, Precision::Input);
            for dtype in [DType::BF16, DType::F32] {
                let got = step(&config, &tuning, &device, dtype, Precision::Bf16);
                report.compare(format!("{tuning:?}"), format!("{name}/{dtype:?}"), &got, &want, |_| {
                    Tolerance::Rms(0.03)
                });
            }
        }
    }
}
