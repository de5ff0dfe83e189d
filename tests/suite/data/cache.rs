//! Files are read once, and again when they change.

use std::{
    fs::{self, File},
    sync::Barrier,
    thread,
};

use burn_recurrent::data::{Corpus, CorpusConfig, Summary, Tokenizer};

use super::{
    Folder, assert_refused, byte_tokens, gzip, json_lines, novel, read_sample, sample, tokens,
    upstream_tokens, with_ends, world,
};

/// Says too whether the files were read.
fn open(config: &CorpusConfig, tokenizer: &Tokenizer) -> (Corpus, bool) {
    let mut was_read = false;
    (config.open_with_progress(tokenizer, |_, _| was_read = true).unwrap(), was_read)
}

#[track_caller]
fn check_read_once(config: &CorpusConfig, texts: &[&str]) {
    for should_read in [true, false] {
        let (corpus, was_read) = open(config, &Tokenizer::bytes());
        assert_eq!((tokens(&corpus), was_read), (byte_tokens(texts), should_read));
    }
}

#[test]
fn any_change_of_the_files_is_noticed() {
    let folder = Folder::new();
    let (config, path) = (folder.config([folder.path("all")]), folder.write("all/b.txt", "one\n"));
    check_read_once(&config, &["one\n"]);
    let (before, _) = open(&config, &Tokenizer::bytes());

    let modified = fs::metadata(&path).unwrap().modified().unwrap();
    fs::write(&path, "two\n").unwrap();
    if cfg!(unix) {
        File::options().write(true).open(&path).unwrap().set_modified(modified).unwrap();
    }
    check_read_once(&config, &["two\n"]);
    let added = folder.write("all/a.txt", "new\n");
    check_read_once(&config, &["new\n", "two\n"]);
    fs::rename(added, folder.path("all/c.txt")).unwrap();
    check_read_once(&config, &["two\n", "new\n"]);
    fs::remove_file(path).unwrap();
    check_read_once(&config, &["new\n"]);

    assert_eq!(folder.cached(".tokens").len(), 1, "new tokens replace the old");
    assert_eq!(tokens(&before), byte_tokens(&["one\n"]), "an open corpus keeps its tokens");
}

#[test]
fn each_tokenizer_and_each_choice_of_files_has_its_own_tokens() {
    let folder = Folder::new();
    folder.write("all/a.txt", "a\n");
    let whole = folder.config([folder.path("all")]);
    let part = whole.clone().with_excluded([folder.write("all/b.txt", "b\n")]);
    let cases = [
        (&whole, Tokenizer::bytes(), vec![97, 10, 255, 98, 10, 255]),
        (&whole, world(), vec![98, 11, 0, 99, 11, 0]),
        (&part, world(), vec![98, 11, 0]),
    ];
    for should_read in [true, false] {
        for (config, tokenizer, expected) in &cases {
            let (corpus, was_read) = open(config, tokenizer);
            assert_eq!((&tokens(&corpus), was_read), (expected, should_read));
        }
    }
}

#[test]
fn a_file_is_read_once_and_an_excluded_one_never() {
    let folder = Folder::new();
    let [a, held] =
        [("a", "a\n"), ("held", "held\n")].map(|(name, text)| folder.write(&format!("all/{name}.txt"), text));
    let config = folder.config([folder.path("all"), a, held.clone()]);
    let config = config.with_excluded([held.clone(), folder.path("all/runs/first")]);
    check_read_once(&config, &["a\n"]);
    folder.write("all/runs/first/log", "\0");
    assert!(!open(&config, &Tokenizer::bytes()).1, "an excluded folder that appears changes nothing");

    let all = folder.config([folder.path("all")]);
    for config in [folder.config([&held]).with_excluded([&held]), all.with_cache(folder.path("all"))] {
        assert_refused(config.open(&Tokenizer::bytes()), &["is left out"]);
    }
}

#[test]
fn a_damaged_cache_is_built_again() {
    let folder = Folder::new();
    let config = folder.config([folder.write("a.txt", "some text\n")]);
    check_read_once(&config, &["some text\n"]);
    let path = &folder.cached(".tokens")[0];
    let whole = fs::read(path).unwrap();
    for at in [0, 8, 20, 35, 60, whole.len() - 12, whole.len() - 5, whole.len() - 1] {
        let mut flipped = whole.clone();
        flipped[at] ^= 1;
        for damaged in [&flipped[..], &whole[..at]] {
            fs::write(path, damaged).unwrap();
            check_read_once(&config, &["some text\n"]);
        }
    }
}

#[test]
fn damage_at_the_end_of_a_large_cache_is_found() {
    let folder = Folder::new();
    let config = folder.config([folder.write("a.txt", "some text\n".repeat(28_000_000))]);
    config.open(&Tokenizer::bytes()).unwrap();
    let path = &folder.cached(".tokens")[0];
    let mut bytes = fs::read(path).unwrap();
    let (at, whole) = (270_000_000, bytes[270_000_000]);
    bytes[at] ^= 1;
    fs::write(path, bytes).unwrap();
    config.open(&Tokenizer::bytes()).unwrap();
    assert_eq!(fs::read(path).unwrap()[at], whole);
}

/// Format 1 does not say where each file's tokens end, so it is built again.
#[test]
fn format_1_is_replaced_by_the_same_tokens_in_format_2() {
    let folder = Folder::new();
    let config = folder.config([sample("documents.jsonl"), sample("rwkv-lm")]);
    open(&config, &world());
    let path = &folder.cached(".tokens")[0];
    // The stamp depends on when the samples were checked out.
    let stamp = fs::read(path).unwrap()[16..32].to_vec();
    let [first, second] = ["format_1", "format_2"].map(|format| {
        let mut stored = read_sample(&format!("{format}/cache.tokens"));
        stored[16..32].copy_from_slice(&stamp);
        stored
    });
    for (stored, should_read) in [(&first, true), (&second, false)] {
        fs::write(path, stored).unwrap();
        let (corpus, was_read) = open(&config, &world());
        assert_eq!(
            (tokens(&corpus), was_read),
            (with_ends(upstream_tokens("world"), 0).repeat(2), should_read)
        );
        assert!(String::from_utf8_lossy(stored).contains(&corpus.summary().fingerprint));
        assert!(fs::read(path).unwrap() == second);
    }
}

#[test]
fn of_many_that_open_at_once_one_reads() {
    let (folder, novel, start) = (Folder::new(), novel(), Barrier::new(4));
    let config = folder.config([folder.write("novel.txt", &novel)]);
    let readers: usize = thread::scope(|scope| {
        let threads = [(); 4].map(|()| {
            scope.spawn(|| {
                start.wait();
                let (corpus, was_read) = open(&config, &Tokenizer::bytes());
                assert!(tokens(&corpus) == byte_tokens(&[&novel]));
                usize::from(was_read)
            })
        });
        threads.into_iter().map(|thread| thread.join().unwrap()).sum()
    });
    assert_eq!(readers, 1);
}

#[test]
fn a_file_that_changes_while_it_is_read_is_refused() {
    let folder = Folder::new();
    let config = folder.config([folder.write("a.txt", "one\n")]);
    let corpus = config.open_with_progress(&Tokenizer::bytes(), |_, _| drop(folder.write("a.txt", "two\n")));
    assert_refused(corpus, &["a.txt: changed while it was being read"]);
    check_read_once(&config, &["two\n"]);
}

#[test]
fn progress_rises_to_the_size_of_the_files() {
    let (folder, packed, mut calls) = (Folder::new(), gzip(novel()), Vec::new());
    let config = folder.config([folder.write("a.txt.gz", &packed), folder.write("b.txt", "b\n")]);
    config.open_with_progress(&Tokenizer::bytes(), |read, all| calls.push([read, all])).unwrap();
    let all = packed.len() as u64 + 2;
    assert!(calls.len() > 2 && calls.is_sorted(), "{calls:?}");
    assert_eq!([calls[0], calls[calls.len() - 1]], [[0, all], [all, all]]);
}

#[test]
fn a_summary_says_what_differs() {
    let summary = |name, texts: &[&str], tokenizer| {
        Corpus::from_texts(name, texts, &tokenizer).unwrap().summary().clone()
    };
    let long = "a".repeat(1_234_564);
    let before = summary("old", &[&long, "b"], Tokenizer::bytes());
    assert_eq!(before.to_string(), "old: 1,234,567 tokens in 2 documents");
    assert_eq!(serde_json::from_value::<Summary>(serde_json::json!(before)).unwrap(), before);

    let moved = Folder::new().open("moved.jsonl", json_lines(&[&long, "b"])).unwrap();
    assert_eq!(moved.summary().difference(&before), None);
    let cases = [
        (
            summary("new", &["b"], Tokenizer::bytes()),
            "is new: 2 tokens in 1 document, but was old: 1,234,567",
        ),
        (summary("new", &["b", &long], Tokenizer::bytes()), "their contents or order differ"),
        (summary("new", &["b"], world()), "world.txt, but was bytes"),
    ];
    for (now, expected) in cases {
        let difference = now.difference(&before).unwrap();
        assert!(difference.contains(expected), "{difference}");
    }
}
