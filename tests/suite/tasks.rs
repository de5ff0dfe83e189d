//! Multiple-choice and last-word tasks. `scripts/compare_tasks.py` checks the prompts against lm-evaluation-harness.

use std::fs;

use burn::tensor::{DType, Device, activation::log_softmax};
use burn_recurrent::{
    checkpoints,
    data::{DataError, Tokenizer},
    models::{Architecture, LanguageModel, LanguageModelConfig},
    tasks::{Layout, Questions},
};
use serde_json::{Value, json};
use tempfile::tempdir;

use crate::{
    blocks::harness::refused,
    generation::{bigram, examples::evaluation, with_attention},
    models::{tokens, with_random_weights},
    support::{Array, devices},
};

fn open(name: &str, text: &str) -> Result<Questions, DataError> {
    let folder = tempdir().unwrap();
    fs::write(folder.path().join(name), text).unwrap();
    Questions::open(folder.path().join(name), &Tokenizer::bytes())
}

fn lines(records: &[Value]) -> String {
    records.iter().map(|record| format!("{record}\n")).collect()
}

fn piqa(right: &str, wrong: &str) -> Value {
    json!({"goal": "Go", "sol1": wrong, "sol2": right, "label": 1})
}

/// From one plain pass over both.
fn log_likelihood(model: &LanguageModel, context: &str, continuation: &str) -> f64 {
    let ids =
        Vec::from_iter([255].into_iter().chain([context, continuation].concat().bytes().map(i32::from)));
    let logits = model.forward(tokens(1, ids.clone(), &Device::flex()), None).0;
    let logs = Array::from_tensor(log_softmax(logits, 2));
    (context.len()..ids.len() - 1).map(|place| logs.at(&[0, place, ids[place + 1] as usize])).sum()
}

#[test]
fn each_layout_scores_its_own_prompts_as_plain_passes_would() {
    let asked = "Question: Why é?\nAnswer:";
    let cases = [
        (
            Layout::HellaSwag,
            json!({"activity_label": "Tea", "ctx_a": "[header] Boil [title] it.", "ctx_b": "she THEN", "endings": ["pours [step] it.", "a", "pours"], "label": "2"}),
            vec![
                ("Tea: Boil. it. She then", " pours it."),
                ("Tea: Boil. it. She then", " a"),
                ("Tea: Boil. it. She then", " pours"),
            ],
            2,
        ),
        (
            Layout::Piqa,
            json!({"goal": "Why é?", "sol1": "so", "sol2": "so so", "label": 0}),
            vec![(asked, " so"), (asked, " so so")],
            0,
        ),
        (
            Layout::Arc,
            json!({"question": "Why é?", "choices": {"text": ["x", "yy"], "label": ["1", "2"]}, "answerKey": "2"}),
            vec![(asked, " x"), (asked, " yy")],
            1,
        ),
        (
            Layout::Arc,
            json!({"question": {"stem": "Why é?", "choices": [{"text": "x", "label": "A"}, {"text": "yy", "label": "B"}]}, "answerKey": "A"}),
            vec![(asked, " x"), (asked, " yy")],
            0,
        ),
        (
            Layout::WinoGrande,
            json!({"sentence": "So _ won.", "option1": "Al", "option2": "Alma", "answer": "2"}),
            vec![("So Al", " won."), ("So Alma", " won.")],
            1,
        ),
        (Layout::Lambada, json!({"text": "One two three"}), vec![("One two", " three")], 0),
    ];
    let config = with_attention(256, 8);
    let plain = with_random_weights(&config, &Device::flex(), DType::F32);
    for (name, device) in devices() {
        let model = with_random_weights(&config, &device, DType::F32);
        for (layout, record, pairs, gold) in &cases {
            // Questions alone in a pass, and together.
            for batch_tokens in [1, 1024].into_iter().skip(usize::from(name == "wgpu")) {
                let questions = open("task.jsonl", &lines(&vec![record.clone(); 2])).unwrap();
                assert_eq!(questions.layout(), *layout);
                for answer in questions.with_batch_tokens(batch_tokens).score(&model).unwrap().answers {
                    assert_eq!((answer.gold, answer.log_likelihoods.len()), (*gold, pairs.len()));
                    for (got, (context, continuation)) in answer.log_likelihoods.iter().zip(pairs) {
                        let want = log_likelihood(&plain, context, continuation);
                        assert!((got / want - 1.0).abs() < 1e-4, "{layout} on {name}: {got} is not {want}");
                    }
                }
            }
        }
    }
}

/// It likes `a` after anything, by 6 nats.
fn fond_of_a() -> LanguageModel {
    bigram(256, |_, next| 6.0 * f64::from(next == usize::from(b'a')))
}

#[test]
fn accuracies_and_their_errors_have_known_values() {
    // A long right answer wins only for each of its characters.
    let records = [piqa("a", "b"), piqa(&"a".repeat(20), "b"), piqa("b", "a"), piqa("aa", "bb")];
    let scores = open("piqa.jsonl", &lines(&records)).unwrap().score(&fond_of_a()).unwrap();
    assert_eq!(scores.to_string(), "accuracy 50.0% ± 28.9, normalised 75.0% ± 25.0");

    // A last word counts only if each of its tokens is the likeliest, its space too.
    let chain = bigram(256, |last, next| {
        30.0 * f64::from([*b"x ", *b" a", *b"ab"].contains(&[last as u8, next as u8]))
    });
    let scores = open("lambada.txt", "x ab\nx ac\ny ab\nx a\n").unwrap().score(&chain).unwrap();
    assert_eq!(
        Vec::from_iter(scores.answers.iter().map(|answer| answer.is_right)),
        [true, false, false, true]
    );
    let want = ((30.0 + 256f64.ln()) / 4.0).exp();
    assert!((scores.perplexity.unwrap() / want - 1.0).abs() < 1e-4 && scores.normalised_accuracy.is_none());
}

#[test]
fn a_task_as_people_save_it_scores_as_its_clean_twin() {
    let want = open("piqa.jsonl", &lines(&[piqa("a", "b, c"), piqa("d", "a")]))
        .unwrap()
        .score(&fond_of_a())
        .unwrap();
    let folder = tempdir().unwrap();
    for (name, text) in [
        ("array.json", format!("\u{feff}{:#}", json!([piqa("a", "b, c"), piqa("d", "a")]))),
        ("sheet.csv", "goal,sol1,sol2,label\r\nGo,\"b, c\",a,1\r\nGo,a,d,1\r\n".into()),
        ("floats.csv", "goal,sol1,sol2,label\nGo,\"b, c\",a,1.0\nGo,a,d,1.0\n".into()),
        (
            "valid.jsonl",
            lines(&[
                json!({"goal": "Go", "sol1": "b, c", "sol2": "a"}),
                json!({"goal": "Go", "sol1": "a", "sol2": "d"}),
            ]),
        ),
    ] {
        fs::write(folder.path().join("valid-labels.lst"), "1\r\n1\r\n").unwrap();
        fs::write(folder.path().join(name), text).unwrap();
        let questions = Questions::open(folder.path().join(name), &Tokenizer::bytes()).unwrap();
        assert_eq!(questions.score(&fond_of_a()).unwrap(), want, "{name}");
    }
}

#[test]
fn a_passage_s_last_word_is_the_same_however_it_is_saved() {
    let score = |name: &str, text: &str| open(name, text).unwrap().score(&fond_of_a()).unwrap();
    let passage = |text: &str| lines(&[json!({"text": text})]);
    let want = score("clean.jsonl", &passage("Well, it is a"));
    assert!(!want.accuracy.to_string().contains("NaN"));
    for (name, text) in [
        ("line.jsonl", passage("Well, it is a\r\n")),
        ("space.jsonl", passage("Well, it is a ")),
        ("column.tsv", "text\nWell, it is a\n".into()),
    ] {
        assert_eq!(score(name, &text).answers, want.answers, "{name}");
    }
}

#[test]
fn bad_tasks_are_named() {
    let good = piqa("a", "b");
    for (records, phrases) in [
        (vec![], &["task.jsonl"][..]),
        (
            vec![json!({"text": "So?", "choices": ["a", "b"], "label": 0})],
            &["no known layout", "`endings` (HellaSwag)"],
        ),
        (vec![good.clone(), json!({"goal": "Go", "sol1": "a", "label": 0})], &["2", "has no `sol2`"]),
        (
            vec![json!({"goal": "Go", "sol1": "a", "sol2": "b", "label": -1})],
            &["`label` is -1", "validation split"],
        ),
        (vec![json!({"sentence": "No gap", "option1": "a", "option2": "b", "answer": 1})], &["no `_`"]),
        (vec![piqa(&"a".repeat(70_000), "b")], &["at most 65536"]),
    ] {
        refused(open("task.jsonl", &lines(&records)), phrases);
    }
    let small = LanguageModelConfig::preset(Architecture::Mamba2, 16, 64, 1).init(&Device::flex());
    refused(open("task.jsonl", &lines(&[good])).unwrap().score(&small), &["knows 16 tokens", "256"]);
}

#[test]
fn evaluate_reports_each_model_source_and_task_apart() {
    let folder = tempdir().unwrap();
    let [fond, even, a, b, task, answers] = ["fond", "even", "a.txt", "b.txt", "piqa.jsonl", "answers.jsonl"]
        .map(|name| folder.path().join(name).display().to_string());
    for (model, path) in [(fond_of_a(), &fond), (bigram(256, |_, _| 0.0), &even)] {
        checkpoints::save(&model, path).unwrap();
        Tokenizer::bytes().save(path).unwrap();
    }
    for (path, text) in [
        (&a, "a".repeat(998) + "\n"),
        (&b, "b".repeat(98) + "\n"),
        (&task, lines(&[piqa("a", "b"), piqa("aa", "bb")])),
    ] {
        fs::write(path, text).unwrap();
    }
    let flags = [&even, "--data", &a, &b, "--task", &task, "--json", "--log-likelihoods", &answers];
    let parsed =
        |text: String| Vec::from_iter(text.lines().map(|line| serde_json::from_str::<Value>(line).unwrap()));
    let reports = parsed(evaluation(fond.as_ref(), &flags).unwrap());
    let other = (255.0 + 6f64.exp()).ln();
    for (report, (model, losses, accuracy)) in
        reports.iter().zip([(&fond, [other - 6.0 * 0.998, other], 1.0), (&even, [256f64.ln(); 2], 0.0)])
    {
        assert_eq!(
            (&report["model"], &report["tasks"][0]["accuracy"]["mean"]),
            (&json!(model), &json!(accuracy))
        );
        let is_near = |got: &Value, want: f64| (got.as_f64().unwrap() - want).abs() < 1e-4;
        assert!((0..2).all(|index| is_near(&report["sources"][index]["loss"], losses[index])), "{report}");
        assert!(is_near(&report["loss"], (10.0 * losses[0] + losses[1]) / 11.0), "{report}");
    }
    let written = parsed(fs::read_to_string(&answers).unwrap());
    assert_eq!(
        (reports.len(), written.len(), &written[3]["record"], &written[3]["task"]),
        (2, 4, &json!(2), &json!("piqa"))
    );
    refused(evaluation(fond.as_ref(), &flags), &["--log-likelihoods", "exists"]);
}
