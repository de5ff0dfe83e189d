//! Cross-entropy as differentiable kernels, over the passes that each backend supplies.

mod cpu;
mod head;
#[cfg(feature = "gpu")]
mod portable;

use std::{marker::PhantomData, sync::Arc};

use burn::{
    backend::{Backend, TensorMetadata, tensor::FloatTensor},
    tensor::Slice,
};

pub use self::head::{Head, PlainHead};
use crate::common::{Kernel, Spec, present};

#[derive(Clone, Copy, Debug)]
pub struct Loss {
    /// Columns of the logits from here on are padding.
    pub vocabulary: usize,
    pub logit_penalty: f32,
}

/// Logits are `[batch, time, columns]`. Targets and losses are f32, with one for each token.
pub trait LossPasses: Backend {
    /// Each token's loss, as `[tokens]`.
    fn losses(loss: Loss, logits: FloatTensor<Self>, targets: FloatTensor<Self>) -> FloatTensor<Self>;

    /// The losses, and the gradient of their sum times `factors`, which holds one value or one for
    /// each token. The gradient takes the logits' place, unless they are shared.
    fn losses_and_grad(
        loss: Loss,
        logits: FloatTensor<Self>,
        targets: FloatTensor<Self>,
        factors: FloatTensor<Self>,
    ) -> [FloatTensor<Self>; 2];

    /// The sum of `values`, or 1 without them, over the number of targets that count, or over 1.
    fn per_target(values: Option<FloatTensor<Self>>, targets: FloatTensor<Self>) -> FloatTensor<Self>;

    /// Multiplies by the only value of `factor`, which is usually 1.
    fn scaled(values: FloatTensor<Self>, factor: FloatTensor<Self>) -> FloatTensor<Self>;

    /// The kernel that multiplies these two.
    fn product(x: &FloatTensor<Self>, weight: &FloatTensor<Self>) -> Arc<dyn Kernel<FloatTensor<Self>>>;

    /// What multiplies `weight` with several chunks, none of which is larger than this one.
    fn head(_chunk: &Spec, weight: FloatTensor<Self>) -> Box<dyn Head<FloatTensor<Self>>> {
        Box::new(PlainHead::<Self>::new(weight))
    }

    /// One that skips the tokens without targets, if there is any.
    fn sparse_head(
        _chunk: &Spec,
        _weight: &FloatTensor<Self>,
        _learns: bool,
    ) -> Option<Box<dyn Head<FloatTensor<Self>>>> {
        None
    }
}

/// `logits, targets` to each token's loss, as `[tokens]`.
#[derive(Debug)]
pub struct TokenLosses<B>(pub Loss, pub PhantomData<B>);

impl<B: LossPasses> Kernel<FloatTensor<B>> for TokenLosses<B> {
    fn saved(&self) -> Vec<Spec> {
        Vec::new()
    }

    fn forward(&self, inputs: Vec<Option<FloatTensor<B>>>, _: bool) -> Vec<FloatTensor<B>> {
        let [logits, targets] = present(inputs);
        vec![B::losses(self.0, logits, targets)]
    }

    fn backward(
        &self,
        inputs: Vec<Option<FloatTensor<B>>>,
        _: Vec<FloatTensor<B>>,
        output_grads: Vec<Option<FloatTensor<B>>>,
        _: &[bool],
    ) -> Vec<Option<FloatTensor<B>>> {
        let ([logits, targets], [factors]) = (present(inputs), present(output_grads));
        let [_, grad] = B::losses_and_grad(self.0, logits, targets, factors);
        vec![Some(grad), None]
    }
}

/// `x, weight, targets` to the mean loss of the logits `x weight`, for `x` as `[1, tokens, width]`.
///
/// The forward finds the gradients too, a chunk of tokens at a time, so that logits are written
/// once, replaced by their gradient, and gone before the next chunk's are made.
#[derive(Debug)]
pub struct HeadLoss<B: Backend> {
    pub loss: Loss,
    pub chunk_tokens: usize,
    /// Whether skipping the tokens without targets pays even for a weight that learns.
    pub has_sparse_targets: bool,
    /// Of `x` and of `weight`, where they take a gradient.
    pub grads: [Option<Spec>; 2],
    /// What multiplies each chunk, if not the backend's own choice.
    pub product: Option<Arc<dyn Kernel<FloatTensor<B>>>>,
}

impl<B: LossPasses> Kernel<FloatTensor<B>> for HeadLoss<B> {
    fn saved(&self) -> Vec<Spec> {
        self.grads.iter().flatten().cloned().collect()
    }

    fn keeps(&self, _: usize) -> bool {
        false
    }

    fn forward(&self, inputs: Vec<Option<FloatTensor<B>>>, save: bool) -> Vec<FloatTensor<B>> {
        let [x, weight, targets] = present(inputs);
        let (tokens, wanted) = (x.shape()[1], self.grads.each_ref().map(Option::is_some));
        let share = save.then(|| B::per_target(None, targets.clone()));
        let chunk = Spec::new([1, self.chunk_tokens.min(tokens), x.shape()[2]], x.dtype());
        let skips = self.has_sparse_targets || !wanted[1];
        let sparse = skips.then(|| B::sparse_head(&chunk, &weight, wanted[1])).flatten();
        let mut head = sparse.unwrap_or_else(|| match &self.product {
            Some(product) => Box::new(PlainHead::<B>::new(weight).with_product(product.clone())),
            None if tokens > self.chunk_tokens => B::head(&chunk, weight),
            None => Box::new(PlainHead::<B>::new(weight)),
        });
        let ([x, targets], chunk_tokens) =
            (head.arrange(x, targets), head.chunk_tokens(tokens, self.chunk_tokens));
        let (mut losses, mut x_grads) = (Vec::new(), Vec::new());
        for first in (0..tokens).step_by(chunk_tokens) {
            let chunk = Slice::from(first..tokens.min(first + chunk_tokens));
            let x = B::float_slice(x.clone(), &[Slice::full(), chunk]);
            let targets = B::float_slice(targets.clone(), &[chunk]);
            let logits = head.forward(x.clone(), save);
            let Some(share) = &share else {
                losses.push(B::losses(self.loss, logits, targets));
                continue;
            };
            let [chunk_losses, grad] = B::losses_and_grad(self.loss, logits, targets, share.clone());
            losses.push(chunk_losses);
            x_grads.extend(head.backward(x, grad, wanted));
        }
        let mean = B::per_target(joined::<B>(losses, 0).map(|losses| head.restore(losses)), targets);
        let x_grad = joined::<B>(x_grads, 1).map(|grad| head.restore(grad));
        [mean].into_iter().chain(x_grad).chain(head.take_weight_grad()).collect()
    }

    fn backward(
        &self,
        _: Vec<Option<FloatTensor<B>>>,
        saved: Vec<FloatTensor<B>>,
        output_grads: Vec<Option<FloatTensor<B>>>,
        _: &[bool],
    ) -> Vec<Option<FloatTensor<B>>> {
        let [factor] = present(output_grads);
        let mut grads = saved.into_iter().map(|grad| B::scaled(grad, factor.clone()));
        self.grads.iter().map(|spec| spec.as_ref().and_then(|_| grads.next())).chain([None]).collect()
    }
}

fn joined<B: Backend>(mut chunks: Vec<FloatTensor<B>>, axis: usize) -> Option<FloatTensor<B>> {
    if chunks.len() > 1 { Some(B::float_cat(chunks, axis)) } else { chunks.pop() }
}
