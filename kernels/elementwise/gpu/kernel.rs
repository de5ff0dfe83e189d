//! The kernel, which is unrolled over a program's nodes as it is compiled. Indices count vectors.

use std::sync::Arc;

use cubecl::prelude::*;

use super::{
    buffers::{Buffers, Pending, Slot, replace},
    functions::{binary, unary},
    team::{Exchange, Team},
    token::Token,
};
use crate::kernels::formula::{Node, Place, Program};

#[derive(Debug, PartialEq, Eq, Hash)]
pub struct Blueprint {
    pub program: Program,
    pub team: Team,
    /// In a cube.
    pub teams: usize,
    /// Whether a sigmoid may be approximate.
    pub approximate: bool,
    pub inputs: Vec<Slot>,
    /// For each store but the weights' gradients, and then the one buffer of those.
    pub outputs: Vec<Slot>,
}

impl Blueprint {
    /// The input and the place of each load of tokens. These follow the uniform nodes.
    fn loads(&self) -> Vec<(usize, Place)> {
        let load =
            |node: &Node| if let Node::Load(input, place) = *node { Some((input, place)) } else { None };
        self.program.nodes[self.program.uniform..].iter().map_while(load).collect()
    }

    /// How many of the first `stores` are the gradients of weights.
    fn weights(&self, stores: usize) -> usize {
        self.program.stores[..stores].iter().filter(|store| store.place == Place::Channel).count()
    }
}

#[derive(CubeLaunch, CubeType)]
pub struct Extent {
    tokens: usize,
    time: usize,
    /// The tokens that a team takes.
    run: usize,
    groups: usize,
    period: usize,
    /// From one weight's sums to the next's.
    stride: usize,
}

/// A node that needs neither memory nor other lanes. `values` has each earlier node's `repeats` vectors.
#[cube]
fn compute<N: Size>(
    #[comptime] node: Node,
    values: &Sequence<Vector<f32, N>>,
    #[comptime] repeat: usize,
    #[comptime] repeats: usize,
    #[comptime] approximate: bool,
) -> Vector<f32, N> {
    match node {
        Node::Unary(function, x) => {
            unary(function, *values.index(comptime!(x * repeats + repeat)), approximate)
        }
        Node::Binary(function, left, right) => binary(
            function,
            *values.index(comptime!(left * repeats + repeat)),
            *values.index(comptime!(right * repeats + repeat)),
        ),
        _ => Vector::new(comptime!(match node {
            // WGSL has no infinite literal.
            Node::Constant(bits) => (f64::from_bits(bits) as f32).clamp(f32::MIN, f32::MAX),
            _ => unreachable!("the kernel does loads and sums itself"),
        })),
    }
}

/// Starts each of the program's loads for a token, in each of the unit's columns.
#[cube]
fn request<N: Size, W: Size>(
    inputs: &Buffers<N, W>,
    pitches: &Sequence<usize>,
    columns: &Sequence<usize>,
    token: &Token,
    #[comptime] plan: Arc<Blueprint>,
) -> Sequence<Pending<N, W>> {
    let mut pending = Sequence::<Pending<N, W>>::new();
    #[unroll]
    for index in 0..comptime!(plan.loads().len() * plan.team.repeats) {
        let (input, place) = comptime!(plan.loads()[index / plan.team.repeats]);
        let at =
            token.row(place) * *pitches.index(input) + *columns.index(comptime!(index % plan.team.repeats));
        pending.push(inputs.request(comptime!(plan.inputs[input]), at));
    }
    pending
}

#[cube(launch_unchecked)]
pub fn formula<N: Size, W: Size>(
    inputs: &Buffers<N, W>,
    pitches: Sequence<usize>,
    outputs: &mut Buffers<N, W>,
    marks: &ComptimeOption<Box<[u32]>>,
    extent: &Extent,
    #[comptime] plan: Arc<Blueprint>,
) {
    let team = comptime!(plan.team);
    let repeats = comptime!(team.repeats);
    let approximate = comptime!(plan.approximate);
    let loads = comptime!(plan.loads());
    let stores = comptime!(plan.program.stores.len());
    let weights = comptime!(plan.weights(stores));
    let follows_sequences = comptime!(plan.program.follows_sequences());
    let own_team = CUBE_POS * comptime!(plan.teams) + UNIT_POS as usize / team.lanes;
    let run = own_team / extent.groups;
    let width = extent.groups * team.vectors;
    let zero = Vector::<f32, N>::new(0.0f32);

    // Spare lanes shadow the group's last vector, and spare rounds the last token: all must reach the barriers.
    let mut columns = Sequence::<usize>::new();
    let mut owns = Sequence::<bool>::new();
    #[unroll]
    for repeat in 0..repeats {
        let vector = UNIT_POS as usize % team.lanes + repeat * team.lanes;
        columns.push(own_team % extent.groups * team.vectors + vector.min(comptime!(team.vectors - 1)));
        owns.push(vector < team.vectors);
    }
    let mut uniform = Sequence::<Vector<f32, N>>::new();
    #[unroll]
    for index in 0..comptime!(plan.program.uniform) {
        let node = comptime!(plan.program.nodes[index]);
        #[unroll]
        for repeat in 0..repeats {
            let value = match node {
                Node::Load(input, _) => {
                    let slot = comptime!(plan.inputs[input]);
                    inputs.request(slot, *columns.index(repeat) % extent.period).widened(slot)
                }
                _ => compute(node, &uniform, repeat, repeats, approximate),
            };
            uniform.push(value);
        }
    }
    let mut sums = Array::<Vector<f32, N>>::new(comptime!((weights * repeats).max(1)));
    #[unroll]
    for index in 0..comptime!(weights * repeats) {
        sums[index] = zero;
    }
    let mut exchange = Exchange::new(comptime!(plan.teams * team.lanes));

    let start = run * extent.run;
    let first = Token::new(start.min(extent.tokens - 1), extent.time, marks, follows_sequences);
    let pending = request(inputs, &pitches, &columns, &first, comptime!(plan.clone()));
    for round in 0..extent.run {
        let is_due = start + round < extent.tokens;
        let token = Token::new((start + round).min(extent.tokens - 1), extent.time, marks, follows_sequences);
        // Each token's loads are in flight while the one before is computed. Beside those of its
        // neighbours, they would take too many registers.
        if follows_sequences {
            replace(&pending, &request(inputs, &pitches, &columns, &token, comptime!(plan.clone())));
        }
        let mut values = uniform.clone();
        #[unroll]
        for index in 0..comptime!(loads.len() * repeats) {
            let (input, place) = comptime!(loads[index / repeats]);
            let value = pending.index(index).widened(comptime!(plan.inputs[input]));
            values.push(select(token.meets(place), value, zero));
        }
        if comptime!(!follows_sequences) && round + 1 < extent.run && start + round + 1 < extent.tokens {
            let next = Token::new(start + round + 1, extent.time, marks, false);
            replace(&pending, &request(inputs, &pitches, &columns, &next, comptime!(plan.clone())));
        }
        #[unroll]
        for index in comptime!(plan.program.uniform + loads.len())..comptime!(plan.program.nodes.len()) {
            let node = comptime!(plan.program.nodes[index]);
            match node {
                Node::Sum(x) => {
                    let mut own = 0.0f32;
                    #[unroll]
                    for repeat in 0..repeats {
                        let terms = *values.index(comptime!(x * repeats + repeat));
                        own += select(*owns.index(repeat), terms.vector_sum(), 0.0f32);
                    }
                    let total = Vector::new(exchange.total(own, team));
                    #[unroll]
                    for _ in 0..repeats {
                        values.push(total);
                    }
                }
                _ =>
                {
                    #[unroll]
                    for repeat in 0..repeats {
                        let value = compute(node, &values, repeat, repeats, approximate);
                        values.push(value);
                    }
                }
            }
        }
        #[unroll]
        for index in 0..stores {
            let store = comptime!(plan.program.stores[index]);
            let weight = comptime!(plan.weights(index));
            #[unroll]
            for repeat in 0..repeats {
                let value = *values.index(comptime!(store.node * repeats + repeat));
                if comptime!(store.place == Place::Channel) {
                    sums[comptime!(weight * repeats + repeat)] += select(is_due, value, zero);
                } else if is_due
                    && *owns.index(repeat)
                    && (token.meets(store.place) || comptime!(store.place == Place::Token))
                {
                    let at = token.row(store.place) * width + *columns.index(repeat);
                    outputs.write(comptime!(plan.outputs[index - weight]), at, value);
                }
            }
        }
    }

    #[unroll]
    for repeat in 0..repeats {
        if start < extent.tokens && *owns.index(repeat) {
            let column = *columns.index(repeat);
            let row = run * (width / extent.period) + column / extent.period;
            #[unroll]
            for weight in 0..weights {
                let at = (row * weights + weight) * extent.stride + column % extent.period;
                outputs.write(
                    comptime!(plan.outputs[stores - weights]),
                    at,
                    sums[comptime!(weight * repeats + repeat)],
                );
            }
        }
    }
}
