//! The head's products, for one chunk of tokens after another.

use std::sync::Arc;

use burn::backend::tensor::FloatTensor;

use super::LossPasses;
use crate::common::Kernel;

pub trait Head<T> {
    /// How many of all tokens each chunk but the last has, which is at most `most`.
    fn chunk_tokens(&self, _tokens: usize, most: usize) -> usize {
        most
    }

    /// May put the tokens and their targets in another order, before they are cut into chunks.
    fn arrange(&mut self, x: T, targets: T) -> [T; 2] {
        [x, targets]
    }

    /// Puts all tokens' losses, or their gradients, back in their own order.
    fn restore(&self, rows: T) -> T {
        rows
    }

    /// The logits of a chunk. With `save`, [`backward`](Self::backward) follows.
    fn forward(&mut self, x: T, save: bool) -> T;

    /// Returns the gradient of `x` and adds the weight's to those so far, each if it is `wanted`.
    fn backward(&mut self, x: T, logit_grad: T, wanted: [bool; 2]) -> Option<T>;

    /// The sum over all chunks.
    fn take_weight_grad(&mut self) -> Option<T>;
}

/// Each chunk is an ordinary product.
pub struct PlainHead<B: LossPasses> {
    weight: FloatTensor<B>,
    common_product: Option<Arc<dyn Kernel<FloatTensor<B>>>>,
    product: Option<Arc<dyn Kernel<FloatTensor<B>>>>,
    saved: Vec<FloatTensor<B>>,
    weight_grad: Option<FloatTensor<B>>,
}

impl<B: LossPasses> PlainHead<B> {
    pub fn new(weight: FloatTensor<B>) -> Self {
        Self { weight, common_product: None, product: None, saved: Vec::new(), weight_grad: None }
    }

    /// With this product for every chunk, in place of the backend's.
    pub fn with_product(self, product: Arc<dyn Kernel<FloatTensor<B>>>) -> Self {
        Self { common_product: Some(product), ..self }
    }
}

impl<B: LossPasses> Head<FloatTensor<B>> for PlainHead<B> {
    fn forward(&mut self, x: FloatTensor<B>, save: bool) -> FloatTensor<B> {
        let product = self.common_product.clone().unwrap_or_else(|| B::product(&x, &self.weight));
        let product = self.product.insert(product);
        self.saved = product.forward(vec![Some(x), Some(self.weight.clone())], save);
        self.saved.remove(0)
    }

    fn backward(
        &mut self,
        x: FloatTensor<B>,
        logit_grad: FloatTensor<B>,
        wanted: [bool; 2],
    ) -> Option<FloatTensor<B>> {
        let (product, saved) =
            (self.product.take().expect("a forward came first"), std::mem::take(&mut self.saved));
        let operands = vec![Some(x), Some(self.weight.clone())];
        let mut grads = product.backward(operands, saved, vec![Some(logit_grad)], &wanted);
        let [x_grad, part] = [0, 1].map(|index| grads[index].take().filter(|_| wanted[index]));
        self.weight_grad = self.weight_grad.take().into_iter().chain(part).reduce(B::float_add);
        x_grad
    }

    fn take_weight_grad(&mut self) -> Option<FloatTensor<B>> {
        self.weight_grad.take()
    }
}
