//! A field that changes an example is used or refused by name, in JSON Lines and in a table alike.

use burn_recurrent::data::{ChatTemplate, Corpus, CorpusConfig, DataError, Tokenizer};
use serde_json::{Value, json};

use super::{Folder, answers::records, assert_refused, byte_tokens, sample, tokens};

const TURNS: &str = "{% for m in messages %}{{ m.role[0] }}:{{ m.content }};{% endfor %}\
                     {% if add_generation_prompt %}a:{% endif %}";

/// Opens the records as JSON Lines, and as a table with the last one's fields.
fn twins(all: &[Value], configure: impl Fn(CorpusConfig) -> CorpusConfig) -> [Result<Corpus, DataError>; 2] {
    let names = Vec::from_iter(all.last().unwrap().as_object().unwrap().keys());
    let cell = |value: &Value| match value {
        Value::Null => String::new(),
        Value::String(text) => text.clone(),
        other => other.to_string(),
    };
    let mut table = csv::Writer::from_writer(Vec::new());
    table.write_record(&names).unwrap();
    all.iter().for_each(|record| table.write_record(names.iter().map(|name| cell(&record[name]))).unwrap());
    let lines = String::from_iter(all.iter().map(|record| format!("{record}\n")));
    let folder = Folder::new();
    [folder.write("a.jsonl", lines), folder.write("a.csv", table.into_inner().unwrap())].map(|path| {
        let config = folder.config([path]).with_chat_template(ChatTemplate::new(TURNS).unwrap());
        configure(config).open(&Tokenizer::bytes())
    })
}

#[track_caller]
fn assert_learnt(all: &[Value], want: &str) {
    for corpus in twins(all, |config| config) {
        assert_eq!(records(&corpus.unwrap()).join("|"), want, "{all:?}");
    }
}

#[track_caller]
fn assert_both_refused(all: &[Value], parts: &[&str]) {
    for corpus in twins(all, |config| config) {
        assert_refused(corpus, parts);
    }
}

fn user(content: &str) -> Value {
    json!({"role": "user", "content": content})
}

fn assistant(content: impl Into<Value>) -> Value {
    json!({"role": "assistant", "content": content.into()})
}

#[test]
fn messages_in_a_cell_are_parsed_and_other_json_is_text() {
    assert_learnt(&[json!({"prompt": [user("Q")], "completion": [assistant("A")]})], "u:Q;a:«A;»");
    assert_learnt(&[json!({"prompt": [user("Q")], "completion": "A"})], "u:Q;a:«A;»");
    assert_learnt(&[json!({"prompt": "Q", "completion": [assistant("A")]})], "u:Q;a:«A;»");
    let printed = json!({"prompt": "[{'role': 'user', 'content': 'Q'}]", "completion": "A"});
    assert_both_refused(&[printed], &["`prompt`", "not valid JSON", "json.dumps"]);
    for answer in
        [json!([{"role": "cook"}]), json!({"from": "a", "value": 1}), json!([user("Q"), assistant("A")])]
    {
        assert_learnt(&[json!({"prompt": "Q", "answer": answer.to_string()})], &format!("$Q«{answer}$»"));
    }
}

#[test]
fn an_answer_to_avoid_is_refused_or_skipped() {
    for field in ["label", "kto_tag", "weight"] {
        for no in [json!(false), json!(0), json!(0.0), json!("False"), json!("FALSE"), json!("0")] {
            let all = [("B", no.clone()), ("A", json!("True"))]
                .map(|(answer, mark)| json!({"prompt": "Q", "completion": answer, field: mark}));
            assert_both_refused(&all, &[&format!("has `{field}`"), "--skip-bad-records"]);
            for corpus in twins(&all, |config| config.with_skip_bad_records(true)) {
                assert_eq!(records(&corpus.unwrap()), ["$Q«A$»"]);
            }
            assert_both_refused(&[json!({"messages": [user("Q"), assistant("B")], field: no})], &[field]);
        }
    }
    for (field, mark) in [("training", json!(false)), ("masked", json!(true)), ("loss_mask", json!(0))] {
        let marked = json!({"role": "assistant", "content": "B", "weight": 1, field: mark});
        assert_learnt(
            &[json!({"messages": [user("Q"), marked, user("R"), assistant("A")]})],
            "u:Q;a:B;u:R;a:«A;»",
        );
    }
}

#[test]
fn a_weighted_answer_is_refused() {
    for (field, value) in [("weight", json!(0.5)), ("sample_weight", json!(2)), ("loss_mask", json!([0, 1]))]
    {
        let record = json!({"prompt": "Q", "completion": "A", field: value});
        assert_both_refused(&[record], &[&format!("has `{field}`"), "0 or 1"]);
    }
}

#[test]
fn metadata_changes_nothing() {
    let classes = [0, 2].map(|class| json!({"prompt": "Q", "answer": "A", "label": class, "weight": 1.0}));
    assert_learnt(&classes, "$Q«A$»|$Q«A$»");
    for (field, value) in [
        ("response", json!("A")),
        ("chosen", json!([user("Q"), assistant("A")])),
        ("history", json!("edited twice")),
        ("history", json!([["Q", "A"]])),
        ("instructions", json!(["be brief"])),
        ("instructions", json!("Q")),
        ("label", json!("maths")),
        ("_system", json!("linux")),
    ] {
        assert_learnt(&[json!({"messages": [user("Q"), assistant("A")], field: value})], "u:Q;a:«A;»");
    }
}

#[test]
fn fields_beside_messages_are_used() {
    let open = [user("Q"), assistant("B"), user("R")];
    for (field, answer) in [
        ("response", json!("A")),
        ("completion", json!([assistant("A")])),
        ("chosen", json!({"from": "gpt", "value": "A"})),
    ] {
        assert_learnt(&[json!({"messages": open, field: answer})], "u:Q;a:«B;»u:R;a:«A;»");
    }
    assert_both_refused(
        &[json!({"messages": [user("Q")], "chosen": [user("Q"), assistant("A")]})],
        &["`chosen`"],
    );
    let messages = [user("R"), assistant("A")];
    assert_learnt(
        &[json!({"messages": messages, "history": [["Q", "B"]], "system": "S"})],
        "s:S;u:Q;a:B;u:R;a:«A;»",
    );
    assert_learnt(
        &[json!({"instruction": "Q", "output": "A", "history": [["Q", "A"]]})],
        "u:Q;a:A;u:Q;a:«A;»",
    );
    for field in ["System", "System Prompt", "system_message", "systemInstruction", "instructions"] {
        assert_learnt(&[json!({"messages": messages, field: "S"})], "s:S;u:R;a:«A;»");
    }
}

#[test]
fn a_name_may_be_spelt_in_another_way() {
    let record = [json!({"instruction": "Q", "Input": "I", "OUTPUT": "A"})];
    assert_learnt(&record, "u:Q\n\nI;a:«A;»");
    for corpus in
        twins(&[json!({"Input": "Q", "Output": "A"})], |it| it.with_answer_fields("Input", "Output"))
    {
        assert_eq!(records(&corpus.unwrap()), ["$Q«A$»"]);
    }
    let folder = Folder::new();
    let both = folder.open("a.jsonl", r#"{"Text": 1, "text": "a"} {"text": "b", "TEXT": "c"}"#);
    assert_eq!(tokens(&both.unwrap()), byte_tokens(&["a", "b"]));
    let template = ChatTemplate::new(TURNS).unwrap();
    let chats = folder.config([sample("json_type/tools.parquet")]).with_chat_template(template);
    let texts = folder.config([sample("snappy.parquet")]);
    let read = |config: CorpusConfig| tokens(&config.open(&Tokenizer::bytes()).unwrap());
    assert_eq!(read(chats.clone().with_messages_field("Messages")), read(chats));
    assert_eq!(read(texts.clone().with_text_field("Text")), read(texts));
}

#[test]
fn a_first_record_without_messages_does_not_hide_the_others() {
    let chat = json!({"text": "U", "messages": [user("Q"), assistant("A")]});
    for first in [json!({"text": "T", "messages": null}), json!({"text": "T"})] {
        let all = [first, chat.clone()];
        assert_both_refused(&all, &["messages"]);
        for corpus in twins(&all, |config| config.with_skip_bad_records(true)) {
            assert_eq!(records(&corpus.unwrap()), ["u:Q;a:«A;»"]);
        }
    }
    for corpus in twins(&[json!({"text": "T", "messages": null})], |config| config) {
        assert_eq!(tokens(&corpus.unwrap()), byte_tokens(&["T"]));
    }
}
