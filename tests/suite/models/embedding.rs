use burn::tensor::{DType, Device};
use burn_recurrent::{
    blocks::GatedMlpConfig,
    models::{Architecture, LanguageModelConfig},
};

use super::{tokens, with_random_weights};
use crate::{
    blocks::harness::leaves,
    support::{Array, Arrays, Random, Report, Tolerance, backward, devices, gradient},
};

/// f64 takes the reference, which is Burn's own embedding.
#[test]
fn the_gradient_follows_the_reference_and_repeats_on_uneven_text() {
    let mut report = Report::default();
    // Whole vectors and single numbers; many passes of the sort, and one.
    for (architecture, width, count) in
        [(Architecture::Mamba2, 264, 3), (Architecture::Mamba2, 264, 201), (Architecture::Rwkv7, 21, 1101)]
    {
        // The last token is a fifth of the text, and the others have from none to a few pieces.
        let ids = Vec::from_iter(
            (0..count).map(|place| if place % 5 == 0 { 49 } else { place * place % 47 % (1 + place % 43) }),
        );
        let block = GatedMlpConfig::new(width).with_hidden_width(Some(8)).into();
        let config = LanguageModelConfig::new(architecture, 50, width, vec![block]);
        let cotangent = Random::new(0).normal(&[3, count as usize / 3, 50]);
        let run = |device: &Device, dtype| {
            let model = with_random_weights(&config, &device.clone().autodiff(), dtype);
            let (logits, _) = model.forward(tokens(3, ids.clone(), device), None);
            let gradients = backward(vec![(logits.into_dispatch(), cotangent.upload(device, dtype))]);
            let gradient = gradient(&leaves(&model)["embedding.weight"], &gradients).unwrap();
            Arrays::from([("gradient".into(), Array::download(gradient))])
        };
        let (case, want) = (format!("{count} tokens of width {width}"), run(&Device::flex(), DType::F64));
        for (name, device) in devices() {
            let first = run(&device, DType::F32);
            report.compare(&case, name, &first, &want, |_| Tolerance::F32);
            (1..5).for_each(|_| {
                report.compare(&case, name, &run(&device, DType::F32), &first, |_| Tolerance::Identical)
            });
        }
    }
}
