//! The matrix product on Hopper, cut into tasks by its shapes and the number of SMs alone.

mod kernel;

use burn::{backend::cubecl::dtype_to_storage_type, tensor::DType};
use burn_cubecl::tensor::CubeTensor;
use cubecl::{prelude::*, zspace::metadata::Metadata};

use self::kernel::{Sink, TASK_ROWS, TEAMS, TasksLaunch};
use crate::kernels::{
    Spec,
    cube::{empty, grid},
    portable::Matrices,
    tile::{
        Engine, Floats, FloatsLaunch, Format, LaunchLaunch, Matrix, MatrixLaunch, SIDE, THREADS, WideShape,
        hardware,
    },
};

/// The copy engine needs rows that start at multiples of 16 bytes, as do the result's stores.
const GRANULE: usize = 8;
/// What a step costs in cycles, by the blocks of columns in its task. Narrow ones wait for their operands.
const STEP_CYCLES: [(usize, usize); 3] = [(4, 1024), (2, 680), (1, 500)];
/// What it costs a task to store each of its blocks.
const BLOCK_CYCLES: usize = 500;
/// The f32s of the pieces' results that all SMs together write, and then add, in a cycle.
const SUMMED_PER_CYCLE: usize = 250;

/// A single matrix as the copy engine reads it.
struct Operand {
    map: TensorMapArg<Tiled>,
    transposed: bool,
}

impl Operand {
    fn new(Matrices { tensor, dims: [_, rows, columns], strides }: &Matrices) -> Option<Self> {
        let (transposed, shape, pitch) = match *strides {
            [_, pitch, 1] => (false, [*rows, *columns], pitch),
            [_, 1, pitch] => (true, [*columns, *rows], pitch),
            _ => return None,
        };
        let is_aligned =
            tensor.handle.offset_start.unwrap_or(0).is_multiple_of(16) && pitch.is_multiple_of(GRANULE);
        (is_aligned && pitch >= shape[1]).then(|| {
            let view = CubeTensor { meta: Box::new(Metadata::new(shape, [pitch, 1])), ..tensor.clone() };
            let boxes = TiledArgs { tile_size: [SIDE as usize; 2].into() };
            let map = TensorMapArg::new(boxes, view.into_tensor_arg(), dtype_to_storage_type(tensor.dtype));
            Self { map: map.with_swizzle(TensorMapSwizzle::B128), transposed }
        })
    }
}

struct Plan {
    rows: usize,
    columns: usize,
    steps: usize,
    blocks: usize,
    pieces: usize,
}

impl Plan {
    /// The plan that the model above gives the fewest cycles.
    fn new([rows, depth, columns]: [usize; 3], sms: usize, may_split: bool) -> Self {
        let steps = depth.div_ceil(SIDE as usize);
        // Equal pieces of whole steps, with none left empty.
        let pieces =
            (1..=if may_split { steps.min(sms) } else { 1 }).map(|most| steps.div_ceil(steps.div_ceil(most)));
        let can_index = |&pieces: &usize| pieces == 1 || pieces * rows * columns <= i32::MAX as usize;
        let plans = pieces.filter(can_index).flat_map(|pieces| {
            STEP_CYCLES.map(|(blocks, step_cycles)| {
                let plan = Self { rows, columns, steps, blocks, pieces };
                let task_cycles = plan.piece_steps() * step_cycles + blocks * BLOCK_CYCLES;
                let sum_cycles = if pieces > 1 { pieces * rows * columns / SUMMED_PER_CYCLE } else { 0 };
                (plan.tasks().div_ceil(sms) * task_cycles + sum_cycles, plan)
            })
        });
        plans.min_by_key(|(cycles, _)| *cycles).expect("one piece is always a plan").1
    }

    fn row_tasks(&self) -> usize {
        self.rows.div_ceil(TASK_ROWS as usize)
    }

    fn column_tasks(&self) -> usize {
        self.columns.div_ceil(self.blocks * SIDE as usize)
    }

    fn piece_steps(&self) -> usize {
        self.steps.div_ceil(self.pieces)
    }

    fn tasks(&self) -> usize {
        self.row_tasks() * self.column_tasks() * self.pieces
    }
}

/// `left right` for two single matrices, as a result of this spec, or `None` if the card or the
/// operands rule this kernel out. Only an f32 result is summed in pieces.
pub fn product(left: &Matrices, right: &Matrices, spec: &Spec) -> Option<CubeTensor> {
    let (beside, [_, rows, depth], columns) = (&left.tensor, left.dims, right.dims[2]);
    let format = match beside.dtype {
        DType::BF16 => Format::Bf16,
        DType::F16 => Format::F16,
        _ => return None,
    };
    if !matches!(hardware(&beside.device), Ok((Engine::Wgmma, _))) || !columns.is_multiple_of(GRANULE) {
        return None;
    }
    let operands = [Operand::new(left)?, Operand::new(right)?];
    let sms = beside.client.properties().hardware.num_streaming_multiprocessors? as usize;
    let plan = Plan::new([rows, depth, columns], sms, spec.dtype == DType::F32);
    let result = match plan.pieces {
        1 => empty(beside, spec),
        pieces => empty(beside, &Spec::new([pieces, rows, columns], DType::F32)),
    };

    let (buffer, cubes) = (result.clone().into_buffer_arg(), plan.tasks().min(sms));
    if spec.dtype == DType::F32 {
        launch::<Floats>(
            beside,
            &plan,
            cubes,
            format,
            operands,
            FloatsLaunch::new(buffer, 1, columns as u32),
        );
    } else {
        let granules = (columns / GRANULE) as u32;
        launch::<Matrix>(
            beside,
            &plan,
            cubes,
            format,
            operands,
            MatrixLaunch::new(buffer, granules, 0, granules, format, false),
        );
    }
    Some(match plan.pieces {
        1 => result,
        pieces => sum_pieces(result, pieces, spec),
    })
}

fn sum_pieces(partials: CubeTensor, pieces: usize, spec: &Spec) -> CubeTensor {
    let (sum, quads) = (empty(&partials, spec), spec.elements() / 4);
    // SAFETY: `partials` holds `pieces` results of `quads` quads each, and threads past those do nothing.
    unsafe {
        kernel::sum_pieces::launch_unchecked(
            &sum.client,
            grid(&sum.client, quads.div_ceil(THREADS as usize)),
            CubeDim::new_1d(THREADS),
            partials.into_buffer_arg(),
            sum.clone().into_buffer_arg(),
            pieces,
            quads,
        );
    }
    sum
}

fn launch<S: Sink>(
    beside: &CubeTensor,
    plan: &Plan,
    cubes: usize,
    format: Format,
    [left, right]: [Operand; 2],
    result: S::RuntimeArg,
) {
    let [rows, steps, row_tasks, column_tasks, pieces, piece_steps, blocks] = [
        plan.rows,
        plan.steps,
        plan.row_tasks(),
        plan.column_tasks(),
        plan.pieces,
        plan.piece_steps(),
        plan.blocks,
    ]
    .map(|count| count as u32);
    let no_scratch = empty(beside, &Spec::new([1], DType::F32)).into_buffer_arg();
    // SAFETY: the copy engine keeps within the operands, and stores are masked by the result's rows and columns.
    unsafe {
        kernel::multiply::launch_unchecked::<S>(
            &beside.client,
            CubeCount::new_1d(cubes as u32),
            CubeDim::new_2d(THREADS, TEAMS + 1),
            LaunchLaunch::new(no_scratch, cubes as u32, Engine::Wgmma),
            TasksLaunch::new(rows, steps, row_tasks, column_tasks, pieces, piece_steps),
            left.map,
            right.map,
            result,
            WideShape {
                blocks,
                left_transposed: left.transposed,
                right_transposed: right.transposed,
                format,
            },
        );
    }
}
