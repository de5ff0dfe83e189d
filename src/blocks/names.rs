//! Walks a module's parameters under the names that checkpoints and optimizer recipes use.

use burn::{
    module::{Module, ModuleMapper, Param, ParamId},
    tensor::Tensor,
};

/// The matrices that are filters, factors of a product, or a column for each head.
const NOT_PROJECTIONS: [&str; 4] = [".conv.", "_low_rank.", ".step.", ".beta."];

/// Something done to each parameter. A closure cannot be generic over the rank.
pub(crate) trait NamedMapper {
    fn map<const D: usize>(&mut self, name: &str, param: Param<Tensor<D>>) -> Param<Tensor<D>>;
}

/// A name is the path of fields, such as `blocks.0.block.key.weight`, without enums' variants.
pub(crate) fn map_named<M: Module>(module: M, mapper: &mut impl NamedMapper) -> M {
    module.map(&mut Walk { fields: Vec::new(), mapper })
}

pub(crate) struct Weight {
    pub name: String,
    pub id: ParamId,
    pub shape: Vec<usize>,
}

/// In the order of the fields. It makes no lazy parameter.
pub(crate) fn list<M: Module>(module: &M) -> Vec<Weight> {
    let mut weights = Vec::new();
    map_named(module.clone(), &mut weights);
    weights
}

impl NamedMapper for Vec<Weight> {
    fn map<const D: usize>(&mut self, name: &str, param: Param<Tensor<D>>) -> Param<Tensor<D>> {
        self.push(Weight { name: name.into(), id: param.id, shape: param.lazy_shape().to_vec() });
        param
    }
}

/// Whether a language model's weight is one of its blocks' large matrices.
pub(crate) fn is_projection(name: &str, shape: &[usize]) -> bool {
    let is_matrix = shape.len() == 2 && name.ends_with(".weight");
    is_matrix && name.starts_with("blocks.") && !NOT_PROJECTIONS.iter().any(|part| name.contains(part))
}

/// When a language model first reads a weight: 0 in the embedding, `N + 1` in block `N`, and last in the head.
pub(crate) fn stage(name: &str) -> usize {
    match name.strip_prefix("blocks.").and_then(|rest| rest.split('.').next()?.parse::<usize>().ok()) {
        Some(block) => block + 1,
        None if name.starts_with("embedding") => 0,
        None => usize::MAX,
    }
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
