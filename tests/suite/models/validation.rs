//! Judging a model on held-out text.

use std::f64::consts::LN_2;

use burn::tensor::{DType, Device};
use burn_recurrent::{
    Error,
    data::{Corpus, LoaderConfig, Tokenizer},
    models::LanguageModel,
    train::{Validation, validate},
};

use super::{hybrid, stack::oracle, with_random_weights};
use crate::blocks::harness::{refused, set_weights, weights};

fn judge(model: &LanguageModel, texts: &[&str], rows: usize) -> Result<Validation, Error> {
    let corpus = Corpus::from_texts("text", texts, &Tokenizer::bytes()).unwrap();
    let loader = LoaderConfig::new(rows, 5).in_order(&corpus).unwrap();
    validate(model, (0..loader.steps_per_epoch()).map(|step| loader.read(step, 0..rows)))
}

#[test]
fn validation_predicts_every_token_once_from_those_before_it() {
    let model = with_random_weights(&hybrid(256, 4), &Device::flex(), DType::F32);
    let (texts, end) =
        (["It is a truth universally", "acknowledged, tha"], Tokenizer::bytes().end_token() as i32);
    let targets = Vec::from_iter(texts.iter().flat_map(|text| text.bytes().map(i32::from).chain([end])));
    let inputs = [&[end], &targets[..]].concat();
    // Three windows of 5 cover each of the three rows' pieces, and the second text begins inside one.
    let nats = [0..15, 15..26, 26..30, 30..44].into_iter().flat_map(|piece| {
        let logits = oracle(&model, &inputs[piece.clone()]);
        let loss =
            |(row, &id): (&[f64], &i32)| row.iter().map(|x| x.exp()).sum::<f64>().ln() - row[id as usize];
        Vec::from_iter(logits.values.chunks(256).zip(&targets[piece]).map(loss))
    });
    let (nats, got) = (nats.sum::<f64>(), judge(&model, &texts, 3).unwrap());
    assert_eq!(got.bytes, 42);
    for (got, want) in [(got.loss, nats / 44.0), (got.bits_per_byte, nats / LN_2 / 42.0)] {
        assert!((got - want).abs() < 1e-4, "{got} is not {want}");
    }
    refused(validate(&model, []), &["no target"]);
}

#[test]
fn a_model_that_has_diverged_fails_validation() {
    let model = with_random_weights(&hybrid(256, 4), &Device::flex(), DType::F32);
    let with_huge = |names: &[&str]| {
        let mut huge = weights(&model);
        for &name in names {
            huge.insert(name.into(), huge[name].map(|weight| weight * 1e30));
        }
        judge(&set_weights(model.clone(), &huge, DType::F32), &["It is"], 1)
    };
    refused(with_huge(&["final_norm.weight", "head.weight"]), &["validation loss is NaN"]);
    refused(with_huge(&["embedding.weight"]), &["squares of its weights overflow"]);
}
