//! The models' fixtures, in f32 on every device.

use std::path::Path;

use burn::tensor::{DType, Device, Int, Tensor, TensorData, s};
use burn_recurrent::{
    checkpoints::{self, Export, Format},
    models::LanguageModel,
    train::{ClippedAdamWConfig, CrossEntropy},
};
use tempfile::tempdir;

use super::{load, stored_in, text_only};
use crate::{
    blocks::harness::{block_targets, leaves, set_weights, weights},
    fixtures::Counts,
    support::{Array, Arrays, Fixture, Report, Tolerance, gradient},
};

type Outcome<T> = Result<T, Box<dyn std::error::Error>>;

pub fn check_fixture(file: &Path, fixture: &Fixture, report: &mut Report, counts: &mut Counts) {
    let folder = file.parent().expect("a file is in a folder");
    let want = fixture.expected.iter().map(|(name, array)| (text_only(name), array.clone())).collect();
    let want = if fixture.kind == "olmo_hybrid_lm" { as_olmo_is_exported(want) } else { want };
    // Their heads are too small for the chunked kernels.
    for target in block_targets().iter().filter(|target| target.dtype == DType::F32 && !target.is_chunked()) {
        let run = || {
            let device = target.device.clone().autodiff();
            let model = checkpoints::load(folder, &device)?.with_path(target.path);
            match fixture.kind.ends_with("_adamw") {
                true => train(model, fixture, &device),
                false => evaluate(&model, folder, fixture, &device),
            }
        };
        let count = counts.entry(format!("{target} for {}", fixture.kind)).or_default();
        let Some(got) = report.attempt(file.display(), target, || run().map_err(|error| error.to_string()))
        else {
            continue;
        };
        let tolerance =
            |name: &str| if name.ends_with("_ids") { Tolerance::Identical } else { Tolerance::F32 };
        report.compare(file.display(), target, &got, &want, tolerance);
        count.ran += 1;
    }
}

/// transformers cuts the convolution into thirds on saving, and gives attention's norm the name of another.
/// An export has the sizes of `q`, `k` and `v`, and the norm's own name.
fn as_olmo_is_exported(mut arrays: Arrays) -> Arrays {
    let layers_with = |arrays: &Arrays, suffix| {
        Vec::from_iter(arrays.keys().filter_map(|name| Some(name.strip_suffix(suffix)?.to_owned())))
    };
    for layer in layers_with(&arrays, "self_attn.q_proj.weight") {
        if let Some(norm) = arrays.remove(&format!("{layer}feedforward_layer_norm.weight")) {
            arrays.insert(format!("{layer}post_attention_layernorm.weight"), norm);
        }
    }
    for mixer in layers_with(&arrays, "q_conv1d.weight") {
        let name = |letter, module| format!("{mixer}{letter}_{module}.weight");
        let taps = arrays[&name('q', "conv1d")].shape[2];
        let mut values =
            ['q', 'k', 'v'].map(|letter| arrays[&name(letter, "conv1d")].values.clone()).concat();
        for letter in ['q', 'k', 'v'] {
            let channels = arrays[&name(letter, "proj")].shape[0];
            let part = Array::new(&[channels, 1, taps], values.drain(..channels * taps).collect());
            arrays.insert(name(letter, "conv1d"), part);
        }
    }
    arrays
}

fn evaluate(model: &LanguageModel, folder: &Path, fixture: &Fixture, device: &Device) -> Outcome<Arrays> {
    let (logits, loss) = logits_and_loss(model, &fixture.inputs["input_ids"], device)?;
    let gradients = loss.clone().backward();
    let download = |(name, leaf)| Some((name, Array::download(gradient(&leaf, &gradients)?)));
    let gradients: Option<Arrays> = leaves(model).into_iter().map(download).collect();
    let mut got = under_their_names(&gradients.ok_or("a weight has no gradient")?, folder, &fixture.kind)?;
    got.insert("out.logits".into(), Array::from_tensor(logits));
    got.insert("out.loss".into(), Array::from_tensor(loss));

    let (mut next, mut state, mut chosen) = (fixture.inputs["prompt_ids"].clone(), None, Vec::new());
    for _ in &fixture.expected["out.greedy_ids"].values {
        let (logits, after) = model.try_forward(tokens(&next, device), None, state)?;
        let logits = Array::from_tensor(logits);
        let last = logits.values.rchunks(logits.shape[2]).next().unwrap();
        let best = (0..last.len()).max_by(|&a, &b| last[a].total_cmp(&last[b])).unwrap() as f64;
        (next, state) = (Array::full(&[1, 1], best), Some(after.detach()));
        chosen.push(best);
    }
    got.insert("out.greedy_ids".into(), Array::new(&[1, chosen.len()], chosen));
    Ok(got)
}

/// Exports the gradients as if they were weights, which tests the export's names and layouts too.
fn under_their_names(gradients: &Arrays, folder: &Path, kind: &str) -> Outcome<Arrays> {
    // Qwen's norms are stored less 1. Beside gradients this large, that rounds nothing away.
    const SCALE: f64 = (1 << 20) as f64;
    let format = match kind {
        "mamba_ssm_lm" => Some(Format::MambaSsm),
        "rwkv7_pth_lm" => Some(Format::Rwkv7Pth),
        _ => None,
    };
    let exported = |scale: f64| -> Outcome<Arrays> {
        let scaled = gradients.iter().map(|(name, array)| (name.clone(), array.map(|x| x * scale))).collect();
        let target = tempdir()?;
        Export::new().with_format(format).write(&set_weights(load(folder)?, &scaled, DType::F32), &target)?;
        let array = |(name, (_, shape, bytes)): (_, (_, Vec<_>, Vec<_>))| {
            let values = bytes.as_chunks().0.iter().map(|&word| f32::from_le_bytes(word).into()).collect();
            (format!("grad.{name}"), Array::new(&shape, values))
        };
        Ok(stored_in(target.path()).into_iter().map(array).collect())
    };
    let (mut arrays, offsets) = (exported(SCALE)?, exported(0.0)?);
    for (name, array) in &mut arrays {
        *array = array.zip(&offsets[name], |value, offset| (value - offset) / SCALE);
    }
    Ok(arrays)
}

fn train(mut model: LanguageModel, fixture: &Fixture, device: &Device) -> Outcome<Arrays> {
    let number = |pointer: &str| fixture.attrs.pointer(pointer).and_then(|value| value.as_f64()).unwrap();
    let (rate, decay) = (number("/lr"), number("/weight_decay"));
    let mut optimizer = ClippedAdamWConfig::new()
        .with_beta_1(number("/betas/0") as f32)
        .with_beta_2(number("/betas/1") as f32)
        .with_epsilon(number("/eps") as f32)
        .with_weight_decay(decay)
        .with_max_gradient_norm(None)
        .init()?;
    let (batches, mut losses) = (&fixture.inputs["batches"], Vec::new());
    for step in 0..batches.shape[0] {
        let batch = Array::new(&batches.shape[1..], batches.slice(0, step..step + 1).values);
        let ((_, loss), before) = (logits_and_loss(&model, &batch, device)?, weights(&model));
        optimizer.step(rate, &mut model, loss.clone().backward())?;
        losses.extend(Array::from_tensor(loss).values);
        // The fixture decays the vectors too, which our optimizer spares.
        let mut after = weights(&model);
        for (name, vector) in after.iter_mut().filter(|(_, weight)| weight.shape.len() == 1) {
            *vector = vector.zip(&before[name], |new, old| new - rate * decay * old);
        }
        model = set_weights(model, &after, DType::F32);
    }
    Ok([("out.losses".into(), Array::new(&[losses.len()], losses))].into())
}

fn logits_and_loss(model: &LanguageModel, ids: &Array, device: &Device) -> Outcome<(Tensor<3>, Tensor<1>)> {
    let (logits, _) = model.try_forward(tokens(ids, device), None, None)?;
    let targets = tokens(&ids.slice(1, 1..ids.shape[1]), device);
    let loss = CrossEntropy::new().mean(logits.clone().slice(s![.., ..-1]), targets)?;
    Ok((logits, loss))
}

fn tokens(ids: &Array, device: &Device) -> Tensor<2, Int> {
    Tensor::from_data(
        TensorData::new(ids.values.iter().map(|&id| id as i32).collect(), ids.shape.clone()),
        device,
    )
}
