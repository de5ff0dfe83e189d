//! The ops against scalar loops that use nothing of Burn's.

use std::f64::consts::{PI, TAU};

use burn::tensor::DType;
use burn_recurrent::ops::HeadMapping;

use super::harness::{Case, Op, Sizes};
use crate::support::{Array, Arrays, Report, Tolerance};

/// `results` holds the elements of each of [`Op::outputs`], in order.
fn compare<const N: usize>(case: Case, results: [Vec<f64>; N], absolute: f64, relative: f64) {
    assert_eq!(N, case.op.outputs().len());
    let named = |(name, values)| (format!("out.{name}"), Array::new(&case.shape(name), values));
    let want: Arrays = case.op.outputs().into_iter().zip(results).map(named).collect();
    let mut report = Report::default();
    for target in case.op.targets().iter().filter(|target| matches!(target.dtype, DType::F32 | DType::F64)) {
        if let Some(got) = report.attempt(&case, target, || case.run(target)) {
            report.compare(&case, target, &got, &want, |_| Tolerance::Mixed { absolute, relative });
        }
    }
}

#[test]
fn wkv7_with_a_start_state() {
    const KEYS: usize = 16;
    const VALUES: usize = 8;
    let case = Case::random(Op::Wkv7, Op::Wkv7.sizes(1, 70).with_head_sizes(KEYS, VALUES));
    let (mut y, mut state) = (Vec::new(), case.inputs["state"].values.clone());
    for t in 0..case.sizes.time {
        for (head, memory) in state.chunks_mut(KEYS * VALUES).enumerate() {
            let input = |name: &str, channel| case.inputs[name].at(&[0, t, head, channel]);
            for j in 0..VALUES {
                let recalled: f64 = (0..KEYS).map(|i| memory[i * VALUES + j] * input("a", i)).sum();
                for i in 0..KEYS {
                    let cell = &mut memory[i * VALUES + j];
                    *cell = input("w", i).exp() * *cell
                        + input("b", i) * recalled
                        + input("k", i) * input("v", j);
                }
                y.push((0..KEYS).map(|i| memory[i * VALUES + j] * input("r", i)).sum());
            }
        }
    }
    compare(case, [y, state], 5e-4, 1e-5);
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
    compare(case, [y, state], 5e-4, 1e-5);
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
    compare(case, [y, window], 1e-5, 0.0);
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
    compare(case, [y, state], 1e-3, 0.0);
}

/// Three angles turn six of the sixteen channels.
#[test]
fn mamba3_with_grouped_heads_and_a_start_state() {
    const HEADS: usize = 4;
    const KEYS: usize = 16;
    const VALUES: usize = 8;
    const ANGLES: usize = 3;
    let sizes = Op::Mamba3.sizes(2, 70).with_heads(2, HEADS).with_head_sizes(KEYS, VALUES);
    let mut case = Case { angles: ANGLES, ..Case::random(Op::Mamba3, sizes).reading(&[]) };
    for name in ["theta", "angle_state"] {
        case.inputs.insert(name.into(), case.inputs[name].resized(&case.shape(name)));
    }
    let input = |name: &str, at: &[usize]| case.inputs[name].at(at);
    let [mut state, mut angles, mut keys, mut values] =
        ["state", "angle_state", "key_state", "value_state"].map(|name| case.inputs[name].values.clone());
    let mut y = Vec::new();
    for (row, t) in (0..sizes.batch).flat_map(|row| (0..sizes.time).map(move |t| (row, t))) {
        for head in 0..HEADS {
            let place = row * HEADS + head;
            let [g, dt, trap] = ["g", "dt", "trap"].map(|name| input(name, &[row, t, head]));
            let angles = &mut angles[place * ANGLES..][..ANGLES];
            for (i, angle) in angles.iter_mut().enumerate() {
                *angle = (*angle + PI * input("theta", &[row, t, i]).tanh() * dt).rem_euclid(TAU);
            }
            let [k, q] = [["B", "B_bias"], ["C", "C_bias"]].map(|[name, bias]| {
                let mut vector: [f64; KEYS] =
                    std::array::from_fn(|n| input(name, &[row, t, head / 2, n]) + input(bias, &[head, n]));
                for (pair, angle) in vector.chunks_mut(2).zip(&*angles) {
                    let (sin, cos) = angle.sin_cos();
                    (pair[0], pair[1]) = (pair[0] * cos - pair[1] * sin, pair[0] * sin + pair[1] * cos);
                }
                vector
            });
            let (lambda, last_k) = (1.0 / (1.0 + (-trap).exp()), &mut keys[place * KEYS..][..KEYS]);
            for channel in 0..VALUES {
                let (x, last_x) =
                    (input("x", &[row, t, head, channel]), &mut values[place * VALUES + channel]);
                let mut sum = input("D", &[head]) * x;
                for (n, cell) in state[(place * VALUES + channel) * KEYS..][..KEYS].iter_mut().enumerate() {
                    *cell = g.exp() * (*cell + (1.0 - lambda) * dt * *last_x * last_k[n])
                        + lambda * dt * x * k[n];
                    sum += *cell * q[n];
                }
                y.push(sum);
                *last_x = x;
            }
            last_k.copy_from_slice(&k);
        }
    }
    compare(case, [y, state, angles, keys, values], 5e-4, 1e-5);
}
