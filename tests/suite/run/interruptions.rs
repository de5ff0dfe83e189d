//! Kills, signals and a full disk, at any moment of a `pretrain` process.

use std::{
    fs,
    os::unix::process::{CommandExt, ExitStatusExt},
    process::{Child, Command},
    thread,
    time::Duration,
};

use super::{
    assert_same, files, metrics, names,
    process::{Desk, failed},
};
use crate::blocks::harness::refused;

fn send(signal: &str, process: u32) {
    assert!(
        Command::new("sh").args(["-c", &format!("kill -{signal} {process}")]).status().unwrap().success()
    );
}

/// Starts the command with this action for SIGHUP, whatever the tests' own is.
fn with_hangup(action: libc::sighandler_t, mut command: Command) -> Child {
    // SAFETY: `signal` may be called between a fork and an exec.
    unsafe {
        command.pre_exec(move || {
            libc::signal(libc::SIGHUP, action);
            Ok(())
        });
    }
    command.spawn().unwrap()
}

#[test]
fn a_sighup_that_was_ignored_stays_ignored() {
    let desk = Desk::new();
    let job = desk.command(&[], "--config job.toml --steps 1000000 --val-every 1000000 --out run");
    let mut child = with_hangup(libc::SIG_IGN, job);
    desk.wait_for_step(&mut child, "run", 2);
    send("HUP", child.id());
    let steps = fs::read_to_string(desk.path("run/metrics.jsonl")).unwrap().lines().count();
    desk.wait_for_step(&mut child, "run", steps + 5);
    assert!(child.try_wait().unwrap().is_none());
    send("TERM", child.id());
    assert_eq!(child.wait_with_output().unwrap().status.code(), Some(143));
}

#[test]
fn a_kill_at_any_moment_loses_nothing() {
    const KILLS: usize = 24;
    let (desk, job) = (
        Desk::new(),
        "--config job.toml --steps 1000000 --warm-up 5 --val-every 7 --optimizer muon --accumulate 2",
    );
    let lines = || {
        fs::read_to_string(desk.path("broken/metrics.jsonl"))
            .map_or(0, |text| text.matches("\"loss\"").count())
    };
    let saves = desk.path("broken/checkpoints");
    let is_saving = || saves.exists() && names(&saves).iter().any(|name| name.starts_with(".partial"));
    let mut inside_saves = 0;
    for kill in 0..KILLS {
        let flags = if kill == 0 {
            format!("{job} --save-every 1 --out broken")
        } else {
            "--resume --out broken".into()
        };
        let before = lines();
        let mut child = desk.command(&[], &flags).spawn().unwrap();
        // Every fourth comes while the run is still starting.
        if kill % 4 < 3 {
            desk.wait_for_step(&mut child, "broken", before + 1);
        }
        // Half of them come after a save has begun, however slow the disk is.
        while kill % 2 == 0 && !is_saving() && child.try_wait().unwrap().is_none() {
            thread::sleep(Duration::from_micros(100));
        }
        thread::sleep(Duration::from_micros(370 * kill as u64));
        child.kill().unwrap();
        let output = child.wait_with_output().unwrap();
        assert!(!String::from_utf8_lossy(&output.stdout).contains("warning"), "{output:?}");
        assert_eq!(output.status.signal(), Some(9), "{output:?}");
        inside_saves += usize::from(is_saving());
    }
    assert!(inside_saves > 0, "no kill fell inside a save");

    let last = lines() + 2;
    assert!(!desk.run(&format!("--resume --out broken --stop-after {last}")).contains("warning"));
    desk.run(&format!("{job} --save-every 1000000 --out whole --stop-after {last}"));
    assert_same(&desk.path("broken"), &desk.path("whole"));
    assert_eq!(names(&desk.path("broken")), names(&desk.path("whole")));
    assert_eq!(names(&desk.path("broken/checkpoints")).len(), 2);
}

#[test]
fn sigint_sigterm_and_sighup_save_and_exit() {
    let (desk, job) = (Desk::new(), "--config job.toml --steps 1000000 --val-every 1000000 --warm-up 5");
    let mut steps = 0;
    for (signal, status, flags) in [("INT", 130, job), ("TERM", 143, "--resume"), ("HUP", 129, "--resume")] {
        let mut child = with_hangup(libc::SIG_DFL, desk.command(&[], &format!("{flags} --out broken")));
        desk.wait_for_step(&mut child, "broken", steps + 3);
        let rival = desk.command(&[], "--resume --out broken --stop-after 1").output().unwrap();
        send(signal, child.id());
        let output = child.wait_with_output().unwrap();
        refused(failed(rival), &["in use by a run"]);
        assert_eq!(output.status.code(), Some(status), "{output:?}");
        steps = metrics(&desk.path("broken")).len();
        assert!(String::from_utf8_lossy(&output.stdout).contains(&format!("stopped  after step {steps}:")));
    }
    desk.run(&format!("{job} --out whole --stop-after {steps}"));
    assert_same(&desk.path("broken"), &desk.path("whole"));
}

/// A limit on the size of a file fails a write as a full disk does, and needs no privilege.
#[test]
fn a_full_disk_leaves_the_last_checkpoint_whole() {
    let (desk, job) = (Desk::new(), "--config job.toml --steps 8 --save-every 2");
    desk.run(&format!("{job} --out whole"));
    desk.run(&format!("{job} --out broken --stop-after 4"));
    let before = files(&desk.path("broken/checkpoints"));

    // Each leaves room for one file more.
    for file in ["model.safetensors", "optimizer.safetensors"] {
        let blocks = before[&format!("step-00000004/{file}")].len() / 512 - 1;
        let limited = format!("trap '' XFSZ; ulimit -f {blocks}; exec \"$0\" \"$@\"");
        let output = desk.command(&["sh", "-c", &limited], "--resume --out broken").output().unwrap();
        refused(failed(output), &["step 6 was not saved", "can resume from step 4", file, "File too large"]);
        assert!(files(&desk.path("broken/checkpoints")) == before);
    }
    desk.run("--resume --out broken");
    assert_same(&desk.path("broken"), &desk.path("whole"));
}
