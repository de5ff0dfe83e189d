//! One row of a state and of its gradient over a short run of tokens, in one unit's registers.

use cubecl::prelude::*;

use super::layout::*;

pub const RUN: usize = 8;

/// The quads of columns that are in shared memory together.
pub const STAGE: usize = 2;
// The value-sized operands in shared memory, each an array of `[token, quad]`.
const WRITTEN: usize = 0;
const OUTPUT_GRAD: usize = 1;
const PROBED: usize = 2;
const PROBED_GRAD: usize = 3;
pub const PLANE: usize = CHUNK * STAGE;
pub const STAGE_QUADS: usize = 4 * PLANE;

/// A scalar for each slot and each token of a run.
#[derive(CubeType)]
pub struct Run {
    values: Array<f32>,
}

#[cube]
impl Run {
    pub fn zeros() -> Self {
        Run { values: Array::new((CORRECTION + 1) * RUN) }
    }

    pub fn get(&self, #[comptime] slot: usize, #[comptime] t: usize) -> f32 {
        self.values[slot * RUN + t]
    }

    pub fn set(&mut self, #[comptime] slot: usize, #[comptime] t: usize, value: f32) {
        self.values[slot * RUN + t] = value;
    }

    pub fn add(&mut self, #[comptime] slot: usize, #[comptime] t: usize, value: f32) {
        self.values[slot * RUN + t] += value;
    }

    fn add_dot(&mut self, #[comptime] slot: usize, #[comptime] t: usize, a: Quad, b: Quad) {
        let mut sum = self.get(slot, t);
        #[unroll]
        for i in 0..4usize {
            sum = fma(a.extract(i), b.extract(i), sum);
        }
        self.set(slot, t, sum);
    }
}

/// One unit's work on one head, written as [`Form::LowRank`]. The gated forms are special cases of it: their
/// probe is the key, and their key includes the strength.
#[derive(CubeType)]
pub struct Replay {
    pub keys: Run,
    pub grads: Run,
    /// The state after each token. It lacks the earlier runs' contribution until `complete` adds it.
    pub history: Array<Quad>,
    pub staged: Shared<[Quad]>,
    pub run: usize,
    #[cube(comptime)]
    pub form: Form,
}

#[cube]
impl Replay {
    fn operand(&self, #[comptime] plane: usize, #[comptime] t: usize, quad: usize) -> Quad {
        self.staged[self.run * (RUN * STAGE) + quad + (plane * PLANE + t * STAGE)]
    }

    /// Runs the tokens from `start`, records each state in `history`, and returns the last.
    pub fn advance(&mut self, start: Quad, quad: usize) -> Quad {
        let mut state = start;
        #[unroll]
        for t in 0..RUN {
            state *= Quad::new(self.keys.get(DECAY, t));
            state = add_scaled(state, self.keys.get(KEY, t), self.operand(WRITTEN, t, quad));
            if comptime!(self.form == Form::LowRank) {
                state = add_scaled(state, self.keys.get(CORRECTION, t), self.operand(PROBED, t, quad));
            }
            self.history[t] = state;
        }
        state
    }

    /// Backpropagates the state's gradient to the start of the run. With `collect`, it also accumulates the
    /// keys' gradients, for which `history` must be complete and begin from `start`.
    pub fn retreat(&mut self, end_grad: Quad, start: Quad, quad: usize, #[comptime] collect: bool) -> Quad {
        let mut grad = end_grad;
        #[unroll]
        for back in 0..RUN {
            let t = comptime!(RUN - 1 - back);
            let before = if comptime!(t == 0) { start } else { self.history[comptime!(t.max(1) - 1)] };
            let output_grad = self.operand(OUTPUT_GRAD, t, quad);
            grad = add_scaled(grad, self.keys.get(QUERY, t), output_grad);
            if collect {
                self.grads.add_dot(QUERY, t, self.history[t], output_grad);
                self.grads.add_dot(KEY, t, grad, self.operand(WRITTEN, t, quad));
                self.grads.add_dot(DECAY, t, grad, before);
                if comptime!(self.form == Form::LowRank) {
                    self.grads.add_dot(CORRECTION, t, grad, self.operand(PROBED, t, quad));
                }
            }
            grad *= Quad::new(self.keys.get(DECAY, t));
            if comptime!(self.form.has_probe()) {
                let probed_grad = self.operand(PROBED_GRAD, t, quad);
                grad = add_scaled(grad, self.keys.get(PROBE, t), probed_grad);
                if collect {
                    self.grads.add_dot(PROBE, t, before, probed_grad);
                }
            }
        }
        grad
    }

    /// Adds the state that entered the run, decayed to each token, to `history`.
    pub fn complete(&mut self, entered: Quad) {
        let mut decay = 1.0f32;
        #[unroll]
        for t in 0..RUN {
            decay *= self.keys.get(DECAY, t);
            self.history[t] = add_scaled(self.history[t], decay, entered);
        }
    }
}
