pub(super) mod carry;
pub(super) mod target;
mod tokens;

use std::{
    collections::BTreeMap,
    fs,
    path::{Path, PathBuf},
};

use burn::tensor::DType;
use serde_json::Value;
use strum::IntoEnumIterator;

use super::{
    CONFIG_FILE, CheckpointError, Format, START_STATES_FILE, WEIGHTS_FILE,
    files::{self, Contents, Float, Shapes},
    formats::{self, rwkv7_pth},
    invalid, json,
    layout::Layout,
    open::PYTORCH_FILE,
    start_states,
    weights::{EMBEDDING, HEAD, Parameters},
};
use crate::{
    durable::write_whole,
    hub::{PTH_EXTENSIONS, has_extension},
    models::{LanguageModel, LanguageModelConfig},
};

/// Writes a model in a published [`Format`], for other tools to load.
///
/// ```
/// use burn::tensor::{DType, Device};
/// use burn_recurrent::{
///     checkpoints::{Export, Format},
///     models::{Architecture, LanguageModelConfig},
/// };
///
/// # let folder = tempfile::tempdir()?;
/// # let folder = folder.path();
/// let model = LanguageModelConfig::preset(Architecture::Rwkv7, 256, 64, 1).init(&Device::flex());
/// assert_eq!(Export::new().write(&model, folder.join("for-transformers"))?, Format::Rwkv7);
/// Export::new().with_dtype(DType::BF16).write(&model, folder.join("for-rwkv.pth"))?;
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone, Debug, Default)]
pub struct Export {
    format: Option<Format>,
    dtype: Option<DType>,
    /// Of the sidecar files.
    source: Option<PathBuf>,
    tokenizer: Option<PathBuf>,
    is_for_llama_cpp: bool,
}

impl Export {
    /// In f32, without a tokenizer.
    pub fn new() -> Self {
        Self::default()
    }

    /// Insists on a format. Otherwise a target that ends in `.pth` takes [`Format::Rwkv7Pth`], and a
    /// folder takes the first format that can hold the model.
    pub fn with_format(self, format: impl Into<Option<Format>>) -> Self {
        Self { format: format.into(), ..self }
    }

    /// Stores the weights as `F32`, `BF16` or `F16`.
    pub fn with_dtype(self, dtype: DType) -> Self {
        Self { dtype: Some(dtype), ..self }
    }

    /// Takes the tokenizer, the chat template and the end tokens from a source of
    /// [`load`](super::load), as far as it has them. A lone `.pth` has no room for them.
    pub fn with_tokenizer_of(self, source: impl Into<PathBuf>) -> Self {
        Self { source: Some(source.into()), ..self }
    }

    /// Names the tokenizer, as for `Tokenizer::open`, of a model whose [source](Self::with_tokenizer_of) has
    /// none. One that differs from the source's own is refused.
    pub fn with_tokenizer(self, name: impl Into<Option<PathBuf>>) -> Self {
        Self { tokenizer: name.into(), ..self }
    }

    /// States an added start token in the way that llama.cpp's converter needs. transformers then leaves it out, so
    /// make a separate export for that.
    pub fn for_llama_cpp(self, is_for_llama_cpp: bool) -> Self {
        Self { is_for_llama_cpp, ..self }
    }

    /// Writes `target`, which is a new or empty folder, or a new `.pth` file. The model appears whole or
    /// not at all, and what an interrupted export left there is removed. Returns the format.
    ///
    /// A model that the format cannot describe exactly is refused.
    pub fn write(&self, model: &LanguageModel, target: impl AsRef<Path>) -> Result<Format, CheckpointError> {
        let (target, parameters) = (target.as_ref(), Parameters::of(model));
        let is_file = has_extension(target, &PTH_EXTENSIONS);
        if is_file {
            target::check_file_name(target)?;
        }
        if is_file && !model.tuned_states().is_empty() {
            return Err(invalid(target)(
                "has no room for the model's start states: export to a folder".into(),
            ));
        }
        let dtype = self.dtype().map_err(invalid(target))?;
        let plan = self.plan(model.config(), &parameters.shapes, is_file).map_err(invalid(target))?;
        let values = &|name: &str| plan.values(&parameters, name);
        let contents = Contents { shapes: plan.shapes.clone(), dtype: &|_| dtype, values };
        if is_file {
            target::write_file(target, |file| files::pth::write(&contents, file))?;
        } else {
            target::write_folder(target, plan.weights_file(), |folder| {
                start_states::save(model, folder)?;
                self.fill_folder(&plan, &contents, folder, target)
            })?;
        }
        if !model.tuned_states().is_empty() {
            log::warn!(
                "{}: the tuned start states are in {START_STATES_FILE}, which other tools read only if told to",
                target.display()
            );
        }
        Ok(plan.format)
    }

    fn dtype(&self) -> Result<Float, String> {
        match self.dtype {
            None | Some(DType::F32) => Ok(Float::F32),
            Some(DType::BF16) => Ok(Float::Bf16),
            Some(DType::F16) => Ok(Float::F16),
            Some(other) => {
                Err(format!("cannot hold weights in {}, but only in f32, bf16 or f16", other.name()))
            }
        }
    }

    fn plan(&self, config: &LanguageModelConfig, shapes: &Shapes, is_file: bool) -> Result<Plan, String> {
        let fitting = Format::iter().find_map(|format| Plan::new(format, config, shapes).ok());
        let format = match (self.format, is_file) {
            (None | Some(Format::Rwkv7Pth), true) => Format::Rwkv7Pth,
            (Some(format), true) => return Err(format!("is named as a file, but {format} is a folder")),
            (Some(format), false) => format,
            (None, false) => fitting.as_ref().map_or(Format::nearest(config), |plan| plan.format),
        };
        Plan::new(format, config, shapes).map_err(|reason| {
            let advice =
                fitting.map_or("nor can any other".into(), |plan| format!("the format {} can", plan.format));
            format!("the format {format} cannot hold this model ({advice}): {reason}")
        })
    }

    /// Errors in the weights name `target`, which the folder will become.
    fn fill_folder(
        &self,
        plan: &Plan,
        contents: &Contents,
        folder: &Path,
        target: &Path,
    ) -> Result<(), CheckpointError> {
        let carried = carry::carry(self.source.as_deref(), self.tokenizer.as_deref(), folder)?;
        if self.is_for_llama_cpp {
            tokens::adapt_to_llama_cpp(folder)?;
        }
        if let Some(Value::Object(mut config)) = plan.config.clone() {
            // mamba-ssm refuses a setting that it does not know.
            if plan.format != Format::MambaSsm {
                config.extend(carried);
                config.insert("dtype".into(), self.dtype().map_err(invalid(target))?.torch_name().into());
            }
            write_whole(&folder.join(CONFIG_FILE), json::pretty(&config.into()).as_bytes())?;
        }
        let write = || {
            let name = plan.weights_file();
            let mut file = fs::File::create_new(folder.join(name))?;
            match name {
                WEIGHTS_FILE => files::safetensors::write(contents, &mut file)?,
                _ => files::pth::write(contents, &mut file)?,
            }
            file.sync_all()
        };
        write().map_err(files::failed(target))
    }
}

/// What a format's files hold for one model.
struct Plan {
    format: Format,
    config: Option<Value>,
    shapes: Shapes,
    /// With the name of each one's parameter.
    layouts: Vec<(String, Layout)>,
    /// The indices of the layouts that have a part in each tensor.
    sharers: BTreeMap<String, Vec<usize>>,
}

impl Plan {
    /// The model fits if loading the result would give it back.
    fn new(format: Format, model: &LanguageModelConfig, parameters: &Shapes) -> Result<Self, String> {
        let mut model = model.clone();
        let copies_head =
            model.tied_head && matches!(format, Format::MambaSsm | Format::Rwkv7Pth | Format::NemotronH);
        // mamba-ssm stores a tied head too. A `.pth` and transformers' Nemotron-H cannot tie theirs.
        model.tied_head &= !copies_head || format == Format::MambaSsm;
        let (config, names) = (format.write_config(&model)?, format.names(|_| false));
        let layout = |(name, dims): (&String, &Vec<usize>)| (name.clone(), names.layout(&model, name, dims));
        let mut layouts = Vec::from_iter(parameters.iter().map(layout));
        if copies_head {
            let head = names.layout(&model, HEAD, &[model.width, model.vocabulary]);
            layouts.push((EMBEDDING.into(), Layout { is_transposed: false, ..head }));
        }

        let (mut shapes, mut sharers) = (Shapes::new(), BTreeMap::<_, Vec<_>>::new());
        for (index, (_, layout)) in layouts.iter().enumerate() {
            for part in &layout.parts {
                shapes.insert(part.name.clone(), part.shape.clone());
                sharers.entry(part.name.clone()).or_default().push(index);
            }
        }
        let read_back = match &config {
            Some(config) => formats::read_config(config.clone())?.1,
            None => {
                shapes.extend(rwkv7_pth::unused_shapes(&model));
                rwkv7_pth::read(&shapes)?
            }
        };
        formats::check_same_function(&model, &read_back)?;
        Ok(Self { format, config, shapes, layouts, sharers })
    }

    fn weights_file(&self) -> &'static str {
        match self.format {
            Format::Rwkv7Pth => "model.pth",
            Format::MambaSsm => PYTORCH_FILE,
            _ => WEIGHTS_FILE,
        }
    }

    fn values(&self, parameters: &Parameters, tensor: &str) -> Vec<f32> {
        let Some(sharers) = self.sharers.get(tensor) else {
            return vec![0.0; self.shapes[tensor].iter().product()];
        };
        let mut values = Vec::new();
        for (name, layout) in sharers.iter().map(|&index| &self.layouts[index]) {
            layout.scatter(parameters.values(name), &parameters.shapes[name], tensor, &mut values);
        }
        values
    }
}
