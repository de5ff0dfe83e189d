//! The entry point that all examples share.

use std::{
    alloc::{GlobalAlloc, Layout},
    env,
    fs::{self, File},
    io::{self, Write},
    os::fd::{AsRawFd, OwnedFd},
    process::{self, Command, Output},
    sync::Arc,
};

use anyhow::{Result, bail};
use burn_recurrent::run::with_memory_advice;
use clap::Parser;
use cubecl_common::{
    device::{DeviceId, DeviceService, ServerUtilitiesHandle},
    device_handle::DeviceHandle,
};

use super::{
    example::console::{self, Stdout, memory::Allocator},
    process::{Desk, failed},
};
use crate::blocks::harness::refused;

const ACT: &str = "TEST_CONSOLE_ACT";
/// The test that stands in for an example's `main` when that variable is set.
const HOST: &str = "run::console::each_failure_is_an_error_and_only_our_warnings_are_printed";

#[derive(Parser)]
struct Act {
    name: String,
    output: Option<String>,
}

fn act(Act { name, output }: Act) -> Result<u8> {
    if let Some(output) = output {
        let file: OwnedFd = match &*output {
            "closed" => io::pipe()?.1.into(),
            path => File::create(path)?.into(),
        };
        // SAFETY: both descriptors are open. The test harness needed the first output to get here.
        assert_eq!(unsafe { libc::dup2(file.as_raw_fd(), 1) }, 1);
    }
    match &*name {
        "write" => writeln!(Stdout::escaping(true), "a\u{9b}b")?,
        "println" => println!("a"),
        "fail" => bail!("a\u{1b}]0;title\u{7}"),
        "log" => {
            log::warn!(target: "burn_recurrent::device", "slower\r");
            log::warn!(target: "burn_recurrent_kernels::common", "path");
            log::info!(target: "burn_recurrent::device", "detail");
            log::warn!(target: "burn_recurrent_plus", "another's");
            log::error!(target: "wgpu_hal::vulkan", "another's");
        }
        "lose" => return lose_a_task("no such instruction"),
        "fill" => return lose_a_task("out of device memory"),
        // SAFETY: the size is not zero.
        "allocate" => return Ok(unsafe { Allocator.alloc(Layout::array::<u8>(1 << 60)?) }.is_null().into()),
        _ => unreachable!(),
    }
    Ok(0)
}

/// Queues a task that panics, as CubeCL queues a kernel's launch, and waits for the queue.
fn lose_a_task(message: &'static str) -> Result<u8> {
    struct Idle;

    impl DeviceService for Idle {
        fn init(_: DeviceId) -> Self {
            Self
        }

        fn utilities(&self) -> ServerUtilitiesHandle {
            Arc::new(())
        }
    }

    with_memory_advice("lower the batch", || {
        let queue = DeviceHandle::<Idle>::new(DeviceId { type_id: 0, index_id: 0 });
        queue.submit(move |_| panic!("{message}"));
        Ok(queue.submit_blocking(|_| 0).unwrap())
    })
}

fn perform(words: &str) -> Output {
    let mut command = Command::new(env::current_exe().unwrap());
    command.args([HOST, "--exact", "--nocapture"]).env(ACT, words).env("RUST_BACKTRACE", "0");
    command.output().unwrap()
}

#[test]
fn a_task_that_a_gpu_lost_ends_the_process() {
    for (words, start, end) in [
        ("lose", "Error: the GPU skipped some of its work", "no such instruction"),
        ("fill", "Error: the GPU ran out of memory", "lower the batch"),
    ] {
        let output = perform(words);
        let said = String::from_utf8(output.stderr).unwrap();
        let last = said.lines().last().unwrap_or_default();
        assert!(output.status.code() == Some(1) && last.starts_with(start) && last.ends_with(end), "{said}");
    }
}

#[test]
fn each_failure_is_an_error_and_only_our_warnings_are_printed() {
    if let Ok(words) = env::var(ACT) {
        process::exit(console::run(["act"].into_iter().chain(words.split(' ')), act).into());
    }

    for (words, status, start) in [
        ("write /dev/full", 1, "Error: cannot write to standard output: No space left"),
        ("write closed", 1, "Error: cannot write to standard output: Broken pipe"),
        ("println /dev/full", 1, "Error: failed printing to stdout: No space left"),
        ("fail", 1, "Error: a\\u{1b}]0;title\\u{7}\n"),
        ("--a\u{9b}b", 2, "error: unexpected argument '--a\\u{9b}b'"),
        ("allocate", 1, "Error: the system has no memory for 1152921504606846976 more bytes"),
    ] {
        let output = perform(words);
        let said = String::from_utf8(output.stderr).unwrap();
        assert!(output.status.code() == Some(status) && said.starts_with(start), "{words}: {said}");
    }
    assert_eq!(String::from_utf8(perform("log").stderr).unwrap(), "warning  slower\\r\nwarning  path\n");
    assert!(perform("write").stdout.ends_with(b"a\\u{9b}b\n"));
}

#[test]
fn control_characters_from_users_files_are_shown_as_text() {
    const RED: &str = "\u{1b}[31m";
    let desk = Desk::new();
    let chat = r#"{"messages": [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}]}"#;
    for (name, text) in [
        ("field.jsonl", "{\"\\u001b[31m\": \"a\"}\n"),
        ("key.toml", "\"\\u001b[31m\" = 1"),
        ("chat.jsonl", chat),
        ("raise.jinja", &format!("{{{{ raise_exception('{RED}') }}}}")),
    ] {
        fs::write(desk.path(name), text).unwrap();
    }
    for flags in [
        "--config job.toml --data field.jsonl",
        "--config key.toml",
        "--config job.toml --data chat.jsonl --chat-template raise.jinja",
        &format!("--config job.toml --data missing{RED}.txt"),
    ] {
        let error = failed(desk.command(&[], flags).output().unwrap());
        assert!(error.as_ref().is_err_and(|error| !error.contains('\u{1b}')), "{error:?}");
        refused(error, &["\\u{1b}[31m"]);
    }

    fs::rename(desk.path("squares.jsonl"), desk.path(&format!("{RED}.jsonl"))).unwrap();
    let text = desk.run(&format!("--config job.toml --steps 1 --data {RED}.jsonl --prompt {RED}"));
    assert!(!text.contains('\u{1b}'), "{text:?}");
    assert!(text.contains("\\u{1b}[31m.jsonl") && text.contains("\n\\u{1b}[31m"), "{text}");
}
