/// When a language model first reads a weight: 0 in the embedding, `N + 1` in block `N`, and last in the head.
pub(crate) fn stage(name: &str) -> usize {
    let mut fields = name.split('.');
    match (fields.next(), fields.next().map(str::parse::<usize>)) {
        (Some("embedding" | "embedding_norm"), _) => 0,
        (Some("blocks"), Some(Ok(block))) => block + 1,
        _ => usize::MAX,
    }
}
