use burn::tensor::{DType, Int, Tensor};

use super::total::total;
use crate::{Error, blocks::limits::Limits};

const NAME: &str = "CrossEntropy";

/// The cross-entropy of logits with the tokens that came next, in nats.
///
/// A negative target is ignored. One past the vocabulary makes the loss NaN.
#[derive(Clone, Copy, Debug, Default)]
pub struct CrossEntropy {
    logit_penalty: f64,
}

impl CrossEntropy {
    /// The plain loss.
    pub fn new() -> Self {
        Self::default()
    }

    /// Adds the gradient of `factor / 2` times the square of each token's top logit, as RWKV does
    /// with a factor of 1e-4. The loss's value leaves it out.
    pub fn with_logit_penalty(self, factor: f64) -> Self {
        Self { logit_penalty: factor }
    }

    /// The mean over the targets that are not ignored, or 0 if all are.
    ///
    /// # Shapes
    ///
    /// - `logits`: `[batch, time, vocabulary]`
    /// - `targets`: `[batch, time]`
    /// - result: `[1]`
    pub fn mean(&self, logits: Tensor<3>, targets: Tensor<2, Int>) -> Result<Tensor<1>, Error> {
        let losses = self.each(logits, targets.clone())?;
        let counted = targets.greater_equal_scalar(0).float().cast(losses.dtype());
        Ok(total(losses.flatten(0, 1)) / total(counted.flatten(0, 1)).clamp_min(1.0))
    }

    /// The loss of each target, or 0 where it is ignored: `[batch, time]`.
    pub fn each(&self, logits: Tensor<3>, targets: Tensor<2, Int>) -> Result<Tensor<2>, Error> {
        self.check(&logits, &targets)?;
        let last_token = logits.dims()[2] as i64 - 1;
        let logits = if logits.dtype() == DType::F64 { logits } else { logits.cast(DType::F32) };
        let targets = targets.unsqueeze_dim::<3>(2);

        let top = logits.clone().detach().set_require_grad(false).max_dim(2);
        let log_sum = (logits.clone() - top.clone()).exp().sum_dim(2).log();
        // Each row picks once, so the gradient's scatter has nothing to add up.
        let picked = logits.clone().gather(2, targets.clone().clamp(0, last_token));
        let mut losses = log_sum + (top - picked);
        if self.logit_penalty != 0.0 {
            let penalty = logits.max_dim(2).square() * (self.logit_penalty / 2.0);
            losses = losses + (penalty.clone() - penalty.detach());
        }
        let losses = losses.mask_fill(targets.clone().greater_scalar(last_token), f32::NAN);
        Ok(losses.mask_fill(targets.lower_scalar(0), 0.0).squeeze_dim(2))
    }

    fn check(&self, logits: &Tensor<3>, targets: &Tensor<2, Int>) -> Result<(), Error> {
        let invalid = |name, found: String, needed: String| Err(Error::invalid(NAME, name, found, needed));
        let dims @ [batch, time, _] = logits.dims();
        Limits(NAME).not_negative("logit_penalty", self.logit_penalty)?;
        if dims.contains(&0) {
            return invalid("logits", format!("has shape {dims:?}"), "no empty dimension".into());
        }
        if targets.dims() != [batch, time] {
            return invalid(
                "targets",
                format!("has shape {:?}", targets.dims()),
                format!("{:?}", [batch, time]),
            );
        }
        let [found, needed] = [targets.device(), logits.device()].map(|device| device.without_autodiff());
        if found != needed {
            return invalid("targets", format!("is on {found:?}"), format!("{needed:?}, where `logits` is"));
        }
        Ok(())
    }
}
