//! A module's parameters by name.

use std::collections::BTreeMap;

use burn::{
    backend::DispatchTensor,
    module::{Module, ModuleMapper, Param},
    tensor::{DType, Tensor},
};

use crate::support::{Array, Arrays, Random, track};

/// The parameters themselves, for asking about their gradients.
pub fn leaves(module: &impl Module) -> BTreeMap<String, DispatchTensor> {
    let mut leaves = BTreeMap::new();
    walk(module.clone(), |name, tensor| {
        leaves.insert(name, tensor.clone());
        tensor
    });
    leaves
}

pub fn weights(module: &impl Module) -> Arrays {
    leaves(module).into_iter().map(|(name, tensor)| (name, Array::download(tensor))).collect()
}

/// Replaces every parameter. The names and shapes must be exactly the module's.
pub fn set_weights<M: Module>(module: M, weights: &Arrays, dtype: DType) -> M {
    assert_eq!(Vec::from_iter(leaves(&module).keys()), Vec::from_iter(weights.keys()));
    walk(module, |name, old| {
        let old = Tensor::<1>::from_dispatch(old);
        assert_eq!(old.shape()[..], weights[&name].shape, "the shape of {name}");
        let new = weights[&name].upload(&old.device(), dtype);
        if old.is_autodiff() { track(new) } else { new }
    })
}

/// Fresh weights hide faults: RWKV-7's zero output projection makes every other gradient zero.
pub fn randomised(weights: &Arrays, random: &mut Random) -> Arrays {
    let draw = |(name, old): (&String, &Array)| {
        let new = match old.shape[..] {
            [_, _] if name.ends_with("conv.weight") => random.uniform(&old.shape, -0.8..0.8),
            [inputs, _] => random.normal(&old.shape).map(|x| x / (inputs as f64).sqrt()),
            _ if name.ends_with("norm.weight") => random.uniform(&old.shape, 0.5..1.5),
            _ if name.ends_with("_mix") => random.uniform(&old.shape, 0.0..1.0),
            // Steps then fall on both sides of the point where softplus changes formula.
            _ if name.ends_with("step_bias") => random.uniform(&old.shape, -3.0..-1.0),
            _ => random.uniform(&old.shape, -1.0..1.0),
        };
        (name.clone(), new.rounded(DType::F32))
    };
    weights.iter().map(draw).collect()
}

pub fn walk<M: Module>(module: M, change: impl FnMut(String, DispatchTensor) -> DispatchTensor) -> M {
    module.map(&mut Walk { path: Vec::new(), change })
}

struct Walk<F> {
    path: Vec<String>,
    change: F,
}

impl<F: FnMut(String, DispatchTensor) -> DispatchTensor> ModuleMapper for Walk<F> {
    fn enter_module(&mut self, name: &str, _: &str) {
        self.path.push(name.into());
    }

    fn exit_module(&mut self, _: &str, _: &str) {
        self.path.pop();
    }

    fn map_float<const D: usize>(&mut self, param: Param<Tensor<D>>) -> Param<Tensor<D>> {
        let is_field = |name: &&String| !name.starts_with(char::is_uppercase);
        let name = Vec::from_iter(self.path.iter().filter(is_field).cloned()).join(".");
        param.map(|tensor| Tensor::from_dispatch((self.change)(name, tensor.into_dispatch())))
    }
}
