/// How a token changes the `[key, value]` state `M`, after which the output is `Mᵀquery + skip value`.
///
/// Kernels implement forms, and each recurrence takes one of them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Form {
    /// `M = decay M + strength key ⊗ value`
    Linear,
    /// `M = decay M + strength key ⊗ probed`, with `probed = value − decay Mᵀkey`
    Delta,
    /// `M = diag(decay) M + key ⊗ value + correction ⊗ probed`, with `probed = Mᵀprobe`
    LowRank,
}

impl Form {
    /// Whether a token has one decay and one strength for each head, in place of a decay for each key channel.
    pub const fn has_gates(self) -> bool {
        match self {
            Self::Linear | Self::Delta => true,
            Self::LowRank => false,
        }
    }

    /// Whether what a token writes depends on the state.
    pub const fn has_probe(self) -> bool {
        match self {
            Self::Linear => false,
            Self::Delta | Self::LowRank => true,
        }
    }
}
