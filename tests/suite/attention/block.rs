//! The block, against its equations in plain loops and against its own reference path.

use burn::tensor::{DType, Tensor};
use burn_recurrent::{
    Documents,
    blocks::{GatedAttention, GatedAttentionConfig, Precision, State},
    ops::KeyValueCache,
};

use super::harness::{packed, rows, tokens};
use crate::{
    blocks::harness::{block_targets, leaves, randomised, set_weights, weights},
    support::{Array, Arrays, Random, Report, Target, Tolerance, backward, gradient, track},
};

const WIDTH: usize = 12;
const SIZE: usize = 16;

fn config(rotary_size: usize) -> GatedAttentionConfig {
    let config = GatedAttentionConfig::new(WIDTH).with_query_heads(Some(4)).with_key_heads(Some(2));
    config
        .with_head_size(SIZE)
        .with_rotary_size(Some(rotary_size))
        .with_rope_theta(100.0)
        .with_norm_epsilon(0.01)
}

/// A bf16 target stands for f32 inputs and [`Precision::Bf16`].
fn block(config: &GatedAttentionConfig, target: &Target) -> GatedAttention {
    let block = config.init_with_seed(0, &target.device.clone().autodiff());
    let weights = randomised(&weights(&block), &mut Random::new(0));
    let precision = if target.is_half() { Precision::Bf16 } else { Precision::Input };
    set_weights(block, &weights, target.wide_dtype()).with_path(target.path).with_precision(precision)
}

/// Each of six tensors in a row is rounded to bf16, and the gradients pass twice as many.
fn tolerance(target: &Target) -> Tolerance {
    match target.dtype {
        DType::F64 => Tolerance::F64,
        DType::F32 => Tolerance::F32,
        _ => Tolerance::Rms(0.02),
    }
}

/// One token's projection as heads, with their norm and their turn if there is a position.
fn heads(
    config: &GatedAttentionConfig,
    weights: &Arrays,
    name: &str,
    x: &[f64],
    position: Option<usize>,
) -> Vec<Vec<f64>> {
    let mut heads =
        Vec::from_iter(project(x, &weights[&format!("{name}.weight")]).chunks(SIZE).map(Vec::from));
    let Some(position) = position else { return heads };
    let (scales, rotary) = (&weights[&format!("{name}_norm.weight")].values, config.rotary_size.unwrap());
    for head in &mut heads {
        let root = (head.iter().map(|x| x * x).sum::<f64>() / SIZE as f64 + config.norm_epsilon).sqrt();
        head.iter_mut().zip(scales).for_each(|(x, scale)| *x *= scale / root);
        for i in 0..rotary / 2 {
            let angle = position as f64 * config.rope_theta.powf(-2.0 * i as f64 / rotary as f64);
            let (a, b) = (head[i], head[i + rotary / 2]);
            (head[i], head[i + rotary / 2]) =
                (a * angle.cos() - b * angle.sin(), b * angle.cos() + a * angle.sin());
        }
    }
    heads
}

fn project(x: &[f64], weight: &Array) -> Vec<f64> {
    (0..weight.shape[1])
        .map(|column| x.iter().enumerate().map(|(row, x)| x * weight.at(&[row, column])).sum())
        .collect()
}

/// The outputs for one sequence.
fn plain_loops(config: &GatedAttentionConfig, weights: &Arrays, x: &Array) -> Array {
    let (mut keys, mut values, mut y) = (Vec::new(), Vec::new(), Vec::new());
    for (position, x) in x.values.chunks(WIDTH).enumerate() {
        keys.push(heads(config, weights, "key", x, Some(position)));
        values.push(heads(config, weights, "value", x, None));
        let (gates, mut gated) = (heads(config, weights, "gate", x, None), Vec::new());
        for (head, query) in heads(config, weights, "query", x, Some(position)).iter().enumerate() {
            let score =
                |key: &Vec<Vec<f64>>| query.iter().zip(&key[head / 2]).map(|(q, k)| q * k).sum::<f64>();
            let shares = Vec::from_iter(keys.iter().map(|key| (score(key) / (SIZE as f64).sqrt()).exp()));
            gated.extend((0..SIZE).map(|channel| {
                let sum: f64 =
                    shares.iter().zip(&values).map(|(share, value)| share * value[head / 2][channel]).sum();
                sum / shares.iter().sum::<f64>() / (1.0 + (-gates[head][channel]).exp())
            }));
        }
        y.extend(project(&gated, &weights["output.weight"]));
    }
    Array::new(&x.shape, y)
}

#[test]
fn each_document_follows_the_equations_from_position_0() {
    let (x, documents, mut report) =
        (Random::new(1).normal(&[1, 12, WIDTH]), packed(&[5, 0, 7]), Report::default());
    for config in [0, 6, SIZE].map(config) {
        let weights = weights(&block(&config, &Target::oracle()));
        let parts = [0..5, 5..12].map(|span| plain_loops(&config, &weights, &x.slice(1, span)));
        let want = [("y".into(), Array::concat(&parts.each_ref(), 1))].into();
        for target in block_targets() {
            let x = x.to_tensor(&target.device, target.wide_dtype());
            let (y, state) = block(&config, &target).forward_packed(x, &documents, None);
            assert_eq!(state.cache().unwrap().lengths(), [5, 0, 7]);
            let (label, got) =
                (format!("{:?} turned", config.rotary_size), [("y".into(), Array::from_tensor(y))].into());
            report.compare(label, &target, &got, &want, |_| tolerance(&target));
        }
    }
}

/// Returns the output and every gradient of a forward pass.
fn differentiate(
    target: &Target,
    x: &Array,
    forward: impl Fn(&GatedAttention, Tensor<3>) -> Tensor<3>,
) -> Arrays {
    let (block, dtype) = (block(&config(6), target), target.wide_dtype());
    let mut leaves = leaves(&block);
    leaves.insert("x".into(), track(x.upload(&target.device.clone().autodiff(), dtype)));
    let y = forward(&block, Tensor::from_dispatch(leaves["x"].clone())).into_dispatch();
    let gradients =
        backward(vec![(y.clone(), Random::new(2).normal(&x.shape).upload(&target.device, dtype))]);
    let grads =
        leaves.iter().map(|(name, leaf)| (format!("grad.{name}"), gradient(leaf, &gradients).unwrap()));
    grads.chain([("out.y".into(), y)]).map(|(name, tensor)| (name, Array::download(tensor))).collect()
}

#[test]
fn pieces_equal_one_pass_of_the_reference() {
    let (x, mut report) = (Random::new(1).normal(&[2, 130, WIDTH]), Report::default());
    let want = differentiate(&Target::oracle(), &x, |block, x| block.forward(x, None).0);
    for target in block_targets() {
        let got = differentiate(&target, &x, |block, x| {
            let (mut state, mut outputs) = (None, Vec::new());
            for [start, length] in [[0, 1], [1, 2], [3, 64], [67, 1], [68, 62]] {
                let (y, next) = block.forward(tokens(&x, start, length), state);
                state = Some(next);
                outputs.push(y);
            }
            Tensor::cat(outputs, 1)
        });
        report.compare("pieces", &target, &got, &want, |_| tolerance(&target));
    }
}

#[test]
fn padding_may_hold_nans_and_takes_no_position() {
    let (clean, mut report) = (Random::new(1).normal(&[2, 6, WIDTH]), Report::default());
    let x = Array::from_fn(&clean.shape, |at| {
        if at[0] == 0 && (2..5).contains(&at[1]) { f64::NAN } else { clean.at(at) }
    });
    let documents = Documents::from_padded_lengths(&[2, 5], 5).unwrap();
    let forward = |block: &GatedAttention, x: Tensor<3>| {
        let (first, state) = block.forward_packed(tokens(&x, 0, 5), &documents, None);
        Tensor::cat(vec![first, block.forward_packed(tokens(&x, 5, 1), &rows(2, 1), Some(state)).0], 1)
    };
    let mut want = differentiate(&Target::oracle(), &clean, forward);
    let row = Array::concat(&[&clean.slice(0, 0..1).slice(1, 0..2), &clean.slice(0, 0..1).slice(1, 5..6)], 1);
    let last = plain_loops(&config(6), &weights(&block(&config(6), &Target::oracle())), &row).slice(1, 2..3);
    want.insert("last".into(), last);
    for target in block_targets() {
        let mut got = differentiate(&target, &x, forward);
        got.insert("last".into(), got["out.y"].slice(0, 0..1).slice(1, 5..6));
        report.compare("padding", &target, &got, &want, |_| tolerance(&target));
    }
}

/// An angle in f32 would be off by 0.004 here, which is forty times the tolerance.
#[test]
fn keys_turn_accurately_past_position_100_000() {
    const PAST: usize = 131_071;
    let config = config(SIZE).with_query_heads(Some(1)).with_key_heads(Some(1)).with_rope_theta(1e7);
    let (x, mut report) = (Random::new(1).normal(&[1, 1, WIDTH]), Report::default());
    let want = heads(&config, &weights(&block(&config, &Target::oracle())), "key", &x.values, Some(PAST));
    let want = [("key".into(), Array::new(&[1, 1, SIZE], want.concat()))].into();
    for target in block_targets().iter().filter(|target| !target.is_half() && !target.is_chunked()) {
        let zeros = Tensor::zeros([PAST, 1, SIZE], (&target.device, target.dtype));
        let state = State::default().with_cache(KeyValueCache::new(zeros.clone(), zeros, &[PAST]).unwrap());
        let (_, state) =
            block(&config, target).forward(x.to_tensor(&target.device, target.dtype), Some(state));
        let key = state.cache().unwrap().to_tensors().unwrap().0.narrow(0, PAST, 1);
        report.compare(
            "a late key",
            target,
            &[("key".into(), Array::from_tensor(key))].into(),
            &want,
            |_| tolerance(target),
        );
    }
}
