//! Carried states, packed documents and padding.

use burn::tensor::DType;
use burn_recurrent::{Documents, models::BlockConfig, ops::Path};

use super::harness::{Case, block_targets, check_on, every_kind};
use crate::support::{Array, Arrays, Report, Target, Tolerance};

fn kernels_in_f32(targets: Vec<Target>) -> Vec<Target> {
    let is_wanted = |target: &Target| target.dtype == DType::F32 && target.path != Path::Reference;
    targets.into_iter().filter(is_wanted).collect()
}

#[test]
fn pieces_equal_one_pass() {
    let mut report = Report::default();
    for config in every_kind(64) {
        // Software Vulkan compiles Burn's fused kernels slowly, so it takes one kind on one path.
        let is_emulated = matches!(config, BlockConfig::GatedDeltaNet(_));
        let mut targets = block_targets();
        targets.retain(|target| match target.device_name {
            "wgpu" => is_emulated && target.is_chunked(),
            _ => target.path != Path::Reference && target.dtype != DType::F64,
        });
        let whole = Case::seeded(config, [1, 130], None).without_state();
        let want = whole.oracle(DType::F64);
        let case = Case { pieces: Some(vec![1, 2, 64, 63]), ..whole };
        check_on(targets, &case, &want, Tolerance::F64, &mut report);
    }
}

#[test]
fn one_documents_loss_has_no_gradient_to_anothers_inputs() {
    let mut report = Report::default();
    for config in every_kind(64) {
        let mut case = Case::seeded(config, [1, 72], Documents::from_lengths(&[5, 66, 1]).ok());
        let is_own = |name: &str, at: &[usize]| match name.ends_with("recurrent") || name.ends_with("history")
        {
            true => at[0] == 1,
            false => (5..71).contains(&at[1]),
        };
        let only_own = |name: &str, array: &Array| {
            Array::from_fn(&array.shape, |at| if is_own(name, at) { array.at(at) } else { 0.0 })
        };
        case.cotangents.iter_mut().for_each(|(name, cotangent)| *cotangent = only_own(name, cotangent));
        for target in block_targets().iter().filter(|target| case.suits(target)) {
            report.verify(&case, target, || {
                let results = case.run(target)?;
                for name in case.inputs.keys() {
                    let gradient = &results[&format!("grad.{name}")];
                    if *gradient != only_own(name, gradient) || gradient.dot(gradient) == 0.0 {
                        return Err(format!("the gradient of {name} leaks, or is all zero"));
                    }
                }
                Ok(())
            });
        }
    }
}

#[test]
fn padding_changes_neither_outputs_nor_states_nor_gradients() {
    let mut report = Report::default();
    for config in every_kind(64) {
        // The gated MLP takes no documents, so it cannot tell padding from tokens.
        let filler = if matches!(config, BlockConfig::GatedMlp(_)) { 7.0 } else { f64::NAN };
        let plain = Case::seeded(config, [1, 3], None);
        let with_time = |arrays: &Arrays, time: usize, padding: f64| -> Arrays {
            let resize = |(name, array): (&String, &Array)| {
                let is_per_token = ["x", "y", "v_first"].contains(&name.rsplit('.').next().unwrap());
                let value = |at: &[usize]| if at[1] < 3 { array.at(at) } else { padding };
                (
                    name.clone(),
                    if is_per_token { Array::from_fn(&[1, time, 128], value) } else { array.clone() },
                )
            };
            arrays.iter().map(resize).collect()
        };
        let case = Case {
            inputs: with_time(&plain.inputs, 5, filler),
            cotangents: with_time(&plain.cotangents, 5, 0.0),
            documents: Documents::from_padded_lengths(&[3], 5).ok(),
            ..plain.clone()
        };
        let want = plain.oracle(DType::F64);
        for target in kernels_in_f32(block_targets()).iter().filter(|target| case.suits(target)) {
            if let Some(got) = report.attempt(&case, target, || case.run(target)) {
                report.compare(&case, target, &with_time(&got, 3, 0.0), &want, |_| Tolerance::F32);
            }
        }
    }
}
