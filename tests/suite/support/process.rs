//! For tests of what a process does once: compiling, warning, and filling its memory pools.

use std::{env, fs, process::Command, sync::Mutex};

use log::{Level, LevelFilter, Log, Metadata, Record};

const ANSWER_FILE: &str = "TEST_ANSWER_FILE";

/// Runs the test named `test` again in a fresh process, where this call runs `work`. Returns what
/// `work` returned there. In that other process it returns `None`, and the test should end.
pub fn in_fresh_process(test: &str, work: impl FnOnce() -> String) -> Option<String> {
    in_fresh_process_with(test, &[], work)
}

/// Like [`in_fresh_process`], with these environment variables set there.
pub fn in_fresh_process_with(
    test: &str,
    variables: &[(&str, &str)],
    work: impl FnOnce() -> String,
) -> Option<String> {
    if let Some(file) = env::var_os(ANSWER_FILE) {
        fs::write(file, work()).expect("the answer can be written");
        return None;
    }
    let folder = tempfile::tempdir().expect("a temporary folder can be made");
    let file = folder.path().join("answer");
    let child = Command::new(env::current_exe().expect("the test binary has a path"))
        .args([test.split_once("::").map_or(test, |(_, within)| within), "--exact", "--nocapture"])
        .arg("--include-ignored")
        .env(ANSWER_FILE, &file)
        .envs(variables.iter().copied())
        .output()
        .expect("the test binary can be run");
    let log = String::from_utf8_lossy(&child.stdout) + String::from_utf8_lossy(&child.stderr);
    assert!(child.status.success(), "the fresh process failed:\n{log}");
    log.lines()
        .filter(|line| line.starts_with("MARGIN") || line.starts_with("SKIP"))
        .for_each(|line| println!("{line}"));
    Some(fs::read_to_string(file).unwrap_or_else(|_| panic!("the fresh process did not run {test}:\n{log}")))
}

/// Whether wgpu's kernels are WGSL, from which tests read what they need.
pub const COMPILES_WGSL: bool = !cfg!(any(feature = "vulkan", feature = "metal"));

/// What this crate and CubeCL's runtimes log. For use inside [`in_fresh_process`].
pub struct Logs(Mutex<Vec<(Level, String)>>);

impl Logs {
    pub fn capture() -> &'static Self {
        static LOGS: Logs = Logs(Mutex::new(Vec::new()));
        log::set_logger(&LOGS).expect("this process has no logger yet");
        log::set_max_level(LevelFilter::Trace);
        &LOGS
    }

    /// Empties the log, and returns its warnings.
    pub fn take_warnings(&self) -> Vec<String> {
        self.take(|level, _| level == Level::Warn)
    }

    /// Empties the log, and returns an entry for each kernel compiled or loaded from the cache. WGSL's hold the source, and SPIR-V's the name.
    pub fn take_compilations(&self) -> Vec<String> {
        self.take(|_, text| {
            text.starts_with("Compiling ")
                || text == "Using PTX cache"
                || text.contains("compiling WGSL module")
        })
    }

    /// Empties the log, and returns the entries that hold `part`.
    pub fn take_containing(&self, part: &str) -> Vec<String> {
        self.take(|_, text| text.contains(part))
    }

    fn take(&self, keep: impl Fn(Level, &str) -> bool) -> Vec<String> {
        let mut records = self.0.lock().unwrap();
        records.drain(..).filter_map(|(level, text)| keep(level, &text).then_some(text)).collect()
    }
}

impl Log for Logs {
    fn enabled(&self, metadata: &Metadata) -> bool {
        ["burn_recurrent", "cubecl_wgpu", "cubecl_cuda"]
            .iter()
            .any(|name| metadata.target().starts_with(name))
    }

    fn log(&self, record: &Record) {
        if self.enabled(record.metadata()) {
            let text = record.args().to_string();
            self.0.lock().unwrap().push((record.level(), text));
        }
    }

    fn flush(&self) {}
}
