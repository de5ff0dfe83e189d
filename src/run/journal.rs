//! The files in which a run reports its steps.

use std::{
    fs::File,
    path::{Path, PathBuf},
};

use serde_json::{Map, Value};

use super::{
    curve::{self, CURVE_FILE},
    events::{EVENTS_FOLDER, Events},
    metrics::{Line, METRICS_FILE, Metrics, Point, StartLine},
};
use crate::{
    checkpoints::{CheckpointError, io_error},
    durable::write_whole,
};

pub(super) struct Journal {
    folder: PathBuf,
    metrics: Metrics,
    events: Events,
}

impl Journal {
    /// Goes on after `step`.
    pub fn open(folder: &Path, step: usize) -> Result<Self, CheckpointError> {
        let [metrics, events] = [METRICS_FILE, EVENTS_FOLDER].map(|name| folder.join(name));
        Ok(Self {
            folder: folder.into(),
            metrics: Metrics::open(&metrics, step).map_err(io_error(&metrics))?,
            events: Events::create(&events, if step == 0 { 0 } else { step + 1 })
                .map_err(io_error(&events))?,
        })
    }

    /// Without that of step 0.
    pub fn lines(&self) -> usize {
        self.metrics.points.iter().filter(|point| point.step > 0).count()
    }

    /// Reports an evaluation of the start weights.
    pub fn write_start(&mut self, more: Map<String, Value>) -> Result<(), CheckpointError> {
        let line = StartLine { step: 0, more };
        self.metrics.write(&line).map_err(io_error(&self.folder.join(METRICS_FILE)))?;
        self.write_event(0, &[], &line.more)
    }

    pub fn write(&mut self, line: &Line) -> Result<(), CheckpointError> {
        self.metrics.write(line).map_err(io_error(&self.folder.join(METRICS_FILE)))?;
        let scalars = [
            ("loss", line.loss.into()),
            ("gradient_norm", line.gradient_norm.into()),
            ("learning_rate", line.learning_rate),
            ("tokens_per_s", line.tokens_per_s),
        ];
        self.write_event(line.step, &scalars, &line.more)
    }

    fn write_event(
        &mut self,
        step: usize,
        scalars: &[(&str, f64)],
        more: &Map<String, Value>,
    ) -> Result<(), CheckpointError> {
        let more = more.iter().filter_map(|(name, value)| Some((name.as_str(), value.as_f64()?)));
        let written = self.events.scalars(step, scalars.iter().copied().chain(more));
        written.map_err(io_error(&self.folder.join(EVENTS_FOLDER)))
    }

    pub fn mark(&self) -> Result<Mark, CheckpointError> {
        let share = |file: &File| file.try_clone().map_err(io_error(&self.folder));
        let files = [share(self.metrics.file())?, share(self.events.file())?];
        Ok(Mark { folder: self.folder.clone(), files, points: self.metrics.points.clone() })
    }
}

/// The journal up to some step, for the work that waits for the disk. Any thread can do that.
pub(super) struct Mark {
    folder: PathBuf,
    files: [File; 2],
    points: Vec<Point>,
}

impl Mark {
    /// Before a checkpoint, which must never be ahead of the lines on the disk.
    pub fn sync(&self) -> Result<(), CheckpointError> {
        self.files.iter().try_for_each(File::sync_all).map_err(io_error(&self.folder))
    }

    pub fn draw(&self) -> Result<(), CheckpointError> {
        Ok(write_whole(&self.folder.join(CURVE_FILE), curve::draw(&self.points).as_bytes())?)
    }
}
