//! Tied parameters. As in Burn, parameters with one id are one weight.

use burn::{
    module::{Module, ModuleVisitor, Param, ParamId},
    tensor::{Gradients, Tensor},
};

use super::{
    stored::unreadable,
    weights::{AnyRank, Trainable},
};
use crate::Error;

/// Each weight's gradient, and whether the places of some tied weight had separate leaves.
pub(super) fn take_gradients(
    context: &'static str,
    trainable: &[Trainable],
    gradients: &mut Gradients,
) -> Result<(Vec<Option<AnyRank>>, bool), Error> {
    let count = |weight: &Trainable, gradients: &Gradients| {
        weight.places().filter(|place| place.leaf.grad(gradients).is_some()).count()
    };
    let counts = Vec::from_iter(trainable.iter().map(|weight| count(weight, gradients)));
    let (mut found, mut has_separate_leaves) = (Vec::new(), false);
    for (weight, expected) in trainable.iter().zip(counts) {
        // Burn keeps one gradient for each tensor, so an earlier parameter has taken this one's.
        if count(weight, gradients) < expected {
            let found = format!("made `{}` from the tensor of another parameter", weight.name);
            let needed = "a clone of that `Param` to tie them, or a tensor for each";
            return Err(Error::invalid(context, "module", found, needed));
        }
        let first = weight.leaf.grad_remove(gradients);
        let others = weight.take_gradient(gradients);
        has_separate_leaves |= others.is_some();
        found.push(first.into_iter().chain(others).reduce(super::weights::add));
    }
    Ok((found, has_separate_leaves))
}

/// Refuses ties that one update cannot serve. It reads tied weights back from the device.
pub(super) fn check(
    context: &'static str,
    module: &impl Module,
    trainable: &[Trainable],
) -> Result<(), Error> {
    let mut derived = Derived(Vec::new());
    module.visit(&mut derived);
    let refuse = |found: String, needed| Err(Error::invalid(context, "module", found, needed));
    for weight @ Trainable { name, treatment, .. } in trainable {
        if derived.0.contains(&weight.id) {
            let found = format!("keeps a parameter that was computed from `{name}`");
            return refuse(found, "to compute that in its forward, or it would not follow the updates");
        }
        for tie in &weight.ties {
            let but = |difference| format!("ties `{}` to `{name}`, but their {difference} differ", tie.name);
            if tie.treatment.decays != treatment.decays || tie.treatment.rate_factor != treatment.rate_factor
            {
                return refuse(but("roles"), "one weight decay and one rate for both");
            }
            if tie.leaf.shape() != weight.leaf.shape() || bits(tie)? != bits(weight)? {
                return refuse(but("values"), "equal ones, or parameters that are not clones of each other");
            }
        }
    }
    Ok(())
}

fn bits(weight: &Trainable) -> Result<Vec<u64>, Error> {
    let values = weight.leaf.clone().inner().try_into_vec_as::<f64>().map_err(unreadable)?;
    Ok(values.into_iter().map(f64::to_bits).collect())
}

/// The ids of the parameters that are results of operations on others.
struct Derived(Vec<ParamId>);

impl ModuleVisitor for Derived {
    fn visit_float<const D: usize>(&mut self, param: &Param<Tensor<D>>) {
        if param.is_tracked() && !param.is_require_grad() {
            self.0.push(param.id);
        }
    }
}
