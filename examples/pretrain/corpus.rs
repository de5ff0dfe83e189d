//! The text to learn from.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use burn_recurrent::data::{Corpus, CorpusConfig};
use indicatif::{ProgressBar, ProgressStyle};

use super::{
    flags::{Command, Flags},
    language::Language,
};

/// The training corpus's name in the run's folder.
pub const DATA_ROLE: &str = "data";
const TRAINING_NOVELS: [&str; 5] = [
    include_str!("corpus/emma.txt"),
    include_str!("corpus/mansfield-park.txt"),
    include_str!("corpus/northanger-abbey.txt"),
    include_str!("corpus/pride-and-prejudice.txt"),
    include_str!("corpus/sense-and-sensibility.txt"),
];
const HELD_OUT_NOVEL: &str = include_str!("corpus/persuasion.txt");
const CREDIT: &str =
    "Jane Austen's novels (public domain, from Project Gutenberg through Julia Silge's janeaustenr)";

pub struct Data {
    pub training: Corpus,
    pub held_out: Corpus,
    pub language: Language,
}

impl Data {
    pub fn open(Command { flags, out, saved, resume, .. }: &Command) -> Result<Self> {
        let mut language = Language::open(flags, out.as_deref().filter(|_| *resume))?;
        let tokenizer = language.tokenizer.clone();
        let read = |flag: &str, paths: &[PathBuf], excluded: &[PathBuf], language: &Language| {
            let mut config = CorpusConfig::new(paths).with_excluded(excluded.iter().chain(out));
            config = with_fields(config, flags, *resume)?.with_chat_template(language.template.clone());
            config = config.with_excluded_patterns(flags.exclude.iter().flatten());
            config = config.with_skip_bad_records(flags.skip_bad_records == Some(true));
            config = flags.cache.iter().fold(config, CorpusConfig::with_cache);
            let style =
                ProgressStyle::with_template("tokenising {bar:20} {bytes}/{total_bytes}  {eta} left")?;
            let bar = ProgressBar::no_length().with_style(style);
            let corpus = config.open_with_progress(&tokenizer, |read, all| {
                bar.set_length(all);
                bar.set_position(read);
            });
            bar.finish_and_clear();
            corpus.with_context(|| format!("cannot read {flag}"))
        };

        let val_data = flags.val_data.as_deref();
        let is_held_out = |path: &&PathBuf| val_data.into_iter().flatten().any(|held| is_same(held, path));
        let others = Vec::from_iter(flags.data.iter().flatten().filter(|path| !is_held_out(path)).cloned());
        let training = match &flags.data {
            Some(paths) if others.is_empty() => {
                super::console::warn("--val-data names all of --data, so nothing is held out");
                read("--data", paths, &[], &language)?
            }
            Some(paths) => read("--data", paths, val_data.unwrap_or_default(), &language)?,
            None => Corpus::from_texts(CREDIT, &TRAINING_NOVELS, &tokenizer)?,
        };
        // Before the held-out data is read, since a resume reads that with the saved template.
        language.adopt_variables(&training);
        let (training, held_out) = match (val_data, &flags.data) {
            // Training files may lie inside a held-out folder, too.
            (Some(paths), _) => (training, read("--val-data", paths, &others, &language)?),
            (None, Some(_)) => match saved.as_ref().and_then(|saved| saved.corpus(DATA_ROLE)) {
                Some(part) => training.split_as(part)?,
                None => training.split()?,
            },
            (None, None) => (training, Corpus::from_texts("Persuasion", &[HELD_OUT_NOVEL], &tokenizer)?),
        };
        Ok(Self { language: language.learning_from(&training), training, held_out })
    }
}

fn with_fields(config: CorpusConfig, flags: &Flags, resumes: bool) -> Result<CorpusConfig> {
    // The field may be meant for the other corpus, and a stored run must go on even if it has no use for it.
    let is_shared = flags.val_data.is_some() || resumes;
    Ok(match (&flags.text_field, &flags.messages_field, [&flags.prompt_field, &flags.answer_field]) {
        (None, None, [None, None]) => config,
        (Some(text), None, [None, None]) if is_shared => config.with_shared_text_field(text),
        (Some(text), None, [None, None]) => config.with_text_field(text),
        (None, Some(messages), [None, None]) => config.with_messages_field(messages),
        (None, None, [Some(prompt), Some(answer)]) => config.with_answer_fields(prompt, answer),
        _ => bail!(
            "name a record's fields with --text-field, with --messages-field, or with both --prompt-field and --answer-field"
        ),
    })
}

fn is_same(one: &Path, other: &Path) -> bool {
    matches!([one, other].map(Path::canonicalize), [Ok(one), Ok(other)] if one == other)
}
