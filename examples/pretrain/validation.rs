//! The figures on held-out text. One series reads one sample, and the last step also reads all of it.

use std::fmt;

use anyhow::Result;
use burn_recurrent::{
    Error,
    data::{Corpus, Loader, LoaderConfig},
    models::LanguageModel,
    run::SavedRun,
    train::{Validation, validate},
};
use serde::Serialize;

/// The sample's name in the run's folder.
pub const SAMPLE_ROLE: &str = "val-sample";
/// Format 1 read this fraction of each row's piece of the held-out text.
const FORMAT_1_PARTS: u64 = 16;

pub struct Validator {
    pub sample: Corpus,
    of_sample: Loader,
    /// Unless the sample is all.
    of_all: Option<Loader>,
    rows: usize,
}

#[derive(Serialize)]
pub struct Figures {
    #[serde(flatten)]
    sample: Validation,
    #[serde(flatten)]
    all: Option<FullValidation>,
}

#[derive(Serialize)]
struct FullValidation {
    full_val_loss: f64,
    full_val_bits_per_byte: f64,
    full_val_bytes: u64,
}

impl Validator {
    pub fn new(held_out: &Corpus, [rows, context]: [usize; 2], saved: Option<&SavedRun>) -> Result<Self> {
        let in_order = |corpus: &Corpus| LoaderConfig::new(rows, context).in_order(corpus);
        let of_all = in_order(held_out)?;
        let sample = match saved.map(|saved| saved.corpus(SAMPLE_ROLE)) {
            None => held_out.sample(),
            Some(Some(sample)) => held_out.sample_as(sample),
            // A run of format 1 goes on with the text that its series began with, which its folder then names.
            Some(None) => {
                let longest = held_out.longest_record().unwrap_or(0).div_ceil(context as u64);
                of_all.read_by(of_all.steps_per_epoch().div_ceil(FORMAT_1_PARTS).max(longest))
            }
        };
        let of_all = (sample.tokens() < held_out.tokens()).then_some(of_all);
        Ok(Self { of_sample: in_order(&sample)?, of_all, sample, rows })
    }

    pub fn run(&self, model: &LanguageModel, is_last: bool) -> Result<Figures, Error> {
        let read = |loader: &Loader| {
            validate(model, (0..loader.steps_per_epoch()).map(|step| loader.read(step, 0..self.rows)))
        };
        let sample = read(&self.of_sample)?;
        let all = is_last.then(|| self.of_all.as_ref().map_or(Ok(sample), read)).transpose()?;
        let all = all.map(|all| FullValidation {
            full_val_loss: all.loss,
            full_val_bits_per_byte: all.bits_per_byte,
            full_val_bytes: all.bytes,
        });
        Ok(Figures { sample, all })
    }
}

impl fmt::Display for Figures {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}", self.sample)?;
        match self.all.as_ref().filter(|all| all.full_val_bytes > self.sample.bytes) {
            Some(all) => write!(f, ", and {:.3} on all {}", all.full_val_bits_per_byte, all.full_val_bytes),
            None => Ok(()),
        }
    }
}
