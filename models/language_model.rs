use burn::{
    module::{Module, Param},
    nn::Linear,
    tensor::{Device, Int, Tensor},
};

use super::{
    LanguageModelConfig, ModelState,
    block::Block,
    embedding::{Embedding, ids},
};
use crate::{
    Documents, Error,
    blocks::{
        Precision, State,
        methods::forward_methods,
        norm::Norm,
        pass::{Pass, Setup},
    },
    ops::{Path, Plan},
};

const NAME: &str = "LanguageModel";

/// An embedding, a stack of blocks on an f32 residual stream, a norm and a head.
///
/// A token outside the vocabulary makes its sequence's logits NaN, unless it is padding.
///
/// A model with [tuned start states](crate::train::Tuning::start_states) uses them wherever a state is
/// absent or has been reset to zeros.
///
/// # Shapes
///
/// - tokens: `[batch, time]`
/// - output, the logits of each next token: `[batch, time, vocabulary]`
#[derive(Module, Debug)]
pub struct LanguageModel {
    pub(super) embedding: Embedding,
    pub(super) embedding_norm: Option<Norm>,
    pub(super) blocks: Vec<Residual>,
    pub(super) final_norm: Norm,
    /// Absent when tied, so that no copy exists to drift from the embedding.
    pub(super) head: Option<Linear>,
    #[module(skip)]
    pub(super) config: LanguageModelConfig,
}

#[derive(Module, Debug)]
pub(super) struct Residual {
    pub pre_norm: Norm,
    pub block: Block,
    /// Only state tuning adds one: `[heads, keys, values]`.
    pub start_state: Option<Param<Tensor<3>>>,
}

impl LanguageModel {
    forward_methods!(tokens: Tensor<2, Int>, ModelState);

    /// The forward pass, with or without documents. Returns an error for arguments that do not fit.
    pub fn try_forward(
        &self,
        tokens: Tensor<2, Int>,
        documents: Option<&Documents>,
        state: Option<ModelState>,
    ) -> Result<(Tensor<3>, ModelState), Error> {
        let pass = self.begin(tokens.dims(), &tokens.device(), documents)?;
        let states = self.start_states(state)?;
        pass.check_products([[self.config.width, self.config.vocabulary]])?;
        self.plan_stack(&pass, documents)?;
        let (flow, state) = self.stack(&pass, ids(tokens), documents, states)?;
        let (x, head) = self.head_operands(&pass, flow);
        Ok((pass.wide(pass.product(x, head)), state))
    }

    /// Says which path each recurrence would take for these tokens, in the order of the blocks.
    pub fn plans(&self, tokens: &Tensor<2, Int>, documents: Option<&Documents>) -> Result<Vec<Plan>, Error> {
        let pass = self.begin(tokens.dims(), &tokens.device(), documents)?;
        self.plan_stack(&pass, documents)
    }

    /// The configuration that builds a model like this one. Sizes that were unset are written out.
    pub fn config(&self) -> &LanguageModelConfig {
        &self.config
    }

    /// Changes the precision of the head and of every block.
    pub fn with_precision(mut self, precision: Precision) -> Self {
        self.config.precision = precision;
        self.config.blocks.iter_mut().for_each(|block| block.set_precision(precision));
        self.map_blocks(|block| block.with_precision(precision))
    }

    /// Insists on one path in every block but the gated MLPs, as a block's own `with_path` does.
    pub fn with_path(self, path: impl Into<Option<Path>>) -> Self {
        let path = path.into();
        self.map_blocks(|block| block.with_path(path))
    }

    fn map_blocks(self, change: impl Fn(Block) -> Block) -> Self {
        let change = |residual: Residual| Residual { block: change(residual.block), ..residual };
        Self { blocks: self.blocks.into_iter().map(change).collect(), ..self }
    }
}

/// What passes from one block to the next.
#[derive(Clone, Debug)]
pub(crate) struct Flow {
    pub stream: Tensor<3>,
    /// The last block's output, which the next norm adds to the stream.
    pub addend: Option<Tensor<3>>,
    pub v_first: Option<Tensor<3>>,
}

/// The stages of a forward pass, which a trainer runs one at a time.
impl LanguageModel {
    pub(crate) fn begin<'a>(
        &self,
        dims: [usize; 2],
        device: &Device,
        documents: Option<&'a Documents>,
    ) -> Result<Pass<'a>, Error> {
        let (LanguageModelConfig { width, precision, .. }, weight) = (&self.config, &self.embedding.weight);
        let setup =
            Setup { name: NAME, width: *width, device: weight.device(), precision: *precision, path: None };
        setup.begin_from("tokens", dims, weight.dtype(), device, documents)
    }

    #[cfg(feature = "gpu")]
    pub(crate) fn stored_embedding(&self) -> Tensor<2> {
        self.embedding.weight.base()
    }

    /// A state for each block.
    pub(crate) fn start_states(&self, state: Option<ModelState>) -> Result<Vec<State>, Error> {
        let count = self.blocks.len();
        let states = state.map_or_else(|| vec![State::default(); count], |state| state.blocks);
        if states.len() != count {
            return Err(Error::invalid(
                NAME,
                "state",
                format!("has {} blocks", states.len()),
                count.to_string(),
            ));
        }
        Ok(states)
    }

    /// Refuses whatever part of the pass before the head the device or the path cannot run.
    pub(crate) fn plan_stack(&self, pass: &Pass, documents: Option<&Documents>) -> Result<Vec<Plan>, Error> {
        self.embedding.check().map_err(|reason| Error::unsupported(NAME, reason))?;
        let x = pass.stand_in([pass.batch, pass.time, self.config.width], pass.wide_dtype);
        self.blocks.iter().filter_map(|residual| residual.block.plan(&x, documents).transpose()).collect()
    }

    /// The embedding and every block.
    pub(crate) fn stack(
        &self,
        pass: &Pass,
        ids: Tensor<2>,
        documents: Option<&Documents>,
        states: Vec<State>,
    ) -> Result<(Flow, ModelState), Error> {
        let (mut flow, mut final_states) = (self.embed(pass, ids), Vec::new());
        for (index, state) in states.into_iter().enumerate() {
            let final_state;
            (flow, final_state) = self.block(index, pass, flow, documents, state)?;
            final_states.push(final_state);
        }
        Ok((flow, ModelState::new(final_states)))
    }

    pub(crate) fn embed(&self, pass: &Pass, ids: Tensor<2>) -> Flow {
        // A pad id outside the vocabulary would give NaN, which would reach the weights' gradients.
        let ids = pass.padding().into_iter().fold(ids, |ids, padding| ids.mask_fill(padding, 0.0));
        let mut stream = pass.wide(self.embedding.forward(ids));
        if let Some(norm) = &self.embedding_norm {
            stream = norm.forward(pass, stream);
        }
        Flow { stream, addend: None, v_first: None }
    }

    pub(crate) fn block(
        &self,
        index: usize,
        pass: &Pass,
        Flow { stream, addend, mut v_first }: Flow,
        documents: Option<&Documents>,
        state: State,
    ) -> Result<(Flow, State), Error> {
        let residual @ Residual { pre_norm, block, .. } = &self.blocks[index];
        let state = residual.started(pass, documents.map_or(pass.batch, Documents::count), state);
        let (stream, x) = pre_norm.after_adding(pass, stream, addend, block.precision());
        // Mamba2's stacks have twice the blocks for their size, and so the most to keep.
        let x = if matches!(block, Block::Mamba2(_)) { pre_norm.recomputed(pass, &stream, x) } else { x };
        let (y, state) = block.forward(x, &mut v_first, documents, Some(state))?;
        Ok((Flow { stream, addend: Some(y), v_first }, state))
    }

    /// The two tensors whose product is the logits.
    pub(crate) fn head_operands(&self, pass: &Pass, flow: Flow) -> (Tensor<3>, Tensor<2>) {
        let (_, x) = self.final_norm.after_adding(pass, flow.stream, flow.addend, self.config.precision);
        let head = match &self.head {
            Some(head) => head.weight.val(),
            None => self.embedding.weight.val().transpose(),
        };
        (pass.for_products(x), pass.wide(head))
    }
}
