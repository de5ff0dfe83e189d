use burn::{config::Config, nn::Linear, tensor::Tensor};

use super::{
    shift::start_mix,
    time_mix::{LowRank, Rwkv7TimeMix},
};
use crate::{
    Documents, Error,
    blocks::{
        Precision, Role, State, WithRole,
        methods::init_methods,
        parts::{Fill, Init, Limits, Norm},
        stackable::{Stackable, path_items, stackable_items},
    },
};

/// RWKV-7's authors train the low-rank pairs without weight decay, and the decay's bias at twice the rate.
const LOW_RANK: Role = Role::NO_PROJECTION.with_decay(false);
const DECAY_LOW_RANK: Role = LOW_RANK.with_bias_rate_factor(2.0);

/// Configures an [`Rwkv7TimeMix`]. A rank that is unset is a multiple of the root of `width`, to
/// the nearest 32.
#[derive(Config, Debug, PartialEq)]
#[non_exhaustive]
pub struct Rwkv7TimeMixConfig {
    /// The width of the input and the output.
    pub width: usize,
    /// The rank of the decay's projection.
    pub decay_rank: Option<usize>,
    /// The rank of the projection for the in-context learning rate.
    pub rate_rank: Option<usize>,
    /// The rank of the projection that blends in the first layer's value.
    pub residual_rank: Option<usize>,
    /// The rank of the gate's projection.
    pub gate_rank: Option<usize>,
    /// The size of each head, up to 256. It divides `width`.
    #[config(default = 64)]
    pub head_size: usize,
    /// This block's index among the model's time-mix blocks, which shapes its start values. Block 0
    /// makes `v_first`, and the others need it.
    #[config(default = 0)]
    pub layer: usize,
    /// How many time-mix blocks the model has.
    #[config(default = 1)]
    pub layers: usize,
    /// What the group norm adds under its root.
    #[config(default = 64e-5)]
    pub norm_epsilon: f64,
    /// The dtype of the products.
    #[config(default = "Precision::Input")]
    pub precision: Precision,
}

impl Rwkv7TimeMixConfig {
    init_methods!(Rwkv7TimeMix);

    /// Checks every setting.
    pub fn validate(&self) -> Result<(), Error> {
        let limits = Limits("Rwkv7TimeMixConfig");
        limits.size("width", self.width)?;
        limits.key_size("head_size", self.head_size)?;
        limits.divides("head_size", self.head_size, self.width, "`width`")?;
        for (name, rank) in ["decay_rank", "rate_rank", "residual_rank", "gate_rank"].iter().zip(self.ranks())
        {
            limits.size(name, rank)?;
        }
        limits.layer(self.layer, self.layers)?;
        limits.positive("norm_epsilon", self.norm_epsilon)
    }

    fn low_rank(&self, init: &mut Init, rank: usize, bias: Option<&dyn Fn(usize) -> f64>) -> LowRank {
        LowRank {
            down: init.linear(self.width, rank, Fill::Constant(0.0)),
            up: Linear {
                weight: init.tensor([rank, self.width], Fill::Orthogonal(0.1)),
                bias: bias.map(|bias| init.vector(self.width, bias)),
            },
        }
    }

    fn ranks(&self) -> [usize; 4] {
        let usual = |factor: f64| {
            32 * (factor * (self.width as f64).sqrt() / 32.0).round_ties_even().max(1.0) as usize
        };
        [(self.decay_rank, 2.5), (self.rate_rank, 2.5), (self.residual_rank, 1.7), (self.gate_rank, 5.0)]
            .map(|(rank, factor)| rank.unwrap_or(usual(factor)))
    }
}

impl Stackable for Rwkv7TimeMixConfig {
    stackable_items!(causal Rwkv7TimeMix);
    path_items!();

    fn build(&self, init: &mut Init) -> Rwkv7TimeMix {
        let &Self { width, head_size, layer, layers, .. } = self;
        let [decay_rank, rate_rank, residual_rank, gate_rank] = self.ranks();
        let (depth, rest) = (fraction(layer, layers), 1.0 - layer as f64 / layers as f64);
        let ramp = |channel| fraction(channel, width) - 0.5;
        let zig = |channel| {
            let position = 2.0 * fraction(channel % head_size, head_size) - 1.0;
            position * position.abs()
        };
        let decay = |n| -5.5 + 6.0 * fraction(n, width).powf(1.0 + depth.powf(0.3)) + 2.5 * zig(n);
        let rate = |n| -0.19 + 0.3 * zig(n) + 0.4 * ramp(n);
        let residual = |n| 0.73 - 0.4 * ramp(n);
        let norm_weight = ((layer + 1) as f64 / layers as f64).powf(0.7);

        Rwkv7TimeMix {
            receptance_mix: start_mix(init, width, 0.2 * rest),
            decay_mix: start_mix(init, width, 0.9 * rest),
            key_mix: start_mix(init, width, 0.7 * rest),
            value_mix: start_mix(init, width, 0.7 * rest),
            rate_mix: start_mix(init, width, 0.9 * rest),
            gate_mix: start_mix(init, width, 0.2 * rest),
            receptance: init.linear(width, width, Fill::Orthogonal(1.0)),
            key: init.linear(width, width, Fill::Orthogonal(0.1)),
            value: init.linear(width, width, Fill::Orthogonal(1.0)),
            decay_low_rank: WithRole::new(self.low_rank(init, decay_rank, Some(&decay)), DECAY_LOW_RANK),
            rate_low_rank: WithRole::new(self.low_rank(init, rate_rank, Some(&rate)), LOW_RANK),
            residual_low_rank: (layer > 0)
                .then(|| WithRole::new(self.low_rank(init, residual_rank, Some(&residual)), LOW_RANK)),
            gate_low_rank: WithRole::new(self.low_rank(init, gate_rank, None), LOW_RANK),
            removal_scale: init.vector(width, |n| 0.71 - 0.1 * ramp(n)),
            rate_blend: init.tensor([width], Fill::Constant(1.02)),
            bonus: init.tensor([width], Fill::Constant(-0.04)),
            norm: Norm::layer(init, width, head_size, self.norm_epsilon, norm_weight),
            output: init.linear(width, width, Fill::Constant(0.0)),
            config: self.clone(),
            path: None,
        }
    }

    fn resolved(&self) -> Self {
        let [decay_rank, rate_rank, residual_rank, gate_rank] = self.ranks().map(Some);
        Self { decay_rank, rate_rank, residual_rank, gate_rank, ..self.clone() }
    }

    fn set_head_size(&mut self, size: usize) {
        self.head_size = size;
    }

    fn required_index(&self) -> Option<usize> {
        Some(self.layer)
    }

    fn forward_in_stack(
        block: &Rwkv7TimeMix,
        x: Tensor<3>,
        v_first: &mut Option<Tensor<3>>,
        documents: Option<&Documents>,
        state: Option<State>,
    ) -> Result<(Tensor<3>, State), Error> {
        // An earlier block may have another precision.
        let cast =
            |values: Tensor<3>| if values.dtype() == x.dtype() { values } else { values.cast(x.dtype()) };
        let values = v_first.take().map(cast);
        let (y, values, state) = block.try_forward_with_v_first(x, values, documents, state)?;
        *v_first = Some(values);
        Ok((y, state))
    }
}

/// Runs from 0 at the first index to 1 at the last, and is 0 if there is only one.
fn fraction(index: usize, count: usize) -> f64 {
    index as f64 / (count - 1).max(1) as f64
}
