//! What `pretrain` keeps and says around a run on conversations.

use std::fs;

use burn_recurrent::{
    checkpoints::{self, Export},
    data::{ChatTemplate, Message},
};
use serde_json::{Value, json};

use super::{
    cpu,
    process::{Desk, failed},
};
use crate::blocks::harness::refused;

/// It writes nothing after an answer.
const TEMPLATE: &str = "{{ mood }}{{ tone }}{% for m in messages %}<{{ m.role[0] }}>{{ m.content }}{% endfor %}\
                        {{ '<a>' if add_generation_prompt }}";
const JOB: &str =
    "--device cpu --cache cache --data chats.jsonl --val-data held.jsonl --context 16 --batch-size 2";
const NEW: &str = "--chat-template chat.jinja --arch mamba2 --width 16 --head-size 8 --layers 1";

/// Its conversations agree on `mood`, but not on `tone`.
fn desk() -> Desk {
    let (desk, turns) = (Desk::new(), [Message::new("user", "Q"), Message::new("assistant", "ok")]);
    let chat =
        |tone| json!({"messages": turns, "chat_template_kwargs": {"mood": "!", "tone": tone}}).to_string();
    fs::write(desk.path("chats.jsonl"), ["", "?", "", ""].map(chat).join("\n")).unwrap();
    fs::write(desk.path("held.jsonl"), json!({"messages": turns}).to_string()).unwrap();
    fs::write(desk.path("chat.jinja"), TEMPLATE).unwrap();
    desk
}

#[test]
fn a_chat_model_is_prompted_as_it_was_trained_and_stops() {
    let desk = desk();
    desk.run(&format!("{JOB} {NEW} --steps 80 --learning-rate 0.05 --prompt Q --out run --stop-after 2"));
    let said = desk.run("--resume --out run");
    assert!(said.contains("\nuser: Q\nassistant: ok\n"), "{said}");

    let (run, out) = (desk.path("run"), desk.path("out"));
    Export::new().with_tokenizer_of(&run).write(&checkpoints::load(&run, &cpu()).unwrap(), &out).unwrap();
    let template = ChatTemplate::open(&out).unwrap().unwrap();
    assert_eq!(template.render(&[Message::new("user", "Q")], true).unwrap(), "!<u>Q<a>");
    let config: Value = serde_json::from_slice(&fs::read(out.join("config.json")).unwrap()).unwrap();
    assert_eq!(config["eos_token_id"], 255);
    assert!(
        !fs::read_to_string(out.join("generation_config.json")).unwrap_or_default().contains("stop_strings")
    );

    let into_model = desk.command(&[], &format!("{JOB} {NEW} --out out")).output().unwrap();
    refused(failed(into_model), &["which a run would replace"]);
}

#[test]
fn the_advice_after_a_refused_resume_keeps_what_learns() {
    let desk = desk();
    desk.run(&format!("{JOB} {} --steps 1 --sample-bytes 0 --out base", NEW.replace("mamba2", "rwkv7")));
    let ways = [
        ("--tune-state", "--tune-state"),
        (
            "--lora 2 --lora-alpha 3 --train-only key value --freeze *.value.*",
            "--lora 2 --lora-alpha 3 --train-only 'key' 'value' --freeze '*.value.*'",
        ),
    ];
    for (index, (flags, advice)) in ways.into_iter().enumerate() {
        desk.run(&format!("{JOB} --init-from base {flags} --steps 2 --stop-after 1 --out run-{index}"));
        let resumed = desk.command(&[], &format!("--resume --out run-{index} --data held.jsonl")).output();
        refused(failed(resumed.unwrap()), &[&format!("{advice} in place of --resume")]);
    }
}
