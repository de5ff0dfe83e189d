//! A run that is stopped and resumed is the run that never stopped.

use std::{fs, path::Path};

use burn::tensor::Device;
use burn_recurrent::{
    blocks::Precision,
    checkpoints,
    data::{Corpus, Tokenizer},
    models::{Architecture, LanguageModelConfig},
    run::{Ending, RunConfig},
    train::{MuonConfig, Schedule, TrainerConfig},
};
use tempfile::tempdir;

use super::{
    DIMS, assert_close, assert_same, config, config_of, copy, corpus, cpu, files, metrics, model, names,
    poison, train, train_on,
};
use crate::{
    blocks::harness::refused,
    support::{devices, in_fresh_process},
};

#[test]
fn a_run_that_stops_after_every_step_ends_with_the_same_bits() {
    for (architecture, muon, batches) in [
        (Architecture::Rwkv7, None, 1),
        (Architecture::GatedDelta, Some(MuonConfig::new()), 2),
        (Architecture::Mamba2, None, 4),
    ] {
        let config = config_of(model(architecture), TrainerConfig::recipe(architecture).with_muon(muon), 7);
        let (whole, broken) = (tempdir().unwrap(), tempdir().unwrap());
        assert_eq!(train(config.start(&whole, &cpu()), batches).unwrap(), Ending::Finished);
        assert_eq!(names(&whole.path().join("checkpoints")), ["step-00000006", "step-00000007"]);

        // A run that has not saved yet resumes from its start.
        drop(config.start(&broken, &cpu()).unwrap());
        for step in 1..7 {
            let ending = train(config.clone().with_stop_after(step).resume(&broken, &cpu()), batches);
            assert_eq!((ending.unwrap(), metrics(broken.path()).len()), (Ending::Stopped, step));
            checkpoints::load(&broken, &cpu()).unwrap();
        }
        // The second time there is nothing left to do.
        for _ in 0..2 {
            assert_eq!(train(config.resume(&broken, &cpu()), batches).unwrap(), Ending::Finished);
            assert_same(broken.path(), whole.path());
        }
    }
}

/// The unbroken run replays a graph, which the resumed one does not have at first. Step 4 is skipped.
#[test]
fn every_device_resumes_exactly_and_its_checkpoint_suits_the_cpu() {
    in_fresh_process(
        concat!(module_path!(), "::every_device_resumes_exactly_and_its_checkpoint_suits_the_cpu"),
        || {
            let text = Corpus::from_texts("one", &[&super::texts().concat()], &Tokenizer::bytes()).unwrap();
            let model = LanguageModelConfig::preset(Architecture::Mamba2, 256, 32, 1).with_head_size(64);
            let trainer = TrainerConfig::recipe(Architecture::Mamba2).with_muon(Some(MuonConfig::new()));
            let config = |precision| {
                config_of(model.clone().with_precision(precision), trainer.clone(), 7).with_save_every(3)
            };
            let train = |opened, device: &Device, batches| {
                let change = |step, batch| if step == 4 { poison(DIMS[0] / batches, device) } else { batch };
                train_on(&text, opened, batches, change).unwrap();
            };
            let on_cpu = tempdir().unwrap();
            train(config(Precision::Input).start(&on_cpu, &cpu()), &cpu(), 1);

            for (name, device) in devices() {
                let in_bf16 = (name == "cuda").then_some((Precision::Bf16, 5e-2));
                for (precision, tolerance) in [(Precision::Input, 2e-3)].into_iter().chain(in_bf16) {
                    let (config, device) = (config(precision), device.clone().autodiff());
                    let (whole, broken) = (tempdir().unwrap(), tempdir().unwrap());
                    train(config.start(&whole, &device), &device, 2);
                    assert_close(whole.path(), on_cpu.path(), tolerance);
                    train(config.clone().with_stop_after(2).start(&broken, &device), &device, 2);
                    let moved = copy(broken.path());
                    train(config.resume(&broken, &device), &device, 2);
                    assert_same(broken.path(), whole.path());
                    // In another number of batches too.
                    train(config.resume(&moved, &cpu()), &cpu(), 4);
                    assert_close(moved.path(), on_cpu.path(), tolerance);
                }
            }
            String::new()
        },
    );
}

#[test]
fn a_resume_says_what_differs_and_changes_nothing() {
    let folder = tempdir().unwrap();
    train(config(6).with_stop_after(4).start(&folder, &cpu()), 1).unwrap();
    let (before, mamba) = (files(folder.path()), Architecture::Mamba2);
    let (recipe, schedule) = (TrainerConfig::recipe(mamba), Schedule::new(2e-2, 6).with_warm_up_steps(2));
    let other_text = Corpus::from_texts("cubes", &["1 8 27"], &Tokenizer::bytes()).unwrap();
    let bare = |dims| RunConfig::new(model(mamba), recipe.clone(), schedule.clone(), dims);
    let wider = LanguageModelConfig::preset(mamba, 256, 8, 2).with_head_size(4);
    for (config, phrases) in [
        (
            config_of(wider, recipe.clone(), 6),
            &["`model.width` was 4 and is now 8", "`model.blocks` was a list of 1"][..],
        ),
        (
            config_of(model(mamba), recipe.clone().with_muon(Some(MuonConfig::new())), 6),
            &["`muon` was unset"],
        ),
        (config(6).with_seed(u64::MAX), &["`seed` was 0 and is now 18446744073709551615"]),
        (config(6).with_fact("carry", 3), &["`facts.carry` was unset and is now 3"]),
        (config(9), &["`schedule.steps` was 6 and is now 9"]),
        (config(3).with_new_schedule(true), &["`steps` is 3", "the 4 that the run has taken"]),
        (bare(DIMS).with_corpus("data", &other_text), &["`data`", "cubes", "squares"]),
        (bare(DIMS), &["`data` was squares", "now unset"]),
        (bare([2, 8]).with_corpus("data", &corpus()), &["`rows_per_step` was 4 and is now 2"]),
    ] {
        refused(config.resume(&folder, &cpu()), phrases);
        assert!(files(folder.path()) == before, "after {phrases:?}");
    }

    let thrifty = config_of(model(mamba), recipe.with_recompute(true), 9).with_keep(1);
    train(thrifty.with_new_schedule(true).resume(&folder, &cpu()), 1).unwrap();
    assert_eq!(metrics(folder.path()).len(), 9);
    assert_eq!(names(&folder.path().join("checkpoints")), ["step-00000009"]);
}

#[test]
fn a_new_schedule_outlives_a_resume_that_saved_nothing() {
    let folder = tempdir().unwrap();
    train(config(2).start(&folder, &cpu()), 1).unwrap();
    drop(config(4).with_new_schedule(true).resume(&folder, &cpu()).unwrap());
    refused(config(5).resume(&folder, &cpu()), &["`schedule.steps`"]);
    train(config(4).resume(&folder, &cpu()), 1).unwrap();
    assert_eq!(metrics(folder.path()).len(), 4);
}

#[test]
fn a_model_without_its_checkpoints_is_not_trained_over() {
    let folder = tempdir().unwrap();
    train(config(2).start(&folder, &cpu()), 1).unwrap();
    fs::remove_dir_all(folder.path().join("checkpoints")).unwrap();
    let before = files(folder.path());
    refused(config(2).resume(&folder, &cpu()), &["holds no checkpoint", "model.safetensors"]);
    assert!(files(folder.path()) == before);
}

#[test]
fn no_run_takes_anothers_folder() {
    let folder = tempdir().unwrap();
    refused(config(2).resume(&folder, &cpu()), &["holds no run to resume"]);
    let going = config(2).start(&folder, &cpu());
    refused(config(2).start(&folder, &cpu()), &["in use by a run"]);
    refused(config(2).resume(&folder, &cpu()), &["in use by a run"]);
    // One that never finished a step has nothing to lose.
    drop(going);
    train(config(1).start(&folder, &cpu()), 1).unwrap();
    let before = files(folder.path());
    refused(config(1).start(&folder, &cpu()), &["holds an earlier run", "resume it"]);
    assert!(files(folder.path()) == before);

    for name in ["model.safetensors", "metrics.jsonl", "tokenizer.json", "notes.txt"] {
        let folder = tempdir().unwrap();
        fs::write(folder.path().join(name), "mine").unwrap();
        refused(config(1).with_file("notes.txt", "the run's").start(&folder, &cpu()), &[name]);
        assert_eq!(files(folder.path()), [(name.into(), b"mine".into())].into());
    }
    for name in ["run.json", "../up"] {
        refused(config(1).with_file(name, "").validate(), &[name, "a plain name"]);
    }
}

/// The sample is a run of four steps whose second checkpoint is gone.
#[test]
fn a_run_of_the_first_format_resumes() {
    let (sample, mamba) = (Path::new("tests/suite/run/format_1"), Architecture::Mamba2);
    let config = config_of(model(mamba), TrainerConfig::recipe(mamba).with_muon(Some(MuonConfig::new())), 4);
    let folder = copy(sample);
    let (run, trainer) = config.resume(&folder, &cpu()).unwrap();
    assert_eq!((run.steps_taken(), metrics(folder.path()).len()), (2, 2));
    train(Ok((run, trainer)), 2).unwrap();
    assert_close(folder.path(), sample, 1e-4);

    let folder = tempdir().unwrap();
    let later = fs::read_to_string(sample.join("run.json")).unwrap().replace("version\": 1", "version\": 3");
    fs::write(folder.path().join("run.json"), later).unwrap();
    refused(config.resume(&folder, &cpu()), &["run.json", "`format_version` is 3"]);
}
