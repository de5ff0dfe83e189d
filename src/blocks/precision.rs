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
    /// bf16, which takes the tensor cores on CUDA.
    Bf16,
}
