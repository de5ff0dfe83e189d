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
    },
    present,
};

/// The sorted runs that one pass merges.
const WAYS: usize = 4;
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
        let (grad, [sorted, places]) = (contiguous(grad), sort(contiguous(tokens)));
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

/// A stable merge sort. Returns the tokens in order, and the place that each came from.
fn sort(mut tokens: CubeTensor) -> [CubeTensor; 2] {
    let (count, mut places, mut run) = (tokens.meta.num_elements(), None, 1);
    loop {
        let merged = [DType::F32, DType::U32].map(|dtype| empty(&tokens, &Spec::new([count], dtype)));
        let launch = unit_for_each(&tokens, count);
        // SAFETY: each holds `count` values, a rank lies within its group of runs, and the first pass reads no places.
        unsafe {
            merge_runs::launch_unchecked(
                &launch.client,
                launch.grid(),
                launch.dim(),
                launch.bind(&tokens),
                launch.bind_optional(places.as_ref()),
                launch.bind(&merged[0]),
                launch.bind(&merged[1]),
                count,
                run,
            );
        }
        run *= WAYS;
        if run >= count {
            return merged;
        }
        let [merged_tokens, merged_places] = merged;
        (tokens, places) = (merged_tokens, Some(merged_places));
    }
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

/// The first index in the sorted `start..end` whose token is above `token`, or equal unless `passes_equals`.
#[cube]
fn search(sorted: &[f32], start: usize, end: usize, token: f32, passes_equals: bool) -> usize {
    let mut low = start;
    let mut high = end;
    while low < high {
        let middle = (low + high) / 2;
        let found = sorted[middle];
        if found < token || (passes_equals && found == token) {
            low = middle + 1;
        } else {
            high = middle;
        }
    }
    low
}

/// Each token finds its rank among [`WAYS`] runs. Equal tokens of earlier runs stay before it.
#[cube(launch_unchecked)]
fn merge_runs(
    tokens: &[f32],
    places: &[u32],
    merged_tokens: &mut [f32],
    merged_places: &mut [u32],
    count: usize,
    run: usize,
) {
    let index = item();
    if index < count {
        let (token, own_run) = (tokens[index], index / run);
        let first_run = own_run / WAYS * WAYS;
        let mut rank = first_run * run + index % run;
        for other in first_run..(first_run + WAYS).min(count.div_ceil(run)) {
            if other != own_run {
                let start = other * run;
                rank += search(tokens, start, (start + run).min(count), token, other < own_run) - start;
            }
        }
        let mut place = index as u32;
        if run > 1 {
            place = places[index];
        }
        merged_tokens[rank] = token;
        merged_places[rank] = place;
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
