//! Chat templates, against transformers' `apply_chat_template`.

use std::{env, fs, path::PathBuf};

use burn_recurrent::data::{ChatTemplate, Message, Tokenizer};
use serde::Deserialize;

use super::{Folder, answers::records, assert_refused, read_sample, sample, world};

/// A line of what `scripts/render_chats.py` prints.
#[derive(Deserialize)]
struct Rendered {
    folder: PathBuf,
    tokenizer: PathBuf,
    cases: Vec<Case>,
}

#[derive(Deserialize)]
struct Case {
    prompt: String,
    prompt_tokens: Vec<u32>,
    whole: String,
}

#[derive(Deserialize)]
struct Conversation {
    messages: Vec<Message>,
}

fn hello() -> [Message; 1] {
    [Message::new("user", "Hello")]
}

#[test]
fn texts_and_tokens_are_those_of_transformers_before_and_after_saving() {
    let file = env::var_os("RENDERED_CHATS").map_or(sample("chat/rendered.jsonl"), PathBuf::from);
    let (lines, mut checked) = (String::from_utf8(read_sample("chat/conversations.jsonl")).unwrap(), 0);
    for line in fs::read_to_string(file).unwrap().lines() {
        let (Rendered { folder, tokenizer, cases }, saved) =
            (serde_json::from_str(line).unwrap(), Folder::new());
        let tokenizer = Tokenizer::open(tokenizer).unwrap();
        ChatTemplate::open(&folder).unwrap().unwrap().save(saved.path("model")).unwrap();
        for folder in [folder, saved.path("model")] {
            let template = ChatTemplate::open(&folder).unwrap().unwrap();
            for (line, case) in lines.lines().zip(&cases) {
                let Conversation { messages } = serde_json::from_str(line).unwrap();
                let asked = &messages[..messages.len() - 1];
                assert_eq!(template.render(asked, true).unwrap(), case.prompt, "{folder:?}");
                assert_eq!(
                    template.encode(&tokenizer, asked, true).unwrap(),
                    case.prompt_tokens,
                    "{folder:?}"
                );

                // A record also has tools, their calls and reasoning.
                let config =
                    saved.config([saved.write("one.jsonl", line)]).with_chat_template(template.clone());
                let last = records(&config.open(&Tokenizer::bytes()).unwrap()).pop().unwrap();
                assert_eq!(last.replace(['«', '»'], ""), case.whole, "{folder:?}");
                checked += 1;
            }
        }
    }
    assert!(checked >= 6);
}

#[test]
fn a_folder_may_have_no_template_or_an_older_one() {
    let folder = Folder::new();
    let open = || ChatTemplate::open(folder.path("model"));
    assert_refused(open(), &["model"]);
    folder.write("model/tokenizer_config.json", r#"{"eos_token": "E", "chat_template": null}"#);
    assert!(open().unwrap().is_none());
    folder.write("model/special_tokens_map.json", r#"{"bos_token": {"content": "B"}}"#);
    folder.write(
        "model/chat_template.json",
        r#"{"chat_template": "{{ bos_token }}{{ mood }}{{ eos_token }}"}"#,
    );
    let template = open().unwrap().unwrap();
    assert_eq!(template.render(&hello(), false).unwrap(), "BE");
    assert_eq!(template.with_variable("mood", true).render(&hello(), false).unwrap(), "BTrueE");

    folder.write("model/tokenizer_config.json", r#"{"chat_template": [{"name": "rag", "template": ""}]}"#);
    assert_refused(open(), &["tokenizer_config.json", "one named `default`"]);
    folder.write("model/chat_template.jinja", "fine\n{% if %}");
    assert_refused(open(), &["chat_template.jinja", "not valid Jinja", ":2"]);
}

#[test]
fn a_template_can_write_an_end_token_that_has_no_name() {
    let template = ChatTemplate::new("<|rwkv_tokenizer_end_of_text|>a{{ eos_token }}").unwrap();
    assert_eq!(template.encode(&world(), &hello(), false).unwrap(), [0, 98, 0]);
    assert_eq!(template.encode(&Tokenizer::bytes(), &hello(), false).unwrap(), [255, 97, 255]);
}

#[test]
fn a_template_is_bounded_and_reads_no_file() {
    let doubled = |value: &str, last: &str| {
        format!(
            "{{% set it = namespace(x='ab') %}}{{% for _ in range(60) %}}{{% set it.x = {value} %}}\
             {{% endfor %}}{{{{ {last} }}}}"
        )
    };
    let endless = "{% for _ in range(99999) %}{% for _ in range(99999) %}{% endfor %}{% endfor %}";
    for (source, cause) in [
        (endless.to_owned(), "too much time or memory"),
        (doubled("it.x + it.x", "it.x"), "too much time or memory"),
        (doubled("[it.x, it.x]", "it.x | tojson"), "too much time or memory"),
        ("{% macro again() %}{{ again() }}{% endmacro %}{{ again() }}".into(), "recursion"),
        ("{% include 'Cargo.toml' %}".into(), "Cargo.toml"),
        ("{{ raise_exception('No ' ~ messages[0].role) }}".into(), "No user"),
        ("{{ strftime_now('%Y') }}".into(), "strftime_now"),
    ] {
        assert_refused(ChatTemplate::new(&source).unwrap().render(&hello(), true), &["chat template", cause]);
    }
}
