//! A LoRA run's checkpoint. It holds what has learnt, and takes the rest from the run's copy of its base model.

use std::{
    cell::RefCell,
    collections::BTreeMap,
    fs,
    path::{Path, PathBuf},
};

use burn::tensor::{Device, Tensor, TensorData};
use serde_json::json;

use super::{
    CONFIG_FILE, CheckpointError, START_STATES_FILE, WEIGHTS_FILE,
    files::{self, Contents, Shapes, Tensors, safetensors::recorded_checksum},
    invalid, io_error, json,
    layout::Layout,
    manifest, read_tensors,
    steps::{ADAPTERS_FILE, BASE_FILE, BASE_FOLDER, RUN_FILE},
    weights,
};
use crate::{blocks::lora, durable::write_whole};

const FACTORS: [&str; 2] = [".lora.down", ".lora.up"];

/// Whether the run has a whole copy of a base.
pub(crate) fn has_base(run: &Path) -> bool {
    matches!(recorded_checksum(&run.join(BASE_FOLDER).join(WEIGHTS_FILE)), Ok(Some(_)))
}

/// Starts a checkpoint in the new `folder`, with all of the run's [base](has_base) but its weights.
pub(crate) fn refer_to_base(run: &Path, folder: &Path) -> Result<(), CheckpointError> {
    let base = run.join(BASE_FOLDER);
    let weights = base.join(WEIGHTS_FILE);
    let checksum = recorded_checksum(&weights).map_err(files::failed(&weights))?;
    let checksum = checksum.ok_or_else(|| invalid(&weights)("has no checksum".into()))?;
    fs::create_dir_all(folder).map_err(io_error(folder))?;
    for name in [CONFIG_FILE, START_STATES_FILE].into_iter().filter(|name| base.join(name).exists()) {
        fs::copy(base.join(name), folder.join(name)).map_err(io_error(&folder.join(name)))?;
    }
    write_whole(&folder.join(BASE_FILE), json::pretty(&json!({"crc32": checksum})).as_bytes())?;
    Ok(())
}

/// Whether the folder is such a checkpoint.
pub(crate) fn is_one(folder: &Path) -> bool {
    folder.join(BASE_FILE).is_file() && folder.join(ADAPTERS_FILE).is_file()
}

/// The file of the weights that the checkpoint changes.
pub(super) fn base_weights(folder: &Path) -> Result<PathBuf, CheckpointError> {
    let absolute = folder.canonicalize().map_err(io_error(folder))?;
    let base = absolute.ancestors().nth(2).unwrap_or(&absolute).join(BASE_FOLDER);
    let (path, needed) = (base.join(WEIGHTS_FILE), json::read(&folder.join(BASE_FILE))?);
    let fault =
        match path.exists().then(|| recorded_checksum(&path)).transpose().map_err(files::failed(&path))? {
            Some(Some(checksum)) if needed["crc32"] == checksum => return Ok(path),
            Some(_) => "is another model",
            None => "is missing",
        };
    Err(invalid(folder)(format!(
        "holds only adapters, and their base, which should be two folders up in {}, {fault}: put the checkpoint back in its run, or restore that folder",
        base.display()
    )))
}

/// The base's weights, and the checkpoint's changes to them.
pub(super) fn open(folder: &Path) -> Result<(Tensors, Changes), CheckpointError> {
    let (base, path) = (base_weights(folder)?, folder.join(ADAPTERS_FILE));
    manifest::verify_only(folder, &[ADAPTERS_FILE, RUN_FILE])?;
    let scale = scale(folder)?.ok_or_else(|| invalid(&folder.join(RUN_FILE))("does not use LoRA".into()))?;
    Ok((Tensors::open(&base)?, Changes { tensors: read_tensors(&path)?, scale, path }))
}

/// What multiplies the adapters of a run's checkpoint, if the run used LoRA.
pub(super) fn scale(folder: &Path) -> Result<Option<f64>, CheckpointError> {
    let tuning = &json::read(&folder.join(RUN_FILE))?["settings"]["tuning"];
    Ok(tuning["alpha"].as_f64().zip(tuning["rank"].as_f64()).map(|(alpha, rank)| alpha / rank))
}

/// Writes the checkpoint's model as one file of weights in f32, with the memory of one tensor.
pub(crate) fn write_merged(folder: &Path, target: &Path) -> Result<(), CheckpointError> {
    let (base, changes) = open(folder)?;
    let (shapes, fault) = (base.shapes(), RefCell::new(None));
    changes.check(&shapes)?;
    let values = |name: &str| {
        let dims = &shapes[name];
        let values = weights::assemble(&base, &Layout::whole(name, dims), dims).unwrap_or_else(|error| {
            fault.borrow_mut().get_or_insert(error);
            vec![0.0; dims.iter().product()]
        });
        changes.apply(name, dims, values)
    };
    let contents = Contents::in_f32(shapes.clone(), &values);
    let staged = files::stage(target, |file| files::safetensors::write_summed(&contents, file))?;
    fault.take().map_or_else(|| Ok(staged.commit()?), Err)
}

/// LoRA's factors and the weights that learnt in full, under our own names.
pub(super) struct Changes {
    tensors: BTreeMap<String, TensorData>,
    scale: f64,
    path: PathBuf,
}

impl Changes {
    /// Each tensor must fit one of the base's.
    pub fn check(&self, base: &Shapes) -> Result<(), CheckpointError> {
        let shape = |name: &str| self.tensors.get(name).map(|data| data.shape().to_vec());
        let fits = |name: &&String| match FACTORS.iter().find_map(|factor| name.strip_suffix(factor)) {
            Some(weight) => match FACTORS
                .map(|factor| shape(&format!("{weight}{factor}")))
                .each_ref()
                .map(Option::as_deref)
            {
                [Some(&[inputs, rank]), Some(&[same_rank, outputs])] => {
                    rank > 0 && rank == same_rank && base.get(weight) == Some(&vec![inputs, outputs])
                }
                _ => false,
            },
            None => base.get(*name) == shape(name).as_ref(),
        };
        let misfit = self.tensors.keys().find(|name| !fits(name));
        misfit
            .map_or(Ok(()), |name| Err(invalid(&self.path)(format!("`{name}` does not fit the base model"))))
    }

    pub fn touches(&self, name: &str) -> bool {
        self.tensors.contains_key(name) || self.tensors.contains_key(&format!("{name}{}", FACTORS[0]))
    }

    /// The weight after its change, which must have been [checked](Self::check). The CPU does the merge, so
    /// every device gets the same weights.
    pub fn apply(&self, name: &str, dims: &[usize], values: Vec<f32>) -> Vec<f32> {
        if let Some(learnt) = self.tensors.get(name) {
            return learnt.iter().collect();
        }
        let [Some(down), Some(up)] = FACTORS.map(|factor| self.tensors.get(&format!("{name}{factor}")))
        else {
            return values;
        };
        let [base, down, up] = [TensorData::new(values, dims.to_vec()), down.clone(), up.clone()]
            .map(|data| Tensor::<2>::from_data(data, &Device::flex()));
        lora::merged(base, down, up * self.scale).into_data().try_into_vec().expect("all three are f32")
    }
}
