//! Several runs in one picture.

use std::{
    collections::BTreeSet,
    fs::File,
    io::{BufRead, BufReader},
    path::Path,
};

use serde_json::{Map, Value};

use super::{
    RunError, SavedRun,
    curve::{Series, picture},
    metrics::METRICS_FILE,
};
use crate::{
    Error,
    checkpoints::{invalid, io_error},
    terminal::escape,
};

/// Draws a field of each run's `metrics.jsonl`, such as `loss` or `val_loss`, against the tokens that it was trained
/// on. A branch begins where it left its parent. Returns the picture as SVG.
pub fn plot_runs(folders: &[impl AsRef<Path>], field: &str) -> Result<String, RunError> {
    if folders.is_empty() {
        return Err(Error::invalid("plot_runs", "folders", "is empty", "at least one").into());
    }
    let (mut series, mut end) = (Vec::new(), 1.0f64);
    for folder in folders.iter().map(AsRef::as_ref) {
        let (points, is_dense) = read(folder, field)?;
        end = points.iter().map(|point| point.0).fold(end, f64::max);
        series.push(Series::new(&escape(&folder.display().to_string()), &points, is_dense));
    }
    Ok(picture(&series, end, ["tokens", &escape(field)], abbreviated))
}

/// The field's values by tokens, and whether most steps have one.
fn read(folder: &Path, field: &str) -> Result<(Vec<(f64, f64)>, bool), RunError> {
    let (saved, path) = (SavedRun::open(folder)?, folder.join(METRICS_FILE));
    let (mut points, mut fields, mut lines) = (Vec::new(), BTreeSet::new(), 0);
    for line in BufReader::new(File::open(&path).map_err(io_error(&path))?).split(b'\n') {
        // The last line of a run that is going may be half written.
        let Ok(line) = serde_json::from_slice::<Map<String, Value>>(&line.map_err(io_error(&path))?) else {
            continue;
        };
        let (step, value) =
            (line.get("step").and_then(Value::as_u64), line.get(field).and_then(Value::as_f64));
        points.extend(step.zip(value).map(|(step, value)| (saved.tokens_after(step as usize) as f64, value)));
        fields.extend(line.into_iter().filter(|(_, value)| value.is_number()).map(|(name, _)| name));
        lines += 1;
    }
    if points.is_empty() {
        let known = if fields.is_empty() { "nothing yet".into() } else { Vec::from_iter(fields).join(", ") };
        return Err(invalid(&path)(format!("has no `{field}`, but {known}")).into());
    }
    let is_dense = 2 * points.len() > lines;
    Ok((points, is_dense))
}

/// Such as `1.5M`.
fn abbreviated(tokens: &f64) -> String {
    let units = [(1e12, "T"), (1e9, "B"), (1e6, "M"), (1e3, "k")];
    let (size, unit) = units.into_iter().find(|(size, _)| tokens >= size).unwrap_or((1.0, ""));
    format!("{}{unit}", (tokens / size * 100.0).round() / 100.0)
}
