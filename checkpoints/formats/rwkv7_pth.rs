//! RWKV-LM's `.pth`. It has no configuration, so every size comes from a shape, and the epsilons are
//! those of its code, which are our defaults.

use super::{
    Names, first,
    names::{Fields, rename, renamed},
    rwkv7::{MIXES, bonus, stack},
    settings::MAX_LAYERS,
};
use crate::{
    blocks::Rwkv7TimeMixConfig,
    checkpoints::{files::Shapes, layout::Layout},
    models::{BlockConfig, LanguageModelConfig},
};

const EMBEDDING: &str = "emb.weight";
/// The first layer makes the value that the others blend in, but has this projection all the same.
const UNUSED: [&str; 3] = ["blocks.0.att.v0", "blocks.0.att.v1", "blocks.0.att.v2"];

const LOW_RANKS: &Fields =
    &[("decay_low_rank", "w"), ("rate_low_rank", "a"), ("residual_low_rank", "v"), ("gate_low_rank", "g")];
const VECTORS: &Fields = &[("removal_scale", "k_k"), ("rate_blend", "k_a")];

pub(super) const NAMES: Names = Names {
    stack: "",
    embedding: "emb",
    layers: "blocks",
    embedding_norm: "blocks.0.ln0",
    final_norm: "ln_out",
    head: "head",
    members: |block| if block.is_feed_forward() { ["ln2", "ffn"] } else { ["ln1", "att"] },
    in_block,
    unused: &UNUSED,
    ..Names::USUAL
};

fn in_block(block: &BlockConfig, name: &str, dims: &[usize]) -> Layout {
    let vector = |name: String| Layout::whole(name, &[1, 1, dims[0]]);
    let low_rank = |projection: &str, digit: u8| format!("{}{digit}", rename(LOW_RANKS, projection));
    match (block, name.split_once('.')) {
        (BlockConfig::Rwkv7TimeMix(config), None) if name == "bonus" => bonus(config),
        (_, None) => vector(rename(VECTORS, &rename(MIXES, name))),
        (_, Some((projection, "up.bias"))) => vector(low_rank(projection, 0)),
        (_, Some((projection, "down.weight"))) => Layout::whole(low_rank(projection, 1), dims),
        (_, Some((projection, "up.weight"))) => Layout::whole(low_rank(projection, 2), dims),
        _ => renamed(&[("norm", "ln_x")], name, dims),
    }
}

/// Whether these are RWKV-LM's names, of any version.
pub(in crate::checkpoints) fn recognises(shapes: &Shapes) -> bool {
    shapes.contains_key(EMBEDDING) || shapes.keys().any(|name| name.starts_with("blocks.0.att."))
}

pub(in crate::checkpoints) fn read(shapes: &Shapes) -> Result<LanguageModelConfig, String> {
    let matrix = |name: &str| match shapes.get(name).map(|shape| &shape[..]) {
        Some(&[rows, columns]) => Ok([rows, columns]),
        Some(shape) => Err(format!("`{name}` has shape {shape:?}, but needs to be a matrix")),
        None => Err(format!("lacks the tensor `{name}`")),
    };
    if let Some(name) = shapes.keys().find(|name| name.contains(".time_")) {
        return Err(match name.ends_with(".time_state") {
            true => format!("has the tensor `{name}`, which is a start state and no weight of a model"),
            false => format!("has the tensor `{name}`, so it is an RWKV before 7, which is not implemented"),
        });
    }
    let layer = |name: &String| name.strip_prefix("blocks.")?.split('.').next()?.parse::<usize>().ok();
    // A tensor past the limit is then refused as an extra one.
    let layers = 1 + shapes.keys().filter_map(layer).filter(|&layer| layer < MAX_LAYERS).max().unwrap_or(0);
    let [vocabulary, width] = matrix(EMBEDDING)?;
    let rank = |name: &str| matrix(name).map(|[_, rank]| Some(rank));
    let time_mix = Rwkv7TimeMixConfig::new(width)
        .with_head_size(matrix("blocks.0.att.r_k")?[1])
        .with_decay_rank(rank("blocks.0.att.w1")?)
        .with_rate_rank(rank("blocks.0.att.a1")?)
        .with_gate_rank(rank("blocks.0.att.g1")?)
        .with_residual_rank(if layers > 1 { rank("blocks.1.att.v1")? } else { None });
    let model = stack(vocabulary, layers, &time_mix, matrix("blocks.0.ffn.key.weight")?[0]);
    model.validate().map_err(|error| error.to_string())?;
    Ok(model)
}

/// The tensors that no pass reads, without which RWKV-LM's trainer refuses a file.
pub(in crate::checkpoints) fn unused_shapes(model: &LanguageModelConfig) -> Shapes {
    let (width, rank) = (model.width, first!(model, Rwkv7TimeMix).and_then(|config| config.residual_rank));
    let shapes = rank.into_iter().flat_map(|rank| [vec![1, 1, width], vec![width, rank], vec![rank, width]]);
    UNUSED.map(String::from).into_iter().zip(shapes).collect()
}
