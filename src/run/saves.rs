//! `checkpoints/step-N`. Each is written under another name and then renamed, so it is whole or absent.

use std::{
    fs::{self, File},
    io::ErrorKind,
    path::{Path, PathBuf},
};

use burn::tensor::Device;
use safetensors::{Dtype, SafeTensorError, tensor::TensorView};
use serde::{Deserialize, Serialize};

use super::{
    RunConfig, RunError,
    identity::{Identity, RUN_FILE, read_json, write_json},
    manifest,
};
use crate::{
    checkpoints::{
        self, CONFIG_FILE, CheckpointError, PARTIAL, START_STATES_FILE, WEIGHTS_FILE, invalid, io_error,
        write_whole,
    },
    durable::sync_folder,
    models::LanguageModel,
    train::{Array, Method, Stored, Trainer, restore_adapters},
};

pub(super) const SAVES_FOLDER: &str = "checkpoints";
const POSITION_FILE: &str = "position.json";
const OPTIMIZER_FILE: &str = "optimizer.safetensors";
const CARRIED_FILE: &str = "carried.safetensors";
/// LoRA's matrices. The checkpoint's own weights have them merged in, which cannot be undone exactly.
const ADAPTERS_FILE: &str = "adapters.safetensors";
const FILES: [&str; 6] = [RUN_FILE, POSITION_FILE, CONFIG_FILE, WEIGHTS_FILE, OPTIMIZER_FILE, CARRIED_FILE];

/// Whether a checkpoint may use this name.
pub(super) fn has_file(name: &str) -> bool {
    FILES.contains(&name) || [ADAPTERS_FILE, manifest::MANIFEST_FILE].contains(&name)
}

/// With the seed, the step fixes the learning rate, the place in the data and every random choice.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub(super) struct Position {
    pub step: usize,
    pub skips_in_a_row: usize,
}

/// Saves a checkpoint, and only then removes those that are no longer kept.
pub(super) fn save(
    run: &Path,
    config: &RunConfig,
    position: Position,
    trainer: &Trainer,
    carried: &Stored,
) -> Result<(), RunError> {
    let saves = run.join(SAVES_FOLDER);
    fs::create_dir_all(&saves).and_then(|()| sync_folder(run)).map_err(io_error(&saves))?;
    // Dropped after an error, which gives a full disk its space back.
    let partial = tempfile::Builder::new().prefix(PARTIAL).tempdir_in(&saves).map_err(io_error(&saves))?;
    let folder = partial.path().join("step");
    save_model(&folder, config, trainer.borrow_model())?;
    if let Method::Lora { .. } = config.tuning.method {
        write_arrays(&folder.join(ADAPTERS_FILE), &trainer.store_adapters()?)?;
    }
    write_arrays(&folder.join(OPTIMIZER_FILE), &trainer.store_optimizer()?)?;
    write_arrays(&folder.join(CARRIED_FILE), carried)?;
    write_json(&folder.join(POSITION_FILE), &position)?;
    Identity::of(config).write(&folder)?;
    manifest::seal(&folder)?;
    let whole = path(run, position.step);
    fs::rename(&folder, &whole).and_then(|()| sync_folder(&saves)).map_err(io_error(&whole))?;

    // Weights that give no finite gradient must not push the good checkpoints out.
    let keep = if position.skips_in_a_row == 0 { config.keep } else { usize::MAX };
    // Renamed first, so that a kill leaves no half of one under its own name.
    for step in steps(run)?.into_iter().skip(keep) {
        fs::rename(path(run, step), partial.path().join(step.to_string()))
            .map_err(io_error(&path(run, step)))?;
    }
    Ok(())
}

/// The weights, and all that is needed to use them.
pub(super) fn save_model(folder: &Path, config: &RunConfig, model: &LanguageModel) -> Result<(), RunError> {
    checkpoints::save(model, folder)?;
    config
        .model_files
        .iter()
        .try_for_each(|(name, contents)| write_whole(&folder.join(name), &contents[..]))?;
    Ok(config.corpora.first().map_or(Ok(()), |(_, corpus)| corpus.tokenizer().save(folder))?)
}

/// Copies a checkpoint's model to the run's own folder, for [`checkpoints::load`].
pub(super) fn export(run: &Path, step: usize) -> Result<(), CheckpointError> {
    let states = Some(START_STATES_FILE).filter(|name| path(run, step).join(name).exists());
    states.into_iter().chain([CONFIG_FILE, WEIGHTS_FILE]).try_for_each(|name| {
        let source = path(run, step).join(name);
        write_whole(&run.join(name), File::open(&source).map_err(io_error(&source))?)
    })
}

/// `start_model` gives the model that the run began with.
pub(super) fn load(
    run: &Path,
    step: usize,
    config: &RunConfig,
    start_model: impl FnOnce() -> LanguageModel,
    device: &Device,
) -> Result<(Trainer, Position), RunError> {
    let folder = path(run, step);
    let [position, optimizer, carried, adapters] =
        [POSITION_FILE, OPTIMIZER_FILE, CARRIED_FILE, ADAPTERS_FILE].map(|name| folder.join(name));
    let model = if let Method::Lora { .. } = config.tuning.method {
        let model = config.tuning.apply(start_model(), config.seed)?;
        restore_adapters(model, read_arrays(&adapters)?).map_err(invalid(&adapters))?
    } else {
        // It may hold a whole model.
        drop(start_model);
        config.tuning.apply(checkpoints::load_weights(&folder, &config.model, device)?, config.seed)?
    };
    let mut trainer = config.trainer_of_tuned(model)?;
    trainer.restore_optimizer(read_arrays(&optimizer)?).map_err(invalid(&optimizer))?;
    trainer.restore_carried(read_arrays(&carried)?).map_err(invalid(&carried))?;
    match read_json(&position)? {
        found @ Position { step: saved, .. } if saved == step => Ok((trainer, found)),
        Position { step: saved, .. } => {
            Err(invalid(&folder)(format!("holds step {saved}: restore its name")).into())
        }
    }
}

/// The newest whole checkpoint, where step 0 stands for none, and the damaged ones after it.
#[derive(Default)]
pub(super) struct Found {
    pub step: usize,
    damaged: Vec<(usize, CheckpointError)>,
}

pub(super) fn find(run: &Path) -> Result<Found, CheckpointError> {
    let mut damaged = Vec::new();
    for step in steps(run)? {
        match manifest::verify(&path(run, step), &FILES) {
            Ok(()) => return Ok(Found { step, damaged }),
            // A file that cannot be read just now may still be whole.
            Err(CheckpointError::Io { path, error }) if error.kind() != ErrorKind::NotFound => {
                return Err(io_error(&path)(error));
            }
            Err(error) => damaged.push((step, error)),
        }
    }
    if damaged.is_empty() {
        if run.join(WEIGHTS_FILE).exists() {
            let reason =
                format!("holds no checkpoint, and starting again would replace the run's {WEIGHTS_FILE}");
            return Err(invalid(&run.join(SAVES_FOLDER))(reason));
        }
        return Ok(Found::default());
    }
    let reasons: Vec<_> = damaged.iter().map(|(_, error)| error.to_string()).collect();
    Err(invalid(&run.join(SAVES_FOLDER))(format!("holds no whole checkpoint: {}", reasons.join("; "))))
}

impl Found {
    /// The folder whose `run.json` describes what would be resumed.
    pub fn folder(&self, run: &Path) -> PathBuf {
        if self.step == 0 { run.into() } else { path(run, self.step) }
    }

    /// Renames the damaged ones, so that their steps can be saved again. Returns a warning for each.
    pub fn set_aside_damaged(self, run: &Path) -> Result<Vec<String>, CheckpointError> {
        let set_aside = |(step, error): (usize, CheckpointError)| {
            let mut names = (1..).map(|number| path(run, step).with_extension(format!("damaged-{number}")));
            let aside = names.find(|name| !name.exists()).expect("some name is free");
            fs::rename(path(run, step), &aside).map_err(io_error(&aside))?;
            Ok(format!("{error}. That checkpoint is now {}, and step {} is used", aside.display(), self.step))
        };
        self.damaged.into_iter().map(set_aside).collect()
    }
}

fn path(run: &Path, step: usize) -> PathBuf {
    run.join(SAVES_FOLDER).join(format!("step-{step:08}"))
}

/// Of the checkpoints, newest first.
fn steps(run: &Path) -> Result<Vec<usize>, CheckpointError> {
    let saves = run.join(SAVES_FOLDER);
    let entries = match fs::read_dir(&saves) {
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(Vec::new()),
        entries => entries.and_then(Iterator::collect::<Result<Vec<_>, _>>).map_err(io_error(&saves))?,
    };
    let step = |entry: &fs::DirEntry| {
        let step = entry.file_name().to_str()?.strip_prefix("step-")?.parse().ok()?;
        (step > 0 && entry.path() == path(run, step)).then_some(step)
    };
    let mut steps: Vec<_> = entries.iter().filter_map(step).collect();
    steps.sort_by(|a, b| b.cmp(a));
    Ok(steps)
}

fn write_arrays(path: &Path, stored: &Stored) -> Result<(), CheckpointError> {
    let views = stored.iter().map(|(name, Array { shape, values })| {
        let view = TensorView::new(Dtype::F32, shape.clone(), bytemuck::cast_slice(values));
        (name, view.expect("an array fills its shape"))
    });
    safetensors::serialize_to_file(views, None, path).map_err(|error| match error {
        SafeTensorError::IoError(error) => io_error(path)(error),
        error => invalid(path)(error.to_string()),
    })?;
    // That made a file which only its owner can read.
    let usual = fs::metadata(path.with_file_name(WEIGHTS_FILE));
    usual.and_then(|usual| fs::set_permissions(path, usual.permissions())).map_err(io_error(path))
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
