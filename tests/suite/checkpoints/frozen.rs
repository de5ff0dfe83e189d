//! Weights that stay in the half precision that they were published in.

use burn::{
    backend::TensorMetadata,
    tensor::{DType, Device},
};
use burn_recurrent::{
    checkpoints::{self, Export},
    models::LanguageModel,
    train::{CrossEntropy, Tuning},
};
use tempfile::tempdir;

use super::{assert_same, case, load};
use crate::{
    blocks::harness::{leaves, weights},
    models::tokens,
    support::{Array, Arrays, Report, Tolerance, devices, gradient},
};

const HALF: [(&str, DType); 3] = [
    ("qwen3_5_multimodal_bf16", DType::BF16),
    ("mamba_ssm_f16", DType::F16),
    ("rwkv7_pth_bf16", DType::BF16),
];

/// The share of the model's values that have this dtype.
fn share(model: &LanguageModel, dtype: DType) -> f64 {
    let own = leaves(model)
        .into_values()
        .filter(|leaf| leaf.dtype() == dtype)
        .map(|leaf| leaf.shape().num_elements());
    own.sum::<usize>() as f64 / model.config().parameters().unwrap() as f64
}

#[test]
fn half_weights_give_the_results_of_their_wide_copies() {
    let mut report = Report::default();
    for (device_name, device) in devices() {
        let device = device.autodiff();
        for (name, dtype) in HALF.into_iter().take(if device_name == "wgpu" { 2 } else { 3 }) {
            let frozen = checkpoints::load_frozen(case(name), &device).unwrap();
            assert!(device_name == "wgpu" || share(&frozen, dtype) > 0.8, "{name} on {device_name}");
            let results = |model: LanguageModel| -> Arrays {
                let model = Tuning::lora(2, 4.0).apply(model, 0).unwrap();
                let (logits, state) = model.forward(tokens(2, 1..41, &device), None);
                let gradients =
                    CrossEntropy::new().mean(logits.clone(), tokens(2, 2..42, &device)).unwrap().backward();
                let next = model.forward(tokens(2, [3, 4], &device), Some(state.detach())).0;
                let found = leaves(&model)
                    .into_iter()
                    .filter_map(|(name, leaf)| Some((name, Array::download(gradient(&leaf, &gradients)?))));
                found
                    .chain(
                        [("logits", logits), ("next", next)]
                            .map(|(name, x)| (name.into(), Array::from_tensor(x))),
                    )
                    .collect()
            };
            let (got, want) = (results(frozen), results(checkpoints::load(case(name), &device).unwrap()));
            assert!(got.len() > 4 && got.len() == want.len());
            report.compare(name, device_name, &got, &want, |_| Tolerance::OfLargest(1e-5));
        }
    }
}

#[test]
fn half_weights_are_saved_and_exported_whole() {
    for (name, dtype) in HALF {
        let (frozen, folder) =
            (checkpoints::load_frozen(case(name), &Device::flex()).unwrap(), tempdir().unwrap());
        checkpoints::save(&frozen, folder.path().join("own")).unwrap();
        Export::new().write(&frozen, folder.path().join("theirs")).unwrap();
        let want = load(case(name)).unwrap();
        assert_same(&load(folder.path().join("own")).unwrap(), &want);
        assert!(weights(&load(folder.path().join("theirs")).unwrap()) == weights(&want));
        let again = checkpoints::load_frozen(folder.path().join("own"), &Device::flex()).unwrap();
        assert_eq!(share(&again, dtype), share(&frozen, dtype));
    }
    let wide = checkpoints::load_frozen(case("mamba2"), &Device::flex()).unwrap();
    assert_eq!(share(&wide, DType::F32), 1.0);
}
