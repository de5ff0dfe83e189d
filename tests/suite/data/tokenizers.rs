//! Each kind of tokenizer gives the tokens that Python does, in pieces too, and after being saved.

use std::fs;

use burn_recurrent::data::{Corpus, LoaderConfig, Tokenizer};

use super::{
    Folder, assert_refused, documents, json_lines, novel, read_sample, sample, tokens, upstream_tokens,
    utf16, with_ends, world,
};

const GPT2: &str = "openai-community/gpt2";

/// Each with its name in `tokens.json`, its vocabulary and its end token.
fn local() -> [(&'static str, Tokenizer, usize, u32); 3] {
    let open = |name| Tokenizer::open(sample(name)).unwrap();
    [
        ("world", world(), 64_239, 0),
        ("llama-like", open("llama-like.json"), 420, 2),
        ("unigram", open("unigram.json"), 120, 1),
    ]
}

fn check_tokens((name, tokenizer, vocabulary, end): &(&str, Tokenizer, usize, u32)) {
    assert_eq!((tokenizer.vocabulary(), tokenizer.end_token()), (*vocabulary, *end), "{name}");
    let encoded: Vec<_> = documents().iter().map(|text| tokenizer.encode(text).unwrap()).collect();
    assert_eq!(encoded, upstream_tokens(name), "{name}");
    let corpus = Folder::new().config([sample("documents.jsonl")]).open(tokenizer).unwrap();
    assert_eq!(tokens(&corpus), with_ends(encoded, *end), "{name}");
}

fn check_pieces(tokenizer: &Tokenizer) {
    let texts =
        [novel()[..200_000].to_owned(), "你好，世界。こんにちは".repeat(5000), "1234567, ".repeat(9000)];
    let folder = Folder::new();
    let corpus = folder.config([folder.write("long.jsonl", json_lines(&texts))]).open(tokenizer).unwrap();
    let whole = with_ends(texts.iter().map(|text| tokenizer.encode(text).unwrap()), tokenizer.end_token());
    assert!(tokens(&corpus) == whole, "{tokenizer} gives other tokens in pieces");
}

/// `extra` is what the tokenizer adds to each document.
fn check_text_and_bytes(tokenizer: &Tokenizer, extra: usize) {
    for text in documents() {
        let corpus = Corpus::from_texts("text", &[&text], tokenizer).unwrap();
        assert_eq!(tokenizer.decode(&[tokens(&corpus), vec![u32::MAX]].concat()), text);
        let rows = LoaderConfig::new(1, 100).in_order(&corpus).unwrap().read(0, 0..1);
        assert_eq!(rows.bytes() as usize, text.len() + extra, "{tokenizer} on {text}");
    }
}

fn check_saving(tokenizer: &Tokenizer) {
    let folder = Folder::new();
    tokenizer.save(folder.path("saved")).unwrap();
    for loaded in [Tokenizer::load(folder.path("saved")), Tokenizer::open(folder.path("saved"))] {
        let (loaded, text) = (loaded.unwrap(), documents().concat());
        assert_eq!(
            (loaded.to_string(), loaded.fingerprint()),
            (tokenizer.to_string(), tokenizer.fingerprint())
        );
        assert_eq!(loaded.encode(&text).unwrap(), tokenizer.encode(&text).unwrap());
    }
}

#[test]
fn gpt2_comes_from_the_hub() {
    let case = ("gpt2", Tokenizer::open(GPT2).unwrap(), 50_257, 50_256);
    check_tokens(&case);
    check_pieces(&case.1);
    check_text_and_bytes(&case.1, 0);
    check_saving(&case.1);

    let corpus = Corpus::from_texts("tales", &["a<|endoftext|>b<|endoftext|>"], &case.1).unwrap();
    assert_eq!((tokens(&corpus), corpus.summary().documents), (vec![64, 50_256, 65, 50_256], 2));
}

#[test]
fn tokens_match_python_s() {
    local().iter().for_each(check_tokens);
}

#[test]
fn a_long_document_gets_the_tokens_that_it_would_in_one_piece() {
    local().iter().for_each(|(_, tokenizer, ..)| check_pieces(tokenizer));
}

#[test]
fn tokens_stand_for_their_text_and_its_bytes() {
    let [(_, world, ..), (_, llama_like, ..), _] = local();
    check_text_and_bytes(&Tokenizer::bytes(), 0);
    check_text_and_bytes(&world, 0);
    check_text_and_bytes(&llama_like, " ".len());
}

#[test]
fn tokens_past_16_bits_are_kept_whole() {
    let folder = Folder::new();
    let tokenizer = Tokenizer::open(folder.write("wide.txt", "1 'a' 1\n70000 'ab' 2\n2 '\\n' 1\n")).unwrap();
    let corpus = folder.config([folder.write("a.txt", "aab\n")]).open(&tokenizer).unwrap();
    assert_eq!(tokens(&corpus), [1, 70_000, 2, 0]);
    let unknown = folder.config([folder.write("b.jsonl", json_lines(&["a", "c"]))]).open(&tokenizer);
    assert_refused(unknown, &["b.jsonl, document 2", "wide.txt cannot encode it", "lacks the byte 0x63"]);
}

#[test]
fn a_saved_tokenizer_loads_and_damage_is_noticed() {
    check_saving(&Tokenizer::bytes());
    local().iter().for_each(|(_, tokenizer, ..)| check_saving(tokenizer));

    let folder = Folder::new();
    for (file, from, to, cause) in [
        ("rwkv_vocab.txt", "'!'", "'?'", "rwkv_vocab.txt: is damaged"),
        ("tokenizer.meta.json", "\"format_version\": 1", "\"format_version\": 2", "version 2, but only"),
        ("tokenizer.meta.json", "}", "", "tokenizer.meta.json: is damaged"),
    ] {
        world().save(folder.path("")).unwrap();
        folder.write(file, fs::read_to_string(folder.path(file)).unwrap().replace(from, to));
        assert_refused(Tokenizer::load(folder.path("")), &[cause]);
    }
}

#[test]
fn format_1_of_a_saved_tokenizer_still_loads() {
    let tokenizer = Tokenizer::load(sample("format_1")).unwrap();
    assert_eq!((tokenizer.to_string(), tokenizer.encode("aab").unwrap()), ("vocab.txt".into(), vec![1, 3]));
}

#[test]
fn a_tokenizer_is_the_same_however_it_is_saved() {
    let folder = Folder::new();
    for name in ["world.txt", "llama-like.json"] {
        let text = String::from_utf8(read_sample(name)).unwrap().replace("\":{", "\":\n{");
        let windows =
            folder.write("COPY", utf16(&format!("\n{text}\n").replace('\n', "\r\n"), u16::to_le_bytes));
        let [clean, copy] = [sample(name), windows].map(|path| Tokenizer::open(path).unwrap());
        assert_eq!(clean.fingerprint(), copy.fingerprint());
    }
}

#[test]
fn a_configuration_beside_the_file_names_the_end_token() {
    let folder = Folder::new();
    let path = folder.write("model/tokenizer.json", read_sample("llama-like.json"));
    let usual = Tokenizer::open(&path).unwrap();
    for config in [r#"{"eos_token": "<s>"}"#, r#"{"eos_token": {"content": "<s>"}}"#] {
        folder.write("model/tokenizer_config.json", config);
        let tokenizer = Tokenizer::open(folder.path("model")).unwrap();
        assert_ne!(tokenizer.fingerprint(), usual.fingerprint());
        tokenizer.save(folder.path("saved")).unwrap();
        assert_eq!(Tokenizer::open(folder.path("saved/tokenizer.json")).unwrap().end_token(), 1);
    }
    folder.write("model/tokenizer_config.json", r#"{"eos_token": "<stop>"}"#);
    assert_refused(Tokenizer::open(&path), &["tokenizer_config.json", "<stop>, is not a token"]);
}

#[test]
fn a_bad_tokenizer_file_is_refused() {
    let (folder, json) = (Folder::new(), String::from_utf8(read_sample("unigram.json")).unwrap());
    let cases = [
        ("1 'a' 1\n2 b 1\n", "line 2: is neither a tokenizer.json nor an RWKV World vocabulary"),
        ("1 'é' 1\n", "line 1: token 1 has 2 bytes"),
        ("1 'a' 1\n\n1 'b' 1\n", "line 3: token 1 appears twice"),
        ("99999999999 'a' 1\n", "line 1: token 99999999999 is outside"),
        ("", "is empty"),
        (&json[..500], "is not a tokenizer.json: EOF"),
        (r#"{"vocab": {}}"#, "is not a tokenizer.json"),
        (&json.replace("</s>", "<stop>"), "has no usual end token"),
        (&json.replace(r#""version":"1.0""#, r#""version":"2.0""#), "is in format 2.0"),
    ];
    for (text, cause) in cases {
        assert_refused(Tokenizer::open(folder.write("bad", text)), &["bad", cause]);
    }
    assert!(matches!(
        Tokenizer::open("absent/tokenizer.json"),
        Err(burn_recurrent::data::DataError::Io { .. })
    ));
}
