use burn::{
    module::Module,
    nn::Linear,
    tensor::{Device, Int, Tensor},
};

use super::{
    Flow, LanguageModelConfig, ModelState,
    embedding::{Embedding, ids},
    inlined::Inlined,
};
use crate::{
    Documents, Error,
    blocks::{
        Precision, State, WithRole,
        methods::forward_methods,
        parts::{Norm, Pass, Setup},
    },
    ops::{Path, Plan},
};

const NAME: &str = "LanguageModel";

/// An embedding, a [`Stack`](super::Stack) and a head.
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
    pub(super) stack: Inlined,
    /// Absent when tied, so that no copy exists to drift from the embedding.
    pub(super) head: Option<WithRole<Linear>>,
    #[module(skip)]
    pub(super) config: LanguageModelConfig,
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
        let (x, head) = self.head_operands(&pass, flow)?;
        Ok((pass.wide(pass.product(x, head)?), state))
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
        self.config.blocks.iter_mut().for_each(|block| block.get_mut().set_precision(precision));
        Self { stack: Inlined(self.stack.0.with_precision(precision)), ..self }
    }

    /// Insists on one path in every block but the MLPs, as a block's own `with_path` does.
    pub fn with_path(self, path: impl Into<Option<Path>>) -> Self {
        Self { stack: Inlined(self.stack.0.with_path(path)), ..self }
    }

    /// Says why the forward may not be replayed or run twice, if so.
    pub(crate) fn check_blocks_replayable(&self) -> Result<(), String> {
        self.stack.0.check_replayable()
    }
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
        let setup = Setup::new(NAME, *width, weight.device()).with_precision(*precision);
        // The embedding may be frozen in half precision.
        setup.begin_from("tokens", dims, self.stack.0.final_norm.dtype(), device, documents)
    }

    #[cfg(feature = "gpu")]
    pub(crate) fn stored_embedding(&self) -> Tensor<2> {
        self.embedding.weight.base()
    }

    /// A state for each block.
    pub(crate) fn start_states(&self, state: Option<ModelState>) -> Result<Vec<State>, Error> {
        let count = self.config.blocks.len();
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
        self.stack.0.plan_blocks(pass, documents)
    }

    /// The embedding and every block.
    pub(crate) fn stack(
        &self,
        pass: &Pass,
        ids: Tensor<2>,
        documents: Option<&Documents>,
        states: Vec<State>,
    ) -> Result<(Flow, ModelState), Error> {
        let (flow, final_states) =
            self.stack.0.run_blocks(pass, self.embed(pass, ids)?, documents, states)?;
        Ok((flow, ModelState::new(final_states)))
    }

    pub(crate) fn embed(&self, pass: &Pass, ids: Tensor<2>) -> Result<Flow, Error> {
        // A pad id outside the vocabulary would give NaN, which would reach the weights' gradients.
        let ids = pass.padding().into_iter().fold(ids, |ids, padding| ids.mask_fill(padding, 0.0));
        let mut stream = pass.wide(self.embedding.forward(ids));
        if let Some(multiplier) = self.config.embedding_multiplier {
            let formula = pass.formula();
            [stream] = formula.run([(formula.tokens(stream) * multiplier).stored(pass.wide_dtype())])?;
        }
        if let Some(norm) = &self.embedding_norm {
            stream = norm.forward(pass, stream)?;
        }
        Ok(Flow { stream, addend: None, v_first: None })
    }

    pub(crate) fn block(
        &self,
        index: usize,
        pass: &Pass,
        flow: Flow,
        documents: Option<&Documents>,
        state: State,
    ) -> Result<(Flow, State), Error> {
        self.stack.0.run_block(index, pass, flow, documents, state)
    }

    /// The two tensors whose product is the logits.
    pub(crate) fn head_operands(&self, pass: &Pass, flow: Flow) -> Result<(Tensor<3>, Tensor<2>), Error> {
        let multiplier = self.config.logits_multiplier.unwrap_or(1.0);
        let x = self.stack.0.finish(pass, flow, multiplier, self.config.precision)?;
        let head = match &self.head {
            Some(head) => head.weight.val(),
            None => self.embedding.weight.val().transpose(),
        };
        Ok((pass.for_products(x), pass.operand(head)))
    }
}
