//! Which cases the fixed half-precision bounds are not meant for, by their sizes and inputs alone.

use std::iter::zip;

use burn_recurrent::Documents;

use super::{Case, Op};
use crate::support::{Array, Layout};

/// Why rounding the operands of a chunked form may cost a case more than it costs the benchmark's inputs.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Difficulty {
    /// Keys of under 64 channels average their rounding errors over too few terms.
    TinyHeads,
    /// So do sequences of at most 3 tokens.
    Short,
    /// Every token, head or channel has the same values, and so the same rounding errors.
    Broadcast,
    /// Most keys are parallel to the one before, so each correction all but cancels what its token writes.
    RepeatedKeys,
    /// Normalising a zero key magnifies its gradient's rounding errors.
    ZeroKeys,
    /// A `beta` above 1 reflects the state, so errors do not die away.
    Reflection,
    /// Nor do they if a quarter of the steps have no decay.
    NoDecay,
    /// The gates' gradients are then small differences of large terms.
    StrongDecay,
}

impl Case {
    pub fn difficulty(&self) -> Option<Difficulty> {
        let keys = match self.op {
            Op::Wkv7 | Op::GatedDelta | Op::Kda => &self.inputs["k"],
            Op::Ssd | Op::Mamba3 => &self.inputs["B"],
            Op::CausalConv => return None,
        };
        let longest = self.documents.iter().flat_map(Documents::spans).map(|span| span.len()).max();
        let is_zero = |key: &[f64]| key.iter().all(|&x| x == 0.0);
        let reflects = self.inputs.get("beta").is_some_and(|beta| beta.values.iter().any(|&beta| beta > 1.0));
        let log_decays = self.log_decays();
        let share = |holds: fn(f64) -> bool| {
            log_decays.iter().filter(|&&log_decay| holds(log_decay)).count() as f64
                / log_decays.len().max(1) as f64
        };
        [
            (Difficulty::TinyHeads, self.sizes.key_size < 64),
            (Difficulty::Short, longest.unwrap_or(self.sizes.time) <= 3),
            (Difficulty::Broadcast, matches!(self.layout, Layout::Broadcast(1..))),
            (Difficulty::RepeatedKeys, repeats(keys)),
            (Difficulty::ZeroKeys, keys.values.chunks(self.sizes.key_size).any(is_zero)),
            (Difficulty::Reflection, reflects),
            (Difficulty::NoDecay, share(|log_decay| log_decay > -1e-7) >= 0.25),
            (
                Difficulty::StrongDecay,
                share(|log_decay| log_decay < -0.5) >= 0.5 || share(|log_decay| log_decay < -5.0) > 0.0,
            ),
        ]
        .into_iter()
        .find_map(|(difficulty, holds)| holds.then_some(difficulty))
    }

    /// None for KDA, and for RWKV-7 without a bound, whose kernels have to keep the fixed bounds at any decay.
    fn log_decays(&self) -> Vec<f64> {
        match self.op {
            Op::Wkv7 if self.min_log_decay.is_some() => self.inputs["w"].values.clone(),
            Op::GatedDelta | Op::Mamba3 => self.inputs["g"].values.clone(),
            Op::Ssd => {
                let rates = self.inputs["A"].values.iter().cycle();
                zip(&self.inputs["dt"].values, rates).map(|(step, rate)| step * rate).collect()
            }
            Op::Wkv7 | Op::Kda | Op::CausalConv => Vec::new(),
        }
    }
}

/// Whether most of `[batch, time, heads, size]` keys are parallel to their head's key of the token before.
fn repeats(keys: &Array) -> bool {
    let (heads, keys) = (keys.shape[2], Vec::from_iter(keys.values.chunks(keys.shape[3])));
    let dot = |a: &[f64], b: &[f64]| zip(a, b).map(|(a, b)| a * b).sum::<f64>();
    let is_parallel = |(a, b): &(&&[f64], &&[f64])| dot(a, b).powi(2) > 0.98 * dot(a, a) * dot(b, b);
    2 * zip(&keys, &keys[heads..]).filter(is_parallel).count() > keys.len()
}
