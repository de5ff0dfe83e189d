//! What a generator keeps for each sequence that goes on.

use std::collections::BTreeSet;

use rand::rngs::StdRng;

use crate::{Error, models::ModelState};

#[derive(Debug)]
pub(super) struct Sequence {
    /// The place of its prompt.
    pub index: usize,
    pub random: StdRng,
    /// Its tokens so far, with its prompt's. Only a repetition penalty needs them.
    pub seen: Option<BTreeSet<u32>>,
    /// Its row of the state, and the token that the state has yet to read.
    pub row: usize,
    pub last_token: u32,
}

/// Drops the rows of finished sequences from the state, and moves the `live` ones up. Also returns their last tokens.
pub(super) fn compact(live: &mut [Sequence], state: ModelState) -> Result<(Vec<u32>, ModelState), Error> {
    let (rows, tokens): (Vec<_>, Vec<_>) = live.iter().map(|live| (live.row, live.last_token)).unzip();
    live.iter_mut().enumerate().for_each(|(row, live)| live.row = row);
    let has_finished_rows = state.sequences().is_some_and(|count| count > rows.len());
    Ok((tokens, if has_finished_rows { state.select(&rows)? } else { state }))
}
