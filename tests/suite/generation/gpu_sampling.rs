//! A GPU draws every token but the first with kernels of its own, which must follow the host.

use std::iter::zip;

use burn::tensor::{DType, Device};
use burn_recurrent::generation::{GenerationConfig, Prompt};

use super::{gpus, greedy, run, with_attention, with_logits};
use crate::{
    blocks::harness::{refused, set_weights, weights},
    models::with_random_weights,
    support::{Logs, in_fresh_process},
};

/// One of 97 values, so that there are many ties.
fn scattered(last: usize, next: usize) -> f64 {
    ((next * 7919 + next / 1000 + last * 31) % 97) as f64 / 8.0 - 4.0
}

fn prompts(count: u32) -> impl Iterator<Item = Prompt> {
    (0..count).map(|seed| Prompt::new([seed, 5]).with_seed(seed.into()))
}

/// The logits ignore the last token, so a draw that rounding changes has no effect on later ones.
#[test]
fn a_seed_gives_the_hosts_tokens() {
    let usual = || GenerationConfig::new(26);
    let likeliest = Vec::from_iter((0..2500).filter(|&token| scattered(0, token as usize) > 7.7));
    let configs = [
        usual(),
        usual().with_temperature(0.0),
        usual().with_temperature(1e-300),
        usual().with_temperature(1e300).with_banned_tokens(&Vec::from_iter(6..2100)),
        usual().with_temperature(0.7).with_banned_tokens(&likeliest),
        usual().with_top_k(1),
        usual().with_top_k(40),
        usual().with_top_k(1500).with_temperature(9.0),
        usual().with_top_p(0.6),
        usual().with_top_p(1e-300),
        usual().with_top_p(0.9).with_temperature(9.0).with_banned_tokens(&likeliest),
        usual().with_top_k(70).with_top_p(0.55).with_temperature(0.2),
    ];
    for (name, device) in gpus() {
        let models = [&device, &Device::flex()].map(|device| with_logits(2500, 1, device, scattered));
        for (index, config) in configs.iter().enumerate() {
            let [got, want] = models.each_ref().map(|model| run(config, model, prompts(4)).concat());
            let changed = zip(&got, &want).filter(|(got, want)| got != want).count();
            assert!(got.len() == 104 && changed <= 1, "setting {index} on {name}: {got:?}, not {want:?}");
        }
    }
}

/// It has more segments than a cube has units, and its rows are taken three at a time. A few tokens have all the odds.
#[test]
fn a_large_vocabulary_gives_the_hosts_tokens() {
    let logit = |last, next| if next % 9973 == 809 { scattered(last, next) / 4.0 } else { -40.0 };
    for (name, device) in gpus() {
        let models = [&device, &Device::flex()].map(|device| with_logits(300_001, 2, device, logit));
        let usual = || GenerationConfig::new(4).with_repetition_penalty(1.7);
        for config in [usual().with_temperature(0.0), usual(), usual().with_top_k(20).with_top_p(0.8)] {
            let [got, want] = models.each_ref().map(|model| run(&config, model, prompts(4)));
            assert_eq!(got, want, "{config:?} on {name}");
        }
    }
}

#[test]
fn a_penalty_counts_the_prompt_and_every_new_token() {
    for (name, device) in gpus() {
        for offset in [0.0, -9.0] {
            let logit = |last, next| scattered(last, next) + offset;
            let models = [&device, &Device::flex()].map(|device| with_logits(70, 3, device, logit));
            let config = greedy(40).with_repetition_penalty(1.37).with_replay(true);
            let [got, want] = models.each_ref().map(|model| run(&config, model, prompts(3)));
            assert_eq!(got, want, "on {name}");
            assert_ne!(want, run(&greedy(40), &models[1], prompts(3)));
        }
    }
}

/// The first new token's embedding spoils the next logits, or else the penalty makes its own overflow.
#[test]
fn a_logit_that_is_not_finite_is_an_error() {
    let cases = [(f64::NAN, 100.0, 1.0, "NaN"), (1.0, 100.0, 1e-37, "inf"), (1.0, -100.0, 1e37, "-inf")];
    for (_, device) in gpus() {
        for (embedding, logit, penalty, found) in cases {
            let model = with_logits(4, 1, &device, |_, next| if next == 2 { logit } else { -500.0 });
            let mut weights = weights(&model);
            weights.get_mut("embedding.weight").unwrap().values[2] = embedding;
            let model = set_weights(model, &weights, DType::F32);
            for config in [greedy(3), GenerationConfig::new(3).with_top_p(0.9)] {
                let config = config.with_repetition_penalty(penalty).with_banned_tokens(&[0]);
                let mut generator = config.start(&model, [Prompt::new([0])]).unwrap();
                assert_eq!(generator.next().unwrap().unwrap().id, 2);
                refused(generator.next().unwrap(), &[&format!("logit of {found}")]);
                assert!(generator.next().is_none());
            }
        }
    }
}

/// A replay is queued one round ahead, so it has the stopped sequence's row, and it outlasts the generator.
#[test]
fn a_stop_during_replays_leaves_the_others_as_they_were() {
    in_fresh_process(
        concat!(module_path!(), "::a_stop_during_replays_leaves_the_others_as_they_were"),
        || {
            let logs = Logs::capture();
            let config =
                GenerationConfig::new(50).with_top_k(30).with_top_p(0.9).with_repetition_penalty(1.5);
            for (name, device) in gpus() {
                let model = with_random_weights(&with_attention(64, 8), &device, DType::F32);
                let mut generator = config.clone().with_replay(true).start(&model, prompts(3)).unwrap();
                let mut got = vec![Vec::new(); 3];
                for (rounds, live) in [(14, 3), (1, 2), (15, 1)] {
                    for token in generator.by_ref().take(rounds * live).map(Result::unwrap) {
                        got[token.sequence].push(token.id);
                    }
                    if live == 3 {
                        assert_eq!(logs.take_containing("is replayed").len(), 14 - 9 + 1, "on {name}");
                    }
                    generator.stop(3 - live);
                }
                drop(generator);
                let alone = prompts(3).map(|prompt| run(&config, &model, [prompt]).remove(0));
                for ((got, want), length) in zip(got, alone).zip([14, 15, 30]) {
                    assert_eq!(got, want[..length], "on {name}");
                }
            }
            String::new()
        },
    );
}
