//! Files of tensors, whatever model they hold. Opening one reads only its table of contents, and
//! values come and go a run at a time.

mod float;
pub(super) mod pth;
pub(super) mod safetensors;
pub(super) mod shards;

use std::{
    collections::BTreeMap,
    fs::File,
    io::{self, Cursor, Read, Write},
    path::{Path, PathBuf},
    rc::Rc,
};

use burn::tensor::TensorData;
pub(super) use float::{Float, Value};

use super::{CheckpointError, invalid, io_error};
use crate::{
    durable::Staged,
    hub::{has_extension, refuse_lfs_pointer},
};

/// The most values that are converted at once.
const RUN: usize = 1 << 16;

pub(super) type Shapes = BTreeMap<String, Vec<usize>>;

/// The tensors of a file, or of all the shards of an index.
pub(super) struct Tensors {
    pub path: PathBuf,
    pub entries: BTreeMap<String, Stored>,
}

impl Tensors {
    /// Opens a safetensors file, or one of PyTorch's.
    pub fn open(path: &Path) -> Result<Self, CheckpointError> {
        let (file, mut start) = (File::open(path).map_err(io_error(path))?, Vec::new());
        (&file).take(64).read_to_end(&mut start).map_err(io_error(path))?;
        refuse_lfs_pointer(&start).map_err(invalid(path))?;
        let entries = match start.get(8) == Some(&b'{') || has_extension(path, &["safetensors"]) {
            true => safetensors::open(path, file),
            false => pth::open(path),
        };
        Ok(Self { path: path.into(), entries: entries.map_err(failed(path))? })
    }

    pub fn shapes(&self) -> Shapes {
        self.entries.iter().map(|(name, stored)| (name.clone(), stored.shape.clone())).collect()
    }
}

/// A tensor that has not been read. Its file is long enough to hold it.
pub(super) struct Stored {
    pub path: Rc<Path>,
    name: String,
    pub shape: Vec<usize>,
    /// The error is the name of another dtype.
    dtype: Result<Float, String>,
    place: Place,
}

enum Place {
    Span(safetensors::Span),
    Pickled(pytorch_reader::Tensor),
}

impl Stored {
    pub fn dtype(&self) -> Result<Float, CheckpointError> {
        let refuse = |dtype| format!("`{}` is {dtype}, but needs to be F32, BF16 or F16", self.name);
        self.dtype.clone().map_err(|dtype| invalid(&self.path)(refuse(dtype)))
    }

    /// Shows `visit` the values in order, a run at a time, with the index of each run's first.
    pub fn read(&self, mut visit: impl FnMut(usize, &[f32])) -> Result<(), CheckpointError> {
        let (dtype, count) = (self.dtype()?, self.shape.iter().product::<usize>());
        let mut reader: Box<dyn Read> = match &self.place {
            Place::Span(span) => Box::new(span.clone()),
            Place::Pickled(tensor) => Box::new(Cursor::new(tensor.read().map_err(failed(&self.path))?)),
        };
        let (mut bytes, mut values) = (Vec::new(), Vec::new());
        for start in (0..count).step_by(RUN) {
            bytes.resize(RUN.min(count - start) * dtype.size(), 0);
            reader.read_exact(&mut bytes).map_err(failed(&self.path))?;
            dtype.decode(&bytes, &mut values);
            if !are_finite(&values) {
                return Err(invalid(&self.path)(format!("`{}` holds a NaN or an infinity", self.name)));
            }
            visit(start, &values);
        }
        Ok(())
    }
}

/// What a file is to hold. Each tensor's values are asked for when their turn comes.
pub(super) struct Contents<'a> {
    pub shapes: Shapes,
    pub dtype: &'a dyn Fn(&str) -> Float,
    pub values: &'a dyn Fn(&str) -> Vec<f32>,
}

impl<'a> Contents<'a> {
    pub fn in_f32(shapes: Shapes, values: &'a dyn Fn(&str) -> Vec<f32>) -> Self {
        Self { shapes, dtype: &|_| Float::F32, values }
    }

    fn byte_count(&self, name: &str) -> usize {
        self.shapes[name].iter().product::<usize>() * (self.dtype)(name).size()
    }

    fn write(&self, name: &str, out: &mut impl Write) -> io::Result<()> {
        let (values, mut bytes, mut rounded) = ((self.values)(name), Vec::new(), Vec::new());
        let dtype = (self.dtype)(name);
        assert_eq!(values.len() * dtype.size(), self.byte_count(name), "the size of {name}");
        for run in values.chunks(RUN) {
            dtype.encode(run, &mut bytes);
            dtype.decode(&bytes, &mut rounded);
            if !are_finite(&rounded) {
                let cause = match are_finite(run) {
                    true => format!("a value too large for {}", dtype.torch_name()),
                    false => "a NaN or an infinity".into(),
                };
                return Err(fault(format!("was not written, since `{name}` holds {cause}")));
            }
            out.write_all(&bytes)?;
        }
        Ok(())
    }
}

/// Shows `visit` a tensor's values in f32, a run at a time. Burn's own conversion would copy all, one value at a time.
pub(crate) fn visit_in_f32(data: TensorData, mut visit: impl FnMut(&[f32])) {
    let float = Float::holding(data.dtype());
    let (data, mut values) = (data.convert_dtype(float.dtype()), Vec::new());
    for bytes in data.as_bytes().chunks(RUN * float.size()) {
        float.decode(bytes, &mut values);
        visit(&values);
    }
}

/// The tensors of a safetensors file or one of PyTorch's, such as a `state_dict`, under their own
/// names and in their own shapes. No code in the file is run.
///
/// Those in f32, bf16 and f16 become f32, and must be finite. Those of integers or booleans, such as a
/// batch norm's count, are left out with a line in the log. Any other dtype is an error.
pub fn read_tensors(path: impl AsRef<Path>) -> Result<BTreeMap<String, TensorData>, CheckpointError> {
    let Tensors { path, mut entries } = Tensors::open(path.as_ref())?;
    let is_integer = |dtype: &String| dtype.starts_with(['I', 'U']) || dtype.eq_ignore_ascii_case("bool");
    for (name, _) in entries.extract_if(.., |_, stored| stored.dtype.as_ref().is_err_and(is_integer)) {
        log::info!("{}: `{name}` is left out, as it holds no floats", path.display());
    }
    let read = |(name, stored): (String, Stored)| {
        let mut values = Vec::with_capacity(stored.shape.iter().product());
        stored.read(|_, run| values.extend(run))?;
        Ok((name, TensorData::new::<f32, _>(values, stored.shape)))
    };
    entries.into_iter().map(read).collect()
}

/// Makes or replaces a file that `torch.load` reads as a dictionary of f32 tensors.
pub(crate) fn write_pth(path: &Path, tensors: &BTreeMap<String, TensorData>) -> Result<(), CheckpointError> {
    let shapes = tensors.iter().map(|(name, data)| (name.clone(), data.shape().to_vec())).collect();
    let values = |name: &str| tensors[name].iter().collect();
    let contents = Contents::in_f32(shapes, &values);
    Ok(stage(path, |file| pth::write(&contents, file))?.commit()?)
}

/// Writes f32 tensors with a checksum, as a file that appears whole or not at all.
pub(crate) fn write_safetensors(
    path: &Path,
    tensors: &BTreeMap<String, TensorData>,
) -> Result<(), CheckpointError> {
    let shapes = tensors.iter().map(|(name, data)| (name.clone(), data.shape().to_vec())).collect();
    let values = |name: &str| tensors[name].iter().collect();
    let contents = Contents::in_f32(shapes, &values);
    Ok(stage(path, |file| safetensors::write_summed(&contents, file))?.commit()?)
}

/// Whether it is a file of tensors with one of this name.
pub(crate) fn has_tensor(path: &Path, name: &str) -> bool {
    Tensors::open(path).is_ok_and(|tensors| tensors.entries.contains_key(name))
}

/// Writes a file under a temporary name beside `path`.
pub(super) fn stage(
    path: &Path,
    write: impl FnOnce(&mut File) -> io::Result<()>,
) -> Result<Staged, CheckpointError> {
    let mut staged = Staged::new(path)?;
    write(staged.file()).map_err(failed(path))?;
    Ok(staged)
}

/// Tells a fault of the contents from one of the system.
pub(super) fn failed(path: &Path) -> impl FnOnce(io::Error) -> CheckpointError {
    move |error| match error.kind() {
        io::ErrorKind::InvalidData => invalid(path)(error.to_string()),
        io::ErrorKind::UnexpectedEof => invalid(path)(format!("is cut short: {error}")),
        _ => io_error(path)(error),
    }
}

fn fault(reason: String) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, reason)
}

/// Without an early exit, so that it vectorises.
fn are_finite(values: &[f32]) -> bool {
    values.iter().fold(true, |all, value| all & value.is_finite())
}
