//! Estimates a step's memory from a model's sizes, to choose a batch that fits.

use std::collections::BTreeMap;

use burn::{
    module::{Module, ModuleVisitor, Param},
    tensor::{Device, Tensor},
};

use crate::{
    Error,
    blocks::{Precision, init::Init, names},
    models::{LanguageModel, LanguageModelConfig, stage},
    train::{CHUNK_TOKENS, Tuning, sharded_values},
};

/// A block keeps about the inputs and the outputs of its products. This covers its recurrence's states and the
/// allocator's slack.
const MARGIN: f64 = 1.25;

/// An estimate of the memory that a training step takes on its device. It errs on the high side.
///
/// ```
/// use burn::tensor::Device;
/// use burn_recurrent::{
///     models::Architecture,
///     run::{Footprint, Preset},
///     train::Tuning,
/// };
///
/// let model = Preset::Million350.recipe(Architecture::GatedDelta).model(50_257);
/// let footprint = Footprint::new(&model, &Tuning::weights(), &Device::flex())?;
/// let fit = footprint.fit(16 << 30, [8, 2048], None, None);
/// assert!(fit.batch_size < 8 && fit.bytes <= 16 << 30);
/// # Ok::<(), burn_recurrent::Error>(())
/// ```
#[derive(Clone, Copy, Debug)]
pub struct Footprint {
    parameters: f64,
    trainable: f64,
    /// The values of the largest weight that may learn.
    largest: usize,
    ranks: usize,
    shard_gradients: Option<bool>,
    /// The rest are in bytes. This is of one frozen weight, on average.
    frozen_bytes: f64,
    product_bytes: f64,
    /// For each token: what all blocks keep, what the largest one does, their inputs alone, and the logits.
    all_blocks: f64,
    largest_block: f64,
    block_inputs: f64,
    logits: f64,
}

/// A way to take a step, which [`Footprint::fit`] chose.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Fit {
    /// The rows of a batch.
    pub batch_size: usize,
    /// Whether to [recompute](crate::train::TrainerConfig::recompute).
    pub recompute: bool,
    /// Whether to [shard the gradients](crate::train::TrainerConfig::shard_gradients).
    pub shard_gradients: bool,
    /// The estimate. It is past the memory if no way fits.
    pub bytes: u64,
}

impl Footprint {
    /// For a model in f32, of which `tuning` says what learns. The device settles whether bf16 halves the activations.
    pub fn new(config: &LanguageModelConfig, tuning: &Tuning, device: &Device) -> Result<Self, Error> {
        let parameters = config.parameters()? as f64;
        let model = config.build(&mut Init::placeholders(&Device::flex()));
        let is_narrow = config.precision == Precision::Bf16 && !config.precision.rounds_operands_on(device);
        let product_bytes = if is_narrow { 2.0 } else { 4.0 };
        let stream = 4.0 * config.width as f64;
        let mut blocks = BTreeMap::new();
        for weight in names::list(&model).iter().filter(|weight| weight.name.starts_with("blocks.")) {
            let channels = if let [inputs, outputs] = weight.shape[..] { inputs + outputs } else { 0 };
            *blocks.entry(stage(&weight.name)).or_insert(stream) += product_bytes * channels as f64;
        }
        let trainable = tuning.trainable_parameters(&model)?;
        let sizes = names::list(&model).into_iter().map(|weight| weight.shape.iter().product());
        Ok(Self {
            parameters,
            trainable: trainable as f64,
            largest: sizes.max().unwrap_or(0).min(trainable),
            ranks: 1,
            shard_gradients: None,
            frozen_bytes: 4.0,
            product_bytes,
            all_blocks: blocks.values().sum(),
            largest_block: blocks.values().copied().fold(0.0, f64::max),
            block_inputs: (stream + product_bytes * config.width as f64) * blocks.len() as f64,
            logits: product_bytes * config.vocabulary as f64,
        })
    }

    /// Takes the size of frozen weights from the model itself, which may be [in half precision](crate::checkpoints::load_frozen).
    pub fn with_weights_of(self, model: &LanguageModel) -> Self {
        struct Bytes(usize);

        impl ModuleVisitor for Bytes {
            fn visit_float<const D: usize>(&mut self, param: &Param<Tensor<D>>) {
                self.0 += param.shape().num_elements() * param.dtype().size();
            }
        }

        let mut bytes = Bytes(0);
        model.visit(&mut bytes);
        Self { frozen_bytes: bytes.0 as f64 / self.parameters, ..self }
    }

    /// For one of this many [ranks](crate::train::Ranks), which share the moments.
    pub fn with_ranks(self, count: usize) -> Self {
        Self { ranks: count.max(1), ..self }
    }

    /// Settles whether the ranks [shard the gradients](crate::train::TrainerConfig::shard_gradients). Otherwise
    /// [`bytes`](Self::bytes) counts all of them, and [`fit`](Self::fit) chooses.
    pub fn with_shard_gradients(self, shard_gradients: impl Into<Option<bool>>) -> Self {
        Self { shard_gradients: shard_gradients.into(), ..self }
    }

    /// Of the weights that learn, their gradients and their two moments.
    fn learning_bytes(&self) -> f64 {
        let gradients = match (self.ranks, self.shard_gradients) {
            // A batch's, and their sum.
            (1, _) => 2.0 * self.trainable,
            (_, Some(true)) => sharded_values(self.trainable as usize, self.largest, self.ranks) as f64,
            _ => self.trainable,
        };
        4.0 * (self.trainable + gradients + 2.0 * self.trainable / self.ranks as f64)
    }

    /// The host's memory that the first rank needs for a checkpoint's copy of what learns, while that is written.
    pub fn snapshot_bytes(&self) -> u64 {
        (self.trainable * (4.0 + 8.0 / self.ranks as f64)) as u64
    }

    /// The bytes of a step whose batches have this many tokens each.
    pub fn bytes(&self, batch_tokens: usize, recompute: bool) -> u64 {
        let (tokens, frozen) = (batch_tokens as f64, (self.parameters - self.trainable).max(0.0));
        // The backward keeps each f32 weight as its product rounded it.
        let rounded = match self.product_bytes < 4.0 && !recompute {
            true => 2.0 * self.trainable + (self.frozen_bytes - 2.0).max(0.0) * frozen,
            false => 0.0,
        };
        // One block's backward is under way in either case.
        let kept = if recompute { self.block_inputs + self.largest_block } else { self.all_blocks }
            + self.largest_block;
        let activations = MARGIN * (tokens * kept + tokens.min(CHUNK_TOKENS as f64) * self.logits);
        (self.learning_bytes() + self.frozen_bytes * frozen + rounded + activations) as u64
    }

    /// The fastest way to train on `[rows, context]` in this many bytes: the largest batch that divides the rows, and
    /// recomputation only if one row is too much without it. Sharded gradients come last, since they cost a transfer in
    /// every batch and the graph. If nothing fits, it is the leanest way.
    ///
    /// A `batch_size` or a `recompute` that is given stays as it is.
    pub fn fit(
        &self,
        memory: u64,
        [rows, context]: [usize; 2],
        batch_size: Option<usize>,
        recompute: Option<bool>,
    ) -> Fit {
        let divisors = || (1..=rows.max(1)).rev().filter(|&size| rows.is_multiple_of(size)).collect();
        let sizes: Vec<_> = batch_size.map_or_else(divisors, |size| vec![size]);
        let choices = recompute.map_or(vec![false, true], |chosen| vec![chosen]);
        let saves = self.with_shard_gradients(true).learning_bytes() < self.learning_bytes();
        let shardings = [self.shard_gradients.unwrap_or(false)]
            .into_iter()
            .chain((self.shard_gradients.is_none() && saves).then_some(true));
        let mut ways = Vec::new();
        for shard_gradients in shardings {
            let footprint = self.with_shard_gradients(shard_gradients);
            for &recompute in &choices {
                ways.extend(sizes.iter().map(|&batch_size| {
                    let bytes = footprint.bytes(batch_size.saturating_mul(context), recompute);
                    Fit { batch_size, recompute, shard_gradients, bytes }
                }));
            }
        }
        *ways.iter().find(|way| way.bytes <= memory).unwrap_or(&ways[ways.len() - 1])
    }
}
