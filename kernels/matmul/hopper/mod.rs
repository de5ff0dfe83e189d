//! Projections that share an input, as one product on Hopper.
//!
//! The weights are rounded into one matrix, each from the start of a block of columns, and the outputs
//! are views of one result. Their gradients are read where they lie.

pub mod kernel;
pub mod tasks;
mod weights;

use burn::{
    backend::{cubecl::dtype_to_storage_type, ops::FloatTensorOps},
    tensor::DType,
};
use burn_cubecl::{CubeBackend, CubeDevice, kernel::cast, tensor::CubeTensor};
use cubecl::{prelude::*, zspace::metadata::Metadata};

use self::{
    kernel::{Part, PartLaunch, WeightGradsLaunch},
    tasks::{Clusters, Cut, Deal, WARPGROUPS},
    weights::WeightLaunch,
};
use crate::common::{
    Kernel, Spec,
    gpu::{
        Rows,
        cube::{check_fits, empty, grid, required},
        dense::{contiguous, zeros},
        token_rows,
    },
    tile::{
        CLUSTER_CUBES, Engine, Format, LaunchLaunch, SIDE, STAGING_ROWS, THREADS, VECTOR16_LEN, hardware,
        is_vector16_aligned,
    },
};

/// Each number of weights would be another compiled kernel, so a launch binds one or this many.
const MOST_WEIGHTS: usize = 4;
const BLOCK: usize = SIDE as usize;

/// Where a weight lies among the joined columns.
#[derive(Clone, Copy, Debug)]
struct Span {
    first: usize,
    width: usize,
}

impl Span {
    fn end(self) -> usize {
        self.first + self.width
    }
}

/// `x weight` for each of some f32 weights, or for one in half precision, with `x` as `[batch, time, inputs]` in half precision.
#[derive(Debug)]
pub struct Linears {
    dims: [usize; 3],
    dtype: DType,
    weight_dtype: DType,
    format: Format,
    spans: Vec<Span>,
    pub sms: usize,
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
        let spans = weights.iter().scan(0, |next, weight| {
            let span = Span { first: *next, width: weight.shape[1] };
            *next = span.end().next_multiple_of(BLOCK);
            Some(span)
        });
        let sms = device.client().properties().hardware.num_streaming_multiprocessors? as usize;
        let (dtype, weight_dtype) = (x.dtype, weights[0].dtype);
        let kernel = Self { dims: x.shape.dims(), dtype, weight_dtype, format, spans: spans.collect(), sms };
        let [batch, time, inputs] = kernel.dims;
        let widest = Spec::new(
            [batch, time, kernel.columns(BLOCK).max(inputs.next_multiple_of(VECTOR16_LEN))],
            x.dtype,
        );
        check_fits(device, "the joined rows", &widest, VECTOR16_LEN).ok()?;
        check_fits(device, "the joined gradients", &Spec { dtype: DType::F32, ..kernel.joined() }, 1).ok()?;
        Some(kernel)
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
        if self.weight_dtype == self.dtype && self.columns(1) == self.columns(BLOCK) {
            let weight = contiguous(weights[0].clone());
            if is_vector16_aligned(&weight, &[self.columns(1)]) {
                return weight;
            }
        }
        let weights = Vec::from_iter(weights.iter().map(|weight| cast(weight.clone(), DType::F32)));
        let joined = empty(&weights[0], &self.joined());
        let (rows, columns) = (self.dims[2], self.columns(BLOCK));
        // A few elements of a huge tensor can lie further apart than an index reaches.
        let can_index = |weight: &CubeTensor| weight.handle.size() / 4 <= i32::MAX as u64;
        let bind = |index: usize| {
            let weight = &weights[index.min(weights.len() - 1)];
            let weight = if can_index(weight) { weight.clone() } else { contiguous(weight.clone()) };
            let span = self.spans.get(index).copied().unwrap_or(Span { first: columns, width: 0 });
            let [row_stride, column_stride] = [0, 1].map(|axis| weight.meta.strides()[axis] as u32);
            let [first, end, padded_end] =
                [span.first, span.end(), span.end().next_multiple_of(BLOCK)].map(|column| column as u32);
            WeightLaunch::new(weight.into_buffer_arg(), row_stride, column_stride, first, end, padded_end)
        };
        // SAFETY: reads are clamped to each weight's columns, and threads past the last 16-byte vector do nothing.
        unsafe {
            weights::join_weights::launch_unchecked(
                &joined.client,
                grid(&joined.client, (rows * columns / VECTOR16_LEN).div_ceil(THREADS as usize)),
                CubeDim::new_1d(THREADS),
                (0..self.bound_weights()).map(bind).collect(),
                joined.clone().into_buffer_arg(),
                rows as u32,
                (columns / VECTOR16_LEN) as u32,
                (weights[0].meta.strides()[0] == 1).into(),
                self.format,
            );
        }
        joined
    }

    fn bound_weights(&self) -> usize {
        if self.spans.len() == 1 { 1 } else { MOST_WEIGHTS }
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
        let (inputs, Span { first, width }) = (self.dims[2], self.spans[index]);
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

    /// The product of `x` with each of the [joined](Self::join) weights.
    pub fn project(&self, x: CubeTensor, joined: &CubeTensor) -> Vec<CubeTensor> {
        let x = Strided::tokens(x);
        // Rows that start at whole cache lines are quicker to write and to read.
        let y =
            self.per_token(joined, self.columns(if self.columns(1) > BLOCK { BLOCK } else { VECTOR16_LEN }));
        let clusters = Clusters::new(self.blocks(), self.sms);
        let cut = Cut::alone(self.blocks(), clusters);
        let (count, dim, launch) = persistent(joined, cut.clusters(clusters) * clusters.cubes);
        // SAFETY: TMA keeps within the operands and the result.
        unsafe {
            kernel::project::launch_unchecked(
                &joined.client,
                count,
                dim,
                launch,
                clusters.cubes as u32,
                cut.launch_arg(),
                x.whole(),
                Strided::dense(joined).whole(),
                y.map(STAGING_ROWS),
                self.format,
            );
        }
        self.spans.iter().map(|&span| self.columns_of(&y, span)).collect()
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
        let ([batch, time, width], x) = (self.dims, Strided::tokens(x));
        let no_grad = |span: &Span| zeros(joined, &Spec::new([batch, time, span.width], self.dtype));
        let y_grads: Vec<_> = (output_grads.into_iter().zip(&self.spans))
            .map(|(grad, span)| Strided::tokens(grad.unwrap_or_else(|| no_grad(span))))
            .collect();
        let parts = (0..self.bound_weights()).map(|index| match self.spans.get(index) {
            Some(span) => y_grads[index].part((span.first / BLOCK) as u32, SIDE),
            None => y_grads[0].part(u32::MAX, SIDE),
        });

        let ([tokens, rows, columns], wants_weights) = (self.blocks(), wanted[1]);
        let clusters = Clusters::new(self.blocks(), self.sms);
        let deal = Deal::best(
            [if wants_weights { rows } else { 0 }, tokens, columns],
            [if wanted[0] { tokens } else { 0 }, columns, rows],
            clusters,
        );
        let x_grad = wanted[0].then(|| self.per_token(joined, width.next_multiple_of(VECTOR16_LEN)));
        let slices = deal.weights.slices;
        let (adds, length) =
            (earlier.is_some() && slices == 1, if wants_weights { slices * self.grad_len() } else { 4 });
        let partials = earlier
            .clone()
            .filter(|_| adds)
            .unwrap_or_else(|| empty(joined, &Spec::new([length], DType::F32)));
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
                x.whole(),
                Strided::dense(joined).whole(),
                parts.collect(),
                x_grad.as_ref().unwrap_or(&x).map(STAGING_ROWS),
                WeightGradsLaunch::new(
                    partials.clone().into_buffer_arg(),
                    width as u32,
                    self.grad_len() as u32 / 2,
                    adds.into(),
                ),
                self.format,
            );
        }
        let grads = if slices == 1 { partials } else { sum_slices(partials, slices, self.grad_len()) };
        let grads = earlier.filter(|_| !adds).into_iter().fold(grads, CubeBackend::float_add);
        (x_grad.map(|rows| self.columns_of(&rows, Span { first: 0, width })), wants_weights.then_some(grads))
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
        let mut results = self.project(x, &joined);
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
        [x_grad].into_iter().chain((0..self.spans.len()).map(weight_grad)).collect()
    }
}

/// A matrix whose rows start at whole 16-byte vectors, as TMA needs.
pub struct Strided {
    tensor: CubeTensor,
    dims: [usize; 2],
    pitch: usize,
}

impl Strided {
    pub fn dense(tensor: &CubeTensor) -> Self {
        let dims = tensor.meta.shape().dims();
        Self { tensor: tensor.clone(), dims, pitch: dims[1] }
    }

    /// The rows of a `[batch, time, width]` tensor, copied only if they have to be.
    pub fn tokens(tensor: CubeTensor) -> Self {
        let [batch, time, width] = tensor.meta.shape().dims();
        let (dims, (tensor, pitch)) = ([batch * time, width], token_rows(tensor, 1));
        if is_vector16_aligned(&tensor, &[pitch]) {
            return Self { tensor, dims, pitch };
        }
        let pitch = width.next_multiple_of(VECTOR16_LEN);
        Self { tensor: Rows::of(tensor).padded(pitch), dims, pitch }
    }

    fn map(&self, box_rows: u32) -> TensorMapArg<Tiled> {
        let view = view(&self.tensor, 0, Metadata::new(self.dims, [self.pitch, 1]));
        let boxes = TiledArgs { tile_size: [box_rows as usize, BLOCK].into() };
        TensorMapArg::new(boxes, view.into_tensor_arg(), dtype_to_storage_type(self.tensor.dtype))
            .with_swizzle(TensorMapSwizzle::B128)
    }

    pub fn part(&self, first_block: u32, box_rows: u32) -> PartLaunch {
        PartLaunch::new(self.map(box_rows), first_block, self.dims[1].div_ceil(2) as u32)
    }

    pub fn whole(&self) -> SequenceArg<Part> {
        [self.part(0, SIDE)].into()
    }
}

/// The memory of `tensor` from element `first` on.
fn view(tensor: &CubeTensor, first: usize, meta: Metadata) -> CubeTensor {
    let handle = tensor.handle.clone().offset_start((first * tensor.dtype.size()) as u64);
    CubeTensor::new(tensor.client.clone(), handle, meta, tensor.device.clone(), tensor.dtype)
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

fn sum_slices(partials: CubeTensor, slices: usize, len: usize) -> CubeTensor {
    let (sum, quads) = (empty(&partials, &Spec::new([len], DType::F32)), len / 4);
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
        );
    }
    sum
}
