//! `--branch-from`, and the plot of several runs.

use std::fs;

use burn_recurrent::run::{SavedRun, plot_runs};
use clap::Parser;

use super::{assert_same, files, metrics, mixtures::desk, process::failed, series};
use crate::blocks::harness::refused;

#[path = "../../../examples/plot/main.rs"]
#[allow(dead_code, clippy::duplicate_mod, reason = "only `main` uses its console")]
mod plot;

const FLAT: &str = "--schedule wsd --warm-up 0 --decay-steps 1 --final-share 1 --learning-rate 0.02";

/// The weights, the moments and the place in the data all have to carry over for this to hold.
#[test]
fn a_branch_that_changes_nothing_is_its_parent_going_on() {
    let desk = desk();
    for (index, flags) in
        ["", "--optimizer muon --data squares.jsonl cubes.jsonl --mix 1 1"].iter().enumerate()
    {
        desk.run(&format!(
            "--config job.toml {FLAT} {flags} --steps 20 --save-every 10 --out parent-{index}"
        ));
        desk.run(&format!(
            "--branch-from parent-{index}/checkpoints/step-00000010 {FLAT} --steps 10 --out branch-{index}"
        ));
        let [parent, branch] = ["parent", "branch"].map(|name| desk.path(&format!("{name}-{index}")));
        let losses = |run| Vec::from_iter(series(run, "loss").into_iter().map(|(_, loss)| loss));
        assert_eq!(losses(&branch), losses(&parent)[10..], "{flags}");
        assert!(files(&branch)["model.safetensors"] == files(&parent)["model.safetensors"]);
    }
}

#[test]
fn a_branch_anneals_on_other_data_records_its_parent_and_resumes_without_it() {
    let desk = desk();
    desk.run("--config job.toml --schedule wsd --learning-rate 0.02 --final-share 0.1 --steps 100 --stop-after 60 --out parent");
    let (before, job) =
        (files(&desk.path("parent")), "--branch-from parent --data cubes.jsonl --context 16 --batch-size 1");
    assert!(desk.run(&format!("{job} --out whole")).contains("step-00000060, after 1920 tokens"));
    desk.run(&format!("{job} --out broken --stop-after 2"));
    desk.run("--branch-from whole --arch mamba2 --steps 2 --learning-rate 0.001 --out grandchild");
    assert!(files(&desk.path("parent")) == before);

    let rates =
        Vec::from_iter(series(&desk.path("whole"), "learning_rate").into_iter().map(|(_, rate)| rate));
    assert!(
        rates.len() == 6 && rates.is_sorted_by(|a, b| a > b) && rates[0] > 0.018 && rates[5] < 0.0021,
        "{rates:?}"
    );
    let saved = SavedRun::open(desk.path("grandchild")).unwrap();
    assert_eq!((saved.parent().unwrap().step, saved.tokens_after(2)), (6, 1920 + 8 * 16));

    let runs = ["parent", "whole"].map(|name| desk.path(name));
    let picture = plot_runs(&runs, "loss").unwrap();
    assert!(runs.iter().all(|run| picture.contains(run.to_str().unwrap())) && picture.contains("tokens"));
    desk.run("--config job.toml --steps 9 --stop-after 1 --out brief");
    // The loss is that of step 1, and the validation that of step 0.
    for field in ["loss", "val_loss"] {
        assert!(plot_runs(&[desk.path("brief")], field).unwrap().contains(r#" r="4""#), "{field} has no dot");
    }
    refused(plot_runs(&runs, "lost"), &["has no `lost`", "val_loss"]);

    for (flags, phrases) in [
        ("--branch-from parent --width 16", &["`model.width` was 8 and is now 16"][..]),
        (
            "--branch-from parent --arch kda",
            &["--arch is kda", "parent's model, which is mamba2", "leave out"],
        ),
        ("--branch-from parent --optimizer muon", &["muon"]),
        ("--branch-from parent --init-from whole", &["parent's model", "leave out --init-from"]),
        ("--branch-from parent --preset small", &["parent's model", "leave out --preset"]),
        ("--branch-from parent/checkpoints/step-00000001", &["keeps only its last checkpoints"]),
        ("--branch-from cache", &["cache", "is no checkpoint"]),
    ] {
        refused(failed(desk.command(&[], &format!("{flags} --out bad")).output().unwrap()), phrases);
    }
    fs::remove_dir_all(desk.path("parent")).unwrap();
    desk.run("--resume --out broken");
    assert_same(&desk.path("broken"), &desk.path("whole"));
    assert_eq!(metrics(&desk.path("broken")).len(), 6);
}

#[test]
fn a_source_goes_on_from_where_any_ancestor_left_it() {
    let (desk, frozen) = (desk(), "--learning-rate 1e-30 --carry 1 --steps");
    desk.run(&format!("--config job.toml {frozen} 8 --out straight"));
    desk.run(&format!("--config job.toml {frozen} 4 --out first"));
    desk.run(&format!("--branch-from first --data cubes.jsonl {frozen} 3 --out second"));
    let text = desk.run(&format!("--branch-from second --data squares.jsonl {frozen} 4 --out third"));
    assert!(text.contains("from where earlier stages left it, after 128 tokens"), "{text}");
    let losses = |run| Vec::from_iter(series(&desk.path(run), "loss").into_iter().map(|(_, loss)| loss));
    assert_eq!(losses("third"), losses("straight")[4..]);
}

#[test]
fn a_branch_that_names_its_parent_s_sources_keeps_their_weights() {
    let desk = desk();
    desk.run("--config job.toml --data squares.jsonl cubes.jsonl --mix 3 1 --steps 2 --out parent");
    let text = desk.run("--branch-from parent --data cubes.jsonl ./squares.jsonl --steps 1 --out branch");
    assert!(
        text.contains("cubes: 25.0% of the tokens") && text.contains("squares: 75.0% of the tokens"),
        "{text}"
    );

    fs::copy(desk.path("cubes.jsonl"), desk.path("new.jsonl")).unwrap();
    let unweighted = "--branch-from parent --data new.jsonl squares.jsonl --out bad";
    refused(failed(desk.command(&[], unweighted).output().unwrap()), &["is a mixture", "give --mix"]);
}

#[test]
fn new_data_is_read_with_the_parent_s_field_and_exclusions() {
    let desk = desk();
    let write = |path: &str, word: &str| {
        let record =
            |n| serde_json::json!({"text": "a title", "body": format!("{word} {n} of many")}).to_string();
        fs::create_dir_all(desk.path(path).parent().unwrap()).unwrap();
        fs::write(desk.path(path), String::from_iter((0..60).map(record))).unwrap();
    };
    [("old/train.jsonl", "old"), ("new/train.jsonl", "new"), ("new/test.jsonl", "secret")]
        .into_iter()
        .for_each(|(path, word)| write(path, word));
    desk.run("--config job.toml --data old --text-field body --exclude test.jsonl --steps 2 --out parent");
    let weights = |out: &str, flags: &str| {
        desk.run(&format!("--branch-from parent {flags} --steps 2 --out {out}"));
        files(&desk.path(out)).remove("model.safetensors").unwrap()
    };
    let spelt_out = weights("spelt-out", "--data new/train.jsonl --text-field body");
    assert!(weights("inherited", "--data new") == spelt_out);
    assert!(weights("pairs", "--data new --prompt-field text --answer-field body") != spelt_out);
}

#[test]
fn a_plot_says_when_the_runs_weight_its_field_differently() {
    let desk = desk();
    desk.run("--config job.toml --data squares.jsonl cubes.jsonl --mix 3 1 --steps 2 --out parent");
    desk.run("--branch-from parent --steps 1 --out same");
    desk.run("--branch-from parent --mix 1 3 --steps 1 --out other");
    for (branch, field, has_note) in
        [("other", "val_loss", true), ("other", "val_loss/cubes", false), ("same", "val_loss", false)]
    {
        let [parent, branch, out] =
            ["parent", branch, "runs.svg"].map(|name| desk.path(name).display().to_string());
        let mut messages = Vec::new();
        plot::plot(
            &plot::Command::parse_from(["plot", &parent, &branch, "--field", field, "--out", &out]),
            &mut messages,
        )
        .unwrap();
        assert_eq!(
            String::from_utf8(messages).unwrap().contains("does not compare"),
            has_note,
            "{field} of {branch}"
        );
    }
}

#[test]
fn a_branch_never_validates_on_what_an_ancestor_learnt() {
    let desk = desk();
    fs::write(desk.path("held.txt"), "Some other text.\n").unwrap();
    desk.run("--config job.toml --val-data held.txt --steps 4 --out parent");
    let job = "--branch-from parent --data squares.jsonl cubes.jsonl --mix 1 1 --steps 4";
    assert!(desk.run(&format!("{job} --out whole")).contains("held out nothing"));
    let last = metrics(&desk.path("whole")).pop().unwrap();
    assert!(
        last["val_loss/squares"].is_null() && last["val_loss/cubes"].is_f64() && last["val_bytes"] == 17,
        "{last}"
    );
    desk.run(&format!("{job} --out broken --stop-after 2"));
    desk.run("--resume --out broken");
    assert_same(&desk.path("broken"), &desk.path("whole"));
}

/// Each of these would split the text anew, and hold out what was trained on.
#[test]
fn nothing_is_held_out_of_files_that_are_learnt_in_another_grouping() {
    let desk = desk();
    let note = |number: u32| {
        fs::write(desk.path(&format!("notes/{number}.txt")), format!("Note {number}. ").repeat(20)).unwrap();
    };
    fs::create_dir(desk.path("notes")).unwrap();
    fs::write(desk.path("held.txt"), "Some other text.\n").unwrap();
    (0..30).for_each(note);
    desk.run("--config job.toml --data notes --steps 2 --out parent");
    desk.run("--branch-from parent --steps 1 --out same");
    desk.run("--branch-from parent --data cubes.jsonl --steps 1 --out between");
    note(30);
    for flags in [
        "--branch-from parent",
        "--branch-from parent --data notes/3.txt",
        "--branch-from between --data notes/3.txt squares.jsonl",
        "--config job.toml --data notes notes/3.txt --mix 1 1",
    ] {
        let output = desk.command(&[], &format!("{flags} --out bad")).output().unwrap();
        refused(failed(output), &["nothing can be held out of", "notes", "give --val-data"]);
    }

    let job = "--branch-from parent --data notes cubes.jsonl --mix 1 1 --val-data held.txt --steps 4";
    assert!(desk.run(&format!("{job} --out whole")).contains("held out nothing"));
    let last = metrics(&desk.path("whole")).pop().unwrap();
    assert!(last["val_loss/notes"].is_null() && last["val_loss/cubes"].is_f64(), "{last}");
    desk.run(&format!("{job} --out broken --stop-after 2"));
    desk.run("--resume --out broken");
    assert_same(&desk.path("broken"), &desk.path("whole"));

    let tables = "[[source]]\ndata = 'notes'\nexclude = '3.txt'\n[[source]]\ndata = 'notes/3.txt'";
    let job = fs::read_to_string(desk.path("job.toml")).unwrap();
    let others = String::from_iter(job.split_inclusive('\n').filter(|line| !line.starts_with("data")));
    fs::write(desk.path("apart.toml"), format!("{others}\n{tables}")).unwrap();
    assert!(!desk.run("--config apart.toml --steps 1 --out apart").contains("held out nothing"));
}

/// Records leave padding in their rows, so their tokens do not tell this.
#[test]
fn a_branch_agrees_with_its_parent_on_how_often_a_source_was_read() {
    let desk = desk();
    let pairs =
        (0..60).map(|n| serde_json::json!({"prompt": format!("{n}?"), "completion": "yes"}).to_string());
    fs::write(desk.path("pairs.jsonl"), String::from_iter(pairs)).unwrap();
    let job = "--config job.toml --data pairs.jsonl squares.jsonl --mix 1 1 --context 12 --carry 1";
    let text = desk.run(&format!("{job} --steps 20 --out parent"));
    let line = text.lines().find(|line| line.starts_with("source   pairs")).unwrap();
    let times = |line: &str| line.rsplit(' ').nth(1).unwrap().parse::<f64>().unwrap();
    let later = desk.run("--branch-from parent --steps 1 --out branch");
    let read = later.lines().find(|line| line.contains("they read it")).unwrap();
    assert!((times(read) - times(line)).abs() < 0.05, "{line}\n{read}");
}
