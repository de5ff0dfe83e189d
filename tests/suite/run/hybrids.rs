//! Models from scratch: every `--arch` with and without attention, and `--model-config`.

use std::{fs, path};

use burn_recurrent::checkpoints::{self, Export, Format};

use super::{
    assert_same, cpu,
    process::{Desk, failed},
    series,
};
use crate::blocks::harness::{refused, weights};

#[test]
fn every_architecture_learns_resumes_and_exports_to_its_family() {
    let desk = Desk::new();
    for (index, (flags, family)) in [
        ("kda", Some(Format::Kda)),
        ("mamba3", Some(Format::MambaSsm)),
        ("gated-delta --attention-every 2", Some(Format::Qwen35)),
        ("mamba2 --attention-every 2", Some(Format::NemotronH)),
        ("rwkv7 --attention-every 2", None),
        ("kda --attention-every 1", Some(Format::Qwen35)),
        ("mamba3 --attention-every 2", None),
    ]
    .into_iter()
    .enumerate()
    {
        let job = format!("--config job.toml --layers 3 --steps 20 --learning-rate 0.02 --arch {flags}");
        desk.run(&format!("{job} --out whole-{index}"));
        desk.run(&format!("{job} --out broken-{index} --stop-after 7"));
        desk.run(&format!("--resume --out broken-{index}"));
        let [whole, broken, out] =
            ["whole", "broken", "export"].map(|name| desk.path(&format!("{name}-{index}")));
        assert_same(&broken, &whole);
        let losses = series(&whole, "loss");
        assert!(losses[19].1 < losses[0].1 - 1.0, "{flags}: {losses:?}");

        let model = checkpoints::load(&whole, &cpu()).unwrap();
        assert_eq!(
            Export::new().write(&model, &out).map_err(|error| println!("{flags}: {error}")).ok(),
            family,
            "{flags}"
        );
        if family.is_some() {
            let (got, want) = (weights(&checkpoints::load(&out, &cpu()).unwrap()), weights(&model));
            // transformers does not tie Nemotron-H's head, so the export has a copy.
            assert_eq!(got.len(), want.len() + usize::from(family == Some(Format::NemotronH)), "{flags}");
            assert_eq!(got["embedding.weight"], want["embedding.weight"]);
        }
    }
    assert!(
        fs::read_to_string(desk.path("export-2/config.json"))
            .unwrap()
            .contains("\"full_attention_interval\": 2")
    );
    refused(
        failed(desk.command(&[], "--config job.toml --attention-every 2").output().unwrap()),
        &["--attention-every is 2", "--layers"],
    );
}

#[test]
fn the_banner_counts_attention_however_the_model_was_given() {
    let (desk, job) = (Desk::new(), "--config job.toml --arch gated-delta --layers 5 --steps 1");
    for flags in ["--attention-every 2 --out new", "--init-from new", "--model-config new"] {
        let text = desk.run(&format!("{job} {flags}"));
        assert!(text.contains("gated-delta with attention in 2 of 5 mixers, "), "{text}");
    }
    assert!(!desk.run(job).contains("attention"));
}

#[test]
fn a_published_config_starts_from_random_weights_and_exports_to_its_family() {
    let desk = Desk::new();
    for (name, family) in
        [("granite", Format::Granite), ("falcon_h1", Format::FalconH1), ("qwen3_5_sharded", Format::Qwen35)]
    {
        let published = path::absolute("tests/fixtures/models").unwrap().join(name);
        let mut config: serde_json::Value =
            serde_json::from_slice(&fs::read(published.join("config.json")).unwrap()).unwrap();
        let job = format!(
            "--device cpu --cache cache --data squares.jsonl --context 8 --batch-size 2 --steps 4 --sample-bytes 0 --model-config config.json --out {name}"
        );
        fs::write(desk.path("config.json"), config.to_string()).unwrap();
        refused(failed(desk.command(&[], &job).output().unwrap()), &["--model-config", "256"]);
        config["vocab_size"] = 256.into();
        fs::write(desk.path("config.json"), config.to_string()).unwrap();
        desk.run(&format!("{job} --stop-after 2"));
        fs::remove_file(desk.path("config.json")).unwrap();
        desk.run(&format!("--resume --out {name}"));

        let [ours, theirs] =
            [desk.path(name), published].map(|folder| checkpoints::load(folder, &cpu()).unwrap());
        assert_eq!(ours.config().blocks, theirs.config().blocks);
        assert!(weights(&ours)["final_norm.weight"] != weights(&theirs)["final_norm.weight"]);
        assert_eq!(Export::new().write(&ours, desk.path(&format!("{name}-export"))).unwrap(), family);
    }
}
