//! The embedding, the loss, the optimizer and orthogonal start values. All compute in f32.

pub mod adamw;
mod embedding;
mod loss;
mod orthogonal;

use burn::{
    backend::{Flex, TensorMetadata, flex::FlexTensor, ops::FloatTensorOps},
    tensor::DType,
};

pub use self::{embedding::Lookup, orthogonal::orthogonal_rows};

/// The values that are worth handing to another thread.
const TASK_VALUES: usize = 1 << 14;

/// The tensor in f32, with storage that holds its values in order and nothing else.
fn dense(tensor: FlexTensor) -> FlexTensor {
    let tensor =
        if tensor.dtype() == DType::F32 { tensor } else { Flex::float_cast(tensor, DType::F32.into()) };
    let is_whole = tensor.storage::<f32>().len() == tensor.shape().num_elements();
    if is_whole && tensor.is_contiguous() { tensor } else { FlexTensor::from_data(tensor.into_data()) }
}
