//! Rows from several corpora.

use std::collections::BTreeSet;

use burn_recurrent::data::{Corpus, LoaderConfig, Mixture, Rows, Tokenizer};
use serde_json::json;

use super::{Folder, assert_refused, world};

fn corpus(text: &str) -> Corpus {
    Corpus::from_texts("texts", &[text], &Tokenizer::bytes()).unwrap()
}

/// Each has one letter of its own.
fn letters() -> [Corpus; 3] {
    [("a", 999), ("b", 99), ("c", 4999)].map(|(letter, count)| corpus(&letter.repeat(count)))
}

fn counts<const N: usize>(
    mixture: &Mixture,
    steps: std::ops::Range<u64>,
    rows: usize,
    letters: [u8; N],
) -> [usize; N] {
    let inputs = Vec::from_iter(steps.flat_map(|step| mixture.read(step, 0..rows).inputs().to_vec()));
    letters.map(|letter| inputs.iter().filter(|&&token| token == i32::from(letter)).count())
}

fn contents(rows: &Rows) -> (Vec<i32>, Vec<i32>, Vec<bool>) {
    (rows.inputs().into(), rows.targets().into(), rows.continues().into())
}

#[test]
fn every_stretch_of_steps_has_each_share_whatever_the_sizes() {
    let [a, b, c] = letters();
    let mixture = LoaderConfig::new(4, 10).mixed([(&a, 5.0), (&b, 3.0), (&c, 2.0)]).unwrap();
    for first in [0, 7, 1 << 40] {
        let got = counts(&mixture, first..first + 50, 4, *b"abc");
        assert!(got.iter().zip([1000, 600, 400]).all(|(got, want)| got.abs_diff(want) <= 20), "{got:?}");
    }
    assert_eq!(mixture.epochs(50), [1.0, 6.0, 0.08]);
}

#[test]
fn padding_does_not_count_towards_a_share() {
    let line = json!({"prompt": "p".repeat(5), "answer": "pppp"}).to_string() + "\n";
    let answers = Folder::new().open("answers.jsonl", line.repeat(50)).unwrap();
    let mixture = LoaderConfig::new(2, 16).mixed([(&answers, 1.0), (&letters()[2], 1.0)]).unwrap();
    // A row holds one record: nine letters and its end.
    let [prompts, text] = counts(&mixture, 0..130, 2, *b"pc");
    assert!((prompts * 10 / 9).abs_diff(text) <= 32, "{prompts} and {text}");
}

#[test]
fn a_row_depends_only_on_the_seed_and_the_step() {
    let numbers =
        |first| corpus(&String::from_iter((first..first + 300).map(|number: u32| format!("{number} "))));
    let (small, large) = (numbers(0), numbers(5000));
    let open = |seed| {
        LoaderConfig::new(6, 8).with_windows(3).with_seed(seed).mixed([(&small, 1.0), (&large, 2.5)]).unwrap()
    };
    let (mixture, again) = (open(1), open(1));
    for step in (0..40).rev() {
        let (whole, part) = (mixture.read(step, 0..6), again.read(step, 2..5));
        assert_eq!((&whole.inputs()[16..40], &whole.continues()[2..5]), (part.inputs(), part.continues()));
        // A row that goes on has the input that its last target promised.
        for row in (0..6).filter(|&row| whole.continues()[row]) {
            assert_eq!(whole.inputs()[8 * row], mixture.read(step - 1, row..row + 1).targets()[7]);
        }
    }
    assert!(mixture.read(1, 0..6).continues().contains(&true));
    assert_ne!(mixture.read(0, 0..6).inputs(), open(2).read(0, 0..6).inputs());
}

#[test]
fn one_corpus_gives_the_rows_of_a_loader() {
    let lines =
        (0..40).map(|n| json!({"prompt": format!("{n}?"), "answer": "y".repeat(1 + n % 9)}).to_string());
    let answers = Folder::new().open("answers.jsonl", String::from_iter(lines)).unwrap();
    for (corpus, windows) in
        [(&answers, 1), (&corpus(&super::novel()[..900]), 1), (&corpus(&super::novel()[..900]), 4)]
    {
        let config = LoaderConfig::new(3, 16).with_windows(windows).with_seed(5);
        let (loader, mixture) = (config.shuffled(corpus).unwrap(), config.mixed([(corpus, 0.3)]).unwrap());
        assert_eq!(mixture.steps_per_epoch(), loader.steps_per_epoch());
        for step in 0..60 {
            let (got, want) = (mixture.read(step, 0..3), loader.read(step, 0..3));
            assert_eq!(
                (contents(&got), got.documents(), got.bytes()),
                (contents(&want), want.documents(), want.bytes())
            );
        }
    }
}

#[test]
fn a_corpus_is_read_through_before_it_repeats_even_across_a_skip() {
    let (text, other) = (corpus(&super::novel()[..1599]), corpus(&"\0".repeat(99)));
    let open = |rows| LoaderConfig::new(rows, 16).mixed([(&text, 1.0), (&other, 1.0)]).unwrap();
    let rows = |mixture: Mixture, steps, rows| {
        let inputs =
            Vec::from_iter((0..steps).flat_map(|step| mixture.read(step, 0..rows).inputs().to_vec()));
        Vec::from_iter(inputs.chunks(16).filter(|row| !row.contains(&0)).map(<[_]>::to_vec))
    };
    let seen = [rows(open(4), 20, 4), rows(open(2).skipping(&[40 * 16, 0]), 55, 2)].concat();
    assert_eq!((seen.len(), BTreeSet::from_iter(&seen).len()), (95, 95));
}

#[test]
fn bad_mixtures_are_named() {
    let (config, [a, ..]) = (LoaderConfig::new(2, 4), letters());
    assert_refused(config.mixed([]), &["at least one corpus"]);
    for weight in [0.0, -1.0, f64::NAN, f64::INFINITY] {
        assert_refused(config.mixed([(&a, 1.0), (&a, weight)]), &["texts", &format!("weight is {weight}")]);
    }
    let other = Corpus::from_texts("other", &[&super::documents()[0]], &world()).unwrap();
    assert_refused(config.mixed([(&a, 1.0), (&other, 1.0)]), &["other", "tokenizer"]);
}
