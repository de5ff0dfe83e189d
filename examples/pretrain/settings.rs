//! The model and the run that follow from the flags.

use std::{
    fs,
    io::ErrorKind,
    num::NonZeroUsize,
    ops::Range,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, anyhow, ensure};
use burn::tensor::{DType, Device, Tensor};
use burn_recurrent::{
    blocks::Precision,
    data::{Loader, LoaderConfig},
    device,
    models::{Architecture, LanguageModel},
    run::{BASE_FOLDER, Preset, Recipe, Run, RunConfig, RunError},
    train::{MuonConfig, Ranks, Trainer, Tuning},
};

use super::{
    corpus::Data,
    flags::{Command, FLAGS_FILE, Flags, Optimizer, Products},
    sizes,
    tuning::{base, tuning},
};

/// Validations before the last one read this fraction of the held-out text.
const INTERIM_PARTS: u64 = 16;

pub struct Settings {
    pub recipe: Recipe,
    pub training: Loader,
    pub held_out: Loader,
    /// What a validation before the last reads of that.
    pub interim_windows: u64,
    /// This rank's batches, as rows of the whole step.
    pub own_rows: Vec<Range<usize>>,
    /// The model of --init-from, until the run takes it.
    base: Option<LanguageModel>,
    config: RunConfig,
    ranks: Ranks,
}

impl Settings {
    pub fn new(command: &Command, data: &Data, device: &Device, ranks: Ranks) -> Result<Self> {
        let (flags, is_cuda) = (&command.flags, device::name(device).ends_with("(cuda)"));
        let (tuning, language) = (tuning(flags)?, &data.language);
        let has_bf16 = device.supports_dtype(DType::BF16);
        let products =
            flags.precision.unwrap_or(if is_cuda && has_bf16 { Products::Bf16 } else { Products::F32 });
        ensure!(products == Products::F32 || has_bf16, "this device has no bf16: give --precision f32");
        let precision = if products == Products::Bf16 { Precision::Bf16 } else { Precision::Input };
        let base = base(flags, &language.tokenizer, device)?.map(|model| model.with_precision(precision));

        let preset = flags.preset.unwrap_or(if is_cuda { Preset::Small } else { Preset::Tiny });
        let recipe = match &base {
            Some(base) => sizes::fitted(Recipe::fine_tuning(base.config(), &tuning), &data.training),
            None => preset.recipe(flags.arch.unwrap_or(Architecture::Rwkv7)),
        };
        let recipe = sizes::overridden(recipe, flags)?;
        let Recipe { batch_size, context, windows, .. } = recipe;
        let (rows, seed) = (sizes::rows_per_step(flags, &recipe, ranks)?, flags.seed.unwrap_or(0));
        let training = LoaderConfig::new(rows, context)
            .with_seed(seed)
            .with_windows(windows)
            .shuffled(&data.training)?;
        let held_out = LoaderConfig::new(batch_size, context).in_order(&data.held_out)?;
        let recipe = sizes::timed(recipe, flags, &training)?;

        let model = match &base {
            Some(base) => base.config().clone(),
            None => recipe.model(language.tokenizer.vocabulary()).with_precision(precision),
        };
        let mut trainer = recipe.trainer().with_recompute(flags.recompute.unwrap_or(false));
        trainer.muon = (flags.optimizer == Some(Optimizer::Muon)).then(MuonConfig::new);
        let mut schedule = recipe.schedule().with_decay_steps(flags.decay_steps);
        schedule.decay = flags.schedule.unwrap_or(schedule.decay);
        schedule.warm_up_steps = flags.warm_up.unwrap_or(schedule.warm_up_steps);

        // The run's own copies, beside these flags, need no network and no other file.
        let saved_flags = Flags {
            precision: Some(products),
            preset: base.is_none().then_some(preset),
            init_from: base.as_ref().map(|_| Path::new(".").join(BASE_FOLDER)),
            tokenizer: Some(".".into()),
            chat_template: language.template.as_ref().map(|_| ".".into()),
            ..flags.clone()
        };
        let mut config = RunConfig::new(model, trainer, schedule, [rows, context])
            .with_tuning(tuning)
            .with_seed(seed)
            .with_corpus("data", &data.training)
            .with_corpus("val-data", &data.held_out)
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
        config = language.template.iter().fold(config, RunConfig::with_chat_template);
        for (name, contents) in &language.kept_files {
            config = config.with_model_file(name, contents.clone());
        }
        config.validate()?;
        // A long prompt may fill the first windows.
        let least_windows = data.held_out.longest_record().unwrap_or(0).div_ceil(context as u64);
        Ok(Self {
            interim_windows: held_out.steps_per_epoch().div_ceil(INTERIM_PARTS).max(least_windows),
            training,
            held_out,
            base,
            own_rows: ranks.share(rows).step_by(batch_size).map(|first| first..first + batch_size).collect(),
            recipe,
            config,
            ranks,
        })
    }

    /// Starts or resumes the run, and says what is about to happen.
    pub fn open_run(&mut self, command: &Command, data: &Data, device: &Device) -> Result<(Run, Trainer)> {
        let &Recipe { architecture, batch_size, context, steps, .. } = &self.recipe;
        ensure!(command.out.is_some() || self.ranks.count() == 1, "several ranks need an --out");
        let folder = command.out.clone().map_or_else(|| new_folder(architecture), Ok)?;
        let (run, trainer) = match (command.resume, self.base.take()) {
            (true, Some(base)) => self.config.resume_from(&folder, base).map_err(with_schedule_advice)?,
            (true, None) => self.config.resume(&folder, device).map_err(with_schedule_advice)?,
            (false, Some(base)) => self.config.start_from(&folder, base)?,
            (false, None) => self.config.start(&folder, device)?,
        };

        let model = trainer.model();
        let mut plans = model.plans(&Tensor::zeros([batch_size, context], device), None)?;
        plans.dedup();
        let plans: Vec<_> = plans.iter().map(ToString::to_string).collect();
        let precision =
            if model.config().precision == Precision::Bf16 { "bf16 with f32 weights" } else { "f32" };
        let (ranks, batches) = (self.ranks.count(), self.own_rows.len());
        run.say(&format!("device   {}", device::name(device)));
        run.say(&format!("kernels  {}, in {precision}", plans.join(", ")));
        run.say(&format!("model    {architecture}, {} parameters", model.config().parameters()?));
        let (source, tuning) = (command.flags.init_from.as_ref(), tuning(&command.flags)?);
        source.iter().for_each(|source| run.say(&format!("from     {}", source.display())));
        if source.is_some() || tuning != Tuning::default() {
            run.say(&format!("tuning   {tuning}: {} parameters", trainer.trainable_parameters()));
        }
        run.say(&format!("data     {}", data.training.summary()));
        run.say(&format!("held out {}", data.held_out.summary()));
        let rows = ranks * batches * batch_size;
        run.say(&format!("run      {steps} steps of {rows} x {context} tokens, in {}", folder.display()));
        if rows > batch_size {
            run.say(&format!("         ranks x batches x rows = {ranks} x {batches} x {batch_size}"));
        }
        if command.resume {
            run.say(&format!("resumed  after step {}", run.steps_taken()));
        }
        Ok((run, trainer))
    }
}

fn with_schedule_advice(error: RunError) -> anyhow::Error {
    match &error {
        RunError::Differs { differences, .. }
            if differences.iter().all(|phrase| phrase.starts_with("`schedule")) =>
        {
            anyhow!("{error}. To change the schedule, add --new-schedule")
        }
        _ => error.into(),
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
