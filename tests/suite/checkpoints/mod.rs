//! Published formats: loading them, refusing them, and writing them.

mod adapters;
mod damage;
mod export;
mod fixtures;
mod frozen;
mod hub;
mod hybrids;
#[cfg(target_os = "linux")]
mod memory;
mod settings;
mod targets;
mod tokenizers;
mod variants;

use std::{
    collections::BTreeMap,
    fs,
    path::{Path, PathBuf},
};

use burn::tensor::Device;
use burn_recurrent::{
    checkpoints::{self, CONFIG_FILE, CheckpointError, WEIGHTS_FILE},
    models::LanguageModel,
};
pub use fixtures::check_fixture;
use pytorch_reader::{DType, PytorchReader};
use safetensors::{Dtype, SafeTensors, tensor::TensorView};
use serde_json::Value;
use tempfile::{TempDir, tempdir};

use crate::blocks::harness::weights;

pub type Stored = BTreeMap<String, (Dtype, Vec<usize>, Vec<u8>)>;

/// The folder of a committed fixture.
fn case(name: &str) -> PathBuf {
    Path::new("tests/fixtures/models").join(name)
}

fn load(source: impl AsRef<Path>) -> Result<LanguageModel, CheckpointError> {
    checkpoints::load(source, &Device::flex())
}

#[track_caller]
fn assert_same(model: &LanguageModel, other: &LanguageModel) {
    assert_eq!(model.config(), other.config());
    assert!(weights(model) == weights(other), "the weights differ");
}

/// A copy of a fixture's folder, to be changed.
struct Edited(TempDir);

impl Edited {
    fn of(name: &str) -> Self {
        let folder = tempdir().unwrap();
        files(case(name))
            .iter()
            .for_each(|(file, bytes)| fs::write(folder.path().join(file), bytes).unwrap());
        Self(folder)
    }

    fn path(&self, file: &str) -> PathBuf {
        self.0.path().join(file)
    }

    fn with(self, file: &str, bytes: impl AsRef<[u8]>) -> Self {
        fs::write(self.path(file), bytes).unwrap();
        self
    }

    fn without(self, file: &str) -> Self {
        fs::remove_file(self.path(file)).unwrap();
        self
    }

    fn bytes(self, file: &str, edit: impl FnOnce(Vec<u8>) -> Vec<u8>) -> Self {
        let bytes = edit(fs::read(self.path(file)).unwrap());
        self.with(file, bytes)
    }

    fn json(self, file: &str, edit: impl FnOnce(&mut Value)) -> Self {
        self.bytes(file, |text| {
            let mut value = serde_json::from_slice(&text).unwrap();
            edit(&mut value);
            value.to_string().into()
        })
    }

    /// Sets each of these settings, whose keys may be paths with dots. `null` removes one.
    fn set(self, settings: Value) -> Self {
        self.json(CONFIG_FILE, |config| {
            for (path, value) in settings.as_object().unwrap() {
                let mut keys = path.split('.');
                let last = keys.next_back().unwrap();
                let object = keys.fold(&mut *config, |object, key| &mut object[key]).as_object_mut().unwrap();
                if value.is_null() {
                    object.remove(last)
                } else {
                    object.insert(last.into(), value.clone())
                };
            }
        })
    }

    fn tensors(self, edit: impl FnOnce(&mut Stored)) -> Self {
        self.bytes(WEIGHTS_FILE, |bytes| edit_tensors(bytes, edit))
    }

    fn load(&self) -> Result<LanguageModel, CheckpointError> {
        load(&self.0)
    }
}

pub fn files(folder: impl AsRef<Path>) -> BTreeMap<String, Vec<u8>> {
    let entries = fs::read_dir(&folder).unwrap().map(Result::unwrap);
    entries.map(|entry| (entry.file_name().into_string().unwrap(), fs::read(entry.path()).unwrap())).collect()
}

pub fn edit_tensors(bytes: Vec<u8>, edit: impl FnOnce(&mut Stored)) -> Vec<u8> {
    let mut stored = parse(&bytes);
    edit(&mut stored);
    serialize(&stored)
}

fn parse(bytes: &[u8]) -> Stored {
    let own =
        |(name, view): (String, TensorView)| (name, (view.dtype(), view.shape().into(), view.data().into()));
    SafeTensors::deserialize(bytes).unwrap().tensors().into_iter().map(own).collect()
}

fn serialize(stored: &Stored) -> Vec<u8> {
    let views = stored
        .iter()
        .map(|(name, (dtype, shape, data))| (name, TensorView::new(*dtype, shape.clone(), data).unwrap()));
    safetensors::serialize(views, None).unwrap()
}

/// The tensors of all of a folder's files of weights, read without the crate.
fn stored_in(folder: &Path) -> Stored {
    let mut stored = Stored::new();
    for (file, bytes) in files(folder) {
        if file.starts_with("model") && file.ends_with(".safetensors") {
            stored.extend(parse(&bytes));
        } else if file.ends_with(".pth") || file.ends_with(".bin") {
            for (name, tensor) in PytorchReader::new(folder.join(file)).unwrap().into_tensors() {
                let dtype = match tensor.dtype() {
                    DType::F32 => Dtype::F32,
                    DType::BF16 => Dtype::BF16,
                    DType::F16 => Dtype::F16,
                    other => panic!("{name} is {other:?}"),
                };
                stored.insert(name, (dtype, tensor.shape().into(), tensor.read().unwrap()));
            }
        }
    }
    stored
}

/// The name that a text-only export gives a tensor.
fn text_only(name: &str) -> String {
    name.replace("model.language_model.", "model.")
}
