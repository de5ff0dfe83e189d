use std::iter::zip;

use burn::tensor::{DType, Element, bf16, f16};

/// The dtypes in which weights are stored.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(in crate::checkpoints) enum Float {
    F32,
    Bf16,
    F16,
}

impl Float {
    /// The one that holds a tensor of this dtype.
    pub fn holding(dtype: DType) -> Self {
        match dtype {
            DType::BF16 => Self::Bf16,
            DType::F16 => Self::F16,
            _ => Self::F32,
        }
    }

    pub fn dtype(self) -> DType {
        match self {
            Self::F32 => DType::F32,
            Self::Bf16 => DType::BF16,
            Self::F16 => DType::F16,
        }
    }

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
        fn fill<const N: usize>(bytes: &mut [u8], values: &[f32], encode: impl Fn(f32) -> [u8; N]) {
            zip(bytes.as_chunks_mut().0, values).for_each(|(bytes, &value)| *bytes = encode(value));
        }

        bytes.resize(values.len() * self.size(), 0);
        match self {
            Self::F32 => fill(bytes, values, f32::to_le_bytes),
            Self::Bf16 => fill(bytes, values, |value| bf16::from_f32(value).to_le_bytes()),
            Self::F16 => fill(bytes, values, |value| f16::from_f32(value).to_le_bytes()),
        }
    }
}

/// An element of a [`Float`].
pub(in crate::checkpoints) trait Value: Element + Copy + Default {
    fn narrowed(value: f32) -> Self;
    fn widened(self) -> f32;
}

macro_rules! values {
    ($($type:ty: $narrow:path),*) => {$(
        impl Value for $type {
            #[inline]
            fn narrowed(value: f32) -> Self {
                $narrow(value)
            }

            #[inline]
            fn widened(self) -> f32 {
                self.into()
            }
        }
    )*};
}

values!(f32: f32::from, bf16: bf16::from_f32, f16: f16::from_f32);
