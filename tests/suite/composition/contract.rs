//! The public check of the contract passes the blocks that keep it, and names each clause that one breaks.

use std::{any::type_name, collections::BTreeSet};

use burn::{
    module::Module,
    tensor::{DType, Device, Tensor},
};
use burn_recurrent::{
    Documents, Error,
    blocks::{Bidirectional, Block, Gru, GruConfig, LearnedStart, State},
    check::{ContractCheck, Report},
};

use super::{
    WIDTH, for_each_block, input, mamba2, stirred,
    users_blocks::{Decay, Flaw, Pair, Residual},
};
use crate::support::devices;

fn clauses<'a>(names: impl Iterator<Item = &'a str>) -> Vec<&'a str> {
    Vec::from_iter(BTreeSet::from_iter(names.filter_map(|name| name.split('.').next())))
}

fn run<B: Block>(block: &B, dims: [usize; 2], dtype: DType) -> Report {
    ContractCheck::new().run(block, input(dims, &block.devices()[0]).cast(dtype)).unwrap()
}

#[test]
fn every_block_keeps_it() {
    fn check<B: Block>(block: B) {
        for (dims, dtype) in [([1, 4], DType::F64), ([4, 7], DType::F32)] {
            let report = run(&block, dims, dtype);
            assert!(report.passed(), "{} in {dtype:?}: {report}", type_name::<B>());
            assert_eq!(clauses(report.errors().map(|(name, _)| name)).len(), 5);
        }
    }
    let device = Device::flex();
    for_each_block!(&device, check);
    check(Decay::new(Flaw::None));
    check(LearnedStart::new(Pair { first: mamba2(&device), second: Decay::new(Flaw::None) }, WIDTH).unwrap());
    check(Pair { first: LearnedStart::new(mamba2(&device), WIDTH).unwrap(), second: Decay::new(Flaw::None) });
}

#[test]
fn it_runs_on_every_device() {
    for (name, device) in devices() {
        let report = run(&GruConfig::new(WIDTH, WIDTH).init_with_seed(1, &device), [2, 4], DType::F32);
        assert!(report.passed(), "on {name}: {report}");
    }
}

#[test]
fn two_directions_keep_all_of_it_but_the_pieces() {
    let device = Device::flex();
    let learned = LearnedStart::new(mamba2(&device), WIDTH).unwrap();
    for report in [
        run(&Bidirectional::concatenating(learned.clone(), stirred(learned)), [2, 5], DType::F64),
        run(&GruConfig::new(WIDTH, 3).with_bidirectional(true).init(&device), [2, 5], DType::F64),
        ContractCheck::new()
            .without_pieces()
            .run(&Decay::new(Flaw::DetachesState), input([2, 5], &device))
            .unwrap(),
    ] {
        assert!(report.passed(), "{report}");
        assert_eq!(clauses(report.errors().map(|(name, _)| name)), ["documents", "padding", "reset", "rows"]);
    }
}

#[test]
fn each_broken_clause_is_named() {
    for (flaw, broken, tensor) in [
        (Flaw::IgnoresState, &["pieces"][..], "pieces.y"),
        (Flaw::DetachesState, &["pieces"], "pieces.grad.x"),
        (Flaw::LeaksForward, &["documents"], "documents.y"),
        (Flaw::SharesStartState, &["documents"], "documents.next"),
        (Flaw::DividesByLength, &["documents"], "documents.next"),
        (Flaw::MixesRows, &["documents", "padding", "pieces", "reset", "rows"], "rows.y"),
        (Flaw::DecaysOverPadding, &["padding"], "padding.next"),
        (Flaw::MultipliesPadding, &["padding"], "padding.grad.scale"),
        (Flaw::OutputsAtPadding, &["padding"], "padding.y"),
        (Flaw::StartsFromOnes, &["reset"], "reset.y"),
    ] {
        for (dims, dtype) in [([1, 4], DType::F64), ([3, 6], DType::F32)] {
            let report = run(&Decay::new(flaw), dims, dtype);
            assert_eq!(clauses(report.failures()), broken, "{flaw:?} in {dtype:?}: {report}");
            assert!(report.failures().any(|name| name == tensor), "{flaw:?} in {dtype:?}: {report}");
        }
    }
}

#[test]
fn a_norm_that_reads_the_padding_is_named() {
    let report = run(&Residual::new(mamba2(&Device::flex())), [2, 5], DType::F64);
    assert_eq!(clauses(report.failures()), ["padding"], "{report}");
    assert!(report.failures().any(|name| name == "padding.grad.norm.gamma"), "{report}");
    assert!(!report.failures().any(|name| name.contains("grad.block")), "{report}");
}

#[test]
fn a_wrapper_that_loses_the_resets_of_a_learned_start_is_named() {
    #[derive(Module, Debug)]
    struct Rebuilding {
        block: LearnedStart<Gru>,
    }

    impl Block for Rebuilding {
        fn try_forward(
            &self,
            x: Tensor<3>,
            documents: Option<&Documents>,
            state: Option<State>,
        ) -> Result<(Tensor<3>, State), Error> {
            let state = state.map(|state| State::default().with_hidden(state.hidden().cloned()));
            self.block.try_forward(x, documents, state)
        }
    }

    let block = LearnedStart::new(GruConfig::new(WIDTH, 3).init(&Device::flex()), WIDTH).unwrap();
    let report = run(&Rebuilding { block }, [2, 5], DType::F64);
    assert_eq!(clauses(report.failures()), ["reset"], "{report}");
}

#[test]
fn too_few_tokens_and_bad_settings_are_refused() {
    let (block, x) = (Decay::new(Flaw::None), |time| input([2, time], &Device::flex()));
    for (result, message) in [
        (ContractCheck::new().run(&block, x(3)), "needs a row of at least 4 tokens"),
        (ContractCheck::new().with_weight_noise(-1.0).run(&block, x(4)), "`weight_noise` is -1"),
    ] {
        let error = result.unwrap_err().to_string();
        assert!(error.contains(message), "{error}");
    }
}
