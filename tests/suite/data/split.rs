//! What is held out, and what frequent validations read of that.

use std::{collections::BTreeSet, path::PathBuf};

use burn_recurrent::data::{Corpus, LoaderConfig, Summary, Tokenizer};
use serde_json::json;

use super::{Folder, json_lines, tokens};

/// Of many lengths, each named after its source.
fn texts(source: &str, count: usize) -> Vec<String> {
    (0..count).map(|number| format!("{source} {number}{}", ".".repeat(number * 7 % 40))).collect()
}

fn answers(texts: &[String]) -> String {
    texts.iter().map(|text| format!("{}\n", json!({"prompt": "", "answer": text}))).collect()
}

fn open(folder: &Folder, paths: &[PathBuf]) -> Corpus {
    folder.config(paths).open(&Tokenizer::bytes()).unwrap()
}

fn documents(corpus: &Corpus) -> BTreeSet<String> {
    let text = |tokens: &[u32]| String::from_iter(tokens.iter().map(|&token| char::from(token as u8)));
    tokens(corpus).split(|&token| token == 255).filter(|tokens| !tokens.is_empty()).map(text).collect()
}

fn count(documents: &BTreeSet<String>, source: &str) -> usize {
    documents.iter().filter(|text| text.starts_with(source)).count()
}

#[test]
fn every_source_gives_whole_documents_in_proportion_whatever_the_order() {
    let all = [texts("big", 2000), texts("small", 100), texts("tiny", 3)];
    for write in [|texts: &[String]| json_lines(texts), answers] {
        let folder = Folder::new();
        let [big, small, tiny] =
            [0, 1, 2].map(|at| folder.write(&format!("all/{at}.jsonl"), write(&all[at])));
        let mut choices = BTreeSet::new();
        for paths in
            [vec![big.clone(), small.clone(), tiny.clone()], vec![tiny, small, big], vec![folder.path("all")]]
        {
            let (training, held_out) = open(&folder, &paths).split().unwrap();
            let [learnt, held] = [&training, &held_out].map(documents);
            assert!(learnt.is_disjoint(&held) && &learnt | &held == BTreeSet::from_iter(all.concat()));
            let counts = ["big", "small", "tiny"].map(|source| count(&held, source));
            assert!(matches!(counts, [90..=110, 4..=6, 0]), "{counts:?}");

            for (part, documents) in [(&training, &learnt), (&held_out, &held)] {
                let mut sources = part.sources();
                sources.sort_by_key(|source| source.name.clone());
                let counted = Vec::from_iter(sources.iter().map(|source| source.documents as usize));
                assert_eq!(counted, ["big", "small", "tiny"].map(|source| count(documents, source)));
                assert_eq!(sources.iter().map(|source| source.tokens).sum::<u64>(), part.tokens());
                assert_eq!(part.summary().documents as usize, documents.len());
            }
            choices.insert(held);
        }
        assert_eq!(choices.len(), 1);
    }
}

#[test]
fn a_sorted_file_is_held_out_all_along_and_a_long_document_is_learnt() {
    let (folder, long) = (Folder::new(), vec!["long".repeat(2000)]);
    let sorted = [texts("first", 1000), texts("second", 200), texts("last", 60), long].concat();
    let held = documents(&folder.open("a.jsonl", json_lines(&sorted)).unwrap().split().unwrap().1);
    let counts = ["first", "second", "last", "long"].map(|source| count(&held, source));
    // The others make up for the long one, a fifth of the tokens, so each gives about 6%.
    assert!(matches!(counts, [55..=67, 9..=15, 2..=6, 0]), "{counts:?}");

    // Its share of the tokens is more than all the notes have.
    let lopsided = [vec!["long".repeat(20_000)], texts("note", 39)].concat();
    let held = documents(&folder.open("b.jsonl", json_lines(&lopsided)).unwrap().split().unwrap().1);
    assert!(matches!([count(&held, "long"), count(&held, "note")], [0, 1..=5]), "{held:?}");
}

#[test]
fn many_small_files_are_one_source_and_a_book_among_them_gives_its_end() {
    let folder = Folder::new();
    let note = |(number, text): (usize, &String)| folder.write(&format!("all/{number:03}.txt"), text);
    let mut paths = Vec::from_iter(texts("note", 200).iter().enumerate().map(note));
    paths.insert(100, folder.write("all/100-book.txt", "b".repeat(19_998)));
    let backwards = paths.iter().rev().cloned().collect();
    let mut choices = BTreeSet::new();
    for paths in [vec![folder.path("all")], paths, backwards] {
        let (_, held_out) = open(&folder, &paths).split().unwrap();
        let [book, notes] = &held_out.sources()[..] else { panic!("{:?}", held_out.sources()) };
        assert!(book.name.ends_with("book.txt") && notes.name.starts_with("200 smaller files"));
        assert!(matches!([book.tokens, notes.documents], [1000..=1001, 8..=12]), "{book}, {notes}");
        choices.insert(documents(&held_out));
    }
    assert_eq!(choices.len(), 1);
}

#[test]
fn no_state_crosses_the_cut_where_a_source_gave_its_end() {
    let folder = Folder::new();
    let paths = ["a", "b"].map(|name| folder.write(name, name.repeat(1998)));
    let (training, held_out) = open(&folder, &paths).split().unwrap();
    assert_eq!([training.summary().documents, held_out.summary().documents], [2, 2]);
    let rows = LoaderConfig::new(1, 3800).in_order(&training).unwrap().read(0, 0..1);
    assert_eq!(Vec::from_iter(rows.documents().unwrap().spans()), [0..1900, 1900..3800]);
    assert_eq!(
        (&rows.inputs()[1899..1902], &rows.targets()[1899..1902]),
        (&[97, 255, 98][..], &[97, 98, 98][..])
    );
}

#[test]
fn among_tiny_sources_only_the_largest_gives_its_end() {
    let folder = Folder::new();
    let [a, b] = [("a", 198), ("b", 8)].map(|(name, length)| folder.write(name, name.repeat(length)));
    for paths in [[a.clone(), b.clone()], [b, a]] {
        assert_eq!(documents(&open(&folder, &paths).split().unwrap().1), ["aaaaaaaa\n".to_owned()].into());
    }
    let paths =
        ["longer", "short"].map(|text| folder.write(&format!("{text}.jsonl"), answers(&[text.into()])));
    assert_eq!(documents(&open(&folder, &paths).split().unwrap().1), ["short".to_owned()].into());
}

#[test]
fn a_stored_split_and_a_stored_sample_outlive_a_change_of_the_files() {
    let (folder, all) = (Folder::new(), [texts("big", 4000), texts("small", 100), texts("tiny", 3)]);
    let paths = [0, 1, 2].map(|at| folder.write(&format!("{at}.jsonl"), json_lines(&all[at])));
    let (apart, joined) =
        (open(&folder, &paths), folder.open("joined.jsonl", json_lines(&all.concat())).unwrap());
    let stored = |corpus: &Corpus| serde_json::from_value::<Summary>(json!(corpus.summary())).unwrap();
    let same = |got: &Corpus, want: &Corpus| {
        tokens(got) == tokens(want) && got.summary().difference(want.summary()).is_none()
    };

    let (training, held_out) = apart.split().unwrap();
    assert!(!same(&joined.split().unwrap().0, &training));
    let again = joined.split_as(&stored(&training)).unwrap();
    assert!(same(&again.0, &training) && same(&again.1, &held_out));
    let other = open(&folder, &paths[1..]);
    assert!(same(&other.split_as(&stored(&training)).unwrap().0, &other.split().unwrap().0));

    let sample = apart.sample();
    assert!(sample.tokens().abs_diff(1 << 15) < 200, "{sample:?}");
    let counts = ["small", "tiny"].map(|source| count(&documents(&sample), source));
    assert!(matches!(counts, [20..=35, 3]), "{counts:?}");
    assert!(same(&joined.sample_as(&stored(&sample)), &sample) && !same(&joined.sample(), &sample));
    assert!(same(&held_out.sample(), &held_out));
}

#[test]
fn a_loader_says_what_its_first_steps_read() {
    let (folder, digits) = (Folder::new(), Vec::from_iter((0..10).map(|digit| digit.to_string())));
    let text = folder.open("a.txt", "abcdefghijklmn").unwrap();
    let first = LoaderConfig::new(2, 2).in_order(&text).unwrap().read_by(2);
    assert_eq!(tokens(&first), b"abcdijkl".map(u32::from));
    let records = folder.open("a.jsonl", answers(&digits)).unwrap();
    let first = LoaderConfig::new(2, 5).in_order(&records).unwrap().read_by(1);
    assert_eq!(documents(&first), digits[..4].iter().cloned().collect());
}
