//! A product on Hopper whose result passes through a program before it is stored.

use std::sync::Arc;

use cubecl::prelude::*;

use super::kernel::compute;
use crate::{
    common::tile::{
        CLUSTER_CUBES, Engine, Format, Launch, MOST_BLOCKS, Octet, Packed, SIDE, WideShape, warp, widened,
    },
    elementwise::{Node, Program},
    matmul::hopper::{
        kernel::{Part, Worker},
        tasks::Tasks,
    },
};

/// Where a program's input comes from.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Input {
    /// The product with this weight, rounded as if it had been stored.
    Product(usize),
    /// This tensor of the result's shape.
    Operand(usize),
}

#[derive(Debug, PartialEq, Eq, Hash)]
pub struct Epilogue {
    /// It has no sums, and loads and stores only tokens in bf16.
    pub program: Program,
    pub inputs: Vec<Input>,
    /// The weights, one or two, that lie side by side in the right operand.
    pub products: u32,
    pub right_transposed: bool,
}

/// Every task is [`MOST_BLOCKS`] wide, and its blocks take turns among the weights. `weight_blocks` is the
/// distance from one weight to the next. There are operands only beside a single weight.
#[cube(launch_unchecked, cluster_dim = CubeDim::new_1d(CLUSTER_CUBES))]
#[allow(clippy::too_many_arguments)]
pub fn project(
    launch: Launch,
    cluster_cubes: u32,
    tasks: Tasks,
    x: Sequence<Part>,
    weights: Sequence<Part>,
    weight_blocks: u32,
    operands: Sequence<Part>,
    targets: &mut Sequence<Part>,
    #[comptime] epilogue: Arc<Epilogue>,
) {
    let (products, stores) = comptime![(epilogue.products, epilogue.program.stores.len())];
    let has_operands = comptime![epilogue.inputs.iter().any(|input| matches!(input, Input::Operand(_)))];
    let shape = comptime![WideShape {
        left_transposed: false,
        right_transposed: epilogue.right_transposed,
        format: Format::Bf16
    }];
    let worker = Worker::open(launch, cluster_cubes, comptime![Format::Bf16]);
    for index in range_stepped(worker.cluster, tasks.count, worker.clusters) {
        let task = tasks.task(index);
        let turn = task.first_column + warp();
        let first =
            worker.begin(&task, turn % products * weight_blocks + turn / products, &x, &weights, shape);
        let end = first + task.steps;
        if has_operands {
            worker.fetch_operands(&task, &operands);
        }
        if worker.multiplies() {
            worker.multiply(first, end, MOST_BLOCKS, shape);
            #[unroll]
            for block in 0..comptime![MOST_BLOCKS / products] {
                let mut rounded = Sequence::<Packed>::new();
                #[unroll]
                for product in 0..products {
                    rounded.push(worker.sum.block(comptime![block * products + product]).operand());
                }
                if has_operands {
                    worker.pipeline.await_full(end + block);
                }
                let results =
                    evaluate(&worker, &rounded, &operands, end + block, comptime![epilogue.clone()]);
                if has_operands {
                    worker.pipeline.release(end + block);
                }
                #[unroll]
                for store in 0..stores {
                    worker.send(
                        &task,
                        results.index(store),
                        &targets.index(store).source,
                        (task.first_column / products + block) * SIDE,
                        comptime![block * stores as u32 + store as u32],
                    );
                }
            }
        }
    }
    worker.close();
}

/// A tile of each store. Sixteen columns at a time leave the registers to the sums that still wait.
#[cube]
fn evaluate(
    worker: &Worker,
    products: &Sequence<Packed>,
    operands: &Sequence<Part>,
    step: u32,
    #[comptime] epilogue: Arc<Epilogue>,
) -> Sequence<Packed> {
    let mut results = Sequence::<Packed>::new();
    #[unroll]
    for _ in 0..comptime![epilogue.program.stores.len()] {
        results.push(Packed::uninitialised(comptime![Engine::Wgmma]));
    }
    #[unroll]
    for columns in 0..4usize {
        let mut values = Sequence::<Octet>::new();
        #[unroll]
        for index in 0..comptime![epilogue.program.nodes.len()] {
            let node = comptime![epilogue.program.nodes[index]];
            let value = match node {
                Node::Load(input, _) => {
                    let source = comptime![epilogue.inputs[input]];
                    widened(match source {
                        Input::Product(product) => products.index(product).block(columns),
                        Input::Operand(operand) => worker.operand(step, operands, operand, columns),
                    })
                }
                _ => compute(node, &values, 0usize, 1usize, true),
            };
            values.push(value);
        }
        #[unroll]
        for store in 0..results.len() {
            let value = *values.index(comptime![epilogue.program.stores[store].node]);
            results.index_mut(store).set_block(columns, value);
        }
    }
    results
}
