//! Learning rates, and the presets that choose them.

use burn::{module::Module, tensor::Device};
use burn_recurrent::{
    models::Architecture,
    run::Preset,
    train::{Decay, Schedule},
};

use super::ARCHITECTURES;
use crate::blocks::harness::refused;

fn check(schedule: &Schedule, rates: &[(usize, f64)]) {
    schedule.validate().unwrap();
    for &(step, want) in rates {
        let got = schedule.learning_rate(step);
        assert!((got - want).abs() < 1e-9 * want, "step {step} of {schedule:?} has {got}, not {want}");
    }
}

#[test]
fn schedules_pass_through_their_known_values() {
    let cosine = Schedule::new(2.0, 100).with_warm_up_steps(10);
    check(&cosine, &[(1, 0.2), (10, 2.0), (40, 1.55), (55, 1.1), (100, 0.2), (101, 0.2)]);
    let wsd = cosine.clone().with_decay("wsd".parse().unwrap());
    check(&wsd, &[(5, 1.0), (10, 2.0), (80, 2.0), (85, 1.55), (100, 0.2)]);
    check(&wsd.clone().with_decay_steps(Some(2)), &[(98, 2.0), (99, 1.1), (100, 0.2)]);
    // Runs that are over before the warm-up, or with it.
    for decay in [Decay::Cosine, Decay::WarmStableDecay] {
        check(&Schedule::new(2.0, 4).with_warm_up_steps(10).with_decay(decay), &[(4, 0.8)]);
        check(&Schedule::new(2.0, 10).with_warm_up_steps(10).with_decay(decay), &[(10, 2.0)]);
    }

    refused(wsd.with_decay_steps(Some(91)).validate(), &["`decay_steps` is 91", "at most 90"]);
    refused(cosine.clone().with_decay_steps(Some(5)).validate(), &["`decay_steps`", "wsd"]);
    refused(cosine.with_final_share(f64::NAN).validate(), &["`final_share` is NaN"]);
    refused("linear".parse::<Decay>(), &["\"linear\"", "cosine or wsd"]);
}

#[test]
fn presets_have_the_sizes_in_their_names() {
    for architecture in ARCHITECTURES.into_iter().chain([Architecture::Kda, Architecture::Mamba3]) {
        let tiny = Preset::Tiny.recipe(architecture).model(256);
        assert_eq!(tiny.parameters().unwrap(), tiny.init(&Device::flex()).num_params());
        for (name, millions) in [
            ("125m", 125.0),
            ("350m", 350.0),
            ("760m", 760.0),
            ("1.5B", 1500.0),
            ("3b", 3000.0),
            ("7b", 7000.0),
        ] {
            let recipe = name.parse::<Preset>().unwrap().recipe(architecture);
            let model = recipe.model(50_257);
            assert_eq!(model.vocabulary, 50_304);
            // The names count one table of GPT-2's tokens.
            let ratio = model.with_tied_head(true).parameters().unwrap() as f64 / (1e6 * millions);
            assert!((0.85..1.15).contains(&ratio), "{architecture} {name} is {ratio} times its name");
            let tokens = recipe.steps * recipe.rows_per_step.unwrap() * recipe.context;
            assert_eq!((tokens as f64 / (1e6 * millions)).round(), 20.0);
        }
    }
    refused("9b".parse::<Preset>(), &["\"9b\"", "1.5b"]);
}

#[test]
fn each_architecture_gets_its_authors_recipe() {
    let [rwkv, delta, mamba] = ARCHITECTURES.map(|architecture| Preset::Million125.recipe(architecture));
    check(&rwkv.schedule(), &[(10, 6e-4), (4800, 6e-5)]);
    check(&delta.schedule(), &[(48, 4e-4), (4800, 4e-5)]);
    check(&mamba.schedule(), &[(480, 3e-3), (4800, 1e-5)]);
    let settings = [rwkv, delta, mamba].map(|recipe| recipe.trainer());
    let settings =
        settings.map(|config| (config.optimizer.beta_2, config.optimizer.epsilon, config.logit_penalty));
    assert_eq!(settings, [(0.99, 1e-18, 1e-4), (0.95, 1e-8, 0.0), (0.95, 1e-8, 0.0)]);
    check(&Preset::Tiny.recipe(Architecture::Rwkv7).schedule(), &[(90, 6e-3), (3000, 1.2e-4)]);
}
