//! The options that replace a case's sizes.

use std::num::NonZeroUsize;

use crate::cases::{Head, Sizes};

#[derive(clap::Args)]
pub struct Sweep {
    /// Replaces each case's batch size. This and the other sizes take comma lists.
    #[arg(long, value_delimiter = ',')]
    batch: Vec<NonZeroUsize>,
    /// Replaces each case's length.
    #[arg(long, value_delimiter = ',')]
    length: Vec<NonZeroUsize>,
    /// Replaces each recurrence's key size, which is Mamba2's state size.
    #[arg(long, value_delimiter = ',')]
    key_size: Vec<NonZeroUsize>,
    /// Replaces each recurrence's value size, which is Mamba2's head size.
    #[arg(long, value_delimiter = ',')]
    value_size: Vec<NonZeroUsize>,
    /// Replaces both the key size and the value size.
    #[arg(long, value_delimiter = ',', conflicts_with_all = ["key_size", "value_size"])]
    head_size: Vec<NonZeroUsize>,
}

impl Sweep {
    /// A case's own sizes, at every combination of the given ones.
    pub fn variants(&self, own: Sizes) -> Vec<Sizes> {
        let heads = own.head.map_or(vec![None], |own| self.heads(own).into_iter().map(Some).collect());
        let rows = pairs(given_or(&self.batch, own.batch), given_or(&self.length, own.length));
        pairs(heads, rows).into_iter().map(|(head, (batch, length))| Sizes { batch, length, head }).collect()
    }

    fn heads(&self, own: Head) -> Vec<Head> {
        let sizes = if self.head_size.is_empty() {
            pairs(given_or(&self.key_size, own.key_size), given_or(&self.value_size, own.value_size))
        } else {
            self.head_size.iter().map(|size| (size.get(), size.get())).collect()
        };
        sizes.into_iter().map(|(key_size, value_size)| Head { key_size, value_size }).collect()
    }
}

fn given_or(given: &[NonZeroUsize], own: usize) -> Vec<usize> {
    if given.is_empty() { vec![own] } else { given.iter().map(|size| size.get()).collect() }
}

/// Every combination, with the second varying fastest.
pub fn pairs<A: Clone, B: Copy>(first: Vec<A>, second: Vec<B>) -> Vec<(A, B)> {
    first.into_iter().flat_map(|a| second.iter().map(move |&b| (a.clone(), b))).collect()
}
