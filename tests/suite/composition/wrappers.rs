//! Two directions, and a learned start.

use burn::{
    module::Module,
    tensor::{DType, Device, Tensor},
};
use burn_recurrent::{
    Documents,
    blocks::{Bidirectional, Block, GatedMlpConfig, LearnedStart, Mamba2Config, State},
    check::GradientCheck,
};

use super::{WIDTH, assert_close, cut, for_each_block, input, mamba2, stirred};
use crate::support::devices;

#[test]
fn the_reverse_block_reads_each_document_from_its_end() {
    fn check<B: Block>(forward: B) {
        let (reverse, x) = (stirred(forward.clone()), input([2, 6], &forward.devices()[0]));
        let joined = Bidirectional::concatenating(forward.clone(), reverse.clone());
        let summed = Bidirectional::summing(forward.clone(), reverse.clone());
        let resets = [0, 0, 1, 0, 0, 1, 0, 0, 0, 0, 1, 0].map(|flag| flag == 1);
        let all = [Documents::from_padded_lengths(&[4, 6], 6), Documents::from_reset_mask(&resets, [2, 6])];
        for documents in all.map(Result::ok).into_iter().chain([None]) {
            let [joined, summed] = [&joined, &summed]
                .map(|block| block.try_forward(x.clone(), documents.as_ref(), None).unwrap().0);
            for span in documents.map_or(vec![0..6, 6..12], |documents| documents.spans().collect()) {
                let part = |x| cut(x, span.start / 6, span.start % 6..span.start % 6 + span.len());
                let ahead = forward.forward(part(&x), None).0;
                let behind = reverse.forward(part(&x).flip([1]), None).0.flip([1]);
                assert_close::<B, 3>(part(&summed), ahead.clone() + behind.clone());
                assert_close::<B, 3>(part(&joined), Tensor::cat(vec![ahead, behind], 2));
            }
        }
    }
    for_each_block!(&Device::flex(), check);
}

#[test]
fn each_direction_starts_from_its_half_of_a_state_that_was_built_for_it() {
    fn check<B: Block>(forward: B) {
        let (reverse, device) = (stirred(forward.clone()), &forward.devices()[0]);
        let both = Bidirectional::summing(forward.clone(), reverse.clone());
        let (first, next) = (input([2, 4], device), input([2, 3], device));
        let (_, end) = both.forward(first.clone(), None);
        let start = State::default()
            .with_recurrent(end.recurrent().cloned())
            .with_history(end.history().cloned())
            .with_hidden(end.hidden().cloned())
            .with_cache(end.cache().cloned());
        let own_parts = ["angle", "key", "value"]
            .into_iter()
            .filter_map(|name| Some((name, end.part::<3>(name)?.clone())));
        let start = own_parts.fold(start, |start, (name, part)| start.with_part(name, part));
        let (got, _) = both.forward(next.clone(), Some(start));
        let (ahead, _) = forward.forward(next.clone(), Some(forward.forward(first.clone(), None).1));
        let (behind, _) = reverse.forward(next.flip([1]), Some(reverse.forward(first.flip([1]), None).1));
        assert_close::<B, 3>(got, ahead + behind.flip([1]));
    }
    for_each_block!(&Device::flex(), check);
}

#[test]
fn a_learned_start_is_zeros_at_first_and_begins_every_document() {
    let (device, documents) = (Device::flex(), Documents::from_lengths(&[2, 3]).unwrap());
    let (plain, x) = (mamba2(&device), input([1, 5], &device));
    let block = LearnedStart::new(plain.clone(), WIDTH).unwrap();
    assert_eq!(block.num_params() - plain.num_params(), 4 * 4 * 4 + 3 * (16 + 2 * 4));
    assert_close::<State, 3>(block.forward(x.clone(), None).0, plain.forward(x.clone(), None).0);

    let (block, plain) = (stirred(block), stirred(plain));
    let (y, _) = block.forward_packed(x.clone(), &documents, None);
    for span in documents.spans() {
        let (want, _) = plain.forward(cut(&x, 0, span.clone()), Some(block.start(1)));
        assert_close::<State, 3>(cut(&y, 0, span), want);
    }
}

#[test]
fn the_wrappers_gradients_are_right_on_every_device() {
    let check = GradientCheck::new().with_documents(Documents::from_padded_lengths(&[3, 5], 5).unwrap());
    for (name, device) in devices() {
        let learned = LearnedStart::new(mamba2(&device), WIDTH).unwrap();
        let (block, x) = (Bidirectional::concatenating(learned.clone(), learned), input([2, 5], &device));
        let report = match name {
            "cpu" => check.finite_differences(&block, x.cast(DType::F64)),
            _ => check.against_reference(&block, x),
        };
        let report = report.unwrap();
        assert!(
            report.passed() && report.errors().any(|(name, _)| name == "grad.reverse.recurrent"),
            "{report}"
        );
    }
}

#[test]
fn what_cannot_be_wrapped_is_refused() {
    let (device, block) = (Device::flex(), mamba2(&Device::flex()));
    let unlike =
        Bidirectional::summing(block.clone(), Mamba2Config::new(WIDTH).with_head_size(8).init(&device));
    let odd = State::default().with_history(Tensor::zeros([1, 3, 24], &device));
    let twins = Bidirectional::summing(block.clone(), block.clone());
    for (result, message) in [
        (unlike.try_forward(input([1, 2], &device), None, None).map(drop), "`reverse` has the state"),
        (twins.try_forward(input([1, 2], &device), None, Some(odd)).map(drop), "both directions"),
        (LearnedStart::new(GatedMlpConfig::new(WIDTH).init(&device), WIDTH).map(drop), "no state"),
        (LearnedStart::new(block, WIDTH + 1).map(drop), "[batch, time, 8]"),
    ] {
        let error = result.unwrap_err().to_string();
        assert!(error.contains(message), "{error}");
    }
}
