//! Moves tensors of any strides and dtype into and out of the layouts that the kernels use.

use burn::tensor::DType;
use burn_cubecl::tensor::CubeTensor;
use cubecl::prelude::*;

use super::{
    baseline::{Launch, element},
    cube::empty,
    dense::contiguous,
};
use crate::common::Spec;

/// The units that share a row.
const LANES: usize = 16;
const UNITS: usize = 256;
/// The loads that each unit keeps in flight.
const BATCH: usize = 4;

/// A `[batch, time, width]` tensor as evenly spaced contiguous rows, and their spacing, which is a
/// multiple of `alignment` as `width` is. A slice of a wider tensor is not copied.
pub fn token_rows(tensor: CubeTensor, alignment: usize) -> (CubeTensor, usize) {
    let ([batch, time, width], strides) = (tensor.meta.shape().dims(), tensor.meta.strides());
    let pitch = if time > 1 { strides[1] } else { strides[0] };
    let is_even = strides[2] == 1 && (batch == 1 || strides[0] == time * pitch);
    let is_indexable = (batch * time).saturating_mul(pitch) <= i32::MAX as usize;
    if is_even && is_indexable && pitch >= width && pitch.is_multiple_of(alignment) {
        (tensor, pitch)
    } else {
        (contiguous(tensor), width)
    }
}

/// What happens to each row on its way.
#[derive(Clone)]
pub enum Map {
    Copy,
    Scale(f32),
    Exp,
    /// `scale x / sqrt(Σx² + epsilon)`
    Normalize {
        scale: f32,
        epsilon: f32,
    },
    /// The gradient of [`Normalize`](Self::Normalize) at `x`, given that of its result.
    NormalizeBackward {
        scale: f32,
        epsilon: f32,
        x: Box<Rows>,
    },
}

/// A strided view of rank 4, as rows along its last dimension.
#[derive(Clone)]
pub struct Rows {
    tensor: CubeTensor,
    offset: usize,
    dims: [usize; 4],
    strides: [usize; 4],
}

/// Where rows are written: `width` elements, ending in zeros, at `offset + row * pitch`.
#[derive(Clone, Copy)]
pub struct Slots {
    pub offset: usize,
    pub pitch: usize,
    pub width: usize,
}

impl Slots {
    pub fn dense(width: usize) -> Self {
        Self { offset: 0, pitch: width, width }
    }
}

impl Rows {
    /// A whole tensor of rank 4 or less.
    pub fn of(mut tensor: CubeTensor) -> Self {
        // A few elements of a huge tensor can lie further apart than an index reaches.
        let axes = tensor.meta.shape().iter().zip(tensor.meta.strides().iter());
        if axes.map(|(size, stride)| (size - 1) * stride).sum::<usize>() > i32::MAX as usize {
            tensor = contiguous(tensor);
        }
        let (mut dims, mut strides, first) = ([1; 4], [0; 4], 4 - tensor.meta.num_dims());
        dims[first..].copy_from_slice(tensor.meta.shape());
        strides[first..].copy_from_slice(tensor.meta.strides());
        Self { tensor, offset: 0, dims, strides }
    }

    /// What lies in `slots` of a contiguous buffer, seen as a tensor of shape `dims`.
    pub fn within(buffer: &CubeTensor, Slots { offset, pitch, .. }: Slots, dims: [usize; 4]) -> Self {
        let strides = [dims[1] * dims[2] * pitch, dims[2] * pitch, pitch, 1];
        let rows = Self { tensor: buffer.clone(), offset, dims, strides };
        assert!(offset + (rows.count() - 1) * pitch + dims[3] <= buffer.meta.num_elements());
        rows
    }

    /// Swaps the last two dimensions.
    pub fn transposed(mut self) -> Self {
        self.dims.swap(2, 3);
        self.strides.swap(2, 3);
        self
    }

    /// The view as a contiguous tensor with rows of `width`, copied only if it is not one already.
    pub fn padded(self, width: usize) -> CubeTensor {
        let (tensor, dims) = (&self.tensor, [self.dims[0], self.dims[1], self.dims[2], width]);
        let is_whole = tensor.meta.shape()[..] == self.dims && tensor.meta.strides()[..] == self.strides;
        if is_whole && dims == self.dims && tensor.is_contiguous() {
            return self.tensor;
        }
        self.collect(Map::Copy, &Spec::new(dims, tensor.dtype))
    }

    /// The mapped rows as a new contiguous tensor, whose rows may be wider.
    pub fn collect(&self, map: Map, spec: &Spec) -> CubeTensor {
        let target = empty(&self.tensor, spec);
        self.write(map, &target, Slots::dense(spec.elements() / self.count()));
        target
    }

    /// Writes the mapped rows to `slots` of a contiguous buffer.
    pub fn write(&self, map: Map, target: &CubeTensor, Slots { offset, pitch, width }: Slots) {
        assert!(
            self.dims[3] <= width
                && offset + (self.count() - 1) * pitch + width <= target.meta.num_elements()
        );
        let (mode, scale, epsilon, x) = match map {
            Map::Copy => (Mode::Scale, 1.0, 0.0, None),
            Map::Scale(scale) => (Mode::Scale, scale, 0.0, None),
            Map::Exp => (Mode::Exp, 1.0, 0.0, None),
            Map::Normalize { scale, epsilon } => (Mode::Normalize, scale, epsilon, None),
            Map::NormalizeBackward { scale, epsilon, x } => {
                (Mode::NormalizeBackward, scale, epsilon, Some(x))
            }
        };
        assert!(x.as_ref().is_none_or(|x| x.dims == self.dims && x.tensor.dtype == target.dtype));
        let cubes = self.count().div_ceil(UNITS / LANES);
        let launch = Launch::new(target, cubes, UNITS, 2 * UNITS * DType::F32.size());
        // SAFETY: a view lies within its tensor by construction, and the target was checked above.
        unsafe {
            map_rows::launch_unchecked(
                &launch.client,
                launch.grid(),
                launch.dim(),
                self.bind(&launch),
                x.map(|x| x.bind(&launch)).into(),
                launch.bind(target),
                TargetLaunch::new(self.count(), offset, pitch, width),
                scale,
                epsilon,
                mode,
                [element(self.tensor.dtype), element(target.dtype)],
            );
        }
    }

    fn count(&self) -> usize {
        self.dims[..3].iter().product()
    }

    pub fn bind<E: Float>(&self, launch: &Launch) -> SourceLaunch<E> {
        let ([_, middle, inner, width], [outer_step, middle_step, inner_step, step]) =
            (self.dims, self.strides);
        let data = launch.bind(&self.tensor);
        SourceLaunch::new(data, self.offset, middle, inner, width, outer_step, middle_step, inner_step, step)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
enum Mode {
    Scale,
    Exp,
    Normalize,
    NormalizeBackward,
}

#[derive(CubeLaunch, CubeType)]
pub struct Source<E: Float> {
    data: Box<[E]>,
    offset: usize,
    middle: usize,
    inner: usize,
    pub width: usize,
    outer_step: usize,
    middle_step: usize,
    inner_step: usize,
    step: usize,
}

#[derive(CubeLaunch, CubeType)]
struct Target {
    rows: usize,
    offset: usize,
    pitch: usize,
    width: usize,
}

#[cube]
impl<E: Float> Source<E> {
    pub fn start(&self, row: usize) -> usize {
        let plane = row / self.inner;
        self.offset
            + plane / self.middle * self.outer_step
            + plane % self.middle * self.middle_step
            + row % self.inner * self.inner_step
    }

    /// Past the end of the row, this is its last element.
    pub fn read(&self, start: usize, column: usize) -> f32 {
        f32::cast_from(self.data[start + column.min(self.width - 1) * self.step])
    }
}

/// `exp(x)`. Near zero it is a series, because a driver's error there would compound at each token.
#[cube]
pub fn decay(x: f32) -> f32 {
    let mut series = 1.0f32;
    #[unroll]
    for back in 0..5usize {
        series = fma(series, x * comptime!(1.0 / (5 - back) as f32), 1.0f32);
    }
    select(x.abs() < 0.125f32, series, x.exp())
}

#[cube(launch_unchecked)]
fn map_rows<I: Float, O: Float>(
    source: &Source<I>,
    x: &ComptimeOption<Source<O>>,
    data: &mut [O],
    target: &Target,
    scale: f32,
    epsilon: f32,
    #[comptime] mode: Mode,
    #[define(I, O)] _dtypes: [ElemType; 2],
) {
    let unit = UNIT_POS as usize;
    let lane = unit % LANES;
    let own_row = CUBE_POS * (UNITS / LANES) + unit / LANES;
    // Spare units shadow the last row, since all must reach the barrier.
    let row = own_row.min(target.rows - 1);
    let start = source.start(row);

    // Each result is `factor * source + x_factor * x`.
    let mut factor = scale;
    let mut x_factor = 0.0f32;
    if comptime!(matches!(mode, Mode::Normalize | Mode::NormalizeBackward)) {
        let mut square = 0.0f32;
        let mut product = 0.0f32;
        for column in range_stepped(lane, source.width, LANES) {
            let value = source.read(start, column);
            let input = read_or::<O>(x, row, column, value);
            square += input * input;
            product += input * value;
        }
        let mut sums = Shared::<[f32]>::new_slice(2 * UNITS);
        sums[unit] = square;
        sums[UNITS + unit] = product;
        sync_cube();
        square = epsilon;
        product = 0.0f32;
        for other in unit - lane..unit - lane + LANES {
            square += sums[other];
            product += sums[UNITS + other];
        }
        factor = scale / square.sqrt();
        x_factor = -factor * (product / square);
    }

    if own_row < target.rows {
        let mut values = Array::<f32>::new(BATCH);
        for first in range_stepped(lane, target.width, LANES * BATCH) {
            #[unroll]
            for i in 0..BATCH {
                let column = first + i * LANES;
                let value = source.read(start, column);
                values[i] = match mode {
                    Mode::Exp => decay(value),
                    Mode::NormalizeBackward => {
                        factor * value + x_factor * read_or::<O>(x, row, column, value)
                    }
                    _ => factor * value,
                };
            }
            #[unroll]
            for i in 0..BATCH {
                let column = first + i * LANES;
                if column < target.width {
                    let value = select(column < source.width, values[i], 0.0f32);
                    data[target.offset + row * target.pitch + column] = O::cast_from(value);
                }
            }
        }
    }
}

#[cube]
fn read_or<E: Float>(x: &ComptimeOption<Source<E>>, row: usize, column: usize, otherwise: f32) -> f32 {
    #[comptime]
    match x {
        ComptimeOption::Some(x) => x.read(x.start(row), column),
        ComptimeOption::None => otherwise,
    }
}
