//! The run's folder, its `metrics.jsonl` and what it prints.

use std::{
    fs::{self, File},
    io::{ErrorKind, Write},
    path::{Path, PathBuf},
    time::{Duration, Instant},
};

use anyhow::{Context, Result, bail};
use burn::{
    module::Module,
    tensor::{Device, Tensor},
};
use burn_recurrent::{
    blocks::Precision,
    checkpoints::{CONFIG_FILE, WEIGHTS_FILE},
    device,
    models::LanguageModel,
};
use indicatif::{ProgressBar, ProgressStyle};
use serde::Serialize;

use super::{
    corpus::Corpus,
    evaluate::Validation,
    settings::{Flags, Settings},
};

const METRICS_FILE: &str = "metrics.jsonl";
/// Without a terminal for the bar, a line is printed this often.
const LINE_INTERVAL: Duration = Duration::from_secs(10);

/// One line of `metrics.jsonl`.
#[derive(Serialize)]
pub struct Metrics {
    step: usize,
    loss: f32,
    tokens_per_s: f64,
    #[serde(flatten)]
    pub validation: Option<Validation>,
}

impl Metrics {
    pub fn new(step: usize, loss: f32, [batch, time]: [usize; 2], took: Duration) -> Self {
        Self { step, loss, tokens_per_s: (batch * time) as f64 / took.as_secs_f64(), validation: None }
    }
}

pub struct Report {
    folder: PathBuf,
    metrics: File,
    output: Box<dyn Write>,
    bar: ProgressBar,
    steps: usize,
    last_line: Instant,
}

impl Report {
    /// Claims the run's folder, and says what is about to happen.
    pub fn start(
        flags: &Flags,
        settings: &Settings,
        corpus: &Corpus,
        model: &LanguageModel,
        device: &Device,
        output: impl Write + 'static,
    ) -> Result<Self> {
        let &Settings { dims: dims @ [batch, time], steps, .. } = settings;
        let mut plans = model.plans(&Tensor::zeros(dims, device), None)?;
        plans.dedup();
        let plans: Vec<_> = plans.iter().map(ToString::to_string).collect();
        let precision =
            if settings.model.precision == Precision::Bf16 { "bf16 with f32 weights" } else { "f32" };
        let (folder, metrics) = claim_folder(flags)?;

        let style = ProgressStyle::with_template("{bar:30} {pos}/{len}  {msg}  {eta} left")?;
        let bar = ProgressBar::new(steps as u64).with_style(style);
        let mut report =
            Self { folder, metrics, output: Box::new(output), bar, steps, last_line: Instant::now() };
        let (training, held_out) = (corpus.training.len(), corpus.held_out.len());
        report.say(format!("device   {}", device::name(device)));
        report.say(format!("kernels  {}, in {precision}", plans.join(", ")));
        report.say(format!("model    {}, {} parameters", flags.arch, model.num_params()));
        report.say(format!("data     {}", corpus.source));
        report.say(format!("         {training} bytes to train on, {held_out} held out"));
        report
            .say(format!("run      {steps} steps of {batch} x {time} bytes, in {}", report.folder.display()));
        Ok(report)
    }

    /// Prints a line. The results are in the folder, so a reader that has gone must not end the run.
    pub fn say(&mut self, line: String) {
        self.bar.suspend(|| writeln!(self.output, "{line}").ok());
    }

    pub fn folder(&self) -> &Path {
        &self.folder
    }

    pub fn step(&mut self, metrics: &Metrics) -> Result<()> {
        let line = serde_json::to_string(metrics)? + "\n";
        let context = || format!("cannot write {}", self.folder.join(METRICS_FILE).display());
        self.metrics.write_all(line.as_bytes()).with_context(context)?;

        let Metrics { step, loss, tokens_per_s, validation } = metrics;
        let mut status = format!("loss {loss:.3}  {tokens_per_s:.0} tokens/s");
        self.bar.set_message(status.clone());
        self.bar.inc(1);
        if let Some(Validation { val_bits_per_byte, val_bytes }) = validation {
            status += &format!("  {val_bits_per_byte:.3} bits per byte on {val_bytes} held-out bytes");
        }
        if *step == 1
            || validation.is_some()
            || self.bar.is_hidden() && self.last_line.elapsed() > LINE_INTERVAL
        {
            let seconds = self.bar.elapsed().as_secs_f64();
            self.say(format!("step {step}/{}  {seconds:.1} s  {status}", self.steps));
            self.last_line = Instant::now();
        }
        Ok(())
    }

    pub fn finish(&mut self) {
        self.bar.finish_and_clear();
        self.say(format!("saved    {}", self.folder.join(WEIGHTS_FILE).display()));
    }
}

fn claim_folder(flags: &Flags) -> Result<(PathBuf, File)> {
    for number in 1.. {
        let folder = flags.out.clone().unwrap_or_else(|| format!("runs/{}-{number}", flags.arch).into());
        match claim(&folder).with_context(|| format!("cannot write to {}", folder.display()))? {
            Some(metrics) => return Ok((folder, metrics)),
            None if flags.out.is_some() => break,
            None => {}
        }
    }
    bail!(
        "--out {} holds an earlier run: name another folder",
        flags.out.clone().unwrap_or_default().display()
    )
}

/// Creates the metrics file, unless the folder holds results. Of two runs at once, one succeeds.
fn claim(folder: &Path) -> std::io::Result<Option<File>> {
    fs::create_dir_all(folder)?;
    if [CONFIG_FILE, WEIGHTS_FILE].iter().any(|name| folder.join(name).exists()) {
        return Ok(None);
    }
    match File::options().append(true).create_new(true).open(folder.join(METRICS_FILE)) {
        Err(error) if error.kind() == ErrorKind::AlreadyExists => Ok(None),
        opened => opened.map(Some),
    }
}
