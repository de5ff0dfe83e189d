//! Groups a corpus's files into its sources, each of which gives its own share of the held-out part.

use std::{
    collections::BTreeMap,
    ops::Range,
    path::{Path, PathBuf},
};

use super::Places;
use crate::data::summary::count;

/// Among more files than this, those with less than one part in as many count as one source. So a folder of
/// short notes is a source of many documents, and not many sources that are each too small to give any.
const FEW_FILES: usize = 20;

/// A source, and where its tokens lie in a corpus.
#[derive(Clone, Debug)]
pub struct Origin {
    pub name: String,
    pub places: Places,
    pub documents: u64,
}

struct File<'a> {
    path: &'a Path,
    places: Range<u64>,
    documents: u64,
}

/// `files` are in the corpus's order, each with its tokens and its documents. `paths` are what named them.
pub fn group<'a>(paths: &[PathBuf], files: impl Iterator<Item = (&'a Path, [u64; 2])>) -> Vec<Origin> {
    // So many paths come from a wildcard, and stand for one folder.
    let paths = if paths.len() > FEW_FILES { &[] } else { paths };
    let (mut folders, mut start) = (BTreeMap::<_, Vec<_>>::new(), 0);
    for (path, [tokens, documents]) in files.filter(|(_, [tokens, _])| *tokens > 0) {
        let folder = paths.iter().position(|folder| path.starts_with(folder));
        folders.entry(folder).or_default().push(File { path, places: start..start + tokens, documents });
        start += tokens;
    }

    let mut origins = Vec::new();
    for (folder, files) in folders {
        let tokens = |file: &File| file.places.end - file.places.start;
        let least = match files.len() {
            ..=FEW_FILES => 0,
            _ => files.iter().map(tokens).sum::<u64>() / FEW_FILES as u64,
        };
        let (large, mut small): (Vec<_>, Vec<_>) = files.into_iter().partition(|file| tokens(file) > least);
        origins.extend(large.chunks(1).map(|file| Origin::of(file[0].path.display().to_string(), file)));
        if !small.is_empty() {
            // The order of the paths must not change what is held out.
            small.sort_by_key(|file| file.path);
            let files = count(small.len() as u64, if large.is_empty() { "file" } else { "smaller file" });
            let place = folder.map(|folder| format!(" in {}", paths[folder].display()));
            origins.push(Origin::of(files + &place.unwrap_or_default(), &small));
        }
    }
    origins
}

impl Origin {
    fn of(name: String, files: &[File]) -> Self {
        Self {
            name,
            places: files.iter().map(|file| file.places.clone()).collect(),
            documents: files.iter().map(|file| file.documents).sum(),
        }
    }
}
