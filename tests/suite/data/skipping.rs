//! A bad or overlong record is named, and is skipped and counted only on request.

use burn_recurrent::data::{ChatTemplate, Corpus, DataError, LoaderConfig, Tokenizer};

use super::{Folder, answers::records, assert_refused, byte_tokens, read_sample, tokens, zstd};

fn skipping(name: &str, bytes: impl AsRef<[u8]>) -> Result<Corpus, DataError> {
    let folder = Folder::new();
    let config = folder.config([folder.write(name, bytes)]);
    let built = config.clone().with_skip_bad_records(true).open(&Tokenizer::bytes())?;
    assert_refused(config.open(&Tokenizer::bytes()), &[name]);
    let cached = config.with_skip_bad_records(true).open(&Tokenizer::bytes())?;
    assert_eq!(cached.skipped_records(), built.skipped_records());
    Ok(cached)
}

#[test]
fn each_bad_line_is_skipped_and_no_other() {
    let bad: [&[u8]; 9] = [
        br#"{"text": "cut"#,
        br#"{"text": "open""#,
        br#"{"text": "#,
        br#"{"text": null}"#,
        br#"{"body": "x"}"#,
        b"{\"text\": \"caf\xe9\"}",
        b"\0\0\0",
        b"[INFO] done",
        b"{\n  \"inner\":\n  {\"text\": \"x\"} oops\n}",
    ];
    for line in bad {
        let file = [b"{\"text\": \"a\"}\n", line, b"\n{\"text\": \"b\"}\n{\"text\": \"c\"}\n", line].concat();
        let corpus = skipping("a.jsonl", file).unwrap();
        let found = (tokens(&corpus), corpus.skipped_records());
        assert_eq!(found, (byte_tokens(&["a", "b", "c"]), 2), "{}", line.escape_ascii());
    }
    let huge = [zstd("{\"text\": \""), zstd("a".repeat(1 << 20)).repeat(65), zstd("\"}\n{\"text\": \"b\"}")]
        .concat();
    assert_eq!(tokens(&skipping("a.jsonl.zst", huge).unwrap()), byte_tokens(&["b"]));
}

#[test]
fn every_format_skips_and_the_first_record_may_be_the_bad_one() {
    let corpus = skipping("a.csv", b"id,text\n1,a,b\n2,caf\xe9\n3,\"x\"y\n4,c\n").unwrap();
    assert_eq!((tokens(&corpus), corpus.skipped_records()), (byte_tokens(&["c"]), 3));
    assert_eq!(skipping("a.parquet", read_sample("faults.parquet")).unwrap().skipped_records(), 1);
    let corpus = skipping(
        "a.json",
        r#"[{"prompt": "a"}, {"prompt": "b", "answer": 1}, {"prompt": "c", "answer": "d"}]"#,
    );
    assert_eq!(records(corpus.as_ref().unwrap()), ["$c«d$»"]);
    assert_eq!(corpus.unwrap().skipped_records(), 2);
}

#[test]
fn what_is_not_one_record_s_fault_is_never_skipped() {
    assert_refused(skipping("a.json", r#"[{"text": "a"}, {"text" "b"}, {"text": "c"}]"#), &["is broken"]);
    assert_refused(skipping("a.csv", "text\na\n\"b\nc\nd\n"), &["begins with a quote"]);
    assert_refused(
        skipping("a.jsonl", "{\"body\": 1}\n".repeat(3)),
        &["no good record", "3 bad records", "`body`"],
    );
}

#[test]
fn an_overlong_record_is_named_or_skipped() {
    let (folder, line) =
        (Folder::new(), |answer: &str| format!("{{\"prompt\": \"q\", \"answer\": \"{answer}\"}}\n\n"));
    let paths =
        [folder.write("a.jsonl", line("a")), folder.write("b.jsonl", line("b") + &line("far too long"))];
    let config = folder.config(paths).with_chat_template(ChatTemplate::new("").unwrap());
    for _ in 0..2 {
        let (corpus, loader) = (config.open(&Tokenizer::bytes()).unwrap(), LoaderConfig::new(1, 8));
        assert_refused(
            loader.shuffled(&corpus),
            &["1 record longer", "context of 14", "b.jsonl, record 2 (line 3)"],
        );
        let loader = loader.with_skip_long_records(true).shuffled(&corpus).unwrap();
        assert_eq!((loader.steps_per_epoch(), loader.read(0, 0..1).counted_targets()), (1, 4));
        let tight = LoaderConfig::new(1, 2).with_skip_long_records(true);
        assert_refused(tight.shuffled(&corpus), &["3 records longer"]);
    }
}

/// The tokenizer lacks its letters, so the error shows that it was never asked.
#[test]
fn a_conversation_past_the_limit_is_refused_before_it_is_tokenised() {
    let folder = Folder::new();
    let turn = |role| format!(r#"{{"role": "{role}", "content": "{}"}}"#, "b".repeat(20_000));
    let turns = vec![turn("user") + "," + &turn("assistant"); 100].join(",");
    let config = folder.config([folder.write("a.jsonl", format!(r#"{{"messages": [{turns}]}}"#))]);
    let template = ChatTemplate::new("{% for m in messages %}{{ m.content }}{% endfor %}").unwrap();
    let tokenizer = Tokenizer::open(folder.write("vocabulary.txt", "1 'a' 1\n")).unwrap();
    assert_refused(config.with_chat_template(template).open(&tokenizer), &["record 1", "too long: split it"]);
}
