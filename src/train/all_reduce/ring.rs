//! Two slots through which all of a GPU's buckets pass, so that a rank keeps only the sums of its own.
//!
//! Neighbouring buckets share a slot, as a group. While the backward fills one slot, the ranks sum the other.

use std::ops::Range;

use super::layout::{ALIGNMENT, FEWEST_BUCKETS_EACH, Layout};

pub(super) const SLOTS: usize = 2;

/// Where each bucket lies. Every rank works out the same.
#[derive(Debug)]
pub(super) struct Ring {
    /// In values.
    pub slot_length: usize,
    /// The buckets that are in a slot at once. The groups take the slots in turn.
    pub groups: Vec<Range<usize>>,
    /// Each bucket's slot, and its start there.
    pub homes: Vec<(usize, usize)>,
}

impl Ring {
    pub fn new(layout: &Layout, ranks: usize) -> Self {
        let largest = layout.lengths.iter().copied().max().unwrap_or(0);
        let slot_length = slot_length(layout.lengths.iter().sum(), largest, ranks);
        let (mut groups, mut homes, mut end) = (Vec::<Range<usize>>::new(), Vec::new(), 0usize);
        for (bucket, &length) in layout.lengths.iter().enumerate() {
            let mut start = end.next_multiple_of(ALIGNMENT);
            match groups.last_mut() {
                Some(group) if start + length <= slot_length => group.end += 1,
                _ => {
                    groups.push(bucket..bucket + 1);
                    start = 0;
                }
            }
            homes.push(((groups.len() - 1) % SLOTS, start));
            end = start + length;
        }
        Self { slot_length, groups, homes }
    }

    /// How many buckets, from the first, must have left the ring before this one is filled.
    pub fn must_leave_before(&self, bucket: usize) -> usize {
        let group = self.groups.partition_point(|group| group.end <= bucket);
        group.checked_sub(SLOTS).map_or(0, |earlier| self.groups[earlier].end)
    }
}

/// A fixed part of a rank's share, so that the ring shrinks with it, down to the largest bucket.
fn slot_length(total: usize, largest: usize, ranks: usize) -> usize {
    largest.max(total / (FEWEST_BUCKETS_EACH * ranks))
}

/// About how many values of gradients a rank keeps, of a `total` whose `largest` tensor has this many.
pub(crate) fn sharded_values(total: usize, largest: usize, ranks: usize) -> usize {
    total / ranks + SLOTS * slot_length(total, largest, ranks)
}
