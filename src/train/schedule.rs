use std::f64::consts::PI;

use burn::config::Config;

use crate::{Error, blocks::limits::Limits};

/// How the learning rate falls after the warm-up. It parses from, and prints as, `cosine` or `wsd`.
#[derive(
    Clone, Copy, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize, strum::Display, strum::EnumString,
)]
#[strum(parse_err_ty = Error, parse_err_fn = Decay::unknown)]
#[non_exhaustive]
pub enum Decay {
    /// Along half a cosine, over all the other steps.
    #[serde(rename = "cosine")]
    #[strum(serialize = "cosine")]
    Cosine,
    /// Not until the last [`decay_steps`](Schedule::decay_steps), and then in a straight line.
    #[serde(rename = "wsd")]
    #[strum(serialize = "wsd")]
    WarmStableDecay,
}

impl Decay {
    fn unknown(text: &str) -> Error {
        Error::invalid("Decay", "name", format!("is {text:?}"), "cosine or wsd")
    }
}

/// The learning rate of each step of a run: a straight rise to the peak, and then a [`Decay`].
#[derive(Config, Debug, PartialEq)]
#[non_exhaustive]
pub struct Schedule {
    /// The highest rate.
    pub peak: f64,
    /// The steps of the whole run.
    pub steps: usize,
    /// The steps of a warm-stable-decay schedule's fall. If unset, a fifth of all.
    pub decay_steps: Option<usize>,
    /// The step that reaches the peak.
    #[config(default = 0)]
    pub warm_up_steps: usize,
    /// The last step's rate, as a share of the peak.
    #[config(default = 0.1)]
    pub final_share: f64,
    /// The shape of the fall.
    #[config(default = "Decay::Cosine")]
    pub decay: Decay,
}

impl Schedule {
    /// Checks every setting.
    pub fn validate(&self) -> Result<(), Error> {
        let (limits, &Self { steps, final_share, .. }) = (Limits("Schedule"), self);
        limits.positive("peak", self.peak)?;
        limits.require("steps", steps, steps > 0, || "to be at least 1".into())?;
        limits.require("final_share", final_share, (0.0..=1.0).contains(&final_share), || {
            "to be from 0 to 1".into()
        })?;
        let Some(decay_steps) = self.decay_steps else { return Ok(()) };
        limits.require("decay_steps", decay_steps, self.decay == Decay::WarmStableDecay, || {
            "the wsd schedule".into()
        })?;
        let most = steps.saturating_sub(self.warm_up_steps);
        limits.require("decay_steps", decay_steps, decay_steps <= most, || {
            format!("to be at most {most}, the steps after the warm-up")
        })
    }

    /// The rate of a step, counted from 1. Past the end it stays at the last step's.
    pub fn learning_rate(&self, step: usize) -> f64 {
        let step = step.min(self.steps);
        if step < self.warm_up_steps {
            return self.peak * step as f64 / self.warm_up_steps as f64;
        }
        let stable_steps = match self.decay {
            Decay::Cosine => 0,
            Decay::WarmStableDecay => self.steps.saturating_sub(self.decay_steps.unwrap_or(self.steps / 5)),
        };
        let last_at_peak = stable_steps.max(self.warm_up_steps);
        if step <= last_at_peak {
            return self.peak;
        }
        let fallen = (step - last_at_peak) as f64 / (self.steps - last_at_peak) as f64;
        let height = match self.decay {
            Decay::Cosine => 0.5 + 0.5 * (PI * fallen).cos(),
            Decay::WarmStableDecay => 1.0 - fallen,
        };
        self.peak * (self.final_share + (1.0 - self.final_share) * height)
    }
}
