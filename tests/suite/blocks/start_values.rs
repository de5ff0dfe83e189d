//! What `init` makes.

use burn::tensor::Device;
use burn_recurrent::blocks::{
    GatedDeltaNetConfig, GatedMlpConfig, Mamba2Config, Precision, Rwkv7ChannelMixConfig, Rwkv7TimeMixConfig,
};

use super::harness::{AnyBlock, every_kind, weights};
use crate::support::{Array, Tolerance, devices, in_fresh_process};

fn sorted(array: &Array, map: fn(f64) -> f64) -> Vec<f64> {
    let mut values = array.map(map).values;
    values.sort_by(f64::total_cmp);
    values
}

fn deviation(array: &Array) -> f64 {
    (array.dot(array) / array.values.len() as f64).sqrt()
}

#[track_caller]
fn assert_near(got: f64, want: f64, relative: f64) {
    assert!((got - want).abs() <= relative * want.abs(), "{got} is not within {relative} of {want}");
}

/// The rows or the columns, whichever are fewer, are orthogonal and of length `gain`.
#[track_caller]
fn assert_orthogonal(matrix: &Array, gain: f64) {
    let axis = usize::from(matrix.shape[1] < matrix.shape[0]);
    let vectors = Vec::from_iter((0..matrix.shape[axis]).map(|index| matrix.slice(axis, index..index + 1)));
    let shape = [vectors.len(); 2];
    let overlaps = Array::from_fn(&shape, |at| vectors[at[0]].dot(&vectors[at[1]]) / (gain * gain));
    Tolerance::OfLargest(1e-3)
        .check(&overlaps, &Array::from_fn(&shape, |at| f64::from(at[0] == at[1])))
        .unwrap();
}

#[test]
fn a_seed_gives_the_same_weights_on_every_device() {
    for config in every_kind(8) {
        let want = weights(&AnyBlock::new(&config, &Device::flex()));
        for (name, device) in devices() {
            assert!(weights(&AnyBlock::new(&config, &device.autodiff())) == want, "{config:?} on {name}");
        }
    }
    let with_seed = |seed| weights(&GatedMlpConfig::new(8).init_with_seed(seed, &Device::flex()));
    assert!(with_seed(0) != with_seed(1));
}

#[test]
fn init_follows_the_devices_seed() {
    // No other test draws from the devices' generators there.
    in_fresh_process(concat!(module_path!(), "::init_follows_the_devices_seed"), || {
        for (name, device) in devices() {
            let two_blocks = || {
                device.seed(3);
                [(); 2].map(|()| weights(&GatedMlpConfig::new(8).init(&device)))
            };
            let (first, again) = (two_blocks(), two_blocks());
            assert!(first == again && first[0] != first[1], "on {name}");
        }
        String::new()
    });
}

#[test]
fn rwkv7_time_mix() {
    let config = Rwkv7TimeMixConfig::new(128).with_layer(1).with_layers(3);
    let start = weights(&config.init_with_seed(0, &Device::flex()));
    // Channel 80 is a quarter into the second head, so zig = -(31/63)², and ramp = 80/127 - 1/2.
    for (name, want) in [
        ("receptance_mix", 0.060_744),
        ("gate_mix", 0.060_744),
        ("decay_mix", 0.245_728),
        ("rate_mix", 0.245_728),
        ("key_mix", 0.196_947),
        ("value_mix", 0.196_947),
        ("decay_low_rank.up.bias", -3.508_703),
        ("rate_low_rank.up.bias", -0.210_669),
        ("residual_low_rank.up.bias", 0.678_031),
        ("removal_scale", 0.697_008),
        ("rate_blend", 1.02),
        ("bonus", -0.04),
        ("norm.weight", 0.752_898),
    ] {
        assert_near(start[name].values[80], want, 1e-5);
    }
    for (name, gain) in [("receptance", 1.0), ("value", 1.0), ("key", 0.1), ("gate_low_rank.up", 0.1)] {
        assert_orthogonal(&start[&format!("{name}.weight")], gain);
    }
    for name in ["output.weight", "decay_low_rank.down.weight", "norm.bias"] {
        assert_eq!(deviation(&start[name]), 0.0, "{name}");
    }

    let wide = weights(
        &Rwkv7TimeMixConfig::new(512).with_layer(1).with_layers(2).init_with_seed(0, &Device::flex()),
    );
    let ranks = ["decay", "rate", "residual", "gate"]
        .map(|name| wide[&format!("{name}_low_rank.up.weight")].shape[0]);
    assert_eq!(ranks, [64, 64, 32, 128]);
}

#[test]
fn rwkv7_channel_mix() {
    let config = Rwkv7ChannelMixConfig::new(32).with_layer(1).with_layers(2);
    let start = weights(&config.init_with_seed(0, &Device::flex()));
    assert_near(start["key_mix"].values[16], 1.0 - 0.5f64.powf(0.0625), 1e-6);
    assert_eq!(start["key.weight"].shape, [32, 128]);
    assert_orthogonal(&start["key.weight"], 1.0);
    assert_eq!(deviation(&start["value.weight"]), 0.0);
}

#[test]
fn large_draws_are_orthogonal_unbiased_and_the_same_on_any_threads() {
    // Wide and tall, each over several tasks and with a last one that is not full.
    for [width, hidden] in [[70, 1000], [1000, 70]] {
        let config = Rwkv7ChannelMixConfig::new(width).with_hidden_width(Some(hidden));
        let [alone, together] = [1, 5].map(|threads| {
            let pool = rayon::ThreadPoolBuilder::new().num_threads(threads).build().unwrap();
            pool.install(|| weights(&config.init_with_seed(0, &Device::flex())))
        });
        assert!(alone == together);
        assert_orthogonal(&alone["key.weight"], 1.0);
        // Reflections that are not given back their signs leave the diagonal negative.
        let negative = (0..70).filter(|&index| alone["key.weight"].at(&[index, index]) < 0.0).count();
        assert!((20..=50).contains(&negative), "{negative} of 70 are negative");
    }
}

#[test]
fn mamba2_with_1024_heads() {
    let config = Mamba2Config::new(64).with_expand(16).with_head_size(1).with_residual_blocks(4);
    let start = weights(&config.init_with_seed(0, &Device::flex()));
    let steps = sorted(&start["step_bias"], |bias| bias.exp().ln_1p());
    let rates = sorted(&start["log_decay_rate"], f64::exp);
    assert!(0.001 <= steps[0] && steps[1023] <= 0.1 && 1.0 <= rates[0] && rates[1023] <= 16.0);
    assert_near(steps[512], 0.01, 0.25);
    assert_near(rates[512], 8.5, 0.1);
    assert_eq!(start["skip"], Array::full(&[1024], 1.0));
    // A uniform draw's deviation is its bound over the root of 3.
    for (name, bound) in [("input.weight", 1.0 / 8.0), ("conv.weight", 0.5), ("output.weight", 1.0 / 64.0)] {
        assert_near(deviation(&start[name]) * 3f64.sqrt(), bound, 0.03);
    }
}

#[test]
fn gated_delta_net_with_10_000_heads_in_bf16() {
    let config =
        GatedDeltaNetConfig::new(2).with_key_size(1).with_value_size(1).with_value_heads(Some(10_000));
    let start = weights(&config.with_precision(Precision::Bf16).init_with_seed(0, &Device::flex()));
    assert!(start["log_decay_rate"].values.iter().all(|value| value.is_finite()));
    let rates = sorted(&start["log_decay_rate"], f64::exp);
    assert!(rates[0] < 0.1 && rates[9999] <= 16.0);
    for name in ["qkv.weight", "conv.weight", "gate.weight", "output.weight"] {
        assert_near(deviation(&start[name]), 0.02, 0.03);
    }
}
