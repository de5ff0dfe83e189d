//! The language model's stack, under the names that its weights have in checkpoints and records.

use burn::{
    module::{Content, Devices, Module, ModuleDisplay, ModuleDisplayDefault, ModuleMapper, ModuleVisitor},
    tensor::Device,
};

use super::Stack;

/// The field that holds an [`Inlined`], as Burn's derive announces it.
const FIELD: &str = "stack";
const OWNER: &str = "Struct:LanguageModel";

/// A stack whose fields count as the model's own: `blocks.0`, not `stack.blocks.0`. It steps out of its field
/// for the length of a walk.
#[derive(Clone, Debug)]
pub(super) struct Inlined(pub Stack);

impl Module for Inlined {
    fn visit<V: ModuleVisitor>(&self, visitor: &mut V) {
        visitor.exit_module(FIELD, OWNER);
        self.0.visit(visitor);
        visitor.enter_module(FIELD, OWNER);
    }

    fn map<M: ModuleMapper>(self, mapper: &mut M) -> Self {
        mapper.exit_module(FIELD, OWNER);
        let stack = self.0.map(mapper);
        mapper.enter_module(FIELD, OWNER);
        Self(stack)
    }

    fn num_params(&self) -> usize {
        Module::num_params(&self.0)
    }

    fn collect_devices(&self, devices: Devices) -> Devices {
        self.0.collect_devices(devices)
    }

    fn fork(self, device: &Device) -> Self {
        Self(self.0.fork(device))
    }

    fn to_device(self, device: &Device) -> Self {
        Self(self.0.to_device(device))
    }

    fn train(self) -> Self {
        Self(self.0.train())
    }

    fn valid(&self) -> Self {
        Self(self.0.valid())
    }

    fn materialize(self) -> Self {
        Self(self.0.materialize())
    }
}

impl ModuleDisplayDefault for Inlined {
    fn content(&self, content: Content) -> Option<Content> {
        self.0.content(content)
    }

    fn num_params(&self) -> usize {
        Module::num_params(self)
    }
}

impl ModuleDisplay for Inlined {}
