//! Checks a [`Block`](crate::blocks::Block), yours included. [`GradientCheck`] compares its gradients with finite
//! differences and with its reference. [`ContractCheck`] tries it on pieces, documents, padding and resets.
//!
//! ```
//! use burn::tensor::{DType, Device, Distribution, Tensor};
//! use burn_recurrent::{
//!     Documents,
//!     blocks::Mamba2Config,
//!     check::{ContractCheck, GradientCheck},
//! };
//!
//! let device = Device::flex();
//! let block = Mamba2Config::new(8).with_head_size(4).with_state_size(4).init(&device);
//! let x = Tensor::random([1, 6, 8], Distribution::Normal(0.0, 1.0), (&device, DType::F64));
//! let check = GradientCheck::new().with_documents(Documents::from_lengths(&[2, 4])?);
//!
//! let report = check.finite_differences(&block, x.clone())?;
//! assert!(report.passed(), "{report}");
//! let report = check.against_reference(&block, x.clone())?;
//! assert!(report.passed(), "{report}");
//! let report = ContractCheck::new().run(&block, x)?;
//! assert!(report.passed(), "{report}");
//! # Ok::<(), burn_recurrent::Error>(())
//! ```
//!
//! Both run on the device of `x`, where the block must be too. If `x` is f64, so are the weights. They work on a
//! copy of the block with noise added to its weights. In that copy, dropout is off and a batch norm uses its
//! running statistics, as after `valid`. A block that is random even so is refused.

mod contract;
mod gradient;
mod report;
mod slope;
mod subject;
mod trial;
mod values;

pub use self::{
    contract::ContractCheck,
    gradient::GradientCheck,
    report::{GradientReport, Report},
};
