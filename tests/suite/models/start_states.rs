//! Tuned start states in files, against the `rwkv` package.

use std::{env, fs, path::Path};

use burn::tensor::Device;
use burn_recurrent::{
    checkpoints::{self, Export, Format},
    models::{Architecture, LanguageModel, LanguageModelConfig},
};
use safetensors::{Dtype, tensor::TensorView};
use serde::Deserialize;
use tempfile::tempdir;

use super::tokens;
use crate::{
    blocks::harness::{refused, weights},
    support::{Array, Tolerance},
};

const MODEL: &str = "tests/fixtures/models/rwkv7_pth_bf16/model.pth";
const STATES: &str = "tests/suite/models/start_states/state.pth";
const LOGITS: &str = "tests/suite/models/start_states/logits.json";

/// What `scripts/run_rwkv_state.py` prints.
#[derive(Deserialize)]
struct Expected {
    tokens: Vec<i32>,
    logits: Vec<f64>,
}

fn load(source: impl AsRef<Path>) -> LanguageModel {
    checkpoints::load(source, &Device::flex()).unwrap()
}

fn tuned() -> LanguageModel {
    checkpoints::apply_start_states(load(MODEL), STATES).unwrap()
}

#[test]
fn states_give_the_logits_of_the_rwkv_package() {
    let model = env::var_os("TUNED_MODEL").map_or_else(tuned, load);
    let file = fs::read(env::var_os("TUNED_LOGITS").unwrap_or(LOGITS.into())).unwrap();
    let Expected { tokens: ids, logits } = serde_json::from_slice(&file).unwrap();
    let (last, want) = (ids.len() - 1, Array::new(&[1, 1, logits.len()], logits));
    let of = |model: LanguageModel| {
        Array::from_tensor(model.forward(tokens(1, ids.clone(), &Device::flex()), None).0.narrow(1, last, 1))
    };
    Tolerance::F32.check(&of(model), &want).unwrap();
    assert!(Tolerance::OfLargest(1e-2).check(&of(load(MODEL)), &want).is_err(), "the states change nothing");
}

#[test]
fn saving_and_exporting_keep_the_states_beside_plain_weights() {
    let (folder, want) = (tempdir().unwrap(), weights(&tuned()));
    let [own, fla, pth] = ["own", "fla", "pth"].map(|name| folder.path().join(name));
    checkpoints::save(&tuned(), &own).unwrap();
    Export::new().write(&tuned(), &fla).unwrap();
    Export::new().with_format(Format::Rwkv7Pth).write(&tuned(), &pth).unwrap();
    for folder in [&own, &fla, &pth] {
        assert!(weights(&load(folder)) == want, "{folder:?}");
        let states = checkpoints::apply_start_states(load(MODEL), folder.join("state.pth")).unwrap();
        assert!(weights(&states) == want, "{folder:?}");
    }
    assert!(weights(&load(own.join("model.safetensors"))) == weights(&load(MODEL)));

    refused(checkpoints::save(&load(MODEL), &own), &["state.pth", "belongs to another model"]);
    std::fs::copy(own.join("state.pth"), folder.path().join("state.pth")).unwrap();
    refused(checkpoints::save(&tuned(), &folder), &["state.pth", "no config.json beside it"]);
    refused(Export::new().write(&tuned(), folder.path().join("lone.pth")), &["start states", "folder"]);
}

#[test]
fn states_that_do_not_fit_are_named() {
    let folder = tempdir().unwrap();
    let open = |tensors: &[(usize, usize, f32)]| {
        let values =
            Vec::from_iter(tensors.iter().map(|&(_, size, value)| value.to_le_bytes().repeat(size * size)));
        let views = tensors.iter().zip(&values).map(|(&(layer, size, _), bytes)| {
            (
                format!("blocks.{layer}.att.time_state"),
                TensorView::new(Dtype::F32, vec![1, size, size], bytes).unwrap(),
            )
        });
        let path = folder.path().join("states.safetensors");
        safetensors::serialize_to_file(views, None, &path).unwrap();
        checkpoints::apply_start_states(load(MODEL), path)
    };
    let [first, second] = [0, 1].map(|layer| (layer, 64, 1.0));
    open(&[first, second]).unwrap();
    refused(open(&[first]), &["lacks the tensor `blocks.1.att.time_state`"]);
    refused(open(&[first, second, (2, 64, 1.0)]), &["has the tensor `blocks.2.att.time_state`"]);
    refused(open(&[first, (1, 32, 1.0)]), &["has shape [1, 32, 32]", "[1, 64, 64]"]);
    refused(open(&[first, (1, 64, f32::NAN)]), &["blocks.1.att.time_state", "NaN"]);
    let mamba = LanguageModelConfig::preset(Architecture::Mamba2, 8, 32, 1).init(&Device::flex());
    refused(checkpoints::apply_start_states(mamba, STATES), &["only RWKV-7"]);
}
