//! Whole blocks, as functions of their inputs and their weights.

use std::sync::LazyLock;

use anyhow::Result;
use burn::{
    backend::DispatchTensor,
    module::{Module, ModuleMapper, ModuleVisitor, Param},
    tensor::{DType, Device, Distribution, Tensor},
};
use burn_recurrent::{
    blocks::{
        GatedDeltaNet, GatedDeltaNetConfig, GatedMlp, GatedMlpConfig, Rwkv7TimeMix, Rwkv7TimeMixConfig,
    },
    ops::Path,
};

use crate::{
    cases::{Called, Named},
    from_parts::UsersGatedDeltaNet,
};

pub const WIDTH: usize = 768;

static TIME_MIX: LazyLock<Rwkv7TimeMix> = LazyLock::new(|| {
    Rwkv7TimeMixConfig::new(WIDTH).with_layer(1).with_layers(12).init_with_seed(0, &Device::flex())
});
static GATED_DELTA: LazyLock<GatedDeltaNet> =
    LazyLock::new(|| GatedDeltaNetConfig::new(WIDTH).init_with_seed(0, &Device::flex()));
static FROM_PARTS: LazyLock<UsersGatedDeltaNet> =
    LazyLock::new(|| UsersGatedDeltaNet::new(WIDTH, &Device::flex()));
static MLP: LazyLock<GatedMlp> =
    LazyLock::new(|| GatedMlpConfig::new(WIDTH).init_with_seed(0, &Device::flex()));

#[derive(Clone, Copy, PartialEq)]
pub enum Block {
    /// Of a middle layer.
    TimeMix,
    GatedDelta,
    GatedDeltaFromParts,
    GatedMlp,
}

impl Block {
    /// Each is `[batch, time, WIDTH]`.
    pub fn input_names(self) -> &'static [&'static str] {
        if self == Self::TimeMix { &["x", "v_first"] } else { &["x"] }
    }

    /// The f32 start values, with noise in place of zeros, which would make the timed data zeros.
    pub fn weights(self, device: &Device) -> Vec<Named> {
        let mut upload = Upload { device, weights: Vec::new() };
        match self {
            Self::TimeMix => TIME_MIX.visit(&mut upload),
            Self::GatedDelta => GATED_DELTA.visit(&mut upload),
            Self::GatedDeltaFromParts => FROM_PARTS.visit(&mut upload),
            Self::GatedMlp => MLP.visit(&mut upload),
        }
        upload.weights
    }

    /// `tensors` are the inputs, and then the [`weights`](Self::weights).
    pub fn call(
        self,
        mut tensors: impl Iterator<Item = DispatchTensor>,
        path: Option<Path>,
        with_plan: bool,
    ) -> Result<Called> {
        let mut inputs =
            Vec::from_iter(tensors.by_ref().take(self.input_names().len()).map(Tensor::from_dispatch));
        let (x, weights) = (inputs.remove(0), &mut Replace(tensors));
        let (plan, y) = match self {
            Self::TimeMix => {
                let block = TIME_MIX.clone().map(weights).with_path(path);
                let plan = with_plan.then(|| block.plan(&x, None)).transpose()?;
                (plan, block.try_forward_with_v_first(x, inputs.pop(), None, None)?.0)
            }
            Self::GatedDelta => {
                let block = GATED_DELTA.clone().map(weights).with_path(path);
                (with_plan.then(|| block.plan(&x, None)).transpose()?, block.try_forward(x, None, None)?.0)
            }
            Self::GatedDeltaFromParts => (None, FROM_PARTS.clone().map(weights).forward(x)?),
            Self::GatedMlp => (None, MLP.clone().map(weights).try_forward(x)?),
        };
        Ok((plan, vec![y.into_dispatch()]))
    }
}

struct Upload<'a> {
    device: &'a Device,
    weights: Vec<Named>,
}

impl ModuleVisitor for Upload<'_> {
    fn visit_float<const D: usize>(&mut self, param: &Param<Tensor<D>>) {
        let (data, place) = (param.val().into_data(), (self.device, DType::F32));
        let weight = if data.iter::<f32>().all(|value| value == 0.0) {
            Tensor::<D>::random(param.dims(), Distribution::Normal(0.0, 0.02), place)
        } else {
            Tensor::from_data(data, place)
        };
        self.weights.push(("weights", weight.into_dispatch()));
    }
}

/// Gives a module these weights, in order.
pub struct Replace<I>(pub I);

impl<I: Iterator<Item = DispatchTensor>> ModuleMapper for Replace<I> {
    fn map_float<const D: usize>(&mut self, param: Param<Tensor<D>>) -> Param<Tensor<D>> {
        Param::initialized(param.id, Tensor::from_dispatch(self.0.next().expect("the case made this weight")))
    }
}
