use std::{fmt, iter::zip};

use burn::{
    config::Config,
    module::{Module, ParamId},
    tensor::{Gradients, Tensor},
};
use kernels::adamw::{AdamW, Member, Tensors};

use super::{
    stored::{Array, Stored, take},
    ties,
    update::Updater,
    weights::{self, AnyRank, Trainable},
};
use crate::{Error, blocks::limits::Limits, models::Architecture};

const NAME: &str = "ClippedAdamW";
const PREPARED: &str = "the optimizer has been prepared";
/// The names of what is stored.
const CORRECTIONS: &str = "adamw.corrections";
pub(super) const MOMENTS: [&str; 2] = ["adamw.mean", "adamw.square"];

/// Configures a [`ClippedAdamW`].
#[derive(Config, Debug, PartialEq)]
#[non_exhaustive]
pub struct ClippedAdamWConfig {
    /// The decay of the gradient's running mean.
    #[config(default = 0.9)]
    pub beta_1: f32,
    /// The decay of the squared gradient's running mean.
    #[config(default = 0.95)]
    pub beta_2: f32,
    /// What is added to that mean's root.
    #[config(default = 1e-8)]
    pub epsilon: f32,
    /// The weight decay of every parameter whose [`Role`](crate::blocks::Role) has one. By default, vectors have none.
    #[config(default = 0.1)]
    pub weight_decay: f64,
    /// The length to which all gradients together are cut down. `None` turns clipping off.
    #[config(default = "Some(1.0)")]
    pub max_gradient_norm: Option<f64>,
}

impl ClippedAdamWConfig {
    /// The settings that the architecture's authors train with.
    pub fn recipe(architecture: Architecture) -> Self {
        match architecture {
            Architecture::Rwkv7 => Self::new().with_beta_2(0.99).with_epsilon(1e-18),
            Architecture::GatedDelta | Architecture::Kda | Architecture::Mamba2 | Architecture::Mamba3 => {
                Self::new()
            }
        }
    }

    /// Checks every setting and creates the optimizer.
    pub fn init(&self) -> Result<ClippedAdamW, Error> {
        let limits = Limits("ClippedAdamWConfig");
        for (name, beta) in [("beta_1", self.beta_1), ("beta_2", self.beta_2)] {
            limits
                .require(name, beta, (0.0..1.0).contains(&beta), || "to be at least 0 and below 1".into())?;
        }
        limits.positive("epsilon", self.epsilon.into())?;
        limits.not_negative("weight_decay", self.weight_decay)?;
        self.max_gradient_norm.map_or(Ok(()), |norm| limits.positive("max_gradient_norm", norm))?;
        Ok(ClippedAdamW { config: self.clone(), memory: None })
    }

    fn member(&self, Trainable { leaf, treatment, .. }: &Trainable) -> Member {
        Member {
            length: leaf.shape().num_elements(),
            rate_factor: treatment.rate_factor as f32,
            weight_decay: if treatment.decays { self.weight_decay as f32 } else { 0.0 },
        }
    }
}

/// AdamW with clipping by the global norm, for any module. Each parameter's
/// [`Role`](crate::blocks::Role) sets its weight decay and its share of the rate, and frozen parameters stay
/// as they are.
///
/// Clones of a parameter are tied: they get one update from the sum of their gradients, and stay equal.
///
/// Weights and moments change in place, unless a clone shares them. On CUDA, every 32 parameters
/// take two launches.
#[derive(Clone)]
pub struct ClippedAdamW {
    config: ClippedAdamWConfig,
    memory: Option<Memory>,
}

/// What the first step sets up.
#[derive(Clone)]
struct Memory {
    /// The parameters that the moments belong to, in order.
    trained: Vec<ParamId>,
    updater: Updater,
    adam: AdamW,
    corrections: Tensor<1>,
    moments: Vec<[Tensor<1>; 2]>,
}

impl ClippedAdamW {
    /// Updates the module once, and returns the gradients' norm before clipping, as `[1]`. Every
    /// step must train the same parameters. A step whose norm is not finite changes nothing.
    ///
    /// After an error, the module and the optimizer are as they were.
    pub fn step<M: Module>(
        &mut self,
        learning_rate: f64,
        module: &mut M,
        mut gradients: Gradients,
    ) -> Result<Tensor<1>, Error> {
        let trainable = weights::trainable(module);
        let (found, has_separate_leaves) = ties::take_gradients(NAME, &trainable, &mut gradients)?;
        if found.iter().all(Option::is_none) {
            let needed = "to come from a loss of this module, after its last update";
            return Err(Error::invalid(NAME, "gradients", "reach no trainable parameter", needed));
        }
        if self.memory.is_none() || has_separate_leaves {
            ties::check(NAME, module, &trainable)?;
        }
        self.apply(learning_rate, module, trainable, found, false)
    }

    pub(super) fn check_rate(learning_rate: f64) -> Result<(), Error> {
        Limits(NAME).not_negative("learning_rate", learning_rate)
    }

    pub(super) fn check_rate_factors(trainable: &[Trainable]) -> Result<(), Error> {
        let is_bad = |factor: f64| factor < 0.0 || !(factor as f32).is_finite();
        trainable.iter().find(|weight| is_bad(weight.treatment.rate_factor)).map_or(Ok(()), |weight| {
            let found = format!("gives `{}` a rate factor of {}", weight.name, weight.treatment.rate_factor);
            Err(Error::invalid(NAME, "module", found, "one that is finite and not negative"))
        })
    }

    /// A step with the gradient of each of the module's `trainable` weights, where it has one. If the
    /// caller `owns_weights`, so that no clone can see them, they stay at their addresses on a GPU.
    pub(super) fn apply<M: Module>(
        &mut self,
        learning_rate: f64,
        module: &mut M,
        trainable: Vec<Trainable>,
        gradients: Vec<Option<AnyRank>>,
        owns_weights: bool,
    ) -> Result<Tensor<1>, Error> {
        Self::check_rate(learning_rate)?;
        self.prepare(&trainable)?;
        let gradients = weights::or_zeros(gradients, &trainable);
        Ok(weights::update(module, trainable, |weights| {
            self.run(learning_rate, weights, gradients, owns_weights)
        }))
    }

    pub(super) fn has_moments(&self) -> bool {
        self.memory.is_some()
    }

    pub(super) fn config(&self) -> &ClippedAdamWConfig {
        &self.config
    }

    /// Makes moments for these weights, or checks that those that exist are theirs.
    pub(super) fn prepare(&mut self, trainable: &[Trainable]) -> Result<(), Error> {
        Self::check_rate_factors(trainable)?;
        let updater = Updater::for_weights(NAME, trainable)?;
        let fits = |memory: &Memory| {
            memory.updater == updater
                && memory.trained.iter().eq(trainable.iter().map(|weight| &weight.id))
                && zip(&*memory.adam.members, trainable)
                    .all(|(member, weight)| *member == self.config.member(weight))
        };
        if !self.memory.iter().all(fits) {
            let found = "has other trainable parameters than at the first step";
            return Err(Error::invalid(
                NAME,
                "module",
                found,
                "the same on the same device, or a new optimizer",
            ));
        }
        if self.memory.is_none() {
            self.memory = Some(self.first_memory(updater, trainable));
        }
        Ok(())
    }

    /// Returns the new weights and the gradients' norm.
    pub(super) fn run(
        &mut self,
        learning_rate: f64,
        weights: Vec<AnyRank>,
        gradients: Vec<AnyRank>,
        owns_weights: bool,
    ) -> (Vec<AnyRank>, Tensor<1>) {
        let Memory { trained, updater, adam, corrections, moments } = self.memory.take().expect(PREPARED);
        let adam = AdamW { learning_rate: learning_rate as f32, ..adam };
        let (Tensors { corrections, weights, moments }, norm) =
            updater.run(&adam, Tensors { corrections, weights, moments }, gradients, owns_weights);
        self.memory = Some(Memory { trained, updater, adam, corrections, moments });
        (weights, norm)
    }

    /// The moments of the prepared weights, each in its weight's shape whatever the device's buckets.
    pub(super) fn store(&self, trainable: &[Trainable]) -> Result<Stored, Error> {
        let Memory { adam, corrections, moments, .. } = self.memory.as_ref().expect(PREPARED);
        let mut stored = Stored::from([(CORRECTIONS.into(), Array::download(corrections.clone())?)]);
        for (bucket, pair) in zip(&*adam.buckets, moments) {
            for (kind, moment) in zip(MOMENTS, pair) {
                let mut values = Array::download(moment.clone())?.values.into_iter();
                for Trainable { name, leaf, .. } in &trainable[bucket.clone()] {
                    let values = values.by_ref().take(leaf.shape().num_elements()).collect();
                    stored.insert(format!("{kind}.{name}"), Array { shape: leaf.shape().to_vec(), values });
                }
            }
        }
        Ok(stored)
    }

    /// Takes what [`store`](Self::store) gave for the prepared weights.
    pub(super) fn restore(&mut self, trainable: &[Trainable], stored: &mut Stored) -> Result<(), String> {
        let Memory { adam, corrections, moments, .. } = self.memory.as_mut().expect(PREPARED);
        let (device, dtype) = (corrections.device(), corrections.dtype());
        let upload = |values: Vec<f32>| -> Tensor<1> {
            let array = Array { shape: vec![values.len()], values };
            device.memory_persistent_allocations(array, |array| array.upload(&device).cast(dtype))
        };
        *corrections = upload(take(stored, CORRECTIONS, &[2])?.values);
        // The zeros go first, so that both are never on the device together.
        moments.clear();
        for bucket in &*adam.buckets {
            let [means, squares] = MOMENTS.map(|kind| {
                let mut values = Vec::new();
                for Trainable { name, leaf, .. } in &trainable[bucket.clone()] {
                    values.extend(take(stored, &format!("{kind}.{name}"), &leaf.shape())?.values);
                }
                Ok::<_, String>(upload(values))
            });
            moments.push([means?, squares?]);
        }
        Ok(())
    }

    fn first_memory(&self, updater: Updater, trainable: &[Trainable]) -> Memory {
        let ClippedAdamWConfig { beta_1, beta_2, epsilon, max_gradient_norm, .. } = self.config;
        let members: Vec<_> = trainable.iter().map(|weight| self.config.member(weight)).collect();
        let buckets = updater.buckets(&members);
        let lengths =
            buckets.iter().map(|bucket| members[bucket.clone()].iter().map(|member| member.length).sum());
        Memory {
            trained: trainable.iter().map(|weight| weight.id).collect(),
            corrections: updater.zeros(2),
            moments: lengths.map(|length| [updater.zeros(length), updater.zeros(length)]).collect(),
            adam: AdamW {
                learning_rate: 0.0,
                betas: [beta_1, beta_2],
                epsilon,
                max_norm: max_gradient_norm.map(|norm| norm as f32),
                members: members.into(),
                buckets: buckets.into(),
            },
            updater,
        }
    }
}

impl fmt::Debug for ClippedAdamW {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ClippedAdamW").field("config", &self.config).finish_non_exhaustive()
    }
}
