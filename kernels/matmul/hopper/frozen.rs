//! Frozen weights that share an input, read where they lie, with LoRA adapters in the same product.
//!
//! The adapters' `down` matrices are joined side by side, and their `up` matrices along a diagonal. With
//! `narrow = x down`, the result is `[x, narrow] [weights; up]`: the adapters add a step to the sum, and no pass over it.

use std::iter::zip;

use burn::tensor::DType;
use burn_cubecl::{CubeDevice, tensor::CubeTensor};

use super::{
    Adapter, BLOCK, Factors, Layer, Layers, Linears, Pieces, Strided,
    layers::MatrixGrads,
    slices::{Slices, Window, sum_windows},
    weights::{Placed, join_into},
};
use crate::common::{
    Kernel, Spec,
    gpu::cube::{empty, required, unpack},
    tile::VECTOR16_LEN,
};

#[derive(Debug)]
pub struct Frozen {
    base: Linears,
    adapters: Option<Adapters>,
}

#[derive(Debug)]
struct Adapters {
    /// Each with the index of its layer, and its first column of `narrow`.
    each: Vec<(Adapter, usize, usize)>,
    down: Linears,
    up: Linears,
}

impl Frozen {
    pub fn new(device: &CubeDevice, x: &Spec, layers: &[Layer]) -> Option<Self> {
        let [batch, time, inputs] = x.shape.dims();
        let from = |rows: usize| {
            Vec::from_iter(layers.iter().map(|layer| Spec::new([rows, layer.weight.shape[1]], DType::F32)))
        };
        let (mut each, mut end) = (Vec::new(), 0);
        for (index, layer) in layers.iter().enumerate() {
            each.extend(layer.adapter.map(|adapter| (adapter, index, end)));
            end += layer.adapter.map_or(0, |adapter| adapter.rank.next_multiple_of(VECTOR16_LEN));
        }
        let ranks = end.next_multiple_of(BLOCK);
        let adapters = match ranks {
            0 => None,
            _ => Some(Adapters {
                each,
                down: Linears::new(device, x, &[Spec::new([inputs, ranks], DType::F32)])?,
                up: Linears::new(device, &Spec::new([batch, time, ranks], x.dtype), &from(ranks))?,
            }),
        };
        Some(Self { base: Linears::new(device, x, &from(inputs))?, adapters })
    }

    /// Those in another dtype than `x` are rounded for each product, since keeping the copies would cost memory.
    fn weights(&self, weights: &[CubeTensor]) -> Pieces {
        let (mut operands, mut roundings) = (weights.to_vec(), Vec::new());
        for (weight, operand) in zip(weights, &mut operands).filter(|(own, _)| own.dtype != self.base.dtype) {
            let [rows, columns] = weight.meta.shape().dims();
            let columns = columns.next_multiple_of(VECTOR16_LEN);
            *operand = empty(weight, &Spec::new([rows, columns], self.base.dtype));
            roundings.push(([Placed { weight, first_row: 0, columns: 0..columns, scale: 1.0 }], &*operand));
        }
        if !roundings.is_empty() {
            join_into(&Vec::from_iter(roundings.iter().map(|(whole, rounded)| (&whole[..], *rounded))));
        }
        self.base.side_by_side(operands.into_iter().map(Strided::matrix))
    }
}

impl Adapters {
    fn ranks(&self) -> usize {
        self.up.dims[2]
    }

    fn narrow(&self, x: CubeTensor, down: &CubeTensor) -> CubeTensor {
        let factors = self.down.factors_with(x, down);
        match self.down.needs_slices(factors.steps) {
            true => self.down.project_in_slices(&factors, self.ranks(), down, None),
            false => self.down.project(&factors, down, None).remove(0),
        }
    }

    /// The joined `down`, with the scales in it, and the joined `up`.
    fn join(&self, matrices: &[CubeTensor]) -> [CubeTensor; 2] {
        let (mut downs, mut ups, mut covered) = (Vec::new(), Vec::new(), 0);
        for (place, (&(Adapter { scale, .. }, layer, first), pair)) in
            zip(&self.each, matrices.chunks(2)).enumerate()
        {
            let end = self.each.get(place + 1).map_or(self.ranks(), |&(_, _, next)| next);
            downs.push(Placed { weight: &pair[0], first_row: 0, columns: first..end, scale });
            let span = self.up.spans[layer];
            let end = self
                .each
                .get(place + 1)
                .map_or(self.up.columns(BLOCK), |&(_, next, _)| self.up.spans[next].first);
            if span.first > covered {
                // No row of this weight lies within the matrix, so it gives zeros to the layers before.
                ups.push(Placed {
                    weight: &pair[1],
                    first_row: self.ranks(),
                    columns: 0..span.first,
                    scale: 1.0,
                });
            }
            ups.push(Placed { weight: &pair[1], first_row: first, columns: span.first..end, scale: 1.0 });
            covered = end;
        }
        let [down, up] = [&self.down, &self.up].map(|product| empty(&matrices[0], &product.joined()));
        join_into(&[(&downs, &down), (&ups, &up)]);
        [down, up]
    }

    /// Each adapter's two gradients, from those of the joined matrices.
    fn split(&self, downs: &Slices, ups: &Slices) -> Vec<Option<CubeTensor>> {
        let (inputs, ranks) = (self.down.dims[2], self.ranks());
        let pair = |&(Adapter { rank, scale }, layer, first): &(Adapter, usize, usize)| {
            let span = self.up.spans[layer];
            let pitch = span.width.next_multiple_of(2);
            let first_up = span.first * ranks + first * pitch;
            [
                Window { slices: downs, first, dims: [inputs, rank], pitch: ranks, scale },
                Window { slices: ups, first: first_up, dims: [rank, span.width], pitch, scale: 1.0 },
            ]
        };
        sum_windows(&Vec::from_iter(self.each.iter().flat_map(pair))).into_iter().map(Some).collect()
    }
}

impl Layers for Frozen {
    fn linears(&self) -> &Linears {
        &self.base
    }

    fn matrices(&self) -> usize {
        self.base.spans.len() + self.adapters.as_ref().map_or(0, |adapters| 2 * adapters.each.len())
    }

    fn factors(&self, x: CubeTensor, matrices: &[CubeTensor]) -> (Factors, Vec<CubeTensor>) {
        let ((weights, pairs), steps) = (matrices.split_at(self.base.spans.len()), self.base.blocks()[1]);
        let (left, right) = (Pieces::from(Strided::tokens(x.clone())), self.weights(weights));
        let Some(adapters) = &self.adapters else {
            return (Factors { left, right, right_transposed: false, steps }, Vec::new());
        };
        let [down, up] = adapters.join(pairs);
        let narrow = adapters.narrow(x, &down);
        let factors = Factors {
            left: left.with(Strided::tokens(narrow.clone()), [0, steps * BLOCK]),
            right: right.with(Strided::dense(&up), [steps * BLOCK, 0]),
            right_transposed: false,
            steps: steps + adapters.ranks() / BLOCK,
        };
        (factors, vec![down, up, narrow])
    }

    fn grad_factors<'a>(
        &'a self,
        matrices: Vec<Option<CubeTensor>>,
        saved: Vec<CubeTensor>,
        y_grads: Vec<CubeTensor>,
        _: &'a [bool],
    ) -> (Factors, MatrixGrads<'a>) {
        let (count, steps) = (self.base.spans.len(), self.base.blocks()[2]);
        let right = self.weights(&Vec::from_iter(matrices.into_iter().take(count).map(required)));
        let left = self.base.side_by_side(y_grads.iter().cloned().map(Strided::tokens));
        let Some(adapters) = &self.adapters else {
            return (
                Factors { left, right, right_transposed: true, steps },
                Box::new(move |_| vec![None; count]),
            );
        };
        let ([down, up, narrow], y_grads) = (unpack(saved), y_grads.into_iter().map(Some).collect());
        let sliced = adapters.up.needs_slices(steps).then(|| {
            let factors = Factors {
                left: left.clone(),
                right: Strided::dense(&up).into(),
                right_transposed: true,
                steps,
            };
            adapters.up.project_in_slices(&factors, adapters.ranks(), &up, None)
        });
        let (whole, ups) = adapters.up.multiply_back(narrow, &up, y_grads, [sliced.is_none(), true], None);
        let narrow_grad = sliced.or(whole);
        let factors = Factors {
            left: left.with(Strided::tokens(required(narrow_grad.clone())), [0, steps * BLOCK]),
            right: right.with(Strided::dense(&down), [0, steps * BLOCK]),
            right_transposed: true,
            steps: steps + adapters.ranks() / BLOCK,
        };
        let grads = move |x: Option<CubeTensor>| {
            let (x, y_grads) = (required(x), vec![narrow_grad]);
            let (_, downs) = adapters.down.multiply_back(x, &down, y_grads, [false, true], None);
            let [downs, ups] = [downs, ups].map(|slices| slices.expect("both were wanted"));
            [vec![None; count], adapters.split(&downs, &ups)].concat()
        };
        (factors, Box::new(grads))
    }
}

impl Kernel<CubeTensor> for Frozen {
    fn saved(&self) -> Vec<Spec> {
        let specs =
            |Adapters { down, up, .. }: &Adapters| [down.joined(), up.joined(), Spec::new(up.dims, up.dtype)];
        self.adapters.iter().flat_map(specs).collect()
    }

    fn keeps(&self, input: usize) -> bool {
        if input == 0 { self.adapters.is_some() } else { input <= self.base.spans.len() }
    }

    fn forward(&self, inputs: Vec<Option<CubeTensor>>, save: bool) -> Vec<CubeTensor> {
        let inputs = Vec::from_iter(inputs.into_iter().map(required));
        let (factors, saved) = self.factors(inputs[0].clone(), &inputs[1..]);
        let mut results = self.base.project(&factors, &inputs[0], None);
        results.extend(saved.into_iter().filter(|_| save));
        results
    }

    fn backward(
        &self,
        mut inputs: Vec<Option<CubeTensor>>,
        saved: Vec<CubeTensor>,
        output_grads: Vec<Option<CubeTensor>>,
        wanted: &[bool],
    ) -> Vec<Option<CubeTensor>> {
        let (x, beside) = (inputs.remove(0), required(inputs[0].clone()));
        let y_grads = self.base.or_zeros(output_grads, &beside);
        let (factors, grads) = self.grad_factors(inputs, saved, y_grads, &wanted[1..]);
        [vec![wanted[0].then(|| self.base.project_back(&factors, &beside))], grads(x)].concat()
    }
}
