//! Projections that share an input, as one product on Hopper.
//!
//! The weights are rounded into one matrix, each from the start of a block of columns, and the outputs
//! are views of one result. Their gradients are read where they lie.

mod accumulating;
mod frozen;
pub mod kernel;
mod layers;
mod operands;
mod slices;
pub mod tasks;
mod weights;

use std::iter::zip;

use burn::{backend::ops::FloatTensorOps, tensor::DType};
use burn_cubecl::{CubeBackend, CubeDevice, kernel::cast, tensor::CubeTensor};
use cubecl::{prelude::*, zspace::metadata::Metadata};

pub use self::{
    accumulating::AccumulatingLinears,
    layers::{Adapter, Layer, Layers, layers},
    operands::{Factors, Pieces, Strided},
};
use self::{
    kernel::{CutoffLaunch, WeightGradsLaunch},
    operands::view,
    slices::Slices,
    tasks::{Clusters, Cut, Deal, WARPGROUPS},
    weights::Placed,
};
use crate::common::{
    Kernel, Spec,
    gpu::{
        cube::{check_fits, empty, grid, required},
        dense::{contiguous, zeros},
        element,
    },
    tile::{
        CLUSTER_CUBES, Engine, Format, LaunchLaunch, SIDE, STAGING_ROWS, THREADS, VECTOR16_LEN, WideShape,
        hardware, is_vector16_aligned,
    },
};

/// A count on the device, and the first token of a chunk. See [`kernel::Cutoff`].
pub type Cutoff<'a> = Option<(&'a CubeTensor, usize)>;

fn bind(cutoff: Cutoff) -> CutoffLaunch {
    let count = cutoff.map(|(count, _)| count.clone().into_buffer_arg());
    CutoffLaunch::new(count.into(), cutoff.map_or(0, |(_, first_token)| first_token as u32))
}

/// Each number of weights would be another compiled kernel, so a launch binds one or this many.
const MOST_WEIGHTS: usize = 4;
const BLOCK: usize = SIDE as usize;
/// A sum of fewer steps takes less time than the launch that would add its slices.
const LONG_STEPS: usize = 32;
/// Under a cutoff, a product is sliced so that this many blocks of tokens fill the card.
const CUTOFF_BLOCKS: usize = 8;

/// Where a weight or a result lies among the joined columns.
#[derive(Clone, Copy, Debug)]
struct Span {
    first: usize,
    width: usize,
}

impl Span {
    fn end(self) -> usize {
        self.first + self.width
    }

    /// Each starts a block.
    fn side_by_side(widths: impl Iterator<Item = usize>) -> Vec<Self> {
        let spans = widths.scan(0, |next, width| {
            let span = Self { first: *next, width };
            *next = span.end().next_multiple_of(BLOCK);
            Some(span)
        });
        spans.collect()
    }
}

/// `x weight` for each of some f32 weights, or for one in half precision, with `x` as `[batch, time, inputs]` in half precision.
#[derive(Clone, Debug)]
pub struct Linears {
    dims: [usize; 3],
    dtype: DType,
    weight_dtype: DType,
    format: Format,
    /// Of the results.
    spans: Vec<Span>,
    /// The same, unless one weight's result is cut [into parts](Self::in_parts).
    weight_spans: Vec<Span>,
    pub sms: usize,
    /// Whether the only weight, its rounded copy and its gradient all lie transposed.
    is_flipped: bool,
}

impl Linears {
    /// `None` if the card, the dtypes or the sizes rule this kernel out.
    pub fn new(device: &CubeDevice, x: &Spec, weights: &[Spec]) -> Option<Self> {
        let format = match x.dtype {
            DType::BF16 => Format::Bf16,
            DType::F16 => Format::F16,
            _ => return None,
        };
        // The backward keeps the joined weights, and that copy would undo what half precision saves.
        let is_taken =
            |weight: &Spec| weight.dtype == DType::F32 || weights.len() == 1 && weight.dtype == x.dtype;
        let can_join = (1..=MOST_WEIGHTS).contains(&weights.len())
            && weights.iter().all(|weight| is_taken(weight) && weight.elements() > 0);
        if !can_join || !matches!(hardware(device), Ok((Engine::Wgmma, _))) {
            return None;
        }
        let spans = Span::side_by_side(weights.iter().map(|weight| weight.shape[1]));
        let sms = device.client().properties().hardware.num_streaming_multiprocessors? as usize;
        let (dtype, weight_dtype) = (x.dtype, weights[0].dtype);
        let kernel = Self {
            dims: x.shape.dims(),
            dtype,
            weight_dtype,
            format,
            weight_spans: spans.clone(),
            spans,
            sms,
            is_flipped: false,
        };
        let [batch, time, inputs] = kernel.dims;
        let widest = Spec::new(
            [batch, time, kernel.columns(BLOCK).max(inputs.next_multiple_of(VECTOR16_LEN))],
            x.dtype,
        );
        check_fits(device, "the joined rows", &widest, VECTOR16_LEN).ok()?;
        check_fits(device, "the joined gradients", &Spec { dtype: DType::F32, ..kernel.joined() }, 1).ok()?;
        Some(kernel)
    }

    /// The same product with results of these widths, which are the weights' own or cover the only one. `None` if a
    /// part of that would start inside a block.
    pub fn in_parts(self, widths: &[usize]) -> Option<Self> {
        let spans = Span::side_by_side(widths.iter().copied());
        (spans.len() <= MOST_WEIGHTS && spans.last()?.end() == self.columns(1))
            .then_some(Self { spans, ..self })
    }

    /// Suits the product to its only weight, if that lies transposed as a tied head does. No copy then transposes anything.
    pub fn lying_as(self, weight: &CubeTensor) -> Self {
        let is_flipped = weight.meta.strides()[0] == 1 && self.dims[2].is_multiple_of(VECTOR16_LEN);
        Self { is_flipped, ..self }
    }

    /// The joined columns, rounded up.
    fn columns(&self, multiple: usize) -> usize {
        self.spans[self.spans.len() - 1].end().next_multiple_of(multiple)
    }

    fn joined(&self) -> Spec {
        Spec::new([self.dims[2], self.columns(BLOCK)], self.dtype)
    }

    /// The tokens, the inputs and the joined columns.
    pub fn blocks(&self) -> [usize; 3] {
        [self.dims[0] * self.dims[1], self.dims[2], self.columns(BLOCK)].map(|size| size.div_ceil(BLOCK))
    }

    /// The weights, rounded and side by side. One that is like that already is read where it lies.
    pub fn join(&self, weights: &[CubeTensor]) -> CubeTensor {
        if self.is_flipped {
            let weight = &CubeBackend::float_transpose(weights[0].clone());
            let whole = Placed { weight, first_row: 0, columns: 0..self.dims[2], scale: 1.0 };
            return weights::join(&[whole], &Spec::new(weight.meta.shape().clone(), self.dtype));
        }
        if self.weight_dtype == self.dtype && self.columns(1) == self.columns(BLOCK) {
            let weight = contiguous(weights[0].clone());
            if is_vector16_aligned(&weight, &[self.columns(1)]) {
                return weight;
            }
        }
        weights::join(&self.placed(weights), &self.joined())
    }

    fn placed<'a>(&self, weights: &'a [CubeTensor]) -> Vec<Placed<'a>> {
        let place = |(weight, span): (_, &Span)| Placed {
            weight,
            first_row: 0,
            columns: span.first..span.end().next_multiple_of(BLOCK),
            scale: 1.0,
        };
        zip(weights, &self.weight_spans).map(place).collect()
    }

    /// Rows for each token, which are `pitch` apart.
    fn per_token(&self, beside: &CubeTensor, pitch: usize) -> Strided {
        let tokens = self.dims[0] * self.dims[1];
        Strided {
            tensor: empty(beside, &Spec::new([tokens, pitch], self.dtype)),
            dims: [tokens, pitch],
            pitch,
        }
    }

    /// Some columns of [`per_token`](Self::per_token) rows, as `[batch, time, width]`.
    fn columns_of(&self, rows: &Strided, Span { first, width }: Span) -> CubeTensor {
        let [batch, time, _] = self.dims;
        let meta = Metadata::new([batch, time, width], [time * rows.pitch, rows.pitch, 1]);
        view(&rows.tensor, first, meta)
    }

    /// An uninitialised `x`, whose rows start at whole cache lines.
    pub fn new_input(&self, beside: &CubeTensor) -> CubeTensor {
        let width = self.dims[2];
        self.columns_of(&self.per_token(beside, width.next_multiple_of(BLOCK)), Span { first: 0, width })
    }

    /// The f32s of [`kernel::WeightGrads`] for one slice.
    fn grad_len(&self) -> usize {
        (self.dims[2] * self.columns(2)).next_multiple_of(4)
    }

    /// The gradient of the weight of this index, from the buffer of all.
    pub fn weight_grad(&self, grads: &CubeTensor, index: usize) -> CubeTensor {
        let (inputs, Span { first, width }) = (self.dims[2], self.weight_spans[index]);
        if self.is_flipped {
            return cast(view(grads, 0, Metadata::new([inputs, width], [1, inputs])), self.weight_dtype);
        }
        let mut grad =
            view(grads, first * inputs, Metadata::new([inputs, width], [width.next_multiple_of(2), 1]));
        let after = self.grad_len() - inputs * (first + width.next_multiple_of(2));
        grad.handle = grad.handle.offset_end((after * size_of::<f32>()) as u64);
        cast(contiguous(grad), self.weight_dtype)
    }

    /// The same product with this many tokens in each row, which must not be more.
    pub fn set_time(&mut self, time: usize) {
        self.dims[1] = time;
    }

    /// The operands of the product of `x` with the [joined](Self::join) weights.
    pub fn factors_with(&self, x: CubeTensor, joined: &CubeTensor) -> Factors {
        let (left, right) = (Strided::tokens(x).into(), Strided::dense(joined).into());
        Factors { left, right, right_transposed: self.is_flipped, steps: self.blocks()[1] }
    }

    /// The operands of the gradient of `x`.
    fn factors_back(&self, y_grads: &[CubeTensor], joined: &CubeTensor) -> Factors {
        Factors {
            left: self.side_by_side(y_grads.iter().cloned().map(Strided::tokens)),
            right: Strided::dense(joined).into(),
            right_transposed: true,
            steps: self.blocks()[2],
        }
    }

    /// A product that gives the joined columns, cut into the results.
    pub fn project(&self, factors: &Factors, beside: &CubeTensor, cutoff: Cutoff) -> Vec<CubeTensor> {
        // Rows that start at whole cache lines are quicker to write and to read.
        let y =
            self.per_token(beside, self.columns(if self.columns(1) > BLOCK { BLOCK } else { VECTOR16_LEN }));
        self.multiply(factors, &y, cutoff);
        self.spans.iter().map(|&span| self.columns_of(&y, span)).collect()
    }

    /// A product that has the shape of `x`.
    fn project_back(&self, factors: &Factors, beside: &CubeTensor) -> CubeTensor {
        let width = self.dims[2];
        let rows = self.per_token(beside, width.next_multiple_of(VECTOR16_LEN));
        self.multiply(factors, &rows, None);
        self.columns_of(&rows, Span { first: 0, width })
    }

    fn shape(&self, factors: &Factors) -> WideShape {
        WideShape { left_transposed: false, right_transposed: factors.right_transposed, format: self.format }
    }

    fn multiply(&self, factors: &Factors, target: &Strided, cutoff: Cutoff) {
        let blocks = [self.blocks()[0], factors.steps, target.pitch.div_ceil(BLOCK)];
        let clusters = Clusters::new(blocks, self.sms);
        let cut = Cut::alone(blocks, clusters);
        let (count, dim, launch) = persistent(&target.tensor, cut.clusters(clusters) * clusters.cubes);
        // SAFETY: TMA keeps within the operands and the result.
        unsafe {
            kernel::project::launch_unchecked(
                &target.tensor.client,
                count,
                dim,
                launch,
                clusters.cubes as u32,
                cut.launch_arg(),
                bind(cutoff),
                factors.left.bind(),
                factors.right.bind(),
                target.map(STAGING_ROWS),
                self.shape(factors),
            );
        }
    }

    /// A long product with `width` columns for each token, a multiple of 8, in split-K slices.
    pub fn project_in_slices(
        &self,
        factors: &Factors,
        width: usize,
        beside: &CubeTensor,
        cutoff: Cutoff,
    ) -> CubeTensor {
        let (result, tokens) = (self.per_token(beside, width), self.dims[0] * self.dims[1]);
        let blocks @ [rows, steps, columns] = [self.blocks()[0], factors.steps, width.div_ceil(BLOCK)];
        let clusters = Clusters::new(blocks, self.sms);
        let filling = if cutoff.is_some() { rows.min(CUTOFF_BLOCKS) } else { rows };
        let cut =
            Deal::best([filling, steps, columns], [0, 1, 1], clusters).weights.with_rows(rows, clusters);
        let partials = empty(beside, &Spec::new([cut.slices * tokens * width], DType::F32));
        let target = f32_target(&partials, tokens, tokens * width, false);
        let operands = [&factors.left, &factors.right, &result.clone().into()];
        multiply_in_f32(operands, self.shape(factors), (cut, clusters), cutoff, (&partials, target));
        sum_slices(partials, cut.slices, &result.tensor);
        self.columns_of(&result, Span { first: 0, width })
    }

    /// The buffer that [`weight_grad`](Self::weight_grad) reads, for the only weight. Such a buffer from before, which nothing
    /// else may hold, is added to. Without one, the cutoff must leave some token.
    pub fn add_weight_grad(
        &self,
        x: CubeTensor,
        y_grad: CubeTensor,
        earlier: Option<CubeTensor>,
        cutoff: Cutoff,
    ) -> CubeTensor {
        let adds = earlier.is_some();
        let sum = earlier.unwrap_or_else(|| empty(&x, &Spec::new([self.grad_len()], DType::F32)));
        let [left, right] = if self.is_flipped { [y_grad, x] } else { [x, y_grad] }.map(Strided::tokens);
        let ([tokens, rows], [_, columns]) = (left.dims, right.dims);
        let blocks = [rows, tokens, columns].map(|size| size.div_ceil(BLOCK));
        let clusters = Clusters::new(blocks, self.sms);
        let target = f32_target(&sum, rows, 0, adds);
        let shape = WideShape { left_transposed: true, right_transposed: false, format: self.format };
        let [left, right] = [left, right].map(Pieces::from);
        let cut = Cut::alone(blocks, clusters);
        multiply_in_f32([&left, &right, &right], shape, (cut, clusters), cutoff, (&sum, target));
        sum
    }

    /// Whether a product of this many steps with one block of columns would leave most of the card idle for long.
    fn needs_slices(&self, steps: usize) -> bool {
        self.blocks()[0].div_ceil(WARPGROUPS as usize) <= self.sms / 4 && steps >= LONG_STEPS
    }

    /// Zeros stand in for the absent ones.
    fn or_zeros(&self, y_grads: Vec<Option<CubeTensor>>, beside: &CubeTensor) -> Vec<CubeTensor> {
        let [batch, time, _] = self.dims;
        let no_grad = |span: &Span| zeros(beside, &Spec::new([batch, time, span.width], self.dtype));
        zip(y_grads, &self.spans).map(|(grad, span)| grad.unwrap_or_else(|| no_grad(span))).collect()
    }

    /// Matrices that lie at the results' columns.
    fn side_by_side(&self, matrices: impl Iterator<Item = Strided>) -> Pieces {
        Pieces::side_by_side(zip(matrices, self.spans.iter().map(|span| span.first)))
    }

    /// Returns the gradient of `x`, and the buffer that [`weight_grad`](Self::weight_grad) reads, each if it is
    /// `wanted`. Such a buffer from before, which nothing else may hold, is added to.
    pub fn differentiate(
        &self,
        x: CubeTensor,
        joined: &CubeTensor,
        output_grads: Vec<Option<CubeTensor>>,
        wanted: [bool; 2],
        earlier: Option<CubeTensor>,
    ) -> (Option<CubeTensor>, Option<CubeTensor>) {
        let sum = earlier.as_ref().map(|sum| (sum, None));
        let (x_grad, partials) = self.multiply_back(x, joined, output_grads, wanted, sum);
        let grads = partials.map(|Slices { partials, count, .. }| {
            if count == 1 {
                return partials;
            }
            let sum = empty(joined, &Spec::new([self.grad_len()], DType::F32));
            sum_slices(partials, count, &sum);
            sum
        });
        (x_grad, grads.into_iter().chain(earlier).reduce(CubeBackend::float_add).filter(|_| wanted[1]))
    }

    /// Returns the gradient of `x`, and the slices of the weights' gradients. A product without
    /// slices instead adds to `sum`, if there is one, after multiplying by any `[1]` factor beside it.
    fn multiply_back(
        &self,
        x: CubeTensor,
        joined: &CubeTensor,
        output_grads: Vec<Option<CubeTensor>>,
        wanted: [bool; 2],
        sum: Option<(&CubeTensor, Option<&CubeTensor>)>,
    ) -> (Option<CubeTensor>, Option<Slices>) {
        let (width, x) = (self.dims[2], Strided::tokens(x));
        let y_grads = self.side_by_side(self.or_zeros(output_grads, joined).into_iter().map(Strided::tokens));
        let ([tokens, rows, columns], wants_weights) = (self.blocks(), wanted[1]);
        let clusters = Clusters::new(self.blocks(), self.sms);
        let [grad_rows, grad_columns] = if self.is_flipped { [columns, rows] } else { [rows, columns] };
        let deal = Deal::best(
            [if wants_weights { grad_rows } else { 0 }, tokens, grad_columns],
            [if wanted[0] { tokens } else { 0 }, columns, rows],
            clusters,
        );
        let x_grad = wanted[0].then(|| self.per_token(joined, width.next_multiple_of(VECTOR16_LEN)));
        let slices = deal.weights.slices;
        let (sum, factor) = sum.filter(|_| slices == 1).unzip();
        let length = if wants_weights { slices * self.grad_len() } else { 4 };
        let partials = sum.cloned().unwrap_or_else(|| empty(joined, &Spec::new([length], DType::F32)));
        let whole_pairs = if self.spans.len() > self.weight_spans.len() { self.columns(2) / 2 } else { 0 };
        let (count, dim, launch) = persistent(joined, deal.clusters * clusters.cubes);
        // SAFETY: TMA keeps within its tensors, and the weights' gradients are masked by
        // their rows and columns. A gradient that is not wanted has no tasks.
        unsafe {
            kernel::project_back::launch_unchecked(
                &joined.client,
                count,
                dim,
                launch,
                clusters.cubes as u32,
                deal.launch_arg(),
                Pieces::from(x.clone()).bind(),
                Pieces::from(Strided::dense(joined)).bind(),
                y_grads.bind(),
                x_grad.as_ref().unwrap_or(&x).map(STAGING_ROWS),
                WeightGradsLaunch::new(
                    partials.clone().into_buffer_arg(),
                    if self.is_flipped { self.columns(1) } else { width } as u32,
                    self.grad_len() as u32 / 2,
                    whole_pairs as u32,
                    sum.is_some().into(),
                    factor.flatten().cloned().map(CubeTensor::into_buffer_arg).into(),
                ),
                self.format,
                self.is_flipped,
            );
        }
        let x_grad = x_grad.map(|rows| self.columns_of(&rows, Span { first: 0, width }));
        (
            x_grad,
            (wants_weights && sum.is_none()).then_some(Slices {
                partials,
                count: slices,
                length: self.grad_len(),
            }),
        )
    }
}

impl Kernel<CubeTensor> for Linears {
    fn saved(&self) -> Vec<Spec> {
        vec![self.joined()]
    }

    fn keeps(&self, input: usize) -> bool {
        input == 0
    }

    fn forward(&self, inputs: Vec<Option<CubeTensor>>, save: bool) -> Vec<CubeTensor> {
        let mut weights: Vec<_> = inputs.into_iter().map(required).collect();
        let (x, joined) = (weights.remove(0), self.join(&weights));
        let mut results = self.project(&self.factors_with(x, &joined), &joined, None);
        results.extend(save.then_some(joined));
        results
    }

    fn backward(
        &self,
        mut inputs: Vec<Option<CubeTensor>>,
        saved: Vec<CubeTensor>,
        output_grads: Vec<Option<CubeTensor>>,
        wanted: &[bool],
    ) -> Vec<Option<CubeTensor>> {
        let (x, sides) = (required(inputs.swap_remove(0)), [wanted[0], wanted[1..].contains(&true)]);
        let (x_grad, grads) = self.differentiate(x, &saved[0], output_grads, sides, None);
        let weight_grad =
            |index: usize| Some(self.weight_grad(grads.as_ref().filter(|_| wanted[1 + index])?, index));
        [x_grad].into_iter().chain((0..self.weight_spans.len()).map(weight_grad)).collect()
    }
}

/// The grid is rounded up to whole clusters.
pub fn persistent(beside: &CubeTensor, cubes: usize) -> (CubeCount, CubeDim, LaunchLaunch) {
    // Only the emulation touches the scratch buffer.
    let launch = LaunchLaunch::new(beside.clone().into_buffer_arg(), cubes as u32, Engine::Wgmma);
    (
        CubeCount::new_1d((cubes as u32).next_multiple_of(CLUSTER_CUBES)),
        CubeDim::new_2d(THREADS, WARPGROUPS + 1),
        launch,
    )
}

/// A matrix of this many rows for each slice, `slice_len` apart. It may be added to.
fn f32_target(buffer: &CubeTensor, rows: usize, slice_len: usize, adds: bool) -> WeightGradsLaunch {
    let data = buffer.clone().into_buffer_arg();
    WeightGradsLaunch::new(data, rows as u32, (slice_len / 2) as u32, 0, adds.into(), None.into())
}

/// `left right` to a buffer, which must hold the target's rows for each slice, as wide as `result`.
fn multiply_in_f32(
    [left, right, result]: [&Pieces; 3],
    shape: WideShape,
    (cut, clusters): (Cut, Clusters),
    cutoff: Cutoff,
    (buffer, target): (&CubeTensor, WeightGradsLaunch),
) {
    let (count, dim, launch) = persistent(buffer, cut.clusters(clusters) * clusters.cubes);
    // SAFETY: TMA keeps within the operands, and the stores are masked by the result's rows and columns.
    unsafe {
        kernel::project_in_slices::launch_unchecked(
            &buffer.client,
            count,
            dim,
            launch,
            clusters.cubes as u32,
            cut.launch_arg(),
            bind(cutoff),
            left.bind(),
            right.bind(),
            result.bind(),
            target,
            shape,
        );
    }
}

/// Fills the contiguous `sum`, which has a multiple of four elements.
fn sum_slices(partials: CubeTensor, slices: usize, sum: &CubeTensor) {
    let quads = sum.meta.num_elements() / 4;
    // SAFETY: `partials` holds `slices` results of `quads` quads each, and threads past those do nothing.
    unsafe {
        kernel::sum_slices::launch_unchecked(
            &sum.client,
            grid(&sum.client, quads.div_ceil(THREADS as usize)),
            CubeDim::new_1d(THREADS),
            partials.into_buffer_arg(),
            sum.clone().into_buffer_arg(),
            slices,
            quads,
            element(sum.dtype),
        );
    }
}
