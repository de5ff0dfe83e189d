//! Damaged checkpoints, steps that are not finite, and a GPU that is full.

use std::{fs, path::Path, thread};

use burn_recurrent::run::{Ending, RunError, with_memory_advice};
use serde_json::Value;
use tempfile::tempdir;

use super::{DIMS, assert_same, config, copy, corpus, cpu, files, metrics, names, poison, train, train_on};
use crate::{
    blocks::harness::refused,
    support::{Logs, in_fresh_process},
};

fn flip_a_bit(path: &Path) {
    let mut bytes = fs::read(path).unwrap();
    let middle = bytes.len() / 2;
    bytes[middle] ^= 1;
    fs::write(path, bytes).unwrap();
}

fn cut_short(path: &Path) {
    let bytes = fs::read(path).unwrap();
    fs::write(path, &bytes[..bytes.len() / 2]).unwrap();
}

#[test]
fn a_damaged_checkpoint_is_named_and_the_one_before_is_used() {
    in_fresh_process(
        concat!(module_path!(), "::a_damaged_checkpoint_is_named_and_the_one_before_is_used"),
        || {
            let (logs, whole, stopped) = (Logs::capture(), tempdir().unwrap(), tempdir().unwrap());
            train(config(5).start(&whole, &cpu()), 1).unwrap();
            train(config(5).with_stop_after(4).start(&stopped, &cpu()), 1).unwrap();
            let last = "checkpoints/step-00000004";
            let names = names(&stopped.path().join(last));
            assert_eq!(names.len(), 8, "{names:?}");
            for name in &names {
                for damage in [flip_a_bit, cut_short, |path: &Path| fs::remove_file(path).unwrap()] {
                    let folder = copy(stopped.path());
                    damage(&folder.path().join(last).join(name));
                    let (run, trainer) = config(5).resume(&folder, &cpu()).unwrap();
                    assert_eq!(run.steps_taken(), 2, "with damage to {name}");
                    let [warning] = &logs.take_warnings()[..] else {
                        panic!("there is not one warning for {name}")
                    };
                    // A changed checksum looks like a changed file.
                    assert!(warning.contains(name) || name == "checksums.json", "{warning}");
                    assert!(warning.contains("step-00000004.damaged-1, and step 2 is used"), "{warning}");
                    train(Ok((run, trainer)), 1).unwrap();
                    assert_same(folder.path(), whole.path());
                }
            }

            for step in [2, 4] {
                cut_short(&stopped.path().join(format!("checkpoints/step-0000000{step}/model.safetensors")));
            }
            let before = files(stopped.path());
            refused(
                config(5).resume(&stopped, &cpu()),
                &["no whole checkpoint", "step-00000002", "step-00000004"],
            );
            assert!(files(stopped.path()) == before);
            String::new()
        },
    );
}

#[test]
fn steps_that_are_not_finite_are_skipped_and_too_many_in_a_row_end_the_run() {
    let train = |opened, bad: &[usize]| {
        train_on(
            &corpus(),
            opened,
            1,
            |step, batch| if bad.contains(&step) { poison(DIMS[0], &cpu()) } else { batch },
        )
    };
    let (config, bad) = (config(9).with_max_skips(3), [2, 3, 6, 7]);
    let (whole, broken) = (tempdir().unwrap(), tempdir().unwrap());
    assert_eq!(train(config.start(&whole, &cpu()), &bad).unwrap(), Ending::Finished);
    for (step, line) in (1..).zip(metrics(whole.path())) {
        let is_bad = bad.contains(&step);
        assert_eq!([line["skipped"] == true, line["loss"] == Value::Null], [is_bad; 2], "{line}");
    }
    // The poisoned state is not saved either.
    train(config.clone().with_stop_after(3).start(&broken, &cpu()), &bad).unwrap();
    let stopped = tempdir().unwrap();
    train(config.clone().with_keep(1).with_stop_after(3).start(&stopped, &cpu()), &[3]).unwrap();
    assert_eq!(names(&stopped.path().join("checkpoints")), ["step-00000002", "step-00000003"]);
    // The count of skips is.
    refused(
        train(config.resume(&broken, &cpu()), &[4]),
        &["3 steps in a row, up to step 4", "resume from step 3"],
    );
    train(config.resume(&broken, &cpu()), &bad).unwrap();
    assert_same(broken.path(), whole.path());

    let folder = tempdir().unwrap();
    refused(
        train(config.start(&folder, &cpu()), &[3, 4, 5, 6]),
        &["up to step 5", "lower learning rate", "from step 2"],
    );
    assert_eq!(metrics(folder.path()).len(), 5);
    assert_eq!(names(&folder.path().join("checkpoints")), ["step-00000002"]);
}

/// The messages are CubeCL's and wgpu's own. The panic hook is the process's.
#[test]
fn a_gpu_that_is_full_gets_advice_and_other_failures_do_not() {
    in_fresh_process(
        concat!(module_path!(), "::a_gpu_that_is_full_gets_advice_and_other_failures_do_not"),
        || {
            let advised = |work: &dyn Fn() -> anyhow::Result<u8>| with_memory_advice("lower the batch", work);
            for message in [
                "out of device memory allocating 4096 bytes",
                "can't allocate buffer of size: 9",
                "wgpu error: Out of Memory",
            ] {
                let on_the_devices_thread =
                    || Ok(thread::spawn(move || panic!("{message}")).join().expect("no answer"));
                let under_another_error = || Err(anyhow::anyhow!(message).context("cannot read"));
                for result in [
                    advised(&on_the_devices_thread),
                    advised(&under_another_error),
                    advised(&|| panic!("{message}")),
                ] {
                    let error = result.unwrap_err().downcast::<RunError>().unwrap();
                    refused(Err::<(), _>(error), &["the GPU ran out of memory (", "): lower the batch"]);
                }
            }
            assert_eq!(advised(&|| Ok(7)).unwrap(), 7);
            refused(advised(&|| anyhow::bail!("the disk is full")), &["the disk is full"]);
            for path in ["out-of-memory", "runs/OutOfMemory", "out_of_memory.jsonl"] {
                let error = advised(&|| anyhow::bail!("{path}: no such model")).unwrap_err();
                assert_eq!(error.to_string(), format!("{path}: no such model"));
            }
            assert!(std::panic::catch_unwind(|| advised(&|| panic!("a bug"))).is_err());
            String::new()
        },
    );
}
