use burn::tensor::{DType, Device, Int, Shape, Tensor};

use super::weights::{AnyRank, with_rank};
use crate::{Documents, Error};

/// All that a [`Task`](super::Task)'s stages know of a batch: named tensors, documents and a key.
///
/// A replayed graph reads each batch's tensors. It fixes all else, so another shape or another key ends the
/// replay. So do other documents, unless the task [allows empty ones](super::Task::allows_empty_documents).
#[derive(Clone, Debug)]
pub struct Inputs {
    /// Without autodiff. There is at least one.
    pub(super) tensors: Vec<(&'static str, Input)>,
    pub(super) documents: Option<Documents>,
    #[cfg_attr(not(feature = "gpu"), expect(dead_code, reason = "only a GPU replays"))]
    pub(super) fullest_row: usize,
    pub(super) key: Vec<u64>,
    pub(super) carry: Carry,
}

/// One tensor of [`Inputs`], of any rank. A float or an integer [`Tensor`] converts into it.
#[derive(Clone, Debug)]
pub struct Input(pub(super) Values);

#[derive(Clone, Debug)]
pub(super) enum Values {
    Float(AnyRank),
    Int(Tensor<1, Int>),
}

impl<const D: usize> From<Tensor<D>> for Input {
    fn from(tensor: Tensor<D>) -> Self {
        Self(Values::Float(with_rank(tensor.without_autodiff())))
    }
}

impl<const D: usize> From<Tensor<D, Int>> for Input {
    fn from(tensor: Tensor<D, Int>) -> Self {
        Self(Values::Int(Tensor::from_dispatch(tensor.without_autodiff().into_dispatch())))
    }
}

impl Input {
    pub(super) fn describe(&self) -> (Shape, DType, Device) {
        match &self.0 {
            Values::Float(tensor) => (tensor.shape(), tensor.dtype(), tensor.device()),
            Values::Int(tensor) => (tensor.shape(), tensor.dtype(), tensor.device()),
        }
    }
}

/// What a batch takes from the step before, and leaves to the next.
#[derive(Clone, Debug)]
pub(super) enum Carry {
    Nothing,
    /// A state for each sequence, and whether the batch starts from those of the step before.
    Sequences(bool),
    /// A state for each row, and whether each starts from that of the step before.
    Rows(Vec<bool>),
}

impl Inputs {
    /// Starts with a float or integer tensor, whose first axis counts the batch's rows.
    pub fn new(name: &'static str, tensor: impl Into<Input>) -> Self {
        let tensors = vec![(name, tensor.into())];
        Self { tensors, documents: None, fullest_row: 0, key: Vec::new(), carry: Carry::Nothing }
    }

    /// Adds or replaces a float or integer tensor.
    pub fn with(mut self, name: &'static str, tensor: impl Into<Input>) -> Self {
        match self.tensors.iter_mut().find(|(own, _)| *own == name) {
            Some((_, old)) => *old = tensor.into(),
            None => self.tensors.push((name, tensor.into())),
        }
        self
    }

    /// Makes each of these documents a sequence. Otherwise each row is one.
    pub fn with_documents<'a>(self, documents: impl Into<Option<&'a Documents>>) -> Self {
        Self { documents: documents.into().cloned(), ..self }
    }

    /// Says that a row of some later batch may have this many documents. A graph then has room for one such row from
    /// the start, and need not be recorded again. It changes no result.
    pub fn with_fullest_row(self, documents: usize) -> Self {
        Self { fullest_row: documents, ..self }
    }

    /// Values on the host that the stages depend on, such as a mode or the bits of a scalar.
    pub fn with_key(self, key: impl Into<Vec<u64>>) -> Self {
        Self { key: key.into(), ..self }
    }

    /// Keeps the layers' final states for the next step, and says whether each sequence goes on from those of the
    /// step before. Without this, no state is kept.
    pub fn continuing(self, continues: bool) -> Self {
        Self { carry: Carry::Sequences(continues), ..self }
    }

    /// Carries the state by row, as [`Batch::continuing_rows`](super::Batch::continuing_rows) does.
    pub fn continuing_rows(self, continues: &[bool]) -> Self {
        Self { carry: Carry::Rows(continues.into()), ..self }
    }

    /// A float tensor with `D` axes.
    pub fn float<const D: usize>(&self, name: &str) -> Result<Tensor<D>, Error> {
        match self.find(name, D) {
            Some(Values::Float(tensor)) => Ok(with_rank(tensor.clone())),
            _ => Err(self.lack(name, "float", D)),
        }
    }

    /// An integer tensor with `D` axes.
    pub fn int<const D: usize>(&self, name: &str) -> Result<Tensor<D, Int>, Error> {
        match self.find(name, D) {
            Some(Values::Int(tensor)) => Ok(Tensor::from_dispatch(tensor.clone().into_dispatch())),
            _ => Err(self.lack(name, "integer", D)),
        }
    }

    /// See [`with_documents`](Self::with_documents).
    pub fn documents(&self) -> Option<&Documents> {
        self.documents.as_ref()
    }

    /// See [`with_key`](Self::with_key).
    pub fn key(&self) -> &[u64] {
        &self.key
    }

    /// The number of rows, as `[1]`: the [`count`](super::Task::count) of a loss that is a mean over them.
    pub fn count_rows(&self) -> Tensor<1> {
        Tensor::full([1], self.rows() as f32, (&self.device(), DType::F32))
    }

    /// The documents or, without any, the rows of the first tensor, if that has an axis of time.
    #[cfg(feature = "gpu")]
    pub(super) fn sequences(&self) -> Option<crate::ops::Sequences> {
        match (&self.documents, &self.tensors[0].1.describe().0[..]) {
            (Some(documents), _) => Some(documents.sequences().clone()),
            (None, &[batch, time, ..]) => Some(crate::ops::Sequences::rows(batch, time)),
            (None, _) => None,
        }
    }

    pub(super) fn keeps_state(&self) -> bool {
        !matches!(self.carry, Carry::Nothing)
    }

    pub(super) fn rows(&self) -> usize {
        self.tensors[0].1.describe().0[0]
    }

    pub(super) fn device(&self) -> Device {
        self.tensors[0].1.describe().2
    }

    pub(super) fn check(&self, context: &'static str) -> Result<(), Error> {
        let rows = self.rows();
        match (&self.carry, self.documents.as_ref().map(Documents::dims)) {
            (Carry::Rows(flags), _) if flags.len() != rows => {
                let found = format!("has {} flags", flags.len());
                Err(Error::invalid(context, "continuing_rows", found, format!("{rows}, one for each row")))
            }
            (Carry::Rows(_), Some(dims)) if dims[0] != rows => {
                Err(Error::invalid(context, "documents", format!("covers {dims:?}"), format!("{rows} rows")))
            }
            _ => Ok(()),
        }
    }

    fn find(&self, name: &str, rank: usize) -> Option<&Values> {
        let (_, input) = self.tensors.iter().find(|(own, _)| *own == name)?;
        (input.describe().0.num_dims() == rank).then_some(&input.0)
    }

    fn lack(&self, name: &str, kind: &str, rank: usize) -> Error {
        let found = self.tensors.iter().map(|(name, input)| {
            let (shape, dtype, _) = input.describe();
            format!("`{name}` ({dtype:?}, {:?})", shape.to_vec())
        });
        let found = format!("has {}", Vec::from_iter(found).join(", "));
        Error::invalid("Task", "inputs", found, format!("the {kind} tensor `{name}` with {rank} axes"))
    }
}
