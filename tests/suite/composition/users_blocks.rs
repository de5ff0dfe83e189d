//! Blocks as a user would write them.

use burn::{
    module::{Module, Param},
    nn::{LayerNorm, LayerNormConfig},
    tensor::{Device, Tensor, activation::sigmoid},
};
use burn_recurrent::{
    Documents, Error,
    blocks::{Block, State},
};

use super::WIDTH;

/// The least that a wrapper can be: it has no `reset`, and leaves padding as it finds it.
#[derive(Module, Debug)]
pub struct Residual<B: Module> {
    norm: LayerNorm,
    pub block: B,
}

impl<B: Block> Residual<B> {
    pub fn new(block: B) -> Self {
        Self { norm: LayerNormConfig::new(WIDTH).init(&block.devices()[0]), block }
    }
}

impl<B: Block> Block for Residual<B> {
    fn try_forward(
        &self,
        x: Tensor<3>,
        documents: Option<&Documents>,
        state: Option<State>,
    ) -> Result<(Tensor<3>, State), Error> {
        let (y, state) = self.block.try_forward(self.norm.forward(x.clone()), documents, state)?;
        Ok((x + y, state))
    }
}

/// One block after another, with nested states.
#[derive(Module, Debug)]
pub struct Pair<A: Module, B: Module> {
    pub first: A,
    pub second: B,
}

impl<A: Block, B: Block> Block for Pair<A, B> {
    fn try_forward(
        &self,
        x: Tensor<3>,
        documents: Option<&Documents>,
        state: Option<State>,
    ) -> Result<(Tensor<3>, State), Error> {
        let mut state = state.unwrap_or_default();
        let (x, first) = self.first.try_forward(x, documents, Some(state.take_nested("first")))?;
        let (y, second) = self.second.try_forward(x, documents, Some(state.take_nested("second")))?;
        Ok((y, State::default().with_nested("first", first).with_nested("second", second)))
    }
}

/// A way to break the contract of [`Block`].
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Flaw {
    None,
    IgnoresState,
    DetachesState,
    /// A document without a start state goes on from the one before it in its row.
    LeaksForward,
    /// Each document of a row starts from the state of the row's first.
    SharesStartState,
    /// It divides by a document's length, to no effect unless that is 0.
    DividesByLength,
    /// Each output gets a share of the mean over the batch.
    MixesRows,
    DecaysOverPadding,
    /// The values are right, but the weight's gradient gets NaN times zero.
    MultipliesPadding,
    OutputsAtPadding,
    /// It starts from ones, and has no `reset` to match.
    StartsFromOnes,
}

/// `h = σ(rate) h + scale x` from Burn's operations, with each `h` as an output.
#[derive(Module, Debug)]
pub struct Decay {
    rate: Param<Tensor<2>>,
    scale: Param<Tensor<2>>,
    #[module(skip)]
    flaw: Flaw,
}

impl Decay {
    pub fn new(flaw: Flaw) -> Self {
        let ones = || Param::from_tensor(Tensor::ones([1, WIDTH], &Device::flex()));
        Self { rate: ones(), scale: ones(), flaw }
    }
}

impl Block for Decay {
    fn try_forward(
        &self,
        x: Tensor<3>,
        documents: Option<&Documents>,
        state: Option<State>,
    ) -> Result<(Tensor<3>, State), Error> {
        let [batch, time, _] = x.dims();
        let rows = Documents::from_padded_lengths(&vec![time; batch], time)?;
        let starts = match self.flaw {
            Flaw::IgnoresState => None,
            Flaw::DetachesState => state.and_then(|state| state.detach().take_part::<2>("h")),
            _ => state.and_then(|mut state| state.take_part::<2>("h")),
        };
        let (x, decay) = (x.flatten::<2>(0, 1), sigmoid(self.rate.val()));
        let written = |token| match self.flaw {
            Flaw::MultipliesPadding => (x.clone() * self.scale.val()).narrow(0, token, 1),
            _ => x.clone().narrow(0, token, 1) * self.scale.val(),
        };
        let zeros = decay.zeros_like();
        let filler = if self.flaw == Flaw::OutputsAtPadding { decay.clone() } else { zeros.clone() };
        let (mut outputs, mut ends) = (vec![filler; batch * time], Vec::<Tensor<2>>::new());
        let mut first_of_row = 0;
        for (index, span) in documents.unwrap_or(&rows).spans().enumerate() {
            if span.start.is_multiple_of(time) {
                first_of_row = index;
            }
            let mut h = match (&starts, self.flaw) {
                (Some(starts), Flaw::SharesStartState) => starts.clone().narrow(0, first_of_row, 1),
                (Some(starts), _) => starts.clone().narrow(0, index, 1),
                (None, Flaw::LeaksForward) if index != first_of_row => ends[index - 1].clone(),
                (None, Flaw::StartsFromOnes) => zeros.clone() + 1.0,
                (None, _) => zeros.clone(),
            };
            for token in span.clone() {
                h = decay.clone() * h + written(token);
                outputs[token] = h.clone();
            }
            if self.flaw == Flaw::DividesByLength {
                h = h * span.len() as f64 / span.len() as f64;
            }
            let is_padded = documents.is_some_and(|all| all.spans().all(|other| other.start != span.end));
            if self.flaw == Flaw::DecaysOverPadding && is_padded && !span.end.is_multiple_of(time) {
                h = decay.clone() * h;
            }
            ends.push(h);
        }
        let mut y = Tensor::cat(outputs, 0).reshape([batch, time, WIDTH]);
        if self.flaw == Flaw::MixesRows {
            y = y.clone() + y.mean_dim(0) * 0.1;
        }
        Ok((y, State::default().with_part("h", Tensor::cat(ends, 0))))
    }
}
