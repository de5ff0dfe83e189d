//! Bad settings and arguments, and what a block says of its path and precision.

use burn::tensor::{DType, Device, Tensor};
use burn_recurrent::{
    Documents, Error,
    blocks::{
        GatedDeltaNetConfig, GatedMlpConfig, Mamba2Config, Precision, Rwkv7ChannelMixConfig,
        Rwkv7TimeMixConfig, State,
    },
    models::BlockConfig,
    ops::Path,
};

use super::harness::{AnyBlock, Case, every_kind, refused, set_weights};
use crate::{
    ops::harness::Tensors,
    support::{Array, Target, Tolerance, devices},
};

#[test]
fn bad_settings_are_named() {
    let time_mix = || Rwkv7TimeMixConfig::new(128);
    refused(Rwkv7TimeMixConfig::new(0).validate(), &["Rwkv7TimeMixConfig", "`width` is 0"]);
    refused(Rwkv7TimeMixConfig::new(100).validate(), &["`head_size` is 64", "divide `width`", "100"]);
    refused(time_mix().with_head_size(0).validate(), &["`head_size` is 0", "1 to 256"]);
    refused(time_mix().with_gate_rank(Some(0)).validate(), &["`gate_rank` is 0"]);
    refused(time_mix().with_layer(1).validate(), &["`layer` is 1", "0 to 0"]);
    refused(time_mix().with_layers(0).validate(), &["`layers` is 0"]);
    refused(time_mix().with_norm_epsilon(f64::NAN).validate(), &["`norm_epsilon` is NaN"]);
    refused(Rwkv7ChannelMixConfig::new(usize::MAX).validate(), &["`width`"]);
    refused(GatedMlpConfig::new(8).with_hidden_width(Some(0)).validate(), &["`hidden_width` is 0"]);

    let gated_delta = || GatedDeltaNetConfig::new(768);
    refused(gated_delta().with_key_heads(Some(4)).validate(), &["`key_heads` is 4", "which is 6"]);
    refused(gated_delta().with_key_heads(Some(0)).validate(), &["`key_heads` is 0"]);
    refused(gated_delta().with_value_heads(Some(usize::MAX)).validate(), &["`value_heads`"]);
    refused(gated_delta().with_value_size(0).validate(), &["`value_size` is 0", "1 to 512"]);
    refused(gated_delta().with_key_size(257).validate(), &["`key_size` is 257"]);
    refused(gated_delta().with_conv_width(1).validate(), &["`conv_width` is 1", "2 to 16"]);

    let mamba2 = || Mamba2Config::new(128);
    refused(mamba2().with_head_size(48).validate(), &["`head_size` is 48", "256"]);
    refused(mamba2().with_groups(3).validate(), &["`groups` is 3", "which is 4"]);
    refused(mamba2().with_expand(usize::MAX).validate(), &["`expand`"]);
    refused(mamba2().with_step_limits(Some([0.2, 0.1])).validate(), &["`step_limits` is [0.2, 0.1]"]);
    refused(mamba2().with_norm_epsilon(0.0).validate(), &["`norm_epsilon` is 0"]);
}

#[test]
#[should_panic(expected = "Mamba2Config: `groups` is 0")]
fn init_panics_with_the_reason() {
    Mamba2Config::new(64).with_groups(0).init(&Device::flex());
}

#[test]
#[should_panic(expected = "Mamba2: `x` has shape [1, 2, 3], but needs [batch, time, 32]")]
fn forward_panics_with_the_reason() {
    let device = Device::flex();
    Mamba2Config::new(32).init(&device).forward(Tensor::zeros([1, 2, 3], &device), None);
}

fn upload(case: &Case, device: &Device, dtype: DType) -> Tensors {
    Tensors(case.inputs.iter().map(|(name, array)| (name.clone(), array.upload(device, dtype))).collect())
}

#[test]
fn bad_arguments_are_named() {
    let device = Device::flex();
    for config in every_kind(4) {
        let (block, case) = (AnyBlock::new(&config, &device), Case::seeded(config, [2, 3], None));
        let inputs = upload(&case, &device, DType::F32);
        let with = |name: &str, tensor| {
            let mut inputs = inputs.clone();
            inputs.0.insert(name.into(), tensor);
            block.forward(&inputs, None).map(drop)
        };
        for (name, array) in &case.inputs {
            let argument = format!("{name}`");
            let mut shape = array.shape.clone();
            *shape.last_mut().unwrap() += 1;
            refused(
                with(name, array.resized(&shape).upload(&device, DType::F32)),
                &[&argument, &format!("{shape:?}")],
            );
            if name != "x" {
                refused(
                    with(name, array.slice(0, 0..1).upload(&device, DType::F32)),
                    &[&argument, "needs [2, "],
                );
                refused(with(name, array.upload(&device, DType::F64)), &[&argument, "is f64", "f32"]);
            }
            for (_, other) in devices().iter().filter(|(_, other)| *other != device) {
                refused(with(name, array.upload(other, DType::F32)), &[&argument, "where the weights are"]);
            }
        }
        refused(
            with("x", Array::full(&[2, 0, 8], 0.0).upload(&device, DType::F32)),
            &["`x`", "at least one token"],
        );
        if case.inputs.contains_key("history") {
            let documents = Documents::from_lengths(&[2, 4]).unwrap();
            refused(block.forward(&inputs, Some(&documents)).map(drop), &["`documents`", "[1, 6]", "[2, 3]"]);
        }
    }
}

/// No memory could hold a projection of these inputs.
#[test]
fn what_cannot_run_is_refused_before_any_projection() {
    for (name, device) in devices() {
        let many =
            |side: usize| Tensor::<3>::zeros([1, 1, 128], &device).expand([side, side, 128]).into_dispatch();
        for config in every_kind(64) {
            let block = AnyBlock::new(&config, &device);
            let forward = |block: &AnyBlock, side| {
                let mut inputs = Tensors([("x".into(), many(side))].into());
                if matches!(&config, BlockConfig::Rwkv7TimeMix(config) if config.layer > 0) {
                    inputs.0.insert("v_first".into(), many(side));
                }
                block.forward(&inputs, None).map(drop)
            };
            refused(forward(&block, 1 << 16), &["`x`", "at most 2147483647 tokens"]);
            if name != "cpu" {
                refused(forward(&block, 1 << 15), &["at most"]);
            } else if !matches!(block, AnyBlock::Mlp(_)) {
                let block = block.with(Some(Path::Portable), Precision::Input);
                refused(forward(&block, 1 << 15), &["portable path cannot"]);
            }
        }
    }
}

#[test]
fn parts_that_a_block_lacks_or_needs_are_named() {
    let device = Device::flex();
    let x = || Tensor::zeros([1, 2, 64], &device);
    let time_mix = |layer| Rwkv7TimeMixConfig::new(64).with_layer(layer).with_layers(2).init(&device);
    refused(time_mix(1).try_forward(x(), None, None), &["`v_first` is absent", "layer 1"]);
    refused(time_mix(0).try_forward_with_v_first(x(), Some(x()), None, None), &["`v_first`", "absent"]);
    let state = State::default().with_recurrent(Tensor::zeros([1, 1, 64, 64], &device));
    let channel_mix = Rwkv7ChannelMixConfig::new(64).init(&device);
    refused(channel_mix.try_forward(x(), None, Some(state)), &["`state.recurrent`", "absent"]);
}

#[test]
fn blocks_take_the_fastest_path_and_say_so() {
    for (name, device) in devices() {
        let x = Tensor::zeros([2, 100, 128], &device);
        for config in every_kind(64) {
            let plan = |path, precision| -> Option<Result<Path, Error>> {
                let plan = match AnyBlock::new(&config, &device).with(path, precision) {
                    AnyBlock::TimeMix(block) => block.plan(&x, None),
                    AnyBlock::GatedDelta(block) => block.plan(&x, None),
                    AnyBlock::Mamba(block) => block.plan(&x, None),
                    _ => return None,
                };
                Some(plan.map(|plan| plan.path()))
            };
            let Some(in_f32) = plan(None, Precision::Input) else { continue };
            let in_bf16 = plan(None, Precision::Bf16).unwrap();
            assert_eq!(in_f32, Ok(if name == "cpu" { Path::Cpu } else { Path::Portable }));
            match name {
                "cpu" => assert_eq!(in_bf16, Ok(Path::Cpu)),
                "cuda" => assert_eq!(in_bf16, Ok(Path::TensorCore)),
                _ if burn_recurrent::device::has_bf16(&device) => assert_eq!(in_bf16, Ok(Path::Portable)),
                _ => refused(in_bf16, &["no bf16", "with_precision"]),
            }
            assert_eq!(plan(Some(Path::Reference), Precision::Input), Some(Ok(Path::Reference)));
            // Cooperative matrices take f32 on request.
            if !crate::support::has_bf16_fragments(&device) {
                refused(
                    plan(Some(Path::TensorCore), Precision::Input).unwrap(),
                    &["tensor-core path cannot"],
                );
            }
        }
    }
}

#[test]
fn the_output_has_the_inputs_dtype_and_the_state_is_wide() {
    let device = Device::flex();
    for config in every_kind(8) {
        let mut case = Case::seeded(config.clone(), [1, 5], None).without_state();
        case.cotangents.clear();
        let want = &case.run(&Target::oracle()).unwrap()["out.y"];
        let block = set_weights(AnyBlock::new(&config, &device), &case.weights, DType::F32);
        for dtype in [DType::F64, DType::F32, DType::BF16, DType::F16] {
            for precision in [Precision::Input, Precision::Bf16] {
                let block = block.clone().with(None, precision);
                let outputs = block.forward(&upload(&case, &device, dtype), None).unwrap();
                let y = outputs.get::<3>("y");
                assert_eq!(y.dtype(), dtype);
                let error = Tolerance::Rms(0.03).check(&Array::from_tensor(y), want).unwrap();
                let is_rounded = precision == Precision::Bf16 || dtype.size() == 2;
                assert_eq!(error > 1e-4, is_rounded, "{case} in {dtype:?} with {precision:?}");
                let wide = if is_rounded { DType::F32 } else { dtype };
                assert!(outputs.optional::<4>("recurrent").is_none_or(|state| state.dtype() == wide));
                assert!(outputs.optional::<3>("history").is_none_or(|state| state.dtype() == wide));
            }
        }
    }
}
