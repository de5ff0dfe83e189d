//! The state that passes from one step to the next.

mod stored;

use burn::tensor::{Bool, Tensor};

use super::{Inputs, inputs::Carry, stored::Array};
use crate::{Documents, Error, models::ModelState};

#[derive(Clone, Debug, Default)]
pub(super) struct Carried {
    /// For each batch of the last step that left one. A restored state is one for all of them.
    pub ends: Vec<ModelState>,
    /// Of that step. Unless it is finite, the states may be poisoned and fresh ones take their place.
    pub gradient_norm: Option<Tensor<1>>,
}

impl Carried {
    /// The state that the batch at `index` starts from.
    pub fn start(
        &self,
        context: &'static str,
        batches: &[Inputs],
        index: usize,
    ) -> Result<Option<ModelState>, Error> {
        let batch = &batches[index];
        let continues = match &batch.carry {
            Carry::Nothing => false,
            Carry::Sequences(continues) => *continues,
            Carry::Rows(flags) => flags.contains(&true),
        };
        if !continues || self.ends.is_empty() {
            return Ok(None);
        }
        // A stateless batch leaves nothing, so it has no place among the ends.
        let counts: Vec<_> = batches.iter().filter_map(sequences).collect();
        let index = batches[..index].iter().filter_map(sequences).count();
        let misfit = || {
            let left: Vec<_> = self.ends.iter().filter_map(ModelState::sequences).collect();
            let needed = format!("{left:?}, as the step before left");
            Err(Error::invalid(context, "batches", format!("continue {counts:?} sequences"), needed))
        };
        let has = |state: &ModelState, count: usize| state.sequences().is_none_or(|rows| rows == count);
        let end = match &self.ends[..] {
            ends if ends.len() == counts.len() => ends[index].clone(),
            [whole] if has(whole, counts.iter().sum()) => {
                let first: usize = counts[..index].iter().sum();
                whole.clone().select(&Vec::from_iter(first..first + counts[index]))?
            }
            _ => return misfit(),
        };
        match &batch.carry {
            _ if !has(&end, counts[index]) => misfit(),
            Carry::Rows(flags) => spread(self.cleaned(end)?, flags, batch.documents.as_ref()).map(Some),
            _ => self.cleaned(end).map(Some),
        }
    }

    /// A lone batch's end may be a graph's own buffer. This makes it outlive the next replay.
    pub fn secure(&mut self) {
        if let [end] = &mut self.ends[..] {
            *end = copied(end);
        }
    }

    fn cleaned(&self, end: ModelState) -> Result<ModelState, Error> {
        fn zeroed<const D: usize>(part: Tensor<D>, flag: &Tensor<1, Bool>) -> Tensor<D> {
            let flags = flag.clone().reshape([1; D]).expand(part.dims());
            part.mask_fill(flags, 0.0)
        }

        let (Some(norm), Some(rows)) = (&self.gradient_norm, end.sequences()) else { return Ok(end) };
        if end.has_cache() {
            // A cache's lengths are on the host, so only here does a step wait for the one before.
            let is_poisoned = !Array::download(norm.clone())?.values[0].is_finite();
            return end.reset(&vec![is_poisoned; rows]);
        }
        let is_poisoned = norm.clone().is_finite().bool_not();
        Ok(end.map(|block| block.map(|part| zeroed(part, &is_poisoned), |part| zeroed(part, &is_poisoned))))
    }
}

/// What the batch leaves of its `end` state. It `outlives` a replay of the graph only as a copy.
pub(super) fn kept(batch: &Inputs, end: &ModelState, outlives: bool) -> Option<ModelState> {
    let end = match (&batch.carry, &batch.documents) {
        (Carry::Nothing, _) => return None,
        (Carry::Rows(flags), Some(documents)) => {
            let homes = homes(documents);
            let lasts = (0..flags.len()).map(|row| homes.partition_point(|&home| home <= row) - 1);
            end.clone().select(&Vec::from_iter(lasts)).expect("the state has a row for each document")
        }
        _ => end.clone(),
    };
    Some(if outlives { copied(&end) } else { end })
}

fn copied(state: &ModelState) -> ModelState {
    state.clone().map(|block| block.map(|part| part * 1.0, |part| part * 1.0))
}

/// From a state for each row to one for each document.
fn spread(state: ModelState, continues: &[bool], documents: Option<&Documents>) -> Result<ModelState, Error> {
    let Some(homes) = documents.map(homes) else {
        return state.reset(&Vec::from_iter(continues.iter().map(|continues| !continues)));
    };
    let is_first = |document: usize| document == 0 || homes[document - 1] != homes[document];
    let is_fresh =
        Vec::from_iter((0..homes.len()).map(|document| !(is_first(document) && continues[homes[document]])));
    let blocks = state.blocks().iter().map(|block| {
        // Selecting first would copy a row's cache for each of its documents.
        let rows = homes.iter().zip(&is_fresh).map(|(&home, is_fresh)| (!is_fresh).then_some(home));
        let cache = block.cache().map(|cache| cache.clone().select(rows));
        Ok(block.clone().with_cache(None).select(&homes)?.reset(&is_fresh)?.with_cache(cache))
    });
    blocks.collect::<Result<_, _>>().map(ModelState::new)
}

/// The row of each document. Every row has at least one.
fn homes(documents: &Documents) -> Vec<usize> {
    let [rows, time] = documents.dims();
    documents.spans().map(|span| (span.start / time).min(rows - 1)).collect()
}

/// The rows of the state that the batch takes and leaves, if it has one.
fn sequences(batch: &Inputs) -> Option<usize> {
    match (&batch.carry, &batch.documents) {
        (Carry::Nothing, _) => None,
        (Carry::Sequences(_), Some(documents)) => Some(documents.count()),
        _ => Some(batch.rows()),
    }
}
