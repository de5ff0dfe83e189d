//! The forms with gates, as matrix products over chunks. For large heads this is much less work than going
//! token by token.

mod factors;
mod gate_grads;
mod key_grads;
mod linear;
mod pairs;
mod scratch;
mod site;
mod view;

use burn::tensor::DType;
use burn_cubecl::tensor::CubeTensor;

use self::scratch::{FACTOR_PLANES, PLANE, PlacesLaunch, READ_PLANES, SQUARE, TILE_PLANES};
use super::{
    Packed, Recurrence,
    layout::{CHUNK, Form, KEY, QUERY},
};
use crate::{
    common::{
        Spec,
        gpu::{
            baseline::{Launch, element},
            cube::empty,
            register_tile::{self, SIDE},
        },
    },
    recurrence::Problem,
};

/// The fewest elements for which a state fills enough of a tile for the products to pay.
const SMALLEST_STATE: usize = 2048;

const _: () = assert!(CHUNK == SIDE, "a chunk's pairs of tokens are one tile");

pub fn suit(form: Form, problem: &Problem) -> bool {
    form.has_gates() && problem.key_size * problem.value_size >= SMALLEST_STATE
}

/// The sizes of one forward's or backward's scratch.
pub struct Layout {
    reads: usize,
    key_tiles: usize,
    value_tiles: usize,
    head_planes: usize,
    /// The number of chunks times the value heads, and times the key heads.
    head_chunks: usize,
    key_chunks: usize,
}

impl Layout {
    pub fn new(plan: &Recurrence, backward: bool) -> Self {
        let Problem { key_heads, value_heads, key_size, value_size, .. } = plan.problem;
        let (reads, key_tiles) = (1 + usize::from(plan.roles.form.has_probe()), key_size.div_ceil(SIDE));
        let shares = if backward { reads * READ_PLANES + key_tiles * TILE_PLANES } else { 0 };
        Self {
            reads,
            key_tiles,
            value_tiles: value_size.div_ceil(SIDE),
            head_planes: FACTOR_PLANES + shares,
            head_chunks: plan.chunking.count() * value_heads,
            key_chunks: plan.chunking.count() * key_heads,
        }
    }

    pub fn scratch(&self) -> Spec {
        Spec::new([self.first_square() + self.key_chunks * self.reads * SQUARE, 4], DType::F32)
    }

    fn first_square(&self) -> usize {
        self.head_chunks * self.head_planes * PLANE
    }

    fn places(&self) -> PlacesLaunch {
        PlacesLaunch::new(self.reads, self.key_tiles, self.value_tiles, self.head_planes, self.first_square())
    }
}

/// The launches of one forward or backward.
pub(super) struct Products<'a> {
    plan: &'a Recurrence,
    packed: &'a Packed<'a>,
    gates: &'a CubeTensor,
    layout: Layout,
    scratch: CubeTensor,
}

impl<'a> Products<'a> {
    pub fn new(plan: &'a Recurrence, packed: &'a Packed<'a>) -> Self {
        let gates = packed.gates.as_ref().expect("only forms with gates are planned as products");
        let layout = Layout::new(plan, packed.backward);
        let scratch = empty(gates, &layout.scratch());
        let launch =
            Launch::new(gates, layout.head_chunks.div_ceil(factors::UNITS / PLANE), factors::UNITS, 0);
        // SAFETY: chunks lie within the tokens, and the buffers have the shapes that `Site` indexes.
        unsafe {
            factors::find_factors::launch_unchecked(
                &launch.client,
                launch.grid(),
                launch.dim(),
                packed.chunks.bind(&launch),
                launch.bind(gates),
                launch.bind(&scratch),
                plan.sizes(packed.backward),
                layout.places(),
            );
        }
        Self { plan, packed, gates, layout, scratch }
    }

    /// Fills `outputs` and `trace` and advances `states`, as the sweep of [`Form::Linear`] does.
    pub fn linear(&self, [inputs, outputs, states, trace]: [&CubeTensor; 4], has_state: bool) {
        let Self { plan, packed: Packed { chunks, keys, backward, .. }, layout, scratch, .. } = self;
        let (backward, dtype) = (*backward, element(inputs.dtype));
        let overlapping = self.tiles(layout.key_chunks);
        let adding = self.tiles(layout.head_chunks * layout.key_tiles * layout.value_tiles);
        let carriers = (states.meta.num_elements() / 4).div_ceil(linear::CARRYING_UNITS);
        let carrying = Launch::new(states, carriers, linear::CARRYING_UNITS, 0);
        let reading = self.tiles(layout.head_chunks * layout.value_tiles);
        // SAFETY: chunks lie within the tokens, and the buffers have the shapes that `Site` indexes.
        unsafe {
            linear::find_overlaps::launch_unchecked(
                &overlapping.client,
                overlapping.grid(),
                overlapping.dim(),
                chunks.bind(&overlapping),
                overlapping.bind(keys),
                overlapping.bind(scratch),
                plan.sizes(backward),
                layout.places(),
            );
            linear::find_additions::launch_unchecked(
                &adding.client,
                adding.grid(),
                adding.dim(),
                chunks.bind(&adding),
                adding.bind(keys),
                adding.bind(scratch),
                adding.bind(inputs),
                adding.bind(trace),
                plan.sizes(backward),
                layout.places(),
                backward,
                dtype,
            );
            linear::carry_states::launch_unchecked(
                &carrying.client,
                carrying.grid(),
                carrying.dim(),
                chunks.bind(&carrying),
                carrying.bind(scratch),
                carrying.bind(states),
                carrying.bind(trace),
                plan.sizes(backward),
                layout.places(),
                has_state.into(),
                backward.into(),
            );
            linear::find_outputs::launch_unchecked(
                &reading.client,
                reading.grid(),
                reading.dim(),
                chunks.bind(&reading),
                reading.bind(keys),
                reading.bind(scratch),
                reading.bind(inputs),
                reading.bind(trace),
                reading.bind(outputs),
                plan.sizes(backward),
                layout.places(),
                backward,
                dtype,
            );
        }
    }

    /// Replaces the packed keys with their gradients, and writes each gate's gradient after that gate.
    pub fn key_grads(&self, [values, output_grad]: [&CubeTensor; 2], [trace, grad_trace]: [&CubeTensor; 2]) {
        let Self { plan, packed: Packed { chunks, keys, .. }, gates, layout, scratch } = self;
        if plan.roles.form.has_probe() {
            let probes = (trace, plan.first_probe());
            self.pair_grads(QUERY, (output_grad, 0), probes);
            self.pair_grads(KEY, (grad_trace, plan.first_probe()), probes);
        } else {
            self.pair_grads(QUERY, (output_grad, 0), (values, 0));
        }
        let launch = self.tiles(layout.key_chunks * layout.key_tiles);
        let joining = Launch::new(gates, layout.head_chunks, CHUNK, gate_grads::SHARED_BYTES);
        // SAFETY: chunks lie within the tokens, and the buffers have the shapes that `Site` indexes.
        unsafe {
            key_grads::find_key_grads::launch_unchecked(
                &launch.client,
                launch.grid(),
                launch.dim(),
                chunks.bind(&launch),
                launch.bind(keys),
                launch.bind(scratch),
                launch.bind(values),
                launch.bind(output_grad),
                launch.bind(trace),
                launch.bind(grad_trace),
                plan.sizes(true),
                layout.places(),
                plan.roles.form,
                element(values.dtype),
            );
            gate_grads::join_gate_grads::launch_unchecked(
                &joining.client,
                joining.grid(),
                joining.dim(),
                chunks.bind(&joining),
                joining.bind(scratch),
                joining.bind(gates),
                plan.sizes(true),
                layout.places(),
            );
        }
    }

    /// Each operand is a buffer and the offset of its first token, in quads.
    fn pair_grads(&self, read: usize, read_grads: (&CubeTensor, usize), written: (&CubeTensor, usize)) {
        let launch = self.tiles(self.layout.key_chunks);
        // SAFETY: chunks lie within the tokens, and the buffers have the shapes that `Site` indexes.
        unsafe {
            pairs::find_pair_grads::launch_unchecked(
                &launch.client,
                launch.grid(),
                launch.dim(),
                self.packed.chunks.bind(&launch),
                launch.bind(&self.packed.keys),
                launch.bind(&self.scratch),
                launch.bind(read_grads.0),
                launch.bind(written.0),
                self.plan.sizes(true),
                self.layout.places(),
                read,
                read_grads.1,
                written.1,
                [element(read_grads.0.dtype), element(written.0.dtype)],
            );
        }
    }

    fn tiles(&self, cubes: usize) -> Launch {
        Launch::new(&self.scratch, cubes, register_tile::UNITS, register_tile::SHARED_BYTES)
    }
}
