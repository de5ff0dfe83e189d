//! What Burn does to modules: optimizers, records, `Learner`, checkpointing, freezing and `valid`.

use std::collections::BTreeMap;

use burn::{
    data::{
        dataloader::{DataLoaderBuilder, batcher::Batcher},
        dataset::InMemDataset,
    },
    module::{Module, Param},
    nn::{Linear, LinearConfig},
    optim::{AdamWConfig, GradientsParams, SgdConfig},
    tensor::{Device, Tensor},
    train::{InferenceStep, Learner, RegressionOutput, SupervisedTraining, TrainOutput, TrainStep},
};
use burn_recurrent::blocks::Block;

use super::{WIDTH, for_each_block, input, leaves, stirred, weights};
use crate::support::{Array, Tolerance, devices};

#[derive(Module, Debug)]
struct Network<B: Module> {
    before: Linear,
    block: B,
}

impl<B: Block> Network<B> {
    fn new(block: B) -> Self {
        let before = LinearConfig::new(WIDTH, WIDTH).init(&block.devices()[0]);
        Self { before, block }
    }

    fn loss(&self) -> Tensor<1> {
        InferenceStep::step(self, input([2, 5], &self.devices()[0])).loss
    }

    /// Each weight's, in order.
    fn gradients(&self) -> Vec<Option<Array>> {
        let gradients = self.loss().backward();
        let gradient = |weight: Tensor<1>| weight.is_require_grad().then(|| weight.grad(&gradients))?;
        leaves(self).into_iter().map(|weight| gradient(weight).map(Array::from_tensor)).collect()
    }
}

impl<B: Block> InferenceStep for Network<B> {
    type Input = Tensor<3>;
    type Output = RegressionOutput;

    fn step(&self, x: Tensor<3>) -> RegressionOutput {
        let (y, x) =
            (self.block.forward(self.before.forward(x.clone()), None).0.flatten(0, 1), x.flatten(0, 1));
        RegressionOutput::new((y.clone() - x.clone()).square().mean(), y, x)
    }
}

impl<B: Block> TrainStep for Network<B> {
    type Input = Tensor<3>;
    type Output = RegressionOutput;

    fn step(&self, x: Tensor<3>) -> TrainOutput<RegressionOutput> {
        let output = InferenceStep::step(self, x);
        TrainOutput::new(self, output.loss.backward(), output)
    }
}

#[test]
fn burns_optimizer_moves_every_weight_along_its_gradient() {
    fn check<B: Block>(block: B) {
        let network = Network::new(block);
        let (before, gradients) = (weights(&network), network.gradients());
        let step = GradientsParams::from_grads(network.loss().backward(), &network);
        let after = weights(&SgdConfig::new().init().step(0.5, network, step));
        for ((before, gradient), after) in before.iter().zip(gradients).zip(after) {
            let want = before.zip(&gradient.unwrap(), |weight, gradient| weight - 0.5 * gradient);
            assert!(after != *before && Tolerance::OfLargest(1e-6).check(&after, &want).is_ok());
        }
    }
    for_each_block!(&Device::flex().autodiff(), check);
    for (_, device) in devices().into_iter().filter(|(name, _)| *name != "cpu") {
        check(super::mamba2(&device.autodiff()));
    }
}

#[test]
fn a_record_restores_every_weight() {
    fn check<B: Block>(block: B) {
        let (network, folder) = (Network::new(block), tempfile::tempdir().unwrap());
        network.clone().save_file(folder.path().join("network.bpk")).unwrap();
        let other = stirred(network.clone());
        assert_ne!(weights(&other), weights(&network));
        let restored = other.load_file(folder.path().join("network.bpk"));
        assert_eq!(weights(&restored), weights(&network));
        assert_eq!(restored.gradients(), network.gradients());
    }
    for_each_block!(&Device::flex().autodiff(), check);
}

#[test]
fn learner_takes_the_same_steps_as_a_plain_loop() {
    struct Same;

    impl Batcher<u8, Tensor<3>> for Same {
        fn batch(&self, _: Vec<u8>, device: &Device) -> Tensor<3> {
            input([2, 5], device)
        }
    }

    fn check<B: Block + 'static>(block: B) {
        let (network, folder) = (Network::new(block), tempfile::tempdir().unwrap());
        let (mut want, mut optimizer) = (network.clone(), AdamWConfig::new().init());
        for _ in 0..4 {
            let gradients = GradientsParams::from_grads(want.loss().backward(), &want);
            want = optimizer.step(1e-2, want, gradients);
        }
        assert!(want.loss().into_scalar::<f32>() < network.loss().into_scalar());

        let loader = || DataLoaderBuilder::new(Same).batch_size(1).build(InMemDataset::new(vec![0, 1]));
        let training = SupervisedTraining::new(&folder, loader(), loader()).num_epochs(2);
        let training = training.with_application_logger(None).with_default_checkpointers();
        let result = training.launch(Learner::new(network, AdamWConfig::new().init(), 1e-2));
        assert!(result.error.is_none());
        assert_eq!(weights(&result.model), weights(&want));
    }
    for_each_block!(&Device::flex().autodiff(), check);
}

#[test]
fn gradient_checkpointing_changes_no_gradient() {
    let mut results = BTreeMap::new();
    fn check<B: Block>(block: B, results: &mut BTreeMap<&str, Vec<Option<Array>>>) {
        let before =
            Linear { weight: Param::from_tensor(Tensor::eye(WIDTH, &block.devices()[0])), bias: None };
        let gradients = Network { before, block }.gradients();
        assert!(gradients.iter().all(Option::is_some));
        assert_eq!(*results.entry(std::any::type_name::<B>()).or_insert(gradients.clone()), gradients);
    }
    for_each_block!(&Device::flex().autodiff(), check, &mut results);
    for_each_block!(&Device::flex().autodiff().gradient_checkpointing(), check, &mut results);
}

#[test]
fn a_frozen_block_still_hands_its_gradient_back() {
    fn check<B: Block>(block: B) {
        let network = Network::new(block);
        let mut want = network.gradients();
        want[2..].fill(None);
        assert_eq!(Network { block: network.block.freeze(), ..network }.gradients(), want);
    }
    for_each_block!(&Device::flex().autodiff(), check);
}

#[test]
fn valid_gives_the_same_loss_without_a_graph() {
    fn check<B: Block>(block: B) {
        let network = Network::new(block);
        let loss = network.valid().loss();
        assert!(!loss.is_autodiff());
        assert_eq!(loss.into_scalar::<f32>(), network.loss().into_scalar::<f32>());
        assert_eq!(network.valid().train().gradients(), network.gradients());
    }
    for_each_block!(&Device::flex().autodiff(), check);
}
