use burn::{
    module::{Module, Param},
    tensor::{Device, Int, Tensor, module::embedding},
};

use crate::ops::linear;

/// Up to here, a product with one-hot rows costs less than Burn's embedding gradient on a GPU,
/// where each thread walks every token.
const MAX_ONE_HOT_VOCABULARY: usize = 1024;

#[derive(Module, Debug)]
pub(super) struct Embedding {
    /// `[vocabulary, width]`
    pub weight: Param<Tensor<2>>,
}

impl Embedding {
    /// A token outside the vocabulary gives NaN, since to refuse it would wait for the device.
    pub fn forward(&self, tokens: Tensor<2, Int>) -> Tensor<3> {
        let weight = self.weight.val();
        let ([batch, time], [vocabulary, _], dtype) = (tokens.dims(), weight.dims(), weight.dtype());
        let device = tokens.device();
        let known = tokens.clone().clamp(0, vocabulary as i64 - 1);
        let poison = Tensor::<2>::zeros([batch, time], (&device, dtype));
        let poison = poison.mask_fill(known.clone().not_equal(tokens), f32::NAN).unsqueeze_dim(2);

        let is_cpu = device.clone().without_autodiff() == Device::flex();
        if is_cpu || vocabulary > MAX_ONE_HOT_VOCABULARY {
            return embedding(weight, known) + poison;
        }
        let ids = Tensor::<1, Int>::arange(0..vocabulary as i64, (&device, known.dtype()));
        let one_hot = known.unsqueeze_dim::<3>(2).equal(ids.reshape([1, 1, vocabulary]));
        linear(one_hot.float().cast(dtype), weight) + poison
    }
}
