//! Copies a model's sidecar files to its export.

use std::{fs::File, path::Path};

use serde_json::{Map, Value};

use super::tokens;
use crate::{
    checkpoints::{
        CONFIG_FILE, CheckpointError,
        config::FORMAT,
        invalid, io_error,
        open::Checkpoint,
        sidecars::{
            self, BASE_CONFIG, GENERATION_CONFIG, RWKV_VOCABULARY, TEMPLATE, TEXT_START, TOKENIZER,
            TOKENIZER_META, TOKENIZER_SETTINGS, VOCABULARY_FILES, from_data,
        },
    },
    data::{ChatTemplate, Tokenizer},
    durable::write_whole,
    hub::{Source, is_model_file},
};

/// The settings of transformers' `config.json` that are no part of a `LanguageModelConfig`.
const CARRIED_SETTINGS: [&str; 4] =
    ["bos_token_id", "eos_token_id", "pad_token_id", "max_position_embeddings"];

/// Fills `folder` from a `model`'s source and a tokenizer that is `named` for it. Returns the settings that
/// the export's `config.json` should keep.
pub(in crate::checkpoints) fn carry(
    model: Option<&Path>,
    named: Option<&Path>,
    folder: &Path,
) -> Result<Map<String, Value>, CheckpointError> {
    let (model, named) = match model {
        Some(file) if file.is_file() && !is_model_file(file) => (None, named.or(model)),
        _ => (model, named),
    };
    let model = model.map(Checkpoint::new).transpose()?;
    let mut settings = Map::new();
    let has_own_tokenizer = match named {
        Some(name) => add_named(name, model.as_ref(), folder, &mut settings)?,
        None => true,
    };
    let mut ends = sidecars::end_tokens(folder)?;
    if let Some(model) = &model {
        if has_own_tokenizer {
            copy(model, VOCABULARY_FILES.into_iter().chain(TOKENIZER_SETTINGS), folder)?;
        } else {
            copy(model, TOKENIZER_SETTINGS.into_iter().filter(|file| !folder.join(file).exists()), folder)?;
        }
        copy(model, [GENERATION_CONFIG], folder)?;
        add_settings(model, &mut settings)?;
        ends = sidecars::end_tokens(&model.source.folder())?;
        // The model's own template wins, in whichever file it is.
        if named.is_some() {
            add_template(model, folder)?;
        }
    }
    let learnt_texts = model.map(|model| model.get(TEXT_START)).transpose()?.flatten().is_some();
    tokens::describe(folder, ends, learnt_texts, &mut settings)?;
    Ok(settings)
}

/// Adds what the model may lack. Returns true if the model has the same tokenizer, and refuses another.
fn add_named(
    name: &Path,
    model: Option<&Checkpoint>,
    folder: &Path,
    settings: &mut Map<String, Value>,
) -> Result<bool, CheckpointError> {
    let named = Tokenizer::open(name).map_err(from_data)?;
    let (tokenizer, is_own) = match model {
        Some(model) => sidecars::tokenizer(model, Some(named))?,
        None => (named, false),
    };
    let is_bytes = name == "bytes";
    if !is_bytes {
        let source = Source::new(name).map_err(invalid(name))?;
        let source = Checkpoint::of(name, source);
        let is_saved = name.ends_with(TOKENIZER) && name.with_file_name(TOKENIZER_META).exists();
        if is_own {
            source.get(TEMPLATE)?;
            add_template(&source, folder)?;
            return Ok(true);
        }
        if name.is_file() && !is_model_file(name) && !is_saved {
            copy_file(
                name,
                &folder.join(if tokenizer.is_hugging_face() { TOKENIZER } else { RWKV_VOCABULARY }),
            )?;
        } else {
            copy(&source, VOCABULARY_FILES.into_iter().chain([GENERATION_CONFIG]), folder)?;
            add_settings(&source, settings)?;
        }
        copy(&source, TOKENIZER_SETTINGS, folder)?;
    }
    let config = model.map(|model| sidecars::read(&model.source.folder(), CONFIG_FILE)).transpose()?;
    // The description tells that this crate trained the model, and is the only file that bytes have.
    if !is_own && (is_bytes || config.is_some_and(|config| config["format"] == FORMAT)) {
        tokenizer.save(folder).map_err(from_data)?;
    }
    Ok(is_own)
}

/// Writes the source's template, if it has one that works, to the file that all readers look at first.
fn add_template(source: &Checkpoint, folder: &Path) -> Result<(), CheckpointError> {
    let template = ChatTemplate::open(source.source.folder()).ok().flatten();
    for (_, text) in template.iter().flat_map(ChatTemplate::files).filter(|(name, _)| *name == TEMPLATE) {
        write_whole(&folder.join(TEMPLATE), text.as_bytes())?;
    }
    Ok(())
}

fn add_settings(source: &Checkpoint, settings: &mut Map<String, Value>) -> Result<(), CheckpointError> {
    for file in [BASE_CONFIG, CONFIG_FILE] {
        source.get(file)?;
        let config = sidecars::read(&source.source.folder(), file)?;
        let config = config.get("text_config").unwrap_or(&config);
        let kept = |key: &str| Some((key.to_owned(), config.get(key)?.clone()));
        settings.extend(CARRIED_SETTINGS.into_iter().filter_map(kept));
    }
    Ok(())
}

/// Copies those of the files that the source has.
fn copy<'a>(
    source: &Checkpoint,
    files: impl IntoIterator<Item = &'a str>,
    folder: &Path,
) -> Result<(), CheckpointError> {
    for file in files {
        if let Some(path) = source.get(file)? {
            copy_file(&path, &folder.join(file))?;
        }
    }
    Ok(())
}

pub(in crate::checkpoints) fn copy_file(from: &Path, to: &Path) -> Result<(), CheckpointError> {
    Ok(write_whole(to, File::open(from).map_err(io_error(from))?)?)
}
