//! Native CPU code.

use burn::backend::flex::FlexTensor;

use super::{Planned, Problem};

pub fn plan(_problem: &Problem) -> Planned<FlexTensor> {
    Err("this op has no CPU kernel".into())
}
