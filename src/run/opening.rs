//! Starts and resumes a run.

use std::{fs, path::Path};

use burn::{module::Module, tensor::Device};

use super::{
    BASE_FOLDER, Run, RunConfig, RunError, SavedRun, TaskConfig, base,
    folder::Claim,
    identity::Identity,
    parent::{self, PARENT_FOLDER},
    saves::{self, Position},
    transition::Transition,
};
use crate::{
    Error,
    blocks::limits::Limits,
    checkpoints::{
        self, Adapter,
        adapter::BASE_ADAPTER_FILE,
        io_error, manifest,
        steps::{self, Newest},
    },
    models::LanguageModel,
    train::Trainer,
};

type Opened<M> = Result<(Run, Trainer<M>), RunError>;

impl RunConfig {
    /// Records that the model to [start from](Self::start_from) has this adapter merged in. The run's own
    /// [`Adapter`] then includes it, and so belongs to the model without either.
    pub fn with_base_adapter(self, adapter: &Adapter) -> Self {
        self.with_model_file(BASE_ADAPTER_FILE, adapter.to_bytes())
    }

    /// Starts from a model, whose configuration must be the run's, on its own device. The folder keeps a
    /// copy as [`BASE_FOLDER`].
    pub fn start_from(
        &self,
        folder: impl AsRef<Path>,
        base: LanguageModel,
    ) -> Result<(Run, Trainer), RunError> {
        let device = base.devices().remove(0);
        self.based_on(&base)?.open_fresh(folder.as_ref(), Some(base), &device)
    }

    /// [Resumes](Self::resume) a run that [started from](Self::start_from) this model.
    pub fn resume_from(
        &self,
        folder: impl AsRef<Path>,
        base: LanguageModel,
    ) -> Result<(Run, Trainer), RunError> {
        let device = base.devices().remove(0);
        let (mut config, adapter) =
            (self.based_on(&base)?, folder.as_ref().join(BASE_FOLDER).join(BASE_ADAPTER_FILE));
        if adapter.exists() {
            config =
                config.with_model_file(BASE_ADAPTER_FILE, fs::read(&adapter).map_err(io_error(&adapter))?);
        }
        config.open_existing(folder.as_ref(), Some(base), &device)
    }
}

impl<C: TaskConfig> RunConfig<C> {
    /// Starts from the seed's weights, in a folder that holds no other run. The device needs autodiff.
    pub fn start(
        &self,
        folder: impl AsRef<Path>,
        device: &Device,
    ) -> Result<(Run, Trainer<C::Task>), RunError> {
        self.validate()?;
        self.open_fresh(folder.as_ref(), None, device)
    }

    /// Goes on from the folder's last whole checkpoint, or from the start if it has saved none. On the
    /// same kind of device, with the same ranks and batches, every later bit is that of an unbroken run.
    pub fn resume(
        &self,
        folder: impl AsRef<Path>,
        device: &Device,
    ) -> Result<(Run, Trainer<C::Task>), RunError> {
        self.validate()?;
        self.open_existing(folder.as_ref(), None, device)
    }

    /// The model of the run's newest whole checkpoint. What no checkpoint holds, such as a tensor that is no
    /// parameter, comes from the run's seed again.
    pub fn load(&self, folder: impl AsRef<Path>, device: &Device) -> Result<C::Task, RunError> {
        self.validate()?;
        Ok(self.model.load(&checkpoints::newest_model(folder.as_ref())?, self.seed, device)?)
    }

    fn open_fresh(&self, folder: &Path, base: Option<C::Task>, device: &Device) -> Opened<C::Task> {
        let described = self.described()?;
        self.check_ranks_agree(&Identity::of(&described))?;
        let own_files = self.files.keys().chain(self.model_files.keys());
        let claim = self.is_writer().then(|| Claim::fresh(folder, own_files)).transpose()?;
        self.parent
            .iter()
            .try_for_each(|(_, checkpoint)| parent::check(checkpoint, Identity::of(&described)))?;
        let trainer = self.first_trainer(|| self.start_model(base.clone(), device), device)?;
        if let Some(claim) = &claim {
            claim.clear(folder)?;
            base.iter().try_for_each(|base| base::keep(folder, &described, base))?;
            self.parent.iter().try_for_each(|(_, checkpoint)| parent::keep(folder, checkpoint))?;
        }
        Ok((Run::open(self, folder, claim, Position::default(), &trainer)?, trainer))
    }

    fn open_existing(&self, folder: &Path, base: Option<C::Task>, device: &Device) -> Opened<C::Task> {
        // A folder that cannot be read is reported below.
        let lineage = SavedRun::open(folder).ok().and_then(|saved| saved.parent().cloned());
        let parent = lineage.map(|lineage| (lineage, folder.join(PARENT_FOLDER)));
        Self { parent, ..self.clone() }.reopen(folder, base, device)
    }

    fn reopen(&self, folder: &Path, base: Option<C::Task>, device: &Device) -> Opened<C::Task> {
        let described = self.described()?;
        self.check_ranks_agree(&Identity::of(&described))?;
        let claim = self.is_writer().then(|| Claim::existing(folder)).transpose()?;
        let (mut found, mut warnings) = (Newest::default(), Vec::new());
        if claim.is_some() {
            found = saves::find(folder)?;
            let saved = Identity::read(&saves::described_in(folder, found.step))?;
            let identity = Identity::of(&described);
            if !identity.has_precision_of(&saved) {
                warnings.push("the precision has changed, so later steps will differ by rounding".into());
            }
            // An earlier resume may have taken this schedule, and not lived to save it.
            let is_accepted =
                self.new_schedule || Identity::read(folder).is_ok_and(|last| last.has_schedule_of(&identity));
            let has_other_tokens = found.step > 0 && identity.has_other_tokens_than(&saved);
            let differences = identity.differences(saved, is_accepted);
            if !differences.is_empty() {
                return Err(RunError::Differs { folder: folder.into(), differences, has_other_tokens });
            }
            if let Some(base) = base.as_ref().filter(|_| !folder.join(BASE_FOLDER).exists()) {
                base::keep(folder, &described, base)?;
            }
        }
        let start_model = move || self.start_model(base, device);
        let (trainer, position) = match self.ranks.max(found.step) {
            0 => {
                self.parent.iter().try_for_each(|(_, copy)| manifest::verify(copy, &saves::FILES))?;
                (self.first_trainer(start_model, device)?, Position::default())
            }
            step => {
                let (trainer, position) = saves::load(folder, step, self, start_model, device)?;
                (trainer, self.with_transition(&steps::path(folder, step), position)?)
            }
        };
        let steps = self.schedule.steps;
        Limits("RunConfig").require("steps", steps, steps >= position.step, || {
            format!("to be at least the {} that the run has taken", position.step)
        })?;
        warnings.extend(saves::set_aside_damaged(folder, found)?);
        let run = Run::open(self, folder, claim, position, &trainer)?;
        warnings.iter().for_each(|warning| run.warn(warning));
        Ok((run, trainer))
    }

    /// The checkpoint's position, with a way from its rate to this schedule's if that is a new one.
    fn with_transition(&self, checkpoint: &Path, position: Position) -> Result<Position, RunError> {
        let saved = Identity::read(checkpoint)?;
        if saved.has_schedule_of(&Identity::of(&self.described()?)) {
            return Ok(position);
        }
        let rate = position.learning_rate(&saved.setting(checkpoint, "schedule")?, position.step);
        Ok(Position { transition: Transition::new(position.step, rate, &self.schedule), ..position })
    }

    /// A rank whose GPU did not open, say, would take another precision, and other data would go unnoticed.
    fn check_ranks_agree(&self, identity: &Identity) -> Result<(), Error> {
        let own = identity.checksum();
        if self.ranks.max(own as usize) == !(self.ranks.max(!own as usize) as u32) as usize {
            return Ok(());
        }
        let needed = "the same model, precision, settings and data on each: check their devices and files";
        Err(Error::invalid("RunConfig", "ranks", "differ", needed))
    }

    fn is_writer(&self) -> bool {
        self.ranks.index() == 0
    }

    fn start_model(&self, base: Option<C::Task>, device: &Device) -> C::Task {
        base.unwrap_or_else(|| self.model.init_with_seed(self.seed, device))
    }

    /// That of the run's first step.
    fn first_trainer(
        &self,
        start_model: impl FnOnce() -> C::Task,
        device: &Device,
    ) -> Result<Trainer<C::Task>, RunError> {
        match &self.parent {
            Some((_, checkpoint)) => saves::load_trainer(checkpoint, self, start_model, device),
            None => Ok(self.trainer_of_tuned(C::tune(start_model(), &self.tuning, self.seed)?)?),
        }
    }

    pub(super) fn trainer_of_tuned(&self, model: C::Task) -> Result<Trainer<C::Task>, Error> {
        Ok(self.trainer.init(model)?.with_ranks(self.ranks))
    }
}
