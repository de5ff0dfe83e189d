//! Which input fills each slot of the packed keys and gates.

use crate::recurrence::{Form, Operation, Role};

/// How an input becomes a slot of the keys.
#[derive(Clone, Copy, Debug)]
pub enum Preparation {
    Scale(f32),
    /// The kernels return the gradient of the log-decay, so this needs no backward.
    Exp,
    Normalize {
        scale: f32,
        epsilon: f32,
    },
}

#[derive(Clone, Copy, Debug)]
pub struct GateInputs {
    pub strength: usize,
    pub log_decay_or_rate: usize,
    pub skip: Option<usize>,
}

/// Indices into the op's inputs. The start state is always the last.
#[derive(Clone, Debug)]
pub struct Roles {
    pub form: Form,
    /// In the order of the slots.
    pub keys: Vec<(usize, Preparation)>,
    pub value: usize,
    pub gates: Option<GateInputs>,
    /// Whether the op's state is `[value, key]`.
    pub is_state_transposed: bool,
}

impl Roles {
    pub fn of(operation: Operation) -> Self {
        let (description, options) = (operation.description(), operation.options());
        let index = |role| description.index(role);
        let scaled = |scale| match options.l2_norm_epsilon {
            Some(epsilon) => Preparation::Normalize { scale, epsilon: epsilon as f32 },
            None => Preparation::Scale(scale),
        };
        let (form, plain) = (description.form, Preparation::Scale(1.0));
        let mut keys =
            vec![(index(Role::Query), scaled(options.scale as f32)), (index(Role::Key), scaled(1.0))];
        if !form.has_gates() {
            keys.push((index(Role::LogDecay), Preparation::Exp));
        }
        if form == Form::LowRank {
            keys.extend([(index(Role::Probe), plain), (index(Role::Correction), plain)]);
        }
        let gates = (form != Form::LowRank).then(|| GateInputs {
            strength: index(Role::Strength),
            log_decay_or_rate: index(description.decay_role()),
            skip: description.find(Role::Skip),
        });
        let is_state_transposed = description.is_state_transposed();
        Self { form, keys, value: index(Role::Value), gates, is_state_transposed }
    }
}
