//! The `custom_block` example: GDN-2 from the public parts.

#[path = "../../examples/custom_block/main.rs"]
mod example;

use burn::tensor::{Device, Tensor};
use burn_recurrent::{
    blocks::parts::{Setup, join_heads},
    checkpoints,
    models::BlockConfig,
};
use clap::Parser;

use self::example::gdn2::{Gdn2Config, gdn2};
use crate::{
    fixtures::Counts,
    support::{Array, Arrays, Fixture, Report, Target, Tolerance, backward, gradient, targets, track},
};

/// On every path in f32 and f64, which is what the fixtures' inputs are exact in.
pub fn check_fixture(fixture: &Fixture, report: &mut Report, counts: &mut Counts) {
    for target in targets().iter().filter(|target| !target.is_half()) {
        if let Some(got) = report.attempt(&fixture.name, target, || run(fixture, target)) {
            report.compare(&fixture.name, target, &got, &fixture.expected, |_| Tolerance::F32);
            counts.entry(format!("gdn2 on {target}")).or_default().ran += 1;
        }
    }
}

fn run(fixture: &Fixture, target: &Target) -> Result<Arrays, String> {
    let device = target.device.clone().autodiff();
    let names = ["q", "k", "g", "erase", "v", "write", "state"];
    let leaves = names.map(|name| track(fixture.inputs[name].upload(&device, target.dtype)));
    let [q, k, g, erase, v, write, state] = leaves.clone().map(Tensor::<4>::from_dispatch);
    let sizes = [q.dims()[3], v.dims()[3]];
    // The chunked kernels need larger heads. Channels of zeros change nothing but the scale.
    let padded = if target.is_chunked() { [64; 2] } else { sizes };
    let [q, k, g, erase] = [q, k, g, erase].map(|x| pad(x, 3, padded[0]));
    let [v, write] = [v, write].map(|x| pad(x, 3, padded[1]));
    let (inputs, state) =
        ([q, k, g, erase, v, write].map(join_heads), pad(pad(state, 2, padded[0]), 3, padded[1]));

    let setup = Setup::new("Gdn2", inputs[0].dims()[2], device).with_path(target.path);
    let pass = setup.begin(&inputs[0], fixture.documents.as_ref()).map_err(|error| error.to_string())?;
    let (o, state) = gdn2(&pass, inputs, padded, Some(state)).map_err(|error| error.to_string())?;

    let o = o.narrow(3, 0, sizes[1]) * (padded[0] as f64 / sizes[0] as f64).sqrt();
    let outputs = [("o", o), ("state", state.narrow(2, 0, sizes[0]).narrow(3, 0, sizes[1]))];
    let cotangent = |name| fixture.cotangents[name].upload(&target.device, target.dtype);
    let gradients = backward(outputs.clone().map(|(name, y)| (y.into_dispatch(), cotangent(name))).into());
    let mut got = Arrays::from_iter(outputs.map(|(name, y)| (format!("out.{name}"), Array::from_tensor(y))));
    for (name, leaf) in names.iter().zip(&leaves) {
        got.extend(gradient(leaf, &gradients).map(|found| (format!("grad.{name}"), Array::download(found))));
    }
    Ok(got)
}

fn pad(x: Tensor<4>, axis: usize, size: usize) -> Tensor<4> {
    let mut dims = x.dims();
    dims[axis] = size - dims[axis];
    if dims[axis] == 0 {
        return x;
    }
    let zeros = Tensor::zeros(dims, (&x.device(), x.dtype()));
    Tensor::cat(vec![x, zeros], axis)
}

#[test]
fn passes_both_checks_trains_resumes_and_generates() {
    let (folder, mut output) = (tempfile::tempdir().unwrap(), Vec::new());
    let out = folder.path().to_str().unwrap();
    let flags = ["custom_block", "--device", "cpu", "--steps", "4", "--width", "8", "--out", out];
    example::run(&Parser::parse_from(flags), &mut output).unwrap();
    let output = String::from_utf8(output).unwrap();
    assert!(output.split_once("It was ").is_some_and(|(_, sample)| sample.len() > 100), "{output}");

    let model = checkpoints::load(&folder, &Device::flex()).unwrap();
    let BlockConfig::Custom(block) = &model.config().blocks[2] else { panic!("block 2 is one of ours") };
    assert_eq!(block.get(), Some(&Gdn2Config::new(8, 2)));
}

#[test]
fn the_block_takes_at_most_150_lines() {
    assert!(include_str!("../../examples/custom_block/gdn2.rs").lines().count() <= 150);
}
