//! Queues a CubeCL kernel behind Burn's pending operations, so that the host never waits for them.

use std::sync::Arc;

use burn::backend::{
    Cube,
    fusion::{
        FusionHandle,
        custom::{CustomOpIr, HandleContainer, OperationFn, OperationIr, StreamId, TensorIr},
    },
    tensor::FloatTensor,
};
use burn_cubecl::{CubeBackend, fusion::FusionCubeRuntime, tensor::CubeTensor};
use kernels::common::{Kernel, Spec};

type Lazy = FloatTensor<Cube>;

#[derive(Debug)]
pub(super) struct Queued {
    pub kernel: Arc<dyn Kernel<CubeTensor>>,
    pub inputs: Vec<Option<Spec>>,
    pub outputs: Vec<Spec>,
}

impl Kernel<Lazy> for Queued {
    fn saved(&self) -> Vec<Spec> {
        self.kernel.saved()
    }

    fn keeps(&self, input: usize) -> bool {
        self.kernel.keeps(input)
    }

    fn forward(&self, inputs: Vec<Option<Lazy>>, save: bool) -> Vec<Lazy> {
        let mut results = self.outputs.clone();
        if save {
            results.extend(self.saved());
        }
        let kernel = self.kernel.clone();
        queue("recurrent_forward", inputs, results, move |inputs| kernel.forward(inputs, save))
    }

    fn backward(
        &self,
        inputs: Vec<Option<Lazy>>,
        saved: Vec<Lazy>,
        output_grads: Vec<Option<Lazy>>,
        wanted: &[bool],
    ) -> Vec<Option<Lazy>> {
        let results = only(wanted, &self.inputs).flatten().cloned().collect();
        let (input_count, saved_count) = (inputs.len(), saved.len());
        let tensors = inputs.into_iter().chain(saved.into_iter().map(Some)).chain(output_grads).collect();
        let (kernel, owned_wanted) = (self.kernel.clone(), wanted.to_vec());
        let grads = queue("recurrent_backward", tensors, results, move |mut inputs| {
            let output_grads = inputs.split_off(input_count + saved_count);
            let saved = inputs.drain(input_count..).flatten().collect();
            only(&owned_wanted, kernel.backward(inputs, saved, output_grads, &owned_wanted))
                .flatten()
                .collect()
        });
        let mut grads = grads.into_iter();
        wanted.iter().map(|&wanted| if wanted { grads.next() } else { None }).collect()
    }
}

fn only<T>(wanted: &[bool], items: impl IntoIterator<Item = T>) -> impl Iterator<Item = T> {
    items.into_iter().zip(wanted).filter_map(|(item, &wanted)| wanted.then_some(item))
}

/// Returns tensors that `launch` will fill once its turn comes.
pub(super) fn queue(
    name: &'static str,
    tensors: Vec<Option<Lazy>>,
    results: Vec<Spec>,
    launch: impl Fn(Vec<Option<CubeTensor>>) -> Vec<CubeTensor> + Send + Sync + 'static,
) -> Vec<Lazy> {
    let client = tensors.iter().flatten().next().expect("a kernel reads some tensor").client.clone();
    let inputs: Vec<_> = tensors.into_iter().map(|tensor| tensor.map(Lazy::into_ir)).collect();
    let unfilled = |spec: Spec| TensorIr::uninit(client.create_empty_handle(), spec.shape, spec.dtype);
    let outputs: Vec<_> = results.into_iter().map(unfilled).collect();
    let description = CustomOpIr {
        id: name.into(),
        inputs: inputs.iter().flatten().cloned().collect(),
        outputs: outputs.clone(),
        scalars: Vec::new(),
    };
    let operation = OperationFn(move |handles: &mut HandleContainer<FusionHandle<FusionCubeRuntime>>| {
        let tensors = inputs
            .iter()
            .map(|input| input.as_ref().map(|input| handles.get_float_tensor::<CubeBackend>(input)));
        let results = launch(tensors.collect());
        assert_eq!(results.len(), outputs.len(), "{name} returned the wrong number of tensors");
        for (output, result) in outputs.iter().zip(results) {
            assert_eq!((result.meta.shape(), result.dtype), (&output.shape, output.dtype), "in {name}");
            handles.register_float_tensor::<CubeBackend>(&output.id, result);
        }
        Ok(())
    });
    client.register(StreamId::current(), OperationIr::Custom(description), operation)
}
