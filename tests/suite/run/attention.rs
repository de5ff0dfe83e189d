//! A run whose carried state has attention's cache.

use std::{fs, path::Path};

use burn_recurrent::{
    blocks::GatedAttentionConfig, models::Architecture, run::RunConfig, train::TrainerConfig,
};
use safetensors::SafeTensors;

use super::{DIMS, assert_close, config_of, copy, cpu, metrics, model, train};

fn config() -> RunConfig {
    let mut hybrid = model(Architecture::Mamba2);
    hybrid.blocks.push(GatedAttentionConfig::new(4).with_head_size(2).with_rotary_size(Some(2)).into());
    config_of(hybrid, TrainerConfig::recipe(Architecture::Mamba2), 4)
}

#[test]
fn a_resumed_run_goes_on_from_the_cache() {
    let config = config();
    for batches in [1, 2] {
        let [whole, broken] = [(); 2].map(|()| tempfile::tempdir().unwrap());
        train(config.start(&whole, &cpu()), batches).unwrap();
        train(config.clone().with_stop_after(2).start(&broken, &cpu()), batches).unwrap();

        let bytes = fs::read(broken.path().join("checkpoints/step-00000002/carried.safetensors")).unwrap();
        let carried = SafeTensors::deserialize(&bytes).unwrap();
        let shape = |part: &str| carried.tensor(&format!("blocks.1.{part}")).unwrap().shape().to_vec();
        assert_eq!(shape("lengths"), [DIMS[0]]);
        assert!(matches!(shape("keys")[..], [4, 1..=16, 2, 2]) && shape("values") == shape("keys"));

        train(config.resume(&broken, &cpu()), batches).unwrap();
        assert_eq!(metrics(broken.path()), metrics(whole.path()), "with {batches} batches");
    }
}

/// The sample is a run of four steps whose second checkpoint is gone.
#[test]
fn a_hybrid_run_of_the_first_format_resumes() {
    let sample = Path::new("tests/suite/run/format_1_attention");
    let folder = copy(sample);
    let (run, trainer) = config().resume(&folder, &cpu()).unwrap();
    assert_eq!(run.steps_taken(), 2);
    train(Ok((run, trainer)), 1).unwrap();
    assert_close(folder.path(), sample, 1e-4);
}
