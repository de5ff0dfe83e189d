//! Lets the cubes of a Hopper cluster keep the same values in their shared memories.
//!
//! They go in turns. Each sends its share to all, and waits until all of the turn's bytes have reached it.
//! The cluster's own barrier would also wait for every store to global memory.

use cubecl::{
    intrinsic,
    ir::attributes::{EntrypointAbiAttr, EntrypointInterface},
    prelude::*,
};

use super::barrier;
use crate::common::tile::ptx::read;

/// The most cubes that every card with clusters puts in one.
pub const MAX_CLUSTER: usize = 8;
/// The shared memory that a [`Broadcast`] takes. A cube can be a turn ahead of another, so two barriers alternate.
pub const BROADCAST_BYTES: usize = 2 * barrier::BYTES as usize;

#[derive(CubeType)]
pub struct Broadcast {
    barriers: u32,
    turn: RuntimeCell<u32>,
    #[cube(comptime)]
    cubes: u32,
}

#[cube]
impl Broadcast {
    /// Makes the kernel run in clusters of this many neighbouring cubes, all of whose threads must call
    /// this. For a cube alone it does nothing, and the result must not be used.
    pub fn open(barriers: u32, #[comptime] cubes: u32) -> Broadcast {
        if comptime!(cubes > 1) {
            run_in_clusters(cubes);
            if UNIT_POS < 2 {
                barrier::initialise(barriers + UNIT_POS * barrier::BYTES, 1u32);
            }
            barrier::meet_cluster();
        }
        Broadcast { barriers, turn: RuntimeCell::<u32>::new(0u32), cubes }
    }

    /// Writes two or four values to this address in every cube. None may read there during this turn.
    pub fn send<N: Size>(&self, address: u32, values: Vector<f32, N>) {
        let (count, barrier) = (N::value(), self.barrier());
        #[unroll]
        for cube in 0..self.cubes {
            gpu_asm!(
                "{{ .reg .b32 place, signal; mapa.shared::cluster.u32 place, {address}, {cube};",
                "mapa.shared::cluster.u32 signal, {barrier}, {cube};",
                "st.async.shared::cluster.mbarrier::complete_tx::bytes.v{count}.f32 [place], {values}, [signal]; }}",
                address = in(_) read::<u32>(address), barrier = in(_) read::<u32>(barrier),
                cube = in(_) read::<u32>(cube), values = in(_) read::<Vector<f32, N>>(values),
                options(explicit_mem, writes_address_space shared),
            );
        }
    }

    /// Waits until this cube has received the turn's `bytes`. Every thread must call this.
    pub fn end_turn(&self, bytes: u32) {
        if UNIT_POS == 0 {
            barrier::expect(self.barrier(), bytes);
        }
        barrier::wait(self.barrier(), self.turn.read() / 2 % 2);
        self.turn.store(self.turn.read() + 1);
    }

    fn barrier(&self) -> u32 {
        self.barriers + self.turn.read() % 2 * barrier::BYTES
    }
}

/// The `cluster_dim` option takes only a constant, and even a cluster of one needs Hopper.
#[cube]
#[allow(unused_variables)]
fn run_in_clusters(#[comptime] cubes: u32) {
    intrinsic!(|scope| {
        let entry = scope.state().entry_func;
        let abi = entry.get_entrypoint_abi(scope.ctx()).expect("a kernel is an entry point");
        let cluster_dim = Some(CubeDim::new_1d(cubes).into());
        entry.set_entrypoint_abi(scope.ctx_mut(), EntrypointAbiAttr { cluster_dim, ..abi });
    })
}
