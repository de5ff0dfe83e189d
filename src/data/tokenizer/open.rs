//! Works out what a tokenizer's name stands for.

use std::path::Path;

#[cfg(feature = "tokenizers")]
use super::hugging_face::HuggingFace;
use super::{
    MAX_FILE_BYTES, Tokenizer,
    saved::{HUGGING_FACE_FILE, META_FILE, WORLD_FILE},
    world::World,
};
use crate::{
    data::{
        error::{DataError, Result},
        text::read_whole,
    },
    source::{Source, is_weights, refuse_lfs_pointer},
};

/// Names a Hugging Face tokenizer's end token.
const CONFIG_FILE: &str = "tokenizer_config.json";
/// The files that hold a vocabulary, in the order in which they are sought.
const VOCABULARY_FILES: [&str; 3] = [HUGGING_FACE_FILE, WORLD_FILE, "rwkv_vocab_v20230424.txt"];
const NAME_ONE: &str = "name its tokenizer, which is EleutherAI/gpt-neox-20b for Mamba2 and for RWKV's Pile \
                        models, and the file rwkv_vocab_v20230424.txt for RWKV's others";

impl Tokenizer {
    /// Opens the first of these that `name` can be:
    ///
    /// - `bytes`;
    /// - a folder that [`save`](Self::save) wrote, or that holds a `tokenizer.json` or
    ///   `rwkv_vocab_v20230424.txt`;
    /// - a model's file of weights, whose folder is such a one;
    /// - a Hugging Face `tokenizer.json`, or an RWKV World vocabulary file;
    /// - the name of a model on the Hugging Face hub, such as `openai-community/gpt2`.
    ///
    /// Hugging Face's need the `tokenizers` feature.
    pub fn open(name: impl AsRef<Path>) -> Result<Self> {
        let name = name.as_ref();
        if name == "bytes" {
            return Ok(Self::bytes());
        }
        let is_saved_file = name.ends_with(HUGGING_FACE_FILE) && name.with_file_name(META_FILE).exists();
        match Source::new(name).map_err(|reason| DataError::unusable(name.display(), reason))? {
            Source::File(_) if !(is_saved_file || is_of_model(name) && name.exists()) => {
                from_file(name, name)
            }
            source => from_source(name, &source),
        }
    }
}

fn is_of_model(file: &Path) -> bool {
    is_weights(file) || file.ends_with("config.json") || file.to_string_lossy().ends_with(".index.json")
}

fn from_source(name: &Path, source: &Source) -> Result<Tokenizer> {
    let failed = |reason| DataError::unusable(name.display(), reason);
    let get = |file| source.get(file).map_err(failed);
    if source.is_local() && get(META_FILE)?.is_some() {
        return Tokenizer::load(source.folder());
    }
    let found = VOCABULARY_FILES.into_iter().find_map(|file| get(file).transpose()).transpose()?;
    // The hub is asked for our own file only where it could matter.
    let is_described = found.is_some() && get(CONFIG_FILE)?.is_some();
    if !is_described && get(META_FILE)?.is_some() {
        return Tokenizer::load(source.folder());
    }
    let lack = || failed(format!("{}: {NAME_ONE}", source.lacks(HUGGING_FACE_FILE)));
    from_file(name, &found.ok_or_else(lack)?)
}

fn from_file(name: &Path, path: &Path) -> Result<Tokenizer> {
    let text = read_whole(path, MAX_FILE_BYTES)?;
    refuse_lfs_pointer(text.as_bytes()).map_err(|reason| DataError::invalid(path, reason))?;
    if !text.trim_start().starts_with('{') {
        return Ok(Tokenizer::new(name.display(), World::parse(path, &text)?));
    }
    #[cfg(feature = "tokenizers")]
    {
        let config_path = path.with_file_name(CONFIG_FILE);
        let config = config_path.exists().then(|| read_whole(&config_path, MAX_FILE_BYTES)).transpose()?;
        let model = HuggingFace::parse(path, &text, config.as_deref().map(|config| (&*config_path, config)))?;
        Ok(Tokenizer::new(name.display(), model))
    }
    #[cfg(not(feature = "tokenizers"))]
    Err(DataError::needs_feature(path, "a Hugging Face tokenizer", "tokenizers"))
}
