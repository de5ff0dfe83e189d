//! Where each term of the ranks' sum lies, and which rank gets it. Every rank works out the same.

use std::cmp::Reverse;

use burn::tensor::Shape;

/// In values. Any device can start a view at a multiple of it.
pub(super) const ALIGNMENT: usize = 64;
/// 32 MiB: large enough for a link's full speed, and a small part of a large model's backward.
const MOST_VALUES: usize = 1 << 23;
/// A smaller model gets smaller buckets, so that most can still leave early, and the ranks' shares are even.
pub(super) const FEWEST_BUCKETS_EACH: usize = 8;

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
    /// The rank that gets each bucket's sum, and updates its weights. All get the first, which holds the figures.
    pub owners: Vec<Option<usize>>,
}

impl Layout {
    /// For terms of these stages and shapes, of which the first few are `figures` of the latest stage. One that is
    /// larger than a bucket gets its own.
    pub fn new(terms: Vec<(usize, Shape)>, figures: usize, ranks: usize) -> Self {
        let total: usize = terms.iter().map(|(_, shape)| shape.num_elements()).sum();
        let most = (total / (FEWEST_BUCKETS_EACH * ranks)).min(MOST_VALUES);
        let mut terms = Vec::from_iter(terms.into_iter().enumerate());
        terms.sort_by_key(|&(_, (stage, _))| Reverse(stage));

        let (mut places, mut lengths) = (Vec::new(), Vec::<usize>::new());
        for (term, (stage, shape)) in terms {
            let fits =
                |start: &usize| term < figures || (lengths.len() > 1 && start + shape.num_elements() <= most);
            let start = lengths.last().map(|length| length.next_multiple_of(ALIGNMENT));
            let start = start.filter(fits).unwrap_or_else(|| {
                lengths.push(0);
                0
            });
            let bucket = lengths.len() - 1;
            lengths[bucket] = start + shape.num_elements();
            places.push(Place { term, stage, shape, bucket, start });
        }
        Self { places, owners: owners(&lengths, ranks), lengths }
    }

    /// Whether this rank gets the bucket's sum.
    pub fn reaches(&self, bucket: usize, rank: usize) -> bool {
        self.owners[bucket].is_none_or(|owner| owner == rank)
    }

    /// Whether the place is its bucket's last.
    pub fn fills(&self, place: &Place) -> bool {
        place.end() == self.lengths[place.bucket]
    }
}

/// From the longest on, each bucket goes to the rank that has least so far.
fn owners(lengths: &[usize], ranks: usize) -> Vec<Option<usize>> {
    let (mut owners, mut loads) = (vec![None; lengths.len()], vec![0; ranks]);
    let mut buckets = Vec::from_iter(1..lengths.len());
    buckets.sort_by_key(|&bucket| Reverse(lengths[bucket]));
    for bucket in buckets {
        let lightest = (0..ranks).min_by_key(|&rank| loads[rank]).expect("there is a rank");
        loads[lightest] += lengths[bucket];
        owners[bucket] = Some(lightest);
    }
    owners
}

impl Place {
    pub fn end(&self) -> usize {
        self.start + self.shape.num_elements()
    }
}
