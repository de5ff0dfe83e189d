//! Expected values from other people's implementations, on every path.

use std::{
    collections::BTreeMap,
    env, fs,
    path::{Path, PathBuf},
};

use crate::{
    blocks, checkpoints, ops,
    support::{Fixture, Report},
};

/// How many cases each path has run. Checking a fixture adds an entry for every path that is meant
/// for its kind, even one that cannot run this case.
pub type Counts = BTreeMap<String, Count>;

#[derive(Default)]
pub struct Count {
    pub ran: usize,
    /// Whether a folder may hold no case that suits the path.
    pub is_optional: bool,
}

#[test]
fn fixtures() {
    let folder = env::var_os("FIXTURES").map_or("tests/fixtures".into(), PathBuf::from);
    let files = cases_under(&folder);
    assert!(!files.is_empty(), "there are no cases under {}", folder.display());

    let (mut report, mut counts) = (Report::default(), Counts::new());
    for file in files {
        let read = || Fixture::read(&file).map_err(|error| error.to_string());
        let Some(fixture) = report.attempt(file.display(), "reading", read) else { continue };
        match fixture.kind.as_str() {
            "wkv7" | "gated_delta" | "ssd" | "kda" | "mamba3" | "causal_conv" => {
                ops::check_fixture(&fixture, &mut report, &mut counts);
            }
            "rwkv7_time_mix"
            | "rwkv7_channel_mix"
            | "gated_delta_net"
            | "kimi_delta_attention"
            | "mamba2" => {
                blocks::check_fixture(&fixture, &mut report, &mut counts);
            }
            "gdn2" => crate::custom_block::check_fixture(&fixture, &mut report, &mut counts),
            "gru" | "rnn" => crate::cells::check_fixture(&fixture, &mut report, &mut counts),
            kind if kind.ends_with("_lm") || kind.ends_with("_adamw") => {
                checkpoints::check_fixture(&file, &fixture, &mut report, &mut counts);
            }
            kind => report.fail(file.display(), "reading", format!("the kind `{kind}` is unknown")),
        }
    }
    for (path, Count { ran, is_optional }) in counts {
        println!("{ran:3} cases ran on {path}");
        if ran == 0 && !is_optional {
            report.fail(folder.display(), path, "no case ran");
        }
    }
}

/// The `.safetensors` files at any depth, in order, but for a checkpoint's weights.
fn cases_under(folder: &Path) -> Vec<PathBuf> {
    let entries = fs::read_dir(folder).unwrap_or_else(|error| panic!("{}: {error}", folder.display()));
    let is_weights = |path: &Path| {
        let name = path.file_name().unwrap_or_default().to_string_lossy();
        name.starts_with("model.") || name.starts_with("model-")
    };
    let mut files = Vec::new();
    for path in entries.map(|entry| entry.expect("a folder's entries can be listed").path()) {
        if path.is_dir() {
            files.extend(cases_under(&path));
        } else if path.extension().is_some_and(|extension| extension == "safetensors") && !is_weights(&path) {
            files.push(path);
        }
    }
    files.sort();
    files
}
