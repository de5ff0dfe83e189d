use std::{iter::zip, ops::Range};

use burn::tensor::{DType, Tensor};
use rand::{SeedableRng, rngs::StdRng};

use super::{
    Report,
    report::Line,
    subject::{Outputs, Settings, Subject, download},
    values::{Values, least_scale},
};
use crate::{
    Documents, Error,
    blocks::{Block, State},
};

const NAME: &str = "ContractCheck";
/// Enough for three pieces or documents, of which one has several tokens.
const LEAST_TIME: usize = 4;
/// A final state is judged by what the block makes of this many more tokens, whatever the state's form.
const NEXT_TOKENS: usize = 3;

/// The settings of a check of [the contract](Block#contract) of a block. [The module](super) says what it does
/// with the block.
///
/// | Clause | What must equal one pass over each sequence alone |
/// |---|---|
/// | `pieces` | the batch in three pieces, each from the state that the one before returned |
/// | `rows` | the whole batch |
/// | `documents` | rows that are each cut into three documents, and an empty document after the last |
/// | `padding` | rows that end in NaN, with a NaN gradient coming back there. Their outputs there must be zero. |
/// | `reset` | the batch from a used state, after [`Block::reset`] of every row |
///
/// Each clause compares the output, the output of a next call from the final state, and the gradients of `x` and
/// of every weight. The report names them like `pieces.y`, `pieces.next` and `pieces.grad.x`.
///
/// `pieces` is left out for a block whose final state has two directions, as that of a
/// [`Bidirectional`](crate::blocks::Bidirectional) has.
#[derive(Clone, Debug, Default)]
pub struct ContractCheck {
    settings: Settings,
    skips_pieces: bool,
}

#[derive(Clone, Copy, PartialEq, strum::Display)]
#[strum(serialize_all = "lowercase")]
enum Clause {
    Pieces,
    Rows,
    Documents,
    Padding,
    Reset,
}

impl ContractCheck {
    /// The default settings.
    pub fn new() -> Self {
        Self::default()
    }

    /// Chooses the random numbers. The default is 0.
    pub fn with_seed(mut self, seed: u64) -> Self {
        self.settings.seed = seed;
        self
    }

    /// Sets the deviation of the noise that is added to each weight, since a weight that starts at zero
    /// would hide all that comes before it. The default is 0.1.
    pub fn with_weight_noise(mut self, weight_noise: f64) -> Self {
        self.settings.weight_noise = weight_noise;
        self
    }

    /// Sets the largest error that passes, in place of the default for the dtype of `x`. A block that
    /// computes in bf16 from an f32 input needs this.
    pub fn with_tolerance(mut self, tolerance: f64) -> Self {
        self.settings.tolerance = Some(tolerance);
        self
    }

    /// Leaves out `pieces`, for a block of your own whose outputs read later tokens.
    pub fn without_pieces(self) -> Self {
        Self { skips_pieces: true, ..self }
    }

    /// Checks every clause on `x`, which needs at least 4 tokens in a row. A single row gets a second, which is
    /// the first in reverse. An error is that of a tensor's worst element, relative to its largest.
    ///
    /// The default tolerance is 1e-5 in f64, since a layer inside may compute in f32. It is 1e-3 in f32 and 0.05
    /// in half precision.
    pub fn run<B: Block>(&self, block: &B, x: Tensor<3>) -> Result<Report, Error> {
        self.settings.validate(NAME)?;
        let dims @ [batch, time, _] = x.dims();
        if batch == 0 || time < LEAST_TIME {
            let needed = format!("a row of at least {LEAST_TIME} tokens");
            return Err(Error::invalid(NAME, "x", format!("has shape {dims:?}"), needed));
        }
        let tolerance = self.settings.tolerance.unwrap_or(match x.dtype() {
            DType::F64 => 1e-5,
            DType::F32 => 1e-3,
            _ => 0.05,
        });
        let x = if batch == 1 { Tensor::cat(vec![x.clone(), x.flip([1])], 0) } else { x };
        let mut rng = StdRng::seed_from_u64(self.settings.seed);
        let subject = Subject::new(block.clone(), x, self.settings.weight_noise, &mut rng);
        subject.check_repeats(NAME, None, tolerance)?;

        let (block, x, _) = subject.upload();
        let skips_pieces =
            self.skips_pieces || block.try_forward(x.clone(), None, None)?.1.has_two_directions();
        let mut lines = Vec::new();
        for clause in [Clause::Pieces, Clause::Rows, Clause::Documents, Clause::Padding, Clause::Reset] {
            if clause != Clause::Pieces || !skips_pieces {
                let found = clause.compare(&subject, &clause.documents(x.dims())?, &mut rng)?;
                lines.extend(found.into_iter().map(|(name, error)| (format!("{clause}.{name}"), error)));
            }
        }
        Ok(Report::new(lines, tolerance))
    }
}

impl Clause {
    /// The sequences that the clause finds in `x`. Their lengths differ from row to row.
    fn documents(self, [batch, time, _]: [usize; 3]) -> Result<Documents, Error> {
        match self {
            Self::Documents => {
                let starts =
                    |row: usize| if row.is_multiple_of(2) { [1, time / 2] } else { [time / 2, time - 1] };
                let resets = (0..batch * time).map(|token| starts(token / time).contains(&(token % time)));
                Ok(Documents::from_reset_mask(&Vec::from_iter(resets), [batch, time])?.and_an_empty_one())
            }
            Self::Padding => {
                let lengths = [time / 2, time - 1, time, 1].into_iter().cycle().take(batch);
                Documents::from_padded_lengths(&Vec::from_iter(lengths), time)
            }
            Self::Pieces | Self::Rows | Self::Reset => {
                Documents::from_padded_lengths(&vec![time; batch], time)
            }
        }
    }

    fn compare<B: Block>(
        self,
        subject: &Subject<B>,
        documents: &Documents,
        rng: &mut StdRng,
    ) -> Result<Vec<Line>, Error> {
        let (block, x, leaves) = subject.upload();
        let want = each_alone(&block, &x, documents)?;
        let mut cotangents =
            Vec::from_iter(download(&want).iter().map(|output| output.noise(1.0, rng).rounded(DType::BF16)));
        let want = [download(&want), subject.gradients(&leaves, &want, &cotangents)];

        let (block, x, leaves) = subject.upload();
        let got = self.run(&block, &x, documents)?;
        cotangents[0].fill_tokens(&documents.sequences().padding(), f64::NAN);
        let outputs = download(&got);
        if zip(&outputs, &want[0]).any(|(got, want)| !got.has_shape_of(want)) {
            let found = format!("returns another shape under the clause `{self}`");
            return Err(Error::invalid(NAME, "block", found, "to return `[batch, time, outputs]`"));
        }
        let mut lines = Vec::new();
        for (got, want) in zip([outputs, subject.gradients(&leaves, &got, &cotangents)], want) {
            let floor = least_scale(&want);
            let line = |(got, want): (Values, Values)| (got.name.clone(), Some(got.error_from(&want, floor)));
            lines.extend(zip(got, want).map(line));
        }
        Ok(subject.with_tied_names(lines))
    }

    fn run<B: Block>(self, block: &B, x: &Tensor<3>, documents: &Documents) -> Result<Outputs, Error> {
        let dims @ [batch, time, _] = x.dims();
        let (y, end) = match self {
            Self::Pieces => {
                let (mut outputs, mut state) = (Vec::new(), None);
                for piece in [0..1, 1..time / 2, time / 2..time] {
                    let (y, end) =
                        block.try_forward(x.clone().narrow(1, piece.start, piece.len()), None, state)?;
                    outputs.push(y);
                    state = Some(end);
                }
                (Tensor::cat(outputs, 1), state.unwrap_or_default())
            }
            Self::Rows => block.try_forward(x.clone(), None, None)?,
            Self::Documents => block.try_forward(x.clone(), Some(documents), None)?,
            Self::Padding => {
                // Added, not filled in, so that a gradient that gets to the padding shows in that of `x`.
                let is_padding = documents.mask(&x.device()).bool_not().unsqueeze_dim::<3>(2).expand(dims);
                block.try_forward(
                    x.clone() + x.zeros_like().mask_fill(is_padding, f32::NAN),
                    Some(documents),
                    None,
                )?
            }
            Self::Reset => {
                let (_, used) = block.try_forward(x.clone().flip([1]), None, None)?;
                block.try_forward(x.clone(), None, Some(block.reset(as_start(used), &vec![true; batch])?))?
            }
        };
        // Each sequence goes on with the same tokens, as a document if it was one.
        let count = documents.count();
        if let Some(rows) = end.sequences().filter(|&rows| rows != count) {
            let found = format!("returns a state of {rows} rows under the clause `{self}`");
            let needed =
                format!("{count}, one for each sequence: pass the documents on, as `Pass::recurrence` does");
            return Err(Error::invalid(NAME, "block", found, needed));
        }
        let next = next_tokens(x).repeat_dim(0, count);
        let next = if self == Self::Documents {
            let documents = Documents::from_lengths(&vec![NEXT_TOKENS; count])?;
            let packed = next.flatten::<2>(0, 1).unsqueeze();
            let (y, _) = block.try_forward(packed, Some(&documents), Some(as_start(end)))?;
            y.reshape([count as i64, NEXT_TOKENS as i64, -1])
        } else {
            block.try_forward(next, None, Some(as_start(end)))?.0
        };
        Ok(named(y, next))
    }
}

/// Runs each document as a batch of its own. The outputs lie where the tokens did, with zeros at padding.
fn each_alone<B: Block>(block: &B, x: &Tensor<3>, documents: &Documents) -> Result<Outputs, Error> {
    let ([batch, time], mut y, mut nexts) = (documents.dims(), None, Vec::new());
    for Range { start, end } in documents.spans() {
        if start == end {
            nexts.push(block.try_forward(next_tokens(x), None, None)?.0);
            continue;
        }
        let (row, first) = (start / time, start % time);
        let place = [row..row + 1, first..first + end - start];
        let (output, state) = block.try_forward(x.clone().slice(place.clone()), None, None)?;
        let [.., width] = output.dims();
        let zeros = || Tensor::<3>::zeros([batch, time, width], (&output.device(), output.dtype()));
        y = Some(y.unwrap_or_else(zeros).slice_assign(place, output));
        nexts.push(block.try_forward(next_tokens(x), None, Some(as_start(state)))?.0);
    }
    Ok(named(y.expect("there is a document"), Tensor::cat(nexts, 0)))
}

fn next_tokens(x: &Tensor<3>) -> Tensor<3> {
    x.clone().slice([0..1, 0..NEXT_TOKENS])
}

/// The final state of two directions is refused as a start, but its values still have to be compared.
fn as_start(state: State) -> State {
    if state.has_two_directions() { state.without_kinds() } else { state }
}

fn named(y: Tensor<3>, next: Tensor<3>) -> Outputs {
    vec![("y".into(), y.into_dispatch()), ("next".into(), next.into_dispatch())]
}
