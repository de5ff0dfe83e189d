use burn::{
    module::{Module, Param},
    nn::Dropout,
    tensor::Tensor,
};

use super::any_block::AnyBlock;
use crate::{
    Documents, Error,
    blocks::{
        Block, Precision, State, WithRole,
        methods::forward_methods,
        norm::{Kept, add_to_stream},
        parts::{Norm, Pass, Setup},
    },
    ops::{Path, Plan},
};

const NAME: &str = "Stack";

/// Blocks of any kinds on a residual stream, and a last norm. It is itself a [`Block`].
///
/// ```text
/// stream = x
/// for each block:  stream = stream + dropout(block(norm(stream)))
/// y = norm(stream)
/// ```
///
/// The stream is f32, or f64 after an f64 input, and the output has the input's dtype. RWKV-7's `v_first`
/// passes from the first time-mix block to the others. Dropout acts as Burn's does: with autodiff, and not
/// after [`valid`](Module::valid).
///
/// ```
/// use burn::tensor::{Device, Tensor};
/// use burn_recurrent::{
///     blocks::{GatedMlpConfig, GruConfig},
///     models::{Architecture, StackConfig},
/// };
///
/// let device = Device::flex();
/// let mut config = StackConfig::preset(Architecture::Rwkv7, 64, 2).with_dropout(0.1);
/// config.blocks.extend([GruConfig::new(64, 64).into(), GatedMlpConfig::new(64).into()]);
/// let stack = config.init(&device);
///
/// let (y, mut state) = stack.forward(Tensor::ones([2, 5, 64], &device), None);
/// assert_eq!(y.dims(), [2, 5, 64]);
/// assert_eq!(state.take_nested("4").hidden().unwrap().dims(), [2, 1, 64]);
/// ```
///
/// # Shapes
///
/// - `x`, `y`: `[batch, time, width]`
/// - state: that of block `N` is [nested](State::take_nested) under the name `N`
#[derive(Module, Debug)]
pub struct Stack {
    pub(super) blocks: Vec<Residual>,
    pub(super) final_norm: Norm,
    pub(super) dropout: Option<Dropout>,
    pub(super) width: usize,
    pub(super) residual_multiplier: f64,
    #[module(skip)]
    pub(super) norms_path: Option<Path>,
}

#[derive(Module, Debug)]
pub(super) struct Residual {
    /// There is this one or `post_norm`.
    pub pre_norm: Option<Norm>,
    pub block: AnyBlock,
    pub post_norm: Option<Norm>,
    /// Only state tuning adds one: `[heads, keys, values]`.
    pub start_state: Option<WithRole<Param<Tensor<3>>>>,
}

/// What passes from one block to the next.
#[derive(Clone, Debug)]
pub(crate) struct Flow {
    pub stream: Tensor<3>,
    /// The last block's output, which the next norm adds to the stream.
    pub addend: Option<Tensor<3>>,
    pub v_first: Option<Tensor<3>>,
}

impl Stack {
    forward_methods!(x: Tensor<3>, State);

    /// The forward pass, with or without documents. Returns an error for arguments that do not fit.
    pub fn try_forward(
        &self,
        x: Tensor<3>,
        documents: Option<&Documents>,
        state: Option<State>,
    ) -> Result<(Tensor<3>, State), Error> {
        let pass = self.begin(&x, documents)?;
        let states = self.unnest(state.unwrap_or_default())?;
        self.plan_blocks(&pass, documents)?;

        let flow = Flow { stream: pass.zero_padding(x), addend: None, v_first: None };
        let (flow, states) = self.run_blocks(&pass, flow, documents, states)?;
        Ok((pass.output(self.finish(&pass, flow, 1.0, Precision::Input)?), nest(states)))
    }

    /// Says which path each recurrence would take for this input, in the order of the blocks.
    pub fn plans(&self, x: &Tensor<3>, documents: Option<&Documents>) -> Result<Vec<Plan>, Error> {
        self.plan_blocks(&self.begin(x, documents)?, documents)
    }

    /// Says why the forward may not be replayed or run twice, if so. A task's own `check_replayable` can pass this on.
    pub fn check_replayable(&self) -> Result<(), String> {
        if self.dropout.is_some() {
            return Err("the stack has dropout".into());
        }
        let mut configs = self.blocks.iter().map(|residual| residual.block.get().config());
        let found = configs.find(|config| !config.is_replayable());
        found.map_or(Ok(()), |config| {
            Err(format!("`Stackable::is_replayable` is false for `{}`", config.name()))
        })
    }

    /// Changes the precision of every block.
    pub fn with_precision(self, precision: Precision) -> Self {
        self.map_blocks(|block| block.with_precision(precision))
    }

    /// Insists on one path in every block but the MLPs, as a block's own `with_path` does.
    pub fn with_path(self, path: impl Into<Option<Path>>) -> Self {
        let path = path.into();
        self.map_blocks(|block| block.with_path(path))
    }

    fn map_blocks(self, change: impl Fn(AnyBlock) -> AnyBlock) -> Self {
        let change = |residual: Residual| Residual { block: change(residual.block), ..residual };
        Self { blocks: self.blocks.into_iter().map(change).collect(), ..self }
    }

    fn begin<'a>(&self, x: &Tensor<3>, documents: Option<&'a Documents>) -> Result<Pass<'a>, Error> {
        let device = self.final_norm.devices().remove(0);
        Setup::new(NAME, self.width, device).with_path(self.norms_path).begin(x, documents)
    }

    /// The state of each block.
    fn unnest(&self, mut state: State) -> Result<Vec<State>, Error> {
        let states = (0..self.blocks.len()).map(|index| state.take_nested(&index.to_string())).collect();
        let Some(name) = state.part_names().next() else { return Ok(states) };
        let needed = format!("only the states of its {} blocks, each under its index", self.blocks.len());
        Err(Error::invalid(NAME, "state", format!("has the part `{}`", name.escape_debug()), needed))
    }
}

fn nest(states: Vec<State>) -> State {
    let add = |all: State, (index, state): (usize, State)| all.with_nested(&index.to_string(), state);
    states.into_iter().enumerate().fold(State::default(), add)
}

/// The stages of a forward pass. A language model runs them in a pass of its own.
impl Stack {
    /// Refuses whatever the device or the path cannot run.
    pub(super) fn plan_blocks(&self, pass: &Pass, documents: Option<&Documents>) -> Result<Vec<Plan>, Error> {
        let x = pass.stand_in([pass.batch, pass.time, self.width], pass.wide_dtype());
        self.blocks
            .iter()
            .filter_map(|residual| residual.block.get().plan(&x, documents).transpose())
            .collect()
    }

    pub(super) fn run_blocks(
        &self,
        pass: &Pass,
        mut flow: Flow,
        documents: Option<&Documents>,
        states: Vec<State>,
    ) -> Result<(Flow, Vec<State>), Error> {
        let mut final_states = Vec::new();
        for (index, state) in states.into_iter().enumerate() {
            let final_state;
            (flow, final_state) = self.run_block(index, pass, flow, documents, state)?;
            final_states.push(final_state);
        }
        Ok((flow, final_states))
    }

    pub(super) fn run_block(
        &self,
        index: usize,
        pass: &Pass,
        Flow { stream, addend, mut v_first }: Flow,
        documents: Option<&Documents>,
        state: State,
    ) -> Result<(Flow, State), Error> {
        let residual @ Residual { pre_norm, block, post_norm, .. } = &self.blocks[index];
        let (block, config) = (block.get(), block.get().config());
        let state = residual.started(pass, documents.map_or(pass.batch, Documents::count), state);
        let (addend, norm) = (self.scaled(addend), pre_norm.as_ref().map(|norm| (norm, 1.0)));
        let kept = if config.recomputes_input() { Kept::Sum } else { Kept::Rounded };
        let (stream, mut x) = add_to_stream(pass, stream, addend, norm, config.precision(), kept)?;
        if let Some(norm) = pre_norm.as_ref().filter(|_| config.recomputes_input()) {
            x = norm.recomputed(pass, &stream, x);
        }
        // A block of a user's may tell a fresh start by `None` alone.
        let state = Some(state).filter(|state| state.sequences().is_some());
        let (y, state) = block.forward(x, &mut v_first, documents, state)?;
        if y.dims() != stream.dims() {
            let found = format!("has a `{}` at index {index} that returns {:?}", config.name(), y.dims());
            return Err(Error::invalid(
                NAME,
                "blocks",
                found,
                format!("{:?}, as its input has", stream.dims()),
            ));
        }
        let y = post_norm.iter().try_fold(y, |y, norm| norm.forward(pass, y))?;
        let y = self.dropout.iter().fold(y, |y, dropout| dropout.forward(y));
        Ok((Flow { stream, addend: Some(y), v_first }, state))
    }

    /// The last norm times a multiplier, for a reader of this precision.
    pub(super) fn finish(
        &self,
        pass: &Pass,
        flow: Flow,
        multiplier: f64,
        precision: Precision,
    ) -> Result<Tensor<3>, Error> {
        let norm = Some((&self.final_norm, multiplier));
        Ok(add_to_stream(pass, flow.stream, self.scaled(flow.addend), norm, precision, Kept::Rounded)?.1)
    }

    fn scaled(&self, addend: Option<Tensor<3>>) -> Option<(Tensor<3>, f64)> {
        addend.map(|addend| (addend, self.residual_multiplier))
    }
}

impl Block for Stack {
    fn try_forward(
        &self,
        x: Tensor<3>,
        documents: Option<&Documents>,
        state: Option<State>,
    ) -> Result<(Tensor<3>, State), Error> {
        Self::try_forward(self, x, documents, state)
    }

    fn reset(&self, state: State, flags: &[bool]) -> Result<State, Error> {
        let pairs = self.blocks.iter().zip(self.unnest(state)?);
        pairs
            .map(|(residual, state)| residual.block.get().reset(state, flags))
            .collect::<Result<_, _>>()
            .map(nest)
    }

    fn into_reference(self) -> Option<Self> {
        let reference =
            |residual: Residual| Some(Residual { block: residual.block.into_reference()?, ..residual });
        let blocks = self.blocks.into_iter().map(reference).collect::<Option<_>>()?;
        Some(Self { blocks, norms_path: Some(Path::Reference), ..self })
    }
}
