//! Every format, however it was saved, gives the tokens of its texts.

use std::fs;

use burn_recurrent::data::Tokenizer;
use serde_json::json;

use super::{Folder, byte_tokens, documents, gzip, json_lines, sample, tokens, utf16, zstd};

/// The same text as editors and compressors save it, each with what it adds to the name.
fn saved_forms(text: &str) -> Vec<(&'static str, &'static str, Vec<u8>)> {
    let windows = text.replace('\n', "\r\n");
    let (start, rest) = text.as_bytes().split_at(text.len() / 2);
    let skippable_frame = [0x50, 0x2a, 0x4d, 0x18, 1, 0, 0, 0, 9];
    vec![
        ("clean", "", text.into()),
        ("byte-order mark", "", format!("\u{feff}{text}").into()),
        ("CRLF", "", windows.clone().into()),
        ("CR", "", text.replace('\n', "\r").into()),
        ("no final newline", "", text.strip_suffix('\n').unwrap().into()),
        ("UTF-16 LE", "", utf16(&windows, u16::to_le_bytes)),
        ("UTF-16 BE", "", utf16(text, u16::to_be_bytes)),
        ("gzip", ".gz", gzip(text)),
        ("two gzip members", ".gz", [gzip(start), gzip(rest)].concat()),
        ("UTF-16 in gzip", ".gz", gzip(utf16(&windows, u16::to_le_bytes))),
        ("unpacked by a browser", ".gz", text.into()),
        ("zstd", ".zst", zstd(text)),
        ("pzstd", ".zstd", [skippable_frame.into(), zstd(start), zstd(rest)].concat()),
    ]
}

fn check_forms(name: &str, text: &str, expected: &[u32]) {
    for (index, (form, suffix, bytes)) in saved_forms(text).into_iter().enumerate() {
        let name = format!("{name}{suffix}");
        let corpus = Folder::new().open(&if index % 2 == 0 { name } else { name.to_uppercase() }, bytes);
        assert!(tokens(&corpus.unwrap()) == expected, "{form} gives other tokens");
    }
}

#[test]
fn a_text_file_is_one_document_however_it_is_saved() {
    // An odd period puts each part of a line end and of a character at the edge of some block.
    let text = "é🙂\n\nab\n".repeat(70_000) + "last\n";
    check_forms("book.txt", &text, &byte_tokens(&[&text]));
}

#[test]
fn each_json_record_is_a_document_however_it_is_saved() {
    let documents = documents();
    let records: Vec<_> =
        documents.iter().map(|text| json!({ "a": [{ "text": 1.5 }, null], "text": text })).collect();
    let lines = json_lines(&documents);
    let layouts = [
        ("lines.jsonl", lines.clone()),
        ("blank-lines.ndjson", format!("\n \t\n{}", lines.replace('\n', "\n\n"))),
        ("lines.json", records.iter().map(|record| format!("{record}\n")).collect()),
        ("indented.jsonl", records.iter().map(|record| format!("{record:#}\n")).collect()),
        ("array.jsonl", format!("{}\n", json!(records))),
        ("array.json", format!("{:#}\n", json!(records))),
        ("concatenated.jsonl", lines.replace("\n{", "\n\u{feff}{")),
        ("escaped.jsonl", lines.replace('🙂', r"\ud83d\ude42").replace("text", r"t\u0065xt")),
        ("with-empty.jsonl", format!("{{\"text\": \"\"}}\n{lines}[]\n")),
    ];
    for (name, text) in layouts {
        check_forms(name, &text, &byte_tokens(&documents));
    }
}

#[test]
fn records_of_any_length_cross_the_reader_s_blocks() {
    let mut texts: Vec<_> = (0..3000).map(|index| "é\"🙂\\\n".repeat(index % 97 + 1)).collect();
    texts.insert(1500, "long 🙂 ".repeat(200_000));
    let record = |text| format!(r#"{{"n": -1.5e+10, "b": [true, null], "text": {}}}"#, json!(text));
    let records: Vec<_> = texts.iter().map(|text| record(text).replace('🙂', r"\ud83d\ude42")).collect();
    for file in [records.join("\n"), format!("[{}]", records.join(","))] {
        let corpus = Folder::new().open("many.json", file).unwrap();
        assert!(tokens(&corpus) == byte_tokens(&texts));
        assert_eq!(corpus.summary().documents, 3001);
    }
}

#[test]
fn a_block_may_end_anywhere_in_a_record() {
    let record = r#"{"n":-1.5e+10,"b":[true,false,null],"text":"\ud83d\ude42\n"}"#;
    let folder = Folder::new();
    for before_edge in 1..record.len() {
        let file = " ".repeat((256 << 10) - before_edge) + record;
        assert_eq!(tokens(&folder.open("edge.jsonl", file).unwrap()), byte_tokens(&["🙂\n"]));
    }
}

#[test]
fn the_text_field_can_have_another_name() {
    let folder = Folder::new();
    let config = folder.config([folder.write("a.jsonl", r#"{"text": "no", "content": "yes"}"#)]);
    for (field, text) in [("content", "yes"), ("text", "no")] {
        let corpus = config.clone().with_text_field(field).open(&Tokenizer::bytes()).unwrap();
        assert_eq!(tokens(&corpus), byte_tokens(&[text]));
    }
}

#[test]
fn parquet_from_pyarrow_gives_its_rows() {
    let folder = Folder::new();
    for codec in ["snappy", "zstd", "gzip"] {
        let corpus = folder.open("ROWS.PARQUET", fs::read(sample(&format!("{codec}.parquet"))).unwrap());
        assert_eq!(tokens(&corpus.unwrap()), byte_tokens(&documents()), "{codec}");
    }
}

#[test]
fn a_folder_is_read_in_the_order_of_its_names() {
    let folder = Folder::new();
    folder.write("all/c.txt", "third");
    folder.write("all/b/inner.jsonl.gz", gzip(json_lines(&["second"])));
    folder.write("all/a.txt", "first\n");
    folder.write("all/empty.txt", "");
    for left_out in
        [".DS_Store", ".git/HEAD", "Thumbs.db", "__MACOSX/a.txt", "README.md", "val.txt", "runs/1/log"]
    {
        folder.write(&format!("all/{left_out}"), "\0");
    }
    let last = folder.write("0.txt", "last\n");
    let config = folder
        .config([folder.path("all"), last])
        .with_cache(folder.path("all/cache"))
        .with_excluded(["all/b/../val.txt", "all/runs", "absent"].map(|name| folder.path(name)));
    for _ in 0..2 {
        let corpus = config.open(&Tokenizer::bytes()).unwrap();
        assert_eq!(tokens(&corpus), byte_tokens(&["first\n", "second", "third\n", "last\n"]));
    }
}

#[cfg(unix)]
#[test]
fn a_folder_s_links_are_followed() {
    let folder = Folder::new();
    folder.write(".notes/a.txt", "read me\n");
    std::os::unix::fs::symlink(folder.write("blob", json_lines(&["a"])), folder.path("linked.jsonl"))
        .unwrap();
    std::os::unix::fs::symlink(folder.write("other", "b\n"), folder.path(".notes/b.txt")).unwrap();
    std::os::unix::fs::symlink("nowhere", folder.path(".notes/.#b.txt")).unwrap();
    let config = folder.config([folder.path(".notes"), folder.path("linked.jsonl")]);
    assert_eq!(tokens(&config.open(&Tokenizer::bytes()).unwrap()), byte_tokens(&["read me\n", "b\n", "a"]));
}
