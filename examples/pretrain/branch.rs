//! What a branch takes over from its parent.

use std::{collections::BTreeMap, fs, num::NonZeroUsize, path::PathBuf};

use anyhow::{Context, Result, bail, ensure};
use burn_recurrent::{
    checkpoints::{self, CONFIG_FILE},
    run::{Parent, SavedRun},
    train::Decay,
};
use serde::de::DeserializeOwned;

use super::{
    command::Command,
    corpus::saved_parts,
    flags::{FLAGS_FILE, Flags},
    learnt::Learnt,
    sources::Source,
};

/// The names of facts in a run's folder. The first has a number for each source.
pub const ROW_SHARES: &str = "row_shares";
pub const READ_BY_ANCESTORS: &str = "read_by_ancestors";
pub const LEARNT_BY_ANCESTORS: &str = "learnt_by_ancestors";
pub const CARRY: &str = "carry";
/// By default a branch has one step for this many of its parent's, and warms up for one in this many of its own.
const ANNEALING_PARTS: usize = 10;

/// The parent's flags fill in what the user's leave open, but for its schedule. The default one is an anneal: it
/// falls from the parent's last rate, with no warm-up.
pub fn flags(own: Flags, parent: &Parent) -> Result<Flags> {
    let mut inherited = flags_of(parent)?;
    let changed = [
        ("--init-from", own.init_from.is_some() && inherited.init_from.is_none()),
        ("--preset", own.preset.is_some() && own.preset != inherited.preset),
    ];
    if let Some((flag, _)) = changed.iter().find(|(_, is_changed)| *is_changed) {
        bail!("a branch keeps its parent's model: leave out {flag}, or leave out --branch-from");
    }
    if let Some(arch) = own.arch {
        let parents = checkpoints::load_config(parent.checkpoint().join(CONFIG_FILE))?.architecture;
        ensure!(
            arch == parents,
            "--arch is {arch}, but a branch keeps its parent's model, which is {parents}: leave out --arch, \
             or leave out --branch-from to train a new model"
        );
    }
    (inherited.steps, inherited.epochs, inherited.learning_rate, inherited.warm_up) =
        (None, None, None, None);
    (inherited.decay_steps, inherited.val_every, inherited.save_every) = (None, None, None);
    if own.data.is_some() || own.source.is_some() {
        let was_mixed = inherited.mix.is_some() || inherited.source.as_ref().is_some_and(|all| all.len() > 1);
        inherited.mix = own.data.as_deref().and_then(|data| weights_of(data, &inherited));
        // Joined into one corpus, they would lose their places and their held-out parts.
        let would_join = own.data.as_ref().is_some_and(|data| data.len() > 1) && own.mix.is_none();
        ensure!(
            !(was_mixed && would_join && inherited.mix.is_none()),
            "the parent is a mixture, and has no --mix weight for some of this --data: give --mix, with one for each"
        );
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
    flags.warm_up = flags.warm_up.or(flags.steps.map(|steps| steps.get() / ANNEALING_PARTS));
    // A wsd schedule would stay at the peak for most of the steps.
    if !has_own_shape && flags.decay_steps.is_none() {
        flags.schedule = Some(Decay::Cosine);
    }
    Ok(flags)
}

fn flags_of(parent: &Parent) -> Result<Flags> {
    let path = parent.checkpoint().ancestors().nth(2).unwrap_or(parent.checkpoint()).join(FLAGS_FILE);
    ensure!(
        path.exists(),
        "the checkpoint is not in the folder of a run of `pretrain`, which has a {FLAGS_FILE}"
    );
    Flags::read(&path).with_context(|| path.display().to_string())
}

/// The parent's weight for each of these sources, if it mixed them all.
fn weights_of(data: &[PathBuf], parent: &Flags) -> Option<Vec<f64>> {
    let (paths, weights) = (parent.data.as_ref()?, parent.mix.as_ref()?);
    let weight = |path: &PathBuf| {
        let own = fs::canonicalize(path).ok()?;
        weights.get(paths.iter().position(|path| fs::canonicalize(path).is_ok_and(|path| path == own))?)
    };
    data.iter().map(|path| weight(path).copied()).collect()
}

/// How many tokens the run's ancestors have read of each corpus, by its fingerprint. `None` unless the run is a branch.
pub fn read_by_ancestors(command: &Command) -> Option<BTreeMap<String, u64>> {
    let Some(parent) = &command.parent else { return fact(command.saved.as_ref()?, READ_BY_ANCESTORS) };
    let saved = parent.saved();
    let ([rows, context], carry) = (saved.dims(), fact(saved, CARRY).unwrap_or(1u64));
    let tokens = (parent.step() as u64).next_multiple_of(carry.max(1)) as f64 * rows as f64 * context as f64;
    let mut read: BTreeMap<_, _> = fact(saved, READ_BY_ANCESTORS).unwrap_or_default();
    for (part, share) in saved_parts(saved).zip(fact(saved, ROW_SHARES).unwrap_or(vec![1.0])) {
        *read.entry(part.fingerprint.clone()).or_insert(0) += (tokens * share).ceil() as u64;
    }
    Some(read)
}

/// The sources of all the run's ancestors. `None` unless the run is a branch.
pub fn learnt_by_ancestors(command: &Command) -> Result<Option<Vec<Learnt>>> {
    let Some(parent) = &command.parent else {
        return Ok(command.saved.as_ref().and_then(|saved| fact(saved, LEARNT_BY_ANCESTORS)));
    };
    let (sources, saved) = (Source::all(&flags_of(parent)?)?, parent.saved());
    let mut learnt: Vec<_> = fact(saved, LEARNT_BY_ANCESTORS).unwrap_or_default();
    learnt.extend(sources.iter().zip(saved_parts(saved)).map(|(source, part)| Learnt::new(source, part)));
    Ok(Some(learnt))
}

fn fact<T: DeserializeOwned>(saved: &SavedRun, name: &str) -> Option<T> {
    T::deserialize(saved.fact(name)?).ok()
}
