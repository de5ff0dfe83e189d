//! A task's file, as tokens.

use std::{
    iter::{once, zip},
    path::{Path, PathBuf},
};

use super::{
    layout::{FIELDS, Layout, Prompts},
    likelihood::{Choice, likelihoods},
    scores::{Answer, Scores},
};
use crate::{
    Error,
    blocks::limits::Limits,
    data::{DataError, Tokenizer, read_objects, read_text},
    models::LanguageModel,
};

const NAME: &str = "Questions";
/// A question's choices run in one pass.
const MAX_QUESTION_TOKENS: usize = 1 << 16;

/// The questions of one task, ready to [`score`](Self::score) any model of their tokenizer.
#[derive(Clone, Debug)]
pub struct Questions {
    layout: Layout,
    questions: Vec<Question>,
    vocabulary: usize,
    batch_tokens: usize,
}

#[derive(Clone, Debug)]
struct Question {
    choices: Vec<Choice>,
    lengths: Vec<usize>,
    gold: usize,
}

impl Questions {
    /// Reads JSON records, Parquet or a table, whose first record tells the [`Layout`]. Each line of a text file is a
    /// passage of LAMBADA. Records without a `label` take theirs from a file beside them, as `valid-labels.lst` is
    /// beside PIQA's `valid.jsonl`.
    ///
    /// Each context begins with the tokenizer's [start token](Tokenizer::start_token).
    pub fn open(path: impl AsRef<Path>, tokenizer: &Tokenizer) -> Result<Self, DataError> {
        let (path, mut layout, mut questions) = (path.as_ref(), None, Vec::new());
        let labels_path = labels_beside(path);
        let labels = labels_path.exists().then(|| read_text(&labels_path)).transpose()?.unwrap_or_default();
        let labels = Vec::from_iter(labels.split_whitespace());
        read_objects(path, &FIELDS, |mut record| {
            let layout = *layout.insert(layout.map_or_else(|| Layout::of(&record), Ok)?);
            if let Some(&label) = labels.get(questions.len()) {
                let name = if layout == Layout::WinoGrande { "answer" } else { "label" };
                if record[name].is_null() {
                    record[name] = label.into();
                }
            }
            questions.push(Question::new(layout.prompts(&record)?, tokenizer)?);
            Ok(())
        })?;
        if !labels.is_empty() && labels.len() != questions.len() {
            return Err(DataError::invalid(
                &labels_path,
                format!("has {} labels for {} records", labels.len(), questions.len()),
            ));
        }
        let layout = layout.ok_or_else(|| DataError::invalid(path, "has no record of a task"))?;
        Ok(Self { layout, questions, vocabulary: tokenizer.vocabulary(), batch_tokens: 1024 })
    }

    /// Keeps only the first questions, and at least one.
    pub fn with_limit(mut self, count: impl Into<Option<usize>>) -> Self {
        self.questions.truncate(count.into().unwrap_or(usize::MAX).max(1));
        self
    }

    /// About the tokens in one pass of the model, by default 1,024. This sets the memory and the speed, and changes
    /// the result only by rounding.
    pub fn with_batch_tokens(self, batch_tokens: usize) -> Self {
        Self { batch_tokens, ..self }
    }

    /// That of the file.
    pub fn layout(&self) -> Layout {
        self.layout
    }

    /// The number of questions.
    pub fn count(&self) -> usize {
        self.questions.len()
    }

    /// A question's context is read once, and its choices go on from that state. A log-likelihood that is not finite
    /// is an error.
    pub fn score(&self, model: &LanguageModel) -> Result<Scores, Error> {
        self.score_with_progress(model, |_, _| ())
    }

    /// Like [`score`](Self::score). After each pass it calls `progress` with the questions so far and in all.
    pub fn score_with_progress(
        &self,
        model: &LanguageModel,
        mut progress: impl FnMut(u64, u64),
    ) -> Result<Scores, Error> {
        Limits(NAME).size("batch_tokens", self.batch_tokens)?;
        if self.vocabulary > model.config().vocabulary {
            let found = format!("knows {} tokens", model.config().vocabulary);
            return Err(Error::invalid(NAME, "model", found, format!("the tokenizer's {}", self.vocabulary)));
        }
        let (model, is_last_word) = (burn::module::Module::valid(model), self.layout == Layout::Lambada);
        let (mut answers, mut rest) = (Vec::new(), &self.questions[..]);
        while !rest.is_empty() {
            let totals = rest.iter().scan(0, |total, question| {
                *total += question.tokens();
                Some(*total)
            });
            let count = totals.take_while(|&total| total <= self.batch_tokens).count().max(1);
            let batch = rest.split_off(..count).expect("they were counted among these");
            let choices = Vec::from_iter(batch.iter().map(|question| &question.choices[..]));
            for (question, found) in zip(batch, likelihoods(&model, &choices, is_last_word)?) {
                let log_likelihoods = Vec::from_iter(found.iter().map(|choice| choice.log_likelihood));
                if let Some(bad) = log_likelihoods.iter().find(|value| !value.is_finite()) {
                    let found = format!("gives question {} a log-likelihood of {bad}", answers.len() + 1);
                    return Err(Error::invalid(NAME, "model", found, "finite weights"));
                }
                let is_greedy = is_last_word.then(|| found[0].is_greedy);
                let lengths = self.layout.normalises().then_some(&question.lengths[..]);
                answers.push(Answer::new(log_likelihoods, question.gold, lengths, is_greedy));
            }
            progress(answers.len() as u64, self.questions.len() as u64);
        }
        Ok(Scores::new(answers, is_last_word))
    }
}

impl Question {
    /// The error is the reason alone.
    fn new(Prompts { pairs, lengths, gold }: Prompts, tokenizer: &Tokenizer) -> Result<Self, String> {
        let encode = |text: &str| tokenizer.encode(text).map_err(|error| error.to_string());
        // A continuation is tokenised behind its context, and takes the spaces that the context ends with.
        let choice = |[context, continuation]: &[String; 2]| {
            let (read, whole) = (encode(context.trim_end())?, encode(&format!("{context}{continuation}"))?);
            let scored = whole.get(read.len()..).filter(|scored| !scored.is_empty() && !read.is_empty());
            let scored = scored.ok_or("has a context or a choice without tokens")?;
            let tokens = once(tokenizer.start_token()).chain(read).chain(scored.iter().copied()).collect();
            Ok(Choice { tokens, scored: scored.len() })
        };
        let question =
            Self { choices: pairs.iter().map(choice).collect::<Result<_, String>>()?, lengths, gold };
        match question.tokens() {
            ..=MAX_QUESTION_TOKENS => Ok(question),
            tokens => {
                Err(format!("has {tokens} tokens, but a question can have at most {MAX_QUESTION_TOKENS}"))
            }
        }
    }

    /// Those that the model reads.
    fn tokens(&self) -> usize {
        let shared = Choice::shared(&self.choices);
        shared + self.choices.iter().map(|choice| choice.tokens.len() - 1 - shared).sum::<usize>()
    }
}

fn labels_beside(path: &Path) -> PathBuf {
    let mut name = path.file_prefix().unwrap_or_default().to_owned();
    name.push("-labels.lst");
    path.with_file_name(name)
}
