//! A formula's steps as Burn's tensor operations, which Burn differentiates.

use burn::{
    backend::DispatchTensor,
    tensor::{Bool, DType, Int, Tensor, TensorData, activation},
};
use kernels::elementwise::{Binary, Layout, Mark, Node, Place, Program, Unary};

/// Every value is `[tokens, channels]`, in `dtype`.
pub fn run(layout: &Layout, program: &Program, inputs: &[DispatchTensor], dtype: DType) -> Vec<Tensor<3>> {
    let dims @ [tokens, channels] = [layout.sequences.tokens(), layout.channels];
    let (device, marks) =
        (Tensor::<3>::from_dispatch(inputs[0].clone()).device(), Mark::of_each_token(&layout.sequences));
    let (groups, mut values) = ([tokens, channels / layout.group, layout.group], Vec::<Tensor<2>>::new());
    for &node in &program.nodes {
        let value = |node: usize| values[node].clone();
        values.push(match node {
            Node::Constant(bits) => {
                Tensor::<2>::full([1, 1], f64::from_bits(bits), (&device, dtype)).expand(dims)
            }
            Node::Load(input, Place::Channel) => {
                let weights = Tensor::<1>::from_dispatch(inputs[input].clone());
                weights.expand([tokens, channels / layout.period, layout.period]).reshape(dims)
            }
            Node::Load(input, place) => {
                let rows = Tensor::<3>::from_dispatch(inputs[input].clone()).cast(dtype).flatten(0, 1);
                let rows = match program.follows_sequences() {
                    true => pick(rows, marks.iter().enumerate().map(|(token, mark)| mark.row(token, place))),
                    false => rows,
                };
                if place == Place::Group {
                    rows.unsqueeze_dim::<3>(2).expand(groups).reshape(dims)
                } else {
                    rows
                }
            }
            Node::Sum(x) => value(x).reshape(groups).sum_dim(2).expand(groups).reshape(dims),
            Node::Unary(function, x) => unary(function, value(x)),
            Node::Binary(function, left, right) => binary(function, value(left), value(right)),
        });
    }
    let results = program.stores.iter().map(|store| {
        let mut value = values[store.node].clone();
        if store.place == Place::Last {
            value = pick(value, layout.sequences.spans().map(Iterator::last));
        }
        if store.place == Place::Group {
            value = value.reshape(groups).narrow(2, 0, 1).squeeze_dim(2);
        }
        value.reshape(layout.spec(store.place, store.dtype).shape.dims::<3>()).cast(store.dtype)
    });
    results.collect()
}

/// These rows, and zeros in place of `None`.
fn pick(rows: Tensor<2>, indices: impl Iterator<Item = Option<usize>>) -> Tensor<2> {
    let (indices, is_absent): (Vec<_>, Vec<_>) =
        indices.map(|row| (row.unwrap_or(0) as i32, row.is_none())).unzip();
    let (count, device) = (indices.len(), rows.device());
    let picked = rows.select(0, Tensor::<1, Int>::from_data(TensorData::new(indices, [count]), &device));
    let is_absent = Tensor::<2, Bool>::from_data(TensorData::new(is_absent, [count, 1]), &device);
    picked.clone().mask_fill(is_absent.expand(picked.dims()), 0.0)
}

fn unary(function: Unary, x: Tensor<2>) -> Tensor<2> {
    match function {
        Unary::Exp => x.exp(),
        Unary::Sigmoid => activation::sigmoid(x),
        // Some drivers divide two exponentials, which overflow. From 20 on, the result is 1 even in f64.
        Unary::Tanh => x.clamp(-20.0, 20.0).tanh(),
        Unary::Sin => x.sin(),
        Unary::Cos => x.cos(),
        Unary::Softplus if x.dtype() == DType::F64 => activation::softplus(x, 1.0),
        Unary::Softplus => softplus(x),
        Unary::SquaredRelu => activation::relu(x).square(),
        Unary::Root => x.sqrt(),
        Unary::InverseRoot => x.powf_scalar(-0.5),
    }
}

fn binary(function: Binary, left: Tensor<2>, right: Tensor<2>) -> Tensor<2> {
    match function {
        Binary::Add => left + right,
        Binary::Subtract => left - right,
        Binary::Multiply => left * right,
        Binary::Max => left.clone().mask_where(left.lower(right.clone()), right),
        Binary::Less => left.zeros_like().mask_fill(left.lower(right), 1.0),
    }
}

/// WGSL has no `log1p`, so Burn's rounds the small step sizes that matter here.
fn softplus(x: Tensor<2>) -> Tensor<2> {
    // softplus(x) = 2 atanh(s). Below -2, three terms of its series are right to one part in 1e8.
    let s = activation::sigmoid(x.clone() - std::f64::consts::LN_2);
    let square = s.clone().square();
    let series = s * ((square.clone() * 0.4 + 2.0 / 3.0) * square + 2.0);
    activation::softplus(x.clone(), 1.0).mask_where(x.lower_scalar(-2.0), series)
}
