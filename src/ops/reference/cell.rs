//! The GRU and the Elman cell, token by token, over rows that are each one whole sequence.

use burn::tensor::{
    Tensor,
    activation::{relu, sigmoid},
};
use kernels::rnn::Cell;

pub fn rnn(
    cell: Cell,
    x: Tensor<3>,
    state: Tensor<3>,
    weight: &Tensor<2>,
    bias: Option<&Tensor<1>>,
) -> (Tensor<3>, Tensor<3>) {
    let (time, [_, directions, size]) = (x.dims()[1], state.dims());
    let walk = |direction: usize| {
        let first = |gate: usize| (direction * cell.gates() + gate) * size;
        let q = |gate, h: Tensor<2>| {
            let product = h.matmul(weight.clone().narrow(1, first(gate), size));
            bias.iter()
                .fold(product, |sum, &bias| sum + bias.clone().narrow(0, first(gate), size).unsqueeze())
        };
        let mut h: Tensor<2> = state.clone().narrow(1, direction, 1).squeeze_dim(1);
        let mut outputs = vec![h.clone(); time];
        for count in 0..time {
            let t = if direction == 0 { count } else { time - 1 - count };
            let token: Tensor<2> = x.clone().narrow(1, t, 1).squeeze_dim(1);
            h = step(cell, |gate| token.clone().narrow(1, first(gate), size), q, h);
            outputs[t] = h.clone();
        }
        (Tensor::stack::<3>(outputs, 1), h)
    };
    let (outputs, states) = (0..directions).map(walk).unzip();
    (Tensor::cat(outputs, 2), Tensor::stack(states, 1))
}

/// `x` gives a gate's input, and `q` a vector's product with a gate's weight, plus its bias.
fn step(
    cell: Cell,
    x: impl Fn(usize) -> Tensor<2>,
    q: impl Fn(usize, Tensor<2>) -> Tensor<2>,
    h: Tensor<2>,
) -> Tensor<2> {
    let sum = |gate| x(gate) + q(gate, h.clone());
    let n = match cell {
        Cell::Tanh => return sum(0).tanh(),
        Cell::Relu => return relu(sum(0)),
        Cell::Gru => (x(2) + sigmoid(sum(0)) * q(2, h.clone())).tanh(),
        Cell::GruResetBefore => (x(2) + q(2, sigmoid(sum(0)) * h.clone())).tanh(),
        other => unreachable!("{other:?} has no reference"),
    };
    let z = sigmoid(sum(1));
    (-z.clone() + 1.0) * n + z * h
}
