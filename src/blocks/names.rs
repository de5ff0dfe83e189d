//! Walks a module's parameters, with the names that checkpoints use and the roles that training follows.

use burn::{
    module::{Module, ModuleMapper, Param, ParamId},
    tensor::Tensor,
};

use super::role::{Roles, Treatment};

/// Something done to each parameter. A closure cannot be generic over the rank.
pub(crate) trait NamedMapper {
    fn map<const D: usize>(&mut self, name: &str, param: Param<Tensor<D>>) -> Param<Tensor<D>>;

    /// Comes just before each [`map`](Self::map), with the treatment of its parameter.
    fn note_treatment(&mut self, _: Treatment) {}
}

/// A name is the path of fields, such as `blocks.0.block.key.weight`, without enums' variants.
pub(crate) fn map_named<M: Module>(module: M, mapper: &mut impl NamedMapper) -> M {
    module.map(&mut Walk { fields: Vec::new(), roles: Roles::default(), mapper })
}

pub(crate) struct Weight {
    pub name: String,
    pub id: ParamId,
    pub shape: Vec<usize>,
    pub treatment: Treatment,
}

/// In the order of the fields. It makes no lazy parameter.
pub(crate) fn list<M: Module>(module: &M) -> Vec<Weight> {
    let mut list = List { weights: Vec::new(), treatment: Treatment::PLAIN };
    map_named(module.clone(), &mut list);
    list.weights
}

struct List {
    weights: Vec<Weight>,
    treatment: Treatment,
}

impl NamedMapper for List {
    fn note_treatment(&mut self, treatment: Treatment) {
        self.treatment = treatment;
    }

    fn map<const D: usize>(&mut self, name: &str, param: Param<Tensor<D>>) -> Param<Tensor<D>> {
        let (shape, treatment) = (param.lazy_shape().to_vec(), self.treatment);
        self.weights.push(Weight { name: name.into(), id: param.id, shape, treatment });
        param
    }
}

struct Walk<'a, N> {
    fields: Vec<String>,
    roles: Roles,
    mapper: &'a mut N,
}

impl<N: NamedMapper> ModuleMapper for Walk<'_, N> {
    fn enter_module(&mut self, name: &str, container: &str) {
        self.roles.enter_module(name, container);
        if !container.starts_with("Enum:") {
            self.fields.push(name.into());
        }
    }

    fn exit_module(&mut self, _: &str, container: &str) {
        self.roles.exit_module();
        if !container.starts_with("Enum:") {
            self.fields.pop();
        }
    }

    fn map_float<const D: usize>(&mut self, param: Param<Tensor<D>>) -> Param<Tensor<D>> {
        self.mapper.note_treatment(self.roles.treatment(D));
        self.mapper.map(&self.fields.join("."), param)
    }
}
