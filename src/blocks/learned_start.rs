use burn::{
    module::{Module, Param},
    tensor::{DType, Tensor},
};

use super::{Block, State, state::flagged_rows};
use crate::{Documents, Error};

const NAME: &str = "LearnedStart";

/// A block whose sequences start from a state that is a parameter, in place of zeros.
///
/// A state that is passed in is used as it is. To start some of its rows afresh, call [`Block::reset`],
/// since [`State::reset`] would give them zeros.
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
    recurrent: Option<Param<Tensor<4>>>,
    history: Option<Param<Tensor<3>>>,
    hidden: Option<Param<Tensor<3>>>,
}

impl<B: Block> LearnedStart<B> {
    /// Gives `block` a start state, which is zeros at first. To find its shapes, the block runs on one
    /// token of `width` channels. Attention's cache always starts empty.
    pub fn new(block: B, width: usize) -> Result<Self, Error> {
        fn zeros<const D: usize>(part: Tensor<D>) -> Param<Tensor<D>> {
            Param::from_tensor(Tensor::zeros(part.dims(), (&part.device(), DType::F32)))
        }

        let Some(device) = block.devices().into_iter().next() else {
            return Err(Error::invalid(
                NAME,
                "block",
                "has no weights",
                "some, to say which device it is on",
            ));
        };
        let (_, state) =
            block.try_forward(Tensor::zeros([1, 1, width], (&device, DType::F32)), None, None)?;
        let State { recurrent, history, hidden, .. } = state;
        if recurrent.is_none() && history.is_none() && hidden.is_none() {
            return Err(Error::invalid(NAME, "block", "has no state of a fixed size", "one to learn"));
        }
        Ok(Self {
            block,
            recurrent: recurrent.map(zeros),
            history: history.map(zeros),
            hidden: hidden.map(zeros),
        })
    }

    /// The learned state, with a row for each of this many sequences.
    pub fn start(&self, sequences: usize) -> State {
        fn rows<const D: usize>(part: &Option<Param<Tensor<D>>>, sequences: usize) -> Option<Tensor<D>> {
            let row = part.as_ref()?.val();
            let mut dims = row.dims();
            dims[0] = sequences;
            Some(row.expand(dims))
        }

        State::default()
            .with_recurrent(rows(&self.recurrent, sequences))
            .with_history(rows(&self.history, sequences))
            .with_hidden(rows(&self.hidden, sequences))
    }
}

impl<B: Block> Block for LearnedStart<B> {
    fn try_forward(
        &self,
        x: Tensor<3>,
        documents: Option<&Documents>,
        state: Option<State>,
    ) -> Result<(Tensor<3>, State), Error> {
        let sequences = documents.map_or(x.dims()[0], Documents::count);
        let state =
            state.filter(|state| state.sequences().is_some()).unwrap_or_else(|| self.start(sequences));
        self.block.try_forward(x, documents, Some(state))
    }

    fn reset(&self, state: State, flags: &[bool]) -> Result<State, Error> {
        if state.sequences().is_none() || !flags.contains(&true) {
            return state.reset(flags);
        }
        let (state, start) = (state.reset(flags)?, self.start(flags.len()));
        Ok(State {
            recurrent: restart("state.recurrent", state.recurrent, start.recurrent, flags)?,
            history: restart("state.history", state.history, start.history, flags)?,
            hidden: restart("state.hidden", state.hidden, start.hidden, flags)?,
            ..state
        })
    }

    fn into_reference(self) -> Option<Self> {
        Some(Self { block: self.block.into_reference()?, ..self })
    }
}

/// Takes the flagged rows from `start`.
fn restart<const D: usize>(
    name: &'static str,
    part: Option<Tensor<D>>,
    start: Option<Tensor<D>>,
    flags: &[bool],
) -> Result<Option<Tensor<D>>, Error> {
    let Some(start) = start else { return Ok(part) };
    let part = part.unwrap_or_else(|| start.zeros_like());
    if part.dims() != start.dims() {
        return Err(Error::invalid(
            NAME,
            name,
            format!("has shape {:?}", part.dims()),
            format!("{:?}", start.dims()),
        ));
    }
    let (flags, dtype) = (flagged_rows(&part, flags), part.dtype());
    Ok(Some(part.mask_where(flags, start.cast(dtype))))
}
