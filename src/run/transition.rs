//! Leads the learning rate from where an old schedule left it to a new schedule, without a jump.

use serde::{Deserialize, Serialize};

use crate::train::Schedule;

/// The most by which a step closes the gap, as a factor of the rate.
const FASTEST: f64 = 1.2;
/// Where a rate of zero starts again, as a share of the new peak.
const RESTART_SHARE: f64 = 1e-3;
/// Rates within this factor of each other need no transition.
const SAME: f64 = 1.0 + 1e-6;

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(super) struct Transition {
    /// The last step of the old schedule, and its rate. An f32 comes back from JSON with the same bits.
    after_step: usize,
    rate: f32,
    /// How many steps it takes to reach the new schedule.
    steps: usize,
}

impl Transition {
    /// From the `rate` that `after_step` had. It lasts as long as the schedule's warm-up, but at most half
    /// of the steps that are left, unless the gap needs longer.
    pub fn new(after_step: usize, rate: f64, schedule: &Schedule) -> Option<Self> {
        let rate = if rate as f32 > 0.0 { rate } else { RESTART_SHARE * schedule.peak };
        let gap = (schedule.learning_rate(after_step) / rate).ln().abs();
        let usual = schedule.warm_up_steps.min(schedule.steps.saturating_sub(after_step) / 2);
        let steps = usual.max((gap / FASTEST.ln()).ceil() as usize);
        (gap > SAME.ln()).then_some(Self { after_step, rate: rate as f32, steps })
    }

    /// A geometric mean of the old rate and the schedule's, in which the old one counts less at each step.
    pub fn learning_rate(&self, schedule: &Schedule, step: usize) -> f64 {
        let (taken, new) = (step.saturating_sub(self.after_step), schedule.learning_rate(step));
        if taken >= self.steps {
            return new;
        }
        let share = taken as f64 / self.steps as f64;
        f64::from(self.rate).powf(1.0 - share) * new.powf(share)
    }
}
