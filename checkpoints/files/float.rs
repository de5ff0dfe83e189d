use burn::tensor::{bf16, f16};

/// The dtypes in which weights are stored.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(in crate::checkpoints) enum Float {
    F32,
    Bf16,
    F16,
}

impl Float {
    pub fn size(self) -> usize {
        if self == Self::F32 { 4 } else { 2 }
    }

    pub fn torch_name(self) -> &'static str {
        match self {
            Self::F32 => "float32",
            Self::Bf16 => "bfloat16",
            Self::F16 => "float16",
        }
    }

    /// Replaces `values`.
    pub fn decode(self, bytes: &[u8], values: &mut Vec<f32>) {
        let (words, halves) = (bytes.as_chunks().0.iter(), bytes.as_chunks().0.iter());
        values.clear();
        match self {
            Self::F32 => values.extend(words.map(|&bytes| f32::from_le_bytes(bytes))),
            Self::Bf16 => values.extend(halves.map(|&bytes| bf16::from_le_bytes(bytes).to_f32())),
            Self::F16 => values.extend(halves.map(|&bytes| f16::from_le_bytes(bytes).to_f32())),
        }
    }

    /// Replaces `bytes`. Rounds to the nearest, as PyTorch does.
    pub fn encode(self, values: &[f32], bytes: &mut Vec<u8>) {
        let values = values.iter();
        bytes.clear();
        match self {
            Self::F32 => bytes.extend(values.flat_map(|value| value.to_le_bytes())),
            Self::Bf16 => bytes.extend(values.flat_map(|&value| bf16::from_f32(value).to_le_bytes())),
            Self::F16 => bytes.extend(values.flat_map(|&value| f16::from_f32(value).to_le_bytes())),
        }
    }
}
