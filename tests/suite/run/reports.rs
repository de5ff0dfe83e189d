//! What a run writes about its steps.

use std::{fs, thread, time::Duration};

use burn_recurrent::{
    Error,
    blocks::GatedMlpConfig,
    data::LoaderConfig,
    models::{Architecture, LanguageModelConfig},
    train::{Batch, TrainerConfig, validate},
};
use tempfile::tempdir;

use super::{DIMS, config, config_of, corpus, cpu, files, metrics, train, train_on};
use crate::{
    blocks::harness::refused,
    support::{devices, in_fresh_process},
};

/// The events of a file without their times, after a check of each frame.
fn events(mut file: &[u8]) -> Vec<Vec<u8>> {
    let checksum = |bytes: &[u8]| {
        let shift = |crc: u32, _| crc >> 1 ^ if crc & 1 == 1 { 0x82f6_3b78 } else { 0 };
        let crc = !bytes.iter().fold(!0, |crc, &byte| (0..8).fold(crc ^ u32::from(byte), shift));
        crc.rotate_right(15).wrapping_add(0xa282_ead8).to_le_bytes()
    };
    let mut events = Vec::new();
    while let Some((length, rest)) = file.split_first_chunk::<8>() {
        let (event, after) = rest[4..].split_at(u64::from_le_bytes(*length) as usize);
        assert_eq!([&rest[..4], &after[..4]], [checksum(length), checksum(event)]);
        assert_eq!(event[0], 9, "the time is field 1");
        events.push(event[9..].to_vec());
        file = &after[4..];
    }
    events
}

/// `scripts/check_events.py` asks TensorBoard's own reader, which takes these bytes.
#[test]
fn events_hold_the_metrics_and_a_resume_tells_tensorboard_what_to_forget() {
    let folder = tempdir().unwrap();
    let config = config(130).with_save_every(1000);
    train(config.clone().with_stop_after(128).start(&folder, &cpu()), 1).unwrap();
    train(config.resume(&folder, &cpu()), 1).unwrap();
    let files =
        Vec::from_iter(files(&folder.path().join("tensorboard")).into_values().map(|file| events(&file)));
    assert_eq!(Vec::from_iter(files.iter().map(Vec::len)), [2 + 128, 2 + 2]);

    assert_eq!(files[1][0], b"\x10\x00\x1a\x0dbrain.Event:2");
    assert_eq!(files[1][1], b"\x10\x81\x01\x3a\x02\x08\x01", "a session starts at step 129");
    let loss = metrics(folder.path())[129]["loss"].as_f64().unwrap() as f32;
    let start = [&b"\x10\x82\x01\x2a\x4e\x0a\x0b\x0a\x04loss\x15"[..], &loss.to_le_bytes()].concat();
    assert_eq!(files[1][3][..start.len()], start);

    // The curve has the steps from before the resume too, and falls.
    let picture = fs::read_to_string(folder.path().join("loss.svg")).unwrap();
    let lines = picture.split("points=\"").skip(1).map(|rest| rest.split('"').next().unwrap());
    let points = lines.max_by_key(|points| points.len()).unwrap().split_whitespace();
    let depths = Vec::from_iter(points.map(|point| point.split(',').nth(1).unwrap().parse::<u32>().unwrap()));
    assert!(depths.len() > 120 && depths[0] + 200 < depths[depths.len() - 1], "{depths:?}");
}

#[test]
fn a_step_is_reported_once_the_next_is_queued_or_it_is_evaluated() {
    let (folder, loader) =
        (tempdir().unwrap(), LoaderConfig::new(DIMS[0], DIMS[1]).shuffled(&corpus()).unwrap());
    let (mut run, mut trainer) = config(4).with_save_every(9).start(&folder, &cpu()).unwrap();
    let (rows, mut steps, mut held_out) = (loader.read(0, 0..DIMS[0]), Vec::new(), None);
    while let Some(step) = run.next_step(&trainer).unwrap() {
        let rate = run.learning_rate();
        steps.push((rate, trainer.step(rate, Batch::from_rows(&rows, &cpu())).unwrap()));
        run.record(steps[step - 1].1.clone()).unwrap();
        assert_eq!(metrics(folder.path()).len(), step - 1);
        if step == 2 {
            let result = *held_out.insert(validate(&trainer.model(), [rows.clone()]).unwrap());
            run.evaluate(|| Ok::<_, Error>(result)).unwrap();
            assert_eq!(metrics(folder.path()).len(), 2);
            refused(run.evaluate(|| Ok::<_, Error>(result)), &["has no new step"]);
        }
    }
    refused(run.record(steps[0].1.clone()), &["after the run's end"]);

    let lines = metrics(folder.path());
    assert_eq!(lines.len(), 4);
    for ((number, line), (rate, step)) in (1..).zip(&lines).zip(steps) {
        let got = ["step", "learning_rate", "loss", "gradient_norm"]
            .map(|name| line[name].as_f64().unwrap() as f32);
        assert_eq!(
            got,
            [number as f32, rate as f32, step.loss.into_scalar(), step.gradient_norm.into_scalar()]
        );
        assert_eq!(line["val_bytes"].as_u64(), held_out.filter(|_| number == 2).map(|result| result.bytes));
    }
}

/// A GPU's step is seen to end only after the next has been queued, which here takes far longer.
#[test]
fn no_step_is_reported_as_faster_than_the_host_queued_it() {
    const DELAY: Duration = Duration::from_millis(200);
    in_fresh_process(
        concat!(module_path!(), "::no_step_is_reported_as_faster_than_the_host_queued_it"),
        || {
            let kind = Architecture::GatedDelta;
            let model = LanguageModelConfig::new(kind, 256, 8, vec![GatedMlpConfig::new(8).into()]);
            for (name, device) in devices() {
                let (folder, config) =
                    (tempdir().unwrap(), config_of(model.clone(), TrainerConfig::recipe(kind), 6));
                let slowly = |_, batch| {
                    thread::sleep(DELAY);
                    batch
                };
                train_on(&corpus(), config.start(&folder, &device.autodiff()), 1, slowly).unwrap();
                for line in fs::read_to_string(folder.path().join("metrics.jsonl")).unwrap().lines() {
                    let speed =
                        serde_json::from_str::<serde_json::Value>(line).unwrap()["tokens_per_s"].as_f64();
                    assert!(
                        speed.unwrap() * DELAY.as_secs_f64() <= (DIMS[0] * DIMS[1]) as f64,
                        "on {name}: {line}"
                    );
                }
            }
            String::new()
        },
    );
}
