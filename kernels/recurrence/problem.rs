use burn::tensor::DType;

use super::{Cell, Sequences, Spec};

/// Which key head a value head reads, when there are fewer key heads than value heads.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, serde::Serialize, serde::Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum HeadMapping {
    /// Neighbours share a key head: `head / (value_heads / key_heads)`, as in transformers.
    #[default]
    Consecutive,
    /// The key heads repeat in turn: `head % key_heads`, as in ggml.
    Cyclic,
}

impl HeadMapping {
    pub(crate) fn key_head(self, head: usize, key_heads: usize, value_heads: usize) -> usize {
        match self {
            Self::Consecutive => head / (value_heads / key_heads),
            Self::Cyclic => head % key_heads,
        }
    }
}

/// An op, its options and the order of its inputs. The outputs are always `[y, final state]`.
///
/// Inputs marked `*` and the final state have the [wide](Problem::wide_dtype) dtype. Those marked
/// `?` may be absent.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Operation {
    /// `r, w*, k, v, a, b, state*?`
    Wkv7 { min_log_decay: Option<f64> },
    /// `q, k, v, g*, beta*, state*?`
    GatedDelta { scale: f64, l2_norm_epsilon: Option<f64> },
    /// `x, dt*, A*, B, C, D*?, state*?`. The keys are `B`, the values `x`, and a state is
    /// `[sequences, heads, value size, key size]`: transposed beside the other recurrences'.
    Ssd,
    /// `x, weight*, bias*?, state*?`, with `weight` as `[channels, width]`. The channels are the
    /// value size of a single head.
    CausalConv { width: usize, silu: bool },
    /// `x, weight*, bias*?, state*?`. The heads are the directions, and their size is the hidden size.
    Rnn(Cell),
}

impl Operation {
    /// Whether the input at this index is one of those marked `*`.
    pub fn is_wide(&self, input: usize) -> bool {
        match self {
            Self::Wkv7 { .. } => matches!(input, 1 | 6),
            Self::GatedDelta { .. } => input >= 3,
            Self::Ssd => !matches!(input, 0 | 3 | 4),
            Self::CausalConv { .. } | Self::Rnn(_) => input >= 1,
        }
    }
}

/// Everything that planning may depend on, checked already.
#[derive(Clone, Debug)]
pub struct Problem {
    pub operation: Operation,
    pub sequences: Sequences,
    pub key_heads: usize,
    pub value_heads: usize,
    pub head_mapping: HeadMapping,
    pub key_size: usize,
    pub value_size: usize,
    /// The dtype of the activations and of `y`.
    pub dtype: DType,
}

impl Problem {
    /// The dtype of gates, states and sums.
    pub fn wide_dtype(&self) -> DType {
        if self.dtype == DType::F64 { DType::F64 } else { DType::F32 }
    }

    pub fn key_head(&self, value_head: usize) -> usize {
        self.head_mapping.key_head(value_head, self.key_heads, self.value_heads)
    }

    pub fn output(&self) -> Spec {
        let Sequences { batch, time, .. } = self.sequences;
        match self.operation {
            Operation::CausalConv { .. } => Spec::new([batch, time, self.value_size], self.dtype),
            Operation::Rnn(_) => Spec::new([batch, time, self.value_heads * self.value_size], self.dtype),
            _ => Spec::new([batch, time, self.value_heads, self.value_size], self.dtype),
        }
    }

    pub fn state(&self) -> Spec {
        let (rows, heads, dtype) = (self.sequences.count(), self.value_heads, self.wide_dtype());
        match self.operation {
            Operation::CausalConv { width, .. } => Spec::new([rows, width - 1, self.value_size], dtype),
            Operation::Ssd => Spec::new([rows, heads, self.value_size, self.key_size], dtype),
            Operation::Rnn(_) => Spec::new([rows, heads, self.value_size], dtype),
            _ => Spec::new([rows, heads, self.key_size, self.value_size], dtype),
        }
    }
}
