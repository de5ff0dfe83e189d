//! Inputs under which a state lives long, so that an error in carrying it cannot decay away.

use burn_recurrent::Documents;

use super::harness::{Case, Op, check};

test_each_recurrence!(split_sequences, repeated_tokens);

/// Scales the decay and the erasing down until a start state outlasts a thousand tokens.
fn with_long_memory(mut case: Case) -> Case {
    let old = case.inputs.clone();
    let factors: &[_] = match case.op {
        Op::Wkv7 => &[("w", 0.004), ("b", 0.1)],
        Op::GatedDelta | Op::Kda => &[("g", 0.02), ("beta", 0.1)],
        Op::Mamba3 => &[("g", 0.02)],
        _ => &[("A", 0.02)],
    };
    for &(name, factor) in factors {
        case.set(name, |at| factor * old[name].at(at));
    }
    case.labelled("with a long memory")
}

/// With few heads, the chunked kernels cut a sequence of nine chunks or more into pieces.
fn split_sequences(op: Op) {
    let documents = Documents::from_lengths(&[70, 0, 790, 3]).unwrap();
    let wide = op.sizes(1, 770).with_heads(1, 1).with_head_sizes(128, 72);
    let cases = [Case::random(op, op.sizes(2, 833)), Case::packed(op, documents), Case::random(op, wide)];
    check(cases.map(with_long_memory));
}

/// A run of one token: each correction all but cancels what its token writes.
fn repeated_tokens(op: Op) {
    let mut case = with_long_memory(Case::random(op, op.sizes(2, 150)));
    let old = Case::random(op, case.sizes).inputs;
    let repeated: &[_] = match op {
        Op::Wkv7 => &["k", "v", "a", "b"],
        Op::GatedDelta | Op::Kda => &["k", "v", "beta"],
        _ => &["B", "x"],
    };
    for &name in repeated {
        case.set(name, |at| old[name].at(&[&[at[0], 0], &at[2..]].concat()));
    }
    check([case.labelled("with one token repeated")]);
}
