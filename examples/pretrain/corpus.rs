//! The text to learn from.

use std::{
    collections::BTreeMap,
    iter::zip,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, ensure};
use burn_recurrent::{
    data::{Corpus, CorpusConfig, Summary},
    run::{Parent, SavedRun},
};
use indicatif::{ProgressBar, ProgressStyle};

use super::{
    branch,
    command::Command,
    language::Language,
    learnt::{Learnt, files_learnt_elsewhere},
    sources::Source,
};

/// The names of a source's corpora in the run's folder.
pub const DATA_ROLE: &str = "data";
pub const HELD_OUT_ROLE: &str = "val-data";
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
    /// One, unless the run has a mixture.
    pub parts: Vec<Part>,
    /// The --val-data of a mixture, which belongs to none of its sources.
    pub held_out: Option<Corpus>,
    pub language: Language,
}

pub struct Part {
    pub name: String,
    /// Its share of the tokens.
    pub share: f64,
    pub training: Corpus,
    /// Unless an ancestor or another source learns what it would hold out.
    pub held_out: Option<Corpus>,
    /// The tokens that the run's ancestors have read of it.
    pub skipped: u64,
}

impl Data {
    pub fn open(command: &Command) -> Result<Self> {
        let (flags, sources) = (&command.flags, Source::all(&command.flags)?);
        let resumed = command.out.as_deref().filter(|_| command.resume);
        let mut language =
            Language::open(flags, resumed.or(command.parent.as_ref().map(Parent::checkpoint)))?;
        let all_held_out = sources.iter().map(|source| &source.val_data).chain([&flags.val_data]);
        let all_held_out = Vec::from_iter(all_held_out.flatten().flatten().cloned());
        let reader = Reader {
            command,
            shares_fields: !all_held_out.is_empty() || command.resume || flags.mix.is_some(),
        };

        let (mut learnt, mut corpora) = (Vec::new(), Vec::new());
        for source in &sources {
            let is_held_out = |path: &&PathBuf| all_held_out.iter().any(|held| is_same(held, path));
            let others =
                Vec::from_iter(source.data.iter().flatten().filter(|path| !is_held_out(path)).cloned());
            corpora.push(match &source.data {
                Some(paths) if others.is_empty() => {
                    super::console::warn("--val-data names all of --data, so nothing is held out");
                    reader.read("--data", source, paths, &[], &language)?
                }
                Some(paths) => reader.read("--data", source, paths, &all_held_out, &language)?,
                None => Corpus::from_texts(CREDIT, &TRAINING_NOVELS, &language.tokenizer)?,
            });
            learnt.extend(others);
        }
        // Before the held-out data is read, since a resume reads that with the saved template.
        language.adopt_variables(&corpora);

        let (mut parts, read) = (Vec::new(), branch::read_by_ancestors(command).unwrap_or_default());
        let splits = splits(command, &sources, &corpora, &read)?;
        for ((source, corpus), split) in sources.iter().zip(corpora).zip(splits) {
            let (training, held_out) = match (&source.val_data, &source.data, split) {
                (.., Some((training, held_out))) => (training, Some(held_out)),
                // Training files may lie inside a held-out folder, too.
                (Some(paths), ..) => {
                    (corpus, Some(reader.read("--val-data", source, paths, &learnt, &language)?))
                }
                (None, Some(_), _) => (corpus, None),
                (None, None, _) => {
                    (corpus, Some(Corpus::from_texts("Persuasion", &[HELD_OUT_NOVEL], &language.tokenizer)?))
                }
            };
            let (name, share) =
                (source.name.clone().unwrap_or_default(), source.weight.unwrap_or(training.tokens() as f64));
            let skipped = read.get(&training.summary().fingerprint).copied().unwrap_or(0);
            parts.push(Part { name, share, training, held_out, skipped });
        }
        let all: f64 = parts.iter().map(|part| part.share).sum();
        parts.iter_mut().for_each(|part| part.share /= all);

        let held_out = flags.val_data.as_ref().filter(|_| parts.len() > 1);
        let held_out = held_out
            .map(|paths| reader.read("--val-data", &Source::of_flags(flags), paths, &learnt, &language));
        let held_out = held_out.transpose()?;
        let language = language.learning_from(parts.iter().map(|part| &part.training));
        Ok(Self { parts, held_out, language })
    }

    /// Those that are learnt.
    pub fn corpora(&self) -> impl Iterator<Item = &Corpus> {
        self.parts.iter().map(|part| &part.training)
    }

    /// The name that the run's folder has for one of a source's corpora.
    pub fn role(&self, role: &str, index: usize) -> String {
        if self.parts.len() == 1 { role.into() } else { format!("{role}-{}", index + 1) }
    }
}

/// What a saved run learnt from each of its sources, in order.
pub fn saved_parts(saved: &SavedRun) -> impl Iterator<Item = &Summary> {
    saved
        .corpus(DATA_ROLE)
        .into_iter()
        .chain((1..).map_while(|number| saved.corpus(&format!("{DATA_ROLE}-{number}"))))
}

/// The training and the held-out part of each source that has no held-out data of its own. One whose text is learnt
/// elsewhere can spare none.
fn splits(
    command: &Command,
    sources: &[Source],
    corpora: &[Corpus],
    read_by_ancestors: &BTreeMap<String, u64>,
) -> Result<Vec<Option<(Corpus, Corpus)>>> {
    let (resumed, mut splits) = (command.saved.as_ref(), Vec::new());
    for (source, corpus) in zip(sources, corpora) {
        let Summary { name, fingerprint, .. } = corpus.summary();
        let is_split = source.val_data.is_none() && source.data.is_some();
        let is_learnt_whole = read_by_ancestors.contains_key(fingerprint)
            || resumed.into_iter().flat_map(saved_parts).any(|part| part.fingerprint == *fingerprint);
        ensure!(
            !(is_split && is_learnt_whole) || command.flags.val_data.is_some(),
            "an earlier stage learnt all of {name}, so none can be held out: give --val-data"
        );
        let earlier = resumed.or(command.parent.as_ref().map(Parent::saved));
        splits.push((is_split && !is_learnt_whole).then(|| split(corpus, earlier)).transpose()?);
    }
    // A resumed run has made these choices, and its files may have moved since.
    if resumed.is_some() || splits.iter().all(Option::is_none) {
        return Ok(splits);
    }
    let learnt = Vec::from_iter(zip(zip(sources, corpora), &splits).map(|((source, corpus), split)| {
        Learnt::new(source, split.as_ref().map_or(corpus, |(training, _)| training).summary())
    }));
    let shared = files_learnt_elsewhere(&learnt, &branch::learnt_by_ancestors(command)?.unwrap_or_default());
    for ((corpus, split), file) in zip(zip(corpora, &mut splits), shared) {
        if let Some(file) = file
            && split.take().is_some()
        {
            ensure!(
                command.flags.val_data.is_some(),
                "nothing can be held out of {}, since an earlier stage or another source has {} among other text: \
                 give --val-data",
                corpus.summary().name,
                file.display()
            );
        }
    }
    Ok(splits)
}

/// As the saved run split these tokens, if it had them. What it held out must not be learnt now.
fn split(corpus: &Corpus, saved: Option<&SavedRun>) -> Result<(Corpus, Corpus)> {
    for part in saved.into_iter().flat_map(saved_parts) {
        let (training, held_out) = corpus.split_as(part)?;
        if training.summary().fingerprint == part.fingerprint {
            return Ok((training, held_out));
        }
    }
    Ok(corpus.split()?)
}

struct Reader<'a> {
    command: &'a Command,
    /// A text field may be meant for another corpus, and a stored run must go on even if it has no use for it.
    shares_fields: bool,
}

impl Reader<'_> {
    fn read(
        &self,
        flag: &str,
        source: &Source,
        paths: &[PathBuf],
        excluded: &[PathBuf],
        language: &Language,
    ) -> Result<Corpus> {
        let Command { flags, out, .. } = self.command;
        let mut config = CorpusConfig::new(paths).with_excluded(excluded.iter().chain(out));
        config =
            source.with_fields(config, self.shares_fields)?.with_chat_template(language.template.clone());
        config = config.with_excluded_patterns(source.exclude.iter().flatten());
        config = config.with_skip_bad_records(flags.skip_bad_records == Some(true));
        config = flags.cache.iter().fold(config, CorpusConfig::with_cache);
        let style = ProgressStyle::with_template("tokenising {bar:20} {bytes}/{total_bytes}  {eta} left")?;
        let bar = ProgressBar::no_length().with_style(style);
        let corpus = config.open_with_progress(&language.tokenizer, |read, all| {
            bar.set_length(all);
            bar.set_position(read);
        });
        bar.finish_and_clear();
        let lacks_template =
            corpus.as_ref().is_err_and(|error| error.to_string().contains("name a chat template"));
        corpus.with_context(|| {
            format!("cannot read {flag}{}", if lacks_template { " without a --chat-template" } else { "" })
        })
    }
}

fn is_same(one: &Path, other: &Path) -> bool {
    matches!([one, other].map(Path::canonicalize), [Ok(one), Ok(other)] if one == other)
}
