//! Works out which files make up a checkpoint, and in which format.

use std::{
    fs,
    path::{Path, PathBuf},
};

use super::{
    CONFIG_FILE, CheckpointError, START_STATES_FILE, WEIGHTS_FILE, config,
    files::{
        Tensors,
        shards::{self, INDEX_SUFFIX},
    },
    formats::{self, Format, rwkv7_pth},
    invalid, io_error, json, lora_step,
    weights::{self, Reading},
};
use crate::{
    hub::{PTH_EXTENSIONS, Source, has_extension},
    models::{LanguageModel, LanguageModelConfig},
};

pub(super) const PYTORCH_FILE: &str = "pytorch_model.bin";
pub(super) const ADAPTER_CONFIG: &str = "adapter_config.json";
/// In the order in which they are sought.
const WEIGHTS_FILES: [&str; 4] =
    [WEIGHTS_FILE, "model.safetensors.index.json", PYTORCH_FILE, "pytorch_model.bin.index.json"];

pub(super) struct Checkpoint<'a> {
    pub name: &'a Path,
    pub source: Source,
}

impl<'a> Checkpoint<'a> {
    pub fn new(name: &'a Path) -> Result<Self, CheckpointError> {
        // A few old tokenizers on the hub have no owner, but every model of these families has one.
        let source = match name.components().count() {
            ..=1 => Source::local(name),
            _ => Source::new(name).map_err(invalid(name))?,
        };
        if source.is_local() {
            fs::metadata(name).map_err(io_error(name))?;
        }
        Ok(Self { name, source })
    }

    /// For a source that need hold no model.
    pub fn of(name: &'a Path, source: Source) -> Self {
        Self { name, source }
    }

    pub fn get(&self, file: &str) -> Result<Option<PathBuf>, CheckpointError> {
        self.source.get(file).map_err(invalid(self.name))
    }

    /// The first of these files that it has. The others are not fetched.
    pub fn first_of(&self, files: &[&str]) -> Result<Option<PathBuf>, CheckpointError> {
        files.iter().find_map(|file| self.get(file).transpose()).transpose()
    }

    pub fn refuse_adapter(&self) -> Result<(), CheckpointError> {
        let has = |file| self.name.join(file).exists();
        if has(ADAPTER_CONFIG) && !has(CONFIG_FILE) {
            let reason = "is a PEFT adapter: give it as --adapter, and name its base model here";
            return Err(invalid(self.name)(reason.into()));
        }
        Ok(())
    }

    pub fn load(&self, reading: Reading) -> Result<LanguageModel, CheckpointError> {
        self.refuse_adapter()?;
        let named = self.source.named_file().map_err(invalid(self.name))?;
        let named = match named.filter(|path| !path.ends_with(CONFIG_FILE)) {
            None if self.get(CONFIG_FILE)?.is_none() => Some(self.only_pth()?),
            named => named,
        };
        let tensors = named.map(|path| self.open(&path)).transpose()?;
        let tensors = match tensors {
            Some(tensors) if rwkv7_pth::recognises(&tensors.shapes()) => {
                let config = rwkv7_pth::read(&tensors.shapes()).map_err(invalid(&tensors.path))?;
                return weights::read(tensors, &config, Some(Format::Rwkv7Pth.names(|_| false)), reading);
            }
            tensors => tensors,
        };

        // The configuration comes first, so that no weights are fetched for a model that is refused.
        let path = self.get(CONFIG_FILE)?.ok_or_else(|| self.lacks(CONFIG_FILE))?;
        let (format, config) = read_config(&path)?;
        if format.is_none() && tensors.is_none() && lora_step::is_one(self.name) {
            return read_own(self.name, &config, reading);
        }
        let tensors = tensors.map_or_else(|| self.usual_weights(), Ok)?;
        let names = format.map(|format| format.names(|name| tensors.entries.contains_key(name)));
        weights::read(tensors, &config, names, reading)
    }

    fn usual_weights(&self) -> Result<Tensors, CheckpointError> {
        let found = self.first_of(&WEIGHTS_FILES)?;
        self.open(
            &found
                .ok_or_else(|| self.lacks(&format!("{WEIGHTS_FILE}, {PYTORCH_FILE} or index of shards")))?,
        )
    }

    fn open(&self, path: &Path) -> Result<Tensors, CheckpointError> {
        match path.to_string_lossy().ends_with(INDEX_SUFFIX) {
            true => shards::open(path, |file| self.get(file)),
            false => Tensors::open(path),
        }
    }

    /// What a folder without a configuration may stand for.
    fn only_pth(&self) -> Result<PathBuf, CheckpointError> {
        let Source::Folder(folder) = &self.source else {
            return Err(self.lacks(&format!("{CONFIG_FILE}: a lone .pth is named as owner/name/file.pth")));
        };
        let mut files = Vec::new();
        for entry in fs::read_dir(folder).map_err(io_error(folder))? {
            files.push(entry.map_err(io_error(folder))?.path());
        }
        files.retain(|file| {
            has_extension(file, &PTH_EXTENSIONS) && file.is_file() && !file.ends_with(START_STATES_FILE)
        });
        files.sort();
        match &files[..] {
            [] => Err(self.lacks(&format!("{CONFIG_FILE} and no .pth file"))),
            [file] => Ok(file.clone()),
            [first, ..] => Err(invalid(folder)(format!(
                "has {} .pth files: name one, such as {}",
                files.len(),
                first.display()
            ))),
        }
    }

    pub fn lacks(&self, file: &str) -> CheckpointError {
        invalid(self.name)(self.source.lacks(file))
    }
}

/// The model of a valid `config`, from a folder in our own format.
pub(super) fn read_own(
    folder: &Path,
    config: &LanguageModelConfig,
    reading: Reading,
) -> Result<LanguageModel, CheckpointError> {
    if !lora_step::is_one(folder) {
        return weights::read(Tensors::open(&folder.join(WEIGHTS_FILE))?, config, None, reading);
    }
    let (base, changes) = lora_step::open(folder)?;
    weights::read(base, config, None, Reading { changes: Some(&changes), ..reading })
}

/// Our own configuration has no format.
pub(super) fn read_config(path: &Path) -> Result<(Option<Format>, LanguageModelConfig), CheckpointError> {
    let found = json::read(path)?;
    let described = match found["format"] == config::FORMAT {
        true => config::decode(&found).map(|config| (None, config)),
        false => formats::read_config(found).map(|(format, config)| (Some(format), config)),
    };
    described.map_err(invalid(path))
}
