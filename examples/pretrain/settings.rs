//! The model and the run that follow from the flags.

use std::{
    fs,
    io::ErrorKind,
    num::NonZeroUsize,
    ops::Range,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, ensure};
use burn::tensor::Device;
use burn_recurrent::{
    checkpoints::Adapter,
    data::{Corpus, LoaderConfig, Mixture},
    device,
    models::{Architecture, LanguageModel},
    run::{BASE_FOLDER, Footprint, Preset, Recipe, Run, RunConfig},
    train::{MuonConfig, Ranks, Schedule, Trainer},
};

use super::{
    branch::{self, CARRY, LEARNT_BY_ANCESTORS, READ_BY_ANCESTORS, ROW_SHARES},
    command::Command,
    corpus::{DATA_ROLE, Data},
    flags::{FLAGS_FILE, Flags, Optimizer},
    model::{Described, MODEL_CONFIG_FILE},
    precision::Products,
    sizes::{self, Fitting},
    tuning::{base, tuning},
    validation::Validator,
};

pub struct Settings {
    pub recipe: Recipe,
    pub training: Mixture,
    /// Why the batch is smaller than usual or is recomputed, or the gradients are sharded.
    pub fit: Option<String>,
    /// Whether a validation should take the step's memory, and not as much again beside it.
    pub is_memory_tight: bool,
    /// The longest record, if that is past the context and gets a longer batch.
    pub longest_row: Option<usize>,
    pub validator: Validator,
    pub schedule: Schedule,
    /// This rank's batches, as rows of the whole step.
    pub own_rows: Vec<Range<usize>>,
    /// The model of --init-from, until the run takes it.
    base: Option<LanguageModel>,
    config: RunConfig,
    pub ranks: Ranks,
}

impl Settings {
    pub fn new(command: &Command, data: &Data, device: &Device, ranks: Ranks) -> Result<Self> {
        let (flags, is_cuda) = (&command.flags, device::name(device).ends_with("(cuda)"));
        let (tuning, language) = (tuning(flags)?, &data.language);
        let products = Products::choose(flags.precision, device)?;
        let precision = products.precision();
        let adapter =
            flags.adapter.as_ref().map(Adapter::load).transpose().context("cannot load --adapter")?;
        let base = base(flags, adapter.as_ref(), &language.tokenizer, device)?
            .map(|model| model.with_precision(precision));

        let described = Described::open(flags, &language.tokenizer)?;

        let usual_preset = if is_cuda { Preset::Small } else { Preset::Tiny };
        let preset = flags.preset.or(described.as_ref().map(Described::preset)).unwrap_or(usual_preset);
        let architecture = described.as_ref().map(|described| described.config.architecture).or(flags.arch);
        let recipe = match &base {
            Some(base) => sizes::fitted(Recipe::fine_tuning(base.config(), &tuning), command, data),
            None => preset.recipe(architecture.unwrap_or(Architecture::Rwkv7)),
        };
        let mut recipe = sizes::overridden(recipe, flags)?;
        let Recipe { context, windows, .. } = recipe;
        let (rows, seed) = (sizes::rows_per_step(command, &recipe, ranks)?, flags.seed.unwrap_or(0));
        let longest_row = sizes::longest_row(flags, &recipe, data)?;
        let (read, skipped) =
            (branch::read_by_ancestors(command), Vec::from_iter(data.parts.iter().map(|part| part.skipped)));
        let loader = LoaderConfig::new(rows, context).with_seed(seed).with_windows(windows);
        let training = mixture(flags, loader, data)?.skipping(&skipped);

        let model = match (&base, &described) {
            (Some(base), _) => base.config().clone(),
            (None, Some(described)) => described.config.clone().with_precision(precision),
            (None, None) => recipe.model(language.tokenizer.vocabulary()).with_precision(precision),
        };
        let footprint = base.iter().fold(
            Footprint::new(&model, &tuning, device)?.with_ranks(ranks.count()),
            Footprint::with_weights_of,
        );
        let row_tokens = longest_row.unwrap_or(context);
        let Fitting { fit, reason, is_tight } =
            sizes::fit(flags, &footprint, [recipe.batch_size, row_tokens], device)?;
        let batch_size = fit.batch_size;
        recipe.batch_size = batch_size;
        sizes::ensure_fit(
            flags,
            (&model, fit.recompute),
            batch_size * row_tokens,
            rows / ranks.count() * context,
            device,
        )?;
        let validator = Validator::new(command, data, [batch_size, context])?;
        let recipe = sizes::timed(recipe, flags, &training, read.is_some())?;

        let mut trainer = recipe.trainer().with_recompute(fit.recompute);
        trainer.shard_gradients = fit.shard_gradients;
        trainer.replay = flags.replay.unwrap_or(true);
        trainer.muon = (flags.optimizer == Some(Optimizer::Muon)).then(MuonConfig::new);
        let mut schedule = recipe.schedule().with_decay_steps(flags.decay_steps);
        schedule.decay = flags.schedule.unwrap_or(schedule.decay);
        schedule.warm_up_steps = flags.warm_up.unwrap_or(schedule.warm_up_steps);

        // The run's own copies, beside these flags, need no network and no other file.
        let saved_flags = Flags {
            precision: Some(products),
            preset: base.is_none().then_some(preset),
            init_from: base.as_ref().map(|_| Path::new(".").join(BASE_FOLDER)),
            model_config: described.as_ref().map(|_| Path::new(".").join(MODEL_CONFIG_FILE)),
            adapter: None,
            tokenizer: Some(".".into()),
            chat_template: language.template.as_ref().map(|_| ".".into()),
            ..flags.clone()
        };
        let mut config = RunConfig::new(model, trainer, schedule.clone(), [rows, context])
            .with_tuning(tuning)
            .with_seed(seed)
            .with_fact(CARRY, windows)
            .with_file(
                FLAGS_FILE,
                toml::to_string(&saved_flags).context("cannot keep the flags for a resume")?,
            )
            .with_save_every(flags.save_every.map_or(recipe.interval, NonZeroUsize::get))
            .with_keep(flags.keep.map_or(2, NonZeroUsize::get))
            .with_stop_after(command.stop_after.map(NonZeroUsize::get))
            .with_new_schedule(command.new_schedule)
            .with_peak_tflops(flags.peak_tflops)
            .with_ranks(ranks)
            .with_signals(true);
        for (index, corpus) in data.corpora().enumerate() {
            config = config.with_corpus(&data.role(DATA_ROLE, index), corpus);
        }
        config = validator.named_in(config);
        if data.parts.len() > 1 {
            config = config.with_fact(ROW_SHARES, training.row_shares());
        }
        config = read
            .into_iter()
            .fold(config, |config, tokens| config.with_fact(READ_BY_ANCESTORS, serde_json::json!(tokens)));
        if let Some(learnt) = branch::learnt_by_ancestors(command)? {
            config = config.with_fact(LEARNT_BY_ANCESTORS, serde_json::to_value(learnt)?);
        }
        config = command.parent.iter().fold(config, RunConfig::with_parent);
        config = described
            .into_iter()
            .fold(config, |config, described| config.with_file(MODEL_CONFIG_FILE, described.file));
        config =
            longest_row.into_iter().fold(config, |config, tokens| config.with_fact("longest_row", tokens));
        config = adapter.iter().fold(config, RunConfig::with_base_adapter);
        config = language.template.iter().fold(config, RunConfig::with_chat_template);
        for (name, contents) in &language.kept_files {
            config = config.with_model_file(name, contents.clone());
        }
        config.validate()?;
        Ok(Self {
            training,
            fit: reason,
            is_memory_tight: is_tight,
            longest_row,
            validator,
            schedule,
            base,
            own_rows: ranks.share(rows).step_by(batch_size).map(|first| first..first + batch_size).collect(),
            recipe,
            config,
            ranks,
        })
    }

    /// Starts or resumes the run.
    pub fn open_run(&mut self, command: &Command, device: &Device) -> Result<(Run, Trainer)> {
        ensure!(command.out.is_some() || self.ranks.count() == 1, "several ranks need an --out");
        let folder = command.out.clone().map_or_else(|| new_folder(self.recipe.architecture), Ok)?;
        Ok(match (command.resume, self.base.take()) {
            (true, Some(base)) => self.config.resume_from(&folder, base)?,
            (true, None) => self.config.resume(&folder, device)?,
            (false, Some(base)) => self.config.start_from(&folder, base)?,
            (false, None) => self.config.start(&folder, device)?,
        })
    }
}

fn mixture(flags: &Flags, loader: LoaderConfig, data: &Data) -> Result<Mixture> {
    let loader = loader
        .with_skip_long_records(flags.skip_bad_records == Some(true))
        .with_max_context(sizes::max_context(flags));
    let is_text = |corpus: &&Corpus| corpus.longest_record().is_none();
    data.corpora().filter(is_text).try_for_each(|text| loader.shuffled(text).map(drop))?;
    let mixture = loader.mixed(data.parts.iter().map(|part| (&part.training, part.share)));
    match data.corpora().all(|corpus| is_text(&corpus)) {
        true => Ok(mixture?),
        false => mixture.context("a record is too long: raise --max-context, or give --skip-bad-records"),
    }
}

/// Creates the first `runs/ARCH-N` that does not exist. Of two runs at once, each gets its own.
fn new_folder(architecture: Architecture) -> Result<PathBuf> {
    fs::create_dir_all("runs").context("cannot create the folder `runs`: name an --out")?;
    let mut number = 1;
    loop {
        let folder = PathBuf::from(format!("runs/{architecture}-{number}"));
        match fs::create_dir(&folder) {
            Err(error) if error.kind() == ErrorKind::AlreadyExists => number += 1,
            created => {
                return created
                    .with_context(|| format!("cannot create {}", folder.display()))
                    .map(|()| folder);
            }
        }
    }
}
