//! States by row, and episodes.

use std::{any::type_name, iter::zip};

use burn::tensor::{Device, Tensor};
use burn_recurrent::{
    blocks::{Bidirectional, Block, GatedDeltaNetConfig, GruConfig, LearnedStart, RnnConfig, State},
    checkpoints::{load_states, save_states},
};

use super::{
    WIDTH, assert_close, cut, for_each_block, gradients, input, mamba2, stirred,
    users_blocks::{Decay, Flaw, Pair, Residual},
};
use crate::support::{Tolerance, devices};

#[test]
fn selected_rows_go_on_as_they_would_have() {
    fn check<B: Block>(block: B) {
        let device = &block.devices()[0];
        let (_, state) = block.forward(input([3, 4], device), None);
        let next = input([3, 2], device);
        let (want, _) = block.forward(next.clone(), Some(state.clone()));
        let rows = |x: &Tensor<3>| Tensor::cat([2, 0, 2, 2].map(|row| cut(x, row, 0..2)).into(), 0);
        let (got, _) = block.forward(rows(&next), Some(state.select(&[2, 0, 2, 2]).unwrap()));
        assert_close::<B, 3>(got, rows(&want));
    }
    for_each_block!(&Device::flex(), check);
}

#[test]
fn a_reset_row_starts_afresh_whatever_it_held() {
    fn check<B: Block>(block: B) {
        let device = &block.devices()[0];
        let first = input([2, 4], device).slice_fill([1..2, 0..4, 0..WIDTH], f32::NAN);
        let ((_, state), next) = (block.forward(first, None), input([2, 3], device));
        let (got, _) = block.forward(next.clone(), Some(block.reset(state.clone(), &[false, true]).unwrap()));
        assert_close::<B, 3>(cut(&got, 0, 0..3), cut(&block.forward(next.clone(), Some(state)).0, 0, 0..3));
        assert_close::<B, 3>(cut(&got, 1, 0..3), cut(&block.forward(next, None).0, 1, 0..3));
    }
    for_each_block!(&Device::flex(), check);
    let learned = stirred(LearnedStart::new(mamba2(&Device::flex()), WIDTH).unwrap());
    check(Residual::new(learned.clone()));
    check(Pair { first: learned.clone(), second: mamba2(&Device::flex()) });
    check(stirred(LearnedStart::new(learned.clone(), WIDTH).unwrap()));
    check(learned);
}

#[test]
fn a_rollout_with_resets_equals_its_steps() {
    fn check<B: Block>(block: B) {
        let device = &block.devices()[0];
        let resets = [[0, 0, 1, 0, 1], [1, 0, 0, 0, 0], [0; 5]].map(|row| row.map(|flag| flag == 1));
        let (x, (_, start)) = (input([3, 5], device), block.forward(input([3, 2], device), None));
        for start in [None, Some(start)] {
            let (y, end) =
                block.try_forward_with_resets(x.clone(), resets.as_flattened(), start.clone()).unwrap();
            let mut state = start.unwrap_or_default();
            for time in 0..5 {
                let carried = block.reset(state, &resets.map(|row| row[time])).unwrap();
                let want;
                (want, state) = block.forward(x.clone().narrow(1, time, 1), Some(carried));
                assert_close::<B, 3>(y.clone().narrow(1, time, 1), want);
            }
            let [got, want] = [end, state].map(|state| block.forward(input([3, 1], device), Some(state)).0);
            assert_close::<B, 3>(got, want);
        }
    }
    for_each_block!(&Device::flex(), check);
    let learned = stirred(LearnedStart::new(mamba2(&Device::flex()), WIDTH).unwrap());
    check(Residual::new(learned.clone()));
    check(learned);
    let pair = Pair { first: mamba2(&Device::flex()), second: Decay::new(Flaw::None) };
    check(stirred(LearnedStart::new(pair, WIDTH).unwrap()));
}

#[test]
fn a_reset_row_keeps_its_learned_start_through_all_that_is_done_to_a_state() {
    let (device, folder) = (Device::flex().autodiff(), tempfile::tempdir().unwrap());
    let block = Residual::new(stirred(LearnedStart::new(mamba2(&device), WIDTH).unwrap()));
    let (x, path) = (input([2, 3], &device), folder.path().join("states"));
    let state = block.forward(input([2, 4], &device), None).1.reset(&[false, true]).unwrap();
    save_states(&[state.select(&[1, 1]).unwrap().detach()], &path).unwrap();
    let state = load_states(&path, &device).unwrap().pop();
    let [got, want] = [state, None].map(|state| block.forward(x.clone(), state).0);
    assert_close::<State, 3>(got.clone(), want.clone());
    for (got, want) in zip(gradients(got.sum(), &block), gradients(want.sum(), &block)) {
        Tolerance::F32.check(&got, &want).unwrap();
    }
}

#[test]
fn zeros_that_no_reset_made_are_not_taken_for_a_start() {
    let (device, plain) = (Device::flex(), mamba2(&Device::flex()));
    let (learned, x) = (stirred(LearnedStart::new(plain.clone(), WIDTH).unwrap()), input([2, 3], &device));
    let state = learned.reset(learned.start(2), &[true, true]).unwrap();
    let zeros = (state.recurrent().unwrap().zeros_like(), state.history().unwrap().zeros_like());
    let (got, _) = learned.forward(x.clone(), Some(state.with_recurrent(zeros.0).with_history(zeros.1)));
    assert_close::<State, 3>(got, stirred(plain).forward(x, None).0);
}

/// Also after a file has held it. The sizes are such that several kinds' states have the same shapes.
#[test]
fn only_the_kind_of_block_that_returned_a_state_takes_it() {
    fn collect<B: Block>(block: B, states: &mut Vec<(&str, State)>) {
        let state = block.forward(input([2, 3], &Device::flex()), None).1;
        let folder = tempfile::tempdir().unwrap();
        save_states(std::slice::from_ref(&state), folder.path().join("states")).unwrap();
        let loaded = load_states(folder.path().join("states"), &Device::flex()).unwrap();
        let with_parts = loaded.into_iter().chain([state]).filter(|state| state.sequences().is_some());
        states.extend(with_parts.map(|state| (type_name::<B>(), state)));
    }
    fn check<B: Block>(block: B, states: &[(&str, State)]) {
        for (maker, state) in states {
            let state = state.clone().select(&[1, 0]).unwrap().reset(&[true, false]).unwrap().detach();
            let result = block.try_forward(input([2, 3], &Device::flex()), None, Some(state));
            assert_eq!(result.is_ok(), *maker == type_name::<B>(), "{maker} to {}", type_name::<B>());
        }
    }
    let (device, mut states) = (Device::flex(), Vec::new());
    // Its state has the shapes of the Mamba2 block's.
    let twin = GatedDeltaNetConfig::new(WIDTH).with_key_size(4).with_value_size(4);
    let twin = Residual::new(twin.with_value_heads(Some(4)).with_key_heads(Some(1)).init(&device));
    for_each_block!(&device, collect, &mut states);
    for_each_block!(&device, check, &states);

    let x = || input([2, 3], &device);
    let error = twin.try_forward(x(), None, Some(mamba2(&device).forward(x(), None).1)).unwrap_err();
    assert!(error.to_string().contains("GatedDeltaNet: `state` comes from a `Mamba2`"), "{error}");
    let stray = State::default().with_nested("inner", mamba2(&device).forward(x(), None).1);
    let error = mamba2(&device).try_forward(x(), None, Some(stray)).unwrap_err();
    assert!(error.to_string().contains("has the part `inner.history`"), "{error}");
}

#[test]
fn the_final_state_of_two_directions_is_refused_as_a_start() {
    fn check<B: Block>(block: B) {
        let (x, folder) = (input([2, 3], &Device::flex()), tempfile::tempdir().unwrap());
        let (_, end) = block.forward(x.clone(), None);
        save_states(std::slice::from_ref(&end), folder.path().join("states")).unwrap();
        let loaded = load_states(folder.path().join("states"), &Device::flex()).unwrap().remove(0);
        for state in [end.clone(), block.reset(end.select(&[1, 0]).unwrap(), &[true, false]).unwrap(), loaded]
        {
            let error = block.try_forward(x.clone(), None, Some(state)).unwrap_err().to_string();
            assert!(error.contains("the final state of two directions"), "{}: {error}", type_name::<B>());
        }
    }
    let device = Device::flex();
    let both = Bidirectional::summing(mamba2(&device), stirred(mamba2(&device)));
    check(GruConfig::new(WIDTH, WIDTH).with_bidirectional(true).init(&device));
    check(RnnConfig::new(WIDTH, WIDTH).with_bidirectional(true).init(&device));
    check(LearnedStart::new(both.clone(), WIDTH).unwrap());
    check(Pair { first: mamba2(&device), second: Residual::new(both.clone()) });
    check(both);
}

#[test]
fn a_state_moves_to_another_device() {
    let (cpu, block) = (Device::flex(), mamba2(&Device::flex()));
    let (_, state) = block.forward(input([2, 4], &cpu), None);
    let (want, _) = block.forward(input([2, 3], &cpu), Some(state.clone()));
    for (_, device) in devices() {
        let (got, _) =
            mamba2(&device).forward(input([2, 3], &device), Some(state.clone().to_device(&device)));
        assert_close::<State, 3>(got, want.clone());
    }
}

#[test]
fn a_detached_state_passes_no_gradient() {
    fn check<B: Block>(block: B) {
        let device = &block.devices()[0];
        for is_detached in [false, true] {
            let x = input([1, 3], device).require_grad();
            let (_, state) = block.forward(x.clone(), None);
            let has_parts = state.sequences().is_some();
            let (y, _) =
                block.forward(input([1, 2], device), Some(if is_detached { state.detach() } else { state }));
            assert_eq!(x.grad(&y.sum().backward()).is_some(), has_parts && !is_detached);
        }
    }
    for_each_block!(&Device::flex().autodiff(), check);
}

#[test]
fn rows_that_a_state_lacks_are_refused() {
    let (device, block) = (Device::flex(), mamba2(&Device::flex()));
    let (_, state) = block.forward(input([2, 4], &device), None);
    let rollout = |dims, flags: &[bool]| {
        block.try_forward_with_resets(input(dims, &device), flags, Some(state.clone())).map(|(_, end)| end)
    };
    for (result, message) in [
        (state.clone().select(&[0, 2]), "`rows` has 2, but needs rows below the state's 2"),
        (state.clone().select(&[]), "`rows` is empty"),
        (state.clone().reset(&[true]), "`flags` has 1, but needs 2"),
        (rollout([1, 2], &[false; 2]), "`state` has 2 sequences, but needs 1"),
        (rollout([2, 2], &[false; 3]), "`resets` has 3 flags"),
    ] {
        let error = result.unwrap_err().to_string();
        assert!(error.contains(message), "{error}");
    }
}
