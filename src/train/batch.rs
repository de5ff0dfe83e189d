use burn::tensor::{Device, Int, Tensor, TensorData};

use super::{Inputs, inputs::Carry, loss::check_targets};
use crate::{Documents, Error, data::Rows, models::ids};

/// In the key of a batch's [`Inputs`], if it has [sparse targets](Batch::with_sparse_targets).
pub(super) const SPARSE_TARGETS: u64 = 1;

/// The tokens of one [`Trainer`](super::Trainer) step, or of a part of one.
#[derive(Clone, Debug)]
pub struct Batch {
    inputs: Tensor<2, Int>,
    targets: Tensor<2, Int>,
    documents: Option<Documents>,
    carry: Carry,
    fullest_row: usize,
    has_sparse_targets: bool,
}

impl Batch {
    /// `[batch, time]` tokens, and the token that follows each. A negative target is ignored.
    pub fn new(inputs: Tensor<2, Int>, targets: Tensor<2, Int>) -> Self {
        let carry = Carry::Sequences(false);
        Self { inputs, targets, documents: None, carry, fullest_row: 0, has_sparse_targets: false }
    }

    /// Uploads a [`Loader`](crate::data::Loader)'s rows, with their documents and their carried state. If it
    /// trains on answers, this also sets the [fullest row](Self::with_fullest_row) and [sparse targets](Self::with_sparse_targets).
    pub fn from_rows(rows: &Rows, device: &Device) -> Self {
        let upload = |ids: &[i32]| Tensor::from_data(TensorData::new(ids.to_vec(), rows.dims()), device);
        Self::new(upload(rows.inputs()), upload(rows.targets()))
            .with_documents(rows.documents())
            .continuing_rows(rows.continues())
            .with_fullest_row(rows.most_records().unwrap_or(0))
            .with_sparse_targets(rows.most_records().is_some())
    }

    /// Makes each of these documents a sequence. Otherwise each row is one. Targets at padding are ignored.
    pub fn with_documents<'a>(self, documents: impl Into<Option<&'a Documents>>) -> Self {
        Self { documents: documents.into().cloned(), ..self }
    }

    /// See [`Inputs::with_fullest_row`].
    pub fn with_fullest_row(self, documents: usize) -> Self {
        Self { fullest_row: documents, ..self }
    }

    /// See [`CrossEntropy::with_sparse_targets`](super::CrossEntropy::with_sparse_targets). A change ends a replay.
    pub fn with_sparse_targets(self, has_sparse_targets: bool) -> Self {
        Self { has_sparse_targets, ..self }
    }

    /// Whether each sequence goes on from the state in which the step before left it, or starts afresh.
    ///
    /// A step whose gradient was not finite leaves the state of a fresh start.
    pub fn continuing(self, continues: bool) -> Self {
        Self { carry: Carry::Sequences(continues), ..self }
    }

    /// Carries the state by row, for documents that differ from step to step. In a row whose flag is
    /// set, the first document goes on from the last one of the step before. All others start afresh.
    ///
    /// The batch before must have been given flags too.
    pub fn continuing_rows(self, continues: &[bool]) -> Self {
        Self { carry: Carry::Rows(continues.into()), ..self }
    }

    /// Starts afresh and leaves no state, which saves the memory and the checkpoint space for one.
    pub fn stateless(self) -> Self {
        Self { carry: Carry::Nothing, ..self }
    }

    pub(super) fn check(&self, context: &'static str) -> Result<(), Error> {
        let dims = self.inputs.dims();
        check_targets(context, &self.targets, dims, ("inputs", self.inputs.device()))?;
        self.documents.iter().find(|documents| documents.dims() != dims).map_or(Ok(()), |documents| {
            let found = format!("covers {:?}", documents.dims());
            Err(Error::invalid(context, "documents", found, format!("{dims:?}, as `inputs` does")))
        })
    }

    pub(super) fn to_inputs(&self) -> Inputs {
        let [tokens, targets] = [&self.inputs, &self.targets].map(|tokens| ids(tokens.clone()));
        let inputs = Inputs::new("tokens", tokens).with("targets", targets).with_documents(&self.documents);
        let key = Vec::from_iter(self.has_sparse_targets.then_some(SPARSE_TARGETS));
        Inputs { carry: self.carry.clone(), ..inputs.with_fullest_row(self.fullest_row).with_key(key) }
    }
}
