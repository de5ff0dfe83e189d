//! The linear recurrences. A new one starts with its [`Description`].

pub mod cpu;
mod description;
mod form;
#[cfg(feature = "gpu")]
pub mod portable;
mod problem;
#[cfg(feature = "gpu")]
pub mod tensor_core;

pub use self::{
    description::{Description, Input, InputShape, Operation, Options, Role, StateLayout},
    form::Form,
    problem::{HeadMapping, Problem},
};
