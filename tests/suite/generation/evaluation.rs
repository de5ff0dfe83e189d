//! A model's loss on a whole corpus.

use std::{f64::consts::LN_2, iter::zip};

use burn::tensor::{DType, Device};
use burn_recurrent::{
    data::{Corpus, Tokenizer},
    models::LanguageModel,
    train::EvaluationConfig,
};

use super::{bigram, with_attention};
use crate::{
    blocks::harness::refused,
    models::{hybrid, stack::oracle, tokens, with_random_weights},
    support::{Array, devices},
};

const TEXTS: [&str; 4] = ["It is a truth universally", "é", "acknowledged, that a", "single man"];

/// Each piece of each document by itself, from `logits` of its inputs.
fn nats(context: Option<usize>, logits: impl Fn(&[i32]) -> Array) -> f64 {
    let mut nats = 0.0;
    for text in TEXTS {
        let ids = Vec::from_iter([255].into_iter().chain(text.bytes().map(i32::from)).chain([255]));
        let context = context.unwrap_or(ids.len());
        for (inputs, targets) in zip(ids[..ids.len() - 1].chunks(context), ids[1..].chunks(context)) {
            for (row, &target) in zip(logits(inputs).values.chunks(256), targets) {
                nats += row.iter().map(|logit| logit.exp()).sum::<f64>().ln() - row[target as usize];
            }
        }
    }
    nats
}

#[track_caller]
fn assert_loses(model: &LanguageModel, config: EvaluationConfig, nats: f64) {
    let got = config.run(model, &Corpus::from_texts("text", &TEXTS, &Tokenizer::bytes()).unwrap()).unwrap();
    assert_eq!([got.tokens, got.bytes], [61, 57], "{config:?}");
    for (got, want) in [(got.loss, nats / 61.0), (got.bits_per_byte, nats / LN_2 / 57.0)] {
        assert!((got - want).abs() < 1e-5, "{got} is not {want} with {config:?}");
    }
}

#[test]
fn the_loss_is_the_oracles_whatever_the_batch() {
    let reference_model = with_random_weights(&hybrid(256, 8), &Device::flex(), DType::F32);
    for context in [None, Some(7)] {
        let want = nats(context, |inputs| oracle(&reference_model, inputs));
        for (name, device) in devices() {
            let model = with_random_weights(&hybrid(256, 8), &device.autodiff(), DType::F32);
            for &batch in if name == "cpu" { &[1, 5, 7, 13, 26, 60, 1024][..] } else { &[13] } {
                assert_loses(
                    &model,
                    EvaluationConfig::new().with_context(context).with_batch_tokens(batch),
                    want,
                );
            }
        }
    }
}

#[test]
fn attention_keeps_its_cache_from_pass_to_pass() {
    let model = with_random_weights(&with_attention(256, 8), &Device::flex(), DType::F32);
    let whole = |inputs: &[i32]| {
        Array::from_tensor(model.forward(tokens(1, inputs.to_vec(), &Device::flex()), None).0)
    };
    for (context, batch) in [(None, 1), (None, 8), (Some(11), 8), (None, 100)] {
        assert_loses(
            &model,
            EvaluationConfig::new().with_context(context).with_batch_tokens(batch),
            nats(context, whole),
        );
    }
}

#[test]
fn what_cannot_be_judged_is_refused() {
    let (corpus, config) =
        (Corpus::from_texts("text", &TEXTS, &Tokenizer::bytes()).unwrap(), EvaluationConfig::new());
    let model = bigram(256, |_, _| f64::NAN);
    refused(config.with_batch_tokens(0).run(&model, &corpus), &["batch_tokens"]);
    refused(config.with_context(0).run(&model, &corpus), &["context"]);
    refused(config.run(&model, &corpus), &["loss of NaN"]);
    refused(config.run(&bigram(16, |_, _| 0.0), &corpus), &["tokenizer bytes, of 256", "16"]);
}
