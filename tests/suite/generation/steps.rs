//! The kernels for one token of each sequence.

use burn::tensor::{DType, Device, Tensor};
use burn_recurrent::{
    blocks::{GatedMlpConfig, Precision},
    generation::Prompt,
    ops::{HeadMapping, Path, linears},
};

use super::{gpus, greedy};
use crate::{
    blocks::harness::{randomised, set_weights, weights},
    models::{hybrid, with_random_weights},
    ops::{
        compilation::needs,
        harness::{Case, Op, check_on},
    },
    support::{
        Array, COMPILES_WGSL, GPUS, Layout, Logs, Random, Report, Tolerance, devices, in_fresh_process,
    },
};

/// Without a gradient, a single token takes the step.
fn cases(op: Op) -> Vec<Case> {
    let sizes = op.sizes(3, 1);
    let usual = || Case::random(op, sizes);
    let grouped = || {
        Case::random(op, if op == Op::Wkv7 || op == Op::CausalConv { sizes } else { sizes.with_heads(2, 6) })
    };
    let mut cases = vec![usual(), usual().without(&["state"]), usual().without(&["D", "bias"]), grouped()];
    cases.push(usual().without_options());
    if op == Op::GatedDelta {
        cases.push(
            Case { head_mapping: HeadMapping::Cyclic, scale: Some(-0.7), ..grouped() }.labelled("cyclic"),
        );
    }
    let head_sizes = match op {
        Op::CausalConv => [(2, 1), (3, 5), (4, 386), (16, 64)],
        _ => [(3, 5), (72, 24), (100, 100), (256, 512)],
    };
    cases.extend(
        head_sizes.map(|(keys, values)| Case::random(op, op.sizes(1, 1).with_head_sizes(keys, values))),
    );
    let layouts = [
        Layout::Slice { axis: 3, before: 3, after: 2 },
        Layout::Slice { axis: 3, before: 256, after: 256 },
        Layout::Slice { axis: 0, before: 4, after: 4 },
        Layout::Transpose(0, 1),
        Layout::Transpose(2, 3),
        Layout::Broadcast(0),
    ];
    cases.extend(layouts.map(|layout| usual().with_layout(layout)));
    cases.into_iter().map(|case| case.reading(&[])).collect()
}

#[test]
fn a_step_matches_the_reference() {
    let mut report = Report::default();
    for op in Op::ALL {
        let mut targets = op.all_targets();
        targets.retain(|target| target.path != Path::Reference);
        cases(op).iter().for_each(|case| check_on(case, &targets, &mut report));
    }
}

/// The CPU's step works in place, if it may.
#[test]
fn a_step_leaves_a_shared_state_as_it_was() {
    for op in Op::ALL {
        for target in op.kernels() {
            let case = Case::random(op, op.sizes(2, 1)).reading(&[]);
            let tensors = case.upload(&target);
            case.call(&tensors, Some(target.path)).run().unwrap();
            let state = Array::download(tensors.0["state"].clone());
            assert_eq!(state, case.rounded_for(&target).inputs["state"], "{op} on {target}");
        }
    }
}

/// Sizes below, at and past a strip and a batch of loads, and every remainder of a group of rows.
#[test]
fn products_of_few_rows_match_the_cpu() {
    let mut report = Report::needing(GPUS);
    for (name, device) in gpus() {
        for [batch, width, hidden] in [[1, 1, 7], [2, 16, 256], [7, 257, 33], [16, 40, 530], [17, 40, 24]] {
            let config = GatedMlpConfig::new(width).with_hidden_width(Some(hidden));
            let (block, mut random) = (config.init_with_seed(0, &Device::flex()), Random::new(0));
            let (weights, x) = (randomised(&weights(&block), &mut random), random.normal(&[batch, 1, width]));
            let run = |device: &Device, precision, dtype| {
                let block = set_weights(config.init_with_seed(0, device), &weights, DType::F32);
                let y: Tensor<3> = block.with_precision(precision).forward(x.to_tensor(device, dtype));
                [("y".into(), Array::from_tensor(y))].into()
            };
            for dtype in [DType::F32, DType::F16, DType::BF16]
                .into_iter()
                .filter(|&dtype| device.supports_dtype(dtype))
            {
                let tolerance =
                    if dtype == DType::F32 { Tolerance::OfLargest(1e-5) } else { Tolerance::Rms(0.01) };
                let [got, want] =
                    [&device, &Device::flex()].map(|device| run(device, Precision::Input, dtype));
                report.compare(
                    format!("{batch} × {width} × {hidden}"),
                    format!("{name}/{dtype:?}"),
                    &got,
                    &want,
                    |_| tolerance,
                );
            }
        }
    }
}

/// Each width of strip, several rounds of loads, weights that lie by columns, and f32 weights beside others.
#[test]
fn products_of_few_rows_are_exact_and_ignore_the_other_rows() {
    let sizes = [[4200, 24, 8], [520, 2600, 4], [72, 9000, 16], [300, 41, 3], [1040, 40, 6]];
    for (name, device) in gpus() {
        let halves = [DType::F16, DType::BF16].into_iter().filter(|&dtype| device.supports_dtype(dtype));
        let dtypes = halves.flat_map(|half| [[half, half], [DType::F32, half], [half, DType::F32]]);
        for [x_dtype, dtype] in dtypes.chain([[DType::F32; 2]]) {
            for ([depth, wide, narrow], by_columns) in
                sizes.into_iter().zip([false, false, false, false, true])
            {
                // Each case compiles two kernels.
                if x_dtype != dtype && depth < 1000 {
                    continue;
                }
                let whole = |at: &[usize]| ((at[0] * 31 + at[1] * 17 + at[1] * at[0] / 7) % 5) as f64 - 2.0;
                let weight = |columns: usize, shift: usize| {
                    Array::from_fn(&[depth, columns], |at| whole(&[at[0] + shift, at[1]]))
                };
                let arrays = [weight(wide, 0), weight(wide, 1), weight(narrow, 2), weight(narrow, 3)];
                let weights: [Tensor<2>; 4] = std::array::from_fn(|index| {
                    let dtype = if index < 2 { dtype } else { DType::F32 };
                    let array = &arrays[index];
                    let columns = array.shape[1];
                    if !by_columns {
                        return array.to_tensor(&device, dtype);
                    }
                    let turned =
                        Array::from_fn(&[columns, depth], |at| array.values[at[1] * columns + at[0]]);
                    turned.to_tensor::<2>(&device, dtype).transpose()
                });
                let multiply = |x: &Array| {
                    linears(x.to_tensor(&device, x_dtype), weights.clone()).unwrap().map(Array::from_tensor)
                };
                let label = format!("{depth} × {wide} on {name}, {x_dtype:?} by {dtype:?}");

                // Small whole numbers have one sum in any order.
                let x = Array::from_fn(&[5, 1, depth], |at| whole(&[at[0] + 9, at[2] + at[2] / 11]));
                for (got, weight) in multiply(&x).into_iter().zip(&arrays) {
                    let columns = weight.shape[1];
                    let want = Array::from_fn(&[5, 1, columns], |at| {
                        let term =
                            |term| x.values[at[0] * depth + term] * weight.values[term * columns + at[2]];
                        (0..depth).map(term).sum()
                    });
                    let want = Array::from_tensor(want.to_tensor::<3>(&Device::flex(), x_dtype));
                    assert!(got.values == want.values, "{label}");
                }

                let x = Random::new(0).normal(&[5, 1, depth]);
                let last = Array::from_fn(&[1, 1, depth], |at| x.values[4 * depth + at[2]]);
                for (all, alone) in multiply(&x).into_iter().zip(multiply(&last)) {
                    assert!(all.values.ends_with(&alone.values), "the last row of {label}");
                }
            }
        }
    }
}

fn is_step_shader(shader: &str) -> bool {
    let heading = shader.lines().next().unwrap_or_default();
    ["gather_gated", "gather_low_rank", "advance_state"].iter().any(|name| heading.contains(name))
}

#[test]
fn prompts_take_the_chunked_kernels_and_new_tokens_the_steps() {
    let test = concat!(module_path!(), "::prompts_take_the_chunked_kernels_and_new_tokens_the_steps");
    in_fresh_process(test, || {
        let logs = Logs::capture();
        let steps = |kind: &str| logs.take_containing(&format!("single-step kernel: {kind}")).len();
        for (name, device) in devices() {
            let model = with_random_weights(&hybrid(16, 8), &device, DType::F32);
            let mut generator = greedy(9).start(&model, [Prompt::new([1, 2, 3])]).unwrap();
            generator.next();
            assert_eq!(steps("recurrence"), 0, "the prompt on {name}");

            // The second round would show a kernel that depends on the position.
            for round in 0..2 {
                generator.next();
                let shaders = logs.take_compilations();
                assert!(round == 0 || shaders.is_empty(), "{name} compiled {shaders:?}");
                let count = shaders.iter().filter(|shader| is_step_shader(shader)).count();
                // Two for each recurrence.
                assert_eq!(count, if name == "wgpu" && round == 0 { 6 } else { 0 }, "on {name}");
                for shader in shaders.iter().filter(|shader| COMPILES_WGSL && is_step_shader(shader)) {
                    let (buffers, threads, shared_bytes) = needs(shader);
                    assert!(buffers <= 8 && threads <= 256 && shared_bytes <= 16 << 10, "{shader}");
                }
            }
            // A GPU's convolution is one launch as it is, and the CPU has products of its own for few rows.
            // The six blocks have 2, 10, 2, 2, 11 and 2 sets of weights that share an input, and then comes the head.
            let [convolutions, products] = if name == "cpu" { [2, 0] } else { [0, 30] };
            for (kind, count) in [("recurrence", 4), ("convolution", convolutions), ("product", products)] {
                generator.next();
                assert_eq!(steps(kind), count, "{kind} on {name}");
            }
        }
        String::new()
    });
}
