//! Which part each input of an op plays in its [`Form`]. A new recurrence starts here.

use super::layout::Form;
use crate::kernels::Operation;

/// How an input becomes a slot of the keys.
#[derive(Clone, Copy, Debug)]
pub enum Preparation {
    Scale(f32),
    /// The kernels return the gradient of the logarithm already.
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
        let plain = Preparation::Scale(1.0);
        match operation {
            Operation::Wkv7 { .. } => Self {
                form: Form::LowRank,
                keys: vec![(0, plain), (2, plain), (1, Preparation::Exp), (4, plain), (5, plain)],
                value: 3,
                gates: None,
                is_state_transposed: false,
            },
            Operation::GatedDelta { scale, l2_norm_epsilon } => {
                let scaled = |scale| match l2_norm_epsilon {
                    Some(epsilon) => Preparation::Normalize { scale, epsilon: epsilon as f32 },
                    None => Preparation::Scale(scale),
                };
                Self {
                    form: Form::Delta,
                    keys: vec![(0, scaled(scale as f32)), (1, scaled(1.0))],
                    value: 2,
                    gates: Some(GateInputs { strength: 4, log_decay_or_rate: 3, skip: None }),
                    is_state_transposed: false,
                }
            }
            Operation::Ssd => Self {
                form: Form::Linear,
                keys: vec![(4, plain), (3, plain)],
                value: 0,
                gates: Some(GateInputs { strength: 1, log_decay_or_rate: 2, skip: Some(5) }),
                is_state_transposed: true,
            },
            Operation::CausalConv { .. } => unreachable!("the convolution has kernels of its own"),
            Operation::Rnn(_) => unreachable!("a cell has kernels of its own"),
        }
    }
}
