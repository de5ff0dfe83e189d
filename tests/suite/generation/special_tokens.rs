//! The start and end tokens that a checkpoint's files give.

use std::fs;

use burn::tensor::Device;
use burn_recurrent::{
    checkpoints::{self, CheckpointError},
    data::{ChatTemplate, Tokenizer},
    generation::SpecialTokens,
    models::{Architecture, LanguageModelConfig},
};

use super::sample;
use crate::blocks::harness::refused;

fn open(
    architecture: Architecture,
    tokenizer: &Tokenizer,
    files: &[(&str, &str)],
) -> Result<SpecialTokens, CheckpointError> {
    let folder = tempfile::tempdir().unwrap();
    files.iter().for_each(|(name, text)| fs::write(folder.path().join(name), text).unwrap());
    let model = LanguageModelConfig::preset(architecture, 4, 4, 1).with_head_size(4).init(&Device::flex());
    if files.is_empty() {
        checkpoints::save(&model, &folder).unwrap();
    }
    SpecialTokens::open(&folder, &model, tokenizer)
}

#[test]
fn a_text_starts_as_the_model_was_trained() {
    let (bytes, llama) = (Tokenizer::bytes(), Tokenizer::open(sample("llama-like.json")).unwrap());
    let world = Tokenizer::open(sample("world.txt")).unwrap();
    let published = [("config.json", r#"{"bos_token_id": 9, "time_step_limit": [0, Infinity]}"#)];
    for (architecture, tokenizer, files, want) in [
        (Architecture::Mamba2, &bytes, &[][..], &[255][..]),
        (Architecture::Rwkv7, &bytes, &[], &[255]),
        (Architecture::Rwkv7, &world, &published, &[0]),
        (Architecture::Rwkv7, &llama, &published, &[1]),
        (Architecture::Mamba2, &llama, &[], &[1]),
        (Architecture::Mamba2, &llama, &published, &[1]),
        (Architecture::Mamba2, &bytes, &published, &[]),
    ] {
        assert_eq!(
            open(architecture, tokenizer, files).unwrap().start(),
            want,
            "{architecture:?}, {tokenizer}"
        );
    }
}

#[test]
fn every_listed_end_token_counts() {
    let ends = |files: &[_]| open(Architecture::Mamba2, &Tokenizer::bytes(), files);
    let config = ("config.json", r#"{"eos_token_id": null, "text_config": {"eos_token_id": 7}}"#);
    let special = ends(&[config, ("generation_config.json", r#"{"eos_token_id": [9, 7, 3]}"#)]).unwrap();
    assert_eq!(special.ends(), [3, 7, 9, 255]);
    for (text, word) in [(r#"{"eos_token_id": [1, -1]}"#, "eos_token_id"), ("{", "JSON")] {
        refused(ends(&[("generation_config.json", text)]), &["generation_config.json", word]);
    }
}

#[test]
fn a_chat_ends_at_the_token_that_closes_an_answer() {
    let (bytes, llama) = (Tokenizer::bytes(), Tokenizer::open(sample("llama-like.json")).unwrap());
    for (tokenizer, closing, added) in [
        (&llama, " <s>\n", &[1][..]),
        (&llama, "</s><s>", &[]),
        (&bytes, ";", &[59]),
        (&bytes, "</answer>", &[]),
    ] {
        let template = ChatTemplate::new(&format!(
            "{{% for m in messages %}}{{{{ m.content }}}}{closing}{{% endfor %}}"
        ));
        let special = open(Architecture::Mamba2, tokenizer, &[])
            .unwrap()
            .for_chat(&template.unwrap(), tokenizer)
            .unwrap();
        assert_eq!(
            (special.start(), special.ends()),
            (&[][..], &[&[tokenizer.end_token()], added].concat()[..])
        );
    }
}
