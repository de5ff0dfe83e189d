//! `pretrain`'s flags and config file.

use std::fs;

use anyhow::Result;
use burn_recurrent::{data::Tokenizer, train::Ranks};
use clap::Parser;

use super::{
    assert_same, cpu,
    example::{command::Command, corpus::Data, settings::Settings},
    process::{Desk, failed},
};
use crate::blocks::harness::refused;

pub fn command(flags: &[&str]) -> Result<Command> {
    Command::try_parse_from([&["pretrain"], flags].concat())?.completed()
}

/// With its causes.
pub fn whole<T>(result: Result<T>) -> Result<T, String> {
    result.map_err(|error| format!("{error:#}"))
}

#[test]
fn flags_override_the_config_file_and_that_the_preset() {
    let desk = Desk::new();
    let file = desk.path("large.toml");
    // As Notepad saves it.
    let text = "\u{feff}preset = '125m'\r\ndata = ['squares.jsonl']\r\ncache = 'cache'\r\nsteps = 7\r\ncontext = 16\r\nlearning-rate = 1";
    fs::write(&file, text).unwrap();
    let settings = |flags: &[&str]| {
        let command = command(&[&["--config", file.to_str().unwrap()], flags].concat()).unwrap();
        Settings::new(&command, &Data::open(&command).unwrap(), &cpu(), Ranks::default()).unwrap()
    };
    let Settings { recipe, own_rows, .. } = settings(&["--steps", "9"]);
    assert_eq!((recipe.steps, recipe.context, recipe.learning_rate, recipe.width), (9, 16, 1.0, 768));
    assert_eq!((own_rows.len(), own_rows[31].clone()), (32, 248..256));
    // Smaller batches fill the same step.
    assert_eq!(settings(&["--batch-size", "2"]).own_rows.len(), 128);
    assert_eq!(settings(&["--accumulate", "2"]).own_rows, [0..8, 8..16]);

    for (text, phrases) in [
        ("\nstep = 5", &["large.toml", "line 2", "unknown field `step`"][..]),
        ("steps = 0", &["line 1", "nonzero"]),
        ("preset = 'huge'", &["\"huge\"", "1.5b"]),
        ("data = 5", &["a path or a list of paths"]),
    ] {
        fs::write(&file, text).unwrap();
        refused(whole(command(&["--config", file.to_str().unwrap()])), phrases);
    }
}

#[test]
fn held_out_files_are_trained_on_only_if_they_are_all() {
    let desk = Desk::new();
    let [all, a, b, cache] =
        ["all", "all/a.txt", "all/b.txt", "cache"].map(|name| desk.path(name).display().to_string());
    fs::create_dir(&all).unwrap();
    fs::write(&a, "a\n").unwrap();
    fs::write(&b, "bbb\n").unwrap();
    let cases: [(&[&str], &str, _); 4] =
        [(&[&all], &b, [3, 5]), (&[&a, &b], &b, [3, 5]), (&[&a], &all, [3, 5]), (&[&a], &a, [3, 3])];
    for (data, held_out, tokens) in cases {
        let flags = [&["--cache", &cache, "--val-data", held_out, "--data"], data].concat();
        let opened = Data::open(&command(&flags).unwrap()).unwrap();
        assert_eq!(
            [opened.parts[0].training.tokens(), opened.parts[0].held_out.as_ref().unwrap().tokens()],
            tokens,
            "{flags:?}"
        );
    }
}

#[test]
fn bad_flags_are_named() {
    let novels = Data::open(&command(&[]).unwrap()).unwrap();
    assert_eq!(
        [novels.parts[0].training.tokens(), novels.parts[0].held_out.as_ref().unwrap().tokens()],
        [3_558_175 + 5, 466_854 + 1]
    );
    let settings = |flags: &[&str]| {
        whole(command(flags).and_then(|it| Settings::new(&it, &novels, &cpu(), Ranks::default())))
    };
    refused(settings(&["--width", "100"]), &["divide `width`", "100"]);
    refused(settings(&["--learning-rate", "NaN"]), &["--learning-rate is NaN"]);
    refused(settings(&["--layers", "99999999999"]), &["--layers"]);
    refused(settings(&["--batch-size", "99999999999"]), &["--batch-size"]);
    refused(
        settings(&["--preset", "125m", "--batch-size", "24"]),
        &["taken 24 at once", "the preset's 256", "--batch-size, for instance to 16"],
    );
    refused(settings(&["--accumulate", "18446744073709551615"]), &["--accumulate"]);
    refused(settings(&["--sample-bytes", "18446744073709551615"]), &["--sample-bytes", "at most"]);
    refused(settings(&["--steps", "18446744073709551615"]), &["--steps", "at most"]);
    refused(settings(&["--epochs", "1e300"]), &["--epochs", "at most"]);
    refused(settings(&["--width", "18446744073709551615"]), &["`width`"]);
    refused(settings(&["--head-size", "1000000"]), &["1000000"]);
    if cfg!(unix) {
        refused(settings(&["--width", "1000000"]), &["the model needs at least", "--width"]);
        refused(settings(&["--width", "4194304", "--layers", "1024"]), &["the model needs at least"]);
        // Terabytes, which recomputation would bring within a large machine.
        let deep = ["--batch-size", "131072", "--recompute", "false", "--width", "256", "--layers", "1000"];
        refused(settings(&deep), &["a step needs at least", "--batch-size"]);
    }
    refused(settings(&["--steps", "0"]), &["--steps"]);
    refused(settings(&["--decay-steps", "5"]), &["`decay_steps`", "wsd"]);
    refused(settings(&["--resume"]), &["--out"]);
    refused(settings(&["--resume", "--out", "no-such-run"]), &["no-such-run", "no run to resume"]);
}

#[test]
fn a_resume_needs_no_flag_and_no_tokenizer_but_names_any_that_differs() {
    let desk = Desk::new();
    let mut vocabulary: Vec<_> = (0..=255).map(|byte| format!("{} b'\\x{byte:02x}' 1\n", byte + 1)).collect();
    vocabulary.push("257 ' squared' 8\n".into());
    fs::write(desk.path("world.txt"), vocabulary.concat()).unwrap();
    let job = "--config job.toml --steps 6 --tokenizer world.txt --schedule wsd --warm-up 1 --decay-steps 3 --carry 1 \
               --learning-rate 0.012345678901234567 --seed 18446744073709551615";
    desk.run(&format!("{job} --out whole"));
    desk.run(&format!("{job} --out moved --stop-after 3"));
    fs::remove_file(desk.path("world.txt")).unwrap();
    fs::rename(desk.path("moved"), desk.path("broken")).unwrap();

    fs::write(desk.path("other.txt"), super::texts().concat()).unwrap();
    for (flags, phrases) in [
        ("--resume --width 16", &["`model.width` was 8 and is now 16"][..]),
        ("--resume --data other.txt", &["other.txt", "squares.jsonl"]),
        ("--resume --tokenizer bytes", &["the tokenizer is bytes"]),
        ("--resume --carry 2", &["carry` was 1 and is now 2"]),
        ("--config job.toml", &["holds an earlier run"]),
    ] {
        refused(failed(desk.command(&[], &format!("{flags} --out broken")).output().unwrap()), phrases);
    }
    assert!(desk.run("--resume --out broken").contains("resumed  after step 3"));
    assert_same(&desk.path("broken"), &desk.path("whole"));
    for folder in ["broken", "broken/checkpoints/step-00000006"] {
        assert_eq!(Tokenizer::load(desk.path(folder)).unwrap().encode(" squared").unwrap(), [257]);
    }
}

#[cfg(not(feature = "mpi"))]
#[test]
fn a_build_without_mpi_refuses_to_be_one_of_several() {
    let desk = Desk::new();
    let output = desk.command(&[], "--config job.toml --out run").env("OMPI_COMM_WORLD_SIZE", "2").output();
    refused(failed(output.unwrap()), &["one of 2 processes", "lacks the `mpi` feature"]);
}
