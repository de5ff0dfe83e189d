//! The blocks' equations in f64, over the chunked form of the ops' tests. It uses no code of the
//! crate's. With bf16 operands it rounds what mixed precision has to, and is the yardstick for that.

use burn::tensor::{
    DType, Device, Tensor,
    activation::{relu, sigmoid, silu},
};
use burn_recurrent::{
    Documents,
    blocks::{GatedDeltaNetConfig, KimiDeltaAttentionConfig, Mamba2Config, Rwkv7TimeMixConfig},
    models::BlockConfig,
};

use super::{Case, run::tracked};
use crate::{
    ops::harness::{self as ops, Op, Tensors, chunked_form::ChunkedForm},
    support::{Arrays, Target},
};

pub struct Oracle<'a> {
    pub operands: DType,
    pub weights: &'a Tensors,
    pub inputs: &'a Tensors,
    pub documents: Option<&'a Documents>,
}

macro_rules! tensors {
    ($($name:literal: $tensor:expr),*) => {
        Tensors([$(($name.into(), $tensor.into_dispatch())),*].into())
    };
}

impl Case {
    pub fn oracle(&self, operands: DType) -> Arrays {
        let weights = tracked(&self.weights, &Device::flex(), DType::F64);
        let results = self.run_with(&Target::oracle(), weights.clone(), |inputs| {
            let documents = self.documents.as_ref();
            Ok(Oracle { operands, weights: &weights, inputs, documents }.forward(&self.config))
        });
        results.expect("the oracle runs every case")
    }
}

impl Oracle<'_> {
    pub fn forward(&self, config: &BlockConfig) -> Tensors {
        let x = self.inputs.get("x");
        match config {
            BlockConfig::Rwkv7TimeMix(config) => self.time_mix(config, x),
            BlockConfig::GatedDeltaNet(config) => self.gated_delta_net(config, x),
            BlockConfig::KimiDeltaAttention(config) => self.kda(config, x),
            BlockConfig::Mamba2(config) => self.mamba2(config, x),
            BlockConfig::Rwkv7ChannelMix(_) => {
                let (windows, history) = self.windows(x.clone(), 2);
                let key = self.linear("key", self.mixed("key", &x, &windows[0]));
                tensors!("y": self.linear("value", self.round(relu(key).square())), "history": history)
            }
            _ => {
                tensors!("y": self.linear("down", silu(self.linear("gate", x.clone())) * self.linear("up", x)))
            }
        }
    }

    /// `name`'s weight and bias on `x` over the root mean square of each group, centred if it has a bias.
    pub fn norm(&self, name: &str, x: Tensor<3>, group: usize, epsilon: f64) -> Tensor<3> {
        let (dims, bias) = (x.dims(), self.weights.optional::<1>(&format!("{name}.bias")));
        let x = heads(x, group);
        let x = if bias.is_some() { x.clone() - x.mean_dim(3) } else { x };
        let normal = (x.clone() / (x.square().mean_dim(3) + epsilon).sqrt()).reshape(dims);
        let weight = self.vector(&format!("{name}.weight"));
        let scaled = normal * weight.clone().repeat_dim(2, dims[2] / weight.dims()[2]);
        bias.into_iter().fold(scaled, |scaled, bias| scaled + bias.unsqueeze())
    }

    fn time_mix(&self, config: &Rwkv7TimeMixConfig, x: Tensor<3>) -> Tensors {
        let (windows, history) = self.windows(x.clone(), 2);
        let mixed = |name| self.mixed(name, &x, &windows[0]);
        let low_rank = |name: &str, x, activation: fn(Tensor<3>) -> Tensor<3>| {
            let hidden = activation(self.linear(&format!("{name}_low_rank.down"), x));
            self.linear(&format!("{name}_low_rank.up"), hidden)
        };
        let split = |x: Tensor<3>| heads(x, config.head_size);

        let [r, k, mut v] = ["receptance", "key", "value"].map(|name| self.linear(name, mixed(name)));
        let w = sigmoid(low_rank("decay", mixed("decay"), Tensor::tanh)) * -(-0.5f64).exp();
        let rate = sigmoid(low_rank("rate", mixed("rate"), |x| x));
        let mut outputs = tensors!("history": history);
        if config.layer == 0 {
            outputs.0.insert("v_first".into(), v.clone().into_dispatch());
        } else {
            let share = sigmoid(low_rank("residual", mixed("value"), |x| x));
            v = self.round(v.clone() + (self.inputs.get("v_first") - v) * share);
        }
        let kappa = split(k.clone() * self.vector("removal_scale"));
        let kappa = kappa.clone() / kappa.square().sum_dim(3).clamp_min(1e-24).sqrt();
        let k = self.round(k * ((rate.clone() - 1.0) * self.vector("rate_blend") + 1.0));
        let bonus = split(r.clone() * k.clone() * self.vector("bonus")).sum_dim(3) * split(v.clone());
        let (a, b) = (self.round(-kappa.clone()), self.round(kappa * split(rate)));

        let inputs = tensors!("r": split(r), "w": split(w), "k": split(k), "v": split(v), "a": a, "b": b);
        let (o, recurrent) = self.recurrence(Op::Wkv7, ["k", "v"], inputs, |_| {});
        let o = self.norm("norm", o, config.head_size, config.norm_epsilon) + bonus.flatten(2, 3);
        let y = self.linear("output", o * low_rank("gate", mixed("gate"), sigmoid));
        outputs.0.extend(tensors!("y": y, "recurrent": recurrent).0);
        outputs
    }

    fn gated_delta_net(&self, config: &GatedDeltaNetConfig, x: Tensor<3>) -> Tensors {
        let (qkv, history) = self.conv(self.linear("qkv", x.clone()));
        let gate = self.linear("gate", x.clone());
        let (values, keys) = (gate.dims()[2], (qkv.dims()[2] - gate.dims()[2]) / 2);
        let [q, k, v] = qkv.split_with_sizes(vec![keys, keys, values], 2).try_into().unwrap();
        let g = -self.vector("log_decay_rate").exp() * self.step_size(self.linear("step", x.clone()));
        let beta = sigmoid(self.linear("beta", x)) * if config.negative_eigenvalues { 2.0 } else { 1.0 };

        let (q, k, v) = (heads(q, config.key_size), heads(k, config.key_size), heads(v, config.value_size));
        let inputs = tensors!("q": q, "k": k, "v": v, "g": g, "beta": beta);
        let (o, recurrent) = self.recurrence(Op::GatedDelta, ["k", "v"], inputs, |case| {
            (case.l2_norm, case.head_mapping) = (Some(1e-6), config.head_mapping);
        });
        let y =
            self.linear("output", self.norm("norm", o, config.value_size, config.norm_epsilon) * silu(gate));
        tensors!("y": y, "recurrent": recurrent, "history": history)
    }

    fn kda(&self, config: &KimiDeltaAttentionConfig, x: Tensor<3>) -> Tensors {
        let (qkv, history) = self.conv(self.linear("qkv", x.clone()));
        let [step, gate] = ["step", "gate"]
            .map(|name| self.linear(&format!("{name}_up"), self.linear(&format!("{name}_down"), x.clone())));
        let (values, keys) = (gate.dims()[2], (qkv.dims()[2] - gate.dims()[2]) / 2);
        let [q, k, v] = qkv.split_with_sizes(vec![keys, keys, values], 2).try_into().unwrap();
        let rate = self.vector("log_decay_rate").exp().unsqueeze_dim::<4>(3);
        let g = match config.min_log_decay {
            Some(bound) => sigmoid(rate * heads(step + self.vector("step_bias"), config.key_size)) * bound,
            None => -rate * heads(self.step_size(step), config.key_size),
        };
        let beta = sigmoid(self.linear("beta", x)) * if config.negative_eigenvalues { 2.0 } else { 1.0 };

        let (q, k, v) = (heads(q, config.key_size), heads(k, config.key_size), heads(v, config.value_size));
        let inputs = tensors!("q": q, "k": k, "v": v, "g": g, "beta": beta);
        let (o, recurrent) = self.recurrence(Op::Kda, ["k", "v"], inputs, |case| case.l2_norm = Some(1e-6));
        let y = self
            .linear("output", self.norm("norm", o, config.value_size, config.norm_epsilon) * sigmoid(gate));
        tensors!("y": y, "recurrent": recurrent, "history": history)
    }

    fn mamba2(&self, config: &Mamba2Config, x: Tensor<3>) -> Tensors {
        let (inner, keys) = (config.expand * config.width, config.groups * config.state_size);
        let widths = vec![inner, inner + 2 * keys, inner / config.head_size];
        let [z, u, step] = self.linear("input", x).split_with_sizes(widths, 2).try_into().unwrap();
        let (u, history) = self.conv(u);
        let [x, b, c] = u.split_with_sizes(vec![inner, keys, keys], 2).try_into().unwrap();
        let [least, most] = config.step_limits.unwrap_or([0.0, f64::MAX]);

        let inputs = tensors!(
            "x": heads(x, config.head_size),
            "dt": self.step_size(step).clamp(least, most),
            "A": -self.weights.get::<1>("log_decay_rate").exp(),
            "B": heads(b, config.state_size),
            "C": heads(c, config.state_size),
            "D": self.weights.get::<1>("skip")
        );
        let (o, recurrent) = self.recurrence(Op::Ssd, ["B", "x"], inputs, |_| {});
        let y =
            self.linear("output", self.norm("norm", o * silu(z), inner / config.groups, config.norm_epsilon));
        tensors!("y": y, "recurrent": recurrent, "history": history)
    }

    fn recurrence(
        &self,
        op: Op,
        keys_and_values: [&str; 2],
        mut inputs: Tensors,
        set_options: impl FnOnce(&mut ops::Case),
    ) -> (Tensor<3>, Tensor<4>) {
        let [[batch, time, key_heads, key_size], [_, _, value_heads, value_size]] =
            keys_and_values.map(|name| inputs.get::<4>(name).dims());
        let sizes = op.sizes(batch, time).with_heads(key_heads, value_heads);
        let mut case =
            ops::Case::empty(op, sizes.with_head_sizes(key_size, value_size), self.documents.cloned());
        set_options(&mut case);
        inputs.0.extend(self.inputs.0.get("recurrent").map(|state| ("state".into(), state.clone())));
        let (o, state) = ChunkedForm { operands: self.operands }.forward(&case, &inputs);
        (self.round(o).flatten(2, 3), state)
    }

    fn conv(&self, x: Tensor<3>) -> (Tensor<3>, Tensor<3>) {
        let taps = self.weights.get::<2>("conv.weight");
        let (windows, history) = self.windows(x, taps.dims()[1]);
        let terms = windows.into_iter().zip(taps.iter_dim(1)).map(|(x, tap)| x * tap.reshape([1, 1, -1]));
        let bias = self.weights.optional::<1>("conv.bias").map(Tensor::unsqueeze);
        (self.round(silu(terms.chain(bias).reduce(Tensor::add).unwrap())), history)
    }

    /// `x` delayed by `width - 1` tokens down to none, within each sequence, and the new history.
    fn windows(&self, x: Tensor<3>, width: usize) -> (Vec<Tensor<3>>, Tensor<3>) {
        let dims @ [batch, time, channels] = x.dims();
        let rows = Documents::from_padded_lengths(&vec![time; batch], time).unwrap();
        let documents = self.documents.unwrap_or(&rows);
        let zeros = Tensor::zeros([documents.count(), width - 1, channels], (&x.device(), DType::F64));
        let (start, x) =
            (self.inputs.optional("history").unwrap_or(zeros), x.reshape([1, batch * time, channels]));
        let (mut windows, mut histories) = (vec![Vec::new(); width], Vec::new());
        for (index, span) in documents.spans().enumerate() {
            let own = x.clone().narrow(1, span.start, span.len());
            let longer = Tensor::cat(vec![start.clone().narrow(0, index, 1), own], 1);
            (0..width).for_each(|tap| windows[tap].push(longer.clone().narrow(1, tap, span.len())));
            histories.push(longer.narrow(1, span.len(), width - 1));
        }
        (
            windows.into_iter().map(|parts| Tensor::cat(parts, 1).reshape(dims)).collect(),
            Tensor::cat(histories, 0),
        )
    }

    fn mixed(&self, name: &str, x: &Tensor<3>, previous: &Tensor<3>) -> Tensor<3> {
        let mix = self.vector(&format!("{name}_mix"));
        previous.clone() * mix.clone() + x.clone() * (-mix + 1.0)
    }

    fn step_size(&self, step: Tensor<3>) -> Tensor<3> {
        (step + self.vector("step_bias")).exp().log1p()
    }

    fn linear(&self, name: &str, x: Tensor<3>) -> Tensor<3> {
        let weight = self.round(self.weights.get::<2>(&format!("{name}.weight")));
        let product = self.round(self.round(x).matmul(weight.unsqueeze()));
        let bias = self.weights.optional::<1>(&format!("{name}.bias"));
        bias.into_iter().fold(product, |product, bias| product + bias.unsqueeze())
    }

    fn vector(&self, name: &str) -> Tensor<3> {
        self.weights.get::<1>(name).unsqueeze()
    }

    /// Rounds the value, and the gradient that comes back.
    fn round<const D: usize>(&self, x: Tensor<D>) -> Tensor<D> {
        x.cast(self.operands).cast(DType::F64)
    }
}

fn heads(x: Tensor<3>, size: usize) -> Tensor<4> {
    let [batch, time, channels] = x.dims();
    x.reshape([batch, time, channels / size, size])
}
