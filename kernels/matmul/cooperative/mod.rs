//! Half-precision products on Vulkan's cooperative matrices, in whichever shape the adapter has.

mod half_copy;
mod kernel;
pub mod rounded;
mod scaling;

use burn::tensor::DType;
use burn_cubecl::tensor::CubeTensor;
use cubecl::prelude::*;

use self::{
    kernel::{DEPTH, Fragments, HALVES, OperandLaunch, PLANES},
    scaling::ExponentsLaunch,
};
use super::{
    portable::Matrices,
    tiling::{Lines, Tiling},
};
use crate::common::gpu::{
    baseline::{Launch, element},
    fragment_shapes::{COOPERATIVE_SHARED_BYTES, FragmentShape, fragment_shapes},
};

/// The largest fragments in which the adapter multiplies `dtype` into f32 sums.
fn fragments(client: &Client, dtype: DType) -> Option<Fragments> {
    let units = PLANES * client.properties().hardware.plane_size_max as usize;
    fragment_shapes(client, dtype)
        .into_iter()
        .map(|FragmentShape { rows, columns, depth }| Fragments { rows, columns, depth, units })
        // Each unit copies at least one vector of each operand.
        .find(|fragments| fragments.tile().iter().all(|lines| lines * DEPTH / HALVES >= units))
}

/// Fills the contiguous `result` with `left right`. Returns whether the adapter and the strides allowed that.
pub(super) fn multiply(left: &Matrices, right: &Matrices, result: &CubeTensor) -> bool {
    Product::new(left, right)
        .filter(Product::has_whole_rows)
        .map(|product| product.run(result, false))
        .is_some()
}

/// `xᵀ y_grad` in f32, for `[1, tokens, width]` matrices, as a result for each split-K slice. `None` if the adapter
/// or the strides rule this kernel out.
pub(super) fn weight_grad(x: &Matrices, y_grad: &Matrices) -> Option<CubeTensor> {
    Product::new(&x.clone().transposed(), y_grad).filter(Product::has_whole_rows).map(Product::in_slices)
}

struct Product<'a> {
    operands: [Lines<'a>; 2],
    lines: [usize; 2],
    fragments: Fragments,
    tiling: Tiling,
    /// Those by which the operands' lines are [scaled](scaling), if they are.
    exponents: Option<(&'a CubeTensor, &'a CubeTensor)>,
}

impl<'a> Product<'a> {
    /// A row that is not [whole](Self::has_whole_rows) must be followed by zeros to the end of its last vector.
    fn new(left: &'a Matrices, right: &'a Matrices) -> Option<Self> {
        let fragments = fragments(&left.tensor.client, left.tensor.dtype)?;
        let (operands, tiling) = (Lines::of(left, right)?, Tiling::new(left, right, fragments.tile())?);
        let is_aligned = operands.iter().all(|operand| operand.pitch.is_multiple_of(HALVES));
        is_aligned.then_some(Self {
            operands,
            lines: [left.dims[1], right.dims[2]],
            fragments,
            tiling,
            exponents: None,
        })
    }

    fn has_whole_rows(&self) -> bool {
        self.operands.iter().all(|operand| operand.width.is_multiple_of(HALVES))
    }

    /// The f32 results of as many split-K slices as fill the device.
    fn in_slices(self) -> CubeTensor {
        let beside = self.operands[0].tensor;
        let tiling = self.tiling.split(&beside.client);
        let partials = tiling.partials(beside);
        Self { tiling, ..self }.run(&partials, false);
        partials
    }

    /// Fills the contiguous `result`, or `adds` to it.
    fn run(&self, result: &CubeTensor, adds: bool) {
        let stages = self.fragments.stages(self.operands.each_ref().map(|operand| operand.is_along));
        assert!(
            (self.fragments.stored_vectors()..=COOPERATIVE_SHARED_BYTES / (2 * HALVES))
                .contains(&stages[1].end())
        );
        // Its shared memory passes the baseline, which is no limit for these adapters.
        let launch = Launch::new(result, self.tiling.cubes(), self.fragments.units, 0);
        let [left, right] = [0, 1].map(|side| {
            let Lines { tensor, pitch, .. } = self.operands[side];
            OperandLaunch::new(launch.bind(tensor), pitch / HALVES, self.lines[side])
        });
        let exponents = self
            .exponents
            .map(|(rows, columns)| ExponentsLaunch::new(launch.bind(rows), launch.bind(columns)));
        // SAFETY: loads and stores are masked by the sizes, every row has room for whole vectors, and the
        // lines and the tiling have checked that the indices fit.
        unsafe {
            kernel::multiply::launch_unchecked(
                &launch.client,
                launch.grid(),
                launch.dim(),
                if self.tiling.columns.is_multiple_of(4) { 4 } else { 1 },
                left,
                right,
                exponents.into(),
                launch.bind(result),
                self.tiling.sizes(result),
                adds.into(),
                stages,
                self.fragments,
                [self.operands[0].tensor.dtype, result.dtype].map(element),
            );
        }
    }
}
