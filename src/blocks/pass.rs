use burn::{
    nn::Linear,
    tensor::{Bool, DType, Device, Tensor, TensorData},
};

use super::{Precision, State, lora};
use crate::{
    Documents, Error,
    kernels::attention::Spans,
    ops::{
        self, Call, Formula, HeadMapping, KeyValueCache, Mark, Operation, Path, Plan, Plannable, Problem,
        Sequences, Value,
    },
};

/// What a module's configuration and weights fix for all of its calls.
#[derive(Clone)]
pub(crate) struct Setup {
    pub name: &'static str,
    pub width: usize,
    pub device: Device,
    pub precision: Precision,
    pub path: Option<Path>,
}

/// One forward pass of a module: its checked input, and the dtypes that follow from it.
pub(crate) struct Pass<'a> {
    setup: Setup,
    documents: Option<&'a Documents>,
    pub batch: usize,
    pub time: usize,
    pub input_dtype: DType,
    /// Of matrix products and of a recurrence's activations.
    pub product_dtype: DType,
    /// Of all other arithmetic.
    pub wide_dtype: DType,
}

impl Setup {
    pub fn begin<'a>(self, x: &Tensor<3>, documents: Option<&'a Documents>) -> Result<Pass<'a>, Error> {
        let dims @ [batch, time, width] = x.dims();
        if width != self.width {
            let needed = format!("[batch, time, {}]", self.width);
            return Err(Error::invalid(self.name, "x", format!("has shape {dims:?}"), needed));
        }
        self.begin_from("x", [batch, time], x.dtype(), &x.device(), documents)
    }

    /// Begins from a description of the input, which errors call `name`.
    pub fn begin_from<'a>(
        self,
        name: &'static str,
        dims @ [batch, time]: [usize; 2],
        dtype: DType,
        device: &Device,
        documents: Option<&'a Documents>,
    ) -> Result<Pass<'a>, Error> {
        let invalid = |name, found: String, needed: &str| Err(Error::invalid(self.name, name, found, needed));
        if dims.contains(&0) {
            return invalid(name, format!("has [batch, time] = {dims:?}"), "at least one token");
        }
        if batch.saturating_mul(time) > Sequences::MAX_TOKENS {
            let needed = format!("at most {} tokens in all", Sequences::MAX_TOKENS);
            return invalid(name, format!("has [batch, time] = {dims:?}"), &needed);
        }
        if !matches!(dtype, DType::F64 | DType::F32 | DType::BF16 | DType::F16) {
            return invalid(name, format!("is {}", dtype.name()), "f64, f32, bf16 or f16");
        }
        if let Some(documents) = documents.filter(|documents| documents.dims() != dims) {
            let found = format!("covers [batch, time] = {:?}", documents.dims());
            return invalid("documents", found, &format!("{dims:?}, as `{name}` has"));
        }
        self.check_device(name, device)?;
        let product_dtype = match self.precision {
            Precision::Input => dtype,
            Precision::Bf16 if device.supports_dtype(DType::BF16) => DType::BF16,
            Precision::Bf16 => {
                let reason = "this device has no bf16: use `with_precision(Precision::Input)`";
                return Err(Error::unsupported(self.name, reason));
            }
        };
        let wide_dtype = if product_dtype == DType::F64 { DType::F64 } else { DType::F32 };
        Ok(Pass { setup: self, documents, batch, time, input_dtype: dtype, product_dtype, wide_dtype })
    }

    fn check_device(&self, name: &'static str, device: &Device) -> Result<(), Error> {
        let [found, needed] = [device, &self.device].map(|device| device.clone().without_autodiff());
        if found == needed {
            return Ok(());
        }
        let needed = format!("{needed:?}, where the weights are");
        Err(Error::invalid(self.name, name, format!("is on {found:?}"), needed))
    }
}

impl Pass<'_> {
    /// Checks a state against the shapes of one of its rows. `None` is a part that the block lacks.
    pub fn state(
        &self,
        state: Option<State>,
        recurrent: Option<[usize; 3]>,
        history: Option<[usize; 2]>,
    ) -> Result<State, Error> {
        let state = state.unwrap_or_default();
        if state.cache.is_some() {
            let needed = "to come from a block of this kind";
            return Err(Error::invalid(self.setup.name, "state", "holds attention's cache", needed));
        }
        let rows = self.documents.map_or(self.batch, Documents::count);
        let recurrent = recurrent.map(|[heads, height, width]| [rows, heads, height, width]);
        let history = history.map(|[tokens, channels]| [rows, tokens, channels]);
        Ok(State {
            recurrent: self.argument("state.recurrent", state.recurrent, recurrent)?.map(|x| self.wide(x)),
            history: self.argument("state.history", state.history, history)?.map(|x| self.wide(x)),
            hidden: self.argument("state.hidden", state.hidden, None)?,
            cache: None,
        })
    }

    /// Checks a state that is only a cache of `[key_heads, size]`. Returns that, and where this pass's
    /// tokens will lie in it.
    pub fn cache(
        &self,
        state: Option<State>,
        heads: [usize; 2],
    ) -> Result<(Option<KeyValueCache>, Spans), Error> {
        let (mut state, tokens) = (state.unwrap_or_default(), self.sequences());
        let cache = state.cache.take();
        self.state(Some(state), None, None)?;
        let spans = match &cache {
            Some(cache) => {
                cache.admit(self.setup.name, &tokens, (heads, self.product_dtype), &self.setup.device)?
            }
            None => Spans::fresh(&tokens),
        };
        Ok((cache, spans))
    }

    /// Checks an optional argument, which must be absent if `dims` is.
    pub fn argument<const D: usize>(
        &self,
        name: &'static str,
        tensor: Option<Tensor<D>>,
        dims: Option<[usize; D]>,
    ) -> Result<Option<Tensor<D>>, Error> {
        let Some(tensor) = tensor else { return Ok(None) };
        let invalid =
            |found: String, needed: String| Err(Error::invalid(self.setup.name, name, found, needed));
        if Some(tensor.dims()) != dims {
            let needed = dims.map_or("to be absent for this block".into(), |dims| format!("{dims:?}"));
            return invalid(format!("has shape {:?}", tensor.dims()), needed);
        }
        if ![self.input_dtype, DType::F32].contains(&tensor.dtype()) {
            let needed = format!("f32 or the input's dtype, which is {}", self.input_dtype.name());
            return invalid(format!("is {}", tensor.dtype().name()), needed);
        }
        self.setup.check_device(name, &tensor.device())?;
        Ok(Some(tensor))
    }

    /// Where the tokens belong to no document, if any do: `[batch, time]`.
    pub fn padding(&self) -> Option<Tensor<2, Bool>> {
        let documents = self.documents.filter(|documents| documents.sequences().has_padding())?;
        let mut flags = vec![true; self.batch * self.time];
        documents.spans().for_each(|span| flags[span].fill(false));
        Some(Tensor::from_data(TensorData::new(flags, [self.batch, self.time]), &self.setup.device))
    }

    /// A NaN left in the padding would reach the weights' gradients, as NaN times zero.
    pub fn zero_padding(&self, x: Tensor<3>) -> Tensor<3> {
        let Some(padding) = self.padding() else { return x };
        let padding = padding.unsqueeze_dim::<3>(2).expand(x.dims());
        x.mask_fill(padding, 0.0)
    }

    pub fn wide<const D: usize>(&self, x: Tensor<D>) -> Tensor<D> {
        cast(x, self.wide_dtype)
    }

    pub fn for_products<const D: usize>(&self, x: Tensor<D>) -> Tensor<D> {
        cast(x, self.product_dtype)
    }

    pub fn output(&self, x: Tensor<3>) -> Tensor<3> {
        cast(x, self.input_dtype)
    }

    /// Applies a linear layer's weight, and leaves its bias to the formula that follows. The result has
    /// the products' dtype.
    pub fn project(&self, x: Tensor<3>, layer: &Linear) -> Tensor<3> {
        lora::project(self, x, layer)
    }

    /// As [`project`](Self::project), for layers that share their input.
    pub fn project_each<const N: usize>(&self, x: Tensor<3>, layers: [&Linear; N]) -> [Tensor<3>; N] {
        let x = self.for_products(x);
        if layers.into_iter().any(lora::is_adapted) {
            return layers.map(|layer| self.project(x.clone(), layer));
        }
        ops::linears(x, layers.map(|layer| self.wide(layer.weight.val())))
    }

    /// Applies a linear layer with its bias, if it has one, for a reader of this dtype.
    pub fn project_to(&self, x: Tensor<3>, layer: &Linear, dtype: DType) -> Tensor<3> {
        let product = self.project(x, layer);
        if layer.bias.is_none() {
            return cast(product, dtype);
        }
        let formula = self.formula();
        let [y] = formula.run([with_bias(&formula, product, layer).stored(dtype)]);
        y
    }

    /// Applies a linear layer with its bias, if it has one, and cuts the result into parts of these widths.
    pub fn project_in_parts<const N: usize>(
        &self,
        x: Tensor<3>,
        layer: &Linear,
        widths: [usize; N],
    ) -> [Tensor<3>; N] {
        match layer.bias.is_some() || lora::is_adapted(layer) {
            true => ops::split_channels(self.project_to(x, layer, self.product_dtype), widths),
            false => ops::linear_in_parts(self.for_products(x), self.wide(layer.weight.val()), widths),
        }
    }

    pub fn product(&self, x: Tensor<3>, weight: Tensor<2>) -> Tensor<3> {
        ops::linear(self.for_products(x), self.wide(weight))
    }

    /// Starts a stretch of arithmetic on this pass's tokens.
    pub fn formula(&self) -> Formula {
        Formula::new(self.setup.name, self.sequences(), self.wide_dtype, self.setup.path)
    }

    /// The same values. A GPU does not keep them for the backward, which calls `again` in their place.
    /// That must use no autodiff, and should hold only tensors that the backward keeps anyway.
    #[cfg_attr(not(feature = "gpu"), expect(unused_variables, reason = "only a GPU is short of memory"))]
    pub fn recomputed<const D: usize, const N: usize>(
        &self,
        values: [Tensor<D>; N],
        again: impl FnOnce(&Pass) -> [Tensor<D>; N] + Send + 'static,
    ) -> [Tensor<D>; N] {
        #[cfg(feature = "gpu")]
        if values.iter().all(Tensor::is_tracked)
            && let burn::backend::DispatchDevice::Cube(_) =
                self.setup.device.clone().without_autodiff().as_dispatch()
        {
            let (pass, documents) =
                (Pass { setup: self.setup.clone(), documents: None, ..*self }, self.documents.cloned());
            let again = move || {
                again(&Pass { documents: documents.as_ref(), ..pass }).map(Tensor::into_dispatch).into()
            };
            let mut values =
                ops::backend::recomputed(values.map(Tensor::into_dispatch).into(), again).into_iter();
            return std::array::from_fn(|_| {
                Tensor::from_dispatch(values.next().expect("each value comes back"))
            });
        }
        values
    }

    pub fn sequences(&self) -> Sequences {
        match self.documents {
            Some(documents) => documents.sequences().clone(),
            None => Sequences::rows(self.batch, self.time),
        }
    }

    /// Gives a recurrence this pass's documents and path.
    pub fn recurrence<O>(&self, call: Call<O, 4>) -> Call<O, 4> {
        call.with_documents(self.documents).with_path(self.setup.path)
    }

    /// A convolution with this pass's documents and path.
    pub fn conv(&self, x: Tensor<3>, weight: Tensor<2>) -> Call<ops::CausalConv, 3> {
        let call = ops::causal_conv(ops::CausalConvInputs { x, weight });
        call.with_documents(self.documents).with_path(self.conv_path())
    }

    fn conv_path(&self) -> Option<Path> {
        self.setup.path.map(|path| match path {
            Path::TensorCore | Path::EmulatedTensorCore => Path::Portable,
            path => path,
        })
    }
}

/// Refusals from sizes alone, for a module to make before it launches anything.
impl Pass<'_> {
    /// Checks products with weights of these shapes, whose inputs and results may be widened.
    pub fn check_products(&self, weights: impl IntoIterator<Item = [usize; 2]>) -> Result<(), Error> {
        let check =
            |dims| ops::check_linear(&self.setup.device, self.batch * self.time, dims, self.wide_dtype);
        weights.into_iter().try_for_each(check).map_err(|reason| Error::unsupported(self.setup.name, reason))
    }

    /// Checks a convolution with a `[channels, width]` weight.
    pub fn check_conv(&self, [channels, width]: [usize; 2]) -> Result<(), Error> {
        let problem = self.problem(Operation::CausalConv { width, silu: true }, [1, 1], [1, channels]);
        ops::plan_ahead(self.setup.name, &problem, &self.setup.device, self.conv_path()).map(drop)
    }

    /// Checks a token shift, whose tensors are as large as those of the narrowest convolution.
    pub fn check_shift(&self, channels: usize) -> Result<(), Error> {
        if self.sequences().count() > Mark::MAX_SEQUENCES {
            let reason = format!("a token shift takes at most {} sequences", Mark::MAX_SEQUENCES);
            return Err(Error::unsupported(self.setup.name, reason));
        }
        self.check_conv([channels, 2])
    }

    /// A recurrence over this pass's tokens. Each pair is that of the keys, then that of the values.
    pub fn problem(
        &self,
        operation: Operation,
        [key_heads, value_heads]: [usize; 2],
        [key_size, value_size]: [usize; 2],
    ) -> Problem {
        let (sequences, head_mapping, dtype) = (self.sequences(), HeadMapping::default(), self.product_dtype);
        Problem { operation, sequences, key_heads, value_heads, head_mapping, key_size, value_size, dtype }
    }

    pub fn plan(&self, problem: &impl Plannable) -> Result<Plan, Error> {
        ops::plan_ahead(self.setup.name, problem, &self.setup.device, self.setup.path)
    }

    /// A tensor for planning a call that is never run. It takes the memory of one element.
    pub fn stand_in<const D: usize>(&self, dims: [usize; D], dtype: DType) -> Tensor<D> {
        Tensor::<D>::empty([1; D], (&self.setup.device, dtype)).expand(dims)
    }
}

/// A layer's product, as [`Pass::project`] gives it, plus the layer's bias if it has one.
pub(super) fn with_bias<'f>(formula: &'f Formula, product: Tensor<3>, layer: &Linear) -> Value<'f> {
    layer.bias.iter().fold(formula.tokens(product), |sum, bias| sum + formula.weights(bias.val()))
}

fn cast<const D: usize>(x: Tensor<D>, dtype: DType) -> Tensor<D> {
    if x.dtype() == dtype { x } else { x.cast(dtype) }
}

/// `[batch, time, heads × size]` to `[batch, time, heads, size]`.
pub(super) fn split_heads(x: Tensor<3>, size: usize) -> Tensor<4> {
    let [batch, time, channels] = x.dims();
    x.reshape([batch, time, channels / size, size])
}

/// `[batch, time, heads, size]` to `[batch, time, heads × size]`.
pub(super) fn join_heads(x: Tensor<4>) -> Tensor<3> {
    x.flatten(2, 3)
}
