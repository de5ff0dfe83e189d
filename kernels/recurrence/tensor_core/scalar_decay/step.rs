//! The algebra that carries a state, or its gradient, across one chunk.
//!
//! A fragment's rows are values here, so each result is the next product's left operand as it lies
//! in the registers. The chain from one state to the next never passes through memory.

use cubecl::prelude::*;

use super::gates::{Gates, READ, RECALL, STRENGTH};
pub use crate::recurrence::tensor_core::common::state::start_writing;
use crate::{
    common::tile::{Fragment, Packed, Rows, SharedMemory, Triangle, transposed},
    recurrence::tensor_core::common::state,
};

/// Where one chunk's operands lie, for one block of values.
#[derive(CubeType, Clone, Copy)]
#[expand(derive(Clone, Copy))]
pub struct Operands {
    pub queries: u32,
    pub keys: u32,
    /// In the backward, the output's gradient.
    pub values: u32,
    pub inverse: u32,
    /// The overlaps of keys and queries, times their [weights](Gates::pair_weights).
    pub scores: u32,
    pub gates: Gates,
}

/// The output's gradient, scaled as it reaches the chunk's start state.
#[cube]
pub fn unrounded_read_grad(smem: &SharedMemory, at: Operands) -> Fragment {
    let mut output_grad = smem.get_transposed(at.values);
    at.gates.scale_columns(smem, &mut output_grad, READ);
    output_grad
}

#[cube]
pub fn read_grad(smem: &SharedMemory, at: Operands) -> Packed {
    unrounded_read_grad(smem, at).operand()
}

/// Starts to add the gradient that the chunk's own queries give to what each token writes.
#[cube]
pub fn start_written_grad(smem: &SharedMemory, at: Operands, written_grad: &mut Fragment) {
    smem.start_adding(written_grad, transposed(at.values), transposed(at.scores));
}

/// Settles [`start_written_grad`], and returns the values' gradient. It starts the last product that
/// takes the decayed gradient of the state to the chunk's start. `from_queries` is the [`read_grad`].
#[cube]
pub fn carry_back(
    smem: &SharedMemory,
    at: Operands,
    state: &mut Sequence<Fragment>,
    written_grad: &mut Fragment,
    from_queries: &Packed,
) -> Fragment {
    let strength = smem.columns(at.gates.vector(STRENGTH));
    smem.settle(written_grad);
    if comptime![at.gates.delta] {
        let recall = smem.columns(at.gates.vector(RECALL));
        start_writing(smem, state, from_queries, at.queries);
        let mut value_grad = smem.filled(0.0f32);
        let operand = written_grad.times_columns(&strength).operand();
        smem.start_registers(&mut value_grad, &operand, transposed(at.inverse), false);
        smem.settle(&mut value_grad);
        state::settle(smem, state);
        start_writing(smem, state, &value_grad.times_columns(&recall).operand(), at.keys);
        value_grad
    } else {
        start_writing(smem, state, from_queries, at.queries);
        written_grad.times_columns(&strength)
    }
}

/// This thread's part of what each token's decay acts on, given a tile of what each pair of tokens
/// adds to the loss: the pairs whose writer comes before the token and whose reader does not.
#[cube]
pub fn crossing(smem: &SharedMemory, pairs: u32) -> Rows {
    let mut sums = smem.filled(0.0f32);
    smem.add_running_sum(&mut sums, pairs, 1u32, Triangle::StrictLower);
    sums.keep(Triangle::Upper);
    sums.row_sums()
}
