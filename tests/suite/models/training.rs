//! Whole training loops.

use std::{
    alloc::{GlobalAlloc, Layout, System},
    sync::atomic::{AtomicUsize, Ordering::Relaxed},
};

use burn::{module::Module, tensor::Device};
use burn_recurrent::{
    blocks::Precision,
    models::{LanguageModel, LanguageModelConfig, ModelState},
    train::{ClippedAdamW, ClippedAdamWConfig, CrossEntropy},
};

use super::{hybrid, tokens};
use crate::{
    blocks::harness::weights,
    support::{devices, in_fresh_process},
};

const TIME: usize = 36;

/// Trains on two rows that repeat every 19 tokens, carrying the state.
struct Run {
    model: LanguageModel,
    optimizer: ClippedAdamW,
    state: Option<ModelState>,
    device: Device,
    place: usize,
}

impl Run {
    fn new(config: &LanguageModelConfig, device: &Device) -> Self {
        let (model, optimizer) =
            (config.init_with_seed(7, device), ClippedAdamWConfig::new().init().unwrap());
        Self { model, optimizer, state: None, device: device.clone(), place: 0 }
    }

    fn step(&mut self) -> f32 {
        let [inputs, targets] = [self.place, self.place + 1].map(|start| {
            let places = (start..start + TIME).chain(start + 5..start + 5 + TIME);
            tokens(2, places.map(|place| ((place % 19).pow(2) % 32) as i32), &self.device)
        });
        let (logits, state) = self.model.forward(inputs, self.state.take());
        let loss = CrossEntropy::new().mean(logits, targets).unwrap();
        self.optimizer.step(2e-3, &mut self.model, loss.backward()).unwrap();
        (self.state, self.place) = (Some(state.detach()), self.place + TIME);
        loss.into_scalar()
    }
}

#[test]
fn every_device_follows_the_cpus_losses_and_repeats_itself() {
    let train = |precision, device: &Device| {
        let mut run = Run::new(&hybrid(32, 64).with_precision(precision), device);
        (Vec::from_iter((0..10).map(|_| run.step())), weights(&run.model))
    };
    let (want, _) = train(Precision::Input, &Device::flex().autodiff());
    assert!(want[9] < 0.6 * want[0], "the model does not learn: {want:?}");
    let follows =
        |got: &[f32], tolerance| got.iter().zip(&want).all(|(got, want)| (got - want).abs() < tolerance);

    let (got, _) = train(Precision::Input, &Device::flex().autodiff().gradient_checkpointing());
    assert_eq!(got, want, "with gradient checkpointing");
    for (name, device) in devices() {
        let in_bf16 = (name != "wgpu").then_some((Precision::Bf16, 2e-2));
        for (precision, tolerance) in [(Precision::Input, 1e-3)].into_iter().chain(in_bf16) {
            let [first, second] = [(); 2].map(|()| train(precision, &device.clone().autodiff()));
            assert!(follows(&first.0, tolerance), "{name} with {precision:?}: {:?}, not {want:?}", first.0);
            assert!(first == second, "two runs differ on {name} with {precision:?}");
        }
    }
}

#[test]
fn memory_stays_flat_with_a_carried_state_and_evaluation() {
    in_fresh_process(
        concat!(module_path!(), "::memory_stays_flat_with_a_carried_state_and_evaluation"),
        || {
            for (name, device) in devices() {
                // A leak on the host shows on the CPU, and software Vulkan would take minutes.
                let (windows, width) = if name == "cpu" { (1000, 4) } else { (30, 64) };
                let mut run = Run::new(&hybrid(32, width), &device.clone().autodiff());
                let mut after = |windows| {
                    for window in 0..windows {
                        assert!(run.step().is_finite());
                        if window % 10 == 0 {
                            run.model.valid().forward(tokens(2, [1; 2 * TIME], &device), None).0.into_data();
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

static HEAP_BYTES: AtomicUsize = AtomicUsize::new(0);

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
