//! Whole training loops.

use std::{
    alloc::{GlobalAlloc, Layout, System},
    env, fs,
    sync::atomic::{AtomicUsize, Ordering::Relaxed},
    thread,
};

use burn::{
    module::Module,
    tensor::{Device, Tensor},
};
use burn_recurrent::{
    blocks::{GatedMlpConfig, Precision},
    checkpoints::{self, WEIGHTS_FILE},
    device::{has_bf16, prefers_bf16},
    models::LanguageModelConfig,
    train::{Batch, ClippedAdamWConfig, Step, Trainer, TrainerConfig},
};

use super::{hybrid, tokens};
use crate::{
    blocks::harness::weights,
    support::{Logs, devices, in_fresh_process},
};

pub const TIME: usize = 36;

/// Two rows that repeat every 19 tokens.
pub fn window(index: usize, device: &Device) -> Batch {
    let [inputs, targets] = [index * TIME, index * TIME + 1].map(|start| {
        let places = (start..start + TIME).chain(start + 5..start + 5 + TIME);
        tokens(2, places.map(|place| ((place % 19).pow(2) % 32) as i32), device)
    });
    Batch::new(inputs, targets)
}

/// Trains on one window after another, carrying the state.
struct Run {
    trainer: Trainer,
    device: Device,
    steps: usize,
}

impl Run {
    /// Other tests share the GPU, so only a process of its own may `replay`.
    fn new(config: &LanguageModelConfig, device: &Device, replay: bool) -> Self {
        let trainer = TrainerConfig::new(ClippedAdamWConfig::new()).with_replay(replay);
        Self {
            trainer: trainer.init(config.init_with_seed(7, device)).unwrap(),
            device: device.clone(),
            steps: 0,
        }
    }

    fn step(&mut self) -> Step {
        self.steps += 1;
        self.trainer.step(2e-3, window(self.steps - 1, &self.device).continuing(true)).unwrap()
    }
}

#[test]
fn every_device_follows_the_cpus_losses_and_repeats_itself() {
    let train = |precision, device: &Device| {
        let mut run = Run::new(&hybrid(32, 64).with_precision(precision), device, false);
        (Vec::from_iter((0..10).map(|_| run.step().loss.into_scalar::<f32>())), weights(&run.trainer.model()))
    };
    let (want, _) = train(Precision::Input, &Device::flex().autodiff());
    assert!(want[9] < 0.6 * want[0], "the model does not learn: {want:?}");
    let follows =
        |got: &[f32], tolerance| got.iter().zip(&want).all(|(got, want)| (got - want).abs() < tolerance);

    for (name, device) in devices() {
        let (got, _) = train(Precision::Input, &device.clone().autodiff().gradient_checkpointing());
        let is_close = if name == "cpu" { got == want } else { follows(&got, 1e-3) };
        assert!(is_close, "{name} with gradient checkpointing: {got:?}, not {want:?}");
        let in_bf16 = has_bf16(&device).then_some((Precision::Bf16, 2e-2));
        for (precision, tolerance) in [(Precision::Input, 1e-3)].into_iter().chain(in_bf16) {
            let [first, second] = [(); 2].map(|()| train(precision, &device.clone().autodiff()));
            assert!(follows(&first.0, tolerance), "{name} with {precision:?}: {:?}, not {want:?}", first.0);
            assert!(first == second, "two runs differ on {name} with {precision:?}");
        }
    }
}

/// The fresh process replays a graph, and this one does not.
#[test]
fn two_processes_save_the_same_bytes() {
    let steps = env::var("TEST_STEPS").map_or(4, |steps| steps.parse().expect("TEST_STEPS is a number"));
    let files = |replay| {
        let file = |(name, device): (_, Device)| {
            let precision = if prefers_bf16(&device) { Precision::Bf16 } else { Precision::Input };
            let mut run = Run::new(&hybrid(32, 64).with_precision(precision), &device.autodiff(), replay);
            let last = (0..steps).map(|_| run.step().replayed).fold(false, |_, replayed| replayed);
            assert_eq!(last, replay && name != "cpu", "whether the last step on {name} was replayed");
            let folder = tempfile::tempdir().unwrap();
            checkpoints::save(&run.trainer.into_model(), folder.path()).unwrap();
            format!("{name} {:?}\n", fs::read(folder.path().join(WEIGHTS_FILE)).unwrap())
        };
        devices().into_iter().map(file).collect::<String>()
    };
    let test = concat!(module_path!(), "::two_processes_save_the_same_bytes");
    let Some(theirs) = in_fresh_process(test, || files(true)) else { return };
    for ours in files(false).lines() {
        assert!(theirs.lines().any(|line| line == ours), "the files differ on {ours:.4}");
    }
}

#[test]
fn a_trainer_that_moves_to_another_thread_trains_the_same() {
    in_fresh_process(
        concat!(module_path!(), "::a_trainer_that_moves_to_another_thread_trains_the_same"),
        || {
            let logs = Logs::capture();
            let finish =
                |mut run: Run| ([(); 4].map(|()| run.step().replayed)[3], weights(&run.trainer.model()));
            for (name, device) in devices() {
                let [moving, staying] =
                    [(); 2].map(|()| Run::new(&hybrid(32, 64), &device.clone().autodiff(), true));
                let (moved, got) = thread::spawn(move || finish(moving)).join().unwrap();
                let warnings = logs.take_containing("made on another thread").len();
                let (stayed, want) = finish(staying);
                assert!(got == want, "the weights differ on {name}");
                assert_eq!(
                    (moved, stayed, warnings),
                    (name == "wgpu", name != "cpu", usize::from(name == "cuda"))
                );
            }
            String::new()
        },
    );
}

#[test]
fn memory_stays_flat_with_a_carried_state_and_evaluation() {
    in_fresh_process(
        concat!(module_path!(), "::memory_stays_flat_with_a_carried_state_and_evaluation"),
        || {
            for (name, device) in devices() {
                // A leak on the host shows on the CPU, and software Vulkan would take minutes.
                let (windows, width) = if name == "cpu" { (1000, 4) } else { (30, 64) };
                let mut run = Run::new(&hybrid(32, width), &device.clone().autodiff(), true);
                let mut after = |windows| {
                    for window in 0..windows {
                        assert!(run.step().loss.into_scalar::<f32>().is_finite());
                        if window % 10 == 0 {
                            run.trainer
                                .model()
                                .valid()
                                .forward(tokens(2, [1; 2 * TIME], &device), None)
                                .0
                                .into_data();
                        }
                    }
                    device.sync().unwrap();
                    let on_device =
                        || device.memory_pool_usage().expect("a GPU has a pool").bytes_in_use as usize;
                    if name == "cpu" { HEAP_BYTES.load(Relaxed) } else { on_device() }
                };
                let (early, late) = (after(10), after(windows - 10));
                assert!(0 < early && late <= early + early / 20, "{early} bytes grew to {late} on {name}");
            }
            String::new()
        },
    );
}

#[test]
fn a_gpu_does_not_keep_what_the_backward_computes_again() {
    in_fresh_process(
        concat!(module_path!(), "::a_gpu_does_not_keep_what_the_backward_computes_again"),
        || {
            let (tokens, hidden) = (512, 256);
            for (name, device) in devices().into_iter().filter(|(name, _)| *name != "cpu") {
                let device = device.autodiff();
                let in_use = || {
                    device.sync().unwrap();
                    device.memory_pool_usage().expect("a GPU has a pool").bytes_in_use as f64
                };
                let mlp = GatedMlpConfig::new(4).with_hidden_width(Some(hidden)).init(&device);
                let (x, before) = (Tensor::ones([1, tokens, 4], &device), in_use());
                let in_hidden_layers = || ((in_use() - before) / (4 * tokens * hidden) as f64).round();
                let y = mlp.forward(x);
                assert_eq!(in_hidden_layers(), 2.0, "only the two projections should be kept on {name}");
                let _gradients = y.clone().backward();
                assert_eq!(in_hidden_layers(), 0.0, "after the backward on {name}");
            }
            String::new()
        },
    );
}

pub static HEAP_BYTES: AtomicUsize = AtomicUsize::new(0);

#[global_allocator]
static ALLOCATOR: Counting = Counting;

struct Counting;

// SAFETY: every call goes to the system's allocator unchanged.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        HEAP_BYTES.fetch_add(layout.size(), Relaxed);
        // SAFETY: the caller's promises about `layout` are the ones needed here.
        unsafe { System.alloc(layout) }
    }

    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        HEAP_BYTES.fetch_add(layout.size(), Relaxed);
        // SAFETY: as for `alloc`.
        unsafe { System.alloc_zeroed(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        HEAP_BYTES.fetch_sub(layout.size(), Relaxed);
        // SAFETY: `pointer` came from `System`, with this layout.
        unsafe { System.dealloc(pointer, layout) }
    }
}
