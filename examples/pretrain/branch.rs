//! What a branch takes over from its parent.

use std::num::NonZeroUsize;

use anyhow::{Context, Result, ensure};
use burn_recurrent::{
    run::{Parent, SavedRun},
    train::Decay,
};

use super::{
    command::Command,
    corpus::{Data, saved_parts},
    flags::{FLAGS_FILE, Flags},
};

/// The names of facts in a run's folder. The first two have a number for each source.
pub const ROW_SHARES: &str = "row_shares";
pub const SKIPPED_TOKENS: &str = "skipped_tokens";
pub const CARRY: &str = "carry";
/// By default a branch has one step for this many of its parent's.
const ANNEALING_PARTS: usize = 10;

/// The parent's flags fill in what the user's leave open, but for its schedule. The default one is an anneal: it
/// falls from the parent's last rate, with no warm-up.
pub fn flags(own: Flags, parent: &Parent) -> Result<Flags> {
    let path = parent.checkpoint().ancestors().nth(2).unwrap_or(parent.checkpoint()).join(FLAGS_FILE);
    ensure!(
        path.exists(),
        "the checkpoint is not in the folder of a run of `pretrain`, which has a {FLAGS_FILE}"
    );
    let mut inherited = Flags::read(&path).with_context(|| path.display().to_string())?;
    (inherited.steps, inherited.epochs, inherited.learning_rate, inherited.warm_up) =
        (None, None, None, None);
    (inherited.decay_steps, inherited.val_every, inherited.save_every) = (None, None, None);
    if own.data.is_some() || own.source.is_some() {
        (inherited.mix, inherited.exclude, inherited.text_field, inherited.messages_field) =
            (None, None, None, None);
        (inherited.prompt_field, inherited.answer_field) = (None, None);
    }
    let has_own_shape = own.schedule.is_some() || own.learning_rate.is_some() || own.warm_up.is_some();
    let mut flags = own.or(inherited);
    if flags.epochs.is_none() {
        flags.steps = flags.steps.or(NonZeroUsize::new(parent.step().div_ceil(ANNEALING_PARTS)));
    }
    if flags.learning_rate.is_none() {
        ensure!(parent.learning_rate() > 0.0, "its learning rate has fallen to 0: give a --learning-rate");
        (flags.learning_rate, flags.warm_up) = (Some(parent.learning_rate()), flags.warm_up.or(Some(0)));
    }
    // A wsd schedule would stay at the peak for most of the steps.
    if !has_own_shape && flags.decay_steps.is_none() {
        flags.schedule = Some(Decay::Cosine);
    }
    Ok(flags)
}

/// For each source, how far the run's ancestors have read it. `None` unless the run is a branch.
pub fn skipped_tokens(command: &Command, data: &Data) -> Option<Vec<u64>> {
    let Some(parent) = &command.parent else {
        let mut skipped = numbers(command.saved.as_ref()?, SKIPPED_TOKENS)?;
        // With other sources than it had, the resume will be refused.
        skipped.resize(data.parts.len(), 0.0);
        return Some(skipped.into_iter().map(|tokens| tokens as u64).collect());
    };
    let saved = parent.saved();
    let ([rows, context], carry) =
        (saved.dims(), saved.fact(CARRY).and_then(|carry| carry.as_u64()).unwrap_or(1));
    let tokens = (parent.step() as u64).next_multiple_of(carry.max(1)) as f64 * rows as f64 * context as f64;
    let number = |fact, index: usize| numbers(saved, fact)?.get(index).copied();
    let read = |index| {
        number(SKIPPED_TOKENS, index).unwrap_or(0.0)
            + (tokens * number(ROW_SHARES, index).unwrap_or(1.0)).ceil()
    };
    let place = |fingerprint: &str| saved_parts(saved).position(|part| part.fingerprint == fingerprint);
    Some(
        data.corpora()
            .map(|corpus| place(&corpus.summary().fingerprint).map_or(0, |index| read(index) as u64))
            .collect(),
    )
}

fn numbers(saved: &SavedRun, fact: &str) -> Option<Vec<f64>> {
    saved.fact(fact)?.as_array()?.iter().map(|number| number.as_f64()).collect()
}
