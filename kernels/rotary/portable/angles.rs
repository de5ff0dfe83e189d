use burn::backend::TensorMetadata;
use burn_cubecl::tensor::CubeTensor;
use cubecl::prelude::*;

use crate::{
    common::{
        Kernel, Spec,
        gpu::{
            Launch,
            angle::{centred, wrapped},
            bounds::{Bounds, BoundsLaunch},
            cube::{empty, required, unpack},
            dense::{contiguous, zeros},
            items::{UNITS, item, unit_for_each},
        },
    },
    rotary::Angles,
};

/// The tokens whose loads a unit keeps in flight.
const BATCH: usize = 8;
/// A cube takes this many angles, and cuts their sequences into segments.
const COLUMNS: usize = 16;
const SEGMENTS: usize = UNITS / COLUMNS;

impl Angles {
    /// A launch with a unit for each angle of each segment, and where the sequences lie.
    fn walk(&self, beside: &CubeTensor) -> (Launch, BoundsLaunch, WalkLaunch) {
        let cubes = (self.sequences.count() * self.heads * self.turns).div_ceil(COLUMNS);
        let launch = Launch::new(beside, cubes, UNITS, UNITS * size_of::<f32>());
        let bounds = self.sequences.bind_bounds(&launch, beside);
        (launch, bounds, WalkLaunch::new(self.sequences.count(), self.heads, self.turns))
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
}

/// What one unit walks: a part of one sequence, in one angle. That of a spare unit is empty.
#[derive(CubeType)]
struct Segment {
    start: usize,
    end: usize,
    column: usize,
    /// Of the angle in a state.
    index: usize,
    exists: bool,
}

#[cube]
impl Walk {
    fn segment(&self, bounds: &Bounds) -> Segment {
        let (index, width) = (CUBE_POS * COLUMNS + UNIT_POS as usize % COLUMNS, self.heads * self.turns);
        let (sequence, exists) = ((index / width).min(self.sequences - 1), index < self.sequences * width);
        let first = bounds.start(sequence);
        let last = select(exists, bounds.end(sequence), first);
        let length = (last - first).div_ceil(SEGMENTS);
        let start = (first + UNIT_POS as usize / COLUMNS * length).min(last);
        Segment { start, end: (start + length).min(last), column: index % width, index, exists }
    }

    /// The angle after a segment, from the one before it.
    fn advanced(
        &self,
        segment: &Segment,
        rates: &[f32],
        steps: &[f32],
        angles: &mut [f32],
        before: f32,
        #[comptime] writes: bool,
    ) -> f32 {
        let (turn, head) = (segment.column % self.turns, segment.column / self.turns);
        let mut angle = before;
        let mut changes = Array::<f32>::new(BATCH);
        for first in range_stepped(segment.start, segment.end, BATCH) {
            #[unroll]
            for i in 0..BATCH {
                let token = (first + i).min(segment.end - 1);
                changes[i] = rates[token * self.turns + turn] * steps[token * self.heads + head];
            }
            #[unroll]
            for i in 0..BATCH {
                if first + i < segment.end {
                    angle = centred(angle + changes[i]);
                    if writes {
                        angles[(first + i) * self.heads * self.turns + segment.column] = wrapped(angle);
                    }
                }
            }
        }
        angle
    }

    /// `later` plus a segment's gradients, from its last token to its first.
    fn summed(
        &self,
        segment: &Segment,
        grads: &[f32],
        sums: &mut [f32],
        later: f32,
        has_grads: u32,
        #[comptime] writes: bool,
    ) -> f32 {
        let (length, width) = (segment.end - segment.start, self.heads * self.turns);
        let mut sum = later;
        let mut terms = Array::<f32>::new(BATCH);
        for done in range_stepped(0usize, length, BATCH) {
            #[unroll]
            for i in 0..BATCH {
                terms[i] = 0.0f32;
                if has_grads != 0 {
                    terms[i] = grads[(segment.end - (done + i + 1).min(length)) * width + segment.column];
                }
            }
            #[unroll]
            for i in 0..BATCH {
                if done + i < length {
                    sum += terms[i];
                    if writes {
                        sums[(segment.end - (done + i + 1)) * width + segment.column] = sum;
                    }
                }
            }
        }
        sum
    }
}

/// Each unit walks its segment twice: for its total, and then from the totals before it.
#[cube(launch_unchecked)]
fn advance(
    bounds: &Bounds,
    rates: &[f32],
    steps: &[f32],
    start: &[f32],
    angles: &mut [f32],
    end: &mut [f32],
    walk: &Walk,
    has_start: u32,
) {
    let (segment, unit) = (walk.segment(bounds), UNIT_POS as usize);
    let mut totals = Shared::<[f32]>::new_slice(UNITS);
    totals[unit] = walk.advanced(&segment, rates, steps, angles, 0.0f32, false);
    sync_cube();
    if segment.exists {
        let mut angle = 0.0f32;
        if has_start != 0 {
            angle = start[segment.index];
        }
        let last = bounds.end(segment.index / (walk.heads * walk.turns));
        if segment.start < last {
            for earlier in 0..unit / COLUMNS {
                angle = centred(angle + totals[earlier * COLUMNS + unit % COLUMNS]);
            }
        }
        angle = walk.advanced(&segment, rates, steps, angles, angle, true);
        // The state is the last token's angle, bit for bit, or the start of a sequence without any.
        if segment.end == last && (segment.start < last || unit < COLUMNS) {
            end[segment.index] = select(segment.start < last, wrapped(angle), angle);
        }
    }
}

/// The gradient of each token's change is the sum of those of its own angle and of all later ones.
#[cube(launch_unchecked)]
fn sum_later(
    bounds: &Bounds,
    angle_grads: &[f32],
    end_grad: &[f32],
    sums: &mut [f32],
    start_grad: &mut [f32],
    walk: &Walk,
    has_angle_grads: u32,
    has_end_grad: u32,
) {
    let (segment, unit) = (walk.segment(bounds), UNIT_POS as usize);
    let mut totals = Shared::<[f32]>::new_slice(UNITS);
    totals[unit] = walk.summed(&segment, angle_grads, sums, 0.0f32, has_angle_grads, false);
    sync_cube();
    if segment.exists {
        let mut sum = 0.0f32;
        if has_end_grad != 0 {
            sum = end_grad[segment.index];
        }
        for later in unit / COLUMNS + 1..SEGMENTS {
            sum += totals[later * COLUMNS + unit % COLUMNS];
        }
        sum = walk.summed(&segment, angle_grads, sums, sum, has_angle_grads, true);
        if unit < COLUMNS {
            start_grad[segment.index] = sum;
        }
    }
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
