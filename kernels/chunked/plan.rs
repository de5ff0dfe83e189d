//! What the launch code of every chunked recurrence shares.

use burn::tensor::DType;
use burn_cubecl::{CubeDevice, kernel::into_contiguous, tensor::CubeTensor};
use cubecl::prelude::*;

use super::{
    geometry::{self, GeometryLaunch},
    tile::{
        Engine, FloatsLaunch, Format, LaunchLaunch, MatrixLaunch, SIDE, Space, StateBufferLaunch, THREADS,
    },
};
use crate::kernels::{HeadMapping, Operation, Problem, Spec, cube};

/// Set to `ada`, this makes a newer card plan as Ada does, so that one card can test both plans.
const PLAN_AS: &str = "BURN_RECURRENT_PLAN_AS";
const ADA_SHARED_BYTES: u32 = 99 << 10;
const HOPPER_SHARED_BYTES: u32 = 227 << 10;
/// The elements that move in one access.
const GRANULE: usize = 8;

#[derive(Debug)]
pub struct Plan {
    pub problem: Problem,
    device: CubeDevice,
    engine: Engine,
    shared_bytes: u32,
    chunks: usize,
    pub key_blocks: usize,
    pub value_blocks: usize,
}

impl Plan {
    pub fn new(problem: &Problem, device: &CubeDevice, emulate: bool) -> Result<Self, String> {
        let (engine, shared_bytes) = match (emulate, problem.dtype) {
            (true, DType::F32) => (Engine::Loops, HOPPER_SHARED_BYTES),
            (true, dtype) => return Err(format!("it needs f32 activations, not {}", dtype.name())),
            (false, DType::BF16 | DType::F16) => hardware(device)?,
            (false, dtype) => return Err(format!("it needs bf16 or f16 activations, not {}", dtype.name())),
        };
        let Problem { key_size, value_size, .. } = *problem;
        if key_size % GRANULE != 0 || value_size % GRANULE != 0 {
            return Err(format!(
                "it needs head sizes that are multiples of {GRANULE}, not {key_size} and {value_size}"
            ));
        }
        let side = SIDE as usize;
        let plan = Self {
            problem: problem.clone(),
            device: device.clone(),
            engine,
            shared_bytes,
            chunks: problem.sequences.spans().map(|span| span.len().div_ceil(side)).sum(),
            key_blocks: key_size.div_ceil(side),
            value_blocks: value_size.div_ceil(side),
        };
        let keys = Spec::new([problem.sequences.tokens(), problem.key_heads, key_size], problem.dtype);
        plan.check_tiles("the keys", &keys)?;
        plan.check_tiles("the output", &problem.output())?;
        plan.check_tiles("the saved states", &plan.states())?;
        plan.check_floats("the state", &problem.state(), 1)?;
        Ok(plan)
    }

    /// Checks the size of a buffer that is moved in granules.
    pub fn check_tiles(&self, name: &str, spec: &Spec) -> Result<(), String> {
        cube::check_fits(&self.device, name, spec, 16 / spec.dtype.size())
    }

    pub fn check_floats(&self, name: &str, spec: &Spec, per_access: usize) -> Result<(), String> {
        cube::check_fits(&self.device, name, spec, per_access)
    }

    /// Checks that `cubes` cubes can each have `bytes` of space.
    pub fn check_space(&self, cubes: usize, bytes: u32) -> Result<(), String> {
        if bytes > self.shared_bytes {
            let Self { shared_bytes, problem: Problem { key_size, .. }, .. } = self;
            return Err(format!(
                "keys of size {key_size} need {bytes} bytes of shared memory, but the device has {shared_bytes}"
            ));
        }
        self.check_floats("the emulation's scratch space", &self.scratch(cubes, bytes), 1)
    }

    /// Two stages if their `bytes` fit, and otherwise one.
    pub fn stages(&self, bytes: impl Fn(u32) -> u32) -> u32 {
        if bytes(2) <= self.shared_bytes { 2 } else { 1 }
    }

    /// The number of pairs of a chunk and a value head.
    pub fn items(&self) -> usize {
        self.chunks * self.problem.value_heads
    }

    pub fn chunks(&self) -> usize {
        self.chunks
    }

    /// The number of cubes in a scan.
    pub fn walks(&self) -> usize {
        self.problem.sequences.count() * self.problem.value_heads * self.value_blocks
    }

    /// A buffer with this many operand tiles for each item.
    pub fn tiles(&self, per_item: usize) -> Spec {
        let dtype = if self.engine.is_hardware() { DType::BF16 } else { DType::F32 };
        Spec::new([self.items().max(1), per_item, SIDE as usize, SIDE as usize], dtype)
    }

    pub fn states(&self) -> Spec {
        self.tiles(self.key_blocks * self.value_blocks)
    }

    /// A buffer with this many f32 vectors for each item.
    pub fn vectors(&self, per_item: usize) -> Spec {
        Spec::new([self.items().max(1), per_item, SIDE as usize], DType::F32)
    }

    fn scratch(&self, cubes: usize, bytes: u32) -> Spec {
        let per_cube = Space::scratch_len(bytes) as usize;
        Spec::new(if self.engine.is_hardware() { [1, 1] } else { [cubes.max(1), per_cube] }, DType::F32)
    }
}

/// The device's engine, and the shared memory that a cube may have.
fn hardware(device: &CubeDevice) -> Result<(Engine, u32), String> {
    if !cfg!(feature = "cuda") || !matches!(device, CubeDevice::Cuda(_)) {
        return Err("it needs a CUDA device, and this crate's `cuda` feature".into());
    }
    let client = device.client();
    let (target, shared_bytes) = (
        &client.properties().identity.fingerprint,
        client.properties().hardware.max_shared_memory_size as u32,
    );
    match target.strip_prefix("ptx_sm").and_then(|version| version.parse::<u32>().ok()) {
        Some(80..) if std::env::var_os(PLAN_AS).is_some_and(|card| card == "ada") => {
            Ok((Engine::Mma, shared_bytes.min(ADA_SHARED_BYTES)))
        }
        Some(90) => Ok((Engine::Wgmma, shared_bytes)),
        Some(80..) => Ok((Engine::Mma, shared_bytes)),
        _ => Err(format!("it needs compute capability 8.0 or later, not {target}")),
    }
}

/// Builds the arguments of one forward's or one backward's launches.
pub struct Launcher<'a> {
    plan: &'a Plan,
    /// The table of a packed batch.
    table: CubeTensor,
}

/// The first arguments of any launch.
pub struct Grid {
    pub count: CubeCount,
    pub dim: CubeDim,
    pub launch: LaunchLaunch,
}

impl<'a> Launcher<'a> {
    pub fn new(plan: &'a Plan, beside: &CubeTensor) -> Self {
        let sequences = &plan.problem.sequences;
        let table = match sequences.is_packed() {
            true => cube::upload(beside, &geometry::table(sequences)),
            false => cube::empty(beside, &Spec::new([4], DType::U32)),
        };
        Self { plan, table }
    }

    pub fn client(&self) -> &Client {
        &self.table.client
    }

    pub fn empty(&self, spec: &Spec) -> CubeTensor {
        cube::empty(&self.table, spec)
    }

    /// Stands in for a buffer that a launch never touches.
    pub fn unused(&self) -> CubeTensor {
        self.empty(&Spec::new([1, 1, 1, GRANULE], self.plan.tiles(1).dtype))
    }

    /// A result with a row for each token. The kernels do not visit padding, so that is zeroed.
    pub fn per_token(&self, spec: &Spec) -> CubeTensor {
        if self.plan.problem.sequences.has_padding() { self.zeros(spec) } else { self.empty(spec) }
    }

    pub fn grad_of(&self, input: &CubeTensor) -> CubeTensor {
        self.per_token(&Spec::new(input.meta.shape().clone(), input.dtype))
    }

    pub fn zeros(&self, spec: &Spec) -> CubeTensor {
        cube::zeros(&self.table, spec)
    }

    pub fn grid(&self, cubes: usize, bytes: u32) -> Grid {
        let scratch = self.empty(&self.plan.scratch(cubes, bytes));
        Grid {
            count: cube::grid(self.client(), cubes),
            dim: CubeDim::new_1d(THREADS),
            launch: LaunchLaunch::new(buffer(&scratch), cubes as u32, self.plan.engine),
        }
    }

    pub fn geometry(&self) -> GeometryLaunch {
        let Plan { problem, chunks, key_blocks, value_blocks, .. } = self.plan;
        let time = if problem.sequences.is_packed() { 0 } else { problem.sequences.time };
        let run = match problem.head_mapping {
            HeadMapping::Consecutive => problem.value_heads / problem.key_heads,
            HeadMapping::Cyclic => 1,
        };
        GeometryLaunch::new(
            buffer(&self.table),
            time as u32,
            problem.sequences.count() as u32,
            *chunks as u32,
            problem.value_heads as u32,
            problem.key_heads as u32,
            run as u32,
            *key_blocks as u32,
            *value_blocks as u32,
        )
    }

    /// A dense start or final state. An absent one reads as zeros, and ignores writes.
    pub fn state(&self, state: Option<&CubeTensor>) -> StateBufferLaunch {
        let (keys, values) = (self.plan.problem.key_size as u32, self.plan.problem.value_size as u32);
        let (key_stride, value_stride) =
            if self.plan.problem.operation == Operation::Ssd { (1, keys) } else { (values, 1) };
        match state {
            Some(state) => StateBufferLaunch::new(buffer(state), keys, values, key_stride, value_stride),
            None => StateBufferLaunch::new(buffer(&self.unused()), 0, 0, 0, 0),
        }
    }
}

pub fn buffer(tensor: &CubeTensor) -> BufferArg {
    tensor.clone().into_buffer_arg()
}

fn format(tensor: &CubeTensor) -> Format {
    match tensor.dtype {
        DType::BF16 => Format::Bf16,
        DType::F16 => Format::F16,
        _ => Format::F32,
    }
}

/// The row and head strides of `[batch, time, heads, size]` activations that can be read in place.
fn granule_strides(tensor: &CubeTensor) -> Option<[u32; 2]> {
    let (shape, strides) = (tensor.meta.shape(), tensor.meta.strides());
    let stride = |dim: usize| if shape[dim] == 1 { 0 } else { strides[dim] };
    let row = if shape[1] == 1 { stride(0) } else { stride(1) };
    let rows_are_even = shape[0] == 1 || strides[0] == row * shape[1];
    let is_aligned = tensor.handle.offset_start.unwrap_or(0).is_multiple_of(16)
        && row % GRANULE == 0
        && stride(2) % GRANULE == 0;
    let can_index = tensor.handle.size() / 16 <= i32::MAX as u64;
    (!tensor.meta.is_tiled() && strides[3] == 1 && rows_are_even && is_aligned && can_index)
        .then_some([(row / GRANULE) as u32, (stride(2) / GRANULE) as u32])
}

/// The activations themselves if a [`matrix`] can be made of them, and otherwise a dense copy.
pub fn readable(tensor: CubeTensor) -> CubeTensor {
    if granule_strides(&tensor).is_some() { tensor } else { into_contiguous(tensor) }
}

/// [`readable`] activations.
pub fn matrix(tensor: &CubeTensor) -> MatrixLaunch {
    let [row, head] = granule_strides(tensor).expect("a dense tensor's rows are whole granules");
    MatrixLaunch::new(buffer(tensor), row, head, (tensor.meta.shape()[3] / GRANULE) as u32, format(tensor))
}

/// A buffer of [`Plan::tiles`].
pub fn tiles(tensor: &CubeTensor) -> MatrixLaunch {
    let granules = SIDE / GRANULE as u32;
    MatrixLaunch::new(buffer(tensor), granules, 0, granules, format(tensor))
}

/// A dense f32 `[batch, time, heads, size]` tensor.
pub fn floats(tensor: &CubeTensor) -> FloatsLaunch {
    let shape = tensor.meta.shape();
    FloatsLaunch::new(buffer(tensor), shape[2] as u32, shape[3] as u32)
}

/// Splits a list whose length the op fixes.
pub fn unpack<T, const N: usize>(items: Vec<T>) -> [T; N] {
    items.try_into().unwrap_or_else(|items: Vec<T>| panic!("expected {N} tensors, not {}", items.len()))
}

pub fn required(input: Option<CubeTensor>) -> CubeTensor {
    input.expect("the op's check supplies every required input")
}
