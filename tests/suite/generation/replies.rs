//! What a model learns to write around an answer, and how that is cut away again.

use burn_recurrent::{
    data::{ChatTemplate, CorpusConfig, LoaderConfig, Message, Tokenizer},
    generation::{Prompt, SpecialTokens},
};
use serde_json::json;

use super::{bigram, greedy};
use crate::support::{Logs, in_fresh_process};

const WORLD: &str = "tests/fixtures/folders/small_world.txt";

fn template(closing: &str, prompt: &str) -> ChatTemplate {
    let [closing, prompt] = [closing, prompt].map(|text| json!(text));
    let source = format!(
        "{{% for m in messages %}}{{{{ m.role | title }}}}: {{{{ m.content ~ {closing} }}}}{{% endfor %}}\
         {{{{ {prompt} if add_generation_prompt }}}}"
    );
    ChatTemplate::new(&source).unwrap()
}

/// The tokens that are read before the answer, and those that are learnt.
fn learnt(template: &ChatTemplate, tokenizer: &Tokenizer, answer: &str) -> [Vec<u32>; 2] {
    let folder = tempfile::tempdir().unwrap();
    let (file, messages) = (folder.path().join("a.jsonl"), [("user", "Why?"), ("assistant", answer)]);
    std::fs::write(
        &file,
        json!({"messages": messages.map(|(role, text)| Message::new(role, text))}).to_string(),
    )
    .unwrap();
    let config = CorpusConfig::new([file]).with_cache(folder.path().join("cache"));
    let corpus = config.with_chat_template(template.clone()).open(tokenizer).unwrap();
    let rows = LoaderConfig::new(1, 128).in_order(&corpus).unwrap().read(0, 0..1);
    let first = rows.targets().iter().position(|&target| target >= 0).unwrap();
    [&rows.inputs()[..=first], rows.targets()]
        .map(|ids| ids.iter().filter_map(|&id| id.try_into().ok()).collect())
}

fn special(template: &ChatTemplate, tokenizer: &Tokenizer) -> SpecialTokens {
    let special = SpecialTokens::open(tempfile::tempdir().unwrap(), &bigram(2, |_, _| 0.0), tokenizer);
    special.unwrap().for_chat(template, tokenizer).unwrap()
}

#[test]
fn what_is_learnt_follows_the_generation_prompt_and_comes_back_alone() {
    let prompts = [
        "Assistant:",
        "Assistant: ",
        "Assistant:\n",
        "Assistant: <think",
        "Assistant: <think>\n",
        "Assistant: <think></think",
        "Assistant: <think></think>\n",
        "Assistant: [THINK]",
        "Assistant: Oh,",
    ];
    for tokenizer in [Tokenizer::open(WORLD).unwrap(), Tokenizer::bytes()] {
        for (prompt, closing) in
            prompts.iter().flat_map(|prompt| ["\n\n", "\n</a>\n", "<|end_token|>\n"].map(|end| (prompt, end)))
        {
            let template = template(closing, prompt);
            let special = special(&template, &tokenizer);
            let reasons = prompt.contains("hink") || prompt.contains("HINK");
            let answers = ["Oak.", "橡树。", "<tt>a</tt>", "One.\n\nTwo."];
            // A blank line is all that ends a turn in the plainest templates.
            for answer in answers.into_iter().take(if closing == "\n\n" && !reasons { 3 } else { 4 }) {
                let [read, written] = learnt(&template, &tokenizer, answer);
                let case = format!("{answer:?} behind {prompt:?} and before {closing:?} in {tokenizer}");
                assert_eq!(
                    read,
                    template.encode(&tokenizer, &[Message::new("user", "Why?")], true).unwrap(),
                    "{case}"
                );

                let (mut reply, mut decoder) = (special.reply(), tokenizer.decoder().after(&read));
                let text = written.iter().take_while(|token| !special.ends().contains(token));
                let said = String::from_iter(text.map(|&token| reply.push(&decoder.push(token))));
                assert!(
                    reply.has_stopped() || special.ends().contains(written.last().unwrap()),
                    "{case} goes on"
                );
                assert_eq!((said + &reply.finish()).trim_start_matches(' '), answer, "{case}");
            }
        }
    }
}

#[test]
fn a_reasoning_is_closed_once() {
    let (bytes, thought) = (Tokenizer::bytes(), "<think>Hm.</think>Oak.");
    for (prompt, answer, want) in [
        ("Assistant: <think", "Oak.", "Assistant: <think|></think>\nOak.\n\n"),
        ("Assistant: <think></think", "Oak.", "Assistant: <think></think|>\nOak.\n\n"),
        ("Assistant: <think>\n", "Oak.", "Assistant: <think>\n|\n</think>\n\nOak.\n\n"),
        ("Assistant: <think", thought, "Assistant: <think|>Hm.</think>Oak.\n\n"),
        ("Assistant: <think>\n", thought, "Assistant: <think>\n|Hm.</think>Oak.\n\n"),
        ("Assistant: <think>", "</think>Oak.", "Assistant: <think>|</think>Oak.\n\n"),
        // This answer belongs to the prompt that asks for a reasoning.
        ("Assistant: <think></think>\n", thought, "Assistant: <think>|Hm.</think>Oak.\n\n"),
    ] {
        let [read, written] = learnt(&template("\n\n", prompt), &bytes, answer);
        assert_eq!(
            format!("{}|{}", bytes.decode(&read), bytes.decode(&written)),
            format!("User: Why?\n\n{want}")
        );
        assert_eq!(written.last(), Some(&bytes.end_token()));
    }
}

/// A published model has learnt no end token behind its answers.
#[test]
fn a_reasoning_runs_past_blank_lines_to_the_next_turn() {
    let mut reply = special(&template("\n\n", "Assistant: <think"), &Tokenizer::bytes()).reply();
    let pieces = [">a\n", "\nUs", "e b</think>c\n\n", "User", ": d", "e"].map(|piece| reply.push(piece));
    assert_eq!(pieces, [">a", "", "\n\nUse b</think>c", "", "", ""]);
    assert!(reply.has_stopped());
}

#[test]
fn a_stopped_sequence_leaves_the_others_as_they_were() {
    let model = bigram(16, |last, next| f64::from(next == (last + 1) % 16));
    let mut generator = greedy(3).start(&model, [0, 4, 8].map(|token| Prompt::new([token]))).unwrap();
    assert_eq!(generator.next().unwrap().unwrap().id, 1);
    generator.stop(0);
    generator.stop(1);
    assert_eq!(generator.into_sequences().unwrap(), [&[][..], &[], &[9, 10, 11]]);

    let mut generator = greedy(3).start(&model, [Prompt::new([0])]).unwrap();
    generator.stop(0);
    assert!(generator.next().is_none());
}

#[test]
fn a_saved_template_prompts_as_its_variables_did() {
    let source = "\n {{ thinks }} {{ style | tojson }} {{ tools | length }}";
    let template =
        ChatTemplate::new(source).unwrap().with_variable("thinks", false).with_variable("tools", [1, 2]);
    let template = template.with_variable("style", json!({"a": {"b": [null, -1.5, "é\"%}\n"]}}));
    let text = |template: &ChatTemplate| template.render(&[Message::new("user", "")], true).unwrap();
    let saved = |template: &ChatTemplate| {
        let folder = tempfile::tempdir().unwrap();
        template.save(&folder).unwrap();
        ChatTemplate::open(&folder).unwrap().unwrap()
    };
    assert_eq!(text(&saved(&template)), text(&template));
    let changed = saved(&template).with_variable("thinks", true);
    assert_eq!(
        [text(&changed), text(&saved(&changed))],
        [(); 2].map(|()| text(&template).replace("False", "True"))
    );
}

#[test]
fn an_answer_that_would_stop_early_is_warned_of() {
    in_fresh_process(concat!(module_path!(), "::an_answer_that_would_stop_early_is_warned_of"), || {
        let logs = Logs::capture();
        for (prompt, answer, warnings) in [
            ("Assistant:", "One.", 0),
            ("Assistant: <think", "One.\n\nTwo.", 0),
            ("Assistant:", "One.\n\nTwo.", 1),
        ] {
            learnt(&template("\n\n", prompt), &Tokenizer::bytes(), answer);
            assert_eq!(
                logs.take_containing("will stop there").len(),
                warnings,
                "{answer:?} behind {prompt:?}"
            );
        }
        String::new()
    });
}

#[test]
fn an_answer_that_the_template_does_not_close_is_learnt_with_the_end_token() {
    let marked = "{% for m in messages %}<{{ m.role }}>{{ m.content }}{% endfor %}\
                  {{ '<assistant>' if add_generation_prompt }}";
    let separated = "{% for m in messages %}{{ m.role }}:{{ m.content }}{{ '|' if not loop.last }}{% endfor %}\
                     {{ '|assistant:' if add_generation_prompt }}";
    let bytes = Tokenizer::bytes();
    for template in [marked, separated].map(|source| ChatTemplate::new(source).unwrap()) {
        for answer in ["Oak.", "Oak.\n"] {
            let [_, written] = learnt(&template, &bytes, answer);
            assert_eq!(written, [bytes.encode(answer).unwrap(), vec![bytes.end_token()]].concat());
            assert!(special(&template, &bytes).ends().contains(&bytes.end_token()));
        }
    }
}
