//! Batches with a row and a head for each cube that the device can run, where RWKV-7's passes are fused.

use burn_recurrent::{Documents, ops::Path};

use super::harness::{Case, Op, Sizes, check_on};
use crate::support::{GPUS, Report};

const ROWS: usize = 4;

/// Gives `case` sizes that fill Hopper's 264 cubes, or the emulation's 32.
fn check_full(time: usize, case: impl Fn(Sizes) -> Case) {
    let mut report = Report::needing(GPUS);
    for (path, heads) in [(Path::TensorCore, 64), (Path::EmulatedTensorCore, 8)] {
        let mut targets = Op::Wkv7.all_targets();
        targets.retain(|target| target.path == path);
        if !targets.is_empty() {
            check_on(&case(Op::Wkv7.sizes(ROWS, time).with_heads(heads, heads)), &targets, &mut report);
        }
    }
}

#[test]
fn wkv7_with_whole_heads() {
    check_full(67, |sizes| Case::random(Op::Wkv7, sizes));
}

/// The long row is cut into pieces, and its start state outlasts them.
#[test]
fn wkv7_with_uneven_rows() {
    check_full(770, |sizes| {
        let documents = Documents::from_padded_lengths(&[770, 0, 70, 3], sizes.time).unwrap();
        let mut case = Case::seeded(Op::Wkv7, sizes.with_head_sizes(16, 8), Some(documents), 0);
        let old = case.inputs.clone();
        for (name, factor) in [("w", 0.004), ("b", 0.02)] {
            case.set(name, |at| factor * old[name].at(at));
        }
        case
    });
}
