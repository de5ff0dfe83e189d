use std::{
    fmt::Display,
    io,
    path::{Path, PathBuf},
};

use crate::durable::FileError;

pub(super) type Result<T, E = DataError> = std::result::Result<T, E>;

/// Why data or a tokenizer could not be used.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum DataError {
    /// The system could not read or write a file.
    #[error("{}: {error}", path.display())]
    #[non_exhaustive]
    Io {
        /// The file or folder.
        path: PathBuf,
        /// What the system said.
        error: io::Error,
    },
    /// A file is damaged, past a limit, or not what its name says.
    #[error("{}{}: {reason}", path.display(), place.iter().map(|place| format!(", {place}")).collect::<String>())]
    #[non_exhaustive]
    Invalid {
        /// The file or folder.
        path: PathBuf,
        /// Where in it, such as "line 3, column 14".
        place: Option<String>,
        /// What is wrong.
        reason: String,
    },
    /// A corpus, a tokenizer or a setting cannot do what is asked of it.
    #[error("{name}: {reason}")]
    #[non_exhaustive]
    Unusable {
        /// The name of the corpus, the tokenizer or the setting.
        name: String,
        /// What it lacks.
        reason: String,
    },
}

impl From<FileError> for DataError {
    fn from(FileError { path, error }: FileError) -> Self {
        Self::Io { path, error }
    }
}

impl DataError {
    pub(super) fn io(path: &Path) -> impl FnOnce(io::Error) -> Self {
        move |error| Self::Io { path: path.into(), error }
    }

    pub(crate) fn invalid(path: &Path, reason: impl Display) -> Self {
        Self::Invalid { path: path.into(), place: None, reason: reason.to_string() }
    }

    pub(crate) fn invalid_at(path: &Path, place: impl Display, reason: impl Display) -> Self {
        Self::Invalid { path: path.into(), place: Some(place.to_string()), reason: reason.to_string() }
    }

    pub(super) fn unusable(name: impl Display, reason: impl Display) -> Self {
        Self::Unusable { name: name.to_string(), reason: reason.to_string() }
    }

    #[cfg(not(all(feature = "parquet", feature = "tokenizers")))]
    pub(super) fn needs_feature(path: &Path, what: &str, feature: &str) -> Self {
        Self::unusable(path.display(), format!("{what} needs burn-recurrent's `{feature}` feature"))
    }
}
