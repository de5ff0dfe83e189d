//! The entry point of every example: its command line, its output, the crate's warnings and its last error.
//!
//! Control characters are spelt out here, on the way to the terminal, so no message needs to do that itself.
#![allow(dead_code, reason = "each example uses a part")]

#[path = "memory.rs"]
pub mod memory;

use std::{
    env,
    ffi::OsString,
    fmt::Display,
    io::{self, Write},
    panic,
    process::{self, ExitCode},
};

use anyhow::Result;
use burn_recurrent::{run::lost_task, terminal::escape};
use clap::Parser;
use log::{Level, LevelFilter, Log, Metadata, Record};

/// Parses the command line and runs `work`, which returns the exit status.
pub fn main<C: Parser>(work: impl FnOnce(C) -> Result<u8>) -> ExitCode {
    run(env::args_os(), work).into()
}

/// As [`main`], with these arguments.
pub fn run<C: Parser>(
    arguments: impl IntoIterator<Item = impl Into<OsString> + Clone>,
    work: impl FnOnce(C) -> Result<u8>,
) -> u8 {
    if log::set_logger(&Logger).is_ok() {
        log::set_max_level(LevelFilter::Info);
    }
    exit_when_a_print_fails();
    let result = match C::try_parse_from(arguments) {
        Ok(command) => work(command),
        Err(misuse) if misuse.use_stderr() => {
            note(misuse.to_string().trim_end());
            return 2;
        }
        Err(help) => write!(Stdout::escaping(true), "{help}").map(|()| 0).map_err(Into::into),
    };
    result.unwrap_or_else(|error| {
        note(format_args!("Error: {error:?}"));
        1
    })
}

/// Prints a line on standard error. A failure to do so has nowhere to be reported.
pub fn note(line: impl Display) {
    io::stderr().write_all(escape(&format!("{line}\n")).as_bytes()).ok();
}

pub fn warn(warning: impl Display) {
    note(format_args!("warning  {warning}"));
}

/// Standard output, unbuffered. Its errors say that they are its own.
pub struct Stdout {
    escapes: bool,
}

impl Stdout {
    /// Only a model's text that goes to a file or a pipe is left as it is.
    pub fn escaping(escapes: bool) -> Self {
        Self { escapes }
    }
}

impl Write for Stdout {
    /// Takes all the bytes, so that no character is split between two calls.
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let escaped = self.escapes.then(|| escape(&String::from_utf8_lossy(bytes)));
        let mut out = io::stdout().lock();
        let written = out.write_all(escaped.as_ref().map_or(bytes, String::as_bytes));
        match written.and_then(|()| out.flush()) {
            Ok(()) => Ok(bytes.len()),
            Err(error) => {
                Err(io::Error::new(error.kind(), format!("cannot write to standard output: {error}")))
            }
        }
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// For an error that cannot be returned to `main`.
fn exit_with(error: impl Display) -> ! {
    note(format_args!("Error: {error}"));
    process::exit(1)
}

/// Burn's `Learner` reports with `println!`, which panics if the output is closed or full.
fn exit_when_a_print_fails() {
    let usual = panic::take_hook();
    panic::set_hook(Box::new(move |panic| match panic.payload_as_str() {
        Some(message) if message.starts_with("failed printing to ") => exit_with(message),
        _ => usual(panic),
    }));
}

/// Prints the warnings of this crate and of its kernels, and which step of a run is loaded.
/// It ends the process if a GPU has lost a task.
struct Logger;

impl Log for Logger {
    fn enabled(&self, metadata: &Metadata) -> bool {
        match metadata.target().split("::").collect::<Vec<_>>()[..] {
            // A run prints its own warnings, above its progress bar.
            ["burn_recurrent", "run", ..] => false,
            ["burn_recurrent", "checkpoints", "steps"] => metadata.level() <= Level::Info,
            ["burn_recurrent" | "burn_recurrent_kernels", ..] => metadata.level() <= Level::Warn,
            _ => false,
        }
    }

    fn log(&self, record: &Record) {
        if let Some(error) = lost_task(record) {
            exit_with(error);
        }
        match record.level() {
            _ if !self.enabled(record.metadata()) => {}
            Level::Info => note(record.args()),
            _ => warn(record.args()),
        }
    }

    fn flush(&self) {}
}
