//! The processes of a data-parallel job. All that they say to each other through MPI is here.

use std::{env, ops::Range};

use crate::Error;

/// How Open MPI, MPICH and Slurm tell a process the size of its job.
const SIZE_VARIABLES: [&str; 3] = ["OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "SLURM_STEP_NUM_TASKS"];

/// This process's place among those that train one model, each on its own rows of every step.
///
/// The default is a process alone.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Ranks {
    index: usize,
    count: usize,
}

impl Default for Ranks {
    fn default() -> Self {
        Self { index: 0, count: 1 }
    }
}

impl Ranks {
    /// Joins the other processes that `mpirun` or `srun` started, if there are any. That needs the
    /// `mpi` feature, and can be done once.
    pub fn join() -> Result<Self, Error> {
        let size = SIZE_VARIABLES.iter().find_map(|name| env::var(name).ok()?.parse().ok());
        let Some(count @ 2..) = size else { return Ok(Self::default()) };
        let index = world::join(count).map_err(|reason| {
            Error::unsupported("Ranks::join", format!("this is one of {count} processes, but {reason}"))
        })?;
        Ok(Self { index, count })
    }

    /// Waits for the others, and ends the job well. A process that fails should exit without this,
    /// so that the launcher ends the others.
    pub fn leave(self) {
        if self.count > 1 {
            world::leave();
        }
    }

    /// This process's number, from 0. Only the first reports.
    pub fn index(self) -> usize {
        self.index
    }

    /// The number of processes.
    pub fn count(self) -> usize {
        self.count
    }

    /// This process's share of a step's `rows`, which must be a multiple of the count.
    pub fn share(self, rows: usize) -> Range<usize> {
        self.index * (rows / self.count)..(self.index + 1) * (rows / self.count)
    }

    /// Replaces each value by its sum over the ranks.
    pub(crate) fn sum(self, values: &mut [f32]) {
        if self.count > 1 {
            world::sum(values);
        }
    }

    /// The largest of the ranks' values.
    pub(crate) fn max(self, value: usize) -> usize {
        if self.count > 1 { world::max(value as u64) as usize } else { value }
    }

    /// Whether it holds on any rank.
    pub(crate) fn any(self, holds: bool) -> bool {
        self.max(holds.into()) > 0
    }

    /// The first rank on which it holds.
    pub(crate) fn first(self, holds: bool) -> Option<usize> {
        let from_end = self.max(if holds { self.count - self.index } else { 0 });
        (from_end > 0).then(|| self.count - from_end)
    }

    /// As [`sum`](Self::sum), for the `owner` alone. The others' values stay as they are.
    pub(crate) fn sum_at(self, owner: usize, values: &mut [f32]) {
        if self.count > 1 {
            world::sum_at(owner, values);
        }
    }

    /// Gives every rank the `owner`'s bytes, which must be as many as its own.
    pub(crate) fn broadcast(self, owner: usize, bytes: &mut [u8]) {
        if self.count > 1 {
            world::broadcast(owner, bytes);
        }
    }

    /// The `owner`'s text.
    pub(crate) fn broadcast_text(self, owner: usize, text: &str) -> String {
        let mut bytes = if self.index == owner { text.as_bytes().to_vec() } else { Vec::new() };
        bytes.resize(self.max(bytes.len()), 0);
        self.broadcast(owner, &mut bytes);
        String::from_utf8_lossy(&bytes).into()
    }

    pub(crate) fn wait_for_all(self) {
        self.max(0);
    }

    /// Gives the first rank the others' values after its own, in order.
    pub(crate) fn gather(self, values: &mut Vec<f32>) {
        if self.count > 1 {
            world::gather(values);
        }
    }
}

#[cfg(feature = "mpi")]
mod world {
    use std::{mem, sync::Mutex};

    use mpi::{Threading, collective::SystemOperation, topology::SimpleCommunicator, traits::*};

    /// Keeps a message's count within MPI's 32 bits, and its copy small.
    const MESSAGE_VALUES: usize = 1 << 24;

    /// MPI was told that one thread calls it at a time.
    fn with_world<T>(work: impl FnOnce(SimpleCommunicator) -> T) -> T {
        static TURN: Mutex<()> = Mutex::new(());
        let _turn = TURN.lock().expect("no call to MPI has panicked");
        work(SimpleCommunicator::world())
    }

    pub fn join(count: usize) -> Result<usize, String> {
        let (universe, threading) =
            mpi::initialize_with_threading(Threading::Serialized).ok_or("MPI has been started before")?;
        // Its drop would wait for the other ranks, which after an error here are waiting for this one.
        mem::forget(universe);
        if threading < Threading::Serialized {
            return Err("this MPI does not support threads".into());
        }
        with_world(|world| match world.size() as usize {
            size if size == count => Ok(world.rank() as usize),
            size => Err(format!("MPI finds {size}: use this MPI's own mpirun, or srun --mpi=pmix")),
        })
    }

    pub fn leave() {
        with_world(|world| world.barrier());
        // SAFETY: `join` started MPI, and no other thread is inside it.
        with_world(|_| unsafe { mpi::ffi::MPI_Finalize() });
    }

    pub fn sum(values: &mut [f32]) {
        with_world(|world| {
            for sums in values.chunks_mut(MESSAGE_VALUES) {
                let own = sums.to_vec();
                world.all_reduce_into(&own[..], sums, SystemOperation::sum());
            }
        });
    }

    pub fn sum_at(owner: usize, values: &mut [f32]) {
        with_world(|world| {
            let root = world.process_at_rank(owner as i32);
            for sums in values.chunks_mut(MESSAGE_VALUES) {
                if world.rank() == root.rank() {
                    let own = sums.to_vec();
                    root.reduce_into_root(&own[..], sums, SystemOperation::sum());
                } else {
                    root.reduce_into(&*sums, SystemOperation::sum());
                }
            }
        });
    }

    pub fn broadcast(owner: usize, bytes: &mut [u8]) {
        with_world(|world| {
            let root = world.process_at_rank(owner as i32);
            bytes.chunks_mut(MESSAGE_VALUES).for_each(|bytes| root.broadcast_into(bytes));
        });
    }

    pub fn max(value: u64) -> u64 {
        let mut largest = 0;
        with_world(|world| world.all_reduce_into(&value, &mut largest, SystemOperation::max()));
        largest
    }

    pub fn gather(values: &mut Vec<f32>) {
        with_world(|world| match world.rank() {
            0 => (1..world.size())
                .for_each(|rank| values.extend(world.process_at_rank(rank).receive_vec::<f32>().0)),
            _ => world.process_at_rank(0).send(&values[..]),
        });
    }
}

#[cfg(not(feature = "mpi"))]
mod world {
    const ALONE: &str = "without MPI there is one rank";

    pub fn join(_: usize) -> Result<usize, String> {
        Err("this build lacks the `mpi` feature".into())
    }

    pub fn leave() {
        unreachable!("{ALONE}")
    }

    pub fn sum(_: &mut [f32]) {
        unreachable!("{ALONE}")
    }

    pub fn sum_at(_: usize, _: &mut [f32]) {
        unreachable!("{ALONE}")
    }

    pub fn broadcast(_: usize, _: &mut [u8]) {
        unreachable!("{ALONE}")
    }

    pub fn max(_: u64) -> u64 {
        unreachable!("{ALONE}")
    }

    pub fn gather(_: &mut Vec<f32>) {
        unreachable!("{ALONE}")
    }
}
