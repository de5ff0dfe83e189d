//! Whether what was timed is also right.

use std::{cmp::max_by, collections::BTreeMap, iter::zip};

use anyhow::Result;
use burn::tensor::{DType, TensorData, bf16, f16};
use rayon::prelude::*;
use serde::Serialize;

use crate::workload::{Workload, read};

#[derive(Serialize)]
pub struct Checks {
    not_bit_identical: Vec<&'static str>,
    finite: bool,
    rel_rms_error: BTreeMap<&'static str, f64>,
}

impl Checks {
    /// Repeats the `timed` workload, and compares the `short` one with f64.
    pub fn new(timed: &Workload, short: &Workload) -> Result<Self> {
        let mut checks = Self { not_bit_identical: Vec::new(), finite: true, rel_rms_error: BTreeMap::new() };
        let [first, second, third] = [(); 3].map(|()| timed.forward_backward());
        for ((name, first), ((_, second), (_, third))) in zip(first, zip(second, third)) {
            let first = read(first)?;
            checks.finite &= is_finite(&first);
            if read(second)?.as_bytes() != first.as_bytes() || read(third)?.as_bytes() != first.as_bytes() {
                checks.not_bit_identical.push(name);
            }
        }
        checks.not_bit_identical.dedup();
        for ((name, found), (_, exact)) in zip(short.forward_backward(), short.in_f64()?.forward_backward()) {
            let error = relative_rms_error(&read(found)?, &read(exact)?);
            // A block's weights share a name. Unlike `max`, this keeps a NaN.
            let worst = checks.rel_rms_error.entry(name).or_default();
            *worst = max_by(*worst, format!("{error:.2e}").parse()?, f64::total_cmp);
        }
        Ok(checks)
    }
}

fn is_finite(data: &TensorData) -> bool {
    fn all<T: bytemuck::Pod + Sync>(data: &TensorData, test: impl Fn(T) -> bool + Sync) -> bool {
        bytemuck::cast_slice(data.as_bytes()).par_iter().all(|&x| test(x))
    }
    match data.dtype() {
        DType::BF16 => all(data, bf16::is_finite),
        DType::F16 => all(data, f16::is_finite),
        _ => all(data, f32::is_finite),
    }
}

fn relative_rms_error(found: &TensorData, exact: &TensorData) -> f64 {
    let (error, size) = zip(found.iter::<f64>(), exact.iter::<f64>())
        .fold((0.0, 0.0), |(error, size), (x, y)| (error + (x - y).powi(2), size + y * y));
    (error / size).sqrt()
}
