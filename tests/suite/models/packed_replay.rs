//! One graph replays batches whose documents differ, and changes no bit.

use burn::tensor::{DType, Device};
use burn_recurrent::{
    Documents,
    blocks::{GatedAttentionConfig, GatedDeltaNetConfig, GatedMlpConfig, GruConfig, Precision},
    data::{CorpusConfig, LoaderConfig, Rows, Tokenizer},
    models::{Architecture, LanguageModel, LanguageModelConfig},
    ops::Path,
    train::{Batch, ClippedAdamWConfig, TrainerConfig},
};

use super::{hybrid, tokens, with_random_weights};
use crate::{
    blocks::harness::weights,
    support::{Array, Logs, Target, in_fresh_process, targets},
};

const TIME: usize = 70;

/// Each path of each GPU, in the precision that training takes there.
fn gpu_targets() -> impl Iterator<Item = Target> {
    let is_usual = |target: &Target| (target.path == Path::TensorCore) == (target.dtype == DType::BF16);
    targets()
        .into_iter()
        .filter(move |target| target.is_gpu() && target.dtype != DType::F16 && is_usual(target))
}

fn model(config: LanguageModelConfig, target: &Target) -> LanguageModel {
    let precision = if target.is_half() { Precision::Bf16 } else { Precision::Input };
    let config = config.with_precision(precision);
    with_random_weights(&config, &target.device.clone().autodiff(), DType::F32).with_path(target.path)
}

/// Documents that start at these tokens, and at each row's first.
fn starting_at(starts: &[usize], dims @ [rows, time]: [usize; 2]) -> Option<Documents> {
    let resets = Vec::from_iter((0..rows * time).map(|token| starts.contains(&token)));
    Some(Documents::from_reset_mask(&resets, dims).unwrap())
}

fn batch(index: usize, [rows, time]: [usize; 2], documents: &Option<Documents>, device: &Device) -> Batch {
    let ids =
        |first| tokens(rows, (first..first + rows * time).map(|place| (place % 23 * 7 % 32) as i32), device);
    Batch::new(ids(index), ids(index + 1)).with_documents(documents)
}

/// Trains with and without replay, and returns which steps were replayed.
fn replays(target: &Target, model: &LanguageModel, recompute: bool, steps: &[Vec<Batch>]) -> Vec<bool> {
    let train = |replay| {
        let config = TrainerConfig::new(ClippedAdamWConfig::new()).with_recompute(recompute);
        let mut trainer = config.with_replay(replay).init(model.clone()).unwrap();
        // The chunks that only fill a capacity then hold NaNs.
        drop(target.spoil_memory(0));
        let steps = Vec::from_iter(steps.iter().map(|step| trainer.step_over(1e-2, step.clone()).unwrap()));
        let figures = steps.iter().flat_map(|step| [&step.loss, &step.gradient_norm]).cloned();
        let figures = Vec::from_iter(figures.map(Array::from_tensor));
        (Vec::from_iter(steps.iter().map(|step| step.replayed)), figures, weights(&trainer.into_model()))
    };
    let ((replayed, figures, end), (_, eager_figures, eager_end)) = (train(true), train(false));
    assert_eq!(figures, eager_figures, "on {target}");
    assert!(end == eager_end, "the weights differ on {target}");
    replayed
}

#[test]
fn one_graph_serves_any_documents_until_they_outgrow_it() {
    in_fresh_process(
        concat!(module_path!(), "::one_graph_serves_any_documents_until_they_outgrow_it"),
        || {
            let (dims, many) = ([2, TIME], Vec::from_iter((0..2 * TIME).step_by(5)));
            let padded = |lengths: [usize; 2]| Some(Documents::from_padded_lengths(&lengths, TIME).unwrap());
            let packings = [
                (starting_at(&[9], dims), false),
                (starting_at(&[1, 2, 100], dims), false),
                (starting_at(&[65], dims), true),
                (None, true),
                (starting_at(&[3, 4, 69, 71, 139], dims), true),
                // Each new recording waits twice as long.
                (starting_at(&many, dims), false),
                (padded([TIME, 5]), false),
                (starting_at(&[64], dims), false),
                (padded([0, 66]), false),
                (starting_at(&[30], dims), true),
                (padded([1, TIME]), true),
                (starting_at(&many, dims), true),
            ];
            let logs = Logs::capture();
            for target in gpu_targets() {
                let steps = packings.iter().enumerate().map(|(index, (documents, _))| {
                    vec![
                        batch(index, dims, documents, &target.device).continuing_rows(&[true, index % 3 > 0]),
                    ]
                });
                let replayed =
                    replays(&target, &model(hybrid(32, 64), &target), false, &Vec::from_iter(steps));
                assert_eq!(
                    replayed,
                    packings.each_ref().map(|(_, replays)| *replays),
                    "on {target}: {:?}",
                    logs.take_warnings()
                );
            }
            String::new()
        },
    );
}

#[test]
fn the_first_graph_has_room_for_the_fullest_row_of_answers() {
    in_fresh_process(
        concat!(module_path!(), "::the_first_graph_has_room_for_the_fullest_row_of_answers"),
        || {
            // Four records take a row each, and the others share one.
            let (folder, lengths) = (tempfile::tempdir().unwrap(), [TIME - 2; 4].into_iter().chain([2; 17]));
            let record =
                |length| format!("{}\n", serde_json::json!({"prompt": "q", "answer": "a".repeat(length)}));
            let file = folder.path().join("pairs.jsonl");
            std::fs::write(&file, String::from_iter(lengths.map(record))).unwrap();
            let corpus = CorpusConfig::new([file]).with_cache(folder.path().join("cache"));
            let corpus = corpus.open(&Tokenizer::bytes()).unwrap();
            let loader = LoaderConfig::new(1, TIME).mixed([(&corpus, 1.0)]).unwrap();
            let mut rows = Vec::from_iter((0..5).map(|step| loader.read(step, 0..1)));
            rows.sort_by_key(|rows| rows.documents().map(Documents::count));

            let block = GatedDeltaNetConfig::new(64).with_key_size(64).with_value_size(64).into();
            let config = LanguageModelConfig::new(Architecture::GatedDelta, 256, 64, vec![block]);
            for target in gpu_targets() {
                let batch = |rows: &Rows| Batch::from_rows(rows, &target.device);
                let replayed =
                    |steps: Vec<_>| replays(&target, &model(config.clone(), &target), false, &steps);
                let steps = rows.iter().map(|rows| vec![batch(rows)]).collect();
                assert_eq!(replayed(steps), [false, false, true, true, true], "on {target}");
                let steps = rows.iter().map(|rows| vec![batch(rows).with_fullest_row(0)]).collect();
                assert_eq!(replayed(steps), [false, false, true, true, false], "on {target}");
            }
            String::new()
        },
    );
}

#[test]
fn attention_and_accumulation_replay_with_changing_documents() {
    let test = concat!(module_path!(), "::attention_and_accumulation_replay_with_changing_documents");
    in_fresh_process(test, || {
        let (dims, starts) = ([2, TIME], [&[9][..], &[1, 2, 100], &[65], &[], &[3, 4, 69, 71], &[66, 75]]);
        let attention = GatedAttentionConfig::new(64).with_head_size(32).into();
        let config = LanguageModelConfig::new(Architecture::GatedDelta, 32, 64, vec![attention]);
        for (target, recompute) in gpu_targets().zip([false, true].into_iter().cycle()) {
            let batches = starts.iter().enumerate().map(|(index, starts)| {
                let batch = batch(index, dims, &starting_at(starts, dims), &target.device);
                if recompute { batch.stateless() } else { batch }
            });
            let steps = Vec::from_iter(Vec::from_iter(batches).chunks(2).map(<[_]>::to_vec));
            let replayed = replays(&target, &model(config.clone(), &target), recompute, &steps);
            assert_eq!(replayed, [false, true, true], "on {target}");
        }
        String::new()
    });
}

#[test]
fn a_graph_serves_documents_whether_or_not_they_are_long_enough_to_split() {
    let test =
        concat!(module_path!(), "::a_graph_serves_documents_whether_or_not_they_are_long_enough_to_split");
    in_fresh_process(test, || {
        let (dims, starts) =
            ([1, 700], [&[200, 400][..], &[350], &[100, 300, 500], &[10], &[690, 695], &[250, 500]]);
        for target in gpu_targets().filter(Target::is_chunked) {
            let steps = starts.iter().enumerate().map(|(index, starts)| {
                vec![batch(index, dims, &starting_at(starts, dims), &target.device).stateless()]
            });
            let replayed = replays(&target, &model(hybrid(32, 64), &target), false, &Vec::from_iter(steps));
            assert_eq!(replayed, [false, false, true, true, true, true], "on {target}");
        }
        String::new()
    });
}

#[test]
fn a_model_that_reads_its_documents_is_not_replayed_with_others() {
    let test = concat!(module_path!(), "::a_model_that_reads_its_documents_is_not_replayed_with_others");
    in_fresh_process(test, || {
        let (logs, dims) = (Logs::capture(), [2, TIME]);
        // The GRU's launches follow from the longest document.
        let blocks = vec![GruConfig::new(8, 8).into(), GatedMlpConfig::new(8).into()];
        let config = LanguageModelConfig::new(Architecture::GatedDelta, 32, 8, blocks);
        for target in gpu_targets().filter(|target| !target.is_chunked()) {
            let steps = (0..5)
                .map(|index| vec![batch(index, dims, &starting_at(&[9 + index], dims), &target.device)]);
            let replayed = replays(&target, &model(config.clone(), &target), false, &Vec::from_iter(steps));
            assert_eq!(replayed, [false; 5], "on {target}");
            assert!(logs.take_warnings().iter().any(|warning| warning.contains("changing documents")));
        }
        String::new()
    });
}
