//! Runs `pretrain` in a process of its own, as a user does.

use std::{
    env, fs, io,
    path::{Path, PathBuf},
    process::{self, Child, Command, Output, Stdio},
    thread,
    time::{Duration, Instant},
};

use burn_recurrent::checkpoints;
use serde_json::json;
use tempfile::TempDir;

use super::{cpu, example, metrics, names, texts};

const ARGUMENTS: &str = "TEST_PRETRAIN_ARGUMENTS";
/// The test that stands in for the example's `main` when that variable is set.
const HOST: &str = "run::process::a_run_prints_plain_lines_and_leaves_a_model";
const JOB: &str = r#"
device = "cpu"
data = "squares.jsonl"
cache = "cache"
arch = "mamba2"
width = 8
head-size = 4
layers = 1
context = 8
batch-size = 4
carry = 5
sample-bytes = 20
"#;

/// A working directory with a small corpus and a `job.toml` for it.
pub struct Desk(TempDir);

impl Desk {
    pub fn new() -> Self {
        let desk = Self(tempfile::tempdir().unwrap());
        let lines = texts().into_iter().map(|text| format!("{}\n", json!({"text": text})));
        fs::write(desk.path("squares.jsonl"), String::from_iter(lines)).unwrap();
        fs::write(desk.path("job.toml"), JOB).unwrap();
        desk
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    /// `pretrain` with these flags, under a `launcher` that takes a program as its last arguments.
    pub fn command(&self, launcher: &[&str], flags: &str) -> Command {
        let program = env::current_exe().unwrap();
        let mut line = launcher.iter().map(Path::new).chain([program.as_path()]);
        let mut command = Command::new(line.next().unwrap());
        command.args(line).args([HOST, "--exact", "--nocapture"]).env(ARGUMENTS, flags).current_dir(&self.0);
        command
            .env("RAYON_NUM_THREADS", "1")
            .stdin(Stdio::null())
            .stdout(Stdio::piped())
            .stderr(Stdio::piped());
        command
    }

    /// Returns what a run that succeeds prints.
    #[track_caller]
    pub fn run(&self, flags: &str) -> String {
        succeeded(self.command(&[], flags).output().unwrap())
    }

    /// Returns once the run in `out` has reported this step, or has ended.
    pub fn wait_for_step(&self, child: &mut Child, out: &str, step: usize) {
        let (path, start) = (self.path(out).join("metrics.jsonl"), Instant::now());
        while fs::read_to_string(&path).map_or(0, |text| text.matches("\"loss\"").count()) < step
            && child.try_wait().unwrap().is_none()
        {
            if start.elapsed() > Duration::from_secs(120) {
                child.kill().unwrap();
                panic!("{out} does not reach step {step}");
            }
            thread::sleep(Duration::from_micros(300));
        }
    }
}

#[track_caller]
pub fn succeeded(output: Output) -> String {
    let text =
        (String::from_utf8_lossy(&output.stdout) + String::from_utf8_lossy(&output.stderr)).into_owned();
    assert!(output.status.success(), "pretrain ended with {}:\n{text}", output.status);
    text
}

/// What a run that fails says, as an error.
pub fn failed(output: Output) -> Result<(), String> {
    if output.status.success() { Ok(()) } else { Err(String::from_utf8_lossy(&output.stderr).into()) }
}

#[test]
#[cfg(target_os = "linux")]
fn a_narrow_terminal_gets_a_progress_bar_with_every_figure() {
    let terminal =
        ["bash", "-c", r#"SHELL=$BASH script -qec "stty rows 24 cols 80 && ${*@Q}" /dev/null"#, "terminal"];
    let desk = Desk::new();
    let mut command = desk.command(&terminal, "--config job.toml --steps 30 --peak-tflops 0.001");
    let text = succeeded(command.env("TERM", "xterm").output().unwrap());
    let bar = text.split(['\r', '\n']).find(|line| line.contains('░') && line.contains(" 1/30  loss "));
    let bar = bar.unwrap_or_else(|| panic!("there is no bar in {text:?}"));
    assert!(["tokens/s", "% utilisation", " left"].iter().all(|part| bar.contains(part)), "{bar:?}");
}

#[test]
fn a_run_that_is_stopped_prints_one_validation_of_its_last_step() {
    let (desk, job) = (Desk::new(), "--config job.toml --steps 30");
    desk.run(&format!("{job} --val-every 1 --stop-after 4 --out often"));
    let often = metrics(&desk.path("often"));
    for step in [3, 4] {
        let text = desk.run(&format!("{job} --val-every 2 --stop-after {step} --out run-{step}"));
        let figure = format!("{:.3} bits per byte", often[step - 1]["val_bits_per_byte"].as_f64().unwrap());
        let is_wanted = |line: &&str| line.starts_with(&format!("step {step}/30")) && line.contains(&figure);
        assert_eq!(text.lines().filter(is_wanted).count(), 1, "{figure} in {text}");
    }
}

#[test]
fn a_run_prints_plain_lines_and_leaves_a_model() {
    if let Ok(flags) = env::var(ARGUMENTS) {
        let arguments = ["pretrain"].into_iter().chain(flags.split_whitespace());
        process::exit(example::console::run(arguments, example::pretrain).into());
    }

    let desk = Desk::new();
    let text = desk.run("--config job.toml --steps 30 --val-every 10 --peak-tflops 0.001");
    let last = text.lines().find(|line| line.starts_with("step 30/30")).expect(&text);
    for part in ["loss ", " tokens/s", "% utilisation", "0:00:00 left", "bits per byte"] {
        assert!(last.contains(part), "{last}");
    }
    assert!(text.contains("\nIt was ") && !text.contains(['\r', '\u{1b}']), "{text}");

    let out = desk.path("runs/mamba2-1");
    let want = "checkpoints config.json flags.toml loss.svg metrics.jsonl model.safetensors run.json run.lock \
                tensorboard tokenizer.meta.json";
    assert_eq!(names(&out).join(" "), want);
    assert_eq!(checkpoints::load(&out, &cpu()).unwrap().config().width, 8);
    let lines = metrics(&out);
    let [early, late] = [9, 29].map(|index| lines[index]["val_bits_per_byte"].as_f64().unwrap());
    assert!(late < early && lines[10].get("val_bits_per_byte").is_none(), "{lines:?}");

    // Nothing reads what this one prints, as after `| head`. The test harness has its say first.
    let (reader, writer) = io::pipe().unwrap();
    let child = desk.command(&[], "--config job.toml --steps 30").stdout(writer).spawn().unwrap();
    io::BufRead::lines(io::BufReader::new(reader))
        .map(Result::unwrap)
        .find(|line| line.contains("device"))
        .unwrap();
    succeeded(child.wait_with_output().unwrap());
    assert_eq!(metrics(&desk.path("runs/mamba2-2")).len(), 30);
}
