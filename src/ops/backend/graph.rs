//! Records work on a GPU, so that it can be launched again as a whole.

use burn::{
    backend::{
        Backend, BackendGraph, Dispatch, DispatchDevice, DispatchTensor, ExecutionError,
        fusion::custom::StreamId,
    },
    module::{Module, ModuleVisitor, Param},
    tensor::{Device, Tensor},
};
use kernels::{
    common::{
        Sequences,
        gpu::{copy, cube::is_cuda},
    },
    gradients::buckets::clear_failure,
};

use super::{
    exclusive::exclusively,
    untracked::{launched, like_first_on_gpu, on_gpu},
};
use crate::Error;

pub(crate) struct Graph {
    graph: BackendGraph<Dispatch>,
    device: Device,
}

impl Graph {
    /// Runs `work` once, and then records it without running it. Returns what each replay will fill.
    /// Other threads' work on the device waits meanwhile. After a failure, the model's weights are still usable.
    pub fn record<T: Send>(
        model: &impl Module,
        device: &Device,
        work: impl FnMut() -> Result<T, Error> + Send,
    ) -> Result<(Self, T), String> {
        exclusively(&device.clone().without_autodiff(), || Self::record_alone(device, work))
            .inspect_err(|_| clear_failures(model))
    }

    fn record_alone<T>(
        device: &Device,
        mut work: impl FnMut() -> Result<T, Error>,
    ) -> Result<(Self, T), String> {
        let (dispatch, reason) = (device.as_dispatch(), |error: ExecutionError| root_cause(&error));
        // Nothing can be allocated while recording, so a run that is thrown away fills the pools.
        Dispatch::graph_prepare(dispatch).map_err(reason)?;
        let warm_up = work();
        let synced = device.sync();
        drop(warm_up);
        let started = synced.and_then(|()| Dispatch::graph_start_capture(dispatch));
        let results = started.map_err(reason).and_then(|()| work().map_err(|error| error.to_string()));
        // This also ends a capture that never started.
        let graph = Dispatch::graph_stop_capture(dispatch);
        let results = results?;
        Ok((Self { graph: graph.map_err(reason)?, device: device.clone() }, results))
    }

    /// # Safety
    ///
    /// Every tensor that the work read or returned must be alive at its address, and nothing else may
    /// be using one that it writes. This must be the stream that recorded.
    pub unsafe fn replay(&self, caller: &'static str) -> Result<(), Error> {
        // SAFETY: the graph holds its own scratch, and the caller holds the rest.
        unsafe { Dispatch::graph_replay(self.device.as_dispatch(), &self.graph) }
            .map_err(|error| Error::unsupported(caller, format!("the step's graph did not start: {error}")))
    }
}

/// CubeCL wraps it in several lines that say nothing.
fn root_cause(error: &ExecutionError) -> String {
    let text = error.to_string();
    let last = text.rsplit("Caused by:").next().and_then(|cause| cause.trim().lines().next());
    last.unwrap_or(&text).into()
}

/// Whether a recording failed for this `reason` because its work uploads a tensor, which wgpu can never record.
pub(crate) fn is_unrecordable(reason: &str) -> bool {
    reason.contains("records dispatches only")
}

pub(crate) fn is_on_cuda(device: &Device) -> bool {
    matches!(device.clone().without_autodiff().as_dispatch(), DispatchDevice::Cube(device) if is_cuda(device))
}

/// The stream that allocated a tensor without autodiff.
pub(crate) fn home_stream(tensor: DispatchTensor) -> StreamId {
    launched(tensor).handle.stream
}

/// CUDA records only work on the current stream's tensors. For any other, CubeCL makes a third stream
/// wait, which spoils the recording.
pub(crate) fn check_streams(module: &impl Module) -> Result<(), String> {
    match weights_on_cuda(module).into_iter().all(|weight| home_stream(weight) == StreamId::current()) {
        true => Ok(()),
        false => Err("some weights were made on another thread".into()),
    }
}

/// CubeCL takes whatever TMA reads for written, as Hopper's products read frozen weights. So it would refuse
/// those weights for good after a recording that failed.
fn clear_failures(module: &impl Module) {
    for weight in weights_on_cuda(module) {
        on_gpu("clear_failure", vec![weight], Vec::new(), |weights| {
            clear_failure(&weights[0]);
            Vec::new()
        });
    }
}

/// They have no autodiff.
fn weights_on_cuda(module: &impl Module) -> Vec<DispatchTensor> {
    struct Weights(Vec<DispatchTensor>);

    impl ModuleVisitor for Weights {
        fn visit_float<const D: usize>(&mut self, param: &Param<Tensor<D>>) {
            let weight = param.base().without_autodiff();
            self.0.extend(is_on_cuda(&weight.device()).then(|| weight.into_dispatch()));
        }
    }

    let mut weights = Weights(Vec::new());
    module.visit(&mut weights);
    weights.0
}

/// The same values, in a contiguous buffer that nothing else holds.
pub(crate) fn duplicate(tensor: DispatchTensor) -> DispatchTensor {
    like_first_on_gpu("duplicate", vec![tensor], |mut tensors| copy::duplicate(tensors.remove(0)))
}

/// Fills a [`duplicate`] from `source`, and the rest of it with zeros. Burn does not know of this write, so it must be
/// followed by a replay, which first empties Burn's queue, or be the last of a graph's work on `target`.
pub(crate) fn overwrite(target: DispatchTensor, source: Option<DispatchTensor>) {
    on_gpu("overwrite", [target].into_iter().chain(source).collect(), Vec::new(), |tensors| {
        copy::overwrite(&tensors[0], tensors.get(1).cloned());
        Vec::new()
    });
}

/// [`overwrite`] for each `[target, source]` of equal sizes, in few launches.
pub(crate) fn overwrite_all(copies: impl Iterator<Item = [DispatchTensor; 2]>) {
    let tensors = Vec::from_iter(copies.flatten());
    if !tensors.is_empty() {
        on_gpu("overwrite_all", tensors, Vec::new(), |tensors| {
            copy::overwrite_all(tensors.as_chunks().0.to_vec());
            Vec::new()
        });
    }
}

/// Gives the tables of `recorded` sequences those of `others`. A replay must follow, as for [`overwrite`].
pub(crate) fn refill_tables(recorded: &Sequences, others: &Sequences, beside: DispatchTensor) {
    let (recorded, others) = (recorded.clone(), others.clone());
    on_gpu("refill_tables", vec![beside], Vec::new(), move |_| {
        recorded.refill_tables(&others);
        Vec::new()
    });
}
