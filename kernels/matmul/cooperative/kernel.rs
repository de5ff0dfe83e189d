//! While a cube's planes multiply one step's terms in shared memory, it loads the next step's into registers.
//! The fragments are opaque, so the sums leave through shared memory too.

use cubecl::{
    cmma::{self, Matrix, MatrixIdent, MatrixLayout},
    prelude::*,
};

use super::scaling::Exponents;
use crate::{
    common::gpu::quad::Quad,
    matmul::tiling::{SLICE_MULTIPLE, Sizes, Task},
};

/// Eight halves or four f32 values, which a copy need not tell apart.
pub type Vector16 = Vector<u32, Const<4>>;
pub const HALVES: usize = 8;
/// The planes that multiply form a square with this side, and so do the fragments of each one's sums.
const PLANE_SIDE: usize = 2;
const FRAGMENT_SIDE: usize = 4;
pub const PLANES: usize = PLANE_SIDE * PLANE_SIDE;
/// The terms of each sum in a step. On Hopper, one such buffer is a quarter faster than two of half the depth.
pub const DEPTH: usize = 32;
/// The fragments of a row that are stored together, so that a plane writes long runs.
const STORED: usize = 2;

const _: () = assert!(SLICE_MULTIPLE.is_multiple_of(DEPTH));

/// What the adapter multiplies at once, and the units of a cube.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Fragments {
    pub rows: usize,
    pub columns: usize,
    pub depth: usize,
    pub units: usize,
}

impl Fragments {
    /// A cube's rows and columns.
    pub fn tile(self) -> [usize; 2] {
        [self.rows, self.columns].map(|size| size * FRAGMENT_SIDE * PLANE_SIDE)
    }

    /// The vectors of shared memory through which the sums leave, with a part for each plane.
    pub fn stored_vectors(self) -> usize {
        PLANES * self.rows * (STORED * self.columns / 4 + 1)
    }

    /// Where the two operands lie in shared memory.
    pub fn stages(self, is_along: [bool; 2]) -> [Stage; 2] {
        let stage = |side: usize, start| {
            let (lines, is_along) = (self.tile()[side], is_along[side]);
            let (rows, width) = if is_along { (lines, DEPTH) } else { (DEPTH, lines) };
            Stage { is_along, start, rows, vectors: width / HALVES, units: self.units }
        };
        let left = stage(0, 0);
        [left, stage(1, left.end())]
    }
}

/// An operand's part of shared memory, counted in vectors. Its rows are those of the operand's own memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Stage {
    is_along: bool,
    start: usize,
    rows: usize,
    vectors: usize,
    units: usize,
}

impl Stage {
    /// An extra vector spreads a column over the banks.
    fn pitch(self) -> usize {
        self.vectors + 1
    }

    pub fn end(self) -> usize {
        self.start + self.rows * self.pitch()
    }

    /// The rows that the cube copies with one vector for each unit.
    fn pass_rows(self) -> usize {
        self.units / self.vectors
    }

    fn passes(self) -> usize {
        self.rows / self.pass_rows()
    }
}

/// Rows of whole vectors, each of which ends in zeros if it has room.
#[derive(CubeLaunch, CubeType)]
pub struct Operand {
    data: Box<[Vector16]>,
    pitch: usize,
    lines: usize,
}

#[cube]
impl Operand {
    /// Terms from `end_term` on are zero. Lines past the end repeat others, and their results are dropped.
    fn load(
        &self,
        vectors: &mut Array<Vector16>,
        first_line: usize,
        first_term: usize,
        end_term: usize,
        #[comptime] stage: Stage,
    ) {
        let (first_row, vector) = place(stage);
        #[unroll]
        for pass in 0..comptime![stage.passes()] {
            let row = first_row + comptime![pass * stage.pass_rows()];
            vectors[pass] = Vector16::new(0u32);
            if comptime![stage.is_along] {
                let start = (first_line + row).min(self.lines - 1) * self.pitch + vector;
                if first_term + HALVES * vector < end_term {
                    vectors[pass] = self.data[start + first_term / HALVES];
                }
            } else {
                let start = (first_line / HALVES + vector).min((self.lines - 1) / HALVES);
                if first_term + row < end_term {
                    vectors[pass] = self.data[start + (first_term + row) * self.pitch];
                }
            }
        }
    }
}

/// The first row of a stage that this unit copies, and its vector in each.
#[cube]
fn place(#[comptime] stage: Stage) -> (usize, usize) {
    let vectors = comptime![stage.vectors];
    (UNIT_POS as usize / vectors, UNIT_POS as usize % vectors)
}

#[cube]
fn put(shared: &mut Shared<[Vector16]>, vectors: &Array<Vector16>, #[comptime] stage: Stage) {
    let (row, vector) = place(stage);
    let first = row * comptime![stage.pitch()] + vector;
    #[unroll]
    for pass in 0..comptime![stage.passes()] {
        shared[first + comptime![stage.start + pass * stage.pass_rows() * stage.pitch()]] = vectors[pass];
    }
}

/// The fragment of a stage that starts at this line and term.
#[cube]
fn fragment<E: Float>(
    shared: &Shared<[Vector16]>,
    line: usize,
    #[comptime] term: usize,
    #[comptime] ident: MatrixIdent,
    #[comptime] stage: Stage,
    #[comptime] fragments: Fragments,
) -> Matrix<E> {
    let pitch = comptime![stage.pitch()];
    let start = if comptime![stage.is_along] {
        line * pitch + comptime![stage.start + term / HALVES]
    } else {
        line / HALVES + comptime![stage.start + term * pitch]
    };
    let layout = comptime![match stage.is_along == (ident == MatrixIdent::A) {
        true => MatrixLayout::RowMajor,
        false => MatrixLayout::ColMajor,
    }];
    let (rows, columns, depth) = comptime![(fragments.rows, fragments.columns, fragments.depth)];
    // SAFETY: the next line fills it.
    let mut matrix = unsafe { Matrix::<E>::uninitialized(ident, rows, columns, depth, layout) };
    cmma::load(&mut matrix, &shared[start..comptime![stage.end()]], comptime![4 * pitch as u32]);
    matrix
}

/// The first row and the first column of this plane's sums in the cube's tile.
#[cube]
fn corner(#[comptime] fragments: Fragments) -> (usize, usize) {
    let plane = PLANE_POS as usize;
    (
        plane / PLANE_SIDE * comptime![FRAGMENT_SIDE * fragments.rows],
        plane % PLANE_SIDE * comptime![FRAGMENT_SIDE * fragments.columns],
    )
}

#[cube]
fn add_terms<E: Float>(
    sums: &Sequence<Matrix<f32>>,
    shared: &Shared<[Vector16]>,
    #[comptime] stages: [Stage; 2],
    #[comptime] fragments: Fragments,
) {
    let (first_row, first_column) = corner(fragments);
    let (left_stage, right_stage) = comptime![(stages[0], stages[1])];
    #[unroll]
    for step in 0..comptime![DEPTH / fragments.depth] {
        let term = comptime![step * fragments.depth];
        let mut rights = Sequence::<Matrix<E>>::new();
        #[unroll]
        for j in 0..FRAGMENT_SIDE {
            let column = first_column + comptime![j * fragments.columns];
            rights.push(fragment::<E>(shared, column, term, MatrixIdent::B, right_stage, fragments));
        }
        #[unroll]
        for i in 0..FRAGMENT_SIDE {
            let row = first_row + comptime![i * fragments.rows];
            let left = fragment::<E>(shared, row, term, MatrixIdent::A, left_stage, fragments);
            #[unroll]
            for j in 0..FRAGMENT_SIDE {
                let sum = sums.index(comptime![i * FRAGMENT_SIDE + j]);
                cmma::execute(&left, rights.index(j), sum, sum);
            }
        }
    }
}

/// Writes this plane's sums, or with `adds` adds them to what is there.
#[cube]
fn store<O: Float, N: Size>(
    sums: &Sequence<Matrix<f32>>,
    shared: &mut Shared<[Vector16]>,
    exponents: &ComptimeOption<Exponents>,
    result: &mut [Vector<O, N>],
    sizes: &Sizes,
    task: &Task,
    adds: bool,
    #[comptime] fragments: Fragments,
) {
    let (rows, quads) = comptime![(fragments.rows, STORED * fragments.columns / 4)];
    let (pitch, size) = (comptime![quads + 1], N::value().comptime());
    let (start, (plane_row, plane_column)) =
        (PLANE_POS as usize * comptime![rows * pitch], corner(fragments));
    #[unroll]
    for group in 0..FRAGMENT_SIDE * FRAGMENT_SIDE / STORED {
        #[unroll]
        for part in 0..STORED {
            cmma::store(
                &mut shared[start + comptime![part * quads / STORED]..start + comptime![rows * pitch]],
                sums.index(comptime![group * STORED + part]),
                comptime![4 * pitch as u32],
                MatrixLayout::RowMajor,
            );
        }
        sync_plane();
        let (i, j) = comptime![(group * STORED / FRAGMENT_SIDE, group * STORED % FRAGMENT_SIDE)];
        let first_row = task.first_row + plane_row + comptime![i * rows];
        let first_column = task.first_column + plane_column + comptime![j * fragments.columns];
        for item in range_stepped(UNIT_POS_PLANE as usize, comptime![rows * quads], PLANE_DIM as usize) {
            let quad = Quad::reinterpret(shared[start + item / quads * pitch + item % quads]);
            let row = first_row + item / quads;
            #[unroll]
            for part in 0..comptime![4 / size] {
                let column = first_column + 4 * (item % quads) + comptime![part * size];
                if row < sizes.rows && column < sizes.columns {
                    let index = ((task.slice * sizes.rows + row) * sizes.columns + column) / size;
                    let mut values = Vector::<f32, N>::empty();
                    #[unroll]
                    for lane in 0..size {
                        let mut sum = quad.extract(comptime![part * size + lane]);
                        #[comptime]
                        if let ComptimeOption::Some(exponents) = exponents {
                            sum = exponents.unscaled(sum, row, column + lane);
                        }
                        values.insert(lane, sum);
                    }
                    if adds {
                        values += Vector::cast_from(result[index]);
                    }
                    result[index] = Vector::cast_from(values);
                }
            }
        }
        sync_plane();
    }
}

/// A driver may choose planes narrower than its widest. The cube then has more of them, and the others only copy.
#[cube(launch_unchecked)]
pub fn multiply<E: Float, O: Float, N: Size>(
    left: &Operand,
    right: &Operand,
    exponents: &ComptimeOption<Exponents>,
    result: &mut [Vector<O, N>],
    sizes: &Sizes,
    adds: u32,
    #[comptime] stages: [Stage; 2],
    #[comptime] fragments: Fragments,
    #[define(E, O)] _dtypes: [ElemType; 2],
) {
    if CUBE_POS >= sizes.cubes {
        terminate!();
    }
    let (left_stage, right_stage) = comptime![(stages[0], stages[1])];
    let (rows, columns, depth) = comptime![(fragments.rows, fragments.columns, fragments.depth)];
    let task = sizes.task(comptime![fragments.tile()[0]], comptime![fragments.tile()[1]]);
    let mut shared = Shared::<[Vector16]>::new_slice(comptime![right_stage.end()]);
    let mut next_left = Array::<Vector16>::new(comptime![left_stage.passes()]);
    let mut next_right = Array::<Vector16>::new(comptime![right_stage.passes()]);
    let mut sums = Sequence::<Matrix<f32>>::new();
    #[unroll]
    for _ in 0..FRAGMENT_SIDE * FRAGMENT_SIDE {
        let layout = MatrixLayout::Undefined;
        sums.push(Matrix::<f32>::from_value(MatrixIdent::Accumulator, rows, columns, depth, layout, 0.0f32));
    }
    let properties = comptime::device_properties();
    let has_spare_planes = comptime![fragments.units > PLANES * properties.hardware.plane_size_min as usize];
    let multiplies = if has_spare_planes { (PLANE_POS as usize) < PLANES } else { true.runtime() };

    left.load(&mut next_left, task.first_row, task.first_term, task.end_term, left_stage);
    right.load(&mut next_right, task.first_column, task.first_term, task.end_term, right_stage);
    for term in range_stepped(task.first_term, task.end_term, DEPTH) {
        put(&mut shared, &next_left, left_stage);
        put(&mut shared, &next_right, right_stage);
        left.load(&mut next_left, task.first_row, term + DEPTH, task.end_term, left_stage);
        right.load(&mut next_right, task.first_column, term + DEPTH, task.end_term, right_stage);
        sync_cube();
        if multiplies {
            add_terms::<E>(&sums, &shared, stages, fragments);
        }
        sync_cube();
    }
    if multiplies {
        store(&sums, &mut shared, exponents, result, sizes, &task, adds != 0, fragments);
    }
}
