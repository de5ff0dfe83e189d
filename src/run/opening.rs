//! Starts and resumes a run.

use std::path::Path;

use burn::{module::Module, tensor::Device};

use super::{
    BASE_FOLDER, Run, RunConfig, RunError, base,
    folder::Claim,
    identity::Identity,
    saves::{self, Position},
};
use crate::{Error, blocks::limits::Limits, models::LanguageModel, train::Trainer};

type Opened = Result<(Run, Trainer), RunError>;

impl RunConfig {
    /// Starts from the seed's weights, in a folder that holds no other run. The device needs autodiff.
    pub fn start(&self, folder: impl AsRef<Path>, device: &Device) -> Result<(Run, Trainer), RunError> {
        self.validate()?;
        self.open_fresh(folder.as_ref(), None, device)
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

    /// Goes on from the folder's last whole checkpoint, or from the start if it has saved none. On the
    /// same kind of device, with the same ranks and batches, every later bit is that of an unbroken run.
    pub fn resume(&self, folder: impl AsRef<Path>, device: &Device) -> Result<(Run, Trainer), RunError> {
        self.validate()?;
        self.open_existing(folder.as_ref(), None, device)
    }

    /// [Resumes](Self::resume) a run that [started from](Self::start_from) this model.
    pub fn resume_from(
        &self,
        folder: impl AsRef<Path>,
        base: LanguageModel,
    ) -> Result<(Run, Trainer), RunError> {
        let device = base.devices().remove(0);
        self.based_on(&base)?.open_existing(folder.as_ref(), Some(base), &device)
    }

    fn open_fresh(&self, folder: &Path, base: Option<LanguageModel>, device: &Device) -> Opened {
        self.check_ranks_agree()?;
        let own_files = self.files.keys().chain(self.model_files.keys());
        let claim = self.is_writer().then(|| Claim::fresh(folder, own_files)).transpose()?;
        let trainer = self.trainer_of(self.start_model(base.clone(), device))?;
        if let (Some(base), Some(_)) = (base, &claim) {
            base::keep(folder, self, &base)?;
        }
        Ok((Run::open(self, folder, claim, Position::default(), &trainer)?, trainer))
    }

    fn open_existing(&self, folder: &Path, base: Option<LanguageModel>, device: &Device) -> Opened {
        self.check_ranks_agree()?;
        let claim = self.is_writer().then(|| Claim::existing(folder)).transpose()?;
        let (mut found, mut warnings) = (saves::Found::default(), Vec::new());
        if claim.is_some() {
            found = saves::find(folder)?;
            let saved = Identity::read(&found.folder(folder))?;
            let identity = Identity::of(self);
            if !identity.has_precision_of(&saved) {
                warnings.push("the precision has changed, so later steps round otherwise".into());
            }
            // An earlier resume may have taken this schedule, and not lived to save it.
            let is_accepted =
                self.new_schedule || Identity::read(folder).is_ok_and(|last| last.has_schedule_of(&identity));
            let differences = identity.differences(saved, is_accepted);
            if !differences.is_empty() {
                return Err(RunError::Differs { folder: folder.into(), differences });
            }
            if let Some(base) = base.as_ref().filter(|_| !folder.join(BASE_FOLDER).exists()) {
                base::keep(folder, self, base)?;
            }
        }
        let start_model = move || self.start_model(base, device);
        let (trainer, position) = match self.ranks.max(found.step) {
            0 => (self.trainer_of(start_model())?, Position::default()),
            step => saves::load(folder, step, self, start_model, device)?,
        };
        let steps = self.schedule.steps;
        Limits("RunConfig").require("steps", steps, steps >= position.step, || {
            format!("to be at least the {} that the run has taken", position.step)
        })?;
        warnings.extend(found.set_aside_damaged(folder)?);
        let run = Run::open(self, folder, claim, position, &trainer)?;
        warnings.iter().for_each(|warning| run.warn(warning));
        Ok((run, trainer))
    }

    /// A rank whose GPU did not open, say, would take another precision, and other data would go unnoticed.
    fn check_ranks_agree(&self) -> Result<(), Error> {
        let own = Identity::of(self).checksum();
        if self.ranks.max(own as usize) == !(self.ranks.max(!own as usize) as u32) as usize {
            return Ok(());
        }
        let needed = "the same model, precision, settings and data on each: check their devices and files";
        Err(Error::invalid("RunConfig", "ranks", "differ", needed))
    }

    fn is_writer(&self) -> bool {
        self.ranks.index() == 0
    }

    fn start_model(&self, base: Option<LanguageModel>, device: &Device) -> LanguageModel {
        base.unwrap_or_else(|| self.model.init_with_seed(self.seed, device))
    }

    fn trainer_of(&self, model: LanguageModel) -> Result<Trainer, Error> {
        self.trainer_of_tuned(self.tuning.apply(model, self.seed)?)
    }

    pub(super) fn trainer_of_tuned(&self, model: LanguageModel) -> Result<Trainer, Error> {
        Ok(self.trainer.init(model)?.with_ranks(self.ranks))
    }
}
