//! A ring of stages that Hopper's copy engine fills, for one thread, while teams empty it.

use cubecl::prelude::*;
use cubecl_cpp::cuda::ptx::tensor_map_address;

use super::{Space, lane, ptx::read};

/// 16-bit elements in boxes of one tile, with a tile's swizzle. What lies outside reads as zero.
pub type Source = TensorMap<u16, Tiled>;

/// The space that a ring's barriers take, for each stage.
pub const RING_STAGE_BYTES: u32 = 16;

/// Each stage has one barrier that says that it is full, and one that says that it is free.
/// Both sides number their steps alike, and step `n` has stage `n % stages`.
#[derive(CubeType, Clone, Copy)]
#[expand(derive(Clone, Copy))]
pub struct Ring {
    barriers: u32,
    #[cube(comptime)]
    stages: u32,
}

#[cube]
impl Ring {
    /// Every thread of the cube must call this. `readers` warps will empty each stage.
    pub fn open(space: &Space, barriers: u32, readers: u32, #[comptime] stages: u32) -> Ring {
        let ring = Ring { barriers: space.shared(barriers), stages };
        if UNIT_POS < stages {
            initialise(ring.full(UNIT_POS), 1u32);
            initialise(ring.free(UNIT_POS), readers);
        }
        space.barrier();
        ring
    }

    pub fn stage(&self, step: u32) -> u32 {
        step % self.stages
    }

    /// Waits for a step's stage to be free. It will be full once `bytes` have been [fetched](Self::fetch).
    pub fn claim(&self, step: u32, bytes: u32) {
        wait(self.free(step), 1 - self.parity(step));
        gpu_asm!(
            "mbarrier.arrive.expect_tx.shared::cta.b64 _, [{barrier}], {bytes};",
            barrier = in(_) read::<u32>(self.full(step)), bytes = in(_) read::<u32>(bytes),
            options(explicit_mem, writes_address_space shared),
        );
    }

    /// Starts to copy a box to a tile of a claimed stage.
    pub fn fetch(&self, space: &Space, step: u32, source: &Source, row: u32, column: u32, tile: u32) {
        gpu_asm!(
            "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes",
            "[{tile}], [{source}, {{{column}, {row}}}], [{barrier}];",
            tile = in(_) read::<u32>(space.shared(tile)), source = in(_) tensor_map_address::<u16, Tiled>(source),
            column = in(_) read::<u32>(column), row = in(_) read::<u32>(row), barrier = in(_) read::<u32>(self.full(step)),
            options(explicit_mem, writes_address_space shared),
        );
    }

    pub fn await_full(&self, step: u32) {
        wait(self.full(step), self.parity(step));
    }

    /// Says that this warp has read a step's stage.
    pub fn release(&self, step: u32) {
        if lane() == 0 {
            gpu_asm!(
                "mbarrier.arrive.shared::cta.b64 _, [{barrier}];",
                barrier = in(_) read::<u32>(self.free(step)), options(explicit_mem, writes_address_space shared),
            );
        }
    }

    fn full(&self, step: u32) -> u32 {
        self.barriers + self.stage(step) * RING_STAGE_BYTES
    }

    fn free(&self, step: u32) -> u32 {
        self.full(step) + 8
    }

    fn parity(&self, step: u32) -> u32 {
        step / self.stages % 2
    }
}

#[cube]
fn initialise(barrier: u32, arrivals: u32) {
    gpu_asm!(
        "mbarrier.init.shared::cta.b64 [{barrier}], {arrivals};",
        barrier = in(_) read::<u32>(barrier), arrivals = in(_) read::<u32>(arrivals),
        options(explicit_mem, writes_address_space shared),
    );
}

/// Waits until the phase of this parity is over. A new barrier counts as having ended an odd one.
#[cube]
fn wait(barrier: u32, parity: u32) {
    gpu_asm!(
        "{{ .reg .pred done; again: mbarrier.try_wait.parity.shared::cta.b64 done, [{barrier}], {parity};",
        "@!done bra again; }}",
        barrier = in(_) read::<u32>(barrier), parity = in(_) read::<u32>(parity),
        options(explicit_mem, writes_address_space shared),
    );
}
