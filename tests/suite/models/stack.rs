//! The model's forward pass.

use burn::{
    module::Module,
    tensor::{DType, Device, Int, Tensor},
};
use burn_recurrent::{
    Documents,
    blocks::{Mamba2Config, Precision, Rwkv7TimeMixConfig, State},
    models::{Architecture, BlockConfig, LanguageModel, LanguageModelConfig, ModelState},
    ops::Path,
    train::CrossEntropy,
};

use super::{ARCHITECTURES, hybrid, tokens, with_random_weights};
use crate::{
    blocks::harness::{Oracle, leaves, refused, weights},
    ops::harness::Tensors,
    support::{Array, Tolerance, devices, gradient},
};

/// The logits of one row, from the blocks' oracle and the model's weights.
pub fn oracle(model: &LanguageModel, ids: &[i32]) -> Array {
    let upload = |(name, array): (String, Array)| (name, array.upload(&Device::flex(), DType::F64));
    Array::from_tensor(oracle_of(
        model.config(),
        &Tensors(weights(model).into_iter().map(upload).collect()),
        ids,
    ))
}

/// As [`oracle`], for f64 weights that may be tracked.
pub fn oracle_of(config: &LanguageModelConfig, top: &Tensors, ids: &[i32]) -> Tensor<3> {
    let under = |prefix: &str| {
        let own = top.0.iter().filter_map(|(name, x)| Some((name.strip_prefix(prefix)?.into(), x.clone())));
        Tensors(own.collect())
    };
    let stack = Oracle { operands: DType::F64, weights: top, inputs: &Tensors::default(), documents: None };
    let norm = |name: &str, x| stack.norm(name, x, config.width, config.norm_epsilon);

    let rows = ids.iter().map(|&id| top.get::<2>("embedding.weight").narrow(0, id as usize, 1));
    let mut stream = Tensor::cat(rows.collect(), 0).unsqueeze();
    if config.embedding_norm {
        stream = norm("embedding_norm", stream);
    }
    let mut inputs = Tensors::default();
    for (index, block) in config.blocks.iter().enumerate() {
        inputs
            .0
            .insert("x".into(), norm(&format!("blocks.{index}.pre_norm"), stream.clone()).into_dispatch());
        let weights = &under(&format!("blocks.{index}.block."));
        let mut outputs = Oracle { weights, inputs: &inputs, ..stack }.forward(block);
        inputs.0.extend(outputs.0.remove_entry("v_first"));
        stream = stream + outputs.get("y");
    }
    let head =
        if config.tied_head { top.get::<2>("embedding.weight").transpose() } else { top.get("head.weight") };
    norm("final_norm", stream).matmul(head.unsqueeze())
}

#[test]
fn presets_follow_the_oracle() {
    let (device, ids) = (Device::flex(), [3, 1, 4, 1, 5, 9, 2, 6]);
    // Counted from each architecture's layers, for a vocabulary of 10.
    for (architecture, parameters) in ARCHITECTURES.into_iter().zip([130_880, 160_836, 87_116]) {
        let config = LanguageModelConfig::preset(architecture, 10, 64, 2);
        let model = with_random_weights(&config, &device, DType::F64);
        assert_eq!(model.num_params(), parameters, "{architecture}");
        let (logits, _) = model.forward(tokens(1, ids, &device), None);
        Tolerance::OfLargest(1e-7).check(&Array::from_tensor(logits), &oracle(&model, &ids)).unwrap();
        assert_eq!(architecture.to_string().parse(), Ok(architecture));
    }
}

#[test]
fn a_hybrid_follows_the_oracle_whole_packed_and_in_pieces() {
    let ids = Vec::from_iter((0..72).map(|place| place * place % 31));
    for (name, device) in devices() {
        let model = with_random_weights(&hybrid(32, 64), &device.clone().autodiff(), DType::F32);
        let run = |range: std::ops::Range<usize>, state| {
            model.forward(tokens(1, ids[range].to_vec(), &device), state)
        };
        let check = |got: Tensor<3>, want: &Array| {
            Tolerance::F32
                .check(&Array::from_tensor(got), want)
                .unwrap_or_else(|error| panic!("{name}: {error}"))
        };
        let (first, state) = run(0..5, None);
        check(Tensor::cat(vec![first, run(5..72, Some(state.detach())).0], 1), &oracle(&model, &ids));

        let documents = Documents::from_lengths(&[5, 67]).unwrap();
        let (packed, _) = model.forward_packed(tokens(1, ids.clone(), &device), &documents, None);
        check(packed, &Array::concat(&[&oracle(&model, &ids[..5]), &oracle(&model, &ids[5..])], 1));
    }
}

#[test]
fn one_documents_loss_has_no_gradient_to_anothers_tokens() {
    for (name, device) in devices() {
        let model = with_random_weights(&hybrid(32, 64), &device.clone().autodiff(), DType::F32);
        let resets = Vec::from_iter((0..72).map(|place| place == 5 || place == 71));
        let documents = Documents::from_reset_mask(&resets, [2, 36]).unwrap();
        // Only the two middle documents have the tokens from 16 on, and only they have targets.
        let is_middle = |place: i32| (5..71).contains(&place);
        let inputs = tokens(2, (0..72).map(|place| place % 16 + 16 * i32::from(is_middle(place))), &device);
        let targets = tokens(2, (0..72).map(|place| if is_middle(place) { place % 32 } else { -1 }), &device);
        let (logits, _) = model.forward_packed(inputs, &documents, None);
        let gradients = CrossEntropy::new().mean(logits, targets).unwrap().backward();

        let rows = Array::download(gradient(&leaves(&model)["embedding.weight"], &gradients).unwrap());
        assert!(rows.slice(0, 0..16).values.iter().all(|&value| value == 0.0), "a leak on {name}");
        assert!(rows.slice(0, 16..32).values.iter().all(|value| value.is_normal()), "on {name}");
    }
}

#[test]
fn a_token_outside_the_vocabulary_is_not_hidden() {
    for (name, device) in devices() {
        let mut config = hybrid(32, 64);
        config.blocks = vec![config.blocks.swap_remove(3)];
        let model = config.init_with_seed(0, &device);
        let (logits, _) = model.forward(tokens(3, [-1, 31, 32], &device), None);
        let logits = Array::from_tensor(logits);
        Tolerance::F32.check(&logits.slice(0, 1..2), &oracle(&model, &[31])).unwrap();
        for row in [0, 2] {
            assert!(logits.slice(0, row..row + 1).values.iter().all(|logit| logit.is_nan()), "on {name}");
        }
    }
}

#[test]
fn a_pad_id_outside_the_vocabulary_changes_no_gradient() {
    for (name, device) in devices() {
        let model = with_random_weights(&hybrid(32, 64), &device.clone().autodiff(), DType::F32);
        let documents = Documents::from_padded_lengths(&[36, 5], 36).unwrap();
        let padded = |pad| tokens(2, (0..72).map(|place| if place < 41 { place % 32 } else { pad }), &device);
        let gradients = |pad| {
            let (logits, _) = model.forward_packed(padded(pad), &documents, None);
            let gradients = CrossEntropy::new().mean(logits, padded(-100)).unwrap().backward();
            Vec::from_iter(
                leaves(&model).values().map(|leaf| Array::download(gradient(leaf, &gradients).unwrap())),
            )
        };
        let want = gradients(7);
        // A NaN is unequal to everything.
        assert!([-1, -100, 32].into_iter().all(|pad| gradients(pad) == want), "on {name}");
    }
}

#[test]
fn what_cannot_run_is_refused_before_the_embedding() {
    let many = |side: usize, device: &Device| Tensor::<2, Int>::zeros([1, 1], device).expand([side, side]);
    for (name, device) in devices() {
        let model = hybrid(1 << 16, 8).init_with_seed(0, &device);
        if name == "cpu" {
            // Had the embedding begun, it would have run out of memory.
            let result = model.with_path(Path::Portable).try_forward(many(1 << 15, &device), None, None);
            refused(result, &["portable path cannot"]);
        } else {
            // Only the logits are too large, and a trainer never holds them all.
            assert_eq!(model.plans(&many(1 << 8, &device), None).unwrap().len(), 4);
            refused(model.try_forward(many(1 << 8, &device), None, None), &["to 65536 channels", "at most"]);
        }
    }
}

#[test]
fn blocks_of_different_precisions_share_v_first() {
    let (device, ids) = (Device::flex(), [3, 1, 4, 1, 5]);
    for index in [0, 2] {
        let mut config = LanguageModelConfig::preset(Architecture::Rwkv7, 10, 64, 2);
        let BlockConfig::Rwkv7TimeMix(block) = &mut config.blocks[index] else { panic!("no time-mix") };
        block.precision = Precision::Bf16;
        let model = with_random_weights(&config, &device, DType::F32);
        let logits = Array::from_tensor(model.forward(tokens(1, ids, &device), None).0);
        Tolerance::Rms(0.02).check(&logits, &oracle(&model, &ids)).unwrap();
    }
}

#[test]
fn precision_and_path_reach_every_block() {
    let device = Device::flex();
    let ids = tokens(2, 0..10, &device);
    let paths = |model: &LanguageModel| {
        Vec::from_iter(model.plans(&ids, None).unwrap().iter().map(|plan| plan.path()))
    };
    let model = hybrid(10, 8).with_precision(Precision::Bf16).init(&device);
    assert_eq!(paths(&model), [Path::Cpu; 4]);
    assert_eq!(model.config().to_string().matches("\"bf16\"").count(), 7);
    assert_eq!(model.forward(ids.clone(), None).0.dtype(), DType::F32);

    let model = model.with_precision(Precision::Input).with_path(Path::Reference);
    assert_eq!(paths(&model), [Path::Reference; 4]);
    assert_eq!(model.config(), hybrid(10, 8).init(&device).config());
    let want = oracle(&model, &[1, 2]);
    Tolerance::F32
        .check(&Array::from_tensor(model.forward(tokens(1, [1, 2], &device), None).0), &want)
        .unwrap();
}

#[test]
fn bad_settings_and_arguments_are_named() {
    let preset =
        |vocabulary, layers| LanguageModelConfig::preset(Architecture::Rwkv7, vocabulary, 64, layers);
    let with_block = |block| {
        let mut config = preset(10, 1);
        config.blocks.push(block);
        config.validate()
    };
    refused(preset(0, 1).validate(), &["`vocabulary` is 0"]);
    refused(preset(10, 0).validate(), &["`blocks.len()` is 0"]);
    refused(with_block(Mamba2Config::new(32).into()), &["width` is 32", "64", "block 2"]);
    refused(with_block(Mamba2Config::new(64).with_groups(3).into()), &["`groups` is 3"]);
    refused(with_block(Rwkv7TimeMixConfig::new(64).into()), &["layer` is 0", "needs 1", "block 2"]);
    refused("gpt".parse::<Architecture>(), &["\"gpt\"", "mamba2"]);

    let device = Device::flex();
    let (model, ids) = (hybrid(10, 8).init(&device), tokens(2, 0..6, &device));
    let (_, state) = model.forward(ids.clone(), None);
    let with_state =
        |blocks: &[State]| model.try_forward(ids.clone(), None, Some(ModelState::new(blocks.to_vec())));
    refused(with_state(&state.blocks()[1..]), &["`state` has 5 blocks", "6"]);
    refused(with_state(&[&state.blocks()[..3], &state.blocks()[2..5]].concat()), &["GatedMlp", "`state`"]);
    refused(
        model.try_forward(tokens(1, 0..3, &device), None, Some(state)),
        &["`state.recurrent`", "needs [1, "],
    );
    refused(model.try_forward(tokens(1, [], &device), None, None), &["`tokens`", "at least one"]);
    refused(model.try_forward(ids, Documents::from_lengths(&[6]).ok().as_ref(), None), &["`documents`"]);
    for (_, other) in devices().iter().filter(|(_, other)| *other != device) {
        refused(
            model.try_forward(tokens(1, 0..3, other), None, None),
            &["`tokens`", "where the weights are"],
        );
    }
}
