//! The public parts of a block, as a user calls them.

use burn::{
    module::Module,
    nn::{Linear, LinearConfig},
    tensor::{DType, Device, Tensor, activation},
};
use burn_recurrent::{
    blocks::{
        Precision,
        parts::{Fill, Init, Norm, Setup, ShortConv, shift_and_mix},
    },
    ops::{self, Path, Value},
};

use crate::{
    blocks::harness::refused,
    support::{Array, Random, Tolerance, devices},
};

fn random<const D: usize>(dims: [usize; D], seed: u64, device: &Device) -> Tensor<D> {
    Tensor::from_dispatch(Random::new(seed).normal(&dims).upload(device, DType::F32))
}

#[track_caller]
fn assert_close<const D: usize>(got: Tensor<D>, want: Tensor<D>, place: &str) {
    let result = Tolerance::F32.check(&Array::from_tensor(got), &Array::from_tensor(want));
    assert!(result.is_ok(), "{place}: {result:?}");
}

#[test]
fn a_formula_and_its_gradients_match_burns_operations() {
    let cpu = Device::flex().autodiff();
    let run = |device: &Device, compute: &dyn Fn(Tensor<3>, Tensor<1>) -> Tensor<3>| {
        let (x, scale) = (random([2, 3, 8], 0, device).require_grad(), random([4], 1, device).require_grad());
        let y = compute(x.clone(), scale.clone());
        let gradients = (y.clone() * random([2, 3, 8], 2, device)).sum().backward();
        (y, x.grad(&gradients).unwrap(), scale.grad(&gradients).unwrap())
    };
    let want = run(&cpu, &|x, scale| {
        let scaled = x.reshape([2, 3, 2, 4]) * scale.unsqueeze();
        let sums = activation::silu(scaled.clone()).sum_dim(3);
        (scaled.clone().sin() * sums - scaled.cos() * 0.5).flatten(2, 3)
    });
    for (name, device) in devices() {
        for path in [None, Some(Path::Reference)] {
            let got = run(&device.clone().autodiff(), &|x, scale| {
                let pass = Setup::new("Mine", 8, device.clone()).with_path(path).begin(&x, None).unwrap();
                let formula = pass.formula().in_groups(4);
                // Weights may come before tokens.
                let scaled = formula.weights(scale) * formula.tokens(x);
                let y = scaled.sin() * scaled.silu().sum() - scaled.cos() * 0.5;
                let [y] = formula.run([y.stored(DType::F32)]).unwrap();
                y
            });
            let place = format!("{name} on {path:?}");
            assert_close(got.0, want.0.clone(), &place);
            assert_close(got.1, want.1.clone(), &place);
            assert_close(got.2, want.2.clone(), &place);
        }
    }
}

/// These all clamp their argument, which a driver may do with a `max` that drops a NaN.
#[test]
fn a_formulas_functions_keep_a_nan() {
    type Function = for<'f> fn(Value<'f>) -> Value<'f>;
    let functions: [(&str, Function); 6] = [
        ("sigmoid", |x| x.sigmoid()),
        ("tanh", |x| x.tanh()),
        ("softplus", |x| x.softplus()),
        ("squared_relu", |x| x.squared_relu()),
        ("at_least", |x| x.at_least(0.5)),
        ("at_most", |x| x.at_most(0.5)),
    ];
    for (name, device) in devices() {
        let x = Tensor::<3>::from_floats([[[f32::NAN, -100.0, 100.0, -f32::NAN]]], &device);
        let pass = Setup::new("Mine", 4, device).begin(&x, None).unwrap();
        for (function, apply) in functions {
            let formula = pass.formula();
            let [y] = formula.run([apply(formula.tokens(x.clone())).stored(DType::F32)]).unwrap();
            let are_nan = Vec::from_iter(Array::from_tensor(y).values.into_iter().map(f64::is_nan));
            assert_eq!(are_nan, [true, false, false, true], "{function} on {name}");
        }
    }
}

#[test]
fn every_projection_applies_the_bias() {
    for (name, device) in devices() {
        let (x, layer) = (random([2, 3, 4], 0, &device), LinearConfig::new(4, 6).init(&device));
        let pass = Setup::new("Mine", 4, device).begin(&x, None).unwrap();
        let [_, second] = pass.project_each(x.clone(), [&layer, &layer]).unwrap();
        let parts = pass.project_in_parts(x.clone(), &layer, [2, 4]).unwrap();
        // Burn's own product on CUDA rounds to TF32.
        let (cpu_x, cpu_layer) =
            (x.clone().to_device(&Device::flex()), layer.clone().to_device(&Device::flex()));
        for got in [pass.project(x.clone(), &layer).unwrap(), second, Tensor::cat(parts.into(), 2)] {
            assert_close(got, cpu_layer.forward(cpu_x.clone()), name);
        }
        let bare = Linear { bias: None, ..cpu_layer }.forward(cpu_x);
        assert_close(pass.project_without_bias(x.clone(), &layer).unwrap(), bare.clone(), name);
        assert_close(ops::linear(x, layer.weight.val()).unwrap(), bare, name);
    }
}

/// On CUDA the sizes are large enough for epilogues, and ragged.
fn check_feed_forward<const N: usize>(activation: for<'f> fn([Value<'f>; N]) -> Value<'f>) {
    for (name, device) in devices() {
        let (precision, [time, hidden], tolerance) = match name {
            "cuda" => (Precision::Bf16, [4500, 333], Tolerance::Rms(0.01)),
            _ => (Precision::Input, [5, 12], Tolerance::F32),
        };
        let device = device.autodiff();
        let run = |is_composed: bool| {
            let (mut init, x) = (Init::seeded(0, &device), random([2, time, 72], 0, &device).require_grad());
            let layers = [(); N].map(|()| init.linear(72, hidden, Fill::fan_in(72)));
            let output = init.linear(hidden, 40, Fill::fan_in(hidden));
            let pass =
                Setup::new("Mine", 72, device.clone()).with_precision(precision).begin(&x, None).unwrap();
            let y = if is_composed {
                let (formula, products) = (
                    pass.formula().in_groups(hidden),
                    pass.project_each(x.clone(), layers.each_ref()).unwrap(),
                );
                let hidden = activation(products.map(|x| formula.tokens(x))).stored(pass.product_dtype());
                pass.project(formula.run([hidden]).unwrap()[0].clone(), &output)
            } else {
                pass.feed_forward(x.clone(), layers.each_ref(), activation, &output)
            };
            let y = pass.output(y.unwrap());
            let gradients = (y.clone() * random([2, time, 40], 1, &device)).sum().backward();
            let weights = layers.iter().chain([&output]).map(|layer| layer.weight.grad(&gradients).unwrap());
            let tokens = [y, x.grad(&gradients).unwrap()].map(Array::from_tensor);
            Vec::from_iter(tokens.into_iter().chain(weights.map(Array::from_tensor)))
        };
        for (index, (got, want)) in run(false).iter().zip(run(true)).enumerate() {
            let result = tolerance.check(got, &want);
            assert!(result.is_ok(), "result {index} on {name}: {result:?}");
        }
    }
}

#[test]
fn a_feed_forward_is_its_products_and_its_formula() {
    check_feed_forward(|[x]| x.squared_relu());
    check_feed_forward(|[x]| x * 0.5);
    check_feed_forward(|[gate, up]| gate.silu() * up);
    check_feed_forward(|[_, used]| used.tanh());
    check_feed_forward(|[x]| x * (x.square().sum() + 1.0).inverse_root());
}

#[test]
fn a_number_may_stand_on_either_side_of_a_value() {
    let device = Device::flex();
    let x = Tensor::<3>::from_data([[[1.0, -3.0]]], &device);
    let formula = Setup::new("Mine", 2, device).begin(&x, None).unwrap().formula();
    let x = formula.tokens(x);
    let results =
        formula.run([1.0 - x, 2.0 + x, 3.0 * x, x / 4.0].map(|value| value.stored(DType::F32))).unwrap();
    let values = results.map(|result| Array::from_tensor(result).values);
    assert_eq!(values, [[0.0, 4.0], [3.0, -1.0], [3.0, -9.0], [0.25, -0.75]]);
}

#[test]
fn a_formula_refuses_what_does_not_fit() {
    let device = Device::flex();
    let tokens = |dims| Tensor::<3>::ones(dims, &device);
    let pass = Setup::new("Mine", 8, device.clone()).begin(&tokens([2, 3, 8]), None).unwrap();
    let sum = |group, all_tokens: &[[usize; 3]], all_weights: &[usize], dtype| {
        let formula = pass.formula().in_groups(group);
        let weights = all_weights.iter().map(|&length| formula.weights(Tensor::ones([length], &device)));
        let values = all_tokens.iter().map(|&dims| formula.tokens(tokens(dims))).chain(weights);
        formula.run([values.reduce(|sum, value| sum + value).unwrap().stored(dtype)])
    };
    let fits = [2, 3, 8];
    assert!(sum(4, &[fits; 6], &[4, 4], DType::F32).is_ok());
    refused(sum(1, &[[3, 2, 8]], &[], DType::F32), &["Mine", "`tokens` has shape [3, 2, 8]", "[2, 3, 8]"]);
    refused(sum(1, &[fits, [2, 3, 4]], &[], DType::F32), &["`tokens` has shape [2, 3, 4]"]);
    refused(sum(1, &[[2, 3, 0]], &[], DType::F32), &["no channels"]);
    refused(sum(1, &[], &[8], DType::F32), &["no tensor of tokens"]);
    refused(sum(1, &[fits; 9], &[], DType::F32), &["reads 9 tensors", "at most 8"]);
    refused(sum(3, &[fits], &[], DType::F32), &["`group` is 3"]);
    refused(sum(0, &[fits], &[], DType::F32), &["`group` is 0"]);
    refused(sum(4, &[fits], &[2], DType::F32), &["`weights` has shape [2]"]);
    refused(sum(4, &[fits], &[8, 4], DType::F32), &["`weights` has shape [4]"]);
    refused(sum(1, &[fits], &[], DType::I32), &["`results` is i32"]);

    let formulas = [(); 3].map(|()| pass.formula());
    let [a, b, c] = formulas.each_ref().map(|formula| formula.tokens(tokens(fits)));
    refused(formulas[0].run([(a + c).stored(DType::F32)]), &["another formula"]);
    refused(formulas[1].run([c.stored(DType::F32), b.stored(DType::F32)]), &["another formula"]);
    assert!(formulas[2].run([c.stored(DType::F32)]).is_ok());
    refused(formulas[2].run([c.stored(DType::F32)]), &["has run already"]);
    for (_, other) in devices().iter().filter(|(_, other)| *other != device) {
        let formula = pass.formula();
        refused(formula.run([formula.tokens(Tensor::ones(fits, other)).stored(DType::F32)]), &["is on"]);
    }
}

#[test]
fn the_other_parts_refuse_what_does_not_fit() {
    let device = Device::flex();
    let (mut init, x) = (Init::seeded(0, &device), Tensor::<3>::ones([2, 3, 8], &device));
    let pass = Setup::new("Mine", 8, device.clone()).begin(&x, None).unwrap();
    let [layer, narrow] = [8, 4].map(|inputs| init.linear(inputs, 6, Fill::Constant(1.0)));
    refused(pass.project(x.clone(), &narrow), &["Mine", "`weight` has shape [4, 6]", "[8, "]);
    refused(pass.project_each(x.clone(), [&layer, &narrow]), &["`weight` has shape [4, 6]"]);
    refused(pass.project_each(x.clone(), []), &["`weights` is empty"]);
    refused(pass.project_in_parts(x.clone(), &layer, [2, 3]), &["`widths` covers [2, 3]", "6 channels"]);
    refused(pass.project_to(x.clone(), &layer, DType::I32), &["`dtype` is i32"]);
    refused(ops::linear(x.clone(), layer.weight.val().cast(DType::F64)), &["`weight` is f64"]);

    let norm = Norm::rms(&mut init, 4, 4, 1e-6);
    let formula = pass.formula();
    refused(
        formula.run([norm.of(&formula, formula.tokens(x.clone())).stored(DType::F32)]),
        &["`group` is 1"],
    );
    refused(Norm::rms(&mut init, 6, 2, 1e-6).forward(&pass, x.clone()), &["`weights` has shape [6]"]);
    refused(Norm::rms(&mut init, 8, 8, -1.0).forward(&pass, x.clone()), &["`epsilon` is -1"]);

    let conv = ShortConv::new(&mut init, 8, 4, false, Fill::Constant(1.0));
    refused(conv.forward(&pass, x.clone(), None, [(3, 2)]), &["`parts` covers [6]"]);
    refused(conv.forward(&pass, x.clone(), Some(x.clone().narrow(1, 0, 2)), [(1, 8)]), &["`state`"]);
    let mix = init.tensor([8], Fill::Constant(0.5));
    refused(shift_and_mix(&pass, x.clone(), Some(x), [&mix]), &["`history` has shape [2, 3, 8]"]);
}

#[test]
fn burn_s_operations_read_the_heads_of_a_view_with_any_pitch() {
    for (name, device) in devices() {
        for [batch, time, pitch] in [[1, 5, 18], [2, 5, 18], [3, 1, 18], [2, 5, 20]] {
            let values = Vec::from_iter((0..batch * time * pitch).map(|value| value as f32));
            let want =
                Vec::from_iter(values.chunks(pitch).flat_map(|row| &row[..16]).map(|value| value * 2.0));
            let rows =
                Tensor::<3>::from_data(burn::tensor::TensorData::new(values, [batch, time, pitch]), &device);
            let heads = burn_recurrent::blocks::parts::split_heads(rows.narrow(2, 0, 16), 8) * 2.0;
            let got = Array::from_tensor(heads).values;
            assert!(
                got.iter().eq(&Vec::from_iter(want.into_iter().map(f64::from))),
                "{batch} x {time} on {name}"
            );
        }
    }
}
