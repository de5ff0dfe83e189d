//! A block of any kind, ours or a user's, as a module of one type.

use std::fmt::Debug;

use burn::{
    module::{
        Content, Devices, DisplaySettings, Module, ModuleDisplay, ModuleDisplayDefault, ModuleMapper,
        ModuleVisitor,
    },
    tensor::{Device, Tensor},
};

use super::{
    block_config::AnyConfig,
    erased_walk::{AnyMapper, AnyVisitor, Mapper, Visitor},
};
use crate::{
    Documents, Error,
    blocks::{Block, Precision, Stackable, State},
    ops::{Path, Plan},
};

/// Burn's records have the kind's name in each path, as they have an enum's variant. Our own names leave it out.
const CONTAINER: &str = "Enum:Block";

#[derive(Debug)]
pub(crate) struct AnyBlock(Box<dyn Member>);

impl AnyBlock {
    pub(super) fn new<C: Stackable>(config: C, block: C::Block) -> Self {
        Self(Box::new(Built { config, block, path: None }))
    }

    pub(super) fn get(&self) -> &dyn Member {
        &*self.0
    }

    pub(super) fn with_precision(self, precision: Precision) -> Self {
        self.0.change(Change::Precision(precision))
    }

    pub(super) fn with_path(self, path: Option<Path>) -> Self {
        self.0.change(Change::Path(path))
    }

    pub(super) fn into_reference(self) -> Option<Self> {
        self.0.into_reference()
    }
}

/// A block with its configuration.
pub(super) trait Member: Debug + Send + Sync {
    fn config(&self) -> &dyn AnyConfig;
    fn forward(
        &self,
        x: Tensor<3>,
        v_first: &mut Option<Tensor<3>>,
        documents: Option<&Documents>,
        state: Option<State>,
    ) -> Result<(Tensor<3>, State), Error>;
    fn plan(&self, x: &Tensor<3>, documents: Option<&Documents>) -> Result<Option<Plan>, Error>;
    fn reset(&self, state: State, flags: &[bool]) -> Result<State, Error>;
    fn into_reference(self: Box<Self>) -> Option<AnyBlock>;
    fn change(self: Box<Self>, change: Change) -> AnyBlock;
    fn boxed_clone(&self) -> AnyBlock;
    fn visit(&self, visitor: &mut dyn AnyVisitor);
    fn collect_devices(&self, devices: Devices) -> Devices;
    fn display(&self) -> &dyn ModuleDisplayDefault;
    fn format(&self, settings: DisplaySettings) -> String;
}

pub(super) enum Change<'a> {
    Map(&'a mut dyn AnyMapper),
    Fork(&'a Device),
    ToDevice(&'a Device),
    Train,
    Valid,
    Materialize,
    Precision(Precision),
    Path(Option<Path>),
}

#[derive(Clone, Debug)]
struct Built<C: Stackable> {
    config: C,
    block: C::Block,
    path: Option<Path>,
}

impl<C: Stackable> Member for Built<C> {
    fn config(&self) -> &dyn AnyConfig {
        &self.config
    }

    fn forward(
        &self,
        x: Tensor<3>,
        v_first: &mut Option<Tensor<3>>,
        documents: Option<&Documents>,
        state: Option<State>,
    ) -> Result<(Tensor<3>, State), Error> {
        C::forward_in_stack(&self.block, x, v_first, documents, state)
    }

    fn plan(&self, x: &Tensor<3>, documents: Option<&Documents>) -> Result<Option<Plan>, Error> {
        C::plan(&self.block, x, documents)
    }

    fn reset(&self, state: State, flags: &[bool]) -> Result<State, Error> {
        self.block.reset(state, flags)
    }

    fn into_reference(self: Box<Self>) -> Option<AnyBlock> {
        let Self { mut config, block, .. } = *self;
        Stackable::set_precision(&mut config, Precision::Input);
        Some(AnyBlock(Box::new(Self { config, block: block.into_reference()?, path: Some(Path::Reference) })))
    }

    fn change(self: Box<Self>, change: Change) -> AnyBlock {
        let Self { mut config, block, mut path } = *self;
        let block = match change {
            Change::Map(mapper) => block.map(&mut Mapper(mapper)),
            Change::Fork(device) => block.fork(device),
            Change::ToDevice(device) => block.to_device(device),
            Change::Train => block.train(),
            Change::Valid => block.valid(),
            Change::Materialize => block.materialize(),
            Change::Precision(precision) => {
                Stackable::set_precision(&mut config, precision);
                config.configure(block, path)
            }
            Change::Path(new) => {
                path = new;
                config.configure(block, path)
            }
        };
        AnyBlock(Box::new(Self { config, block, path }))
    }

    fn boxed_clone(&self) -> AnyBlock {
        AnyBlock(Box::new(self.clone()))
    }

    fn visit(&self, visitor: &mut dyn AnyVisitor) {
        self.block.visit(&mut Visitor(visitor));
    }

    fn collect_devices(&self, devices: Devices) -> Devices {
        self.block.collect_devices(devices)
    }

    fn display(&self) -> &dyn ModuleDisplayDefault {
        &self.block
    }

    fn format(&self, settings: DisplaySettings) -> String {
        self.block.format(settings)
    }
}

impl Clone for AnyBlock {
    fn clone(&self) -> Self {
        self.0.boxed_clone()
    }
}

impl Module for AnyBlock {
    fn visit<V: ModuleVisitor>(&self, visitor: &mut V) {
        let name = self.0.config().name();
        visitor.enter_module(name, CONTAINER);
        self.0.visit(visitor);
        visitor.exit_module(name, CONTAINER);
    }

    fn map<M: ModuleMapper>(self, mapper: &mut M) -> Self {
        let name = self.0.config().name();
        mapper.enter_module(name, CONTAINER);
        let mapped = self.0.change(Change::Map(mapper));
        mapper.exit_module(name, CONTAINER);
        mapped
    }

    fn collect_devices(&self, devices: Devices) -> Devices {
        self.0.collect_devices(devices)
    }

    fn fork(self, device: &Device) -> Self {
        self.0.change(Change::Fork(device))
    }

    fn to_device(self, device: &Device) -> Self {
        self.0.change(Change::ToDevice(device))
    }

    fn train(self) -> Self {
        self.0.change(Change::Train)
    }

    fn valid(&self) -> Self {
        self.clone().0.change(Change::Valid)
    }

    fn materialize(self) -> Self {
        self.0.change(Change::Materialize)
    }
}

impl ModuleDisplayDefault for AnyBlock {
    fn content(&self, content: Content) -> Option<Content> {
        self.0.display().content(content)
    }

    fn num_params(&self) -> usize {
        Module::num_params(self)
    }
}

impl ModuleDisplay for AnyBlock {
    fn format(&self, settings: DisplaySettings) -> String {
        self.0.format(settings)
    }
}
