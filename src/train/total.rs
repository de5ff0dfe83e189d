use burn::tensor::Tensor;

/// How many values each GPU thread adds up in a stage.
const FAN_IN: usize = 256;

/// The sum of all values, in stages. Burn's `sum` uses float atomics, whose order varies between
/// runs, and a single `sum_dim` would leave the whole job to one thread.
pub(super) fn total(mut values: Tensor<1>) -> Tensor<1> {
    while let [length] = values.dims()
        && length > FAN_IN
    {
        let columns = length.div_ceil(FAN_IN);
        if length < columns * FAN_IN {
            let padding = Tensor::zeros([columns * FAN_IN - length], (&values.device(), values.dtype()));
            values = Tensor::cat(vec![values, padding], 0);
        }
        values = values.reshape([FAN_IN, columns]).sum_dim(0).reshape([columns]);
    }
    values.sum_dim(0)
}

/// The [`total`] of the squares of all a tensor's values.
pub(super) fn squares<const D: usize>(tensor: &Tensor<D>) -> Tensor<1> {
    total(tensor.clone().square().reshape([-1]))
}
