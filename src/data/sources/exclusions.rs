//! What the user leaves out of a corpus.

use std::{
    cell::Cell,
    collections::HashSet,
    path::{Path, PathBuf},
};

use glob::{MatchOptions, Pattern};

use super::locate;

/// How many patterns the braces of one may stand for.
const MAX_ALTERNATIVES: usize = 1024;

pub struct Exclusions {
    places: HashSet<PathBuf>,
    rules: Vec<Rule>,
}

/// A pattern as it was written, and each way to read it.
struct Rule {
    text: String,
    readings: Vec<Pattern>,
    has_matched: Cell<bool>,
}

impl Exclusions {
    pub fn new<'a>(paths: impl Iterator<Item = &'a PathBuf>, patterns: &[String]) -> Self {
        let rule = |text: &String| {
            let bare = text.trim_start_matches("./").trim_end_matches('/');
            // A name such as `notes [old` is no pattern, and stands for itself. So may `notes [old]`.
            let readings = alternatives(bare).into_iter().chain([Pattern::escape(bare)]);
            let readings = readings.filter_map(|reading| Pattern::new(&reading).ok()).collect();
            Rule { text: text.clone(), readings, has_matched: Cell::new(false) }
        };
        Self {
            places: paths.filter_map(|path| locate(path)).collect(),
            rules: patterns.iter().map(rule).collect(),
        }
    }

    pub(super) fn has(&self, path: &Path) -> bool {
        self.matches(path) || locate(path).is_some_and(|path| self.places.contains(&path))
    }

    /// Whether a pattern matches the path's last components, as many as that takes.
    pub(super) fn matches(&self, path: &Path) -> bool {
        if self.rules.is_empty() {
            return false;
        }
        let path = std::path::absolute(path).unwrap_or_else(|_| path.into());
        let options = MatchOptions { require_literal_separator: true, ..MatchOptions::new() };
        let endings = path.ancestors().filter_map(|start| path.strip_prefix(start).ok()).chain([&*path]);
        let fits =
            |pattern: &Pattern| endings.clone().any(|ending| pattern.matches_path_with(ending, options));
        let mut is_matched = false;
        for rule in self.rules.iter().filter(|rule| rule.readings.iter().any(fits)) {
            rule.has_matched.set(true);
            is_matched = true;
        }
        is_matched
    }

    /// The patterns that no path has matched so far.
    pub(super) fn unmatched(&self) -> impl Iterator<Item = &str> {
        self.rules.iter().filter(|rule| !rule.has_matched.get()).map(|rule| &*rule.text)
    }
}

/// Writes `*.{a,b}` out as `*.a` and `*.b`, since `glob` knows no braces. Past the limit, none is written out.
fn alternatives(pattern: &str) -> Vec<String> {
    let (mut open, mut done) = (vec![pattern.to_owned()], Vec::new());
    while let Some(text) = open.pop() {
        let group = text.split_once('}').and_then(|(start, after)| Some((start.rsplit_once('{')?, after)));
        match group {
            Some(((before, inside), after)) => {
                open.extend(inside.split(',').map(|one| [before, one, after].concat()))
            }
            None => done.push(text),
        }
        if open.len() + done.len() > MAX_ALTERNATIVES {
            return vec![pattern.into()];
        }
    }
    done
}
