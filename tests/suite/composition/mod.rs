//! Every block as a part of a user's model.

mod checker;
mod modules;
mod saved;
mod states;
mod wrappers;

use burn::{
    module::{Module, ModuleMapper, Param},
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
        $function($crate::composition::mamba2($device) $(, $argument)*);
        $function(stirred(GatedAttentionConfig::new(WIDTH).with_head_size(4).with_rotary_size(Some(2)).init_with_seed(1, $device)) $(, $argument)*);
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
