//! Data parallelism on CPU and wgpu ranks, under Open MPI's `mpirun`.

use std::{env, fs, path::Path, process::Command};

use burn::tensor::DType;
use burn_recurrent::train::{Batch, ClippedAdamWConfig, Ranks, TrainerConfig};
use safetensors::SafeTensors;

use super::{
    assert_close, assert_same, copy, cpu, files, metrics,
    process::{Desk, failed, succeeded},
    series, tuning,
};
use crate::{
    blocks::harness::weights,
    models::{hybrid, tokens, with_random_weights},
    support::{Report, Tolerance, devices},
};

/// Every rank is on this machine, and they talk through shared memory.
pub const MPIRUN: &str = "mpirun --allow-run-as-root --oversubscribe --bind-to none --timeout 200 --mca pml ob1 \
                          --mca btl self,vader --mca mpi_yield_when_idle 1 -n";

pub fn mpirun(desk: &Desk, ranks: usize, prefix: &[&str], flags: &str) -> Command {
    let count = ranks.to_string();
    let launcher =
        Vec::from_iter(MPIRUN.split_whitespace().chain([count.as_str()]).chain(prefix.iter().copied()));
    desk.command(&launcher, flags)
}

fn run(desk: &Desk, ranks: usize, flags: &str) -> String {
    succeeded(mpirun(desk, ranks, &[], flags).output().expect("mpirun is installed"))
}

#[test]
fn ranks_match_one_process_and_resume_exactly_or_in_another_number() {
    let (desk, job) =
        (Desk::new(), "--config job.toml --steps 9 --warm-up 2 --learning-rate 0.02 --batch-size 2");
    desk.run(&format!("{job} --accumulate 4 --out one"));
    for (ranks, batches) in [(2, 2), (4, 1)] {
        let job = format!("{job} --accumulate {batches}");
        let [whole, broken] = ["whole", "broken"].map(|name| format!("{name}-{ranks}"));
        assert_eq!(run(&desk, ranks, &format!("{job} --out {whole}")).matches("step 9/9").count(), 1);
        assert_close(&desk.path(&whole), &desk.path("one"), 1e-4);

        // Midway through the windows over which each row carries its state.
        run(&desk, ranks, &format!("{job} --out {broken} --stop-after 3"));
        let other = copy(&desk.path(&broken));
        run(&desk, ranks, &format!("--resume --out {broken}"));
        assert_same(&desk.path(&broken), &desk.path(&whole));

        let flags = format!("--resume --out {} --accumulate {}", other.path().display(), 3 - batches);
        run(&desk, 6 - ranks, &flags);
        assert_close(other.path(), &desk.path("one"), 1e-4);
    }
}

fn shard_sizes(checkpoint: &Path) -> Vec<usize> {
    let values = |bytes: &[u8]| {
        let tensors = SafeTensors::deserialize(bytes).unwrap().tensors();
        tensors
            .iter()
            .filter(|(name, _)| name != "adamw.corrections")
            .map(|(_, tensor)| tensor.data().len() / 4)
            .sum()
    };
    files(checkpoint)
        .iter()
        .filter(|(name, _)| name.starts_with("optimizer"))
        .map(|(_, bytes)| values(bytes))
        .collect()
}

/// The gradients' norm is clipped, so each rank needs the others' too.
#[test]
fn each_rank_keeps_and_saves_only_its_share_of_either_optimizer() {
    let desk = Desk::new();
    for optimizer in ["adamw", "muon"] {
        let job = format!(
            "--config job.toml --arch gated-delta --width 32 --layers 4 --steps 6 --learning-rate 0.003 --batch-size 1 --sample-bytes 0 --optimizer {optimizer}"
        );
        let [one, three, broken] = ["one", "three", "broken"].map(|name| format!("{name}-{optimizer}"));
        desk.run(&format!("{job} --accumulate 3 --out {one}"));
        run(&desk, 3, &format!("{job} --out {three}"));
        assert_close(&desk.path(&three), &desk.path(&one), 1e-4);
        assert!(series(&desk.path(&one), "gradient_norm").iter().any(|&(_, norm)| norm > 1.0));
        let [alone, shares] =
            [&one, &three].map(|run| shard_sizes(&desk.path(run).join("checkpoints/step-00000006")));
        assert!(shares.len() == 3 && shares.iter().sum::<usize>() == alone[0], "{shares:?} of {alone:?}");
        assert!(shares.iter().all(|&share| share < alone[0] * 2 / 5), "{shares:?}");

        run(&desk, 3, &format!("{job} --out {broken} --save-every 2 --stop-after 4"));
        // Without one shard, the checkpoint before is taken.
        fs::remove_file(desk.path(&broken).join("checkpoints/step-00000004/optimizer-2.safetensors"))
            .unwrap();
        let other = copy(&desk.path(&broken));
        assert!(run(&desk, 3, &format!("--resume --out {broken}")).contains("resumed  after step 2"));
        assert_same(&desk.path(&broken), &desk.path(&three));
        // Neither a resume nor a branch needs a flag to keep the rows of a step.
        desk.run(&format!("--resume --out {}", other.path().display()));
        assert!(
            desk.run(&format!("--branch-from {three} --out branch-{optimizer}"))
                .contains("1 steps of 3 x 8 tokens")
        );
        assert_close(other.path(), &desk.path(&one), 1e-4);
    }
}

/// A loop of the user's own may join the ranks late, give them different numbers of batches, and train in f64.
#[test]
fn uneven_ranks_of_a_trainer_match_one_process() {
    const TEST: &str = "run::ranks::uneven_ranks_of_a_trainer_match_one_process";
    if env::var_os("OMPI_COMM_WORLD_SIZE").is_none() {
        let mut line = MPIRUN.split_whitespace();
        let mut job = Command::new(line.next().unwrap());
        let text = succeeded(
            job.args(line)
                .arg("2")
                .arg(env::current_exe().unwrap())
                .args([TEST, "--exact"])
                .output()
                .unwrap(),
        );
        return assert_eq!(text.matches("1 passed").count(), 2, "{text}");
    }
    let (ranks, device) = (Ranks::join().unwrap(), cpu());
    let batch = |index: i32| {
        Batch::new(tokens(1, index..index + 6, &device), tokens(1, index + 1..index + 7, &device)).stateless()
    };
    for dtype in [DType::F32, DType::F64] {
        let config = TrainerConfig::new(ClippedAdamWConfig::new().with_epsilon(1e-2));
        let [mut alone, mut shared] =
            [(); 2].map(|()| config.init(with_random_weights(&hybrid(11, 8), &device, dtype)).unwrap());
        [&mut alone, &mut shared].into_iter().for_each(|trainer| drop(trainer.step(0.02, batch(3)).unwrap()));
        let mut shared = shared.with_ranks(ranks);
        for _ in 0..3 {
            alone.step_over(0.02, (0..3).map(batch)).unwrap();
            shared.step_over(0.02, [0..1, 1..3][ranks.index()].clone().map(batch)).unwrap();
        }
        let [want, got] = [alone, shared].map(|trainer| weights(&trainer.into_model()));
        Report::default().compare("uneven ranks", format!("{dtype:?}"), &got, &want, |_| Tolerance::F32);
        assert_eq!(got.values().all(|array| *array != array.rounded(DType::F32)), dtype == DType::F64);
    }
    ranks.leave();
}

/// Both ranks share the one GPU, which NCCL refuses: on CUDA this is its fallback.
#[test]
fn ranks_on_a_gpu_match_one_process() {
    let (desk, job) =
        (Desk::new(), "--config job.toml --steps 4 --warm-up 2 --batch-size 2 --sample-bytes 0");
    for (name, _) in devices().into_iter().filter(|(name, _)| *name != "cpu") {
        let job = format!("{job} --device {name} --precision f32 --learning-rate 0.02");
        desk.run(&format!("{job} --accumulate 4 --out one-{name}"));
        let text = run(&desk, 2, &format!("{job} --accumulate 2 --out two-{name}"));
        assert_eq!(
            text.matches("warning  MPI sums the gradients").count(),
            usize::from(name == "cuda"),
            "{text}"
        );
        assert_close(&desk.path(&format!("two-{name}")), &desk.path(&format!("one-{name}")), 1e-4);
    }
}

#[test]
fn ranks_that_insist_on_nccl_without_cuda_all_stop() {
    let desk = Desk::new();
    let mut job = mpirun(&desk, 2, &[], "--config job.toml --steps 2 --out pair");
    let error = failed(job.env("BURN_RECURRENT_SUM", "nccl").output().unwrap()).unwrap_err();
    assert!(error.contains("BURN_RECURRENT_SUM is nccl, but the model is not on a CUDA device"), "{error}");
}

/// The ranks' rows hold different numbers of answer tokens.
#[test]
fn ranks_fine_tune_as_one_process_and_resume_exactly() {
    let desk = tuning::desk();
    let job = format!("{} --data answers.jsonl --lora 2 --steps 6 --learning-rate 0.02", tuning::JOB);
    desk.run(&format!("{job} --batch-size 4 --out one"));
    run(&desk, 2, &format!("{job} --batch-size 1 --accumulate 2 --val-every 6 --out whole"));
    run(&desk, 2, &format!("{job} --batch-size 1 --accumulate 2 --val-every 6 --out broken --stop-after 3"));
    run(&desk, 2, "--resume --out broken");
    assert_same(&desk.path("broken"), &desk.path("whole"));
    assert_close(&desk.path("one"), &desk.path("whole"), 1e-4);
}

#[test]
fn ranks_that_differ_are_refused() {
    let desk = Desk::new();
    let own_seed = "TEST_PRETRAIN_ARGUMENTS=\"$TEST_PRETRAIN_ARGUMENTS --seed $OMPI_COMM_WORLD_RANK\" exec \"$0\" \"$@\"";
    let mut job = mpirun(&desk, 2, &["sh", "-c", own_seed], "--config job.toml --steps 2 --out pair");
    let error = failed(job.output().unwrap()).unwrap_err();
    assert!(error.contains("`ranks` differ") && !desk.path("pair").exists(), "{error}");
}

#[test]
fn a_signal_to_one_rank_saves_all_and_a_rank_that_dies_ends_the_job() {
    check_a_signal_and_a_death(2, "", "cpu");
}

/// Each rank's shell runs `setup` first.
pub fn check_a_signal_and_a_death(ranks: usize, setup: &str, device: &str) {
    let (desk, job) = (Desk::new(), "--config job.toml --steps 1000000 --val-every 1000000 --warm-up 5");
    let script = format!("{setup} echo $$ > rank-$OMPI_COMM_WORLD_RANK; exec \"$0\" \"$@\"");
    let command = |flags: &str| {
        mpirun(&desk, ranks, &["sh", "-c", &script], &format!("{flags} --device {device} --precision f32"))
    };
    let run = |flags: &str| succeeded(command(flags).output().unwrap());
    for (signal, flags) in [("TERM", job), ("KILL", "--resume")] {
        let steps = if signal == "TERM" { 0 } else { metrics(&desk.path("broken")).len() };
        let mut child = command(&format!("{flags} --save-every 4 --out broken")).spawn().unwrap();
        desk.wait_for_step(&mut child, "broken", steps + 10);
        let second = fs::read_to_string(desk.path("rank-1")).unwrap();
        assert!(
            Command::new("sh").args(["-c", &format!("kill -{signal} {second}")]).status().unwrap().success()
        );
        let output = child.wait_with_output().unwrap();
        let is_saved = String::from_utf8_lossy(&output.stdout).contains("stopped  after step");
        let want = if signal == "TERM" { (Some(143), true) } else { (Some(137), false) };
        assert_eq!((output.status.code(), is_saved), want, "{output:?}");
    }
    let last = fs::read_to_string(desk.path("broken/metrics.jsonl")).unwrap().lines().count() + 2;
    assert!(!run(&format!("--resume --out broken --stop-after {last}")).contains("warning"));
    run(&format!("{job} --out whole --stop-after {last}"));
    assert_same(&desk.path("broken"), &desk.path("whole"));
}
