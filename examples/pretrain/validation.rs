//! The figures on held-out text and on tasks. One series reads one sample, and the last step also reads all of it.

use std::{collections::BTreeMap, fmt, iter::zip};

use anyhow::Result;
use burn_recurrent::{
    Error,
    data::{Corpus, Loader, LoaderConfig},
    models::LanguageModel,
    run::{RunConfig, SavedRun},
    tasks::Questions,
    train::{Validation, validate},
};
use serde::Serialize;

use super::{
    command::Command,
    corpus::{Data, HELD_OUT_ROLE},
    tasks,
};

/// The sample's name in the run's folder.
const SAMPLE_ROLE: &str = "val-sample";
/// Format 1 read this fraction of each row's piece of the held-out text.
const FORMAT_1_PARTS: u64 = 16;

pub struct Validator {
    sets: Vec<HeldOut>,
    pub tasks: Vec<(String, Questions)>,
}

struct HeldOut {
    /// That of a mixture's source.
    name: Option<String>,
    /// In the run's own figures.
    share: f64,
    /// Those of `all` and `sample` in the run's folder.
    roles: [String; 2],
    all: Corpus,
    sample: Corpus,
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
    /// Of each source and task.
    #[serde(flatten)]
    details: BTreeMap<String, f64>,
    /// Whether the totals weigh several sources by their shares, and not by their bytes.
    #[serde(skip)]
    is_weighted: bool,
    #[serde(skip)]
    remarks: Vec<String>,
}

#[derive(Serialize)]
struct FullValidation {
    full_val_loss: f64,
    full_val_bits_per_byte: f64,
    full_val_bytes: u64,
}

impl Validator {
    /// A mixture's own figures are those of its --val-data, or else the sources' weighted mean.
    pub fn new(command: &Command, data: &Data, dims: [usize; 2]) -> Result<Self> {
        let (flags, saved, mut sets) = (&command.flags, command.saved.as_ref(), Vec::new());
        for (index, part) in data.parts.iter().enumerate() {
            let Some(held_out) = &part.held_out else { continue };
            let set = HeldOut::new(
                held_out,
                [HELD_OUT_ROLE, SAMPLE_ROLE].map(|role| data.role(role, index)),
                dims,
                saved,
            )?;
            let share = if data.held_out.is_some() { 0.0 } else { part.share };
            sets.push(HeldOut { name: (data.parts.len() > 1).then(|| part.name.clone()), share, ..set });
        }
        if let Some(corpus) = &data.held_out {
            sets.push(HeldOut::new(corpus, [HELD_OUT_ROLE, SAMPLE_ROLE].map(String::from), dims, saved)?);
        }
        let tasks = tasks::open(
            flags.task.as_deref().unwrap_or_default(),
            flags.task_limit,
            &data.language.tokenizer,
        )?;
        Ok(Self { sets, tasks })
    }

    /// Names the corpora that it reads.
    pub fn named_in(&self, config: RunConfig) -> RunConfig {
        self.sets.iter().fold(config, |config, HeldOut { roles, all, sample, .. }| {
            config.with_corpus(&roles[0], all).with_corpus(&roles[1], sample)
        })
    }

    pub fn run(&self, model: &LanguageModel, is_last: bool) -> Result<Figures, Error> {
        let (mut samples, mut alls, mut details, mut remarks) =
            (Vec::new(), Vec::new(), BTreeMap::new(), Vec::new());
        for set in &self.sets {
            let sample = set.read(model, &set.of_sample)?;
            let all = is_last
                .then(|| set.of_all.as_ref().map_or(Ok(sample), |all| set.read(model, all)))
                .transpose()?;
            if let Some(name) = &set.name {
                for (prefix, figures) in [("val", Some(sample)), ("full_val", all)] {
                    details.extend(figures.map(|figures| (format!("{prefix}_loss/{name}"), figures.loss)));
                    details
                        .extend(figures.map(|figures| {
                            (format!("{prefix}_bits_per_byte/{name}"), figures.bits_per_byte)
                        }));
                }
                remarks.push(format!("{name}: loss {:.4}, {sample}", sample.loss));
            }
            samples.push(sample);
            alls.extend(all);
        }
        for (name, questions) in &self.tasks {
            let scores = questions.score(model)?;
            for (field, estimate) in
                [("accuracy", Some(scores.accuracy)), ("normalised_accuracy", scores.normalised_accuracy)]
            {
                details.extend(estimate.map(|estimate| (format!("{field}/{name}"), estimate.mean)));
                details.extend(
                    estimate.map(|estimate| (format!("{field}_error/{name}"), estimate.standard_error)),
                );
            }
            details.extend(scores.perplexity.map(|perplexity| (format!("perplexity/{name}"), perplexity)));
            remarks.push(format!("{name}: {scores}"));
        }
        let all = is_last.then(|| self.mean(&alls)).map(|all| FullValidation {
            full_val_loss: all.loss,
            full_val_bits_per_byte: all.bits_per_byte,
            full_val_bytes: all.bytes,
        });
        let is_weighted = self.sets.iter().filter(|set| set.share > 0.0).count() > 1;
        Ok(Figures { sample: self.mean(&samples), all, details, is_weighted, remarks })
    }

    /// Of one result for each set.
    fn mean(&self, results: &[Validation]) -> Validation {
        let counted = || zip(&self.sets, results).filter(|(set, _)| set.share > 0.0);
        let mut mean = results[0];
        mean.loss = counted().map(|(set, result)| set.share * result.loss).sum();
        mean.bits_per_byte = counted().map(|(set, result)| set.share * result.bits_per_byte).sum();
        mean.bytes = counted().map(|(_, result)| result.bytes).sum();
        mean
    }
}

impl HeldOut {
    fn new(
        all: &Corpus,
        roles: [String; 2],
        [rows, context]: [usize; 2],
        saved: Option<&SavedRun>,
    ) -> Result<Self> {
        let in_order = |corpus: &Corpus| LoaderConfig::new(rows, context).in_order(corpus);
        let of_all = in_order(all)?;
        let sample = match saved.map(|saved| saved.corpus(&roles[1])) {
            None => all.sample(),
            Some(Some(sample)) => all.sample_as(sample),
            // A run of format 1 goes on with the text that its series began with, which its folder then names.
            Some(None) => {
                let longest = all.longest_record().unwrap_or(0).div_ceil(context as u64);
                of_all.read_by(of_all.steps_per_epoch().div_ceil(FORMAT_1_PARTS).max(longest))
            }
        };
        let (of_all, of_sample) = ((sample.tokens() < all.tokens()).then_some(of_all), in_order(&sample)?);
        Ok(Self { name: None, share: 1.0, roles, all: all.clone(), sample, of_sample, of_all, rows })
    }

    fn read(&self, model: &LanguageModel, loader: &Loader) -> Result<Validation, Error> {
        validate(model, (0..loader.steps_per_epoch()).map(|step| loader.read(step, 0..self.rows)))
    }
}

impl fmt::Display for Figures {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}", self.sample)?;
        if let Some(all) = self.all.as_ref().filter(|all| all.full_val_bytes > self.sample.bytes) {
            write!(f, ", and {:.3} on all {}", all.full_val_bits_per_byte, all.full_val_bytes)?;
        }
        if self.is_weighted {
            write!(f, ", weighted by the mixture")?;
        }
        self.remarks.iter().try_for_each(|remark| write!(f, "\n         {remark}"))
    }
}
