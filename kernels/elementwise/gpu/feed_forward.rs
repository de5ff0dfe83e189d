//! Products, an activation and one more product on Hopper, with the activation and its gradient as
//! [epilogues](super::epilogue). They then take no pass over memory of their own.

use std::{iter::repeat, sync::Arc};

use burn::tensor::DType;
use burn_cubecl::{CubeDevice, tensor::CubeTensor};

use super::epilogue::{self, Epilogue, Input};
use crate::{
    common::{
        Kernel, Spec,
        gpu::cube::{required, unpack},
        tile::{MOST_BLOCKS, SIDE, STAGING_ROWS},
    },
    elementwise::{Node, Place, Program, Store, derivative},
    matmul::hopper::{
        Linears, Strided, persistent,
        tasks::{Blocks, Clusters, Cut},
    },
};

/// A stage of the pipeline has room for the tiles of this many operands.
const MOST_WEIGHTS: usize = 2;

/// `activation(x weights) output`. The inputs are `x`, each of the weights, and `output`.
#[derive(Debug)]
pub struct FeedForward {
    first: Linears,
    second: Linears,
    /// From the product with each weight to its only store.
    activation: Program,
    weights: usize,
    hidden: Spec,
}

impl FeedForward {
    /// `None` if the card, the dtypes, the sizes or the activation rule this kernel out.
    pub fn new(
        device: &CubeDevice,
        x: &Spec,
        weights: &[Spec],
        output: &Spec,
        activation: &Program,
    ) -> Option<Self> {
        let ([batch, time, _], [hidden, _]) = (x.shape.dims(), output.shape.dims());
        let is_plain = x.dtype == DType::BF16 && !activation.has_sums();
        if !is_plain || weights.len() > MOST_WEIGHTS || weights.iter().any(|weight| weight.shape[1] != hidden)
        {
            return None;
        }
        let hidden = Spec::new([batch, time, hidden], x.dtype);
        let kernel = Self {
            first: Linears::new(device, x, weights)?,
            second: Linears::new(device, &hidden, std::slice::from_ref(output))?,
            activation: activation.clone(),
            weights: weights.len(),
            hidden,
        };
        // With fewer, narrower tasks would keep more of the card busy.
        let (clusters, cut) = kernel.cut(kernel.first.blocks()[1], kernel.weights);
        (2 * cut.clusters(clusters) >= clusters.count).then_some(kernel)
    }

    fn result(&self) -> Store {
        self.activation.stores[0]
    }

    fn hidden_blocks(&self) -> usize {
        self.second.blocks()[1]
    }

    /// The tasks of a product of this many `steps` with this many weights of the hidden width.
    fn cut(&self, steps: usize, weights: usize) -> (Clusters, Cut) {
        let columns = (self.hidden_blocks() * weights).next_multiple_of(MOST_BLOCKS as usize);
        let blocks: Blocks = [self.first.blocks()[0], steps, columns];
        let clusters = Clusters::new(blocks, self.first.sms);
        (clusters, Cut::widest(blocks, clusters))
    }

    /// Multiplies, and returns a tensor of the hidden shape for each of the epilogue's stores.
    fn launch(
        &self,
        left: CubeTensor,
        right: &CubeTensor,
        operands: Vec<CubeTensor>,
        epilogue: Epilogue,
    ) -> Vec<CubeTensor> {
        let steps = left.meta.shape()[2].div_ceil(SIDE as usize);
        let (clusters, cut) = self.cut(steps, epilogue.products as usize);
        let results = Vec::from_iter(epilogue.program.stores.iter().map(|_| self.second.new_input(right)));
        let (count, dim, launch) = persistent(right, cut.clusters(clusters) * clusters.cubes);
        // SAFETY: TMA keeps within the operands and the results.
        unsafe {
            epilogue::project::launch_unchecked(
                &right.client,
                count,
                dim,
                launch,
                clusters.cubes as u32,
                cut.launch_arg(),
                Strided::tokens(left).whole(),
                Strided::dense(right).whole(),
                self.hidden_blocks() as u32,
                operands.into_iter().map(|operand| Strided::tokens(operand).part(0, SIDE)).collect(),
                results.iter().map(|result| Strided::tokens(result.clone()).part(0, STAGING_ROWS)).collect(),
                Arc::new(epilogue),
            );
        }
        results
    }
}

impl Kernel<CubeTensor> for FeedForward {
    /// Both rounded weights, and then the activation if it is kept, or else its arguments.
    fn saved(&self) -> Vec<Spec> {
        let hidden = vec![self.hidden.clone(); if self.result().is_kept { 1 } else { self.weights }];
        [self.first.saved(), self.second.saved(), hidden].concat()
    }

    fn keeps(&self, input: usize) -> bool {
        input == 0
    }

    fn forward(&self, mut inputs: Vec<Option<CubeTensor>>, save: bool) -> Vec<CubeTensor> {
        let output = inputs.pop().flatten();
        let mut weights = Vec::from_iter(inputs.into_iter().map(required));
        let (x, joined) = (weights.remove(0), self.first.join(&weights));

        let (mut program, result) = (self.activation.clone(), self.result());
        for weight in (0..self.weights).filter(|_| save && !result.is_kept) {
            program.stores.push(Store { node: program.nodes.len(), ..result });
            program.nodes.push(Node::Load(weight, Place::Token));
        }
        let (program, loaded) = program.only(&program.stores);
        let inputs = loaded.into_iter().map(Input::Product).collect();
        let epilogue = Epilogue { program, inputs, products: self.weights as u32, right_transposed: false };
        let mut hidden = self.launch(x, &joined, Vec::new(), epilogue);

        let activation = if result.is_kept { hidden[0].clone() } else { hidden.remove(0) };
        let mut results = self.second.forward(vec![Some(activation), output], save);
        if save {
            results.insert(1, joined);
            results.extend(hidden);
        }
        results
    }

    fn backward(
        &self,
        mut inputs: Vec<Option<CubeTensor>>,
        mut saved: Vec<CubeTensor>,
        output_grads: Vec<Option<CubeTensor>>,
        wanted: &[bool],
    ) -> Vec<Option<CubeTensor>> {
        let (weights, result) = (self.weights, self.result());
        let ([y_grad], kept) = (unpack(output_grads).map(required), saved.split_off(2));
        let [joined, output] = unpack(saved);

        // The derivative's inputs are the activation's arguments, its gradient, and itself if it is kept.
        let mut program = derivative::backward(
            &self.activation,
            1,
            &vec![result.dtype; weights],
            repeat(true),
            repeat(true),
        );
        program.stores.extend((wanted[weights + 1] && !result.is_kept).then_some(result));
        let (program, loaded) = program.only(&program.stores);
        let mut operands = Vec::new();
        let mut source = |input: usize| {
            if input == weights {
                return Input::Product(0);
            }
            operands.push(kept[if result.is_kept { 0 } else { input }].clone());
            Input::Operand(operands.len() - 1)
        };
        let sources = loaded.into_iter().map(&mut source).collect();
        let epilogue = Epilogue { program, inputs: sources, products: 1, right_transposed: true };
        let mut grads = self.launch(y_grad.clone(), &output, operands, epilogue);

        let activation = grads.drain(weights..).next().or(kept.into_iter().next());
        let output_grad = wanted[weights + 1].then(|| {
            let grads =
                self.second.backward(vec![activation], vec![output], vec![Some(y_grad)], &[false, true]);
            grads.into_iter().nth(1).flatten()
        });
        let mut results = match wanted[..=weights].contains(&true) {
            true => {
                let (x, grads) = (inputs.swap_remove(0), grads.into_iter().map(Some).collect());
                self.first.backward(vec![x], vec![joined], grads, &wanted[..=weights])
            }
            false => vec![None; weights + 1],
        };
        results.push(output_grad.flatten());
        results
    }
}
