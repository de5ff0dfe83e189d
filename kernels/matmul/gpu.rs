//! Plans the products on a GPU, from the shapes and the device alone.

use std::sync::Arc;

use burn::{backend::cubecl::dtype_to_storage_type, tensor::DType};
use burn_cubecl::{
    CubeDevice,
    kernel::{cast, into_contiguous_aligned},
    tensor::CubeTensor,
};
use cubecl::{prelude::TensorBinding, zspace::metadata::Metadata};
use cubek::{
    matmul::{
        definition::{MatmulElems, MatmulGlobalElems},
        launch::launch_ref,
        multi_level::{Strategy, routines::batch::simple::SimpleArgs},
        routine::BlueprintStrategy,
    },
    std::InputBinding,
};

pub use super::few_rows::MAX_ROWS as MAX_STEP_ROWS;
use super::{
    accumulating::{Accumulating, ThenAdd},
    cooperative,
    few_rows::FewRows,
    large_tiles,
    portable::{Matrices, product},
    tiling::LONG_SUM,
};
#[cfg(feature = "cuda")]
use super::{hopper, mma};
use crate::common::{
    Kernel, Spec, forward_only,
    gpu::{
        column_sums,
        cube::{empty, is_cuda, processors, required, unpack},
        token_rows,
    },
    warn_once, with_single_step,
};

/// The side of the square of outputs that one cube computes, roughly.
const TILE: usize = 128;
const CUBES_PER_PROCESSOR: usize = 2;
/// A shorter slice would spend more on writing its result than on computing it.
const MIN_SLICE_TOKENS: usize = 256;

/// One kernel for the products of `x` with each of `weights`, where the device has one for them. The results have
/// these `widths`, which are the weights' own or cover the only one.
pub fn joined(
    device: &CubeDevice,
    x: &Spec,
    weights: &[Spec],
    widths: &[usize],
) -> Option<Arc<dyn Kernel<CubeTensor>>> {
    // Joining copies the weights, which costs more than a single step's whole product.
    if FewRows::plan(x).is_some() { None } else { on_hopper(device, x, weights, widths) }
}

/// What [`joined`] or [`single`] computes with f32 weights, as a kernel that sums their gradients.
pub fn accumulating(
    device: &CubeDevice,
    x: &Spec,
    weights: &[Spec],
    widths: &[usize],
) -> Option<Arc<dyn Accumulating>> {
    #[cfg(feature = "cuda")]
    if let Some(kernel) = hopper::Linears::new(device, x, weights) {
        return Some(Arc::new(hopper::AccumulatingLinears(kernel.in_parts(widths)?)));
    }
    let ([weight], [_]) = (weights, widths) else { return None };
    Some(Arc::new(ThenAdd { product: single(device, x, weight.clone()), weight: weight.clone() }))
}

/// One kernel for the products of a single step's tokens with each weight, which has no backward.
pub fn step(x: &Spec) -> Option<Arc<dyn Kernel<CubeTensor>>> {
    FewRows::plan(x).map(forward_only)
}

/// One kernel for layers that may be frozen, and may have adapters.
#[cfg(feature = "cuda")]
pub fn layers(
    device: &CubeDevice,
    x: &Spec,
    layers: &[hopper::Layer],
) -> Option<Arc<dyn Kernel<CubeTensor>>> {
    let kernel: Arc<dyn hopper::Layers> = hopper::layers(device, x, layers)?.into();
    FewRows::plan(x).is_none().then_some(kernel)
}

#[cfg_attr(not(feature = "cuda"), expect(unused_variables, reason = "only Hopper has one"))]
fn on_hopper(
    device: &CubeDevice,
    x: &Spec,
    weights: &[Spec],
    widths: &[usize],
) -> Option<Arc<dyn Kernel<CubeTensor>>> {
    #[cfg(feature = "cuda")]
    if let Some(kernel) = hopper::Linears::new(device, x, weights) {
        return Some(Arc::new(kernel.in_parts(widths)?));
    }
    None
}

/// The kernel for the product of `x` and `weight`.
pub fn single(device: &CubeDevice, x: &Spec, weight: Spec) -> Arc<dyn Kernel<CubeTensor>> {
    let is_rounded = weight.dtype.size() > x.dtype.size() || weight.dtype == x.dtype;
    let general = Linear { saved: is_rounded.then(|| Spec::new(weight.shape.clone(), x.dtype)) };
    let width = weight.shape[1];
    let whole = on_hopper(device, x, &[weight], &[width]).unwrap_or_else(|| Arc::new(general));
    with_single_step(whole, FewRows::plan(x))
}

/// `x weight`, for `x` as `[batch, time, inputs]` and `weight` as `[inputs, outputs]`.
#[derive(Debug)]
struct Linear {
    /// The weight in the dtype of `x`, which is what the products read. One in another half precision is converted
    /// again for the backward, since a copy would undo what it saves.
    saved: Option<Spec>,
}

impl Kernel<CubeTensor> for Linear {
    fn saved(&self) -> Vec<Spec> {
        Vec::from_iter(self.saved.clone())
    }

    fn forward(&self, inputs: Vec<Option<CubeTensor>>, save: bool) -> Vec<CubeTensor> {
        let [x, weight] = unpack(inputs).map(required);
        let weight = converted(weight, x.dtype);
        let y = project(x, matrix(&weight));
        [y].into_iter().chain((save && self.saved.is_some()).then_some(weight)).collect()
    }

    fn backward(
        &self,
        inputs: Vec<Option<CubeTensor>>,
        saved: Vec<CubeTensor>,
        output_grads: Vec<Option<CubeTensor>>,
        wanted: &[bool],
    ) -> Vec<Option<CubeTensor>> {
        let [x, weight] = unpack(inputs).map(required);
        let y_grad = output_grads.into_iter().flatten().next().expect("the only output has a gradient");
        let (y_grad, _) = token_rows(y_grad, 1);
        let operand = || saved.into_iter().next().unwrap_or_else(|| converted(weight.clone(), x.dtype));
        vec![
            wanted[0].then(|| input_grad(y_grad.clone(), matrix(&operand()))),
            wanted[1].then(|| cast(weight_grad(x, y_grad), weight.dtype)),
        ]
    }
}

/// One half precision becomes the other through f32, which every device can do.
fn converted(weight: CubeTensor, dtype: DType) -> CubeTensor {
    let between = if weight.dtype == dtype { dtype } else { DType::F32 };
    cast(cast(into_contiguous_aligned(weight), between), dtype)
}

fn project(x: CubeTensor, weight: Matrices) -> CubeTensor {
    let [batch, time, _] = x.meta.shape().dims();
    let (spec, x) = (Spec::new([batch, time, weight.dims[2]], x.dtype), token_slices(x, 1));
    let y = empty(&x.tensor, &spec);
    multiply(x, weight, &y);
    y
}

fn input_grad(y_grad: CubeTensor, weight: Matrices) -> CubeTensor {
    let ([batch, time, outputs], weight) = (y_grad.meta.shape().dims(), weight.transposed());
    if outputs >= LONG_SUM
        && let Some(partials) = large_tiles::in_slices(&token_slices(y_grad.clone(), 1), &weight)
    {
        return tokens_from_slices(partials, [batch, time]);
    }
    project(y_grad, weight)
}

/// [`sum_of_slices`], with its rows as `[batch, time]`.
pub(super) fn tokens_from_slices(partials: CubeTensor, [batch, time]: [usize; 2]) -> CubeTensor {
    let width = partials.meta.shape()[2];
    let meta = Metadata::new([batch, time, width], [time * width, width, 1]);
    CubeTensor { meta: Box::new(meta), ..sum_of_slices(partials) }
}

/// `xᵀ y_grad` in f32. Where that is too small to fill the device, slices of the tokens are
/// multiplied side by side and then added in order.
fn weight_grad(x: CubeTensor, y_grad: CubeTensor) -> CubeTensor {
    let ([batch, time, inputs], outputs) = (x.meta.shape().dims(), y_grad.meta.shape()[2]);
    let (x, _) = token_rows(x, 1);
    let [x_rows, grad_rows] = [&x, &y_grad].map(|tensor| token_slices(tensor.clone(), 1));
    #[cfg(feature = "cuda")]
    if let Some(partials) = mma::weight_grad(&x_rows, &grad_rows) {
        return sum_of_slices(partials);
    }
    if let Some(partials) = cooperative::weight_grad(&x_rows, &grad_rows)
        .or_else(|| large_tiles::in_slices(&x_rows.transposed(), &grad_rows))
    {
        return sum_of_slices(partials);
    }
    let slices = split_k(&x, [inputs, batch * time, outputs]);
    let partials = empty(&x, &Spec::new([slices, inputs, outputs], DType::F32));
    multiply(token_slices(x, slices).transposed(), token_slices(y_grad, slices), &partials);
    sum_of_slices(partials)
}

/// Adds the f32 results of split-K slices, `[slices, rows, columns]`, in order.
pub(super) fn sum_of_slices(partials: CubeTensor) -> CubeTensor {
    match partials.meta.shape().dims() {
        [1, rows, columns] => {
            CubeTensor { meta: Box::new(Metadata::new([rows, columns], [columns, 1])), ..partials }
        }
        [slices, rows, columns] => {
            column_sums(&partials, [slices, 1, rows * columns], 0..1, &[rows, columns])
        }
    }
}

/// The number of equal slices of the tokens for a weight's gradient.
fn split_k(x: &CubeTensor, [inputs, tokens, outputs]: [usize; 3]) -> usize {
    let tiles = inputs.div_ceil(TILE) * outputs.div_ceil(TILE);
    let most = (CUBES_PER_PROCESSOR * processors(&x.client) / tiles).min(tokens / MIN_SLICE_TOKENS);
    (2..=most).rfind(|&slices| tokens.is_multiple_of(slices)).unwrap_or(1)
}

fn stacked(tensor: CubeTensor, dims: [usize; 3], pitch: usize) -> Matrices {
    Matrices { tensor, dims, strides: [dims[1] * pitch, pitch, 1] }
}

/// The rows of a `[batch, time, width]` tensor, in equal slices.
fn token_slices(tensor: CubeTensor, slices: usize) -> Matrices {
    let [batch, time, width] = tensor.meta.shape().dims();
    let (tensor, pitch) = token_rows(tensor, 1);
    stacked(tensor, [slices, batch * time / slices, width], pitch)
}

fn matrix(weight: &CubeTensor) -> Matrices {
    let ([inputs, outputs], strides) = (weight.meta.shape().dims(), weight.meta.strides());
    Matrices {
        tensor: weight.clone(),
        dims: [1, inputs, outputs],
        strides: [inputs * strides[0].max(strides[1]), strides[0], strides[1]],
    }
}

/// Fills the contiguous `result` with `left right`, summed in f32. Tensor cores would round f32
/// operands to TF32, so only half precision goes to them.
fn multiply(left: Matrices, right: Matrices, result: &CubeTensor) {
    let dtype = left.tensor.dtype;
    if dtype != DType::F32 {
        #[cfg(feature = "cuda")]
        if mma::multiply(&left, &right, result) {
            return;
        }
        if cooperative::multiply(&left, &right, result) {
            return;
        }
        if tensor_core_strategies().into_iter().any(|strategy| launch(strategy, &left, &right, result)) {
            return;
        }
        if is_cuda(&result.device) {
            warn_once(format!(
                "a matrix product in {} takes the portable path (no tensor-core plan suits its shapes, which the debug log gives)",
                dtype.name()
            ));
        }
    }
    if !large_tiles::multiply(&left, &right, result) {
        product(left, right, result);
    }
}

/// cubek's, for what our own kernels leave, in the order that they are tried. The first has one tiling for all shapes, so it compiles the
/// fewest kernels.
fn tensor_core_strategies() -> [Strategy; 2] {
    [true, false].map(|multi_rows| {
        Strategy::SimpleCyclicCmma(BlueprintStrategy::Inferred(SimpleArgs {
            multi_rows,
            ..Default::default()
        }))
    })
}

/// Returns whether the device and the shapes allowed the strategy.
fn launch(strategy: Strategy, left: &Matrices, right: &Matrices, result: &CubeTensor) -> bool {
    let [operand, out] = [left.tensor.dtype, result.dtype].map(dtype_to_storage_type);
    let mut dtypes = MatmulElems::from_globals(&MatmulGlobalElems { lhs: operand, rhs: operand, out });
    let [lhs, rhs] = [left, right].map(|matrices| InputBinding::new(binding(matrices), operand));
    let ([batch, rows, _], columns) = (left.dims, right.dims[2]);
    let out = binding(&stacked(result.clone(), [batch, rows, columns], columns));
    let strategy = strategy.into();
    launch_ref(&strategy, &result.client, lhs, rhs, out, &mut dtypes)
        .inspect_err(|error| {
            log::debug!("{strategy} cannot multiply {:?} by {:?}: {error}", left.dims, right.dims)
        })
        .is_ok()
}

fn binding(Matrices { tensor, dims, strides }: &Matrices) -> TensorBinding {
    CubeTensor { meta: Box::new(Metadata::new(*dims, *strides)), ..tensor.clone() }.binding()
}
