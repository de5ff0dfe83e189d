//! `--mix`, `[[source]]` and `--task`.

use std::fs;

use serde_json::json;

use super::{
    assert_same, metrics,
    process::{Desk, failed},
    series, tuning,
};
use crate::{blocks::harness::refused, generation::examples::evaluation};

/// With `cubes.jsonl` and the task `piqa.jsonl`.
pub fn desk() -> Desk {
    let desk = Desk::new();
    let cubes = (0..100u32).map(|n| json!({"text": format!("THE CUBE OF {n}: {}!", n.pow(3))}).to_string());
    let questions = (0..8).map(|n| {
        json!({"goal": format!("{n}"), "sol1": "squared is", "sol2": "ZQXJ", "label": n % 4 / 3}).to_string()
    });
    fs::write(desk.path("cubes.jsonl"), String::from_iter(cubes)).unwrap();
    fs::write(desk.path("piqa.jsonl"), String::from_iter(questions)).unwrap();
    desk
}

const JOB: &str =
    "--config job.toml --data squares.jsonl cubes.jsonl --learning-rate 0.02 --steps 40 --val-every 20";

#[test]
fn each_source_has_its_own_loss_which_follows_its_weight() {
    let desk = desk();
    let text = desk.run(&format!("{JOB} --mix 9 1 --task piqa.jsonl --out whole"));
    assert!(
        text.contains("source   squares: 90.0% of the tokens, read 0.")
            && text.contains("task     piqa: 8 questions"),
        "{text}"
    );
    desk.run(&format!("{JOB} --mix 1 9 --out reversed"));
    let [whole, reversed] = ["whole", "reversed"].map(|out| metrics(&desk.path(out)).pop().unwrap());
    let losses = |line: &serde_json::Value| {
        ["val_loss/squares", "val_loss/cubes", "val_loss"].map(|name| line[name].as_f64().unwrap())
    };
    let ([squares, cubes, mean], [other_squares, other_cubes, _]) = (losses(&whole), losses(&reversed));
    assert!(squares < other_squares && cubes > other_cubes, "{whole} and {reversed}");
    assert!((mean - (0.9 * squares + 0.1 * cubes)).abs() < 1e-9);

    let scored =
        evaluation(&desk.path("whole"), &["--json", "--task", desk.path("piqa.jsonl").to_str().unwrap()])
            .unwrap();
    let scored: serde_json::Value = serde_json::from_str(&scored).unwrap();
    assert_eq!(whole["normalised_accuracy/piqa"], scored["tasks"][0]["normalised_accuracy"]["mean"]);
    assert_eq!(series(&desk.path("whole"), "normalised_accuracy/piqa").last(), Some(&(40, 0.75)));

    desk.run(&format!("{JOB} --mix 9 1 --task piqa.jsonl --out broken --stop-after 13"));
    refused(
        failed(desk.command(&[], "--resume --out broken --mix 1 1").output().unwrap()),
        &["row_shares", "another --mix", "--branch-from broken"],
    );
    desk.run("--resume --out broken");
    assert_same(&desk.path("broken"), &desk.path("whole"));
}

#[test]
fn a_config_file_mixes_text_and_chats_with_fields_and_validation_of_their_own() {
    let desk = tuning::desk();
    fs::write(desk.path("notes.csv"), "id,body\n".to_owned() + &"1,A note of some length\n".repeat(30))
        .unwrap();
    fs::write(desk.path("other.csv"), "id,body\n1,Held out\n").unwrap();
    let sources = "[[source]]\nname = 'prose'\ndata = 'notes.csv'\nval-data = 'other.csv'\ntext-field = 'body'\nweight = 1\n\
                   [[source]]\ndata = 'chats.jsonl'\nweight = 3\n";
    fs::write(desk.path("mix.toml"), sources).unwrap();
    let job = format!("{} --config mix.toml --steps 6", tuning::JOB);
    assert!(desk.run(&format!("{job} --out whole")).contains("source   chats: 75.0% of the tokens"));
    let last = metrics(&desk.path("whole")).pop().unwrap();
    assert!(last["val_loss/prose"].is_f64() && last["val_loss/chats"].is_f64(), "{last}");
    desk.run(&format!("{job} --out broken --stop-after 3"));
    fs::remove_file(desk.path("mix.toml")).unwrap();
    desk.run("--resume --out broken");
    assert_same(&desk.path("broken"), &desk.path("whole"));
}

#[test]
fn bad_mixtures_are_named() {
    let desk = desk();
    fs::write(
        desk.path("some.toml"),
        "[[source]]\ndata = 'cubes.jsonl'\nweight = 2\n[[source]]\ndata = 'squares.jsonl'",
    )
    .unwrap();
    fs::write(desk.path("typo.toml"), "[[source]]\ndata = 'cubes.jsonl'\nwieght = 2").unwrap();
    for (flags, phrases) in [
        (format!("{JOB} --mix 1"), &["--mix needs 2 weights", "but has 1"][..]),
        (format!("{JOB} --mix 1 0"), &["\"cubes\"", "is 0"]),
        (format!("{JOB} --task missing.jsonl"), &["missing.jsonl"]),
        ("--mix 1".into(), &["--mix needs --data"]),
        ("--config some.toml".into(), &["1 of 2 sources have a `weight`"]),
        ("--config typo.toml".into(), &["line 3", "wieght"]),
    ] {
        refused(failed(desk.command(&[], &format!("{flags} --out run")).output().unwrap()), phrases);
        assert!(!desk.path("run").exists());
    }
}
