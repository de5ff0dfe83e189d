//! The recurrences and attention as functions of tensors.
//!
//! Each function starts a [`Call`], which takes a start state, packed [`Documents`](crate::Documents)
//! and the op's options. Running it returns the output and the final state, both differentiable.
//!
//! ```
//! use burn::tensor::{Device, Distribution, Tensor};
//! use burn_recurrent::ops::{GatedDeltaInputs, gated_delta};
//!
//! let device = Device::flex();
//! let random = || Tensor::<4>::random([2, 5, 3, 8], Distribution::Default, &device);
//! let gate = |value| Tensor::<3>::full([2, 5, 3], value, &device);
//! let inputs = GatedDeltaInputs { q: random(), k: random(), v: random(), g: gate(-0.1), beta: gate(0.5) };
//!
//! let (output, state) = gated_delta(inputs).with_l2_norm(1e-6).run()?;
//! assert_eq!(output.dims(), [2, 5, 3, 8]);
//! assert_eq!(state.dims(), [2, 3, 8, 8]);
//! # Ok::<(), burn_recurrent::Error>(())
//! ```
//!
//! [`linear()`] is the matrix product, and a [`Formula`] fuses the arithmetic between products and recurrences.
//! [`blocks::parts`](crate::blocks::parts) joins them into a block.
//!
//! # Dtypes
//!
//! An op's activations share one dtype, which the output has too. Gates, step sizes, states and
//! convolution weights may have that dtype or f32. Sums and the final state are f32, or f64 beside
//! f64 activations.

#[cfg(feature = "gpu")]
#[cfg_attr(not(feature = "training"), expect(dead_code, reason = "only a trainer accumulates"))]
pub(crate) mod accumulation;
mod arguments;
mod attention;
pub(crate) mod backend;
mod call;
mod causal_conv;
mod delta_rule;
mod flags;
mod formula;
mod gated_delta;
mod kda;
#[cfg(feature = "cuda")]
mod layers;
mod linear;
mod mamba3;
mod plan;
mod reference;
mod rnn;
mod rotary;
mod rounded_linear;
mod split;
mod ssd;
mod stateful;
mod wkv7;

pub(crate) use arguments::{MAX_KEY_SIZE, MAX_VALUE_SIZE};
pub(crate) use attention::rotate;
pub use attention::{Attention, AttentionInputs, KeyValueCache, attention};
pub use call::Call;
pub(crate) use call::cast;
pub(crate) use causal_conv::MAX_WIDTH as MAX_CONV_WIDTH;
pub use causal_conv::{CausalConv, CausalConvInputs, causal_conv};
pub(crate) use flags::{empty_flags, padding_flags, zero_padding};
pub use formula::{Formula, Stored, Value};
pub use gated_delta::{GatedDelta, GatedDeltaInputs, gated_delta};
pub(crate) use kda::KdaProblem;
pub use kda::{Kda, KdaInputs, kda};
pub(crate) use kernels::{
    common::Sequences,
    elementwise::Mark,
    recurrence::{Operation, Problem},
};
pub use kernels::{recurrence::HeadMapping, rnn::Cell};
#[cfg(feature = "cuda")]
pub(crate) use layers::{Layer, feed_forward, project_layers};
pub(crate) use linear::{check_linear, is_frozen_half, linear_in_parts, linear_unchecked, linears_for};
pub use linear::{linear, linears};
pub(crate) use mamba3::Mamba3Problem;
pub use mamba3::{Mamba3Call, Mamba3Inputs, Mamba3State, mamba3};
pub use plan::{Path, Plan};
pub(crate) use plan::{Plannable, plan_ahead};
pub use rnn::{Rnn, RnnInputs, rnn};
pub(crate) use rotary::repeat_heads;
pub(crate) use rounded_linear::{rounded_linears_for, rounded_operand_dtype};
pub(crate) use split::{check_widths, into_heads, split_channels};
pub use ssd::{Ssd, SsdInputs, ssd};
pub use wkv7::{Wkv7, Wkv7Inputs, wkv7};
