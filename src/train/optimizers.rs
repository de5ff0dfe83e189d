//! The update of a step: each weight by AdamW, by Muon or by another rank, under one norm.

use std::{collections::HashSet, iter::zip};

use burn::{
    module::{Module, ParamId},
    tensor::{DType, Tensor},
};

use super::{
    ClippedAdamW, Ranks,
    all_reduce::owned,
    muon::{MOMENTUM, Muon, is_projection},
    optimizer::MOMENTS,
    stored::{Array, Stored, refuse_extra},
    total::squares,
    weights::{self, AnyRank, Trainable},
};
use crate::{Error, blocks::role::Treatment};

/// The delegate's name, which is in stored checkpoints.
const DELEGATE: &str = "muon";

#[derive(Clone, Copy, PartialEq)]
enum Keeper {
    AdamW,
    Muon,
    AnotherRank,
}

pub(super) struct Optimizers {
    pub adam: ClippedAdamW,
    muon: Option<Muon>,
    ranks: Ranks,
    /// For each trainable weight.
    keepers: Vec<Keeper>,
    /// One more weight for AdamW, whose gradient is the norm of all that are not its own. So AdamW's norm, which
    /// decides on clipping and skipping, is that of the whole model.
    delegate: Trainable,
}

impl Optimizers {
    /// For a process alone.
    pub fn new(adam: ClippedAdamW, muon: Option<Muon>, trainable: &[Trainable]) -> Self {
        let leaf = Tensor::zeros([1], (&trainable[0].leaf.device(), trainable[0].leaf.dtype()));
        let delegate = Trainable {
            name: DELEGATE.into(),
            id: ParamId::new(),
            leaf,
            treatment: Treatment::PLAIN,
            ties: Vec::new(),
        };
        let keepers = keepers(&vec![true; trainable.len()], muon.is_some(), trainable);
        Self { adam, muon, ranks: Ranks::default(), keepers, delegate }
    }

    /// From now on it updates only the weights that this rank owns, and keeps nothing for the others.
    pub fn shard(
        &mut self,
        ranks: Ranks,
        trainable: &[Trainable],
        first_stages: &[usize],
    ) -> Result<(), Error> {
        if ranks == self.ranks {
            return Ok(());
        }
        let owned = &owned(ranks, trainable, first_stages);
        let stored = self.adam.has_moments().then(|| self.store(trainable)).transpose()?;
        (self.ranks, self.keepers, self.adam) =
            (ranks, keepers(owned, self.muon.is_some(), trainable), self.adam.config().init()?);
        let restored = stored
            .map_or(Ok(()), |stored| self.restore(trainable, [Ok::<_, String>(stored)], |reason| reason));
        restored.map_err(|reason| {
            Error::unsupported(
                "Trainer",
                format!("the ranks have changed, and this one's optimizer {reason}"),
            )
        })
    }

    /// As [`ClippedAdamW::apply`], for this rank's weights. Every rank must call it, and all get the same norm.
    pub fn apply(
        &mut self,
        learning_rate: f64,
        model: &mut impl Module,
        (trainable, gradients): (Vec<Trainable>, Vec<Option<AnyRank>>),
        owns_weights: bool,
    ) -> Result<Tensor<1>, Error> {
        let ranks = self.ranks;
        if !self.has_delegate() {
            return self.adam.apply(learning_rate, model, trainable, gradients, owns_weights);
        }
        let [adam_weights, projections] = self.members(&trainable);
        self.adam.prepare(&adam_weights)?;
        self.muon.iter_mut().for_each(|muon| muon.prepare(&projections));
        let [adam_gradients, muon_gradients, _] = self.split(gradients);
        let (mut adam_gradients, muon_gradients) = (
            weights::or_zeros(adam_gradients, &adam_weights),
            weights::or_zeros(muon_gradients, &projections),
        );
        let treatments = Vec::from_iter(projections.iter().map(|weight| weight.treatment));
        // Nothing else may hold a weight that is to change in place.
        drop((adam_weights, projections));

        let zero = self.delegate.zeros();
        let total = |gradients: &[AnyRank]| {
            gradients
                .iter()
                .map(|gradient| squares(gradient).cast(zero.dtype()))
                .fold(zero.clone(), Tensor::add)
        };
        let (mut elsewhere, mut common_norm) = (total(&muon_gradients), None);
        if ranks.count() > 1 {
            let mut each = vec![0.0; ranks.count()];
            each[ranks.index()] = Array::download(total(&adam_gradients) + elsewhere.clone())?.values[0];
            ranks.sum(&mut each);
            common_norm =
                Some(Tensor::from_data([each.iter().sum::<f32>().sqrt()], (&zero.device(), DType::F32)));
            each[ranks.index()] = 0.0;
            elsewhere = elsewhere + each.iter().sum::<f32>();
        }
        adam_gradients.push(elsewhere.sqrt());

        Ok(weights::update(model, trainable, |weights| {
            let [mut adam_weights, projections, others] = self.split(weights);
            adam_weights.push(self.delegate.zeros());
            let (adam_weights, norm) =
                self.adam.run(learning_rate, adam_weights, adam_gradients, owns_weights);
            let members = zip(zip(projections, muon_gradients), treatments);
            let projections = self
                .muon
                .as_mut()
                .map(|muon| muon.run(self.adam.config(), learning_rate, members, norm.clone(), owns_weights));
            let mut lists = [adam_weights, projections.unwrap_or_default(), others].map(Vec::into_iter);
            (
                self.keepers.iter().filter_map(|&keeper| lists[keeper as usize].next()).collect(),
                common_norm.unwrap_or(norm),
            )
        }))
    }

    /// This rank's part. There must have been a step or a restore.
    pub fn store(&self, trainable: &[Trainable]) -> Result<Stored, Error> {
        let [adam_weights, projections] = self.members(trainable);
        let mut stored = self.adam.store(&adam_weights)?;
        self.muon.iter().try_for_each(|muon| muon.store(&projections, &mut stored))?;
        if self.has_delegate() {
            stored.retain(|name, _| !names_of(DELEGATE).contains(name));
        }
        Ok(stored)
    }

    /// Takes this rank's part from what any number of ranks stored. An error leaves it unfit for use.
    pub fn restore<E>(
        &mut self,
        trainable: &[Trainable],
        shards: impl IntoIterator<Item = Result<Stored, E>>,
        refusal: impl Fn(String) -> E,
    ) -> Result<(), E> {
        let [.., others] = self.split(trainable.iter().map(|weight| &*weight.name));
        let (foreign, mut stored) =
            (HashSet::<_>::from_iter(others.into_iter().flat_map(names_of)), Stored::new());
        for shard in shards {
            stored.extend(shard?.into_iter().filter(|(name, _)| !foreign.contains(name)));
        }
        if self.has_delegate() {
            // Its moments move nothing but itself.
            stored.extend(
                MOMENTS
                    .map(|kind| (format!("{kind}.{DELEGATE}"), Array { shape: vec![1], values: vec![0.0] })),
            );
        }
        let [adam_weights, projections] = self.members(trainable);
        self.adam.prepare(&adam_weights).map_err(|error| refusal(error.to_string()))?;
        self.adam.restore(&adam_weights, &mut stored).map_err(&refusal)?;
        self.muon
            .iter_mut()
            .try_for_each(|muon| muon.restore(&projections, &mut stored))
            .map_err(&refusal)?;
        refuse_extra(&stored).map_err(refusal)
    }

    fn has_delegate(&self) -> bool {
        self.muon.is_some() || self.ranks.count() > 1
    }

    /// AdamW's weights, with any delegate last, and Muon's.
    fn members(&self, trainable: &[Trainable]) -> [Vec<Trainable>; 2] {
        let [mut adam_weights, projections, _] = self.split(trainable.iter().cloned());
        adam_weights.extend(self.has_delegate().then(|| self.delegate.clone()));
        [adam_weights, projections]
    }

    /// Sorts something for each weight by its keeper.
    fn split<T>(&self, items: impl IntoIterator<Item = T>) -> [Vec<T>; 3] {
        let mut lists = [Vec::new(), Vec::new(), Vec::new()];
        zip(&self.keepers, items).for_each(|(&keeper, item)| lists[keeper as usize].push(item));
        lists
    }
}

fn keepers(owned: &[bool], has_muon: bool, trainable: &[Trainable]) -> Vec<Keeper> {
    let keeper = |(&is_owned, weight)| match (is_owned, has_muon && is_projection(weight)) {
        (false, _) => Keeper::AnotherRank,
        (true, true) => Keeper::Muon,
        (true, false) => Keeper::AdamW,
    };
    zip(owned, trainable).map(keeper).collect()
}

/// All that may be stored for a weight.
fn names_of(weight: &str) -> [String; 3] {
    [MOMENTS[0], MOMENTS[1], MOMENTUM].map(|kind| format!("{kind}.{weight}"))
}
