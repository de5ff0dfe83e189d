//! The ops against scalar loops that use nothing of Burn's.

use burn::tensor::DType;
use burn_recurrent::ops::HeadMapping;

use super::harness::{Case, Op, Sizes};
use crate::support::{Array, Arrays, Report, Tolerance};

/// `y` and `state` hold the loops' results in the order of their elements.
fn compare(case: Case, y: Vec<f64>, state: Vec<f64>, absolute: f64, relative: f64) {
    let want = Arrays::from([
        ("out.y".into(), Array::new(&case.shape("y"), y)),
        ("out.state".into(), Array::new(&case.shape("state"), state)),
    ]);
    let mut report = Report::default();
    for target in case.op.targets().iter().filter(|target| matches!(target.dtype, DType::F32 | DType::F64)) {
        if let Some(got) = report.attempt(&case, target, || case.run(target)) {
            report.compare(&case, target, &got, &want, |_| Tolerance::Mixed { absolute, relative });
        }
    }
}

#[test]
fn gated_delta_with_cyclic_heads() {
    delta_rule(Op::GatedDelta, 3, HeadMapping::Cyclic, |head| head % 3);
}

#[test]
fn kda_with_grouped_heads() {
    delta_rule(Op::Kda, 70, HeadMapping::Consecutive, |head| head / 2);
}

fn delta_rule(op: Op, time: usize, head_mapping: HeadMapping, key_head: fn(usize) -> usize) {
    const SIZE: usize = 32;
    let sizes = Sizes { batch: 1, time, key_heads: 3, value_heads: 6, key_size: SIZE, value_size: SIZE };
    let case = Case { head_mapping, ..Case::random(op, sizes) };
    let input = |name: &str, at: &[usize]| case.inputs[name].at(at);
    let (mut y, mut state) = (Vec::new(), case.inputs["state"].values.clone());
    for t in 0..sizes.time {
        for (head, memory) in state.chunks_mut(SIZE * SIZE).enumerate() {
            let [q, k] = ["q", "k"].map(|name| {
                let raw: [f64; SIZE] = std::array::from_fn(|i| input(name, &[0, t, key_head(head), i]));
                let norm = (raw.iter().map(|x| x * x).sum::<f64>() + 1e-6).sqrt();
                raw.map(|x| x / norm)
            });
            // Only KDA's gate has an axis of channels.
            let decay = |i| input("g", &[0, t, head, i][..case.shape("g").len()]).exp();
            let (decay, beta): ([f64; SIZE], _) = (std::array::from_fn(decay), input("beta", &[0, t, head]));
            for j in 0..SIZE {
                let recalled: f64 = (0..SIZE).map(|i| decay[i] * memory[i * SIZE + j] * k[i]).sum();
                let change = beta * (input("v", &[0, t, head, j]) - recalled);
                for i in 0..SIZE {
                    memory[i * SIZE + j] = decay[i] * memory[i * SIZE + j] + k[i] * change;
                }
                y.push((0..SIZE).map(|i| memory[i * SIZE + j] * q[i]).sum::<f64>() / (SIZE as f64).sqrt());
            }
        }
    }
    compare(case, y, state, 5e-4, 1e-5);
}

#[test]
fn causal_conv_with_a_carried_prefix() {
    const CHANNELS: usize = 16;
    let case = Case::random(Op::CausalConv, Op::CausalConv.sizes(1, 7).with_head_sizes(4, CHANNELS));
    let (mut y, mut window) = (Vec::new(), case.inputs["state"].values.clone());
    for token in case.inputs["x"].values.chunks(CHANNELS) {
        window.extend(token);
        for channel in 0..CHANNELS {
            let mut sum = case.inputs["bias"].values[channel];
            for tap in 0..4 {
                sum += case.inputs["weight"].at(&[channel, tap]) * window[tap * CHANNELS + channel];
            }
            y.push(sum / (1.0 + (-sum).exp()));
        }
        window.drain(..CHANNELS);
    }
    compare(case, y, window, 1e-5, 0.0);
}

#[test]
fn ssd_with_a_start_state() {
    let sizes = Sizes { batch: 2, time: 4, key_heads: 1, value_heads: 3, key_size: 16, value_size: 8 };
    let case = Case::random(Op::Ssd, sizes);
    let input = |name: &str, at: &[usize]| case.inputs[name].at(at);
    let (mut y, mut state) = (Vec::new(), case.inputs["state"].values.clone());
    for (row, memory) in state.chunks_mut(3 * 8 * 16).enumerate() {
        for t in 0..sizes.time {
            for (index, cells) in memory.chunks_mut(16).enumerate() {
                let (head, channel) = (index / 8, index % 8);
                let (x, dt) = (input("x", &[row, t, head, channel]), input("dt", &[row, t, head]));
                let mut sum = input("D", &[head]) * x;
                for (n, cell) in cells.iter_mut().enumerate() {
                    *cell = (dt * input("A", &[head])).exp() * *cell + dt * x * input("B", &[row, t, 0, n]);
                    sum += *cell * input("C", &[row, t, 0, n]);
                }
                y.push(sum);
            }
        }
    }
    compare(case, y, state, 1e-3, 0.0);
}
