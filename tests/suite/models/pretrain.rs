//! The parts of the `pretrain` example.

#[path = "../../../examples/pretrain"]
#[expect(dead_code, reason = "the rest is for the example's `main`")]
mod example {
    pub mod corpus;
    pub mod evaluate;
    pub mod report;
    pub mod settings;
    pub mod windows;
}

use std::{f64::consts::LN_2, fs, io, time::Duration};

use burn::tensor::{DType, Device};
use clap::Parser;
use example::{
    corpus::Corpus,
    evaluate::{Validation, validate},
    report::{Metrics, Report},
    settings::{Flags, Settings},
    windows::{START, Windows},
};
use serde_json::{Value, json};

use super::{hybrid, stack::oracle, with_random_weights};
use crate::blocks::harness::{refused, set_weights, weights};

fn flags(line: &[&str]) -> Flags {
    Flags::parse_from([&["pretrain"], line].concat())
}

#[test]
fn validation_predicts_every_byte_once_from_those_before_it() {
    let model = with_random_weights(&hybrid(256, 4), &Device::flex(), DType::F32);
    let text = b"It is a truth universally acknowledged, that";
    let inputs = Vec::from_iter([START].iter().chain(text).map(|&byte| i32::from(byte)));
    // Three windows of 5 cover each of the three rows' pieces.
    let nats = (0..text.len()).step_by(15).flat_map(|start| {
        let piece = start..text.len().min(start + 15);
        let logits = oracle(&model, &inputs[piece.clone()]);
        let loss =
            |(row, &byte): (&[f64], &u8)| row.iter().map(|x| x.exp()).sum::<f64>().ln() - row[byte as usize];
        Vec::from_iter(logits.values.chunks(256).zip(&text[piece]).map(loss))
    });
    let want = nats.sum::<f64>() / LN_2 / text.len() as f64;
    let got = validate(&model, text, [3, 5], 1.0).unwrap();
    assert_eq!(got.val_bytes, text.len());
    assert!((got.val_bits_per_byte - want).abs() < 1e-4, "{} is not {want}", got.val_bits_per_byte);
}

#[test]
fn a_model_that_has_diverged_fails_validation() {
    let model = with_random_weights(&hybrid(256, 4), &Device::flex(), DType::F32);
    let with_huge = |names: &[&str]| {
        let mut huge = weights(&model);
        for &name in names {
            huge.insert(name.into(), huge[name].map(|weight| weight * 1e30));
        }
        validate(&set_weights(model.clone(), &huge, DType::F32), b"It is", [1, 5], 1.0)
    };
    refused(with_huge(&["final_norm.weight", "head.weight"]), &["validation loss is NaN"]);
    refused(with_huge(&["embedding.weight"]), &["weights have diverged"]);
}

#[test]
fn windows_continue_when_they_say_so_and_an_epoch_repeats_nothing() {
    let (text, device) = (Vec::from_iter(0..=255), Device::flex());
    let mut windows = Windows::new(&text, [2, 3], 0).unwrap();
    let (mut seen, mut before) = (Vec::new(), Vec::new());
    // An epoch has at least 9 passages of 24 bytes.
    for step in 0..32 {
        let (window, continues) = windows.next();
        let (inputs, targets) = window.upload(&device);
        let [inputs, targets] = [inputs, targets].map(|ids| ids.try_into_vec_as::<i32>().unwrap());
        assert!(inputs.iter().zip(&targets).all(|(input, &target)| input + 1 == target || target == 0));
        assert_eq!(continues, step % 8 > 0);
        assert!(!continues || [inputs[0], inputs[3]] == [before[2], before[5]]);
        assert!(targets.iter().all(|target| !seen.contains(target)));
        seen.extend(targets.clone());
        before = targets;
    }
}

#[test]
fn held_out_text_is_not_trained_on() {
    let novels = Corpus::read(None, None).unwrap();
    assert_eq!((novels.training.len(), novels.held_out.len()), (3_558_175, 466_854));
    assert!(novels.held_out.starts_with(b"Persuasion"));

    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("text");
    refused(Corpus::read(Some(&path), None), &["cannot read --data", "text"]);
    fs::write(&path, []).unwrap();
    refused(Corpus::read(None, Some(&path)), &["--val-data", "is empty"]);
    fs::write(&path, Vec::from_iter(0..100)).unwrap();
    let own = Corpus::read(Some(&path), None).unwrap();
    assert_eq!((own.training, own.held_out), ((0..95).collect(), (95..100).collect()));
}

#[test]
fn a_run_logs_its_steps_and_no_other_can_take_its_folder() {
    let (folder, device) = (tempfile::tempdir().unwrap(), Device::flex());
    let flags = flags(&["--out", folder.path().to_str().unwrap(), "--width", "32", "--layers", "1"]);
    let (settings, corpus) = (Settings::new(&flags, &device).unwrap(), Corpus::read(None, None).unwrap());
    // Nothing reads what the run prints, as after `| head`.
    let closed = || io::pipe().unwrap().1;
    let start =
        || Report::start(&flags, &settings, &corpus, &settings.model.init(&device), &device, closed());

    let mut metrics = Metrics::new(1, 2.5, [2, 4], Duration::from_secs(2));
    metrics.validation = Some(Validation { val_bits_per_byte: 3.0, val_bytes: 9 });
    let mut report = start().unwrap();
    report.step(&metrics).unwrap();
    report.finish();
    refused(start(), &["holds an earlier run"]);
    let log = folder.path().join("metrics.jsonl");
    let want = json!({"step": 1, "loss": 2.5, "tokens_per_s": 4.0, "val_bits_per_byte": 3.0, "val_bytes": 9});
    assert_eq!(serde_json::from_slice::<Value>(&fs::read(&log).unwrap()).unwrap(), want);

    fs::rename(log, folder.path().join("model.safetensors")).unwrap();
    refused(start(), &["holds an earlier run"]);
}

#[test]
fn bad_flags_are_named() {
    let settings = |line: &[&str]| Settings::new(&flags(line), &Device::flex());
    refused(settings(&["--width", "100"]), &["divide `width`", "100"]);
    refused(settings(&["--learning-rate", "NaN"]), &["--learning-rate is NaN"]);
    refused(settings(&["--layers", "99999999999"]), &["--layers"]);
    refused(settings(&["--batch-size", "99999999999"]), &["--batch-size"]);
    refused(settings(&["--sample-bytes", "18446744073709551615"]), &["--sample-bytes", "at most"]);
    refused(Flags::try_parse_from(["pretrain", "--steps", "0"]), &["--steps"]);
    refused(Windows::new(b"short", [1, 6], 0), &["5 bytes", "--context needs 6"]);
}
