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
        AccumulatingLinears, Factors, Layer, Layers, Strided, layers, persistent,
        tasks::{Blocks, Clusters, Cut},
    },
};

/// A stage of the pipeline has room for the tiles of this many operands.
const MOST_WEIGHTS: usize = 2;

/// `output(activation(layers(x)))`. The inputs are `x`, the matrices of those [`Layers`], and the output's.
#[derive(Debug)]
pub struct FeedForward {
    first: Box<dyn Layers>,
    second: Box<dyn Layers>,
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
        first: &[Layer],
        output: &Layer,
        activation: &Program,
    ) -> Option<Self> {
        let ([batch, time, _], [hidden, _]) = (x.shape.dims(), output.weight.shape.dims());
        let is_plain = x.dtype == DType::BF16 && !activation.has_sums();
        if !is_plain
            || first.len() > MOST_WEIGHTS
            || first.iter().any(|layer| layer.weight.shape[1] != hidden)
        {
            return None;
        }
        let hidden = Spec::new([batch, time, hidden], x.dtype);
        let kernel = Self {
            first: layers(device, x, first)?,
            second: layers(device, &hidden, std::slice::from_ref(output))?,
            activation: activation.clone(),
            weights: first.len(),
            hidden,
        };
        // With fewer, narrower tasks would keep more of the card busy.
        let (clusters, cut) = kernel.cut(kernel.first.linears().blocks()[1], kernel.weights);
        (2 * cut.clusters(clusters) >= clusters.count).then_some(kernel)
    }

    /// The same kernel, with the operands of an [`AccumulatingLinears`] in place of all weights. None has an adapter.
    pub fn accumulating(self) -> Self {
        let [first, second] =
            [&self.first, &self.second].map(|layers| Box::new(AccumulatingLinears(layers.linears().clone())));
        Self { first, second, ..self }
    }

    fn result(&self) -> Store {
        self.activation.stores[0]
    }

    fn hidden_blocks(&self) -> usize {
        self.second.linears().blocks()[1]
    }

    /// The tasks of a product of this many `steps` with this many weights of the hidden width.
    fn cut(&self, steps: usize, weights: usize) -> (Clusters, Cut) {
        let columns = (self.hidden_blocks() * weights).next_multiple_of(MOST_BLOCKS as usize);
        let blocks: Blocks = [self.first.linears().blocks()[0], steps, columns];
        let clusters = Clusters::new(blocks, self.first.linears().sms);
        (clusters, Cut::widest(blocks, clusters))
    }

    /// Multiplies, and returns a tensor of the hidden shape for each of the epilogue's stores.
    fn launch(
        &self,
        factors: &Factors,
        operands: Vec<CubeTensor>,
        epilogue: Epilogue,
        beside: &CubeTensor,
    ) -> Vec<CubeTensor> {
        let (clusters, cut) = self.cut(factors.steps, epilogue.products as usize);
        let results =
            Vec::from_iter(epilogue.program.stores.iter().map(|_| self.second.linears().new_input(beside)));
        let (count, dim, launch) = persistent(beside, cut.clusters(clusters) * clusters.cubes);
        // SAFETY: TMA keeps within the operands and the results.
        unsafe {
            epilogue::project::launch_unchecked(
                &beside.client,
                count,
                dim,
                launch,
                clusters.cubes as u32,
                cut.launch_arg(),
                factors.left.bind(),
                factors.right.bind(),
                self.hidden_blocks() as u32,
                operands.into_iter().map(|operand| Strided::tokens(operand).part(SIDE)).collect(),
                results.iter().map(|result| Strided::tokens(result.clone()).part(STAGING_ROWS)).collect(),
                Arc::new(epilogue),
            );
        }
        results
    }

    /// The index of the output layer's first input.
    fn second_start(&self) -> usize {
        1 + self.first.matrices()
    }
}

impl Kernel<CubeTensor> for FeedForward {
    /// What both products save, and then the activation if it is kept, or else its arguments.
    fn saved(&self) -> Vec<Spec> {
        let hidden = vec![self.hidden.clone(); if self.result().is_kept { 1 } else { self.weights }];
        [self.first.saved(), self.second.saved(), hidden].concat()
    }

    fn keeps(&self, input: usize) -> bool {
        input
            .checked_sub(self.second_start())
            .map_or_else(|| self.first.keeps(input), |own| self.second.keeps(1 + own))
    }

    fn forward(&self, mut inputs: Vec<Option<CubeTensor>>, save: bool) -> Vec<CubeTensor> {
        let output = inputs.split_off(self.second_start());
        let inputs = Vec::from_iter(inputs.into_iter().map(required));
        let (factors, saved) = self.first.factors(inputs[0].clone(), &inputs[1..]);

        let (mut program, result) = (self.activation.clone(), self.result());
        for weight in (0..self.weights).filter(|_| save && !result.is_kept) {
            program.stores.push(Store { node: program.nodes.len(), ..result });
            program.nodes.push(Node::Load(weight, Place::Token));
        }
        let (program, loaded) = program.only(&program.stores);
        let sources = loaded.into_iter().map(Input::Product).collect();
        let epilogue =
            Epilogue { program, inputs: sources, products: self.weights as u32, right_transposed: false };
        let mut hidden = self.launch(&factors, Vec::new(), epilogue, &inputs[0]);

        let activation = if result.is_kept { hidden[0].clone() } else { hidden.remove(0) };
        let mut results = self.second.forward([vec![Some(activation)], output].concat(), save);
        if save {
            results.splice(1..1, saved);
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
        let (weights, result, [y_grad]) = (self.weights, self.result(), unpack(output_grads).map(required));
        let (first_wanted, second_wanted) = wanted.split_at(self.second_start());
        let mut second_saved = saved.split_off(self.first.saved().len());
        let kept = second_saved.split_off(self.second.saved().len());
        let output = inputs.split_off(self.second_start());
        let (factors, second_grads) =
            self.second.grad_factors(output, second_saved, vec![y_grad.clone()], second_wanted);

        // The derivative's inputs are the activation's arguments, its gradient, and itself if it is kept.
        let mut program = derivative::backward(
            &self.activation,
            1,
            &vec![result.dtype; weights],
            repeat(true),
            repeat(true),
        );
        let is_read = second_wanted.contains(&true) || self.second.matrices() > 1;
        program.stores.extend((is_read && !result.is_kept).then_some(result));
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
        let mut grads = self.launch(&factors, operands, epilogue, &y_grad);

        let second_grads = second_grads(grads.drain(weights..).next().or(kept.into_iter().next()));
        let first_grads = match first_wanted.contains(&true) {
            true => self.first.backward(inputs, saved, grads.into_iter().map(Some).collect(), first_wanted),
            false => vec![None; first_wanted.len()],
        };
        [first_grads, second_grads].concat()
    }
}
