//! Runs repeat bit for bit, whatever else the device has done or is doing.

use std::{
    hash::{DefaultHasher, Hash, Hasher},
    thread,
};

use burn_recurrent::{Documents, ops::Path};

use super::harness::{Case, Op};
use crate::support::{Arrays, Report, Target, Tolerance, in_fresh_process};

test_each_op!(five_runs);

fn five_runs(op: Op) {
    let heads = if op == Op::Wkv7 { (2, 2) } else { (1, 4) };
    let documents = Documents::from_padded_lengths(&[130, 0, 5], 130).unwrap();
    let mut cases = vec![Case::seeded(op, op.sizes(3, 130).with_heads(heads.0, heads.1), Some(documents), 0)];
    if op == Op::GatedDelta {
        cases.push(Case::random(op, op.sizes(1, 64).with_heads(4, 8).with_head_sizes(128, 128)));
    }
    let mut report = Report::default();
    for case in &cases {
        for target in op.kernels() {
            let Some(first) = report.attempt(case, &target, || case.run(&target)) else { continue };
            for run in 1..5 {
                let again = report.attempt(case, &target, || run_amid_noise(case, &target, run));
                again.inspect(|again| report.compare(case, &target, again, &first, |_| Tolerance::Identical));
            }
        }
    }
}

/// Runs with NaNs in the memory that the allocator hands out, with other launches queued ahead,
/// and with more on another thread's stream.
fn run_amid_noise(case: &Case, target: &Target, run: usize) -> Result<Arrays, String> {
    let _kept = target.spoil_memory(run)?;

    let other = Case::random(case.op, case.op.sizes(1, 20 * run));
    thread::scope(|scope| {
        let elsewhere = scope.spawn(|| other.run(target));
        let _unread = other.call(&other.upload(target), Some(target.path)).run();
        let results = case.run(target);
        elsewhere.join().expect("the other thread ends well").and(results)
    })
}

/// Eight heads that share one group, so that their gradients have to be added up in some order.
#[test]
fn across_processes() {
    let digests = || {
        let mut lines = String::new();
        for op in Op::ALL {
            let heads = if op == Op::Wkv7 { 8 } else { 1 };
            let sizes = op.sizes(8, 1024).with_heads(heads, 8);
            let case = Case::random(op, sizes.with_head_sizes(sizes.key_size.min(8), 8));
            // The emulation is too slow for this many tokens, and shares its sums with the real kernels.
            for target in op.kernels().iter().filter(|target| target.path != Path::EmulatedTensorCore) {
                for (name, array) in case.run(target).unwrap() {
                    assert!(array.values.iter().all(|x| x.is_finite()), "{case} on {target}: {name}");
                    let mut hasher = DefaultHasher::new();
                    array.values.iter().for_each(|x| x.to_bits().hash(&mut hasher));
                    lines += &format!("{op} on {target}: {name} {:x}\n", hasher.finish());
                }
            }
        }
        lines
    };
    let Some(theirs) = in_fresh_process(concat!(module_path!(), "::across_processes"), digests) else {
        return;
    };
    let ours = digests();
    let different: Vec<_> = ours.lines().filter(|line| !theirs.contains(line)).collect();
    assert!(different.is_empty(), "these differ in a fresh process: {different:#?}");
}
