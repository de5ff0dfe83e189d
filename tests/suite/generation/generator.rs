//! Which tokens a generator gives, and when it stops.

use std::{fs, iter::zip, sync::atomic::Ordering::Relaxed, thread};

use burn::tensor::{DType, Device};
use burn_recurrent::{
    blocks::GatedAttentionConfig,
    checkpoints,
    data::Tokenizer,
    generation::{Finish, GenerationConfig, Prompt},
    models::{Architecture, LanguageModel, LanguageModelConfig, ModelState},
};
use safetensors::SafeTensors;

use super::{bigram, greedy, run, with_attention};
use crate::{
    blocks::harness::refused,
    models::{hybrid, tokens, training::HEAP_BYTES, with_random_weights},
    support::{Array, Logs, devices, in_fresh_process, in_fresh_process_with},
};

fn made_up(length: usize, vocabulary: u32) -> Vec<u32> {
    (0..length as u32).map(|place| (place * 7 + place / 5) % vocabulary).collect()
}

/// The logits after each token and the final state, from one pass without a single step.
fn whole_pass(model: &LanguageModel, ids: &[u32]) -> (Array, ModelState) {
    let (logits, state) = model.forward(tokens(1, ids.iter().map(|&id| id as i32), &Device::flex()), None);
    (Array::from_tensor(logits), state)
}

#[test]
fn greedy_tokens_are_upstreams() {
    let folders =
        Vec::from_iter(fs::read_dir("tests/fixtures/models").unwrap().map(|entry| entry.unwrap().path()));
    assert!(folders.len() >= 5);
    for folder in folders {
        let bytes = fs::read(folder.join("expected.safetensors")).unwrap();
        let [prompt, want] = ["in.prompt_ids", "out.greedy_ids"].map(|name| {
            let ids = SafeTensors::deserialize(&bytes).unwrap().tensor(name).unwrap();
            Vec::from_iter(ids.data().as_chunks().0.iter().map(|&id| i64::from_le_bytes(id) as u32))
        });
        for (name, device) in devices() {
            let model = checkpoints::load(&folder, &device).unwrap();
            let got = run(&greedy(want.len()), &model, [Prompt::new(prompt.clone())]);
            assert_eq!(got[0], want, "{} on {name}", folder.display());
        }
    }
}

/// The longest prompts end one token into a piece, and just before the end of one.
#[test]
fn each_token_is_the_likeliest_of_a_whole_pass() {
    let judge = with_random_weights(&with_attention(16, 8), &Device::flex(), DType::F32);
    for (name, device) in devices() {
        let model = with_random_weights(&with_attention(16, 8), &device.autodiff(), DType::F32);
        let prompts = [1, 2049, 5, if name == "cpu" { 1023 } else { 70 }].map(|length| made_up(length, 16));
        for (prompt, got) in zip(&prompts, run(&greedy(6), &model, prompts.clone().map(Prompt::new))) {
            let (logits, _) = whole_pass(&judge, &[&prompt[..], &got].concat());
            assert_eq!(got.len(), 6);
            for (row, token) in zip(logits.values.chunks(16).skip(prompt.len() - 1), got) {
                let best = row.iter().copied().fold(f64::MIN, f64::max);
                assert!(best - row[token as usize] < 1e-4, "{token} after {} tokens on {name}", prompt.len());
            }
        }
    }
}

#[test]
fn a_sequence_does_not_depend_on_its_batch() {
    let config = GenerationConfig::new(12).with_temperature(1.5).with_end_tokens(&[3]);
    let prompts = [(4, 1), (4, 2), (1, 1), (9, 3), (4, 1), (2, 5)];
    let prompts = prompts.map(|(length, seed)| Prompt::new(made_up(length, 16)).with_seed(seed));
    for (name, device) in devices() {
        let model = with_random_weights(&with_attention(16, 8), &device, DType::F32);
        let together = run(&config, &model, prompts.clone());
        let alone = prompts.clone().map(|prompt| run(&config, &model, [prompt]).remove(0));
        assert_eq!(together, alone, "on {name}");
        assert!(alone[0] == alone[4] && alone[0] != alone[1], "the seed decides");
        let leaves_early = |pair: &[Vec<u32>]| pair[0].len() < pair[1].len();
        assert!(alone.windows(2).any(leaves_early), "some row should move up: {alone:?}");
    }
}

/// Sequences leave during replays. The model, the generator's start and its end each have their own thread.
#[test]
fn replay_changes_no_token() {
    in_fresh_process(concat!(module_path!(), "::replay_changes_no_token"), || {
        let logs = Logs::capture();
        let config = GenerationConfig::new(60).with_temperature(1.5).with_end_tokens(&[3]);
        let prompts = [1, 2, 3, 4].map(|seed| Prompt::new(made_up(seed, 64)).with_seed(seed as u64));
        for (name, device) in devices() {
            for (model, has_cache) in [(hybrid(64, 8), false), (with_attention(64, 8), true)] {
                let model = with_random_weights(&model, &device, DType::F32);
                let draw = |replay| {
                    let (config, model, prompts) =
                        (config.clone().with_replay(replay), model.clone(), prompts.clone());
                    let mut generator =
                        thread::spawn(move || config.start(&model, prompts).unwrap()).join().unwrap();
                    let first = Vec::from_iter(generator.by_ref().take(60).map(Result::unwrap));
                    let rest =
                        thread::spawn(|| Vec::from_iter(generator.map(Result::unwrap))).join().unwrap();
                    ([first, rest].concat(), logs.take_containing("is replayed").len())
                };
                let [(want, never), (got, replays)] = [false, true].map(draw);
                assert_eq!(got, want, "on {name}");
                let ends = [Finish::EndToken, Finish::MaxTokens]
                    .map(|end| want.iter().position(|token| token.finish == Some(end)));
                assert!(has_cache || ends[0] > Some(40) && ends[1].is_some(), "the ends are at {ends:?}");
                let is_due = name != "cpu";
                assert!(
                    never == 0 && if is_due { replays > 10 } else { replays == 0 },
                    "{replays} replays on {name}"
                );
            }
        }
        String::new()
    });
}

/// A recording has room for 512 tokens.
#[test]
fn replays_go_on_when_the_cache_is_full() {
    let test = concat!(module_path!(), "::replays_go_on_when_the_cache_is_full");
    in_fresh_process(test, || {
        let (logs, blocks) = (Logs::capture(), vec![GatedAttentionConfig::new(8).with_head_size(8).into()]);
        let config = LanguageModelConfig::new(Architecture::GatedDelta, 16, 8, blocks);
        for (name, device) in devices().into_iter().filter(|(name, _)| *name != "cpu") {
            let model = with_random_weights(&config, &device, DType::F32);
            let draw =
                |replay| run(&GenerationConfig::new(540).with_replay(replay), &model, [Prompt::new([1, 2])]);
            assert_eq!(draw(true), draw(false), "on {name}");
            assert_eq!(logs.take_containing("is replayed").len(), 540 - 9, "on {name}");
        }
        String::new()
    });
}

#[test]
fn a_prompt_goes_on_from_a_state() {
    let model = with_random_weights(&with_attention(16, 8), &Device::flex().autodiff(), DType::F32);
    let (all, config) = (made_up(30, 16), GenerationConfig::new(20).with_temperature(0.3));
    let rest = Prompt::new(&all[28..]);
    let resumed = rest.clone().with_state(whole_pass(&model, &all[..28]).1);
    let got = run(&config, &model, [Prompt::new(all), resumed.clone(), resumed, rest]);
    assert!(got[0] == got[1] && got[1] == got[2] && got[2] != got[3], "{got:?}");
}

#[test]
fn sequences_stop_at_any_end_token_or_at_the_limit() {
    let counter = bigram(16, |last, next| f64::from(next == (last + 1) % 16));
    let generator = greedy(3).with_end_tokens(&[4, 99]).with_end_tokens(&[9]);
    let generator = generator.start(&counter, [[2], [8], [12], [6]].map(Prompt::new)).unwrap();
    let got = generator.map(Result::unwrap).map(|token| (token.sequence, token.id, token.finish));
    let (end, limit) = (Some(Finish::EndToken), Some(Finish::MaxTokens));
    let want = [
        (0, 3, None),
        (1, 9, end),
        (2, 13, None),
        (3, 7, None),
        (0, 4, end),
        (2, 14, None),
        (3, 8, None),
        (2, 15, limit),
        (3, 9, end),
    ];
    assert_eq!(Vec::from_iter(got), want);
}

#[test]
fn padding_and_banned_tokens_are_never_drawn() {
    let model = bigram(264, |_, next| next as f64);
    let first =
        |config: GenerationConfig| config.start(&model, [Prompt::new([0])]).unwrap().next().unwrap().unwrap();
    for config in [greedy(2), GenerationConfig::new(2).with_temperature(0.01).with_top_k(3)] {
        assert_eq!(first(config.clone()).id, 263);
        let config = config.with_tokenizer(&Tokenizer::bytes());
        assert_eq!((first(config.clone()).id, first(config.clone()).finish), (255, Some(Finish::EndToken)));
        assert_eq!(first(config.clone().with_banned_tokens(&[255, 254])).id, 253);
        assert_eq!(first(config.with_end_tokens(&[260])).id, 260);
    }
}

#[test]
fn bad_settings_prompts_and_models_are_refused() {
    let (model, one) = (bigram(4, |_, _| 0.0), || [Prompt::new([0])]);
    for (config, name) in [
        (greedy(0), "max_tokens"),
        (greedy(1).with_temperature(-1.0), "temperature"),
        (greedy(1).with_temperature(f64::NAN), "temperature"),
        (greedy(1).with_top_k(0), "top_k"),
        (greedy(1).with_top_p(0.0), "top_p"),
        (greedy(1).with_top_p(1.01), "top_p"),
        (greedy(1).with_banned_tokens(&[0, 1, 2, 3]), "banned_tokens"),
    ] {
        refused(config.start(&model, one()), &[name]);
    }
    refused(greedy(1).start(&model, []), &["`prompts` is empty"]);
    refused(greedy(1).start(&model, [Prompt::new([0]), Prompt::new([])]), &["no token in prompt 1"]);
    refused(greedy(1).start(&model, [Prompt::new([0, 4])]), &["token 4", "tokenizer"]);
    refused(greedy(1).start(&bigram(4, |_, _| f64::NAN), one()), &["logit of NaN"]);

    let other = with_random_weights(&hybrid(4, 4), &Device::flex(), DType::F32);
    let state = whole_pass(&other, &[1, 2]).1;
    let from = |state: ModelState| [Prompt::new([0]).with_state(state)];
    refused(greedy(1).start(&other, from(state.clone().select(&[0, 0]).unwrap())), &["state of 2 sequences"]);
    refused(greedy(1).start(&model, from(state)), &["state", "blocks"]);
}

#[test]
fn a_recurrent_model_holds_as_much_at_position_100_000_as_at_100() {
    let test = concat!(module_path!(), "::a_recurrent_model_holds_as_much_at_position_100_000_as_at_100");
    // A worker allocates when it first takes a step, so with several the count depends on the scheduler.
    in_fresh_process_with(test, &[("RAYON_NUM_THREADS", "1")], || {
        let model = with_random_weights(&hybrid(16, 4), &Device::flex(), DType::F32);
        let held = |position: usize| {
            let mut generator = greedy(200).start(&model, [Prompt::new(made_up(position - 1, 16))]).unwrap();
            [2, 100].map(|tokens| {
                generator.nth(tokens).unwrap().unwrap();
                HEAP_BYTES.load(Relaxed)
            })
        };
        let ([early, _], late) = (held(100), held(100_000));
        // The test harness allocates too. One byte for each position would be 25 times this.
        assert!(late.iter().all(|&late| late < early + 4096), "{early} bytes grew to {late:?}");
        String::new()
    });
}
