use std::f32::consts::PI;

use burn::tensor::DType;
use burn_cubecl::tensor::CubeTensor;
use cubecl::prelude::*;

use crate::{
    common::{
        Kernel, Spec,
        gpu::{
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

    fn pairs(&self) -> usize {
        self.dims[3].div_ceil(2)
    }

    fn bias_grad(&self, grads: &CubeTensor, angles: Option<&CubeTensor>) -> CubeTensor {
        let ([spec, _], slices) = (self.wide_grads(), self.tokens().div_ceil(SLICE));
        let dims = [slices, 1, spec.elements()];
        let partials = empty(grads, &Spec::new(dims, DType::F32));
        let launch = unit_for_each(grads, slices * self.heads * self.pairs());
        // SAFETY: as in `forward`, and there is a row of partial sums for each slice.
        unsafe {
            sum_slices::launch_unchecked(
                &launch.client,
                launch.grid(),
                launch.dim(),
                launch.bind(grads),
                launch.bind_optional(angles),
                launch.bind(&partials),
                self.sizes(true),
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
        let launch = unit_for_each(&x, self.tokens() * self.heads * self.pairs());
        // SAFETY: the tensors are contiguous and have the problem's shapes. A last channel without a partner is
        // masked, and an absent tensor is not read.
        unsafe {
            turn_heads::launch_unchecked(
                &launch.client,
                launch.grid(),
                launch.dim(),
                launch.bind(&x),
                launch.bind_optional(bias.as_ref()),
                launch.bind_optional(angles.as_ref()),
                launch.bind(&result),
                self.sizes(bias.is_some()),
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
        let launch = unit_for_each(&x, self.tokens() * self.dims[2] * self.pairs());
        // SAFETY: as in `forward`.
        unsafe {
            turn_back::launch_unchecked(
                &launch.client,
                launch.grid(),
                launch.dim(),
                launch.bind(&x),
                launch.bind_optional(bias.as_ref()),
                launch.bind_optional(angles.as_ref()),
                launch.bind(&grads),
                launch.bind(&x_grad),
                launch.bind_optional(angle_grads.as_ref()),
                self.sizes(bias.is_some()),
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

/// Two neighbouring channels.
#[derive(CubeType)]
struct Pair {
    first: f32,
    second: f32,
}

#[cube]
impl Sizes {
    fn pairs(&self) -> usize {
        self.size.div_ceil(2)
    }

    /// Turns a pair of the vector of this token and head. `direction` is 1, or −1 to turn back.
    fn turned(&self, own: &Pair, angles: &[f32], vector: usize, pair: usize, direction: f32) -> Pair {
        let mut first = own.first;
        let mut second = own.second;
        if pair < self.turns {
            // WGSL promises its sine's accuracy only from −π to π.
            let angle = angles[vector * self.turns + pair] - PI;
            let (sine, cosine) = (-angle.sin() * direction, -angle.cos());
            first = own.first * cosine - own.second * sine;
            second = own.first * sine + own.second * cosine;
        }
        Pair { first, second }
    }
}

#[cube]
fn read<E: Float>(vectors: &[E], sizes: &Sizes, vector: usize, pair: usize) -> Pair {
    let start = vector * sizes.size;
    let second = vectors[start + (2 * pair + 1).min(sizes.size - 1)];
    Pair { first: f32::cast_from(vectors[start + 2 * pair]), second: f32::cast_from(second) }
}

#[cube]
fn write<E: Float>(vectors: &mut [E], sizes: &Sizes, vector: usize, pair: usize, values: &Pair) {
    vectors[vector * sizes.size + 2 * pair] = E::cast_from(values.first);
    if 2 * pair + 1 < sizes.size {
        vectors[vector * sizes.size + 2 * pair + 1] = E::cast_from(values.second);
    }
}

/// A head's pair before it is turned.
#[cube]
fn biased<E: Float>(x: &[E], bias: &[f32], sizes: &Sizes, token: usize, head: usize, pair: usize) -> Pair {
    let own = read::<E>(x, sizes, token * sizes.groups + head / (sizes.heads / sizes.groups), pair);
    let mut first = own.first;
    let mut second = own.second;
    if sizes.has_bias != 0 {
        let added = read::<f32>(bias, sizes, head, pair);
        first += added.first;
        second += added.second;
    }
    Pair { first, second }
}

#[cube(launch_unchecked)]
fn turn_heads<E: Float>(
    x: &[E],
    bias: &[f32],
    angles: &[f32],
    result: &mut [E],
    sizes: &Sizes,
    #[define(E)] _dtype: ElemType,
) {
    let (vector, pair) = (item() / sizes.pairs(), item() % sizes.pairs());
    if vector >= sizes.tokens * sizes.heads {
        terminate!();
    }
    let before = biased::<E>(x, bias, sizes, vector / sizes.heads, vector % sizes.heads, pair);
    write::<E>(result, sizes, vector, pair, &sizes.turned(&before, angles, vector, pair, 1.0f32));
}

/// A unit takes one pair of one group, and adds up its heads in order.
#[cube(launch_unchecked)]
fn turn_back<E: Float>(
    x: &[E],
    bias: &[f32],
    angles: &[f32],
    grads: &[E],
    x_grad: &mut [E],
    angle_grads: &mut [f32],
    sizes: &Sizes,
    #[define(E)] _dtype: ElemType,
) {
    let (group, pair) = (item() / sizes.pairs(), item() % sizes.pairs());
    if group >= sizes.tokens * sizes.groups {
        terminate!();
    }
    let members = sizes.heads / sizes.groups;
    let mut first = 0.0f32;
    let mut second = 0.0f32;
    for vector in group * members..(group + 1) * members {
        let grad = sizes.turned(&read::<E>(grads, sizes, vector, pair), angles, vector, pair, -1.0f32);
        first += grad.first;
        second += grad.second;
        if pair < sizes.turns {
            let before = biased::<E>(x, bias, sizes, vector / sizes.heads, vector % sizes.heads, pair);
            angle_grads[vector * sizes.turns + pair] =
                grad.second * before.first - grad.first * before.second;
        }
    }
    write::<E>(x_grad, sizes, group, pair, &Pair { first, second });
}

/// A unit takes one pair of one head, over a slice of the tokens.
#[cube(launch_unchecked)]
fn sum_slices<E: Float>(
    grads: &[E],
    angles: &[f32],
    partials: &mut [f32],
    sizes: &Sizes,
    #[define(E)] _dtype: ElemType,
) {
    let (partial, pair) = (item() / sizes.pairs(), item() % sizes.pairs());
    let start = partial / sizes.heads * SLICE;
    if start >= sizes.tokens {
        terminate!();
    }
    let mut first = 0.0f32;
    let mut second = 0.0f32;
    for token in start..(start + SLICE).min(sizes.tokens) {
        let vector = token * sizes.heads + partial % sizes.heads;
        let grad = sizes.turned(&read::<E>(grads, sizes, vector, pair), angles, vector, pair, -1.0f32);
        first += grad.first;
        second += grad.second;
    }
    write::<f32>(partials, sizes, partial, pair, &Pair { first, second });
}
