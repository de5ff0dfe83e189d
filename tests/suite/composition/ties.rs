//! Two directions with the same weights.

use std::iter::zip;

use burn::{
    module::Module,
    optim::{AdamWConfig, GradientsParams, SgdConfig},
    tensor::{Device, Tensor},
};
use burn_recurrent::{
    blocks::{Bidirectional, Block, Gru, GruConfig},
    train::ClippedAdamWConfig,
};

use super::{WIDTH, assert_close, input, mamba2, stirred, users_blocks::Pair, weights};
use crate::support::Tolerance;

fn loss(y: Tensor<3>) -> Tensor<1> {
    (input([2, 5], &y.device()) - y).square().mean()
}

fn gradients<B: Block>(block: &B) -> GradientsParams {
    let (y, _) = block.forward(input([2, 5], &Device::flex().autodiff()), None);
    GradientsParams::from_grads(loss(y).backward(), block)
}

/// The other model holds the block once and calls it twice.
#[test]
fn clones_learn_from_the_sum_of_their_gradients() {
    let (device, folder) = (Device::flex().autodiff(), tempfile::tempdir().unwrap());
    let (mut alone, x) = (GruConfig::new(WIDTH, WIDTH).init_with_seed(1, &device), input([2, 5], &device));
    let tie = |block: &Gru| Bidirectional::summing(block.clone(), block.clone());
    let mut tied = tie(&alone);
    let (mut for_alone, mut for_tied) = (AdamWConfig::new().init(), AdamWConfig::new().init());
    for step in 0..6 {
        let y = alone.forward(x.clone(), None).0 + alone.forward(x.clone().flip([1]), None).0.flip([1]);
        let sums = GradientsParams::from_grads(loss(y).backward(), &alone);
        alone = for_alone.step(0.05, alone, sums);

        tied = match step {
            2 => tied.valid().train(),
            3 => tied.fork(&device),
            4 => {
                tied.save_file(folder.path().join("tied.bpk")).unwrap();
                tie(&GruConfig::new(WIDTH, WIDTH).init(&device)).load_file(folder.path().join("tied.bpk"))
            }
            _ => tied,
        };
        let sums = gradients(&tied);
        tied = for_tied.step(0.05, tied, sums);
        for (got, want) in zip(weights(&tied), weights(&alone).iter().cycle()) {
            Tolerance::F32.check(&got, want).unwrap_or_else(|error| panic!("step {step}: {error}"));
        }
    }
}

#[test]
fn clones_stay_tied_under_our_optimizer() {
    let device = Device::flex().autodiff();
    let (mut alone, x) = (GruConfig::new(WIDTH, WIDTH).init_with_seed(1, &device), input([2, 5], &device));
    let mut tied = Bidirectional::summing(alone.clone(), alone.clone());
    let [mut for_alone, mut for_tied] = [(); 2].map(|()| ClippedAdamWConfig::new().init().unwrap());
    for _ in 0..3 {
        let y = alone.forward(x.clone(), None).0 + alone.forward(x.clone().flip([1]), None).0.flip([1]);
        let norm = for_alone.step(0.05, &mut alone, loss(y).backward()).unwrap();
        let sums = loss(tied.forward(x.clone(), None).0).backward();
        assert_close::<Gru, 1>(for_tied.step(0.05, &mut tied, sums).unwrap(), norm);
    }
    for (got, want) in zip(weights(&tied), weights(&alone).iter().cycle()) {
        Tolerance::F32.check(&got, want).unwrap();
    }
}

#[test]
fn only_what_the_directions_share_is_tied() {
    let device = Device::flex().autodiff();
    let (shared, own) = (mamba2(&device), mamba2(&device));
    // A clone with other values has the same ids, but is another block.
    let reverse = Pair { first: shared.clone(), second: stirred(own.clone()) };
    let block = Bidirectional::summing(Pair { first: shared, second: own }, reverse);
    let (before, sums) = (weights(&block), gradients(&block));
    let after = weights(&SgdConfig::new().init().step(0.1, block, sums));
    assert!(zip(&before, &after).all(|(before, after)| before != after));
    let parts = Vec::from_iter(after.chunks(after.len() / 4));
    assert!(parts[0] == parts[2] && zip(parts[1], parts[3]).all(|(forward, reverse)| forward != reverse));
}
