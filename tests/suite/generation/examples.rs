//! The `generate` and `evaluate` examples, from their command lines.

#[path = "../../../examples/evaluate/main.rs"]
mod evaluate;
#[path = "../../../examples/generate/main.rs"]
mod generate;

use std::{f64::consts::LN_2, fs, path::Path};

use burn_recurrent::{checkpoints, data::Tokenizer};
use clap::Parser;
use serde_json::Value;
use tempfile::TempDir;

use super::bigram;
use crate::blocks::harness::refused;

/// The model finds each of these bytes likely after the one before it. After any other, all are even.
const CHAIN: &[u8] = b":\xc3\xa9\x1b;z\xff";
const LIKELY: f64 = 30.0;
const TEMPLATE: &str = "{% for m in messages %}{{ m.role[0] }}:{{ m.content }};{% endfor %}\
                        {% if add_generation_prompt %}a:{% endif %}";

struct Desk(TempDir);

impl Desk {
    fn new() -> Self {
        let folder = tempfile::tempdir().unwrap();
        let follows = |last, next| CHAIN.windows(2).any(|pair| pair == [last as u8, next as u8]);
        checkpoints::save(&bigram(256, |last, next| LIKELY * f64::from(follows(last, next))), &folder)
            .unwrap();
        Tokenizer::bytes().save(&folder).unwrap();
        Self(folder)
    }

    fn write(&self, name: &str, text: &str) -> String {
        let path = self.0.path().join(name);
        fs::write(&path, text).unwrap();
        path.display().to_string()
    }

    fn command<C: Parser>(&self, flags: &[&str]) -> anyhow::Result<C> {
        let line =
            ["example", "--device", "cpu", "--model"].map(Path::new).into_iter().chain([self.0.path()]);
        Ok(C::try_parse_from(line.chain(flags.iter().map(Path::new)))?)
    }

    fn generate(&self, flags: &[&str], is_terminal: bool) -> anyhow::Result<String> {
        let mut out = Vec::new();
        generate::generate(&self.command(flags)?, &mut out, is_terminal)?;
        Ok(String::from_utf8(out)?)
    }

    fn evaluate(&self, flags: &[&str]) -> anyhow::Result<Value> {
        let (mut out, cache) = (Vec::new(), self.0.path().join("cache").display().to_string());
        evaluate::evaluate(&self.command(&[flags, &["--json", "--cache", &cache]].concat())?, &mut out)?;
        Ok(serde_json::from_slice(&out)?)
    }
}

#[test]
fn generate_prints_each_text_to_its_end() {
    let desk = Desk::new();
    let text = |flags: &[&str]| desk.generate(flags, false).unwrap();
    assert_eq!(text(&["--prompt", "- so:"]), "- so:é\x1b;z\n");
    assert_eq!(desk.generate(&["--prompt", ":"], true).unwrap(), ":é\u{fffd};z\n");
    assert_eq!(text(&["--prompt", ":", "--max-tokens", "2"]), ":é\n");
    assert_eq!(
        text(&["--prompt", "a:", "--prompt", "z", "--prompt", "né"]),
        "a:é\x1b;z\n---\nz\n---\nné\x1b;z\n"
    );
    assert_eq!(text(&["--prompt-file", &desk.write("prompt.txt", "one\ntwo;")]), "one\ntwo;z\n");

    let random = |flags: &[&str]| text(&[flags, &["--prompt", "", "--max-tokens", "9"]].concat());
    let [five, six] = ["5", "6"].map(|seed| random(&["--seed", seed]));
    assert_ne!(five, six);
    assert_eq!(random(&["--seed", "5", "--samples", "2"]), format!("{five}---\n{six}"));
    for flags in [["--top-k", "1"], ["--top-p", "0.001"], ["--temperature", "0"]] {
        assert_eq!(random(&flags), "\0".repeat(9) + "\n");
    }

    desk.write("generation_config.json", r#"{"eos_token_id": [7, 27]}"#);
    assert_eq!(text(&["--prompt", ":"]), ":é\n");
}

#[test]
fn a_chat_prints_only_the_answer() {
    let (desk, flags) = (Desk::new(), ["--chat", "--system", "Be brief", "--prompt", "z"]);
    refused(desk.generate(&flags, false), &["--chat needs a chat template"]);
    let named = desk.write("named.jinja", TEMPLATE);
    assert_eq!(
        desk.generate(&[&flags[..], &["--chat-template", &named]].concat(), false).unwrap(),
        "é\x1b\n"
    );
    desk.write("chat_template.jinja", TEMPLATE);
    assert_eq!(desk.generate(&flags, false).unwrap(), "é\x1b\n");
}

#[test]
fn generate_times_made_up_prompts() {
    let lines =
        Desk::new().generate(&["--time", "3", "600", "--max-tokens", "5", "--samples", "2"], false).unwrap();
    let lines = Vec::from_iter(lines.lines().map(|line| serde_json::from_str::<Value>(line).unwrap()));
    assert_eq!(Vec::from_iter(lines.iter().map(|line| &line["prompt_tokens"])), [3, 600]);
    assert!(lines.iter().all(|line| line["batch"] == 2 && line["tokens_per_s"].as_f64().unwrap() > 0.0));
}

#[test]
fn bad_flags_are_named() {
    let desk = Desk::new();
    for (flags, word) in [
        (&[][..], "--prompt"),
        (&["--prompt", "a", "--temperature", "-1"], "temperature"),
        (&["--prompt", "a", "--system", "b"], "--chat"),
        (&["--prompt", "a", "--tokenizer", "/nowhere/tokenizer.json"], "--tokenizer"),
        (&["--prompt", "a", "--state", "/nowhere/state.pth"], "--state"),
        (&["--prompt-file", "/nowhere/prompt.txt"], "--prompt-file"),
        (&["--time", "5", "--max-tokens", "1"], "--max-tokens"),
    ] {
        refused(desk.generate(flags, false), &[word]);
    }
    refused(desk.evaluate(&["--data", "/nowhere/text.txt"]), &["--data"]);
}

/// A token that follows the chain costs nothing, and one after a byte outside it costs 8 bits.
#[test]
fn evaluate_counts_texts_whole_and_answers_alone() {
    let desk = Desk::new();
    desk.write("chat_template.jinja", TEMPLATE);
    let chat =
        r#"{"messages": [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "é\u001b"}]}"#;
    for (records, flags, [tokens, bytes, bits]) in [
        (r#"{"text": "ab;z"}"#, &[][..], [5.0, 4.0, 24.0]),
        (r#"{"q": "Why", "a": "b;z"}"#, &["--prompt-field", "q", "--answer-field", "a"], [4.0, 3.0, 16.0]),
        (chat, &[], [4.0, 4.0, 0.0]),
    ] {
        let data = desk.write(&format!("{bits}.jsonl"), &format!("{records}\n").repeat(3));
        for batch in ["2", "1024"] {
            let got = desk.evaluate(&[&["--data", &data, "--batch-tokens", batch], flags].concat()).unwrap();
            let want = [3.0 * tokens, 3.0 * bytes, bits * LN_2 / tokens, bits / bytes];
            for (name, want) in ["tokens", "bytes", "loss", "bits_per_byte"].into_iter().zip(want) {
                assert!((got[name].as_f64().unwrap() - want).abs() < 1e-5, "{name} of {records} in {got}");
            }
        }
    }
}
