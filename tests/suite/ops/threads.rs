//! The CPU path gives the same bits on any number of threads.

use burn_recurrent::{Documents, ops::Path};
use rayon::ThreadPoolBuilder;

use super::harness::{Case, Op};
use crate::support::{Report, Tolerance};

test_each_op!(any_thread_count);

fn any_thread_count(op: Op) {
    // Heads that share keys, and documents of several tasks, leave sums whose order could vary.
    let key_heads = if op == Op::Wkv7 { 4 } else { 1 };
    let documents = Documents::from_lengths(&[270, 0, 1, 29]).unwrap();
    let case = Case::seeded(op, op.sizes(1, 300).with_heads(key_heads, 4), Some(documents), 0);
    let mut report = Report::default();
    for target in op.kernels().iter().filter(|target| target.path == Path::Cpu) {
        let [alone, together] = [1, 5].map(|threads| {
            let pool = ThreadPoolBuilder::new().num_threads(threads).build().unwrap();
            pool.install(|| case.run(target)).unwrap()
        });
        report.compare(&case, target, &together, &alone, |_| Tolerance::Identical);
    }
}
