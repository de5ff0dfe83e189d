//! Reads a step's figures without holding up the steps after it.

use std::{future::ready, pin::Pin, time::Instant};

use burn::tensor::{DType, read_sync};

use super::{Step, stored::Array};
use crate::Error;

#[derive(Clone, Copy, Debug)]
pub(crate) struct Figures {
    pub loss: f32,
    pub gradient_norm: f32,
    /// When the host saw that the step was over.
    pub finished: Instant,
}

type Pending = Pin<Box<dyn Future<Output = Result<Figures, Error>> + Send>>;

/// A copy to the host that has its place in the device's queue. An ordinary read takes its place only
/// when it is waited for, behind every later step, and the device then idles until the host has queued more.
pub(crate) struct Reading(Option<Pending>);

impl Reading {
    pub fn start(Step { loss, gradient_norm, .. }: Step) -> Self {
        let figures = |values: Vec<f32>| Figures {
            loss: values[0],
            gradient_norm: values[1],
            finished: Instant::now(),
        };
        let tensors = [loss, gradient_norm].map(|tensor| tensor.cast(DType::F32));
        #[cfg(feature = "gpu")]
        if matches!(tensors[0].device().as_dispatch(), burn::backend::DispatchDevice::Cube(_)) {
            let copy = crate::ops::backend::untracked::start_reading(
                tensors.map(|tensor| tensor.into_dispatch()).into(),
            );
            return Self(Some(Box::pin(async move {
                copy.await.map(figures).map_err(super::stored::unreadable)
            })));
        }
        let values = tensors.into_iter().map(|tensor| Ok(Array::download(tensor)?.values[0]));
        Self(Some(Box::pin(ready(values.collect::<Result<_, Error>>().map(figures)))))
    }

    pub fn wait(mut self) -> Result<Figures, Error> {
        read_sync(self.0.take().expect("only this and the drop take the copy"))
    }
}

impl Drop for Reading {
    /// The copy's buffer must not go back to its pool while the device may still write to it.
    fn drop(&mut self) {
        self.0.take().map(read_sync);
    }
}
