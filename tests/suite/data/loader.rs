//! What the rows hold, and in which order.

use std::collections::HashSet;

use burn_recurrent::data::{Corpus, Loader, LoaderConfig, Rows, Tokenizer};

use super::{Folder, assert_refused, tokens};

fn corpus(texts: &[impl AsRef<str>]) -> Corpus {
    Corpus::from_texts("texts", &texts.iter().map(AsRef::as_ref).collect::<Vec<_>>(), &Tokenizer::bytes())
        .unwrap()
}

/// Documents of these lengths, in which no token but the end token, 0, occurs twice.
fn numbered(lengths: &[usize]) -> Corpus {
    let (folder, mut letters) = (Folder::new(), '\u{4e00}'..);
    let texts: Vec<String> = lengths.iter().map(|&length| letters.by_ref().take(length).collect()).collect();
    let lines =
        texts.concat().chars().zip(1..).map(|(c, number)| format!("{number} '{c}' 3\n")).collect::<String>();
    let tokenizer = Tokenizer::open(folder.write("vocab.txt", lines)).unwrap();
    Corpus::from_texts("numbered", &texts.iter().map(|text| &**text).collect::<Vec<_>>(), &tokenizer).unwrap()
}

fn spans(rows: &Rows) -> Vec<std::ops::Range<usize>> {
    let [batch, time] = rows.dims();
    let whole_rows = || (0..batch).map(|row| row * time..(row + 1) * time).collect();
    rows.documents().map_or_else(whole_rows, |documents| documents.spans().collect())
}

#[test]
fn a_document_begins_where_the_input_is_the_end_token() {
    let loader = LoaderConfig::new(2, 3).in_order(&numbered(&[2, 4, 1])).unwrap();
    let [first, second] = [0, 1].map(|step| loader.read(step, 0..2));
    assert_eq!((first.inputs(), first.targets()), (&[0, 1, 2, 5, 6, 0][..], &[1, 2, 0, 6, 0, 7][..]));
    assert_eq!((spans(&first), first.continues()), (vec![0..3, 3..5, 5..6], &[false, false][..]));
    assert_eq!((second.inputs(), second.targets()), (&[0, 3, 4, 7, 0, 0][..], &[3, 4, 5, 0, -1, -1][..]));
    assert_eq!((second.documents(), second.continues()), (None, &[false, true][..]));
    assert_eq!((second.counted_targets(), second.bytes(), loader.steps_per_epoch()), (4, 9, 2));
}

/// Plays a model whose state is all that it has read, which must be a stretch of one document.
#[test]
fn no_state_ever_holds_two_documents() {
    let lengths: Vec<_> = (0..60).map(|index| index * 7 % 23 + 1).chain([900]).collect();
    let (training, _) = numbered(&lengths).split().unwrap();
    let all = tokens(&training);
    let documents: Vec<Vec<_>> =
        all.split_inclusive(|&t| t == 0).map(|tokens| [&[0], tokens].concat()).collect();
    for windows in [1, 4] {
        let loader = LoaderConfig::new(3, 8).with_windows(windows).shuffled(&training).unwrap();
        let (mut states, mut longest, mut packed) = (vec![Vec::new(); 3], 0, 0);
        for rows in (0..400).map(|step| loader.read(step, 0..3)) {
            assert_eq!(rows.counted_targets(), 24);
            assert!(rows.documents().is_none_or(|documents| documents.count() > 3));
            packed += usize::from(rows.documents().is_some());
            for span in spans(&rows) {
                let (row, starts_row) = (span.start / 8, span.start % 8 == 0);
                if !(starts_row && rows.continues()[row]) {
                    states[row].clear();
                }
                states[row].extend(rows.inputs()[span.clone()].iter().map(|&token| token as u32));
                assert_eq!(rows.inputs()[span.start + 1..span.end], rows.targets()[span.start..span.end - 1]);
                let read = [&states[row][..], &[rows.targets()[span.end - 1] as u32]].concat();
                assert!(
                    documents.iter().any(|tokens| tokens.windows(read.len()).any(|part| part == read)),
                    "{read:?}"
                );
                longest = longest.max(states[row].len());
            }
        }
        assert_eq!(longest, 8 * windows);
        assert!((1..400).contains(&packed));
    }
}

fn targets(loader: &Loader, steps: std::ops::Range<u64>, rows: usize) -> Vec<i32> {
    steps.flat_map(|step| loader.read(step, 0..rows).targets().to_vec()).collect()
}

#[test]
fn each_epoch_is_another_permutation() {
    for (passages, windows) in [(1, 1), (2, 3), (5, 1), (16, 2), (17, 1), (300, 2)] {
        let corpus = numbered(&[passages * windows * 4 + 2]);
        let config = LoaderConfig::new(1, 4).with_windows(windows);
        let mut orders = HashSet::new();
        for (seed, epoch) in [(0, 0), (0, 1), (1, 0), (1, 1 << 40)] {
            let loader = config.with_seed(seed).shuffled(&corpus).unwrap();
            let steps = loader.steps_per_epoch();
            let order = targets(&loader, epoch * steps..(epoch + 1) * steps, 1);
            assert_eq!(order.iter().collect::<HashSet<_>>().len() as u64, corpus.tokens() - 3);
            assert_eq!(order.len() as u64, corpus.tokens() - 3);
            let neighbours = order.windows(2).filter(|pair| pair[1] == pair[0] + 1).count();
            assert!(passages < 300 || neighbours < order.len() - 290, "the passages are barely shuffled");
            orders.insert(order);
        }
        assert!(passages < 5 || orders.len() == 4);
    }
}

#[test]
fn the_order_that_stored_runs_rely_on_stays() {
    let loader = LoaderConfig::new(4, 1).with_seed(7).with_windows(2).shuffled(&numbered(&[1000])).unwrap();
    assert_eq!(
        [targets(&loader, 0..2, 4), targets(&loader, 999..1000, 4)].concat(),
        [8, 843, 468, 907, 9, 844, 469, 908, 582, 98, 728, 116]
    );
}

#[test]
fn ranks_and_micro_batches_share_out_one_batch() {
    let loader =
        LoaderConfig::new(6, 5).with_seed(3).with_windows(3).shuffled(&numbered(&[30, 4, 9, 70])).unwrap();
    for (parts, step) in loader.prefetch(10, [0..1, 1..4, 4..6]).zip(10..50) {
        let whole = loader.read(step, 0..6);
        assert_eq!(parts[1], loader.read(step, 1..4));
        assert_eq!(parts.iter().flat_map(Rows::inputs).copied().collect::<Vec<_>>(), whole.inputs());
        assert_eq!(parts.iter().flat_map(Rows::targets).copied().collect::<Vec<_>>(), whole.targets());
        assert_eq!(parts.iter().flat_map(Rows::continues).copied().collect::<Vec<_>>(), whole.continues());
        let lengths = |rows: &Rows| spans(rows).into_iter().map(|span| span.len());
        assert!(parts.iter().flat_map(lengths).eq(lengths(&whole)));
    }
}

#[test]
fn reading_in_order_predicts_every_token_once() {
    let corpus = numbered(&[40, 1, 58]);
    for (rows, context) in [(1, 1), (3, 7), (2, 51), (4, 200), (150, 2)] {
        let loader = LoaderConfig::new(rows, context).in_order(&corpus).unwrap();
        let steps = 0..loader.steps_per_epoch();
        let row = |row: usize| {
            steps
                .clone()
                .flat_map(|step| loader.read(step, row..row + 1).targets().to_vec())
                .collect::<Vec<_>>()
        };
        let predicted: Vec<_> =
            (0..rows).flat_map(row).filter_map(|target| u32::try_from(target).ok()).collect();
        assert_eq!(predicted, tokens(&corpus));
        assert_eq!(steps.map(|step| loader.read(step, 0..rows).bytes()).sum::<u64>(), 3 * 99);
    }
}

#[test]
fn few_documents_give_their_last_twentieth_from_a_document_s_start_if_one_is_near() {
    let cases: [(&[usize], _, _); 5] = [
        (&[999], [950, 50], [1, 1]),
        (&[949, 49], [950, 50], [1, 1]),
        (&[959, 19, 19], [960, 40], [1, 2]),
        (&[989, 9], [950, 50], [1, 2]),
        (&[10_999_999], [10_500_000, 500_000], [1, 1]),
    ];
    for (lengths, sizes, documents) in cases {
        let whole = corpus(
            &lengths
                .iter()
                .map(|&length| "abcdefg".repeat(length / 7 + 1)[..length].to_owned())
                .collect::<Vec<_>>(),
        );
        let parts: [_; 2] = whole.split().unwrap().into();
        assert_eq!(parts.each_ref().map(Corpus::tokens), sizes);
        assert_eq!(parts.each_ref().map(|part| part.summary().documents), documents);
        assert!(parts.each_ref().map(tokens).concat() == tokens(&whole));
        assert!(parts[0].summary().difference(whole.summary()).is_some());
    }
}

#[test]
fn too_little_data_and_empty_batches_are_refused() {
    let (training, _) = corpus(&["a".repeat(39)]).split().unwrap();
    let shuffled =
        |rows, context, windows| LoaderConfig::new(rows, context).with_windows(windows).shuffled(&training);
    assert_eq!(shuffled(9, 38, 8).unwrap().read(5, 0..9).counted_targets(), 9 * 38);
    assert_refused(
        shuffled(1, 39, 1),
        &["texts (training part): has 38 tokens, too few for a context of 39"],
    );
    assert_refused(shuffled(0, 1, 1), &["`rows` is 0"]);
    assert_refused(shuffled(1, 0, 1), &["`context` is 0"]);
    assert_refused(shuffled(1, 1, 0), &["`windows` is 0"]);
    assert_refused(shuffled(usize::MAX, 2, 1), &["past the limit"]);
}
