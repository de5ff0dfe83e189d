//! A file with a [`ClippedAdamW`]'s moments, for a training loop without a run.

use std::path::Path;

use burn::{
    module::Module,
    tensor::{DType, TensorData},
};

use super::{
    ClippedAdamW, ClippedAdamWConfig,
    stored::{Array, Stored, refuse_extra},
    ties,
    weights::{self, Trainable},
};
use crate::checkpoints::{CheckpointError, has_tensor, invalid, read_tensors, write_safetensors};

const VERSION: f32 = 1.0;
const VERSION_NAME: &str = "adamw.format";

impl ClippedAdamW {
    /// Saves the moments and the count of steps in a safetensors file, which appears whole or not at all. They go
    /// under the names of the `module`'s weights, and [`ClippedAdamWConfig::load`] reads them.
    ///
    /// Weights in f64 are refused. So is replacing any file but one of these.
    ///
    /// ```
    /// use burn::{nn::LinearConfig, tensor::{Device, Tensor}};
    /// use burn_recurrent::train::ClippedAdamWConfig;
    ///
    /// # let folder = tempfile::tempdir()?;
    /// let (device, path) = (Device::flex().autodiff(), folder.path().join("optimizer.safetensors"));
    /// let (mut layer, config) = (LinearConfig::new(4, 1).init(&device), ClippedAdamWConfig::new());
    /// let mut optimizer = config.init()?;
    /// let gradients = layer.forward(Tensor::<2>::ones([1, 4], &device)).sum().backward();
    /// optimizer.step(1e-3, &mut layer, gradients)?;
    ///
    /// optimizer.save(&layer, &path)?;
    /// let optimizer = config.load(&layer, &path)?;
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    pub fn save(&self, module: &impl Module, path: impl AsRef<Path>) -> Result<(), CheckpointError> {
        let path = path.as_ref();
        if path.exists() && !has_tensor(path, VERSION_NAME) {
            return Err(invalid(path)("exists, and is not an optimizer's file: choose another name".into()));
        }
        let store = || {
            let mut optimizer = self.clone();
            let trainable = prepared(&mut optimizer, module)?;
            optimizer.store(&trainable).map_err(|error| error.to_string())
        };
        let mut stored = store().map_err(|reason| invalid(path)(format!("was not written: {reason}")))?;
        stored.insert(VERSION_NAME.into(), Array { shape: vec![1], values: vec![VERSION] });
        let tensor = |(name, Array { shape, values })| (name, TensorData::new(values, shape));
        write_safetensors(path, &stored.into_iter().map(tensor).collect())
    }
}

impl ClippedAdamWConfig {
    /// An optimizer with these settings that goes on from what [`ClippedAdamW::save`] wrote. The `module` is the
    /// one that it will train, so load its weights first. What learns in it must match the file in names and shapes.
    pub fn load(
        &self,
        module: &impl Module,
        path: impl AsRef<Path>,
    ) -> Result<ClippedAdamW, CheckpointError> {
        let array = |(name, data): (String, TensorData)| {
            (name, Array { shape: data.shape().to_vec(), values: data.iter().collect() })
        };
        let mut stored: Stored = read_tensors(&path)?.into_iter().map(array).collect();
        let mut restore = || {
            match stored.remove(VERSION_NAME).as_ref().map(|array| &array.values[..]) {
                Some(&[VERSION]) => {}
                Some(&[version]) => {
                    return Err(format!("has format {version}, but this release reads {VERSION}"));
                }
                _ => return Err("is not an optimizer's file".into()),
            }
            let mut optimizer = self.init().map_err(|error| error.to_string())?;
            let trainable = prepared(&mut optimizer, module)?;
            optimizer.restore(&trainable, &mut stored)?;
            refuse_extra(&stored).map(|()| optimizer)
        };
        restore().map_err(invalid(path.as_ref()))
    }
}

/// The module's trainable weights, for which the optimizer then has moments. The error is the reason alone.
fn prepared(optimizer: &mut ClippedAdamW, module: &impl Module) -> Result<Vec<Trainable>, String> {
    let trainable = weights::trainable(module);
    if trainable.is_empty() {
        return Err("the module has no trainable parameter on an autodiff device".into());
    }
    if let Some(weight) = trainable.iter().find(|weight| weight.leaf.dtype() == DType::F64) {
        return Err(format!("`{}` is f64, and the file holds f32", weight.name));
    }
    let checked =
        ties::check("ClippedAdamW", module, &trainable).and_then(|()| optimizer.prepare(&trainable));
    checked.map(|()| trainable).map_err(|error| error.to_string())
}
