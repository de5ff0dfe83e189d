//! Burn's visitors and mappers as trait objects, so that they can enter a module whose type is not known.
//!
//! Their methods are generic over a parameter's rank, so a parameter crosses as `Any` and is downcast again.

use std::any::Any;

use burn::{
    module::{Flag, ModuleMapper, ModuleVisitor, Param},
    tensor::{Bool, Int, Tensor},
};

/// The highest rank that Burn's own erased modules take.
const MAX_RANK: usize = 8;
const KNOWN_TYPE: &str = "every kind and rank of parameter is listed";

/// Expands `$case!(type, visitor's method, mapper's method)` for each type of parameter.
macro_rules! each_parameter {
    ($case:ident) => {
        each_parameter!($case, 0 1 2 3 4 5 6 7 8);
        $case!(Flag, visit_flag, map_flag);
    };
    ($case:ident, $($rank:literal)*) => {
        $($case!(Tensor<$rank>, visit_float, map_float);)*
        $($case!(Tensor<$rank, Int>, visit_int, map_int);)*
        $($case!(Tensor<$rank, Bool>, visit_bool, map_bool);)*
    };
}

pub(super) trait AnyVisitor {
    fn enter(&mut self, name: &str, container: &str);
    fn exit(&mut self, name: &str, container: &str);
    fn visit_any(&mut self, param: &dyn Any);
}

pub(super) trait AnyMapper {
    fn enter(&mut self, name: &str, container: &str);
    fn exit(&mut self, name: &str, container: &str);
    /// Replaces the parameter in an `Option<Param<_>>`.
    fn map_any(&mut self, slot: &mut dyn Any);
}

impl<V: ModuleVisitor> AnyVisitor for V {
    fn enter(&mut self, name: &str, container: &str) {
        self.enter_module(name, container);
    }

    fn exit(&mut self, name: &str, container: &str) {
        self.exit_module(name, container);
    }

    fn visit_any(&mut self, param: &dyn Any) {
        macro_rules! case {
            ($value:ty, $visit:ident, $map:ident) => {
                if let Some(param) = param.downcast_ref::<Param<$value>>() {
                    return self.$visit(param);
                }
            };
        }
        each_parameter!(case);
        unreachable!("{KNOWN_TYPE}")
    }
}

impl<M: ModuleMapper> AnyMapper for M {
    fn enter(&mut self, name: &str, container: &str) {
        self.enter_module(name, container);
    }

    fn exit(&mut self, name: &str, container: &str) {
        self.exit_module(name, container);
    }

    fn map_any(&mut self, slot: &mut dyn Any) {
        macro_rules! case {
            ($value:ty, $visit:ident, $map:ident) => {
                if let Some(slot) = slot.downcast_mut::<Option<Param<$value>>>() {
                    *slot = slot.take().map(|param| self.$map(param));
                    return;
                }
            };
        }
        each_parameter!(case);
        unreachable!("{KNOWN_TYPE}")
    }
}

/// Turns the trait object back into a visitor.
pub(super) struct Visitor<'a>(pub &'a mut dyn AnyVisitor);

/// Turns the trait object back into a mapper.
pub(super) struct Mapper<'a>(pub &'a mut dyn AnyMapper);

fn check_rank<const D: usize>() {
    const { assert!(D <= MAX_RANK, "a parameter of a block in a stack has at most eight axes") }
}

impl ModuleVisitor for Visitor<'_> {
    fn enter_module(&mut self, name: &str, container: &str) {
        self.0.enter(name, container);
    }

    fn exit_module(&mut self, name: &str, container: &str) {
        self.0.exit(name, container);
    }

    fn visit_float<const D: usize>(&mut self, param: &Param<Tensor<D>>) {
        check_rank::<D>();
        self.0.visit_any(param);
    }

    fn visit_int<const D: usize>(&mut self, param: &Param<Tensor<D, Int>>) {
        check_rank::<D>();
        self.0.visit_any(param);
    }

    fn visit_bool<const D: usize>(&mut self, param: &Param<Tensor<D, Bool>>) {
        check_rank::<D>();
        self.0.visit_any(param);
    }

    fn visit_flag(&mut self, flag: &Param<Flag>) {
        self.0.visit_any(flag);
    }
}

impl Mapper<'_> {
    fn map<P: Any>(&mut self, param: P) -> P {
        let mut slot = Some(param);
        self.0.map_any(&mut slot);
        slot.expect("a mapper puts a parameter back")
    }
}

impl ModuleMapper for Mapper<'_> {
    fn enter_module(&mut self, name: &str, container: &str) {
        self.0.enter(name, container);
    }

    fn exit_module(&mut self, name: &str, container: &str) {
        self.0.exit(name, container);
    }

    fn map_float<const D: usize>(&mut self, param: Param<Tensor<D>>) -> Param<Tensor<D>> {
        self.map(param)
    }

    fn map_int<const D: usize>(&mut self, param: Param<Tensor<D, Int>>) -> Param<Tensor<D, Int>> {
        self.map(param)
    }

    fn map_bool<const D: usize>(&mut self, param: Param<Tensor<D, Bool>>) -> Param<Tensor<D, Bool>> {
        self.map(param)
    }

    fn map_flag(&mut self, flag: Param<Flag>) -> Param<Flag> {
        self.map(flag)
    }
}
