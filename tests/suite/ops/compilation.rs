//! What the GPU paths compile, as CubeCL logs it.

use burn_recurrent::{Documents, ops::Path};

use super::harness::{Case, Op};
use crate::support::{Logs, Target, in_fresh_process};

#[cfg(not(any(feature = "vulkan", feature = "metal")))]
test_each_op!(a_new_length_compiles_nothing, portable_kernels_keep_to_the_webgpu_baseline);
#[cfg(any(feature = "vulkan", feature = "metal"))]
test_each_op!(a_new_length_compiles_nothing);

fn a_new_length_compiles_nothing(op: Op) {
    in_fresh_process(&format!("{}::{op}::a_new_length_compiles_nothing", module_path!()), || {
        let logs = Logs::capture();
        for target in op.kernels().into_iter().filter(Target::is_gpu) {
            let run = |documents: Documents| {
                let [batch, time] = documents.dims();
                let sizes = op.sizes(batch, time).with_heads(1, 1);
                let sizes = sizes.with_head_sizes(sizes.key_size.min(8), 8);
                Case::seeded(op, sizes, Some(documents), 0).run(&target).unwrap();
            };
            let rows = |batch, time| Documents::from_padded_lengths(&vec![time; batch], time).unwrap();
            let packed = |lengths: [usize; 2]| Documents::from_lengths(&lengths).unwrap();

            logs.take_compilations();
            [rows(2, 256), packed([100, 156])].into_iter().for_each(run);
            assert!(logs.take_compilations().len() >= 2, "the log misses the kernels of {op} on {target}");
            // The emulation is slow, and is planned by the same code as the real kernels.
            let stride = if target.path == Path::EmulatedTensorCore { 19 } else { 1 };
            let mut burns_own = 0;
            for time in (1..=200).step_by(stride) {
                run(if time % 3 == 0 { packed([time / 3, time - time / 3]) } else { rows(time % 3, time) });
                let mut compiled: Vec<_> =
                    logs.take_compilations().iter().map(|log| first_line(log)).collect();
                if op == Op::Mamba3 {
                    // Burn adds up some of its gradients, with a kernel for each width of vector that divides their size.
                    // CUDA's log names no kernel, so there only their number is checked.
                    let may_be_burns = |name: &mut String| {
                        target.device_name == "cuda"
                            || name.contains("kernel_binop")
                            || name.contains("elemwise_fuse")
                    };
                    burns_own += compiled.extract_if(.., may_be_burns).count();
                    assert!(burns_own <= 16, "Burn goes on compiling for {op} on {target}");
                }
                assert!(compiled.is_empty(), "{op} on {target} compiled for length {time}: {compiled:?}");
            }
        }
        String::new()
    });
}

fn first_line(log: &str) -> String {
    log.lines().next().unwrap_or_default().into()
}

/// Real adapters allow more than the baseline, so this reads what the shaders ask for.
#[cfg(not(any(feature = "vulkan", feature = "metal")))]
fn portable_kernels_keep_to_the_webgpu_baseline(op: Op) {
    let mut targets = op.kernels();
    targets.retain(|target| target.device_name == "wgpu" && target.path == Path::Portable);
    in_fresh_process(
        &format!("{}::{op}::portable_kernels_keep_to_the_webgpu_baseline", module_path!()),
        || {
            let logs = Logs::capture();
            let head_sizes = match op {
                Op::CausalConv => [(4, 128), (16, 256)],
                // One set of kernels serves all of its large states.
                Op::Ssd => [(256, 4), (256, 512)],
                _ => [(128, 128), (256, 512)],
            };
            for target in &targets {
                for (key_size, value_size) in head_sizes {
                    let sizes = op.sizes(1, 3).with_head_sizes(key_size, value_size);
                    let case = Case::seeded(op, sizes, Documents::from_lengths(&[1, 2]).ok(), 0);
                    case.run(target).unwrap();
                    let shaders = logs.take_compilations();
                    assert!(!shaders.is_empty(), "the log misses the kernels of {case}");
                    for shader in shaders {
                        let needs @ (buffers, threads, shared_bytes) = needs(&shader);
                        // A formula takes the reference path on an adapter that cannot bind its buffers.
                        let most_buffers =
                            if first_line(&shader).contains("`formula_") { usize::MAX } else { 8 };
                        let fits = (1..=most_buffers).contains(&buffers)
                            && threads <= 256
                            && shared_bytes <= 16 << 10;
                        assert!(
                            fits,
                            "{case}: {} needs (buffers, threads, bytes) = {needs:?}",
                            first_line(&shader)
                        );
                    }
                }
            }
            String::new()
        },
    );
}

/// A WGSL shader's storage buffers, threads and bytes of shared memory.
pub fn needs(shader: &str) -> (usize, usize, usize) {
    let after =
        |start, end| shader.split(start).skip(1).map(move |rest: &str| rest.split(end).next().unwrap());
    let threads = after("@workgroup_size(", ')').next().expect("a shader has a workgroup size");
    let threads = threads.split(',').map(|count| count.trim().parse::<usize>().expect("a count of threads"));
    let shared =
        after("var<workgroup>", ';').map(|variable| size_of_type(variable.split(':').nth(1).unwrap()));
    (after("var<storage", ';').count(), threads.product(), shared.sum())
}

/// The bytes of a type such as `array<vec4<f32>, 64>`.
fn size_of_type(wgsl: &str) -> usize {
    let factor = |word: &str| match word {
        "" | "array" => 1,
        "vec2" | "f16" => 2,
        "vec3" | "vec4" | "f32" | "u32" | "i32" => 4,
        _ => word.trim_end_matches('u').parse().unwrap_or_else(|_| panic!("`{word}` in the type `{wgsl}`")),
    };
    wgsl.split(|c: char| !c.is_alphanumeric()).map(factor).product()
}
