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
pub(crate) mod lora_step;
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
use burn::{module::Module, tensor::Device};
pub use export::Export;
pub use files::read_tensors;
pub(crate) use files::{has_tensor, visit_in_f32, write_pth, write_safetensors};
pub use formats::Format;
pub use module::{load_module, save_module};
pub(crate) use start_states::START_STATES_FILE;
pub use start_states::apply_start_states;
pub use states::{load_states, save_states};

use self::weights::Reading;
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
    load_with(source.as_ref(), Reading { device, keeps_half: false, changes: None })
}

/// Like [`load`], in about half the memory for a model that was published in bf16 or f16. Its projections, its
/// embedding and its head stay in that dtype, if the device has it. The results are those of `load`, but for rounding.
///
/// Every weight is frozen. Generate with the model, or let a [`Tuning`](crate::train::Tuning) choose what learns.
pub fn load_frozen(source: impl AsRef<Path>, device: &Device) -> Result<LanguageModel, CheckpointError> {
    load_with(source.as_ref(), Reading { device, keeps_half: true, changes: None }).map(Module::no_grad)
}

/// The configuration in a `config.json` of our own or of any published [`Format`]. `source` is that file, or a source
/// of [`load`] that has one. No weights are read.
pub fn load_config(source: impl AsRef<Path>) -> Result<LanguageModelConfig, CheckpointError> {
    let source = source.as_ref();
    let path = match source.is_file() {
        true => source.into(),
        false => {
            let checkpoint = open::Checkpoint::new(source)?;
            checkpoint.get(CONFIG_FILE)?.ok_or_else(|| checkpoint.lacks(CONFIG_FILE))?
        }
    };
    Ok(open::read_config(&path)?.1)
}

fn load_with(source: &Path, reading: Reading) -> Result<LanguageModel, CheckpointError> {
    let source = newest_model(source)?;
    let checkpoint = open::Checkpoint::new(&source)?;
    let model = start_states::attach(checkpoint.load(reading)?, &checkpoint)?;
    checkpoint.source.keep_model(sidecars::names());
    Ok(model)
}

/// Where the newest model of `source` is. A LoRA run that has ended does without its base.
pub(crate) fn newest_model(source: &Path) -> Result<PathBuf, CheckpointError> {
    let newest = steps::newest_weights(source)?;
    let lacks_base = || lora_step::is_one(&newest) && lora_step::base_weights(&newest).is_err();
    Ok(if source.join(WEIGHTS_FILE).exists() && lacks_base() { source.into() } else { newest })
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

/// Loads the folder's weights as the model of a valid `config`. Those that were saved in half precision stay so.
pub(crate) fn load_weights(
    folder: &Path,
    config: &LanguageModelConfig,
    device: &Device,
) -> Result<LanguageModel, CheckpointError> {
    let model = open::read_own(folder, config, Reading { device, keeps_half: true, changes: None })?;
    start_states::attach(model, &open::Checkpoint::new(folder)?)
}

pub(crate) fn io_error(path: &Path) -> impl FnOnce(io::Error) -> CheckpointError {
    move |error| CheckpointError::Io { path: path.into(), error }
}

pub(crate) fn invalid(path: &Path) -> impl FnOnce(String) -> CheckpointError {
    move |reason| CheckpointError::Invalid { path: path.into(), reason }
}
