//! Saves a model as `config.json` and `model.safetensors` in a folder, and loads it again.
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

mod config;
mod weights;

use std::{
    fs::{self, File},
    io::{self, Write},
    path::{Path, PathBuf},
};

use burn::tensor::Device;

use crate::{blocks::init::Init, models::LanguageModel};

/// The name of the file with the format version and the configuration.
pub const CONFIG_FILE: &str = "config.json";
/// The name of the file with the weights.
pub const WEIGHTS_FILE: &str = "model.safetensors";

/// Why a checkpoint could not be saved or loaded.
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
    /// A file is damaged, or does not go with the other or with the model.
    #[error("{}: {reason}", path.display())]
    #[non_exhaustive]
    Invalid {
        /// The file.
        path: PathBuf,
        /// What is wrong.
        reason: String,
    },
}

/// Saves the model in `folder`, which is created if need be.
///
/// Each file appears whole or not at all. An earlier checkpoint with the same configuration is
/// replaced in one step. Any other is left alone, and so is every file if a weight is not finite.
pub fn save(model: &LanguageModel, folder: impl AsRef<Path>) -> Result<(), CheckpointError> {
    let folder = folder.as_ref();
    let (config_path, weights_path) = (folder.join(CONFIG_FILE), folder.join(WEIGHTS_FILE));
    let weights = weights::encode(model).map_err(invalid(&weights_path))?;
    fs::create_dir_all(folder).map_err(io_error(folder))?;

    // The configuration goes first and never changes, so the two files always agree.
    match fs::read(&config_path) {
        Ok(text) if config::describes(&text, model.config()) => {}
        Ok(_) => return Err(invalid(&config_path)("describes another model: save to a new folder".into())),
        Err(error) if error.kind() != io::ErrorKind::NotFound => return Err(io_error(&config_path)(error)),
        Err(_) if weights_path.exists() => {
            return Err(invalid(&weights_path)(format!(
                "has no {CONFIG_FILE} beside it: save to a new folder"
            )));
        }
        Err(_) => write_whole(folder, &config_path, config::encode(model.config()).as_bytes())?,
    }
    write_whole(folder, &weights_path, &weights)
}

/// Loads the model that [`save`] left in `folder`. It is trainable if the device has autodiff.
///
/// The weights must be intact and match the configuration exactly: none is skipped or defaulted.
pub fn load(folder: impl AsRef<Path>, device: &Device) -> Result<LanguageModel, CheckpointError> {
    let [config_path, weights_path] = [CONFIG_FILE, WEIGHTS_FILE].map(|name| folder.as_ref().join(name));
    let read = |path| fs::read(path).map_err(io_error(path));
    let config = config::decode(&read(&config_path)?).map_err(invalid(&config_path))?;
    let model = config.build(&mut Init::placeholders(device));
    weights::decode(&read(&weights_path)?, model, device).map_err(invalid(&weights_path))
}

fn write_whole(folder: &Path, path: &Path, bytes: &[u8]) -> Result<(), CheckpointError> {
    let write = || {
        // Unlike tempfile's own, a file made this way has the usual permissions.
        let mut file = tempfile::Builder::new().make_in(folder, |path| File::create_new(path))?;
        file.write_all(bytes)?;
        file.as_file().sync_all()?;
        file.persist(path)?;
        #[cfg(unix)]
        File::open(folder.join("."))?.sync_all()?;
        Ok(())
    };
    write().map_err(io_error(path))
}

fn io_error(path: &Path) -> impl FnOnce(io::Error) -> CheckpointError {
    move |error| CheckpointError::Io { path: path.into(), error }
}

fn invalid(path: &Path) -> impl FnOnce(String) -> CheckpointError {
    move |reason| CheckpointError::Invalid { path: path.into(), reason }
}
