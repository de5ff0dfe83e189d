//! Plots several runs against the tokens that they were trained on.
//!
//! ```text
//! cargo run --example plot -- runs/rwkv7-1 runs/mamba2-1 --out runs.svg
//! ```

#[path = "../shared/console.rs"]
mod console;

use std::{fs, io::Write, path::PathBuf};

use anyhow::{Context, Result, ensure};
use burn_recurrent::run::{SavedRun, plot_runs};
use clap::Parser;

/// Plots several runs against the tokens that they were trained on.
#[derive(Parser)]
#[command(name = "plot")]
pub struct Command {
    /// The runs' folders
    #[arg(value_name = "RUN", required = true)]
    runs: Vec<PathBuf>,
    /// A field of metrics.jsonl, such as loss, val_bits_per_byte, val_loss/SOURCE or accuracy/TASK
    #[arg(long, value_name = "NAME", default_value = "val_loss")]
    field: String,
    /// The picture, which replaces any earlier one
    #[arg(long, value_name = "FILE", default_value = "runs.svg")]
    out: PathBuf,
}

#[cfg(not(test))]
fn main() -> std::process::ExitCode {
    console::main(|command| plot(&command, &mut console::Stdout::escaping(true)).map(|()| 0))
}

pub fn plot(Command { runs, field, out }: &Command, messages: &mut impl Write) -> Result<()> {
    let is_svg = out.extension().is_some_and(|extension| extension.eq_ignore_ascii_case("svg"));
    ensure!(is_svg, "--out is {}, but needs to end in .svg", out.display());
    fs::write(out, plot_runs(runs, field)?)
        .with_context(|| format!("cannot write --out {}", out.display()))?;
    if is_weighted_differently(runs, field)? {
        writeln!(
            messages,
            "note     these runs mix their sources differently, so {field} does not compare unless it is on the same --val-data: plot val_loss/SOURCE"
        )?;
    }
    Ok(writeln!(messages, "saved    {}", out.display())?)
}

/// Whether the field is a mean over sources, to which the runs give different shares.
fn is_weighted_differently(runs: &[PathBuf], field: &str) -> Result<bool> {
    let saved = runs.iter().map(SavedRun::open).collect::<Result<Vec<_>, _>>()?;
    let is_mean = field.ends_with("loss") || field.ends_with("bits_per_byte");
    Ok(is_mean && saved.windows(2).any(|pair| pair[0].fact("row_shares") != pair[1].fact("row_shares")))
}
