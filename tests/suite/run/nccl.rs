//! NCCL between ranks that share one GPU. That proves results and ordering, not speed.

use super::{
    assert_close, assert_same, copy,
    process::{Desk, succeeded},
    ranks::{check_a_signal_and_a_death, mpirun},
};
use crate::support::devices;

/// NCCL refuses two ranks on one card only if it takes them for one host. These talk through loopback sockets.
const AS_SEPARATE_HOSTS: &str = "export NCCL_HOSTID=rank-$OMPI_COMM_WORLD_RANK NCCL_SOCKET_IFNAME=lo NCCL_IB_DISABLE=1 \
                                 BURN_RECURRENT_SUM=nccl;";

fn has_cuda() -> bool {
    devices().iter().any(|(name, _)| *name == "cuda")
}

fn check_against_one_process(ranks: usize, settings: &str) {
    let (desk, script) = (Desk::new(), format!("{AS_SEPARATE_HOSTS} exec \"$0\" \"$@\""));
    let run = |ranks, flags: &str| {
        let flags = format!("{flags} --device cuda");
        let text = succeeded(mpirun(&desk, ranks, &["sh", "-c", &script], &flags).output().unwrap());
        assert!(settings.contains("--shard-gradients") || !text.contains("not replayed"), "{text}");
    };
    let job = format!(
        "--config job.toml --steps 9 --warm-up 2 --batch-size 2 --precision f32 --sample-bytes 0 {settings}"
    );
    desk.run(&format!("{job} --device cuda --accumulate 4 --out one"));
    let job = format!("{job} --accumulate {}", 4 / ranks);
    run(ranks, &format!("{job} --out whole"));
    assert_close(&desk.path("whole"), &desk.path("one"), 1e-4);

    // Its first steps are not replayed, and the whole run's are.
    run(ranks, &format!("{job} --out broken --stop-after 5 --replay false"));
    let other = copy(&desk.path("broken"));
    run(ranks, "--resume --out broken --replay true");
    assert_same(&desk.path("broken"), &desk.path("whole"));
    run(6 - ranks, &format!("--resume --out {} --accumulate {}", other.path().display(), ranks / 2));
    assert_close(other.path(), &desk.path("one"), 1e-4);
}

#[test]
#[cfg_attr(not(feature = "cuda"), ignore = "needs the cuda feature")]
fn two_ranks_match_one_process_and_resume_exactly_or_as_four() {
    if has_cuda() {
        check_against_one_process(2, "--optimizer muon --learning-rate 0.02");
    }
}

#[test]
#[cfg_attr(not(feature = "cuda"), ignore = "needs the cuda feature")]
fn four_ranks_match_one_process_and_resume_exactly_or_as_two() {
    if has_cuda() {
        check_against_one_process(4, "--optimizer adamw --learning-rate 0.02");
    }
}

#[test]
#[cfg_attr(not(feature = "cuda"), ignore = "needs the cuda feature")]
fn ranks_with_sharded_gradients_do_the_same() {
    if has_cuda() {
        check_against_one_process(2, "--shard-gradients --width 32 --layers 6 --learning-rate 0.003");
    }
}

#[test]
#[cfg_attr(not(feature = "cuda"), ignore = "needs the cuda feature")]
fn a_signal_and_a_death_among_two_ranks() {
    if has_cuda() {
        check_a_signal_and_a_death(2, AS_SEPARATE_HOSTS, "cuda");
    }
}

#[test]
#[cfg_attr(not(feature = "cuda"), ignore = "needs the cuda feature")]
fn a_signal_and_a_death_among_four_ranks() {
    if has_cuda() {
        check_a_signal_and_a_death(4, AS_SEPARATE_HOSTS, "cuda");
    }
}
