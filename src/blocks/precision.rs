use burn::tensor::Device;

/// The dtype of a block's matrix products and of its recurrence's activations.
///
/// Whatever it is, weights that learn are f32, the gates, norms and states are at least f32, and the
/// output has the input's dtype.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Precision {
    /// The input's dtype.
    #[default]
    Input,
    /// bf16, which takes the tensor cores on CUDA. Vulkan's cooperative matrices take it too, with the `vulkan` feature.
    /// SPIR-V has no other arithmetic in bf16, so there the activations stay f32, and each product rounds its operands.
    /// An adapter that has only f16 gets them in that, scaled by powers of two into its range.
    Bf16,
}

impl Precision {
    /// Whether products on this device take f32 tensors and round their operands themselves.
    pub(crate) fn rounds_operands_on(self, device: &Device) -> bool {
        self == Self::Bf16 && crate::ops::rounded_operand_dtype(device).is_some()
    }
}
