//! What the training kernels of the CPU and of GPUs share. Tokens reach them as f32, which holds
//! every id of a vocabulary exactly.

mod adamw;
mod loss;
mod seed;

pub use adamw::{AdamW, Member, Tensors};
pub use loss::{HeadLoss, Loss, LossPasses, TokenLosses};
pub use seed::Seed;

/// The inputs or the outputs' gradients of a kernel that has no optional ones.
pub fn present<T, const N: usize>(tensors: Vec<Option<T>>) -> [T; N] {
    let mut tensors = tensors.into_iter().flatten();
    std::array::from_fn(|_| tensors.next().expect("no tensor of this kernel is optional"))
}
