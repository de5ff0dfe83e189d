use std::fs;

use burn::tensor::{DType, Device};
use burn_recurrent::{
    checkpoints::{CONFIG_FILE, WEIGHTS_FILE, load, save},
    models::{LanguageModel, LanguageModelConfig, NormKind},
    train::{ClippedAdamWConfig, CrossEntropy},
};
use safetensors::Dtype;
use tempfile::{TempDir, tempdir};

use super::{ARCHITECTURES, hybrid, stack::oracle, tokens, with_random_weights};
use crate::{
    blocks::harness::{refused, set_weights, weights},
    checkpoints::{Stored, edit_tensors, files},
    support::{Array, Tolerance, devices},
};

/// Written by the first release. Every later one must read it.
const SAMPLE: &str = "tests/suite/models/format_1";

fn model(tied: bool) -> LanguageModel {
    let config = hybrid(10, 4).with_norm(NormKind::Layer).with_embedding_norm(true).with_tied_head(tied);
    with_random_weights(&config, &Device::flex(), DType::F32)
}

fn saved(model: &LanguageModel) -> TempDir {
    let folder = tempdir().unwrap();
    save(model, &folder).unwrap();
    folder
}

/// Loads the model after a change to the bytes of one of its files.
fn load_edited(
    model: &LanguageModel,
    file: &str,
    edit: impl FnOnce(Vec<u8>) -> Vec<u8>,
) -> Result<LanguageModel, String> {
    let folder = saved(model);
    let path = folder.path().join(file);
    fs::write(&path, edit(fs::read(&path).unwrap())).unwrap();
    load(&folder, &Device::flex().autodiff()).map_err(|error| error.to_string())
}

fn load_with_tensors(model: &LanguageModel, edit: impl FnOnce(&mut Stored)) -> Result<LanguageModel, String> {
    load_edited(model, WEIGHTS_FILE, |bytes| edit_tensors(bytes, edit))
}

#[test]
fn a_model_comes_back_the_same_on_every_device() {
    let model = model(false);
    let folder = saved(&model);
    assert_eq!(Vec::from_iter(files(&folder).keys()), [CONFIG_FILE, WEIGHTS_FILE]);
    for (name, device) in devices() {
        let loaded = load(&folder, &device.autodiff()).unwrap();
        assert!(loaded.config() == model.config() && weights(&loaded) == weights(&model), "on {name}");
        assert!(files(saved(&loaded)) == files(&folder), "the bytes differ on {name}");
    }
}

#[test]
fn the_stored_sample_loads_and_saves_to_the_same_bytes() {
    let device = Device::flex();
    let model = load(SAMPLE, &device).unwrap();
    let logits = Array::from_tensor(model.forward(tokens(1, 0..10, &device), None).0);
    Tolerance::F32.check(&logits, &oracle(&model, &Vec::from_iter(0..10))).unwrap();
    assert!(files(saved(&model)) == files(SAMPLE), "the format changed: give it a new version");
}

#[test]
fn a_damaged_or_foreign_configuration_is_named() {
    let model = model(false);
    let with = |old: &str, new: &str| {
        load_edited(&model, CONFIG_FILE, |text| String::from_utf8(text).unwrap().replacen(old, new, 1).into())
    };
    refused(load_edited(&model, CONFIG_FILE, |text| text[..99].into()), &[CONFIG_FILE, "not JSON"]);
    refused(load_edited(&model, CONFIG_FILE, |_| b"[]".into()), &["no `model_type`", "no `format`"]);
    refused(with("version\": 1", "version\": 2"), &[CONFIG_FILE, "`format_version` is 2", "only 1"]);
    refused(with("\"mamba2\"", "\"attention\""), &["`attention`"]);
    refused(with("\"vocabulary\"", "\"words\""), &["missing field `vocabulary`"]);
    refused(with("\"step_limits\"", "\"step_limit\""), &["unknown setting `model.blocks.0.step_limit`"]);
    refused(with("\"groups\": 1", "\"groups\": 0"), &[CONFIG_FILE, "`groups` is 0"]);
    refused(
        with("\"vocabulary\": 10", "\"vocabulary\": 16000000"),
        &["`embedding.weight` has shape [10, 4]"],
    );
    assert!(with("{", "\u{feff}{").is_ok());
    refused(load(tempdir().unwrap(), &Device::flex()), &["has no config.json"]);
}

#[test]
fn damaged_or_mismatched_weights_are_named() {
    let model = model(false);
    let with_bytes = |edit: fn(Vec<u8>) -> Vec<u8>| load_edited(&model, WEIGHTS_FILE, edit);
    refused(with_bytes(|bytes| bytes[..bytes.len() - 1].into()), &[WEIGHTS_FILE, "cut short"]);
    refused(with_bytes(|_| Vec::new()), &[WEIGHTS_FILE, "cut short"]);
    refused(with_bytes(|_| vec![0xff; 64]), &[WEIGHTS_FILE, "not a safetensors file"]);
    let flip_a_bit = |mut bytes: Vec<u8>| {
        *bytes.last_mut().unwrap() ^= 1;
        bytes
    };
    refused(with_bytes(flip_a_bit), &[WEIGHTS_FILE, "checksum"]);

    let name = "blocks.1.block.key.weight";
    refused(load_with_tensors(&model, |stored| drop(stored.remove(name))), &["lacks", name]);
    refused(
        load_with_tensors(&model, |stored| drop(stored.insert("x".into(), stored[name].clone()))),
        &["`x`"],
    );
    refused(
        load_with_tensors(&model, |stored| stored.get_mut(name).unwrap().1 = vec![2, 8]),
        &[name, "[2, 8]", "[4, 4]"],
    );
    refused(load_with_tensors(&model, |stored| stored.get_mut(name).unwrap().0 = Dtype::I32), &[name, "I32"]);
}

#[test]
fn saving_loses_nothing() {
    let first = model(false);
    let (folder, mut values) = (saved(&first), weights(&first));
    let before = files(&folder);
    refused(save(&model(true), &folder), &[CONFIG_FILE, "another model"]);
    values.get_mut("head.weight").unwrap().values[3] = f64::NAN;
    refused(save(&set_weights(first.clone(), &values, DType::F32), &folder), &["`head.weight`", "NaN"]);
    refused(save(&first, folder.path().join(CONFIG_FILE)), &[CONFIG_FILE, "os error"]);
    assert!(files(&folder) == before);

    values.get_mut("head.weight").unwrap().values[3] = 2.0;
    // A reader that opened the old file goes on seeing all of it.
    let old = fs::File::open(folder.path().join(WEIGHTS_FILE)).unwrap();
    save(&set_weights(first.clone(), &values, DType::F32), &folder).unwrap();
    assert!(weights(&load(&folder, &Device::flex()).unwrap()) == values);
    assert!(
        std::io::Read::bytes(std::io::BufReader::new(old))
            .map(Result::unwrap)
            .eq(before[WEIGHTS_FILE].clone())
    );

    fs::remove_file(folder.path().join(CONFIG_FILE)).unwrap();
    refused(save(&first, &folder), &[WEIGHTS_FILE, "has no config.json"]);
}

#[test]
fn a_setting_that_json_reads_inexactly_is_still_the_same_model() {
    let device = Device::flex();
    let with_epsilon = |epsilon| hybrid(10, 4).with_norm_epsilon(epsilon).init_with_seed(0, &device);
    for epsilon in [96.0 * 1e-5, 192.0 * 1e-5, 1e-5 / 3.0, 1e-5 / 7.0] {
        let model = with_epsilon(epsilon);
        let folder = saved(&model);
        save(&model, &folder).unwrap();
        save(&load(&folder, &device).unwrap(), &folder).unwrap();
        refused(save(&with_epsilon(epsilon * 1.000_001), &folder), &["another model"]);
    }
}

#[test]
fn no_saved_size_is_left_to_a_default() {
    for architecture in ARCHITECTURES {
        let model = LanguageModelConfig::preset(architecture, 10, 64, 1).init_with_seed(0, &Device::flex());
        let text = fs::read_to_string(saved(&model).path().join(CONFIG_FILE)).unwrap();
        assert!(text.lines().all(|line| !line.contains("null") || line.contains("step_limits")), "{text}");
    }
}

#[test]
fn a_tied_model_stays_tied_with_or_without_a_head_in_its_file() {
    let (device, tied) = (Device::flex(), model(true));
    let embedding = &weights(&tied)["embedding.weight"];
    let with_head = |scale: f64| {
        let head = Array::from_fn(&[4, 10], |at| scale * embedding.at(&[at[1], at[0]]));
        let bytes = head.values.iter().flat_map(|&value| (value as f32).to_le_bytes()).collect();
        load_with_tensors(&tied, |stored| {
            drop(stored.insert("head.weight".into(), (Dtype::F32, head.shape, bytes)))
        })
    };
    refused(with_head(2.0), &["`head.weight` unlike its embedding"]);
    for mut loaded in [with_head(1.0).unwrap(), load_with_tensors(&tied, |_| {}).unwrap()] {
        let (logits, _) = loaded.forward(tokens(1, [1, 2], &device), None);
        let loss = CrossEntropy::new().mean(logits, tokens(1, [2, 3], &device)).unwrap();
        let mut optimizer = ClippedAdamWConfig::new().with_weight_decay(0.0).init().unwrap();
        optimizer.step(0.1, &mut loaded, loss.backward()).unwrap();
        let reloaded = load(saved(&loaded), &device).unwrap();
        let after = weights(&reloaded);
        assert!(reloaded.config().tied_head && !after.contains_key("head.weight"));
        // Token 9 was no input, so its row has moved as a row of the head.
        assert_ne!(after["embedding.weight"].slice(0, 9..10), embedding.slice(0, 9..10));
    }
}
