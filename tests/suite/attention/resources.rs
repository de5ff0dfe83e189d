//! Memory, copies and compilations, each in a process of its own.

use burn::{
    module::Module,
    tensor::{Device, Tensor},
};
use burn_recurrent::{blocks::GatedAttentionConfig, ops::Path};

use super::{
    harness::{Case, kernels, packed, rows},
    stack::{config, ids},
};
use crate::{
    ops::compilation::needs,
    support::{COMPILES_WGSL, Logs, Target, backward, devices, in_fresh_process},
};

/// A forward and a backward of one head. `between` is called between them.
fn train(device: &Device, path: Option<Path>, time: usize, between: impl FnOnce()) {
    let block = GatedAttentionConfig::new(8).with_head_size(8).init(&device.clone().autodiff());
    let x = Tensor::<3>::ones([1, time, 8], device);
    let (y, _) = block.with_path(path).forward(x.clone(), None);
    between();
    backward(vec![(y.into_dispatch(), x.into_dispatch())]);
}

#[test]
#[cfg(target_os = "linux")]
fn the_peak_memory_of_training_grows_linearly() {
    in_fresh_process(concat!(module_path!(), "::the_peak_memory_of_training_grows_linearly"), || {
        let peak = || {
            let status = std::fs::read_to_string("/proc/self/status").unwrap();
            let line = status.lines().find_map(|line| line.strip_prefix("VmHWM:")?.strip_suffix("kB"));
            1024 * line.unwrap().trim().parse::<usize>().unwrap()
        };
        let bytes_per_token = |path, time| {
            train(&Device::flex(), Some(path), 256, || ());
            let before = peak();
            train(&Device::flex(), Some(path), time, || ());
            (peak() - before) / time
        };
        // A token's scores alone would take 32,768 and 8,192 bytes.
        let (kernel, reference) = (bytes_per_token(Path::Cpu, 8192), bytes_per_token(Path::Reference, 2048));
        println!("MARGIN bytes for each token: {kernel}, and {reference} on the reference path");
        assert!(kernel < 2048 && reference > 8192, "{kernel} and {reference} bytes");
        String::new()
    });
}

#[test]
fn what_a_gpu_keeps_for_the_backward_grows_linearly() {
    in_fresh_process(concat!(module_path!(), "::what_a_gpu_keeps_for_the_backward_grows_linearly"), || {
        for Target { device, path, .. } in
            kernels().iter().filter(|target| target.is_gpu() && !target.is_half())
        {
            let in_use = || {
                device.sync().unwrap();
                device.memory_pool_usage().expect("a GPU has a pool").bytes_in_use
            };
            let [_, short, long] = [64, 256, 1024].map(|time| {
                let (before, mut kept) = (in_use(), 0);
                train(device, Some(*path), time, || kept = in_use() - before);
                kept
            });
            assert!(short < long && long <= 4 * short, "{short} and {long} bytes on the {path} path");
        }
        String::new()
    });
}

#[test]
fn generating_copies_the_cache_only_as_it_outgrows_its_room() {
    in_fresh_process(
        concat!(module_path!(), "::generating_copies_the_cache_only_as_it_outgrows_its_room"),
        || {
            let logs = Logs::capture();
            for (name, device) in devices() {
                let mut config = config();
                config.blocks.truncate(1);
                let model = config.init_with_seed(0, &device.clone().autodiff()).valid();
                let mut state = model.forward(ids([2, 100], 0, &device), None).1;
                for step in 0..40 {
                    state = model.forward(ids([2, 1], step, &device), Some(state)).1;
                }
                device.sync().unwrap();
                // The keys and the values each move at 101 tokens, and at 127.
                assert_eq!(logs.take_containing("copied").len(), 4, "on {name}");
            }
            String::new()
        },
    );
}

#[test]
fn a_new_length_compiles_nothing_and_the_portable_kernels_keep_to_the_baseline() {
    let test = "::a_new_length_compiles_nothing_and_the_portable_kernels_keep_to_the_baseline";
    in_fresh_process(&format!("{}{test}", module_path!()), || {
        let logs = Logs::capture();
        for target in kernels().into_iter().filter(Target::is_gpu) {
            // Only the portable kernels have a baseline to keep to.
            let heads = [2, 1, if target.is_chunked() { 16 } else { 256 }];
            let run =
                |documents, cached: &[usize]| Case::seeded(documents, heads, cached).run(&target).unwrap();
            logs.take_compilations();
            run(rows(1, 2), &[]);
            run(rows(2, 1), &[3, 1]);
            let shaders = logs.take_compilations();
            assert!(shaders.len() >= 4, "the log misses the kernels on {target}");
            for shader in shaders
                .iter()
                .filter(|_| COMPILES_WGSL && target.device_name == "wgpu" && !target.is_chunked())
            {
                let needs @ (buffers, threads, shared_bytes) = needs(shader);
                assert!(
                    buffers <= 8 && threads <= 256 && shared_bytes <= 16 << 10,
                    "{needs:?} in {shader:.80}"
                );
            }
            for time in [1, 3, 16, 65] {
                run(rows(3, time), &[]);
                run(packed(&[time, 0, 1]), &[200 + time, 2, 0]);
                run(rows(1, 1), &[100 * time]);
                assert!(logs.take_compilations().is_empty(), "{target} compiled for length {time}");
            }
        }
        String::new()
    });
}
