use std::fmt;

use burn::{
    backend::{Dispatch, DispatchTensor, TensorMetadata, ops::FloatTensorOps},
    module::{
        Content, Devices, DisplaySettings, Module, ModuleDisplay, ModuleDisplayDefault, ModuleMapper,
        ModuleVisitor,
    },
    tensor::{Device, Int, Slice, Tensor, TensorData},
};

use super::{
    Block, State,
    state::{Part, TWO_DIRECTIONS},
    ties::{retied, tied_where_equal},
};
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
/// Two clones of one block are tied, and so is any parameter that the blocks share. It learns from the sum of both
/// directions' gradients, under any optimizer. Files hold it under both names, and loading takes the forward one's.
///
/// # Shapes
///
/// Each part of a state is the forward block's and then the reverse block's, joined along the second axis.
/// A cache has the heads of both.
///
/// The state that it returns is refused as a start, since its reverse half ends at the first token and so
/// cannot go on into later ones. To start both directions from given values, as PyTorch's `h0` does, build a
/// state from [`State::default`].
#[derive(Debug)]
pub struct Bidirectional<B: Module>(Directions<B>);

#[derive(Module, Debug)]
struct Directions<B: Module> {
    forward: B,
    reverse: B,
    is_summed: bool,
}

impl<B: Block> Bidirectional<B> {
    /// Puts the two outputs side by side, as PyTorch does: `[batch, time, 2 outputs]`.
    pub fn concatenating(forward: B, reverse: B) -> Self {
        Self(tied_where_equal(Directions { forward, reverse, is_summed: false }))
    }

    /// Adds the two outputs, which suits a residual stream: `[batch, time, outputs]`.
    pub fn summing(forward: B, reverse: B) -> Self {
        Self(tied_where_equal(Directions { forward, reverse, is_summed: true }))
    }
}

/// As derived, except that whatever changes the weights ties the shared ones again.
impl<B: Module + ModuleDisplay> Module for Bidirectional<B> {
    fn collect_devices(&self, devices: Devices) -> Devices {
        self.0.collect_devices(devices)
    }

    fn visit<V: ModuleVisitor>(&self, visitor: &mut V) {
        self.0.visit(visitor);
    }

    fn map<M: ModuleMapper>(self, mapper: &mut M) -> Self {
        Self(retied(self.0.map(mapper)))
    }

    fn fork(self, device: &Device) -> Self {
        Self(retied(self.0.fork(device)))
    }

    fn to_device(self, device: &Device) -> Self {
        Self(retied(self.0.to_device(device)))
    }

    fn train(self) -> Self {
        Self(retied(self.0.train()))
    }

    fn valid(&self) -> Self {
        Self(self.0.valid())
    }

    fn materialize(self) -> Self {
        // Adapters may differ between the directions, and merging them then makes two weights of one.
        Self(tied_where_equal(self.0.materialize()))
    }
}

impl<B: Module + ModuleDisplay> Clone for Bidirectional<B> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

impl<B: Module + ModuleDisplay> ModuleDisplayDefault for Bidirectional<B> {
    fn content(&self, content: Content) -> Option<Content> {
        self.0.content(content)
    }

    fn num_params(&self) -> usize {
        Module::num_params(self)
    }
}

impl<B: Module + ModuleDisplay> ModuleDisplay for Bidirectional<B> {}

impl<B: Module + ModuleDisplay> fmt::Display for Bidirectional<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.format(DisplaySettings::default()))
    }
}

impl<B: Block> Block for Bidirectional<B> {
    fn try_forward(
        &self,
        x: Tensor<3>,
        documents: Option<&Documents>,
        state: Option<State>,
    ) -> Result<(Tensor<3>, State), Error> {
        state.iter().try_for_each(|state| state.check_built_by_hand(NAME))?;
        let (forward_start, reverse_start) = state.map(split).transpose()?.unzip();
        // This goes first, since it checks that the documents fit `x`.
        let (forward, forward_end) = self.0.forward.try_forward(x.clone(), documents, forward_start)?;
        let (reverse, reverse_end) =
            self.0.reverse.try_forward(reversed(x, documents), documents, reverse_start)?;
        if forward.dims() != reverse.dims() {
            return Err(unlike(format!("returns {:?}", reverse.dims()), format!("{:?}", forward.dims())));
        }
        let reverse = reversed(reverse, documents);
        let y = if self.0.is_summed { forward + reverse } else { Tensor::cat(vec![forward, reverse], 2) };
        let end = join(forward_end, reverse_end)?;
        Ok((y, end.map_named(|_, part| Part { kind: Some(TWO_DIRECTIONS.into()), ..part })))
    }

    fn reset(&self, state: State, flags: &[bool]) -> Result<State, Error> {
        let (forward, reverse) = split(state)?;
        join(self.0.forward.reset(forward, flags)?, self.0.reverse.reset(reverse, flags)?)
    }

    fn into_reference(self) -> Option<Self> {
        let (forward, reverse) = (self.0.forward.into_reference()?, self.0.reverse.into_reference()?);
        Some(Self(Directions { forward, reverse, ..self.0 }))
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
fn axis(name: &str, part: &DispatchTensor) -> usize {
    if part.rank() == 4 && matches!(name.rsplit('.').next(), Some("keys" | "values")) { 2 } else { 1 }
}

fn split(state: State) -> Result<(State, State), Error> {
    if let Some((name, part)) =
        state.parts().into_iter().find(|(name, part)| part.shape()[axis(name, part)] % 2 == 1)
    {
        let found = format!("has a `{name}` of shape {:?}", part.shape().to_vec());
        return Err(Error::invalid(
            NAME,
            "state",
            found,
            format!("both directions along axis {}", axis(&name, &part)),
        ));
    }
    let half = |index: usize| {
        state.clone().map_parts(|name, part| {
            let axis = axis(name, &part);
            let (size, mut slices) = (part.shape()[axis] / 2, vec![Slice::full(); part.rank()]);
            slices[axis] = (index * size..(index + 1) * size).into();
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
        let axis = axis(name, &part);
        Dispatch::float_cat([part].into_iter().chain(others.next()).collect(), axis)
    }))
}

fn unlike(found: String, forward: String) -> Error {
    Error::invalid(NAME, "reverse", found, format!("{forward}, as `forward` does"))
}
