/// How a token changes the `[key, value]` state `M`, after which the output is `Mᵀquery + skip value`.
///
/// Kernels implement forms, and each recurrence takes one of them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Form {
    /// `M = decay M + strength key ⊗ value`
    Linear,
    /// `M = decay M + strength key ⊗ probed`, with `probed = value − decay Mᵀkey`
    Delta,
    /// [`Delta`](Self::Delta) with a decay for each key channel. Only the tensor-core path implements it: it is a
    /// case of [`LowRank`](Self::LowRank), but not once that form's vectors are rounded.
    ChannelDelta,
    /// `M = diag(decay) M + key ⊗ value + correction ⊗ probed`, with `probed = Mᵀprobe`
    LowRank,
}

impl Form {
    /// Why a path that computes in f32 has no kernels for this form, if it has none.
    pub(super) fn check_is_portable(self) -> Result<(), String> {
        match self {
            Self::Linear | Self::Delta | Self::LowRank => Ok(()),
            Self::ChannelDelta => Err(format!("it takes {self:?} only as {:?}", Self::LowRank)),
        }
    }

    /// Whether a token has one decay and one strength for each head, in place of a decay for each key channel.
    pub const fn has_gates(self) -> bool {
        match self {
            Self::Linear | Self::Delta => true,
            Self::ChannelDelta | Self::LowRank => false,
        }
    }

    /// Whether what a token writes depends on the state.
    pub const fn has_probe(self) -> bool {
        match self {
            Self::Linear => false,
            Self::Delta | Self::ChannelDelta | Self::LowRank => true,
        }
    }
}
