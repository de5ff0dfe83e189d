//! Cuts text into batches.

use anyhow::{Result, ensure};
use burn::tensor::{Device, Int, Tensor, TensorData};
use rand::{RngExt, SeedableRng, rngs::StdRng, seq::SliceRandom};

/// Each row reads this many windows in turn, carrying its state, before it jumps elsewhere. So the
/// model learns to go on from a state, as it must to read a long text.
const WINDOWS_PER_PASSAGE: usize = 8;
/// What the model is shown before the first byte of a text.
pub const START: u8 = b'\n';
/// A target that the loss ignores.
const IGNORED: i32 = -1;

/// `[batch, time]` bytes to predict, and the byte before each.
pub struct Window {
    dims: [usize; 2],
    inputs: Vec<i32>,
    targets: Vec<i32>,
}

impl Window {
    /// Row `i` predicts `time` bytes from `starts[i]` on. Places past the end are ignored.
    pub fn new(text: &[u8], starts: &[usize], time: usize) -> Self {
        let pair = |place: usize| match text.get(place) {
            Some(&target) => (i32::from(text[..place].last().copied().unwrap_or(START)), i32::from(target)),
            None => (0, IGNORED),
        };
        let (inputs, targets) = starts.iter().flat_map(|&start| start..start + time).map(pair).unzip();
        Self { dims: [starts.len(), time], inputs, targets }
    }

    /// How many targets count.
    pub fn bytes(&self) -> usize {
        self.targets.iter().filter(|&&target| target != IGNORED).count()
    }

    /// Returns the inputs and the targets.
    pub fn upload(self, device: &Device) -> (Tensor<2, Int>, Tensor<2, Int>) {
        let tensor = |tokens| Tensor::from_data(TensorData::new(tokens, self.dims), device);
        (tensor(self.inputs), tensor(self.targets))
    }
}

/// An endless supply of training windows. Each epoch cuts the text into passages from a new
/// offset, and reads them in a random order.
pub struct Windows<'a> {
    text: &'a [u8],
    dims: [usize; 2],
    rng: StdRng,
    passage_length: usize,
    unread_passages: Vec<usize>,
    /// Where each row's passage starts, and how much of it has been read.
    passages: Vec<usize>,
    read: usize,
}

impl<'a> Windows<'a> {
    pub fn new(text: &'a [u8], dims @ [_, time]: [usize; 2], seed: u64) -> Result<Self> {
        ensure!(
            text.len() >= time,
            "--data leaves {} bytes to train on, but --context needs {time}",
            text.len()
        );
        let passage_length = time * WINDOWS_PER_PASSAGE.min(text.len() / time);
        let rng = StdRng::seed_from_u64(seed);
        Ok(Self {
            text,
            dims,
            rng,
            passage_length,
            unread_passages: Vec::new(),
            passages: Vec::new(),
            read: 0,
        })
    }

    /// Returns a window, and whether its rows continue those of the one before.
    pub fn next(&mut self) -> (Window, bool) {
        let [batch, time] = self.dims;
        let continues = self.read > 0;
        if !continues {
            self.passages = (0..batch).map(|_| self.next_passage()).collect();
        }
        let starts: Vec<_> = self.passages.iter().map(|start| start + self.read).collect();
        self.read = (self.read + time) % self.passage_length;
        (Window::new(self.text, &starts, time), continues)
    }

    fn next_passage(&mut self) -> usize {
        if self.unread_passages.is_empty() {
            let last = self.text.len() - self.passage_length;
            let first = self.rng.random_range(0..=last.min(self.passage_length - 1));
            self.unread_passages.extend((first..=last).step_by(self.passage_length));
            self.unread_passages.shuffle(&mut self.rng);
        }
        self.unread_passages.pop().expect("the text holds at least one passage")
    }
}
