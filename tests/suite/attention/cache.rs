//! Caches that are carried, shared, selected and reset.

use burn::tensor::{DType, Tensor};
use burn_recurrent::{
    blocks::State,
    ops::{AttentionInputs, KeyValueCache, attention},
};

use super::harness::{Case, kernels, rows, tokens, tolerance};
use crate::support::{Array, Arrays, Report, Target, backward, gradient};

/// Attends from `length` tokens of `q`, `k` and `v`.
fn piece(
    target: &Target,
    inputs: &[Tensor<4>; 3],
    [start, length]: [usize; 2],
    cache: Option<KeyValueCache>,
) -> (Tensor<4>, KeyValueCache) {
    let [q, k, v] = inputs.each_ref().map(|x| tokens(x, start, length));
    attention(AttentionInputs { q, k, v }).with_state(cache).with_path(target.path).run().unwrap()
}

fn inputs(case: &Case, target: &Target) -> [Tensor<4>; 3] {
    let tensors = case.upload(target);
    ["q", "k", "v"].map(|name| tensors.get(name))
}

#[test]
fn pieces_equal_one_pass() {
    let (whole, mut report) = (Case::seeded(rows(2, 130), [2, 1, 8], &[]), Report::default());
    // Without autodiff the cache grows in place.
    for case in [whole.clone(), whole.forward_only()] {
        let want = case.oracle();
        for target in kernels() {
            let (inputs, mut cache, mut outputs, mut start) = (inputs(&case, &target), None, Vec::new(), 0);
            for length in [1, 2, 1, 1, 64, 1, 13, 1, 46] {
                let (y, longer) = piece(&target, &inputs, [start, length], cache);
                (cache, start) = (Some(longer), start + length);
                outputs.push(y);
            }
            assert_eq!(cache.unwrap().lengths(), [130, 130]);
            let y = Tensor::cat(outputs, 1).into_dispatch();
            let mut got = Arrays::from([("out.y".into(), Array::download(y.clone()))]);
            if let Some(cotangent) = case.cotangents.get("y") {
                let gradients = backward(vec![(y, cotangent.upload(&target.device, target.dtype))]);
                for (name, leaf) in ["q", "k", "v"].into_iter().zip(inputs) {
                    let grad = gradient(&leaf.into_dispatch(), &gradients).unwrap();
                    got.insert(format!("grad.{name}"), Array::download(grad));
                }
            }
            report.compare(&case, &target, &got, &want, |name| tolerance(name, target.dtype));
        }
    }
}

fn keys(cache: &KeyValueCache) -> Array {
    Array::from_tensor(cache.to_tensors().unwrap().0)
}

/// The keys of these tokens of these rows, end to end.
fn keys_at(case: &Case, parts: &[(usize, &[usize])]) -> Array {
    let k = &case.inputs["k"];
    let places =
        Vec::from_iter(parts.iter().flat_map(|&(row, tokens)| tokens.iter().map(move |&token| (row, token))));
    Array::from_fn(&[places.len(), k.shape[2], k.shape[3]], |at| {
        k.at(&[places[at[0]].0, places[at[0]].1, at[1], at[2]])
    })
}

#[test]
fn clones_of_a_cache_go_their_own_ways() {
    let case = Case::seeded(rows(1, 5), [2, 1, 8], &[]).forward_only();
    for target in kernels() {
        let inputs = inputs(&case, &target);
        let step = |token, cache| piece(&target, &inputs, [token, 1], cache).1;
        // This one has room.
        let trunk = step(1, Some(step(0, None)));
        let (first, second) = (step(2, Some(trunk.clone())), step(3, Some(trunk.clone())));
        assert_eq!(keys(&trunk), keys_at(&case, &[(0, &[0, 1])]), "on {target}");
        let third = step(4, Some(trunk));
        for (cache, last) in [(first, 2), (second, 3), (third, 4)] {
            assert_eq!(keys(&cache), keys_at(&case, &[(0, &[0, 1, last])]), "on {target}");
        }
    }
}

#[test]
fn the_tensors_that_a_cache_began_as_are_never_written() {
    let case = Case::seeded(rows(2, 4), [1, 1, 8], &[]).forward_only();
    for target in kernels() {
        let inputs @ [q, k, v] = &inputs(&case, &target);
        let call =
            attention(AttentionInputs { q: q.clone(), k: k.clone(), v: v.clone() }).with_path(target.path);
        // A reset leaves room where the caller's own keys lie.
        let state = State::default().with_cache(call.run().unwrap().1).reset(&[true, true]).unwrap();
        assert!(state.cache().unwrap().to_tensors().is_none());
        let cache = state.cache().cloned();
        drop(state);
        let (_, cache) = piece(&target, inputs, [3, 1], cache);
        assert_eq!(keys(&cache), keys_at(&case, &[(0, &[3]), (1, &[3])]), "on {target}");
        assert_eq!(Array::from_tensor(k.clone()), case.inputs["k"], "on {target}");
    }
}

#[test]
fn selected_and_reset_sequences_go_on() {
    let case = Case::seeded(rows(3, 4), [2, 2, 8], &[]).forward_only();
    for target in kernels().iter().filter(|target| target.dtype == DType::F32) {
        let inputs = inputs(&case, target);
        for (selected, is_reset) in [([0, 2], [false; 2]), ([2, 0], [true, false]), ([1, 1], [false, true])] {
            let (_, cache) = piece(target, &inputs, [2, 1], Some(piece(target, &inputs, [0, 2], None).1));
            let state =
                State::default().with_cache(cache).select(&selected).unwrap().reset(&is_reset).unwrap();
            let two_rows = inputs.clone().map(|x| x.narrow(0, 0, 2));
            let (_, cache) = piece(target, &two_rows, [3, 1], state.cache().cloned());
            let old = is_reset.map(|is_reset| if is_reset { &[][..] } else { &[0, 1, 2] });
            let want = keys_at(&case, &[(selected[0], old[0]), (0, &[3]), (selected[1], old[1]), (1, &[3])]);
            assert_eq!(keys(&cache), want, "rows {selected:?} on {target}");
        }
    }
}
