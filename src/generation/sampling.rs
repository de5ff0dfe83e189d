//! Draws a token from a row of logits on the host.

use std::collections::BTreeSet;

use rand::{RngExt, rngs::StdRng};

use super::GenerationConfig;

/// A token, or else an allowed logit that is not finite.
pub(super) type Draw = Result<u32, f32>;

#[derive(Clone, Copy)]
struct Candidate {
    token: u32,
    /// Its logit, and later its probability over that of the likeliest.
    score: f32,
}

#[derive(Debug)]
pub(super) struct Sampler {
    config: GenerationConfig,
    /// In ascending order.
    allowed: Vec<u32>,
}

impl Sampler {
    /// For logits of this many tokens. `None` if none may be drawn.
    pub fn new(config: &GenerationConfig, rows: usize) -> Option<Self> {
        let mut is_allowed = Vec::from_iter((0..rows).map(|token| token < config.vocabulary));
        // An end token is no padding, even if the tokenizer has no text for it.
        for (tokens, flag) in [(&config.end_tokens, true), (&config.banned_tokens, false)] {
            let known = tokens.iter().map(|&token| token as usize).filter(|&token| token < rows);
            known.for_each(|token| is_allowed[token] = flag);
        }
        let allowed = Vec::from_iter((0..rows as u32).filter(|&token| is_allowed[token as usize]));
        (!allowed.is_empty()).then(|| Self { config: config.clone(), allowed })
    }

    /// The same draws by a GPU's kernels, from logits of this many tokens.
    #[cfg(feature = "gpu")]
    pub fn for_gpu(&self, rows: usize) -> kernels::sampling::Sampling {
        let GenerationConfig { repetition_penalty, temperature, top_k, top_p, .. } = self.config;
        let allowed = kernels::sampling::TokenSet::new(rows, self.allowed.iter().copied());
        let top_k = top_k.filter(|&count| count < self.allowed.len());
        kernels::sampling::Sampling { allowed, repetition_penalty, temperature, top_k, top_p }
    }

    /// Applies the repetition penalty for the tokens that a sequence has.
    pub fn penalise(&self, logits: &mut [f32], seen: &BTreeSet<u32>) {
        let penalty = self.config.repetition_penalty as f32;
        for &token in seen {
            let logit = &mut logits[token as usize];
            *logit = if *logit < 0.0 { *logit * penalty } else { *logit / penalty };
        }
    }

    pub fn draw(&self, logits: &[f32], random: &mut StdRng) -> Draw {
        let GenerationConfig { temperature, top_k, top_p, .. } = self.config;
        let all = self.allowed.iter().map(|&token| Candidate { token, score: logits[token as usize] });
        let mut best = Candidate { token: 0, score: f32::NEG_INFINITY };
        for candidate in all.clone() {
            if !candidate.score.is_finite() {
                return Err(candidate.score);
            } else if candidate.score > best.score {
                best = candidate;
            }
        }
        if temperature == 0.0 {
            return Ok(best.token);
        }

        let mut candidates = Vec::from_iter(all);
        if let Some(count) = top_k.filter(|&count| count < candidates.len()) {
            candidates.select_nth_unstable_by(count, likeliest_first);
            candidates.truncate(count);
            // The selection's own order may change with the standard library.
            candidates.sort_unstable_by(likeliest_first);
        }
        for Candidate { score, .. } in &mut candidates {
            *score = ((f64::from(*score - best.score) / temperature) as f32).exp();
        }
        if top_p < 1.0 {
            keep_share(&mut candidates, top_p);
        }
        let mark = random.random::<f64>() * total(&candidates);
        Ok(running_sums(&candidates).position(|sum| sum > mark).map_or(best.token, |at| candidates[at].token))
    }
}

/// Keeps the fewest likeliest candidates that have this share of the probability.
fn keep_share(candidates: &mut Vec<Candidate>, share: f64) {
    let whole = total(candidates);
    // All below this have less than the share that is left out, together, so they need no sorting.
    let least = (1.0 - share) * whole / candidates.len() as f64;
    candidates.retain(|candidate| f64::from(candidate.score) >= least);
    candidates.sort_unstable_by(likeliest_first);
    let last = running_sums(candidates).position(|sum| sum >= share * whole);
    candidates.truncate(last.map_or(usize::MAX, |last| last + 1));
}

fn likeliest_first(one: &Candidate, other: &Candidate) -> std::cmp::Ordering {
    other.score.total_cmp(&one.score).then(one.token.cmp(&other.token))
}

fn running_sums(candidates: &[Candidate]) -> impl Iterator<Item = f64> {
    candidates.iter().scan(0.0, |sum, candidate| {
        *sum += f64::from(candidate.score);
        Some(*sum)
    })
}

fn total(candidates: &[Candidate]) -> f64 {
    candidates.iter().map(|candidate| f64::from(candidate.score)).sum()
}
