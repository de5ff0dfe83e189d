use std::{marker::PhantomData, sync::Arc};

use burn::{
    backend::{DispatchDevice, Flex},
    tensor::{DType, Device, Int, Tensor, TensorData},
};
#[cfg(feature = "gpu")]
use kernels::matmul::cooperative::rounded;
use kernels::{
    common::Spec,
    cross_entropy::{HeadLoss, Loss, TokenLosses},
};

use super::{stored::Array, total::total};
use crate::{
    Error,
    blocks::{Precision, limits::Limits},
    models::ids,
    ops::{
        self,
        backend::{AnyKernel, apply},
    },
};

const NAME: &str = "CrossEntropy";
/// The most tokens whose logits exist at once. Adding up the chunks' weight gradients then costs
/// about a tenth of the head's products.
pub(crate) const CHUNK_TOKENS: usize = 4096;
/// Tensor cores and vector loads need rows of whole multiples of 16 bytes.
const COLUMN_MULTIPLE: usize = 8;

/// The cross-entropy of logits with the tokens that came next, in nats.
///
/// A negative target is ignored. One past the vocabulary makes the loss and its gradient NaN.
#[derive(Clone, Copy, Debug, Default)]
pub struct CrossEntropy {
    logit_penalty: f64,
    has_sparse_targets: bool,
    precision: Precision,
}

impl CrossEntropy {
    /// The plain loss.
    pub fn new() -> Self {
        Self::default()
    }

    /// Adds the gradient of `factor / 2` times the square of each token's top logit, as RWKV does
    /// with a factor of 1e-4. The loss's value leaves it out.
    pub fn with_logit_penalty(self, factor: f64) -> Self {
        Self { logit_penalty: factor, ..self }
    }

    /// Says that many targets are ignored, as a prompt's are. On Hopper, [`mean_of_head`](Self::mean_of_head) then leaves
    /// those positions out of the products of a head that learns, as it always does for a frozen one. The results change
    /// by rounding, and it is a little slower where none is ignored.
    pub fn with_sparse_targets(self, has_sparse_targets: bool) -> Self {
        Self { has_sparse_targets, ..self }
    }

    /// Gives [`mean_of_head`](Self::mean_of_head) the model's precision. That matters only on Vulkan, where `x` is
    /// f32 even for [`Precision::Bf16`].
    pub fn with_precision(self, precision: Precision) -> Self {
        Self { precision, ..self }
    }

    /// The mean over the targets that are not ignored, or 0 if all are.
    ///
    /// # Shapes
    ///
    /// - `logits`: `[batch, time, vocabulary]`
    /// - `targets`: `[batch, time]`
    /// - result: `[1]`
    pub fn mean(&self, logits: Tensor<3>, targets: Tensor<2, Int>) -> Result<Tensor<1>, Error> {
        Ok(mean(self.each(logits, targets.clone())?, ids(targets)))
    }

    /// The loss of each target, or 0 where it is ignored: `[batch, time]`.
    pub fn each(&self, logits: Tensor<3>, targets: Tensor<2, Int>) -> Result<Tensor<2>, Error> {
        self.check(("logits", &logits), logits.dims()[2], &targets)?;
        self.each_checked(logits, ids(targets))
    }

    fn each_checked(&self, logits: Tensor<3>, targets: Tensor<2>) -> Result<Tensor<2>, Error> {
        let [batch, time, vocabulary] = logits.dims();
        let (loss, device) = (self.kernel_loss(vocabulary), logits.device().without_autodiff());
        let kernel = match device.as_dispatch() {
            _ if logits.dtype() == DType::F64 => return Ok(self.reference(logits, targets)),
            DispatchDevice::Flex(_) => AnyKernel::Flex(Arc::new(TokenLosses::<Flex>(loss, PhantomData))),
            #[cfg(feature = "gpu")]
            DispatchDevice::Cube(device) => {
                kernels::common::gpu::cube::check_fits(
                    device,
                    "the logits",
                    &Spec::new(logits.shape(), logits.dtype()),
                    1,
                )
                .map_err(|reason| Error::unsupported(NAME, reason))?;
                AnyKernel::Cube(Arc::new(TokenLosses::<burn_cubecl::CubeBackend>(loss, PhantomData)))
            }
            _ => return Ok(self.reference(logits, targets)),
        };
        let inputs = vec![Some(logits.into_dispatch()), Some(targets.into_dispatch())];
        let [losses] = apply(kernel, inputs, [Spec::new([batch * time], DType::F32)]);
        Ok(Tensor::<1>::from_dispatch(losses).reshape([batch, time]))
    }

    /// The [`mean`](Self::mean) for the logits `x weight`, in less time and memory: they have the dtype
    /// of `x`, exist for at most 4,096 tokens at once, and are not kept for the backward. f16 logits are
    /// kept, so that a scaled loss keeps their gradient in range.
    ///
    /// # Shapes
    ///
    /// - `x`: `[batch, time, width]`
    /// - `weight`: `[width, vocabulary]`, in f32 or the dtype of `x`
    /// - `targets`: `[batch, time]`
    /// - result: `[1]`
    pub fn mean_of_head(
        &self,
        x: Tensor<3>,
        weight: Tensor<2>,
        targets: Tensor<2, Int>,
    ) -> Result<Tensor<1>, Error> {
        let invalid = |found: String, needed: String| Err(Error::invalid(NAME, "weight", found, needed));
        let ([_, _, width], dims @ [rows, vocabulary]) = (x.dims(), weight.dims());
        self.check(("x", &x), vocabulary, &targets)?;
        if rows != width {
            return invalid(format!("has shape {dims:?}"), format!("[{width}, vocabulary]"));
        }
        if ![DType::F32, x.dtype()].contains(&weight.dtype()) {
            return invalid(
                format!("is {}", weight.dtype().name()),
                format!("f32 or {}, as `x` is", x.dtype().name()),
            );
        }
        check_device(NAME, ("weight", weight.device()), ("x", x.device()))?;
        self.mean_of_checked_head(x, weight, ids(targets))
    }

    pub(super) fn mean_of_checked_head(
        &self,
        x: Tensor<3>,
        mut weight: Tensor<2>,
        targets: Tensor<2>,
    ) -> Result<Tensor<1>, Error> {
        let (x, targets) = without_ignored(x, targets)?;
        let ([batch, time, width], [_, vocabulary]) = (x.dims(), weight.dims());
        let (tokens, device) = (batch * time, x.device().without_autodiff());
        if x.dtype() == DType::F16 {
            // The logits' gradient would underflow, unless the caller's scale reaches it first.
            ops::check_linear(&device, tokens, [width, vocabulary], x.dtype())
                .map_err(|reason| Error::unsupported(NAME, reason))?;
            return Ok(mean(self.each_checked(ops::linear_unchecked(x, weight), targets.clone())?, targets));
        }
        let rounds = self.precision.rounds_operands_on(&device);
        let is_padded = rounds || device != Device::flex() && x.dtype().size() < size_of::<f32>();
        let columns = vocabulary.next_multiple_of(if is_padded { COLUMN_MULTIPLE } else { 1 });
        let (loss, chunk_tokens) =
            (self.kernel_loss(vocabulary), chunk_tokens(&device, tokens, [width, columns], x.dtype())?);
        let grads = [
            x.is_tracked().then(|| Spec::new([1, tokens, width], x.dtype())),
            weight.is_tracked().then(|| Spec::new([width, columns], weight.dtype())),
        ];
        let kernel = match device.as_dispatch() {
            DispatchDevice::Flex(_) if x.dtype() != DType::F64 => {
                AnyKernel::Flex(Arc::new(HeadLoss::<Flex> {
                    loss,
                    chunk_tokens,
                    has_sparse_targets: self.has_sparse_targets,
                    grads,
                    product: None,
                }))
            }
            #[cfg(feature = "gpu")]
            DispatchDevice::Cube(device) if x.dtype() != DType::F64 => {
                let chunk = Spec::new([1, chunk_tokens.min(tokens), width], x.dtype());
                let head = [Spec::new([width, columns], weight.dtype())];
                let product =
                    rounds.then(|| rounded::linears(device, &chunk, &head, weight.is_tracked())).flatten();
                AnyKernel::Cube(Arc::new(HeadLoss::<burn_cubecl::CubeBackend> {
                    loss,
                    chunk_tokens,
                    has_sparse_targets: self.has_sparse_targets,
                    grads,
                    product,
                }))
            }
            _ => return Ok(mean(self.reference(ops::linear_unchecked(x, weight), targets.clone()), targets)),
        };
        if columns > vocabulary {
            let padding = Tensor::zeros([width, columns - vocabulary], (&weight.device(), weight.dtype()));
            weight = Tensor::cat(vec![weight, padding], 1);
        }
        let inputs = [
            x.reshape([1, tokens, width]).into_dispatch(),
            weight.into_dispatch(),
            targets.reshape([tokens]).into_dispatch(),
        ];
        let [loss] = apply(kernel, inputs.map(Some).into(), [Spec::new([1], DType::F32)]);
        Ok(Tensor::from_dispatch(loss))
    }

    pub(super) fn validate(&self) -> Result<(), Error> {
        Limits(NAME).not_negative("logit_penalty", self.logit_penalty)
    }

    fn kernel_loss(&self, vocabulary: usize) -> Loss {
        Loss { vocabulary, logit_penalty: self.logit_penalty as f32 }
    }

    fn reference(&self, logits: Tensor<3>, targets: Tensor<2>) -> Tensor<2> {
        let last_token = logits.dims()[2] as f64 - 1.0;
        let logits = if logits.dtype() == DType::F64 { logits } else { logits.cast(DType::F32) };
        let targets = targets.unsqueeze_dim::<3>(2);

        let top = logits.clone().detach().set_require_grad(false).max_dim(2);
        let log_sum = (logits.clone() - top.clone()).exp().sum_dim(2).log();
        // Each row picks once, so the gradient's scatter has nothing to add up.
        let picked = logits.clone().gather(2, targets.clone().clamp(0.0, last_token).int());
        let mut losses = log_sum + (top - picked);
        if self.logit_penalty != 0.0 {
            let penalty = logits.max_dim(2).square() * (self.logit_penalty / 2.0);
            losses = losses + (penalty.clone() - penalty.detach());
        }
        let spoilers = losses
            .clone()
            .detach()
            .ones_like()
            .mask_fill(targets.clone().greater_scalar(last_token), f32::NAN);
        let losses = losses * spoilers;
        losses.mask_fill(targets.lower_scalar(0.0), 0.0).squeeze_dim(2)
    }

    fn check(
        &self,
        (name, input): (&'static str, &Tensor<3>),
        vocabulary: usize,
        targets: &Tensor<2, Int>,
    ) -> Result<(), Error> {
        let dims @ [batch, time, _] = input.dims();
        self.validate()?;
        if dims.contains(&0) {
            return Err(Error::invalid(NAME, name, format!("has shape {dims:?}"), "no empty dimension"));
        }
        Limits(NAME).size("vocabulary", vocabulary)?;
        check_targets(NAME, targets, [batch, time], (name, input.device()))
    }
}

/// The targets must have these `dims`, and be on the device of the named tensor.
pub(super) fn check_targets(
    context: &'static str,
    targets: &Tensor<2, Int>,
    dims: [usize; 2],
    beside: (&str, Device),
) -> Result<(), Error> {
    if targets.dims() != dims {
        return Err(Error::invalid(
            context,
            "targets",
            format!("has shape {:?}", targets.dims()),
            format!("{dims:?}"),
        ));
    }
    check_device(context, ("targets", targets.device()), beside)
}

fn check_device(
    context: &'static str,
    (name, found): (&'static str, Device),
    (other, needed): (&str, Device),
) -> Result<(), Error> {
    let [found, needed] = [found, needed].map(Device::without_autodiff);
    if found == needed {
        return Ok(());
    }
    Err(Error::invalid(context, name, format!("is on {found:?}"), format!("{needed:?}, where `{other}` is")))
}

/// On the CPU, leaves out the positions that have no target, such as a prompt's. A GPU keeps them, since a
/// replayed graph has one shape.
fn without_ignored(x: Tensor<3>, targets: Tensor<2>) -> Result<(Tensor<3>, Tensor<2>), Error> {
    let ([batch, time, width], device) = (x.dims(), x.device().without_autodiff());
    if device != Device::flex() {
        return Ok((x, targets));
    }
    let ids = Array::download(targets.clone())?.values;
    let places = Vec::from_iter((0..ids.len() as i64).filter(|&place| ids[place as usize] >= 0.0));
    let count = places.len();
    if count == 0 || count == ids.len() {
        return Ok((x, targets));
    }
    let places = Tensor::<1, Int>::from_data(TensorData::new(places, [count]), &device);
    let targets = targets.reshape([1, batch * time]).select(1, places.clone());
    Ok((x.reshape([1, batch * time, width]).select(1, places), targets))
}

fn mean(losses: Tensor<2>, targets: Tensor<2>) -> Tensor<1> {
    let counted = targets.greater_equal_scalar(0.0).float().cast(losses.dtype());
    total(losses.flatten(0, 1)) / total(counted.flatten(0, 1)).clamp_min(1.0)
}

/// The tokens of each of the fewest even chunks whose logits fit the device.
fn chunk_tokens(
    device: &Device,
    tokens: usize,
    dims @ [width, _]: [usize; 2],
    dtype: DType,
) -> Result<usize, Error> {
    /// Whole tiles of the products, which also keeps each chunk's start aligned.
    const TOKEN_MULTIPLE: usize = 128;

    let check = |tokens, dims| {
        ops::check_linear(device, tokens, dims, dtype).map_err(|reason| Error::unsupported(NAME, reason))
    };
    check(tokens, [width, width])?;
    let mut most = CHUNK_TOKENS;
    while most > TOKEN_MULTIPLE && check(most.min(tokens), dims).is_err() {
        most /= 2;
    }
    let chunk = tokens.div_ceil(tokens.div_ceil(most)).next_multiple_of(TOKEN_MULTIPLE);
    check(chunk.min(tokens), dims).map(|()| chunk)
}
