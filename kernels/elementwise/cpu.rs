//! Interprets a formula a few tokens at a time, so that every value in between stays in the cache.

use std::{
    iter::zip,
    marker::PhantomData,
    mem::{MaybeUninit, take},
    ops::Range,
    sync::Arc,
};

use burn::{
    backend::{TensorMetadata, flex::FlexTensor},
    tensor::DType,
};
use rayon::prelude::*;

use super::{Binary, FusedKernel, Layout, Mark, Node, Place, Program, Runner, Unary};
use crate::common::{
    Kernel,
    cpu::{
        float::{Float, add_scaled, dot, sigmoid, vectorised},
        memory::{room_for, zeros},
        tensor::{Rows, finish, sum_rows},
    },
};

/// The numbers that each step handles at once, or one token's if those are more.
const TILE: usize = 512;
/// The tasks that a small tensor is cut into, and the fewest and the most tiles in a task. They do not follow
/// the threads, since they set the order of the weights' sums.
const TASKS: usize = 8;
const TASK_TILES: [usize; 2] = [16, 64];

/// The program as a kernel that computes in `wide_dtype`. It is not generic, so that this crate, which is the
/// more optimised, compiles the loops.
pub fn kernel(
    layout: &Layout,
    program: &Program,
    dtypes: Vec<DType>,
    wide_dtype: DType,
) -> Arc<dyn Kernel<FlexTensor>> {
    match wide_dtype {
        DType::F64 => Arc::new(FusedKernel::new(layout, program, dtypes, Interpreter::<f64>::default())),
        _ => Arc::new(FusedKernel::new(layout, program, dtypes, Interpreter::<f32>::default())),
    }
}

#[derive(Debug, Default)]
struct Interpreter<F>(PhantomData<F>);

/// What all tasks read.
struct Job<'a, F> {
    layout: &'a Layout,
    program: &'a Program,
    /// Each with the length of its second axis.
    inputs: &'a [(Rows<F>, usize)],
    /// The elements of each input whose rows lie end to end.
    dense_inputs: Vec<Option<&'a [F]>>,
    marks: Option<Vec<Mark>>,
    /// The buffer that holds each node.
    slots: Vec<usize>,
    tile_tokens: usize,
    ones: Vec<F>,
}

/// Where a node's values for the current tile are.
#[derive(Clone)]
struct Slot<'a, F> {
    buffer: Vec<F>,
    /// If set, a part of an input stands in for the buffer.
    input: Option<&'a [F]>,
}

impl<F> Slot<'_, F> {
    #[inline(always)]
    fn values(&self) -> &[F] {
        self.input.unwrap_or(&self.buffer)
    }
}

/// A task's part of one result.
enum Part<'a, F> {
    Tokens(&'a mut [MaybeUninit<F>]),
    /// Each with its sequence.
    Edges(Vec<(usize, Vec<F>)>),
    /// For each place in a tile.
    Sums(Vec<F>),
}

impl<F: Float> Runner<FlexTensor> for Interpreter<F> {
    fn run(
        &self,
        layout: &Layout,
        program: &Program,
        inputs: Vec<FlexTensor>,
        _: &FlexTensor,
    ) -> Vec<FlexTensor> {
        let channels = layout.channels;
        let rows = |input: &FlexTensor| match input.shape()[..] {
            [_, time, width] => (Rows::new(Some(input), width), time),
            _ => (Rows::new(Some(input), layout.period), 1),
        };
        let inputs: Vec<_> = inputs.iter().map(rows).collect();
        let (job, tokens) = (Job::<F>::new(layout, program, &inputs), layout.sequences.tokens());
        let task_tiles = tokens.div_ceil(TASKS * job.tile_tokens).clamp(TASK_TILES[0], TASK_TILES[1]);
        let task_tokens = task_tiles * job.tile_tokens;
        let specs: Vec<_> =
            program.stores.iter().map(|store| layout.spec(store.place, store.dtype)).collect();
        let mut results: Vec<Vec<F>> = specs.iter().map(|spec| room_for(spec.elements())).collect();

        let mut tasks: Vec<Vec<_>> = (0..tokens.div_ceil(task_tokens)).map(|_| Vec::new()).collect();
        let mut gathered = Vec::new();
        for (index, (store, result)) in zip(&program.stores, &mut results).enumerate() {
            if store.place.fills_tokens() {
                let width = specs[index].shape[2];
                let rows = &mut result.spare_capacity_mut()[..tokens * width];
                let parts = rows.chunks_mut(task_tokens * width).map(Part::Tokens);
                zip(&mut tasks, parts).for_each(|(task, part)| task.push(part));
                continue;
            }
            *result = zeros(specs[index].elements());
            gathered.push((index, result));
            tasks.iter_mut().for_each(|task| {
                task.push(match store.place {
                    Place::Channel => Part::Sums(zeros(job.tile_tokens * channels)),
                    _ => Part::Edges(Vec::new()),
                })
            });
        }
        tasks.par_iter_mut().enumerate().for_each(|(task, parts)| {
            vectorised(
                #[inline(always)]
                || job.run(task * task_tokens..tokens.min((task + 1) * task_tokens), parts),
            )
        });
        for (index, result) in gathered {
            let mut sums = Vec::new();
            for task in &tasks {
                match &task[index] {
                    Part::Tokens(_) => {}
                    Part::Sums(part) => sums.extend_from_slice(part),
                    Part::Edges(rows) => rows.iter().for_each(|(sequence, row)| {
                        result[sequence * channels..][..channels].copy_from_slice(row)
                    }),
                }
            }
            if !sums.is_empty() {
                *result = sum_rows(&sums, layout.period);
            }
        }
        for ((store, spec), result) in zip(zip(&program.stores, &specs), &mut results) {
            if store.place.fills_tokens() {
                // SAFETY: the tasks' tiles cover all tokens, and each tile writes all of its rows.
                unsafe { result.set_len(spec.elements()) };
            }
        }
        zip(results, &specs).map(|(values, spec)| finish(values, spec)).collect()
    }
}

impl<'a, F: Float> Job<'a, F> {
    fn new(layout: &'a Layout, program: &'a Program, inputs: &'a [(Rows<F>, usize)]) -> Self {
        Self {
            layout,
            program,
            inputs,
            dense_inputs: inputs.iter().map(|(rows, _)| rows.dense()).collect(),
            marks: program.follows_sequences().then(|| Mark::of_each_token(&layout.sequences)),
            slots: share_slots(program),
            tile_tokens: (TILE / layout.channels).max(1),
            ones: vec![F::one(); layout.group],
        }
    }

    #[inline(always)]
    fn run(&self, tokens: Range<usize>, parts: &mut [Part<F>]) {
        let (channels, count) = (self.layout.channels, self.slots.iter().max().map_or(0, |last| last + 1));
        let mut slots =
            vec![Slot { buffer: vec![F::zero(); self.tile_tokens * channels], input: None }; count];
        for first in tokens.clone().step_by(self.tile_tokens) {
            let tile = first..tokens.end.min(first + self.tile_tokens);
            let length = tile.len() * channels;
            let known = if first == tokens.start { 0 } else { self.program.uniform };
            for (&node, &slot) in zip(&self.program.nodes, &self.slots).skip(known) {
                slots[slot].input = self.in_place(node, &tile);
                if slots[slot].input.is_none() {
                    let mut result = take(&mut slots[slot].buffer);
                    self.step(node, first, &slots, &mut result[..length]);
                    slots[slot].buffer = result;
                }
            }
            for (store, part) in zip(&self.program.stores, &mut *parts) {
                let values = &slots[self.slots[store.node]].values()[..length];
                match part {
                    Part::Tokens(rows) if store.place == Place::Group => {
                        let group = self.layout.group;
                        let rows = &mut rows[(first - tokens.start) * channels / group..];
                        for (result, &value) in zip(rows, values.iter().step_by(group)) {
                            result.write(value);
                        }
                    }
                    Part::Tokens(rows) => {
                        rows[(first - tokens.start) * channels..][..length].write_copy_of_slice(values);
                    }
                    Part::Sums(sums) => add_scaled(sums, F::one(), values),
                    Part::Edges(rows) => rows.extend(
                        zip(tile.clone(), values.chunks_exact(channels))
                            .filter_map(|(token, row)| Some((self.row(token, store.place)?, row.to_vec()))),
                    ),
                }
            }
        }
    }

    /// What a load gives for these tokens, if an input holds just that.
    #[inline(always)]
    fn in_place(&self, node: Node, tokens: &Range<usize>) -> Option<&'a [F]> {
        let Node::Load(input, place @ (Place::Token | Place::Previous | Place::Next)) = node else {
            return None;
        };
        let (first, channels) = (self.row(tokens.start, place)?, self.layout.channels);
        let has_every_row =
            self.marks.is_none() || tokens.clone().all(|token| self.row(token, place).is_some());
        Some(
            &self.dense_inputs[input].filter(|_| has_every_row)?[first * channels..]
                [..tokens.len() * channels],
        )
    }

    #[inline(always)]
    fn row(&self, token: usize, place: Place) -> Option<usize> {
        self.marks.as_ref().map_or(Mark(Mark::IN_SEQUENCE), |marks| marks[token]).row(token, place)
    }

    #[inline(always)]
    fn step(&self, node: Node, first_token: usize, slots: &[Slot<F>], result: &mut [F]) {
        let value = |node: usize| slots[self.slots[node]].values();
        match node {
            Node::Constant(bits) => result.fill(F::of(f64::from_bits(bits))),
            Node::Load(input, Place::Channel) => {
                let weights = self.inputs[input].0.along(0, [0; 3]).row(0);
                result.chunks_exact_mut(weights.len()).for_each(|part| part.copy_from_slice(weights));
            }
            Node::Load(input, Place::Group) => {
                let ((rows, time), group) = (&self.inputs[input], self.layout.group);
                for (token, part) in zip(first_token.., result.chunks_exact_mut(self.layout.channels)) {
                    let row = self
                        .row(token, Place::Group)
                        .map(|row| rows.along(1, [row / time, 0, 0]).row(row % time));
                    for (index, channels) in part.chunks_exact_mut(group).enumerate() {
                        channels.fill(row.map_or(F::zero(), |row| row[index]));
                    }
                }
            }
            Node::Load(input, place) => {
                let ((rows, time), channels) = (&self.inputs[input], self.layout.channels);
                for (token, part) in zip(first_token.., result.chunks_exact_mut(channels)) {
                    match (self.row(token, place), self.dense_inputs[input]) {
                        (Some(row), Some(dense)) => {
                            part.copy_from_slice(&dense[row * channels..][..channels])
                        }
                        (Some(row), None) => {
                            part.copy_from_slice(rows.along(1, [row / time, 0, 0]).row(row % time))
                        }
                        (None, _) => part.fill(F::zero()),
                    }
                }
            }
            Node::Sum(x) => {
                let group = self.layout.group;
                for (sums, terms) in zip(result.chunks_exact_mut(group), value(x).chunks_exact(group)) {
                    sums.fill(dot(terms, &self.ones));
                }
            }
            Node::Unary(function, x) => unary(function, value(x), result),
            Node::Binary(function, left, right) => binary(function, value(left), value(right), result),
        }
    }
}

/// Gives each node a buffer, which a later node takes over once nothing reads it any more.
fn share_slots(program: &Program) -> Vec<usize> {
    let mut last_reader = vec![0; program.nodes.len()];
    for (index, node) in program.nodes.iter().enumerate() {
        node.operands().for_each(|operand| last_reader[operand] = index);
    }
    let kept = (0..program.uniform).chain(program.stores.iter().map(|store| store.node));
    kept.for_each(|node| last_reader[node] = usize::MAX);

    let (mut slots, mut holders) = (Vec::new(), Vec::<usize>::new());
    for index in 0..program.nodes.len() {
        let slot = holders.iter().position(|&holder| last_reader[holder] < index).unwrap_or(holders.len());
        holders.resize(holders.len().max(slot + 1), index);
        holders[slot] = index;
        slots.push(slot);
    }
    slots
}

/// Fills `result` with an expression of its neighbours in the other slices. The loop is written out
/// in place, so that it gets the caller's vector instructions.
macro_rules! fill {
    ($result:expr, $items:pat in $slices:expr => $value:expr) => {
        for (result, $items) in zip($result, $slices) {
            *result = $value;
        }
    };
}

#[inline(always)]
fn unary<F: Float>(function: Unary, xs: &[F], result: &mut [F]) {
    match function {
        Unary::Exp => fill!(result, &x in xs => x.exp_flushed()),
        Unary::Sigmoid => fill!(result, &x in xs => sigmoid(x).flushed()),
        Unary::Tanh => fill!(result, &x in xs => tanh(x)),
        Unary::Sin => fill!(result, &x in xs => x.sin()),
        Unary::Cos => fill!(result, &x in xs => x.cos()),
        Unary::Softplus => fill!(result, &x in xs => x.max(F::zero()) + (-x.abs()).exp_flushed().ln_1p()),
        Unary::SquaredRelu => fill!(result, &x in xs => if x < F::zero() { F::zero() } else { x * x }),
        Unary::Root => fill!(result, &x in xs => x.sqrt()),
        Unary::InverseRoot => fill!(result, &x in xs => x.sqrt().recip()),
    }
}

#[inline(always)]
fn binary<F: Float>(function: Binary, left: &[F], right: &[F], result: &mut [F]) {
    let pairs = zip(left, right);
    match function {
        Binary::Add => fill!(result, (&a, &b) in pairs => a + b),
        Binary::Subtract => fill!(result, (&a, &b) in pairs => a - b),
        Binary::Multiply => fill!(result, (&a, &b) in pairs => a * b),
        Binary::Max => fill!(result, (&a, &b) in pairs => if a < b { b } else { a }),
        Binary::Less => fill!(result, (&a, &b) in pairs => if a < b { F::one() } else { F::zero() }),
    }
}

/// Near zero, where the sigmoid's form cancels, this is a series that is right to one part in 1e12.
#[inline(always)]
fn tanh<F: Float>(x: F) -> F {
    let mut series = F::zero();
    for factor in [62.0 / 2835.0, -17.0 / 315.0, 2.0 / 15.0, -1.0 / 3.0, 1.0] {
        series = series * (x * x) + F::of(factor);
    }
    if x.abs() < F::of(0.1) { x * series } else { F::of(2.0) * sigmoid(x + x) - F::one() }
}
