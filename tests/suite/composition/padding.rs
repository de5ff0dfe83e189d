//! Padding in a user's model: NaN there, masks and pooling.

use std::{any::type_name, iter::zip};

use burn::tensor::{DType, Device, Tensor};
use burn_recurrent::{Documents, blocks::Block};

use super::{
    WIDTH, assert_close, cut, for_each_block, gradients, input, stirred,
    users_blocks::{Pair, Residual},
};
use crate::support::{Array, Tolerance, devices};

fn padded() -> Documents {
    Documents::from_padded_lengths(&[3, 5], 5).unwrap()
}

fn with_padding(filler: f32, device: &Device) -> Tensor<3> {
    input([2, 5], device).slice_fill([0..1, 3..5, 0..WIDTH], filler)
}

#[test]
fn nan_padding_changes_no_gradient_of_two_residual_layers() {
    fn check<B: Block>(block: B) {
        let device = &block.devices()[0];
        let layers = Pair { first: Residual::new(block.clone()), second: Residual::new(stirred(block)) };
        let loss = |y: Tensor<3>| cut(&y, 0, 0..3).square().sum() + cut(&y, 1, 0..5).square().sum();
        let want = gradients(loss(layers.forward(with_padding(1.0, device), None).0), &layers);

        let (y, _) = layers.forward_packed(with_padding(f32::NAN, device), &padded(), None);
        assert_close::<B, 3>(cut(&y, 0, 3..5), cut(&y, 0, 3..5).zeros_like());
        for (got, want) in zip(gradients(loss(y), &layers), &want) {
            Tolerance::F32.check(&got, want).unwrap_or_else(|error| panic!("{}: {error}", type_name::<B>()));
        }

        // Here the NaN gets to the norms, but not to the blocks behind them.
        let (y, _) = layers.try_forward(with_padding(f32::NAN, device), Some(&padded()), None).unwrap();
        let got = gradients(loss(y), &(layers.first.block.clone(), layers.second.block.clone()));
        let (first, second) = want.split_at(want.len() / 2);
        for (got, want) in zip(got, first[2..].iter().chain(&second[2..])) {
            Tolerance::F32.check(&got, want).unwrap_or_else(|error| panic!("{}: {error}", type_name::<B>()));
        }
    }
    for_each_block!(&Device::flex().autodiff(), check);
}

#[test]
fn a_mask_marks_the_documents_tokens() {
    let mask = Documents::from_padded_lengths(&[1, 0, 2], 2).unwrap().mask(&Device::flex());
    assert_eq!(mask.dims(), [3, 2]);
    assert!(mask.into_data().iter::<bool>().eq([true, false, false, false, true, true]));
}

#[test]
fn pooling_reads_each_document_alone() {
    let resets = [0, 0, 1, 0, 0, 0, 1, 0].map(|flag| flag == 1);
    let all = [
        Documents::from_padded_lengths(&[3, 0, 4], 4),
        Documents::from_lengths(&[0, 1, 5, 0, 2]),
        Documents::from_reset_mask(&resets, [2, 4]),
    ];
    for ((_, device), documents) in devices().iter().flat_map(|device| zip([device; 3], all.clone())) {
        let (documents, device) = (documents.unwrap(), device.clone().autodiff());
        let ([batch, time], spans) = (documents.dims(), Vec::from_iter(documents.spans()));
        let owner = |at: &[usize]| spans.iter().position(|span| span.contains(&(at[0] * time + at[1])));
        let value = |token: usize, channel: usize| (token * token + 100 * channel) as f64;
        let x = Array::from_fn(&[batch, time, 2], |at| {
            owner(at).map_or(f64::NAN, |_| value(at[0] * time + at[1], at[2]))
        });
        for is_mean in [true, false] {
            let share = |document: usize, token: usize| match is_mean {
                true => 1.0 / spans[document].len() as f64,
                false => f64::from(u8::from(token + 1 == spans[document].end)),
            };
            let want = Array::from_fn(&[spans.len(), 2], |at| {
                spans[at[0]].clone().map(|token| share(at[0], token) * value(token, at[1])).sum()
            });
            let want_gradient = Array::from_fn(&x.shape, |at| {
                owner(at).map_or(0.0, |document| share(document, at[0] * time + at[1]))
            });
            let x = x.to_tensor::<3>(&device, DType::F32).require_grad();
            let pooled =
                if is_mean { documents.mean_pool(x.clone()) } else { documents.last_token_pool(x.clone()) };
            let pooled = pooled.unwrap();
            Tolerance::F32.check(&Array::from_tensor(pooled.clone()), &want).unwrap();
            let gradient = Array::from_tensor(x.grad(&pooled.sum().backward()).unwrap());
            Tolerance::F32.check(&gradient, &want_gradient).unwrap();
        }
    }
}

/// A sum in bf16 would stick at 256.
#[test]
fn a_mean_in_half_precision_is_summed_in_f32() {
    let x = Tensor::<3>::ones([1, 1003, 1], (&Device::flex(), DType::BF16));
    let means = Documents::from_lengths(&[1000, 3]).unwrap().mean_pool(x).unwrap();
    assert_eq!((means.dtype(), Array::from_tensor(means)), (DType::BF16, Array::full(&[2, 1], 1.0)));
}

#[test]
fn a_tensor_that_the_documents_do_not_cover_is_refused() {
    let x = || input([2, 4], &Device::flex());
    let errors = [
        padded().zero_padding(x()).err(),
        padded().mean_pool(x()).err(),
        padded().last_token_pool(x()).err(),
    ];
    for error in errors.map(|error| error.unwrap().to_string()) {
        assert!(error.contains("`x` has shape [2, 4, 8], but needs [2, 5, channels]"), "{error}");
    }
}
