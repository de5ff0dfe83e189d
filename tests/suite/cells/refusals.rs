//! Bad arguments get an error that names them, says what they were and says what is needed.

use burn::{
    nn::{self, activation::ActivationConfig},
    tensor::{DType, Device, Tensor, TensorData},
};
use burn_recurrent::{
    Documents, Error,
    blocks::{Gru, GruConfig, Rnn, RnnConfig, State},
    ops::{Cell, Path, RnnInputs, rnn},
};

use crate::support::devices;

#[track_caller]
fn assert_refused<T>(result: Result<T, Error>, words: &[&str]) {
    let message = result.err().unwrap_or_else(|| panic!("{words:?} was accepted")).to_string();
    assert!(words.iter().all(|word| message.contains(word)), "{words:?} are not all in {message:?}");
}

fn zeros<const D: usize>(dims: [usize; D]) -> Tensor<D> {
    Tensor::zeros(dims, (&Device::flex(), DType::F32))
}

#[test]
fn the_ops_arguments() {
    let call = |x, weight| rnn(RnnInputs { cell: Cell::Gru, x: zeros(x), weight: zeros(weight) });
    let good = || call([2, 3, 12], [4, 12]);
    assert_refused(call([2, 3, 8], [4, 8]).run(), &["rnn: `weight`", "[4, 8]", "3 × hidden_size"]);
    assert_refused(call([2, 3, 36], [4, 36]).run(), &["`weight`", "1 or 2 directions"]);
    assert_refused(call([2, 3, 12], [0, 0]).run(), &["`weight`", "[0, 0]"]);
    assert_refused(call([2, 3, 4], [4, 12]).run(), &["`x`", "[2, 3, 4]", "[2, 3, 12]"]);
    assert_refused(call([2, 0, 12], [4, 12]).run(), &["`x`", "no empty dimension"]);
    assert_refused(good().with_bias(zeros([4])).run(), &["`bias`", "[12]"]);
    assert_refused(good().with_state(zeros([1, 2, 4])).run(), &["`state`", "[2, 1, 4]"]);
    assert_refused(good().with_state(zeros([2, 1, 4]).cast(DType::F64)).run(), &["`state` is f64"]);
    assert_refused(good().with_documents(&Documents::from_lengths(&[6]).unwrap()).run(), &["`documents`"]);
    assert_refused(good().with_path(Path::Portable).run(), &["portable", "GPU"]);
}

#[test]
fn a_gpu_refuses_what_it_cannot_hold_or_compute() {
    for (_, device) in devices().into_iter().filter(|(name, _)| *name != "cpu") {
        let call = |[batch, time, size]: [usize; 3]| {
            let one = || Tensor::<1>::zeros([1], (&device, DType::F32));
            let (x, weight) = (one().expand([batch, time, 3 * size]), one().expand([size, 3 * size]));
            rnn(RnnInputs { cell: Cell::Gru, x, weight })
        };
        assert_eq!(call([2, 3, 4]).plan().unwrap().path(), Path::Portable);
        assert_refused(call([2, 3, 4]).with_path(Path::TensorCore).plan(), &["bf16 or f16"]);
        assert_refused(call([1 << 10, 1 << 11, 256]).plan(), &["what the backward reads", "at most"]);
        assert_refused(call([1, 1, 1 << 15]).plan(), &["the packed weights", "at most"]);
    }
}

#[test]
fn a_blocks_arguments() {
    assert_refused(GruConfig::new(0, 4).validate(), &["GruConfig: `input_size` is 0"]);
    assert_refused(RnnConfig::new(4, 0).validate(), &["RnnConfig: `hidden_size` is 0"]);
    let block = GruConfig::new(5, 4).with_bidirectional(true).init(&Device::flex());
    let from = |state: State| block.try_forward(zeros([3, 2, 5]), None, Some(state));
    assert_refused(block.try_forward(zeros([3, 2, 4]), None, None), &["Gru: `x`", "[batch, time, 5]"]);
    assert_refused(from(State::default().with_hidden(zeros([2, 3, 4]))), &["`state.hidden`", "[3, 2, 4]"]);
    assert_refused(from(State::default().with_history(zeros([3, 2, 4]))), &["`state.history`", "absent"]);
}

#[test]
fn burns_settings_that_would_change_the_function() {
    let device = Device::flex();
    let gru = |config: nn::GruConfig| Gru::try_from(&config.init(&device));
    let config = || nn::GruConfig::new(2, 3, true);
    assert_refused(gru(config().with_clip(Some(1.0))), &["Gru: `clip` is Some(1.0)"]);
    assert_refused(gru(config().with_gate_activation(ActivationConfig::Relu)), &["`gate_activation`"]);
    assert_refused(gru(config().with_hidden_activation(ActivationConfig::Relu)), &["`hidden_activation`"]);
    let both = nn::BiGruConfig::new(2, 3, true).init(&device);
    let with_reverse =
        |config: nn::GruConfig| Gru::try_from(&nn::BiGru { reverse: config.init(&device), ..both.clone() });
    assert_refused(with_reverse(config().with_reset_after(false)), &["`reset_after`", "both directions"]);
    assert_refused(with_reverse(nn::GruConfig::new(4, 3, true)), &["`input_transform`", "[4, 3]", "[2, 3]"]);
    assert_refused(Gru::try_from(&nn::BiGru { batch_first: false, ..both.clone() }), &["`batch_first`"]);
    assert_refused(nn::Gru::try_from(&Gru::try_from(&both).unwrap()), &["`bidirectional` is true"]);

    let elman = |config: nn::RnnConfig| Rnn::try_from(&config.init(&device));
    let config = || nn::RnnConfig::new(2, 3, true);
    assert_refused(elman(config().with_reverse(true)), &["Rnn: `reverse`"]);
    assert_refused(elman(config().with_batch_first(false)), &["`batch_first`"]);
    assert_refused(elman(config().with_clip(Some(1.0))), &["`clip`"]);
    assert_refused(elman(config().with_hidden_activation(ActivationConfig::Sigmoid)), &["tanh or ReLU"]);
    assert_refused(nn::BiRnn::try_from(&elman(config()).unwrap()), &["`bidirectional` is false"]);
}

#[test]
fn pytorchs_tensors_must_match_the_configuration() {
    let load = |config: GruConfig, layer, dtype| {
        let tensors = |name: &str| {
            let shape = match name.trim_end_matches("_reverse") {
                "weight_ih_l1" => vec![9, 2],
                "weight_hh_l1" => vec![9, 3],
                "bias_ih_l1" | "bias_hh_l1" => vec![9],
                _ => return None,
            };
            Some(TensorData::new(vec![0f32; shape.iter().product()], shape).convert_dtype(dtype))
        };
        config.init_from_pytorch(layer, tensors, &Device::flex())
    };
    let config = |inputs| GruConfig::new(inputs, 3).with_bidirectional(true);
    assert!(load(config(2), 1, DType::BF16).is_ok());
    assert_refused(load(config(2), 0, DType::F32), &["GruConfig: `tensors` lacks `weight_ih_l0`"]);
    assert_refused(load(config(4), 1, DType::F32), &["`weight_ih_l1` of shape [9, 2]", "[9, 4]"]);
    assert_refused(load(config(2), 1, DType::I32), &["`weight_ih_l1` in i32"]);
    assert_refused(load(config(2).with_bias(false), 1, DType::F32), &["`bias_ih_l1`", "with_bias(true)"]);
    assert_refused(
        load(GruConfig::new(2, 3), 1, DType::F32),
        &["`weight_ih_l1_reverse`", "with_bidirectional(true)"],
    );
}
