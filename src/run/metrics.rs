//! `metrics.jsonl`, which has one line for each step, however often the run was resumed. An evaluation of
//! the start weights comes first, as step 0.

use std::{
    fs::File,
    io::{self, BufRead, BufReader, Write},
    path::Path,
};

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

pub(super) const METRICS_FILE: &str = "metrics.jsonl";

/// A number that is not finite is written as `null`.
#[derive(Debug, Serialize)]
pub(super) struct Line {
    pub step: usize,
    pub loss: f32,
    pub gradient_norm: f32,
    pub learning_rate: f64,
    pub tokens_per_s: f64,
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub skipped: bool,
    /// The results of an evaluation.
    #[serde(flatten)]
    pub more: Map<String, Value>,
}

/// Gives `eval_` to each field of an evaluation that would take the place of one of a line's own.
pub(super) fn renamed_apart(mut fields: Map<String, Value>) -> Map<String, Value> {
    for name in ["step", "loss", "gradient_norm", "learning_rate", "tokens_per_s", "skipped"] {
        let Some(value) = fields.remove(name) else { continue };
        let mut name = format!("eval_{name}");
        while fields.contains_key(&name) {
            name.insert_str(0, "eval_");
        }
        fields.insert(name, value);
    }
    fields
}

/// The line of an evaluation before the first step.
#[derive(Debug, Serialize)]
pub(super) struct StartLine {
    pub step: usize,
    #[serde(flatten)]
    pub more: Map<String, Value>,
}

/// Whether the file can be read, and has no line but that of step 0.
pub(super) fn has_no_step(path: &Path) -> bool {
    let is_start = |line: String| serde_json::from_str::<Point>(&line).is_ok_and(|point| point.step == 0);
    File::open(path).is_ok_and(|file| BufReader::new(file).lines().all(|line| line.is_ok_and(is_start)))
}

/// What the loss curve needs of a line.
#[derive(Clone, Copy, Debug, Deserialize)]
pub(super) struct Point {
    pub step: usize,
    pub loss: Option<f64>,
    pub val_loss: Option<f64>,
}

pub(super) struct Metrics {
    file: File,
    pub points: Vec<Point>,
}

impl Metrics {
    /// Keeps the lines up to `step`, and drops those that the run will write again.
    pub fn open(path: &Path, step: usize) -> io::Result<Self> {
        let file = File::options().read(true).append(true).create(true).open(path)?;
        let (mut reader, mut line, mut points) = (BufReader::new(&file), Vec::new(), Vec::new());
        let (mut read, mut kept) = (0, 0);
        while reader.read_until(b'\n', &mut line)? > 0 && line.ends_with(b"\n") {
            read += line.len() as u64;
            match serde_json::from_slice::<Point>(&line) {
                Ok(point) if point.step > step || step == 0 => break,
                Ok(point) => {
                    points.push(point);
                    kept = read;
                }
                Err(_) => {}
            }
            line.clear();
        }
        // On some systems a file that is open for appending cannot be cut.
        File::options().write(true).open(path)?.set_len(kept)?;
        Ok(Self { file, points })
    }

    pub fn write(&mut self, line: &impl Serialize) -> io::Result<()> {
        let text = serde_json::to_string(line)? + "\n";
        self.points.extend(serde_json::from_str::<Point>(&text));
        self.file.write_all(text.as_bytes())
    }

    pub fn file(&self) -> &File {
        &self.file
    }
}
