use burn::tensor::Tensor;

/// What a block remembers of the tokens so far, with one row for each sequence.
///
/// A part that is absent stands for zeros, so the default is the start of a sequence. Each block
/// documents its parts' shapes. They are f32, or f64 after an f64 input, and differentiable.
#[derive(Clone, Debug, Default)]
pub struct State {
    pub(crate) recurrent: Option<Tensor<4>>,
    pub(crate) history: Option<Tensor<3>>,
}

impl State {
    /// The recurrence's matrix for each head: `[sequences, heads, rows, columns]`.
    pub fn recurrent(&self) -> Option<&Tensor<4>> {
        self.recurrent.as_ref()
    }

    /// The last inputs of the convolution or the token shift, oldest first:
    /// `[sequences, tokens, channels]`.
    pub fn history(&self) -> Option<&Tensor<3>> {
        self.history.as_ref()
    }

    /// Sets the [`recurrent`](Self::recurrent) part.
    pub fn with_recurrent(self, recurrent: impl Into<Option<Tensor<4>>>) -> Self {
        Self { recurrent: recurrent.into(), ..self }
    }

    /// Sets the [`history`](Self::history) part.
    pub fn with_history(self, history: impl Into<Option<Tensor<3>>>) -> Self {
        Self { history: history.into(), ..self }
    }

    /// The same values, cut from the graph that made them. A state that is carried past a
    /// `backward` needs this.
    pub fn detach(self) -> Self {
        Self { recurrent: self.recurrent.map(Tensor::detach), history: self.history.map(Tensor::detach) }
    }
}
