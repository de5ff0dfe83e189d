//! What the formats' tables of names have in common.

use crate::{
    checkpoints::{
        files::Shapes,
        layout::{Layout, Part},
    },
    models::{BlockConfig, LanguageModelConfig},
};

/// Our names for the fields of a block, and a format's.
pub(super) type Fields = [(&'static str, &'static str)];

/// Where a format keeps each of our parameters.
pub(in crate::checkpoints) struct Names {
    /// What every name but the head's starts with.
    pub(super) stack: &'static str,
    pub(super) embedding: &'static str,
    pub(super) layers: &'static str,
    pub(super) embedding_norm: &'static str,
    pub(super) final_norm: &'static str,
    pub(super) head: &'static str,
    /// The names within a layer of the norm before a block, and of the block.
    pub(super) members: fn(&BlockConfig) -> [&'static str; 2],
    /// The name within a layer of a norm that follows its block.
    pub(super) post_norm: fn(&BlockConfig) -> &'static str,
    /// The number of layers that these blocks make.
    pub(super) count_layers: fn(&[BlockConfig]) -> usize,
    /// From the name within a block and the shape of one of its parameters.
    pub(super) in_block: fn(&BlockConfig, &str, &[usize]) -> Layout,
    /// Whether the stack's own norms hold their weights less 1.
    pub(super) has_offset_norms: bool,
    /// The tensors that upstream's text model does not read either. A `*` stands for any text.
    pub unused: &'static [&'static str],
    /// Fits a layout to the stored tensors, where the files of one format differ from tensor to tensor.
    pub adapt: fn(Layout, &Shapes) -> Layout,
}

impl Names {
    /// What most formats have.
    pub(super) const USUAL: Self = Self {
        stack: "model.",
        embedding: "embeddings",
        layers: "layers",
        embedding_norm: "layers.0.pre_norm",
        final_norm: "norm",
        head: "lm_head",
        members: |_| ["norm", "mixer"],
        in_block: |_, name, dims| renamed(&[], name, dims),
        post_norm: |_| "post_norm",
        count_layers: layers,
        adapt: |layout, _| layout,
        has_offset_norms: false,
        unused: &[],
    };

    /// The tensors that make up our parameter `name`, which has the shape `dims`.
    pub fn layout(&self, config: &LanguageModelConfig, name: &str, dims: &[usize]) -> Layout {
        let norm = |norm: &str, rest: &str| Layout {
            is_offset: self.has_offset_norms,
            ..Layout::whole(format!("{norm}.{rest}"), dims)
        };
        let layout = match split(name) {
            ("head", rest) => return Layout::layer(format!("{}.{rest}", self.head), dims),
            ("embedding", rest) => Layout::whole(format!("{}.{rest}", self.embedding), dims),
            ("embedding_norm", rest) => norm(self.embedding_norm, rest),
            ("final_norm", rest) => norm(self.final_norm, rest),
            (_, rest) => {
                let (index, rest) = split(rest);
                let index: usize = index.parse().expect("any other parameter is in a numbered block");
                let block = &config.blocks[index];
                let [pre_norm, module] = (self.members)(block);
                let layout = match split(rest) {
                    ("pre_norm", rest) => norm(pre_norm, rest),
                    ("post_norm", rest) => norm((self.post_norm)(block), rest),
                    (_, rest) if module.is_empty() => (self.in_block)(block, rest, dims),
                    (_, rest) => (self.in_block)(block, rest, dims).after(&format!("{module}.")),
                };
                layout.after(&format!(
                    "{}.{}.",
                    self.layers,
                    (self.count_layers)(&config.blocks[..=index]).saturating_sub(1)
                ))
            }
        };
        layout.after(self.stack)
    }
}

/// A layer is a block that mixes tokens, and the feed-forward block after it if there is one.
pub(super) fn layers(blocks: &[BlockConfig]) -> usize {
    blocks.iter().filter(|block| !block.is_feed_forward()).count()
}

/// Replaces each field of the path that has another name there.
pub(super) fn rename(fields: &Fields, name: &str) -> String {
    let theirs = |field| fields.iter().find(|(ours, _)| *ours == field).map_or(field, |&(_, theirs)| theirs);
    Vec::from_iter(name.split('.').map(theirs)).join(".")
}

/// One tensor under another name, as PyTorch's own layers keep it.
pub(super) fn renamed(fields: &Fields, name: &str, dims: &[usize]) -> Layout {
    match (name, dims) {
        (_, &[channels, width]) if name.ends_with("conv.weight") => {
            Layout::whole(rename(fields, name), &[channels, 1, width])
        }
        _ => Layout::layer(rename(fields, name), dims),
    }
}

/// One half of a tensor that holds two of a gated MLP's `[width, hidden]` weights, one after the other.
pub(super) fn half(tensor: &str, is_second: bool, [width, hidden]: [usize; 2]) -> Layout {
    Layout::new([Part::shared(tensor, &[2 * hidden, width], hidden * width, [is_second.into(), 2])])
        .transposed()
}

/// The first field of a path, and the others.
fn split(name: &str) -> (&str, &str) {
    name.split_once('.').unwrap_or((name, ""))
}
