//! What the MLPs share: they treat each token alone, so they have no state and need no documents.

/// The items of [`Stackable`](super::Stackable) for a block with [`stateless_methods`].
macro_rules! stateless_items {
    () => {
        fn configure(&self, block: Self::Block, _: Option<$crate::ops::Path>) -> Self::Block {
            block.with_precision(self.precision)
        }

        /// It ignores the documents, which saves masking the padding.
        fn forward_in_stack(
            block: &Self::Block,
            x: Tensor<3>,
            _: &mut Option<Tensor<3>>,
            _: Option<&$crate::Documents>,
            state: Option<$crate::blocks::State>,
        ) -> Result<(Tensor<3>, $crate::blocks::State), Error> {
            if state.is_some_and(|state| state.sequences().is_some()) {
                return Err(Error::invalid(
                    Self::NAME,
                    "state",
                    "holds tensors",
                    "to be empty for this block",
                ));
            }
            Ok((block.try_forward(x)?, Default::default()))
        }

        fn plan(
            block: &Self::Block,
            x: &Tensor<3>,
            _: Option<&$crate::Documents>,
        ) -> Result<Option<$crate::ops::Plan>, Error> {
            block.begin(x, None).map(|_| None)
        }
    };
}

/// For a block with `config` and `up` fields, and a `try_forward` of `x` alone.
macro_rules! stateless_methods {
    ($name:literal) => {
        /// Maps `[batch, time, width]` to the same shape.
        ///
        /// # Panics
        ///
        /// If [`try_forward`](Self::try_forward) fails.
        #[track_caller]
        pub fn forward(&self, x: Tensor<3>) -> Tensor<3> {
            $crate::blocks::methods::or_panic(self.try_forward(x))
        }

        /// Changes the precision that the configuration set.
        pub fn with_precision(mut self, precision: Precision) -> Self {
            self.config.precision = precision;
            self
        }

        /// Checks the input, and that the device can run all of the pass.
        pub(crate) fn begin<'a>(
            &self,
            x: &Tensor<3>,
            documents: Option<&'a $crate::Documents>,
        ) -> Result<$crate::blocks::parts::Pass<'a>, Error> {
            let setup = $crate::blocks::parts::Setup::new($name, self.config.width, self.up.weight.device());
            let pass = setup.with_precision(self.config.precision).begin(x, documents)?;
            pass.check_products([self.up.weight.dims()])?;
            Ok(pass)
        }
    };
}

pub(super) use stateless_items;
pub(super) use stateless_methods;
