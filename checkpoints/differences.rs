//! Says how settings differ from those that were saved.

use std::{collections::BTreeSet, iter::zip};

use serde_json::Value;

/// serde_json may read a float back a few units in the last place from what it wrote.
const FLOAT_TOLERANCE: f64 = 1e-12;

/// A phrase for each setting that differs, such as "`model.width` was 96 and is now 128". The
/// outermost come first, since they explain the others.
pub(crate) fn differences(saved: &Value, now: &Value) -> Vec<String> {
    let phrase = |Change { setting, old, new, .. }| format!("`{setting}` was {old} and is now {new}");
    changes(saved, now).into_iter().map(phrase).collect()
}

pub(super) struct Change {
    pub setting: String,
    pub old: String,
    pub new: String,
    depth: usize,
}

pub(super) fn changes(saved: &Value, now: &Value) -> Vec<Change> {
    let mut found = Vec::new();
    compare(&mut Vec::new(), saved, now, &mut found);
    found.sort_by_key(|change| change.depth);
    found
}

fn compare(path: &mut Vec<String>, saved: &Value, now: &Value, found: &mut Vec<Change>) {
    let children: Vec<_> = match (saved, now) {
        (Value::Object(old), Value::Object(new)) => {
            let keys: BTreeSet<_> = old.keys().chain(new.keys()).collect();
            keys.into_iter().map(|key| (key.clone(), &saved[key], &now[key])).collect()
        }
        (Value::Array(old), Value::Array(new)) if old.len() == new.len() => {
            zip(old, new).enumerate().map(|(index, (old, new))| (index.to_string(), old, new)).collect()
        }
        _ if is_same(saved, now) => return,
        _ => {
            let [old, new] = [saved, now].map(shown);
            return found.push(Change { setting: path.join("."), old, new, depth: path.len() });
        }
    };
    for (key, saved, now) in children {
        path.push(key);
        compare(path, saved, now, found);
        path.pop();
    }
}

pub(super) fn is_same(saved: &Value, now: &Value) -> bool {
    match saved.as_f64().zip(now.as_f64()) {
        Some((old, new)) if saved.is_f64() || now.is_f64() => {
            (old - new).abs() <= FLOAT_TOLERANCE * new.abs()
        }
        _ => saved == now,
    }
}

fn shown(value: &Value) -> String {
    match value {
        Value::Null => "unset".into(),
        Value::Array(items) => format!("a list of {}", items.len()),
        _ => value.to_string(),
    }
}
