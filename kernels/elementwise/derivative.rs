//! The chain rule, from a program to that of its gradients.

use std::iter::zip;

use burn::tensor::DType;

use super::{Binary, Node, Place, Program, Recorder, Unary, Value};

/// The program that stores the gradient of each input that is `wanted`. Its inputs are those of `forward`,
/// which have these `dtypes`, then each result's gradient, which is 0 unless `given`, then the kept results.
pub fn backward(
    forward: &Program,
    group: usize,
    dtypes: &[DType],
    wanted: impl Iterator<Item = bool>,
    given: impl Iterator<Item = bool>,
) -> Program {
    let mut nodes = forward.nodes.clone();
    for (input, store) in zip(dtypes.len() + forward.stores.len().., forward.kept()) {
        nodes[store.node] = Node::Load(input, store.place);
    }
    let recorder = Recorder::after(nodes);
    let (mut node_grads, mut input_grads) = (vec![None; forward.nodes.len()], vec![None; dtypes.len()]);
    for (input, (store, _)) in
        zip(dtypes.len().., zip(&forward.stores, given)).filter(|(_, (_, given))| *given)
    {
        // A group's channels share the gradient of their one result.
        let grad = recorder.load(input, store.place);
        accumulate(
            &mut node_grads[store.node],
            if store.place == Place::Group { grad * (group as f64).recip() } else { grad },
        );
    }
    let (one, value) = (recorder.constant(1.0), |node| recorder.value(node));
    for (index, &node) in forward.nodes.iter().enumerate().rev() {
        let (Some(grad), y) = (node_grads[index], value(index)) else { continue };
        match node {
            Node::Constant(_) => {}
            Node::Load(input, Place::Previous) => accumulate(&mut input_grads[input], grad.at_next_token()),
            Node::Load(input, Place::Group) => accumulate(&mut input_grads[input], grad.sum()),
            Node::Load(input, _) => accumulate(&mut input_grads[input], grad),
            Node::Sum(x) => accumulate(&mut node_grads[x], grad.sum()),
            Node::Unary(function, x) => {
                let grad = match function {
                    Unary::Exp => grad * y,
                    Unary::Sigmoid => grad * (y * (one - y)),
                    Unary::Tanh => grad * (one - y.square()),
                    Unary::Sin => grad * value(x).cos(),
                    Unary::Cos => -(grad * value(x).sin()),
                    Unary::Softplus => grad * value(x).sigmoid(),
                    Unary::SquaredRelu => grad * (y.root() * 2.0),
                    Unary::Root => grad * (value(x).inverse_root() * 0.5),
                    // The cube alone could overflow.
                    Unary::InverseRoot => grad * y * (y.square() * -0.5),
                };
                accumulate(&mut node_grads[x], grad);
            }
            Node::Binary(function, left, right) => {
                let [left_grad, right_grad] = match function {
                    Binary::Add => [grad, grad],
                    Binary::Subtract => [grad, -grad],
                    Binary::Multiply => [grad * value(right), grad * value(left)],
                    Binary::Max => {
                        let is_right = value(left).is_less(value(right));
                        [grad * (one - is_right), grad * is_right]
                    }
                    Binary::Less => continue,
                };
                accumulate(&mut node_grads[left], left_grad);
                accumulate(&mut node_grads[right], right_grad);
            }
        }
    }
    let stores = zip(0..dtypes.len(), wanted).filter(|(_, wanted)| *wanted).map(|(input, _)| {
        input_grads[input].unwrap_or(recorder.constant(0.0)).stored_at(forward.place_of(input), dtypes[input])
    });
    recorder.program(stores.collect())
}

fn accumulate<'r>(total: &mut Option<Value<'r>>, term: Value<'r>) {
    *total = Some(total.map_or(term, |total| total + term));
}
