//! LoRA adapters apart from their base model, under the names that transformers' modules have.

mod merge;
mod peft;
mod sidecars;
mod translate;

use std::{
    collections::BTreeMap,
    path::{Path, PathBuf},
};

use burn::tensor::{Device, Tensor, TensorData};
pub use sidecars::AdaptedSidecars;
pub(crate) use translate::peft_refuses;

use super::{
    CONFIG_FILE, CheckpointError, config,
    export::{carry::carry, target},
    invalid, io_error, json, lora_step,
    open::Checkpoint,
    read_tensors,
    steps::{self, ADAPTERS_FILE, RUN_FILE},
};
use crate::{Error, models::LanguageModel};

const NAME: &str = "Adapter";
/// In a run that started from a model with an adapter merged in: that adapter, with a scale of 1.
pub(crate) const BASE_ADAPTER_FILE: &str = "base_adapter.safetensors";

/// What LoRA has learnt, apart from the model that it started from. It loads from and writes to the format of
/// Hugging Face's PEFT. In a training loop of your own, [`Tuning::adapter_of`](crate::train::Tuning::adapter_of) gives one.
///
/// ```no_run
/// use burn::tensor::Device;
/// use burn_recurrent::checkpoints::{self, Adapter};
///
/// Adapter::of_run("runs/tuned")?.with_tokenizer_of("runs/tuned").write("adapter")?;
/// let model = Adapter::load("adapter")?.merge_into(checkpoints::load("Qwen/Qwen3.5-0.8B", &Device::flex())?)?;
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone, Debug)]
pub struct Adapter {
    /// Under the name of its module. Each adds `scale b a` to that module's weight.
    pairs: BTreeMap<String, Pair>,
    scale: f64,
    /// The tensors that were trained in full.
    saved: BTreeMap<String, TensorData>,
    base_name: Option<String>,
    /// Of the sidecar files to write.
    source: Option<PathBuf>,
}

/// On the CPU.
#[derive(Clone, Debug)]
struct Pair {
    /// `[rank, inputs]`
    a: Tensor<2>,
    /// `[outputs, rank]`
    b: Tensor<2>,
}

impl Adapter {
    /// Loads a folder or a hub repository in PEFT's format.
    pub fn load(source: impl AsRef<Path>) -> Result<Self, CheckpointError> {
        refuse_run(source.as_ref())?;
        peft::read(&Checkpoint::new(source.as_ref())?)
    }

    /// That of a LoRA run's newest checkpoint, or of the checkpoint that is named. It belongs to the model that the run started from.
    pub fn of_run(folder: impl AsRef<Path>) -> Result<Self, CheckpointError> {
        folder.as_ref().metadata().map_err(io_error(folder.as_ref()))?;
        let source = steps::newest_weights(folder.as_ref())?;
        if !source.join(RUN_FILE).exists() {
            return Err(invalid(&source)("is not a run's folder, and only a LoRA run has an adapter".into()));
        }
        let Some(scale) = lora_step::scale(&source)? else {
            return Err(invalid(&source)("has no adapter, since the run did not use LoRA".into()));
        };
        let (path, config_path) = (source.join(ADAPTERS_FILE), source.join(CONFIG_FILE));
        if !path.exists() {
            return Err(invalid(&source)(
                "has only merged weights left: the adapter was in its checkpoints".into(),
            ));
        }
        let model = config::decode(&json::read(&config_path)?).map_err(invalid(&config_path))?;
        let own = translate::from_ours(&model, read_tensors(&path)?, scale).map_err(invalid(&path))?;
        let base = source.join(BASE_ADAPTER_FILE);
        if base.exists() {
            own.after(peft::from_tensors(read_tensors(&base)?).map_err(invalid(&base))?)
                .map_err(invalid(&base))
        } else {
            Ok(own)
        }
    }

    /// That of a model in training, whose adapters have this scale.
    pub(crate) fn of(model: &LanguageModel, scale: f64) -> Result<Self, Error> {
        translate::from_ours(model.config(), translate::trained_tensors(model), scale)
            .map_err(|reason| Error::unsupported(NAME, reason))
    }

    /// Names the base model in what [`write`](Self::write) writes, for tools that load it from there.
    pub fn with_base_name(self, name: impl Into<Option<String>>) -> Self {
        Self { base_name: name.into().or(self.base_name), ..self }
    }

    /// Has [`write`](Self::write) add the tokenizer, the chat template and the end tokens of a model, as an export does.
    pub fn with_tokenizer_of(self, source: impl Into<PathBuf>) -> Self {
        Self { source: Some(source.into()), ..self }
    }

    /// Writes `adapter_config.json` and `adapter_model.safetensors`, in f32, to a new or empty folder. They appear whole or not at all.
    pub fn write(&self, target: impl AsRef<Path>) -> Result<(), CheckpointError> {
        target::write_folder(target.as_ref(), peft::WEIGHTS_FILE, |folder| {
            carry(self.source.as_deref(), None, folder)?;
            peft::write(self, folder)
        })
    }

    /// The model with this adapter added to its weights. An adapter that does not fit it is refused.
    pub fn merge_into(&self, model: LanguageModel) -> Result<LanguageModel, Error> {
        let base = self
            .base_name
            .as_ref()
            .map_or("its base model".into(), |name| format!("its base model, {name:?}"));
        merge::merge(self, model)
            .map_err(|reason| Error::unsupported(NAME, format!("{reason}: is this {base}?")))
    }

    /// What a run keeps as [`BASE_ADAPTER_FILE`].
    pub(crate) fn to_bytes(&self) -> Vec<u8> {
        peft::serialize(&self.clone().with_scale(1.0), None)
    }

    fn new(scale: f64) -> Self {
        Self { pairs: BTreeMap::new(), scale, saved: BTreeMap::new(), base_name: None, source: None }
    }

    /// Adds to the module's change. Two pairs together are one whose rank is the sum of theirs.
    fn add(&mut self, module: String, pair: Pair) {
        let joined = self.pairs.remove(&module).into_iter().fold(pair, |new, old| Pair {
            a: Tensor::cat(vec![old.a, new.a], 0),
            b: Tensor::cat(vec![old.b, new.b], 1),
        });
        self.pairs.insert(module, joined);
    }

    /// The same change to the weights.
    fn with_scale(mut self, scale: f64) -> Self {
        self.pairs.values_mut().for_each(|pair| pair.b = pair.b.clone() * (self.scale / scale));
        Self { scale, ..self }
    }

    /// One that changes a model as `earlier` and then this one do.
    fn after(mut self, earlier: Self) -> Result<Self, String> {
        let own_names = Vec::from_iter(self.pairs.keys().chain(self.saved.keys()).cloned());
        let prefix = own_names.iter().find_map(|name| {
            Some(name.strip_suffix(without_prefix(name)).filter(|prefix| !prefix.is_empty())?.to_owned())
        });
        let renamed = |name: &str| match &prefix {
            Some(prefix) if without_prefix(name) != name => format!("{prefix}{}", without_prefix(name)),
            _ => name.to_owned(),
        };
        let Self { pairs, saved, .. } = earlier.with_scale(self.scale);
        for (module, pair) in pairs.into_iter().map(|(module, pair)| (renamed(&module), pair)) {
            if !self.saved.contains_key(&format!("{module}.weight")) {
                self.add(module, pair);
            }
        }
        for (name, data) in saved.into_iter().map(|(name, data)| (renamed(&name), data)) {
            if name.strip_suffix(".weight").is_some_and(|module| self.pairs.contains_key(module)) {
                return Err(format!(
                    "has `{name}` in full, and the run has put LoRA on it: export the merged model"
                ));
            }
            self.saved.entry(name).or_insert(data);
        }
        Ok(self)
    }
}

impl Pair {
    fn rank(&self) -> usize {
        self.a.dims()[0]
    }
}

fn refuse_run(source: &Path) -> Result<(), CheckpointError> {
    let reason = "is a run, whose weights have its adapter merged in: load it as a model, or export it with --format peft";
    if source.join(RUN_FILE).exists() { Err(invalid(source)(reason.into())) } else { Ok(()) }
}

fn on_cpu(data: TensorData) -> Tensor<2> {
    Tensor::from_data(data, &Device::flex())
}

/// A name without the path to the layers, which differs between transformers' classes for one model.
fn without_prefix(name: &str) -> &str {
    ["model.language_model.", "model.", "backbone."]
        .into_iter()
        .find_map(|prefix| name.strip_prefix(prefix))
        .unwrap_or(name)
}
