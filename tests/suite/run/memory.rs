//! Default settings that fit the device.

use burn::tensor::Device;
use burn_recurrent::{
    blocks::Precision,
    models::Architecture,
    run::{Footprint, Preset},
    train::Tuning,
};

use super::{
    assert_same,
    process::{Desk, failed},
    series,
};
use crate::blocks::harness::refused;

#[test]
fn the_batch_shrinks_first_and_recomputation_comes_last() {
    let model =
        Preset::Million350.recipe(Architecture::GatedDelta).model(50_257).with_precision(Precision::Bf16);
    let footprint = Footprint::new(&model, &Tuning::weights(), &Device::flex()).unwrap();
    let fit = |bytes, batch_size, recompute| {
        let fit = footprint.fit(bytes, [12, 2048], batch_size, recompute);
        (fit.batch_size, fit.recompute, fit.bytes <= bytes)
    };
    let needed = |rows: usize| footprint.bytes(rows * 2048, false);
    assert_eq!(fit(needed(12), None, None), (12, false, true));
    assert_eq!(fit(needed(11), None, None), (6, false, true));
    assert_eq!(fit(needed(1), None, None), (1, false, true));
    assert!(matches!(fit(needed(1) - 1, None, None), (_, true, true)));
    assert_eq!(fit(needed(11), Some(12), None), (12, true, true));
    assert_eq!(fit(1, None, Some(false)), (1, false, false));
    assert!(
        Footprint::new(&model, &Tuning::lora(16, 32.0), &Device::flex()).unwrap().bytes(2048, true)
            < footprint.bytes(2048, true) / 3
    );
}

#[test]
fn a_run_in_little_memory_says_so_trains_the_same_and_resumes_as_it_began() {
    let desk = Desk::new();
    let job = "--device cpu --cache cache --data squares.jsonl --arch mamba2 --width 8 --head-size 4 --layers 2 --context 16 --steps 4 --sample-bytes 0";
    assert!(!desk.run(&format!("{job} --out roomy")).contains("\nmemory"));
    for (out, memory, phrase) in
        [("tight", 0.0003, "rows in place of"), ("tightest", 0.00001, "and recomputation")]
    {
        let text = desk.run(&format!("{job} --memory {memory} --out {out}"));
        assert!(text.contains("\nmemory   batches of ") && text.contains(phrase), "{text}");
        // Validation cuts its text into a piece for each row of a batch, so only these figures are the same.
        for name in ["loss", "gradient_norm"] {
            let [got, want] = [out, "roomy"].map(|out| series(&desk.path(out), name));
            assert!(
                got.len() == 4
                    && got.iter().zip(&want).all(|(got, want)| (got.1 / want.1 - 1.0).abs() < 1e-4),
                "{got:?}, {want:?}"
            );
        }
    }
    desk.run(&format!("{job} --memory 0.0003 --out broken --stop-after 2"));
    desk.run("--resume --out broken");
    assert_same(&desk.path("broken"), &desk.path("tight"));
    refused(failed(desk.command(&[], &format!("{job} --memory 0")).output().unwrap()), &["--memory is 0"]);
}

/// `docs/parallel.md` has the figures that this prints.
#[test]
fn the_largest_presets_are_estimated_to_fit_eight_cards_of_80_gb() {
    for preset in [Preset::Billion3, Preset::Billion7] {
        for architecture in [Architecture::Rwkv7, Architecture::GatedDelta, Architecture::Mamba2] {
            let recipe = preset.recipe(architecture);
            let model = recipe.model(50_257).with_precision(Precision::Bf16);
            let (footprint, room) =
                (Footprint::new(&model, &Tuning::weights(), &Device::flex()).unwrap(), 78 << 30);
            let fit = footprint.with_ranks(8).fit(room, [recipe.batch_size, recipe.context], None, None);
            println!("{preset} {architecture}: {} parameters, {fit:?}", model.parameters().unwrap());
            let sharded = footprint.with_ranks(8).with_shard_gradients(true);
            println!("    sharded: {}", sharded.bytes(fit.batch_size * recipe.context, fit.recompute));
            assert!(
                fit.bytes <= room
                    && fit.bytes < footprint.bytes(fit.batch_size * recipe.context, fit.recompute)
            );
        }
    }
}

#[test]
fn gradients_are_sharded_only_if_nothing_else_fits_and_then_fall_with_the_ranks() {
    let model =
        Preset::Billion7.recipe(Architecture::GatedDelta).model(50_257).with_precision(Precision::Bf16);
    let footprint = Footprint::new(&model, &Tuning::weights(), &Device::flex()).unwrap();
    let (eight, parameters) = (footprint.with_ranks(8), model.parameters().unwrap() as f64);
    let leanest = eight.bytes(2048, true);
    let fit = |footprint: Footprint, bytes| {
        let fit = footprint.fit(bytes, [1, 2048], None, None);
        (fit.shard_gradients, fit.bytes <= bytes)
    };
    assert_eq!(fit(eight, leanest), (false, true));
    assert_eq!(fit(eight, leanest - 1), (true, true));
    assert_eq!(fit(eight.with_shard_gradients(false), leanest - 1), (false, false));
    assert_eq!(fit(eight.with_shard_gradients(true), u64::MAX), (true, true));
    assert_eq!(fit(footprint, 1), (false, false));
    for ranks in [2, 4, 8] {
        let bytes = footprint.with_ranks(ranks).with_shard_gradients(true).bytes(0, true) as f64;
        let beside_weights = (bytes / parameters - 4.0) * ranks as f64;
        assert!((12.5..14.0).contains(&beside_weights), "{beside_weights} on {ranks} ranks");
    }
}
