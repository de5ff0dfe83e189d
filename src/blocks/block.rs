use burn::{
    module::{Module, ModuleDisplay},
    tensor::Tensor,
};

use super::{
    GatedAttention, GatedDeltaNet, GatedMlp, Gru, KimiDeltaAttention, Mamba2, Mamba3, ParallelHybrid,
    Precision, Rnn, Rwkv7ChannelMix, Rwkv7TimeMix, SelfAttention, SquaredReluMlp, State, methods::or_panic,
};
use crate::{Documents, Error, ops::Path};

/// A module that reads sequences and carries a [`State`]. A model that is generic over this trait takes
/// any of our blocks, or yours.
///
/// ```
/// use burn::{
///     module::Module,
///     nn::{LayerNorm, LayerNormConfig},
///     tensor::{Device, Tensor},
/// };
/// use burn_recurrent::{
///     Documents, Error,
///     blocks::{Block, Mamba2Config, State},
/// };
///
/// #[derive(Module, Debug)]
/// struct Residual<B: Module> {
///     norm: LayerNorm,
///     block: B,
/// }
///
/// impl<B: Block> Block for Residual<B> {
///     fn try_forward(
///         &self,
///         x: Tensor<3>,
///         documents: Option<&Documents>,
///         state: Option<State>,
///     ) -> Result<(Tensor<3>, State), Error> {
///         // Burn's norm knows nothing of padding, so a NaN there would reach its weights' gradients.
///         let x = match documents {
///             Some(documents) => documents.zero_padding(x)?,
///             None => x,
///         };
///         let (y, state) = self.block.try_forward(self.norm.forward(x.clone()), documents, state)?;
///         Ok((x + y, state))
///     }
///
///     fn into_reference(self) -> Option<Self> {
///         Some(Self { block: self.block.into_reference()?, ..self })
///     }
/// }
///
/// let device = Device::flex();
/// let layer = Residual { norm: LayerNormConfig::new(32).init(&device), block: Mamba2Config::new(32).init(&device) };
/// let (y, _) = layer.forward(Tensor::ones([2, 5, 32], &device), None);
/// assert_eq!(y.dims(), [2, 5, 32]);
/// ```
///
/// # Contract
///
/// - A sequence in pieces, each from the state that the one before returned, equals one pass. A block that
///   reads in both directions cannot keep this, and refuses its final state as a start.
/// - Nothing passes from one sequence to another. An empty one ends in the state that it started from.
/// - Inputs at padding may be anything, and change nothing. Outputs there are zero, and no gradient enters.
/// - A row that [`reset`](Self::reset) flags goes on as a fresh sequence.
///
/// [`ContractCheck`](crate::check::ContractCheck) tests a block for all four.
///
/// # Shapes
///
/// - `x`: `[batch, time, inputs]`
/// - output: `[batch, time, outputs]`
pub trait Block: Module + ModuleDisplay {
    /// The forward pass. Each document, or else each row of the batch, is a sequence that continues from
    /// its row of `state` or starts afresh. Returns the output and the state after the last token.
    fn try_forward(
        &self,
        x: Tensor<3>,
        documents: Option<&Documents>,
        state: Option<State>,
    ) -> Result<(Tensor<3>, State), Error>;

    /// Treats each row of the batch as a sequence.
    ///
    /// # Panics
    ///
    /// If [`try_forward`](Self::try_forward) fails.
    #[track_caller]
    fn forward(&self, x: Tensor<3>, state: Option<State>) -> (Tensor<3>, State) {
        or_panic(self.try_forward(x, None, state))
    }

    /// Treats each document as a sequence. It zeroes the padding of the input and of the output, so that even
    /// a layer which knows nothing of documents is safe from a NaN there.
    ///
    /// # Panics
    ///
    /// If [`try_forward`](Self::try_forward) fails.
    #[track_caller]
    fn forward_packed(
        &self,
        x: Tensor<3>,
        documents: &Documents,
        state: Option<State>,
    ) -> (Tensor<3>, State) {
        let x = or_panic(documents.zero_padding(x));
        let (y, state) = or_panic(self.try_forward(x, Some(documents), state));
        (or_panic(documents.zero_padding(y)), state)
    }

    /// Runs a rollout, in which a row starts afresh at each token whose flag is set. `resets` holds
    /// `[batch, time]` flags, row by row. Both states have one row for each row of the batch.
    fn try_forward_with_resets(
        &self,
        x: Tensor<3>,
        resets: &[bool],
        state: Option<State>,
    ) -> Result<(Tensor<3>, State), Error> {
        let [batch, time, _] = x.dims();
        let episodes = Documents::from_reset_mask(resets, [batch, time])?;
        if let Some(rows) = state.as_ref().and_then(State::sequences).filter(|&rows| rows != batch) {
            let needed = format!("{batch}, one for each row of `x`");
            return Err(Error::invalid("Block", "state", format!("has {rows} sequences"), needed));
        }
        let (rows, is_new): (Vec<_>, Vec<_>) =
            episodes.spans().map(|span| (span.start / time, resets[span.start])).unzip();
        let starts = state.map(|state| self.reset(state.select(&rows)?, &is_new)).transpose()?;
        let (y, ends) = self.try_forward(x, Some(&episodes), starts)?;
        let last_episodes = (0..batch).map(|row| rows.partition_point(|&other| other <= row) - 1);
        Ok((y, ends.select(&Vec::from_iter(last_episodes))?))
    }

    /// Puts the flagged sequences where a fresh one starts. The default is [`State::reset`], which is right for
    /// all of our blocks and for any that hands them their states. Override it if your block has a start of
    /// its own other than zeros, or builds an inner block's state anew from its tensors.
    fn reset(&self, state: State, flags: &[bool]) -> Result<State, Error> {
        state.reset(flags)
    }

    /// The same function with the same weights, computed in the plainest way and in the input's dtype, if
    /// there is such a form. It is what
    /// [`GradientCheck::against_reference`](crate::check::GradientCheck::against_reference) trusts.
    fn into_reference(self) -> Option<Self> {
        None
    }
}

macro_rules! implement {
    ($($block:ty),*) => {$(
        impl Block for $block {
            fn try_forward(
                &self,
                x: Tensor<3>,
                documents: Option<&Documents>,
                state: Option<State>,
            ) -> Result<(Tensor<3>, State), Error> {
                <$block>::try_forward(self, x, documents, state)
            }

            fn into_reference(self) -> Option<Self> {
                Some(self.with_path(Path::Reference).with_precision(Precision::Input))
            }
        }
    )*};
}

implement!(
    GatedAttention,
    GatedDeltaNet,
    Gru,
    KimiDeltaAttention,
    Mamba2,
    Mamba3,
    ParallelHybrid,
    Rnn,
    Rwkv7ChannelMix,
    Rwkv7TimeMix,
    SelfAttention
);

macro_rules! implement_stateless {
    ($($block:ty),*) => {$(
        impl Block for $block {
            fn try_forward(
                &self,
                x: Tensor<3>,
                documents: Option<&Documents>,
                state: Option<State>,
            ) -> Result<(Tensor<3>, State), Error> {
                let pass = self.begin(&x, documents)?;
                let state = pass.state(state, None, None)?;
                Ok((pass.output(<$block>::try_forward(self, pass.zero_padding(x))?), state))
            }

            fn into_reference(self) -> Option<Self> {
                Some(self.with_precision(Precision::Input))
            }
        }
    )*};
}

implement_stateless!(GatedMlp, SquaredReluMlp);
