//! A tokenizer in a checkpoint's folder.

use std::path::Path;

use serde::{Deserialize, Serialize};

#[cfg(feature = "tokenizers")]
use super::hugging_face::HuggingFace;
use super::{Bytes, MAX_FILE_BYTES, Tokenizer, world::World};
use crate::{
    data::{
        error::{DataError, Result},
        text::read_whole,
    },
    durable::write_whole,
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
    /// Unless it is the end token.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    start_token: Option<u32>,
    end_token: u32,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    splits_special_tokens: bool,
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
            start_token: Some(self.start_token()).filter(|&start| start != self.end_token()),
            end_token: self.end_token(),
            splits_special_tokens: model.splits_special_tokens(),
            fingerprint: self.fingerprint().into(),
        };
        let meta = serde_json::to_string_pretty(&meta).expect("it has only plain fields") + "\n";
        Ok(write_whole(&folder.join(META_FILE), meta.as_bytes())?)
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
            Kind::HuggingFace => Self::new(
                meta.name,
                HuggingFace::saved(&path, text, meta.end_token, meta.splits_special_tokens)?,
            ),
            #[cfg(not(feature = "tokenizers"))]
            Kind::HuggingFace => {
                return Err(DataError::needs_feature(&path, "a Hugging Face tokenizer", "tokenizers"));
            }
        };
        let tokenizer = tokenizer.with_start_token(meta.start_token.unwrap_or(meta.end_token));
        if tokenizer.fingerprint() != meta.fingerprint || tokenizer.end_token() != meta.end_token {
            return Err(DataError::invalid(
                &path,
                format!("is damaged: it lacks the fingerprint in {META_FILE}"),
            ));
        }
        Ok(tokenizer)
    }
}

/// The name of the file that holds the vocabulary which `meta` describes, unless it needs none.
pub fn vocabulary_file(meta: &Path) -> Result<Option<&'static str>> {
    Ok(read_meta(meta)?.kind.file())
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
