use burn::tensor::DType;

use super::{Description, InputShape, Operation, StateLayout};
use crate::common::{Sequences, Spec, wide_dtype};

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
    pub fn description(&self) -> &'static Description {
        self.operation.description()
    }

    pub fn key_head(&self, value_head: usize) -> usize {
        self.head_mapping.key_head(value_head, self.key_heads, self.value_heads)
    }

    pub fn dims(&self, shape: InputShape) -> Vec<usize> {
        let Sequences { batch, time, .. } = self.sequences;
        match shape {
            InputShape::Key => vec![batch, time, self.key_heads, self.key_size],
            InputShape::Value => vec![batch, time, self.value_heads, self.value_size],
            InputShape::Gate => vec![batch, time, self.value_heads],
            InputShape::Parameter => vec![self.value_heads],
        }
    }

    pub fn output(&self) -> Spec {
        let Sequences { batch, time, .. } = self.sequences;
        Spec::new([batch, time, self.value_heads, self.value_size], self.dtype)
    }

    pub fn state(&self) -> Spec {
        let [rows, columns] = match self.description().state_layout {
            StateLayout::KeysByValues => [self.key_size, self.value_size],
            StateLayout::ValuesByKeys => [self.value_size, self.key_size],
        };
        Spec::new([self.sequences.count(), self.value_heads, rows, columns], wide_dtype(self.dtype))
    }
}
