use std::iter::zip;

use burn::{
    backend::{Dispatch, DispatchTensor, TensorMetadata, ops::FloatTensorOps},
    module::{Module, Param},
    tensor::{DType, Tensor},
};

use super::{
    Block, Role, State, WithRole,
    state::{Part, Values},
};
use crate::{Documents, Error};

const NAME: &str = "LearnedStart";

/// A block whose sequences start from a state that is a parameter, in place of zeros.
///
/// A state that is passed in is used as it is, but for the rows that [`Block::reset`] or [`State::reset`]
/// has flagged, which take the learned start. So a block that wraps this one needs no `reset` of its own.
///
/// ```
/// use burn::tensor::{Device, Tensor};
/// use burn_recurrent::blocks::{Block, GatedDeltaNetConfig, LearnedStart};
///
/// let device = Device::flex().autodiff();
/// let block = LearnedStart::new(GatedDeltaNetConfig::new(32).init(&device), 32)?;
/// let (_, state) = block.forward(Tensor::ones([2, 5, 32], &device), None);
/// let state = block.reset(state.detach(), &[false, true])?;
/// assert_eq!(state.sequences(), Some(2));
/// # Ok::<(), burn_recurrent::Error>(())
/// ```
#[derive(Module, Debug)]
pub struct LearnedStart<B: Module> {
    block: B,
    recurrent: Option<WithRole<Param<Tensor<4>>>>,
    history: Option<WithRole<Param<Tensor<3>>>>,
    hidden: Option<WithRole<Param<Tensor<3>>>>,
    /// The parts that have no field above, such as those of a stack's layers, each flattened.
    others: Vec<WithRole<Param<Tensor<1>>>>,
    /// The name and the shape of each of `others`.
    #[module(skip)]
    other_shapes: Vec<(String, Vec<usize>)>,
}

impl<B: Block> LearnedStart<B> {
    /// Gives `block` a start state, which is zeros at first. To find its shapes, the block runs on one
    /// token of `width` channels. Attention's cache always starts empty.
    pub fn new(block: B, width: usize) -> Result<Self, Error> {
        fn zeros<const D: usize>(part: Tensor<D>) -> WithRole<Param<Tensor<D>>> {
            WithRole::new(
                Param::from_tensor(Tensor::zeros(part.dims(), (&part.device(), DType::F32))),
                Role::NO_DECAY,
            )
        }

        let Some(device) = block.devices().into_iter().next() else {
            return Err(Error::invalid(
                NAME,
                "block",
                "has no weights",
                "some, to say which device it is on",
            ));
        };
        let (_, mut state) =
            block.try_forward(Tensor::zeros([1, 1, width], (&device, DType::F32)), None, None)?;
        let recurrent = state.take_part("recurrent").map(zeros);
        let [history, hidden] = ["history", "hidden"].map(|name| state.take_part(name).map(zeros));
        let shape = |(name, part): (String, Part)| Some((name, part.values.to_dispatch()?.shape().to_vec()));
        let other_shapes = Vec::from_iter(state.named.into_iter().filter_map(shape));
        if recurrent.is_none() && history.is_none() && hidden.is_none() && other_shapes.is_empty() {
            return Err(Error::invalid(NAME, "block", "has no state of a fixed size", "one to learn"));
        }
        let sizes = other_shapes.iter().map(|(_, shape)| shape.iter().product::<usize>());
        let others = sizes.map(|size| zeros(Tensor::empty([size], &device))).collect();
        Ok(Self { block, recurrent, history, hidden, others, other_shapes })
    }

    /// The learned state, with a row for each of this many sequences.
    pub fn start(&self, sequences: usize) -> State {
        let mut row = State::default()
            .with_recurrent(self.recurrent.as_ref().map(|part| part.val()))
            .with_history(self.history.as_ref().map(|part| part.val()))
            .with_hidden(self.hidden.as_ref().map(|part| part.val()));
        for (part, (name, shape)) in zip(&self.others, &self.other_shapes) {
            let part = Dispatch::float_reshape(part.val().into_dispatch(), shape.clone().into());
            row = row.with_values(name, Values::from_dispatch(part));
        }
        row.map_parts(|_, part| repeated(part, sequences))
    }

    /// Puts the learned start in the rows that have been reset.
    fn restart(&self, mut state: State) -> Result<State, Error> {
        let Some(resets) = state.named.values().find_map(|part| part.resets.clone()) else {
            return Ok(state);
        };
        for (name, start) in self.start(resets.len()).named {
            let zeros = || start.values.clone().map(|part| part.zeros_like(), |part| part.zeros_like());
            let absent = || Part { resets: Some(resets.clone()), ..Part::new(zeros()) };
            let part = state.named.entry(name.clone()).or_insert_with(absent);
            let Some(values) = part.restarted(&start.values) else {
                let [found, needed] = [&*part, &start].map(|part| {
                    part.values.to_dispatch().map(|tensor| tensor.shape().to_vec()).unwrap_or_default()
                });
                let found = format!("has a `{name}` of shape {found:?}");
                return Err(Error::invalid(NAME, "state", found, format!("{needed:?}")));
            };
            part.values = values;
        }
        Ok(state)
    }
}

impl<B: Block> Block for LearnedStart<B> {
    fn try_forward(
        &self,
        x: Tensor<3>,
        documents: Option<&Documents>,
        state: Option<State>,
    ) -> Result<(Tensor<3>, State), Error> {
        let state = match state.filter(|state| state.sequences().is_some()) {
            // A learned start inside the block must not replace these rows again.
            Some(state) => self.restart(state)?.map_named(|_, part| Part { resets: None, ..part }),
            None => self.start(documents.map_or(x.dims()[0], Documents::count)),
        };
        self.block.try_forward(x, documents, Some(state))
    }

    fn reset(&self, state: State, flags: &[bool]) -> Result<State, Error> {
        self.restart(state.reset(flags)?)
    }

    fn into_reference(self) -> Option<Self> {
        Some(Self { block: self.block.into_reference()?, ..self })
    }
}

fn repeated(row: DispatchTensor, rows: usize) -> DispatchTensor {
    let mut shape = row.shape().to_vec();
    shape[0] = rows;
    Dispatch::float_expand(row, shape.into())
}
