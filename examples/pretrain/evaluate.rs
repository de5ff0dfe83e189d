//! What a trained model can do.

use std::f64::consts::LN_2;

use anyhow::{Result, ensure};
use burn::{
    module::{Module, ModuleVisitor, Param},
    tensor::{Tensor, TensorData},
};
use burn_recurrent::{models::LanguageModel, train::CrossEntropy};
use rand::{RngExt, SeedableRng, distr::weighted::WeightedIndex, rngs::StdRng};
use serde::Serialize;

use super::windows::{START, Window};

const TEMPERATURE: f32 = 0.8;

#[derive(Serialize)]
pub struct Validation {
    pub val_bits_per_byte: f64,
    pub val_bytes: usize,
}

/// Cuts the text into a piece for each row, and reads this `share` of each from its start with a
/// carried state. With a share of 1, every byte is predicted exactly once.
pub fn validate(model: &LanguageModel, text: &[u8], dims: [usize; 2], share: f64) -> Result<Validation> {
    let ([batch, time], device) = (dims, &model.devices()[0]);
    let windows = text.len().div_ceil(batch * time);
    let (mut sums, mut bytes, mut state) = (Tensor::zeros(dims, device), 0, None);
    for index in 0..(windows as f64 * share).ceil() as usize {
        let starts: Vec<_> = (0..batch).map(|row| (row * windows + index) * time).collect();
        let window = Window::new(text, &starts, time);
        bytes += window.bytes();
        let (inputs, targets) = window.upload(device);
        let (logits, end_state) = model.try_forward(inputs, None, state)?;
        state = Some(end_state);
        sums = sums + CrossEntropy::new().each(logits, targets)?;
    }
    let nats: f64 = sums.try_into_vec_as::<f64>()?.iter().sum();
    ensure!(nats.is_finite(), "the validation loss is {nats}: try a lower --learning-rate");
    // A norm whose squares overflow gives zeros, and so a finite loss.
    let mut squares = Squares(Tensor::zeros([1], device));
    model.visit(&mut squares);
    ensure!(
        squares.0.try_into_scalar::<f32>()?.is_finite(),
        "the weights have diverged: try a lower --learning-rate"
    );
    Ok(Validation { val_bits_per_byte: nats / LN_2 / bytes as f64, val_bytes: bytes })
}

/// The sum of the squares of a module's weights.
struct Squares(Tensor<1>);

impl ModuleVisitor for Squares {
    fn visit_float<const D: usize>(&mut self, param: &Param<Tensor<D>>) {
        self.0 = self.0.clone() + param.val().square().sum();
    }
}

/// The prompt and `length` more bytes, without the control characters that would upset a terminal.
pub fn sample(model: &LanguageModel, prompt: &str, length: usize, seed: u64) -> Result<String> {
    let (device, mut rng) = (&model.devices()[0], StdRng::seed_from_u64(seed));
    let (mut text, mut state) = ([&[START], prompt.as_bytes()].concat(), None);
    for place in 0..prompt.len() + length {
        let token = Tensor::from_data(TensorData::new(vec![i32::from(text[place])], [1, 1]), device);
        let (logits, end_state) = model.try_forward(token, None, state)?;
        state = Some(end_state);
        if place >= prompt.len() {
            let logits = logits.try_into_vec_as::<f32>()?;
            let top = logits.iter().copied().fold(f32::MIN, f32::max);
            let odds = logits.iter().map(|logit| ((logit - top) / TEMPERATURE).exp());
            text.push(rng.sample(WeightedIndex::new(odds)?) as u8);
        }
    }
    Ok(String::from_utf8_lossy(&text[1..]).replace(|c: char| c.is_control() && c != '\n', "\u{fffd}"))
}
