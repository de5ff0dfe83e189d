//! Of all that a folder holds, only the data is learnt.

use burn_recurrent::data::{Corpus, DataError, Tokenizer, read_text};

use super::{Folder, assert_refused, byte_tokens, gzip, json_lines, read_sample, tokens, utf16};
use crate::support::{Logs, in_fresh_process};

const POINTER: &str = "version https://git-lfs.github.com/spec/v1\noid sha256:ab12\nsize 734003200\n";

fn open(files: &[(&str, &str)], excluded: &[&str]) -> Result<Corpus, DataError> {
    let folder = Folder::new();
    files.iter().for_each(|(name, text)| drop(folder.write(&format!("all/{name}"), text)));
    folder
        .config([folder.path("all")])
        .with_excluded_patterns(excluded.iter().copied())
        .open(&Tokenizer::bytes())
}

#[test]
fn records_are_read_as_records_under_any_name() {
    let lines = json_lines(&["a", "b"]);
    for name in ["a.jsonlines", "a.jsonl.aa", "a.txt", "xaa", "a.data"] {
        assert_eq!(tokens(&Folder::new().open(name, &lines).unwrap()), byte_tokens(&["a", "b"]), "{name}");
    }
    assert_refused(Folder::new().open("a.txt", "{\"body\": \"a\"}\n"), &["no field `text`"]);
    let (first, second) = lines.split_at(lines.len() - 5);
    assert_refused(open(&[("a.jsonl.aa", first), ("a.jsonl.ab", second)], &[]), &["a.jsonl.aa", "truncated"]);
    for text in ["{\"title\": \"front matter\"}\nProse.\n", "[1] A note.\n", "{braces}\n"] {
        assert_eq!(tokens(&Folder::new().open("a.txt", text).unwrap()), byte_tokens(&[text]));
    }
}

#[test]
fn what_makes_or_describes_the_data_is_left_out() {
    let lines = json_lines(&["a"]);
    let strays = [
        "CITATION.cff",
        "SHA256SUMS",
        "loader.py",
        "requirements.txt",
        "tools/plot.png",
        "dataset_infos.json",
    ];
    let files = [&strays.map(|name| (name, "\0"))[..], &[("README.md", "x"), ("data/authors.jsonl", &lines)]]
        .concat();
    assert_eq!(tokens(&open(&files, &[]).unwrap()), byte_tokens(&["a"]));
    assert_eq!(
        tokens(&open(&[("a.txt", "a book\n"), ("get.py", "x\n")], &[]).unwrap()),
        byte_tokens(&["a book\n"])
    );
    let code = open(&[("a.py", "print()\n"), ("b.txt", "b\n")], &[]).unwrap();
    assert_eq!(tokens(&code), byte_tokens(&["print()\n", "b\n"]));
}

#[test]
fn a_file_in_doubt_is_refused_until_it_is_excluded_or_named() {
    let lines = json_lines(&["a"]);
    for (name, text) in [("notes.md", "b\n"), ("a.jsonl.bak", &lines), ("logs/run.log", "b\n")] {
        let files = [("a.jsonl", &*lines), (name, text)];
        assert_refused(open(&files, &["other"]), &[name, "may not be data"]);
        for pattern in
            [name.to_owned(), format!("./all/{name}"), format!("{}*", &name[..3]).replace("a.j", "*.b")]
        {
            assert_eq!(tokens(&open(&files, &[&pattern]).unwrap()), byte_tokens(&["a"]), "{pattern}");
        }
    }
    let folder = Folder::new();
    folder.write("all/a.jsonl", &lines);
    let config =
        folder.config([folder.path("all"), folder.write("all/b.py", "b\n"), folder.write("all/c.md", "c\n")]);
    assert_eq!(tokens(&config.open(&Tokenizer::bytes()).unwrap()), byte_tokens(&["a", "b\n", "c\n"]));
    let without = config.with_excluded_patterns(["*.md"]).open(&Tokenizer::bytes()).unwrap();
    assert_eq!(tokens(&without), byte_tokens(&["a", "b\n"]));
}

#[test]
fn a_state_json_is_data_unless_datasets_wrote_it() {
    let (first, second) = (json_lines(&["a"]), json_lines(&["b"]));
    for (state, texts) in [(&*second, &["a", "b"][..]), (r#"{"_data_files": [], "_split": null}"#, &["a"])] {
        let corpus = open(&[("city.json", &first), ("state.json", state)], &[]).unwrap();
        assert_eq!(tokens(&corpus), byte_tokens(texts));
    }
}

#[test]
fn strays_among_texts_are_left_out_and_nothing_is_silent() {
    in_fresh_process(
        concat!(module_path!(), "::strays_among_texts_are_left_out_and_nothing_is_silent"),
        || {
            let logs = Logs::capture();
            let check = |data: &[&str], others: &[&str], excluded: &[&str], warnings: &[&str]| {
                let files = data.iter().map(|name| (*name, "the data itself\n"));
                let files = Vec::from_iter(files.chain(others.iter().map(|name| (*name, "x\n"))));
                let corpus = open(&files, excluded).unwrap();
                assert_eq!(tokens(&corpus), byte_tokens(&vec!["the data itself\n"; data.len()]), "{files:?}");
                let logged = logs.take_warnings();
                assert_eq!(logged.len(), warnings.len(), "{logged:?}");
                assert!(
                    warnings.iter().all(|part| logged.iter().any(|line| line.contains(part))),
                    "{logged:?}"
                );
            };
            for (data, strays) in [
                (&["b.txt"][..], &["README.md", "LICENSE", "index.html", "wget-log"][..]),
                (&["a.txt"], &["a.txt~", "a.txt.bak"]),
                (&["README.md", "a.md", "b.md"], &["x.py", "LICENSE"]),
                (&["a.py", "b.py"], &["a.py.orig"]),
                (&["README.md"], &[]),
            ] {
                check(data, strays, &[], strays);
            }
            check(&["README.md", "a.py", "b.py"], &[], &[], &["several kinds (1 .md, 2 .py)"]);
            check(&["a.txt"], &["b.json", "c.jsonl"], &["*.{json,jsonl}", "b.*"], &[]);
            check(&["a.txt"], &["{b}.txt"], &["{b}.txt", "tset*"], &["`tset*` excludes nothing"]);
            String::new()
        },
    );
}

#[test]
fn a_text_field_needs_records() {
    let (folder, bytes) = (Folder::new(), Tokenizer::bytes());
    let [text, table] = ["b.txt", "x.tab"].map(|name| folder.write(name, "id\tbody\n1\ta\n"));
    let open = |paths: &[_], field| folder.config(paths.to_vec()).with_text_field(field).open(&bytes);
    assert_refused(open(&[&text], "body"), &["b.txt: has no records", "`body`"]);
    assert_refused(open(&[&table], "absent"), &["no column `absent`"]);
    assert_eq!(tokens(&open(&[&table, &text], "body").unwrap()), byte_tokens(&["a", "id\tbody\n1\ta\n"]));
    let shared = folder.config([&text]).with_shared_text_field("body").open(&bytes).unwrap();
    assert_eq!(tokens(&shared), tokens(&open(&[&text], "text").unwrap()));
}

#[test]
fn a_format_that_is_not_read_is_named() {
    for name in ["a.txt", "a.jsonl", "a.jsonl.gz", "a.csv", "a.parquet", "a.bin"] {
        assert_refused(open(&[(name, POINTER)], &[]), &[name, "Git LFS pointer"]);
    }
    let tar = gzip([&[b'a'; 257][..], b"ustar\x0000"].concat());
    for (name, bytes, format) in [
        ("a.jsonl.xz", read_sample("one.jsonl.xz"), "compressed with xz"),
        ("a.jsonl", read_sample("one.jsonl.xz"), "compressed with xz"),
        ("a.jsonl.bz2", read_sample("one.jsonl.bz2"), "compressed with bzip2"),
        ("data-00000-of-00001.arrow", b"\xff\xff\xff\xff\xe8\0\0\0".into(), "Arrow"),
        ("a.feather", b"ARROW1\0\0".into(), "Arrow"),
        ("a.xlsx", b"PK\x03\x04\x14\0".into(), "zip archive or an Office file"),
        ("a.tgz", tar, "tar archive"),
        ("0000", read_sample("snappy.parquet"), "Parquet"),
    ] {
        assert_refused(Folder::new().open(name, bytes), &[name, format]);
    }
}

/// There are 2³⁰ ways to the file.
#[cfg(unix)]
#[test]
fn a_folder_is_entered_once_however_many_links_lead_to_it() {
    let folder = Folder::new();
    folder.write("30/a.txt", "a\n");
    for level in 0..30 {
        std::fs::create_dir(folder.path(&level.to_string())).unwrap();
        for link in ["left", "right"] {
            std::os::unix::fs::symlink(format!("../{}", level + 1), folder.path(&format!("{level}/{link}")))
                .unwrap();
        }
    }
    let corpus = folder.config([folder.path("0")]).open(&Tokenizer::bytes()).unwrap();
    assert_eq!(tokens(&corpus), byte_tokens(&["a\n"]));
}

#[test]
fn a_lone_text_is_decoded_as_a_corpus_s_is() {
    let folder = Folder::new();
    for bytes in ["\u{feff}é\r\nb".into(), utf16("é\rb", u16::to_be_bytes), gzip("é\nb")] {
        assert_eq!(read_text(folder.write("prompt", bytes)).unwrap(), "é\nb");
    }
}
