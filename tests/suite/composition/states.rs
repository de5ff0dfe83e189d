//! States by row, and episodes.

use burn::tensor::{Device, Tensor};
use burn_recurrent::blocks::{Bidirectional, Block, LearnedStart, State};

use super::{WIDTH, assert_close, cut, for_each_block, input, mamba2, stirred};
use crate::support::devices;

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
    check(Bidirectional::summing(mamba2(&Device::flex()), stirred(mamba2(&Device::flex()))));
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
    check(Bidirectional::summing(learned.clone(), stirred(learned.clone())));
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
    check(stirred(LearnedStart::new(mamba2(&Device::flex()), WIDTH).unwrap()));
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
