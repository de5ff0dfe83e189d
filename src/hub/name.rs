//! `owner/name`, then perhaps `@revision`, then perhaps `/file`.

use std::path::Path;

use super::{has_extension, is_weights};

const DEFAULT_REVISION: &str = "main";
/// Such a revision has three parts, as in `refs/pr/1`.
const REFS: &str = "refs/";
const TEXT_EXTENSIONS: [&str; 3] = ["json", "txt", "model"];

#[cfg_attr(not(feature = "tokenizers"), allow(dead_code))]
pub(super) struct Name<'a> {
    pub model: &'a str,
    /// A branch, a tag or a commit.
    pub revision: &'a str,
    /// A file of weights.
    pub file: Option<&'a str>,
}

impl<'a> Name<'a> {
    /// A mistyped path should get an error about a file, not a request to the hub.
    pub fn parse(name: &'a str) -> Option<Self> {
        let names_weights = is_weights(Path::new(name));
        let (model, revision, file) = match name.split_once('@') {
            Some((model, rest)) if names_weights => {
                let (revision, file) = split_after(rest, if rest.starts_with(REFS) { 3 } else { 1 })?;
                (model, revision, Some(file))
            }
            Some((model, revision)) => (model, revision, None),
            None if names_weights => {
                let (model, file) = split_after(name, 2)?;
                (model, DEFAULT_REVISION, Some(file))
            }
            None => (name, DEFAULT_REVISION, None),
        };
        let is_on_hub = [model, revision].into_iter().chain(file).all(is_safe)
            && model.matches('/').count() <= 1
            && !has_extension(Path::new(name), &TEXT_EXTENSIONS)
            && !Path::new(model.split('/').next()?).exists();
        is_on_hub.then_some(Self { model, revision, file })
    }
}

/// Whether this may stand as it is in a URL, and stays inside a folder that it is joined to.
pub(super) fn is_safe(path: &str) -> bool {
    path.split('/').all(|part| {
        part.starts_with(|c: char| c.is_ascii_alphanumeric())
            && part.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c))
    })
}

/// The first parts of a path, and the rest.
fn split_after(path: &str, parts: usize) -> Option<(&str, &str)> {
    let (at, _) = path.match_indices('/').nth(parts - 1)?;
    Some((&path[..at], &path[at + 1..]))
}
