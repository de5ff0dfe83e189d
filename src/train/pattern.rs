//! Patterns over weights' names.

/// Whether the pattern's parts, which dots separate, are those of some span of the name.
pub(super) fn matches(pattern: &str, name: &str) -> bool {
    let [wanted, parts] = [pattern, name].map(|text| Vec::from_iter(text.split('.')));
    let is_match = |span: &[&str]| wanted.iter().zip(span).all(|(wanted, part)| matches_part(wanted, part));
    parts.windows(wanted.len()).any(is_match)
}

fn matches_part(pattern: &str, part: &str) -> bool {
    let number = |text: &str| text.parse::<usize>().ok();
    if let Some((Some(first), Some(last))) = pattern.split_once('-').map(|(a, b)| (number(a), number(b))) {
        return number(part).is_some_and(|index| (first..=last).contains(&index));
    }
    let mut pieces = pattern.split('*');
    let rest = part.strip_prefix(pieces.next().unwrap_or_default());
    let Some(last) = pieces.next_back() else { return rest == Some("") };
    let rest = rest.and_then(|rest| pieces.try_fold(rest, |rest, piece| Some(rest.split_once(piece)?.1)));
    rest.is_some_and(|rest| rest.ends_with(last))
}
