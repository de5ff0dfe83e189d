//! What a stack needs to know about a kind of block.

use std::fmt::Debug;

use burn::tensor::Tensor;
use serde::{Serialize, de::DeserializeOwned};

use super::{Block, Precision, State, init::Init};
use crate::{
    Documents, Error,
    ops::{Path, Plan},
};

/// The configuration of a block that can be a member of a [`Stack`](crate::models::Stack) or a
/// [`LanguageModel`](crate::models::LanguageModel). It is the one description of its kind of block.
///
/// Implement it for your own configuration, and list that with
/// [`BlockConfig::custom`](crate::models::BlockConfig::custom). `examples/custom_block` does so.
pub trait Stackable:
    Clone + Debug + PartialEq + Serialize + DeserializeOwned + Send + Sync + 'static
{
    /// The block that it builds.
    type Block: Block + Sync + 'static;

    /// The name of the kind, such as `Mamba2`. Checkpoints store it, so it must not change.
    const NAME: &'static str;

    /// Checks every setting. A stack calls this before any other method.
    fn validate(&self) -> Result<(), Error>;

    /// Creates the block. With every parameter from `init`, its weights follow the model's seed.
    fn build(&self, init: &mut Init) -> Self::Block;

    /// The width of the block's input and of its output.
    fn width(&self) -> usize;

    /// Whether no output depends on a later token. A language model takes only such blocks.
    fn is_causal(&self) -> bool;

    /// With [`Precision::Bf16`], the block gets its input in bf16.
    fn precision(&self) -> Precision;

    /// Changes the precision. A block that always computes in f32 ignores this.
    fn set_precision(&mut self, precision: Precision);

    /// Gives a block that exists already the precision of this configuration, and the path to insist on.
    fn configure(&self, block: Self::Block, path: Option<Path>) -> Self::Block;

    /// Whether the forward may be run twice, or replayed as a graph. That needs a block that draws no
    /// random numbers, reads nothing back from the device, and starts a fresh sequence from a state of zeros.
    fn is_replayable(&self) -> bool {
        false
    }

    /// The same configuration, with every size that was unset written out. That is what a checkpoint stores,
    /// so that it still loads if a default changes.
    fn resolved(&self) -> Self {
        self.clone()
    }

    /// Follows [`LanguageModelConfig::with_head_size`](crate::models::LanguageModelConfig::with_head_size), if
    /// the block has heads.
    fn set_head_size(&mut self, _size: usize) {}

    /// The index that it must have among a stack's blocks of its kind, if that matters.
    fn required_index(&self) -> Option<usize> {
        None
    }

    /// The channels of its attention's queries, if it has any. Its state then grows with the sequence.
    fn attention_channels(&self) -> usize {
        0
    }

    /// Whether a GPU's backward computes the block's input again from the residual stream, to save memory.
    fn recomputes_input(&self) -> bool {
        false
    }

    /// The forward pass inside a stack. Padding is finite there, and its outputs need not be zero. `v_first`
    /// travels up the stack, from the first block that sets it to those that read it.
    fn forward_in_stack(
        block: &Self::Block,
        x: Tensor<3>,
        _v_first: &mut Option<Tensor<3>>,
        documents: Option<&Documents>,
        state: Option<State>,
    ) -> Result<(Tensor<3>, State), Error> {
        block.try_forward(x, documents, state)
    }

    /// Says which path the block's recurrence would take, and refuses what the device cannot run, before a
    /// stack launches anything. Only the shape, dtype and device of `x` mean anything.
    fn plan(
        _block: &Self::Block,
        _x: &Tensor<3>,
        _documents: Option<&Documents>,
    ) -> Result<Option<Plan>, Error> {
        Ok(None)
    }
}

/// The items of [`Stackable`] that are the same for our blocks.
macro_rules! stackable_items {
    // For a configuration with a `precision` field.
    ($block:ident) => {
        type Block = $block;

        const NAME: &'static str = stringify!($block);

        fn precision(&self) -> $crate::blocks::Precision {
            self.precision
        }

        fn set_precision(&mut self, precision: $crate::blocks::Precision) {
            self.precision = precision;
        }

        fn is_replayable(&self) -> bool {
            true
        }
    };
    // For one that also has a `width` field and a `validate` of its own.
    (causal $block:ident) => {
        $crate::blocks::stackable::stackable_items!($block);

        fn validate(&self) -> Result<(), $crate::Error> {
            Self::validate(self)
        }

        fn width(&self) -> usize {
            self.width
        }

        fn is_causal(&self) -> bool {
            true
        }
    };
}

/// The items of [`Stackable`] for a block with `with_precision`, `with_path` and `plan`.
macro_rules! path_items {
    () => {
        fn configure(&self, block: Self::Block, path: Option<$crate::ops::Path>) -> Self::Block {
            block.with_precision(self.precision).with_path(path)
        }

        fn plan(
            block: &Self::Block,
            x: &burn::tensor::Tensor<3>,
            documents: Option<&$crate::Documents>,
        ) -> Result<Option<$crate::ops::Plan>, $crate::Error> {
            block.plan(x, documents).map(Some)
        }
    };
}

pub(super) use path_items;
pub(super) use stackable_items;
