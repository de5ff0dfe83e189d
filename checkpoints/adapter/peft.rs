//! PEFT's files.

use std::{collections::BTreeMap, path::Path};

use burn::tensor::{Tensor, TensorData};
use safetensors::{Dtype, tensor::TensorView};
use serde_json::{Value, json};

use super::{Adapter, Pair, on_cpu};
use crate::{
    checkpoints::{
        CheckpointError, invalid, json,
        open::{ADAPTER_CONFIG, Checkpoint},
        read_tensors,
    },
    durable::write_whole,
};

pub(super) const WEIGHTS_FILE: &str = "adapter_model.safetensors";
const PREFIX: &str = "base_model.model.";
const FACTORS: [&str; 2] = [".lora_A.weight", ".lora_B.weight"];
/// Settings that make an adapter more than a sum with `b a`, and that no tensor's name would give away.
const NOT_IMPLEMENTED: [&str; 8] = [
    "use_dora",
    "use_qalora",
    "fan_in_fan_out",
    "layer_replication",
    "alora_invocation_tokens",
    "target_parameters",
    "trainable_token_indices",
    "use_bdlora",
];
/// These start by changing the base model's weights, and the adapter then belongs to the changed ones.
const CHANGING_STARTS: [&str; 5] = ["pissa", "olora", "corda", "loftq", "lora_ga"];

pub(super) fn read(source: &Checkpoint) -> Result<Adapter, CheckpointError> {
    let config_path = source.get(ADAPTER_CONFIG)?.ok_or_else(|| source.lacks(ADAPTER_CONFIG))?;
    let config = json::read(&config_path)?;
    check(&config).map_err(invalid(&config_path))?;
    let path =
        source.first_of(&[WEIGHTS_FILE, "adapter_model.bin"])?.ok_or_else(|| source.lacks(WEIGHTS_FILE))?;
    let mut adapter = from_tensors(read_tensors(&path)?).map_err(invalid(&path))?;
    for (module, pair) in &mut adapter.pairs {
        pair.b = pair.b.clone() * scale(&config, module, pair.rank()).map_err(invalid(&config_path))?;
    }
    // Beside LoRA on a head, PEFT saves the weight under it.
    let Adapter { pairs, saved, .. } = &mut adapter;
    for (module, pair) in std::mem::take(pairs) {
        match saved.remove(&format!("{module}.base_layer.weight")) {
            Some(base) if base.shape()[..] == [pair.b.dims()[0], pair.a.dims()[1]] => {
                saved.insert(format!("{module}.weight"), (on_cpu(base) + pair.b.matmul(pair.a)).into_data());
            }
            Some(_) => {
                return Err(invalid(&path)(format!(
                    "has a base layer for `{module}` that does not fit its LoRA matrices"
                )));
            }
            None => drop(pairs.insert(module, pair)),
        }
    }
    Ok(adapter.with_base_name(config["base_model_name_or_path"].as_str().map(Into::into)))
}

fn check(config: &Value) -> Result<(), String> {
    let refuse = |key: &str| {
        Err(format!("`{key}` is {:.100}, but only plain LoRA is implemented", config[key].to_string()))
    };
    let unset = [Value::Null, json!(false), json!([]), json!({})];
    // Each variant of LoRA has a setting of this form. EVA only chooses the start values.
    let is_variant =
        |key: &str| NOT_IMPLEMENTED.contains(&key) || key.ends_with("_config") && key != "eva_config";
    let mut settings = config.as_object().into_iter().flatten();
    let start = config["init_lora_weights"].as_str().unwrap_or_default();
    match settings.find(|(key, value)| is_variant(key) && !unset.contains(value)) {
        _ if config["peft_type"] != "LORA" => refuse("peft_type"),
        _ if CHANGING_STARTS.iter().any(|name| start.starts_with(name)) => refuse("init_lora_weights"),
        Some((key, _)) => refuse(key),
        None => Ok(()),
    }
}

/// PEFT takes the first key of `alpha_pattern` that ends the module's name.
fn scale(config: &Value, module: &str, rank: usize) -> Result<f64, String> {
    let mut alpha = &config["lora_alpha"];
    for (key, value) in config["alpha_pattern"].as_object().into_iter().flatten() {
        if !key.chars().all(|character| character.is_ascii_alphanumeric() || "._".contains(character)) {
            return Err(format!("`alpha_pattern` has {key:?}, but regular expressions are not implemented"));
        }
        if module == key || module.ends_with(&format!(".{key}")) {
            alpha = value;
            break;
        }
    }
    let alpha = alpha.as_f64().ok_or("`lora_alpha` and the values of `alpha_pattern` need to be numbers")?;
    Ok(alpha / if config["use_rslora"] == true { (rank as f64).sqrt() } else { rank as f64 })
}

/// An adapter with a scale of 1.
pub(super) fn from_tensors(tensors: BTreeMap<String, TensorData>) -> Result<Adapter, String> {
    let own = |(name, data): (String, _)| (name.strip_prefix(PREFIX).unwrap_or(&name).to_owned(), data);
    let mut tensors = BTreeMap::from_iter(tensors.into_iter().map(own));
    // No text passes through a multimodal model's vision tower.
    tensors.retain(|name, _| !name.split('.').any(|part| part == "visual"));
    let modules =
        Vec::from_iter(tensors.keys().filter_map(|name| Some(name.strip_suffix(FACTORS[0])?.to_owned())));
    let mut adapter = Adapter::new(1.0);
    for module in modules {
        let [a, b] = FACTORS.map(|factor| tensors.remove(&format!("{module}{factor}")));
        let fits = |(a, b): &(TensorData, TensorData)| match (&a.shape()[..], &b.shape()[..]) {
            (&[rank, inputs], &[outputs, other]) => rank == other && ![rank, inputs, outputs].contains(&0),
            _ => false,
        };
        let (a, b) =
            a.zip(b).filter(fits).ok_or_else(|| format!("needs two matrices of one rank for `{module}`"))?;
        adapter.add(module, Pair { a: on_cpu(a), b: on_cpu(b) });
    }
    match tensors.keys().find(|name| name.contains(".lora_")) {
        Some(name) => Err(format!("has `{name}`, but only plain LoRA on linear layers is implemented")),
        None if adapter.pairs.is_empty() => Err("has no LoRA matrices".into()),
        None => Ok(Adapter { saved: tensors, ..adapter }),
    }
}

pub(super) fn write(adapter: &Adapter, folder: &Path) -> Result<(), CheckpointError> {
    // Servers take one rank for all modules, so the smaller pairs are padded.
    let rank = adapter.pairs.values().map(Pair::rank).max().unwrap_or(1);
    let alpha = adapter.scale * rank as f64;
    let mut saved_modules =
        Vec::from_iter(adapter.saved.keys().filter_map(|name| Some(name.rsplit_once('.')?.0)));
    saved_modules.dedup();
    let config = json!({
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": adapter.base_name,
        "r": rank,
        "lora_alpha": if alpha.fract() == 0.0 { json!(alpha as u64) } else { json!(alpha) },
        "lora_dropout": 0.0,
        "bias": "none",
        "target_modules": Vec::from_iter(adapter.pairs.keys()),
        "modules_to_save": Some(saved_modules).filter(|modules| !modules.is_empty()),
    });
    write_whole(&folder.join(ADAPTER_CONFIG), json::pretty(&config).as_bytes())?;
    Ok(write_whole(&folder.join(WEIGHTS_FILE), &serialize(adapter, Some(rank))[..])?)
}

/// The bytes of a safetensors file, in which zeros fill each pair up to `rank`.
pub(super) fn serialize(adapter: &Adapter, rank: Option<usize>) -> Vec<u8> {
    let padded = |factor: &Tensor<2>, axis: usize| {
        let mut dims = factor.dims();
        dims[axis] = rank.map_or(0, |rank| rank - dims[axis]);
        let zeros = (dims[axis] > 0).then(|| Tensor::zeros(dims, &factor.device()));
        Tensor::cat([factor.clone()].into_iter().chain(zeros).collect(), axis).into_data()
    };
    let mut factors = BTreeMap::new();
    for (module, Pair { a, b }) in &adapter.pairs {
        factors.insert(format!("{module}{}", FACTORS[0]), padded(a, 0));
        factors.insert(format!("{module}{}", FACTORS[1]), padded(b, 1));
    }
    let views = factors.iter().chain(&adapter.saved).map(|(name, data)| {
        let view = TensorView::new(Dtype::F32, data.shape().to_vec(), data.as_bytes());
        (format!("{PREFIX}{name}"), view.expect("f32 values fill their shape"))
    });
    let metadata = [("format".to_owned(), "pt".to_owned())];
    safetensors::serialize(views, Some(metadata.into())).expect("the tensors have distinct names")
}
