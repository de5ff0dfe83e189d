//! The engine, the schedule and the buffer sizes of a chunked recurrence, within the device's limits.

use std::sync::OnceLock;

use burn::tensor::DType;
use burn_cubecl::{CubeDevice, tensor::CubeTensor};

use super::schedule::Schedule;
use crate::kernels::{
    Operation, Problem, Spec, cube,
    tile::{Engine, GRANULE, SIDE, Space, hardware},
};

const HOPPER_SHARED_BYTES: u32 = 227 << 10;
/// The scans' shared memory and registers allow this many cubes on an SM.
const CUBES_PER_SM: usize = 2;
/// The chunks between the states that Mamba2 saves. A state is as large as two chunks of `x`.
pub const LINEAR_STRETCH: u32 = 4;
/// What a device that does not count its SMs is scheduled as, so that long sequences are split.
const EMULATED_SMS: u32 = 16;

/// What multiplies tiles of these activations, and the space that a cube may have.
pub fn engine(dtype: DType, device: &CubeDevice, emulate: bool) -> Result<(Engine, u32), String> {
    match (emulate, dtype) {
        (true, DType::F32) => Ok((Engine::Loops, HOPPER_SHARED_BYTES)),
        (true, _) => Err(format!("it needs f32 activations, not {}", dtype.name())),
        (false, DType::BF16 | DType::F16) => hardware(device),
        (false, _) => Err(format!("it needs bf16 or f16 activations, not {}", dtype.name())),
    }
}

#[derive(Debug)]
pub struct Plan {
    pub problem: Problem,
    device: CubeDevice,
    pub engine: Engine,
    shared_bytes: u32,
    /// The cubes of a scan that the device runs at a time.
    pub parallel_cubes: usize,
    pub schedule: Schedule,
    table: OnceLock<CubeTensor>,
    pub key_blocks: usize,
    pub value_blocks: usize,
}

impl Plan {
    pub fn new(problem: &Problem, device: &CubeDevice, emulate: bool) -> Result<Self, String> {
        let (engine, shared_bytes) = engine(problem.dtype, device, emulate)?;
        let Problem { key_size, value_size, .. } = *problem;
        if key_size % GRANULE != 0 || value_size % GRANULE != 0 {
            return Err(format!(
                "it needs head sizes that are multiples of {GRANULE}, not {key_size} and {value_size}"
            ));
        }
        let [key_blocks, value_blocks] = [key_size, value_size].map(|size| size.div_ceil(SIDE as usize));
        let sms = device.client().properties().hardware.num_streaming_multiprocessors.unwrap_or(EMULATED_SMS);
        let parallel_cubes = CUBES_PER_SM * sms as usize;
        let parallel_pieces = parallel_cubes / (problem.value_heads * value_blocks);
        let stretch_chunks = if problem.operation == Operation::Ssd { LINEAR_STRETCH as usize } else { 1 };
        // RWKV-7's pieces take nearly three times the work of a whole walk.
        let least_gain = if matches!(problem.operation, Operation::Wkv7 { .. }) { 3 } else { 1 };
        let plan = Self {
            problem: problem.clone(),
            device: device.clone(),
            engine,
            shared_bytes,
            parallel_cubes,
            schedule: Schedule::new(&problem.sequences, parallel_pieces, least_gain, stretch_chunks),
            table: OnceLock::new(),
            key_blocks,
            value_blocks,
        };
        let keys = Spec::new([problem.sequences.tokens(), problem.key_heads, key_size], problem.dtype);
        plan.check_tiles("the keys", &keys)?;
        plan.check_tiles("the output", &problem.output())?;
        plan.check_tiles("the saved states", &plan.states())?;
        plan.check_floats("the state", &problem.state(), 1)?;
        plan.check_floats("the pieces' states", &plan.locals(), 4)?;
        plan.check_floats("the pieces' transitions", &plan.transitions(), 4)?;
        Ok(plan)
    }

    /// The [`Schedule::table`] of a packed batch, uploaded once for the forward and the backward.
    pub fn table(&self, beside: &CubeTensor) -> Option<CubeTensor> {
        let sequences = &self.problem.sequences;
        let upload = || cube::upload(beside, &self.schedule.table(sequences));
        sequences.is_packed().then(|| self.table.get_or_init(upload).clone())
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

    pub fn has_space(&self, bytes: u32) -> bool {
        bytes <= self.shared_bytes
    }

    /// Two stages if their `bytes` fit, and otherwise one.
    pub fn stages(&self, bytes: impl Fn(u32) -> u32) -> u32 {
        if self.has_space(bytes(2)) { 2 } else { 1 }
    }

    /// The number of pairs of a chunk and a value head.
    pub fn items(&self) -> usize {
        self.schedule.chunks * self.problem.value_heads
    }

    /// The number of pairs of a chunk and a key head.
    pub fn key_items(&self) -> usize {
        self.schedule.chunks * self.problem.key_heads
    }

    /// Whether a piece's transition is a matrix, and not just a decay.
    pub fn is_dense(&self) -> bool {
        self.problem.operation != Operation::Ssd
    }

    /// The blocks of columns that a forward summary walks beside the values.
    pub fn transition_blocks(&self) -> usize {
        if self.schedule.is_split && self.is_dense() { self.key_blocks } else { 0 }
    }

    /// The number of cubes in a scan with this many blocks for each piece and head.
    pub fn walks(&self, blocks: usize) -> usize {
        self.schedule.pieces * self.problem.value_heads * blocks
    }

    /// Checks that every launch of a scan can have `bytes` of space.
    pub fn check_scan_space(&self, bytes: u32) -> Result<(), String> {
        self.check_space(self.walks(self.value_blocks + self.transition_blocks()), bytes)
    }

    pub fn locals(&self) -> Spec {
        self.summaries(self.key_blocks * self.value_blocks)
    }

    pub fn transitions(&self) -> Spec {
        self.summaries(if self.is_dense() { self.key_blocks.pow(2) } else { 1 })
    }

    fn summaries(&self, fragments: usize) -> Spec {
        let floats = if self.schedule.is_split { self.walks(fragments) * (SIDE * SIDE) as usize } else { 4 };
        Spec::new([floats], DType::F32)
    }

    /// A buffer with this many operand tiles for each item.
    pub fn tiles(&self, per_item: usize) -> Spec {
        self.tile_buffer(self.items() * per_item)
    }

    pub fn tile_buffer(&self, tiles: usize) -> Spec {
        let dtype = if self.engine.is_hardware() { DType::BF16 } else { DType::F32 };
        Spec::new([tiles.max(1), SIDE as usize, SIDE as usize], dtype)
    }

    /// A state for each stretch and value head.
    pub fn states(&self) -> Spec {
        self.tile_buffer(
            self.schedule.stretches * self.problem.value_heads * self.key_blocks * self.value_blocks,
        )
    }

    /// A buffer with this many f32 vectors for each item.
    pub fn vectors(&self, per_item: usize) -> Spec {
        self.vector_buffer(self.items() * per_item)
    }

    pub fn vector_buffer(&self, vectors: usize) -> Spec {
        Spec::new([vectors.max(1), SIDE as usize], DType::F32)
    }

    pub fn scratch(&self, cubes: usize, bytes: u32) -> Spec {
        let per_cube = Space::scratch_len(bytes) as usize;
        Spec::new(if self.engine.is_hardware() { [1, 1] } else { [cubes.max(1), per_cube] }, DType::F32)
    }
}
