use std::path::PathBuf;

use super::{
    Corpus, Tokenizer, cache,
    chat::ChatTemplate,
    error::{DataError, Result},
    formats::TEXT,
    layout::{Layout, Names},
    sources::{self, Exclusions},
    stream::{hash, hex},
};

/// Says which files make up a [`Corpus`], and opens it.
///
/// Unless fields are named, each file's first records decide. One is a conversation if it has `messages` or
/// `conversations`, or else a `prompt` or an `instruction` with its answer, or else a `text`.
#[derive(Clone, Debug)]
pub struct CorpusConfig {
    paths: Vec<PathBuf>,
    names: Option<Names>,
    needs_records: bool,
    template: Option<ChatTemplate>,
    cache: Option<PathBuf>,
    excluded: Vec<PathBuf>,
    excluded_patterns: Vec<String>,
    skips_bad_records: bool,
}

impl CorpusConfig {
    /// Files and folders, which are read in this order. A file's extension gives its format.
    pub fn new(paths: impl IntoIterator<Item = impl Into<PathBuf>>) -> Self {
        let paths = paths.into_iter().map(Into::into).collect();
        Self {
            paths,
            names: None,
            needs_records: false,
            template: None,
            cache: None,
            excluded: Vec::new(),
            excluded_patterns: Vec::new(),
            skips_bad_records: false,
        }
    }

    /// The field of a JSON record, or the column of a table, that holds the text. Any but the default, `text`,
    /// is refused if no file has records.
    pub fn with_text_field(self, field: impl Into<String>) -> Self {
        let field = field.into();
        Self { needs_records: field != TEXT, names: Some(Names::Text(field)), ..self }
    }

    /// Like [`with_text_field`](Self::with_text_field), for a field that several corpora share. One without
    /// records only logs a warning.
    pub fn with_shared_text_field(self, field: impl Into<String>) -> Self {
        Self { needs_records: false, ..self.with_text_field(field) }
    }

    /// The fields that hold a prompt and its answer. Only the answer and the end token are predicted.
    pub fn with_answer_fields(self, prompt: impl Into<String>, answer: impl Into<String>) -> Self {
        Self { names: Some(Names::Answers([prompt.into(), answer.into()])), ..self }
    }

    /// The field that holds a conversation, as a list of messages. Only the assistant's are predicted.
    /// It needs a chat template.
    pub fn with_messages_field(self, field: impl Into<String>) -> Self {
        Self { names: Some(Names::Messages(field.into())), ..self }
    }

    /// What turns conversations into text. Other records do not use it.
    pub fn with_chat_template(self, template: impl Into<Option<ChatTemplate>>) -> Self {
        Self { template: template.into(), ..self }
    }

    /// The folder that keeps the tokens. The default is `burn-recurrent/tokens` in the user's cache folder.
    pub fn with_cache(self, folder: impl Into<PathBuf>) -> Self {
        Self { cache: Some(folder.into()), ..self }
    }

    /// Files and folders to leave out if they are among the paths or inside one, such as held-out data.
    pub fn with_excluded(self, paths: impl IntoIterator<Item = impl Into<PathBuf>>) -> Self {
        Self { excluded: paths.into_iter().map(Into::into).collect(), ..self }
    }

    /// Leaves out the files and folders whose paths end in one of these patterns, such as `loader.py`,
    /// `*.{log,tmp}` or `data/test-*`. One that matches nothing logs a warning.
    pub fn with_excluded_patterns(self, patterns: impl IntoIterator<Item = impl Into<String>>) -> Self {
        Self { excluded_patterns: patterns.into_iter().map(Into::into).collect(), ..self }
    }

    /// Whether a record that cannot be read or learnt is skipped. By default it is an error.
    /// [`Corpus::skipped_records`] counts them, and a warning in the log names one.
    pub fn with_skip_bad_records(self, skips_bad_records: bool) -> Self {
        Self { skips_bad_records, ..self }
    }

    /// The files that the corpus would have, in order, by their canonical paths.
    pub fn files(&self) -> Result<Vec<PathBuf>> {
        let exclusions = Exclusions::new(self.excluded.iter().chain(&self.cache), &self.excluded_patterns);
        let found = sources::list(&self.paths, &exclusions)?;
        Ok(found.iter().filter_map(|source| sources::locate(&source.path)).collect())
    }

    /// Maps the tokens. The files are read only if the cache lacks them or they have changed.
    ///
    /// Of several processes that open the same files at once, one reads them and the others wait.
    /// binidx and llm.c files are mapped where they lie, and must not be rewritten while in use.
    pub fn open(&self, tokenizer: &Tokenizer) -> Result<Corpus> {
        self.open_with_progress(tokenizer, |_, _| ())
    }

    /// Like [`open`](Self::open). While it reads the files, it calls `progress` with the bytes read
    /// so far and the bytes in all.
    pub fn open_with_progress(
        &self,
        tokenizer: &Tokenizer,
        mut progress: impl FnMut(u64, u64),
    ) -> Result<Corpus> {
        let name = self.name()?;
        let folder = self.cache.clone().or_else(|| Some(dirs::cache_dir()?.join("burn-recurrent/tokens")));
        let folder =
            folder.ok_or_else(|| DataError::unusable(&name, "this user has no cache folder: name one"))?;
        let exclusions = Exclusions::new(self.excluded.iter().chain([&folder]), &self.excluded_patterns);
        let sources = sources::find(&self.paths, &exclusions)?;
        if let Some(Names::Text(field)) = &self.names
            && !sources.iter().any(|source| source.format.has_records())
        {
            let reason = format!("has no records, so the text field `{field}` does not apply");
            if self.needs_records {
                let advice = "leave the field out, or give a table the extension .csv or .tsv";
                return Err(DataError::unusable(name, format!("{reason}: {advice}")));
            }
            log::warn!("{name} {reason}");
        }
        let (names, template) = (self.names.clone(), self.template.clone());
        let layout = Layout::new(&name, &sources, names, template, self.skips_bad_records)?;

        // Named after the request and not the files, so that a changed folder replaces its tokens.
        let roots: Vec<_> = self.paths.iter().filter_map(|path| sources::locate(path)).collect();
        let gaps = self.excluded.iter().filter_map(|path| sources::locate_ahead(path));
        let gaps = gaps.filter(|gap| roots.iter().any(|root| gap.starts_with(root)));
        let places = roots.iter().cloned().chain([PathBuf::new()]).chain(gaps);
        let mut key = vec![tokenizer.fingerprint().as_bytes().to_vec()];
        key.extend(layout.key().into_iter().map(String::into_bytes));
        key.extend(places.map(|path| path.into_os_string().into_encoded_bytes()));
        key.extend(self.excluded_patterns.iter().cloned().map(String::into_bytes));
        let path = folder.join(hex(hash(key))).with_extension("tokens");
        let job = cache::Job { path: &path, sources: &sources, layout: &layout, tokenizer };
        let cache::Cached { stream, totals, files, notes } = cache::open(&job, &mut progress)?;
        match notes.describe_skipped() {
            Some(skipped) if totals.tokens == 0 => {
                return Err(DataError::unusable(name, format!("has no good record: {skipped}")));
            }
            skipped => skipped.iter().for_each(|skipped| log::warn!("{skipped}")),
        }
        let files = sources.iter().map(|source| &*source.path).zip(files);
        let corpus =
            Corpus::new(name, stream, totals, tokenizer)?.with_files(&self.paths, files).with_notes(notes);
        Ok(if layout.has_answers() { corpus.with_answers() } else { corpus })
    }

    fn name(&self) -> Result<String> {
        match &self.paths[..] {
            [] => Err(DataError::unusable("CorpusConfig", "`paths` is empty")),
            [only] => Ok(only.display().to_string()),
            [first, second] => Ok(format!("{} and {}", first.display(), second.display())),
            [first, others @ ..] => Ok(format!("{} and {} more", first.display(), others.len())),
        }
    }
}
