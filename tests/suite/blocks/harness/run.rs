use burn::{
    backend::{DispatchTensor, TensorMetadata},
    module::Module,
    tensor::{DType, Device, Tensor},
};
use burn_recurrent::{
    Documents, Error,
    blocks::{
        GatedDeltaNet, GatedMlp, KimiDeltaAttention, Mamba2, Precision, Rwkv7ChannelMix, Rwkv7TimeMix, State,
    },
    models::BlockConfig,
    ops::Path,
};

use super::{Case, leaves, set_weights};
use crate::{
    ops::harness::Tensors,
    support::{Array, Arrays, Target, backward, gradient, track},
};

#[derive(Module, Debug)]
#[expect(clippy::large_enum_variant, reason = "a boxed module is no module")]
pub enum AnyBlock {
    TimeMix(Rwkv7TimeMix),
    ChannelMix(Rwkv7ChannelMix),
    GatedDelta(GatedDeltaNet),
    Mamba(Mamba2),
    Mlp(GatedMlp),
    Kda(KimiDeltaAttention),
}

impl AnyBlock {
    pub fn new(config: &BlockConfig, device: &Device) -> Self {
        match config {
            BlockConfig::Rwkv7TimeMix(config) => Self::TimeMix(config.init_with_seed(0, device)),
            BlockConfig::Rwkv7ChannelMix(config) => Self::ChannelMix(config.init_with_seed(0, device)),
            BlockConfig::GatedDeltaNet(config) => Self::GatedDelta(config.init_with_seed(0, device)),
            BlockConfig::Mamba2(config) => Self::Mamba(config.init_with_seed(0, device)),
            BlockConfig::GatedMlp(config) => Self::Mlp(config.init_with_seed(0, device)),
            BlockConfig::KimiDeltaAttention(config) => Self::Kda(config.init_with_seed(0, device)),
            other => panic!("the tests do not know {other:?}"),
        }
    }

    pub fn with(self, path: Option<Path>, precision: Precision) -> Self {
        match self {
            Self::TimeMix(block) => Self::TimeMix(block.with_path(path).with_precision(precision)),
            Self::ChannelMix(block) => Self::ChannelMix(block.with_path(path).with_precision(precision)),
            Self::GatedDelta(block) => Self::GatedDelta(block.with_path(path).with_precision(precision)),
            Self::Mamba(block) => Self::Mamba(block.with_path(path).with_precision(precision)),
            Self::Kda(block) => Self::Kda(block.with_path(path).with_precision(precision)),
            Self::Mlp(block) => Self::Mlp(block.with_precision(precision)),
        }
    }

    /// Takes and returns tensors under a [`Case`]'s names.
    pub fn forward(&self, inputs: &Tensors, documents: Option<&Documents>) -> Result<Tensors, Error> {
        let state = State::default().with_recurrent(inputs.optional("recurrent"));
        let (x, state) = (inputs.get("x"), Some(state.with_history(inputs.optional("history"))));
        let mut made = None;
        let (y, state) = match self {
            Self::TimeMix(block) => {
                let given = inputs.optional("v_first");
                let (y, v_first, state) =
                    block.try_forward_with_v_first(x, given.clone(), documents, state)?;
                made = given.is_none().then_some(v_first);
                (y, state)
            }
            Self::ChannelMix(block) => block.try_forward(x, documents, state)?,
            Self::GatedDelta(block) => block.try_forward(x, documents, state)?,
            Self::Mamba(block) => block.try_forward(x, documents, state)?,
            Self::Kda(block) => block.try_forward(x, documents, state)?,
            Self::Mlp(block) => (block.try_forward(x)?, State::default()),
        };
        let outputs = [
            ("y", Some(y.into_dispatch())),
            ("v_first", made.map(Tensor::into_dispatch)),
            ("recurrent", state.recurrent().cloned().map(Tensor::into_dispatch)),
            ("history", state.history().cloned().map(Tensor::into_dispatch)),
        ];
        Ok(Tensors(outputs.into_iter().filter_map(|(name, tensor)| Some((name.into(), tensor?))).collect()))
    }

    fn forward_in_pieces(&self, inputs: &Tensors, pieces: &[usize]) -> Result<Tensors, Error> {
        let is_per_token = |name: &str| ["x", "y", "v_first"].contains(&name);
        let (mut carried, mut joined, mut start) = (inputs.clone(), Tensors::default(), 0);
        for &length in pieces {
            for name in inputs.0.keys().filter(|name| is_per_token(name)) {
                carried
                    .0
                    .insert(name.clone(), inputs.get::<3>(name).narrow(1, start, length).into_dispatch());
            }
            for (name, mut output) in self.forward(&carried, None)?.0 {
                if !is_per_token(&name) {
                    carried.0.insert(name.clone(), output.clone());
                } else if let Some(before) = joined.optional::<3>(&name) {
                    output = Tensor::cat(vec![before, Tensor::from_dispatch(output)], 1).into_dispatch();
                }
                joined.0.insert(name, output);
            }
            start += length;
        }
        Ok(joined)
    }
}

impl Case {
    /// Returns every `out.*` and, if there are cotangents, a `grad.*` for each input and weight.
    /// A bf16 target stands for f32 inputs and [`Precision::Bf16`].
    pub fn run(&self, target: &Target) -> Result<Arrays, String> {
        let precision = if target.is_half() { Precision::Bf16 } else { Precision::Input };
        let block = AnyBlock::new(&self.config, &target.device.clone().autodiff());
        let block = set_weights(block, &self.weights, target.wide_dtype()).with(Some(target.path), precision);
        self.run_with(target, Tensors(leaves(&block)), |inputs| match &self.pieces {
            Some(pieces) => block.forward_in_pieces(inputs, pieces),
            None => block.forward(inputs, self.documents.as_ref()),
        })
    }

    pub(super) fn run_with(
        &self,
        target: &Target,
        weights: Tensors,
        forward: impl FnOnce(&Tensors) -> Result<Tensors, Error>,
    ) -> Result<Arrays, String> {
        let dtype = target.wide_dtype();
        let inputs = tracked(&self.inputs, &target.device, dtype);
        let outputs = forward(&inputs).map_err(|error| error.to_string())?.0;
        let mut results: Vec<_> =
            outputs.iter().map(|(name, y)| (format!("out.{name}"), y.clone())).collect();
        if !self.cotangents.is_empty() {
            let pair = |(name, cotangent): (&String, &Array)| {
                (outputs[name].clone(), cotangent.upload(&target.device, dtype))
            };
            let gradients = backward(self.cotangents.iter().map(pair).collect());
            let leaves = inputs.0.iter().chain(&weights.0);
            results.extend(
                leaves.filter_map(|(name, x)| Some((format!("grad.{name}"), gradient(x, &gradients)?))),
            );
        }
        let download = |(name, tensor): (String, DispatchTensor)| match tensor.dtype() {
            found if found == dtype => Ok((name, Array::download(tensor))),
            found => Err(format!("{name} is {found:?}, not {dtype:?}")),
        };
        results.into_iter().map(download).collect()
    }
}

pub(super) fn tracked(arrays: &Arrays, device: &Device, dtype: DType) -> Tensors {
    let device = device.clone().autodiff();
    Tensors(arrays.iter().map(|(name, array)| (name.clone(), track(array.upload(&device, dtype)))).collect())
}
