//! Arguments and settings that do not fit.

use burn::tensor::{DType, Device, Tensor};
use burn_recurrent::{
    blocks::{GatedAttentionConfig, GatedDeltaNetConfig, State},
    ops::{AttentionInputs, KeyValueCache, Path, attention},
};

use super::harness::packed;
use crate::blocks::harness::refused;

fn zeros<const D: usize>(dims: [usize; D]) -> Tensor<D> {
    Tensor::zeros(dims, &Device::flex())
}

fn cache(dims: [usize; 3], lengths: &[usize]) -> KeyValueCache {
    KeyValueCache::new(zeros(dims), zeros(dims), lengths).unwrap()
}

#[test]
fn the_op_names_what_does_not_fit() {
    let call = |q, k, v| attention(AttentionInputs { q: zeros(q), k: zeros(k), v: zeros(v) });
    let (queries, keys) = ([2, 3, 4, 8], [2, 3, 2, 8]);
    let good = || call(queries, keys, keys);
    assert_eq!(good().plan().unwrap().path(), Path::Cpu);
    refused(call(queries, [2, 4, 2, 8], keys).run(), &["`k` has shape [2, 4, 2, 8]", "[2, 3, 2, 8]"]);
    refused(call(queries, keys, [2, 3, 2, 4]).run(), &["`v` has shape [2, 3, 2, 4]"]);
    refused(call(queries, [2, 3, 3, 8], [2, 3, 3, 8]).run(), &["`q` has 4 heads", "multiple of the 3"]);
    refused(call(queries, [2, 3, 0, 8], [2, 3, 0, 8]).run(), &["multiple of the 0"]);
    refused(call([2, 0, 4, 8], keys, keys).run(), &["`q`", "no empty dimension"]);
    refused(call([1, 1, 1, 257], [1, 1, 1, 257], [1, 1, 1, 257]).run(), &["head size 257", "1 to 256"]);
    refused(good().with_scale(f64::NAN).run(), &["`scale` is NaN"]);
    refused(good().with_documents(&packed(&[6])).run(), &["`documents` covers", "[2, 3]"]);
    refused(good().with_path(Path::Portable).run(), &["portable path", "GPU"]);
    let wide = AttentionInputs { q: zeros(queries), k: zeros(keys).cast(DType::F64), v: zeros(keys) };
    refused(attention(wide).run(), &["`k` is f64", "f32"]);

    refused(good().with_state(cache([5, 2, 8], &[5])).run(), &["`state` caches 1 sequences", "needs 2"]);
    refused(good().with_state(cache([5, 4, 8], &[2, 3])).run(), &["`state`", "[4, 8]", "[2, 8]"]);
    let half = zeros([5, 2, 8]).cast(DType::F16);
    let half = KeyValueCache::new(half.clone(), half, &[2, 3]).unwrap();
    refused(good().with_state(half).run(), &["`state` caches f16", "f32"]);
}

#[test]
fn a_cache_names_what_does_not_fit() {
    let new = |keys, values, lengths: &[usize]| KeyValueCache::new(zeros(keys), zeros(values), lengths);
    refused(new([5, 2, 8], [5, 2, 4], &[5]), &["`values`", "[5, 2, 4]", "[5, 2, 8]"]);
    refused(new([5, 2, 8], [5, 2, 8], &[2, 2]), &["`lengths` covers 4 tokens", "5"]);
    refused(new([5, 2, 8], [5, 2, 8], &[usize::MAX, 6]), &["`lengths`"]);
    refused(new([0, 2, 8], [0, 2, 8], &[0]), &["`keys`", "no empty dimension"]);
    let state = State::default().with_cache(cache([5, 2, 8], &[2, 3]));
    refused(state.clone().select(&[2]), &["`rows` has 2"]);
    refused(state.reset(&[true]), &["`flags` has 1"]);
}

#[test]
fn the_block_names_what_does_not_fit() {
    let config = || GatedAttentionConfig::new(16).with_head_size(8);
    refused(config().with_head_size(0).validate(), &["`head_size` is 0"]);
    refused(config().with_head_size(512).validate(), &["`head_size` is 512", "256"]);
    refused(config().with_query_heads(Some(0)).validate(), &["`query_heads` is 0"]);
    refused(config().with_key_heads(Some(3)).validate(), &["`key_heads` is 3", "divide"]);
    refused(config().with_key_heads(Some(0)).validate(), &["`key_heads` is 0"]);
    refused(config().with_rotary_size(Some(3)).validate(), &["`rotary_size` is 3", "even"]);
    refused(config().with_rotary_size(Some(10)).validate(), &["`rotary_size` is 10", "8"]);
    refused(config().with_rope_theta(f64::NAN).validate(), &["`rope_theta` is NaN"]);
    refused(config().with_norm_epsilon(0.0).validate(), &["`norm_epsilon` is 0"]);

    let (device, x) = (Device::flex(), zeros([2, 3, 16]));
    let (block, recurrent) = (config().init(&device), GatedDeltaNetConfig::new(16).init(&device));
    let (own, other) = (block.forward(x.clone(), None).1, recurrent.forward(x.clone(), None).1);
    refused(
        block.try_forward(x.clone(), None, Some(other)),
        &["GatedAttention", "`state.recurrent`", "absent"],
    );
    refused(recurrent.try_forward(x, None, Some(own.clone())), &["GatedDeltaNet", "attention's cache"]);
    refused(block.try_forward(zeros([1, 3, 16]), None, Some(own)), &["GatedAttention", "caches 2 sequences"]);
    refused(block.try_forward(zeros([2, 3, 8]), None, None), &["`x` has shape [2, 3, 8]"]);
}
