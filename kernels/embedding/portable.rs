//! The gradient sorts the places by their token, so that each row's terms lie together in the order
//! of the batch. Aligned slices of one token are added first, so a frequent token is no bottleneck.

use burn::tensor::DType;
use burn_cubecl::tensor::CubeTensor;
use cubecl::prelude::*;

use crate::common::{
    Kernel, Spec,
    gpu::{
        cube::empty,
        dense::contiguous,
        items::{item, unit_for_each},
        sort::{search, sort},
    },
    present,
};

const SLICE: usize = 32;

/// `weight, tokens` to each token's row. One outside the vocabulary gives NaN, and takes no gradient.
#[derive(Debug)]
pub struct Lookup;

impl Kernel<CubeTensor> for Lookup {
    fn saved(&self) -> Vec<Spec> {
        Vec::new()
    }

    fn forward(&self, inputs: Vec<Option<CubeTensor>>, _: bool) -> Vec<CubeTensor> {
        let [weight, tokens] = present(inputs).map(contiguous);
        let ([vocabulary, width], [batch, time]) = (weight.meta.shape().dims(), tokens.meta.shape().dims());
        let rows = empty(&weight, &Spec::new([batch, time, width], DType::F32));
        let (vector_size, vectors) = split(width);
        let launch = unit_for_each(&rows, batch * time * vectors);
        // SAFETY: the tensors are contiguous, and a token outside the vocabulary reads nothing.
        unsafe {
            look_up::launch_unchecked(
                &launch.client,
                launch.grid(),
                launch.dim(),
                vector_size,
                launch.bind(&weight),
                launch.bind(&tokens),
                launch.bind(&rows),
                SizesLaunch::new(batch * time, vocabulary, vectors),
                f32::NAN,
            );
        }
        vec![rows]
    }

    fn backward(
        &self,
        inputs: Vec<Option<CubeTensor>>,
        _: Vec<CubeTensor>,
        output_grads: Vec<Option<CubeTensor>>,
        _: &[bool],
    ) -> Vec<Option<CubeTensor>> {
        let ([weight, tokens], [grad]) = (present(inputs), present(output_grads));
        let ([vocabulary, width], count) = (weight.meta.shape().dims(), tokens.meta.num_elements());
        let (grad, [sorted, places]) = (contiguous(grad), sort(contiguous(tokens), count, count));
        let (vector_size, vectors) = split(width);
        let sizes = || SizesLaunch::new(count, vocabulary, vectors);
        let starts = empty(&grad, &Spec::new([vocabulary + 1], DType::U32));
        let slices = empty(&grad, &Spec::new([count.div_ceil(SLICE), width], DType::F32));
        let sums = empty(&grad, &Spec::new([vocabulary, width], DType::F32));
        // SAFETY: the tensors are contiguous and of these sizes, `places` is a permutation of the
        // batch, and every start is at most `count`.
        unsafe {
            let launch = unit_for_each(&grad, vocabulary + 1);
            find_starts::launch_unchecked(
                &launch.client,
                launch.grid(),
                launch.dim(),
                launch.bind(&sorted),
                launch.bind(&starts),
                sizes(),
            );
            let launch = unit_for_each(&grad, count / SLICE * vectors);
            sum_token_slices::launch_unchecked(
                &launch.client,
                launch.grid(),
                launch.dim(),
                vector_size,
                launch.bind(&grad),
                launch.bind(&sorted),
                launch.bind(&places),
                launch.bind(&slices),
                sizes(),
            );
            let launch = unit_for_each(&grad, vocabulary * vectors);
            sum_token_rows::launch_unchecked(
                &launch.client,
                launch.grid(),
                launch.dim(),
                vector_size,
                launch.bind(&grad),
                launch.bind(&starts),
                launch.bind(&places),
                launch.bind(&slices),
                launch.bind(&sums),
                sizes(),
            );
        }
        vec![Some(sums), None]
    }
}

/// The size of a row's vectors, and their number.
fn split(width: usize) -> (usize, usize) {
    if width.is_multiple_of(4) { (4, width / 4) } else { (1, width) }
}

#[derive(CubeLaunch, CubeType)]
struct Sizes {
    tokens: usize,
    vocabulary: usize,
    vectors: usize,
}

#[cube(launch_unchecked)]
fn look_up<N: Size>(
    weight: &[Vector<f32, N>],
    tokens: &[f32],
    rows: &mut [Vector<f32, N>],
    sizes: &Sizes,
    nan: f32,
) {
    if item() < sizes.tokens * sizes.vectors {
        let token = tokens[item() / sizes.vectors];
        let mut row = Vector::<f32, N>::new(nan);
        if token >= 0.0f32 && token < f32::cast_from(sizes.vocabulary) {
            row = weight[usize::cast_from(token) * sizes.vectors + item() % sizes.vectors];
        }
        rows[item()] = row;
    }
}

#[cube(launch_unchecked)]
fn find_starts(sorted: &[f32], starts: &mut [u32], sizes: &Sizes) {
    if item() <= sizes.vocabulary {
        starts[item()] = search(sorted, 0usize, sizes.tokens, f32::cast_from(item()), false) as u32;
    }
}

/// The sum of this unit's vector over the rows at `places[start..end]`.
#[cube]
fn sum_places<N: Size>(
    grad: &[Vector<f32, N>],
    places: &[u32],
    start: usize,
    end: usize,
    vectors: usize,
) -> Vector<f32, N> {
    let mut sum = Vector::<f32, N>::new(0.0f32);
    for index in start..end {
        sum += grad[places[index] as usize * vectors + item() % vectors];
    }
    sum
}

#[cube(launch_unchecked)]
fn sum_token_slices<N: Size>(
    grad: &[Vector<f32, N>],
    sorted: &[f32],
    places: &[u32],
    slices: &mut [Vector<f32, N>],
    sizes: &Sizes,
) {
    let start = item() / sizes.vectors * SLICE;
    if start + SLICE > sizes.tokens {
        terminate!();
    }
    if sorted[start] == sorted[start + SLICE - 1] {
        slices[item()] = sum_places::<N>(grad, places, start, start + SLICE, sizes.vectors);
    }
}

/// A token's places before its first whole slice, its whole slices, and the places after them.
#[cube(launch_unchecked)]
fn sum_token_rows<N: Size>(
    grad: &[Vector<f32, N>],
    starts: &[u32],
    places: &[u32],
    slices: &[Vector<f32, N>],
    sums: &mut [Vector<f32, N>],
    sizes: &Sizes,
) {
    let (token, vector) = (item() / sizes.vectors, item() % sizes.vectors);
    if token < sizes.vocabulary {
        let (start, end) = (starts[token] as usize, starts[token + 1] as usize);
        let (first_slice, end_slice) = (start.div_ceil(SLICE), end / SLICE);
        let head_end = (first_slice * SLICE).min(end);
        let mut sum = sum_places::<N>(grad, places, start, head_end, sizes.vectors);
        for slice in first_slice..end_slice {
            sum += slices[slice * sizes.vectors + vector];
        }
        sums[item()] =
            sum + sum_places::<N>(grad, places, (end_slice * SLICE).max(head_end), end, sizes.vectors);
    }
}
