//! Picks a folder's data from among all else that a download or a repository holds.

use std::{
    collections::{BTreeMap, HashSet},
    fs, io,
    path::{Path, PathBuf},
};

use walkdir::{DirEntry, WalkDir};

use super::{
    Exclusions, Format, Source,
    kinds::{self, PLAIN_TEXT, inner_extension, lower_name},
    locate,
};
use crate::data::{
    error::{DataError, Result},
    text,
};

/// What file managers, archivers and Python leave in folders, besides hidden files.
const LITTER: [&str; 4] = ["__macosx", "__pycache__", "desktop.ini", "thumbs.db"];
/// The names, up to the first dot, of files that describe data.
const DESCRIPTIONS: [&str; 10] = [
    "readme",
    "license",
    "licence",
    "copying",
    "notice",
    "authors",
    "changelog",
    "contributing",
    "datasheet",
    "citation",
];
/// The same, and the extensions, of files that make, check or illustrate it.
const TOOL_NAMES: [&str; 8] =
    ["sha256sums", "sha512sums", "sha1sums", "md5sums", "checksums", "requirements", "makefile", "_success"];
const TOOL_EXTENSIONS: [&str; 16] = [
    "py", "ipynb", "sh", "yaml", "yml", "toml", "cff", "bib", "md5", "sha1", "sha256", "png", "jpg", "jpeg",
    "gif", "svg",
];
/// What `datasets` writes beside the data.
const METADATA: [&str; 3] = ["dataset_info.json", "dataset_infos.json", "dataset_dict.json"];
/// The extensions of what editors and downloads leave behind.
const LEFTOVERS: [&str; 9] = ["bak", "backup", "old", "orig", "rej", "swp", "tmp", "part", "crdownload"];
const MARKUP: [&str; 4] = ["md", "markdown", "mdx", "rst"];
/// The extensions of what a download of texts brings along.
const WEB_AND_LOGS: [&str; 5] = ["html", "htm", "css", "js", "log"];
/// How many extensions a warning lists.
const LISTED_KINDS: usize = 12;

/// What a folder mainly holds.
#[derive(Clone, Copy, PartialEq)]
enum Contents {
    /// Or tokens.
    Records,
    PlainText,
    Markup,
    /// Such as source code.
    Other,
}

impl Contents {
    /// Of a folder without records.
    fn of_texts(files: &[PathBuf]) -> Self {
        let files = Vec::from_iter(files.iter().filter(|path| !is_description(path) && !is_leftover(path)));
        // How far the files with these extensions outweigh the others.
        let lead = |extensions: &[&str], weight: fn(&Path) -> i128| {
            let is_among = |path: &Path| extensions.contains(&&*inner_extension(path)) && !is_tool(path);
            files.iter().map(|path| if is_among(path) { weight(path) } else { -weight(path) }).sum::<i128>()
        };
        let bytes = |path: &Path| i128::from(fs::metadata(path).map_or(0, |metadata| metadata.len()));
        let prose = [&PLAIN_TEXT[..], &MARKUP].concat();
        if lead(&PLAIN_TEXT, bytes) > 0 {
            Self::PlainText
        // A program's manual may be longer than its code, but seldom has more files too.
        } else if lead(&prose, bytes) > 0 && lead(&prose, |_| 1) > 0 {
            Self::Markup
        } else {
            Self::Other
        }
    }

    fn has_no_place_for(self, path: &Path) -> bool {
        let has_extension = |extensions: &[&str]| extensions.contains(&&*inner_extension(path));
        match self {
            Self::Records => is_description(path) || is_tool(path),
            Self::Other => is_leftover(path),
            // Among its like, a README is one more page.
            Self::Markup if has_extension(&MARKUP) => false,
            _ => is_description(path) || is_tool(path) || is_leftover(path) || has_extension(&WEB_AND_LOGS),
        }
    }
}

/// The folder's data, sorted by name. The files at `named` are data whatever they look like.
pub fn sources(folder: &Path, exclusions: &Exclusions, named: &HashSet<PathBuf>) -> Result<Vec<Source>> {
    let is_named = |path: &Path| locate(path).is_some_and(|path| named.contains(&path));
    let mut files = walk(folder, exclusions)?;
    files.retain(|path| !is_metadata(path) || is_named(path));
    // An error waits until it is clear that its file is data.
    let mut found = Vec::from_iter(files.iter().map(|path| (path, Source::new(path))));
    let is_structured = |source: &Result<Source>| source.as_ref().is_ok_and(|it| it.format != Format::Text);
    let has_records = found.iter().any(|(path, source)| is_structured(source) && !is_tool(path));
    let contents = if has_records { Contents::Records } else { Contents::of_texts(&files) };
    found.retain(|(path, _)| {
        let is_left_out = contents.has_no_place_for(path) && !is_named(path);
        // Nearly every collection of records comes with these two.
        if is_left_out && !(has_records && has_name(path, &["readme", "license"])) {
            log::warn!("{} is left out: name it, if it is data", path.display());
        }
        !is_left_out
    });
    let sources: Vec<_> = found.into_iter().map(|(_, source)| source).collect::<Result<_>>()?;

    let has_own_extension = |source: &Source| {
        PLAIN_TEXT.contains(&&*inner_extension(&source.path))
            || kinds::by_extension(&source.path).is_ok_and(|(_, format)| format != Format::Text)
    };
    // Beside `a.jsonl`, even records are in doubt if they are in `a.jsonl.bak`.
    let has_named_records = sources.iter().any(|it| it.format != Format::Text && has_own_extension(it));
    let is_in_doubt = |source: &&Source| {
        let is_odd = has_named_records || has_records && source.format == Format::Text;
        is_odd && !has_own_extension(source) && !is_named(&source.path)
    };
    if let Some(source) = sources.iter().find(is_in_doubt) {
        let reason = "lies among records or tokens, and may not be data: exclude it, or name it as data too";
        return Err(DataError::invalid(&source.path, reason));
    }
    if sources.is_empty() {
        return Err(DataError::invalid(folder, "holds no files to read"));
    }
    if !has_records {
        warn_of_mixture(folder, sources.iter().map(|source| &*source.path).filter(|path| !is_named(path)));
    }
    Ok(sources)
}

/// Only the user can tell whether texts of several kinds all belong to the corpus.
fn warn_of_mixture<'a>(folder: &Path, texts: impl Iterator<Item = &'a Path>) {
    let mut kinds = BTreeMap::<String, usize>::new();
    for path in texts {
        let extension = Some(inner_extension(path)).filter(|it| !it.is_empty() && it.parse::<u64>().is_err());
        *kinds.entry(extension.map_or("without an extension".into(), |it| format!(".{it}"))).or_default() +=
            1;
    }
    if kinds.len() > 1 {
        let mut listed =
            Vec::from_iter(kinds.iter().take(LISTED_KINDS).map(|(kind, files)| format!("{files} {kind}")));
        listed.extend((kinds.len() > LISTED_KINDS).then(|| "and more".into()));
        log::warn!(
            "{} has files of several kinds ({}), and all are read: exclude any that are not data",
            folder.display(),
            listed.join(", ")
        );
    }
}

/// Follows links, and enters each folder once, however many lead to it.
fn walk(folder: &Path, exclusions: &Exclusions) -> Result<Vec<PathBuf>> {
    let mut entered = HashSet::new();
    let is_wanted = |entry: &DirEntry| {
        let (path, name) = (entry.path(), lower_name(entry.path()));
        // Office keeps a lock, `~$name`, beside each open file.
        let is_litter = name.starts_with('.') || name.starts_with("~$") || LITTER.contains(&&*name);
        let is_kept = entry.depth() == 0 || !exclusions.has(path) && !is_litter;
        is_kept && (!entry.file_type().is_dir() || locate(path).is_none_or(|path| entered.insert(path)))
    };
    let mut files = Vec::new();
    for entry in
        WalkDir::new(folder).follow_links(true).sort_by_file_name().into_iter().filter_entry(is_wanted)
    {
        match entry {
            Ok(entry) if entry.file_type().is_dir() => {}
            Ok(entry) => files.push(entry.into_path()),
            Err(error) => {
                let path = error.path().unwrap_or(folder).to_owned();
                // Such as an editor's lock, which is a link to nowhere.
                if error.depth() > 0 && (lower_name(&path).starts_with('.') || exclusions.has(&path)) {
                    continue;
                }
                let error =
                    error.into_io_error().unwrap_or(io::Error::other("is a link to a folder above it"));
                return Err(DataError::Io { path, error });
            }
        }
    }
    Ok(files)
}

/// `state.json` is a name that data may have too, so its contents decide.
fn is_metadata(path: &Path) -> bool {
    let lists_files = |start: Vec<u8>| memchr::memmem::find(&start, b"\"_data_files\"").is_some();
    let name = lower_name(path);
    METADATA.contains(&&*name)
        || name == "state.json" && path.is_file() && text::read_start(path).is_ok_and(lists_files)
}

fn is_leftover(path: &Path) -> bool {
    let name = lower_name(path);
    name.ends_with('~')
        || name.starts_with('#') && name.ends_with('#')
        || name.starts_with("wget-log")
        || name == "nohup.out"
        || LEFTOVERS.contains(&&*inner_extension(path))
}

fn is_description(path: &Path) -> bool {
    has_name(path, &DESCRIPTIONS)
}

fn is_tool(path: &Path) -> bool {
    has_name(path, &TOOL_NAMES) || TOOL_EXTENSIONS.contains(&&*inner_extension(path))
}

/// `authors.jsonl` is data, though `AUTHORS.txt` is not.
fn has_name(path: &Path, names: &[&str]) -> bool {
    lower_name(path).split('.').next().is_some_and(|stem| names.contains(&stem))
        && kinds::by_extension(path).is_ok_and(|(_, format)| format == Format::Text)
}
