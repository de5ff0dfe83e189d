//! An index that says which of several files holds each tensor.

use std::{
    collections::{BTreeMap, BTreeSet},
    path::{Path, PathBuf},
};

use serde::Deserialize;

use super::Tensors;
use crate::checkpoints::{CheckpointError, invalid, json};

pub(in crate::checkpoints) const INDEX_SUFFIX: &str = ".index.json";

#[derive(Deserialize)]
struct Index {
    weight_map: BTreeMap<String, String>,
}

/// `get` finds a file in the index's folder.
pub(in crate::checkpoints) fn open(
    path: &Path,
    get: impl Fn(&str) -> Result<Option<PathBuf>, CheckpointError>,
) -> Result<Tensors, CheckpointError> {
    let refuse = |reason| invalid(path)(reason);
    let index = Index::deserialize(json::read(path)?);
    let homes = index.map_err(|error| refuse(format!("is not an index of shards: {error}")))?.weight_map;
    let shards = BTreeSet::from_iter(homes.values());
    if let Some(shard) = shards.iter().find(|shard| !is_plain_name(shard)) {
        return Err(refuse(format!("names the shard {shard:?}, which is not a file of its own folder")));
    }

    let mut entries = BTreeMap::new();
    for shard in shards {
        let file = get(shard)?.ok_or_else(|| refuse(format!("names the shard {shard}, which is missing")))?;
        for (name, stored) in Tensors::open(&file)?.entries {
            if homes.get(&name) != Some(shard) {
                return Err(invalid(&file)(format!(
                    "has the tensor `{name}`, which the index does not put there"
                )));
            }
            entries.insert(name, stored);
        }
    }
    match homes.iter().find(|(name, _)| !entries.contains_key(*name)) {
        Some((name, shard)) => Err(refuse(format!("puts `{name}` in {shard}, which lacks it"))),
        None => Ok(Tensors { path: path.into(), entries }),
    }
}

/// On any system. It may still be a link, as every file in the hub's cache is.
fn is_plain_name(name: &str) -> bool {
    !name.contains(['/', '\\', ':', '\0']) && !name.trim_matches('.').is_empty()
}
