//! The CPU against each GPU path, over random shapes, lengths, packings and strides.

use std::env;

use burn::tensor::DType;
use burn_recurrent::{
    Documents,
    ops::{HeadMapping, Path},
};
use proptest::{
    collection::vec,
    prelude::*,
    sample::select,
    test_runner::{Config, RngSeed, TestCaseError, TestRunner},
};

use super::harness::{Case, Op, check_on};
use crate::support::{Layout, Random, Report, Target, Tolerance};

test_each_op!(sums_agree, elementwise_results_agree);

/// What proptest draws and shrinks.
#[derive(Clone, Debug)]
struct Draw {
    head_sizes: (usize, usize),
    key_heads: usize,
    group: usize,
    cyclic: bool,
    packing: Packing,
    layout: Layout,
    with_state: bool,
    values: u64,
}

#[derive(Clone, Debug)]
enum Packing {
    Rows { batch: usize, time: usize },
    Lengths(Vec<usize>),
    Padded { lengths: Vec<usize>, padding: usize },
}

/// Head sizes come from those that other tests compile too.
fn draws(op: Op) -> impl Strategy<Value = Draw> {
    let head_sizes = match op {
        Op::CausalConv => vec![(4, 64), (3, 5), (2, 1), (7, 6)],
        _ => vec![(8, 8), (3, 5), (64, 64), (72, 96)],
    };
    let lengths = || vec(prop_oneof![0..4usize, 0..80usize], 1..4);
    let packing = prop_oneof![
        (1..3usize, 1..140usize).prop_map(|(batch, time)| Packing::Rows { batch, time }),
        (lengths(), 1..9usize).prop_map(|(lengths, last)| Packing::Lengths([lengths, vec![last]].concat())),
        (lengths(), 1..9usize).prop_map(|(lengths, padding)| Packing::Padded { lengths, padding }),
    ];
    let margin = || select(vec![0, 1, 256]);
    let layout = prop_oneof![
        Just(Layout::Contiguous),
        (margin(), margin()).prop_map(|(before, after)| Layout::Slice { axis: 3, before, after }),
        (0..4usize, 0..4usize).prop_map(|(first, second)| Layout::Transpose(first, second)),
        select(vec![0, 2]).prop_map(Layout::Broadcast),
    ];
    (select(head_sizes), 1..3usize, 1..3usize, any::<[bool; 2]>(), packing, layout, any::<u64>()).prop_map(
        |(head_sizes, key_heads, group, [cyclic, with_state], packing, layout, values)| Draw {
            head_sizes,
            key_heads,
            group,
            cyclic,
            packing,
            layout,
            with_state,
            values,
        },
    )
}

impl Draw {
    fn case(&self, op: Op) -> Case {
        let documents = match &self.packing {
            Packing::Rows { batch, time } => Documents::from_padded_lengths(&vec![*time; *batch], *time),
            Packing::Lengths(lengths) => Documents::from_lengths(lengths),
            Packing::Padded { lengths, padding } => {
                Documents::from_padded_lengths(lengths, lengths.iter().max().unwrap() + padding)
            }
        };
        let documents = documents.unwrap();
        let [batch, time] = documents.dims();
        let value_heads = self.key_heads * if op == Op::Wkv7 { 1 } else { self.group };
        let sizes = op.sizes(batch, time).with_heads(self.key_heads, value_heads);
        let sizes = sizes.with_head_sizes(self.head_sizes.0, self.head_sizes.1);
        let mut case = Case::seeded(op, sizes, Some(documents), self.values).with_layout(self.layout);
        if self.cyclic && op == Op::GatedDelta {
            case.head_mapping = HeadMapping::Cyclic;
        }
        // With neither tokens nor a state, the reference has nothing to take a gradient of.
        let is_empty = case.documents.iter().flat_map(Documents::spans).all(|span| span.is_empty());
        if self.with_state || is_empty { case } else { case.without(&["state"]) }
    }
}

/// Runs `test` on each draw, and shrinks one that fails.
fn for_each_draw(op: Op, test: impl Fn(Draw) -> Result<(), TestCaseError>) {
    let number =
        |name, default: u64| env::var(name).map_or(default, |text| text.parse().expect("a whole number"));
    let seed = number("TEST_SEED", 0);
    let config = Config {
        cases: number("TEST_DRAWS", 12) as u32,
        max_shrink_iters: 24,
        rng_seed: RngSeed::Fixed(seed.wrapping_mul(Op::ALL.len() as u64).wrapping_add(op as u64)),
        failure_persistence: None,
        ..Config::default()
    };
    let result = TestRunner::new(config).run(&draws(op), test);
    result.unwrap_or_else(|error| panic!("{op} with TEST_SEED={seed}: {error}"));
}

/// Checks that each GPU path in f32 agrees with the CPU, in every result that has a tolerance.
fn agree(op: Op, case: impl Fn(&Draw) -> Case, tolerance: impl Fn(&str) -> Option<Tolerance>) {
    let cpu = Target { path: Path::Cpu, dtype: DType::F32, ..Target::oracle() };
    let gpus: Vec<_> =
        op.kernels().into_iter().filter(|target| target.is_gpu() && !target.is_half()).collect();
    for_each_draw(op, |draw| {
        let case = case(&draw);
        let want = case.run(&cpu).map_err(TestCaseError::fail)?;
        for gpu in &gpus {
            let case = if gpu.is_chunked() { case.clone().padded(8) } else { case.clone() };
            let fail = |message| TestCaseError::fail(format!("{case} on {gpu}: {message}"));
            // A refusal names the capability that the device lacks.
            let got = case.run(gpu).map_err(fail)?;
            for (name, want) in &want {
                let checked = tolerance(name).map(|tolerance| tolerance.check(&got[name], want));
                checked.transpose().map_err(|message| fail(format!("{name} {message}")))?;
            }
        }
        Ok(())
    });
}

fn sums_agree(op: Op) {
    // A convolution's final state is a copy of its inputs.
    let is_copy = |name: &str| op == Op::CausalConv && name == "out.state";
    agree(
        op,
        |draw| draw.case(op),
        |name| Some(if is_copy(name) { Tolerance::Ulps(0) } else { Tolerance::F32 }),
    );
    half_precision_follows_the_oracle(op);
}

/// The tensor cores, and the CPU beside them, in bf16.
fn half_precision_follows_the_oracle(op: Op) {
    let mut targets = op.kernels();
    targets.retain(Target::is_half);
    for_each_draw(op, |mut draw| {
        // Tiny heads would compile more kernels, and average too few rounding errors for the fixed bounds.
        if op != Op::CausalConv && draw.head_sizes.0 < 64 {
            draw.head_sizes = (64, 64);
        }
        // The report panics at a failure, which proptest catches.
        check_on(&draw.case(op), &targets, &mut Report::default());
        Ok(())
    });
}

/// Inputs for which each element of a result comes from one element of an input, with no sum to cancel:
/// the decay of a state over one token that writes nothing, or the SiLU of a single tap.
fn elementwise_results_agree(op: Op) {
    let case = |draw: &Draw| {
        let mut draw = Draw { with_state: true, ..draw.clone() };
        if op != Op::CausalConv {
            draw.packing = Packing::Lengths(vec![1, 0, 1]);
        }
        let mut case = Draw { layout: Layout::Contiguous, ..draw.clone() }.case(op);
        let silent: &[&str] = match op {
            Op::Wkv7 => &["k", "b"],
            Op::GatedDelta | Op::Kda => &["beta"],
            Op::Mamba3 => &["x", "value_state"],
            Op::Ssd => &["x"],
            Op::CausalConv => &["bias"],
        };
        silent.iter().for_each(|name| case.set(name, |_| 0.0));
        if op == Op::CausalConv {
            let taps = Random::new(draw.values).uniform(&case.shape("weight"), -1.0..1.0);
            case.set("weight", |at| if at[1] == 0 { taps.at(at) } else { 0.0 });
        }
        case.with_layout(draw.layout)
    };
    let result = if op == Op::CausalConv { "out.y" } else { "out.state" };
    // WGSL allows `exp(x)` 3 + 2|x| of them, and a division 2.5.
    agree(op, case, |name| (name == result).then_some(Tolerance::Ulps(16)));
}
