//! The distribution that tokens are drawn from.

use std::iter::zip;

use burn_recurrent::generation::{GenerationConfig, Prompt};

use super::{bigram, run};

const ODDS: [f64; 6] = [0.1, 0.4, 0.02, 0.25, 0.15, 0.08];
const SEQUENCES: usize = 40;
const TOKENS: usize = 200;

/// Each count must be within four standard deviations, and so exactly 0 where the odds are.
#[track_caller]
fn assert_draws(change: impl Fn(GenerationConfig) -> GenerationConfig, odds: [f64; 6], want: [f64; 6]) {
    let prompts = (0..SEQUENCES as u64).map(|seed| Prompt::new([0]).with_seed(seed));
    let model = bigram(6, |_, next| odds[next].ln() + 50.0);
    let (mut counts, draws) = ([0.0; 6], (SEQUENCES * TOKENS) as f64);
    for token in run(&change(GenerationConfig::new(TOKENS)), &model, prompts).concat() {
        counts[token as usize] += 1.0;
    }
    for (count, share) in zip(counts, want.map(|odds| odds / want.iter().sum::<f64>())) {
        let deviation = (draws * share * (1.0 - share)).sqrt();
        assert!((count - draws * share).abs() <= 4.0 * deviation, "{counts:?} do not follow {want:?}");
    }
}

#[test]
fn the_temperature_takes_a_power_of_the_odds() {
    for temperature in [1.0, 0.5, 3.0, 1e300] {
        assert_draws(
            |config| config.with_temperature(temperature),
            ODDS,
            ODDS.map(|odds| odds.powf(1.0 / temperature)),
        );
    }
    for temperature in [0.0, 1e-300] {
        assert_draws(|config| config.with_temperature(temperature), ODDS, [0.0, 1.0, 0.0, 0.0, 0.0, 0.0]);
    }
}

#[test]
fn top_k_and_top_p_keep_the_likeliest() {
    let [one, two, three] =
        [0.3, 0.2, 0.12].map(|least| ODDS.map(|odds| if odds > least { odds } else { 0.0 }));
    assert_draws(|config| config.with_top_k(3), ODDS, three);
    assert_draws(|config| config.with_top_k(7), ODDS, ODDS);
    // The token that crosses the share is kept.
    assert_draws(|config| config.with_top_p(0.64), ODDS, two);
    assert_draws(|config| config.with_top_p(0.66), ODDS, three);
    assert_draws(|config| config.with_top_p(1e-300), ODDS, one);
    assert_draws(|config| config.with_top_p(0.99), ODDS, ODDS);
    // The share is one of what the temperature and top-k leave.
    assert_draws(|config| config.with_top_k(3).with_top_p(0.8), ODDS, two);
    assert_draws(|config| config.with_temperature(0.5).with_top_p(0.6), ODDS, one);
}

#[test]
fn ties_go_to_the_lower_token() {
    let even = [1.0; 6];
    assert_draws(|config| config.with_temperature(0.0), even, [1.0, 0.0, 0.0, 0.0, 0.0, 0.0]);
    assert_draws(|config| config.with_top_k(2), even, [1.0, 1.0, 0.0, 0.0, 0.0, 0.0]);
    assert_draws(|config| config.with_top_p(0.45), even, [1.0, 1.0, 1.0, 0.0, 0.0, 0.0]);
}
