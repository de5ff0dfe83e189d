//! The files of `torch.save`: a zip archive with a pickle, and an entry for each tensor's bytes.
//!
//! `pytorch-reader` parses a pickle as data. It knows the few calls that rebuild a tensor, and has
//! no means to make any other.

use std::{
    collections::BTreeMap,
    fs::{self, File},
    io::{self, BufWriter, Write},
    path::Path,
    rc::Rc,
};

use pytorch_reader::{DType, PickleValue, PytorchReader};
use zip::{CompressionMethod, ZipWriter, write::SimpleFileOptions};

use super::{Contents, Float, Place, Stored, fault};

/// PyTorch's, which lets it map the file.
const ALIGNMENT: u16 = 64;
/// How often a file may repeat its values. An encoder and a decoder that share their head do so four times.
const MAX_TIES: u64 = 8;

pub(super) fn open(path: &Path) -> io::Result<BTreeMap<String, Stored>> {
    let damaged = |error| fault(format!("is damaged, cut short or not a PyTorch file of weights: {error}"));
    // The reader would pass over such an object in silence.
    if let Some(object) = foreign_object(&PytorchReader::read_pickle_data(path, None).map_err(damaged)?) {
        return Err(fault(format!("holds a Python object, `{object:.100}`, and no code is run to make one")));
    }
    let tensors = PytorchReader::new(path).map_err(damaged)?.into_tensors();

    // Views can claim any size over a few bytes. In a model, only tied weights repeat.
    let claimed = tensors.values().fold(0, |sum: u64, tensor| sum.saturating_add(tensor.byte_len() as u64));
    let held = fs::metadata(path)?.len();
    if claimed / MAX_TIES > held {
        return Err(fault(format!("claims {claimed} bytes of tensors, but has only {held}")));
    }

    let path = Rc::<Path>::from(path);
    let stored = |(name, tensor): (String, pytorch_reader::Tensor)| {
        let dtype = match tensor.dtype() {
            DType::F32 => Ok(Float::F32),
            DType::BF16 => Ok(Float::Bf16),
            DType::F16 => Ok(Float::F16),
            other => Err(format!("{other:?}")),
        };
        let (path, shape) = (path.clone(), tensor.shape().into());
        (name.clone(), Stored { path, name, shape, dtype, place: Place::Pickled(tensor) })
    };
    Ok(tensors.into_iter().map(stored).collect())
}

/// The type of something that is neither a tensor nor plain data.
fn foreign_object(value: &PickleValue) -> Option<&str> {
    match value {
        PickleValue::Unsupported(name) if name != "torch.Tensor" => Some(name),
        PickleValue::List(items) => items.iter().find_map(foreign_object),
        PickleValue::Dict(entries) => entries.values().filter_map(foreign_object).min(),
        _ => None,
    }
}

pub(in crate::checkpoints) fn write(contents: &Contents, file: &mut File) -> io::Result<()> {
    let options = SimpleFileOptions::DEFAULT.compression_method(CompressionMethod::Stored);
    let mut archive = ZipWriter::new(BufWriter::new(file));
    for (name, bytes) in [("data.pkl", &pickle(contents)[..]), ("byteorder", b"little"), ("version", b"3\n")]
    {
        archive.start_file(format!("archive/{name}"), options)?;
        archive.write_all(bytes)?;
    }
    for (key, name) in contents.shapes.keys().enumerate() {
        let is_large = contents.byte_count(name) >= u32::MAX as usize;
        archive.start_file(
            format!("archive/data/{key}"),
            options.with_alignment(ALIGNMENT).large_file(is_large),
        )?;
        contents.write(name, &mut archive)?;
    }
    archive.finish()?.flush()
}

/// A dictionary whose values are each
/// `_rebuild_tensor_v2(storage, offset, shape, strides, requires_grad, hooks)`.
fn pickle(contents: &Contents) -> Vec<u8> {
    let mut pickle = Pickle(vec![PROTOCOL, 2, EMPTY_DICT, MARK]);
    for (key, (name, shape)) in contents.shapes.iter().enumerate() {
        let strides = (1..=shape.len()).map(|axis| shape[axis..].iter().product());
        let storage_class = match (contents.dtype)(name) {
            Float::F32 => "FloatStorage",
            Float::Bf16 => "BFloat16Storage",
            Float::F16 => "HalfStorage",
        };
        pickle.text(name).global("torch._utils", "_rebuild_tensor_v2").ops(&[MARK, MARK]);
        pickle.text("storage").global("torch", storage_class).text(&key.to_string()).text("cpu");
        pickle.number(shape.iter().product()).ops(&[TUPLE, PERSISTENT_ID]);
        pickle.number(0).numbers(shape.iter().copied()).numbers(strides).ops(&[FALSE]);
        pickle.global("collections", "OrderedDict").ops(&[EMPTY_TUPLE, CALL, TUPLE, CALL]);
    }
    pickle.ops(&[SET_ITEMS, STOP]);
    pickle.0
}

// The opcodes of pickle's protocol 2.
const PROTOCOL: u8 = 0x80;
const MARK: u8 = b'(';
const TUPLE: u8 = b't';
const EMPTY_TUPLE: u8 = b')';
const EMPTY_DICT: u8 = b'}';
const SET_ITEMS: u8 = b'u';
const FALSE: u8 = 0x89;
const LONG: u8 = 0x8a;
const TEXT: u8 = b'X';
const GLOBAL: u8 = b'c';
const CALL: u8 = b'R';
const PERSISTENT_ID: u8 = b'Q';
const STOP: u8 = b'.';

struct Pickle(Vec<u8>);

impl Pickle {
    fn ops(&mut self, bytes: &[u8]) -> &mut Self {
        self.0.extend(bytes);
        self
    }

    fn text(&mut self, text: &str) -> &mut Self {
        self.ops(&[TEXT]).ops(&(text.len() as u32).to_le_bytes()).ops(text.as_bytes())
    }

    fn global(&mut self, module: &str, name: &str) -> &mut Self {
        self.ops(&[GLOBAL]).ops(format!("{module}\n{name}\n").as_bytes())
    }

    /// In the form that Python itself picks, which is the only one that some small readers know.
    fn number(&mut self, number: usize) -> &mut Self {
        let bytes = (number as u64).to_le_bytes();
        match number {
            ..=0xff => self.ops(b"K").ops(&bytes[..1]),
            0x100..=0xffff => self.ops(b"M").ops(&bytes[..2]),
            0x1_0000..=0x7fff_ffff => self.ops(b"J").ops(&bytes[..4]),
            _ => self.ops(&[LONG, 8]).ops(&bytes),
        }
    }

    fn numbers(&mut self, numbers: impl Iterator<Item = usize>) -> &mut Self {
        numbers.fold(self.ops(&[MARK]), Self::number).ops(&[TUPLE])
    }
}
