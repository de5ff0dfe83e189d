//! Prints the texts of a batch one after another: the first as it comes, and the others when it has ended.

use std::{io, io::Write, mem::take};

const DIVIDER: &str = "---\n";

pub struct Printer<W> {
    out: W,
    sequences: Vec<Sequence>,
    /// The first that has not been printed to its end.
    current: usize,
}

struct Sequence {
    unprinted: String,
    has_ended: bool,
}

impl<W: Write> Printer<W> {
    pub fn new(out: W) -> Self {
        Self { out, sequences: Vec::new(), current: 0 }
    }

    pub fn add_sequence(&mut self, start: &str) {
        let divider = if self.sequences.is_empty() { "" } else { DIVIDER };
        self.sequences.push(Sequence { unprinted: format!("{divider}{start}"), has_ended: false });
    }

    pub fn write(&mut self, sequence: usize, text: &str) -> io::Result<()> {
        self.sequences[sequence].unprinted += text;
        while let Some(Sequence { unprinted, has_ended }) = self.sequences.get_mut(self.current) {
            self.out.write_all(take(unprinted).as_bytes())?;
            if !*has_ended {
                break;
            }
            self.current += 1;
        }
        self.out.flush()
    }

    pub fn finish(&mut self, sequence: usize, text: &str) -> io::Result<()> {
        self.sequences[sequence].has_ended = true;
        self.write(sequence, &format!("{text}\n"))
    }
}
