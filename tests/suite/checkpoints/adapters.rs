//! Adapters in PEFT's format.

use std::{fs, path::Path};

use burn::{
    module::Module,
    tensor::{DType, Device, Tensor},
};
use burn_recurrent::{
    Error,
    checkpoints::{self, Adapter, read_tensors},
    models::LanguageModel,
    train::{Batch, TrainerConfig, Tuning},
};
use serde_json::{Value, json};
use tempfile::tempdir;

use super::{case, load};
use crate::{
    blocks::harness::{refused, weights},
    support::{Array, Report, Tolerance},
};

const FAMILIES: [&str; 9] = [
    "mamba2",
    "rwkv7",
    "gated_deltanet",
    "qwen3_5_sharded",
    "qwen3_5_multimodal_bf16",
    "granite",
    "nemotron_h",
    "falcon_h1",
    "olmo_hybrid",
];

fn tuned(family: &str, tuning: &Tuning) -> LanguageModel {
    let device = Device::flex().autodiff();
    let model = tuning.apply(checkpoints::load(case(family), &device).unwrap(), 0).unwrap();
    let mut trainer = TrainerConfig::recipe(model.config().architecture).init(model).unwrap();
    let batch =
        || Batch::new(Tensor::from_data([[3, 1, 4, 1]], &device), Tensor::from_data([[1, 4, 1, 5]], &device));
    (0..2).for_each(|_| drop(trainer.step(0.05, batch()).unwrap()));
    trainer.into_model()
}

fn trained_adapter(family: &str, tuning: &Tuning) -> Result<Adapter, Error> {
    tuning.adapter_of(&tuned(family, tuning))
}

fn lora() -> Tuning {
    Tuning::lora(2, 6.0).with_peft_targets(true)
}

fn settings(folder: &Path) -> Value {
    serde_json::from_slice(&fs::read(folder.join("adapter_config.json")).unwrap()).unwrap()
}

#[test]
fn an_adapter_on_its_base_is_the_tuned_model() {
    let mut report = Report::default();
    for family in FAMILIES {
        let in_full = if family == "rwkv7" { &["embedding", "head"][..] } else { &["embedding", "*norm"] };
        for tuning in [lora(), lora().with_trained_in_full(in_full.to_vec())] {
            let (model, folder, base) =
                (tuned(family, &tuning), tempdir().unwrap(), load(case(family)).unwrap());
            tuning.adapter_of(&model).unwrap().write(&folder).unwrap();
            let (want, before) = (weights(&model.valid().materialize()), weights(&base));
            assert_eq!(
                want["final_norm.weight"] != before["final_norm.weight"],
                tuning != lora() && family != "rwkv7"
            );
            assert!(want != before);
            let got = weights(&Adapter::load(&folder).unwrap().merge_into(base).unwrap());
            report.compare(family, &tuning, &got, &want, |_| Tolerance::F32);
        }
    }
}

/// PEFT wrote the adapter, with rsLoRA and other ranks and alphas for some modules, and computed the logits.
#[test]
fn an_adapter_that_peft_wrote_gives_its_logits() {
    let folder = Path::new("tests/suite/checkpoints/samples/peft");
    let model = Adapter::load(folder).unwrap().merge_into(load(case("olmo_hybrid")).unwrap()).unwrap();
    let want = read_tensors(folder.join("logits.safetensors")).unwrap().remove("logits").unwrap();
    let want = Array::from_tensor(Tensor::<3>::from_data(want, (&Device::flex(), DType::F32)));
    let got =
        Array::from_tensor(model.forward(Tensor::from_data([[3, 1, 4, 1, 5]], &Device::flex()), None).0);
    let result = Tolerance::F32.check(&got, &want);
    assert!(result.is_ok(), "{result:?}");
}

#[test]
fn only_what_peft_accepts_is_exported() {
    let targets = |family| {
        let folder = tempdir().unwrap();
        trained_adapter(family, &lora()).unwrap().write(&folder).unwrap();
        settings(folder.path())["target_modules"].to_string()
    };
    assert!(targets("granite").contains("model.layers.0.mamba.out_proj"));
    for family in ["mamba2", "nemotron_h", "falcon_h1"] {
        assert!(targets(family).contains("in_proj") && !targets(family).contains("out_proj"), "{family}");
        refused(trained_adapter(family, &Tuning::lora(2, 2.0)), &["output.weight", "which PEFT refuses"]);
    }
    refused(trained_adapter("mamba2", &lora().with_trained_in_full(["skip"])), &["skip` in full"]);
    refused(trained_adapter("mamba2", &Tuning::weights()), &["only LoRA has an adapter"]);
    refused(
        lora().with_trained_in_full(["head"]).apply(load(case("mamba2")).unwrap(), 0),
        &["this model's head too"],
    );
}

#[test]
fn an_adapter_of_another_kind_or_model_is_refused() {
    let folder = tempdir().unwrap();
    trained_adapter("granite", &lora()).unwrap().write(&folder).unwrap();
    let adapter = Adapter::load(&folder).unwrap();
    refused(
        adapter.merge_into(load(case("falcon_h1")).unwrap()),
        &["in_proj.weight` of [124, 24]", "[92, 24]"],
    );
    refused(adapter.merge_into(load(case("mamba2")).unwrap()), &["which this mamba2 model lacks"]);
    refused(adapter.write(&folder), &["exists already"]);

    let plain = settings(folder.path());
    let others = json!({"peft_type": "IA3", "use_dora": true, "init_lora_weights": "pissa_niter_4", "alpha_pattern": {".*": 1}, "lora_alpha": "x"});
    for (key, value) in others.as_object().unwrap() {
        let mut changed = plain.clone();
        changed[key] = value.clone();
        fs::write(folder.path().join("adapter_config.json"), changed.to_string()).unwrap();
        refused(Adapter::load(&folder), &["adapter_config.json", &format!("`{key}`")]);
    }
    refused(Adapter::load(case("granite")), &["adapter_config.json"]);
}
