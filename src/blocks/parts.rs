//! What our blocks are made of, for writing your own. A block that uses these runs in the same kernels.
//!
//! A forward pass begins with [`Setup::begin`], which checks the input and gives a [`Pass`]. That knows the
//! documents and the dtypes, and has the matrix products. All arithmetic between products and
//! [ops](crate::ops) goes into [`Formula`](crate::ops::Formula)s, each of which is one kernel.
//!
//! ```
//! use burn::tensor::{Device, Tensor};
//! use burn_recurrent::blocks::{
//!     Precision,
//!     parts::{Fill, Init, Norm, Setup},
//! };
//!
//! let device = Device::flex().autodiff();
//! let mut init = Init::seeded(0, &device);
//! let [gate, up] = [(); 2].map(|()| init.linear(8, 32, Fill::Normal(0.02)));
//! let (norm, down) = (Norm::rms(&mut init, 32, 32, 1e-6), init.linear(32, 8, Fill::Normal(0.02)));
//!
//! let x = Tensor::ones([2, 5, 8], &device);
//! let pass = Setup::new("NormedMlp", 8, device).with_precision(Precision::Bf16).begin(&x, None)?;
//! let [gate, up] = pass.project_each(pass.zero_padding(x), [&gate, &up])?;
//! let formula = norm.formula(&pass);
//! let hidden = norm.of(&formula, formula.tokens(gate).silu() * formula.tokens(up));
//! let [hidden] = formula.run([hidden.stored(pass.product_dtype())])?;
//! let y = pass.output(pass.project(hidden, &down)?);
//! assert_eq!(y.dims(), [2, 5, 8]);
//! # Ok::<(), burn_recurrent::Error>(())
//! ```

pub use super::{
    conv::ShortConv,
    init::{Fill, Init},
    limits::Limits,
    norm::Norm,
    pass::{Pass, Setup, join_heads, split_heads},
    rwkv7::shift_and_mix,
};
