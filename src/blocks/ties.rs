//! Parameters that occur more than once in a module, as those of two clones do.
//!
//! Burn's optimizers update only the first occurrence of an id, and `train` and `fork` give each occurrence
//! a tensor of its own. Either would untie them.

use std::collections::{HashMap, HashSet};

use burn::{
    backend::DispatchTensor,
    module::{Module, ModuleMapper, ModuleVisitor, Param, ParamId},
    tensor::Tensor,
};

/// Gives each later occurrence of a parameter the first one's tensor, so that their gradients add up there.
pub(crate) fn retied<M: Module>(module: M) -> M {
    tie(module, false)
}

/// As [`retied`], but an occurrence with other values than the first becomes a parameter of its own. A clone
/// keeps its ids even when a mapper has replaced its values.
pub(crate) fn tied_where_equal<M: Module>(module: M) -> M {
    tie(module, true)
}

fn tie<M: Module>(module: M, only_equal: bool) -> M {
    let mut ids = Ids::default();
    module.visit(&mut ids);
    if ids.repeated.is_empty() {
        return module;
    }
    module.map(&mut Tie { repeated: ids.repeated, firsts: HashMap::new(), only_equal })
}

#[derive(Default)]
struct Ids {
    seen: HashSet<ParamId>,
    repeated: HashSet<ParamId>,
}

impl ModuleVisitor for Ids {
    fn visit_float<const D: usize>(&mut self, param: &Param<Tensor<D>>) {
        if !self.seen.insert(param.id) {
            self.repeated.insert(param.id);
        }
    }
}

struct Tie {
    repeated: HashSet<ParamId>,
    firsts: HashMap<ParamId, DispatchTensor>,
    only_equal: bool,
}

impl ModuleMapper for Tie {
    fn map_float<const D: usize>(&mut self, mut param: Param<Tensor<D>>) -> Param<Tensor<D>> {
        if !self.repeated.contains(&param.id) {
            return param;
        }
        let Some(first) = self.firsts.get(&param.id).cloned().map(Tensor::<D>::from_dispatch) else {
            self.firsts.insert(param.id, param.val().into_dispatch());
            return param;
        };
        if self.only_equal && first.to_data() != param.val().to_data() {
            param.id = ParamId::new();
            return param;
        }
        param.map(|_| first)
    }
}
