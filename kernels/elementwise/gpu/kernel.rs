//! The fused kernel. The loop over the program's nodes is unrolled at compile time. Indices count vectors.

use std::sync::Arc;

use cubecl::prelude::*;

use super::{
    buffers::{Buffers, Pending, Slot, replace},
    functions::{binary, unary},
    partition::{Partition, Reduction},
    token::Token,
};
use crate::elementwise::{Node, Place, Program};

#[derive(Debug, PartialEq, Eq, Hash)]
pub struct Config {
    pub program: Program,
    pub partition: Partition,
    /// The partitions in a cube.
    pub partitions: usize,
    /// Whether a sigmoid may be approximate.
    pub approximate: bool,
    pub inputs: Vec<Slot>,
    /// One slot for each store that is not a weight's gradient, and then one that all of those share.
    pub outputs: Vec<Slot>,
}

impl Config {
    /// The input and the place of each per-token load. In the program, these follow the uniform nodes.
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
    /// The tokens that a partition takes.
    run: usize,
    groups: usize,
    period: usize,
    /// The distance between two weights' partial sums.
    stride: usize,
}

/// Evaluates a node that is neither a load nor a sum. `values` has `repeats` vectors for each earlier node.
#[cube]
pub(super) fn compute<N: Size>(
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
    #[comptime] config: Arc<Config>,
) -> Sequence<Pending<N, W>> {
    let mut pending = Sequence::<Pending<N, W>>::new();
    #[unroll]
    for index in 0..comptime!(config.loads().len() * config.partition.repeats) {
        let (input, place) = comptime!(config.loads()[index / config.partition.repeats]);
        let mut column = *columns.index(comptime!(index % config.partition.repeats));
        if comptime!(place == Place::Group) {
            column /= comptime!(config.partition.vectors);
        }
        let at = token.row(place) * *pitches.index(input) + column;
        pending.push(inputs.request(comptime!(config.inputs[input]), at));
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
    #[comptime] config: Arc<Config>,
) {
    let partition = comptime!(config.partition);
    let repeats = comptime!(partition.repeats);
    let approximate = comptime!(config.approximate);
    let loads = comptime!(config.loads());
    let stores = comptime!(config.program.stores.len());
    let weights = comptime!(config.weights(stores));
    let follows_sequences = comptime!(config.program.follows_sequences());
    let own_partition = CUBE_POS * comptime!(config.partitions) + UNIT_POS as usize / partition.lanes;
    let run = own_partition / extent.groups;
    let width = extent.groups * partition.vectors;
    let zero = Vector::<f32, N>::new(0.0f32);

    // Every unit must reach the barriers, so spare lanes repeat the group's last vector, and spare rounds the
    // last token.
    let mut columns = Sequence::<usize>::new();
    let mut owns = Sequence::<bool>::new();
    #[unroll]
    for repeat in 0..repeats {
        let vector = UNIT_POS as usize % partition.lanes + repeat * partition.lanes;
        columns.push(
            own_partition % extent.groups * partition.vectors + vector.min(comptime!(partition.vectors - 1)),
        );
        owns.push(vector < partition.vectors);
    }
    let mut uniform = Sequence::<Vector<f32, N>>::new();
    #[unroll]
    for index in 0..comptime!(config.program.uniform) {
        let node = comptime!(config.program.nodes[index]);
        #[unroll]
        for repeat in 0..repeats {
            let value = match node {
                Node::Load(input, _) => {
                    let slot = comptime!(config.inputs[input]);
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
    let mut reduction = Reduction::new(comptime!(config.partitions * partition.lanes));

    let start = run * extent.run;
    let first = Token::new(start.min(extent.tokens - 1), extent.time, marks, follows_sequences);
    let pending = request(inputs, &pitches, &columns, &first, comptime!(config.clone()));
    for round in 0..extent.run {
        let is_due = start + round < extent.tokens;
        let token = Token::new((start + round).min(extent.tokens - 1), extent.time, marks, follows_sequences);
        // Usually the next token is prefetched while this one is computed. A program that also loads
        // neighbouring tokens has too few registers for that, and loads here.
        if follows_sequences {
            replace(&pending, &request(inputs, &pitches, &columns, &token, comptime!(config.clone())));
        }
        let mut values = uniform.clone();
        #[unroll]
        for index in 0..comptime!(loads.len() * repeats) {
            let (input, place) = comptime!(loads[index / repeats]);
            let value = pending.index(index).widened(comptime!(config.inputs[input]));
            values.push(select(token.meets(place), value, zero));
        }
        if comptime!(!follows_sequences) && round + 1 < extent.run && start + round + 1 < extent.tokens {
            let next = Token::new(start + round + 1, extent.time, marks, false);
            replace(&pending, &request(inputs, &pitches, &columns, &next, comptime!(config.clone())));
        }
        #[unroll]
        for index in comptime!(config.program.uniform + loads.len())..comptime!(config.program.nodes.len()) {
            let node = comptime!(config.program.nodes[index]);
            match node {
                Node::Sum(x) => {
                    let mut own = 0.0f32;
                    #[unroll]
                    for repeat in 0..repeats {
                        let terms = *values.index(comptime!(x * repeats + repeat));
                        own += select(*owns.index(repeat), terms.vector_sum(), 0.0f32);
                    }
                    let total = Vector::new(reduction.total(own, partition));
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
            let store = comptime!(config.program.stores[index]);
            let weight = comptime!(config.weights(index));
            #[unroll]
            for repeat in 0..repeats {
                let value = *values.index(comptime!(store.node * repeats + repeat));
                if comptime!(store.place == Place::Channel) {
                    sums[comptime!(weight * repeats + repeat)] += select(is_due, value, zero);
                } else if comptime!(store.place == Place::Group) {
                    if comptime!(repeat == 0) && is_due && (UNIT_POS as usize).is_multiple_of(partition.lanes)
                    {
                        let at = token.row(store.place) * extent.groups + own_partition % extent.groups;
                        outputs.write(comptime!(config.outputs[index - weight]), at, value);
                    }
                } else if is_due
                    && *owns.index(repeat)
                    && (token.meets(store.place) || comptime!(store.place == Place::Token))
                {
                    let at = token.row(store.place) * width + *columns.index(repeat);
                    outputs.write(comptime!(config.outputs[index - weight]), at, value);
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
                    comptime!(config.outputs[stores - weights]),
                    at,
                    sums[comptime!(weight * repeats + repeat)],
                );
            }
        }
    }
}
