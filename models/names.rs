//! Walks a module's parameters under the names that checkpoints and optimizer recipes use.

use burn::{
    module::{Module, ModuleMapper, Param},
    tensor::Tensor,
};

/// Something done to each parameter. A closure cannot be generic over the rank.
pub(crate) trait NamedMapper {
    fn map<const D: usize>(&mut self, name: &str, param: Param<Tensor<D>>) -> Param<Tensor<D>>;
}

/// A name is the path of fields, such as `blocks.0.block.key.weight`, without enums' variants.
pub(crate) fn map_named<M: Module>(module: M, mapper: &mut impl NamedMapper) -> M {
    module.map(&mut Walk { fields: Vec::new(), mapper })
}

struct Walk<'a, N> {
    fields: Vec<String>,
    mapper: &'a mut N,
}

impl<N: NamedMapper> ModuleMapper for Walk<'_, N> {
    fn enter_module(&mut self, name: &str, container: &str) {
        if !container.starts_with("Enum:") {
            self.fields.push(name.into());
        }
    }

    fn exit_module(&mut self, _: &str, container: &str) {
        if !container.starts_with("Enum:") {
            self.fields.pop();
        }
    }

    fn map_float<const D: usize>(&mut self, param: Param<Tensor<D>>) -> Param<Tensor<D>> {
        self.mapper.map(&self.fields.join("."), param)
    }
}
