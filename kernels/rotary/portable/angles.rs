use std::f32::consts::TAU;

use burn::backend::TensorMetadata;
use burn_cubecl::tensor::CubeTensor;
use cubecl::prelude::*;

use crate::{
    common::{
        Kernel, Sequences, Spec,
        gpu::{
            Launch,
            cube::{empty, required, unpack},
            dense::{contiguous, zeros},
            items::{item, unit_for_each},
        },
    },
    rotary::Angles,
};

/// The tokens whose loads a unit keeps in flight.
const BATCH: usize = 8;

impl Angles {
    /// A launch with a unit for each angle of each sequence, and where the sequences lie.
    fn walk(&self, beside: &CubeTensor) -> (Launch, BufferArg, WalkLaunch) {
        let bounds =
            |own: &Sequences| own.spans().flat_map(|span| [span.start as u32, span.end as u32]).collect();
        let table = self.sequences.table(beside, ("bounds", Vec::new()), bounds);
        let launch = unit_for_each(beside, self.sequences.count() * self.heads * self.turns);
        let bounds = launch.bind_optional(table.as_ref());
        let row_tokens = if table.is_some() { 0 } else { self.sequences.time };
        (launch, bounds, WalkLaunch::new(self.sequences.count(), self.heads, self.turns, row_tokens))
    }

    /// A number for each angle of each token, which is 0 at padding.
    fn per_token(&self, beside: &CubeTensor) -> CubeTensor {
        let [spec, _] = self.results();
        if self.sequences.has_padding() { zeros(beside, &spec) } else { empty(beside, &spec) }
    }
}

impl Kernel<CubeTensor> for Angles {
    fn saved(&self) -> Vec<Spec> {
        Vec::new()
    }

    fn forward(&self, inputs: Vec<Option<CubeTensor>>, _: bool) -> Vec<CubeTensor> {
        let [rates, steps, start] = unpack(inputs).map(|input| input.map(contiguous));
        let [rates, steps] = [rates, steps].map(required);
        let (angles, end) = (self.per_token(&rates), empty(&rates, &self.results()[1]));
        let (launch, bounds, walk) = self.walk(&rates);
        // SAFETY: the tensors are contiguous and have the problem's shapes, and every span lies among the tokens.
        unsafe {
            advance::launch_unchecked(
                &launch.client,
                launch.grid(),
                launch.dim(),
                bounds,
                launch.bind(&rates),
                launch.bind(&steps),
                launch.bind_optional(start.as_ref()),
                launch.bind(&angles),
                launch.bind(&end),
                walk,
                start.is_some().into(),
            );
        }
        vec![angles, end]
    }

    fn backward(
        &self,
        inputs: Vec<Option<CubeTensor>>,
        _: Vec<CubeTensor>,
        output_grads: Vec<Option<CubeTensor>>,
        _: &[bool],
    ) -> Vec<Option<CubeTensor>> {
        let [rates, steps, _] = unpack(inputs);
        let [rates, steps] = [rates, steps].map(required).map(contiguous);
        let [angle_grads, end_grad] = unpack(output_grads).map(|grad| grad.map(contiguous));
        let (sums, start_grad) = (self.per_token(&rates), empty(&rates, &self.results()[1]));
        let [rate_grads, step_grads] =
            [&rates, &steps].map(|input| empty(input, &Spec::new(input.shape(), input.dtype)));
        let (launch, bounds, walk) = self.walk(&rates);
        // SAFETY: as in `forward`. An absent gradient is not read.
        unsafe {
            sum_later::launch_unchecked(
                &launch.client,
                launch.grid(),
                launch.dim(),
                bounds,
                launch.bind_optional(angle_grads.as_ref()),
                launch.bind_optional(end_grad.as_ref()),
                launch.bind(&sums),
                launch.bind(&start_grad),
                walk,
                angle_grads.is_some().into(),
                end_grad.is_some().into(),
            );
            let launch = unit_for_each(&rates, self.sequences.tokens() * (self.turns + self.heads));
            factor_grads::launch_unchecked(
                &launch.client,
                launch.grid(),
                launch.dim(),
                launch.bind(&sums),
                launch.bind(&rates),
                launch.bind(&steps),
                launch.bind(&rate_grads),
                launch.bind(&step_grads),
                self.sequences.tokens(),
                self.heads,
                self.turns,
            );
        }
        vec![Some(rate_grads), Some(step_grads), Some(start_grad)]
    }
}

#[derive(CubeLaunch, CubeType)]
struct Walk {
    sequences: usize,
    heads: usize,
    turns: usize,
    /// If each row is a sequence. Otherwise it is 0, and a table has each one's first token and its end.
    row_tokens: usize,
}

#[cube]
impl Walk {
    /// The first token of a sequence for a `side` of 0, and its end for 1.
    fn bound(&self, bounds: &[u32], sequence: usize, side: usize) -> usize {
        let mut token = (sequence + side) * self.row_tokens;
        if self.row_tokens == 0 {
            token = bounds[2 * sequence + side] as usize;
        }
        token
    }
}

#[cube(launch_unchecked)]
fn advance(
    bounds: &[u32],
    rates: &[f32],
    steps: &[f32],
    start: &[f32],
    angles: &mut [f32],
    end: &mut [f32],
    walk: &Walk,
    has_start: u32,
) {
    let (index, width) = (item(), walk.heads * walk.turns);
    if index >= walk.sequences * width {
        terminate!();
    }
    let (sequence, column) = (index / width, index % width);
    let last = walk.bound(bounds, sequence, 1usize);
    let mut angle = 0.0f32;
    if has_start != 0 {
        angle = start[index];
    }
    let mut changes = Array::<f32>::new(BATCH);
    for first in range_stepped(walk.bound(bounds, sequence, 0usize), last, BATCH) {
        #[unroll]
        for i in 0..BATCH {
            let token = (first + i).min(last - 1);
            changes[i] = rates[token * walk.turns + column % walk.turns]
                * steps[token * walk.heads + column / walk.turns];
        }
        #[unroll]
        for i in 0..BATCH {
            if first + i < last {
                angle += changes[i];
                angle -= (angle / TAU).floor() * TAU;
                angle = select(angle < 0.0f32, 0.0f32, angle);
                angle = select(angle >= TAU, 0.0f32, angle);
                angles[(first + i) * width + column] = angle;
            }
        }
    }
    end[index] = angle;
}

/// The gradient of each token's change is the sum of those of its own angle and of all later ones.
#[cube(launch_unchecked)]
fn sum_later(
    bounds: &[u32],
    angle_grads: &[f32],
    end_grad: &[f32],
    sums: &mut [f32],
    start_grad: &mut [f32],
    walk: &Walk,
    has_angle_grads: u32,
    has_end_grad: u32,
) {
    let (index, width) = (item(), walk.heads * walk.turns);
    if index >= walk.sequences * width {
        terminate!();
    }
    let (sequence, column) = (index / width, index % width);
    let last = walk.bound(bounds, sequence, 1usize);
    let length = last - walk.bound(bounds, sequence, 0usize);
    let mut sum = 0.0f32;
    if has_end_grad != 0 {
        sum = end_grad[index];
    }
    let mut terms = Array::<f32>::new(BATCH);
    for done in range_stepped(0usize, length, BATCH) {
        #[unroll]
        for i in 0..BATCH {
            terms[i] = 0.0f32;
            if has_angle_grads != 0 {
                terms[i] = angle_grads[(last - (done + i + 1).min(length)) * width + column];
            }
        }
        #[unroll]
        for i in 0..BATCH {
            if done + i < length {
                sum += terms[i];
                sums[(last - (done + i + 1)) * width + column] = sum;
            }
        }
    }
    start_grad[index] = sum;
}

/// A token has a unit for each of its rates, and then one for each of its steps.
#[cube(launch_unchecked)]
fn factor_grads(
    sums: &[f32],
    rates: &[f32],
    steps: &[f32],
    rate_grads: &mut [f32],
    step_grads: &mut [f32],
    tokens: usize,
    heads: usize,
    turns: usize,
) {
    let (token, own) = (item() / (turns + heads), item() % (turns + heads));
    if token >= tokens {
        terminate!();
    }
    let mut total = 0.0f32;
    if own < turns {
        for head in 0..heads {
            total += sums[(token * heads + head) * turns + own] * steps[token * heads + head];
        }
        rate_grads[token * turns + own] = total;
    } else {
        let head = token * heads + own - turns;
        for turn in 0..turns {
            total += sums[head * turns + turn] * rates[token * turns + turn];
        }
        step_grads[head] = total;
    }
}
