//! Draws each sequence's next token from its logits on a GPU, so that only the token goes to the host.
//!
//! The kernels work on costs, which are negated logits, so that ascending order puts the likeliest token first.

mod costs;
mod draw;

use burn::tensor::DType;
use burn_cubecl::tensor::CubeTensor;
use cubecl::prelude::*;

use crate::common::{
    Spec,
    gpu::{
        baseline::{Launch, element},
        cube::{empty, upload},
        dense::contiguous,
        items::UNITS,
        sort::sort,
        token_rows,
    },
};

/// The tokens that a cube takes of a row.
const SEGMENT: usize = 4 * UNITS;
/// Rows are taken a few at a time, with up to this many logits, so that a large batch needs no more scratch.
const MOST_LOGITS: usize = 1 << 20;
/// The tokens −1, −2 and −3 say that a row has an allowed logit with one of these values.
const FAULTS: [f32; 3] = [f32::NAN, f32::INFINITY, f32::NEG_INFINITY];

/// The token that a result of [`Sampling::draw`] stands for, or else a logit that is not finite.
pub fn token_or_fault(result: f32) -> Result<u32, f32> {
    if result < 0.0 { Err(FAULTS[-result as usize - 1]) } else { Ok(result as u32) }
}

/// A set of tokens, with a bit for each of a vocabulary.
#[derive(Clone, Debug)]
pub struct TokenSet(Vec<u32>);

impl TokenSet {
    pub fn new(vocabulary: usize, tokens: impl IntoIterator<Item = u32>) -> Self {
        let mut words = vec![0; vocabulary.div_ceil(32)];
        tokens.into_iter().for_each(|token| words[token as usize / 32] |= 1 << (token % 32));
        Self(words)
    }
}

/// What one sequence brings to a draw.
#[derive(Debug)]
pub struct Row {
    /// From 0 to 1: how far along the candidates' running probability the token lies.
    pub mark: f64,
    /// The tokens that are penalised, besides the last. Either every row has them, or none.
    pub seen: Option<TokenSet>,
}

/// The repetition penalty applies first, then the temperature, then top-k, then top-p.
#[derive(Clone, Debug)]
pub struct Sampling {
    /// Not empty.
    pub allowed: TokenSet,
    pub repetition_penalty: f64,
    pub temperature: f64,
    /// Fewer than are allowed.
    pub top_k: Option<usize>,
    pub top_p: f64,
}

/// Some rows of a batch, and their cuts.
#[derive(CubeLaunch, CubeType)]
struct Rows {
    /// Within the batch.
    first: usize,
    count: usize,
    vocabulary: usize,
    /// The tokens of each row that a kernel looks at, and the segments that cover them.
    candidates: usize,
    segments: usize,
}

/// What the host gives a draw: the allowed tokens, and then for each row its mark and the tokens that it has seen.
#[derive(CubeLaunch, CubeType)]
struct Table {
    words: Box<[u32]>,
    first_row: usize,
    pitch: usize,
}

/// The words of a mark, which are its two [`halves`].
const MARK_WORDS: usize = 2;

/// Two f32 values whose sum is close to `value`. One alone could not tell rare tokens apart.
fn halves(value: f64) -> [f32; 2] {
    [value as f32, (value - f64::from(value as f32)) as f32]
}

impl Sampling {
    /// Takes `[rows, 1, vocabulary]` logits and the `[rows, 1]` f32 tokens that they follow. Returns the
    /// next tokens likewise, for [`token_or_fault`]. A row's result does not depend on the others.
    pub fn draw(&self, logits: CubeTensor, last_tokens: CubeTensor, rows: &[Row]) -> CubeTensor {
        let mut words = self.allowed.0.clone();
        for Row { mark, seen } in rows {
            words.extend(halves(*mark).map(f32::to_bits));
            words.extend(seen.iter().flat_map(|seen| &seen.0));
        }
        let (vocabulary, (logits, pitch)) = (logits.meta.shape()[2], token_rows(logits, 1));
        let batch = Batch {
            sampling: self,
            table: upload(&logits, &words),
            table_pitch: (words.len() - self.allowed.0.len()) / rows.len(),
            tokens: empty(&logits, &Spec::new([rows.len(), 1], DType::F32)),
            vocabulary,
        };
        let (last_tokens, at_once) = (contiguous(last_tokens), (MOST_LOGITS / vocabulary).max(1));
        for first in (0..rows.len()).step_by(at_once) {
            let own = first..rows.len().min(first + at_once);
            let [costs, least] = batch.find_likeliest(&own, (&logits, pitch), &last_tokens);
            if self.temperature > 0.0 {
                batch.redraw(&own, costs, &least);
            }
        }
        batch.tokens
    }
}

/// The launches of one draw.
struct Batch<'a> {
    sampling: &'a Sampling,
    table: CubeTensor,
    table_pitch: usize,
    tokens: CubeTensor,
    vocabulary: usize,
}

type Range = std::ops::Range<usize>;

impl Batch<'_> {
    fn rows(&self, own: &Range, candidates: usize) -> RowsLaunch {
        RowsLaunch::new(own.start, own.len(), self.vocabulary, candidates, candidates.div_ceil(SEGMENT))
    }

    fn table(&self, launch: &Launch) -> TableLaunch {
        TableLaunch::new(launch.bind(&self.table), self.sampling.allowed.0.len(), self.table_pitch)
    }

    fn scratch(&self, length: usize) -> CubeTensor {
        empty(&self.tokens, &Spec::new([length], DType::F32))
    }

    fn launch(&self, cubes: usize) -> Launch {
        Launch::new(&self.tokens, cubes, UNITS, draw::SHARED_BYTES)
    }

    /// Writes these rows' likeliest tokens. Returns every token's cost, and the least of each row.
    fn find_likeliest(
        &self,
        own: &Range,
        (logits, pitch): (&CubeTensor, usize),
        last_tokens: &CubeTensor,
    ) -> [CubeTensor; 2] {
        let segments = own.len() * self.vocabulary.div_ceil(SEGMENT);
        let [costs, bests, least] =
            [own.len() * self.vocabulary, 2 * segments, own.len()].map(|length| self.scratch(length));
        // SAFETY: the logits, the table and the tokens have these rows, and the scratch has the sizes above.
        unsafe {
            let launch = self.launch(segments);
            costs::find_costs::launch_unchecked(
                &launch.client,
                launch.grid(),
                launch.dim(),
                launch.bind(logits),
                launch.bind(last_tokens),
                self.table(&launch),
                launch.bind(&costs),
                launch.bind(&bests),
                self.rows(own, self.vocabulary),
                pitch,
                self.sampling.repetition_penalty as f32,
                element(logits.dtype),
            );
            let launch = self.launch(own.len());
            costs::choose_likeliest::launch_unchecked(
                &launch.client,
                launch.grid(),
                launch.dim(),
                launch.bind(&bests),
                launch.bind(&least),
                launch.bind(&self.tokens),
                self.rows(own, self.vocabulary),
            );
        }
        [costs, least]
    }

    /// Replaces each of these rows' tokens with a random one.
    fn redraw(&self, own: &Range, costs: CubeTensor, least: &CubeTensor) {
        let Sampling { temperature, top_k, top_p, .. } = *self.sampling;
        let (candidates, [share_high, share_low]) = (top_k.unwrap_or(self.vocabulary), halves(top_p));
        let (costs, order) = if top_k.is_some() || top_p < 1.0 {
            let [sorted, order] = sort(costs, self.vocabulary, candidates);
            (sorted, Some(order))
        } else {
            (costs, None)
        };
        let sums = self.scratch(own.len() * candidates.div_ceil(SEGMENT));
        // SAFETY: the first `candidates` of each row's costs and order are written, and `sums` has a value for each
        // of their segments. Without an order, none is read.
        unsafe {
            let launch = self.launch(sums.meta.num_elements());
            draw::weigh::launch_unchecked(
                &launch.client,
                launch.grid(),
                launch.dim(),
                launch.bind(&costs),
                launch.bind(least),
                launch.bind(&sums),
                self.rows(own, candidates),
                (temperature.recip() as f32).min(f32::MAX),
            );
            let launch = self.launch(own.len());
            draw::draw_token::launch_unchecked(
                &launch.client,
                launch.grid(),
                launch.dim(),
                launch.bind(&costs),
                launch.bind(&sums),
                launch.bind_optional(order.as_ref()),
                self.table(&launch),
                launch.bind(&self.tokens),
                self.rows(own, candidates),
                share_high,
                share_low,
                order.is_some(),
                top_p < 1.0,
            );
        }
    }
}
