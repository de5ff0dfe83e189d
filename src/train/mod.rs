//! The loss and the optimizer of a training step. Neither reads anything back from the device, and
//! both add up in a fixed order.
//!
//! ```
//! use burn::tensor::{Device, Tensor};
//! use burn_recurrent::{
//!     models::{Architecture, LanguageModelConfig},
//!     train::{CrossEntropy, ClippedAdamWConfig},
//! };
//!
//! let device = Device::flex().autodiff();
//! let mut model = LanguageModelConfig::preset(Architecture::Rwkv7, 256, 64, 1).init(&device);
//! let mut optimizer = ClippedAdamWConfig::recipe(Architecture::Rwkv7).init()?;
//!
//! for _ in 0..3 {
//!     let (logits, _) = model.forward(Tensor::from_data([[1, 2, 3]], &device), None);
//!     let loss = CrossEntropy::new().mean(logits, Tensor::from_data([[2, 3, 4]], &device))?;
//!     optimizer.step(1e-3, &mut model, loss.backward())?;
//! }
//! # Ok::<(), burn_recurrent::Error>(())
//! ```

mod loss;
mod optimizer;
mod total;

pub use loss::CrossEntropy;
pub use optimizer::{ClippedAdamW, ClippedAdamWConfig};
