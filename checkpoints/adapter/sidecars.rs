//! The tokenizer, the chat template and the end tokens of a model with an adapter.

use std::path::Path;

use tempfile::TempDir;

use crate::{
    checkpoints::{
        CheckpointError,
        export::carry::copy_file,
        io_error,
        open::Checkpoint,
        sidecars::{self, GENERATION_CONFIG, TEMPLATE, TOKENIZER_SETTINGS, VOCABULARY_FILES, from_data},
    },
    data::ChatTemplate,
    durable::write_whole,
};

/// A temporary folder with the sidecar files of a model, in which those of an [`Adapter`](super::Adapter) take their
/// place, since it was trained with them. Whatever reads a tokenizer, a template or end tokens from a model takes it.
#[derive(Debug)]
pub struct AdaptedSidecars(TempDir);

impl AdaptedSidecars {
    /// From a source of [`load`](crate::checkpoints::load), and one of [`Adapter::load`](super::Adapter::load).
    pub fn gather(model: impl AsRef<Path>, adapter: impl AsRef<Path>) -> Result<Self, CheckpointError> {
        super::refuse_run(adapter.as_ref())?;
        let (model, adapter) = (Checkpoint::new(model.as_ref())?, Checkpoint::new(adapter.as_ref())?);
        let (model_folder, folder) =
            (sidecars::locate(&model)?, tempfile::tempdir().map_err(io_error(&std::env::temp_dir()))?);
        let has_vocabulary = adapter.first_of(&VOCABULARY_FILES)?.is_some();
        for file in sidecars::names() {
            let is_of_tokenizer = VOCABULARY_FILES.contains(&file) || TOKENIZER_SETTINGS.contains(&file);
            // The files of two tokenizers must not mix.
            let sources = match file {
                _ if is_of_tokenizer && has_vocabulary => &[&adapter][..],
                TEMPLATE | GENERATION_CONFIG => &[&adapter, &model],
                _ => &[&model],
            };
            if let Some(path) = sources.iter().find_map(|source| source.get(file).transpose()).transpose()? {
                copy_file(&path, &folder.path().join(file))?;
            }
        }
        if matches!(ChatTemplate::open(&folder), Ok(None)) {
            for (name, text) in
                ChatTemplate::open(model_folder).map_err(from_data)?.iter().flat_map(ChatTemplate::files)
            {
                write_whole(&folder.path().join(name), text.as_bytes())?;
            }
        }
        Ok(Self(folder))
    }
}

impl AsRef<Path> for AdaptedSidecars {
    fn as_ref(&self) -> &Path {
        self.0.path()
    }
}
