//! Files of states.

use std::{fs, path::Path};

use burn::tensor::{DType, Device, Tensor};
use burn_recurrent::{
    Documents,
    blocks::{Block, GatedAttentionConfig, GruConfig, LearnedStart, Precision, State},
    checkpoints::{load_states, save_states},
};

use super::{WIDTH, for_each_block, input, mamba2, stirred, users_blocks::Pair};
use crate::support::Array;

const SAMPLE: &str = "tests/suite/composition/states_1.safetensors";

#[test]
fn a_loaded_state_goes_on_to_the_same_bits() {
    fn check<B: Block>(block: B) {
        let (device, folder) = (Device::flex(), tempfile::tempdir().unwrap());
        let (path, documents) = (folder.path().join("states"), Documents::from_lengths(&[2, 0, 4]).unwrap());
        let (_, state) = block.forward_packed(input([1, 6], &device), &documents, None);
        save_states(&[], &path).unwrap();
        save_states(&[state.clone(), State::default()], &path).unwrap();
        let [loaded, empty] = load_states(&path, &device).unwrap().try_into().unwrap();
        assert_eq!(empty.sequences(), None);
        let [got, want] = [loaded, state].map(|state| block.forward(input([3, 2], &device), Some(state)).0);
        assert_eq!(Array::from_tensor(got), Array::from_tensor(want), "{}", std::any::type_name::<B>());
    }
    for_each_block!(&Device::flex(), check);
    let attention = GatedAttentionConfig::new(WIDTH).with_precision(Precision::Bf16).init(&Device::flex());
    check(Pair {
        first: attention.clone(),
        second: Pair { first: mamba2(&Device::flex()), second: attention.clone() },
    });
    check(attention);
}

#[test]
fn format_1_still_opens() {
    let [first, empty, last] = load_states(SAMPLE, &Device::flex()).unwrap().try_into().unwrap();
    let counting = |shape: &[usize], first: u8| {
        Array::new(shape, (first..).take(shape.iter().product()).map(f64::from).collect())
    };
    assert_eq!(Array::from_tensor(first.recurrent().unwrap().clone()), counting(&[2, 1, 2, 3], 0));
    assert_eq!(Array::from_tensor(first.history().unwrap().clone()), counting(&[2, 1, 2], 20));
    assert_eq!(empty.sequences(), None);
    assert_eq!(Array::from_tensor(last.hidden().unwrap().clone()), counting(&[2, 2, 1], 30));
    let (keys, values) = last.cache().unwrap().to_tensors().unwrap();
    assert_eq!([keys, values].map(Array::from_tensor), [counting(&[3, 1, 2], 40), counting(&[3, 1, 2], 50)]);
    assert_eq!(last.cache().unwrap().lengths(), [1, 2]);
}

#[test]
fn format_2_still_opens() {
    let counting =
        |shape: &[usize]| Array::new(shape, (1u8..).take(shape.iter().product()).map(f64::from).collect());
    let (device, sample) = (Device::flex(), "tests/suite/composition/states_2.safetensors");
    let [mut state] = load_states(sample, &device).unwrap().try_into().unwrap();
    assert!(state.part_names().eq(["cell", "inner.cache", "inner.hidden"]));
    assert_eq!(Array::from_tensor(state.take_part::<2>("cell").unwrap()), counting(&[2, 3]));
    let inner = state.take_nested("inner");
    assert_eq!(inner.cache().unwrap().lengths(), [1, 2]);

    // A GRU returned `hidden`, and then its second row was reset.
    let inner = inner.with_cache(None);
    assert!(inner.check_kind("Gru").is_ok() && inner.check_kind("Rnn").is_err());
    let block = stirred(LearnedStart::new(GruConfig::new(WIDTH, 2).init(&device), WIDTH).unwrap());
    let hidden = block.reset(inner, &[false; 2]).unwrap().hidden().unwrap().clone();
    let rows =
        vec![counting(&[1, 1, 2]).to_tensor(&device, DType::F32), block.start(1).hidden().unwrap().clone()];
    assert_eq!(Array::from_tensor(hidden), Array::from_tensor(Tensor::cat(rows, 0)));
}

#[test]
fn a_file_that_is_damaged_or_newer_is_refused() {
    let (sample, folder) = (fs::read(SAMPLE).unwrap(), tempfile::tempdir().unwrap());
    let replaced = |pairs: &[(&[u8], &[u8])]| {
        pairs.iter().fold(sample.clone(), |mut bytes, (old, new)| {
            let at = bytes.windows(old.len()).rposition(|window| window == *old).unwrap();
            bytes[at..at + new.len()].copy_from_slice(new);
            bytes
        })
    };
    let newer: (&[u8], &[u8]) = (&1f32.to_le_bytes(), &3f32.to_le_bytes());
    for (bytes, message) in [
        (sample[..sample.len() - 1].to_vec(), "cut short"),
        (replaced(&[newer]), "checksum"),
        (replaced(&[newer, (b"crc32", b"other")]), "has format 3"),
        (replaced(&[(b"state_format", b"some_weights")]), "is not a file of states"),
        (replaced(&[(b"0.history", b"0.historz")]), "unknown tensor `0.historz`"),
        (replaced(&[(b"2.values", b"2.valuez")]), "only some of the keys"),
    ] {
        fs::write(folder.path().join("bad"), bytes).unwrap();
        let error = load_states(folder.path().join("bad"), &Device::flex()).unwrap_err().to_string();
        assert!(error.contains(message), "{error}");
    }
}

#[test]
fn a_refused_save_loses_nothing() {
    let (device, folder) = (Device::flex(), tempfile::tempdir().unwrap());
    let [states, notes] = ["states", "notes"].map(|name| folder.path().join(name));
    fs::copy(SAMPLE, &states).unwrap();
    fs::write(&notes, "precious").unwrap();
    let refuses = |x: Tensor<3>, path: &Path, message: &str| {
        let before = fs::read(path).unwrap();
        let error = save_states(&[mamba2(&device).forward(x, None).1], path).unwrap_err().to_string();
        assert!(error.contains(message) && fs::read(path).unwrap() == before, "{error}");
    };
    refuses(input([1, 2], &device), &notes, "is not a file of states");
    refuses(input([1, 2], &device).cast(DType::F64), &states, "is f64");
    refuses(input([1, 2], &device) * f32::NAN, &states, "NaN");
}
