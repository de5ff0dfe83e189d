//! Each recurrence, described once. Shared code reads a description, and never asks whose it is.

use super::Form;

/// A recurrence with its options. The outputs are always `[y, final state]`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Operation {
    Wkv7 {
        min_log_decay: Option<f64>,
    },
    GatedDelta {
        scale: f64,
        l2_norm_epsilon: Option<f64>,
    },
    /// Kimi Delta Attention, with a key head for each value head.
    Kda {
        scale: f64,
        l2_norm_epsilon: Option<f64>,
    },
    Ssd,
    /// What is left of Mamba-3 once its keys are turned and shifted.
    GatedLinear,
}

impl Operation {
    pub fn description(self) -> &'static Description {
        match self {
            Self::Wkv7 { .. } => &Description::WKV7,
            Self::GatedDelta { .. } => &Description::GATED_DELTA,
            Self::Kda { .. } => &Description::KDA,
            Self::Ssd => &Description::SSD,
            Self::GatedLinear => &Description::GATED_LINEAR,
        }
    }

    pub fn options(self) -> Options {
        let plain = Options { scale: 1.0, l2_norm_epsilon: None, min_log_decay: None };
        match self {
            Self::Wkv7 { min_log_decay } => Options { min_log_decay, ..plain },
            Self::GatedDelta { scale, l2_norm_epsilon } | Self::Kda { scale, l2_norm_epsilon } => {
                Options { scale, l2_norm_epsilon, ..plain }
            }
            Self::Ssd | Self::GatedLinear => plain,
        }
    }
}

/// What may differ between two calls of one recurrence.
#[derive(Clone, Copy, Debug)]
pub struct Options {
    /// Multiplies the queries.
    pub scale: f64,
    /// Queries and keys are first divided by `sqrt(Σx² + epsilon)`.
    pub l2_norm_epsilon: Option<f64>,
    /// The caller's promise that no log-decay is lower.
    pub min_log_decay: Option<f64>,
}

/// What all paths need to know of a recurrence. No field has a default.
#[derive(Debug)]
pub struct Description {
    pub form: Form,
    /// In the order that kernels take them. The start state is last.
    pub inputs: &'static [Input],
    pub state_layout: StateLayout,
    /// The chunks between two states that the tensor-core forward saves for its backward.
    pub checkpoint_interval: usize,
    /// A sequence is split only if that gives at least this many times the parallel work.
    pub min_split_gain: usize,
}

impl Description {
    pub const WKV7: Self = Self {
        form: Form::LowRank,
        inputs: &[
            Input { name: "r", role: Role::Query },
            Input { name: "w", role: Role::LogDecay },
            Input { name: "k", role: Role::Key },
            Input { name: "v", role: Role::Value },
            Input { name: "a", role: Role::Probe },
            Input { name: "b", role: Role::Correction },
            Input { name: "state", role: Role::State },
        ],
        state_layout: StateLayout::KeysByValues,
        checkpoint_interval: 1,
        // A split sequence takes nearly three times the work of a whole one.
        min_split_gain: 3,
    };

    pub const GATED_DELTA: Self = Self {
        form: Form::Delta,
        inputs: &[
            Input { name: "q", role: Role::Query },
            Input { name: "k", role: Role::Key },
            Input { name: "v", role: Role::Value },
            Input { name: "g", role: Role::LogDecay },
            Input { name: "beta", role: Role::Strength },
            Input { name: "state", role: Role::State },
        ],
        state_layout: StateLayout::KeysByValues,
        checkpoint_interval: 1,
        min_split_gain: 1,
    };

    pub const KDA: Self = Self { form: Form::ChannelDelta, ..Self::GATED_DELTA };

    pub const SSD: Self = Self {
        form: Form::Linear,
        inputs: &[
            Input { name: "x", role: Role::Value },
            Input { name: "dt", role: Role::Strength },
            Input { name: "a", role: Role::DecayRate },
            Input { name: "b", role: Role::Key },
            Input { name: "c", role: Role::Query },
            Input { name: "skip", role: Role::Skip },
            Input { name: "state", role: Role::State },
        ],
        state_layout: StateLayout::ValuesByKeys,
        // A state is as large as two chunks of `x`.
        checkpoint_interval: 4,
        min_split_gain: 1,
    };

    pub const GATED_LINEAR: Self = Self {
        form: Form::Linear,
        inputs: &[
            Input { name: "q", role: Role::Query },
            Input { name: "k", role: Role::Key },
            Input { name: "x", role: Role::Value },
            Input { name: "g", role: Role::LogDecay },
            Input { name: "strength", role: Role::Strength },
            Input { name: "state", role: Role::State },
        ],
        // Each head has its own keys, so the heads have no overlaps to share across an interval.
        checkpoint_interval: 1,
        ..Self::SSD
    };

    /// The index of the input with this role, if the recurrence has one.
    pub fn find(&self, role: Role) -> Option<usize> {
        self.inputs.iter().position(|input| input.role == role)
    }

    /// As [`find`](Self::find), for a role that the form needs.
    pub fn index(&self, role: Role) -> usize {
        self.find(role).unwrap_or_else(|| panic!("{:?} needs an input with the role {role:?}", self.form))
    }

    /// The role of the input that sets the decay.
    pub fn decay_role(&self) -> Role {
        if self.has_rate() { Role::DecayRate } else { Role::LogDecay }
    }

    /// Whether a rate for each head stands for the tokens' log-decays.
    pub fn has_rate(&self) -> bool {
        self.find(Role::DecayRate).is_some()
    }

    /// Sorts a kernel's inputs by their roles. A role that the recurrence lacks is absent.
    pub fn by_role<T, const N: usize>(&self, mut inputs: Vec<Option<T>>, roles: [Role; N]) -> [Option<T>; N] {
        roles.map(|role| inputs[self.find(role)?].take())
    }

    /// The inverse of [`by_role`](Self::by_role).
    pub fn in_input_order<T, const N: usize>(
        &self,
        roles: [Role; N],
        tensors: [Option<T>; N],
    ) -> Vec<Option<T>> {
        let mut ordered = Vec::from_iter(self.inputs.iter().map(|_| None));
        for (role, tensor) in roles.into_iter().zip(tensors) {
            if let Some(index) = self.find(role) {
                ordered[index] = tensor;
            }
        }
        ordered
    }

    /// The shape of the input at this index, which must not be the state.
    pub const fn shape(&self, index: usize) -> InputShape {
        match self.inputs[index].role {
            Role::LogDecay if self.form.has_gates() => InputShape::Gate,
            Role::LogDecay | Role::Query | Role::Key | Role::Probe | Role::Correction => InputShape::Key,
            Role::Value => InputShape::Value,
            Role::Strength => InputShape::Gate,
            Role::DecayRate | Role::Skip => InputShape::Parameter,
            Role::State => panic!("a state's shape follows from its layout"),
        }
    }

    /// The shapes of all `N` inputs before the state.
    pub const fn shapes<const N: usize>(&self) -> [InputShape; N] {
        assert!(N + 1 == self.inputs.len());
        let (mut shapes, mut index) = ([InputShape::Key; N], 0);
        while index < N {
            shapes[index] = self.shape(index);
            index += 1;
        }
        shapes
    }

    pub const fn is_state_transposed(&self) -> bool {
        matches!(self.state_layout, StateLayout::ValuesByKeys)
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Input {
    /// What errors call it.
    pub name: &'static str,
    pub role: Role,
}

/// The part that an input plays in its [`Form`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    Query,
    Key,
    Value,
    Probe,
    Correction,
    /// The logarithm of each token's decay.
    LogDecay,
    /// One number for each head. A token's log-decay is this times its strength.
    DecayRate,
    Strength,
    /// May be absent.
    Skip,
    /// May be absent.
    State,
}

impl Role {
    /// Whether kernels take the input in f32, or f64, rather than in the activations' dtype.
    pub fn is_wide(self) -> bool {
        match self {
            Self::Query | Self::Key | Self::Value | Self::Probe | Self::Correction => false,
            Self::LogDecay | Self::DecayRate | Self::Strength | Self::Skip | Self::State => true,
        }
    }
}

#[derive(Clone, Copy, Debug)]
pub enum InputShape {
    /// `[batch, time, key heads, key size]`
    Key,
    /// `[batch, time, value heads, value size]`
    Value,
    /// `[batch, time, value heads]`
    Gate,
    /// `[value heads]`
    Parameter,
}

/// The last two axes of a state, after `[sequences, value heads]`.
#[derive(Clone, Copy, Debug)]
pub enum StateLayout {
    KeysByValues,
    ValuesByKeys,
}
