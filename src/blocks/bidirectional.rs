use burn::{
    backend::{Dispatch, TensorMetadata, ops::FloatTensorOps},
    module::Module,
    tensor::{Int, Slice, Tensor, TensorData},
};

use super::{Block, State};
use crate::{Documents, Error};

const NAME: &str = "Bidirectional";

/// Two blocks of one configuration, of which the second reads each sequence from its last token to its
/// first:
///
/// ```text
/// y = forward(x) | reversed(reverse(reversed(x)))
/// ```
///
/// ```
/// use burn::tensor::{Device, Tensor};
/// use burn_recurrent::blocks::{Bidirectional, Block, Mamba2Config};
///
/// let (config, device) = (Mamba2Config::new(32), Device::flex());
/// let block = Bidirectional::concatenating(config.init(&device), config.init(&device));
/// let (y, _) = block.forward(Tensor::ones([2, 5, 32], &device), None);
/// assert_eq!(y.dims(), [2, 5, 64]);
/// ```
///
/// # Shapes
///
/// Each part of a state is the forward block's and then the reverse block's, joined along the second axis.
/// A cache has the heads of both.
#[derive(Module, Debug)]
pub struct Bidirectional<B: Module> {
    forward: B,
    reverse: B,
    is_summed: bool,
}

impl<B: Block> Bidirectional<B> {
    /// Puts the two outputs side by side, as PyTorch does: `[batch, time, 2 outputs]`.
    pub fn concatenating(forward: B, reverse: B) -> Self {
        Self { forward, reverse, is_summed: false }
    }

    /// Adds the two outputs, which suits a residual stream: `[batch, time, outputs]`.
    pub fn summing(forward: B, reverse: B) -> Self {
        Self { forward, reverse, is_summed: true }
    }
}

impl<B: Block> Block for Bidirectional<B> {
    fn try_forward(
        &self,
        x: Tensor<3>,
        documents: Option<&Documents>,
        state: Option<State>,
    ) -> Result<(Tensor<3>, State), Error> {
        let (forward_start, reverse_start) = state.map(split).transpose()?.unzip();
        // This goes first, since it checks that the documents fit `x`.
        let (forward, forward_end) = self.forward.try_forward(x.clone(), documents, forward_start)?;
        let (reverse, reverse_end) =
            self.reverse.try_forward(reversed(x, documents), documents, reverse_start)?;
        if forward.dims() != reverse.dims() {
            return Err(unlike(format!("returns {:?}", reverse.dims()), format!("{:?}", forward.dims())));
        }
        let reverse = reversed(reverse, documents);
        let y = if self.is_summed { forward + reverse } else { Tensor::cat(vec![forward, reverse], 2) };
        Ok((y, join(forward_end, reverse_end)?))
    }

    fn reset(&self, state: State, flags: &[bool]) -> Result<State, Error> {
        let (forward, reverse) = split(state)?;
        join(self.forward.reset(forward, flags)?, self.reverse.reset(reverse, flags)?)
    }

    fn into_reference(self) -> Option<Self> {
        Some(Self {
            forward: self.forward.into_reference()?,
            reverse: self.reverse.into_reference()?,
            ..self
        })
    }
}

/// Turns each sequence round in its place. Padding stays where it is.
fn reversed(x: Tensor<3>, documents: Option<&Documents>) -> Tensor<3> {
    let Some(documents) = documents else { return x.flip([1]) };
    let [batch, time, _] = x.dims();
    let mut sources = Vec::from_iter((0..batch * time).map(|token| (token % time) as i32));
    documents.spans().for_each(|span| sources[span].reverse());
    let sources = Tensor::<3, Int>::from_data(TensorData::new(sources, [batch, time, 1]), &x.device());
    // The backward of `select` would walk the tokens one at a time.
    let sources = sources.expand(x.dims());
    x.gather(1, sources)
}

/// Along which the two directions of a state's part lie. A cache's is that of its heads.
fn axis(part: &str) -> usize {
    if ["keys", "values"].contains(&part) { 2 } else { 1 }
}

fn split(state: State) -> Result<(State, State), Error> {
    if let Some((name, part)) =
        state.parts().into_iter().find(|(name, part)| part.shape()[axis(name)] % 2 == 1)
    {
        let found = format!("has a `{name}` of shape {:?}", part.shape().to_vec());
        return Err(Error::invalid(
            NAME,
            "state",
            found,
            format!("both directions along axis {}", axis(name)),
        ));
    }
    let half = |index: usize| {
        state.clone().map_parts(|name, part| {
            let (size, mut slices) = (part.shape()[axis(name)] / 2, vec![Slice::full(); part.rank()]);
            slices[axis(name)] = (index * size..(index + 1) * size).into();
            Dispatch::float_slice(part, &slices)
        })
    };
    Ok((half(0), half(1)))
}

fn join(forward: State, reverse: State) -> Result<State, Error> {
    let shapes = |state: &State| {
        Vec::from_iter(state.parts().into_iter().map(|(name, part)| (name, part.shape().to_vec())))
    };
    if shapes(&forward) != shapes(&reverse) {
        return Err(unlike(
            format!("has the state {:?}", shapes(&reverse)),
            format!("{:?}", shapes(&forward)),
        ));
    }
    let mut others = reverse.parts().into_iter().map(|(_, part)| part);
    Ok(forward.map_parts(|name, part| {
        Dispatch::float_cat([part].into_iter().chain(others.next()).collect(), axis(name))
    }))
}

fn unlike(found: String, forward: String) -> Error {
    Error::invalid(NAME, "reverse", found, format!("{forward}, as `forward` does"))
}
