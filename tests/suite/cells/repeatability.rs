//! What must not change a bit, and what the GPU paths compile.

use burn_recurrent::{
    Documents,
    ops::{Cell, Path},
};
use rayon::ThreadPoolBuilder;

use super::case::{CELLS, Case, is_exact, kernels, rows};
use crate::{
    ops::compilation::needs,
    support::{Arrays, Logs, Report, Target, Tolerance, in_fresh_process},
};

#[test]
fn runs_over_memory_full_of_nans() {
    let mut report = Report::default();
    for cell in CELLS {
        let case = Case::random(cell, [2, 12], Documents::from_padded_lengths(&[20, 0, 5], 20).unwrap());
        for target in kernels() {
            let first = case.run(&target).unwrap();
            for run in 1..3 {
                let _kept = target.spoil_memory(run).unwrap();
                report.compare(&case, &target, &case.run(&target).unwrap(), &first, |_| Tolerance::Identical);
            }
        }
    }
}

#[test]
fn any_thread_count() {
    let mut report = Report::default();
    for cell in CELLS {
        let case =
            Case::random(cell, [2, 40], Documents::from_lengths(&[9, 0, 1, 30, 4, 4, 7, 2, 11, 3]).unwrap());
        for target in kernels().iter().filter(|target| target.path == Path::Cpu) {
            let [alone, together] = [1, 7].map(|threads| {
                let pool = ThreadPoolBuilder::new().num_threads(threads).build().unwrap();
                pool.install(|| case.run(target)).unwrap()
            });
            report.compare(&case, target, &together, &alone, |_| Tolerance::Identical);
        }
    }
}

/// At the larger size, the first two documents share a GPU's cube.
#[test]
fn documents_do_not_leak() {
    let own = |results: Arrays| -> Arrays {
        let tokens = ["out.y", "grad.x"].map(|name| (name.into(), results[name].slice(1, 3..5)));
        let states = ["out.state", "grad.state"].map(|name| (name.into(), results[name].slice(0, 1..2)));
        tokens.into_iter().chain(states).collect()
    };
    let mut report = Report::default();
    for (cell, size) in CELLS.map(|cell| (cell, 12)).into_iter().chain([(Cell::GruResetBefore, 200)]) {
        let case = Case::random(cell, [2, size], Documents::from_lengths(&[3, 2, 1]).unwrap());
        let changed = case.clone().with_other_tokens(&[3..4, 4..5], f64::NAN);
        for target in kernels() {
            let [got, want] = [&changed, &case].map(|case| own(case.run(&target).unwrap()));
            report.compare(&case, &target, &got, &want, |_| Tolerance::Identical);
        }
    }
}

/// Past 65,535 cubes, a grid has a second axis.
#[test]
fn a_batch_past_a_grids_limit() {
    let (batch, mut report) = (33_000, Report::default());
    let case = Case::random(Cell::Tanh, [2, 1], rows(batch, 1));
    let want = case.oracle(&Target::oracle());
    for target in kernels().iter().filter(|target| is_exact(target)) {
        report.compare(&case, target, &case.run(target).unwrap(), &want, |_| Tolerance::F32);
    }
}

#[test]
fn a_new_length_compiles_nothing() {
    in_fresh_process(concat!(module_path!(), "::a_new_length_compiles_nothing"), || {
        let logs = Logs::capture();
        for target in kernels().into_iter().filter(Target::is_gpu) {
            let run = |documents| drop(Case::random(Cell::Gru, [2, 8], documents).run(&target).unwrap());
            let padded = |time| Documents::from_padded_lengths(&[time / 2, time], time).unwrap();
            [rows(2, 8), padded(8)].into_iter().for_each(run);
            assert!(logs.take_compilations().len() >= 2, "the log misses the kernels on {target}");
            for time in 1..=40 {
                run(if time % 3 == 0 { padded(time) } else { rows(time % 5 + 1, time) });
                assert_eq!(
                    logs.take_compilations().len(),
                    0,
                    "kernels compiled for length {time} on {target}"
                );
            }
        }
        String::new()
    });
}

/// Real adapters allow more than the baseline, so this reads what the shaders ask for.
#[test]
#[cfg_attr(any(feature = "vulkan", feature = "metal"), ignore = "reads WGSL")]
fn portable_kernels_keep_to_the_webgpu_baseline() {
    in_fresh_process(concat!(module_path!(), "::portable_kernels_keep_to_the_webgpu_baseline"), || {
        let logs = Logs::capture();
        for target in kernels().iter().filter(|target| target.device_name == "wgpu" && !target.is_chunked()) {
            // The benchmark's size, the least that does not fit in shared memory, and one that would just fill it.
            for (cell, size) in [(Cell::Gru, 256), (Cell::GruResetBefore, 257), (Cell::GruResetBefore, 512)] {
                let case = Case::random(cell, [1, size], Documents::from_lengths(&[1, 1]).unwrap());
                case.run(target).unwrap();
                let shaders = logs.take_compilations();
                assert!(!shaders.is_empty(), "the log misses the kernels of {case}");
                for needs @ (buffers, threads, shared_bytes) in shaders.iter().map(|shader| needs(shader)) {
                    let fits = (1..=8).contains(&buffers) && threads <= 256 && shared_bytes <= 16 << 10;
                    assert!(fits, "{case} needs (buffers, threads, bytes) = {needs:?}");
                }
            }
        }
        String::new()
    });
}
