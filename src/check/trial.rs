use std::iter::zip;

use burn::{
    backend::TensorMetadata,
    tensor::{DType, Tensor},
};
use rand::rngs::StdRng;

use super::{
    subject::{Outputs, Subject, download},
    values::Values,
};
use crate::{
    Documents, Error,
    blocks::{Block, State},
};

/// The two calls of a gradient check, afresh and from a start state, and a loss over their outputs.
#[derive(Clone)]
pub(super) struct Trial<'a, B> {
    /// Its last inputs are the start state's parts.
    pub subject: Subject<B>,
    documents: Option<&'a Documents>,
    /// Only its form is used.
    start: State,
    /// What each output is weighted by in the loss.
    cotangents: Vec<Values>,
}

impl<'a, B: Block> Trial<'a, B> {
    pub fn new(
        mut subject: Subject<B>,
        documents: Option<&'a Documents>,
        rng: &mut StdRng,
    ) -> Result<Self, Error> {
        let (block, x, _) = subject.upload();
        let start = block.try_forward(x, documents, None)?.1.detach().without_kinds();
        let parts = start.parts().into_iter();
        subject.inputs.extend(parts.map(|(name, part)| Values::download(format!("state.{name}"), part)));
        let mut trial = Self { subject, documents, start, cotangents: Vec::new() };
        let draw = |output: &Values| output.noise(1.0, rng).rounded(DType::BF16);
        trial.cotangents = trial.without_padding(trial.outputs()?.iter().map(draw).collect());
        Ok(trial)
    }

    /// Gives each output the same share of the loss, so that the rounding of a large one hides no small one.
    pub fn balanced(mut self) -> Result<Self, Error> {
        let sizes = self.outputs()?.into_iter().map(|output| output.norm());
        let scaled = zip(self.cotangents, sizes).map(|(weights, size)| match size.is_normal() {
            true => weights.times(size.recip()).rounded(DType::F32),
            false => weights,
        });
        self.cotangents = scaled.collect();
        Ok(self)
    }

    /// The same loss, times this.
    pub fn times(&self, factor: f64) -> Self {
        let cotangents = self.cotangents.iter().map(|weights| weights.clone().times(factor)).collect();
        Self { cotangents, ..self.clone() }
    }

    pub fn moved(&self, input: usize, distance: f64, direction: &Values) -> Self {
        let mut moved = self.clone();
        moved.subject.inputs[input] = self.subject.inputs[input].clone().plus(distance, direction);
        moved
    }

    /// The loss before it is summed: each element of each output, times its weight.
    pub fn loss_terms(&self) -> Result<Vec<f64>, Error> {
        let outputs = self.outputs()?;
        let pairs =
            zip(&outputs, &self.cotangents).flat_map(|(output, weights)| zip(output.iter(), weights.iter()));
        Ok(pairs.map(|(output, weight)| output * weight).collect())
    }

    /// Returns the outputs, and each input's gradient.
    pub fn differentiate(&self) -> Result<[Vec<Values>; 2], Error> {
        let (leaves, outputs) = self.run()?;
        let gradients = self.subject.gradients(&leaves, &outputs, &self.cotangents);
        Ok([self.without_padding(download(&outputs)), gradients])
    }

    fn outputs(&self) -> Result<Vec<Values>, Error> {
        Ok(self.without_padding(download(&self.run()?.1)))
    }

    /// Returns the tensors that stand for the inputs, and the outputs.
    fn run(&self) -> Result<(Vec<Tensor<1>>, Outputs), Error> {
        let (block, x, mut leaves) = self.subject.upload();
        let start = self.start.clone().map_parts(|_, old| {
            let leaf = self.subject.leaf(leaves.len(), old.dtype());
            leaves.push(leaf.clone());
            leaf.into_dispatch()
        });
        let mut outputs = Vec::new();
        for (call, start) in [("fresh", None), ("carried", Some(start))] {
            let (y, end) = block.try_forward(x.clone(), self.documents, start)?;
            outputs.push((format!("{call}.y"), y.into_dispatch()));
            outputs
                .extend(end.parts().into_iter().map(|(name, part)| (format!("{call}.state.{name}"), part)));
        }
        Ok((leaves, outputs))
    }

    fn without_padding(&self, mut outputs: Vec<Values>) -> Vec<Values> {
        if let Some(padding) = self.documents.map(|documents| documents.sequences().padding()) {
            let of_tokens =
                outputs.iter_mut().filter(|output| matches!(&*output.name, "fresh.y" | "carried.y"));
            of_tokens.for_each(|output| output.fill_tokens(&padding, 0.0));
        }
        outputs
    }
}
