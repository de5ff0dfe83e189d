//! A checkpoint in the host's memory, which later steps leave alone, and its way to the disk.

use std::{
    fs::{self, File},
    path::{Path, PathBuf},
};

use burn::{
    module::{Module, Param},
    tensor::{Device, Tensor, TensorData},
};

use super::{
    RunError,
    config::Described,
    identity::{Identity, write_json},
    parent::PARENT_FOLDER,
    saves::{self, CARRIED_FILE, POSITION_FILE, Position, shard_file, write_arrays},
};
use crate::{
    Error,
    blocks::names::{NamedMapper, map_named},
    checkpoints::{
        CheckpointError, invalid, io_error, lora_step, manifest,
        steps::{self, ADAPTERS_FILE, STEPS_FOLDER},
    },
    durable::sync_folder,
    train::{Method, Stored, Task, Trainer},
};

/// Inside the staged folder, beside the other ranks' shards. It becomes the checkpoint.
const CHECKPOINT: &str = "step";

/// What the first rank saves.
pub(super) struct Snapshot<M> {
    /// A LoRA run that has a copy of its base needs none.
    model: Option<M>,
    adapters: Option<Stored>,
    shard: Stored,
    carried: Stored,
}

impl<M: Task> Snapshot<M> {
    pub fn take(
        run: &Path,
        config: &Described,
        trainer: &Trainer<M>,
        carried: Stored,
    ) -> Result<Self, Error> {
        let is_lora = matches!(config.tuning.method, Method::Lora { .. });
        let has_base = is_lora && config.base.is_some() && lora_step::has_base(run);
        Ok(Self {
            shard: trainer.store_optimizer()?,
            adapters: is_lora.then(|| trainer.store_adapters()).transpose()?,
            model: (!has_base).then(|| on_host(trainer.borrow_model())),
            carried,
        })
    }

    /// Writes all but the other ranks' shards, and frees each part once it is written.
    pub fn write(
        self,
        run: &Path,
        staged: &Path,
        config: &Described,
        position: Position,
    ) -> Result<(), RunError> {
        let folder = staged.join(CHECKPOINT);
        match self.model {
            Some(model) => saves::save_model(&folder, config, &model)?,
            None => {
                lora_step::refer_to_base(run, &folder)?;
                saves::save_sidecars(&folder, config)?;
            }
        }
        if let Some(adapters) = self.adapters {
            write_arrays(&folder.join(ADAPTERS_FILE), adapters)?;
        }
        write_arrays(&folder.join(shard_file(0)), self.shard)?;
        write_arrays(&folder.join(CARRIED_FILE), self.carried)?;
        write_json(&folder.join(POSITION_FILE), &position)?;
        Ok(Identity::of(config).write(&folder)?)
    }
}

/// Where a further rank's shard appears, once it is whole and synced.
pub(super) fn staged_shard(staged: &Path, rank: usize) -> PathBuf {
    staged.join(shard_file(rank))
}

/// What a further rank saves.
pub(super) fn write_shard(staged: &Path, rank: usize, shard: Stored) -> Result<(), CheckpointError> {
    let whole = staged_shard(staged, rank);
    let partial = whole.with_added_extension("partial");
    write_arrays(&partial, shard)?;
    let synced = File::options().append(true).open(&partial).and_then(|file| file.sync_all());
    synced.and_then(|()| fs::rename(&partial, &whole)).map_err(io_error(&whole))
}

/// Makes a checkpoint of what all ranks have written.
pub(super) fn commit(run: &Path, staged: &Path, ranks: usize, step: usize) -> Result<(), CheckpointError> {
    let (folder, whole) = (staged.join(CHECKPOINT), steps::path(run, step));
    for rank in 1..ranks {
        fs::rename(staged_shard(staged, rank), folder.join(shard_file(rank))).map_err(|error| {
            invalid(&folder)(format!("lacks a rank's shard ({error}): every rank must see the run's folder"))
        })?;
    }
    manifest::seal(&folder)?;
    sync_folder(run).map_err(io_error(run))?;
    fs::rename(&folder, &whole).and_then(|()| sync_folder(&run.join(STEPS_FOLDER))).map_err(io_error(&whole))
}

/// Moves what the new checkpoint replaces into the staged folder, so that a kill leaves no half of it under its
/// own name.
pub(super) fn prune(
    run: &Path,
    staged: &Path,
    config: &Described,
    position: Position,
) -> Result<(), CheckpointError> {
    // Weights that give no finite gradient must not push the good checkpoints out.
    if position.skips_in_a_row > 0 {
        return Ok(());
    }
    let parent = run.join(PARENT_FOLDER);
    if config.parent.is_some() && parent.exists() {
        fs::rename(&parent, staged.join("parent")).map_err(io_error(&parent))?;
    }
    steps::list(run)?.into_iter().skip(config.keep).try_for_each(|step| {
        let old = steps::path(run, step);
        fs::rename(&old, staged.join(step.to_string())).map_err(io_error(&old))
    })
}

/// The same module on the CPU. A clone would share its running statistics, and `valid` does not.
fn on_host<M: Module>(model: &M) -> M {
    map_named(model.valid(), &mut Download).to_device(&Device::flex()).train()
}

struct Download;

impl NamedMapper for Download {
    fn map<const D: usize>(&mut self, _: &str, param: Param<Tensor<D>>) -> Param<Tensor<D>> {
        param.map(|weight| {
            // The CPU's update leaves a weight alone that something else holds.
            if weight.device() == Device::flex() {
                return weight;
            }
            // A GPU's data is read only when it is first used, and by then a step may have overwritten it.
            let (data, dtype) = (weight.to_data(), weight.dtype());
            let copy = TensorData::from_bytes_vec(data.as_bytes().to_vec(), weight.shape(), dtype);
            Tensor::from_data(copy, (&Device::flex(), dtype))
        })
    }
}
