//! The public methods that are the same for every module. They are inherent, as Burn's own are,
//! so that calling them needs no import.

use crate::Error;

#[track_caller]
pub(crate) fn or_panic<T>(result: Result<T, Error>) -> T {
    match result {
        Ok(value) => value,
        Err(error) => panic!("{error}"),
    }
}

/// For a configuration with `validate` and `build`.
macro_rules! init_methods {
    ($module:ty) => {
        /// Creates the module, with weights that follow [`Device::seed`](burn::tensor::Device::seed).
        ///
        /// # Panics
        ///
        /// If [`validate`](Self::validate) fails.
        #[track_caller]
        pub fn init(&self, device: &burn::tensor::Device) -> $module {
            self.init_with_seed($crate::blocks::init::draw_seed(device), device)
        }

        /// Creates the module. One seed gives the same weights on every device.
        ///
        /// # Panics
        ///
        /// If [`validate`](Self::validate) fails.
        #[track_caller]
        pub fn init_with_seed(&self, seed: u64, device: &burn::tensor::Device) -> $module {
            $crate::blocks::methods::or_panic(self.validate());
            self.build(&mut $crate::blocks::init::Init::seeded(seed, device))
        }
    };
}

/// For a module with `try_forward`.
macro_rules! forward_methods {
    ($input:ident: $input_type:ty, $state:ty) => {
        /// Treats each row of the batch as a sequence that continues from `state`, or starts
        /// afresh. Returns the output and the state after the last token.
        ///
        /// # Panics
        ///
        /// If [`try_forward`](Self::try_forward) fails.
        #[track_caller]
        pub fn forward(&self, $input: $input_type, state: Option<$state>) -> (Tensor<3>, $state) {
            $crate::blocks::methods::or_panic(self.try_forward($input, None, state))
        }

        /// As [`forward`](Self::forward), with each document as a sequence and a row of the state.
        /// Inputs at padding may be anything. A block's outputs there are zero, and a model's logits mean nothing.
        ///
        /// # Panics
        ///
        /// If [`try_forward`](Self::try_forward) fails.
        #[track_caller]
        pub fn forward_packed(
            &self,
            $input: $input_type,
            documents: &$crate::Documents,
            state: Option<$state>,
        ) -> (Tensor<3>, $state) {
            $crate::blocks::methods::or_panic(self.try_forward($input, Some(documents), state))
        }
    };
}

/// For a block with `config` and `path` fields, and `try_forward`.
macro_rules! block_methods {
    () => {
        $crate::blocks::methods::forward_methods!(x: Tensor<3>, $crate::blocks::State);

        /// Changes the precision that the configuration set.
        pub fn with_precision(mut self, precision: $crate::blocks::Precision) -> Self {
            self.config.precision = precision;
            self
        }

        /// Insists on one path for the recurrence: a call fails where that path cannot run it.
        /// Any convolution follows, on the portable path beside tensor cores. Any norms, gates and token
        /// shift follow to the reference, and otherwise take the device's own kernels.
        pub fn with_path(mut self, path: impl Into<Option<$crate::ops::Path>>) -> Self {
            self.path = path.into();
            self
        }
    };
}

pub(crate) use block_methods;
pub(crate) use forward_methods;
pub(crate) use init_methods;
