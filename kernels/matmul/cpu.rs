//! A linear layer's product and its two gradients, a tile of the result at a time.
//!
//! Each element is one sum in the order of its terms. So neither the threads nor the other rows of a
//! batch change it, and the tiles are free to follow both.

use std::{iter::zip, marker::PhantomData, mem::MaybeUninit, sync::Arc};

use burn::{
    backend::{Flex, TensorMetadata, flex::FlexTensor, ops::FloatTensorOps},
    tensor::DType,
};
use rayon::prelude::*;

use super::half_rows::{HalfLines, HalfRows};
use crate::common::{
    Kernel, Spec,
    cpu::{
        float::{Float, lanes},
        matrix::Matrix,
        memory::room_for,
        product::{Product, STREAMED_TERMS, Shape, Streamed},
        tensor::{Line, Rows, finish},
    },
    present,
};

/// A tile's rows, the terms that it takes at once, and its columns. With sides that are no powers of
/// two, its rows spread over all of a cache's sets.
const TILE: [usize; 3] = [240, 256, 96];
/// Up to this many rows, reading the right operand is all of the cost.
const FEW_ROWS: usize = 8;
/// A smaller share of multiplications is not worth waking a thread for.
const MIN_TASK_WORK: usize = 1 << 16;

/// `[batch, time, inputs]` times `[inputs, outputs]`, which is rounded to the dtype of the first.
#[derive(Debug, Default)]
pub struct Linear<F>(PhantomData<F>);

impl<F: Float> Kernel<FlexTensor> for Linear<F> {
    fn saved(&self) -> Vec<Spec> {
        Vec::new()
    }

    fn forward(&self, inputs: Vec<Option<FlexTensor>>, _: bool) -> Vec<FlexTensor> {
        let [x, weight] = present(inputs);
        let y = multiply(Stored::<F>::new(&x).operand(), Stored::weight(&weight, x.dtype()).operand());
        vec![finish(y, &Spec::new([x.shape()[0], x.shape()[1], weight.shape()[1]], x.dtype()))]
    }

    fn backward(
        &self,
        inputs: Vec<Option<FlexTensor>>,
        _: Vec<FlexTensor>,
        output_grads: Vec<Option<FlexTensor>>,
        wanted: &[bool],
    ) -> Vec<Option<FlexTensor>> {
        let (inputs, [y_grad]) = (present::<_, 2>(inputs), present(output_grads));
        let weight = Stored::weight(&inputs[1], inputs[0].dtype());
        let stored = [Stored::<F>::new(&inputs[0]), weight, Stored::new(&y_grad)];
        let [x, weight, y_grad] = stored.each_ref().map(Stored::operand);
        let gradient = |index: usize, left, right| {
            let spec = Spec::new(inputs[index].shape(), inputs[index].dtype());
            wanted[index].then(|| finish(multiply(left, right), &spec))
        };
        let (x_grad, weight_grad) =
            rayon::join(|| gradient(0, y_grad, weight.transposed()), || gradient(1, x.transposed(), y_grad));
        vec![x_grad, weight_grad]
    }
}

/// A tensor as a matrix whose columns are its last axis.
struct Stored<F> {
    lines: Storage<Rows<F>, HalfRows>,
    dims: [usize; 2],
    is_transposed: bool,
}

#[derive(Clone, Copy)]
enum Storage<Wide, Half> {
    Wide(Wide),
    /// Widened a tile at a time, so that no wide copy of the whole exists.
    Half(Half),
}

impl<F: Float> Stored<F> {
    fn new(tensor: &FlexTensor) -> Self {
        Self::with(tensor, |lines| Storage::Wide(Rows::new(Some(&lines), lines.shape()[1])))
    }

    /// A weight as a product in `dtype` reads it.
    fn weight(weight: &FlexTensor, dtype: DType) -> Self {
        let is_exact = dtype == DType::F32 && HalfRows::holds(weight.dtype());
        let weight = if is_exact { weight.clone() } else { Flex::float_cast(weight.clone(), dtype.into()) };
        match HalfRows::holds(weight.dtype()) {
            true => Self::with(&weight, |lines| Storage::Half(HalfRows::new(lines))),
            false => Self::new(&weight),
        }
    }

    fn with(tensor: &FlexTensor, store: impl FnOnce(FlexTensor) -> Storage<Rows<F>, HalfRows>) -> Self {
        let shape = tensor.shape();
        let columns = shape[shape.len() - 1];
        let dims = [shape.num_elements() / columns, columns];
        let matrix = match shape.len() {
            2 => tensor.clone(),
            _ => Flex::float_reshape(tensor.clone(), dims.into()),
        };
        let is_transposed = matches!(matrix.layout().strides(), [1, step] if *step > 1);
        let lines = if is_transposed { Flex::float_swap_dims(matrix, 0, 1) } else { matrix };
        Self { lines: store(lines), dims, is_transposed }
    }

    fn operand(&self) -> Operand<'_, F> {
        let lines = match &self.lines {
            Storage::Wide(rows) => Storage::Wide(rows.along(0, [0; 3])),
            Storage::Half(rows) => Storage::Half(rows.lines()),
        };
        Operand { lines, dims: self.dims, is_transposed: self.is_transposed }
    }
}

#[derive(Clone, Copy)]
struct Operand<'a, F> {
    /// Its rows or, if it is transposed, its columns.
    lines: Storage<Line<'a, F>, HalfLines<'a>>,
    dims: [usize; 2],
    is_transposed: bool,
}

impl<'a, F: Float> Operand<'a, F> {
    fn transposed(self) -> Self {
        Self { dims: [self.dims[1], self.dims[0]], is_transposed: !self.is_transposed, ..self }
    }

    /// The lines of the part with this first element and these sides. Halves are widened into `buffer`.
    fn part(self, mut corner: [usize; 2], mut sides: [usize; 2], buffer: &'a mut Vec<F>) -> Line<'a, F> {
        if self.is_transposed {
            corner.reverse();
            sides.reverse();
        }
        match self.lines {
            Storage::Wide(lines) => lines.skip(corner[0]).skip_columns(corner[1]).take_columns(sides[1]),
            Storage::Half(lines) => lines.widen(corner, sides, buffer),
        }
    }
}

fn multiply<F: Float>(left: Operand<F>, right: Operand<F>) -> Vec<F> {
    let ([rows, terms], columns) = (left.dims, right.dims[1]);
    let threads = rayon::current_num_threads().min((rows * terms * columns).div_ceil(MIN_TASK_WORK));
    let sides @ [height, _, width] = tile_sides([rows, terms, columns], right.is_transposed, threads);

    let mut result = room_for(rows * columns);
    let mut tiles = Vec::new();
    for (band, rows) in result.spare_capacity_mut()[..rows * columns].chunks_mut(height * columns).enumerate()
    {
        let first = tiles.len();
        let corners = (0..columns).step_by(width).map(|column| [band * height, column]);
        tiles.extend(corners.map(|corner| (corner, Vec::with_capacity(height))));
        for row in rows.chunks_mut(columns) {
            zip(&mut tiles[first..], row.chunks_mut(width)).for_each(|((_, parts), part)| parts.push(part));
        }
    }
    // Enough tiles to pay for their scratch, and no more, so that a slow core holds up no other.
    let task_tiles = tiles.len().div_ceil(threads).min(if threads > 1 { 16 } else { usize::MAX });
    tiles.par_chunks_mut(task_tiles).for_each(|tiles| {
        let mut scratch = Scratch::new(sides, left.is_transposed);
        tiles.iter_mut().for_each(|(corner, out)| scratch.compute(left, right, *corner, out));
    });
    // SAFETY: every part of every row is in a tile, and `compute` writes all of its tile.
    unsafe { result.set_len(rows * columns) };
    result
}

/// [`TILE`], fitted to the product and to the threads.
fn tile_sides([rows, terms, columns]: [usize; 3], is_right_transposed: bool, threads: usize) -> [usize; 3] {
    // With few rows, a tile follows the right operand's lines, which the processor then reads ahead.
    let [_, depth, width] = match (rows <= FEW_ROWS, is_right_transposed) {
        (true, true) => [rows, 2048, 32],
        (true, false) => [rows, STREAMED_TERMS, columns.div_ceil(threads).next_multiple_of(32).min(1024)],
        (false, _) => TILE,
    };
    let bands = rows.div_ceil(TILE[0]).next_multiple_of(threads.div_ceil(columns.div_ceil(width)));
    [rows.div_ceil(bands).next_multiple_of(FEW_ROWS).min(rows), depth.min(terms), width.min(columns)]
}

/// Copies of a tile's operands that lie close together, and its sums.
struct Scratch<F> {
    /// Only for a transposed left operand, of whose lines a product reads a little at a time.
    left: Option<Matrix<F>>,
    right: Matrix<F>,
    sums: Matrix<F>,
    /// For the parts of the left and the right operand.
    widened: [Vec<F>; 2],
    depth: usize,
}

impl<F: Float> Scratch<F> {
    fn new([height, depth, width]: [usize; 3], is_left_transposed: bool) -> Self {
        let left = is_left_transposed.then(|| Matrix::new(depth, height));
        Self {
            left,
            right: Matrix::new(depth, width),
            sums: Matrix::new(height, width),
            widened: Default::default(),
            depth,
        }
    }

    fn compute(
        &mut self,
        left: Operand<F>,
        right: Operand<F>,
        corner: [usize; 2],
        out: &mut [&mut [MaybeUninit<F>]],
    ) {
        let (rows, columns) = (out.len(), out[0].len());
        let can_stream = !left.is_transposed && !right.is_transposed && columns.is_multiple_of(lanes::<F>());
        for term in (0..left.dims[1]).step_by(self.depth) {
            let terms = self.depth.min(left.dims[1] - term);
            let [left_buffer, right_buffer] = &mut self.widened;
            let lines = left.part([corner[0], term], [rows, terms], left_buffer);
            let right_lines = right.part([term, corner[1]], [terms, columns], right_buffer);
            if can_stream && term > 0 && terms == STREAMED_TERMS {
                let out = self.sums.grid_mut(0).first_columns::<F>(columns);
                Streamed { out, left: lines, right: right_lines, rows }.add();
                continue;
            }
            match right.is_transposed {
                true => self.right.load_columns(right_lines, columns),
                false => self.right.load_rows(right_lines, terms),
            }
            let product = match &mut self.left {
                Some(copy) => {
                    copy.load_rows(lines, terms);
                    Product::of(copy.line(0), [terms, rows], Shape::Full).transposed()
                }
                None => Product::of(lines, [rows, terms], Shape::Full),
            };
            let (sums, right) = (self.sums.grid_mut(0).first_columns::<F>(columns), self.right.grid(0));
            if term == 0 { product.set(sums, right) } else { product.add(sums, right) }
        }
        for (row, out) in out.iter_mut().enumerate() {
            out.write_copy_of_slice(&self.sums.row(row)[..columns]);
        }
    }
}

/// A linear layer's product, for an input of this dtype.
pub fn linear(dtype: DType) -> Arc<dyn Kernel<FlexTensor>> {
    match dtype {
        DType::F64 => Arc::new(Linear::<f64>::default()),
        _ => Arc::new(Linear::<f32>::default()),
    }
}
