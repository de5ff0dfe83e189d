//! Flags that follow from where sequences lie, as tensors.

use burn::tensor::{Bool, Device, Tensor, TensorData};

use super::Sequences;

/// `[batch, time]`: true where a token belongs to no sequence.
pub(crate) fn padding_flags(sequences: &Sequences, device: &Device) -> Tensor<2, Bool> {
    let dims = [sequences.batch, sequences.time];
    flags(sequences, "padding", Sequences::padding, sequences.tokens(), device).reshape(dims)
}

/// Sets the padding of a `[batch, time, ...]` tensor to zero, whatever it held.
pub(crate) fn zero_padding<const D: usize>(x: Tensor<D>, sequences: &Sequences) -> Tensor<D> {
    if !sequences.has_padding() {
        return x;
    }
    let (dims, mut flag_dims) = (x.dims(), [1; D]);
    flag_dims[..2].copy_from_slice(&dims[..2]);
    let padding = padding_flags(sequences, &x.device().without_autodiff());
    x.mask_fill(padding.reshape(flag_dims).expand(dims), 0.0)
}

/// `[sequences]`: true for those without tokens.
pub(crate) fn empty_flags(sequences: &Sequences, device: &Device) -> Tensor<1, Bool> {
    let are_empty = |own: &Sequences| own.spans().map(|span| span.is_empty()).collect();
    flags(sequences, "empty", are_empty, sequences.count(), device)
}

/// A GPU reads them from a table, which is uploaded once and which a replayed graph can be given anew.
#[cfg_attr(not(feature = "gpu"), expect(unused_variables, reason = "only a GPU has tables"))]
fn flags(
    sequences: &Sequences,
    name: &'static str,
    flags: fn(&Sequences) -> Vec<bool>,
    count: usize,
    device: &Device,
) -> Tensor<1, Bool> {
    #[cfg(feature = "gpu")]
    if let plain = device.clone().without_autodiff()
        && let burn::backend::DispatchDevice::Cube(_) = plain.as_dispatch()
        && sequences.is_packed()
    {
        use burn::tensor::DType;

        let (sequences, beside) = (sequences.clone(), Tensor::<1>::empty([1], (&plain, DType::F32)));
        let table = move |beside: Vec<_>| Vec::from_iter(sequences.flag_table(&beside[0], name, flags));
        let spec = kernels::common::Spec::new([count], DType::F32);
        let mut values =
            super::backend::untracked::on_gpu(name, vec![beside.into_dispatch()], vec![spec], table);
        return Tensor::<1>::from_dispatch(values.remove(0)).not_equal_scalar(0.0);
    }
    Tensor::from_data(TensorData::new(flags(sequences), [count]), device)
}
