//! `base-model`: the model that a run fine-tunes. Its copy lets the run resume whatever becomes of the source.

use std::{fs, path::Path};

use burn::{
    module::{Module, Param},
    tensor::Tensor,
};
use serde_json::json;
use twox_hash::XxHash3_128;

use super::{RunConfig, RunError, config::Described, saves};
use crate::{
    Error,
    blocks::{
        init::Init,
        names::{NamedMapper, map_named},
    },
    checkpoints::{
        CheckpointError, differences::differences, invalid, io_error, manifest, steps::BASE_FOLDER,
        visit_in_f32,
    },
    durable::{StagedFolder, sync_folder},
    models::LanguageModel,
    train::Task,
};

impl RunConfig {
    /// The same run, with the fingerprint of the weights that it starts from.
    pub(super) fn based_on(&self, base: &LanguageModel) -> Result<Self, RunError> {
        self.validate()?;
        let own = self.model.build(&mut Init::placeholders(&base.devices()[0]));
        if let Some(difference) = differences(&json!(own.config()), &json!(base.config())).first() {
            let found = format!("is another model ({difference})");
            return Err(Error::invalid("RunConfig", "base", found, "the run's configuration").into());
        }
        let mut hasher = Hasher(XxHash3_128::new());
        map_named(base.valid().materialize(), &mut hasher);
        Ok(Self { base: Some(format!("{:032x}", hasher.0.finish_128())), ..self.clone() })
    }
}

/// Saves the copy, in a folder that has none.
pub(super) fn keep(run: &Path, config: &Described, base: &impl Task) -> Result<(), RunError> {
    keep_as(run, BASE_FOLDER, |folder| saves::save_model(folder, config, base))
}

/// Gives a run a copy of a model under this name, whole or not at all. `write` makes the folder that it is given.
pub(super) fn keep_as<E: From<CheckpointError>>(
    run: &Path,
    name: &str,
    write: impl FnOnce(&Path) -> Result<(), E>,
) -> Result<(), E> {
    let (whole, partial) = (run.join(name), StagedFolder::new(run).map_err(io_error(run))?);
    let folder = partial.path().join("new");
    write(&folder)?;
    manifest::seal(&folder)?;
    Ok(fs::rename(&folder, &whole).and_then(|()| sync_folder(run)).map_err(io_error(&whole))?)
}

/// Removes a run's copy of a model under this name, unless someone has changed it.
pub(super) fn remove(run: &Path, name: &str) -> Result<(), CheckpointError> {
    let whole = run.join(name);
    if whole.symlink_metadata().is_err() {
        return Ok(());
    }
    if manifest::verify(&whole, &[]).is_err() {
        let reason = "is not a run's own copy of a model: move it, or name another folder";
        return Err(invalid(&whole)(reason.into()));
    }
    // Renamed first, so that a kill leaves no half of it under its own name.
    let partial = StagedFolder::new(run).map_err(io_error(run))?;
    fs::rename(&whole, partial.path().join("old")).map_err(io_error(&whole))
}

struct Hasher(XxHash3_128);

impl NamedMapper for Hasher {
    fn map<const D: usize>(&mut self, name: &str, param: Param<Tensor<D>>) -> Param<Tensor<D>> {
        self.0.write(name.as_bytes());
        visit_in_f32(param.val().into_data(), |run| self.0.write(bytemuck::cast_slice(run)));
        param
    }
}
