//! `checkpoints/step-N`. Each is written under another name and then renamed, so it is whole or absent.

use std::{
    collections::BTreeSet,
    fs::{self, File},
    path::{Path, PathBuf},
};

use burn::tensor::Device;
use safetensors::{Dtype, SafeTensorError, tensor::TensorView};
use serde::{Deserialize, Serialize};

use super::{
    RunConfig, RunError, TaskConfig,
    config::Described,
    identity::{read_json, write_json},
    transition::Transition,
};
use crate::{
    checkpoints::{
        self, CONFIG_FILE, CheckpointError, START_STATES_FILE, WEIGHTS_FILE, invalid, io_error, lora_step,
        manifest,
        steps::{ADAPTERS_FILE, BASE_FILE, MODEL_FILES, Newest, RUN_FILE, STEPS_FOLDER, path},
    },
    durable::write_whole,
    train::{Array, Method, Schedule, Stored, Task, Trainer, restore_adapters},
};

pub(super) const POSITION_FILE: &str = "position.json";
const OPTIMIZER_FILE: &str = "optimizer.safetensors";
pub(super) const CARRIED_FILE: &str = "carried.safetensors";
/// Those of every checkpoint, besides its weights.
pub(super) const FILES: [&str; 5] = [RUN_FILE, POSITION_FILE, CONFIG_FILE, OPTIMIZER_FILE, CARRIED_FILE];

/// Whether a checkpoint may use this name.
pub(super) fn has_file(name: &str) -> bool {
    let is_shard = name.starts_with("optimizer-") && name.ends_with(".safetensors");
    is_shard
        || FILES.contains(&name)
        || [WEIGHTS_FILE, ADAPTERS_FILE, BASE_FILE, manifest::MANIFEST_FILE].contains(&name)
}

/// With the seed, the step fixes the learning rate, the place in the data and every random choice.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub(super) struct Position {
    pub step: usize,
    pub skips_in_a_row: usize,
    /// Once the run has taken a new schedule.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub transition: Option<Transition>,
}

impl Position {
    pub fn learning_rate(&self, schedule: &Schedule, step: usize) -> f64 {
        match &self.transition {
            Some(transition) => transition.learning_rate(schedule, step),
            None => schedule.learning_rate(step),
        }
    }
}

pub(super) fn shard_file(rank: usize) -> String {
    if rank == 0 { OPTIMIZER_FILE.into() } else { format!("optimizer-{rank}.safetensors") }
}

/// The optimizer's files, which are as many as the ranks that saved the checkpoint.
fn shards(checkpoint: &Path) -> Result<impl Iterator<Item = PathBuf>, CheckpointError> {
    let names = BTreeSet::from_iter(manifest::names(checkpoint)?);
    Ok((0..).map(shard_file).take_while(move |name| names.contains(name)).map(|name| checkpoint.join(name)))
}

/// The weights, and all that is needed to use them.
pub(super) fn save_model(folder: &Path, config: &Described, model: &impl Task) -> Result<(), RunError> {
    model.save(folder)?;
    save_sidecars(folder, config)
}

pub(super) fn save_sidecars(folder: &Path, config: &Described) -> Result<(), RunError> {
    if !folder.join(CONFIG_FILE).exists() {
        write_json(&folder.join(CONFIG_FILE), &config.model)?;
    }
    config
        .model_files
        .iter()
        .try_for_each(|(name, contents)| write_whole(&folder.join(name), &contents[..]))?;
    Ok(config.corpora.first().map_or(Ok(()), |(_, corpus)| corpus.tokenizer().save(folder))?)
}

/// Copies a checkpoint's model to the run's own folder.
pub(super) fn export(run: &Path, step: usize) -> Result<(), CheckpointError> {
    let folder = path(run, step);
    let is_saved = |name: &&str| *name != START_STATES_FILE || folder.join(name).exists();
    MODEL_FILES.into_iter().filter(is_saved).try_for_each(|name| {
        if name == WEIGHTS_FILE && lora_step::is_one(&folder) {
            return lora_step::write_merged(&folder, &run.join(name));
        }
        let source = folder.join(name);
        Ok(write_whole(&run.join(name), File::open(&source).map_err(io_error(&source))?)?)
    })
}

/// Keeps the copy from an earlier ending from being taken for the weights of this newer checkpoint.
pub(super) fn retire_export(run: &Path, step: usize) -> Result<(), CheckpointError> {
    let copy = run.join(WEIGHTS_FILE);
    match (copy.exists(), lora_step::is_one(&path(run, step))) {
        (false, _) => Ok(()),
        // To merge at each checkpoint would write the whole model again.
        (true, true) => fs::remove_file(&copy).map_err(io_error(&copy)),
        (true, false) => export(run, step),
    }
}

/// Goes on after `step`. `start_model` gives the model that the run began with.
pub(super) fn load<C: TaskConfig>(
    run: &Path,
    step: usize,
    config: &RunConfig<C>,
    start_model: impl FnOnce() -> C::Task,
    device: &Device,
) -> Result<(Trainer<C::Task>, Position), RunError> {
    let folder = path(run, step);
    let (mut trainer, carried) =
        (load_trainer(&folder, config, start_model, device)?, folder.join(CARRIED_FILE));
    trainer.restore_carried(read_arrays(&carried)?).map_err(invalid(&carried))?;
    match position(&folder)? {
        found @ Position { step: saved, .. } if saved == step => Ok((trainer, found)),
        Position { step: saved, .. } => {
            Err(invalid(&folder)(format!("holds step {saved}: restore its name")).into())
        }
    }
}

/// With a checkpoint's weights and its optimizer's state, but without the state that its rows carried.
pub(super) fn load_trainer<C: TaskConfig>(
    checkpoint: &Path,
    config: &RunConfig<C>,
    start_model: impl FnOnce() -> C::Task,
    device: &Device,
) -> Result<Trainer<C::Task>, RunError> {
    let [optimizer, adapters] = [OPTIMIZER_FILE, ADAPTERS_FILE].map(|name| checkpoint.join(name));
    let model = if let Method::Lora { .. } = config.tuning.method {
        let model = C::tune(start_model(), &config.tuning, config.seed)?;
        restore_adapters(model, read_arrays(&adapters)?).map_err(invalid(&adapters))?
    } else {
        // It may hold a whole model.
        drop(start_model);
        C::tune(config.model.load(checkpoint, config.seed, device)?, &config.tuning, config.seed)?
    };
    let mut trainer = config.trainer_of_tuned(model)?;
    trainer.restore_optimizer(shards(checkpoint)?.map(|file| read_arrays(&file)), |reason| {
        invalid(&optimizer)(reason)
    })?;
    Ok(trainer)
}

pub(super) fn position(checkpoint: &Path) -> Result<Position, CheckpointError> {
    read_json(&checkpoint.join(POSITION_FILE))
}

/// What a resume goes on from.
pub(super) fn find(run: &Path) -> Result<Newest, CheckpointError> {
    let newest = Newest::find(run, &FILES)?;
    newest.refuse_ruin(run)?;
    if newest.step == 0 && run.join(WEIGHTS_FILE).exists() {
        let reason =
            format!("holds no checkpoint, and starting again would replace the run's {WEIGHTS_FILE}");
        return Err(invalid(&run.join(STEPS_FOLDER))(reason));
    }
    Ok(newest)
}

/// The folder whose `run.json` describes what a resume from this step goes on with.
pub(super) fn described_in(run: &Path, step: usize) -> PathBuf {
    if step == 0 { run.into() } else { path(run, step) }
}

/// Renames the damaged checkpoints, so that their steps can be saved again. Returns a warning for each.
pub(super) fn set_aside_damaged(run: &Path, newest: Newest) -> Result<Vec<String>, CheckpointError> {
    let set_aside = |(step, error): (usize, CheckpointError)| {
        let mut names = (1..).map(|number| path(run, step).with_extension(format!("damaged-{number}")));
        let aside = names.find(|name| !name.exists()).expect("some name is free");
        fs::rename(path(run, step), &aside).map_err(io_error(&aside))?;
        Ok(format!("{error}. That checkpoint is now {}, and step {} is used", aside.display(), newest.step))
    };
    newest.damaged.into_iter().map(set_aside).collect()
}

pub(super) fn write_arrays(path: &Path, stored: Stored) -> Result<(), CheckpointError> {
    let usual = File::create(path).and_then(|file| file.metadata()).map_err(io_error(path))?;
    let views = stored.iter().map(|(name, Array { shape, values })| {
        let view = TensorView::new(Dtype::F32, shape.clone(), bytemuck::cast_slice(values));
        (name, view.expect("an array fills its shape"))
    });
    safetensors::serialize_to_file(views, None, path).map_err(|error| match error {
        SafeTensorError::IoError(error) => io_error(path)(error),
        error => invalid(path)(error.to_string()),
    })?;
    // That made a file which only its owner can read.
    fs::set_permissions(path, usual.permissions()).map_err(io_error(path))
}

fn read_arrays(path: &Path) -> Result<Stored, CheckpointError> {
    let bytes = fs::read(path).map_err(io_error(path))?;
    let file = checkpoints::weights::parse(&bytes).map_err(invalid(path))?;
    let array = |(name, view): (&str, TensorView)| match view.dtype() {
        Dtype::F32 => {
            let values = view.data().as_chunks().0.iter().map(|&bytes| f32::from_le_bytes(bytes)).collect();
            Ok((name.into(), Array { shape: view.shape().into(), values }))
        }
        dtype => Err(invalid(path)(format!("`{name}` is {dtype}, but needs to be F32"))),
    };
    file.iter().map(array).collect()
}
