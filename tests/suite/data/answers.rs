//! Records of which only the answers are learnt.

use std::{fs::File, sync::Arc};

use burn_recurrent::data::{ChatTemplate, Corpus, DataError, Loader, LoaderConfig, Tokenizer};
use parquet::{
    data_type::{ByteArray, ByteArrayType},
    file::writer::SerializedFileWriter,
    schema::parser::parse_message_type,
};
use serde_json::{Value, json};

use super::{Folder, assert_refused, sample, tokens};

const TURNS: &str = "{% for m in messages %}{{ m.role }}: {{ m.content }}{{ eos_token }}\n{% endfor %}\
                     {% if add_generation_prompt %}assistant: {% endif %}";

/// Each document that the loader's first epoch shows to a model, as inputs and targets, without its padding.
fn documents(loader: &Loader, rows: usize) -> Vec<Vec<(i32, i32)>> {
    let (mut documents, mut open) = (Vec::<Vec<_>>::new(), vec![0; rows]);
    for step in 0..loader.steps_per_epoch() {
        for (row, open) in open.iter_mut().enumerate() {
            let read = loader.read(step, row..row + 1);
            let starts =
                Vec::from_iter(read.documents().iter().flat_map(|all| all.spans()).map(|span| span.start));
            for (place, pair) in read.inputs().iter().copied().zip(read.targets().iter().copied()).enumerate()
            {
                if if place == 0 { !read.continues()[0] } else { starts.contains(&place) } {
                    *open = documents.len();
                    documents.push(Vec::new());
                }
                documents[*open].push(pair);
            }
        }
    }
    for document in &mut documents {
        document.truncate(document.iter().rposition(|&(_, target)| target >= 0).map_or(0, |last| last + 1));
    }
    documents.into_iter().filter(|document| !document.is_empty()).collect()
}

/// A document of bytes as text, with `$` for the end token and its targets between `«` and `»`.
fn shown(document: &[(i32, i32)]) -> String {
    let (mut bytes, mut is_inside) = (vec![document[0].0 as u8], false);
    for (place, &(_, target)) in document.iter().enumerate() {
        if (target >= 0) != is_inside {
            is_inside = !is_inside;
            bytes.extend(if is_inside { "«" } else { "»" }.bytes());
        }
        let next = document.get(place + 1).map_or(target, |&(input, _)| input);
        assert!(target < 0 || target == next, "a target is the next input");
        bytes.push(next as u8);
    }
    String::from_utf8(bytes.into_iter().map(|byte| if byte == 255 { b'$' } else { byte }).collect()).unwrap()
        + "»"
}

pub fn records(corpus: &Corpus) -> Vec<String> {
    let loader = LoaderConfig::new(1, 16).in_order(corpus).unwrap();
    documents(&loader, 1).iter().map(|document| shown(document)).collect()
}

fn lines(records: impl IntoIterator<Item = Value>) -> String {
    records.into_iter().map(|record| format!("{record}\n")).collect()
}

fn chat(turns: &[&str]) -> Value {
    let message = |(index, content)| json!({"role": (["user", "assistant"][index % 2]), "content": content});
    json!({"messages": Vec::from_iter(turns.iter().enumerate().map(message))})
}

fn open_chat(template: &str, record: Value) -> Result<Corpus, DataError> {
    let (folder, template) = (Folder::new(), ChatTemplate::new(template).unwrap());
    let config = folder.config([folder.write("chats.jsonl", lines([chat(&["q", "a"]), record]))]);
    config.with_chat_template(template).open(&Tokenizer::bytes())
}

/// Of many lengths, up to 28 places.
fn sums(count: usize) -> (Corpus, Vec<String>) {
    let pairs = Vec::from_iter((0..count).map(|n| (format!("{n}{}=", "+0".repeat(n % 11)), n.to_string())));
    let file = lines(pairs.iter().map(|(prompt, answer)| json!({"prompt": prompt, "answer": answer})));
    let shown = pairs.iter().map(|(prompt, answer)| format!("${prompt}«{answer}$»"));
    (Folder::new().open("sums.jsonl", file).unwrap(), shown.collect())
}

#[test]
fn a_record_is_recognised_or_its_fields_are_named() {
    let (folder, bytes) = (Folder::new(), Tokenizer::bytes());
    for name in ["answer", "completion", "response"] {
        let file = lines([json!({"id": 1, "prompt": "2+2=", name: "4"}), json!({"prompt": "", name: ""})]);
        let corpus = folder.open("a.jsonl", file).unwrap();
        assert_eq!(records(&corpus), ["$2+2=«4$»", "$«$»"]);
        assert_eq!(tokens(&corpus), [255, 50, 43, 50, 61, 52, 255, 255, 255]);
        assert!(corpus.summary().to_string().ends_with("9 tokens in 2 documents, with 3 answer tokens"));
    }
    let record = json!({"text": "t", "q": "a", "r": "bc", "s": "ab", "u": "c", "turns": chat(&["x", "y"])["messages"]});
    let config = folder.config([folder.write("b.json", json!([record]).to_string())]);
    assert_eq!(config.open(&bytes).unwrap().longest_record(), None);
    let [early, late] = [["q", "r"], ["s", "u"]]
        .map(|[prompt, answer]| config.clone().with_answer_fields(prompt, answer).open(&bytes).unwrap());
    assert_eq!([records(&early), records(&late)], [["$a«bc$»"], ["$ab«c$»"]]);
    assert!(early.summary().difference(late.summary()).is_some(), "the same tokens, with other targets");

    // Each template has its own cache.
    for (template, want) in
        [(TURNS, "user: x$\nassistant: «y$»"), ("{{ messages | map(attribute='content') | join }}", "x«y$»")]
    {
        let config = config
            .clone()
            .with_messages_field("turns")
            .with_chat_template(ChatTemplate::new(template).unwrap());
        assert_eq!(records(&config.open(&bytes).unwrap()), [want]);
    }
}

#[test]
fn a_prompt_keeps_its_own_tokens_where_one_would_span_its_end() {
    let folder = Folder::new();
    for name in ["world.txt", "llama-like.json", "unigram.json"] {
        let (tokenizer, text) = (Tokenizer::open(sample(name)).unwrap(), "Sir Walter was the father of Anne");
        let cuts = 1..text.len();
        let file = lines(cuts.clone().map(|cut| json!({"prompt": text[..cut], "answer": text[cut..]})));
        let corpus = folder.config([folder.write("a.jsonl", file)]).open(&tokenizer).unwrap();
        let (whole, mut split) = (tokenizer.encode(text).unwrap(), 0);
        for (cut, document) in cuts.zip(documents(&LoaderConfig::new(1, 64).in_order(&corpus).unwrap(), 1)) {
            let read = Vec::from_iter(document[1..].iter().map(|&(input, _)| input as u32));
            let prompt = &read[..document.iter().position(|&(_, target)| target >= 0).unwrap()];
            assert_eq!(prompt, tokenizer.encode(&text[..cut]).unwrap(), "{name} at {cut}");
            assert_eq!(tokenizer.decode(&read), tokenizer.decode(&whole), "{name} at {cut}");
            assert_eq!(read == whole, whole.starts_with(prompt), "{name} at {cut}");
            split += usize::from(read != whole);
        }
        assert!(split > 0, "no token of {name} spans a cut");
    }
}

#[test]
fn each_answer_is_learnt_once_behind_the_prompt_that_it_would_be_given() {
    let of = |template: &str| {
        records(&open_chat(template, chat(&["A", "b|B", "C", "d|D", "E"])).unwrap()).split_off(1)
    };
    // The end of a turn resets nothing, and the line end after it is not an answer.
    assert_eq!(of(TURNS), ["user: A$\nassistant: «b|B$»\nuser: C$\nassistant: «d|D$»"]);
    let forgetful = TURNS.replace("m.content", "m.content if loop.last else m.content.split('|')[-1]");
    assert_eq!(
        of(&forgetful),
        ["user: A$\nassistant: «b|B$»", "user: A$\nassistant: B$\nuser: C$\nassistant: «d|D$»"]
    );
    assert_eq!(
        of(&TURNS.replace("assistant: {%", "assistant: <think>{%")),
        [
            "user: A$\nassistant: <think>«</think>\nb|B$»",
            "user: A$\nassistant: b|B$\nuser: C$\nassistant: <think>«</think>\nd|D$»"
        ]
    );
}

#[test]
fn a_record_that_cannot_be_learnt_is_named() {
    let moving =
        TURNS.replace("{{ m.role }}", "{{ 'Be kind. ' if loop.last and loop.index == 3 }}{{ m.role }}");
    let raising = format!("{{{{ raise_exception('Too long') if messages | length > 2 }}}}{TURNS}");
    for (template, record, cause) in [
        (TURNS, chat(&["q"]), "no answer to learn"),
        (TURNS, json!({"messages": null}), "no answer to learn"),
        (TURNS, json!({"messages": {"role": "user"}}), "messages are not a list"),
        (
            TURNS,
            json!({"messages": [{"who": "human", "value": "q"}]}),
            "message 1 needs to be an object with a `role`",
        ),
        (&moving, chat(&["q", "a", "q", "a"]), "changes the prompt of message 4"),
        (
            &raising,
            chat(&["q", "a", "q", "a"]),
            "at message 4, the chat template fails: invalid operation: Too long",
        ),
        (
            "{{ messages | map(attribute='content') | reject('eq', 'unsaid') | join }}",
            chat(&["q", "unsaid"]),
            "writes nothing for message 2",
        ),
    ] {
        assert_refused(open_chat(template, record), &["chats.jsonl, record 2", cause]);
    }
    assert_refused(open_chat(TURNS, json!({"text": "a"})), &["line 2", "no field `messages`, only `text`"]);
    let (folder, pair) = (Folder::new(), json!({"prompt": "a", "answer": "b"}));
    assert_refused(folder.open("a.jsonl", lines([chat(&["q", "a"])])), &["a.jsonl", "name a chat template"]);
    let file = lines([pair.clone(), json!({"prompt": "a"})]);
    assert_refused(folder.open("b.jsonl", file), &["line 2", "no field `answer`", "set the answer field"]);
    let mixed = folder.config([folder.write("c.jsonl", lines([pair])), folder.write("d.txt", "text")]);
    assert_refused(mixed.open(&Tokenizer::bytes()), &["d.txt: has no records"]);
    assert_refused(mixed.with_answer_fields("a", "a").open(&Tokenizer::bytes()), &["`a` cannot be both"]);
}

#[test]
fn parquet_holds_answers_and_conversations() {
    let schema = "message rows {
        optional binary prompt (STRING);
        optional group messages (LIST) { repeated group list { optional group element {
            optional binary role (STRING); optional binary content (STRING); optional binary name (STRING);
        } } }
        optional binary answer (STRING);
    }";
    // Each column's values, and their levels of definition and repetition.
    let columns: [(&[&str], &[i16], &[i16]); 5] = [
        (&["p", "q"], &[1, 1], &[]),
        (&["user", "assistant", "user", "assistant"], &[4; 4], &[0, 1, 0, 1]),
        (&["a", "b", "c", "é"], &[4; 4], &[0, 1, 0, 1]),
        (&["Anne"], &[3, 3, 4, 3], &[0, 1, 0, 1]),
        (&["r", "s"], &[1, 1], &[]),
    ];
    let (folder, schema) = (Folder::new(), Arc::new(parse_message_type(schema).unwrap()));
    let file = File::create(folder.path("a.parquet")).unwrap();
    let mut file = SerializedFileWriter::new(file, schema, Default::default()).unwrap();
    let mut group = file.next_row_group().unwrap();
    for (values, defined, repeated) in columns {
        let (mut column, values) =
            (group.next_column().unwrap().unwrap(), values.iter().copied().map(ByteArray::from));
        let repeated = (!repeated.is_empty()).then_some(repeated);
        column
            .typed::<ByteArrayType>()
            .write_batch(&Vec::from_iter(values), Some(defined), repeated)
            .unwrap();
        column.close().unwrap();
    }
    group.close().unwrap();
    file.close().unwrap();

    let template =
        ChatTemplate::new(&TURNS.replace("{{ m.role }}", "{{ m.name if 'name' in m else m.role }}"));
    let config = folder.config([folder.path("a.parquet")]).with_chat_template(template.unwrap());
    let open = |prompt, answer| config.clone().with_answer_fields(prompt, answer).open(&Tokenizer::bytes());
    let chats = records(&config.open(&Tokenizer::bytes()).unwrap());
    assert_eq!(chats, ["user: a$\nassistant: «b$»", "Anne: c$\nassistant: «é$»"]);
    assert_eq!(records(&open("prompt", "answer").unwrap()), ["$p«r$»", "$q«s$»"]);
    assert_refused(open("prompt", "reply"), &["no column `reply`, only `prompt`, `messages`, `answer`"]);
    let texts = config.with_text_field("messages").open(&Tokenizer::bytes());
    assert_refused(texts, &["`messages` does not hold a string"]);
}

#[test]
fn an_epoch_reads_each_record_once_and_whole() {
    let (corpus, mut all) = sums(300);
    all.sort();
    for (rows, context, windows) in [(1, 28, 1), (1, 64, 4), (1, 8, 5), (3, 5, 6)] {
        let config = LoaderConfig::new(rows, context).with_windows(windows);
        for loader in [config.with_seed(7).shuffled(&corpus).unwrap(), config.in_order(&corpus).unwrap()] {
            let mut read = Vec::from_iter(documents(&loader, rows).iter().map(|document| shown(document)));
            read.sort();
            // Rows that the last step has to spare begin the next epoch.
            if rows > 1 {
                read.dedup();
            }
            assert_eq!(read, all, "{rows} x {context} x {windows}");
        }
    }

    let loader = LoaderConfig::new(3, 5).in_order(&corpus).unwrap();
    let steps = (0..loader.steps_per_epoch()).map(|step| loader.read(step, 0..3));
    let (targets, bytes) =
        steps.fold((0, 0), |(targets, bytes), rows| (targets + rows.counted_targets(), bytes + rows.bytes()));
    let digits = 10 + 2 * 90 + 3 * 200;
    assert_eq!(
        (targets, bytes, corpus.summary().answer_tokens),
        (digits + 300, digits as u64, Some(digits as u64 + 300))
    );

    let places = corpus.tokens() - 300;
    assert!(LoaderConfig::new(1, 64).shuffled(&corpus).unwrap().steps_per_epoch() * 64 < places * 102 / 100);
    assert_refused(
        LoaderConfig::new(1, 27).shuffled(&corpus),
        &["18 records longer than a row's 27 tokens", "context of 28"],
    );
}

#[test]
fn a_record_past_the_context_lengthens_only_its_own_batch() {
    let (corpus, mut all) = sums(300);
    let config = |max_context| LoaderConfig::new(1, 26).with_max_context(max_context);
    let loader = config(28).shuffled(&corpus).unwrap();
    let mut read = Vec::from_iter(documents(&loader, 1).iter().map(|document| shown(document)));
    read.sort();
    all.sort();
    assert_eq!(read, all);
    let times = (0..loader.steps_per_epoch()).map(|step| loader.read(step, 0..1).dims()[1]);
    assert_eq!(Vec::from_iter(times.filter(|&time| time != 26)), [28; 18]);
    assert_refused(config(27).shuffled(&corpus), &["18 records longer than a row's 27 tokens"]);
}

/// A stored run resumes only while its tokens' fingerprint and their order stay as they are.
#[test]
fn marks_and_packing_stay_the_same() {
    let (corpus, _) = sums(30);
    let loader = |seed| LoaderConfig::new(1, 32).with_seed(seed).shuffled(&corpus).unwrap();
    let first =
        |seed| Vec::from_iter(documents(&loader(seed), 1).iter().take(3).map(|document| shown(document)));
    assert_eq!(corpus.summary().fingerprint, "1ef978c4ce34befee7f5464f10f30c10");
    assert_eq!(first(0), ["$9+0+0+0+0+0+0+0+0+0=«9$»", "$3+0+0+0=«3$»", "$16+0+0+0+0+0=«16$»"]);
    assert_ne!(first(0), first(1));
}

#[test]
fn a_split_keeps_records_whole() {
    for (count, held) in [(2, 1..2), (300, 13..18)] {
        let (corpus, all) = sums(count);
        let (training, held_out) = corpus.split().unwrap();
        let held_records = records(&held_out);
        let parts: (Vec<_>, Vec<_>) = all.into_iter().partition(|record| held_records.contains(record));
        assert!(held.contains(&held_records.len()), "{held_records:?}");
        assert_eq!((held_records, records(&training)), parts);
        let [training, held_out, whole] =
            [training, held_out, corpus].map(|part| part.summary().answer_tokens.unwrap());
        assert_eq!(training + held_out, whole);
    }
    assert_refused(sums(1).0.split(), &["1 record, too few"]);
}
