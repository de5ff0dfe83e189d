//! The products of some weights with one token of each of a few sequences.
//!
//! It reads the weights where they lie, and rounds them to the tokens' dtype in registers. A row's sums have
//! one order, whatever rows are beside it.

mod kernel;

use burn::tensor::DType;
use burn_cubecl::tensor::CubeTensor;
use cubecl::prelude::*;

use self::kernel::{PlaceLaunch, SizesLaunch, Tiling, UNITS, WeightLaunch, shared_floats};
use crate::common::{
    SingleStep, Spec,
    gpu::{
        baseline::{Launch, element},
        cube::{empty, processors, required, view, view_alignment},
        pairs::stored,
        token_rows,
    },
};

/// With more rows than this, the tiled products' reuse of the tokens matters more than their idle rows.
pub const MAX_ROWS: usize = 16;
/// The rows that share each load of a weight. Further ones go to neighbouring cubes, and so find it cached.
const GROUP: usize = 4;
const VECTOR_BYTES: usize = 16;
/// What a strip may take of each of a weight's rows: from a cache line down to a sector.
const STRIP_BYTES: [usize; 3] = [128, 64, 32];
/// The columns of a strip where each one is contiguous.
const LANES_ALONG: usize = 16;
/// Each number of weights would be another compiled kernel, so a launch binds one or this many.
const MOST_WEIGHTS: usize = 4;

/// `x weight` for each weight, with `x` as `[batch, 1, inputs]` and a weight as `[inputs, outputs]` with any strides.
#[derive(Debug)]
pub struct FewRows(());

impl FewRows {
    pub fn plan(x: &Spec) -> Option<Self> {
        (x.shape[0] <= MAX_ROWS && x.shape[1] == 1).then_some(Self(()))
    }
}

/// How a weight is loaded.
#[derive(Clone, Copy, PartialEq)]
struct Access {
    dtype: DType,
    vector: usize,
    /// Whether a vector runs along the summed index.
    is_along: bool,
}

impl Access {
    fn of(weight: &CubeTensor) -> Self {
        let (dims, strides, dtype) = (weight.meta.shape(), weight.meta.strides(), weight.dtype);
        let (along, across) = if strides[1] == 1 { (1, 0) } else { (0, 1) };
        let widest = (VECTOR_BYTES / dtype.size()).min(weight.client.properties().hardware.max_vector_size);
        let offset = weight.handle.offset_start.unwrap_or(0) as usize / dtype.size();
        let is_aligned =
            [dims[along], strides[across], offset].iter().all(|size| size.is_multiple_of(widest));
        Self {
            dtype,
            vector: if strides[along] == 1 && is_aligned { widest } else { 1 },
            is_along: along == 0,
        }
    }

    /// The columns and the terms of one vector.
    fn sides(self) -> [usize; 2] {
        if self.is_along { [1, self.vector] } else { [self.vector, 1] }
    }

    /// The widest strips that give each multiprocessor one, or else the narrowest. Only `batch` and `group` depend on the rows.
    fn tiling(self, weights: &[CubeTensor], rows: usize) -> Tiling {
        let columns: usize = weights.iter().map(|weight| weight.meta.shape()[1]).sum();
        let fills = |bytes: &usize| columns * self.dtype.size() / bytes >= processors(&weights[0].client);
        let bytes = STRIP_BYTES.into_iter().find(fills).unwrap_or(STRIP_BYTES[2]);
        let lanes = if self.is_along { LANES_ALONG } else { bytes / (self.vector * self.dtype.size()) };
        // Narrow strips have few cubes to hide the latency. The loads of `x` take registers too: one for each row, and
        // a whole vector if it runs along.
        let batch = match (self.is_along, rows) {
            (false, 1) if bytes == STRIP_BYTES[2] => 16,
            (true, 2..) => 4,
            _ => 8,
        };
        Tiling { group: if rows == 1 { 1 } else { GROUP }, lanes, batch, is_along: self.is_along }
    }
}

impl SingleStep<CubeTensor> for FewRows {
    const NAME: &str = "product";

    fn step(&self, inputs: Vec<Option<CubeTensor>>) -> Vec<CubeTensor> {
        let inputs = Vec::from_iter(inputs.into_iter().map(required));
        let (mut rest, mut results) = (&inputs[1..], Vec::new());
        while !rest.is_empty() {
            let (weights, after) = rest.split_at(leading_alike(rest).min(MOST_WEIGHTS));
            // The small f32 weights of a block's gates follow its large ones, and are not worth a launch.
            let can_ride = after.first().map(Access::of).is_some_and(|next| {
                next.dtype == DType::F32 && !next.is_along && !Access::of(&weights[0]).is_along
            });
            let riders = if can_ride { leading_alike(after).min(MOST_WEIGHTS - weights.len()) } else { 0 };
            results.extend(multiply(&inputs[0], weights, &after[..riders]));
            rest = &after[riders..];
        }
        results
    }
}

/// How many weights are loaded as the first one is, before any other.
fn leading_alike(weights: &[CubeTensor]) -> usize {
    weights.iter().take_while(|weight| Access::of(weight) == Access::of(&weights[0])).count()
}

/// A weight's share of a launch.
#[derive(Clone, Copy)]
struct Share<'a> {
    weight: &'a CubeTensor,
    first_strip: usize,
    /// Where its result starts and ends.
    start: usize,
    end: usize,
}

/// Binds these weights, and then placeholders that no strip reaches until there are `count`.
fn bind<S: Numeric, V: Size>(
    launch: &Launch,
    shares: &[Share],
    count: usize,
) -> SequenceArg<kernel::Weight<S, V>> {
    let bind_one = |index| {
        let Some(&Share { weight, first_strip, start, .. }) = shares.get(index) else {
            let nowhere = PlaceLaunch::new(u32::MAX as usize, 0, 0, 0, 0);
            return WeightLaunch::new(launch.bind_optional(None), nowhere);
        };
        let ([width, length], strides) = (Access::of(weight).sides(), weight.meta.strides());
        let (term_step, lane_step) = (strides[0] / width, strides[1] / length);
        let place = PlaceLaunch::new(first_strip, start, weight.meta.shape()[1], term_step, lane_step);
        WeightLaunch::new(launch.bind(weight), place)
    };
    (0..count).map(bind_one).collect()
}

/// One launch, whose results lie end to end in one buffer.
fn multiply(x: &CubeTensor, weights: &[CubeTensor], riders: &[CubeTensor]) -> Vec<CubeTensor> {
    let ([rows, _, depth], access) = (x.meta.shape().dims(), Access::of(&weights[0]));
    let (tiling, [width, length]) = (access.tiling(weights, rows), access.sides());
    let (x, pitch) = token_rows(x.clone(), length);
    let (mut shares, mut strips, mut end) = (Vec::new(), 0, 0);
    for weight in weights.iter().chain(riders) {
        let ([weight_rows, columns], start) = (weight.meta.shape().dims(), end);
        assert_eq!(depth, weight_rows);
        end += (rows * columns).next_multiple_of(view_alignment(&x) / x.dtype.size());
        shares.push(Share { weight, first_strip: strips, start, end });
        strips += columns.div_ceil(tiling.lanes * Access::of(weight).sides()[0]);
    }
    let y = empty(&x, &Spec::new([end], x.dtype));
    let rider_vector = riders.first().map(|rider| Access::of(rider).vector);
    let shared_bytes = (shared_floats(width) + rider_vector.map_or(0, shared_floats)) * size_of::<f32>();
    let launch = Launch::new(&y, rows.div_ceil(tiling.group) * strips, UNITS, shared_bytes);
    let (stored_dtype, stored_vector) = stored(access.dtype, access.vector);
    let slots = if weights.len() == 1 { 1 } else { MOST_WEIGHTS - riders.len() };
    let address_types = shares.iter().map(|share| share.weight.required_address_type());
    // SAFETY: reads are clamped to the operands' own dims, and writes are checked against the results'.
    unsafe {
        kernel::multiply_rows::launch_unchecked(
            &launch.client,
            launch.grid(),
            launch.dim(),
            address_types.fold(x.required_address_type(), Ord::max),
            length,
            stored_vector,
            access.vector,
            rider_vector.unwrap_or(1),
            launch.bind(&x),
            bind(&launch, &shares[..weights.len()], slots),
            bind(&launch, &shares[weights.len()..], riders.len()),
            launch.bind(&y),
            SizesLaunch::new(rows, depth / length, pitch / length, strips),
            tiling,
            ![access.dtype, DType::F32].contains(&x.dtype),
            [x.dtype, stored_dtype].map(element),
        );
    }
    let result = |share: Share| {
        let columns = share.weight.meta.shape()[1];
        let mut part = view(&y, share.start, [rows, 1, columns], &[columns, columns, 1])
            .expect("each result is aligned");
        part.handle = part.handle.offset_end(((end - share.end) * x.dtype.size()) as u64);
        part
    };
    shares.into_iter().map(result).collect()
}
