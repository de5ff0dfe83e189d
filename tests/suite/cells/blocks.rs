//! The two blocks, and the means to run any module that has their signature.

use burn::{
    module::{Module, ModuleMapper, ModuleVisitor, Param},
    tensor::{DType, Device, Gradients, Tensor},
};
use burn_recurrent::{
    Documents,
    blocks::{Block, GruConfig, Precision, RnnConfig, State},
    ops::Path,
};

use crate::support::{Array, Arrays, Random, Report, Tolerance, backward, devices};

/// The inputs `x` and `state`, of which the second may be absent, and the cotangents `y` and `state`.
pub struct Trial {
    pub inputs: Arrays,
    pub cotangents: Arrays,
    pub documents: Option<Documents>,
}

impl Trial {
    pub fn random([batch, time, inputs, size]: [usize; 4], directions: usize) -> Self {
        let (mut random, state) = (Random::new(time as u64), [batch, directions, size]);
        let mut pair = |name: &str, width| {
            Arrays::from([
                (name.into(), random.normal(&[batch, time, width])),
                ("state".into(), random.normal(&state)),
            ])
        };
        Self { inputs: pair("x", inputs), cotangents: pair("y", directions * size), documents: None }
    }

    /// Returns the outputs and the inputs' gradients, and the module with its gradients as its weights.
    pub fn run_module<M: Module>(
        &self,
        module: M,
        dtype: DType,
        forward: impl FnOnce(&M, Tensor<3>, Option<Tensor<3>>) -> (Tensor<3>, Tensor<3>),
    ) -> (Arrays, M) {
        let device = module.devices()[0].clone().without_autodiff();
        let leaf = |array: &Array| array.to_tensor::<3>(&device.clone().autodiff(), dtype).require_grad();
        let (x, start) = (leaf(&self.inputs["x"]), self.inputs.get("state").map(leaf));
        let (y, end) = forward(&module, x.clone(), start.clone());
        let outputs = [("y", y), ("state", end)];
        let pair = |(name, output): &(&str, Tensor<3>)| {
            (output.clone().into_dispatch(), self.cotangents[*name].upload(&device, output.dtype()))
        };
        let gradients = backward(outputs.iter().map(pair).collect());
        let grads = [("x", Some(x)), ("state", start)].into_iter().filter_map(|(name, leaf)| {
            Some((format!("grad.{name}"), leaf?.grad(&gradients).expect("each input has a gradient")))
        });
        let results = outputs.map(|(name, output)| (format!("out.{name}"), output)).into_iter().chain(grads);
        let results = results.map(|(name, tensor)| (name, Array::from_tensor(tensor))).collect();
        (results, module.map(&mut ToGradients(&gradients)))
    }

    /// Returns the outputs and all gradients.
    pub fn run(&self, block: impl Block, dtype: DType) -> Arrays {
        let (results, gradients) = self.run_module(block, dtype, |block, x, start| {
            let state = Some(State::default().with_hidden(start));
            let (y, state) = block.try_forward(x, self.documents.as_ref(), state).unwrap();
            (y, state.hidden().unwrap().clone())
        });
        results.into_iter().chain(weights(&gradients)).collect()
    }
}

struct ToGradients<'a>(&'a Gradients);

impl ModuleMapper for ToGradients<'_> {
    fn map_float<const D: usize>(&mut self, param: Param<Tensor<D>>) -> Param<Tensor<D>> {
        Param::initialized(param.id, param.val().grad(self.0).expect("each weight has a gradient"))
    }
}

/// A module's weights, named by their order.
pub fn weights(module: &impl Module) -> Arrays {
    struct Collect(Arrays);

    impl ModuleVisitor for Collect {
        fn visit_float<const D: usize>(&mut self, param: &Param<Tensor<D>>) {
            self.0.insert(format!("weight {}", self.0.len()), Array::from_tensor(param.val()));
        }
    }

    let mut collect = Collect(Arrays::new());
    module.visit(&mut collect);
    collect.0
}

#[test]
fn every_device_follows_the_cpu() {
    let mut report = Report::default();
    for (sizes @ [_, _, inputs, size], directions) in [([2, 5, 6, 8], 1), ([2, 4, 5, 6], 2)] {
        let trial = Trial::random(sizes, directions);
        let results = |device: &Device, path: Option<Path>| {
            let (device, is_both) = (device.clone().autodiff(), directions == 2);
            let gru = GruConfig::new(inputs, size).with_bidirectional(is_both).init_with_seed(1, &device);
            let rnn = RnnConfig::new(inputs, size).with_bidirectional(is_both).init_with_seed(1, &device);
            [trial.run(gru.with_path(path), DType::F32), trial.run(rnn.with_path(path), DType::F32)]
        };
        for (name, device) in devices() {
            let oracle = if name == "cpu" { Path::Reference } else { Path::Cpu };
            for (got, want) in results(&device, None).iter().zip(&results(&Device::flex(), Some(oracle))) {
                let tolerance = Tolerance::Mixed { absolute: 1e-4, relative: 0.0 };
                report.compare(format_args!("{sizes:?}"), name, got, want, |_| tolerance);
            }
        }
    }
}

#[test]
fn pieces_equal_one_pass() {
    let (trial, mut report) = (Trial::random([2, 12, 5, 7], 1), Report::default());
    for (name, device) in devices() {
        let block = GruConfig::new(5, 7).init_with_seed(1, &device.autodiff());
        let (results, gradients) = trial.run_module(block.clone(), DType::F32, |block, x, start| {
            let (mut outputs, mut state) = (Vec::new(), State::default().with_hidden(start));
            for piece in x.split_with_sizes(vec![1, 2, 9], 1) {
                let (y, next) = block.forward(piece, Some(state));
                (outputs, state) = ([outputs, vec![y]].concat(), next);
            }
            (Tensor::cat(outputs, 1), state.hidden().unwrap().clone())
        });
        let got = results.into_iter().chain(weights(&gradients)).collect();
        report.compare("pieces", name, &got, &trial.run(block, DType::F32), |_| Tolerance::F32);
    }
}

#[test]
fn padding_may_hold_anything() {
    let (mut trial, mut report) = (Trial::random([2, 4, 5, 6], 2), Report::default());
    trial.documents = Documents::from_padded_lengths(&[4, 1], 4).ok();
    for (name, device) in devices() {
        let block = GruConfig::new(5, 6).with_bidirectional(true).init_with_seed(1, &device.autodiff());
        let [got, want] = [f64::NAN, 0.0].map(|value| {
            trial.inputs.get_mut("x").unwrap().values[5 * 5..].fill(value);
            trial.run(block.clone(), DType::F32)
        });
        report.compare("padding", name, &got, &want, |_| Tolerance::Identical);
    }
}

#[test]
fn bf16_keeps_the_inputs_dtype_and_takes_the_fastest_path() {
    let (trial, mut report) = (Trial::random([3, 20, 16, 32], 1), Report::default());
    for (name, device) in devices().into_iter().filter(|(_, device)| device.supports_dtype(DType::BF16)) {
        let block = GruConfig::new(16, 32).init_with_seed(1, &device.clone().autodiff());
        let (half, x) =
            (block.clone().with_precision(Precision::Bf16), trial.inputs["x"].to_tensor(&device, DType::F32));
        assert_eq!(half.plan(&x, None).unwrap().path() == Path::TensorCore, name == "cuda");
        let (y, state) = half.forward(x, None);
        assert_eq!([y.dtype(), state.hidden().unwrap().dtype()], [DType::F32; 2]);

        let (got, want) = (trial.run(half, DType::F32), trial.run(block, DType::F32));
        assert_ne!(got["out.y"], want["out.y"], "nothing was rounded on {name}");
        report.compare("bf16", name, &got, &want, |_| Tolerance::Rms(0.008));
    }
}

#[test]
fn start_values_are_pytorchs() {
    let weights =
        weights(&GruConfig::new(40, 100).with_bidirectional(true).init_with_seed(0, &Device::flex()));
    let shapes: Vec<_> = weights.values().map(|array| array.shape.clone()).collect();
    assert_eq!(shapes, [vec![40, 600], vec![600], vec![100, 600], vec![600]]);
    for array in weights.values() {
        let largest = array.values.iter().fold(0.0, |largest, value| value.abs().max(largest));
        assert!((0.098..=0.1 + 1e-8).contains(&largest), "{largest} is not just below 1 / sqrt(100)");
    }
}
