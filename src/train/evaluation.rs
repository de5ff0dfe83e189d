//! Evaluates a model on a whole corpus.

use burn::module::Module;

use super::{
    Batch,
    validation::{Evaluator, Validation},
};
use crate::{
    Documents, Error,
    blocks::limits::Limits,
    data::{Corpus, LoaderConfig, Rows},
    models::LanguageModel,
};

const NAME: &str = "EvaluationConfig";

/// Finds a model's loss on every target of a corpus, each once and from all of its document before it.
///
/// As in training, the start token comes before each document, and the end token is its last target. In a corpus of
/// answers, only those are targets.
///
/// ```
/// use burn::tensor::Device;
/// use burn_recurrent::{
///     data::{Corpus, Tokenizer},
///     models::{Architecture, LanguageModelConfig},
///     train::EvaluationConfig,
/// };
///
/// let model = LanguageModelConfig::preset(Architecture::Mamba2, 256, 64, 1).init(&Device::flex());
/// let corpus = Corpus::from_texts("notes", &["One.", "Two."], &Tokenizer::bytes())?;
/// let result = EvaluationConfig::new().run(&model, &corpus)?;
/// assert_eq!([result.tokens, result.bytes], [10, 8]);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone, Copy, Debug)]
pub struct EvaluationConfig {
    context: Option<usize>,
    batch_tokens: usize,
}

impl Default for EvaluationConfig {
    fn default() -> Self {
        Self { context: None, batch_tokens: 1024 }
    }
}

impl EvaluationConfig {
    /// Reads each document whole.
    pub fn new() -> Self {
        Self::default()
    }

    /// Starts afresh after every this many tokens of a document, which bounds attention's cache.
    pub fn with_context(self, tokens: impl Into<Option<usize>>) -> Self {
        Self { context: tokens.into(), ..self }
    }

    /// The tokens in one pass of the model, by default 1,024. This sets the memory and the speed, and
    /// changes the result only by rounding.
    pub fn with_batch_tokens(self, tokens: usize) -> Self {
        Self { batch_tokens: tokens, ..self }
    }

    /// Evaluates the model. A loss that is not finite is an error.
    pub fn run(&self, model: &LanguageModel, corpus: &Corpus) -> Result<Validation, Error> {
        self.run_with_progress(model, corpus, |_, _| ())
    }

    /// Like [`run`](Self::run). After each pass it calls `progress` with the passes so far and in all.
    pub fn run_with_progress(
        &self,
        model: &LanguageModel,
        corpus: &Corpus,
        mut progress: impl FnMut(u64, u64),
    ) -> Result<Validation, Error> {
        self.check(model, corpus)?;
        // With one row, no document is cut where the next row would begin.
        let time = corpus.tokens().min(self.batch_tokens as u64);
        let loader = LoaderConfig::new(1, time as usize).in_order(corpus).expect("the size was checked");
        let (model, mut place) = (model.valid(), 0);
        let (device, mut evaluator) = (&model.devices()[0], Evaluator::new(NAME, &model));
        for step in 0..loader.steps_per_epoch() {
            let rows = loader.read(step, 0..1);
            let starts = self.fresh_starts(&rows, &mut place);
            let documents = Documents::from_reset_mask(&starts, rows.dims())?;
            evaluator.add(
                &rows,
                &Batch::from_rows(&rows, device).with_documents(&documents).continuing_rows(&[!starts[0]]),
            )?;
            progress(step + 1, loader.steps_per_epoch());
        }
        let result = evaluator.finish("corpus")?;
        let found = format!("has a loss of {}", result.loss);
        result.loss.is_finite().then_some(result).ok_or(Error::invalid(
            NAME,
            "model",
            found,
            "finite weights",
        ))
    }

    fn check(&self, model: &LanguageModel, corpus: &Corpus) -> Result<(), Error> {
        let (limits, context) = (Limits(NAME), self.context.unwrap_or(1));
        limits.size("batch_tokens", self.batch_tokens)?;
        limits.require("context", context, context > 0, || "to be at least 1".into())?;
        let (tokenizer, rows) = (corpus.tokenizer(), model.config().vocabulary);
        if tokenizer.vocabulary() > rows {
            let found = format!("has the tokenizer {tokenizer}, of {} tokens", tokenizer.vocabulary());
            return Err(Error::invalid(NAME, "corpus", found, format!("the model's own, of at most {rows}")));
        }
        Ok(())
    }

    /// Which tokens of a row begin a document or a context. `place` counts the tokens since the last that did.
    fn fresh_starts(&self, rows: &Rows, place: &mut usize) -> Vec<bool> {
        let mut starts = vec![false; rows.dims()[1]];
        rows.documents().into_iter().flat_map(Documents::spans).for_each(|span| starts[span.start] = true);
        starts[0] = !rows.continues()[0];
        for starts_afresh in &mut starts {
            *starts_afresh |= Some(*place) == self.context;
            *place = if *starts_afresh { 1 } else { *place + 1 };
        }
        starts
    }
}
