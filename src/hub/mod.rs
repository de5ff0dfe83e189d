//! Where a model's files are: in a folder, or on the Hugging Face hub. Errors are the reason alone.

#[cfg(feature = "tokenizers")]
mod cache;
#[cfg(feature = "tokenizers")]
mod client;
#[cfg(feature = "tokenizers")]
mod download;
mod name;
#[cfg(feature = "tokenizers")]
mod retry;
#[cfg(feature = "tokenizers")]
mod server;

use std::path::{Path, PathBuf};

use self::name::Name;
use crate::durable::folder_of;

/// The extensions of PyTorch's own files, when they stand alone.
pub(crate) const PTH_EXTENSIONS: [&str; 2] = ["pth", "pt"];
const OTHER_WEIGHTS_EXTENSIONS: [&str; 2] = ["safetensors", "bin"];

pub(crate) enum Source {
    Folder(PathBuf),
    /// A file, which may not exist, among the others of its folder.
    File(PathBuf),
    /// A model, and the one of its files that the name singles out.
    #[cfg(feature = "tokenizers")]
    Hub(Box<client::Hub>, Option<String>),
}

impl Source {
    pub fn new(name: &Path) -> Result<Self, String> {
        match name.to_str().filter(|_| !name.exists()).and_then(Name::parse) {
            None => Ok(Self::local(name)),
            #[cfg(feature = "tokenizers")]
            Some(Name { model, revision, file }) => {
                Ok(Self::Hub(client::Hub::from_environment(model, revision).into(), file.map(Into::into)))
            }
            #[cfg(not(feature = "tokenizers"))]
            Some(_) => Err(not_local("the hub needs burn-recurrent's `tokenizers` feature")),
        }
    }

    pub fn local(name: &Path) -> Self {
        if name.is_dir() { Self::Folder(name.into()) } else { Self::File(name.into()) }
    }

    pub fn is_local(&self) -> bool {
        matches!(self, Self::Folder(_) | Self::File(_))
    }

    /// The folder in which [`get`](Self::get) finds or leaves files.
    pub fn folder(&self) -> PathBuf {
        match self {
            Self::Folder(folder) => folder.clone(),
            Self::File(file) => folder_of(file).into(),
            #[cfg(feature = "tokenizers")]
            Self::Hub(hub, _) => hub.folder(),
        }
    }

    /// The path of the file with this name, if there is one. The hub's is fetched first.
    pub fn get(&self, file: &str) -> Result<Option<PathBuf>, String> {
        match self {
            #[cfg(feature = "tokenizers")]
            Self::Hub(hub, _) => hub.get(file).map_err(|reason| not_local(&reason)),
            _ => Ok(Some(self.folder().join(file)).filter(|path| path.is_file())),
        }
    }

    /// The path of the file that the name singles out, if it does.
    pub fn named_file(&self) -> Result<Option<PathBuf>, String> {
        match self {
            Self::File(path) => Ok(Some(path.clone())),
            #[cfg(feature = "tokenizers")]
            Self::Hub(hub, Some(file)) => {
                let found = hub.get_newest(file).map_err(|reason| not_local(&reason))?;
                found.map(Some).ok_or_else(|| self.lacks(file))
            }
            _ => Ok(None),
        }
    }

    /// Says that the model has loaded, so that its commit may be the one to use without the hub. `sidecars` are
    /// the files that may be read beside its weights.
    #[cfg_attr(not(feature = "tokenizers"), allow(unused_variables))]
    pub fn keep_model(&self, sidecars: impl Iterator<Item = &'static str>) {
        #[cfg(feature = "tokenizers")]
        if let Self::Hub(hub, _) = self {
            hub.keep_model(sidecars);
        }
    }

    /// The same for a tokenizer.
    pub fn keep_tokenizer(&self) {
        #[cfg(feature = "tokenizers")]
        if let Self::Hub(hub, _) = self {
            hub.keep_tokenizer();
        }
    }

    /// Why [`get`](Self::get) returned nothing.
    pub fn lacks(&self, file: &str) -> String {
        match self {
            Self::Folder(_) => format!("has no {file}"),
            Self::File(_) => format!("has no {file} beside it"),
            #[cfg(feature = "tokenizers")]
            Self::Hub(hub, _) => not_local(&hub.lacks(file)),
        }
    }
}

pub(crate) fn has_extension(path: &Path, extensions: &[&str]) -> bool {
    path.extension().is_some_and(|found| extensions.iter().any(|known| found.eq_ignore_ascii_case(known)))
}

/// Whether this is named as a file of weights is.
pub(crate) fn is_weights(path: &Path) -> bool {
    has_extension(path, &PTH_EXTENSIONS) || has_extension(path, &OTHER_WEIGHTS_EXTENSIONS)
}

/// Whether a file of this name stands for a model: it holds the weights, their index or their configuration.
pub(crate) fn is_model_file(path: &Path) -> bool {
    is_weights(path) || path.ends_with("config.json") || path.to_string_lossy().ends_with(".index.json")
}

/// A clone made without Git LFS has a few lines of text in place of each large file.
pub(crate) fn refuse_lfs_pointer(start: &[u8]) -> Result<(), String> {
    match start.starts_with(b"version https://git-lfs") {
        true => Err("is a Git LFS pointer, not the file itself: run `git lfs pull` in its folder".into()),
        false => Ok(()),
    }
}

fn not_local(reason: &str) -> String {
    format!("is not a file or a folder, and {reason}")
}
