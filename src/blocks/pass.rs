use burn::tensor::{Bool, DType, Device, Tensor};
use kernels::attention::Spans;

use super::{Precision, State};
use crate::{
    Documents, Error,
    ops::{
        self, Call, Formula, HeadMapping, KeyValueCache, Mark, Operation, Path, Plan, Plannable, Problem,
        Sequences, cast,
    },
};

/// What a block's configuration and weights fix for all of its calls.
#[derive(Clone, Debug)]
pub struct Setup {
    pub(crate) name: &'static str,
    pub(crate) width: usize,
    pub(crate) device: Device,
    pub(crate) precision: Precision,
    pub(crate) path: Option<Path>,
}

/// One forward pass of a block: its checked input's sizes and documents, and the dtypes that follow from it.
#[derive(Debug)]
pub struct Pass<'a> {
    setup: Setup,
    documents: Option<&'a Documents>,
    pub(crate) batch: usize,
    pub(crate) time: usize,
    pub(crate) input_dtype: DType,
    pub(crate) product_dtype: DType,
    pub(crate) wide_dtype: DType,
    /// Whether products round their f32 operands to bf16 themselves.
    pub(crate) rounds_operands: bool,
}

impl Setup {
    /// For a block that errors call `name`, with inputs of this width and weights on this device.
    pub fn new(name: &'static str, width: usize, device: Device) -> Self {
        Self { name, width, device, precision: Precision::Input, path: None }
    }

    /// Sets the dtype of the products. The default is the input's.
    pub fn with_precision(self, precision: Precision) -> Self {
        Self { precision, ..self }
    }

    /// Insists on one path for the recurrences. With [`Path::Reference`], convolutions and formulas take that too.
    pub fn with_path(self, path: impl Into<Option<Path>>) -> Self {
        Self { path: path.into(), ..self }
    }

    /// Checks `x` of `[batch, time, width]`, its documents, and that the device has the precision.
    pub fn begin<'a>(self, x: &Tensor<3>, documents: Option<&'a Documents>) -> Result<Pass<'a>, Error> {
        let dims @ [batch, time, width] = x.dims();
        if width != self.width {
            let needed = format!("[batch, time, {}]", self.width);
            return Err(Error::invalid(self.name, "x", format!("has shape {dims:?}"), needed));
        }
        self.begin_from("x", [batch, time], x.dtype(), &x.device(), documents)
    }

    /// Begins from a description of the input, which errors call `name`.
    pub(crate) fn begin_from<'a>(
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
        let rounds_operands = self.precision.rounds_operands_on(device);
        let product_dtype = match self.precision {
            Precision::Input => dtype,
            Precision::Bf16 if device.supports_dtype(DType::BF16) => DType::BF16,
            Precision::Bf16 if rounds_operands => DType::F32,
            Precision::Bf16 => {
                let reason = "this device has no bf16: use `with_precision(Precision::Input)`";
                return Err(Error::unsupported(self.name, reason));
            }
        };
        let wide_dtype = if product_dtype == DType::F64 { DType::F64 } else { DType::F32 };
        Ok(Pass {
            setup: self,
            documents,
            batch,
            time,
            input_dtype: dtype,
            product_dtype,
            wide_dtype,
            rounds_operands,
        })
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
    /// The input's `[batch, time]`.
    pub fn dims(&self) -> [usize; 2] {
        [self.batch, self.time]
    }

    /// The dtype of the input, and so of the output.
    pub fn input_dtype(&self) -> DType {
        self.input_dtype
    }

    /// The dtype of matrix products and of a recurrence's activations. On Vulkan it is f32 even for [`Precision::Bf16`].
    pub fn product_dtype(&self) -> DType {
        self.product_dtype
    }

    /// The dtype of gates, states and all other arithmetic: f32, or f64 beside f64 products.
    pub fn wide_dtype(&self) -> DType {
        self.wide_dtype
    }

    pub(crate) fn name(&self) -> &'static str {
        self.setup.name
    }

    /// Checks a state against the shapes of one of its rows. `None` is a part that the block lacks.
    pub fn state(
        &self,
        state: Option<State>,
        recurrent: Option<[usize; 3]>,
        history: Option<[usize; 2]>,
    ) -> Result<State, Error> {
        let mut state = state.unwrap_or_default();
        if state.cache().is_some() {
            let needed = "to come from a block of this kind";
            return Err(Error::invalid(self.setup.name, "state", "holds attention's cache", needed));
        }
        let of_this_kind = state.check_kind(self.setup.name);
        let rows = self.documents.map_or(self.batch, Documents::count);
        let recurrent = recurrent.map(|[heads, height, width]| [rows, heads, height, width]);
        let recurrent = self.argument("state.recurrent", state.take_part("recurrent"), recurrent)?;
        let history = history.map(|[tokens, channels]| [rows, tokens, channels]);
        let history = self.argument("state.history", state.take_part("history"), history)?;
        self.argument::<3>("state.hidden", state.take_part("hidden"), None)?;
        if let Some(name) = state.part_names().next() {
            let found = format!("has the part `{}`", name.escape_debug());
            return Err(Error::invalid(self.setup.name, "state", found, "only the parts of this block"));
        }
        of_this_kind?;
        Ok(state.with_recurrent(recurrent.map(|x| self.wide(x))).with_history(history.map(|x| self.wide(x))))
    }

    /// Checks a state that is only a cache of `[key_heads, size]`. Returns that, and where this pass's
    /// tokens will lie in it.
    pub(crate) fn cache(
        &self,
        state: Option<State>,
        heads: [usize; 2],
    ) -> Result<(Option<KeyValueCache>, Spans), Error> {
        let (state, tokens) = (state.unwrap_or_default(), self.sequences());
        self.state(Some(state.clone().with_cache(None)), None, None)?;
        state.check_kind(self.setup.name)?;
        let cache = state.cache().cloned();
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
        Some(ops::padding_flags(documents.sequences(), &self.setup.device))
    }

    /// Sets the padding to zero. A NaN left there would reach the weights' gradients, as NaN times zero.
    ///
    /// # Panics
    ///
    /// If `x` has another batch or time than the pass.
    #[track_caller]
    pub fn zero_padding(&self, x: Tensor<3>) -> Tensor<3> {
        assert_eq!(x.dims()[..2], self.dims(), "{}: `x` must have the pass's batch and time", self.name());
        ops::zero_padding(x, &self.sequences())
    }

    /// Whether activations take half the memory of wide ones. Our blocks then keep some that they would compute again.
    pub(crate) fn is_mixed(&self) -> bool {
        self.product_dtype != self.wide_dtype
    }

    /// Casts to the [wide dtype](Self::wide_dtype).
    pub fn wide<const D: usize>(&self, x: Tensor<D>) -> Tensor<D> {
        cast(x, self.wide_dtype)
    }

    /// Casts to the [products' dtype](Self::product_dtype).
    pub fn for_products<const D: usize>(&self, x: Tensor<D>) -> Tensor<D> {
        cast(x, self.product_dtype)
    }

    /// A block's result, in the input's dtype. It is zero at padding, where no gradient then enters.
    pub fn output(&self, x: Tensor<3>) -> Tensor<3> {
        self.zero_padding(cast(x, self.input_dtype))
    }

    /// Starts a formula over this pass's tokens.
    pub fn formula(&self) -> Formula {
        Formula::new(
            self.setup.name,
            self.sequences(),
            self.setup.device.clone(),
            self.wide_dtype,
            self.setup.path,
        )
    }

    /// The same values. A GPU does not keep them for the backward, which calls `again` in their place.
    /// That must use no autodiff, and should hold only tensors that the backward keeps anyway.
    ///
    /// # Panics
    ///
    /// In the backward, if `again` fails or gives another shape, dtype or device.
    pub fn recomputed<const D: usize, const N: usize>(
        &self,
        values: [Tensor<D>; N],
        again: impl FnOnce(&Pass) -> Result<[Tensor<D>; N], Error> + Send + 'static,
    ) -> [Tensor<D>; N] {
        let values = self.all_recomputed(values.into(), |pass| again(pass).map(Vec::from));
        values.try_into().expect("each value comes back")
    }

    /// [`recomputed`](Self::recomputed), for any number of values.
    #[cfg_attr(not(feature = "gpu"), expect(unused_variables, reason = "only a GPU is short of memory"))]
    pub(crate) fn all_recomputed<const D: usize>(
        &self,
        values: Vec<Tensor<D>>,
        again: impl FnOnce(&Pass) -> Result<Vec<Tensor<D>>, Error> + Send + 'static,
    ) -> Vec<Tensor<D>> {
        #[cfg(feature = "gpu")]
        if values
            .iter()
            .all(|value| value.is_tracked() && self.setup.check_device("values", &value.device()).is_ok())
            && let burn::backend::DispatchDevice::Cube(_) =
                self.setup.device.clone().without_autodiff().as_dispatch()
        {
            let (pass, documents) =
                (Pass { setup: self.setup.clone(), documents: None, ..*self }, self.documents.cloned());
            let form = |value: &Tensor<D>| (value.dims(), value.dtype(), value.device().without_autodiff());
            let (forms, name) = (Vec::from_iter(values.iter().map(form)), self.name());
            let again = move || {
                let values = super::methods::or_panic(again(&Pass { documents: documents.as_ref(), ..pass }));
                assert_eq!(
                    Vec::from_iter(values.iter().map(form)),
                    forms,
                    "{name}: `again` must repeat the values"
                );
                values.into_iter().map(|value| value.without_autodiff().into_dispatch()).collect()
            };
            let values =
                ops::backend::recomputed(values.into_iter().map(Tensor::into_dispatch).collect(), again);
            return values.into_iter().map(Tensor::from_dispatch).collect();
        }
        values
    }

    pub(crate) fn sequences(&self) -> Sequences {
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
    pub(crate) fn conv(&self, x: Tensor<3>, weight: Tensor<2>) -> Call<ops::CausalConv, 3> {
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
    pub(crate) fn check_products(&self, weights: impl IntoIterator<Item = [usize; 2]>) -> Result<(), Error> {
        let check =
            |dims| ops::check_linear(&self.setup.device, self.batch * self.time, dims, self.wide_dtype);
        weights.into_iter().try_for_each(check).map_err(|reason| Error::unsupported(self.setup.name, reason))
    }

    /// Checks a convolution with a `[channels, width]` weight.
    pub(crate) fn check_conv(&self, [channels, width]: [usize; 2]) -> Result<(), Error> {
        let (sequences, dtype) = (self.sequences(), self.product_dtype);
        let problem = kernels::conv::Problem { sequences, channels, width, silu: true, dtype };
        ops::plan_ahead(self.setup.name, &problem, &self.setup.device, self.conv_path()).map(drop)
    }

    /// Checks a token shift, whose tensors are as large as those of the narrowest convolution.
    pub(crate) fn check_shift(&self, channels: usize) -> Result<(), Error> {
        if self.sequences().count() > Mark::MAX_SEQUENCES {
            let reason = format!("a token shift takes at most {} sequences", Mark::MAX_SEQUENCES);
            return Err(Error::unsupported(self.setup.name, reason));
        }
        self.check_conv([channels, 2])
    }

    /// A recurrence over this pass's tokens. Each pair is that of the keys, then that of the values.
    pub(crate) fn problem(
        &self,
        operation: Operation,
        [key_heads, value_heads]: [usize; 2],
        [key_size, value_size]: [usize; 2],
    ) -> Problem {
        let (sequences, head_mapping, dtype) = (self.sequences(), HeadMapping::default(), self.product_dtype);
        Problem { operation, sequences, key_heads, value_heads, head_mapping, key_size, value_size, dtype }
    }

    pub(crate) fn plan(&self, problem: &impl Plannable) -> Result<Plan, Error> {
        ops::plan_ahead(self.setup.name, problem, &self.setup.device, self.setup.path)
    }

    /// A tensor for planning a call that is never run. It takes the memory of one element.
    pub(crate) fn stand_in<const D: usize>(&self, dims: [usize; D], dtype: DType) -> Tensor<D> {
        Tensor::<D>::empty([1; D], (&self.setup.device, dtype)).expand(dims)
    }
}

/// `[batch, time, heads × size]` to `[batch, time, heads, size]`.
///
/// # Panics
///
/// Unless `size` divides the channels.
#[track_caller]
pub fn split_heads(x: Tensor<3>, size: usize) -> Tensor<4> {
    let [_, _, channels] = x.dims();
    assert!(size > 0 && channels.is_multiple_of(size), "heads of {size} do not divide {channels} channels");
    ops::into_heads(x, size)
}

/// `[batch, time, heads, size]` to `[batch, time, heads × size]`.
pub fn join_heads(x: Tensor<4>) -> Tensor<3> {
    x.flatten(2, 3)
}
