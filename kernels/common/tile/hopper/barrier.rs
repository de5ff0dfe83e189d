//! Hopper's barriers in shared memory, which count bytes as well as threads, and a cluster's own.

use cubecl::prelude::*;

use crate::common::tile::ptx::read;

/// The shared memory that a barrier takes.
pub const BYTES: u32 = 8;

#[cube]
pub fn initialise(barrier: u32, arrivals: u32) {
    gpu_asm!(
        "mbarrier.init.shared::cta.b64 [{barrier}], {arrivals};",
        barrier = in(_) read::<u32>(barrier), arrivals = in(_) read::<u32>(arrivals),
        options(explicit_mem, writes_address_space shared),
    );
}

/// Arrives, and makes the phase wait for this many more bytes.
#[cube]
pub fn expect(barrier: u32, bytes: u32) {
    gpu_asm!(
        "mbarrier.arrive.expect_tx.shared::cta.b64 _, [{barrier}], {bytes};",
        barrier = in(_) read::<u32>(barrier), bytes = in(_) read::<u32>(bytes),
        options(explicit_mem, writes_address_space shared),
    );
}

/// Waits until the phase of this parity is over. A new barrier counts as having ended an odd one.
#[cube]
pub fn wait(barrier: u32, parity: u32) {
    gpu_asm!(
        "{{ .reg .pred done; again: mbarrier.try_wait.parity.shared::cta.b64 done, [{barrier}], {parity};",
        "@!done bra again; }}",
        barrier = in(_) read::<u32>(barrier), parity = in(_) read::<u32>(parity),
        options(explicit_mem, writes_address_space shared),
    );
}

/// Waits for every thread of the cluster.
#[cube]
pub fn meet_cluster() {
    gpu_asm!(
        "barrier.cluster.arrive; barrier.cluster.wait;",
        options(explicit_mem, writes_address_space shared),
    );
}
