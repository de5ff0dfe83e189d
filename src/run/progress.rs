//! What a run prints: a bar on a terminal, and plain lines elsewhere.

use std::{
    io::{self, IsTerminal, Write},
    time::{Duration, Instant},
};

use burn::module::Module;
use indicatif::{ProgressBar, ProgressStyle};

use super::{RunConfig, TaskConfig, metrics::Line};
use crate::{
    blocks::Precision,
    device, terminal,
    train::{Task, Trainer},
};

/// Without a terminal for the bar, a line is printed this often.
const LINE_INTERVAL: Duration = Duration::from_secs(10);
/// The weight of the newest step in the speed that is shown.
const SMOOTHING: f64 = 0.05;
/// NVIDIA's dense bf16 peaks, for the first of these that a card's name holds.
const PEAK_TFLOPS: [(&str, f64); 6] = [
    ("H100 PCIe", 756.0),
    ("H100 NVL", 835.0),
    ("H200 NVL", 835.0),
    ("H100", 989.4),
    ("H200", 989.4),
    ("A100", 312.0),
];

pub(super) struct Progress {
    bar: ProgressBar,
    is_quiet: bool,
    steps: usize,
    tokens_per_step: f64,
    flop_per_token: Option<f64>,
    /// Of all ranks together.
    peak_flops: Option<f64>,
    step_seconds: f64,
    steps_seen: usize,
    started: Instant,
    last_line: Instant,
}

impl Progress {
    pub fn new<C: TaskConfig>(config: &RunConfig<C>, step: usize, trainer: &Trainer<C::Task>) -> Self {
        let RunConfig { model, schedule, dims: [rows, context], ranks, .. } = config;
        let module = trainer.borrow_model();
        let (name, is_quiet) = (device::name(&module.devices()[0]), config.quiet || ranks.index() > 0);
        let known =
            PEAK_TFLOPS.iter().find(|(card, _)| name.contains(card) && module.precision() == Precision::Bf16);
        let peak_tflops = config.peak_tflops.or(known.map(|&(_, tflops)| tflops));

        let style =
            ProgressStyle::with_template("{wide_bar} {pos}/{len}  {msg}").expect("the template is valid");
        let has_bar = !is_quiet && io::stdout().is_terminal();
        let bar = if has_bar { ProgressBar::new(schedule.steps as u64) } else { ProgressBar::hidden() };
        Self {
            bar: bar.with_style(style).with_position(step as u64),
            is_quiet,
            steps: schedule.steps,
            tokens_per_step: (rows * context) as f64,
            flop_per_token: model.flop_per_token(module, *context),
            peak_flops: peak_tflops.map(|tflops| 1e12 * tflops * ranks.count() as f64),
            step_seconds: 0.0,
            steps_seen: 0,
            started: Instant::now(),
            last_line: Instant::now(),
        }
    }

    /// The results are in the folder, so a reader that has gone must not end the run.
    pub fn say(&self, line: &str) {
        if !self.is_quiet {
            self.bar.suspend(|| writeln!(io::stdout(), "{}", terminal::escape(line)).ok());
        }
    }

    /// A step with a `remark` always gets a line.
    pub fn step(&mut self, line: &Line, remark: Option<String>) {
        // The first step compiles kernels, so the second replaces it.
        let weight = (1.0 / self.steps_seen.max(1) as f64).max(SMOOTHING);
        self.step_seconds += weight * (self.tokens_per_step / line.tokens_per_s - self.step_seconds);
        self.steps_seen += 1;

        let tokens_per_s = self.tokens_per_step / self.step_seconds;
        let utilisation = match (self.flop_per_token.map(|flop| tokens_per_s * flop), self.peak_flops) {
            (Some(flops), Some(peak)) => format!("{:.1}% utilisation  ", 100.0 * flops / peak),
            (Some(flops @ 1e12..), None) => format!("{:.1} TFLOP/s  ", flops / 1e12),
            (Some(flops), None) => format!("{:.1} GFLOP/s  ", flops / 1e9),
            (None, _) => String::new(),
        };
        let left = clock(self.step_seconds * (self.steps - line.step) as f64);
        let status = format!("loss {:.3}  {tokens_per_s:.0} tokens/s  {utilisation}{left} left", line.loss);
        self.bar.set_message(status.clone());
        self.bar.set_position(line.step as u64);
        if self.steps_seen == 1
            || remark.is_some()
            || self.bar.is_hidden() && self.last_line.elapsed() > LINE_INTERVAL
        {
            let (seconds, remark) = (self.started.elapsed().as_secs_f64(), remark.unwrap_or_default());
            self.say(
                format!("step {}/{}  {seconds:.1} s  {status}  {remark}", line.step, self.steps).trim_end(),
            );
            self.last_line = Instant::now();
        }
    }

    pub fn finish(&self) {
        self.bar.finish_and_clear();
    }
}

fn clock(seconds: f64) -> String {
    let seconds = seconds.round() as u64;
    format!("{}:{:02}:{:02}", seconds / 3600, seconds / 60 % 60, seconds % 60)
}
