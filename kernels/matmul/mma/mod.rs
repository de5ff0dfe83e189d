//! Half-precision products by `mma.sync`, for the NVIDIA cards from Ampere on that have no `wgmma`.

mod kernel;

use burn::tensor::DType;
use burn_cubecl::tensor::CubeTensor;
use cubecl::prelude::*;

use self::kernel::{COLUMN_BLOCKS, Config, STAGE_BYTES, SizesLaunch, WARPGROUPS};
use super::portable::Matrices;
use crate::common::{
    Spec,
    gpu::cube::{empty, processors},
    tile::{
        Engine, Format, LaunchLaunch, MatrixLaunch, SIDE, THREADS, VECTOR16_LEN,
        arguments::{buffer, format},
        hardware, is_vector16_aligned,
    },
};

const MOST_STAGES: u32 = 3;
const TASK_ROWS: usize = (WARPGROUPS * SIDE) as usize;
const TASK_COLUMNS: usize = (COLUMN_BLOCKS * SIDE) as usize;
/// What it costs, in steps, to store a task's f32 result and to add it to the other slices'.
const SLICE_STEPS: usize = 8;

/// `xᵀ y_grad` in f32, for `[1, tokens, width]` matrices, as a result for each of the split-K slices with which that is
/// quickest. `None` if the card or the strides rule this kernel out.
pub(super) fn weight_grad(x: &Matrices, y_grad: &Matrices) -> Option<CubeTensor> {
    stages(&x.tensor)?;
    let ([_, tokens, rows], columns) = (x.dims, y_grad.dims[2]);
    let (tasks, sms) =
        (rows.div_ceil(TASK_ROWS) * columns.div_ceil(TASK_COLUMNS), processors(&x.tensor.client));
    let steps = |slices: usize| tokens.div_ceil(SIDE as usize).div_ceil(slices);
    // At most three rounds, which bounds the size of the slices' results.
    let best = (1..=(3 * sms / tasks).max(1))
        .min_by_key(|&slices| (tasks * slices).div_ceil(sms) * (steps(slices) + SLICE_STEPS))?;
    let depth = tokens.min(steps(best) * SIDE as usize);
    let slices = tokens.div_ceil(depth);
    let sliced = |whole: &Matrices| Matrices {
        tensor: whole.tensor.clone(),
        dims: [slices, depth, whole.dims[2]],
        strides: [depth * whole.strides[1], whole.strides[1], 1],
    };
    let result = empty(&x.tensor, &Spec::new([slices, rows, columns], DType::F32));
    launch(&sliced(x).transposed(), &sliced(y_grad), &result, tokens).then_some(result)
}

/// Fills the contiguous `result` with `left right`. Returns whether the card and the strides allowed that.
pub(super) fn multiply(left: &Matrices, right: &Matrices, result: &CubeTensor) -> bool {
    launch(left, right, result, left.dims[0] * left.dims[2])
}

/// The batch's last product is shorter, if its depths together come to `whole_depth`.
fn launch(left: &Matrices, right: &Matrices, result: &CubeTensor, whole_depth: usize) -> bool {
    let ([batch, rows, depth], columns) = (left.dims, right.dims[2]);
    let (Some(stages), Some((left_is_flipped, left_arg)), Some((right_is_flipped, right_arg))) =
        (stages(&left.tensor), operand(left), operand(right))
    else {
        return false;
    };
    if !columns.is_multiple_of(VECTOR16_LEN) || result.meta.num_elements() > i32::MAX as usize {
        return false;
    }
    let [row_tasks, column_tasks] = [rows.div_ceil(TASK_ROWS), columns.div_ceil(TASK_COLUMNS)];
    let tasks = batch * row_tasks * column_tasks;
    let cubes = tasks.min(processors(&result.client));
    let [rows, depth, columns, row_tasks, column_tasks, tasks, cubes] =
        [rows, depth, columns, row_tasks, column_tasks, tasks, cubes].map(|size| size as u32);
    let config = Config {
        left_is_along: !left_is_flipped,
        right_is_along: right_is_flipped,
        operands: format(&left.tensor),
        result: format(result),
        stages,
    };
    // SAFETY: copies and stores are masked by the sizes, and `operand` has checked that the indices fit. Only the
    // emulation touches the scratch buffer.
    unsafe {
        kernel::multiply::launch_unchecked(
            &result.client,
            CubeCount::new_1d(cubes),
            CubeDim::new_2d(THREADS, WARPGROUPS),
            LaunchLaunch::new(buffer(&left.tensor), cubes, Engine::Mma),
            SizesLaunch::new(rows, depth, whole_depth as u32, columns, row_tasks, column_tasks, tasks, cubes),
            left_arg,
            right_arg,
            buffer(result),
            config,
        );
    }
    true
}

/// The stages that the card's shared memory holds, if it can multiply this tensor.
fn stages(tensor: &CubeTensor) -> Option<u32> {
    let (_, shared_bytes) = hardware(&tensor.device).ok()?;
    let stages = (shared_bytes / STAGE_BYTES).min(MOST_STAGES);
    (matches!(tensor.dtype, DType::BF16 | DType::F16) && stages >= 2).then_some(stages)
}

/// Matrices whose rows, or else whose columns, are whole 16-byte vectors, and whether it is the columns.
fn operand(Matrices { tensor, dims, strides }: &Matrices) -> Option<(bool, MatrixLaunch)> {
    let is_flipped = strides[2] != 1;
    let (across, along) = if is_flipped { (2, 1) } else { (1, 2) };
    let steps = [strides[across], if dims[0] == 1 { 0 } else { strides[0] }, dims[along]];
    let can_index = tensor.handle.size() / 16 <= i32::MAX as u64;
    let [row, product, size] = steps.map(|elements| (elements / VECTOR16_LEN) as u32);
    // That format has f16 copied as it is, too.
    (strides[along] == 1 && is_vector16_aligned(tensor, &steps) && can_index)
        .then(|| (is_flipped, MatrixLaunch::new(buffer(tensor), row, product, size, Format::Bf16, false)))
}
