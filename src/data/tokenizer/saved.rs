//! A tokenizer in a checkpoint's folder.

use std::path::Path;

use serde::{Deserialize, Serialize};

#[cfg(feature = "tokenizers")]
use super::hugging_face::HuggingFace;
use super::{Bytes, MAX_FILE_BYTES, Tokenizer, world::World};
use crate::data::{
    error::{DataError, Result},
    staged::write_whole,
    text::read_whole,
};

pub const META_FILE: &str = "tokenizer.meta.json";
pub const HUGGING_FACE_FILE: &str = "tokenizer.json";
pub const WORLD_FILE: &str = "rwkv_vocab.txt";
const FORMAT: &str = "burn-recurrent-tokenizer";
const VERSION: u32 = 1;

#[derive(Clone, Copy, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Kind {
    Bytes,
    HuggingFace,
    RwkvWorld,
}

impl Kind {
    fn file(self) -> Option<&'static str> {
        match self {
            Self::Bytes => None,
            Self::HuggingFace => Some(HUGGING_FACE_FILE),
            Self::RwkvWorld => Some(WORLD_FILE),
        }
    }
}

/// What every version of the file has.
#[derive(Serialize, Deserialize)]
struct Header {
    format: String,
    format_version: u32,
}

#[derive(Serialize, Deserialize)]
struct Meta {
    #[serde(flatten)]
    header: Header,
    name: String,
    kind: Kind,
    end_token: u32,
    fingerprint: String,
}

impl Tokenizer {
    /// Saves the tokenizer in `folder`, which is created if need be: `tokenizer.meta.json`, and
    /// `tokenizer.json` or `rwkv_vocab.txt`. Each file appears whole or not at all.
    pub fn save(&self, folder: impl AsRef<Path>) -> Result<()> {
        let (folder, model) = (folder.as_ref(), &self.0.model);
        if let Some(file) = model.kind().file() {
            write_whole(&folder.join(file), model.text().as_bytes())?;
        }
        let meta = Meta {
            header: Header { format: FORMAT.into(), format_version: VERSION },
            name: self.to_string(),
            kind: model.kind(),
            end_token: self.end_token(),
            fingerprint: self.fingerprint().into(),
        };
        let meta = serde_json::to_string_pretty(&meta).expect("it has only plain fields") + "\n";
        write_whole(&folder.join(META_FILE), meta.as_bytes())
    }

    /// Loads the tokenizer that [`save`](Self::save) left in `folder`, and checks its fingerprint.
    pub fn load(folder: impl AsRef<Path>) -> Result<Self> {
        let meta = read_meta(&folder.as_ref().join(META_FILE))?;
        let path = folder.as_ref().join(meta.kind.file().unwrap_or(META_FILE));
        let text = read_whole(&path, MAX_FILE_BYTES)?;
        let tokenizer = match meta.kind {
            Kind::Bytes => Self::new(meta.name, Bytes),
            Kind::RwkvWorld => Self::new(meta.name, World::parse(&path, &text)?),
            #[cfg(feature = "tokenizers")]
            Kind::HuggingFace => {
                Self::new(meta.name, HuggingFace::with_end(&path, text, |_| Ok(meta.end_token))?)
            }
            #[cfg(not(feature = "tokenizers"))]
            Kind::HuggingFace => {
                return Err(DataError::needs_feature(&path, "a Hugging Face tokenizer", "tokenizers"));
            }
        };
        if tokenizer.fingerprint() != meta.fingerprint || tokenizer.end_token() != meta.end_token {
            return Err(DataError::invalid(
                &path,
                format!("is damaged: it lacks the fingerprint in {META_FILE}"),
            ));
        }
        Ok(tokenizer)
    }
}

fn read_meta(path: &Path) -> Result<Meta> {
    let text = read_whole(path, MAX_FILE_BYTES)?;
    let damaged = |error| DataError::invalid(path, format!("is damaged: {error}"));
    let Header { format, format_version } = serde_json::from_str(&text).map_err(damaged)?;
    if (&*format, format_version) != (FORMAT, VERSION) {
        let reason =
            format!("is {format} version {format_version}, but only {FORMAT} version {VERSION} is known");
        return Err(DataError::invalid(path, reason));
    }
    serde_json::from_str(&text).map_err(damaged)
}
