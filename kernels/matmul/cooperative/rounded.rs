//! Linear layers on f32 tensors, whose products read copies in bf16.
//!
//! SPIR-V has no arithmetic in bf16, and CubeCL emits it all the same, so Burn could not even add two such
//! gradients. These copies are therefore the only bf16 values, and nothing but the products reads them.

use std::{iter::zip, sync::Arc};

use burn::tensor::DType;
use burn_cubecl::{CubeDevice, kernel::cast, tensor::CubeTensor};
use cubecl::prelude::*;

use super::{
    Product, fragments,
    kernel::{HALVES, Vector16},
};
use crate::{
    common::{
        Kernel, Spec,
        gpu::{
            cube::{check_fits, empty, required},
            dense::{contiguous, zeros},
            items::{item, unit_for_each},
            token_rows,
        },
        tile::rounded_pair,
    },
    matmul::{few_rows::FewRows, gpu::sum_of_slices, portable::Matrices},
};

/// Whether the device has cooperative matrices for bf16.
pub fn is_available(device: &CubeDevice) -> bool {
    fragments(&device.client(), DType::BF16).is_some()
}

/// One kernel for the products of an f32 `x` with each of `weights`. It keeps the copy of `x` if a weight `learns`.
/// There is none for a single step, whose time goes into reading the weights, nor for copies that would not fit.
pub fn linears(
    device: &CubeDevice,
    x: &Spec,
    weights: &[Spec],
    learns: bool,
) -> Option<Arc<dyn Kernel<CubeTensor>>> {
    let [batch, time, inputs] = x.shape.dims();
    let fits = |rows: usize, width: usize| check_fits(device, "a copy", &copy_spec(rows, width), 1).is_ok();
    let all_fit = weights.iter().map(|weight| weight.shape[1]).all(|outputs| {
        fits(batch * time, inputs.max(outputs)) && fits(inputs, outputs) && fits(outputs, inputs)
    });
    if x.dtype != DType::F32 || !all_fit || !is_available(device) || FewRows::plan(x).is_some() {
        return None;
    }
    Some(Arc::new(RoundedLinears { x_copy: learns.then(|| copy_spec(batch * time, inputs)) }))
}

#[derive(Debug)]
struct RoundedLinears {
    x_copy: Option<Spec>,
}

impl Kernel<CubeTensor> for RoundedLinears {
    fn saved(&self) -> Vec<Spec> {
        Vec::from_iter(self.x_copy.clone())
    }

    fn keeps(&self, input: usize) -> bool {
        input > 0
    }

    fn forward(&self, inputs: Vec<Option<CubeTensor>>, save: bool) -> Vec<CubeTensor> {
        let mut inputs = inputs.into_iter().map(required);
        let x = inputs.next().expect("the first input is `x`");
        let ([batch, time, _], x) = (x.meta.shape().dims(), rounded_tokens(x));
        let mut results = Vec::from_iter(inputs.map(rounded_weight).map(|weight| {
            let y = empty(&x.tensor, &Spec::new([batch, time, weight.dims[2]], DType::F32));
            product(&x, &weight).run(&y, false);
            y
        }));
        results.extend((save && self.x_copy.is_some()).then_some(x.tensor));
        results
    }

    fn backward(
        &self,
        inputs: Vec<Option<CubeTensor>>,
        saved: Vec<CubeTensor>,
        output_grads: Vec<Option<CubeTensor>>,
        wanted: &[bool],
    ) -> Vec<Option<CubeTensor>> {
        let (mut x_grad, mut weight_grads) = (None, Vec::new());
        for ((weight, y_grad), &learns) in zip(zip(inputs.into_iter().skip(1), output_grads), &wanted[1..]) {
            let weight = required(weight);
            let (spec, [inputs, _]) =
                (Spec::new(weight.meta.shape().clone(), weight.dtype), weight.meta.shape().dims());
            let Some(y_grad) = y_grad else {
                weight_grads.push(learns.then(|| zeros(&weight, &spec)));
                continue;
            };
            let ([batch, time, _], y_grad) = (y_grad.meta.shape().dims(), rounded_tokens(y_grad));
            if wanted[0] {
                let adds = x_grad.is_some();
                let sum = x_grad
                    .get_or_insert_with(|| empty(&weight, &Spec::new([batch, time, inputs], DType::F32)));
                product(&y_grad, &rounded_weight(weight).transposed()).run(sum, adds);
            }
            weight_grads.push(learns.then(|| {
                let x = copy_as_matrix(saved[0].clone(), inputs).transposed();
                cast(sum_of_slices(product(&x, &y_grad).in_slices()), spec.dtype)
            }));
        }
        [x_grad].into_iter().chain(weight_grads).collect()
    }
}

fn product<'a>(left: &'a Matrices, right: &'a Matrices) -> Product<'a> {
    Product::new(left, right).expect("the plan has checked the adapter and the sizes")
}

/// Zeros fill each row to whole vectors, so the products take any width.
fn copy_spec(rows: usize, width: usize) -> Spec {
    Spec::new([rows, width.next_multiple_of(HALVES)], DType::BF16)
}

fn copy_as_matrix(copy: CubeTensor, width: usize) -> Matrices {
    let [rows, pitch] = copy.meta.shape().dims();
    Matrices { tensor: copy, dims: [1, rows, width], strides: [0, pitch, 1] }
}

fn rounded_tokens(tensor: CubeTensor) -> Matrices {
    let [batch, time, width] = tensor.meta.shape().dims();
    let (tensor, pitch) = token_rows(tensor, 1);
    rounded(&tensor, [batch * time, width], pitch)
}

/// The copy lies as the weight does, which for a tied head is column by column.
fn rounded_weight(weight: CubeTensor) -> Matrices {
    let weight = cast(weight, DType::F32);
    let [inputs, outputs] = weight.meta.shape().dims();
    match weight.meta.strides()[..] {
        [1, pitch] if pitch == inputs => rounded(&weight, [outputs, inputs], pitch).transposed(),
        _ => rounded(&contiguous(weight), [inputs, outputs], outputs),
    }
}

fn rounded(source: &CubeTensor, [rows, width]: [usize; 2], pitch: usize) -> Matrices {
    let copy = empty(source, &copy_spec(rows, width));
    let vectors = copy.meta.num_elements() / HALVES;
    let size = if width.is_multiple_of(4) && pitch.is_multiple_of(4) { 4 } else { 1 };
    let launch = unit_for_each(source, vectors);
    // SAFETY: the source has these rows, in whole vectors of that size, and the copy holds `vectors`.
    unsafe {
        round_rows::launch_unchecked(
            &launch.client,
            launch.grid(),
            launch.dim(),
            size,
            launch.bind(source),
            launch.bind(&copy),
            pitch / size,
            width,
            vectors,
        );
    }
    copy_as_matrix(copy, width)
}

/// `pitch` counts the source's vectors.
#[cube(launch_unchecked)]
fn round_rows<N: Size>(
    source: &[Vector<f32, N>],
    copy: &mut [Vector16],
    pitch: usize,
    width: usize,
    vectors: usize,
) {
    if item() >= vectors {
        terminate!();
    }
    let (size, row_vectors) = (N::value().comptime(), width.div_ceil(HALVES));
    let (start, first) = (item() / row_vectors * pitch, item() % row_vectors * HALVES);
    let mut values = Array::<f32>::new(HALVES);
    #[unroll]
    for part in 0..comptime![HALVES / size] {
        let mut loaded = Vector::<f32, N>::new(0.0f32);
        if first + comptime![part * size] < width {
            loaded = source[start + first / size + part];
        }
        #[unroll]
        for lane in 0..size {
            values[comptime![part * size + lane]] = loaded.extract(lane);
        }
    }
    let mut pairs = Vector16::empty();
    #[unroll]
    for pair in 0..HALVES / 2 {
        pairs.insert(pair, rounded_pair(values[2 * pair], values[2 * pair + 1]));
    }
    copy[item()] = pairs;
}
