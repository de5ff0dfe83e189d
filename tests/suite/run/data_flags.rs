//! `pretrain`'s flags for what is read, and how.

use std::fs;

use serde_json::json;

use super::{
    example::corpus::Data,
    flags::{command, whole},
    process::{Desk, failed, succeeded},
};
use crate::blocks::harness::refused;

#[test]
fn files_are_excluded_and_records_skipped_also_after_a_resume() {
    let desk = Desk::new();
    let line = |answer: &str| format!("{}\n", json!({"prompt": "q", "answer": answer}));
    fs::create_dir(desk.path("all")).unwrap();
    fs::write(desk.path("all/a.jsonl"), line(&"a".repeat(99)) + "oops\n" + &line("a").repeat(9)).unwrap();
    fs::write(desk.path("all/notes.md"), "notes").unwrap();
    let run =
        |flags: &str| desk.command(&[], &format!("--config job.toml --data all {flags}")).output().unwrap();
    refused(failed(run("")), &["notes.md", "exclude it"]);
    refused(failed(run("--exclude *.md")), &["a.jsonl, line 2"]);

    let output = run("--exclude *.md --skip-bad-records --steps 2 --stop-after 1 --out run");
    let warnings = String::from_utf8_lossy(&output.stderr).into_owned();
    succeeded(output);
    for warning in ["skipped 1 bad record, such as", "skipped 1 record longer", "a.jsonl, record 1 (line 1)"]
    {
        assert!(warnings.contains(warning), "{warnings}");
    }
    desk.run("--resume --out run");
}

#[test]
fn a_file_s_name_is_not_taken_for_the_gpu_s_complaint() {
    let desk = Desk::new();
    fs::write(desk.path("out-of-memory.jsonl"), r#"{"body": "a"}"#).unwrap();
    let output = desk.command(&[], "--config job.toml --data out-of-memory.jsonl").output().unwrap();
    let error = failed(output).unwrap_err();
    assert!(error.contains("no field `text`") && !error.contains("GPU"), "{error}");
}

#[test]
fn the_template_gets_the_variables_of_the_flag() {
    let desk = Desk::new();
    let turns = json!([{"role": "user", "content": "Q"}, {"role": "assistant", "content": "A"}]);
    fs::write(desk.path("a.jsonl"), format!("{}\n", json!({"messages": turns})).repeat(2)).unwrap();
    fs::write(desk.path("a.jinja"), "\u{feff}{{ mood }}{{ messages | map(attribute='content') | join }}")
        .unwrap();
    let [data, template, cache] =
        ["a.jsonl", "a.jinja", "cache"].map(|name| desk.path(name).display().to_string());
    let open = |variables| {
        let flags = [
            "--data",
            &data,
            "--chat-template",
            &template,
            "--cache",
            &cache,
            "--chat-template-kwargs",
            variables,
        ];
        let corpus = Data::open(&command(&flags)?)?.parts.remove(0).training;
        Ok(corpus.tokenizer().decode(&corpus.read(0..corpus.tokens())))
    };
    assert_eq!(whole(open(r#"{"mood": "glad "}"#)).unwrap(), "glad QA");
    assert_eq!(whole(open(r#"{"mood": false}"#)).unwrap(), "FalseQA");
    refused(whole(open("mood=glad")), &["--chat-template-kwargs needs a JSON object"]);
}

#[test]
fn a_resume_says_what_to_do_about_swapped_or_moved_data() {
    let desk = Desk::new();
    for name in ["a.txt", "b.txt"] {
        fs::write(desk.path(name), name.repeat(200)).unwrap();
    }
    desk.run("--config job.toml --data a.txt b.txt --steps 2 --stop-after 1 --out run");
    fs::create_dir(desk.path("new")).unwrap();
    fs::rename(desk.path("a.txt"), desk.path("new/a.txt")).unwrap();
    let resume = |flags| failed(desk.command(&[], &format!("--resume --out run {flags}")).output().unwrap());
    refused(resume(""), &["cannot read --data", "a.txt has moved, keep --resume"]);
    refused(resume("--data b.txt new/a.txt"), &["--data is in another order", "had: a.txt, b.txt"]);
    resume("--data new/a.txt b.txt").unwrap();
}
