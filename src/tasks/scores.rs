use std::{fmt, iter::zip};

use serde::Serialize;

/// How a model did on a task. It prints as its accuracies, and serialises without its answers.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Scores {
    /// The share of the questions whose right choice is the likeliest. For a last word, of those where each of its
    /// tokens is.
    pub accuracy: Estimate,
    /// The same, with each log-likelihood divided by its choice's characters. WinoGrande and LAMBADA have none.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub normalised_accuracy: Option<Estimate>,
    /// Of a last word, as a whole.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub perplexity: Option<f64>,
    /// To each question, in the file's order.
    #[serde(skip)]
    pub answers: Vec<Answer>,
}

/// A mean over the questions.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Estimate {
    /// From 0 to 1.
    pub mean: f64,
    /// The sample's standard deviation over the root of its size. It is NaN for one question.
    pub standard_error: f64,
}

/// What a model made of one question.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Answer {
    /// Of each choice, in nats.
    pub log_likelihoods: Vec<f64>,
    /// The index of the right choice.
    pub gold: usize,
    /// Whether it counts towards [`Scores::accuracy`].
    pub is_right: bool,
    /// Whether it counts towards [`Scores::normalised_accuracy`].
    #[serde(skip_serializing_if = "Option::is_none")]
    pub is_right_normalised: Option<bool>,
}

impl Answer {
    pub(super) fn new(
        log_likelihoods: Vec<f64>,
        gold: usize,
        lengths: Option<&[usize]>,
        is_greedy: Option<bool>,
    ) -> Self {
        let normalised = |lengths: &[usize]| {
            Vec::from_iter(zip(&log_likelihoods, lengths).map(|(value, &length)| value / length as f64))
        };
        let is_right = is_greedy.unwrap_or_else(|| first_largest(&log_likelihoods) == gold);
        let is_right_normalised = lengths.map(|lengths| first_largest(&normalised(lengths)) == gold);
        Self { log_likelihoods, gold, is_right, is_right_normalised }
    }
}

fn first_largest(values: &[f64]) -> usize {
    (0..values.len()).fold(0, |best, index| if values[index] > values[best] { index } else { best })
}

impl Scores {
    pub(super) fn new(answers: Vec<Answer>, is_last_word: bool) -> Self {
        let normalised: Option<Vec<_>> = answers.iter().map(|answer| answer.is_right_normalised).collect();
        let nats = -answers.iter().map(|answer| answer.log_likelihoods[0]).sum::<f64>();
        Self {
            accuracy: Estimate::of(&Vec::from_iter(answers.iter().map(|answer| answer.is_right))),
            normalised_accuracy: normalised.as_deref().map(Estimate::of),
            perplexity: is_last_word.then(|| (nats / answers.len() as f64).exp()),
            answers,
        }
    }
}

impl Estimate {
    fn of(hits: &[bool]) -> Self {
        let count = hits.len() as f64;
        let mean = hits.iter().filter(|&&hit| hit).count() as f64 / count;
        Self { mean, standard_error: (mean * (1.0 - mean) / (count - 1.0)).sqrt() }
    }
}

/// In per cent.
impl fmt::Display for Estimate {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:.1}%", 100.0 * self.mean)?;
        // One question has no standard error.
        if self.standard_error.is_nan() {
            Ok(())
        } else {
            write!(f, " ± {:.1}", 100.0 * self.standard_error)
        }
    }
}

impl fmt::Display for Scores {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "accuracy {}", self.accuracy)?;
        self.normalised_accuracy.iter().try_for_each(|estimate| write!(f, ", normalised {estimate}"))?;
        self.perplexity.iter().try_for_each(|perplexity| write!(f, ", perplexity {perplexity:.2}"))
    }
}
