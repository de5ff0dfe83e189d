//! A case's tensors on a device, and the runs that are measured.

use std::iter::zip;

use anyhow::Result;
use burn::{
    backend::{
        Autodiff, AutodiffBackend, Backend, BackendTensor, Dispatch, DispatchKindConversion, DispatchTensor,
        Flex, TensorMetadata,
        autodiff::{
            checkpoint::{base::Checkpointer, strategy::NoCheckpointing},
            grads::Gradients,
            ops::{Backward, Ops, OpsKind},
        },
        ops::FloatTensorOps,
        tensor::FloatTensor,
    },
    tensor::{DType, Device, Distribution, Tensor, TensorData, read_sync},
};
use burn_recurrent::{
    Documents,
    ops::{Path, Plan},
};

use crate::cases::{Case, Method, Named, Op};

pub struct Workload {
    op: Op,
    documents: Option<Documents>,
    method: Method,
    plan: Option<Plan>,
    device: Device,
    inputs: Vec<Named>,
    /// The gradient of the output and, in a packed case, of the final state.
    output_grads: Vec<Named>,
    /// What a backward starts from. Burn fills a gradient of its shape, so it has one element.
    root: DispatchTensor,
}

impl Workload {
    pub fn new(case: &Case, device: &Device, dtype: DType, method: Method) -> Result<Self> {
        device.seed(0);
        let documents = case.documents()?;
        let inputs = case.inputs(device, dtype, documents.as_ref());
        let tensors = inputs.iter().map(|(_, tensor)| tensor.clone()).collect();
        let (plan, outputs) = case.op.call(tensors, documents.as_ref(), method, true)?;
        let random_like = |(name, output): Named| {
            let normal = Distribution::Normal(0.0, 1.0);
            let values =
                Dispatch::float_random(output.shape(), normal, device.as_dispatch(), DType::F32.into());
            (name, Dispatch::float_cast(values, output.dtype().into()))
        };
        let output_grads = zip(["out", "final_state"], outputs)
            .take(1 + usize::from(case.packed))
            .map(random_like)
            .collect();
        let (device, root) = (device.clone(), scalar(device));
        device.sync()?;
        Ok(Self { op: case.op, documents, method, plan, device, inputs, output_grads, root })
    }

    /// The same values in f64, for the CPU path.
    pub fn in_f64(&self) -> Result<Self> {
        let device = Device::flex();
        let widen = |(name, tensor): &Named| {
            let data = read(tensor.clone())?.convert::<f64>();
            Ok((*name, Dispatch::float_from_data(data, device.as_dispatch())))
        };
        Ok(Self {
            inputs: self.inputs.iter().map(widen).collect::<Result<_>>()?,
            output_grads: self.output_grads.iter().map(widen).collect::<Result<_>>()?,
            documents: self.documents.clone(),
            method: Method::Library(Some(Path::Cpu)),
            plan: self.plan.clone(),
            root: scalar(&device),
            device,
            op: self.op,
        })
    }

    pub fn plan(&self) -> Option<&Plan> {
        self.plan.as_ref()
    }

    /// The size of the inputs and of the outputs.
    pub fn bytes(&self) -> (u64, u64) {
        let size = |(_, tensor): &Named| (tensor.shape().num_elements() * tensor.dtype().size()) as u64;
        (self.inputs.iter().map(size).sum(), self.output_grads.iter().map(size).sum())
    }

    /// Returns the outputs of a forward that saves what a backward would need.
    pub fn forward(&self) -> Vec<Named> {
        self.run(false)
    }

    /// Returns the outputs, and then each input's gradient.
    pub fn forward_backward(&self) -> Vec<Named> {
        self.run(true)
    }

    fn run(&self, backward: bool) -> Vec<Named> {
        match self.device.as_dispatch() {
            #[cfg(feature = "gpu")]
            burn::backend::DispatchDevice::Cube(_) => self.run_on::<burn::backend::Cube>(backward),
            _ => self.run_on::<Flex>(backward),
        }
    }

    fn run_on<B: Backend>(&self, backward: bool) -> Vec<Named>
    where
        DispatchTensor: DispatchKindConversion<B> + DispatchKindConversion<Autodiff<B>>,
    {
        let constant = |tensor: &DispatchTensor| FloatTensor::<Autodiff<B>>::new(unwrap::<B>(tensor.clone()));
        let leaves: Vec<_> = self.inputs.iter().map(|(_, input)| constant(input).require_grad()).collect();
        let arguments = leaves.iter().cloned().map(wrap::<Autodiff<B>>).collect();
        let (_, outputs) = self
            .op
            .call(arguments, self.documents.as_ref(), self.method, false)
            .expect("this call has run before");
        let outputs: Vec<_> = outputs.into_iter().map(unwrap::<Autodiff<B>>).collect();
        let mut results: Vec<_> = zip(&self.output_grads, &outputs)
            .map(|((name, _), output)| (*name, wrap::<B>(output.primitive().clone())))
            .collect();

        let root = constant(&self.root);
        if !backward {
            // Burn frees an abandoned graph only during some other backward.
            drop((leaves, outputs));
            Autodiff::<B>::backward(root.require_grad());
            return results;
        }
        let parents = [0, 1].map(|index| if index < results.len() { &outputs[index] } else { &root }.node());
        let OpsKind::Tracked(node) =
            Backward::<B, 2>::prepare::<NoCheckpointing>(Seed, parents).compute_bound().stateful()
        else {
            unreachable!("the outputs depend on tracked inputs")
        };
        let output_grads = self.output_grads.iter().map(|(_, grad)| unwrap::<B>(grad.clone())).collect();
        let mut grads = Autodiff::<B>::backward(node.finish(output_grads, root.primitive().clone()));
        results.extend(zip(&self.inputs, leaves).map(|((name, _), leaf)| {
            (*name, wrap::<B>(leaf.grad_remove(&mut grads).expect("every input has a gradient")))
        }));
        results
    }
}

/// Hands the outputs their gradients as they are. A loss would add passes over them to the timing.
#[derive(Debug)]
struct Seed;

impl<B: Backend> Backward<B, 2> for Seed {
    type State = Vec<FloatTensor<B>>;

    fn backward(self, ops: Ops<Self::State, 2>, grads: &mut Gradients, _: &mut Checkpointer) {
        for (output, grad) in zip(ops.parents.into_iter().flatten(), ops.state) {
            grads.register::<B>(output.id, grad);
        }
    }
}

pub fn read(tensor: DispatchTensor) -> Result<TensorData> {
    Ok(read_sync(Dispatch::float_into_data(tensor))?)
}

fn scalar(device: &Device) -> DispatchTensor {
    Tensor::<1>::from_data([0.0f32], (device, DType::F32)).into_dispatch()
}

fn unwrap<B: Backend>(tensor: DispatchTensor) -> FloatTensor<B>
where
    DispatchTensor: DispatchKindConversion<B>,
{
    DispatchTensor::try_into_backend(tensor).expect("the tensor is on the workload's device").float()
}

fn wrap<B: Backend>(tensor: FloatTensor<B>) -> DispatchTensor
where
    DispatchTensor: DispatchKindConversion<B>,
{
    DispatchTensor::from_backend(BackendTensor::Float(tensor))
}
