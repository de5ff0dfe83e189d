//! The model and the run that follow from the flags.

use std::{
    fs,
    io::ErrorKind,
    num::NonZeroUsize,
    ops::Range,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, ensure};
use burn::tensor::{DType, Device};
use burn_recurrent::{
    blocks::Precision,
    checkpoints::Adapter,
    data::{Loader, LoaderConfig},
    device,
    models::{Architecture, LanguageModel},
    run::{BASE_FOLDER, Preset, Recipe, Run, RunConfig},
    train::{MuonConfig, Ranks, Schedule, Trainer},
};

use super::{
    corpus::{DATA_ROLE, Data},
    flags::{Command, FLAGS_FILE, Flags, Optimizer, Products},
    sizes,
    tuning::{base, tuning},
    validation::{SAMPLE_ROLE, Validator},
};

pub struct Settings {
    pub recipe: Recipe,
    pub training: Loader,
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
        let has_bf16 = device.supports_dtype(DType::BF16);
        let products = flags.precision.unwrap_or(if device::has_tensor_cores(device) {
            Products::Bf16
        } else {
            Products::F32
        });
        ensure!(products == Products::F32 || has_bf16, "this device has no bf16: give --precision f32");
        let precision = if products == Products::Bf16 { Precision::Bf16 } else { Precision::Input };
        let adapter =
            flags.adapter.as_ref().map(Adapter::load).transpose().context("cannot load --adapter")?;
        let base = base(flags, adapter.as_ref(), &language.tokenizer, device)?
            .map(|model| model.with_precision(precision));

        let preset = flags.preset.unwrap_or(if is_cuda { Preset::Small } else { Preset::Tiny });
        let recipe = match &base {
            Some(base) => sizes::fitted(Recipe::fine_tuning(base.config(), &tuning), command, &data.training),
            None => preset.recipe(flags.arch.unwrap_or(Architecture::Rwkv7)),
        };
        let recipe = sizes::overridden(recipe, flags)?;
        let Recipe { batch_size, context, windows, .. } = recipe;
        let (rows, seed) = (sizes::rows_per_step(flags, &recipe, ranks)?, flags.seed.unwrap_or(0));
        let longest_row = sizes::longest_row(flags, &recipe, &data.training)?;
        let loader = LoaderConfig::new(rows, context).with_seed(seed).with_windows(windows);
        let loader = loader.with_skip_long_records(flags.skip_bad_records == Some(true));
        let training = loader.with_max_context(sizes::max_context(flags)).shuffled(&data.training);
        let training = match data.training.longest_record() {
            Some(_) => {
                training.context("a record is too long: raise --max-context, or give --skip-bad-records")?
            }
            None => training?,
        };
        let validator = Validator::new(&data.held_out, [batch_size, context], command.saved.as_ref())?;
        let recipe = sizes::timed(recipe, flags, &training)?;

        let model = match &base {
            Some(base) => base.config().clone(),
            None => recipe.model(language.tokenizer.vocabulary()).with_precision(precision),
        };
        let batch_tokens = batch_size * longest_row.unwrap_or(context);
        sizes::ensure_fit(flags, &model, batch_tokens, rows / ranks.count() * context, device)?;
        let mut trainer = recipe.trainer().with_recompute(flags.recompute.unwrap_or(false));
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
            adapter: None,
            tokenizer: Some(".".into()),
            chat_template: language.template.as_ref().map(|_| ".".into()),
            ..flags.clone()
        };
        let mut config = RunConfig::new(model, trainer, schedule.clone(), [rows, context])
            .with_tuning(tuning)
            .with_seed(seed)
            .with_corpus(DATA_ROLE, &data.training)
            .with_corpus("val-data", &data.held_out)
            .with_corpus(SAMPLE_ROLE, &validator.sample)
            .with_fact("carry", windows)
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
