//! [`save`] and [`load`] keep a model in a folder. [`load`] also opens published models, and
//! [`Export`] writes their [`Format`]s.
//!
//! ```
//! use burn::tensor::Device;
//! use burn_recurrent::{
//!     checkpoints,
//!     models::{Architecture, LanguageModelConfig},
//! };
//!
//! # let folder = tempfile::tempdir()?;
//! let device = Device::flex();
//! let model = LanguageModelConfig::preset(Architecture::Rwkv7, 256, 64, 1).init(&device);
//! checkpoints::save(&model, &folder)?;
//! assert_eq!(checkpoints::load(&folder, &device)?.config(), model.config());
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

pub(crate) mod adapter;
mod config;
pub(crate) mod differences;
mod export;
mod files;
mod formats;
mod json;
mod layout;
pub(crate) mod manifest;
mod module;
mod open;
pub(crate) mod sidecars;
mod start_states;
mod states;
pub(crate) mod steps;
pub(crate) mod weights;

use std::{
    fs, io,
    path::{Path, PathBuf},
};

pub use adapter::{AdaptedSidecars, Adapter};
use burn::tensor::Device;
pub use export::Export;
pub use files::read_tensors;
pub(crate) use files::{has_tensor, write_pth, write_safetensors};
pub use formats::Format;
pub use module::{load_module, save_module};
pub(crate) use start_states::START_STATES_FILE;
pub use start_states::apply_start_states;
pub use states::{load_states, save_states};

use crate::{
    data::Tokenizer,
    durable::{self, FileError, write_whole},
    models::{LanguageModel, LanguageModelConfig},
};

/// The name of the file with the format version and the configuration.
pub const CONFIG_FILE: &str = "config.json";
/// The name of the file with the weights.
pub const WEIGHTS_FILE: &str = "model.safetensors";

/// Why a checkpoint could not be saved, loaded or exported.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum CheckpointError {
    /// The system could not read or write a file.
    #[error("{}: {error}", path.display())]
    #[non_exhaustive]
    Io {
        /// The file or folder.
        path: PathBuf,
        /// What the system said.
        error: io::Error,
    },
    /// A file is damaged or cannot be had, or does not go with the others or with the model.
    #[error("{}: {reason}", path.display())]
    #[non_exhaustive]
    Invalid {
        /// The file.
        path: PathBuf,
        /// What is wrong.
        reason: String,
    },
}

impl From<FileError> for CheckpointError {
    fn from(FileError { path, error }: FileError) -> Self {
        Self::Io { path, error }
    }
}

/// Saves the model in `folder`, which is created if need be.
///
/// Each file appears whole or not at all. An earlier checkpoint with the same configuration is
/// replaced: its weights in one step, and any tuned start states in another. Any other is left alone, and
/// so is every file if a weight is not finite.
pub fn save(model: &LanguageModel, folder: impl AsRef<Path>) -> Result<(), CheckpointError> {
    let folder = folder.as_ref();
    let (config_path, weights_path) = (folder.join(CONFIG_FILE), folder.join(WEIGHTS_FILE));
    fs::create_dir_all(folder).map_err(io_error(folder))?;
    let is_new = match fs::read(&config_path) {
        Ok(text) if config::describes(&text, model.config()) => false,
        Ok(_) => return Err(invalid(&config_path)("describes another model: save to a new folder".into())),
        Err(error) if error.kind() != io::ErrorKind::NotFound => return Err(io_error(&config_path)(error)),
        Err(_) => match [WEIGHTS_FILE, START_STATES_FILE]
            .map(|name| folder.join(name))
            .iter()
            .find(|path| path.exists())
        {
            Some(path) => {
                return Err(invalid(path)(format!("has no {CONFIG_FILE} beside it: save to a new folder")));
            }
            None => true,
        },
    };
    durable::remove_leftovers(folder);
    let staged = files::stage(&weights_path, |file| weights::write_own(model, file))?;
    // The configuration goes first and never changes, so the files always agree with it.
    if is_new {
        write_whole(&config_path, config::encode(model.config()).as_bytes())?;
    }
    start_states::save(model, folder)?;
    Ok(staged.commit()?)
}

/// Loads a model that [`save`] wrote, or one in any published [`Format`], which it recognises. The
/// weights become f32, and are trainable if the device has autodiff.
///
/// `source` is a folder, a file of weights, or a name on the Hugging Face hub: `owner/name`, or
/// `owner/name/file.pth`, with `@revision` after the name for a branch, a tag or a commit. The hub needs
/// the `tokenizers` feature.
///
/// A [run](crate::run)'s folder stands for its newest whole checkpoint, whose step goes to the `log` crate.
///
/// The weights must be intact and match the configuration exactly. A setting that is not implemented
/// is an error. No code in a checkpoint is ever run.
pub fn load(source: impl AsRef<Path>, device: &Device) -> Result<LanguageModel, CheckpointError> {
    let source = steps::newest_weights(source.as_ref())?;
    let checkpoint = open::Checkpoint::new(&source)?;
    let model = start_states::attach(checkpoint.load(device)?, &checkpoint)?;
    checkpoint.source.keep_model(sidecars::names());
    Ok(model)
}

/// The local folder with the sidecar files of a source of [`load`], such as
/// `tokenizer_config.json`, `chat_template.jinja` and `generation_config.json`.
///
/// From the hub, this fetches those of them that exist, but neither weights nor a vocabulary.
pub fn locate(source: impl AsRef<Path>) -> Result<PathBuf, CheckpointError> {
    sidecars::locate(&open::Checkpoint::new(source.as_ref())?)
}

/// The tokenizer to use with a source of [`load`], with the [start token](Tokenizer::start_token) that its
/// model knows.
///
/// A model that has no tokenizer needs one to be `named`, and a lone file of weights may be given any. For any
/// other, a tokenizer that differs from its own is refused.
pub fn open_tokenizer(
    source: impl AsRef<Path>,
    named: Option<Tokenizer>,
) -> Result<Tokenizer, CheckpointError> {
    Ok(sidecars::tokenizer(&open::Checkpoint::new(source.as_ref())?, named)?.0)
}

/// Loads the folder's weights as the model of a valid `config`.
pub(crate) fn load_weights(
    folder: &Path,
    config: &LanguageModelConfig,
    device: &Device,
) -> Result<LanguageModel, CheckpointError> {
    let model = weights::read(files::Tensors::open(&folder.join(WEIGHTS_FILE))?, config, None, device)?;
    start_states::attach(model, &open::Checkpoint::new(folder)?)
}

pub(crate) fn io_error(path: &Path) -> impl FnOnce(io::Error) -> CheckpointError {
    move |error| CheckpointError::Io { path: path.into(), error }
}

pub(crate) fn invalid(path: &Path) -> impl FnOnce(String) -> CheckpointError {
    move |reason| CheckpointError::Invalid { path: path.into(), reason }
}
