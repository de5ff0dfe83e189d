//! The start states that RWKV's state tuning learns: one matrix for each head of each time-mix block.

use burn::{
    module::{Param, ParamId},
    tensor::Tensor,
};

use super::{BlockConfig, LanguageModel, stack::Residual};
use crate::blocks::{Role, State, WithRole, pass::Pass};

impl LanguageModel {
    /// The `[heads, keys, values]` of each time-mix block's state, in order.
    pub(crate) fn tuned_state_dims(&self) -> Vec<[usize; 3]> {
        self.config.blocks.iter().filter_map(state_dims).collect()
    }

    /// One for each time-mix block, or none.
    pub(crate) fn tuned_states(&self) -> Vec<Tensor<3>> {
        self.stack.0.blocks.iter().filter_map(|residual| Some(residual.start_state.as_ref()?.val())).collect()
    }

    pub(crate) fn is_tuned_state(&self, id: ParamId) -> bool {
        self.stack.0.blocks.iter().flat_map(|residual| &residual.start_state).any(|state| state.id == id)
    }

    /// Takes one for each time-mix block, or none.
    pub(crate) fn with_tuned_states(mut self, states: impl IntoIterator<Item = Tensor<3>>) -> Self {
        let mut states = states.into_iter();
        for (residual, config) in self.stack.0.blocks.iter_mut().zip(&self.config.blocks) {
            let state = state_dims(config).and_then(|_| states.next());
            residual.start_state =
                state.map(|state| WithRole::new(Param::from_tensor(state), Role::NO_DECAY));
        }
        self
    }
}

fn state_dims(block: &BlockConfig) -> Option<[usize; 3]> {
    let BlockConfig::Rwkv7TimeMix(config) = block else { return None };
    Some([config.width / config.head_size, config.head_size, config.head_size])
}

impl Residual {
    /// Puts the tuned state in each of the `sequences` that begins here. Zeros stand for a beginning
    /// wherever states are reset, packed or replayed, so a row of zeros is what gets replaced.
    pub fn started(&self, pass: &Pass, sequences: usize, state: State) -> State {
        let Some(start) = &self.start_state else { return state };
        let [heads, keys, values] = start.dims();
        let dims = [sequences, heads, keys, values];
        let start = pass.wide(start.val()).unsqueeze::<4>().expand(dims);
        let Some(given) = state.recurrent().cloned() else { return state.with_recurrent(start) };
        if pass.argument("state.recurrent", Some(given.clone()), Some(dims)).is_err() {
            // The block refuses it, under its own name.
            return state;
        }
        let has_begun = given.clone().flatten::<2>(1, 3).not_equal_scalar(0.0).any_dim(1);
        let has_begun = has_begun.reshape([sequences, 1, 1, 1]).expand(dims);
        state.with_recurrent(start.mask_where(has_begun, pass.wide(given)))
    }
}
