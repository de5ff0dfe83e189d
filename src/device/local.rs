use std::env;

/// How Open MPI, MPICH and Slurm number a machine's ranks. Slurm's is last, since every rank that `mpirun`
/// starts inside a Slurm job inherits the same one.
const LOCAL_RANK_VARIABLES: [&str; 3] = ["OMPI_COMM_WORLD_LOCAL_RANK", "MPI_LOCALRANKID", "SLURM_LOCALID"];

/// Which of `visible` GPUs this process should take: its rank on this machine, or 0 if no launcher started it.
///
/// With more ranks than GPUs, they take them in turn. So a rank that was given one GPU takes that one.
pub fn local_gpu(visible: usize) -> usize {
    let rank = LOCAL_RANK_VARIABLES.iter().find_map(|name| env::var(name).ok()?.parse::<usize>().ok());
    rank.unwrap_or(0) % visible.max(1)
}
