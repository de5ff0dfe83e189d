use burn::{
    module::Module,
    nn::Linear,
    tensor::{Int, Tensor},
};

use super::{LanguageModelConfig, block::Block, embedding::Embedding};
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

/// What a model remembers of the tokens so far: a [`State`] for each of its blocks.
#[derive(Clone, Debug)]
pub struct ModelState {
    blocks: Vec<State>,
}

impl ModelState {
    /// From one state for each block, in order. A block without a state takes the default.
    pub fn new(blocks: Vec<State>) -> Self {
        Self { blocks }
    }

    /// Each block's state, in order.
    pub fn blocks(&self) -> &[State] {
        &self.blocks
    }

    /// The same values, cut from the graph that made them.
    pub fn detach(self) -> Self {
        Self::new(self.blocks.into_iter().map(State::detach).collect())
    }
}

/// An embedding, a stack of blocks on an f32 residual stream, a norm and a head.
///
/// A token outside the vocabulary makes its sequence's logits NaN, unless it is padding.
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
        let pass = self.begin(&tokens, documents)?;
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
        self.plan_pass(&pass, documents)?;

        // A pad id outside the vocabulary would give NaN, which would reach the weights' gradients.
        let tokens = pass.padding().into_iter().fold(tokens, |tokens, padding| tokens.mask_fill(padding, 0));
        let mut stream = pass.wide(self.embedding.forward(tokens));
        if let Some(norm) = &self.embedding_norm {
            stream = norm.forward(&pass, stream);
        }
        let (mut v_first, mut final_states) = (None, Vec::with_capacity(count));
        for (Residual { pre_norm, block }, state) in self.blocks.iter().zip(states) {
            let x = pre_norm.forward(&pass, stream.clone());
            let (y, state) = block.forward(x, &mut v_first, documents, Some(state))?;
            stream = stream + y;
            final_states.push(state);
        }
        let head = match &self.head {
            Some(head) => head.weight.val(),
            None => self.embedding.weight.val().transpose(),
        };
        let logits = pass.product(self.final_norm.forward(&pass, stream), head);
        Ok((pass.wide(logits), ModelState::new(final_states)))
    }

    /// Says which path each recurrence would take for these tokens, in the order of the blocks.
    pub fn plans(&self, tokens: &Tensor<2, Int>, documents: Option<&Documents>) -> Result<Vec<Plan>, Error> {
        self.plan_pass(&self.begin(tokens, documents)?, documents)
    }

    /// Refuses whatever part of the pass the device or the path cannot run.
    fn plan_pass(&self, pass: &Pass, documents: Option<&Documents>) -> Result<Vec<Plan>, Error> {
        pass.check_products([[self.config.width, self.config.vocabulary]])?;
        let x = pass.stand_in([pass.batch, pass.time, self.config.width], pass.wide_dtype);
        self.blocks.iter().filter_map(|residual| residual.block.plan(&x, documents).transpose()).collect()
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

    /// Insists on one path in every block: a call fails where that path cannot run it.
    pub fn with_path(self, path: impl Into<Option<Path>>) -> Self {
        let path = path.into();
        self.map_blocks(|block| block.with_path(path))
    }

    fn map_blocks(self, change: impl Fn(Block) -> Block) -> Self {
        let change = |residual: Residual| Residual { block: change(residual.block), ..residual };
        Self { blocks: self.blocks.into_iter().map(change).collect(), ..self }
    }

    fn begin<'a>(
        &self,
        tokens: &Tensor<2, Int>,
        documents: Option<&'a Documents>,
    ) -> Result<Pass<'a>, Error> {
        let (LanguageModelConfig { width, precision, .. }, weight) = (&self.config, &self.embedding.weight);
        let setup =
            Setup { name: NAME, width: *width, device: weight.device(), precision: *precision, path: None };
        setup.begin_from("tokens", tokens.dims(), weight.dtype(), &tokens.device(), documents)
    }
}
