//! What `pretrain` learns of its sources, and on what it validates.

use std::fs;

use burn_recurrent::train::Ranks;
use serde_json::json;

use super::{
    assert_same, cpu,
    example::{corpus::Data, settings::Settings},
    flags::{command, whole},
    metrics,
    process::Desk,
    series,
};
use crate::blocks::harness::refused;

#[test]
fn a_small_source_is_learnt_and_the_banner_counts_both_parts_of_each() {
    let desk = Desk::new();
    fs::write(desk.path("small.jsonl"), "{\"text\": \"zzzz\"}\n".repeat(40)).unwrap();
    let text = desk.run("--config job.toml --steps 1 --data squares.jsonl small.jsonl");
    let want = "small.jsonl: 190 tokens in 38 documents learnt, 10 tokens in 2 documents held out";
    assert!(text.contains(want) && text.matches(" learnt, ").count() == 2, "{text}");
}

#[test]
fn the_series_reads_one_text_from_step_0_and_all_the_text_has_another_name() {
    let desk = Desk::new();
    let held_out = (0..4000).map(|number| format!("{}\n", json!({"text": format!("{number} is a number")})));
    fs::write(desk.path("held.jsonl"), String::from_iter(held_out)).unwrap();
    desk.run(
        "--config job.toml --val-data held.jsonl --width 4 --context 256 --steps 2 --val-every 1 --learning-rate 1e-12 \
         --sample-bytes 0 --stop-after 1 --out run",
    );
    // The advice for a GPU that is full must not change the text either.
    desk.run("--resume --out run --batch-size 2 --accumulate 2");
    let [losses, bytes, all] =
        ["val_loss", "val_bytes", "full_val_bytes"].map(|name| series(&desk.path("run"), name));
    assert_eq!(Vec::from_iter(losses.iter().map(|point| point.0)), [0, 1, 2]);
    assert!(losses.iter().all(|point| (point.1 - losses[0].1).abs() < 1e-4), "{losses:?}");
    assert!(bytes.iter().all(|point| point.1 == bytes[0].1 && point.1 < 33_000.0), "{bytes:?}");
    assert_eq!(all, [(2, (4000 * 12 + 14_890) as f64)]);
}

#[test]
fn one_long_record_barely_changes_the_number_of_steps() {
    let desk = Desk::new();
    desk.run("--config job.toml --steps 1 --out source");
    let record = |length: usize| format!("{}\n", json!({"prompt": "?", "answer": "a".repeat(length)}));
    let short = String::from_iter((0..300).map(|number| record(20 + number % 30)));
    for (name, long) in [("short", 0), ("long", 3500), ("longer", 9000)] {
        fs::write(desk.path(&format!("{name}.jsonl")), short.clone() + &record(long)).unwrap();
    }
    let [source, cache] = ["source", "cache"].map(|name| desk.path(name).display().to_string());
    let settings = |name: &str, flags: &[&str]| {
        let data = desk.path(name).display().to_string();
        let command =
            command(&[&["--init-from", &source, "--data", &data, "--cache", &cache], flags].concat());
        whole(command.and_then(|it| Settings::new(&it, &Data::open(&it)?, &cpu(), Ranks::default())))
    };
    let usual = settings("short.jsonl", &[]).unwrap().recipe;
    for (name, flags, longest) in
        [("long.jsonl", &[][..], 3502), ("longer.jsonl", &["--max-context", "9002"], 9002)]
    {
        let Settings { recipe, training, .. } = settings(name, flags).unwrap();
        assert!(recipe.context == 256 && recipe.steps.abs_diff(usual.steps) <= 3, "{recipe:?} and {usual:?}");
        let times = (0..training.steps_per_epoch()).map(|step| training.read(step, 0..4).dims()[1]);
        assert_eq!(times.max(), Some(longest));
    }
    refused(settings("longer.jsonl", &[]), &["8,192 tokens", "9002", "--max-context"]);

    // Batches of two lengths make up a step.
    fs::write(desk.path("mixed.jsonl"), record(8).repeat(12) + &record(40) + &record(8)).unwrap();
    let job = "--device cpu --cache cache --init-from source --data mixed.jsonl --context 16 --max-context 64 \
               --batch-size 2 --accumulate 2 --epochs 1 --sample-bytes 0";
    assert!(desk.run(&format!("{job} --out whole")).contains("up to 2 x 42"));
    desk.run(&format!("{job} --out broken --stop-after 2"));
    desk.run("--resume --out broken");
    assert_same(&desk.path("broken"), &desk.path("whole"));
    assert!(metrics(&desk.path("whole")).iter().all(|line| line["loss"].is_f64()));
}
