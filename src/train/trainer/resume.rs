//! What a trainer remembers besides its weights, for a run's checkpoints.

use super::Trainer;
use crate::{
    Error,
    train::{
        Task,
        carried::Carried,
        stored::{Array, Stored, refuse_extra, take},
        weights::{self, Trainable, leaf, reshaped},
    },
};

/// Takes what [`Trainer::store_adapters`] gave. The error is the reason alone.
pub(crate) fn restore_adapters<M: Task>(model: M, mut stored: Stored) -> Result<M, String> {
    let mut fault = None;
    let model = weights::map_trainable(model, |name, _, old| match take(&mut stored, name, &old.shape()) {
        Ok(Array { shape, values }) => {
            let flat = Array { shape: vec![values.len()], values }.upload(&old.device().without_autodiff());
            leaf(reshaped(flat, shape.into()), &old.device())
        }
        Err(reason) => {
            fault.get_or_insert(reason);
            old
        }
    });
    fault.map_or_else(|| refuse_extra(&stored), Err).map(|()| model)
}

impl<M: Task> Trainer<M> {
    /// The weights without a copy, for reading before the next step.
    pub(crate) fn borrow_model(&self) -> &M {
        &self.model
    }

    /// All that learns under LoRA: its matrices, and any weights that are trained in full.
    pub(crate) fn store_adapters(&self) -> Result<Stored, Error> {
        let stored = |weight: Trainable| {
            let shape = weight.leaf.shape();
            let flat = Array::download(reshaped(weight.leaf.inner(), [shape.num_elements()].into()))?;
            Ok((weight.name, Array { shape: shape.to_vec(), ..flat }))
        };
        weights::trainable(&self.model).into_iter().map(stored).collect()
    }

    /// There must have been a step or a restore.
    pub(crate) fn store_optimizer(&self) -> Result<Stored, Error> {
        let mut stored = self.optimizer.store(&self.adam_weights())?;
        self.muon.iter().try_for_each(|muon| muon.store(&mut stored))?;
        Ok(stored)
    }

    /// The error is the reason alone, and leaves the trainer unfit for use.
    pub(crate) fn restore_optimizer(&mut self, mut stored: Stored) -> Result<(), String> {
        let weights = self.adam_weights();
        self.optimizer.prepare(&weights).map_err(|error| error.to_string())?;
        self.optimizer.restore(&weights, &mut stored)?;
        self.muon.iter_mut().try_for_each(|muon| muon.restore(&mut stored))?;
        refuse_extra(&stored)
    }

    /// Every rank must call this. The first gets the rows of all, in the order of the ranks.
    pub(crate) fn store_carried(&self) -> Result<Stored, Error> {
        let mut stored = self.carried.store(self.ranks)?;
        for array in stored.values_mut() {
            let row_values = array.values.len() / array.shape[0];
            self.ranks.gather(&mut array.values);
            array.shape[0] = array.values.len() / row_values;
        }
        Ok(stored)
    }

    /// Takes this rank's share of the rows, however many ranks stored them.
    pub(crate) fn restore_carried(&mut self, mut stored: Stored) -> Result<(), String> {
        for (name, array) in &mut stored {
            let rows =
                array.shape.first().filter(|&&rows| rows > 0 && rows.is_multiple_of(self.ranks.count()));
            let &rows =
                rows.ok_or(format!("`{name}` cannot be shared among {} ranks", self.ranks.count()))?;
            let (share, row_values) = (self.ranks.share(rows), array.values.len() / rows);
            array.values = array.values[share.start * row_values..share.end * row_values].to_vec();
            array.shape[0] = share.len();
        }
        let device = self.adam_weights()[0].leaf.device().without_autodiff();
        self.carried = Carried::restore(stored, self.model.layers(), &device)?;
        Ok(())
    }

    fn adam_weights(&self) -> Vec<Trainable> {
        let trainable = weights::trainable(&self.model);
        self.muon.as_ref().map(|muon| muon.others(&trainable)).unwrap_or(trainable)
    }
}
