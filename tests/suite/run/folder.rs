//! A run's folder means its newest weights, and holds nothing of another run.

use std::{fs, path::Path};

use burn_recurrent::{
    Error, checkpoints,
    data::{ChatTemplate, Corpus, LoaderConfig, Tokenizer},
    models::Architecture,
    run::RunConfig,
    train::{Batch, Schedule, TrainerConfig, validate},
};
use tempfile::tempdir;

use super::{DIMS, all_metrics, config, copy, corpus, cpu, files, model, names, process::Desk, train};
use crate::{
    blocks::harness::{refused, weights},
    support::{Logs, in_fresh_process},
};

/// Resumes, and ends after this step as a kill does.
fn kill_after(last: usize, config: &RunConfig, folder: &Path) {
    let (mut run, mut trainer) = config.resume(folder, &cpu()).unwrap();
    let loader = LoaderConfig::new(DIMS[0], DIMS[1]).shuffled(&corpus()).unwrap();
    while let Some(step) = run.next_step(&trainer).unwrap().filter(|&step| step <= last) {
        let batch = Batch::from_rows(&loader.read(step as u64, 0..DIMS[0]), &cpu());
        run.record(trainer.step(run.learning_rate(), batch).unwrap()).unwrap();
    }
}

#[test]
fn a_folder_loads_as_its_newest_whole_checkpoint_and_names_the_step() {
    in_fresh_process(
        concat!(module_path!(), "::a_folder_loads_as_its_newest_whole_checkpoint_and_names_the_step"),
        || {
            let (logs, killed, config) = (Logs::capture(), tempdir().unwrap(), config(100));
            let step = |run: &Path, step: usize| run.join(format!("checkpoints/step-{step:08}"));
            let load = |source: &Path| checkpoints::load(source, &cpu()).map(|model| weights(&model));
            let check = |run: &Path, want: usize| {
                assert!(load(run).unwrap() == load(&step(killed.path(), want)).unwrap(), "not step {want}");
                assert_eq!(logs.take_containing(&format!(", after step {want}")).len(), 1);
            };
            train(config.clone().with_stop_after(1).start(&killed, &cpu()), 1).unwrap();
            let first = fs::read(killed.path().join("model.safetensors")).unwrap();
            kill_after(7, &config, killed.path());
            check(killed.path(), 6);
            let own_copy = load(&killed.path().join("model.safetensors")).unwrap();
            assert!(own_copy == load(&step(killed.path(), 6)).unwrap());

            // The folder's own copy is as new as the damaged checkpoint.
            let folder = copy(killed.path());
            let run = folder.path();
            fs::remove_file(step(run, 6).join("optimizer.safetensors")).unwrap();
            check(run, 6);
            // Format 1 left that of the last stop.
            fs::write(run.join("model.safetensors"), first).unwrap();
            check(run, 4);
            fs::remove_file(run.join("model.safetensors")).unwrap();
            fs::write(step(run, 4).join("model.safetensors"), "").unwrap();
            refused(load(run), &["no whole checkpoint", "step-00000004", "step-00000006"]);
            fs::remove_dir_all(run.join("checkpoints")).unwrap();
            refused(load(run), &["has not saved a checkpoint yet"]);
            String::new()
        },
    );
}

#[test]
fn a_run_that_never_stopped_is_fine_tuned_and_the_banner_says_with_what() {
    let desk = Desk::new();
    desk.run("--config job.toml --steps 3 --optimizer muon --out source");
    ["config.json", "model.safetensors"]
        .map(|name| desk.path("source").join(name))
        .iter()
        .try_for_each(fs::remove_file)
        .unwrap();
    let text = desk.run(
        "--device cpu --cache cache --init-from source --data squares.jsonl --context 8 --steps 2 --sample-bytes 0",
    );
    for line in [
        "source, after step 3",
        "source, a run that had Muon and AdamW and a peak learning rate of 6.00e-3",
        "update   AdamW, with a weight decay of 0\n",
        "schedule cosine: a learning rate of 2.00e-5 after a warm-up to step 1, and 2.00e-6 at the end",
    ] {
        assert!(text.contains(line), "{line:?} is not in {text}");
    }
}

#[test]
fn the_banner_says_if_a_run_ends_within_its_warm_up() {
    let text = Desk::new().run("--config job.toml --steps 2 --warm-up 8 --learning-rate 0.004 --out short");
    let line = "a warm-up to step 8, so the run ends at a learning rate of 1.00e-3, short of 4.00e-3";
    assert!(text.contains(line), "{text}");
}

#[test]
fn nothing_stays_of_a_run_that_died_in_its_first_step() {
    let (mamba, alone) = (Architecture::Mamba2, tempdir().unwrap());
    train(config(1).start(&alone, &cpu()), 1).unwrap();
    let world = Tokenizer::open("tests/suite/data/samples/format_1/rwkv_vocab.txt").unwrap();
    let dead = RunConfig::new(model(mamba), TrainerConfig::recipe(mamba), Schedule::new(1e-3, 2), DIMS)
        .with_corpus("data", &Corpus::from_texts("a", &["a"], &world).unwrap())
        .with_chat_template(&ChatTemplate::new("dead").unwrap())
        .with_model_file("generation_config.json", "{}")
        .with_quiet(true);
    let rows = LoaderConfig::new(1, 8).in_order(&corpus()).unwrap().read(0, 0..1);

    for is_format_1 in [false, true] {
        let folder = tempdir().unwrap();
        let dead = if is_format_1 { dead.clone() } else { dead.clone().with_file("own.txt", "dead") };
        let (mut run, trainer) = dead.start_from(&folder, model(mamba).init(&cpu())).unwrap();
        let start = validate(&trainer.model(), [rows.clone()]).unwrap();
        run.evaluate(|| Ok::<_, Error>(start)).unwrap();
        refused(run.evaluate(|| Ok::<_, Error>(start)), &["has no new step"]);
        drop(run);
        assert_eq!(all_metrics(folder.path())[0]["step"], 0);
        if is_format_1 {
            fs::write(folder.path().join("run.lock"), "").unwrap();
        }
        fs::write(folder.path().join("notes.txt"), "mine").unwrap();

        train(config(1).start(&folder, &cpu()), 1).unwrap();
        fs::remove_file(folder.path().join("notes.txt")).unwrap();
        assert_eq!(names(folder.path()), names(alone.path()));
        assert_eq!(
            [files(&folder.path().join("tensorboard")).len(), all_metrics(folder.path()).len()],
            [1, 1]
        );
    }
}
