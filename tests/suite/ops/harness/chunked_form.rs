//! The recurrences in their textbook chunked form, in f64 but for the operands of matrix products,
//! which are rounded forward and backward. Its error is what tensor cores cost any implementation,
//! and so the yardstick for inputs that the fixed half-precision bounds are not meant for.

use std::{array, f64::consts::PI};

use burn::tensor::{DType, Device, Tensor};
use burn_recurrent::ops::HeadMapping;

use super::{Case, Op, Tensors};
use crate::support::{Array, Arrays, Target};

const CHUNK: usize = 64;

/// `[batch, heads, rows, columns]`, where the rows are tokens, or the keys of a state.
pub(super) type Matrices = Tensor<4>;

/// The results of a case with bf16 operands, in the dtypes that the target would return.
pub fn rounded(case: &Case, target: &Target) -> Arrays {
    let mut results = ChunkedForm { operands: DType::BF16 }.run(&case.rounded_for(target));
    for (name, array) in &mut results {
        if case.op.role(name).is_activation() {
            *array = array.rounded(target.dtype);
        }
    }
    results
}

/// Takes and returns f64 tensors on Flex.
#[derive(Clone, Copy)]
pub struct ChunkedForm {
    pub operands: DType,
}

impl ChunkedForm {
    /// A matrix product that rounds its operands, and the gradient that its backward multiplies.
    pub fn product<const D: usize>(self, left: Tensor<D>, right: Tensor<D>) -> Tensor<D> {
        let round = |x: Tensor<D>| x.cast(self.operands).cast(DType::F64);
        let round_value = |x: Tensor<D>| round(x.clone().detach()) + only_gradient(x);
        let product = round_value(left).matmul(round_value(right));
        product.clone().detach() + round(only_gradient(product))
    }

    pub fn run(self, case: &Case) -> Arrays {
        // Its own zeros know no checkpointing, which changes no result.
        let case = &Case { gradient_checkpointing: false, ..case.clone() };
        let results = case.run_with(&Target::oracle(), |tensors| {
            if case.op == Op::Mamba3 {
                return Ok(self.mamba3(case, tensors));
            }
            let (y, state) = self.forward(case, tensors);
            Ok(vec![y.into_dispatch(), state.into_dispatch()])
        });
        results.expect("the chunked form runs every recurrence")
    }

    /// What `case`'s op returns for these tensors, if its state has one part.
    pub fn forward(self, case: &Case, tensors: &Tensors) -> (Tensor<4>, Tensor<4>) {
        let keys_first = |state: Matrices| if case.op == Op::Ssd { state.transpose() } else { state };
        let start = keys_first(or_zeros(case, tensors, "state"));
        let (y, [state]) = in_chunks(case, &tokens(case, tensors), [start], |tokens, [state]| {
            let (y, state) = self.chunk(case.op, tokens, state);
            (y, [state])
        });
        (y, keys_first(state))
    }

    fn chunk(self, op: Op, tokens: &[Matrices], state: Matrices) -> (Matrices, Matrices) {
        match (op, tokens) {
            (Op::Wkv7, [r, w, k, v, a, b]) => self.wkv7([r, w, k, v, a, b], state),
            (Op::GatedDelta, [q, k, v, g, beta]) => {
                let total = g.clone().cumsum(2);
                let overlap = self.product(k.clone(), k.clone().transpose()) * decay_between(&total);
                let solve = self.inverse((overlap * beta.clone()).tril(-1));
                let erased = self.product(solve.clone(), k.clone() * beta.clone() * total.clone().exp());
                let written =
                    self.product(solve, v.clone() * beta.clone()) - self.product(erased, state.clone());
                self.decayed_attention([q, k, &written, &total], state)
            }
            (Op::Kda, [q, k, v, g, beta]) => {
                let written = k.clone() * beta.clone();
                self.wkv7([q, g, &written, v, &-(k.clone() * g.clone().exp()), &written], state)
            }
            (Op::Ssd, [x, dt, log_decay, b, c, skipped]) => {
                let (written, total) = (x.clone() * dt.clone(), log_decay.clone().cumsum(2));
                let (y, state) = self.decayed_attention([c, b, &written, &total], state);
                (y + skipped.clone(), state)
            }
            _ => unreachable!("{op} has no chunked form"),
        }
    }

    /// `M = decay M + k ⊗ v; y = Mᵀq`, where `total` is the running sum of each head's log-decay.
    pub(super) fn decayed_attention(
        self,
        [q, k, v, total]: [&Matrices; 4],
        state: Matrices,
    ) -> (Matrices, Matrices) {
        let scores = self.product(q.clone(), k.clone().transpose()) * decay_between(total);
        let y =
            self.product(q.clone(), state.clone()) * total.clone().exp() + self.product(scores, v.clone());
        (y, state * last(total).exp() + self.written([k, v, total]))
    }

    fn wkv7(self, [r, w, k, v, a, b]: [&Matrices; 6], state: Matrices) -> (Matrices, Matrices) {
        let total = w.clone().cumsum(2);
        let reads = r.clone() * total.clone().exp();
        let erases = a.clone() * (total.clone() - w.clone()).exp();
        // As in the kernels, the writers are rounded once, for the scores and the state alike.
        let [b, k] = [b, k].map(|key| (key.clone() * total.clone().neg().exp()).transpose());
        let scores = |query: &Matrices, key: &Matrices, diagonal| {
            self.product(query.clone(), key.clone()).tril(diagonal)
        };
        let seen =
            self.product(erases.clone(), state.clone()) + self.product(scores(&erases, &k, -1), v.clone());
        let u = self.product(self.inverse(-scores(&erases, &b, -1)), seen);
        let y = self.product(reads.clone(), state.clone())
            + self.product(scores(&reads, &b, 0), u.clone())
            + self.product(scores(&reads, &k, 0), v.clone());
        (y, (state + self.product(b, u) + self.product(k, v.clone())) * last(&total).exp().transpose())
    }

    /// What is left of `Σ k ⊗ v` at the end of the chunk.
    fn written(self, [k, v, total]: [&Matrices; 3]) -> Matrices {
        self.product((k.clone() * (last(total) - total.clone()).exp()).transpose(), v.clone())
    }

    /// `(I + lower)⁻¹` by exact substitution. Its backward is two rounded products.
    fn inverse(self, lower: Matrices) -> Matrices {
        let size = lower.dims()[3];
        let mut exact = Array::from_tensor(lower.clone());
        for matrix in exact.values.chunks_mut(size * size) {
            for row in 0..size {
                for column in 0..row {
                    let terms = (column..row).map(|j| matrix[row * size + j] * matrix[j * size + column]);
                    matrix[row * size + column] = -terms.sum::<f64>();
                }
                matrix[row * size + row] = 1.0;
            }
        }
        let exact: Matrices = exact.to_tensor(&lower.device(), DType::F64);
        exact.clone() - self.product(self.product(exact.clone(), only_gradient(lower)), exact)
    }
}

/// Runs each sequence chunk by chunk, from its rows of `start`. Returns `y` and the final states.
pub(super) fn in_chunks<const N: usize>(
    case: &Case,
    tokens: &[Tensor<4>],
    start: [Matrices; N],
    chunk: impl Fn(&[Matrices], [Matrices; N]) -> (Matrices, [Matrices; N]),
) -> (Tensor<4>, [Matrices; N]) {
    let time = case.sizes.time;
    let spans: Vec<_> = match &case.documents {
        Some(documents) => documents.spans().collect(),
        None => (0..case.sizes.batch).map(|row| row * time..(row + 1) * time).collect(),
    };
    let (mut y, mut ends) = (or_zeros::<4>(case, &Tensors::default(), "y"), Vec::new());
    for (index, span) in spans.into_iter().enumerate() {
        let mut state = start.clone().map(|part| part.narrow(0, index, 1));
        for first in span.clone().step_by(CHUNK) {
            let (row, column, length) = (first / time, first % time, CHUNK.min(span.end - first));
            let own = |x: &Tensor<4>| x.clone().narrow(0, row, 1).narrow(1, column, length).swap_dims(1, 2);
            let output;
            (output, state) = chunk(&tokens.iter().map(own).collect::<Vec<_>>(), state);
            y = y.slice_assign([row..row + 1, column..column + length], output.swap_dims(1, 2));
        }
        ends.push(state);
    }
    (y, array::from_fn(|part| Tensor::cat(ends.iter().map(|state| state[part].clone()).collect(), 0)))
}

pub(super) fn or_zeros<const D: usize>(case: &Case, tensors: &Tensors, name: &str) -> Tensor<D> {
    let zeros = || Array::full(&case.shape(name), 0.0).to_tensor(&Device::flex().autodiff(), DType::F64);
    tensors.optional(name).unwrap_or_else(zeros)
}

/// The op's inputs as `[batch, time, value heads, size]`, with everything that is not a matrix
/// product applied already.
pub(super) fn tokens(case: &Case, tensors: &Tensors) -> Vec<Tensor<4>> {
    let (key_heads, heads) = (case.sizes.key_heads, case.sizes.value_heads);
    let gate = |name| tensors.get::<3>(name).unsqueeze_dim::<4>(3);
    let key = |name| {
        let mut keys = tensors.get::<4>(name);
        if let Some(epsilon) = case.l2_norm {
            keys = keys.clone() / (keys.square().sum_dim(3) + epsilon).sqrt();
        }
        let source = |head| match case.head_mapping {
            HeadMapping::Cyclic => head % key_heads,
            _ => head * key_heads / heads,
        };
        Tensor::cat((0..heads).map(|head| keys.clone().narrow(2, source(head), 1)).collect(), 2)
    };
    let scale = case.scale.unwrap_or((case.sizes.key_size as f64).powf(-0.5));
    let per_head = |name| tensors.optional::<1>(name).map(|x| x.reshape([1, 1, heads, 1]));
    let skipped = |x: Tensor<4>| per_head("D").map_or(x.clone() * 0.0, |skip| skip * x);
    match case.op {
        Op::GatedDelta => vec![key("q") * scale, key("k"), tensors.get("v"), gate("g"), gate("beta")],
        Op::Kda => vec![key("q") * scale, key("k"), tensors.get("v"), tensors.get("g"), gate("beta")],
        Op::Ssd => {
            let log_decay = gate("dt") * per_head("A").expect("ssd needs A");
            vec![tensors.get("x"), gate("dt"), log_decay, key("B"), key("C"), skipped(tensors.get("x"))]
        }
        Op::Mamba3 => {
            let [b, c] = [("B", "B_bias"), ("C", "C_bias")]
                .map(|(name, bias)| key(name) + tensors.get::<2>(bias).unsqueeze());
            let turns = tensors.get::<3>("theta").unsqueeze_dim::<4>(2).tanh() * PI * gate("dt");
            vec![
                tensors.get("x"),
                gate("g"),
                gate("dt"),
                gate("trap"),
                turns,
                b,
                c,
                skipped(tensors.get("x")),
            ]
        }
        _ => ["r", "w", "k", "v", "a", "b"].map(|name| tensors.get(name)).into(),
    }
}

/// Zeros that pass their gradient to `x`.
fn only_gradient<const D: usize>(x: Tensor<D>) -> Tensor<D> {
    x.clone() - x.detach()
}

pub(super) fn last(total: &Matrices) -> Matrices {
    total.clone().narrow(2, total.dims()[2] - 1, 1)
}

/// The decay from each token (a column) to itself and to every later one (a row).
fn decay_between(total: &Matrices) -> Matrices {
    (total.clone() - total.clone().transpose()).tril(0).exp().tril(0)
}
