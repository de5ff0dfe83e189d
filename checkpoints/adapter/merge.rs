//! Adds an adapter to a model's weights. Errors are the reason alone.

use std::collections::{BTreeMap, BTreeSet};

use burn::{
    module::{Module, Param},
    tensor::{DType, Tensor, TensorData},
};

use super::{Adapter, Pair, translate::module_names, without_prefix};
use crate::{
    blocks::names::{self, NamedMapper, Weight, map_named},
    checkpoints::{
        layout::{Layout, Part},
        weights::{EMBEDDING, HEAD},
    },
    models::LanguageModel,
    ops::is_frozen_half,
};

enum Change<'a> {
    Add(&'a Pair),
    Replace(&'a TensorData),
}

impl Change<'_> {
    fn shape(&self) -> Vec<usize> {
        match self {
            Self::Add(Pair { a, b }) => vec![b.dims()[0], a.dims()[1]],
            Self::Replace(data) => data.shape().to_vec(),
        }
    }
}

struct Merger<'a> {
    /// Under the name of the tensor, without its prefix.
    changes: BTreeMap<String, Change<'a>>,
    scale: f64,
    /// Of each of our weights that changes.
    layouts: BTreeMap<String, Layout>,
}

pub(super) fn merge(adapter: &Adapter, model: LanguageModel) -> Result<LanguageModel, String> {
    let (model, scale) = (model.materialize(), adapter.scale);
    let (config, (format, names)) = (model.config(), module_names(model.config())?);
    let added = adapter
        .pairs
        .iter()
        .map(|(module, pair)| (format!("{}.weight", without_prefix(module)), Change::Add(pair)));
    let replaced =
        adapter.saved.iter().map(|(name, data)| (without_prefix(name).to_owned(), Change::Replace(data)));
    let mut changes = BTreeMap::from_iter(added.chain(replaced));
    if config.tied_head {
        let their_name = |name| without_prefix(&names.layout(config, name, &[1, 1]).parts[0].name).to_owned();
        match (changes.remove(&their_name(HEAD)), changes.get(&their_name(EMBEDDING))) {
            (None, None) => {}
            (Some(Change::Replace(head)), Some(Change::Replace(embedding))) if head == *embedding => {}
            _ => {
                return Err(
                    "it changes the embedding and the head differently, but the model ties them".into()
                );
            }
        }
    }

    let (mut layouts, mut unused) = (BTreeMap::new(), BTreeSet::from_iter(changes.keys()));
    for Weight { name, shape, .. } in
        names::list(&model).into_iter().filter(|weight| !model.is_tuned_state(weight.id))
    {
        let layout = names.layout(config, &name, &shape);
        let mut is_changed = false;
        for Part { name, shape, .. } in &layout.parts {
            let Some((key, change)) = changes.get_key_value(without_prefix(name)) else { continue };
            if change.shape() != *shape {
                return Err(format!(
                    "it is for a `{name}` of {:?}, but the model's is {shape:?}",
                    change.shape()
                ));
            }
            unused.remove(key);
            is_changed = true;
        }
        layouts.extend(is_changed.then_some((name, layout)));
    }
    if let Some(name) = unused.first() {
        return Err(format!("it changes `{}`, which this {format} model lacks", name.escape_debug()));
    }
    Ok(map_named(model, &mut Merger { changes, scale, layouts }))
}

impl Merger<'_> {
    /// The weight's values after the change to each of its parts.
    fn changed(&self, layout: &Layout, old: &[f32], dims: &[usize]) -> Vec<f32> {
        let mut assembly = layout.assemble(dims);
        for part in &layout.parts {
            let mut values = Vec::new();
            layout.scatter(old.into(), dims, &part.name, &mut values);
            match self.changes.get(without_prefix(&part.name)) {
                Some(Change::Add(Pair { a, b })) => {
                    let change = (b.clone().matmul(a.clone()) * self.scale).into_data();
                    values.iter_mut().zip(change.iter::<f32>()).for_each(|(value, change)| *value += change);
                }
                Some(Change::Replace(data)) => values = data.iter().collect(),
                None => {}
            }
            part.stretches(0..values.len()).for_each(|stretch| assembly.add(&values[stretch]));
        }
        assembly.finish()
    }
}

impl NamedMapper for Merger<'_> {
    fn map<const D: usize>(&mut self, name: &str, param: Param<Tensor<D>>) -> Param<Tensor<D>> {
        let Some(layout) = self.layouts.get(name) else { return param };
        param.map(|old| {
            let values = self.changed(layout, &Vec::from_iter(old.to_data().iter()), &old.dims());
            // Half precision would round most of the change away.
            let dtype = if is_frozen_half(&old) { DType::F32 } else { old.dtype() };
            let new = Tensor::from_data(TensorData::new(values, old.dims()), (&old.device(), dtype));
            if old.is_require_grad() { new.require_grad() } else { new }
        })
    }
}
