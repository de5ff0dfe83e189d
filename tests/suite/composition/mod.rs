//! Every block as a part of a user's model.

mod checker;
mod contract;
mod finite_differences;
mod modules;
mod padding;
mod saved;
mod states;
mod ties;
mod users_blocks;
mod wrappers;

use burn::{
    module::{Module, ModuleMapper, ModuleVisitor, Param},
    tensor::{DType, Device, Tensor},
};

use crate::support::{Array, Random, Tolerance};

const WIDTH: usize = 8;

/// Calls a generic function with a small block of each kind, whose weights are all random.
macro_rules! for_each_block {
    ($device:expr, $function:ident $(, $argument:expr)*) => {{
        use burn_recurrent::blocks::*;

        use $crate::composition::{WIDTH, stirred};

        let delta = GatedDeltaNetConfig::new(WIDTH).with_key_size(4).with_value_size(4);
        $function(stirred(Rwkv7TimeMixConfig::new(WIDTH).with_head_size(4).init_with_seed(1, $device)) $(, $argument)*);
        $function(stirred(Rwkv7ChannelMixConfig::new(WIDTH).init_with_seed(1, $device)) $(, $argument)*);
        $function(stirred(delta.init_with_seed(1, $device)) $(, $argument)*);
        $function(stirred(KimiDeltaAttentionConfig::new(WIDTH).with_key_size(4).with_value_size(4).init_with_seed(1, $device)) $(, $argument)*);
        $function(stirred(Mamba3Config::new(WIDTH).with_head_size(4).with_state_size(4).init_with_seed(1, $device)) $(, $argument)*);
        $function($crate::composition::mamba2($device) $(, $argument)*);
        $function(stirred(GatedAttentionConfig::new(WIDTH).with_head_size(4).with_rotary_size(Some(2)).init_with_seed(1, $device)) $(, $argument)*);
        let attention = SelfAttentionConfig::new(WIDTH).with_head_size(4).with_rope_theta(Some(100.0));
        $function(stirred(attention.clone().with_norm_epsilon(Some(1e-6)).init_with_seed(1, $device)) $(, $argument)*);
        let scaled = Mamba2Config::new(WIDTH).with_head_size(4).with_state_size(4).with_heads(Some(3));
        let scaled = scaled.with_gated_norm(Some(GatedNorm::NormThenGate)).with_multipliers(Some([0.7, 1.1, 0.6, 1.3, 0.8]));
        let hybrid = ParallelHybridConfig::new(scaled, attention).with_input_multipliers(Some([1.2, 1.0]));
        $function(stirred(hybrid.with_output_multipliers(Some([0.5, 0.9])).init_with_seed(1, $device)) $(, $argument)*);
        $function(stirred(SquaredReluMlpConfig::new(WIDTH).init_with_seed(1, $device)) $(, $argument)*);
        $function(GruConfig::new(WIDTH, WIDTH).init_with_seed(1, $device) $(, $argument)*);
        $function(RnnConfig::new(WIDTH, WIDTH).init_with_seed(1, $device) $(, $argument)*);
        $function(stirred(GatedMlpConfig::new(WIDTH).init_with_seed(1, $device)) $(, $argument)*);
    }};
}
use for_each_block;

fn mamba2(device: &Device) -> burn_recurrent::blocks::Mamba2 {
    let config = burn_recurrent::blocks::Mamba2Config::new(WIDTH).with_head_size(4).with_state_size(4);
    stirred(config.init_with_seed(1, device))
}

/// Adds noise to every weight. Each call adds the same, so a second one gives another module again.
fn stirred<M: Module>(module: M) -> M {
    struct Stir(Random);

    impl ModuleMapper for Stir {
        fn map_float<const D: usize>(&mut self, param: Param<Tensor<D>>) -> Param<Tensor<D>> {
            param.map(|old| {
                let noise = self.0.normal(&old.dims());
                let new = Array::from_tensor(old.clone()).zip(&noise, |old, noise| old + 0.2 * noise);
                new.to_tensor(&old.device(), DType::F32).set_require_grad(old.is_require_grad())
            })
        }
    }

    module.map(&mut Stir(Random::new(2)))
}

fn leaves(module: &impl Module) -> Vec<Tensor<1>> {
    struct Leaves(Vec<Tensor<1>>);

    impl ModuleVisitor for Leaves {
        fn visit_float<const D: usize>(&mut self, param: &Param<Tensor<D>>) {
            self.0.push(Tensor::from_dispatch(param.val().into_dispatch()));
        }
    }

    let mut leaves = Leaves(Vec::new());
    module.visit(&mut leaves);
    leaves.0
}

fn weights(module: &impl Module) -> Vec<Array> {
    leaves(module).into_iter().map(Array::from_tensor).collect()
}

/// Of each weight, in order.
fn gradients(loss: Tensor<1>, module: &impl Module) -> Vec<Array> {
    let gradients = loss.backward();
    leaves(module).iter().map(|weight| Array::from_tensor(weight.grad(&gradients).unwrap())).collect()
}

fn input([batch, time]: [usize; 2], device: &Device) -> Tensor<3> {
    Random::new(time as u64).normal(&[batch, time, WIDTH]).to_tensor(device, DType::F32)
}

/// One row's tokens, as a batch.
fn cut(x: &Tensor<3>, row: usize, tokens: std::ops::Range<usize>) -> Tensor<3> {
    x.clone().narrow(0, row, 1).narrow(1, tokens.start, tokens.len())
}

#[track_caller]
fn assert_close<B, const D: usize>(got: Tensor<D>, want: Tensor<D>) {
    if let Err(message) = Tolerance::F32.check(&Array::from_tensor(got), &Array::from_tensor(want)) {
        panic!("{}: the result {message}", std::any::type_name::<B>());
    }
}
