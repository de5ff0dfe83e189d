//! From our adapters to those of transformers' modules. One of their matrices may hold several of ours, or a part of one.

use std::collections::BTreeMap;

use burn::{
    module::Param,
    tensor::{Tensor, TensorData},
};

use super::{Adapter, Pair, on_cpu};
use crate::{
    blocks::names::{NamedMapper, map_named},
    checkpoints::{
        Format,
        formats::Names,
        layout::Layout,
        weights::{EMBEDDING, HEAD},
    },
    models::{LanguageModel, LanguageModelConfig, NormKind},
};

const FACTORS: [&str; 2] = [".lora.down", ".lora.up"];

pub(super) fn module_names(model: &LanguageModelConfig) -> Result<(Format, Names), String> {
    let format = Format::of_modules(model)
        .ok_or(
        "no class of transformers can hold this model, as with Mamba-3 or an RWKV-7 whose heads are not of size 64, so \
         PEFT has no names for it: export the merged model instead",
    )?;
    Ok((format, format.module_names()))
}

/// Whether PEFT refuses LoRA on this `[inputs, outputs]` weight of the model, since fused kernels would bypass it.
pub(crate) fn peft_refuses(model: &LanguageModelConfig) -> impl Fn(&str, &[usize]) -> bool {
    let names = module_names(model).ok();
    move |name, dims| {
        names.as_ref().is_some_and(|(format, names)| is_refused(*format, &names.layout(model, name, dims)))
    }
}

fn is_refused(format: Format, layout: &Layout) -> bool {
    matches!(format, Format::Mamba2 | Format::NemotronH | Format::FalconH1)
        && layout.parts[0].name.ends_with("out_proj.weight")
}

/// The trainable tensors under our names.
pub(super) fn trained_tensors(model: &LanguageModel) -> BTreeMap<String, TensorData> {
    struct Trained(BTreeMap<String, TensorData>);

    impl NamedMapper for Trained {
        fn map<const D: usize>(&mut self, name: &str, param: Param<Tensor<D>>) -> Param<Tensor<D>> {
            if param.base().is_require_grad() {
                self.0.insert(name.into(), param.base().into_data().convert::<f32>());
            }
            param
        }
    }

    let mut trained = Trained(BTreeMap::new());
    map_named(model.clone(), &mut trained);
    trained.0
}

/// `tensors` has LoRA's factors and any weights that were trained in full, under our names.
pub(super) fn from_ours(
    model: &LanguageModelConfig,
    mut tensors: BTreeMap<String, TensorData>,
    scale: f64,
) -> Result<Adapter, String> {
    let ((format, names), mut adapter) = (module_names(model)?, Adapter::new(scale));
    let weights =
        Vec::from_iter(tensors.keys().filter_map(|name| Some(name.strip_suffix(FACTORS[0])?.to_owned())));
    if weights.is_empty() {
        return Err("has no LoRA matrices that learn".into());
    }
    for weight in weights {
        let [down, up] = FACTORS.map(|factor| tensors.remove(&format!("{weight}{factor}")));
        let (down, up) = down.zip(up).ok_or_else(|| format!("has only one factor of `{weight}`"))?;
        let dims = up.shape().to_vec();
        // `up` has the outputs of the weight, so it falls among their tensors as the weight does.
        let layout = names.layout(model, &weight, &dims);
        if is_refused(format, &layout) {
            return Err(format!(
                "has LoRA on `{weight}`, which PEFT refuses in this family: export the merged model, or train with \
                 --lora-targets peft"
            ));
        }
        let a = on_cpu(down).transpose();
        for part in &layout.parts {
            let mut b = Vec::new();
            layout.scatter(up.iter().collect(), &dims, &part.name, &mut b);
            let pair = Pair { a: a.clone(), b: on_cpu(TensorData::new(b, part.shape.clone())) };
            adapter.add(part.name.trim_end_matches(".weight").into(), pair);
        }
    }
    for (weight, data) in &tensors {
        let dims = data.shape().to_vec();
        let layout = names.layout(model, weight, &dims);
        let is_module = weight.ends_with("norm.weight") || [EMBEDDING, HEAD].contains(&&**weight);
        let is_whole = is_module && (model.norm == NormKind::Rms || !weight.contains("norm"));
        let ([part], true) = (&layout.parts[..], is_whole) else {
            return Err(format!(
                "has `{weight}` in full, but an adapter can hold only the embedding, the head and RMS norms so: export \
                 the merged model"
            ));
        };
        let mut values = Vec::new();
        layout.scatter(data.iter().collect(), &dims, &part.name, &mut values);
        let data = TensorData::new(values, part.shape.clone());
        // PEFT gives a saved module a weight of its own, which unties the head.
        if weight == EMBEDDING && model.tied_head {
            adapter.saved.insert(
                names.layout(model, HEAD, &[model.width, model.vocabulary]).parts.remove(0).name,
                data.clone(),
            );
        }
        adapter.saved.insert(part.name.clone(), data);
    }
    Ok(adapter)
}
