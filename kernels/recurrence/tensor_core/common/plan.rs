//! The engine, the schedule and the buffer sizes of a chunked recurrence, within the device's limits.

use burn::tensor::DType;
use burn_cubecl::{CubeDevice, tensor::CubeTensor};

use super::schedule::{Rules, Schedule};
use crate::{
    common::{
        Spec,
        gpu::{cube, probe},
        tile::{Engine, SIDE, VECTOR16_LEN, engine},
    },
    recurrence::{Description, Problem},
};

/// The scans' shared memory and registers allow this many cubes on an SM.
const CUBES_PER_SM: usize = 2;
/// The checkpoint interval that the kernels of the linear form are compiled for.
pub const LINEAR_INTERVAL: u32 = Description::SSD.checkpoint_interval as u32;
/// What an emulation or a software adapter is scheduled as, so that small tests both fill it and have their sequences split.
const EMULATED_SMS: usize = 16;

#[derive(Debug)]
pub struct Plan {
    pub problem: Problem,
    device: CubeDevice,
    pub engine: Engine,
    shared_bytes: u32,
    /// The cubes of a scan that the device runs at a time.
    pub parallel_cubes: usize,
    pub schedule: Schedule,
    pub key_blocks: usize,
    pub value_blocks: usize,
}

impl Plan {
    pub fn new(problem: &Problem, device: &CubeDevice, emulate: bool) -> Result<Self, String> {
        let (engine, shared_bytes) = engine(problem.dtype, device, emulate)?;
        let Problem { key_size, value_size, .. } = *problem;
        if key_size % VECTOR16_LEN != 0 || value_size % VECTOR16_LEN != 0 {
            return Err(format!(
                "it needs head sizes that are multiples of {VECTOR16_LEN}, not {key_size} and {value_size}"
            ));
        }
        let [key_blocks, value_blocks] = [key_size, value_size].map(|size| size.div_ceil(SIDE as usize));
        let is_test = engine == Engine::Loops || probe::is_software(device);
        let sms = if is_test { EMULATED_SMS } else { cube::processors(&device.client()) };
        let parallel_cubes = CUBES_PER_SM * sms;
        let parallel_segments = parallel_cubes / (problem.value_heads * value_blocks);
        let Description { checkpoint_interval, min_split_gain, .. } = *problem.description();
        let rules =
            Rules { parallel_segments, least_gain: min_split_gain, interval_chunks: checkpoint_interval };
        let plan = Self {
            problem: problem.clone(),
            device: device.clone(),
            engine,
            shared_bytes,
            parallel_cubes,
            schedule: Schedule::new(&problem.sequences, rules),
            key_blocks,
            value_blocks,
        };
        let keys = Spec::new([problem.sequences.tokens(), problem.key_heads, key_size], problem.dtype);
        plan.check_tiles("the keys", &keys)?;
        plan.check_tiles("the output", &problem.output())?;
        plan.check_tiles("the saved states", &plan.states())?;
        plan.check_floats("the state", &problem.state(), 1)?;
        plan.check_floats("the segments' states", &plan.locals(), 4)?;
        plan.check_floats("the segments' transitions", &plan.transitions(), 4)?;
        Ok(plan)
    }

    /// The [`Schedule::table`] of a packed batch.
    pub fn table(&self, beside: &CubeTensor) -> Option<CubeTensor> {
        let schedule @ Schedule { rules, .. } = self.schedule;
        let key = ("schedule", vec![rules.parallel_segments, rules.least_gain, rules.interval_chunks]);
        self.problem.sequences.table(beside, key, move |sequences| schedule.table(sequences))
    }

    /// Checks the size of a buffer that is moved in 16-byte vectors.
    pub fn check_tiles(&self, name: &str, spec: &Spec) -> Result<(), String> {
        cube::check_fits(&self.device, name, spec, 16 / spec.dtype.size())
    }

    pub fn check_floats(&self, name: &str, spec: &Spec, per_access: usize) -> Result<(), String> {
        cube::check_fits(&self.device, name, spec, per_access)
    }

    /// Checks that `cubes` cubes can each have `bytes` of shared memory.
    pub fn check_smem(&self, cubes: usize, bytes: u32) -> Result<(), String> {
        if bytes > self.shared_bytes {
            let Self { shared_bytes, problem: Problem { key_size, .. }, .. } = self;
            return Err(format!(
                "keys of size {key_size} need {bytes} bytes of shared memory, but the device has {shared_bytes}"
            ));
        }
        self.check_floats("the emulation's scratch space", &self.engine.scratch(cubes, bytes), 1)
    }

    pub fn has_smem(&self, bytes: u32) -> bool {
        bytes <= self.shared_bytes
    }

    /// Two stages if their `bytes` fit in shared memory, and otherwise one.
    pub fn stages(&self, bytes: impl Fn(u32) -> u32) -> u32 {
        if self.engine.shares_tiles() && self.has_smem(bytes(2)) { 2 } else { 1 }
    }

    /// The number of pairs of a chunk and a value head.
    pub fn items(&self) -> usize {
        self.schedule.chunks * self.problem.value_heads
    }

    /// The number of pairs of a chunk and a key head.
    pub fn key_items(&self) -> usize {
        self.schedule.chunks * self.problem.key_heads
    }

    /// Whether a segment's transition is a matrix, and not just a decay.
    pub fn is_dense(&self) -> bool {
        self.problem.description().form.has_probe()
    }

    /// The blocks of columns that a forward summary walks beside the values.
    pub fn transition_blocks(&self) -> usize {
        if self.schedule.is_split() && self.is_dense() { self.key_blocks } else { 0 }
    }

    /// The number of cubes in a scan with this many blocks for each segment and head.
    pub fn walks(&self, blocks: usize) -> usize {
        self.schedule.segments * self.problem.value_heads * blocks
    }

    /// Checks that every launch of a scan can have `bytes` of shared memory.
    pub fn check_scan_smem(&self, bytes: u32) -> Result<(), String> {
        self.check_smem(self.walks(self.value_blocks + self.transition_blocks()), bytes)
    }

    pub fn locals(&self) -> Spec {
        self.summaries(self.key_blocks * self.value_blocks)
    }

    pub fn transitions(&self) -> Spec {
        self.summaries(if self.is_dense() { self.key_blocks.pow(2) } else { 1 })
    }

    fn summaries(&self, fragments: usize) -> Spec {
        let floats = self.schedule.summaries * self.problem.value_heads * fragments * (SIDE * SIDE) as usize;
        Spec::new([floats.max(4)], DType::F32)
    }

    /// A buffer with this many operand tiles for each item.
    pub fn tiles(&self, per_item: usize) -> Spec {
        self.tile_buffer(self.items() * per_item)
    }

    pub fn tile_buffer(&self, tiles: usize) -> Spec {
        Spec::new([tiles.max(1), SIDE as usize, SIDE as usize], self.engine.tile_dtype())
    }

    /// A state for each interval and value head.
    pub fn states(&self) -> Spec {
        self.tile_buffer(
            self.schedule.intervals * self.problem.value_heads * self.key_blocks * self.value_blocks,
        )
    }

    /// A buffer with this many f32 vectors for each item.
    pub fn vectors(&self, per_item: usize) -> Spec {
        self.vector_buffer(self.items() * per_item)
    }

    pub fn vector_buffer(&self, vectors: usize) -> Spec {
        Spec::new([vectors.max(1), SIDE as usize], DType::F32)
    }
}
