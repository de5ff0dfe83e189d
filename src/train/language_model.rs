//! The language model as a [`Task`].

use std::path::Path;

use burn::tensor::{DType, Tensor};

use super::{
    Activations, Batch, CrossEntropy, Inputs, Task, batch::SPARSE_TARGETS, stored::Array, total::total,
    weights,
};
use crate::{
    Error,
    blocks::{Precision, State, names, pass::Pass},
    checkpoints::{self, CheckpointError},
    models::{Flow, LanguageModel, stage},
};

impl Task for LanguageModel {
    type Batch = Batch;

    fn inputs(&self, batch: Batch) -> Result<Inputs, Error> {
        batch.check("Trainer").map(|()| batch.to_inputs())
    }

    /// The targets that are neither negative nor padding.
    fn count(&self, inputs: &Inputs) -> Result<Tensor<1>, Error> {
        let targets = inputs.float::<2>("targets")?;
        let counted: Tensor<1> = targets.greater_equal_scalar(0.0).float().cast(DType::F32).flatten(0, 1);
        let Some(documents) = inputs.documents().filter(|documents| documents.sequences().has_padding())
        else {
            return Ok(total(counted));
        };
        let mut inside = vec![0f32; counted.dims()[0]];
        documents.spans().for_each(|span| inside[span].fill(1.0));
        Ok(total(Array { shape: vec![inside.len()], values: inside }.upload(&inputs.device()) * counted))
    }

    fn embed(&self, inputs: &Inputs) -> Result<Activations, Error> {
        let pass = begin(self, inputs)?;
        self.plan_stack(&pass, inputs.documents())?;
        Ok(Activations::default().with("stream", self.embed(&pass, inputs.float("tokens")?)?.stream))
    }

    fn layers(&self) -> usize {
        self.config().blocks.len()
    }

    fn layer(
        &self,
        index: usize,
        inputs: &Inputs,
        activations: &mut Activations,
        state: State,
    ) -> Result<State, Error> {
        let (Flow { stream, addend, v_first }, state) =
            self.block(index, &begin(self, inputs)?, flow(activations)?, inputs.documents(), state)?;
        activations.set("stream", stream);
        if let Some(addend) = addend {
            activations.set("addend", addend);
        }
        if let Some(v_first) = v_first.filter(|_| !activations.contains("v_first")) {
            activations.set("v_first", v_first);
        }
        Ok(state)
    }

    fn loss(
        &self,
        inputs: &Inputs,
        mut activations: Activations,
        cross_entropy: CrossEntropy,
    ) -> Result<Tensor<1>, Error> {
        let (pass, targets) = (begin(self, inputs)?, inputs.float::<2>("targets")?);
        let (x, head) = self.head_operands(&pass, flow(&mut activations)?)?;
        let targets = pass.padding().into_iter().fold(targets, |ids, padding| ids.mask_fill(padding, -1.0));
        let is_sparse = inputs.key().contains(&SPARSE_TARGETS);
        let cross_entropy = if is_sparse { cross_entropy.with_sparse_targets(true) } else { cross_entropy };
        cross_entropy.with_precision(self.config().precision).mean_of_checked_head(x, head, targets)
    }

    fn first_stage(&self, weight: &str) -> usize {
        stage(weight)
    }

    fn check_replayable(&self) -> Result<(), String> {
        self.check_blocks_replayable()
    }

    fn allows_empty_documents(&self) -> bool {
        true
    }

    fn precision(&self) -> Precision {
        self.config().precision
    }

    fn save(&self, folder: &Path) -> Result<(), CheckpointError> {
        checkpoints::save(self, folder)
    }
}

fn begin<'a>(model: &LanguageModel, inputs: &'a Inputs) -> Result<Pass<'a>, Error> {
    model.begin(inputs.float::<2>("tokens")?.dims(), &inputs.device(), inputs.documents())
}

/// It leaves `v_first`, which passes through every block after the one that sets it.
fn flow(activations: &mut Activations) -> Result<Flow, Error> {
    Ok(Flow {
        stream: activations.take("stream")?,
        addend: activations.contains("addend").then(|| activations.take("addend")).transpose()?,
        v_first: activations.contains("v_first").then(|| activations.get("v_first")).transpose()?,
    })
}

/// The share of a step's products that frozen weights leave. A matrix has one for its forward, one for
/// its input's gradient and one for its own.
pub(crate) fn share_of_products(model: &LanguageModel) -> f64 {
    let (trainable, is_tied) = (weights::trainable(model), model.config().tied_head);
    let first_stage = trainable.iter().map(|weight| stage(&weight.name)).min().unwrap_or(usize::MAX);
    let (mut done, mut all) = (0, 0);
    for names::Weight { name, id, shape, .. } in names::list(model) {
        let is_table = name == "embedding.weight";
        let size: usize = if is_table && !is_tied { 0 } else { shape.iter().product() };
        let passes_gradient = is_table || stage(&name) >= first_stage;
        let learns = trainable.iter().any(|weight| weight.id == id);
        (done, all) =
            (done + size * (1 + usize::from(passes_gradient) + usize::from(learns)), all + 3 * size);
    }
    done as f64 / all as f64
}
