//! Where each term of the ranks' sum lies. It depends on the trainable weights alone, so every rank has the same.

use std::cmp::Reverse;

use burn::tensor::Shape;

/// In values. Any device can start a view at a multiple of it.
const ALIGNMENT: usize = 64;
/// 32 MiB: large enough for a link's full speed, and a small part of a large model's backward.
const MOST_VALUES: usize = 1 << 23;
/// A smaller model gets smaller buckets, so that most of them can still leave early.
const FEWEST_BUCKETS: usize = 8;

#[derive(Clone, Debug)]
pub(super) struct Place {
    /// The term's index among those that the layout was made for.
    pub term: usize,
    /// The term is final once the backward has passed this [stage](crate::train::Task::first_stage).
    pub stage: usize,
    pub shape: Shape,
    pub bucket: usize,
    pub start: usize,
}

#[derive(Debug)]
pub(super) struct Layout {
    /// In the order in which the backward finishes them, as the buckets are.
    pub places: Vec<Place>,
    /// Of each bucket.
    pub lengths: Vec<usize>,
}

impl Layout {
    /// For terms of these stages and shapes. One that is larger than a bucket gets its own.
    pub fn new(terms: Vec<(usize, Shape)>) -> Self {
        let total: usize = terms.iter().map(|(_, shape)| shape.num_elements()).sum();
        let most = (total / FEWEST_BUCKETS).min(MOST_VALUES);
        let mut terms = Vec::from_iter(terms.into_iter().enumerate());
        terms.sort_by_key(|&(_, (stage, _))| Reverse(stage));

        let (mut places, mut lengths) = (Vec::new(), Vec::<usize>::new());
        for (term, (stage, shape)) in terms {
            let start = lengths.last().map(|length| length.next_multiple_of(ALIGNMENT));
            let start = start.filter(|start| start + shape.num_elements() <= most).unwrap_or_else(|| {
                lengths.push(0);
                0
            });
            let bucket = lengths.len() - 1;
            lengths[bucket] = start + shape.num_elements();
            places.push(Place { term, stage, shape, bucket, start });
        }
        Self { places, lengths }
    }
}

impl Place {
    pub fn end(&self) -> usize {
        self.start + self.shape.num_elements()
    }
}
