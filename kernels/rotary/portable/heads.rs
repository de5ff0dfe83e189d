use burn::tensor::DType;
use burn_cubecl::tensor::CubeTensor;
use cubecl::prelude::*;

use crate::{
    common::{
        Kernel, Spec,
        gpu::{
            angle::cosine_and_sine,
            column_sums,
            cube::{empty, required, unpack},
            dense::contiguous,
            element,
            items::{item, unit_for_each},
        },
        present,
    },
    rotary::Heads,
};

/// The tokens of one partial sum of the bias's gradient.
const SLICE: usize = 64;

impl Heads {
    fn sizes(&self, has_bias: bool) -> SizesLaunch {
        let [.., groups, size] = self.dims;
        SizesLaunch::new(self.tokens(), groups, self.heads, size, self.turns, has_bias.into())
    }

    fn vector_size(&self) -> usize {
        if self.dims[3].is_multiple_of(4) { 4 } else { 1 }
    }

    fn unit_channels(&self) -> usize {
        self.vector_size().max(2)
    }

    /// The units for one head.
    fn units(&self) -> usize {
        self.dims[3].div_ceil(self.unit_channels())
    }

    fn bias_grad(&self, grads: &CubeTensor, angles: Option<&CubeTensor>) -> CubeTensor {
        let ([spec, _], slices) = (self.wide_grads(), self.tokens().div_ceil(SLICE));
        let dims = [slices, 1, spec.elements()];
        let partials = empty(grads, &Spec::new(dims, DType::F32));
        let launch = unit_for_each(grads, slices * self.heads * self.units());
        // SAFETY: as in `forward`, and there is a row of partial sums for each slice.
        unsafe {
            sum_slices::launch_unchecked(
                &launch.client,
                launch.grid(),
                launch.dim(),
                self.vector_size(),
                launch.bind(grads),
                launch.bind_optional(angles),
                launch.bind(&partials),
                self.sizes(true),
                self.unit_channels(),
                element(self.dtype),
            );
        }
        column_sums(&partials, dims, 0..1, &spec.shape)
    }
}

impl Kernel<CubeTensor> for Heads {
    fn saved(&self) -> Vec<Spec> {
        Vec::new()
    }

    fn forward(&self, inputs: Vec<Option<CubeTensor>>, _: bool) -> Vec<CubeTensor> {
        let [x, bias, angles] = unpack(inputs).map(|input| input.map(contiguous));
        let x = required(x);
        let result = empty(&x, &self.result());
        let launch = unit_for_each(&x, self.tokens() * self.heads * self.units());
        // SAFETY: the tensors are contiguous and have the problem's shapes. A last channel without a partner is
        // masked, and an absent tensor is not read.
        unsafe {
            turn_heads::launch_unchecked(
                &launch.client,
                launch.grid(),
                launch.dim(),
                self.vector_size(),
                launch.bind(&x),
                launch.bind_optional(bias.as_ref()),
                launch.bind_optional(angles.as_ref()),
                launch.bind(&result),
                self.sizes(bias.is_some()),
                self.unit_channels(),
                element(self.dtype),
            );
        }
        vec![result]
    }

    fn backward(
        &self,
        inputs: Vec<Option<CubeTensor>>,
        _: Vec<CubeTensor>,
        output_grads: Vec<Option<CubeTensor>>,
        wanted: &[bool],
    ) -> Vec<Option<CubeTensor>> {
        let [x, bias, angles] = unpack(inputs).map(|input| input.map(contiguous));
        let (x, [grads]) = (required(x), present(output_grads).map(contiguous));
        let x_grad = empty(&x, &Spec::new(self.dims, self.dtype));
        let angle_grads = angles.as_ref().map(|_| empty(&x, &self.wide_grads()[1]));
        let launch = unit_for_each(&x, self.tokens() * self.dims[2] * self.units());
        // SAFETY: as in `forward`.
        unsafe {
            turn_back::launch_unchecked(
                &launch.client,
                launch.grid(),
                launch.dim(),
                self.vector_size(),
                launch.bind(&x),
                launch.bind_optional(bias.as_ref()),
                launch.bind_optional(angles.as_ref()),
                launch.bind(&grads),
                launch.bind(&x_grad),
                launch.bind_optional(angle_grads.as_ref()),
                self.sizes(bias.is_some()),
                self.unit_channels(),
                element(self.dtype),
            );
        }
        vec![Some(x_grad), wanted[1].then(|| self.bias_grad(&grads, angles.as_ref())), angle_grads]
    }
}

#[derive(CubeLaunch, CubeType)]
struct Sizes {
    tokens: usize,
    groups: usize,
    heads: usize,
    size: usize,
    turns: usize,
    has_bias: u32,
}

/// The neighbouring channels that one unit takes: a vector of them, or else one pair.
#[derive(CubeType)]
struct Channels {
    /// Which of a head's units it is.
    index: usize,
    size: usize,
    turns: usize,
    #[cube(comptime)]
    count: usize,
}

#[cube]
impl Sizes {
    /// What this unit takes, and the row that it takes them from.
    fn place(&self, #[comptime] count: usize) -> (usize, Channels) {
        let units = self.size.div_ceil(count);
        (item() / units, Channels { index: item() % units, size: self.size, turns: self.turns, count })
    }
}

#[cube]
impl Channels {
    fn zeros(&self) -> Array<f32> {
        let mut values = Array::<f32>::new(self.count);
        #[unroll]
        for i in 0..self.count {
            values[i] = 0.0f32;
        }
        values
    }

    fn read<E: Float, N: Size>(&self, rows: &[Vector<E, N>], row: usize) -> Array<f32> {
        let (mut values, first) = (Array::<f32>::new(self.count), self.index * self.count);
        if comptime![self.count == 2] {
            values[0] = f32::cast_from(rows[row * self.size + first].extract(0usize));
            values[1] =
                f32::cast_from(rows[row * self.size + (first + 1).min(self.size - 1)].extract(0usize));
        } else {
            let vector = rows[(row * self.size + first) / self.count];
            #[unroll]
            for i in 0..self.count {
                values[i] = f32::cast_from(vector.extract(i));
            }
        }
        values
    }

    fn write<E: Float, N: Size>(&self, rows: &mut [Vector<E, N>], row: usize, values: &Array<f32>) {
        let first = self.index * self.count;
        if comptime![self.count == 2] {
            rows[row * self.size + first] = Vector::cast_from(values[0]);
            if first + 1 < self.size {
                rows[row * self.size + first + 1] = Vector::cast_from(values[1]);
            }
        } else {
            let mut vector = Vector::<f32, N>::empty();
            #[unroll]
            for i in 0..self.count {
                vector.insert(i, values[i]);
            }
            rows[(row * self.size + first) / self.count] = Vector::cast_from(vector);
        }
    }

    fn add(&self, sums: &mut Array<f32>, terms: &Array<f32>) {
        #[unroll]
        for i in 0..self.count {
            sums[i] += terms[i];
        }
    }

    /// A head's channels before they are turned.
    fn biased<N: Size>(
        &self,
        own: &Array<f32>,
        bias: &[Vector<f32, N>],
        sizes: &Sizes,
        head: usize,
    ) -> Array<f32> {
        let mut values = self.zeros();
        self.add(&mut values, own);
        if sizes.has_bias != 0 {
            self.add(&mut values, &self.read::<f32, N>(bias, head));
        }
        values
    }

    /// Turns each pair by its angle in this row. `direction` is 1, or −1 to turn back.
    fn turn(&self, values: &mut Array<f32>, angles: &[f32], row: usize, direction: f32) {
        #[unroll]
        for i in 0..comptime![self.count / 2] {
            let pair = self.index * comptime![self.count / 2] + i;
            if pair < self.turns {
                let (cosine, sine) = cosine_and_sine(angles[row * self.turns + pair]);
                let sine = sine * direction;
                let (first, second) = (values[2 * i], values[2 * i + 1]);
                values[2 * i] = first * cosine - second * sine;
                values[2 * i + 1] = first * sine + second * cosine;
            }
        }
    }
}

/// A unit takes its channels of one head.
#[cube(launch_unchecked)]
fn turn_heads<E: Float, N: Size>(
    x: &[Vector<E, N>],
    bias: &[Vector<f32, N>],
    angles: &[f32],
    result: &mut [Vector<E, N>],
    sizes: &Sizes,
    #[comptime] count: usize,
    #[define(E)] _dtype: ElemType,
) {
    let (row, channels) = sizes.place(count);
    if row >= sizes.tokens * sizes.heads {
        terminate!();
    }
    let own = channels.read::<E, N>(x, row / (sizes.heads / sizes.groups));
    let mut values = channels.biased::<N>(&own, bias, sizes, row % sizes.heads);
    channels.turn(&mut values, angles, row, 1.0f32);
    channels.write::<E, N>(result, row, &values);
}

/// A unit takes its channels of one group, and adds up its heads in order.
#[cube(launch_unchecked)]
fn turn_back<E: Float, N: Size>(
    x: &[Vector<E, N>],
    bias: &[Vector<f32, N>],
    angles: &[f32],
    grads: &[Vector<E, N>],
    x_grad: &mut [Vector<E, N>],
    angle_grads: &mut [f32],
    sizes: &Sizes,
    #[comptime] count: usize,
    #[define(E)] _dtype: ElemType,
) {
    let (group, channels) = sizes.place(count);
    if group >= sizes.tokens * sizes.groups {
        terminate!();
    }
    let (own, members) = (channels.read::<E, N>(x, group), sizes.heads / sizes.groups);
    let mut sums = channels.zeros();
    for member in 0..members {
        let row = group * members + member;
        let mut grad = channels.read::<E, N>(grads, row);
        let before = channels.biased::<N>(&own, bias, sizes, group % sizes.groups * members + member);
        channels.turn(&mut grad, angles, row, -1.0f32);
        channels.add(&mut sums, &grad);
        #[unroll]
        for i in 0..comptime![channels.count / 2] {
            let pair = channels.index * comptime![channels.count / 2] + i;
            if pair < sizes.turns {
                angle_grads[row * sizes.turns + pair] =
                    grad[2 * i + 1] * before[2 * i] - grad[2 * i] * before[2 * i + 1];
            }
        }
    }
    channels.write::<E, N>(x_grad, group, &sums);
}

/// A unit takes its channels of one head, over a slice of the tokens.
#[cube(launch_unchecked)]
fn sum_slices<E: Float, N: Size>(
    grads: &[Vector<E, N>],
    angles: &[f32],
    partials: &mut [Vector<f32, N>],
    sizes: &Sizes,
    #[comptime] count: usize,
    #[define(E)] _dtype: ElemType,
) {
    let (partial, channels) = sizes.place(count);
    let (start, head) = (partial / sizes.heads * SLICE, partial % sizes.heads);
    if start >= sizes.tokens {
        terminate!();
    }
    let mut sums = channels.zeros();
    for token in start..(start + SLICE).min(sizes.tokens) {
        let mut grad = channels.read::<E, N>(grads, token * sizes.heads + head);
        channels.turn(&mut grad, angles, token * sizes.heads + head, -1.0f32);
        channels.add(&mut sums, &grad);
    }
    channels.write::<f32, N>(partials, partial, &sums);
}
