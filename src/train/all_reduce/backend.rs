//! The choice between NCCL and MPI, which all ranks make together.

use std::env;

use burn::tensor::Device;

use crate::{Error, train::Ranks};

pub(super) const VARIABLE: &str = "BURN_RECURRENT_SUM";

/// What the user insists on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(in crate::train) enum Backend {
    Mpi,
    Nccl,
}

impl Backend {
    pub fn from_environment() -> Result<Option<Self>, Error> {
        match env::var_os(VARIABLE).filter(|value| !value.is_empty()) {
            None => Ok(None),
            Some(value) if value == "mpi" => Ok(Some(Self::Mpi)),
            Some(value) if value == "nccl" => Ok(Some(Self::Nccl)),
            Some(value) => Err(Error::invalid("Trainer", VARIABLE, format!("is {value:?}"), "mpi or nccl")),
        }
    }
}

/// Succeeds only if every rank's attempt has, so that all go on the same way.
pub(super) fn on_all<T>(ranks: Ranks, attempt: Result<T, String>) -> Result<T, String> {
    match (ranks.first(attempt.is_err()), attempt) {
        (Some(rank), Ok(_)) => Err(format!("rank {rank} cannot use it")),
        (_, attempt) => attempt,
    }
}

/// The index of a CUDA device.
pub(super) fn cuda_index(device: &Device) -> Option<usize> {
    match device.as_dispatch() {
        #[cfg(feature = "cuda")]
        burn::backend::DispatchDevice::Cube(burn_cubecl::CubeDevice::Cuda(device)) => Some(device.index),
        _ => None,
    }
}
