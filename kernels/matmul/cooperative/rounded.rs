//! Linear layers on f32 tensors, whose products read copies in bf16, or in scaled f16 where the adapter has only that.
//!
//! SPIR-V has no arithmetic in bf16, and CubeCL emits it all the same, so Burn could not even add two such
//! gradients. These copies are therefore the only half-precision values, and nothing but the products reads them.

use std::{iter::zip, sync::Arc};

use burn::tensor::DType;
use burn_cubecl::{CubeDevice, kernel::cast, tensor::CubeTensor};

use super::{
    Product, fragments,
    half_copy::{HalfCopy, Source},
};
use crate::{
    common::{
        Kernel, Spec,
        gpu::{
            cube::{check_fits, empty, required},
            dense::zeros,
        },
    },
    matmul::{
        few_rows::FewRows,
        gpu::{sum_of_slices, tokens_from_slices},
        tiling::LONG_SUM,
    },
};

/// The dtype of the copies, if the device has cooperative matrices.
pub fn operand_dtype(device: &CubeDevice) -> Option<DType> {
    [DType::BF16, DType::F16].into_iter().find(|&dtype| fragments(&device.client(), dtype).is_some())
}

/// One kernel for the products of an f32 `x` with each of `weights`. It keeps a copy of `x` if a weight `learns`.
/// There is none for a single step, whose time goes into reading the weights, nor for copies that would not fit.
pub fn linears(
    device: &CubeDevice,
    x: &Spec,
    weights: &[Spec],
    learns: bool,
) -> Option<Arc<dyn Kernel<CubeTensor>>> {
    let ([batch, time, inputs], dtype) = (x.shape.dims(), operand_dtype(device)?);
    let fits = |rows, width| check_fits(device, "a copy", &HalfCopy::spec(rows, width, dtype), 1).is_ok();
    let all_fit = weights.iter().map(|weight| weight.shape[1]).all(|outputs| {
        fits(batch * time, inputs.max(outputs)) && fits(inputs, outputs) && fits(outputs, inputs)
    });
    if x.dtype != DType::F32 || !all_fit || FewRows::plan(x).is_some() {
        return None;
    }
    let x_copy = if learns { HalfCopy::specs(batch * time, inputs, dtype) } else { Vec::new() };
    Some(Arc::new(RoundedLinears { dtype, x_copy }))
}

#[derive(Debug)]
struct RoundedLinears {
    dtype: DType,
    x_copy: Vec<Spec>,
}

impl Kernel<CubeTensor> for RoundedLinears {
    fn saved(&self) -> Vec<Spec> {
        self.x_copy.clone()
    }

    fn keeps(&self, input: usize) -> bool {
        input > 0
    }

    fn forward(&self, inputs: Vec<Option<CubeTensor>>, save: bool) -> Vec<CubeTensor> {
        let mut inputs = inputs.into_iter().map(required);
        let x = inputs.next().expect("the first input is `x`");
        let ([batch, time, _], x) = (x.meta.shape().dims(), Source::tokens(x, self.dtype));
        let tokens = x.summed_over_columns();
        let mut results = Vec::from_iter(inputs.map(|weight| {
            let weight = Source::weight(weight, self.dtype).summed_over_rows();
            let y =
                empty(&tokens.matrix.tensor, &Spec::new([batch, time, weight.matrix.dims[2]], DType::F32));
            product(&tokens, &weight).run(&y, false);
            y
        }));
        if save && !self.x_copy.is_empty() {
            results.extend(x.summed_over_rows().into_tensors());
        }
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
            let (spec, [inputs, outputs]) =
                (Spec::new(weight.meta.shape().clone(), weight.dtype), weight.meta.shape().dims());
            let Some(y_grad) = y_grad else {
                weight_grads.push(learns.then(|| zeros(&weight, &spec)));
                continue;
            };
            let ([batch, time, _], y_grad) = (y_grad.meta.shape().dims(), Source::tokens(y_grad, self.dtype));
            if wanted[0] {
                let weight = Source::weight(weight, self.dtype).summed_over_columns().transposed();
                let y_grad = y_grad.summed_over_columns();
                let (product, adds) = (product(&y_grad, &weight), x_grad.is_some());
                if !adds && outputs >= LONG_SUM {
                    x_grad = Some(tokens_from_slices(product.in_slices(), [batch, time]));
                } else {
                    let spec = Spec::new([batch, time, inputs], DType::F32);
                    product.run(x_grad.get_or_insert_with(|| empty(&y_grad.matrix.tensor, &spec)), adds);
                }
            }
            weight_grads.push(learns.then(|| {
                let x = HalfCopy::from_tensors(&saved, inputs).transposed();
                cast(sum_of_slices(product(&x, &y_grad.summed_over_rows()).in_slices()), spec.dtype)
            }));
        }
        [x_grad].into_iter().chain(weight_grads).collect()
    }
}

fn product<'a>(left: &'a HalfCopy, right: &'a HalfCopy) -> Product<'a> {
    let product =
        Product::new(&left.matrix, &right.matrix).expect("the plan has checked the adapter and the sizes");
    Product { exponents: left.exponents.as_ref().zip(right.exponents.as_ref()), ..product }
}
