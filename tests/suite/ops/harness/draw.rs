//! Random cases, distributed as the benchmark's inputs are.

use std::f64::consts::PI;

use burn::tensor::DType;
use burn_recurrent::Documents;

use super::{Case, Op, Sizes};
use crate::support::{Array, Random};

/// The least log-decay that an RWKV-7 layer produces, `-exp(-0.5)`.
const RWKV_MIN_LOG_DECAY: f64 = -0.606_531;

impl Case {
    /// A case with every optional input, both cotangents, and the options that the blocks use.
    pub fn random(op: Op, sizes: Sizes) -> Self {
        Self::seeded(op, sizes, None, sizes.time as u64)
    }

    /// A [`random`](Self::random) case over these documents, with the op's usual heads.
    pub fn packed(op: Op, documents: Documents) -> Self {
        let [batch, time] = documents.dims();
        Self::seeded(op, op.sizes(batch, time), Some(documents), time as u64)
    }

    pub fn seeded(op: Op, sizes: Sizes, documents: Option<Documents>, seed: u64) -> Self {
        let mut case = Self::empty(op, sizes, documents);
        let mut random = Random::new(seed);
        for (name, _) in op.inputs() {
            case.inputs.insert((*name).into(), random.normal(&case.shape(name)));
        }
        for name in op.outputs() {
            case.cotangents.insert(name.into(), random.normal(&case.shape(name)));
        }

        let normal = case.inputs.clone();
        // Heads run from slow to fast, as in a fresh model.
        let step = |name: &str, at: &[usize]| {
            10f64.powf(spread(-3.0, -1.0, at[2], sizes.value_heads)) * (0.5 * normal[name].at(at)).exp()
        };
        let rate = |head| -spread(8.0, 1.0, head, sizes.value_heads);
        match op {
            Op::Wkv7 => {
                let direction = unit_rows(&normal["a"]);
                for name in ["r", "k", "v"] {
                    case.set(name, |at| 0.5 * normal[name].at(at));
                }
                let logit = |at: &[usize]| normal["w"].at(at) + spread(-6.0, 1.0, at[3], sizes.key_size);
                case.set("w", |at| RWKV_MIN_LOG_DECAY * sigmoid(logit(at)));
                case.set("a", |at| -direction.at(at));
                case.set("b", |at| direction.at(at) * sigmoid(normal["b"].at(at)));
                case.min_log_decay = Some(RWKV_MIN_LOG_DECAY);
            }
            Op::GatedDelta | Op::Kda => {
                case.set("g", |at| step("g", at) * rate(at[2]));
                case.set("beta", |at| sigmoid(normal["beta"].at(at)));
                case.l2_norm = Some(1e-6);
            }
            Op::Ssd => {
                case.set("dt", |at| step("dt", at));
                case.set("A", |at| rate(at[0]));
            }
            Op::Mamba3 => {
                case.set("dt", |at| step("dt", at));
                case.set("g", |at| step("g", at) * rate(at[2]));
                case.set("angle_state", |at| PI + normal["angle_state"].at(at));
            }
            Op::CausalConv => {
                case.set("weight", |at| 0.5 * normal["weight"].at(at));
                case.silu = true;
            }
        }
        case
    }

    /// Leaves the op's option off, and keeps the recurrence stable without it.
    pub fn without_options(mut self) -> Self {
        if self.l2_norm.take().is_some() {
            self.inputs.insert("k".into(), unit_rows(&self.inputs["k"]).rounded(DType::F32));
        }
        Self { min_log_decay: None, silu: false, ..self }.labelled("without options")
    }
}

/// Point `index` of `count` that run evenly from `first` to `last`. A lone point is the last.
fn spread(first: f64, last: f64, index: usize, count: usize) -> f64 {
    if count == 1 { last } else { first + (last - first) * index as f64 / (count - 1) as f64 }
}

fn sigmoid(x: f64) -> f64 {
    1.0 / (1.0 + (-x).exp())
}

fn unit_rows(array: &Array) -> Array {
    let rows = array.values.chunks(array.shape[array.shape.len() - 1]).flat_map(|row| {
        let norm = row.iter().map(|x| x * x).sum::<f64>().sqrt();
        row.iter().map(move |x| x / norm)
    });
    Array::new(&array.shape, rows.collect())
}
