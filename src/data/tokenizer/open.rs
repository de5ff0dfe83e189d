//! Works out what a tokenizer's name stands for.

use std::path::Path;

#[cfg(feature = "tokenizers")]
use super::hugging_face::HuggingFace;
use super::{
    MAX_FILE_BYTES, Tokenizer,
    saved::{HUGGING_FACE_FILE, META_FILE, WORLD_FILE, vocabulary_file},
    settings::{ADDED_TOKENS, CONFIG_FILE, OLDER_FILES, Settings},
    world::World,
};
use crate::{
    data::{
        error::{DataError, Result},
        text::read_whole,
    },
    hub::{Source, is_model_file},
};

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
            Source::File(_) if !(is_saved_file || is_model_file(name) && name.exists()) => {
                from_file(name, name)
            }
            source => from_source(name, &source).inspect(|_| source.keep_tokenizer()),
        }
    }
}

fn from_source(name: &Path, source: &Source) -> Result<Tokenizer> {
    let failed = |reason| DataError::unusable(name.display(), reason);
    let get = |file| source.get(file).map_err(failed);
    if let Some(meta) = get(META_FILE)? {
        vocabulary_file(&meta)?.map(get).transpose()?;
        return Tokenizer::load(source.folder());
    }
    let found = VOCABULARY_FILES.into_iter().find_map(|file| get(file).transpose()).transpose()?;
    let is_described = found.is_some() && get(CONFIG_FILE)?.is_some();
    if is_described && Settings::read(&source.folder())?.get(ADDED_TOKENS).is_null() {
        OLDER_FILES.into_iter().try_for_each(|file| get(file).map(drop))?;
    }
    let lack = || failed(format!("{}: {NAME_ONE}", source.lacks(HUGGING_FACE_FILE)));
    from_file(name, &found.ok_or_else(lack)?)
}

fn from_file(name: &Path, path: &Path) -> Result<Tokenizer> {
    let text = read_whole(path, MAX_FILE_BYTES)?;
    if !text.trim_start().starts_with('{') {
        return Ok(Tokenizer::new(name.display(), World::parse(path, &text)?));
    }
    #[cfg(feature = "tokenizers")]
    return Ok(Tokenizer::new(name.display(), HuggingFace::parse(path, &text)?));
    #[cfg(not(feature = "tokenizers"))]
    Err(DataError::needs_feature(path, "a Hugging Face tokenizer", "tokenizers"))
}
