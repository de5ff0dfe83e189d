//! The token at one end of each sequence, which Mamba-3's state shares with the tokens beyond it.

use burn::tensor::DType;
use burn_cubecl::tensor::CubeTensor;
use cubecl::prelude::*;

use crate::common::{
    Kernel, Sequences, Spec,
    gpu::{
        Launch,
        bounds::Bounds,
        cube::empty,
        dense::{contiguous, zeros},
        element,
        items::{item, unit_for_each},
    },
    present,
    tile::{VECTOR16_LEN, arguments::readable},
};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Edge {
    First,
    Last,
}

/// `[batch, time, heads, size]` to `[sequences, heads, size]` in f32, with zeros for an empty sequence.
#[derive(Clone, Debug)]
pub struct EdgeTokens {
    pub sequences: Sequences,
    pub edge: Edge,
    pub tokens: Spec,
}

impl EdgeTokens {
    pub fn result(&self) -> Spec {
        let [_, _, heads, size] = self.tokens.shape.dims();
        Spec::new([self.sequences.count(), heads, size], DType::F32)
    }

    /// Vectors let an index reach as far as those of the tile kernels.
    fn vector_size(&self) -> usize {
        if self.tokens.shape[3].is_multiple_of(VECTOR16_LEN) { 4 } else { 1 }
    }

    /// A launch with a unit for each vector of the result, and where those lie in `tokens`.
    fn places(&self, tokens: &CubeTensor) -> (Launch, PlacesLaunch) {
        let ([_, time, heads, size], vector) = (self.tokens.shape.dims(), self.vector_size());
        let (count, strides) = (self.result().elements() / vector, tokens.meta.strides());
        let launch = unit_for_each(tokens, count);
        let [row, token, head] = [0, 1, 2].map(|axis| strides[axis] / vector);
        let (bounds, is_last) = (self.sequences.bind_bounds(&launch, tokens), self.edge == Edge::Last);
        (
            launch,
            PlacesLaunch::new(bounds, is_last.into(), count, time, heads, size / vector, row, token, head),
        )
    }
}

impl Kernel<CubeTensor> for EdgeTokens {
    fn saved(&self) -> Vec<Spec> {
        Vec::new()
    }

    fn keeps(&self, _: usize) -> bool {
        false
    }

    fn forward(&self, inputs: Vec<Option<CubeTensor>>, _: bool) -> Vec<CubeTensor> {
        let [tokens] = present(inputs).map(if self.vector_size() > 1 { readable } else { contiguous });
        let (edges, (launch, places)) = (empty(&tokens, &self.result()), self.places(&tokens));
        // SAFETY: the places follow the tensor's own strides, and every span lies among its tokens.
        unsafe {
            gather::launch_unchecked(
                &launch.client,
                launch.grid(),
                launch.dim(),
                self.vector_size(),
                places,
                launch.bind(&tokens),
                launch.bind(&edges),
                element(self.tokens.dtype),
            );
        }
        vec![edges]
    }

    fn backward(
        &self,
        _: Vec<Option<CubeTensor>>,
        _: Vec<CubeTensor>,
        output_grads: Vec<Option<CubeTensor>>,
        _: &[bool],
    ) -> Vec<Option<CubeTensor>> {
        let [edges] = present(output_grads).map(contiguous);
        let tokens = zeros(&edges, &self.tokens);
        let (launch, places) = self.places(&tokens);
        // SAFETY: as in `forward`, and no two sequences share a token.
        unsafe {
            scatter::launch_unchecked(
                &launch.client,
                launch.grid(),
                launch.dim(),
                self.vector_size(),
                places,
                launch.bind(&edges),
                launch.bind(&tokens),
                element(self.tokens.dtype),
            );
        }
        vec![Some(tokens)]
    }
}

/// Sizes and strides count vectors.
#[derive(CubeLaunch, CubeType)]
struct Places {
    bounds: Bounds,
    is_last: u32,
    count: usize,
    time: usize,
    heads: usize,
    size: usize,
    row_stride: usize,
    token_stride: usize,
    head_stride: usize,
}

#[cube]
impl Places {
    /// Whether this unit's sequence has a token, and the index of its vector. It ends a spare unit.
    fn own(&self) -> (bool, usize) {
        if item() >= self.count {
            terminate!();
        }
        let (sequence, head) = (item() / self.size / self.heads, item() / self.size % self.heads);
        let (start, end) = (self.bounds.start(sequence), self.bounds.end(sequence));
        let token = select(self.is_last == 1, end.max(1) - 1, start);
        let first = token / self.time * self.row_stride + token % self.time * self.token_stride;
        (start < end, first + head * self.head_stride + item() % self.size)
    }
}

#[cube(launch_unchecked)]
fn gather<E: Float, N: Size>(
    places: &Places,
    tokens: &[Vector<E, N>],
    edges: &mut [Vector<f32, N>],
    #[define(E)] _dtype: ElemType,
) {
    let (exists, index) = places.own();
    let mut values = Vector::<f32, N>::new(0.0f32);
    if exists {
        values = Vector::cast_from(tokens[index]);
    }
    edges[item()] = values;
}

#[cube(launch_unchecked)]
fn scatter<E: Float, N: Size>(
    places: &Places,
    edges: &[Vector<f32, N>],
    tokens: &mut [Vector<E, N>],
    #[define(E)] _dtype: ElemType,
) {
    let (exists, index) = places.own();
    if exists {
        tokens[index] = Vector::cast_from(edges[item()]);
    }
}
