//! How training treats a parameter, as the module that owns it declares.

use std::{
    ops::{Deref, DerefMut},
    sync::Arc,
};

use burn::{
    module::{
        Content, Devices, DisplaySettings, Module, ModuleDisplay, ModuleDisplayDefault, ModuleMapper,
        ModuleVisitor,
    },
    tensor::Device,
};

/// Burn tells a visitor nothing but the names of the modules that it enters. So a role travels as the name of
/// an empty module of the first type, and ends at one of the second. Neither is part of any parameter's path.
const ROLE_BEGINS: &str = "Role:begins";
const ROLE_ENDS: &str = "Role:ends";

/// How [`ClippedAdamW`](crate::train::ClippedAdamW), Muon and LoRA treat some parameters. [`WithRole`]
/// declares one. What it leaves unset stays as the enclosing role has it, or else as this table does:
///
/// | Parameter | Weight decay | Muon and LoRA |
/// |---|---|---|
/// | the weight of a [`Linear`](burn::nn::Linear) | yes | yes |
/// | any other of two or more axes | yes | no |
/// | a vector | no | no |
///
/// The rate factors of nested roles multiply.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Role {
    decay: Option<bool>,
    muon: Option<bool>,
    lora: Option<bool>,
    rate_factor: f64,
    bias_rate_factor: f64,
}

impl Default for Role {
    fn default() -> Self {
        Self::new()
    }
}

impl Role {
    /// For a linear layer that is no projection between hidden states, such as a head or a gate with a column
    /// for each head. Muon and LoRA leave it alone.
    pub const NO_PROJECTION: Self = Self::new().with_muon(false).with_lora(false);

    /// For what has no reason to be near zero, such as a learnt start state.
    pub const NO_DECAY: Self = Self::new().with_decay(false);

    /// A role that changes nothing.
    pub const fn new() -> Self {
        Self { decay: None, muon: None, lora: None, rate_factor: 1.0, bias_rate_factor: 1.0 }
    }

    /// Whether weight decay applies.
    pub const fn with_decay(self, decay: bool) -> Self {
        Self { decay: Some(decay), ..self }
    }

    /// Whether Muon, if it is used, trains the matrices.
    pub const fn with_muon(self, muon: bool) -> Self {
        Self { muon: Some(muon), ..self }
    }

    /// Whether LoRA adapts the matrices.
    pub const fn with_lora(self, lora: bool) -> Self {
        Self { lora: Some(lora), ..self }
    }

    /// Multiplies the learning rate. The optimizer refuses a factor that is negative or not finite.
    pub const fn with_rate_factor(self, rate_factor: f64) -> Self {
        Self { rate_factor, ..self }
    }

    /// Multiplies the learning rate again, for the biases of linear layers alone.
    pub const fn with_bias_rate_factor(self, bias_rate_factor: f64) -> Self {
        Self { bias_rate_factor, ..self }
    }

    fn inside(self, outer: Self) -> Self {
        Self {
            decay: self.decay.or(outer.decay),
            muon: self.muon.or(outer.muon),
            lora: self.lora.or(outer.lora),
            rate_factor: self.rate_factor * outer.rate_factor,
            bias_rate_factor: self.bias_rate_factor * outer.bias_rate_factor,
        }
    }

    /// The factors go as bits, since JSON has no NaN.
    fn encode(self) -> String {
        let factors = [self.rate_factor, self.bias_rate_factor].map(f64::to_bits);
        serde_json::json!([[self.decay, self.muon, self.lora], factors]).to_string()
    }

    fn decode(text: &str) -> Self {
        let ([decay, muon, lora], factors): ([Option<bool>; 3], [u64; 2]) =
            serde_json::from_str(text).expect("`encode` wrote it");
        let [rate_factor, bias_rate_factor] = factors.map(f64::from_bits);
        Self { decay, muon, lora, rate_factor, bias_rate_factor }
    }
}

/// A parameter or a module with a [`Role`] for all of its parameters. It dereferences to what it holds, and
/// changes no parameter's name. The role belongs to the module's structure, as a configuration does, so it
/// lasts through cloning, loading a record and moving to another device.
///
/// ```
/// use burn::{
///     module::{Module, Param},
///     nn::{Linear, LinearConfig},
///     tensor::{Device, Tensor},
/// };
/// use burn_recurrent::blocks::{Role, WithRole};
///
/// #[derive(Module, Debug)]
/// struct Tagger {
///     positions: WithRole<Param<Tensor<2>>>,
///     head: WithRole<Linear>,
/// }
///
/// let device = Device::flex().autodiff();
/// let tagger = Tagger {
///     positions: WithRole::new(Param::from_tensor(Tensor::zeros([16, 8], &device)), Role::NO_DECAY),
///     head: WithRole::new(LinearConfig::new(8, 3).init(&device), Role::NO_PROJECTION.with_rate_factor(10.0)),
/// };
/// assert_eq!(tagger.head.forward(tagger.positions.val()).dims(), [16, 3]);
/// ```
#[derive(Clone, Debug)]
pub struct WithRole<M> {
    module: M,
    encoded_role: Arc<str>,
}

impl<M> WithRole<M> {
    /// Declares the role.
    pub fn new(module: M, role: Role) -> Self {
        Self { module, encoded_role: role.encode().into() }
    }

    /// What it holds, without the role.
    pub fn into_inner(self) -> M {
        self.module
    }

    fn change(self, change: impl FnOnce(M) -> M) -> Self {
        Self { module: change(self.module), encoded_role: self.encoded_role }
    }
}

impl<M> Deref for WithRole<M> {
    type Target = M;

    fn deref(&self) -> &M {
        &self.module
    }
}

impl<M> DerefMut for WithRole<M> {
    fn deref_mut(&mut self) -> &mut M {
        &mut self.module
    }
}

impl<M: Module> Module for WithRole<M> {
    fn visit<V: ModuleVisitor>(&self, visitor: &mut V) {
        self.module.visit(visitor);
    }

    fn map<P: ModuleMapper>(self, mapper: &mut P) -> Self {
        let announce = |mapper: &mut P, name: &str, container: &str| {
            mapper.enter_module(name, container);
            mapper.exit_module(name, container);
        };
        announce(mapper, &self.encoded_role, ROLE_BEGINS);
        let mapped = self.change(|module| module.map(mapper));
        announce(mapper, "", ROLE_ENDS);
        mapped
    }

    fn collect_devices(&self, devices: Devices) -> Devices {
        self.module.collect_devices(devices)
    }

    fn fork(self, device: &Device) -> Self {
        self.change(|module| module.fork(device))
    }

    fn to_device(self, device: &Device) -> Self {
        self.change(|module| module.to_device(device))
    }

    fn train(self) -> Self {
        self.change(M::train)
    }

    fn valid(&self) -> Self {
        Self { module: self.module.valid(), encoded_role: self.encoded_role.clone() }
    }

    fn materialize(self) -> Self {
        self.change(M::materialize)
    }
}

impl<M: ModuleDisplay> ModuleDisplayDefault for WithRole<M> {
    fn content(&self, content: Content) -> Option<Content> {
        self.module.content(content)
    }

    fn num_params(&self) -> usize {
        self.module.num_params()
    }
}

impl<M: ModuleDisplay> ModuleDisplay for WithRole<M> {
    fn format(&self, settings: DisplaySettings) -> String {
        self.module.format(settings)
    }
}

/// What the roles around one parameter come to.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Treatment {
    pub decays: bool,
    pub rate_factor: f64,
    pub takes_muon: bool,
    pub takes_lora: bool,
}

impl Treatment {
    /// That of a vector without a role.
    pub const PLAIN: Self = Self { decays: false, rate_factor: 1.0, takes_muon: false, takes_lora: false };
}

/// Follows a mapper through a module, to tell each parameter's treatment.
#[derive(Default)]
pub(crate) struct Roles {
    /// Each is combined with those before it.
    open: Vec<Role>,
    /// For each module that the mapper is in.
    is_linear: Vec<bool>,
}

impl Roles {
    pub fn enter_module(&mut self, name: &str, container: &str) {
        match container {
            ROLE_BEGINS => self.open.push(Role::decode(name).inside(self.current())),
            ROLE_ENDS => drop(self.open.pop()),
            _ => {}
        }
        self.is_linear.push(container == "Struct:Linear");
    }

    pub fn exit_module(&mut self) {
        self.is_linear.pop();
    }

    /// Of the parameter of this rank that the mapper has reached.
    pub fn treatment(&self, rank: usize) -> Treatment {
        let (role, in_linear) = (self.current(), self.is_linear.last() == Some(&true));
        let bias_factor = if in_linear && rank == 1 { role.bias_rate_factor } else { 1.0 };
        Treatment {
            decays: role.decay.unwrap_or(rank > 1),
            rate_factor: role.rate_factor * bias_factor,
            takes_muon: rank == 2 && role.muon.unwrap_or(in_linear),
            takes_lora: rank == 2 && role.lora.unwrap_or(in_linear),
        }
    }

    fn current(&self) -> Role {
        self.open.last().copied().unwrap_or_default()
    }
}
