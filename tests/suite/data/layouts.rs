//! A record in any usual layout is learnt as its twin in `messages` is, or is refused by name.

use burn_recurrent::data::{ChatTemplate, Corpus, CorpusConfig, DataError, LoaderConfig, Tokenizer};
use serde_json::{Value, json};

use super::{Folder, answers::records, assert_refused, byte_tokens, sample, tokens};

const TURNS: &str = "{% for t in tools or [] %}{{ t.function | tojson }};{% endfor %}\
    {% for m in messages %}{{ m.role }}: {{ m.content }}{% for c in m.tool_calls %}\
    {{ c.function.name }}({% for k, v in c.function.arguments | items %}{{ k }}={{ v }}{% endfor %}){% endfor %}\
    {{ eos_token }}{% endfor %}{% if add_generation_prompt %}assistant: {% endif %}";

fn open_with(
    template: Option<&str>,
    all: &[Value],
    configure: impl Fn(CorpusConfig) -> CorpusConfig,
) -> Result<Corpus, DataError> {
    let (folder, file) = (Folder::new(), String::from_iter(all.iter().map(|record| format!("{record}\n"))));
    let template = template.map(|source| ChatTemplate::new(source).unwrap());
    configure(folder.config([folder.write("a.jsonl", file)]).with_chat_template(template))
        .open(&Tokenizer::bytes())
}

fn open(template: Option<&str>, record: Value) -> Result<Corpus, DataError> {
    open_with(template, &[record], |config| config)
}

#[track_caller]
fn learnt(template: &str, record: Value) -> String {
    records(&open(Some(template), record).unwrap()).join("|")
}

fn said(role: &str, content: impl Into<Value>) -> Value {
    json!({"role": role, "content": content.into()})
}

fn answered(answer: Value) -> Value {
    json!({"messages": [said("user", "Q"), answer]})
}

#[test]
fn every_layout_gives_the_same_conversation() {
    let (system, user, assistant) = (said("system", "S"), said("user", "Q\n\nI"), said("assistant", "A"));
    let shared = |from, value| json!({"from": from, "value": value});
    let part = |text| json!({"type": "text", "text": text});
    for record in [
        json!({"messages": [system, user, assistant]}),
        json!({"text": "as datasets.map leaves it", "messages": [system, user, assistant]}),
        json!({"messages": json!([system, user, assistant]).to_string(), "text": "T"}),
        json!({"system": "S", "messages": [user, assistant]}),
        json!({"system": "S", "conversation": [system, user, assistant], "tools": []}),
        json!({"messages": [said("developer", "S"), said("USER", "Q\n\nI"), said(" Assistant", "A")]}),
        json!({"messages": [
            said("system", [part("S")]), said("user", [part("Q\n"), part("\nI")]), said("assistant", [part("A")]),
        ]}),
        json!({"messages": [system, user, {"role": "assistant", "content": null, "refusal": "A", "tool_calls": null}]}),
        json!({"conversations": [shared("system", "S"), shared("human", "Q\n\nI"), shared("gpt", "A")]}),
        json!({"prompt": [system, user], "completion": [assistant]}),
        json!({"system": "S", "prompt": "Q\n\nI", "response": "A"}),
        json!({"system_prompt": "S", "instruction": "Q", "context": "I", "response": "A"}),
        json!({"system": "S", "instruction": "Q", "input": "I", "output": "A", "history": [], "text": "Q I A"}),
    ] {
        assert_eq!(learnt(TURNS, record.clone()), "system: S$user: Q\n\nI$assistant: «A$»", "{record}");
    }
}

#[test]
fn an_answer_that_is_marked_as_context_is_not_learnt() {
    let (question, last) = (said("user", "Q"), said("assistant", "A"));
    let with = |name: &str, value: Value| json!({"messages": [question, {"role": "assistant", "content": "B", name: value}, question, last]});
    for record in [
        with("weight", json!(0)),
        with("weight", json!(0.0)),
        with("train", json!(false)),
        json!({"prompt": [question, said("assistant", "B"), question], "completion": [last]}),
        json!({"instruction": "Q", "output": "A", "history": [["Q", "B"]]}),
    ] {
        assert_eq!(learnt(TURNS, record.clone()), "user: Q$assistant: B$user: Q$assistant: «A$»", "{record}");
    }
    for weight in [json!(1), json!(null)] {
        assert_eq!(learnt(TURNS, with("weight", weight)), "user: Q$assistant: «B$»user: Q$assistant: «A$»");
    }
    assert_refused(open(Some(TURNS), with("weight", json!(0.5))), &["message 2 has `weight` 0.5"]);
}

#[test]
fn tool_calls_get_the_form_that_the_template_expects() {
    let (question, last, function) = (said("user", "Q"), said("assistant", "A"), json!({"name": "f"}));
    let tools = json!([{"type": "function", "function": function}]);
    let call = json!({"name": "f", "arguments": "{\"x\":1}"});
    let calling =
        json!({"role": "assistant", "content": null, "tool_calls": [{"type": "function", "function": call}]});
    let from_openai = json!({"tools": tools, "messages": [question, calling, said("tool", "R"), last]});
    let shared = |from, value: &str| json!({"from": from, "value": value});
    for record in [
        from_openai.clone(),
        json!({"functions": [function], "messages": [
            question, {"role": "assistant", "function_call": call}, said("function", "R"), last,
        ]}),
        json!({"tools": tools.to_string(), "conversations": [
            shared("human", "Q"),
            shared("function_call", r#"{"name": "f", "arguments": {"x": 1}}"#),
            shared("observation", "R"),
            shared("gpt", "A"),
        ]}),
    ] {
        let want = r#"{"name": "f"};user: Q$assistant: «f(x=1)$»tool: R$assistant: «A$»"#;
        assert_eq!(learnt(TURNS, record.clone()), want, "{record}");
    }

    let of_strings = "{% for m in messages %}{{ '' + m.content }}\
                      {% for c in m.tool_calls %}{{ c.function.name + c.function.arguments }}{% endfor %};{% endfor %}";
    assert_eq!(learnt(of_strings, from_openai.clone()), r#"Q;«f{"x":1};»R;«A;»"#);
    let without_content = "{% for m in messages %}\
                           {{ m.content if m.content is defined else 'f' + m.tool_calls[0].function.arguments }};{% endfor %}";
    assert_eq!(learnt(without_content, from_openai.clone()), r#"Q;«f{"x":1};»R;«A;»"#);
    // An empty answer would teach the model to say nothing.
    let without_calls = "{% for m in messages %}{{ m.content }};{% endfor %}";
    assert_eq!(learnt(without_calls, from_openai), "Q;;R;«A;»");
    assert_refused(open(Some(without_calls), answered(calling)), &["`tool_calls`", "does not write"]);
}

#[test]
fn a_template_keeps_the_parts_and_the_roles_that_it_knows() {
    let template = "{% for m in messages %}{{ '!' if m.role == 'developer' }}\
                    {{ m.content if m.content is string else m.content | map(attribute='text') | join('+') }};{% endfor %}";
    let parts = json!([{"type": "text", "text": "A"}, {"type": "output_text", "text": "B"}]);
    let record = json!({"messages": [said("developer", "S"), said("user", "Q"), said("assistant", parts)]});
    assert_eq!(learnt(template, record), "!S;Q;«A+B;»");
}

#[test]
fn a_record_s_variables_override_the_template_s() {
    let template = ChatTemplate::new("{{ mood }}{{ messages | map(attribute='content') | join }}").unwrap();
    let plain = answered(said("assistant", "A"));
    let own = json!({"messages": plain["messages"], "chat_template_kwargs": {"mood": "sad "}});
    let glad =
        |config: CorpusConfig| config.with_chat_template(template.clone().with_variable("mood", "glad "));
    assert_eq!(records(&open_with(None, &[plain, own], glad).unwrap()), ["glad Q«A$»", "sad Q«A$»"]);
}

#[test]
fn what_cannot_be_learnt_is_refused_by_name() {
    let image = json!([{"type": "image_url", "image_url": {"url": "a.png"}}]);
    let broken = json!([{"function": {"name": "f", "arguments": "{\"x\": "}}]);
    for (record, cause) in [
        (
            answered(json!({"role": "assistant", "text": "A"})),
            "message 2 has no `content`, only `role`, `text`",
        ),
        (answered(said("assistant", Value::Null)), "message 2 has no `content`"),
        (answered(said("assistant", 4)), "message 2 needs a string"),
        (answered(said("assistant", image)), "`image_url`"),
        (answered(said("asistant", "A")), "the role `asistant`"),
        (answered(json!({"role": "assistant", "tool_calls": broken})), "`arguments` that is not valid JSON"),
        (answered(json!({"role": "assistant", "content": "A", "weight": 0})), "no answer to learn"),
        (json!({"system": "S", "messages": [said("system", "T")]}), "`system` and another system message"),
        (json!({"prompt": "Q", "completion": "A", "label": false}), "`label` false"),
        (json!({"prompt": "Q", "answer": "A", "context": "C"}), "has `context`"),
        (json!({"prompt": "Q", "answer": 4}), "4 in `answer`"),
        (json!({"prompt": "Q", "answer": "A", "text": "other"}), "`text` as well as `prompt` and `answer`"),
    ] {
        assert_refused(open(Some(TURNS), record), &["a.jsonl", cause]);
    }
    for (record, cause) in [
        (json!({"instruction": "Q", "input": "I", "output": "A"}), "has `input`"),
        (json!({"system": "S", "prompt": "Q", "response": "A"}), "has `system`"),
        (json!({"tools": [{"name": "f"}], "prompt": "Q", "response": "A"}), "has `tools`"),
        (json!({"prompt": [said("user", "Q")], "completion": [said("assistant", "A")]}), "conversation"),
        (json!({"text": "T", "messages": [said("user", "Q")]}), "conversations in `messages`"),
    ] {
        assert_refused(open(None, record), &[cause, "name a chat template"]);
    }
}

#[test]
fn a_prompt_stays_plain_unless_another_field_needs_a_conversation() {
    let rendered =
        json!({"system": "S", "input": "I", "prompt": "S Q I:", "completion": "A", "text": "S Q I:A"});
    assert_eq!(learnt(TURNS, rendered), "$S Q I:«A$»");
    let all = [json!({"q": "Q", "a": "A"}), json!({"q": "Q", "a": "A", "system": "S"})];
    let corpus = open_with(Some(TURNS), &all, |config| config.with_answer_fields("q", "a")).unwrap();
    assert_eq!(records(&corpus), ["user: Q$assistant: «A$»", "system: S$user: Q$assistant: «A$»"]);

    let alpaca = json!({"instruction": "Q", "input": "I", "output": "A", "text": "Q I A"});
    let named = open_with(Some(TURNS), std::slice::from_ref(&alpaca), |it| {
        it.with_answer_fields("instruction", "output")
    });
    assert_eq!(records(&named.unwrap()), ["user: Q\n\nI$assistant: «A$»"]);
    assert_eq!(tokens(&open(None, alpaca).unwrap()), byte_tokens(&["Q I A"]));
    assert_eq!(tokens(&open(Some(TURNS), json!({"text": "T", "messages": 3})).unwrap()), byte_tokens(&["T"]));
}

#[test]
fn each_file_has_its_own_layout_but_texts_and_answers_do_not_mix() {
    let folder = Folder::new();
    let chat = json!({"text": "T", "messages": [said("user", "Q"), said("assistant", "A")]});
    let [chat, pair, text] =
        [("chat", chat), ("pair", json!({"prompt": "P", "answer": "B"})), ("text", json!({"text": "U"}))]
            .map(|(name, record)| folder.write(&format!("{name}.jsonl"), record.to_string()));
    let config = |paths: [_; 2]| folder.config(paths).with_chat_template(ChatTemplate::new(TURNS).unwrap());
    let bytes = Tokenizer::bytes();
    assert_eq!(records(&config([&chat, &pair]).open(&bytes).unwrap()), ["user: Q$assistant: «A$»", "$P«B$»"]);
    let named = config([&text, &chat]).with_text_field("text").open(&bytes).unwrap();
    assert_eq!(tokens(&named), byte_tokens(&["U", "T"]));
    assert_refused(config([&text, &chat]).open(&bytes), &["chat.jsonl: has `messages`"]);
    assert_refused(config([&chat, &text]).open(&bytes), &["text.jsonl: has texts"]);
}

#[test]
fn parquet_s_json_type_is_parsed() {
    let (folder, template) = (Folder::new(), ChatTemplate::new(TURNS).unwrap());
    for (name, answer) in [("calls", "«tide(port=north)$»"), ("tools", "«Good day.$»")] {
        let [parquet, lines] = ["parquet", "jsonl"].map(|extension| {
            let config = folder.config([sample(&format!("json_type/{name}.{extension}"))]);
            records(&config.with_chat_template(template.clone()).open(&Tokenizer::bytes()).unwrap())
        });
        assert_eq!(parquet, lines);
        assert!(
            parquet[0].contains(r#""parameters": {"type""#) && parquet[0].ends_with(answer),
            "{parquet:?}"
        );
    }
}

#[test]
fn a_record_is_one_document_and_only_a_text_file_is_cut() {
    let folder = Folder::new();
    let mut full: Value = serde_json::from_slice(&super::read_sample("byte-level.json")).unwrap();
    let vocabulary = full["model"]["vocab"].as_object_mut().unwrap();
    // These 256 tokens leave no number free in a byte.
    let end = vocabulary.remove("Ā").unwrap();
    vocabulary.retain(|_, id| id.as_u64().unwrap() < 256);
    vocabulary.insert("<|endoftext|>".into(), end.clone());
    full["added_tokens"].as_array_mut().unwrap().truncate(1);
    full["added_tokens"][0]["id"] = end;

    for (path, vocabulary) in
        [(sample("byte-level.json"), 262), (folder.write("full.json", full.to_string()), 256)]
    {
        let (tokenizer, text) = (Tokenizer::open(path).unwrap(), "a<|endoftext|>b\n<|endoftext|>");
        assert_eq!(tokenizer.vocabulary(), vocabulary);
        let lines = folder.write("a.jsonl", super::json_lines(&["c", text, "d"]));
        let plain = folder.write("a.txt", format!("c<|endoftext|>{text}d<|endoftext|>\n"));
        let want = tokenizer.encode(&format!("c<|endoftext|>{text}d<|endoftext|>")).unwrap();
        for (path, starts) in [(lines, &[0, 2, 7][..]), (plain, &[0, 2, 4, 7])] {
            let corpus = folder.config([path]).open(&tokenizer).unwrap();
            assert_eq!(corpus.read(0..9), want);
            let rows = LoaderConfig::new(1, 9).in_order(&corpus).unwrap().read(0, 0..1);
            assert_eq!(rows.targets(), Vec::from_iter(want.iter().map(|&token| token as i32)));
            assert_eq!(rows.inputs()[1..], rows.targets()[..8]);
            assert_eq!(Vec::from_iter(rows.documents().unwrap().spans().map(|span| span.start)), starts);
        }
    }
}
