use std::collections::BTreeMap;

use burn::{
    backend::{Dispatch, DispatchTensor, TensorMetadata, ops::FloatTensorOps},
    tensor::{DType, Device, Tensor},
};
use burn_recurrent::{
    Error,
    ops::{
        self, Call, CausalConvInputs, GatedDeltaInputs, KdaInputs, Mamba3Call, Mamba3Inputs, Mamba3State,
        Path, Plan, SsdInputs, Wkv7Inputs,
    },
};

use super::{Case, Op};
use crate::support::{Array, Arrays, Layout, Target, backward, gradient, track};

/// An op's inputs on a device, by name.
#[derive(Clone, Default)]
pub struct Tensors(pub BTreeMap<String, DispatchTensor>);

impl Tensors {
    pub fn optional<const D: usize>(&self, name: &str) -> Option<Tensor<D>> {
        self.0.get(name).cloned().map(Tensor::from_dispatch)
    }

    pub fn get<const D: usize>(&self, name: &str) -> Tensor<D> {
        self.optional(name).unwrap_or_else(|| panic!("the case has no input `{name}`"))
    }
}

/// A [`Call`] of any op.
pub trait AnyCall {
    fn plan(&self) -> Result<Plan, Error>;

    /// Returns [`Op::outputs`].
    fn run(self: Box<Self>) -> Result<Vec<DispatchTensor>, Error>;
}

impl<O, const D: usize> AnyCall for Call<O, D> {
    fn plan(&self) -> Result<Plan, Error> {
        Call::plan(self)
    }

    fn run(self: Box<Self>) -> Result<Vec<DispatchTensor>, Error> {
        Call::run(*self).map(|(y, state)| vec![y.into_dispatch(), state.into_dispatch()])
    }
}

impl AnyCall for Mamba3Call {
    fn plan(&self) -> Result<Plan, Error> {
        Mamba3Call::plan(self)
    }

    fn run(self: Box<Self>) -> Result<Vec<DispatchTensor>, Error> {
        let (y, Mamba3State { recurrent, angle, key, value }) = Mamba3Call::run(*self)?;
        let parts = [angle, key, value].map(|part| part.unwrap().into_dispatch());
        Ok([y, recurrent.unwrap()].map(Tensor::into_dispatch).into_iter().chain(parts).collect())
    }
}

impl Case {
    /// Returns an `out.*` for each output, and a `grad.*` for each input that takes a gradient.
    pub fn run(&self, target: &Target) -> Result<Arrays, String> {
        self.run_with(target, |tensors| self.call(tensors, Some(target.path)).run())
    }

    /// Like [`run`](Self::run), with `forward` in place of the op.
    pub fn run_with(
        &self,
        target: &Target,
        forward: impl FnOnce(&Tensors) -> Result<Vec<DispatchTensor>, Error>,
    ) -> Result<Arrays, String> {
        let leaves = self.upload(target);
        let mut inputs = leaves.clone();
        if self.gradient_checkpointing {
            // Burn drops the result of a reshape, and computes it again for the backward.
            for tensor in inputs.0.values_mut() {
                *tensor = Dispatch::float_reshape(tensor.clone(), tensor.shape());
            }
        }
        let outputs = forward(&inputs).map_err(|error| error.to_string())?;

        let (mut pairs, mut results) = (Vec::new(), Vec::new());
        for (name, output) in self.op.outputs().into_iter().zip(outputs) {
            let dtype = Self::output_dtype(name, target);
            if let Some(cotangent) = self.cotangents.get(name) {
                pairs.push((output.clone(), self.upload_one(name, cotangent, &target.device, dtype)));
            }
            results.push((format!("out.{name}"), Some(output), dtype));
        }
        if !pairs.is_empty() {
            let gradients = backward(pairs);
            for (name, leaf) in leaves.0.iter().filter(|(name, _)| self.is_tracked(name)) {
                results.push((format!("grad.{name}"), gradient(leaf, &gradients), leaf.dtype()));
            }
        }
        let download = |(name, tensor, dtype): (String, _, _)| {
            let array = self.download(&name, tensor, dtype).map_err(|fault| format!("{name} {fault}"))?;
            Ok((name, array))
        };
        results.into_iter().map(download).collect()
    }

    pub fn upload(&self, target: &Target) -> Tensors {
        let device = match (self.cotangents.is_empty(), self.gradient_checkpointing) {
            (true, _) => target.device.clone(),
            (false, false) => target.device.clone().autodiff(),
            (false, true) => target.device.clone().autodiff().gradient_checkpointing(),
        };
        let upload = |(name, array): (&String, _)| {
            let tensor = self.upload_one(name, array, &device, self.input_dtype(name, target));
            (name.clone(), if self.is_tracked(name) { track(tensor) } else { tensor })
        };
        Tensors(self.inputs.iter().map(upload).collect())
    }

    /// The call of this case's op, with its options and documents, on these tensors.
    pub fn call(&self, t: &Tensors, path: Option<Path>) -> Box<dyn AnyCall> {
        match self.op {
            Op::Wkv7 => {
                let [r, w, k, v, a, b] = ["r", "w", "k", "v", "a", "b"].map(|name| t.get(name));
                let call = ops::wkv7(Wkv7Inputs { r, w, k, v, a, b });
                self.finish(call.with_min_log_decay(self.min_log_decay), t, path)
            }
            Op::GatedDelta => {
                let [q, k, v] = ["q", "k", "v"].map(|name| t.get(name));
                let call = ops::gated_delta(GatedDeltaInputs { q, k, v, g: t.get("g"), beta: t.get("beta") });
                let call = call.with_scale(self.scale).with_l2_norm(self.l2_norm);
                self.finish(call.with_head_mapping(self.head_mapping), t, path)
            }
            Op::Ssd => {
                let [x, b, c] = ["x", "B", "C"].map(|name| t.get(name));
                let call = ops::ssd(SsdInputs { x, dt: t.get("dt"), a: t.get("A"), b, c });
                self.finish(call.with_skip(t.optional("D")), t, path)
            }
            Op::CausalConv => {
                let call = ops::causal_conv(CausalConvInputs { x: t.get("x"), weight: t.get("weight") });
                self.finish(call.with_bias(t.optional("bias")).with_silu(self.silu), t, path)
            }
            Op::Kda => {
                let [q, k, v, g] = ["q", "k", "v", "g"].map(|name| t.get(name));
                let call = ops::kda(KdaInputs { q, k, v, g, beta: t.get("beta") });
                self.finish(call.with_scale(self.scale).with_l2_norm(self.l2_norm), t, path)
            }
            Op::Mamba3 => {
                let ([x, b, c], [b_bias, c_bias]) =
                    (["x", "B", "C"].map(|name| t.get(name)), ["B_bias", "C_bias"].map(|name| t.get(name)));
                let [g, dt, trap, theta] = ["g", "dt", "trap", "theta"].map(|name| t.get(name));
                let [angle, key, value] =
                    ["angle_state", "key_state", "value_state"].map(|name| t.optional(name));
                let call = ops::mamba3(Mamba3Inputs { x, g, dt, trap, theta, b, c, b_bias, c_bias });
                let call = call.with_state(Mamba3State { recurrent: t.optional("state"), angle, key, value });
                Box::new(
                    call.with_skip(t.optional("D")).with_documents(self.documents.as_ref()).with_path(path),
                )
            }
        }
    }

    fn finish<O: 'static, const D: usize>(
        &self,
        call: Call<O, D>,
        tensors: &Tensors,
        path: Option<Path>,
    ) -> Box<dyn AnyCall> {
        Box::new(
            call.with_state(tensors.optional("state"))
                .with_documents(self.documents.as_ref())
                .with_path(path),
        )
    }

    fn is_tracked(&self, input: &str) -> bool {
        !self.cotangents.is_empty() && !self.frozen.contains(&input)
    }

    fn padded_shape(&self, name: &str) -> Vec<usize> {
        self.op.shape(self.op.role(name), self.padded_sizes(), self.sequences(), self.angles)
    }

    fn upload_one(&self, name: &str, array: &Array, device: &Device, dtype: DType) -> DispatchTensor {
        assert_eq!(array.shape, self.shape(name), "the shape of `{name}`");
        let padded = array.resized(&self.padded_shape(name));
        // An axis that is padded with zeros is no longer a broadcast.
        let is_lost = padded.shape != array.shape && self.layout.values(&padded) != padded;
        if is_lost { Layout::Contiguous } else { self.layout }.upload(&padded, device, dtype)
    }

    fn download(&self, name: &str, tensor: Option<DispatchTensor>, dtype: DType) -> Result<Array, String> {
        // Burn gives no gradient to an input that the loss does not depend on.
        let Some(tensor) = tensor else { return Ok(Array::full(&self.shape(name), 0.0)) };
        let shape = self.padded_shape(name);
        if (tensor.dtype(), &tensor.shape()[..]) != (dtype, &shape[..]) {
            return Err(format!("is {:?} {:?}, not {dtype:?} {shape:?}", tensor.dtype(), tensor.shape()));
        }
        let padded = Array::download(tensor);
        if shape == self.shape(name) {
            return Ok(padded);
        }
        let array = padded.resized(&self.shape(name));
        let nonzero = |array: &Array| array.values.iter().filter(|&&value| value != 0.0).count();
        match nonzero(&padded) - nonzero(&array) {
            0 => Ok(array),
            count => Err(format!("has {count} values that are not zero in its heads' padding")),
        }
    }
}
