//! A tuned model starts and stops in one way: in training, `evaluate`, `generate` and its export.

use std::{fs, path::Path};

use burn::tensor::Device;
use burn_recurrent::{
    checkpoints::{self, Export},
    data::Tokenizer,
    generation::SpecialTokens,
};
use serde_json::{Value, json};

use super::{assert_same, files, metrics, process::Desk};
use crate::{
    blocks::harness::refused,
    generation::examples::{evaluated, generated},
};

const FOLDERS: &str = "tests/fixtures/folders";
const JOB: &str = "--device cpu --cache cache --sample-bytes 0 --data a.jsonl --val-data a.jsonl --carry 1";
/// The loss of " oak" and the end token behind `<s>` and "A tree:" in `start_token`, from transformers 5.27.1.
const LOSS_BEHIND_START: f64 = 6.410519;

/// With a fixture in `model`, and these records in `a.jsonl`.
fn desk(fixture: &str, records: &[Value]) -> Desk {
    let desk = Desk::new();
    fs::create_dir(desk.path("model")).unwrap();
    for (name, bytes) in files(&Path::new(FOLDERS).join(fixture)) {
        fs::write(desk.path("model").join(name), bytes).unwrap();
    }
    fs::write(desk.path("a.jsonl"), String::from_iter(records.iter().map(|record| format!("{record}\n"))))
        .unwrap();
    desk
}

fn chat(question: &str, answer: &str) -> Value {
    json!({"messages": [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]})
}

fn pair() -> Value {
    json!({"prompt": "A tree:", "completion": " oak"})
}

/// Exports `run` to `out`, and returns the start tokens of both.
fn export(desk: &Desk) -> [Vec<u32>; 2] {
    let model = checkpoints::load(desk.path("run"), &Device::flex()).unwrap();
    Export::new().with_tokenizer_of(desk.path("run")).write(&model, desk.path("out")).unwrap();
    ["run", "out"].map(|name| desk.path(name)).map(|folder| {
        SpecialTokens::open(&folder, &model, &Tokenizer::open(&folder).unwrap()).unwrap().start().into()
    })
}

fn parsed(desk: &Desk, file: &str) -> Value {
    serde_json::from_slice(&fs::read(desk.path(file)).unwrap()).unwrap()
}

fn loss(desk: &Desk, model: &str) -> f64 {
    evaluated(&desk.path(model), &desk.path("a.jsonl"), &[]).unwrap()["loss"].as_f64().unwrap()
}

fn first_loss(desk: &Desk) -> f64 {
    metrics(&desk.path("run")).iter().find_map(|line| line["loss"].as_f64()).unwrap()
}

/// What transformers puts before a text, which its `tokenizers` decides.
fn added_by_the_export(desk: &Desk) -> Vec<u32> {
    let tokenizer = tokenizers::Tokenizer::from_file(desk.path("out/tokenizer.json")).unwrap();
    tokenizer.encode("", true).unwrap().get_ids().into()
}

#[test]
fn an_export_stops_where_its_template_ends_a_turn() {
    for has_generation_config in [true, false] {
        let desk = desk("stop_token", &[chat("Name a tree.", "Oak."), chat("Name a fish.", "Pike.")]);
        if !has_generation_config {
            fs::remove_file(desk.path("model/generation_config.json")).unwrap();
        }
        desk.run(&format!("{JOB} --init-from model --steps 2 --context 64 --out run"));
        export(&desk);
        let generation = parsed(&desk, "out/generation_config.json");
        assert_eq!(
            [&generation["eos_token_id"], &generation["pad_token_id"]],
            [&json!([256, 258]), &json!(256)]
        );
        assert!(generation.get("stop_strings").is_none() && added_by_the_export(&desk).is_empty());
    }
}

#[test]
fn an_export_names_the_text_that_ends_a_turn() {
    let desk = desk("stop_token", &[chat("Name a tree.", "Oak.")]);
    let template = "{% for m in messages %}{{ m.content }}</turn>\n{% endfor %}";
    fs::write(desk.path("model/chat_template.jinja"), template).unwrap();
    desk.run(&format!("{JOB} --init-from model --steps 1 --context 64 --out run"));
    export(&desk);
    assert_eq!(parsed(&desk, "out/generation_config.json")["stop_strings"], json!(["</turn>"]));
}

#[test]
fn the_base_model_s_start_token_comes_first_everywhere() {
    // The text is the pair's, but all of it counts.
    for (record, want) in [(pair(), Some(LOSS_BEHIND_START)), (json!({"text": "A tree: oak"}), None)] {
        let desk = desk("start_token", &[record]);
        let context = if want.is_some() { 16 } else { 12 };
        desk.run(&format!(
            "{JOB} --init-from model --steps 1 --batch-size 1 --context {context} --learning-rate 1e-12 --out run"
        ));
        assert_eq!((export(&desk), added_by_the_export(&desk)), ([vec![259], vec![259]], vec![259]));
        let losses = ["model", "run", "out"].map(|model| loss(&desk, model));
        let want = want.inspect(|want| assert!((first_loss(&desk) - want).abs() < 1e-4)).unwrap_or(losses[0]);
        assert!(losses.iter().all(|loss| (loss - want).abs() < 1e-4), "{losses:?}");
        refused(
            evaluated(&desk.path("run"), &desk.path("a.jsonl"), &["--tokenizer", "bytes"]),
            &["has its own"],
        );
        refused(generated(&desk.path("run"), &["--prompt", "a", "--tokenizer", "bytes"]), &["has its own"]);
    }
}

#[test]
fn an_export_adds_the_start_token_that_its_tokenizer_lacked() {
    let desk = desk("stop_token", &[pair()]);
    desk.run(&format!("{JOB} --init-from model --steps 1 --context 16 --out run"));
    assert_eq!((export(&desk), added_by_the_export(&desk)), ([vec![256], vec![256]], vec![256]));
    let base = desk.path("model").display().to_string();
    let named = evaluated(&desk.path("out"), &desk.path("a.jsonl"), &["--tokenizer", &base]).unwrap();
    assert!((named["loss"].as_f64().unwrap() - loss(&desk, "run")).abs() < 1e-5);

    // Its tokenizer comes from an export, and so has the start token already.
    desk.run(&format!("{JOB} --init-from out --steps 1 --context 16 --out again"));
    let model = checkpoints::load(desk.path("again"), &Device::flex()).unwrap();
    Export::new()
        .with_tokenizer_of(desk.path("again"))
        .for_llama_cpp(true)
        .write(&model, desk.path("llama"))
        .unwrap();
    assert!(parsed(&desk, "llama/tokenizer.json")["post_processor"].is_null());
    let stated = [
        &parsed(&desk, "llama/tokenizer_config.json")["add_bos_token"],
        &parsed(&desk, "llama/config.json")["bos_token_id"],
    ]
    .map(Value::clone);
    assert_eq!(stated, [json!(true), json!(256)]);
    let tokenizer = Tokenizer::open(desk.path("llama")).unwrap();
    assert_eq!(SpecialTokens::open(desk.path("llama"), &model, &tokenizer).unwrap().start(), [256]);
    assert!((loss(&desk, "llama") - loss(&desk, "again")).abs() < 1e-5);
}

/// The first release saved no start token, and began every text with the end token.
#[test]
fn a_run_of_the_first_release_keeps_its_start_token() {
    let desk = desk("start_token", &[pair()]);
    Tokenizer::open(desk.path("model")).unwrap().save(desk.path("model")).unwrap();
    fs::copy(Path::new(FOLDERS).join("start_token.meta.json"), desk.path("model/tokenizer.meta.json"))
        .unwrap();
    let job = format!("{JOB} --init-from model --steps 2 --batch-size 1 --context 16");
    desk.run(&format!("{job} --out whole"));
    desk.run(&format!("{job} --out run --stop-after 1"));
    assert!((first_loss(&desk) - LOSS_BEHIND_START).abs() > 1e-3);

    fs::remove_file(desk.path("model/tokenizer.meta.json")).unwrap();
    desk.run(&format!("{job} --out run --resume"));
    assert_same(&desk.path("run"), &desk.path("whole"));
    assert_eq!((export(&desk), added_by_the_export(&desk)), ([vec![256], vec![256]], vec![256]));
    assert_eq!(parsed(&desk, "out/generation_config.json")["bos_token_id"], 256);
}

#[test]
fn what_is_learnt_behind_an_open_reasoning_comes_back_and_stops() {
    let turns = [("Tree?", "Oak is one."), ("鸟?", "鹪鹩。"), ("Fish?", "Pike.\n\nOr eel.")];
    let desk = desk("stop_token", &turns.map(|(question, answer)| chat(question, answer)));
    fs::copy(Path::new(FOLDERS).join("small_world.txt"), desk.path("vocab.txt")).unwrap();
    let template = "{{ eos_token }}{% for m in messages %}{{ m.role | title }}: {{ m.content ~ '\n\n' }}{% endfor %}\
                    {% if add_generation_prompt %}Assistant: <think{% endif %}";
    fs::write(desk.path("template.jinja"), template).unwrap();
    desk.run(&format!(
        "{JOB} --arch rwkv7 --width 32 --layers 2 --head-size 16 --tokenizer vocab.txt --chat-template template.jinja \
         --steps 200 --context 64 --batch-size 3 --learning-rate 0.01 --out run"
    ));
    export(&desk);
    for (model, (question, answer)) in
        ["run", "out"].into_iter().flat_map(|model| turns.map(|turn| (model, turn)))
    {
        let flags = ["--chat", "--prompt", question, "--temperature", "0", "--max-tokens", "60"];
        assert_eq!(generated(&desk.path(model), &flags).unwrap(), format!("{answer}\n"));
    }
}
