//! A recording beside other threads that use the same GPU.

use std::{
    sync::atomic::{AtomicBool, AtomicUsize, Ordering},
    thread,
};

use burn::tensor::{Device, Tensor};
use burn_recurrent::{
    blocks::GatedMlpConfig,
    models::{Architecture, LanguageModelConfig},
    train::TrainerConfig,
};

use super::training::window;
use crate::{
    blocks::harness::weights,
    support::{Arrays, devices, in_fresh_process},
};

const TRAINERS: usize = 6;

/// Returns the weights after four steps, and whether the last was replayed.
fn train(device: &Device, replay: bool) -> (Arrays, bool) {
    let config =
        LanguageModelConfig::new(Architecture::GatedDelta, 32, 8, vec![GatedMlpConfig::new(8).into()]);
    let model = config.init_with_seed(0, &device.clone().autodiff());
    let mut trainer =
        TrainerConfig::recipe(Architecture::GatedDelta).with_replay(replay).init(model).unwrap();
    let replayed =
        Vec::from_iter((0..4).map(|index| trainer.step(1e-2, window(index, device)).unwrap().replayed));
    (weights(&trainer.into_model()), replayed[3])
}

/// Allocates, differentiates and reads, each of which a recording could disturb.
fn differentiate(device: &Device, round: usize) {
    let size = 1 + round % 61 * 1000;
    let x = Tensor::<1>::full([size], 3.0, &device.clone().autodiff()).require_grad();
    let gradient = x.grad(&(x.clone() * x.clone()).sum().backward()).unwrap();
    assert!(gradient.into_data().iter::<f32>().eq(vec![6.0; size]), "round {round}");
}

#[test]
fn replay_beside_other_threads_gives_all_the_right_results() {
    in_fresh_process(
        concat!(module_path!(), "::replay_beside_other_threads_gives_all_the_right_results"),
        || {
            for (name, device) in devices().into_iter().filter(|(name, _)| *name != "cpu") {
                let (want, _) = train(&device, false);
                differentiate(&device, 0);
                let (is_over, rounds) = (AtomicBool::new(false), AtomicUsize::new(0));
                thread::scope(|scope| {
                    scope.spawn(|| {
                        while !is_over.load(Ordering::Relaxed) {
                            differentiate(&device, rounds.fetch_add(1, Ordering::Relaxed));
                        }
                    });
                    let trainers = [(); 2].map(|()| {
                        scope.spawn(|| {
                            (0..TRAINERS).for_each(|_| {
                                assert!(train(&device, true) == (want.clone(), true), "on {name}")
                            })
                        })
                    });
                    let results = trainers.map(|trainer| trainer.join());
                    is_over.store(true, Ordering::Relaxed);
                    results.into_iter().for_each(|result| result.unwrap());
                });
                assert!(rounds.into_inner() > TRAINERS, "the other thread hardly ran on {name}");
            }
            String::new()
        },
    );
}
