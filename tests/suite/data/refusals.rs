//! Bad text and records get an error with the file, the place and the cause.

use std::{
    path::PathBuf,
    time::{Duration, Instant},
};

use burn_recurrent::data::{CorpusConfig, Tokenizer};

use super::{
    Folder, assert_refused, byte_tokens, gzip, json_lines, novel, read_sample, sample, tokens, utf16, zstd,
};

#[track_caller]
fn check(name: &str, bytes: impl AsRef<[u8]>, place: &str, cause: &str) {
    let folder = Folder::new();
    assert_refused(folder.open(name, bytes), &[&format!("{name}, {place}"), cause]);
    assert_eq!([folder.cached(".tokens"), folder.cached(".partial")].concat(), Vec::<PathBuf>::new());
}

#[test]
fn a_broken_record_is_located() {
    let cases = [
        (r#"{"text": "é" "b"}"#, "line 20001, column 14", "expected `,` or `}`"),
        (r#"{"text": "cut"#, "line 20001, column 14", "the line ends inside a value"),
        (r#"{"text": "a""#, "line 20002, column 1", "the record from line 20001 is broken"),
        (r#"{"text": "\ud83d!"}"#, "line 20001, column 17", "hex escape"),
        (r#"{'text': 'a'}"#, "line 20001, column 2", "key must be a string"),
        (r#"  {"id": 1, "body": "a"}"#, "line 20001, column 3", "no field `text`, only `id`, `body`"),
        (r#"{"text": null}"#, "line 20001, column 1", "has null in `text`"),
        (r#"{"text": ["a"]}"#, "line 20001, column 1", "has an array in `text`"),
        (r#"{"text": "a", "text": "b"}"#, "line 20001, column 1", "twice"),
        (r#""bare""#, "line 20001", "expected an object with the field `text`"),
        (r#"[{"text": "a"} {"text": "b"}]"#, "line 20001, column 16", "expected `,` or `]`"),
    ];
    let good = json_lines(&["a good record"]).repeat(20_000);
    for (line, place, cause) in cases {
        check("bad.jsonl", format!("{good}{line}\n{good}"), place, cause);
    }
    check("bad.jsonl", "{\"text\": \"a\"}\r\n\r\n{\"text\": \"b", "line 3, column 1", "truncated");
    check("bad.json", r#"[{"text": "a"}"#, "line 1, column 15", "its array is not closed");
    check("bad.json", r#"[{"text": "a"}, "#, "line 1, column 17", "its array is not closed");
}

#[test]
fn undecodable_text_is_located() {
    let latin = ["fine\n".repeat(30_000).as_bytes(), b"caf\xe9 au lait"].concat();
    check("latin.txt", &latin, "line 30001, column 4", "is not valid UTF-8");
    check("latin.txt.gz", gzip(&latin), "line 30001, column 4", "is not valid UTF-8");
    check(
        "latin.jsonl",
        b"{\"text\": \"a\"}\n{\"text\": \"\xe9\"}",
        "line 2, column 11",
        "is not valid UTF-8",
    );
    check("cut.txt", &"ab🙂".as_bytes()[..4], "line 1, column 3", "is not valid UTF-8");
    check("bare.txt", &utf16("abc", u16::to_le_bytes)[2..], "line 1, column 2", "without a byte-order mark");
}

#[test]
fn a_truncated_or_damaged_archive_is_refused() {
    let (gzip, zstd) = (gzip(novel()), zstd(novel()));
    check("a.txt.gz", &gzip[..gzip.len() / 2], "line ", "the gzip stream is truncated or damaged");
    check("a.txt.gz", &gzip[..gzip.len() - 1], "line ", "the gzip stream is truncated or damaged");
    check("a.txt.zst", &zstd[..zstd.len() - 1], "line ", "the zstd stream is truncated or damaged");
    check("a.txt.zst", "", "byte 0", "truncated");
    let mut wrong_checksum = gzip.clone();
    wrong_checksum[gzip.len() - 6] ^= 1;
    check("a.txt.gz", wrong_checksum, "line ", "the gzip stream is truncated or damaged");
}

#[test]
fn an_unused_field_needs_only_to_be_json() {
    let odd = r#"{"\ud83d": ["\udc00 \" [", {"\ud83d": 1e999}], "text": "a", "b": -1.5E+999}"#;
    // One of these moves the end of the reader's first buffer to each place in the record.
    for shift in 0..odd.len() {
        let file = [" ".repeat((256 << 10) - odd.len() + shift), odd.into()].concat();
        assert_eq!(tokens(&Folder::new().open("odd.jsonl", file).unwrap()), byte_tokens(&["a"]));
    }
    check("bad.jsonl", r#"{"text": "a", "b": 1e}"#, "line 1, column 22", "invalid number");
}

#[test]
fn nesting_is_limited_to_100_levels() {
    let record =
        |depth: usize| format!(r#"{{"text": "a", "b": {}{}}}"#, "[".repeat(depth - 1), "]".repeat(depth - 1));
    assert_eq!(tokens(&Folder::new().open("deep.jsonl", record(100)).unwrap()), byte_tokens(&["a"]));
    for depth in [101, 1_000_000] {
        check("deep.jsonl", record(depth), "line 1, column 1", "deeper than the limit of 100 levels");
    }
}

#[test]
fn a_record_is_limited_to_64_mib() {
    let filler = zstd("a".repeat(1 << 20));
    let record = |bytes: usize| {
        let start = format!(r#"{{"text": "b", "c": "{}"#, "a".repeat(bytes - (63 << 20) - 22));
        [zstd(start), filler.repeat(63), zstd("\"}\n")].concat()
    };
    assert_eq!(tokens(&Folder::new().open("big.jsonl.zst", record(64 << 20)).unwrap()), byte_tokens(&["b"]));
    check("big.jsonl.zst", record((64 << 20) + 1), "line 1, column 1", "past the limit of 64 MiB");
    check("big.parquet", read_sample("huge.parquet"), "row 2", "past the limit of 64 MiB");

    // This one would unpack to 100 GiB.
    let start = Instant::now();
    check("big.jsonl.zst", [zstd("\n{\"text\": \""), filler.repeat(100 << 10)].concat(), "line 2", "64 MiB");
    assert!(start.elapsed() < Duration::from_secs(30), "it took {:?}", start.elapsed());
}

#[test]
fn faults_in_parquet_are_located() {
    let folder = Folder::new();
    let open =
        |field| folder.config([sample("faults.parquet")]).with_text_field(field).open(&Tokenizer::bytes());
    assert_refused(open("text"), &["faults.parquet, row 3", "has null in `text`"]);
    assert_refused(open("raw"), &["faults.parquet, row 2", "not valid UTF-8"]);
    assert_refused(open("list"), &["faults.parquet", "`list` does not hold a string"]);
    assert_refused(open("body"), &["faults.parquet", "no column `body`, only `text`, `raw`, `list`"]);
    check("a.parquet", read_sample("brotli.parquet"), "row 1", "compressed with Brotli");

    let mut file = read_sample("zstd.parquet");
    check("a.parquet", &file[..file.len() - 1], "footer", "truncated");
    file[200] ^= 1;
    check("a.parquet", file, "row 1", "damaged");
}

#[test]
fn data_that_is_missing_or_empty_is_named() {
    let (folder, bytes) = (Folder::new(), Tokenizer::bytes());
    assert_refused(folder.config([folder.path("absent.txt")]).open(&bytes), &["absent.txt: "]);
    assert_refused(folder.open("empty.txt", ""), &["empty.txt: holds no text"]);
    assert_refused(folder.open("empty.json", "[]\n"), &["empty.json: holds no text"]);
    assert_refused(folder.open("a.parquet.gz", gzip("a")), &["a.parquet.gz", "unpack it"]);
    folder.write("bare/.hidden", "a");
    assert_refused(folder.config([folder.path("bare")]).open(&bytes), &["bare: holds no files"]);
    assert_refused(CorpusConfig::new([""; 0]).open(&bytes), &["`paths` is empty"]);
    let config = folder.config([sample("documents.jsonl")]).with_cache(folder.path("empty.txt/cache"));
    assert_refused(config.open(&bytes), &["empty.txt/cache"]);
}
