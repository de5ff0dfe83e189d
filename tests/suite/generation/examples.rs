//! The `generate` and `evaluate` examples, from their command lines.

#[path = "../../../examples/evaluate/main.rs"]
mod evaluate;
#[path = "../../../examples/generate/main.rs"]
mod generate;

use std::{f64::consts::LN_2, fs, path::Path};

use burn::tensor::{DType, Device};
use burn_recurrent::{
    checkpoints,
    data::{ChatTemplate, Message, Tokenizer},
    generation::{GenerationConfig, PrefixCache, Prompt, SpecialTokens},
};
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

    fn generate(&self, flags: &[&str]) -> anyhow::Result<String> {
        generated(self.0.path(), flags)
    }

    fn evaluate(&self, data: &str, flags: &[&str]) -> anyhow::Result<Value> {
        evaluated(self.0.path(), data.as_ref(), flags)
    }
}

fn command<C: Parser>(model: &Path, flags: &[&str]) -> anyhow::Result<C> {
    let line = ["example", "--device", "cpu", "--model"].map(Path::new).into_iter().chain([model]);
    Ok(C::try_parse_from(line.chain(flags.iter().map(Path::new)))?)
}

/// What `generate` writes to a file.
pub fn generated(model: &Path, flags: &[&str]) -> anyhow::Result<String> {
    answered(model, flags, "")
}

fn answered(model: &Path, flags: &[&str], input: &str) -> anyhow::Result<String> {
    let mut out = Vec::new();
    generate::generate(&command(model, flags)?, input.as_bytes(), &mut out).map_err(with_causes)?;
    Ok(String::from_utf8(out)?)
}

/// What `evaluate --json` prints.
pub fn evaluated(model: &Path, data: &Path, flags: &[&str]) -> anyhow::Result<Value> {
    Ok(serde_json::from_str(&evaluation(
        model,
        &[flags, &["--json", "--data", data.to_str().unwrap()]].concat(),
    )?)?)
}

/// What `evaluate` prints.
pub fn evaluation(model: &Path, flags: &[&str]) -> anyhow::Result<String> {
    let (mut out, cache) = (Vec::new(), tempfile::tempdir()?);
    let own = ["--cache", cache.path().to_str().unwrap()];
    evaluate::evaluate(&command(model, &[flags, &own].concat())?, &mut out).map_err(with_causes)?;
    Ok(String::from_utf8(out)?)
}

fn with_causes(error: anyhow::Error) -> anyhow::Error {
    anyhow::anyhow!("{error:#}")
}

#[test]
fn generate_prints_each_text_to_its_end() {
    let desk = Desk::new();
    let text = |flags: &[&str]| desk.generate(flags).unwrap();
    assert_eq!(text(&["--prompt", "- so:"]), "- so:é\x1b;z\n");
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
    refused(desk.generate(&flags), &["--chat needs a chat template"]);
    let named = desk.write("named.jinja", TEMPLATE);
    assert_eq!(desk.generate(&[&flags[..], &["--chat-template", &named]].concat()).unwrap(), "é\x1b\n");
    desk.write("chat_template.jinja", TEMPLATE);
    assert_eq!(desk.generate(&flags).unwrap(), "é\x1b\n");
}

#[test]
fn a_text_ends_before_the_first_stop_string() {
    let text = |flags: &[&str]| Desk::new().generate(&[&["--prompt", ":"], flags].concat()).unwrap();
    assert_eq!(text(&["--stop", "z", "--stop", "\x1b;"]), ":é\n");
    assert_eq!(text(&["--stop", "\x1b;x"]), ":é\x1b;z\n");
}

#[test]
fn the_models_sampling_settings_apply_unless_a_flag_is_given() {
    let desk = Desk::new();
    let text =
        |flags: &[&str]| desk.generate(&[flags, &["--prompt", "", "--max-tokens", "9"]].concat()).unwrap();
    let (random, greedy) = (text(&[]), "\0".repeat(9) + "\n");
    assert_ne!(random, greedy);
    for (settings, flags) in [
        (r#"{"do_sample": false, "temperature": 0.5}"#, ["--temperature", "0.8"]),
        (r#"{"top_k": 1}"#, ["--top-k", "256"]),
        (r#"{"top_p": 0.001, "top_k": 0, "temperature": null}"#, ["--top-p", "1"]),
    ] {
        desk.write("generation_config.json", settings);
        assert_eq!([&text(&[]), &text(&flags)], [&greedy, &random], "{settings}");
    }
    for settings in [r#"{"top_p": 7}"#, r#"{"top_p": "high"}"#] {
        desk.write("generation_config.json", settings);
        refused(desk.generate(&["--prompt", "a"]), &["generation_config.json", "`top_p`"]);
    }
}

#[test]
fn the_repetition_penalty_counts_the_prompt_and_the_new_tokens() {
    let folder = tempfile::tempdir().unwrap();
    let logit = |next| [4.0, 3.0, 2.5, -1.0, -1.5].get((next as u8).wrapping_sub(b'a') as usize).copied();
    checkpoints::save(&bigram(256, |_, next| logit(next).unwrap_or(-50.0)), &folder).unwrap();
    Tokenizer::bytes().save(&folder).unwrap();
    let text = |flags: &[&str]| {
        generated(
            folder.path(),
            &[flags, &["--prompt", "b", "--temperature", "0", "--max-tokens", "4"]].concat(),
        )
        .unwrap()
    };
    assert_eq!(text(&[]), "baaaa\n");
    assert_eq!(text(&["--repetition-penalty", "2"]), "bacaa\n");
    fs::write(folder.path().join("generation_config.json"), r#"{"repetition_penalty": 2}"#).unwrap();
    assert_eq!(text(&[]), "bacaa\n");
}

/// The second template rewrites earlier turns, so that no state can be kept.
#[test]
fn a_conversation_answers_as_if_each_turn_read_it_all() {
    let folder = tempfile::tempdir().unwrap();
    let model =
        crate::models::with_random_weights(&super::with_attention(256, 8), &Device::flex(), DType::F32);
    checkpoints::save(&model, &folder).unwrap();
    let tokenizer = Tokenizer::bytes();
    tokenizer.save(&folder).unwrap();
    for source in [TEMPLATE.to_owned(), format!("{{{{ messages | length }}}}{TEMPLATE}")] {
        fs::write(folder.path().join("chat_template.jinja"), source).unwrap();
        let template = ChatTemplate::open(&folder).unwrap().unwrap();
        let special = SpecialTokens::open(&folder, &model, &tokenizer)
            .unwrap()
            .for_chat(&template, &tokenizer)
            .unwrap();
        let config = GenerationConfig::new(6)
            .with_tokenizer(&tokenizer)
            .with_temperature(0.0)
            .with_repetition_penalty(1.5);
        let (mut messages, mut want) = (vec![Message::new("system", "Hush")], String::new());
        for line in ["one", "and two", "three"] {
            messages.push(Message::new("user", line));
            let prompt = Prompt::new(template.encode(&tokenizer, &messages, true).unwrap());
            let tokens = config.start(&model, [prompt]).unwrap().into_sequences().unwrap().remove(0);
            let (mut decoder, mut reply) = (tokenizer.decoder(), special.reply());
            let text =
                String::from_iter(tokens.into_iter().map(|token| decoder.push(token))) + &decoder.finish();
            let answer = reply.push(&text) + &reply.finish();
            want += &format!("{answer}\n");
            messages.push(Message::new("assistant", answer));
        }
        let flags = [
            "--chat",
            "--system",
            "Hush",
            "--max-tokens",
            "6",
            "--temperature",
            "0",
            "--repetition-penalty",
            "1.5",
        ];
        assert_eq!(answered(folder.path(), &flags, "\u{feff}one\r\n\nand two\nthree").unwrap(), want);
    }
    refused(answered(folder.path(), &["--chat", "--samples", "2"], ""), &["--samples needs a prompt"]);
}

#[test]
fn a_prefix_cache_reads_only_what_is_new() {
    let mut cache = PrefixCache::new(&bigram(9, |_, _| 0.0));
    cache.prompt(&[1, 2, 3, 4], 3).unwrap();
    assert_eq!([&[1, 2, 3, 5][..], &[1, 2, 3], &[1, 7, 3, 5]].map(|tokens| cache.known(tokens)), [3, 0, 0]);
    cache.prompt(&[6, 7], 5).unwrap();
    assert_eq!(cache.known(&[6, 8]), 1);
    refused(cache.prompt(&[6, 9], 1), &["has token 9"]);
    refused(cache.prompt(&[], 0), &["has no token"]);
}

#[test]
fn generate_times_made_up_prompts() {
    let lines = Desk::new().generate(&["--time", "3", "600", "--max-tokens", "5", "--samples", "2"]).unwrap();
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
        (&["--prompt", "a", "--samples", "1000000000"], "--samples"),
        (&["--prompt", "a", "--prompt", "b", "--samples", "18446744073709551615"], "--samples"),
        (&["--time", "5", "--samples", "1000000000"], "--samples"),
        (&["--time", "5", "18446744073709551615"], "--time"),
    ] {
        refused(desk.generate(flags), &[word]);
    }
    refused(desk.evaluate("/nowhere/text.txt", &[]), &["--data"]);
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
            let got = desk.evaluate(&data, &[&["--batch-tokens", batch], flags].concat()).unwrap();
            let want = [3.0 * tokens, 3.0 * bytes, bits * LN_2 / tokens, bits / bytes];
            for (name, want) in ["tokens", "bytes", "loss", "bits_per_byte"].into_iter().zip(want) {
                assert!((got[name].as_f64().unwrap() - want).abs() < 1e-5, "{name} of {records} in {got}");
            }
        }
    }
}

#[test]
fn a_prompt_file_is_decoded_as_data_is() {
    let desk = Desk::new();
    let prompt = desk.write("prompt.txt", "\u{feff}so\r\nz");
    assert_eq!(desk.generate(&["--prompt-file", &prompt]).unwrap(), "so\nz\n");
}

#[test]
fn a_hostile_template_does_not_stop_the_evaluation_of_plain_text() {
    let desk = Desk::new();
    let text = desk.write("a.txt", "ab\n");
    let want = desk.evaluate(&text, &[]).unwrap();
    desk.write("chat_template.jinja", &format!("{{% if a %}}{}{{% endif %}}", "{% elif a %}".repeat(8000)));
    assert_eq!(desk.evaluate(&text, &[]).unwrap(), want);
}
