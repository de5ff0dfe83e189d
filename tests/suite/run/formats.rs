//! Runs that `pretrain` stored. `tests/suite/run/pretrain/README.md` says how the samples were made.

use std::{fs, path::Path};

use burn_recurrent::checkpoints;
use serde_json::Value;
use tempfile::TempDir;

use super::{
    assert_close, copy, cpu, files,
    process::{Desk, failed},
    series,
};
use crate::blocks::harness::refused;

const SAMPLES: &str = "tests/suite/run/pretrain";

/// A copy of the samples, and the flags that resume one of its runs.
fn resume(run: &str, data: &[&str]) -> (TempDir, String) {
    let folder = copy(Path::new(SAMPLES));
    let [out, cache] = [run, "cache"].map(|name| folder.path().join(name).display().to_string());
    let data = Vec::from_iter(data.iter().map(|name| folder.path().join(name).display().to_string()));
    (folder, format!("--resume --out {out} --cache {cache} --data {}", data.join(" ")))
}

#[test]
fn stored_runs_resume_on_the_tokens_and_in_the_order_that_they_began_with() {
    for (run, data) in [
        ("format_1_text", &["squares.jsonl", "cubes.jsonl"][..]),
        ("format_1_answers", &["answers.jsonl"]),
        ("format_2", &["squares.jsonl", "cubes.jsonl"]),
    ] {
        let (desk, (folder, flags)) = (Desk::new(), resume(run, data));
        let (got, want) = (folder.path().join(run), Path::new(SAMPLES).join(run));
        // The second resume reads what the first has migrated.
        assert!(desk.run(&format!("{flags} --stop-after 3")).contains("resumed  after step 2"));
        desk.run(&flags);
        let stored: Value = serde_json::from_slice(&files(&got)["run.json"]).unwrap();
        assert!(stored["format_version"] == 2 && stored["corpora"]["data"]["places"].is_array(), "{stored}");

        // Format 1 gave the figure over all the held-out text as the last of its series.
        let figures = |folder: &Path, name: &str| {
            let (mut points, last) = (series(folder, name), series(folder, &format!("full_{name}")));
            points.splice(points.len() - last.len().., last);
            points
        };
        for name in ["loss", "gradient_norm", "learning_rate", "val_bytes", "val_loss"] {
            let (got, want) = (figures(&got, name), figures(&want, name));
            let is_near = |(got, want): (&(u64, f64), &(u64, f64))| (got.1 / want.1 - 1.0).abs() < 1e-4;
            assert!(
                got.len() == want.len() && got.iter().zip(&want).all(is_near),
                "{run}: {got:?}, {want:?}"
            );
        }
    }
}

/// Its checkpoint holds only adapters, and the optimizer's shards of two ranks.
#[test]
fn a_stored_lora_run_of_two_ranks_resumes_in_one_process() {
    let (desk, (folder, flags)) = (Desk::new(), resume("format_2_lora", &["answers.jsonl"]));
    let (got, want) = (folder.path().join("format_2_lora"), Path::new(SAMPLES).join("format_2_lora"));
    checkpoints::load(got.join("checkpoints/step-00000002"), &cpu()).unwrap();
    desk.run(&format!("{flags} --accumulate 2"));
    assert_close(&got, &want, 1e-4);
}

#[test]
fn a_run_whose_tokens_are_now_others_says_how_to_go_on_from_its_weights() {
    let (desk, (folder, flags)) = (Desk::new(), resume("format_1_text", &["squares.jsonl", "cubes.jsonl"]));
    let run = folder.path().join("format_1_text");
    let (before, advice) = (files(&run), format!("--init-from {} --learning-rate 0.02", run.display()));
    for (text, cause) in
        [("{\"text\": \"other\"}", "checkpoints are whole"), ("{\"text\": 1}", "cubes.jsonl")]
    {
        fs::write(folder.path().join("cubes.jsonl"), text).unwrap();
        refused(failed(desk.command(&[], &flags).output().unwrap()), &[cause, &advice]);
    }
    assert!(files(&run) == before);
    checkpoints::load(&run, &cpu()).unwrap();
    desk.run(&format!("{advice} --device cpu --cache cache --data squares.jsonl --context 8 --steps 1"));
}
