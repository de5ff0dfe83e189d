//! A head on Hopper that takes no gradient, as under LoRA.
//!
//! Its weight is read where it lies. With no gradient to add to, chunks can be small, and so take little memory. The tokens
//! that have targets go first, and the products of the chunks after them do nothing. That needs no count on the host, so a
//! graph can replay it.

use burn::{backend::ops::FloatTensorOps, tensor::DType};
use burn_cubecl::{CubeBackend, tensor::CubeTensor};
use cubecl::prelude::*;

use crate::{
    common::{
        Spec,
        gpu::{
            cube::{empty, grid},
            dense::contiguous,
        },
        tile::{SIDE, VECTOR16_LEN, arguments::buffer, is_vector16_aligned},
    },
    cross_entropy::Head,
    matmul::hopper::{Cutoff, Factors, Linears, Strided},
};

/// What a chunk's logits may take, unless that leaves fewer tokens than [`TOKEN_MULTIPLE`].
const LOGIT_BYTES: usize = 256 << 20;
/// The rows of a product's task.
const TOKEN_MULTIPLE: usize = 256;
const SCANNING_UNITS: usize = 1024;
const MOVING_UNITS: usize = 128;

pub struct FrozenHead {
    /// For the last chunk so far.
    product: Linears,
    weight: Strided,
    /// Whether `weight` has a row for each token of the vocabulary, as a tied embedding does.
    is_transposed: bool,
    vocabulary: usize,
    order: Option<Order>,
    /// Of the last chunk so far.
    tokens: std::ops::Range<usize>,
}

struct Order {
    /// The tokens that have targets.
    count: CubeTensor,
    /// Where each token went.
    places: CubeTensor,
}

impl FrozenHead {
    /// For chunks no larger than `chunk`. `None` if Hopper's product cannot take them.
    pub fn new(chunk: &Spec, weight: &CubeTensor) -> Option<Self> {
        let dims @ [width, vocabulary] = weight.meta.shape().dims();
        let product = Linears::new(&weight.device, chunk, &[Spec::new(dims, DType::F32)])
            .filter(|_| width.is_multiple_of(VECTOR16_LEN))?;
        let is_transposed = weight.dtype == chunk.dtype && weight.meta.strides()[0] == 1;
        let weight = match (weight.dtype == chunk.dtype, is_transposed) {
            (true, true) => Strided::matrix(CubeBackend::float_transpose(weight.clone())),
            (true, false) => Strided::matrix(weight.clone()),
            (false, _) => Strided::dense(&product.join(std::slice::from_ref(weight))),
        };
        Some(Self { product, weight, is_transposed, vocabulary, order: None, tokens: 0..0 })
    }

    fn factors(&self, left: CubeTensor, is_backward: bool) -> Factors {
        Factors {
            steps: left.meta.shape()[2].div_ceil(SIDE as usize),
            left: Strided::tokens(left).into(),
            right: self.weight.clone().into(),
            right_transposed: self.is_transposed != is_backward,
        }
    }

    fn cutoff(&self) -> Cutoff<'_> {
        self.order.as_ref().map(|order| (&order.count, self.tokens.start))
    }
}

impl Order {
    /// Moves each token's row to its place, or back. Those without a target become zeros.
    fn moved(&self, rows: CubeTensor, is_back: bool) -> CubeTensor {
        let (rows, tokens) = (contiguous(rows), self.places.meta.num_elements());
        let moved = empty(&rows, &Spec::new(rows.meta.shape().clone(), rows.dtype));
        // A row is one f32, or whole 16-byte vectors.
        let words = rows.meta.num_elements() / tokens * rows.dtype.size() / 4;
        let vector = if words > 1 && is_vector16_aligned(&rows, &[]) { 4 } else { 1 };
        // SAFETY: both hold `tokens` rows of these words, and the places are a permutation of those.
        unsafe {
            move_rows::launch_unchecked(
                &rows.client,
                grid(&rows.client, (tokens * words / vector).div_ceil(MOVING_UNITS)),
                CubeDim::new_1d(MOVING_UNITS as u32),
                vector,
                buffer(&rows),
                buffer(&moved),
                buffer(&self.places),
                buffer(&self.count),
                tokens,
                words / vector,
                is_back.into(),
            );
        }
        moved
    }
}

impl Head<CubeTensor> for FrozenHead {
    fn chunk_tokens(&self, most: usize) -> usize {
        ((LOGIT_BYTES / 2 / self.vocabulary / TOKEN_MULTIPLE).max(1) * TOKEN_MULTIPLE).min(most)
    }

    fn arrange(&mut self, x: CubeTensor, targets: CubeTensor) -> [CubeTensor; 2] {
        let (targets, tokens) = (contiguous(targets), x.meta.shape()[1]);
        let [count, places] = [1, tokens].map(|length| empty(&x, &Spec::new([length], DType::U32)));
        let arranged = empty(&x, &Spec::new([tokens], DType::F32));
        // SAFETY: all but the count hold `tokens` values, and the places are a permutation of those.
        unsafe {
            put_targets_first::launch_unchecked(
                &x.client,
                CubeCount::new_single(),
                CubeDim::new_1d(SCANNING_UNITS as u32),
                buffer(&targets),
                buffer(&arranged),
                buffer(&places),
                buffer(&count),
                tokens,
            );
        }
        [self.order.insert(Order { count, places }).moved(x, false), arranged]
    }

    fn restore(&self, rows: CubeTensor) -> CubeTensor {
        self.order.iter().fold(rows, |rows, order| order.moved(rows, true))
    }

    fn forward(&mut self, x: CubeTensor, _: bool) -> CubeTensor {
        self.tokens = self.tokens.end..self.tokens.end + x.meta.shape()[1];
        self.product.set_time(self.tokens.len());
        self.product.project(&self.factors(x.clone(), false), &x, self.cutoff()).remove(0)
    }

    fn backward(&mut self, x: CubeTensor, logit_grad: CubeTensor, wanted: [bool; 2]) -> Option<CubeTensor> {
        wanted[0].then(|| {
            self.product.project_in_slices(
                &self.factors(logit_grad, true),
                x.meta.shape()[2],
                &x,
                self.cutoff(),
            )
        })
    }

    fn take_weight_grad(&mut self) -> Option<CubeTensor> {
        None
    }
}

/// A stable partition, in which each unit takes a run of tokens. A NaN is a target, so that it spoils the loss.
#[cube(launch_unchecked)]
#[allow(clippy::needless_range_loop)]
fn put_targets_first(
    targets: &[f32],
    arranged: &mut [f32],
    places: &mut [u32],
    count: &mut [u32],
    tokens: usize,
) {
    let (unit, length) = (UNIT_POS as usize, tokens.div_ceil(SCANNING_UNITS));
    let (start, end) = (tokens.min(unit * length), tokens.min((unit + 1) * length));
    let mut ignored = Shared::<[usize]>::new_slice(SCANNING_UNITS);
    let mut own = 0usize;
    for token in start..end {
        own += usize::cast_from(targets[token] < 0.0f32);
    }
    ignored[unit] = own;
    sync_cube();
    let mut before = 0usize;
    let mut counted = tokens;
    for other in 0..SCANNING_UNITS {
        before += select(other < unit, ignored[other], 0usize);
        counted -= ignored[other];
    }
    for token in start..end {
        let is_ignored = targets[token] < 0.0f32;
        let place = select(is_ignored, counted + before, token - before);
        before += usize::cast_from(is_ignored);
        places[token] = place as u32;
        arranged[place] = targets[token];
    }
    if unit == 0 {
        count[0] = counted as u32;
    }
}

#[cube(launch_unchecked)]
fn move_rows<N: Size>(
    rows: &[Vector<u32, N>],
    moved: &mut [Vector<u32, N>],
    places: &[u32],
    count: &[u32],
    tokens: usize,
    width: usize,
    is_back: u32,
) {
    let (token, column) = (ABSOLUTE_POS / width, ABSOLUTE_POS % width);
    if token >= tokens {
        terminate!();
    }
    let place = places[token] as usize;
    let (from, to) = (select(is_back == 1, place, token), select(is_back == 1, token, place));
    let mut words = Vector::<u32, N>::new(0u32);
    if place < count[0] as usize {
        words = rows[from * width + column];
    }
    moved[to * width + column] = words;
}
