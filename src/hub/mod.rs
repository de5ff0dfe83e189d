//! Where a model's files are: in a folder, or on the Hugging Face hub. Errors are the reason alone.

#[cfg(feature = "tokenizers")]
mod hub;

use std::path::{Path, PathBuf};

use crate::durable::folder_of;

/// The extensions of PyTorch's own files, when they stand alone.
pub(crate) const PTH_EXTENSIONS: [&str; 2] = ["pth", "pt"];
const OTHER_WEIGHTS_EXTENSIONS: [&str; 2] = ["safetensors", "bin"];
const TEXT_EXTENSIONS: [&str; 3] = ["json", "txt", "model"];

pub(crate) enum Source {
    Folder(PathBuf),
    /// A file, which may not exist, among the others of its folder.
    File(PathBuf),
    /// A model, and the one of its files that the name singles out.
    #[cfg(feature = "tokenizers")]
    Hub(Box<hub::Hub>, Option<String>),
}

impl Source {
    pub fn new(name: &Path) -> Result<Self, String> {
        match name.to_str().filter(|_| !name.exists()).and_then(on_hub) {
            None => Ok(Self::local(name)),
            #[cfg(feature = "tokenizers")]
            Some((model, file)) => {
                Ok(Self::Hub(hub::Hub::from_environment(model).into(), file.map(Into::into)))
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
            Self::Hub(_, Some(file)) => self.get(file)?.map(Some).ok_or_else(|| self.lacks(file)),
            _ => Ok(None),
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

/// A clone made without Git LFS has a few lines of text in place of each large file.
pub(crate) fn refuse_lfs_pointer(start: &[u8]) -> Result<(), String> {
    match start.starts_with(b"version https://git-lfs") {
        true => Err("is a Git LFS pointer, not the file itself: run `git lfs pull` in its folder".into()),
        false => Ok(()),
    }
}

/// Whether this may stand between slashes in a URL and in the cache.
fn is_word(part: &str) -> bool {
    part.starts_with(|c: char| c.is_ascii_alphanumeric())
        && part.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c))
}

/// Splits `owner/name/file`. A mistyped path should get an error about a file, not a request to the hub.
fn on_hub(name: &str) -> Option<(&str, Option<&str>)> {
    let (first, path) = (name.split('/').next()?, Path::new(name));
    if !name.split('/').all(is_word) || Path::new(first).exists() {
        return None;
    }
    match name.match_indices('/').nth(1) {
        Some((at, _)) => is_weights(path).then(|| (&name[..at], Some(&name[at + 1..]))),
        None => (!is_weights(path) && !has_extension(path, &TEXT_EXTENSIONS)).then_some((name, None)),
    }
}

fn not_local(reason: &str) -> String {
    format!("is not a file or a folder, and {reason}")
}
