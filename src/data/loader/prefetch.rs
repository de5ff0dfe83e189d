use std::{
    ops::Range,
    sync::{
        Mutex, PoisonError,
        mpsc::{self, Receiver},
    },
    thread,
};

use super::{Rows, check_rows};

/// Rides out a slow disk.
const STEPS_AHEAD: usize = 8;

/// An endless iterator over steps that a thread has read ahead. Dropping it ends the thread.
#[derive(Debug)]
pub struct Prefetch {
    /// The mutex is never locked. It only makes this `Sync`.
    steps: Mutex<Receiver<Vec<Rows>>>,
}

impl Prefetch {
    /// `read` gives one of the `ranges` of a step, which has `all_rows`.
    pub(super) fn new(
        first_step: u64,
        ranges: impl IntoIterator<Item = Range<usize>>,
        all_rows: usize,
        read: impl Fn(u64, Range<usize>) -> Rows + Send + 'static,
    ) -> Self {
        let ranges = Vec::from_iter(ranges);
        ranges.iter().for_each(|rows| check_rows(rows, all_rows));
        let read = move |step| ranges.iter().map(|rows| read(step, rows.clone())).collect();
        let (sender, steps) = mpsc::sync_channel(STEPS_AHEAD);
        thread::spawn(move || (first_step..).try_for_each(|step| sender.send(read(step))));
        Self { steps: Mutex::new(steps) }
    }
}

impl Iterator for Prefetch {
    type Item = Vec<Rows>;

    fn next(&mut self) -> Option<Vec<Rows>> {
        let steps = self.steps.get_mut().unwrap_or_else(PoisonError::into_inner);
        Some(steps.recv().expect("the thread that reads ahead ends only if it panics"))
    }
}
