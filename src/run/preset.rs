use serde::{Deserialize, Serialize};
use strum::{Display, EnumString, VariantArray, VariantNames};

use crate::{
    Error,
    models::{Architecture, LanguageModelConfig},
    train::{Method, Schedule, TrainerConfig, Tuning},
};

/// The larger presets' step, of half a million tokens.
const LARGE_DIMS: [usize; 2] = [256, 2048];

/// A size of model and run. It parses from, and prints as, `tiny`, `small`, `125m`, `350m`, `760m`, `1.5b`, `3b` or `7b`.
///
/// Those from `125m` on have GPT-3's widths and depths, and read 20 tokens for each parameter.
#[derive(
    Clone,
    Copy,
    Debug,
    PartialEq,
    Eq,
    Hash,
    Serialize,
    Deserialize,
    Display,
    EnumString,
    VariantArray,
    VariantNames,
)]
#[strum(serialize_all = "lowercase", ascii_case_insensitive, parse_err_ty = Error, parse_err_fn = unknown)]
#[serde(into = "String", try_from = "String")]
#[non_exhaustive]
pub enum Preset {
    /// About two minutes on two CPU cores.
    Tiny,
    /// Under two minutes on an H100.
    Small,
    /// 12 layers of width 768.
    #[strum(serialize = "125m")]
    Million125,
    /// 24 layers of width 1,024.
    #[strum(serialize = "350m")]
    Million350,
    /// 24 layers of width 1,536.
    #[strum(serialize = "760m")]
    Million760,
    /// 24 layers of width 2,048.
    #[strum(serialize = "1.5b")]
    Million1500,
    /// 32 layers of width 2,560.
    #[strum(serialize = "3b")]
    Billion3,
    /// 32 layers of width 4,096.
    #[strum(serialize = "7b")]
    Billion7,
}

/// A preset's sizes and settings for one architecture. Change any before using them.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Recipe {
    /// The model's family.
    pub architecture: Architecture,
    /// The model's width.
    pub width: usize,
    /// The model's depth.
    pub layers: usize,
    /// If unset, the architecture's own.
    pub head_size: Option<usize>,
    /// If set, the model is a [hybrid](LanguageModelConfig::with_attention_every).
    pub attention_every: Option<usize>,
    /// The rows that a device takes at once.
    pub batch_size: usize,
    /// The rows of a step, over all its batches and ranks. If unset, one batch on each rank.
    pub rows_per_step: Option<usize>,
    /// The tokens of a row.
    pub context: usize,
    /// How many windows a row reads in turn, carrying its state.
    pub windows: usize,
    /// The steps of the whole run.
    pub steps: usize,
    /// The steps between validations and checkpoints.
    pub interval: usize,
    /// The schedule's peak.
    pub learning_rate: f64,
    /// The share of the steps that warm up.
    pub warm_up_share: f64,
    /// The fewest steps that do.
    pub least_warm_up_steps: usize,
    /// The decay of matrices.
    pub weight_decay: f64,
    /// The last step's rate, as a share of the peak.
    pub final_share: f64,
    /// See [`TrainerConfig::logit_penalty`].
    pub logit_penalty: f64,
}

impl Preset {
    /// From the smallest to the largest.
    pub const ALL: &[Self] = <Self as VariantArray>::VARIANTS;

    /// The larger presets follow the rates and schedules that the architecture's authors train with.
    pub fn recipe(self, architecture: Architecture) -> Recipe {
        // The peak rates are RWKV-7's and Mamba's.
        let (width, layers, batch_size, steps, peaks) = match self {
            Self::Tiny | Self::Small => return self.short_recipe(architecture),
            Self::Million125 => (768, 12, 8, 4_800, [6e-4, 3e-3]),
            Self::Million350 => (1024, 24, 8, 13_400, [4e-4, 1.5e-3]),
            Self::Million760 => (1536, 24, 4, 29_000, [3.5e-4, 1.25e-3]),
            Self::Million1500 => (2048, 24, 4, 57_200, [3e-4, 1e-3]),
            Self::Billion3 => (2560, 32, 2, 114_400, [2.5e-4, 8e-4]),
            Self::Billion7 => (4096, 32, 1, 267_000, [2e-4, 6e-4]),
        };
        // A Mamba2 layer is one block, where the others' are two.
        let (layers, learning_rate, warm_up_share, final_share, logit_penalty) = match architecture {
            Architecture::Rwkv7 => (layers, peaks[0], 0.0, 0.1, 1e-4),
            Architecture::GatedDelta | Architecture::Kda => (layers, 4e-4, 0.01, 0.1, 0.0),
            Architecture::Mamba2 => (2 * layers, peaks[1], 0.1, 1e-5 / peaks[1], 0.0),
            Architecture::Mamba3 => (layers, peaks[1], 0.1, 1e-5 / peaks[1], 0.0),
        };
        Recipe {
            architecture,
            width,
            layers,
            head_size: None,
            attention_every: None,
            batch_size,
            rows_per_step: Some(LARGE_DIMS[0]),
            context: LARGE_DIMS[1],
            windows: 1,
            steps,
            interval: 250,
            learning_rate,
            warm_up_share,
            least_warm_up_steps: 10,
            weight_decay: 0.1,
            final_share,
            logit_penalty,
        }
    }

    fn short_recipe(self, architecture: Architecture) -> Recipe {
        let (width, layers, head_size, [batch_size, context], steps, learning_rate) =
            match (self, architecture) {
                // An RWKV-7 step costs the most.
                (Self::Tiny, Architecture::Rwkv7) => (96, 2, 32, [16, 64], 3000, 6e-3),
                (Self::Tiny, _) => (96, 2, 32, [16, 64], 3500, 6e-3),
                _ => (256, 4, 64, [32, 256], 1200, 2e-3),
            };
        Recipe {
            architecture,
            width,
            layers: if architecture == Architecture::Mamba2 { layers * 3 / 2 } else { layers },
            head_size: Some(head_size),
            attention_every: None,
            batch_size,
            rows_per_step: None,
            context,
            windows: 8,
            steps,
            interval: steps / 5,
            learning_rate,
            warm_up_share: 0.03,
            least_warm_up_steps: 10,
            weight_decay: 0.1,
            final_share: 0.02,
            logit_penalty: 0.0,
        }
    }
}

impl Recipe {
    /// The usual settings for fine-tuning a model: a low rate, and no weight decay. The steps should
    /// follow from the size of the data.
    pub fn fine_tuning(model: &LanguageModelConfig, tuning: &Tuning) -> Self {
        Self {
            architecture: model.architecture,
            width: model.width,
            layers: model.blocks.iter().filter(|block| !block.is_feed_forward()).count(),
            head_size: None,
            attention_every: None,
            batch_size: 4,
            rows_per_step: None,
            context: 1024,
            windows: 1,
            steps: 1000,
            interval: 250,
            learning_rate: match tuning.method {
                Method::Weights => 2e-5,
                Method::Lora { .. } => 2e-4,
                Method::StartStates => 1e-2,
            },
            warm_up_share: 0.05,
            least_warm_up_steps: 1,
            weight_decay: 0.0,
            final_share: 0.1,
            logit_penalty: 0.0,
        }
    }

    /// The model for a tokenizer with this many tokens, which are padded to whole tiles of the head's product.
    pub fn model(&self, vocabulary: usize) -> LanguageModelConfig {
        let vocabulary = vocabulary.next_multiple_of(64);
        let model = LanguageModelConfig::preset(self.architecture, vocabulary, self.width, self.layers);
        let model = self.attention_every.into_iter().fold(model, LanguageModelConfig::with_attention_every);
        self.head_size.into_iter().fold(model, LanguageModelConfig::with_head_size)
    }

    /// The architecture's optimizer.
    pub fn trainer(&self) -> TrainerConfig {
        let mut trainer = TrainerConfig::recipe(self.architecture).with_logit_penalty(self.logit_penalty);
        trainer.optimizer.weight_decay = self.weight_decay;
        trainer
    }

    /// A cosine schedule.
    pub fn schedule(&self) -> Schedule {
        let warm_up_steps =
            ((self.warm_up_share * self.steps as f64).round() as usize).max(self.least_warm_up_steps);
        Schedule::new(self.learning_rate, self.steps)
            .with_warm_up_steps(warm_up_steps)
            .with_final_share(self.final_share)
    }
}

fn unknown(text: &str) -> Error {
    let names = <Preset as VariantNames>::VARIANTS.join(", ");
    Error::invalid("Preset", "name", format!("is {text:?}"), format!("one of {names}"))
}

impl From<Preset> for String {
    fn from(preset: Preset) -> Self {
        preset.to_string()
    }
}

impl TryFrom<String> for Preset {
    type Error = Error;

    fn try_from(text: String) -> Result<Self, Error> {
        text.parse()
    }
}
