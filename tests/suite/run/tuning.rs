//! `pretrain --init-from`, and runs that start from a model.

use std::{
    fs,
    path::{self, Path},
};

use burn_recurrent::{
    checkpoints::{self, Adapter, Export},
    data::{ChatTemplate, Message, Tokenizer},
    generation::SpecialTokens,
    models::{Architecture, LanguageModel},
    run::{BASE_FOLDER, RunConfig},
    train::{Ranks, TrainerConfig, Tuning},
};
use safetensors::SafeTensors;
use serde_json::{Value, json};
use tempfile::tempdir;

use super::{
    assert_close, assert_same, config_of, copy, cpu,
    example::{corpus::Data, settings::Settings},
    files,
    flags::{command, whole},
    metrics, model,
    process::{Desk, failed},
    train,
};
use crate::{
    blocks::harness::{refused, weights},
    generation::examples::generated,
    support::{Report, Tolerance},
};

type Learns = fn(&str) -> bool;

const TEMPLATE: &str = "{% for m in messages %}{{ m.role[0] }}:{{ m.content }}{{ eos_token }}{% endfor %}\
                        {{ 'a:' if add_generation_prompt }}";
pub const JOB: &str = "--device cpu --cache cache --init-from source --context 32 --sample-bytes 10";

/// With a briefly trained chat model in `source`, and `answers.jsonl` and `chats.jsonl`.
pub fn desk() -> Desk {
    let desk = Desk::new();
    desk.run("--config job.toml --arch rwkv7 --layers 2 --steps 20 --learning-rate 0.02 --out source");
    fs::write(desk.path("source/chat_template.jinja"), TEMPLATE).unwrap();
    fs::write(desk.path("source/generation_config.json"), "{\"eos_token_id\": [10]}").unwrap();
    let answer = |number: usize| ["even", "an odd one"][number % 2];
    let answers = (0..60).map(|n| json!({"prompt": format!("{n} is "), "answer": answer(n)}).to_string());
    let turns = |n| json!([{"role": "user", "content": format!("{n}?")}, {"role": "assistant", "content": answer(n)}]);
    let chats = (0..60).map(|n| json!({"messages": turns(n)}).to_string());
    fs::write(desk.path("answers.jsonl"), String::from_iter(answers)).unwrap();
    fs::write(desk.path("chats.jsonl"), String::from_iter(chats)).unwrap();
    desk
}

#[test]
fn each_way_learns_its_own_weights_and_resumes_exactly_without_the_source() {
    let desk = desk();
    let start = weights(&checkpoints::load(desk.path("source"), &cpu()).unwrap());
    // The flags, a weight that gets moments, and which weights change.
    let ways: [(_, _, Learns); 4] = [
        ("--data squares.jsonl --carry 3", "", |_| true),
        (
            "--data chats.jsonl --train-only blocks.2-3 head --freeze *_low_rank --optimizer muon",
            "head.weight",
            |name| {
                ["blocks.2.", "blocks.3.", "head."].iter().any(|part| name.starts_with(part))
                    && !name.contains("_low_rank")
            },
        ),
        (
            "--data answers.jsonl --lora 2 --train-only key --recompute --replay false",
            "blocks.3.block.key.weight.lora.up",
            |name| name.ends_with("key.weight"),
        ),
        ("--data chats.jsonl --tune-state --context 8 --carry 3", "blocks.2.start_state", |name| {
            name.ends_with("start_state")
        }),
    ];
    for (index, (flags, ..)) in ways.iter().enumerate() {
        let job = if flags.contains("--context") { JOB.replace("--context 32", "") } else { JOB.into() };
        let job = format!("{job} {flags} --steps 15 --learning-rate 0.03 --weight-decay 0.1");
        assert!(desk.run(&format!("{job} --out whole-{index}")).contains("\ntuning   "));
        desk.run(&format!("{job} --out broken-{index} --stop-after 4"));
    }
    fs::remove_dir_all(desk.path("source")).unwrap();

    for (index, (flags, moment, learns)) in ways.into_iter().enumerate() {
        let [whole, broken] = ["whole", "broken"].map(|name| desk.path(&format!("{name}-{index}")));
        desk.run(&format!("--resume --out broken-{index}"));
        assert_same(&broken, &whole);
        let last = whole.join("checkpoints/step-00000015");
        let [got, resumed, saved] =
            [&whole, &broken, &last].map(|folder| weights(&checkpoints::load(folder, &cpu()).unwrap()));
        assert!(got == resumed && got == saved, "{flags}");
        assert_eq!(got.len(), start.len() + if flags.contains("--tune-state") { 2 } else { 0 });
        for (name, values) in &got {
            assert_eq!(start.get(name) != Some(values), learns(name), "whether {name} changed with {flags}");
        }

        let optimizer = fs::read(last.join("optimizer.safetensors")).unwrap();
        let optimizer = SafeTensors::deserialize(&optimizer).unwrap();
        let moments =
            Vec::from_iter(optimizer.names().into_iter().filter_map(|name| name.strip_prefix("adamw.mean.")));
        assert!(moment.is_empty() || moments.contains(&moment), "{moments:?}");
        assert!(
            moments.iter().all(|name| *name == "muon" || learns(name.split(".lora.").next().unwrap())),
            "{moments:?}"
        );

        for folder in [&broken, &last] {
            let template = ChatTemplate::open(folder).unwrap().unwrap();
            let tokens =
                template.encode(&Tokenizer::open(folder).unwrap(), &[Message::new("user", "")], true);
            assert_eq!(tokens.unwrap(), b"u:\xffa:".map(u32::from));
            assert!(fs::read_to_string(folder.join("generation_config.json")).unwrap().contains("[10]"));
        }
    }
}

#[test]
fn fine_tuning_lowers_the_loss_of_held_out_answers() {
    let desk = desk();
    let loss = |name: &str, flags: &str| {
        desk.run(&format!("{JOB} --data answers.jsonl --out {name} {flags}"));
        metrics(&desk.path(name)).last().unwrap()["val_loss"].as_f64().unwrap()
    };
    let before = loss("before", "--steps 1 --learning-rate 1e-12");
    for (name, flags, share) in [("all", "", 0.5), ("lora", "--lora 4", 0.9), ("state", "--tune-state", 0.99)]
    {
        let after = loss(name, &format!("{flags} --epochs 6 --learning-rate 0.05"));
        assert!(after < share * before, "{name} takes the loss from {before} to {after}");
    }
}

#[test]
fn published_formats_are_fine_tuned_and_exported() {
    let desk = Desk::new();
    let vocabulary =
        (1..).zip("0123456789+=".chars()).map(|(token, character)| format!("{token} '{character}' 1\n"));
    fs::write(desk.path("digits.txt"), String::from_iter(vocabulary)).unwrap();
    let sums =
        (0..40).map(|n| json!({"prompt": format!("{n}+1="), "answer": (n + 1).to_string()}).to_string());
    fs::write(desk.path("sums.jsonl"), String::from_iter(sums)).unwrap();
    for (index, (source, flags)) in [
        ("qwen3_5_sharded", "--lora 2"),
        ("qwen3_5_multimodal_bf16", "--freeze embedding --recompute"),
        ("mamba_ssm_f16", ""),
        ("rwkv7_pth_bf16/model.pth", "--tune-state"),
    ]
    .into_iter()
    .enumerate()
    {
        let source = path::absolute(Path::new("tests/fixtures/models").join(source)).unwrap();
        fs::write(desk.path("source.toml"), format!("init-from = '{}'", source.display())).unwrap();
        let job = format!(
            "--config source.toml --device cpu --cache cache --data sums.jsonl --tokenizer digits.txt --context 16 \
             --steps 4 --learning-rate 0.01 --sample-bytes 0 {flags}"
        );
        desk.run(&format!("{job} --out whole-{index}"));
        desk.run(&format!("{job} --out broken-{index} --stop-after 2"));
        desk.run(&format!("{job} --out broken-{index} --resume"));
        let [whole, broken, exported] =
            ["whole", "broken", "exported"].map(|name| desk.path(&format!("{name}-{index}")));
        assert_same(&broken, &whole);

        let [before, after] = [&source, &whole].map(|source| checkpoints::load(source, &cpu()).unwrap());
        assert!(weights(&after) != weights(&before), "{source:?} learns nothing");
        Export::new().write(&after, &exported).unwrap();
        let exported = weights(&checkpoints::load(exported, &cpu()).unwrap());
        Report::default().compare(source.display(), "cpu", &exported, &weights(&after), |_| Tolerance::F32);
    }
}

#[test]
fn a_model_keeps_its_end_tokens_and_longest_context_through_fine_tuning() {
    let desk = Desk::new();
    desk.run("--config job.toml --steps 2 --out source");
    let parsed = |path: &str| serde_json::from_slice::<Value>(&fs::read(desk.path(path)).unwrap()).unwrap();
    let export = |from: &str, to: &str| {
        let model = checkpoints::load(desk.path(from), &cpu()).unwrap();
        Export::new().with_tokenizer_of(desk.path(from)).write(&model, desk.path(to)).unwrap();
        model
    };
    export("source", "published");
    let mut config = parsed("published/config.json");
    config["eos_token_id"] = json!([7, 9]);
    config["bos_token_id"] = Value::Null;
    config["max_position_embeddings"] = json!(262_144);
    fs::write(desk.path("published/config.json"), config.to_string()).unwrap();

    let job = "--device cpu --cache cache --data squares.jsonl --context 16 --steps 2 --sample-bytes 0";
    desk.run(&format!("{job} --init-from published --out once --stop-after 1"));
    fs::remove_dir_all(desk.path("published")).unwrap();
    desk.run("--resume --out once");
    desk.run(&format!("{job} --init-from once --out twice"));

    for (index, run) in ["once", "once/checkpoints/step-00000002", "twice"].into_iter().enumerate() {
        let model = export(run, &format!("exported-{index}"));
        let exported = parsed(&format!("exported-{index}/config.json"));
        assert_eq!(
            ["eos_token_id", "bos_token_id", "max_position_embeddings"].map(|key| exported[key].clone()),
            [json!([7, 9]), json!(255), json!(262_144)],
            "{run}"
        );
        let special = SpecialTokens::open(desk.path(run), &model, &Tokenizer::bytes()).unwrap();
        assert_eq!(special.ends(), [7, 9, 255], "{run}");
    }
}

#[test]
fn the_defaults_suit_the_data_and_no_flag_may_contradict_the_model() {
    let desk = desk();
    let [source, answers, cache] =
        ["source", "answers.jsonl", "cache"].map(|name| desk.path(name).display().to_string());
    let settings = |flags: &str| {
        let start = ["--init-from", &source, "--data", &answers, "--cache", &cache];
        let command = command(&Vec::from_iter(start.into_iter().chain(flags.split_whitespace())));
        whole(command.and_then(|it| Settings::new(&it, &Data::open(&it)?, &cpu(), Ranks::default())))
    };
    let Settings { recipe, training, .. } =
        settings("--arch rwkv7 --width 8 --layers 2 --head-size 4 --tokenizer bytes").unwrap();
    assert_eq!((recipe.context, recipe.learning_rate, recipe.weight_decay), (256, 2e-5, 0.0));
    assert_eq!(recipe.steps as u64, 3 * training.steps_per_epoch());
    assert_eq!(settings("--lora 2").unwrap().recipe.learning_rate, 2e-4);

    for (flags, phrases) in [
        ("--arch mamba2", &["--init-from", "--arch is mamba2, but the model's is rwkv7"][..]),
        ("--width 16", &["--width is 16, but the model has 8"]),
        ("--layers 4", &["--layers is 4, but the model has 2"]),
        ("--head-size 8", &["--head-size is 8"]),
        ("--preset tiny", &["--preset", "--init-from"]),
        ("--tokenizer tests/suite/data/samples/world.txt", &["world.txt", "has its own"]),
        ("--lora 2 --tune-state", &["cannot be used together"]),
        ("--lora-alpha 2", &["needs --lora"]),
        ("--steps 2 --epochs 2", &["--steps and --epochs"]),
        ("--epochs NaN", &["--epochs is NaN"]),
        ("--context 8", &["records longer than a row's 8 tokens", "context of 17"]),
        ("--prompt-field prompt", &["both --prompt-field and --answer-field"]),
        ("--chat-template no-such.jinja", &["--chat-template", "no-such.jinja"]),
    ] {
        refused(settings(flags), phrases);
    }
    fs::remove_file(desk.path("source/tokenizer.meta.json")).unwrap();
    refused(settings(""), &["give --tokenizer"]);
    refused(
        settings("--tokenizer tests/suite/data/samples/world.txt"),
        &["tokens, but the model knows only 256"],
    );

    for (flags, phrases) in [
        ("--config job.toml --lora 2", &["need --init-from"][..]),
        ("--config job.toml --data chats.jsonl", &["name a chat template"]),
        (
            "--init-from source --data squares.jsonl --context 8 --tokenizer bytes --out source",
            &["holds an earlier run"],
        ),
        ("--init-from source --data squares.jsonl --tokenizer bytes --freeze hed", &["\"hed\""]),
        ("--init-from source --tokenizer bytes", &["--init-from needs --data"]),
    ] {
        refused(
            failed(desk.command(&[], &format!("{flags} --device cpu --cache cache")).output().unwrap()),
            phrases,
        );
    }
}

#[test]
fn the_precision_is_remembered_and_may_change() {
    let desk = Desk::new();
    desk.run("--config job.toml --steps 6 --out whole");
    let in_bf16 = "in bf16";
    assert!(
        desk.run("--config job.toml --steps 6 --precision bf16 --stop-after 2 --out mixed").contains(in_bf16)
    );
    let kept = desk.run("--resume --stop-after 4 --out mixed");
    assert!(kept.contains(in_bf16) && !kept.contains("warning"), "{kept}");
    let changed = desk.run("--resume --precision f32 --out mixed");
    assert!(changed.contains(", in f32") && changed.contains("the precision has changed"), "{changed}");
    assert_close(&desk.path("mixed"), &desk.path("whole"), 5e-2);
    assert_eq!(files(&desk.path("mixed"))["config.json"], files(&desk.path("whole"))["config.json"]);
}

fn lora_config(tuning: Tuning) -> RunConfig {
    config_of(model(Architecture::Mamba2), TrainerConfig::recipe(Architecture::Mamba2), 4).with_tuning(tuning)
}

fn base(seed: u64) -> LanguageModel {
    model(Architecture::Mamba2).init_with_seed(seed, &cpu())
}

#[test]
fn a_resume_needs_the_same_start_and_the_same_tuning() {
    let (config, [whole, folder]) = (lora_config(Tuning::lora(2, 4.0)), [(); 2].map(|()| tempdir().unwrap()));
    train(config.start_from(&whole, base(1)), 1).unwrap();
    // A run that never finished a step is replaced with its copy, or resumed from its start.
    drop(config.start_from(&folder, base(2)).unwrap());
    drop(config.start_from(&folder, base(1)).unwrap());
    let kept = || checkpoints::load(folder.path().join(BASE_FOLDER), &cpu()).unwrap();
    train(config.clone().with_stop_after(2).resume_from(&folder, kept()), 1).unwrap();

    let before = files(folder.path());
    refused(config.resume_from(&folder, base(2)), &["`start_weights` was"]);
    refused(config.resume(&folder, &cpu()), &["`start_weights`", "now unset"]);
    refused(
        lora_config(Tuning::lora(1, 4.0)).resume_from(&folder, kept()),
        &["`tuning.rank` was 2 and is now 1"],
    );
    let narrower = lora_config(Tuning::lora(2, 4.0).with_only(["input"]));
    refused(narrower.resume_from(&folder, kept()), &["`tuning.only`", "\"input\""]);
    refused(
        config.resume_from(&folder, model(Architecture::Rwkv7).init(&cpu())),
        &["`base` is another model"],
    );
    assert!(files(folder.path()) == before);

    fs::remove_dir_all(folder.path().join(BASE_FOLDER)).unwrap();
    train(config.resume_from(&folder, base(1)), 1).unwrap();
    assert_same(folder.path(), whole.path());
    assert!(weights(&kept()) == weights(&base(1)));

    let folder = tempdir().unwrap();
    drop(config.start(&folder, &cpu()).unwrap());
    checkpoints::save(&base(3), folder.path().join(BASE_FOLDER)).unwrap();
    refused(config.start_from(&folder, base(1)), &["base-model", "is not a run's own copy"]);
}

/// The sample is a run of four steps whose second checkpoint is gone.
#[test]
fn a_lora_run_of_the_first_format_resumes() {
    let sample = Path::new("tests/suite/run/format_1_lora");
    let (folder, base) = (copy(sample), checkpoints::load(sample.join(BASE_FOLDER), &cpu()).unwrap());
    let (run, trainer) = lora_config(Tuning::lora(2, 4.0)).resume_from(&folder, base).unwrap();
    assert_eq!(run.steps_taken(), 2);
    train(Ok((run, trainer)), 1).unwrap();
    assert_close(folder.path(), sample, 1e-4);
}

#[test]
fn a_run_goes_on_from_an_adapter_and_its_own_includes_that() {
    let desk = desk();
    desk.run("--config job.toml --arch gated-delta --steps 2 --out delta");
    let job =
        format!("{} --data answers.jsonl --steps 6 --learning-rate 0.03", JOB.replace("source", "delta"));
    desk.run(&format!("{job} --lora 2 --train-in-full embedding --out first"));
    Adapter::of_run(desk.path("first")).unwrap().write(desk.path("adapter")).unwrap();
    let job = format!("{job} --adapter adapter --lora 3 --train-in-full head");
    desk.run(&format!("{job} --out whole"));
    desk.run(&format!("{job} --out broken --stop-after 2"));
    fs::remove_dir_all(desk.path("adapter")).unwrap();
    desk.run("--resume --out broken");
    assert_same(&desk.path("broken"), &desk.path("whole"));

    let load = |name| checkpoints::load(desk.path(name), &cpu()).unwrap();
    let mut report = Report::default();
    for run in ["first", "broken"] {
        let merged = Adapter::of_run(desk.path(run)).unwrap().merge_into(load("delta")).unwrap();
        report.compare(run, "cpu", &weights(&merged), &weights(&load(run)), |_| Tolerance::F32);
    }
    refused(Adapter::of_run(desk.path("source")), &["the run did not use LoRA"]);
}

#[test]
fn an_adapter_brings_its_template_and_start_token() {
    let desk = desk();
    desk.run("--config job.toml --arch gated-delta --steps 2 --out delta");
    let job = JOB.replace("source", "delta");
    desk.run(&format!(
        "{job} --data chats.jsonl --chat-template source --lora 4 --steps 30 --learning-rate 0.03 --out run"
    ));
    let [base, run, adapter] = ["delta", "run", "adapter"].map(|name| desk.path(name));
    Adapter::of_run(&run).unwrap().with_tokenizer_of(&run).write(&adapter).unwrap();

    let with =
        |flags: &[&str]| generated(&base, &[flags, &["--adapter", adapter.to_str().unwrap()]].concat());
    for flags in [&["--prompt", "7?", "--chat"][..], &["--prompt", "u:"]] {
        let flags = [flags, &["--temperature", "0", "--max-tokens", "12"]].concat();
        assert_eq!(with(&flags).unwrap(), generated(&run, &flags).unwrap());
    }
    desk.run(&format!("{job} --adapter adapter --data chats.jsonl --lora 2 --steps 2 --out more"));
    assert_eq!(fs::read_to_string(desk.path("more/chat_template.jinja")).unwrap(), TEMPLATE);

    refused(generated(&adapter, &["--prompt", "a"]), &["is a PEFT adapter", "--adapter"]);
    refused(generated(&run, &["--prompt", "a", "--adapter", run.to_str().unwrap()]), &["is a run"]);
}
