//! A pipeline of stages that TMA fills, for the warps of one warpgroup, while other warpgroups empty it.
//!
//! The cubes of a cluster may step through their pipelines together, so that one copy can fill a tile in each.

use cubecl::prelude::*;
use cubecl_cpp::cuda::ptx::tensor_map_address;

use super::barrier;
use crate::common::tile::{SharedMemory, WARPS, lane, ptx::read};

/// 16-bit elements in boxes as wide as a tile, with a tile's swizzle. What lies outside reads as zero.
pub type Source = TensorMap<u16, Tiled>;

/// What [`LoadPipeline::fetch`] takes for a source.
#[cube]
pub fn address_of(source: &Source) -> u64 {
    tensor_map_address::<u16, Tiled>(source)
}

/// The cubes of a cluster, in any kernel that has a pipeline.
pub const CLUSTER_CUBES: u32 = 2;

/// The shared memory that a pipeline's barriers take, for each stage.
pub const PIPELINE_STAGE_BYTES: u32 = 2 * barrier::BYTES;

/// Each stage has one barrier that says that it is full, and one that says that it is free.
/// Both sides number their steps alike, and step `n` has stage `n % stages`.
#[derive(CubeType, Clone, Copy)]
#[expand(derive(Clone, Copy))]
pub struct LoadPipeline {
    barriers: u32,
    #[cube(comptime)]
    stages: u32,
    /// 1, or all of a [`CLUSTER_CUBES`].
    cubes: u32,
}

#[cube]
impl LoadPipeline {
    /// Every thread of the `cubes` cubes that step together must call this. In each, `readers` warps will empty each stage.
    pub fn open(
        smem: &SharedMemory,
        barriers: u32,
        readers: u32,
        cubes: u32,
        #[comptime] stages: u32,
    ) -> LoadPipeline {
        let pipeline = LoadPipeline { barriers: smem.shared(barriers), stages, cubes };
        if UNIT_POS < stages {
            barrier::initialise(pipeline.full(UNIT_POS), WARPS);
            barrier::initialise(pipeline.free(UNIT_POS), readers * cubes);
        }
        smem.barrier();
        pipeline.meet();
        pipeline
    }

    /// Waits for every thread of those cubes. A cube must not end while another may still signal it.
    pub fn meet(&self) {
        if self.cubes > 1 {
            barrier::meet_cluster();
        }
    }

    pub fn stage(&self, step: u32) -> u32 {
        step % self.stages
    }

    /// Waits for a step's stage to be free. It will be full once each warp of a warpgroup has claimed it,
    /// and the `bytes` of all those claims have arrived.
    pub fn claim(&self, step: u32, bytes: u32) {
        barrier::wait(self.free(step), 1 - self.parity(step));
        barrier::expect(self.full(step), bytes);
    }

    /// Starts to copy a box of 64 rows to a tile of a claimed stage, in every cube of the cluster if `to_all` is set.
    #[allow(clippy::too_many_arguments)]
    pub fn fetch(
        &self,
        smem: &SharedMemory,
        step: u32,
        source: u64,
        row: u32,
        column: u32,
        tile: u32,
        #[comptime] to_all: bool,
    ) {
        let suffix = comptime![if to_all { ".multicast::cluster" } else { "" }];
        let mask = comptime![if to_all { format!(", {}", (1 << CLUSTER_CUBES) - 1) } else { String::new() }];
        gpu_asm!(
            "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes{suffix}",
            "[{tile}], [{source}, {{{column}, {row}}}], [{barrier}]{mask};",
            tile = in(_) read::<u32>(smem.shared(tile)), source = in(_) read::<u64>(source),
            column = in(_) read::<u32>(column), row = in(_) read::<u32>(row), barrier = in(_) read::<u32>(self.full(step)),
            options(explicit_mem, writes_address_space shared),
        );
    }

    pub fn await_full(&self, step: u32) {
        barrier::wait(self.full(step), self.parity(step));
    }

    /// Says that this warp has read a step's stage.
    pub fn release(&self, step: u32) {
        if self.cubes > 1 {
            if lane() < CLUSTER_CUBES {
                gpu_asm!(
                    "{{ .reg .b32 remote; mapa.shared::cluster.u32 remote, {barrier}, {cube};",
                    "mbarrier.arrive.shared::cluster.b64 _, [remote]; }}",
                    barrier = in(_) read::<u32>(self.free(step)), cube = in(_) read::<u32>(lane()),
                    options(explicit_mem, writes_address_space shared),
                );
            }
        } else if lane() == 0 {
            gpu_asm!(
                "mbarrier.arrive.shared::cta.b64 _, [{barrier}];",
                barrier = in(_) read::<u32>(self.free(step)), options(explicit_mem, writes_address_space shared),
            );
        }
    }

    fn full(&self, step: u32) -> u32 {
        self.barriers + self.stage(step) * PIPELINE_STAGE_BYTES
    }

    fn free(&self, step: u32) -> u32 {
        self.full(step) + barrier::BYTES
    }

    fn parity(&self, step: u32) -> u32 {
        step / self.stages % 2
    }
}
