//! A resumed run reaches a new schedule without a jump.

use std::path::Path;

use burn_recurrent::{
    models::Architecture,
    run::RunConfig,
    train::{Decay, Schedule, TrainerConfig},
};
use tempfile::tempdir;

use super::{DIMS, assert_same, copy, corpus, cpu, model, series, train};

fn config(schedule: &Schedule) -> RunConfig {
    let mamba = Architecture::Mamba2;
    let config = RunConfig::new(model(mamba), TrainerConfig::recipe(mamba), schedule.clone(), DIMS);
    config.with_corpus("data", &corpus()).with_quiet(true).with_new_schedule(true)
}

fn rates(folder: &Path) -> Vec<f64> {
    series(folder, "learning_rate").into_iter().map(|(_, rate)| rate).collect()
}

#[test]
fn a_longer_or_a_gentler_schedule_is_reached_by_degrees_and_resumes_exactly() {
    let finished = tempdir().unwrap();
    train(config(&Schedule::new(1e-2, 4).with_final_share(0.05)).start(&finished, &cpu()), 1).unwrap();
    for schedule in [Schedule::new(1e-2, 1000), Schedule::new(3e-5, 1000)] {
        let [whole, broken] = [(); 2].map(|()| copy(finished.path()));
        train(config(&schedule).with_stop_after(24).resume(&whole, &cpu()), 1).unwrap();
        let rates = rates(whole.path());
        assert!(rates[3..].windows(2).all(|pair| (pair[1] / pair[0]).ln().abs() < 1.21f64.ln()), "{rates:?}");
        assert!((rates[23] / schedule.learning_rate(24) - 1.0).abs() < 1e-12, "{rates:?}");

        for step in [7, 24] {
            train(config(&schedule).with_stop_after(step).resume(&broken, &cpu()), 1).unwrap();
        }
        assert_same(broken.path(), whole.path());

        // A further change starts from the rate that was in use, not from the second schedule's.
        let third = copy(finished.path());
        train(config(&schedule).with_stop_after(6).resume(&third, &cpu()), 1).unwrap();
        let (run, _) = config(&Schedule::new(1e-3, 50)).resume(&third, &cpu()).unwrap();
        assert!((run.learning_rate() / rates[5]).ln().abs() < 1.21f64.ln());
    }
}

#[test]
fn a_rate_of_zero_rises_again_and_a_stable_one_is_left_alone() {
    let folder = tempdir().unwrap();
    train(config(&Schedule::new(1e-2, 2).with_final_share(0.0)).start(&folder, &cpu()), 1).unwrap();
    let (run, _) = config(&Schedule::new(1e-2, 100)).resume(&folder, &cpu()).unwrap();
    assert!((1e-5..1.3e-5).contains(&run.learning_rate()), "{}", run.learning_rate());

    let (folder, stable) =
        (tempdir().unwrap(), |steps| Schedule::new(1e-2, steps).with_decay(Decay::WarmStableDecay));
    train(config(&stable(100)).with_stop_after(2).start(&folder, &cpu()), 1).unwrap();
    let cooling = stable(4).with_decay_steps(Some(2)).with_final_share(0.0);
    train(config(&cooling).resume(&folder, &cpu()), 1).unwrap();
    assert_eq!(rates(folder.path()), [1e-2, 1e-2, 5e-3, 0.0]);
}
