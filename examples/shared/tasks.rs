//! The tasks that `--task` names.

use std::{
    num::NonZeroUsize,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, ensure};
use burn_recurrent::{data::Tokenizer, tasks::Questions};

/// The name, if there is one, and the file of `NAME=FILE`. A file that exists is taken as it is.
pub fn name_and_file(argument: &Path) -> (Option<&str>, &Path) {
    let named = argument.to_str().filter(|_| !argument.exists()).and_then(|text| text.split_once('='));
    match named.filter(|(name, _)| !name.is_empty() && !name.contains(std::path::is_separator)) {
        Some((name, file)) => (Some(name), Path::new(file)),
        None => (None, argument),
    }
}

/// Each task under its name, which is that of its file unless it was given one.
pub fn open(
    arguments: &[PathBuf],
    limit: Option<NonZeroUsize>,
    tokenizer: &Tokenizer,
) -> Result<Vec<(String, Questions)>> {
    let mut tasks = Vec::<(String, _)>::new();
    for (name, file) in arguments.iter().map(|argument| name_and_file(argument)) {
        let questions = Questions::open(file, tokenizer).context("cannot read --task")?;
        let name = name
            .map_or_else(|| file.file_prefix().unwrap_or_default().to_string_lossy().into(), String::from);
        ensure!(
            tasks.iter().all(|(other, _)| *other != name),
            "two tasks are named `{name}`: give each --task as NAME=FILE"
        );
        tasks.push((name, questions.with_limit(limit.map(NonZeroUsize::get))));
    }
    Ok(tasks)
}
