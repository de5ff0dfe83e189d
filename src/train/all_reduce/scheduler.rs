//! Starts each bucket's sum once the device has filled it.
//!
//! CubeCL's stream is private, so no other can wait for an event in it. Instead a kernel writes a ticket
//! after each bucket, in a replayed graph too, and the host watches the tickets. Nothing waits on the device
//! for work that has yet to be launched, so a launch that allocates or loads a module cannot deadlock.

use std::{thread, time::Duration};

/// Between two looks at the device.
pub const PAUSE: Duration = Duration::from_micros(20);
/// Tickets are f32, which holds every round below this exactly.
const ROUNDS: u32 = 1 << 24;

/// A way to sum one set of buckets over the ranks, each in place at its owner. An error is the reason alone.
pub trait Link {
    /// The tickets as they are now.
    fn tickets(&mut self) -> Result<Vec<f32>, String>;

    fn start_sum(&mut self, bucket: usize) -> Result<(), String>;

    /// Returns once every sum that was started is in its bucket.
    fn wait(&mut self) -> Result<(), String>;
}

/// Every rank starts the same sums in the same order: each bucket once, from the first.
#[derive(Clone, Debug)]
pub struct Scheduler {
    buckets: usize,
    /// Counts batches, so that a ticket from an earlier one is not taken for this one's. Never zero.
    round: u32,
    started: usize,
    /// How many of those began while the last bucket was not yet full.
    early: usize,
}

impl Scheduler {
    pub fn new(buckets: usize) -> Self {
        Self { buckets, round: 1, started: 0, early: 0 }
    }

    /// Begins a batch, and returns what its tickets must say.
    pub fn next_round(&mut self) -> Result<f32, String> {
        if self.started > 0 {
            return Err("an earlier step failed midway through its sums, so the ranks are out of step".into());
        }
        (self.round, self.early) = (self.round % ROUNDS + 1, 0);
        Ok(self.round as f32)
    }

    /// Starts what it can without waiting. It holds the last bucket back, so that no rank can finish a
    /// step that this one may yet fail.
    pub fn advance(&mut self, link: &mut dyn Link) -> Result<(), String> {
        self.start_up_to(self.buckets - 1, link)
    }

    /// Starts the rest and waits for all. Every ticket's kernel must have been launched. Returns how many
    /// sums began before the last bucket was full.
    pub fn finish(&mut self, link: &mut dyn Link) -> Result<usize, String> {
        self.finish_up_to(self.buckets, link)?;
        self.started = 0;
        Ok(self.early)
    }

    /// As [`finish`](Self::finish), for the buckets before `end`.
    pub fn finish_up_to(&mut self, end: usize, link: &mut dyn Link) -> Result<(), String> {
        self.start_up_to(end, link)?;
        while self.started < end {
            thread::sleep(PAUSE);
            self.start_up_to(end, link)?;
        }
        link.wait()
    }

    fn start_up_to(&mut self, end: usize, link: &mut dyn Link) -> Result<(), String> {
        let full = link.tickets()?.iter().take_while(|&&ticket| ticket == self.round as f32).count();
        for bucket in self.started..full.min(end) {
            self.started += 1;
            self.early += usize::from(full < self.buckets);
            link.start_sum(bucket)?;
        }
        Ok(())
    }
}
