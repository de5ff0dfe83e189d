use std::fmt;

use burn::tensor::Device;
use burn_recurrent::{
    Documents,
    blocks::{
        GatedDeltaNetConfig, GatedMlpConfig, KimiDeltaAttentionConfig, Mamba2Config, Rwkv7ChannelMixConfig,
        Rwkv7TimeMixConfig,
    },
    models::BlockConfig,
    ops::{HeadMapping, Path},
};

use super::{AnyBlock, randomised, weights};
use crate::support::{Array, Arrays, Random, Target};

/// A call of a block and the cotangents of its outputs, held on the host.
#[derive(Clone, Debug)]
pub struct Case {
    pub label: String,
    pub config: BlockConfig,
    pub weights: Arrays,
    /// `x`, and any of `v_first`, `recurrent` and `history`.
    pub inputs: Arrays,
    /// For `y`, and any of `v_first`, `recurrent` and `history`.
    pub cotangents: Arrays,
    pub documents: Option<Documents>,
    /// The lengths in which the tokens are fed, carrying the state.
    pub pieces: Option<Vec<usize>>,
}

/// A block of each kind, with every option away from its default, and two heads of this size.
pub fn every_kind(head_size: usize) -> Vec<BlockConfig> {
    let width = 2 * head_size;
    let rank = Some(head_size.div_ceil(2));
    let time_mix = Rwkv7TimeMixConfig::new(width).with_head_size(head_size).with_layers(2);
    let time_mix = time_mix.with_decay_rank(rank).with_rate_rank(rank).with_gate_rank(rank);
    let gated_delta = GatedDeltaNetConfig::new(width).with_key_size(head_size).with_value_size(head_size);
    let gated_delta = gated_delta.with_key_heads(Some(2)).with_value_heads(Some(4));
    let mamba2 = Mamba2Config::new(width).with_head_size(head_size).with_state_size(head_size);
    let kda = KimiDeltaAttentionConfig::new(width).with_key_size(head_size).with_value_size(head_size);
    vec![
        time_mix.clone().into(),
        time_mix.with_layer(1).with_residual_rank(rank).into(),
        Rwkv7ChannelMixConfig::new(width).with_hidden_width(Some(3 * width)).into(),
        gated_delta.with_head_mapping(HeadMapping::Cyclic).with_negative_eigenvalues(true).into(),
        mamba2.with_groups(2).with_bias(true).into(),
        GatedMlpConfig::new(width).with_hidden_width(Some(3 * width)).into(),
        kda.with_key_heads(Some(1)).with_min_log_decay(Some(-1.0)).with_negative_eigenvalues(true).into(),
    ]
}

impl Case {
    /// Random weights, inputs, start states and cotangents for `[batch, time]` tokens.
    pub fn seeded(config: impl Into<BlockConfig>, dims: [usize; 2], documents: Option<Documents>) -> Self {
        let (config, mut random) = (config.into(), Random::new(dims[1] as u64));
        let (kind, width) = kind_and_width(&config);
        let mut case = Self {
            label: format!("{kind} on {dims:?}"),
            weights: randomised(&weights(&AnyBlock::new(&config, &Device::flex())), &mut random),
            inputs: [("x".into(), random.normal(&[dims[0], dims[1], width]))].into(),
            cotangents: Arrays::new(),
            config,
            documents,
            pieces: None,
        };
        if matches!(&case.config, BlockConfig::Rwkv7TimeMix(config) if config.layer > 0) {
            case.inputs.insert("v_first".into(), random.normal(&case.inputs["x"].shape));
        }
        for (name, output) in case.run(&Target::oracle()).expect("the reference runs every case") {
            let name = name.trim_start_matches("out.");
            case.cotangents.insert(name.into(), random.normal(&output.shape));
            if ["recurrent", "history"].contains(&name) {
                case.inputs.insert(name.into(), random.normal(&output.shape).map(|x| x / 2.0));
            }
        }
        case
    }

    pub fn without_state(mut self) -> Self {
        self.inputs.retain(|name, _| !["recurrent", "history"].contains(&name.as_str()));
        self
    }

    /// Every input and weight.
    pub fn names(&self) -> Vec<String> {
        self.inputs.keys().chain(self.weights.keys()).cloned().collect()
    }

    pub fn array(&mut self, name: &str) -> &mut Array {
        self.inputs.get_mut(name).or(self.weights.get_mut(name)).unwrap_or_else(|| panic!("no `{name}`"))
    }

    pub fn fill(&mut self, name: &str, value: impl FnMut(&[usize]) -> f64) {
        *self.array(name) = Array::from_fn(&self.array(name).shape.clone(), value);
    }

    /// Whether the target's path is meant to take this block.
    pub fn suits(&self, target: &Target) -> bool {
        let head_sizes = match &self.config {
            BlockConfig::Rwkv7TimeMix(config) => [config.head_size; 2],
            BlockConfig::GatedDeltaNet(config) => [config.key_size, config.value_size],
            BlockConfig::KimiDeltaAttention(config) => [config.key_size, config.value_size],
            BlockConfig::Mamba2(config) => [config.state_size, config.head_size],
            _ => return !target.is_chunked(),
        };
        // The emulation compiles slowly, so it keeps to the sizes that the ops' tests have compiled.
        let multiple = if target.path == Path::EmulatedTensorCore { 64 } else { 8 };
        !target.is_chunked() || head_sizes.iter().all(|size| size.is_multiple_of(multiple))
    }
}

impl fmt::Display for Case {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.label)
    }
}

fn kind_and_width(config: &BlockConfig) -> (String, usize) {
    let json = serde_json::to_value(config).unwrap();
    let layer = json["layer"].as_u64().map(|layer| format!(" {layer}")).unwrap_or_default();
    (json["kind"].as_str().unwrap().to_owned() + &layer, json["width"].as_u64().unwrap() as usize)
}
