//! The cases: their shapes, their random inputs and their calls. Decays are as in a fresh model.

use anyhow::{Result, bail, ensure};
use burn::{
    backend::DispatchTensor,
    tensor::{DType, Device, Distribution, Tensor, activation::sigmoid},
};
use burn_recurrent::{
    Documents, Error,
    ops::{self, Call, Path, Plan},
};
use rand::{RngExt, SeedableRng, rngs::StdRng, seq::SliceRandom};
use serde::Serialize;

use crate::{
    baseline,
    blocks::{self, Block},
    gru,
};

/// The RWKV-7 layer's bound, `−exp(−0.5)`.
const MIN_LOG_DECAY: f64 = -0.606_530_659_712_633_4;
/// Strong enough that every chunk takes the slower form.
const STEEP_LOG_DECAY: f64 = -20.0;
/// The bound of KDA's gate in Ling.
const STEEP_KDA_GATE: f64 = -5.0;
const CONV_WIDTH: usize = 4;
const LONGEST_DOCUMENT: usize = 2048;

#[derive(Clone)]
pub struct Case {
    pub name: String,
    pub op: Op,
    pub sizes: Sizes,
    /// Whether rows hold documents of random lengths, with start and final states.
    pub packed: bool,
}

/// What the command line can replace. Mamba2's key size is its state size, and its value size is its
/// head size. Those of the GRU and of `linear` are their inputs and outputs. The convolution and the blocks have neither.
#[derive(Clone, Copy, Serialize)]
pub struct Sizes {
    pub batch: usize,
    pub length: usize,
    #[serde(flatten)]
    pub head: Option<Head>,
}

#[derive(Clone, Copy, Default, Serialize)]
pub struct Head {
    pub key_size: usize,
    pub value_size: usize,
}

#[derive(Clone, Copy)]
pub enum Op {
    GatedDelta { key_heads: usize, value_heads: usize },
    Wkv7 { heads: usize, bounded: bool },
    Ssd { heads: usize },
    Kda { heads: usize },
    Mamba3 { heads: usize },
    Attention { query_heads: usize, key_heads: usize },
    Conv { channels: usize },
    Linear,
    Block(Block),
    Gru,
}

/// What computes a case.
#[derive(Clone, Copy)]
pub enum Method {
    /// The library, on this path or else on its own choice.
    Library(Option<Path>),
    /// [`baseline::ssd`] with chunks of this length.
    Baseline(usize),
    /// Burn's own `Gru`.
    Burn,
}

/// The library's plan if it was asked for, and the output, followed by an op's final state.
pub type Called = (Option<Plan>, Vec<DispatchTensor>);

pub type Named = (&'static str, DispatchTensor);

pub fn all() -> Vec<Case> {
    let case = |name: String, op, [batch, length]: [usize; 2], head| Case {
        packed: name.ends_with("-packed"),
        name,
        op,
        sizes: Sizes { batch, length, head },
    };
    let head = |key_size, value_size| Some(Head { key_size, value_size });
    let mut cases = Vec::new();
    for (suffix, tokens, [key_heads, value_heads, size], wkv7_heads, ssd_heads) in [
        ("train", [8, 4096], [16, 16, 128], 32, 32),
        ("long", [1, 32768], [16, 32, 128], 32, 32),
        ("small", [8, 512], [12, 12, 64], 12, 24),
        ("packed", [8, 4096], [16, 16, 128], 32, 32),
    ] {
        cases.push(case(
            format!("gdn-{suffix}"),
            Op::GatedDelta { key_heads, value_heads },
            tokens,
            head(size, size),
        ));
        cases.push(case(
            format!("wkv7-{suffix}"),
            Op::Wkv7 { heads: wkv7_heads, bounded: true },
            tokens,
            head(64, 64),
        ));
        cases.push(case(format!("ssd-{suffix}"), Op::Ssd { heads: ssd_heads }, tokens, head(128, 64)));
    }
    for name in ["wkv7-unbounded", "wkv7-steep"] {
        cases.push(case(name.into(), Op::Wkv7 { heads: 32, bounded: false }, [8, 4096], head(64, 64)));
    }
    for name in ["kda-train", "kda-steep"] {
        cases.push(case(name.into(), Op::Kda { heads: 16 }, [8, 4096], head(128, 128)));
    }
    cases.push(case("mamba3-train".into(), Op::Mamba3 { heads: 32 }, [8, 4096], head(128, 64)));
    for (name, query_heads, size) in [("attention", 8, 256), ("attention-128", 16, 128)] {
        let op = Op::Attention { query_heads, key_heads: query_heads / 4 };
        cases.push(case(name.into(), op, [8, 4096], head(size, size)));
    }
    cases.push(case("conv".into(), Op::Conv { channels: 4096 }, [8, 4096], None));
    cases.push(case("linear".into(), Op::Linear, [8, 2048], head(768, 3072)));
    for (name, block, length) in [
        ("time-mix", Block::TimeMix, 512),
        ("block-gdn", Block::GatedDelta, 2048),
        ("block-gdn-from-parts", Block::GatedDeltaFromParts, 2048),
        ("block-mlp", Block::GatedMlp, 2048),
    ] {
        cases.push(case(name.into(), Op::Block(block), [8, length], None));
    }
    for (name, size) in [("gru", 256), ("gru-1024", 1024)] {
        cases.push(case(name.into(), Op::Gru, [64, 512], head(size, size)));
    }
    cases
}

impl Case {
    pub fn for_error_check(&self) -> Self {
        Self { sizes: Sizes { batch: 1, length: 512, ..self.sizes }, ..self.clone() }
    }

    /// Documents of 1 to 2,048 tokens, and at most half a row. The end of a row cuts its last short.
    pub fn documents(&self) -> Result<Option<Documents>, Error> {
        if !self.packed {
            return Ok(None);
        }
        let Sizes { batch, length, .. } = self.sizes;
        let (mut rng, longest) = (StdRng::seed_from_u64(0), LONGEST_DOCUMENT.min(length.div_ceil(2)));
        let mut resets = vec![false; batch * length];
        for row in resets.chunks_mut(length) {
            let mut start = 0;
            while start < row.len() {
                row[start] = true;
                start += rng.random_range(1..=longest);
            }
        }
        Documents::from_reset_mask(&resets, [batch, length]).map(Some)
    }

    /// The op's inputs in order, and then a start state for each of `documents`.
    pub fn inputs(&self, device: &Device, dtype: DType, documents: Option<&Documents>) -> Vec<Named> {
        let Sizes { batch, length, head } = self.sizes;
        let Head { key_size, value_size } = head.unwrap_or_default();
        let heads_of = |heads, size| normal([batch, length, heads, size], device);
        let activation = |name, x: Tensor<4>| (name, x.cast(dtype).into_dispatch());
        let (mut inputs, [heads, rows, columns]) = match self.op {
            Op::GatedDelta { key_heads, value_heads } => {
                let (dt, rate) = step_and_rate([batch, length, value_heads], device);
                let inputs = vec![
                    activation("q", heads_of(key_heads, key_size)),
                    activation("k", heads_of(key_heads, key_size)),
                    activation("v", heads_of(value_heads, value_size)),
                    ("g", (dt * rate.unsqueeze()).into_dispatch()),
                    ("beta", sigmoid(normal([batch, length, value_heads], device)).into_dispatch()),
                ];
                (inputs, [value_heads, key_size, value_size])
            }
            Op::Wkv7 { heads, .. } => {
                let random = || heads_of(heads, key_size);
                let logit = random() + vector(evenly(-6.0, 1.0, key_size), device).unsqueeze();
                let least = if self.name.ends_with("-steep") { STEEP_LOG_DECAY } else { MIN_LOG_DECAY };
                let direction = random();
                let unit = direction.clone() / direction.square().sum_dim(3).sqrt();
                let inputs = vec![
                    activation("r", random() * 0.5),
                    ("w", (sigmoid(logit) * least).into_dispatch()),
                    activation("k", random() * 0.5),
                    activation("v", heads_of(heads, value_size) * 0.5),
                    activation("a", -unit.clone()),
                    activation("b", unit * sigmoid(random())),
                ];
                (inputs, [heads, key_size, value_size])
            }
            Op::Ssd { heads } => {
                let (dt, rate) = step_and_rate([batch, length, heads], device);
                let inputs = vec![
                    activation("x", heads_of(heads, value_size)),
                    ("dt", dt.into_dispatch()),
                    ("A", rate.into_dispatch()),
                    activation("B", heads_of(1, key_size)),
                    activation("C", heads_of(1, key_size)),
                ];
                (inputs, [heads, value_size, key_size])
            }
            Op::Kda { heads } => {
                let (dt, rate) = step_and_rate([batch, length, heads], device);
                let g = match self.name.ends_with("-steep") {
                    true => Tensor::random(
                        [batch, length, heads, key_size],
                        Distribution::Uniform(STEEP_KDA_GATE, 0.0),
                        (device, DType::F32),
                    ),
                    false => {
                        (dt * rate.unsqueeze()).unsqueeze_dim::<4>(3)
                            * (heads_of(heads, key_size) * 0.5).exp()
                    }
                };
                let inputs = vec![
                    activation("q", heads_of(heads, key_size)),
                    activation("k", heads_of(heads, key_size)),
                    activation("v", heads_of(heads, value_size)),
                    ("g", g.into_dispatch()),
                    ("beta", sigmoid(normal([batch, length, heads], device)).into_dispatch()),
                ];
                (inputs, [heads, key_size, value_size])
            }
            Op::Mamba3 { heads } => {
                let (dt, rate) = step_and_rate([batch, length, heads], device);
                return vec![
                    activation("x", heads_of(heads, value_size)),
                    activation("B", heads_of(1, key_size)),
                    activation("C", heads_of(1, key_size)),
                    ("g", (dt.clone() * rate.unsqueeze()).into_dispatch()),
                    ("dt", dt.into_dispatch()),
                    ("trap", normal([batch, length, heads], device).into_dispatch()),
                    ("theta", normal([batch, length, key_size.div_ceil(4)], device).into_dispatch()),
                    ("B_bias", normal([heads, key_size], device).into_dispatch()),
                    ("C_bias", normal([heads, key_size], device).into_dispatch()),
                ];
            }
            Op::Attention { query_heads, key_heads } => {
                let inputs = [("q", query_heads), ("k", key_heads), ("v", key_heads)];
                return inputs.map(|(name, heads)| activation(name, heads_of(heads, key_size))).into();
            }
            Op::Conv { channels } => {
                return vec![
                    ("x", normal([batch, length, channels], device).cast(dtype).into_dispatch()),
                    ("weight", (normal([channels, CONV_WIDTH], device) * 0.5).into_dispatch()),
                    ("bias", normal([channels], device).into_dispatch()),
                ];
            }
            Op::Linear => {
                let weight = normal([key_size, value_size], device) / (key_size as f64).sqrt();
                let x = normal([batch, length, key_size], device).cast(dtype);
                return vec![("x", x.into_dispatch()), ("weight", weight.into_dispatch())];
            }
            Op::Block(block) => {
                let input = |&name| {
                    (name, normal([batch, length, blocks::WIDTH], device).cast(dtype).into_dispatch())
                };
                return block.input_names().iter().map(input).chain(block.weights(device)).collect();
            }
            Op::Gru => {
                let x = ("x", normal([batch, length, key_size], device).cast(dtype).into_dispatch());
                return [x].into_iter().chain(gru::weights(Head { key_size, value_size }, device)).collect();
            }
        };
        inputs.extend(documents.map(|documents| {
            ("state", (normal([documents.count(), heads, rows, columns], device) * 0.1).into_dispatch())
        }));
        inputs
    }
}

impl Op {
    /// A timed call leaves out `with_plan`, which would plan it a second time.
    pub fn call(
        self,
        inputs: Vec<DispatchTensor>,
        documents: Option<&Documents>,
        method: Method,
        with_plan: bool,
    ) -> Result<Called> {
        let mut args = Arguments { tensors: inputs.into_iter(), documents, method, with_plan };
        match self {
            Self::GatedDelta { .. } => {
                let [q, k, v] = args.take();
                let [g, beta] = args.take();
                args.run(ops::gated_delta(ops::GatedDeltaInputs { q, k, v, g, beta }).with_l2_norm(1e-6))
            }
            Self::Wkv7 { bounded, .. } => {
                let [r, w, k, v, a, b] = args.take();
                let call = ops::wkv7(ops::Wkv7Inputs { r, w, k, v, a, b });
                args.run(call.with_min_log_decay(bounded.then_some(MIN_LOG_DECAY)))
            }
            Self::Ssd { .. } => {
                let ([x], [dt], [a], [b, c]) = (args.take(), args.take(), args.take(), args.take());
                let inputs = ops::SsdInputs { x, dt, a, b, c };
                match method {
                    Method::Baseline(chunk) if documents.is_none() => {
                        ensure!(inputs.x.dims()[1].is_multiple_of(chunk), "the baseline needs whole chunks");
                        Ok((None, vec![baseline::ssd(inputs, chunk).into_dispatch()]))
                    }
                    _ => args.run(ops::ssd(inputs)),
                }
            }
            Self::Kda { .. } => {
                let ([q, k, v, g], [beta]) = (args.take(), args.take());
                args.run(ops::kda(ops::KdaInputs { q, k, v, g, beta }).with_l2_norm(1e-6))
            }
            Self::Mamba3 { .. } => {
                let ([x, b, c], [g, dt, trap, theta], [b_bias, c_bias]) =
                    (args.take(), args.take(), args.take());
                let call = ops::mamba3(ops::Mamba3Inputs { x, g, dt, trap, theta, b, c, b_bias, c_bias })
                    .with_path(args.path()?);
                Ok((with_plan.then(|| call.plan()).transpose()?, vec![call.run()?.0.into_dispatch()]))
            }
            Self::Attention { .. } => {
                let [q, k, v] = args.take();
                let call = ops::attention(ops::AttentionInputs { q, k, v }).with_path(args.path()?);
                Ok((with_plan.then(|| call.plan()).transpose()?, vec![call.run()?.0.into_dispatch()]))
            }
            Self::Conv { .. } => {
                let ([x], [weight], [bias]) = (args.take(), args.take(), args.take::<1, 1>());
                args.run(
                    ops::causal_conv(ops::CausalConvInputs { x, weight }).with_bias(bias).with_silu(true),
                )
            }
            Self::Linear => {
                let ([x], [weight]) = (args.take(), args.take());
                Ok((None, vec![ops::linear(x, weight)?.into_dispatch()]))
            }
            Self::Block(block) => {
                let path = args.path()?;
                block.call(args.tensors, path, with_plan)
            }
            Self::Gru => {
                let [x] = args.take();
                if let Method::Burn = method {
                    ensure!(
                        x.dtype() == DType::F32,
                        "Burn's `Gru` takes the device's dtype: add `--dtype f32`"
                    );
                    return Ok((
                        None,
                        vec![gru::burns(args.tensors.as_slice()).forward(x, None).into_dispatch()],
                    ));
                }
                let path = args.path()?;
                let block = gru::block(args.tensors.collect(), path);
                let plan = with_plan.then(|| block.plan(&x, None)).transpose()?;
                Ok((plan, vec![block.try_forward(x, None, None)?.0.into_dispatch()]))
            }
        }
    }
}

struct Arguments<'a> {
    tensors: std::vec::IntoIter<DispatchTensor>,
    documents: Option<&'a Documents>,
    method: Method,
    with_plan: bool,
}

impl Arguments<'_> {
    fn take<const D: usize, const N: usize>(&mut self) -> [Tensor<D>; N] {
        std::array::from_fn(|_| Tensor::from_dispatch(self.tensors.next().expect("the case made this input")))
    }

    fn path(&self) -> Result<Option<Path>> {
        match self.method {
            Method::Library(path) => Ok(path),
            Method::Baseline(_) => bail!("the baseline is for `ssd` without documents"),
            Method::Burn => bail!("Burn has only the `gru` case"),
        }
    }

    fn run<O, const D: usize>(mut self, call: Call<O, D>) -> Result<Called> {
        let state = self.tensors.next().map(Tensor::from_dispatch);
        let call = call.with_state(state).with_documents(self.documents).with_path(self.path()?);
        let (plan, (output, state)) = (self.with_plan.then(|| call.plan()).transpose()?, call.run()?);
        Ok((plan, vec![output.into_dispatch(), state.into_dispatch()]))
    }
}

fn normal<const D: usize>(shape: [usize; D], device: &Device) -> Tensor<D> {
    Tensor::random(shape, Distribution::Normal(0.0, 1.0), (device, DType::F32))
}

fn evenly(first: f32, last: f32, count: usize) -> Vec<f32> {
    (0..count).map(|index| first + (last - first) * index as f32 / (count - 1).max(1) as f32).collect()
}

fn vector(values: Vec<f32>, device: &Device) -> Tensor<1> {
    Tensor::from_data(values.as_slice(), (device, DType::F32))
}

/// Step sizes and negative rates, over the ranges that Mamba2 and the gated delta net start with.
fn step_and_rate(shape @ [_, _, heads]: [usize; 3], device: &Device) -> (Tensor<3>, Tensor<1>) {
    let steps = evenly(-3.0, -1.0, heads).into_iter().map(|power| 10f32.powf(power)).collect();
    let mut rates = evenly(-1.0, -16.0, heads);
    rates.shuffle(&mut StdRng::seed_from_u64(0));
    ((normal(shape, device) * 0.5).exp() * vector(steps, device).unsqueeze(), vector(rates, device))
}
