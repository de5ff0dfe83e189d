//! Reads a step's figures without holding up the steps after it.

use std::time::Instant;

use burn::tensor::DType;

use super::{Step, stored::Array};
use crate::Error;
#[cfg(feature = "gpu")]
use crate::ops::backend::untracked::Download;

#[derive(Clone, Copy, Debug)]
pub(crate) struct Figures {
    pub loss: f32,
    pub gradient_norm: f32,
    /// When the host saw that the step was over.
    pub finished: Instant,
}

impl Figures {
    fn now(values: Vec<f32>) -> Self {
        Self { loss: values[0], gradient_norm: values[1], finished: Instant::now() }
    }
}

/// A step's figures on their way to the host.
pub(crate) enum Reading {
    #[cfg(feature = "gpu")]
    Queued(Download),
    Done(Result<Figures, Error>),
}

impl Reading {
    pub fn start(Step { loss, gradient_norm, .. }: Step) -> Self {
        let tensors = [loss, gradient_norm].map(|tensor| tensor.cast(DType::F32));
        #[cfg(feature = "gpu")]
        if matches!(tensors[0].device().as_dispatch(), burn::backend::DispatchDevice::Cube(_)) {
            return Self::Queued(Download::start(tensors.map(|tensor| tensor.into_dispatch()).into()));
        }
        let values = tensors.into_iter().map(|tensor| Ok(Array::download(tensor)?.values[0]));
        Self::Done(values.collect::<Result<_, Error>>().map(Figures::now))
    }

    pub fn wait(self) -> Result<Figures, Error> {
        match self {
            #[cfg(feature = "gpu")]
            Self::Queued(download) => download.wait().map(Figures::now).map_err(super::stored::unreadable),
            Self::Done(figures) => figures,
        }
    }
}
