//! The GRU and the Elman network: an input projection, and then [`rnn`].

mod burn_modules;
mod elman;
mod gru;
mod pytorch;

use burn::{nn::Linear, tensor::Tensor};

pub use self::{
    elman::{Nonlinearity, Rnn, RnnConfig},
    gru::{Gru, GruConfig},
};
use super::{
    Precision, State,
    parts::{Fill, Init, Limits, Pass, Setup},
    state::TWO_DIRECTIONS,
};
use crate::{
    Documents, Error,
    ops::{Cell, Path, Plan, RnnInputs, rnn},
};

/// What both configurations come to.
#[derive(Clone, Copy)]
struct Design {
    cell: Cell,
    input_size: usize,
    hidden_size: usize,
    directions: usize,
    bias: bool,
}

impl Design {
    fn block_name(&self) -> &'static str {
        if self.cell.is_gru() { "Gru" } else { "Rnn" }
    }

    fn config_name(&self) -> &'static str {
        if self.cell.is_gru() { "GruConfig" } else { "RnnConfig" }
    }

    /// The outputs of each of the two layers: a part for each gate of each direction.
    fn channels(&self) -> usize {
        self.directions * self.cell.gates() * self.hidden_size
    }

    fn validate(&self) -> Result<(), Error> {
        let limits = Limits(self.config_name());
        limits.size("input_size", self.input_size)?;
        limits.size("hidden_size", self.hidden_size)
    }

    fn validate_for_stack(&self) -> Result<(), Error> {
        self.validate()?;
        let Self { input_size, hidden_size, directions, .. } = *self;
        Limits(self.config_name()).require("hidden_size", hidden_size, directions * hidden_size == input_size, || {
            format!("the directions together to return `input_size` channels in a stack, which is {input_size}")
        })
    }

    /// The layer on the input and the layer on the state, which start as in PyTorch.
    fn layers(&self, init: &mut Init) -> [Linear; 2] {
        let fill = Fill::fan_in(self.hidden_size);
        [self.input_size, self.hidden_size].map(|inputs| Linear {
            weight: init.tensor([inputs, self.channels()], fill),
            bias: self.bias.then(|| init.tensor([self.channels()], fill)),
        })
    }
}

/// The parts of either block.
struct Network<'a> {
    design: Design,
    input: &'a Linear,
    hidden: &'a Linear,
    precision: Precision,
    path: Option<Path>,
}

impl Network<'_> {
    fn forward(
        &self,
        x: Tensor<3>,
        documents: Option<&Documents>,
        state: Option<State>,
    ) -> Result<(Tensor<3>, State), Error> {
        let Design { cell, directions, hidden_size, .. } = self.design;
        let pass = self.setup().begin(&x, documents)?;
        let (mut state, name) = (state.unwrap_or_default(), self.design.block_name());
        state.check_kind(name)?;
        let dims = [pass.sequences().count(), directions, hidden_size];
        let start = pass.argument("state.hidden", state.take_part("hidden"), Some(dims))?;
        pass.state(Some(state), None, None)?;
        self.plan_pass(&pass)?;

        let x = pass.project_to(pass.zero_padding(x), self.input, pass.product_dtype())?;
        let (y, hidden) = rnn(RnnInputs { cell, x, weight: pass.wide(self.hidden.weight.val()) })
            .with_bias(self.hidden.bias.as_ref().map(|bias| pass.wide(bias.val())))
            .with_state(start.map(|start| pass.wide(start)))
            .with_documents(documents)
            .with_path(self.path)
            .run()?;
        let kind = if directions == 1 { name } else { TWO_DIRECTIONS };
        Ok((pass.output(y), State::default().with_hidden(hidden).with_kind(kind)))
    }

    fn plan(&self, x: &Tensor<3>, documents: Option<&Documents>) -> Result<Plan, Error> {
        self.plan_pass(&self.setup().begin(x, documents)?)
    }

    /// Refuses whatever part of the pass the device or the path cannot run.
    fn plan_pass(&self, pass: &Pass) -> Result<Plan, Error> {
        let Design { cell, directions, hidden_size, .. } = self.design;
        let (sequences, dtype) = (pass.sequences(), pass.product_dtype);
        let plan = pass.plan(&kernels::rnn::Problem { cell, sequences, directions, hidden_size, dtype })?;
        pass.check_products([self.input.weight.dims()])?;
        Ok(plan)
    }

    fn setup(&self) -> Setup {
        let (name, device) = (self.design.block_name(), self.input.weight.device());
        Setup::new(name, self.design.input_size, device).with_precision(self.precision).with_path(self.path)
    }
}

/// For a block with `input`, `hidden`, `config` and `path` fields, whose configuration has `design`.
macro_rules! cell_methods {
    ($block:ident, $config:ident) => {
        impl $config {
            $crate::blocks::methods::init_methods!($block);

            /// Checks every setting.
            pub fn validate(&self) -> Result<(), $crate::Error> {
                self.design().validate()
            }

            /// Creates the module from one layer of PyTorch's, with the layers counted from 0.
            ///
            /// `tensors` looks up a name of that module's `state_dict`, such as `weight_ih_l0` or
            /// `bias_hh_l1_reverse`, and [`read_tensors`](crate::checkpoints::read_tensors) reads
            /// those from a file. The layer's tensors must match this configuration: none is skipped
            /// or defaulted. Settings that leave no trace in them are taken on trust.
            pub fn init_from_pytorch(
                &self,
                layer: usize,
                tensors: impl FnMut(&str) -> Option<burn::tensor::TensorData>,
                device: &burn::tensor::Device,
            ) -> Result<$block, $crate::Error> {
                self.validate()?;
                Ok(self.with_layers(self.design().pytorch_layers(layer, tensors, device)?))
            }

            pub(super) fn with_layers(&self, [input, hidden]: [Linear; 2]) -> $block {
                $block { input, hidden, config: self.clone(), path: None }
            }
        }

        impl Stackable for $config {
            $crate::blocks::stackable::stackable_items!($block);
            $crate::blocks::stackable::path_items!();

            fn validate(&self) -> Result<(), $crate::Error> {
                self.design().validate_for_stack()
            }

            fn build(&self, init: &mut $crate::blocks::init::Init) -> $block {
                self.with_layers(self.design().layers(init))
            }

            fn width(&self) -> usize {
                self.input_size
            }

            fn is_causal(&self) -> bool {
                !self.bidirectional
            }
        }

        impl $block {
            $crate::blocks::methods::block_methods!();

            /// The forward pass, with or without documents. Returns an error for arguments that do not fit.
            pub fn try_forward(
                &self,
                x: Tensor<3>,
                documents: Option<&$crate::Documents>,
                state: Option<$crate::blocks::State>,
            ) -> Result<(Tensor<3>, $crate::blocks::State), $crate::Error> {
                self.network().forward(x, documents, state)
            }

            /// Says which path the recurrence would take for this input, and why no faster one.
            pub fn plan(
                &self,
                x: &Tensor<3>,
                documents: Option<&$crate::Documents>,
            ) -> Result<$crate::ops::Plan, $crate::Error> {
                self.network().plan(x, documents)
            }

            /// The configuration that this block has.
            pub fn config(&self) -> &$config {
                &self.config
            }

            pub(super) fn network(&self) -> super::Network<'_> {
                let Self { input, hidden, config, path } = self;
                super::Network {
                    design: config.design(),
                    input,
                    hidden,
                    precision: config.precision,
                    path: *path,
                }
            }
        }
    };
}

use cell_methods;
