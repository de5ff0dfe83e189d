//! Decoding a token at a time.

use std::fs;

use burn_recurrent::data::Tokenizer;
use rand::{RngExt, SeedableRng, rngs::StdRng};
use serde_json::{Value, json};

use super::sample;

const TEXT: &str = "It was né, 日本語 🙂🙂 and \u{fffd} so on";

fn made(model: Value, pre_tokenizer: Value, decoder: Value) -> Tokenizer {
    let folder = tempfile::tempdir().unwrap();
    let file = json!({"version": "1.0", "model": model, "pre_tokenizer": pre_tokenizer, "decoder": decoder});
    fs::write(folder.path().join("tokenizer.json"), file.to_string()).unwrap();
    Tokenizer::open(folder.path()).unwrap()
}

/// Numbers the names with gaps, as some vocabularies have.
fn vocabulary(names: impl IntoIterator<Item = String>) -> Value {
    let names = names.into_iter().chain(["</s>".into()]);
    names.enumerate().map(|(index, name)| (name, index + index / 5)).collect()
}

/// GPT-2's kind. Its longer tokens begin and end inside characters.
fn byte_level() -> Tokenizer {
    let bytes = ('!'..='~').chain('¡'..='¬').chain('®'..='\u{143}').map(String::from);
    let longer = ["©Ã", "Ã©Ã", "¥æĹ", "aðŁ", "ĻĤð", "Ġwas"].map(String::from);
    let level = json!({"type": "ByteLevel", "add_prefix_space": false, "trim_offsets": false});
    made(json!({"type": "BPE", "vocab": vocabulary(bytes.chain(longer)), "merges": []}), level.clone(), level)
}

fn every_kind() -> Vec<Tokenizer> {
    let words = |names: &[&str], decoder| {
        let vocabulary = vocabulary(names.iter().map(|&name| name.into()));
        made(json!({"type": "WordLevel", "vocab": vocabulary, "unk_token": "a"}), Value::Null, decoder)
    };
    let mut all = vec![
        Tokenizer::bytes(),
        byte_level(),
        words(
            &["a", "##b", ".", "n't", "é", "'s"],
            json!({"type": "WordPiece", "prefix": "##", "cleanup": true}),
        ),
        words(&["a", "b</w>", ".</w>", "é", "</w>", "c"], json!({"type": "BPEDecoder", "suffix": "</w>"})),
        words(&["a", "b", "é"], Value::Null),
    ];
    all.extend(
        ["world.txt", "llama-like.json", "unigram.json"].map(|name| Tokenizer::open(sample(name)).unwrap()),
    );
    all
}

#[test]
fn the_pieces_add_up_to_the_whole() {
    let mut random = StdRng::seed_from_u64(0);
    for (kind, tokenizer) in every_kind().into_iter().enumerate() {
        let text = tokenizer.encode(TEXT).unwrap();
        for _ in 0..300 {
            // Pieces of real text, which may split characters, among any tokens at all.
            let mut tokens = Vec::new();
            for _ in 0..8 {
                let rest = &text[random.random_range(0..text.len())..];
                tokens.extend(rest.iter().take(random.random_range(0..6)));
                let most = (tokenizer.vocabulary() as u32).min(430) + 2;
                tokens.extend((0..random.random_range(0..4)).map(|_| random.random_range(0..most)));
            }
            let mut decoder = tokenizer.decoder();
            let pieces = String::from_iter(tokens.iter().map(|&token| decoder.push(token)));
            assert_eq!(pieces + &decoder.finish(), tokenizer.decode(&tokens), "kind {kind}, {tokens:?}");
        }
    }
}

#[test]
fn a_character_comes_as_soon_as_it_is_whole() {
    for tokenizer in [Tokenizer::bytes(), byte_level()] {
        let mut decoder = tokenizer.decoder();
        let pieces =
            Vec::from_iter(tokenizer.encode("aé🙂b").unwrap().into_iter().map(|token| decoder.push(token)));
        assert_eq!(pieces, ["a", "", "é", "", "", "", "🙂", "b"]);
    }
    let mut decoder = Tokenizer::bytes().decoder();
    assert_eq!([0xf0, 0x9f, 0x80].map(|token| decoder.push(token)), [""; 3]);
    assert_eq!(decoder.finish(), "\u{fffd}");
}

/// This tokenizer drops the space before a text's first word, and spells emoji and kanji in fallback bytes.
#[test]
fn a_text_goes_on_after_its_prompt() {
    let tokenizer = Tokenizer::open(sample("llama-like.json")).unwrap();
    for (prompt, rest) in
        [("It was", " not"), ("She said 🙂", " no"), ("", "It"), ("In 日本", "語"), ("🙂\n", "\n")]
    {
        let [known, all] =
            [prompt.into(), format!("{prompt}{rest}")].map(|text| tokenizer.encode(&text).unwrap());
        let mut decoder = tokenizer.decoder().after(&known);
        let pieces = String::from_iter(all[known.len()..].iter().map(|&token| decoder.push(token)));
        assert_eq!(pieces + &decoder.finish(), rest);
    }
}
