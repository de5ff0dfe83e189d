use burn::tensor::{Device, Int, Tensor, TensorData};

use super::{Inputs, inputs::Carry, loss::check_targets};
use crate::{Documents, Error, data::Rows, models::ids};

/// The tokens of one [`Trainer`](super::Trainer) step, or of a part of one.
#[derive(Clone, Debug)]
pub struct Batch {
    inputs: Tensor<2, Int>,
    targets: Tensor<2, Int>,
    documents: Option<Documents>,
    carry: Carry,
}

impl Batch {
    /// `[batch, time]` tokens, and the token that follows each. A negative target is ignored.
    pub fn new(inputs: Tensor<2, Int>, targets: Tensor<2, Int>) -> Self {
        Self { inputs, targets, documents: None, carry: Carry::Sequences(false) }
    }

    /// Uploads a [`Loader`](crate::data::Loader)'s rows, with their documents and their carried state.
    pub fn from_rows(rows: &Rows, device: &Device) -> Self {
        let upload = |ids: &[i32]| Tensor::from_data(TensorData::new(ids.to_vec(), rows.dims()), device);
        let batch = Self::new(upload(rows.inputs()), upload(rows.targets()));
        batch.with_documents(rows.documents()).continuing_rows(rows.continues())
    }

    /// Makes each of these documents a sequence. Otherwise each row is one. Targets at padding are ignored.
    pub fn with_documents<'a>(self, documents: impl Into<Option<&'a Documents>>) -> Self {
        Self { documents: documents.into().cloned(), ..self }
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
        Inputs { carry: self.carry.clone(), ..inputs }
    }
}
