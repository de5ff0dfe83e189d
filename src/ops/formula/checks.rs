//! Checks of a formula's tensors. The kernels do not check their indices.

use burn::{
    backend::{DispatchTensor, TensorMetadata},
    tensor::{DType, Tensor},
};
use kernels::elementwise::{Layout, Mark, Place, Program};

use super::Formula;
use crate::Error;

/// The most parents that a node of Burn's graph has here.
const MAX_INPUTS: usize = 8;

impl Formula {
    pub(super) fn checked_layout(
        &self,
        program: &Program,
        inputs: &[DispatchTensor],
    ) -> Result<Layout, Error> {
        let invalid =
            |name, found: String, needed: String| Err(Error::invalid(self.name, name, found, needed));
        let has_channels = |&(index, input): &(usize, &DispatchTensor)| {
            input.rank() == 3 && program.place_of(index) != Place::Group
        };
        let Some((_, tokens)) = inputs.iter().enumerate().find(has_channels) else {
            return invalid("formula", "reads no tensor of tokens".into(), "at least one".into());
        };
        if inputs.len() > MAX_INPUTS {
            return invalid(
                "formula",
                format!("reads {} tensors", inputs.len()),
                format!("at most {MAX_INPUTS}"),
            );
        }
        if program.stores.is_empty() {
            return invalid("results", "is empty".into(), "at least one".into());
        }
        let (channels, group) = (tokens.shape()[2], self.group);
        if channels == 0 {
            return invalid("tokens", "has no channels".into(), "at least one".into());
        }
        if !channels.is_multiple_of(group) {
            return invalid("group", format!("is {group}"), format!("to divide the {channels} channels"));
        }
        let period =
            inputs.iter().find(|input| input.rank() == 1).map_or(channels, |weights| weights.shape()[0]);
        if ![channels, group].contains(&period) {
            let needed = format!("[{channels}] for the channels, or [{group}] for a group");
            return invalid("weights", format!("has shape [{period}]"), needed);
        }
        if program.follows_sequences() && self.sequences.count() > Mark::MAX_SEQUENCES {
            let reason = format!("a token shift takes at most {} sequences", Mark::MAX_SEQUENCES);
            return Err(Error::unsupported(self.name, reason));
        }

        let layout = Layout { sequences: self.sequences.clone(), channels, group, period };
        for (index, input) in inputs.iter().enumerate() {
            let place = program.place_of(index);
            let name = match place {
                Place::Channel => "weights",
                Place::Group => "groups",
                Place::First | Place::Last => "history",
                Place::Token | Place::Previous | Place::Next => "tokens",
            };
            let needed = layout.spec(place, input.dtype()).shape;
            if input.shape() != needed {
                let [found, needed] = [input.shape(), needed].map(|shape| format!("{:?}", shape.to_vec()));
                return invalid(name, format!("has shape {found}"), needed);
            }
            self.check_dtype(name, input.dtype())?;
            let device = Tensor::<1>::from_dispatch(input.clone()).device().without_autodiff();
            if device != self.device {
                return invalid(name, format!("is on {device:?}"), format!("{:?}", self.device));
            }
        }
        for store in &program.stores {
            self.check_dtype("results", store.dtype)?;
            let is_in_use =
                store.dtype == self.wide_dtype || inputs.iter().any(|input| input.dtype() == store.dtype);
            if !is_in_use && !self.device.supports_dtype(store.dtype) {
                return Err(Error::unsupported(
                    self.name,
                    format!("this device has no {}", store.dtype.name()),
                ));
            }
            #[cfg(feature = "gpu")]
            if let burn::backend::DispatchDevice::Cube(device) = self.device.as_dispatch() {
                let result = layout.spec(store.place, store.dtype);
                kernels::common::gpu::cube::check_fits(device, "a formula's result", &result, 1)
                    .map_err(|reason| Error::unsupported(self.name, reason))?;
            }
        }
        Ok(layout)
    }

    pub(crate) fn check_dtype(&self, name: &'static str, dtype: DType) -> Result<(), Error> {
        if matches!(dtype, DType::F64 | DType::F32 | DType::BF16 | DType::F16) {
            return Ok(());
        }
        Err(Error::invalid(self.name, name, format!("is {}", dtype.name()), "f64, f32, bf16 or f16"))
    }
}
