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
    /// All that learns under LoRA: its matrices, and any weights that are trained in full.
    pub(crate) fn store_adapters(&self) -> Result<Stored, Error> {
        let stored = |weight: Trainable| {
            let shape = weight.leaf.shape();
            let flat = Array::download(weights::flat(weight.leaf.inner()))?;
            Ok((weight.name, Array { shape: shape.to_vec(), ..flat }))
        };
        weights::trainable(&self.model).into_iter().map(stored).collect()
    }

    /// This rank's shard. There must have been a step or a restore.
    pub(crate) fn store_optimizer(&self) -> Result<Stored, Error> {
        self.optimizers.store(&weights::trainable(&self.model))
    }

    /// Takes the shards of any number of ranks. An error, which `refusal` makes of its reason, leaves the trainer
    /// unfit for use.
    pub(crate) fn restore_optimizer<E>(
        &mut self,
        shards: impl Iterator<Item = Result<Stored, E>>,
        refusal: impl Fn(String) -> E,
    ) -> Result<(), E> {
        let trainable = weights::trainable(&self.model);
        self.optimizers
            .shard(self.ranks, &trainable, &self.first_stages)
            .map_err(|error| refusal(error.to_string()))?;
        self.optimizers.restore(&trainable, shards, refusal)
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
        let device = weights::trainable(&self.model)[0].leaf.device().without_autodiff();
        self.carried = Carried::restore(stored, self.model.layers(), &device)?;
        Ok(())
    }
}
