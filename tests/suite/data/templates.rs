//! Templates and tokenizer files mean what they do to transformers, and a hostile template is soon refused.

use std::collections::BTreeMap;

use burn_recurrent::data::{ChatTemplate, DataError, Message, Tokenizer};
use serde::Deserialize;
use serde_json::{Value, json};

use super::{Folder, answers::records, assert_refused, novel, read_sample, sample};

/// A line of what `scripts/tokenize_folders.py` prints.
#[derive(Deserialize)]
struct Tokenized {
    sample: String,
    files: BTreeMap<String, Value>,
    template: String,
    message: String,
    text: String,
    tokens: Vec<u32>,
    end_token: u32,
}

fn render(source: &str) -> Result<String, DataError> {
    ChatTemplate::new(source)?.render(&[Message::new("user", "Hello")], true)
}

#[test]
fn all_that_a_folder_s_tokenizer_files_say_holds_before_and_after_saving() {
    let lines = String::from_utf8(read_sample("folders.jsonl")).unwrap();
    assert_eq!(lines.lines().count(), 12);
    for line in lines.lines() {
        let (case, folder): (Tokenized, _) = (serde_json::from_str(line).unwrap(), Folder::new());
        folder.write("model/tokenizer.json", read_sample(&case.sample));
        folder.write("model/chat_template.jinja", &case.template);
        case.files
            .iter()
            .for_each(|(name, json)| drop(folder.write(&format!("model/{name}"), json.to_string())));
        for place in ["model", "saved"].map(|name| folder.path(name)) {
            let (tokenizer, template) =
                (Tokenizer::open(&place).unwrap(), ChatTemplate::open(&place).unwrap().unwrap());
            let messages = [Message::new("user", &case.message)];
            assert_eq!(template.render(&messages, false).unwrap(), case.text, "{line}");
            assert_eq!(template.encode(&tokenizer, &messages, false).unwrap(), case.tokens, "{line}");
            assert_eq!(tokenizer.end_token(), case.end_token, "{line}");
            tokenizer.save(folder.path("saved")).and(template.save(folder.path("saved"))).unwrap();
        }
    }
}

#[test]
fn a_conversation_with_tools_takes_the_template_for_them() {
    let folder = Folder::new();
    let named =
        |name| json!({"name": name, "template": format!("\n{name}{{{{ 'x' * messages | length }}}}\n")});
    folder.write(
        "model/tokenizer_config.json",
        json!({"chat_template": [named("tool_use"), named("default")]}).to_string(),
    );
    ChatTemplate::open(folder.path("model")).unwrap().unwrap().save(folder.path("saved")).unwrap();
    let messages = json!([{"role": "user", "content": "Q"}, {"role": "assistant", "content": "A"}]);
    let file = format!("{}\n{}", json!({"messages": messages}), json!({"messages": messages, "tools": [{}]}));
    let config = folder.config([folder.write("a.jsonl", file)]);
    for place in ["model", "saved"] {
        let config = config.clone().with_chat_template(ChatTemplate::open(folder.path(place)).unwrap());
        assert_eq!(records(&config.open(&Tokenizer::bytes()).unwrap()), ["\ndefaultx«x»", "\ntool_usex«x»"]);
    }
}

/// The expected texts are Python's `repr`.
#[test]
fn numbers_print_as_python_s_do() {
    let source = "{% for m in messages %}{{ m.content }}{% if m.n is number %}{{ m.n }} {{ m.n | string }} {{ '' ~ m.n }} \
                  {{ [m.n] }} {{ [m.n] | join }} {{ m.n | tojson }}{% endif %}{% endfor %}";
    let (folder, template) = (Folder::new(), ChatTemplate::new(source).unwrap());
    for (written, n) in [
        ("1e-07", "1e-07"),
        ("-0.000015", "-1.5e-05"),
        ("0.0001", "0.0001"),
        ("1E16", "1e+16"),
        ("1e15", "1000000000000000.0"),
        ("0.0", "0.0"),
        ("0.9412345678901237", "0.9412345678901237"),
        ("123456789012345678901", "123456789012345678901"),
    ] {
        let record = format!(
            r#"{{"messages": [{{"role": "user", "content": "Q"}}, {{"role": "assistant", "content": "A", "n": {written}}}]}}"#
        );
        let config = folder.config([folder.write("a.jsonl", record)]).with_chat_template(template.clone());
        assert_eq!(
            records(&config.open(&Tokenizer::bytes()).unwrap()),
            [format!("Q«A{n} {n} {n} [{n}] {n} {n}$»")]
        );
    }
    assert_eq!(render("{{ 1e-7 }} {{ (1 / 100000) | string }}").unwrap(), "1e-07 1e-05");
}

#[test]
fn the_bounds_change_nothing_that_a_template_writes() {
    for (source, text) in [
        (
            "{% set a, b = 1, [2] %}{% for x, (y, z) in [(a, (b, {'k': ()}))] %}{{ x }}{{ y }}{{ z }}{% endfor %}",
            "1[2]{'k': ()}",
        ),
        (
            "{{ [1, 2][1] }}{{ (1 + 2) * 3 }}{{ -[4][0] }}{{ 1 not in (2, 3) }}{{ 'ab'[0] }}{{ dict(a=1).a }}",
            "29-4Truea1",
        ),
        ("{% set n = namespace(x=[]) %}{% set n.x = n.x + [(1, 2)] if true else 0 -%} {{ n.x }}", "[(1, 2)]"),
        ("{% for i in 'abc' %}{% set x = loop.cycle(1, [2]) %}{{ x }}{% endfor %}", "1[2]1"),
        (
            "{{ '12345678901 {:>3}{x:.1f}'.format('a', x=2.0) }}{{ '%2s' | format('b') }}",
            "12345678901   a2.0 b",
        ),
        ("{% set x | upper %}a{% endset %}{% set y %}b{% endset %}{{ x }}{{ y }}", "Ab"),
        (
            "{% raw %}{{ [1] }}{% endraw %}{# {{ ' #}{{ '}}[\\'' }}{{ {'a': {'b': 1}}}}{ [",
            "{{ [1] }}}}['{'a': {'b': 1}}{ [",
        ),
        (
            "{% macro m(a, b=[1]) %}{{ a }}{{ b }}{% endmacro %}{{ m((2,)) }}{{ '{% generation %}' }}",
            "(2,)[1]{% generation %}",
        ),
    ] {
        assert_eq!(render(source).unwrap(), text);
    }
}

#[test]
fn a_hostile_template_is_refused() {
    let looped = |times: usize, value: &str, last: &str| {
        format!(
            "{{% set n = namespace(x=[1], y=[1]) %}}{{% for a in range({times}) %}}{{% for b in range(60) %}}\
             {{% set n.x = {value} %}}{{% set n.y = {} %}}{{% endfor %}}{{% endfor %}}{{{{ {last} }}}}",
            value.replace("n.x", "n.y")
        )
    };
    let recursive = |value: &str| {
        format!(
            "{{% macro m(x, n) %}}{{{{ m({value}, n - 1) if n else x ~ '' }}}}{{% endmacro %}}{{{{ m(1, 40) }}}}"
        )
    };
    let costly = "too much time or memory";
    for (source, cause) in [
        (looped(1, "n", "n"), "a namespace cannot be stored"),
        (looped(1, "{'a': [n]}", "n"), "a namespace cannot be stored"),
        (looped(2500, "[n.x]", "n.x"), "nests deeper than the limit"),
        (looped(2500, "n.x | batch(1)", "n.x"), "nests deeper than the limit"),
        (looped(1, "[n.x, n.x]", "n.x == n.y"), costly),
        ("{% set x = 1 %}".to_owned() + &"{% set x = x, x %}".repeat(60) + "{{ x in [x] }}", costly),
        (recursive("(x, x)"), costly),
        (recursive("dict(a=x, b=x)"), costly),
        ("{{ '{:>1000000000000}'.format('a') }}".into(), costly),
        ("{{ '{:}>1000000000000}'.format('a') }}".into(), costly),
        ("{{ '{x:01000000000000,.2f}'.format(x=1.5) }}".into(), costly),
        ("{{ '{:.1000000000000f}'.format(1.5) }}".into(), costly),
        ("{{ ('{0}' * 999999).format('a' * 999999) }}".into(), costly),
        ("{{ ('%(x)s' * 999999) | format(x='a' * 999999) }}".into(), costly),
        ("{{ '%1000000000000s' | format('a') }}".into(), costly),
        ("{{ 'a\\nb' | indent(1000000000000) }}".into(), costly),
        ("{% for i in [1] %}{{ loop.cycle() }}{% endfor %}".into(), "at least one item"),
        ("{% for i in [1] %}{{ (loop.cycle)(*[]) }}{% endfor %}".into(), "at least one item"),
        ("{{ [[[1] * 999] * 999] * 999 }}".into(), costly),
        ("{% if a %}".to_owned() + &"{% elif a %}".repeat(8000) + "{% endif %}", "8000 `elif`s"),
        (format!("{{{{ 1{} }}}}", " + a".repeat(50_000)), "a tag past the limit"),
        (format!("{{{{ {}1", "-".repeat(50_000)), "a tag past the limit"),
        ("{% if a %}".repeat(20_000), "recursion"),
        ("a".repeat(1 << 20), "past the limit of 512 KiB"),
    ] {
        assert_refused(render(&source), &["chat template", cause]);
    }
    let longest = format!(
        "{{% if a %}}{}{{% else %}}{{{{ {}1 }}}}{{% endif %}}",
        "{% elif a %}".repeat(1000),
        "- ".repeat(1998)
    );
    assert_eq!(render(&longest).unwrap(), "1");
}

#[test]
fn a_long_answer_gets_the_tokens_that_it_would_in_one_piece() {
    let (folder, tokenizer) = (Folder::new(), Tokenizer::open(sample("byte-level.json")).unwrap());
    let answer = novel() + &novel()[..100_000];
    let file = folder.write("a.jsonl", json!({"prompt": "Go:", "answer": answer}).to_string());
    let corpus = folder.config([file]).open(&tokenizer).unwrap();
    assert!(corpus.read(1..corpus.tokens() - 1) == tokenizer.encode(&format!("Go:{answer}")).unwrap());
}

/// A run that saved the file alone must still resume when its source is named again.
#[test]
fn a_tokenizer_is_recognised_without_the_files_beside_it() {
    let (folder, bare) = (Folder::new(), Tokenizer::open(sample("byte-level.json")).unwrap());
    let [padded, masked] = ["<pad>", "<mask>"].map(|token| {
        folder.write("tokenizer_config.json", json!({"pad_token": token}).to_string());
        Tokenizer::open(folder.write("tokenizer.json", read_sample("byte-level.json"))).unwrap()
    });
    assert_ne!(padded.fingerprint(), bare.fingerprint());
    assert!(bare.has_tokens_of(&padded) && padded.has_tokens_of(&bare) && !padded.has_tokens_of(&masked));
}
