//! Dense f32 tensors, which the embedding, the loss and the optimizer compute on.

use burn::{
    backend::{Flex, TensorMetadata, flex::FlexTensor, ops::FloatTensorOps},
    tensor::DType,
};

/// The values that are worth handing to another thread.
pub const TASK_VALUES: usize = 1 << 14;

/// The tensor in f32, with storage that holds its values in order and nothing else.
pub fn dense(tensor: FlexTensor) -> FlexTensor {
    let tensor =
        if tensor.dtype() == DType::F32 { tensor } else { Flex::float_cast(tensor, DType::F32.into()) };
    let is_whole = tensor.storage::<f32>().len() == tensor.shape().num_elements();
    if is_whole && tensor.is_contiguous() { tensor } else { FlexTensor::from_data(tensor.into_data()) }
}
